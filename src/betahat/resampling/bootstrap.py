"""Draw bootstrap resamples, and turn their estimates into standard errors, intervals and tests."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from betahat.arrays import Array, label_index, row_norms, series, table
from betahat.errors import BetahatError, check_choice, check_count, check_probability, warn
from betahat.inference.distributions import Test
from betahat.inference.estimates import Estimates
from betahat.inference.functions import Columns
from betahat.inference.hypothesis import read_hypothesis
from betahat.inference.sandwich.clusters import Clustering
from betahat.inference.statements import read_statements
from betahat.present.summary import Summarised, Summary, estimate_grid
from betahat.resampling.draws import Resampler
from betahat.resampling.linear import LinearResampler, NullImposed
from betahat.resampling.scheme import Scheme
from betahat.runtime.random_streams import root_seed

if TYPE_CHECKING:
    import pandas as pd

KINDS = ("pairs", "residual", "wild")
_TOLERATED_FAILURES = 0.05


@dataclass(frozen=True, repr=False)
class BootstrapTest(Test):
    """Its p-value and critical values come from the statistic's own bootstrap distribution."""

    draws: Array = field(default_factory=lambda: np.empty(0), compare=False)

    def critical_value(self, alpha: float = 0.05) -> float:
        check_probability("alpha", alpha)
        return float(np.quantile(self.draws, 1 - alpha))


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Summarised):
    _estimates: Estimates
    _coef: Array
    _draws: Array
    _scheme: Scheme

    @property
    def _names(self) -> Any:
        return label_index(self._estimates.names, "term")

    @property
    def draws(self) -> pd.DataFrame:
        """A row of coefficients for each resample; NaN where it could not estimate one."""
        import pandas as pd

        return pd.DataFrame(self._draws, columns=self._names, copy=True)

    @property
    def failures(self) -> int:
        """The resamples that lost some coefficient, as by losing a factor level, or whose fit failed."""
        return int(np.isnan(self._draws[:, np.isfinite(self._coef)]).any(axis=1).sum())

    def _se(self) -> Array:
        counts = np.count_nonzero(~np.isnan(self._draws), axis=0)
        shifted = self._draws - self._coef
        centred = np.nan_to_num(shifted - np.nansum(shifted, axis=0) / np.maximum(counts, 1))
        return np.where(counts > 1, row_norms(centred.T) / np.sqrt(np.maximum(counts - 1, 1)), np.nan)

    @property
    def se(self) -> pd.Series[float]:
        return series(self._se(), self._names, "se")

    @property
    def vcov(self) -> pd.DataFrame:
        return self.draws.cov()

    @cached_property
    def _accelerations(self) -> Array:
        """From the jackknife's skewness. Resampled errors leave the design fixed, and get bias correction alone."""
        if self._scheme.kind != "pairs":
            return np.zeros(len(self._coef))
        with np.errstate(all="ignore"):
            left_out = (self._scheme.jackknife() - self._coef) / self._se()
            gaps = np.nan_to_num(np.nansum(left_out, axis=0) / np.count_nonzero(~np.isnan(left_out), axis=0) - left_out)
            return np.asarray(np.nan_to_num((gaps**3).sum(axis=0) / (6 * (gaps**2).sum(axis=0) ** 1.5)))

    def _columns(self, level: float, method: str) -> Columns:
        check_probability("level", level)
        check_choice("method", method, ("percentile", "bca"))
        se = self._se()
        lower, upper = np.where(se == 0, [self._coef] * 2, np.nan)
        p_value = np.full(len(se), np.nan)
        for j in np.flatnonzero(se > 0):
            draws = self._draws[~np.isnan(self._draws[:, j]), j]
            corrections = (_normal_score(draws, self._coef[j]), self._accelerations[j]) if method == "bca" else (0, 0)
            lower[j], upper[j], p_value[j] = _interval(draws, level, *corrections)
        return {
            "estimate": self._coef,
            "se": se,
            "df": np.full(len(se), np.inf),
            "statistic": self._coef / np.where(se > 0, se, np.nan),
            "p_value": p_value,
            "lower": lower,
            "upper": upper,
            "estimable": self._estimates.estimable,
        }

    def table(self, level: float = 0.95, method: str = "percentile") -> pd.DataFrame:
        """The estimate table, with "percentile" or "bca" intervals and the p-values that match them."""
        return table(self._columns(level, method), self._names)

    def test(self, hypothesis: Any) -> Test:
        """The wild bootstrap test with the null imposed, on the CR1 (without clusters HC1) Wald statistic.

        With so few clusters that all patterns of signs number no more than the resamples, each is used once.
        """
        scheme, estimates, reps = self._scheme, self._estimates, len(self._draws)
        resampler, count = scheme.resampler, scheme.count
        if scheme.kind != "wild" or not isinstance(resampler, LinearResampler):
            raise BetahatError(
                'A test with the null imposed needs least squares and kind="wild". Otherwise use table().'
            )
        statements = read_statements(hypothesis, estimates.names, estimates.user.coef)
        tested = read_hypothesis(estimates, statements.only_equalities("test()"))
        if tested.df >= count:
            raise BetahatError(f"{count} clusters cannot test {tested.df} restrictions at once. Test fewer.")
        null = NullImposed(resampler, tested, np.arange(count) if scheme.codes is None else scheme.codes, count)
        observed = float(null.statistics(np.ones((1, count)))[0])
        if every := count <= math.log2(reps):
            draws = null.statistics(1 - 2.0 * (np.arange(2**count)[:, None] >> np.arange(count) & 1))
        else:
            draws = scheme.batches(reps, lambda rng, size: null.statistics(scheme.signs(rng, size)))
        p_value = (np.count_nonzero(draws >= observed * (1 - 1e-9)) + (not every)) / (len(draws) + (not every))
        n, df = resampler.size, resampler.size - estimates.user.root.shape[1]
        factor = tested.df * count / (count - 1) * (n - 1) / df
        degrees = (tested.df, df if scheme.codes is None else count - 1)
        return BootstrapTest(observed / factor, degrees, float(p_value), draws=draws / factor)

    def summary(self) -> Summary:
        scheme = self._scheme
        units = f"{scheme.count:,} {'rows' if scheme.codes is None else 'clusters'}"
        title = f"{scheme.kind.capitalize()} bootstrap: {len(self._draws):,} resamples of {units}, percentile intervals"
        grid = estimate_grid("term", self._estimates.names, self._columns(0.95, "percentile"))
        return Summary(title, grid=grid, notes=[self._failure_note()] if self.failures else [])

    def _failure_note(self) -> str:
        return (
            f"{self.failures:,} of {len(self._draws):,} resamples lost a factor level or could not be fitted. "
            'Each coefficient uses those that determine it. Pool rare levels, or for least squares use kind="wild".'
        )


