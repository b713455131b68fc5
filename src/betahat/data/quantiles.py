"""Exact quantiles of values computed from a source, in memory that does not grow with the rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Chunk
from betahat.data.source import Source
from betahat.data.table import Table

_BINS = 4096
_CHUNK_ROWS = 2**18


@dataclass(frozen=True)
class _Histogram:
    """With each bin's least and greatest value, so that a bin of equal values is known at once."""

    counts: Array
    lows: Array
    highs: Array

    @staticmethod
    def of(values: Array, low: float, high: float) -> _Histogram:
        inside = values[(values >= low) & (values <= high)]
        # Halves, since the width of the range may overflow.
        bins = ((inside / 2 - low / 2) / (high / 2 - low / 2) * (_BINS - 1)).astype(np.intp)
        lows, highs = np.full(_BINS, np.inf), np.full(_BINS, -np.inf)
        np.minimum.at(lows, bins, inside)
        np.maximum.at(highs, bins, inside)
        return _Histogram(np.bincount(bins, minlength=_BINS), lows, highs)

    def __add__(self, other: _Histogram) -> _Histogram:
        return _Histogram(
            self.counts + other.counts, np.minimum(self.lows, other.lows), np.maximum(self.highs, other.highs)
        )


class _Bracket(NamedTuple):
    """A range that holds an order statistic, and its rank among the values in that range."""

    low: float
    high: float
    rank: int

    def narrowed(self, histogram: _Histogram) -> _Bracket:
        ends = np.cumsum(histogram.counts)
        place = min(int(ends.searchsorted(self.rank, side="right")), _BINS - 1)
        low, high, count = histogram.lows[place], histogram.highs[place], histogram.counts[place]
        rank = int(self.rank - ends[place] + count)
        if rank == 0:
            return _Bracket(low, low, 0)
        return _Bracket(high, high, 0) if rank == count - 1 else _Bracket(low, high, rank)


def _histograms(
    values: Callable[[Chunk], Array], ranges: Sequence[tuple[float, float]], chunk: Chunk
) -> tuple[_Histogram, ...]:
    numbers = values(chunk)
    return tuple(_Histogram.of(numbers, low, high) for low, high in ranges)


def quantiles(
    source: Source,
    names: Sequence[str],
    values: Callable[[Chunk], Array],
    probabilities: Array,
    outline: tuple[int, float, float],
) -> Array:
    """R's type 7 quantiles of `values`, whose count, least and greatest are `outline`."""
    if isinstance(source, Table):
        return np.asarray(np.quantile(values(source.chunk(names)), probabilities))
    count, low, high = outline
    places = probabilities * (count - 1)
    below, above = np.floor(places).astype(np.int64), np.ceil(places).astype(np.int64)
    brackets = {rank: _Bracket(low, high, rank) for rank in {*below.tolist(), *above.tolist()}}
    while ranges := list({(low, high) for low, high, _ in brackets.values() if low < high}):
        histograms = source.reduce(names, partial(_histograms, values, ranges), rows=_CHUNK_ROWS)
        found = dict(zip(ranges, histograms, strict=True))
        for rank, bracket in brackets.items():
            if histogram := found.get((bracket.low, bracket.high)):
                brackets[rank] = bracket.narrowed(histogram)
    lower, upper = (np.array([brackets[rank].low for rank in ranks.tolist()]) for ranks in (below, above))
    return np.asarray(lower + (upper - lower) * (places - below))
