"""The estimate table of marginal effects."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from betahat.arrays import row_norms
from betahat.errors import BetahatError, listing
from betahat.inference.effects.average import Effects
from betahat.inference.estimates import Estimates
from betahat.inference.functions import LinearFunctions, refined_columns, standard_errors, tested_columns
from betahat.present.caption import covariance_facts
from betahat.present.table import result_table

if TYPE_CHECKING:
    import pandas as pd

_KINDS = {"derivative": "per unit of", "0/1": "from 0 to 1 in", "level": "against the reference level of"}


def effects_table(
    effects: Effects, estimates: Estimates, quantity: str, by: Sequence[str], level: float, notes: Sequence[str] = ()
) -> pd.DataFrame:
    """Each effect with its standard error by the delta method, under the covariance of `estimates`."""
    import pandas as pd

    if not effects.labels:
        raise BetahatError("The model has no numeric variable or factor whose effect could be shown. Add a term.")
    values = effects.values.ravel()
    gradients = effects.gradients.reshape(len(values), -1)
    defined = np.isfinite(values) & np.isfinite(gradients).all(axis=1)
    functions = LinearFunctions(np.where(defined[:, None], gradients, 0), estimates.working, estimates.covariance)
    values = np.where(defined & functions.estimable, values, np.nan)
    loadings, covariance, norms = functions.loadings, estimates.covariance, row_norms(functions.loadings)
    se = np.hypot(standard_errors(covariance, values, loadings, norms), np.sqrt(np.ravel(effects.variances)))
    columns = tested_columns(
        values, se, covariance.dfs(loadings), covariance.noise * norms, functions.estimable, level, "two-sided"
    )
    columns = refined_columns(columns, lambda: loadings, covariance, 0.0, level, "two-sided", None)
    cells = [(*group, label) for group in effects.groups for label in effects.labels]
    index = pd.MultiIndex.from_tuples(cells, names=[*by, "effect"]) if by else pd.Index(effects.labels, name="effect")
    reasons = dict.fromkeys(index[~defined], "the prediction or its derivative is undefined in some rows")
    flat = defined & ~gradients.any(axis=1) & (values == 0)
    reasons |= dict.fromkeys(index[flat], "the prediction does not change with it here, except by steps")
    kinds: dict[str, dict[str, None]] = {}
    for label, kind in zip(effects.labels, effects.kinds, strict=True):
        kinds.setdefault(kind, {})[label.partition("[T.")[0] if kind == "level" else label] = None
    facts = [
        "Averaged over the rows fitted" + (f" with each level of {', '.join(by)}" if by else ""),
        "Each is the change " + "; ".join(f"{_KINDS[kind]} {listing(names)}" for kind, names in kinds.items()),
        *covariance_facts(estimates.covariance.label),
    ]
    title = f"Average marginal effects on {quantity}"
    return result_table(
        columns, index, title, facts=facts, notes=[*notes, *effects.notes], reasons=reasons, level=level
    )