def _normal_score(draws: Array, value: float) -> float:
    """Of a value's rank among the draws."""
    return float(special.ndtri((np.sum(draws < value) + np.sum(draws == value) / 2 + 0.5) / (len(draws) + 1)))


def _interval(draws: Array, level: float, bias: float, acceleration: float) -> tuple[float, float, float]:
    """The BCa limits, and one less the level at which they just reach 0. Without corrections they are percentiles."""
    ends = bias + special.ndtri([(1 - level) / 2, (1 + level) / 2])
    shares = special.ndtr(bias + ends / np.maximum(1 - acceleration * ends, 1e-9))
    lower, upper = np.quantile(draws, shares, method="weibull")
    reach = _normal_score(draws, 0) - bias
    p_value = 2 * special.ndtr(-abs(reach / max(1 + acceleration * reach, 1e-9) - bias))
    return lower, upper, min(max(p_value, 2 / (len(draws) + 1)), 1)


def _check_validity(resampler: Resampler, kind: str, clustered: bool) -> None:
    if kind != "pairs" and resampler.residuals is None:
        raise BetahatError(
            f'This model\'s residuals cannot stand for its errors, so kind="{kind}" is not valid. Use "pairs".'
        )
    if kind == "residual" and clustered:
        raise BetahatError('Residuals cannot be exchanged between clusters. Use kind="pairs" or "wild".')
    if kind == "pairs" and not clustered and resampler.dependent_rows:
        raise BetahatError(
            'The rows are correlated, so they cannot be drawn singly. Give cluster=, or use kind="residual".'
        )


def _units(resampler: Resampler, cluster: Any) -> tuple[Array | None, int]:
    """Each row's cluster, if any, and how many rows or clusters there are to draw from."""
    if cluster is None:
        return None, resampler.size
    clustering = Clustering.of(resampler.rows, cluster)
    if len(clustering.names) > 1:
        raise BetahatError("The bootstrap takes one cluster column. For two, use robust().")
    codes, count = clustering.codes()
    if count < 2:
        raise BetahatError("All rows are in one cluster, so every resample would be the same. Use smaller clusters.")
    return codes if resampler.copies is None else codes[resampler.copies], count


def bootstrap(
    make: Callable[[], Resampler], estimates: Estimates, coef: Array, reps: int, kind: str, cluster: Any, seed: Any
) -> Bootstrap:
    check_count("reps", reps, 2)
    check_choice("kind", kind, KINDS)
    resampler = make()
    _check_validity(resampler, kind, cluster is not None)
    (codes, count), errors = _units(resampler, cluster), resampler.residuals
    if (df := resampler.size - estimates.user.root.shape[1]) < 1:
        raise BetahatError("There are as many parameters as rows, so there is nothing to resample. Use fewer terms.")
    if kind == "residual" and errors is not None:
        errors = (errors - errors.mean() if resampler.mean_zero_errors else errors) * math.sqrt(count / df)
    scheme = Scheme(resampler, kind, codes, count, errors, root_seed(seed))
    draws = scheme.batches(reps, scheme.draw)
    result = Bootstrap(estimates, coef, np.where(np.isfinite(coef) & np.isfinite(draws), draws, np.nan), scheme)
    if result.failures > _TOLERATED_FAILURES * reps:
        warn(result._failure_note())
    return result
