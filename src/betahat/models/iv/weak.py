"""Anderson and Rubin's p-values and limits for a weakly instrumented coefficient, wherever it is tested alone."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.arrays import Array, row_norms
from betahat.inference.covariance import Adjust, Covariance
from betahat.inference.distributions import Test
from betahat.inference.functions import Columns
from betahat.inference.multiplicity.adjust import adjusted_p_values
from betahat.linalg.bordered import Operator
from betahat.models.iv.anderson_rubin import AndersonRubin
from betahat.models.iv.instrument_tests import InstrumentTests

_PARALLEL = 1e-12
"""A function whose loadings have a cosine this near to 1 with the coefficient's is a multiple of it."""


@dataclass(frozen=True)
class WeakInstruments:
    """A `Pivot` for the one endogenous coefficient. It changes nothing from a first-stage F of `strong_f` on."""

    tests: InstrumentTests
    strong_f: float
    estimate: float
    loadings: Array

    @property
    def applies(self) -> bool:
        """Whether the instruments are weak. Under a robust covariance, finding out takes a pass over the rows."""
        return bool(self.tests.weak[0].statistic < self.strong_f)

    def _multiples(self, loadings: Operator) -> tuple[Array, AndersonRubin | None]:
        """What multiple of the coefficient each function is, or 0; and the test, if any function needs it."""
        size = float(row_norms(self.loadings[None])[0])
        along = loadings @ np.pad(self.loadings / size, (0, loadings.shape[1] - len(self.loadings)))
        multiples = np.where(np.abs(along) >= (1 - _PARALLEL) * row_norms(loadings), along / size, 0)
        return multiples, self.tests.anderson_rubin if multiples.any() and self.applies else None

    def columns(
        self,
        columns: Columns,
        loadings: Operator,
        covariance: Covariance,
        nulls: Any,
        level: float,
        alternative: str,
        adjust: Adjust | None,
    ) -> Columns:
        """The limits span the confidence set. Two rays give ±inf, and an empty set NaN."""
        multiples, test = self._multiples(loadings)
        if test is None:
            return columns
        rows = np.flatnonzero((multiples != 0) & columns["estimable"] & np.isfinite(columns["estimate"]))
        found, distances = {n: columns[n].copy() for n in ("p_value", "lower", "upper")}, columns["estimate"] - nulls
        for row in rows:
            # Weak instruments can put all false rejections on one side, so a one-sided test may not halve the p-value.
            is_on_side = alternative == "two-sided" or (distances[row] > 0) == (alternative == "greater")
            found["p_value"][row] = test.test(self._null(distances[row] / multiples[row])).p_value if is_on_side else 1
        alphas = np.full(len(multiples), 1 - level)
        if adjust is not None:
            p_values, alphas = adjusted_p_values(found["p_value"], columns["df"], alternative, level, adjust)
            found["p_value"] = np.where(multiples != 0, p_values, columns["p_value"])
        for row in rows:
            pieces = test.confidence_set(1 - alphas[row]) or [(math.nan, math.nan)]
            ends = (np.array([pieces[0][0], pieces[-1][1]]) - self.estimate) * multiples[row] + columns["estimate"][row]
            found["lower"][row] = -math.inf if alternative == "less" else ends.min()
            found["upper"][row] = math.inf if alternative == "greater" else ends.max()
        return columns | found

    def _null(self, distance: float) -> float:
        """The coefficient's value that lies so far below its estimate. A hypothesis of 0 stays exactly that."""
        return 0.0 if math.isclose(distance, self.estimate, rel_tol=_PARALLEL) else self.estimate - distance

    def test(self, directions: Array, distances: Array, covariance: Covariance) -> Test | None:
        """None for a hypothesis that involves anything else."""
        multiples, test = self._multiples(directions.T) if len(distances) == 1 else (distances, None)
        return None if test is None else test.test(self._null(distances[0] / multiples[0]))
