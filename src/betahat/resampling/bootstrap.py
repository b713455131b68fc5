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
from betahat.data.threads import in_waves, single_blas_thread
from betahat.errors import BetahatError, check_choice, check_count, check_probability, warn
from betahat.inference.clusters import Clustering
from betahat.inference.distributions import Test
from betahat.inference.estimates import Estimates
from betahat.inference.functions import Columns
from betahat.inference.hypothesis import read_hypothesis
from betahat.inference.statements import read_statements
from betahat.present.summary import Summarised, Summary, estimate_grid
from betahat.resampling.draws import Resampler
from betahat.resampling.linear import LinearResampler, NullImposed
from betahat.streams import root_seed, stream

if TYPE_CHECKING:
    import pandas as pd

KINDS = ("pairs", "residual", "wild")
_BATCH_VALUES = 2**20


@dataclass(frozen=True)
class Scheme:
    """Draws resamples of `count` units: the rows, or the clusters that `codes` put them in."""

    resampler: Resampler
    kind: str
    codes: Array | None
    count: int
    seed: int

    def batches(self, reps: int, draw: Callable[[np.random.Generator, int], Array]) -> Array:
        """Each batch has its own random stream, so the result does not depend on the number of threads."""
        step = max(1, min(_BATCH_VALUES // self.resampler.size, 2048 if self.resampler.batched else 16))
        starts = range(0, reps, step)
        with single_blas_thread():
            parts = in_waves(
                "Resampling", lambda i: draw(stream(self.seed, i), min(step, reps - i)), starts, self.resampler.batched
            )
            return np.concatenate(list(parts))

    def on_rows(self, values: Array) -> Array:
        return values if self.codes is None else values.take(self.codes, axis=1)

    def signs(self, rng: np.random.Generator, reps: int) -> Array:
        bits = np.unpackbits(
            rng.integers(256, size=(reps, -(-self.count // 8)), dtype=np.uint8), axis=1, count=self.count
        )
        return np.asarray(2.0 * bits - 1)

    def draw(self, rng: np.random.Generator, reps: int) -> Array:
        resampler, count = self.resampler, self.count
        if self.kind == "wild":
            return resampler.with_errors(self.on_rows(self.signs(rng, reps)) * resampler.residuals)
        if self.kind == "residual":
            assert resampler.residuals is not None
            return resampler.with_errors(resampler.residuals.take(rng.integers(count, size=(reps, count))))
        counts, step = np.empty((reps, count)), max(1, 2**15 // count)
        for first in range(0, reps, step):
            rows = min(step, reps - first)
            drawn = rng.integers(count, size=(rows, count))
            if rows > 1:
                drawn += count * np.arange(rows)[:, None]
            counts[first : first + rows] = np.bincount(drawn.ravel(), minlength=rows * count).reshape(rows, count)
        return resampler.with_counts(self.on_rows(counts))

    def jackknife(self) -> Array:
        """Leave out each unit, or where there are many, each of some random lots of them."""
        lots = min(self.count, 2000 if self.resampler.batched and self.count <= 50_000 else 200)
        lot_of = stream(self.seed, 0, 0).permutation(self.count) % lots
        parts = np.array_split(np.arange(lots), 1 + lots * self.resampler.size // _BATCH_VALUES)
        return np.vstack(
            [self.resampler.with_counts(self.on_rows(1.0 * (lot_of != part[:, None]))) for part in parts if len(part)]
        )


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
            return np.nan_to_num((gaps**3).sum(axis=0) / (6 * (gaps**2).sum(axis=0) ** 1.5))

    def _columns(self, level: float, method: str) -> Columns:
        check_probability("level", level)
        check_choice("method", method, ("percentile", "bca"))
        se, ends = self._se(), special.ndtri([(1 - level) / 2, (1 + level) / 2])
        lower, upper, p_value = np.full((3, len(se)), np.nan)
        for j in np.flatnonzero(se > 0):
            draws = self._draws[~np.isnan(self._draws[:, j]), j]

            def score(value: float, draws: Array = draws) -> float:
                """The normal score of a value among the draws."""
                return float(
                    special.ndtri((np.sum(draws < value) + np.sum(draws == value) / 2 + 0.5) / (len(draws) + 1))
                )

            bias, speed = (score(self._coef[j]), self._accelerations[j]) if method == "bca" else (0.0, 0.0)
            shares = special.ndtr(bias + (bias + ends) / np.maximum(1 - speed * (bias + ends), 1e-9))
            lower[j], upper[j] = np.quantile(draws, shares, method="weibull")
            # The level at which the interval just reaches 0.
            reach = score(0) - bias
            p_value[j] = max(2 * special.ndtr(-abs(reach / max(1 + speed * reach, 1e-9) - bias)), 2 / (len(draws) + 1))
        statistic = self._coef / np.where(se > 0, se, np.nan)
        values = (
            self._coef,
            se,
            np.full(len(se), np.inf),
            statistic,
            np.minimum(p_value, 1),
            lower,
            upper,
            self._estimates.estimable,
        )
        return dict(
            zip(("estimate", "se", "df", "statistic", "p_value", "lower", "upper", "estimable"), values, strict=True)
        )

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
        tested = read_hypothesis(
            estimates, read_statements(hypothesis, estimates.names, estimates.user.coef).only_equalities("test()")
        )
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
        return BootstrapTest(
            observed / factor, (tested.df, df if scheme.codes is None else count - 1), p_value, draws=draws / factor
        )

    def summary(self) -> Summary:
        scheme = self._scheme
        units = f"{scheme.count:,} {'rows' if scheme.codes is None else 'clusters'}"
        title = f"{scheme.kind.capitalize()} bootstrap: {len(self._draws):,} resamples of {units}, percentile intervals"
        grid = estimate_grid("term", self._estimates.names, self._columns(0.95, "percentile"))
        return Summary(title, grid=grid, notes=[self._failure_note()] if self.failures else [])

    def _failure_note(self) -> str:
        return (
            f"{self.failures:,} of {len(self._draws):,} resamples lost a factor level or could not be fitted. Each coefficient "
            'uses those that determine it. Pool rare levels, or for least squares use kind="wild".'
        )


def bootstrap(
    make: Callable[[], Resampler], estimates: Estimates, coef: Array, reps: int, kind: str, cluster: Any, seed: Any
) -> Bootstrap:
    check_count("reps", reps, 2)
    check_choice("kind", kind, KINDS)
    resampler = make()
    if kind != "pairs" and resampler.residuals is None:
        raise BetahatError(
            f'This model\'s residuals cannot stand for its errors, so kind="{kind}" is not valid. Use "pairs".'
        )
    if kind == "residual" and cluster is not None:
        raise BetahatError('Residuals cannot be exchanged between clusters. Use kind="pairs" or "wild".')
    if kind == "pairs" and cluster is None and resampler.dependent_rows:
        raise BetahatError(
            'The rows are correlated, so they cannot be drawn singly. Give cluster=, or use kind="residual".'
        )
    codes, count = None, resampler.size
    if cluster is not None:
        clustering = Clustering.of(resampler.rows, cluster)
        if len(clustering.names) > 1:
            raise BetahatError("The bootstrap takes one cluster column. For two, use robust().")
        codes, count = clustering.codes()
        codes = codes if resampler.copies is None else codes[resampler.copies]
    if (df := resampler.size - estimates.user.root.shape[1]) < 1:
        raise BetahatError("There are as many parameters as rows, so there is nothing to resample. Use fewer terms.")
    if kind == "residual" and resampler.residuals is not None:
        resampler.residuals = (resampler.residuals - resampler.residuals.mean()) * math.sqrt(count / df)
    scheme = Scheme(resampler, kind, codes, count, root_seed(seed))
    draws = scheme.batches(reps, scheme.draw)
    result = Bootstrap(estimates, coef, np.where(np.isfinite(coef) & np.isfinite(draws), draws, np.nan), scheme)
    if result.failures > 0.05 * reps:
        warn(result._failure_note())
    return result
