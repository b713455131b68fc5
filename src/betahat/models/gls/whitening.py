"""Transforms that turn correlated or unequal errors into independent, equal ones."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import lapack, solve_triangular

from betahat.arrays import EPS, Array
from betahat.errors import BetahatError, DataError
from betahat.linalg.grouping import grouped_sums
from betahat.runtime.threads import dense_factorisation

_ASYMMETRY = 1e-10  # as a correlation: what rounding may leave in a matrix that a user computed
_LEAST_PIVOT = 1e-7  # of a row's standard deviation: its square is rounding


class Whitening(ABC):
    """A matrix T with T Σ T' = I, for Σ up to scale. Rows keep their order."""

    log_det: float
    """Of Σ."""
    params: dict[str, float]
    """The parameters of Σ, by the names that `cov_params` gives them."""

    @abstractmethod
    def apply(self, values: Array) -> Array:
        """T v for each of k x n values."""

    @abstractmethod
    def transposed(self, values: Array) -> Array:
        """T'v."""

    @abstractmethod
    def colour(self, values: Array) -> Array:
        """T⁻¹v, which gives independent errors the covariance Σ."""

    @abstractmethod
    def precisions(self) -> Array:
        """The diagonal of Σ⁻¹."""


@dataclass
class Scaling(Whitening):
    """Independent rows with these standard deviations."""

    spreads: Array
    params: dict[str, float]

    def __post_init__(self) -> None:
        self.log_det = 2 * float(np.log(self.spreads).sum())

    def apply(self, values: Array) -> Array:
        return np.asarray(values / self.spreads)

    transposed = apply

    def colour(self, values: Array) -> Array:
        return np.asarray(values * self.spreads)

    def precisions(self) -> Array:
        return self.spreads**-2


class Weighted(Whitening):
    """Rows that are scaled by the `roots` of their weights before the `inner` whitening."""

    def __init__(self, inner: Whitening, roots: Array) -> None:
        self._inner, self._roots = inner, roots
        self.log_det, self.params = inner.log_det - 2 * float(np.log(roots).sum()), inner.params

    @staticmethod
    def of(inner: Whitening, roots: Array) -> Whitening:
        """The two together, which is a plain `Scaling` where the inner one is."""
        return Scaling(inner.spreads / roots, inner.params) if isinstance(inner, Scaling) else Weighted(inner, roots)

    def apply(self, values: Array) -> Array:
        return self._inner.apply(values * self._roots)

    def transposed(self, values: Array) -> Array:
        return np.asarray(self._inner.transposed(values) * self._roots)

    def colour(self, values: Array) -> Array:
        return np.asarray(self._inner.colour(values) / self._roots)

    def precisions(self) -> Array:
        return np.asarray(self._inner.precisions() * self._roots**2)


@dataclass(frozen=True)
class Lags:
    """Row i follows row `previous[i]` after the time `gaps[kinds[i]]`. A series' first row has an infinite gap."""

    previous: Array
    gaps: Array
    kinds: Array
    counts: Array
    """The number of rows with each gap."""

    @staticmethod
    def of(previous: Array, gaps: Array) -> Lags:
        """From each row's own gap."""
        distinct, counts = np.unique(gaps, return_counts=True)
        return Lags(previous, distinct, distinct.searchsorted(gaps), counts)

    @cached_property
    def whole(self) -> bool:
        """Whether all gaps are whole numbers."""
        return not (self.gaps[:-1] % 1).any()

    @cached_property
    def odd(self) -> Array:
        """Which gaps keep the sign of a negative correlation."""
        return np.append(self.gaps[:-1] % 2 == 1, False)

    def typical(self) -> float:
        """The median gap."""
        totals = self.counts[:-1].cumsum()
        return float(self.gaps[totals.searchsorted(totals[-1] / 2)])


class Autoregression(Whitening):
    """Each row is rho^gap times the one before it, plus an independent error."""

    def __init__(self, lags: Lags, log_size: float, negative: bool) -> None:
        """|rho| comes as its logarithm, which keeps its digits whatever the unit of time."""
        self._lags, self._previous = lags, lags.previous
        self._by_gap = np.exp(log_size * lags.gaps) * np.where(lags.odd & negative, -1, 1)
        self._variances = -np.expm1(2 * log_size * lags.gaps)
        self.log_det = float(lags.counts @ np.log(self._variances))
        self.params = {"rho": -math.exp(log_size) if negative else math.exp(log_size)}

    @cached_property
    def _carried(self) -> Array:
        return self._by_gap.take(self._lags.kinds)

    @cached_property
    def _spreads(self) -> Array:
        return np.sqrt(self._variances).take(self._lags.kinds)

    def apply(self, values: Array) -> Array:
        whitened = values.take(self._previous, axis=-1)
        whitened *= -self._carried
        whitened += values
        whitened /= self._spreads
        return whitened

    def transposed(self, values: Array) -> Array:
        scaled = values / self._spreads
        return np.asarray(scaled - grouped_sums(self._previous, len(self._previous), scaled, self._carried))

    def colour(self, values: Array) -> Array:
        return _recursion(values * self._spreads, self._carried, self._previous)

    def covariance_times(self, values: Array) -> Array:
        """Σv: the sum of what reaches each row from the rows before it and from those after it."""
        rows = np.arange(len(self._previous))
        later, following = rows[self._previous != rows], rows.copy()
        following[self._previous[later]] = later
        backward = _recursion(values, self._carried[following] * (following != rows), following)
        return np.asarray(_recursion(values, self._carried, self._previous) + backward - values)

    def precisions(self) -> Array:
        inverse = self._spreads**-2
        return np.asarray(inverse + np.bincount(self._previous, self._carried**2 * inverse, len(inverse)))


