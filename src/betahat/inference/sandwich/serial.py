"""Covariances for errors that are correlated over a column of times: Bartlett's kernel, and the cosine estimator."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Categories, Column, Dates, as_numbers, is_labelled
from betahat.data.periods import series_period
from betahat.errors import BetahatError, DataError, warn
from betahat.inference.covariance import Covariance
from betahat.inference.df import Wishart
from betahat.inference.sandwich.clusters import Clustering
from betahat.inference.sandwich.newey_west import default_lags
from betahat.inference.sandwich.scores import Scores, slices
from betahat.inference.sandwich.sums import cell_sums, meat_of
from betahat.linalg.cells import Cells
from betahat.linalg.grouping import membership
from betahat.linalg.products import cross_product
from betahat.linalg.rows import Block, Rows, as_array

_MOST_VALUES = 2**27
"""The most numbers that the scores of all times and groups may take: 1 GB, which the work holds about twice."""


def time_index(rows: Rows) -> Any:
    """The dates that label a pandas frame's rows, if any: its index, or the only level of it that holds dates."""
    table = rows.in_table()
    if table is None or not hasattr(index := table.index, "get_level_values"):
        return None
    import pandas as pd

    levels = [index.get_level_values(level) for level in range(index.nlevels)]
    dated = [level for level in levels if isinstance(level, (pd.DatetimeIndex, pd.PeriodIndex))]
    return dated[0].rename(dated[0].name or "the index") if len(dated) == 1 else None


@dataclass(frozen=True)
class Series:
    """The scores summed within each group and time, sorted by group and then by time."""

    sums: Any
    times: Array
    groups: Array
    label: str
    unit: str
    """What `times` count, where they are dates."""

    @staticmethod
    def of(scores: Scores, time: Any, group: Any) -> Series:
        """`time` None stands for the rows' order within each group."""
        grouping = None if group is None else Clustering.of(scores.rows, group, "group")
        if grouping is not None and len(grouping.ways) > 1:
            raise BetahatError('group= takes one column. For the combinations of two, write "a:b".')
        rows, name = scores.rows if grouping is None else grouping.rows, ""
        if time is not None:
            rows, name = rows.with_option("time", time)
        label = str(getattr(time, "name", None) or name.strip("<>") or "row order")
        extra = [*([name] if name else []), *(grouping.names if grouping else [])]

        def times_of(block: Block) -> Array:
            if block.freq is not None and (not name or grouping):
                raise BetahatError("Rows with frequencies have no order in time. Repeat the rows, or use another kind.")
            return _numbers(block.extra[name], label, block) if name else as_array(block.positions)

        def distinct_in(block: Block) -> tuple[list[Array], int]:
            return [_distinct(times_of(block))], int(bool(name) and isinstance(block.extra[name], Dates))

        if not name and rows.in_table() is None:
            raise BetahatError("This covariance needs time= for data that are not in memory. Name the column of times.")
        parts, is_dated = rows.reduce(distinct_in, extra=extra)
        distinct = _distinct(np.concatenate(parts))
        if not scores.is_sparse:
            _check_size((len(distinct) if grouping is None else rows.count) * len(scores.outer))
        levels = range(len(distinct))

        def sums(block: Block) -> Cells:
            times = Categories(distinct.searchsorted(times_of(block)), levels)
            return cell_sums(scores, block, [[times, *([grouping.factor(block)] if grouping else [])]])[0]

        cells = rows.reduce(sums, extra=extra).settled()
        dated, *others = (way[0] for way in cells.ways)
        times = distinct[dated.codes if dated.levels == levels else np.array(dated.levels)[dated.codes]]
        groups = np.unique(others[0].codes, return_inverse=True)[1] if others else np.zeros(len(times), np.intp)
        unit = ""
        if is_dated:
            period = series_period(times, groups)
            times, unit = period.numbers(times), str(period)
        order = np.lexsort((times, groups))
        times, groups = times[order], groups[order]
        if not name:
            times = np.arange(len(times)) - groups.searchsorted(groups)
        # Different dates can fall in one period.
        is_new = np.append(True, (np.diff(times) != 0) | (np.diff(groups) != 0))
        places = np.empty(len(order), np.intp)
        places[order] = np.cumsum(is_new) - 1
        total = membership(places, int(is_new.sum())).tocsr() @ cells.total()
        within = "" if grouping is None else f" within {grouping.label()}"
        return Series(total, (times[is_new] - times.min()).astype(np.float64), groups[is_new], label + within, unit)

    @property
    def steps(self) -> Array:
        """The distances between successive times of a group."""
        return np.asarray(np.diff(self.times)[np.diff(self.groups) == 0])


def _distinct(times: Array) -> Array:
    """`np.unique` by a sort, which for millions of distinct integers is several times quicker than its hashing."""
    times = np.sort(times)
    return np.delete(times, np.flatnonzero(times[1:] == times[:-1]))


