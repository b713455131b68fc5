"""Where along a line of responses y + s d a stepwise search ends in the same model, by whichever path.

Every model's RSS is a quadratic in s. So a fine grid of s goes through the search at once, parting where its points
take different steps, and the places where the outcome changes are then narrowed down in the same way.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from betahat.arrays import Array
from betahat.selection.search import Search
from betahat.selection.stepwise import best_moves, first_terms, movable

_FINEST, _COARSEST, _FARTHEST = 1 / 15, 0.4, 45
"""The grid's steps near the data and the hypothesis, and its reach from them, in units of σ."""
_REMEMBERED_MODELS = 4096
_PARTS = (6, 16, 128, 128)
"""Into how many parts each round cuts the step that holds an edge: few while its points still take many paths."""


def _grid(terms: int) -> Array:
    """Steps grow with the distance. Beyond 20 terms they start longer, as each point takes a path of its own."""
    step = min(_FINEST * max(terms / 20, 1) ** 3, _COARSEST)
    near = np.arange(0, 2.6, step)
    half = np.sinh(np.append(near, np.arange(np.arcsinh(_FARTHEST), near[-1], -max(step, 0.25))[::-1]))
    return np.concatenate([-half[:0:-1], half])


def same_end_intervals(
    search: Search,
    chosen: frozenset[int],
    lines: Array,
    nulls: Array,
    sigma: float,
    report: Callable[[float | None, str], None],
) -> list[Array]:
    """For each column d of `lines`, the intervals of s in which the search ends in the `chosen` terms."""
    count, ends_there = lines.shape[1], _Walks(search, chosen, lines, report)
    steps = sigma * _grid(len(search.candidates.spans) - len(search.keep))
    grid = np.sort(np.hstack([np.tile(steps, (count, 1)), nulls[:, None] + steps]))
    inside = ends_there(np.arange(count), grid) | (grid == 0)
    owners, places = np.nonzero(inside[:, 1:] != inside[:, :-1])
    # Each edge lies between a point inside and one outside.
    kept, lost = (grid[owners, places + (inside[owners, places] == end)] for end in (False, True))
    for parts in _PARTS:
        points = kept[:, None] + (lost - kept)[:, None] * np.linspace(0, 1, parts + 1)
        first = np.pad(ends_there(owners, points[:, 1:-1]), ((0, 0), (0, 1))).argmin(axis=1)
        kept, lost = points[np.arange(len(first)), first], points[np.arange(len(first)), first + 1]
    edges = (kept + lost) / 2
    return [
        np.concatenate([[-np.inf] * int(own[0]), edges[owners == line], [np.inf] * int(own[-1])]).reshape(-1, 2)
        for line, own in enumerate(inside)
    ]


class _Walks:
    """The search on many responses at once."""

    def __init__(
        self, search: Search, chosen: frozenset[int], lines: Array, report: Callable[[float | None, str], None]
    ) -> None:
        self._report = report
        self._search, self._chosen, self._lines = search, chosen, lines
        self._neighbours = lru_cache(_REMEMBERED_MODELS)(self._neighbours_of)

    def __call__(self, lines: Array, shifts: Array) -> Array:
        """Whether it ends in the chosen model, for a row of `shifts` along each of these `lines`."""
        search, s, owners = self._search, shifts.ravel(), lines.repeat(shifts.shape[1])
        found = np.zeros(len(s), bool)
        waiting = {first_terms(search.candidates, search.method, search.keep): [np.arange(len(s))]}
        # Only steps by p-value can come back to a model, which ends the search. They keep their paths for that.
        paths: list[Array] = []
        may_cycle = search.method == "stepwise" and search.criterion_name == "p_value"
        while waiting:
            present, waiting = waiting, {}
            self._report(None, "")
            paths += [np.zeros(len(s), np.int64)] if may_cycle else []
            for terms, parts in present.items():
                points = np.concatenate(parts)
                used = np.flatnonzero(np.bincount(owners[points]))
                moved, ranks, drops, (a, b, c) = self._neighbours(terms, tuple(used.tolist()))
                own, t = used.searchsorted(owners[points]), s[points]
                rss = np.maximum(a[:, :1] + t * (2 * b[:, own] + t * c[:, own]), search.candidates.floor)
                steps = best_moves(search.criterion, rss, ranks, drops)
                if may_cycle:
                    paths[-1][points] = hash(terms)
                for step in np.flatnonzero(np.bincount(steps)).tolist():
                    going, reached = points[steps == step], terms ^ {moved[step - 1]} if step else terms
                    if not step:
                        found[going] = terms == self._chosen
                    elif self._may_reach(reached):
                        if may_cycle:
                            back = np.any([path[going] == hash(reached) for path in paths], axis=0)
                            found[going[back]], going = terms == self._chosen, going[~back]
                        if len(going):
                            waiting.setdefault(reached, []).append(going)
        return found.reshape(shifts.shape)

    def _may_reach(self, terms: frozenset[int]) -> bool:
        method = self._search.method
        return method == "stepwise" or (terms <= self._chosen if method == "forward" else terms >= self._chosen)

    def _neighbours_of(self, terms: frozenset[int], lines: tuple[int, ...]) -> tuple[list[int], list[int], int, Array]:
        """The terms that can move, and for `best_moves` the ranks, the drops and the `quadratic_terms` of the RSS."""
        search = self._search
        leaving, entering = movable(search.candidates, terms, search.method, search.keep)
        ranks, sums = search.candidates.neighbours(terms, leaving, entering, self._lines[:, lines])
        return [*leaving, *entering], ranks, len(leaving), sums.mT