def _recursion(values: Array, carried: Array, previous: Array) -> Array:
    """x with x[i] = values[i] + carried[i] x[previous[i]]. Each round reaches twice as far back."""
    while np.abs(carried).max() > EPS / 16:
        values = values + carried * values[..., previous]
        carried, previous = carried * carried[previous], previous[previous]
    return values


class Equicorrelation(Whitening):
    """The one correlation `rho` within each group. A group's mean has the variance `_of_mean` over its size."""

    def __init__(self, codes: Array, sizes: Array, rho: float) -> None:
        self._codes, self._sizes, self._rho = codes, sizes, rho
        self._of_mean = 1 + (sizes - 1) * rho
        self.log_det = float(np.log(self._of_mean).sum() + (sizes - 1).sum() * math.log1p(-rho))
        self.params = {"rho": rho}

    def _power(self, values: Array, exponent: float) -> Array:
        """Σ to this power, times v."""
        shift = ((self._of_mean / (1 - self._rho)) ** exponent - 1) / self._sizes
        result: Array = (grouped_sums(self._codes, len(shift), values) * shift).take(self._codes, axis=-1)
        result += values
        result *= (1 - self._rho) ** exponent
        return result

    def apply(self, values: Array) -> Array:
        return self._power(values, -0.5)

    def colour(self, values: Array) -> Array:
        return self._power(values, 0.5)

    transposed = apply

    def precisions(self) -> Array:
        return np.asarray((1 - self._rho / self._of_mean) / (1 - self._rho))[self._codes]


class KnownMatrix(Whitening):
    """Any positive definite matrix, through its Cholesky factor."""

    def __init__(self, covariance: Array) -> None:
        self._factor = cholesky_of(covariance, "cov")
        self.log_det = 2 * float(np.log(self._factor.diagonal()).sum())
        self.params = {}

    def apply(self, values: Array) -> Array:
        return np.asarray(solve_triangular(self._factor, values.T, lower=True, check_finite=False).T)

    def transposed(self, values: Array) -> Array:
        return np.asarray(solve_triangular(self._factor, values.T, lower=True, trans="T", check_finite=False).T)

    def colour(self, values: Array) -> Array:
        return np.asarray(values @ self._factor.T)

    def precisions(self) -> Array:
        return np.asarray(lapack.dpotri(self._factor, lower=1)[0].diagonal())


def square_matrix(given: Any, size: int, name: str) -> Array:
    """A user's matrix, checked to have a row and a column for each of `size` rows of the data."""
    try:
        matrix = np.asarray(given, np.float64)
    except (TypeError, ValueError) as error:
        raise BetahatError(
            f"{name} must be a matrix, or a structure: AR1, Exchangeable, Unstructured, GroupVariances or "
            "PowerVariance."
        ) from error
    if matrix.shape != (size, size):
        raise DataError(
            f"{name} has shape {matrix.shape}. It must be {size} x {size}: a row and column for each row of the data."
        )
    return matrix


def cholesky_of(matrix: Array, name: str) -> Array:
    """The lower Cholesky factor of a user's matrix, which is checked to be symmetric and positive definite."""
    if not np.isfinite(matrix).all():
        raise DataError(f"{name} holds missing or infinite values. Give a symmetric positive definite matrix.")
    spreads = np.sqrt(np.abs(matrix.diagonal()))
    if (uneven := np.abs(matrix - matrix.T) > _ASYMMETRY * np.outer(spreads, spreads)).any():
        i, j = np.argwhere(uneven)[0]
        raise DataError(
            f"{name} is not symmetric: entries [{i}, {j}] and [{j}, {i}] differ. "
            "Give a symmetric positive definite matrix."
        )
    with dense_factorisation(len(matrix)):
        factor, failed = lapack.dpotrf(matrix, lower=1, clean=1)
    if failed or (factor.diagonal() <= _LEAST_PIVOT * spreads).any():
        row = failed - 1 if failed else int(np.argmin(factor.diagonal() / spreads))
        raise DataError(
            f"{name} is not positive definite: it leaves row {row} no variance, given the rows before it. "
            "Check it for duplicated rows or correlations that cannot all hold."
        )
    return np.asarray(factor)