def _numbers(column: Column, label: str, block: Block) -> Array:
    if not isinstance(column, Categories):
        times = np.asarray(column, np.float64 if column.dtype.kind == "f" else None)
    elif is_labelled(column):
        times = as_numbers(column, label)
    elif all(isinstance(level, (int, float)) for level in column.levels):
        times = np.array([*column.levels, np.nan], np.float64)[column.codes]
    else:
        raise DataError(
            f"The time {label!r} holds text, such as {column.levels[0]!r}, which has no distances. "
            "Convert it to dates, as with pandas.to_datetime, or to numbers."
        )
    if not (known := np.isfinite(times)).all():
        raise DataError(
            f"The time {label!r} is missing in {block.row_name(int(known.argmin()))}, which was fitted. "
            "Fill it in, or drop such rows and fit again."
        )
    return times


def _check_size(values: float) -> None:
    if values > _MOST_VALUES:
        raise DataError(
            f"The scores of all times need {values * 16 / 1e9:,.1f} GB, and the limit is {_MOST_VALUES * 16 / 1e9:.1f} "
            "GB. Use cluster=, which works at any size, or fewer columns or lags."
        )


def bartlett(scores: Scores, series: Series, lags: int | None, pooled: bool) -> Covariance:
    """The weight 1 - d / (lags + 1) for scores of one group at the distance d in time.

    That is Newey and West's (1987) covariance, or Driscoll and Kraay's (1998) where many rows are `pooled` at a time.
    """
    count, steps = len(_distinct(series.times)), series.steps
    if lags is None:
        # The rule counts observations, which may lie several units of time apart.
        lags = max(round((default_lags(count) + 1) * (float(np.median(steps)) if len(steps) else 1)) - 1, 0)
    elif lags and len(steps) and lags + 1 <= steps.min():
        warn(
            f"lags={lags} reaches no other time, since the nearest lie {steps.min():g} apart. "
            "Give lags in the units of time=, or number the periods."
        )
    if pooled and count < 2:
        raise DataError("All rows have the same time, so no variance can be estimated. Check time=.")
    # Two scores' weight is the share of a sliding window's positions that hold both.
    width = lags + 1
    enter = series.times + series.groups * (series.times.max() + width)
    edges = _distinct(np.append(enter, enter + width))
    stops, starts = enter.searchsorted(edges[:-1], "right"), (enter + width).searchsorted(edges[:-1], "right")
    filled = stops > starts
    starts, stops, weights = starts[filled], stops[filled], np.diff(edges)[filled] / width
    if scores.is_sparse:
        meat = meat_of(scores, [(_sparse_windows(series.sums, starts, stops), weights)])
    else:
        running = np.zeros((len(enter) + 1, series.sums.shape[1]))
        np.cumsum(series.sums, axis=0, out=running[1:])
        parts = slices(len(starts), running.shape[1])
        windows = (cross_product((running[stops[part]] - running[starts[part]]).T, weights[part]) for part in parts)
        meat = scores.meat(np.asarray(sum(windows)))
    name, df = (
        ("Driscoll-Kraay", min(scores.classical.df, count - 1)) if pooled else ("Newey-West", scores.classical.df)
    )
    label = f"{name}, {lags} lags in {series.label}" + (f", by {series.unit}" if series.unit else "")
    return Covariance(scores.scale, df, label, meat)


def _sparse_windows(sums: Any, starts: Array, stops: Array) -> Any:
    from scipy.sparse import csr_array

    ends = np.append(0, np.cumsum(stops - starts))
    _check_size(3 * ends[-1] + 3 * np.minimum(sums.indptr[stops] - sums.indptr[starts], sums.shape[1]).sum())
    members = np.arange(ends[-1]) + np.repeat(starts - ends[:-1], stops - starts)
    return csr_array((np.ones(len(members)), members, ends), (len(starts), sums.shape[0])) @ sums


def cosine(scores: Scores, series: Series) -> Covariance:
    """The equal-weighted cosine estimator of Lazarus, Lewis, Stock and Watson (2018).

    It averages the squares of the scores' first B = 0.4 T^(2/3) cosine transforms, which are nearly independent, so
    that tests have B degrees of freedom. The T times are taken in order: a gap only weakens the correlation across it.
    """
    from scipy.fft import dct

    count, sums = len(series.times), series.sums
    if count < 3:
        raise DataError(f"There are only {count} times, too few for a long-run variance. Use cluster= by unit.")
    if scores.is_sparse:
        _check_size(count * sums.shape[1])
        sums = sums.toarray()
    nearest = round(0.4 * count ** (2 / 3))
    terms = max(nearest - (125 * nearest**3 > 8 * count**2), 1)  # rounded down in whole numbers, which is exact
    meat = meat_of(scores, [(dct(sums, axis=0, norm="ortho")[1 : terms + 1], count / terms)])
    label = f"equal-weighted cosine, {terms} term{'s' * (terms > 1)} in {series.label}"
    return Covariance(scores.scale, terms, label, meat, df_rule=Wishart(terms))
