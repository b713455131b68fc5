"""The error covariances of `gls`. Bound to the rows, each gives a whitening, or a family of them to search."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Categories, Column, as_categories, as_numbers, level_label
from betahat.data.levels import in_model_order
from betahat.errors import BetahatError, DataError
from betahat.models.gls.whitening import Autoregression, Equicorrelation, Lags, Scaling, Whitening

_FAR = 8.0
"""The end of a search. A correlation is then within 1e-6 of its limit, and variances differ by a factor of 1e13."""
_LARGEST_LOG = 250  # of a standard deviation whose square leaves room for the data's own size


@dataclass(frozen=True)
class Curve:
    """Whitenings along one unbounded coordinate, which is 0 for independent, equal errors."""

    at: Callable[[float], Whitening]
    ends: tuple[float, float]
    name: str
    reported: Callable[[float], Whitening] | None = None
    """The same on the scale that σ is defined on, where the search needs a safer one."""


def _check_number(name: str, value: object) -> None:
    if value is not None and not (isinstance(value, numbers.Real) and math.isfinite(value)):
        raise BetahatError(
            f"{name}={value!r} must be a finite number, or None to estimate it. Name columns by keyword."
        )


@dataclass(frozen=True)
class AR1:
    """Errors whose correlation is rho^|time difference| within each `group`. Without `time`, rows are in order."""

    rho: float | None = None
    time: str | None = None
    group: str | None = None

    def __post_init__(self) -> None:
        _check_number("rho", self.rho)

    @property
    def columns(self) -> list[str]:
        return [name for name in (self.time, self.group) if name is not None]

    def bind(self, columns: dict[str, Column], positions: Array, given: dict[str, Column]) -> Whitening | Curve:
        """`columns` are on the rows used, which lie at `positions` among the `given` ones."""
        groups = None if self.group is None else as_categories(columns[self.group])
        lags = self._lags(self._times(columns, positions, given), groups)
        if self.rho is not None:
            if not (-1 < self.rho < 1 and (lags.whole or self.rho >= 0)):
                lowest = "-1" if lags.whole else "0, as times are fractional,"
                raise BetahatError(f"rho={self.rho!r} must lie between {lowest} and 1.")
            return Autoregression(lags, _log_size(self.rho), self.rho < 0)
        if len(lags.gaps) == 1:
            raise DataError("No group has two rows, so rho cannot be estimated. Check group=, or use lm().")
        # The search is over the correlation at a typical gap, so the unit of time does not matter.
        typical = lags.typical()
        lowest_end = -_FAR if lags.whole and lags.odd.any() else 0.0
        return Curve(
            lambda x: Autoregression(lags, _log_size(math.tanh(x)) / typical, x < 0), (lowest_end, _FAR), "rho"
        )

    def _times(self, columns: dict[str, Column], positions: Array, given: dict[str, Column]) -> Array:
        if self.time is None:
            # A row that was left out still takes its step in time.
            steps = positions if self.group is None else _ranks(as_categories(given[self.group]).codes)[positions]
            return steps.astype(np.float64)
        times = as_numbers(columns[self.time], self.time)
        if not np.isfinite(times).all():
            raise DataError(f"The time {self.time!r} holds an infinite value. Correct it, or set it to missing.")
        return times

    def _lags(self, times: Array, groups: Categories | None) -> Lags:
        codes = np.zeros(len(times), np.intp) if groups is None else groups.codes
        follows = codes[1:] == codes[:-1]
        if (codes[1:] >= codes[:-1]).all() and ((times[1:] > times[:-1]) | ~follows).all():
            order = np.arange(len(times))
        else:
            order = np.lexsort((times, codes))
            follows = codes[order[1:]] == codes[order[:-1]]
        later, earlier = order[1:][follows], order[:-1][follows]
        previous, gaps = np.arange(len(times)), np.full(len(times), np.inf)
        previous[later], gaps[later] = earlier, times[later] - times[earlier]
        if not gaps.all():
            row = gaps.argmin()
            where = "" if groups is None else f" in group {level_label(groups.levels[codes[row]])!r}"
            raise DataError(
                f"The time {self.time} = {level_label(float(times[row]))} is repeated{where}. Each row needs its own "
                "time: name the column that tells the series apart in group=, or use Exchangeable."
            )
        return Lags.of(previous, gaps)


def _log_size(correlation: float) -> float:
    return math.log(abs(correlation)) if correlation else -math.inf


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

    def __post_init__(self) -> None:
        _check_number("rho", self.rho)

    @property
    def columns(self) -> list[str]:
        return [self.group]

    def bind(self, columns: dict[str, Column], positions: Array, given: dict[str, Column]) -> Whitening | Curve:
        codes = as_categories(columns[self.group]).compact().codes.astype(np.intp)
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

        def at(x: float) -> Equicorrelation:
            """x is half the logarithm of the ratio of the largest group's two eigenvalues."""
            excess = math.expm1(2 * x)
            return Equicorrelation(codes, sizes, excess / (excess + largest))

        return Curve(at, (-_FAR, 1.5 * _FAR), "rho")


@dataclass(frozen=True)
class PowerVariance:
    """Independent errors with the standard deviation σ |column|^power."""

    column: str
    power: float | None = None

    def __post_init__(self) -> None:
        _check_number("power", self.power)

    @property
    def columns(self) -> list[str]:
        return [self.column]

    def bind(self, columns: dict[str, Column], positions: Array, given: dict[str, Column]) -> Whitening | Curve:
        sizes = np.abs(as_numbers(columns[self.column], self.column))
        if (bad := (sizes == 0) | np.isinf(sizes)).any():
            raise DataError(
                f"{self.column!r} is {sizes[bad.argmax()]:g} in row {positions[bad.argmax()]}, where a power of it "
                "gives no variance. Shift the column, or leave the row out."
            )
        logs = np.log(sizes)

        def at_power(power: float) -> Scaling:
            if abs(power) * np.abs(logs).max() > _LARGEST_LOG:
                raise DataError(
                    f"{self.column!r} to the power {power:.4g} is beyond the range of numbers. "
                    "Divide the column by its mean, or shift it nearer to 0."
                )
            return Scaling(np.exp(power * logs), {"power": power})

        if self.power is not None:
            return at_power(self.power)
        if not (span := float(np.ptp(logs))):
            raise DataError(
                f"{self.column!r} has the same size in every row, so its power cannot be estimated. Use lm()."
            )
        centred = logs - logs.mean()
        return Curve(
            lambda x: Scaling(np.exp(2 * x / span * centred), {"power": 2 * x / span}),
            (-_FAR, _FAR),
            "power",
            lambda x: at_power(2 * x / span),
        )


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
