"""Where along a line of responses y + s d no other subset of terms beats the chosen one.

The chosen model spans d, so its score stays the same, while a rival's RSS is a convex quadratic in s. Each rival
therefore wins on one interval at most. Branch and bound lists those that ever do.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from betahat.arrays import Array
from betahat.linalg.batched import without_first_columns
from betahat.linalg.triangular import triangle_of
from betahat.runtime.progress import progress
from betahat.selection.candidates import quadratic_terms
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
_MOST_NODES = 1_500_000
"""More than any search among 20 terms has. Beyond, the rivals are found by probing, which may miss a short interval."""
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


def unbeaten_intervals(search: Search, chosen: frozenset[int], lines: Array, nulls: Array, sigma: float) -> list[Array]:
    """For each column d of `lines`, the intervals of s in which the `chosen` terms have the best score."""
    candidates, model = search.candidates, search.candidates.fit(chosen)
    score = search.criterion.score(model.rss, model.rank) - TIE
    limits = search.criterion.rss_at(score, np.arange(candidates.matrix.shape[1] + 2)) * (1 - _FLAT)
    try:
        beaten = np.vstack([_wins(sums, limits[ranks]) for sums, ranks in _subsets(search, lines, limits)])
    except _TooManyError:
        beaten = _wins_by_probing(search, chosen, lines, nulls, sigma, limits)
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


def _subsets(search: Search, lines: Array, limits: Array) -> Iterator[tuple[Array, Array]]:
    """The `quadratic_terms` and ranks of many subsets, among them all whose RSS falls below its limit on some line."""
    candidates, order = search.candidates, _strongest_first(search)
    columns, kept = candidates.columns(order), candidates.span(search.keep)
    matrix = kept.outside.T @ np.column_stack([candidates.matrix[:, [*columns, -1]], lines])
    ridge = np.eye(len(columns), matrix.shape[1]) * (0 if candidates.independent else _RIDGE)
    least_pivot = -1 if candidates.independent else _LEAST_PIVOT
    triangle, rank = triangle_of(np.vstack([matrix, ridge]))[..., None], candidates.base_rank + kept.inside.shape[1]
    sums = quadratic_terms(triangle[len(columns) :, len(columns) :])
    nodes = _Nodes(triangle[: len(columns)], sums, np.array([rank]), np.zeros(1, np.int64))
    yield nodes.without_the_rest(), nodes.ranks
    stack, budget = [(0, nodes)] * bool(order), _MOST_NODES
    while stack:
        depth, nodes = stack.pop()
        if (budget := budget - len(nodes.ranks)) < 0:
            raise _TooManyError
        width, below = len(candidates.spans[order[depth]]), candidates.below[order[depth]]
        margins = sum(1 << place for place in range(depth) if order[place] in below)
        allowed = nodes.take(np.flatnonzero(nodes.included & margins == margins)) if margins else nodes
        larger = allowed.including(width, 1 << depth, least_pivot)
        yield larger.without_the_rest(), larger.ranks
        if depth + 1 == len(order):
            continue
        # Any further subset below a node has a higher rank than the node, and no smaller RSS than its `sums`.
        children = [
            child.take(np.flatnonzero((_dips(child.sums, limits[child.ranks + 1])[3] > 0).any(axis=0)))
            for child in (larger, nodes.excluding(width))
            if len(child.ranks)
        ]
        if sum(child.triangles.size + child.sums.size for child in children) <= _BATCH_VALUES:
            children = [_Nodes(*(np.concatenate(alike, axis=-1) for alike in zip(*children, strict=True)))]
        stack += [(depth + 1, child) for child in children if len(child.ranks)]


def _wins_by_probing(
    search: Search, chosen: frozenset[int], lines: Array, nulls: Array, sigma: float, limits: Array
) -> Array:
    """As `_wins`, for the rivals that the search itself finds at some points of each line.

    It runs where no rival is known to win yet: at the `_PROBES`, and just beyond the ends of the known intervals.
    """
    candidates, beaten, known = search.candidates, np.zeros((0, 3)), {chosen}
    responses = np.column_stack([candidates.matrix[:, -1], lines])
    with progress("Allowing for the search") as report:
        for line, null in enumerate(nulls.tolist()):
            tried, probes = {0.0}, [*(null + sigma * _PROBES), *(sigma * _PROBES)]
            while True:
                free = _complement(beaten[beaten[:, 0] == line, 1:])
                ends = (free + _NUDGE * sigma * np.array([1, -1])).ravel()
                near = [end for end in ends if min(abs(end), abs(end - null)) < sigma * _PROBES.max()]
                points = (s for s in (*near, *probes) if s not in tried and ((free[:, 0] < s) & (s < free[:, 1])).any())
                if (s := next(points, None)) is None:
                    break
                tried.add(s)
                matrix = np.column_stack([candidates.matrix[:, :-1], responses[:, 0] + s * lines[:, line]])
                for rival in best_of_each_size(
                    replace(candidates, matrix=matrix), search.criterion, search.keep, chosen
                ):
                    if rival.terms not in known:
                        known.add(rival.terms)
                        sums = quadratic_terms((candidates.span(rival.terms).outside.T @ responses)[..., None])
                        beaten = np.vstack([beaten, _wins(sums, limits[rival.rank])])
            report((line + 1) / len(nulls), "")
    return beaten
