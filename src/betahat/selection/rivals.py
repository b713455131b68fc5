"""Where along a line of responses y + s d no other subset of terms beats the chosen one.

The chosen model spans d, so its score stays the same, while a rival's RSS is a convex quadratic in s. Each rival
therefore wins on one interval at most. Branch and bound lists those that ever do.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from betahat.arrays import Array
from betahat.linalg.batched import without_first_columns
from betahat.linalg.triangular import triangle_of
from betahat.selection.candidates import Model, quadratic_terms
from betahat.selection.criterion import TIE
from betahat.selection.exhaustive import best_of_each_size
from betahat.selection.search import Search

_RIDGE = 1e-10
"""Where columns depend on each other, each gets this much of a new dimension, so that no pivot is 0."""
_LEAST_PIVOT = 1e3 * _RIDGE
"""A column with a smaller pivot then has little but the ridge of its own, and adds nothing to the rank."""
_FLAT = 1e-9
"""A rival that spans the chosen model ties with it all along the line. This margin keeps rounding from deciding."""
_BATCH_VALUES = 2**18
_EXACT_TERMS, _MOST_VALUES = 20, 2**25
"""Beyond so many terms and so much work, the rivals are found by probing, which may miss a short interval."""
_PROBES = np.array([0, 1.5, -1.5, 3, -3, 6, -6])
"""In units of σ, about the data and about the hypothesis."""
_NUDGE = 1e-3


class _Nodes(NamedTuple):
    """Subsets in which the first terms are decided. Each array has a subset on its last axis."""

    triangles: Array
    """The factor of the undecided columns, followed by y and the lines, with the included terms regressed out."""
    sums: Array
    """The `quadratic_terms` of the RSS if all undecided terms were included."""
    ranks: Array
    included: Array
    """A bit for each term, in the order of deciding."""

    def take(self, chosen: Array) -> _Nodes:
        return _Nodes(*(values.take(chosen, axis=-1) for values in self))

    def including(self, width: int, bit: int, least_pivot: float) -> _Nodes:
        gained = (np.abs(self.triangles[range(width), range(width)]) > least_pivot).sum(axis=0)
        return _Nodes(self.triangles[width:, width:], self.sums, self.ranks + gained, self.included | bit)

    def excluding(self, width: int) -> _Nodes:
        left, triangles = len(self.triangles) - width, without_first_columns(self.triangles, width)
        return self._replace(triangles=triangles[:left], sums=self.sums + quadratic_terms(triangles[left:, left:]))

    def without_the_rest(self) -> Array:
        """The `sums` if no further term is included."""
        return self.sums + quadratic_terms(self.triangles[:, len(self.triangles) :])


class _TooManyError(Exception):
    """Branch and bound has used up its budget."""


def unbeaten_intervals(
    search: Search,
    chosen: frozenset[int],
    lines: Array,
    nulls: Array,
    sigma: float,
    report: Callable[[float | None, str], None],
) -> list[Array]:
    """For each column d of `lines`, the intervals of s in which the `chosen` terms have the best score."""
    candidates, model = search.candidates, search.candidates.fit(chosen)
    score = search.criterion.score(model.rss, model.rank) - TIE
    limits = search.criterion.rss_at(score, np.arange(candidates.matrix.shape[1] + 2)) * (1 - _FLAT)

    def wins_of(rivals: Iterable[Model]) -> Array:
        fits = (candidates.neighbours(rival.terms, [], [], lines) for rival in rivals)
        return np.vstack([np.zeros((0, 3)), *(_wins(sums, limits[ranks]) for ranks, sums in fits)])

    # The models without one chosen term usually account for most of where the choice changes.
    ranks, sums = candidates.neighbours(chosen, candidates.droppable(chosen, search.keep), [], lines)
    beaten = _wins(sums[..., 1:], limits[ranks[1:]])
    known = np.array([_widest(beaten[beaten[:, 0] == line, 1:]) for line in range(lines.shape[1])]).T[..., None]
    try:
        beaten = np.vstack(
            [beaten, *(_wins(sums, limits[ranks]) for sums, ranks in _subsets(search, lines, limits, known))]
        )
    except _TooManyError:
        beaten = _probed(search, chosen, lines, np.column_stack([nulls, 0 * nulls]), sigma, beaten, wins_of, report)
    return [_complement(beaten[beaten[:, 0] == line, 1:]) for line in range(lines.shape[1])]


def _dips(sums: Array, limits: Array) -> tuple[Array, Array, Array, Array]:
    """The RSS less its limit as a + 2bs + cs² on each line, and the discriminant: positive where that falls below 0."""
    a, b, c = sums[0] - limits, sums[1], sums[2] + _FLAT
    return a, b, c, b * b - a * c


def _wins(sums: Array, limits: Array) -> Array:
    """A row for each rival and line on which it wins: the line's number, and the ends of the interval."""
    a, b, c, reach = _dips(sums, limits)
    wins = np.nonzero((reach > 0) & (a > 0))
    # The root that is nearer to 0 comes from the product of the roots, without cancellation.
    far = -(b[wins] + np.copysign(np.sqrt(reach[wins]), b[wins]))
    return np.column_stack([wins[0], *np.sort([far / c[wins], a[wins] / far], axis=0)])


