"""Anderson and Rubin's p-values and limits, for a weakly instrumented coefficient and for what depends on it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.arrays import Array, row_norms
from betahat.inference.covariance import Adjust, Covariance
from betahat.inference.distributions import Test, f_critical, f_tail
from betahat.inference.functions import Columns, tested_columns
from betahat.inference.multiplicity.adjust import adjusted_p_values
from betahat.linalg.bordered import Operator
from betahat.linalg.least_squares import length
from betahat.models.iv.anderson_rubin import AndersonRubin
from betahat.models.iv.instrument_tests import InstrumentTests
from betahat.models.iv.subvector import Subvector

_PARALLEL = 1e-12
"""A function whose loadings have a cosine this near to 1 with the coefficient's is a multiple of it."""
_WIDEST = 1e12
"""A critical value on nearly 0 degrees of freedom overflows. This factor on a variance rejects as little."""


@dataclass(frozen=True)
class WeakInstruments:
    """A `Pivot` for a fit with one endogenous coefficient. It changes nothing from a first-stage F of `strong_f` on.

    A function that owes a share of its variance to that coefficient errs as if F were larger by 1 / share. It keeps its
    t test where that makes F strong.
    """

    tests: InstrumentTests
    strong_f: float
    estimate: float
    loadings: Array

    @property
    def _test(self) -> AndersonRubin | None:
        """None unless the instruments are weak. Under a robust covariance, finding out takes a pass over the rows."""
        return self.tests.anderson_rubin if self.tests.weak[0].statistic < self.strong_f else None

    def _direction(self, width: int) -> Array:
        return np.pad(self.loadings / length(self.loadings), (0, width - len(self.loadings)))

    def _multiples(self, loadings: Operator) -> Array:
        """What multiple of the coefficient each function is, or 0."""
        along = loadings @ self._direction(loadings.shape[1])
        return np.where(np.abs(along) >= (1 - _PARALLEL) * row_norms(loadings), along / length(self.loadings), 0)

    def _inherited(self, loadings: Operator, covariance: Covariance) -> tuple[Array, float]:
        """How far each function moves with one standard error of the coefficient; and that standard error."""
        direction = self._direction(loadings.shape[1])
        se = float(covariance.se(direction[None])[0])
        moved = direction if covariance.meat is None else covariance.meat @ direction
        return loadings @ moved * covariance.scale * (covariance.scale / se), se * length(self.loadings)

    def _is_affected(self, correlations: Any) -> Any:
        """Each correlation with the coefficient is raised by its standard error, which is large where F is small."""
        f, root = self.tests.weak[0].statistic, math.sqrt(self.tests.instruments)
        return f * root < math.sqrt(self.strong_f) * (np.abs(correlations) * math.sqrt(f) * root + 1)

    def _widening(self, test: AndersonRubin, count: int, df: Any, scale: float = 1.0) -> Any:
        """What multiplies the variance of the rests of `count` functions, whose own Wald test has this `df`."""
        residual, instruments, first_df = self.tests.residual, self.tests.instruments, self.tests.df
        # Anderson and Rubin estimate the variance from what the instruments leave.
        left = (length(residual[instruments:]) / length(residual)) ** 2 * (first_df + instruments - 1) / first_df
        with np.errstate(divide="ignore", over="ignore"):
            ratio = f_critical(0.05, count, df) / scale / f_critical(0.05, count, test.df)
        return left * np.clip(ratio, 1, _WIDEST)

    def affected(self, loadings: Operator, covariance: Covariance) -> Array:
        """Which of these functions lose their t test, if the instruments are weak."""
        with np.errstate(invalid="ignore", divide="ignore"):
            correlations = self._inherited(loadings, covariance)[0] / covariance.se(loadings)
        return np.asarray(self._is_affected(correlations))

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
        if (test := self._test) is None:
            return columns
        estimates, se, distances = columns["estimate"], columns["se"], columns["estimate"] - nulls
        usable, multiples = columns["estimable"] & np.isfinite(estimates), self._multiples(loadings)
        is_own = usable & (multiples != 0)
        inherited, own_se = self._inherited(loadings, covariance)
        with np.errstate(invalid="ignore", divide="ignore"):
            correlations = inherited / se
        is_other = usable & ~is_own & self._is_affected(correlations)
        found = {name: columns[name].copy() for name in ("p_value", "lower", "upper")}

        def subvector(rows: Array) -> Subvector:
            df = np.broadcast_to(columns["df"], len(se))[rows]
            rests = np.sqrt(np.maximum(1 - correlations[rows] ** 2, 0) * self._widening(test, 1, df))
            return Subvector(test, self.estimate, own_se, correlations[rows], rests)

        for row in np.flatnonzero(is_own):
            found["p_value"][row] = test.test(self._null(distances[row] / multiples[row])).p_value
        if is_other.any():
            statistics = subvector(is_other).statistics(distances[is_other] / se[is_other])
            found["p_value"][is_other] = f_tail(statistics / self.tests.instruments, self.tests.instruments, test.df)
        is_changed, alphas = is_own | is_other, np.full(len(se), 1 - level)
        if alternative != "two-sided":
            # Weak instruments can put all false rejections on one side, so a one-sided test may not halve the p-value.
            found["p_value"][is_changed & ((distances > 0) != (alternative == "greater"))] = 1
        if adjust is not None:
            plain = tested_columns(estimates, se, columns["df"], 0 * se, usable, level, alternative, nulls)
            unadjusted = np.where(is_changed, found["p_value"], plain["p_value"])
            found["p_value"], alphas = adjusted_p_values(unadjusted, columns["df"], alternative, level, adjust)
        ends = np.full((2, len(se)), math.nan)
        for row in np.flatnonzero(is_own):
            pieces = test.confidence_set(1 - alphas[row]) or [(math.nan, math.nan)]
            ends[:, row] = np.sort((np.array([pieces[0][0], pieces[-1][1]]) - self.estimate) * multiples[row])
        for alpha in np.unique(alphas[is_other]):
            rows = is_other & (alphas == alpha)
            ends[:, rows] = subvector(rows).limits(1 - alpha) * se[rows]
        found["lower"][is_changed] = -math.inf if alternative == "less" else (estimates + ends[0])[is_changed]
        found["upper"][is_changed] = math.inf if alternative == "greater" else (estimates + ends[1])[is_changed]
        return columns | found

    def _null(self, distance: float) -> float:
        """The coefficient's value that lies so far below its estimate. A hypothesis of 0 stays exactly that."""
        return 0.0 if math.isclose(distance, self.estimate, rel_tol=_PARALLEL) else self.estimate - distance

    def test(self, directions: Array, distances: Array, covariance: Covariance) -> Test | None:
        """None for a hypothesis that depends little on the coefficient."""
        if (test := self._test) is None:
            return None
        if (count := len(distances)) == 1 and (multiple := self._multiples(directions.T)[0]):
            return test.test(self._null(distances[0] / multiple))
        inherited, own_se = self._inherited(directions.T, covariance)
        # Of all combinations of the functions, one is correlated with the coefficient, and the others are beside it.
        pair, meat = np.array([inherited, distances]).T / covariance.scale, covariance.meat
        weighted = pair if meat is None else np.linalg.solve(directions.T @ meat @ directions, pair)
        (share, along), (_, whole) = pair.T @ weighted
        if not self._is_affected(correlation := math.sqrt(abs(share))):
            return None
        wald = covariance.wald_parts(directions, distances)
        widening = self._widening(test, count, wald.df, wald.scale)
        distance = along / correlation if correlation else math.sqrt(whole)
        beside = max(whole - distance**2, 0) / widening if count > 1 else 0
        rests = np.sqrt([max(1 - share, 0) * widening])
        subvector = Subvector(test, self.estimate, own_se, np.array([correlation]), rests)
        statistic = subvector.statistics(np.array([distance]), beside)[0]
        return Test.wald(statistic, self.tests.instruments + count - 1, test.df)
