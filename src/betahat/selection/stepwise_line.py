"""Where along a line of responses y + s d a stepwise search ends in the same model, by whichever path.

Every model's RSS is a quadratic in s. So a fine grid of s goes through the search at once, parting where its points
take different steps, and the places where the outcome changes are then narrowed down in the same way.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np

from betahat.arrays import Array
from betahat.selection.search import Search
from betahat.selection.stepwise import best_moves, first_terms, movable

_GRID = np.sinh(np.concatenate([np.arange(-4.5, -2.6, 0.25), np.arange(-39, 40) / 15, np.arange(2.75, 4.6, 0.25)]))
"""In units of σ, about the data and about the hypothesis: steps of 0.07 at first, then longer ones out to 45."""
_REFINEMENTS, _PARTS = 3, 128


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
    grid = np.sort(np.hstack([np.tile(sigma * _GRID, (count, 1)), nulls[:, None] + sigma * _GRID]))
    inside = ends_there(np.arange(count), grid) | (grid == 0)
    owners, places = np.nonzero(inside[:, 1:] != inside[:, :-1])
    # Each edge lies between a point inside and one outside.
    kept, lost = (grid[owners, places + (inside[owners, places] == end)] for end in (False, True))
    for _ in range(_REFINEMENTS):
        points = kept[:, None] + (lost - kept)[:, None] * np.linspace(0, 1, _PARTS + 1)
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
        self._neighbours = cache(self._neighbours_of)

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
                points, (models, ranks, drops, (a, b, c)) = np.concatenate(parts), self._neighbours(terms)
                own, t = owners[points], s[points]
                rss = np.maximum(a[:, :1] + t * (2 * b[:, own] + t * c[:, own]), search.candidates.floor)
                steps = best_moves(search.criterion, rss, ranks, drops)
                if may_cycle:
                    paths[-1][points], targets = hash(terms), np.array([hash(model) for model in models])[steps]
                    steps[np.any([path[points] == targets for path in paths], axis=0)] = 0
                found[points[steps == 0]] = terms == self._chosen
                for step in np.flatnonzero(np.bincount(steps)).tolist():
                    if step and self._may_reach(models[step]):
                        waiting.setdefault(models[step], []).append(points[steps == step])
        return found.reshape(shifts.shape)

    def _may_reach(self, terms: frozenset[int]) -> bool:
        method = self._search.method
        return method == "stepwise" or (terms <= self._chosen if method == "forward" else terms >= self._chosen)

    def _neighbours_of(self, terms: frozenset[int]) -> tuple[list[frozenset[int]], list[int], int, Array]:
        """The model and its moves as `best_moves` takes them, with the `quadratic_terms` of their RSS."""
        search = self._search
        leaving, entering = movable(search.candidates, terms, search.method, search.keep)
        ranks, sums = search.candidates.neighbours(terms, leaving, entering, self._lines)
        return [terms, *(terms ^ {term} for term in (*leaving, *entering))], ranks, len(leaving), sums.mT
