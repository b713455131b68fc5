"""Exact quantiles of values computed from a source, in memory that does not grow with the rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Chunk
from betahat.data.source import Source
from betahat.data.table import Table

_BINS = 4096


@dataclass(frozen=True)
class _Histogram:
    """With each bin's least and greatest value, so that a bin of equal values is known at once."""

    counts: Array
    lows: Array
    highs: Array

    @staticmethod
    def of(values: Array, low: float, high: float) -> _Histogram:
        inside = values[(values >= low) & (values <= high)]
        bins = ((inside / 2 - low / 2) / (high / 2 - low / 2) * (_BINS - 1)).astype(np.intp)
        lows, highs = np.full(_BINS, np.inf), np.full(_BINS, -np.inf)
        np.minimum.at(lows, bins, inside)
        np.maximum.at(highs, bins, inside)
        return _Histogram(np.bincount(bins, minlength=_BINS), lows, highs)

    def __add__(self, other: _Histogram) -> _Histogram:
        return _Histogram(
            self.counts + other.counts, np.minimum(self.lows, other.lows), np.maximum(self.highs, other.highs)
        )


def quantiles(
    source: Source,
    names: Sequence[str],
    values: Callable[[Chunk], Array],
    probabilities: Array,
    outline: tuple[int, float, float],
) -> Array:
    """R's type 7 quantiles of `values`, whose count, least and greatest are `outline`. Each pass narrows them 4096-fold."""
    if isinstance(source, Table):
        return np.asarray(np.quantile(values(source.chunk(names)), probabilities))
    count, low, high = outline
    places = probabilities * (count - 1)
    below, above = np.floor(places).astype(np.int64), np.ceil(places).astype(np.int64)
    # For each rank: the range that holds it, and its rank within that range.
    brackets = {rank: (low, high, rank) for rank in {*below.tolist(), *above.tolist()}}
    while ranges := list({(low, high) for low, high, _ in brackets.values() if low < high}):

        def histograms(chunk: Chunk, ranges: list[tuple[float, float]] = ranges) -> tuple[_Histogram, ...]:
            numbers = values(chunk)
            return tuple(_Histogram.of(numbers, *ends) for ends in ranges)

        found = dict(zip(ranges, source.reduce(names, histograms, rows=2**18), strict=True))
        for rank, (low, high, within) in brackets.items():
            if histogram := found.get((low, high)):
                ends = np.cumsum(histogram.counts)
                place = min(int(ends.searchsorted(within, side="right")), _BINS - 1)
                within, low, high = (
                    int(within - ends[place] + histogram.counts[place]),
                    histogram.lows[place],
                    histogram.highs[place],
                )
                last = within == histogram.counts[place] - 1
                brackets[rank] = (low, low, 0) if not within else (high, high, 0) if last else (low, high, within)
    lower, upper = (np.array([brackets[rank][0] for rank in ranks.tolist()]) for ranks in (below, above))
    return np.asarray(lower + (upper - lower) * (places - below))
