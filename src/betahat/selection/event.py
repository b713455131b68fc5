"""The selection event: the data for which a search chooses the model that it did."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from betahat.arrays import Array
from betahat.runtime.progress import progress
from betahat.selection.rivals import unbeaten_intervals
from betahat.selection.search import Search
from betahat.selection.stepwise_line import same_end_intervals

_DIRECTIONS_AT_ONCE = 64
_REMEMBERED = 16


class SelectionEvent:
    """What `inference.truncated` needs to know of a search. It holds no rows, so a saved fit keeps it."""

    def __init__(self, search: Search, chosen: frozenset[int], embedding: Array | Callable[[], Array]) -> None:
        """`embedding` may be a function, to be called at first use."""
        self.search, self.chosen, self._embedding = search, chosen, embedding
        self._remembered: dict[bytes, Array] = {}

    @cached_property
    def embedding(self) -> Array:
        """The chosen fit's orthonormal basis, in the coordinates of the candidates' matrix."""
        return self._embedding() if callable(self._embedding) else self._embedding

    @property
    def df(self) -> int:
        """The residual degrees of freedom of the model with every candidate."""
        return self.search.candidates.df

    @property
    def sigma(self) -> float:
        """That model's estimate of σ, which the search does not bias. It is 0 for a perfect fit."""
        candidates = self.search.candidates
        return abs(candidates.matrix[-1, -1]) * candidates.unit / math.sqrt(self.df) if self.df else math.nan

    def moves(self, directions: Array, nulls: Array) -> Array:
        """How far the fitted values can move along each unit row of `directions` without changing the choice.

        The result is directions x intervals x 2, padded with empty intervals. `nulls` are the moves that would make
        each hypothesis hold, where the intervals matter most.
        """
        key = directions.tobytes() + nulls.tobytes()
        if key not in self._remembered:
            if len(self._remembered) == _REMEMBERED:
                self._remembered.clear()
            self._remembered[key] = self._moves(directions, nulls)
        return self._remembered[key]

    def _moves(self, directions: Array, nulls: Array) -> Array:
        search, unit, found = self.search, self.search.candidates.unit, []
        step = max(_DIRECTIONS_AT_ONCE, len(self.embedding))
        intervals_of = unbeaten_intervals if search.method == "exhaustive" else same_end_intervals
        for start in range(0, len(directions), step):
            lines, own = self.embedding @ directions[start : start + step].T, nulls[start : start + step] / unit
            with progress("Allowing for the search") as report:
                found += intervals_of(search, self.chosen, lines, own, self.sigma / unit, report)
        moves = np.zeros((len(found), max(map(len, found)), 2))
        for padded, intervals in zip(moves, found, strict=True):
            padded[: len(intervals)] = intervals * unit
        return moves
