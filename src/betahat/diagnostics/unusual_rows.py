"""The table of influence measures, which points out its unusual rows when it prints."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import pandas as pd

from betahat.arrays import Array
from betahat.diagnostics.influence import COLUMNS, Deletion
from betahat.inference.distributions import t_critical
from betahat.present.caption import MOST_DATA_ROWS, Caption
from betahat.present.frame import ResultTable
from betahat.present.numbers import number

_ALPHA = 0.05
_LEVERAGE_MULTIPLE = 3  # of the mean leverage, as in R's influence.measures
_COOKS_DISTANCE = 0.5  # the contour that the influence plot draws
_MOST_NAMED = 8


def influence_table(deletion: Deletion, index: Any) -> pd.DataFrame:
    """The measures of each row. The notes name outliers, rows of high leverage and rows that move the fit."""
    measures = deletion.influence()
    table = ResultTable(measures.T, index, list(COLUMNS), copy=False)
    leverage, _, student, cooks, _ = measures
    count, rank = len(leverage), deletion.root.shape[1]
    # Bonferroni's bound for the largest of so many studentised residuals.
    outlying = float(t_critical(_ALPHA / 2 / count, math.inf if deletion.fixed_scale else deletion.df - 1))
    high = _LEVERAGE_MULTIPLE * rank / (deletion.df + rank)

    def named(kind: str, values: Array, bound: float) -> list[str]:
        rows = np.flatnonzero(np.abs(values) > bound)
        worst = rows[np.argsort(-np.abs(values[rows]), kind="stable")[:_MOST_NAMED]]
        rest = f" and {len(rows) - len(worst):,} more" if len(rows) > len(worst) else ""
        listed = ", ".join(f"{index[row]} ({number(values[row], 3)})" for row in worst)
        return [f"{kind}: row{'s' * (len(rows) > 1)} {listed}{rest}."] if len(rows) else []

    notes = [
        *named(f"Outlying, with |student_residual| above Bonferroni's 5% bound of {outlying:.2f}", student, outlying),
        *named(f"Influential, with cooks_d above {_COOKS_DISTANCE}", cooks, _COOKS_DISTANCE),
        *named(f"High leverage, above {number(high, 3)} or {_LEVERAGE_MULTIPLE} times the mean", leverage, high),
    ] or ["No row is unusual: none is an outlier, moves the fit much, or has high leverage."]
    if (alone := np.flatnonzero(leverage == 1)).size:
        names = ", ".join(str(index[row]) for row in alone[:_MOST_NAMED]) + (
            " and more" if alone.size > _MOST_NAMED else ""
        )
        notes.append(
            f"A row of leverage 1 is fitted exactly whatever its response, so it has no other measure: {names}."
        )
    table.caption = Caption("Influence of each row on the fit", notes=notes, most_rows=MOST_DATA_ROWS)
    return table
