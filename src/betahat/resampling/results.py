"""The standard errors, intervals and tests that follow from a bootstrap's draws."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from betahat.arrays import Array, label_index, row_norms, series, unit_vectors
from betahat.errors import BetahatError, check_choice, check_probability, quietly
from betahat.inference.bias_correction import BiasCorrection
from betahat.inference.covariance import Covariance
from betahat.inference.distributions import Test
from betahat.inference.estimates import Estimates
from betahat.inference.functions import Columns
from betahat.inference.hypothesis import read_hypothesis
from betahat.inference.statements import read_statements
from betahat.present.summary import Summarised, Summary, estimate_grid
from betahat.present.table import result_table
from betahat.resampling.intervals import bca_interval, expanded_interval, normal_score, spread, studentised_interval
from betahat.resampling.linear import LinearResampler
from betahat.resampling.scheme import Scheme
from betahat.resampling.wild_test import WildTests

if TYPE_CHECKING:
    import pandas as pd

METHODS = {
    "null-imposed": "tests with the null imposed, and the intervals that agree",
    "studentised": "z statistics against those of the resamples",
    "expanded": "percentile intervals, rescaled for a small sample",
    "percentile": "percentile intervals",
    "bca": "BCa intervals",
}
_MOST_WORK = 2e9
"""The levels of a large factor get no tests with the null imposed where these would go through more values."""
_ALLOWANCE = 0.75
"""The share of the sandwich's allowance for few df, in 1 / df, that expanded percentiles take.

The draws' own skewness and bias make up the rest: with all of it, tests reject 2% of true nulls in small samples.
"""


@dataclass(frozen=True, repr=False)
class BootstrapTest(Test):
    """Its p-value and critical values come from the statistic's own bootstrap distribution."""

    draws: Array = field(default_factory=lambda: np.empty(0), compare=False)

    def critical_value(self, alpha: float = 0.05) -> float:
        """Where the test starts to reject at level `alpha`."""
        check_probability("alpha", alpha)
        return float(np.quantile(self.draws, 1 - alpha))


class Original(NamedTuple):
    """What the bootstrap needs of the fit that is resampled."""

    estimates: Estimates
    coef: Array
    """With NaN for aliased columns."""
    sandwich: Callable[[], Covariance]
    """Gives its default robust covariance for the same units."""
    large_terms: Mapping[str, range]
    """The terms that a summary folds to one line."""


