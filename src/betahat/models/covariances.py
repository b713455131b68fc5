"""Error covariances for `gls`. Each is a way to whiten the rows in linear time, given its parameters."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import lapack, solve_triangular

from betahat.arrays import Array
from betahat.data.columns import Categories, Column, as_categories, as_numbers, level_label
from betahat.data.levels import in_model_order
from betahat.errors import BetahatError, DataError
from betahat.linalg.grouping import grouped_sums


class Whitening(ABC):
    """A matrix T with T Σ T' = I, for Σ up to scale. Rows keep their order."""

    log_det: float
    """Of Σ."""
    params: dict[str, float]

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


class Autoregression(Whitening):
    """Row i is `carried[i]` times row `previous[i]`, plus an independent error."""

    def __init__(self, previous: Array, carried: Array, rho: float) -> None:
        self._previous, self._carried = previous, carried
        self._spreads = np.sqrt((1 - carried) * (1 + carried))
        self.log_det = 2 * float(np.log(self._spreads).sum())
        self.params = {"rho": rho}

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
        """The recursion by doubling: each round reaches twice as far back."""
        coloured, carried, previous = values * self._spreads, self._carried, self._previous
        while np.abs(carried).max() > 1e-17:
            coloured = coloured + carried * coloured[..., previous]
            carried, previous = carried * carried[previous], previous[previous]
        return np.asarray(coloured)

    def precisions(self) -> Array:
        inverse = self._spreads**-2
        return np.asarray(inverse + np.bincount(self._previous, self._carried**2 * inverse, len(inverse)))


class Equicorrelation(Whitening):
    def __init__(self, codes: Array, sizes: Array, rho: float) -> None:
        self._codes, self._sizes, self._rho = codes, sizes, rho
        self._of_mean = 1 + (sizes - 1) * rho
        self.log_det = float(np.log(self._of_mean).sum() + (sizes - 1).sum() * math.log1p(-rho))
        self.params = {"rho": rho}

    def _power(self, values: Array, exponent: float) -> Array:
        """Σ to this power, times v."""
        shift = ((self._of_mean / (1 - self._rho)) ** exponent - 1) / self._sizes
        result = (grouped_sums(self._codes, len(shift), values) * shift).take(self._codes, axis=-1)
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
    try:
        matrix = np.asarray(given, np.float64)
    except (TypeError, ValueError) as error:
        raise BetahatError(
            f"{name} must be a matrix, or one of AR1, Exchangeable, GroupVariances and PowerVariance."
        ) from error
    if matrix.shape != (size, size):
        raise DataError(
            f"{name} has shape {matrix.shape}. It must be {size} x {size}: a row and column for each row of the data."
        )
    return matrix


def cholesky_of(matrix: Array, name: str) -> Array:
    if not np.isfinite(matrix).all():
        raise DataError(f"{name} holds missing or infinite values. Give a symmetric positive definite matrix.")
    spreads = np.sqrt(np.abs(matrix.diagonal()))
    if (uneven := np.abs(matrix - matrix.T) > 1e-10 * np.outer(spreads, spreads)).any():
        i, j = np.argwhere(uneven)[0]
        raise DataError(
            f"{name} is not symmetric: entries [{i}, {j}] and [{j}, {i}] differ. Give a symmetric positive definite matrix."
        )
    factor, failed = lapack.dpotrf(matrix, lower=1, clean=1)
    if failed or (factor.diagonal() <= 1e-7 * spreads).any():
        row = failed - 1 if failed else int(np.argmin(factor.diagonal() / spreads))
        raise DataError(
            f"{name} is not positive definite: it leaves row {row} no variance, given the rows before it. "
            "Check it for duplicated rows or correlations that cannot all hold."
        )
    return np.asarray(factor)


@dataclass(frozen=True)
class Curve:
    """Whitenings along one unbounded parameter, which the search looks for between `ends`."""

    at: Any
    ends: tuple[float, float]
    name: str


def _groups(column: Column | None, size: int) -> Categories:
    return Categories(np.zeros(size, np.intp), [""]) if column is None else as_categories(column).compact()


