"""The error covariances that a user gives `gls`. Bound to the rows, each is a whitening, or a family to search."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Column, Dates, as_categories, as_numbers, level_label
from betahat.data.levels import in_model_order
from betahat.data.periods import series_period
from betahat.errors import BetahatError, DataError
from betahat.models.gls.correlations import Autoregressive, Equicorrelated, GroupSizes
from betahat.models.gls.families import CorrelationCurve, PowerCurve, VarianceGroups
from betahat.models.gls.unstructured import MOST_VISITS, Visits
from betahat.models.gls.whitening import Autoregression, Equicorrelation, Lags, Scaling, Whitening

Columns = dict[str, Column]
_WHOLE_STEPS = (
    "rho is estimated as 0, since it cannot be negative where the gaps in time are fractional or all even. If "
    "neighbouring rows may be negatively correlated, count time in whole steps: 1, 2, 3."
)


def _check_number(name: str, value: object) -> None:
    if value is not None and not (isinstance(value, numbers.Real) and math.isfinite(value)):
        raise BetahatError(
            f"{name}={value!r} must be a finite number, or None to estimate it. Name columns by keyword."
        )


@dataclass(frozen=True)
class AR1:
    """Autoregressive errors: two rows of a group have the correlation rho^|difference in time|.

    Parameters
    ----------
    rho
        The correlation at one unit of time, or None to estimate it.
    time
        A column of numbers, or of dates, which count in the series' own period. Without it, the rows are in order.
    group
        The column that tells independent series apart. Without it, all rows are one series.
    """

    rho: float | None = None
    time: str | None = None
    group: str | None = None

    def __post_init__(self) -> None:
        _check_number("rho", self.rho)

    @property
    def columns(self) -> list[str]:
        """The columns that it reads."""
        return [name for name in (self.time, self.group) if name is not None]

    def bind(self, columns: Columns, positions: Array, given: Columns) -> Whitening | CorrelationCurve:
        """Σ if it is known, and else its family. `columns` are on the rows used: `positions` among those `given`."""
        if self.rho is None:
            return self.curve(columns, positions, given)
        lags = self._lags(columns, positions, given)
        if not (-1 < self.rho < 1 and (lags.whole or self.rho >= 0)):
            lowest = "-1" if lags.whole else "0, as times are fractional,"
            raise BetahatError(f"rho={self.rho!r} must lie between {lowest} and 1.")
        return Autoregression(lags, math.log(abs(self.rho)) if self.rho else -math.inf, self.rho < 0)

    def curve(self, columns: Columns, positions: Array, given: Columns) -> CorrelationCurve:
        """The family of Σ, whether or not rho is known. The unit of time does not matter to it."""
        lags = self._lags(columns, positions, given)
        if len(lags.gaps) == 1:
            raise DataError("No group has two rows, so rho cannot be estimated. Check group=, or use lm().")
        is_signed = lags.whole and bool(lags.odd.any())
        step = 1.0 if is_signed else float(lags.gaps[0])
        known = None if self.rho is None else math.atanh(self.rho if is_signed else abs(self.rho) ** step)
        multiples = lags.gaps[:-1] / step
        is_regular = not is_signed and np.allclose(multiples, multiples.round(), rtol=1e-9, atol=0)
        place = partial(_place_in_time, step / lags.typical(), is_signed)
        return CorrelationCurve(partial(Autoregressive, lags, step), place, known, _WHOLE_STEPS * is_regular)

    def times(self, columns: Columns, positions: Array, given: Columns) -> Array:
        """The time of each row used, in the unit that rho refers to."""
        if self.time is None:
            # A row that was left out still takes its step in time.
            steps = positions if self.group is None else _ranks(as_categories(given[self.group]).codes)[positions]
            return steps.astype(np.float64)
        times = as_numbers(columns[self.time], self.time)
        if not np.isfinite(times).all():
            raise DataError(f"The time {self.time!r} holds an infinite value. Correct it, or set it to missing.")
        if isinstance(columns[self.time], Dates):
            groups = None if self.group is None else as_categories(columns[self.group]).codes
            return series_period(times, groups).numbers(times).astype(np.float64)
        return times

    def _lags(self, columns: Columns, positions: Array, given: Columns) -> Lags:
        times = self.times(columns, positions, given)
        groups = None if self.group is None else as_categories(columns[self.group])
        codes = np.zeros(len(times), np.intp) if groups is None else groups.codes
        follows = codes[1:] == codes[:-1]
        previous = np.arange(len(times))
        if (codes[1:] >= codes[:-1]).all() and ((times[1:] > times[:-1]) | ~follows).all():
            previous[1:] -= follows
            is_first = np.append(True, ~follows)
        else:
            order = np.lexsort((times, codes))
            follows = codes[order[1:]] == codes[order[:-1]]
            previous[order[1:][follows]] = order[:-1][follows]
            is_first = previous == np.arange(len(times))
        gaps = times - times[previous]
        gaps[is_first] = np.inf
        if not gaps.all():
            row = gaps.argmin()
            where = "" if groups is None else f" in group {level_label(groups.levels[codes[row]])!r}"
            is_dated = isinstance(columns[str(self.time)], Dates)
            value = as_numbers(columns[str(self.time)], "")[row]
            raise _repeated(
                self.time, np.datetime64(round(value * 86400), "s") if is_dated else level_label(float(value)), where
            )
        return Lags.of(previous, gaps)


def _repeated(time: str | None, value: object, where: str) -> DataError:
    return DataError(
        f"The time {time} = {value} is repeated{where}. Each row needs its own time: name the column that tells the "
        "series apart in group=, or use Exchangeable."
    )


def _place_in_time(share: float, is_signed: bool, values: Array) -> Array:
    """The x at which rows a typical gap apart have the correlation tanh(value). x is for `share` of that gap."""
    with np.errstate(divide="ignore"):
        logs = -2 * share * np.arctanh(np.exp(-2 * np.abs(values)))
        return np.asarray(-np.log(np.tanh(-logs / 2)) / 2 * (np.sign(values) if is_signed else values > 0) + 0.0)


def _ranks(codes: Array) -> Array:
    """How many earlier rows have the same code."""
    order = np.argsort(codes, kind="stable")
    ranks = np.empty(len(codes), np.intp)
    ranks[order] = np.arange(len(codes)) - np.searchsorted(codes[order], codes[order])
    return ranks


@dataclass(frozen=True)
class Exchangeable:
    """Errors with one correlation between any two rows of a group: compound symmetry.

    Parameters
    ----------
    group
        The column of the groups.
    rho
        The correlation, which may be negative, or None to estimate it.
    """

    group: str
    rho: float | None = None

    def __post_init__(self) -> None:
        _check_number("rho", self.rho)

    @property
    def columns(self) -> list[str]:
        """The columns that it reads."""
        return [self.group]

    def bind(self, columns: Columns, positions: Array, given: Columns) -> Whitening | CorrelationCurve:
        """As in `AR1`."""
        if self.rho is None:
            return self.curve(columns, positions, given)
        groups = self._groups(columns)
        if not (lowest := -1 / max((largest := groups.distinct[-1]) - 1, 1)) < self.rho < 1:
            raise BetahatError(
                f"With groups of up to {largest} rows, rho must lie between {lowest:.4g} and 1, not {self.rho!r}."
            )
        return Equicorrelation(groups.codes, groups.sizes, self.rho)

    def curve(self, columns: Columns, positions: Array, given: Columns) -> CorrelationCurve:
        """As in `AR1`."""
        groups = self._groups(columns)
        if (largest := groups.distinct[-1]) < 2:
            raise DataError(f"No level of {self.group!r} has two rows, so rho cannot be estimated. Use lm().")
        known = None if self.rho is None else math.log1p(largest * self.rho / (1 - self.rho)) / 2
        return CorrelationCurve(
            partial(Equicorrelated, groups), lambda values: np.where(values > 0, 1.5, 1) * values, known
        )

    def _groups(self, columns: Columns) -> GroupSizes:
        return GroupSizes.of(as_categories(columns[self.group]).compact().codes.astype(np.intp))


@dataclass(frozen=True)
class Unstructured:
    """Errors with any covariance matrix over the visits of a group, as in a mixed model for repeated measures.

    Parameters
    ----------
    time
        The column of the visits, a factor whatever its type. A group may miss any of them.
    group
        The column of the independent groups, such as patients.

    Examples
    --------
    >>> fit = bh.gls("y ~ baseline + arm * visit", trial, cov=bh.Unstructured("visit", group="patient"))
    >>> fit.cov_matrix
    """

    time: str
    group: str

    @property
    def columns(self) -> list[str]:
        """The columns that it reads."""
        return [self.time, self.group]

    def bind(self, columns: Columns, positions: Array, given: Columns) -> Visits:
        """As in `AR1`."""
        visits, groups = in_model_order(as_categories(columns[self.time])), as_categories(columns[self.group]).compact()
        if len(visits.levels) > MOST_VISITS:
            raise DataError(
                f"{self.time!r} has {len(visits.levels):,} levels, and an unstructured covariance takes at most "
                f"{MOST_VISITS}. Give the planned visit and not the actual time, or use AR1(time={self.time!r}, ...)."
            )
        labels, codes = list(map(level_label, visits.levels)), groups.codes.astype(np.intp)
        if (counts := np.bincount(codes * len(labels) + visits.codes)).max() > 1:
            group, visit = divmod(int(counts.argmax()), len(labels))
            raise _repeated(self.time, labels[visit], f" in group {level_label(groups.levels[group])!r}")
        return Visits.of(codes, visits.codes.astype(np.intp), labels)


@dataclass(frozen=True)
class PowerVariance:
    """Errors with the standard deviation σ |column|^power.

    Parameters
    ----------
    column
        A numeric column without zeros.
    power
        The exponent, or None to estimate it.
    """

    column: str
    power: float | None = None

    def __post_init__(self) -> None:
        _check_number("power", self.power)

    @property
    def columns(self) -> list[str]:
        """The columns that it reads."""
        return [self.column]

    def bind(self, columns: Columns, positions: Array, given: Columns) -> Scaling | PowerCurve:
        """As in `AR1`."""
        sizes = np.abs(as_numbers(columns[self.column], self.column))
        if (bad := (sizes == 0) | np.isinf(sizes)).any():
            raise DataError(
                f"{self.column!r} is {sizes[bad.argmax()]:g} in row {positions[bad.argmax()]}, where a power of it "
                "gives no variance. Shift the column, or leave the row out."
            )
        curve = PowerCurve(self.column, np.log(sizes))
        if self.power is not None:
            return curve.scaling(self.power)
        if not np.ptp(curve.logs):
            raise DataError(
                f"{self.column!r} has the same size in every row, so its power cannot be estimated. Use lm()."
            )
        return curve


@dataclass(frozen=True)
class GroupVariances:
    """Errors with a variance for each level of a column. Tests of the levels' means are then Welch's.

    Parameters
    ----------
    column
        A factor, whatever its type. `cov_params` has each level's standard deviation over the first level's.
    """

    column: str

    @property
    def columns(self) -> list[str]:
        """The columns that it reads."""
        return [self.column]

    def bind(self, columns: Columns, positions: Array, given: Columns) -> VarianceGroups:
        """As in `AR1`."""
        groups = in_model_order(as_categories(columns[self.column]))
        return VarianceGroups(groups.codes.astype(np.intp), list(map(level_label, groups.levels)))


CorrelationStructure = AR1 | Exchangeable | Unstructured
VarianceStructure = PowerVariance | GroupVariances


@dataclass(frozen=True)
class Combined:
    """A correlation with a variance structure: what a list as `cov` stands for."""

    correlation: CorrelationStructure
    variance: VarianceStructure

    @property
    def columns(self) -> list[str]:
        """The columns that it reads."""
        return list(dict.fromkeys(self.correlation.columns + self.variance.columns))


Structure = CorrelationStructure | VarianceStructure
"""What can be bound to rows on its own."""


def structure_of(cov: Any) -> Structure | Combined | None:
    """The structure that the option `cov` names, or None for a matrix."""
    if isinstance(cov, (Structure, Combined)):
        parts = [part for part in parts_of(cov) if part is not None]
    elif not isinstance(cov, (list, tuple)) or not any(isinstance(part, Structure) for part in cov):
        return None
    else:
        parts = list(cov)
    correlations = [part for part in parts if isinstance(part, CorrelationStructure)]
    variances = [part for part in parts if isinstance(part, VarianceStructure)]
    if len(correlations) > 1 or len(variances) > 1 or len(correlations) + len(variances) < len(parts):
        raise BetahatError(
            "A list as cov takes one correlation (AR1, Exchangeable or Unstructured) and one variance structure "
            "(GroupVariances or PowerVariance). For several levels of grouping, use lmer()."
        )
    for part in parts:
        if not all(isinstance(name, str) for name in part.columns):
            raise BetahatError(
                f"{type(part).__name__} takes the names of columns. Add the values to the data as a column."
            )
    if len(parts) == 1:
        return parts[0]
    # An unstructured matrix has a variance for each visit already.
    if isinstance(first := correlations[0], Unstructured) and variances[0] == GroupVariances(first.time):
        return first
    return Combined(first, variances[0])


def parts_of(structure: Structure | Combined) -> tuple[CorrelationStructure | None, VarianceStructure | None]:
    """The correlation and the variance structure, either of which may be absent."""
    if isinstance(structure, Combined):
        return structure.correlation, structure.variance
    return (structure, None) if isinstance(structure, CorrelationStructure) else (None, structure)