class _Reference(NamedTuple):
    """What the fit's default sandwich tells of each coefficient."""

    dfs: Array
    known: Array
    """Whether the resampled units show how it varies."""
    se: Array | None
    """Where the sandwich is corrected for leverage. Resamples are not, and may spread too little or too much."""


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Summarised):
    """The result of a fit's `bootstrap`."""

    _original: Original
    _draws: Array
    _scheme: Scheme
    _draws_se: Array | None = None
    """Each resample's own standard errors, where the model gives them."""

    @property
    def _names(self) -> Any:
        return label_index(self._original.estimates.names, "term")

    @property
    def draws(self) -> pd.DataFrame:
        """A row of coefficients for each resample; NaN where it could not estimate one."""
        import pandas as pd

        return pd.DataFrame(self._draws, columns=self._names, copy=True)

    @property
    def failures(self) -> int:
        """The resamples that lost some coefficient, as by losing a factor level, or whose fit failed."""
        return int(np.isnan(self._draws[:, np.isfinite(self._original.coef)]).any(axis=1).sum())

    def _se(self) -> Array:
        counts = np.count_nonzero(~np.isnan(self._draws), axis=0)
        shifted = self._draws - self._original.coef
        centred = np.nan_to_num(shifted - np.nansum(shifted, axis=0) / np.maximum(counts, 1))
        return np.where(counts > 1, row_norms(centred.T) / np.sqrt(np.maximum(counts - 1, 1)), np.nan)

    @property
    def se(self) -> pd.Series[float]:
        """The standard deviation of each coefficient's draws."""
        return series(self._se(), self._names, "se")

    @property
    def vcov(self) -> pd.DataFrame:
        """The covariance matrix of the draws."""
        return self.draws.cov()

    @cached_property
    def _accelerations(self) -> Array:
        """From the jackknife's skewness. Resampled errors leave the design fixed, and get bias correction alone."""
        if self._scheme.kind != "pairs":
            return np.zeros(len(self._original.coef))
        with np.errstate(all="ignore"):
            left_out = (self._scheme.jackknife() - self._original.coef) / self._se()
            gaps = np.nan_to_num(np.nansum(left_out, axis=0) / np.count_nonzero(~np.isnan(left_out), axis=0) - left_out)
            return np.asarray(np.nan_to_num((gaps**3).sum(axis=0) / (6 * (gaps**2).sum(axis=0) ** 1.5)))

    @cached_property
    def _reference(self) -> _Reference:
        scheme, root, width = self._scheme, self._original.estimates.user.root, len(self._original.coef)
        if scheme.kind in ("parametric", "residual"):
            dfs = np.minimum(self._original.estimates.covariance.dfs(root), scheme.count - 1.0)
            return _Reference(np.full(width, dfs), np.ones(width, bool), None)
        with quietly(), suppress(BetahatError):
            covariance = self._original.sandwich()
            se, dfs = (
                covariance.se(root),
                np.minimum(np.full(width, covariance.dfs(root), np.float64), scheme.count - 1),
            )
            dfs = 1 / (_ALLOWANCE / dfs + (1 - _ALLOWANCE) / (scheme.count - 1))
            return _Reference(dfs, ~np.isnan(se), None if covariance.df_rule is None else se)
        return _Reference(np.full(width, scheme.count - 1.0), np.ones(width, bool), None)

    @cached_property
    def _wild(self) -> WildTests | None:
        scheme = self._scheme
        if scheme.kind == "wild" and isinstance(scheme.resampler, LinearResampler):
            return WildTests(scheme.resampler, scheme, len(self._draws))
        return None

    def _wild_tests(self) -> WildTests:
        if self._wild is None:
            raise BetahatError(
                'A test with the null imposed needs least squares and kind="wild". Otherwise use table().'
            )
        return self._wild

    def _untested_levels(self, method: str) -> Array:
        if method != "null-imposed":
            return np.empty(0, np.intp)
        levels = self._wild_tests().levels
        return levels if len(levels) * self._wild_tests().work > _MOST_WORK else levels[:0]

    @cached_property
    def _inflation(self) -> float:
        """Resampled residuals are too small by the factor that CR1 and HC1 correct, unless they were rescaled."""
        scheme, n = self._scheme, self._scheme.resampler.size
        df = scheme.resampler.df(self._original.estimates)
        if scheme.kind in ("residual", "parametric"):
            return 1.0
        return math.sqrt(scheme.count / (scheme.count - 1) * ((n - 1) / df if scheme.kind == "wild" else 1))

    @cached_property
    def _corrected(self) -> tuple[Array, float] | None:
        """For a fit whose bias the resamples share: the corrected coefficients, and how far they move with its own."""
        own = self._original.estimates
        if not isinstance(correction := own.covariance.pivot, BiasCorrection) or not correction.found.bias.any():
            return None
        return correction.applied(own).user.coef, correction.found.shrinkage

    def _inference(self, j: int, level: float, method: str) -> tuple[float, float, float]:
        """A coefficient's limits and p-value."""
        if method == "null-imposed":
            loadings = unit_vectors(np.array([j]), len(self._original.coef)) @ self._original.estimates.user.root
            function = self._wild_tests().single(loadings[0], self._original.coef[j])
            return *function.limits(level), function.p_value()
        draws, estimate = self._draws[fitted := ~np.isnan(self._draws[:, j]), j], self._original.coef[j]
        if method == "studentised":
            if self._draws_se is None:
                raise BetahatError('method="studentised" is for glmer. Leave method out for this model\'s default.')
            own = self._original.estimates
            statistics = (draws - estimate) / self._draws_se[fitted, j]
            return studentised_interval(statistics, estimate, own.covariance.scale * own.user.spreads[j], level)
        if method == "expanded":
            (dfs, _, se), width = self._reference, spread(draws)
            inflation = se[j] / width if se is not None and width else self._inflation
            if self._corrected is not None:
                centres, shrinkage = self._corrected
                draws, estimate = centres[j] + shrinkage * (draws - np.median(draws)), centres[j]
            return expanded_interval(draws, estimate, level, inflation, dfs[j])
        corrections = (normal_score(draws, estimate), self._accelerations[j]) if method == "bca" else (0, 0)
        return bca_interval(draws, level, *corrections)

    def _columns(self, level: float, method: str) -> Columns:
        check_probability("level", level)
        se, estimable = self._se(), self._original.estimates.estimable
        lower, upper = np.where((se == 0) & estimable, [self._original.coef] * 2, np.nan)
        p_value, tested = np.full(len(se), np.nan), (se > 0) & estimable
        statistic = self._original.coef / np.where(tested, se, np.nan)
        if method in ("null-imposed", "expanded"):
            tested &= self._reference.known
        tested[self._untested_levels(method)] = False
        for j in np.flatnonzero(tested).tolist():
            lower[j], upper[j], p_value[j] = self._inference(j, level, method)
        return {
            "estimate": self._original.coef,
            "se": se,
            "df": self._reference.dfs if method == "expanded" else np.full(len(se), np.inf),
            "statistic": statistic,
            "p_value": p_value,
            "lower": lower,
            "upper": upper,
            "estimable": estimable,
        }

    def _method(self, method: str | None) -> str:
        check_choice("method", method, (*METHODS, None))
        return method or ("null-imposed" if self._wild else "expanded" if self._draws_se is None else "studentised")

    def table(self, level: float = 0.95, method: str | None = None) -> pd.DataFrame:
        """The estimate table, with intervals and the p-values that agree with them.

        Parameters
        ----------
        level
            The confidence level.
        method
            "null-imposed" inverts `test`, and is the default after a wild bootstrap of least squares. "studentised",
            the bootstrap t, is that of `glmer`. "expanded", the default otherwise, widens the percentiles for a small
            sample. "percentile" and "bca" are Efron's intervals.
        """
        method = self._method(method)
        columns = self._columns(level, method)
        facts = [f"{level * 100:g}% limits and p-values: {METHODS[method]}"]
        return result_table(
            columns,
            self._names,
            self._title(),
            facts=facts,
            notes=self._notes(method),
            level=level,
            folds=self._original.large_terms,
        )

    def test(self, hypothesis: Any) -> Test:
        """The wild bootstrap test with the null imposed, on the CR1 (without clusters HC1) Wald statistic.

        With so few clusters that all patterns of signs number no more than the resamples, each is used once.

        Parameters
        ----------
        hypothesis
            Text such as "x1 = x2 = 0", or `(T, t0)`.
        """
        wild, estimates, count = self._wild_tests(), self._original.estimates, self._scheme.count
        statements = read_statements(hypothesis, estimates.names, estimates.user.coef).only_equalities("test()")
        tested = read_hypothesis(estimates, statements.untransformed(estimates.user.general_solution))
        if tested.df >= count:
            raise BetahatError(f"{count} clusters cannot test {tested.df} restrictions at once. Test fewer.")
        observed, draws, p_value = wild.joint(tested)
        factor, df = tested.df * self._inflation**2, self._scheme.resampler.df(estimates)
        degrees = (tested.df, df if self._scheme.codes is None else count - 1)
        return BootstrapTest(observed / factor, degrees, p_value, draws=draws / factor)

    def _title(self) -> str:
        scheme = self._scheme
        units = f"{scheme.count:,} {'rows' if scheme.codes is None else 'clusters'}"
        return f"{scheme.kind.capitalize()} bootstrap: {len(self._draws):,} resamples of {units}"

    def _notes(self, method: str) -> list[str]:
        notes = [self.failure_note()] if self.failures else []
        if method in ("null-imposed", "expanded") and not self._reference.known[np.isfinite(self._original.coef)].all():
            notes.append("A coefficient that rests on one row or cluster alone has no p-value or limits.")
        if self._original.estimates.covariance.selection is not None:
            notes.append("The resamples keep the chosen terms, so these p-values and limits ignore the search.")
        if method == "expanded" and self._corrected is not None:
            notes.append("The estimates are biased, so the p-values and limits are about corrected ones, as the fit's.")
        if len(self._untested_levels(method)):
            notes.append("The levels of the large factor are too many to test each. Use test() for those that matter.")
        return notes

    def summary(self) -> Summary:
        """What printing shows: the default table."""
        method = self._method(None)
        grid = estimate_grid(
            "term", self._original.estimates.names, self._columns(0.95, method), folds=self._original.large_terms
        )
        return Summary(self._title(), [f"Inference: {METHODS[method]}"], grid, notes=self._notes(method))

    def failure_note(self) -> str:
        """How many resamples failed, and what to do about it."""
        return (
            f"{self.failures:,} of {len(self._draws):,} resamples lost a factor level or could not be fitted. "
            'Each coefficient uses those that determine it. Pool rare levels, or for least squares use kind="wild".'
        )