@dataclass(frozen=True)
class AR1:
    """Errors whose correlation is rho^|time difference| within each `group`; rows are in order unless `time` is given."""

    rho: float | None = None
    time: str | None = None
    group: str | None = None

    @property
    def columns(self) -> list[str]:
        return [name for name in (self.time, self.group) if name is not None]

    def bind(self, columns: dict[str, Column], positions: Array, given: dict[str, Column]) -> Whitening | Curve:
        """`columns` are on the rows used, which lie at `positions` among the `given` ones."""
        groups = _groups(None if self.group is None else columns[self.group], len(positions))
        if self.time is not None:
            times = as_numbers(columns[self.time], self.time)
            if not np.isfinite(times).all():
                raise DataError(f"The time {self.time!r} holds an infinite value. Correct it, or set it to missing.")
        else:
            # A row that was left out still takes its step in time.
            times = 1.0 * (
                positions if self.group is None else _ranks(as_categories(given[self.group]).codes)[positions]
            )
        order = np.lexsort((times, groups.codes))
        follows = groups.codes[order[1:]] == groups.codes[order[:-1]]
        later = order[1:][follows]
        previous = np.arange(len(times))
        previous[later] = order[:-1][follows]
        gaps = times[later] - times[previous[later]]
        if not gaps.all():
            row = later[gaps.argmin()]
            where = f" in group {level_label(groups.levels[groups.codes[row]])!r}" if self.group else ""
            raise DataError(
                f"The time {self.time} = {level_label(float(times[row]))} is repeated{where}. Each row needs its own time: "
                "name the column that tells the series apart in group=, or use Exchangeable."
            )
        distinct, which = np.unique(gaps, return_inverse=True)
        whole = not (distinct % 1).any()

        def whitening(sign: float, log_size: float) -> Autoregression:
            carried = np.zeros(len(times))
            carried[later] = (np.exp(log_size * distinct) * (sign**distinct if whole else 1))[which]
            return Autoregression(previous, carried, sign * math.exp(log_size))

        if self.rho is not None:
            if not (-1 < self.rho < 1 and (whole or self.rho >= 0)):
                raise BetahatError(
                    f"rho={self.rho!r} must lie between {-1 if whole else '0, as times are fractional,'} and 1."
                )
            return whitening(math.copysign(1, self.rho), math.log(abs(self.rho)) if self.rho else -math.inf)
        if not len(gaps):
            raise DataError("No group has two rows, so rho cannot be estimated. Check group=, or use lm().")
        # The search is over the correlation at a typical gap, so the unit of time does not matter.
        typical = float(np.median(gaps))

        def at(x: float) -> Autoregression:
            return whitening(math.copysign(1, x), math.log(abs(math.tanh(x))) / typical if x else -math.inf)

        return Curve(at, (-8 if whole and (distinct % 2).any() else 0, 8), "rho")


def _ranks(codes: Array) -> Array:
    """How many earlier rows have the same code."""
    order = np.argsort(codes, kind="stable")
    ranks = np.empty(len(codes), np.intp)
    ranks[order] = np.arange(len(codes)) - np.searchsorted(codes[order], codes[order])
    return ranks


@dataclass(frozen=True)
class Exchangeable:
    """Errors with the one correlation `rho` between any two rows of a `group`."""

    group: str
    rho: float | None = None

    @property
    def columns(self) -> list[str]:
        return [self.group]

    def bind(self, columns: dict[str, Column], positions: Array, given: dict[str, Column]) -> Whitening | Curve:
        codes = _groups(columns[self.group], len(positions)).codes.astype(np.intp)
        sizes = np.bincount(codes)
        largest = int(sizes.max())
        if self.rho is not None:
            if not (lowest := -1 / max(largest - 1, 1)) < self.rho < 1:
                raise BetahatError(
                    f"With groups of up to {largest} rows, rho must lie between {lowest:.4g} and 1, not {self.rho!r}."
                )
            return Equicorrelation(codes, sizes, self.rho)
        if largest < 2:
            raise DataError(f"No level of {self.group!r} has two rows, so rho cannot be estimated. Use lm().")
        # x is half the logarithm of the ratio of the largest group's two eigenvalues.
        return Curve(
            lambda x: Equicorrelation(codes, sizes, math.expm1(2 * x) / (math.expm1(2 * x) + largest)), (-8, 12), "rho"
        )


@dataclass(frozen=True)
class PowerVariance:
    """Independent errors with the standard deviation σ |column|^power."""

    column: str
    power: float | None = None

    @property
    def columns(self) -> list[str]:
        return [self.column]

    def bind(self, columns: dict[str, Column], positions: Array, given: dict[str, Column]) -> Whitening | Curve:
        sizes = np.abs(as_numbers(columns[self.column], self.column))
        if (bad := (sizes == 0) | np.isinf(sizes)).any():
            raise DataError(
                f"{self.column!r} is {sizes[bad.argmax()]:g} in row {positions[bad.argmax()]}, where a power of it gives "
                "no variance. Shift the column, or leave the row out."
            )
        logs = np.log(sizes)
        if self.power is not None:
            return Scaling(np.exp(self.power * logs), {"power": self.power})
        if not (span := float(np.ptp(logs))):
            raise DataError(
                f"{self.column!r} has the same size in every row, so its power cannot be estimated. Use lm()."
            )
        middle = float(logs.mean())

        def at(x: float) -> Scaling:
            return Scaling(np.exp(2 * x / span * (logs - middle)), {"power": 2 * x / span})

        return Curve(at, (-8, 8), "power")


@dataclass(frozen=True)
class GroupVariances:
    """Independent errors with a variance for each level of `column`.

    `cov_params` has each level's standard deviation as a multiple of the first level's.
    """

    column: str

    @property
    def columns(self) -> list[str]:
        return [self.column]

    def bind(self, columns: dict[str, Column], positions: Array, given: dict[str, Column]) -> Categories:
        return in_model_order(as_categories(columns[self.column]))


Structure = AR1 | Exchangeable | PowerVariance | GroupVariances