def _may_win(sums: Array, limits: Array, known: Array) -> Array:
    """Which subsets fall below their limits on some line, outside the interval that is `known` to be lost on it."""
    _, b, c, reach = _dips(sums, limits)
    inside = np.abs(b / c + known.mean(axis=0)) + np.sqrt(np.abs(reach)) / c <= (known[1] - known[0]) / 2
    return np.flatnonzero(((reach > 0) & ~inside).any(axis=0))


def _widest(intervals: Array) -> Array:
    return intervals[np.diff(intervals).argmax()] if len(intervals) else np.zeros(2)


def _complement(intervals: Array) -> Array:
    lower, upper = intervals[intervals[:, 0].argsort()].T
    gaps = np.column_stack([np.append(-np.inf, np.maximum.accumulate(upper)), np.append(lower, np.inf)])
    return np.asarray(gaps[gaps[:, 0] < gaps[:, 1]])


def _strongest_first(search: Search) -> list[int]:
    """The free terms in the order of forward selection, so that leaving out an early one soon ends a branch."""
    candidates, order = search.candidates, []
    model = candidates.fit(search.keep)
    while rest := candidates.addable(model.terms):
        moves = candidates.adds(model, rest)
        model = moves[place := int(search.criterion.of(moves).argmin())]
        order.append(rest[place])
    return order


def _subsets(search: Search, lines: Array, limits: Array, known: Array) -> Iterator[tuple[Array, Array]]:
    """The `quadratic_terms` and ranks of many subsets, among them all that `_may_win`."""
    candidates, order = search.candidates, _strongest_first(search)
    columns, kept = candidates.columns(order), candidates.span(search.keep)
    matrix = kept.outside.T @ np.column_stack([candidates.matrix[:, [*columns, -1]], lines])
    ridge = np.eye(len(columns), matrix.shape[1]) * (0 if candidates.independent else _RIDGE)
    least_pivot = -1 if candidates.independent else _LEAST_PIVOT
    triangle, rank = triangle_of(np.vstack([matrix, ridge]))[..., None], candidates.base_rank + kept.inside.shape[1]
    sums = quadratic_terms(triangle[len(columns) :, len(columns) :])
    nodes = _Nodes(triangle[: len(columns)], sums, np.array([rank]), np.zeros(1, np.int64))
    yield nodes.without_the_rest(), nodes.ranks
    stack, budget = [(0, nodes)] * bool(order), math.inf if len(order) <= _EXACT_TERMS else _MOST_VALUES
    while stack:
        depth, nodes = stack.pop()
        if (budget := budget - nodes.triangles.size) < 0:
            raise _TooManyError
        width, below = len(candidates.spans[order[depth]]), candidates.below[order[depth]]
        margins = sum(1 << place for place in range(depth) if order[place] in below)
        allowed = nodes.take(np.flatnonzero(nodes.included & margins == margins)) if margins else nodes
        larger = allowed.including(width, 1 << depth, least_pivot)
        rivals = _may_win(sums := larger.without_the_rest(), limits[larger.ranks], known)
        yield sums[..., rivals], larger.ranks[rivals]
        if depth + 1 == len(order):
            continue
        # Any further subset below a node has a higher rank than the node, and no smaller RSS than its `sums`.
        children = [
            child.take(_may_win(child.sums, limits[child.ranks + 1], known))
            for child in (larger, nodes.excluding(width))
            if len(child.ranks)
        ]
        if sum(child.triangles.size + child.sums.size for child in children) <= _BATCH_VALUES:
            children = [_Nodes(*(np.concatenate(alike, axis=-1) for alike in zip(*children, strict=True)))]
        stack += [(depth + 1, child) for child in children if len(child.ranks)]


def _probed(
    search: Search,
    chosen: frozenset[int],
    lines: Array,
    centres: Array,
    sigma: float,
    beaten: Array,
    wins_of: Callable[[Iterable[Model]], Array],
    report: Callable[[float | None, str], None],
) -> Array:
    """`beaten`, with the wins of the rivals that the search itself finds at some points of each line.

    It runs where no rival is known to win yet: just beyond the ends of the known intervals, and at the `_PROBES`.
    """
    candidates, seen = search.candidates, {chosen}
    for line, own in enumerate(centres):
        tried, probes = {0.0}, np.add.outer(own, sigma * _PROBES).ravel()
        while True:
            free = _complement(beaten[beaten[:, 0] == line, 1:])
            ends = (free + _NUDGE * sigma * np.array([1, -1])).ravel()
            points = np.append(ends[np.abs(ends[:, None] - own).min(axis=1) < sigma * _PROBES.max()], probes)
            points = points[((free[:, :1] < points) & (points < free[:, 1:])).any(axis=0)]
            if (s := next((point for point in points.tolist() if point not in tried), None)) is None:
                break
            matrix = np.column_stack([candidates.matrix[:, :-1], candidates.matrix[:, -1] + s * lines[:, line]])
            found = best_of_each_size(replace(candidates, matrix=matrix), search.criterion, search.keep, chosen)
            beaten = np.vstack([beaten, wins_of(rival for rival in found if rival.terms not in seen)])
            seen.update(rival.terms for rival in found)
            tried.add(s)
        report((line + 1) / len(centres), "")
    return beaten
