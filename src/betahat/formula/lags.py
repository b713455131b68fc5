"""`lag` and `diff`: the value that a series had k periods earlier."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from betahat.arrays import EPS, Array
from betahat.data.columns import Categories, Column, Dates, as_categories, as_numbers, reads_as_number
from betahat.data.combinations import crossed
from betahat.data.periods import UNITS, Period, series_period
from betahat.errors import DataError
from betahat.formula.arguments import bind, constant
from betahat.formula.names import series_arguments
from betahat.formula.syntax import Node

_SAME_TIME = 8 * EPS  # 1.1 - 1 is 0.1 only up to rounding, relative to the times and the lag


def lag_order(call: Node) -> int:
    """The k of `lag(x, k)`. A negative k leads."""
    node = bind(call, ("k", "time", "group")).get("k")
    k = 1.0 if node is None else constant(node) if node.kind in ("number", "prefix") else None
    if not isinstance(k, float) or not k.is_integer() or abs(k) > 2**31:
        raise (node or call).error(
            f"This must be one whole number. Write each lag as a term, as in {call.value}(x, 2, time=t, group=g)."
        )
    return int(k)


class Series:
    """The rows of a table as the series that a call of `lag` or `diff` describes.

    Parameters
    ----------
    call
        The call, whose `time` and `group` are read.
    column_of
        Evaluates an expression on all `size` rows.
    """

    def __init__(self, call: Node, column_of: Callable[[Node], Column], size: int) -> None:
        time, groups = series_arguments(call)
        self.call, self.size = call, size
        codes = crossed([as_categories(column_of(node)) for node in groups]).codes if groups else np.zeros(size, int)
        times = None if time is None else _as_times(column_of(time), time.label)
        self.rows = np.flatnonzero(codes >= 0 if times is None else (codes >= 0) & ~np.isnan(times))
        """The rows that have a place in a series."""
        self.groups = codes[self.rows].astype(np.int64)
        self.times = _row_numbers(self.groups) if times is None else times[self.rows]

    def learn(self) -> tuple[float, ...]:
        """The period of dates, as its unit's place among `UNITS` and its step. New rows may be too few to show it."""
        if not isinstance(self.times, Dates):
            return ()
        period = series_period(self.times, self.groups)
        return float(list(UNITS).index(period.unit)), float(period.step)

    def earlier_rows(self, learnt: tuple[float, ...], row_name: Callable[[int], str]) -> Array:
        """For each row, the row of its series that lies k periods before it, or -1."""
        import pandas as pd

        times, k = self.times, lag_order(self.call)
        if learnt:
            period = Period(list(UNITS)[int(learnt[0])], int(learnt[1]))
            times, k = period.counts(times), k * period.step
        found = np.full(self.size, -1)
        if not len(times):
            return found
        codes, distinct = pd.factorize(np.asarray(times), sort=True)
        slack = _SAME_TIME * (np.abs(distinct) + abs(k)) * (distinct % 1 != 0) if distinct.dtype.kind == "f" else 0
        places = np.minimum(distinct.searchsorted(distinct - k - slack), len(distinct) - 1)
        exists = np.abs(distinct[places] - (distinct - k)) <= slack
        cells = pd.Index(self.groups * len(distinct) + codes)
        if not cells.is_unique:
            second = int(cells.duplicated().argmax())
            first, again = (row_name(self.rows[row]) for row in (int(np.argmax(cells == cells[second])), second))
            raise DataError(
                f"{self.call.label} needs one row for each time, and {first} and {again} have the same. "
                "Name the separate series with group=, or remove the repeated rows."
            )
        earlier = cells.get_indexer(pd.Index(np.where(exists[codes], self.groups * len(distinct) + places[codes], -1)))
        found[self.rows] = np.where(earlier < 0, -1, self.rows[earlier])
        return found


def _as_times(column: Column, label: str) -> Array:
    """Ordered categories count by their place, unless they are numbers."""
    if not isinstance(column, Categories):
        if np.isinf(column).any():
            raise DataError(f"time={label} holds an infinite value. Correct it, or set it to missing.")
        return column.astype(np.int64) if column.dtype.kind in "iu" else column
    if all(map(reads_as_number, column.levels)):
        return np.array([*map(float, column.levels), np.nan])[column.codes]
    if not column.declared:
        raise DataError(
            f"time={label} holds text, such as {column.levels[0]!r}, which does not say how far apart rows are. "
            "Give numbers, dates, or categories declared in time order."
        )
    return np.where(column.codes < 0, np.nan, column.codes)


def _row_numbers(groups: Array) -> Array:
    """Each row's place among the rows of its group."""
    import pandas as pd

    return np.asarray(pd.Series(groups).groupby(groups, sort=False).cumcount())


def lagged(call: Node, values: Column, earlier: Array) -> Column:
    """The column of `lag` or `diff`, from its argument's `values` and each row's `earlier` row."""
    if isinstance(values, Categories) and call.calls("lag"):
        return Categories(np.where(earlier < 0, -1, values.codes[earlier]), values.levels, values.declared)
    numbers = as_numbers(values, call.args[0].label)
    before = np.where(earlier < 0, np.nan, numbers[earlier])
    return before if call.calls("lag") else numbers - before
