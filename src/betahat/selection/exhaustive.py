"""The best model of every size, by branch and bound.

Terms of one column that nothing contains and nothing confounds are searched in batches of nodes at once. The others,
which are usually few, are branched on one at a time, and each of their combinations starts one such search.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from betahat.arrays import Array, row_norms
from betahat.errors import BetahatError
from betahat.linalg.triangular import invert_upper, triangle_of
from betahat.progress import progress
from betahat.selection.candidates import Candidates, Model
from betahat.selection.criterion import Criterion

MOST_TERMS = 60
MOST_AWKWARD_TERMS = 30
_MOST_INFLATION = 1e5
_BATCH_VALUES = 150_000
_QUEUE_VALUES = 20_000_000
_MARGIN = 1e-9


def best_of_each_size(candidates: Candidates, criterion: Criterion, keep: frozenset[int]) -> list[Model]:
    free = frozenset(range(len(candidates.terms))) - keep
    simple = _simple_terms(candidates, free) if len(free) <= MOST_TERMS else frozenset()
    if len(free - simple) > MOST_AWKWARD_TERMS:
        raise BetahatError(
            f"An exhaustive search over {len(free)} terms is hopeless: the limit is {MOST_TERMS}, of which "
            f"{MOST_AWKWARD_TERMS} may be factors, margins of interactions or nearly collinear. "
            'Use method="stepwise", or put the terms that are sure to stay in keep=.'
        )
    with progress("Searching subsets") as report:
        search = _Search(candidates, criterion, simple, report)
        search.seed(keep)
        search.branch(keep, candidates.fit(keep | free), 1.0)
    return [candidates.fit(terms) for terms in search.best.values()]


def _simple_terms(candidates: Candidates, free: frozenset[int]) -> frozenset[int]:
    if not free:
        return free
    _, singular, axes = np.linalg.svd(candidates.matrix[:, :-1])
    singular = np.append(singular, np.zeros(len(axes) - len(singular)))
    inflation = row_norms(axes.T / np.maximum(singular, 1e-12)) ** 2
    spans = candidates.spans
    return frozenset(
        t for t in free if len(spans[t]) == 1 and not candidates.above[t] and inflation[spans[t][0]] < _MOST_INFLATION
    )


class _Search:
    def __init__(
        self, candidates: Candidates, criterion: Criterion, simple: frozenset[int], report: Callable[[float, str], None]
    ) -> None:
        self.candidates, self.criterion, self.simple, self.report = candidates, criterion, simple, report
        self.scores = np.full(len(candidates.terms) + 1, np.inf)
        self.best: dict[int, frozenset[int]] = {}
        self.done = 0.0

    def offer(self, models: list[Model]) -> None:
        for model, score in zip(models, self.criterion.of(models).tolist(), strict=True):
            if score < self.scores[size := len(model.terms)] or size not in self.best:
                self.scores[size], self.best[size] = score, model.terms

    def seed(self, keep: frozenset[int]) -> None:
        """Greedy searches from both ends give bounds that are usually the optima already."""
        candidates = self.candidates
        model = candidates.fit(keep)
        self.offer([model])
        while moves := candidates.adds(model, candidates.addable(model.terms)):
            self.offer([model := moves[int(self.criterion.of(moves).argmin())]])
        while moves := candidates.drops(model, candidates.droppable(model.terms, keep)):
            self.offer([model := moves[int(self.criterion.of(moves).argmin())]])

    def advance(self, share: float) -> None:
        self.done += share
        self.report(self.done, "")

    def branch(self, fixed: frozenset[int], largest: Model, share: float) -> None:
        """Search the models that hold the `fixed` terms and lie within `largest`."""
        candidates = self.candidates
        self.offer([largest])
        open_terms = sorted(largest.terms - fixed)
        if not open_terms:
            return self.advance(share)
        # Dropping k terms costs at least the k-th smallest cost of dropping one.
        drops = candidates.drops(largest, open_terms)
        widths = np.sort([len(candidates.spans[term]) for term in open_terms])[::-1]
        least_rank = np.maximum(
            largest.rank - np.cumsum(widths),
            candidates.base_rank if candidates.independent else candidates.fit(fixed).rank,
        )
        bounds = self.criterion.score(np.sort([model.rss for model in drops]), least_rank)
        if (bounds >= self.scores[len(largest.terms) - 1 - np.arange(len(drops))]).all():
            return self.advance(share)
        awkward = [(model.rss, term) for model, term in zip(drops, open_terms, strict=True) if term not in self.simple]
        if not awkward:
            return self._search_simple(fixed, open_terms, share)
        term = max(awkward)[1]
        self.branch(fixed | {term} | candidates.below[term], largest, share / 2)
        return self.branch(fixed, candidates.fit(largest.terms - {term} - candidates.above[term]), share / 2)

    def _search_simple(self, fixed: frozenset[int], terms: list[int], share: float) -> None:
        candidates = self.candidates
        rest, rank = candidates.residualised(fixed)
        sizes = np.arange(len(terms) + 1)
        limits = self.criterion.rss_at(self.scores[len(fixed) + sizes], rank + sizes)
        limits[limits <= candidates.floor * (1 + 1e-6)] = 0
        start = self.done
        masks = search_columns(
            triangle_of(rest[:, [*candidates.columns(terms), -1]]),
            limits,
            lambda done: self.report(start + share * done, ""),
        )
        subsets = [fixed | {term for bit, term in enumerate(terms) if mask >> bit & 1} for mask in masks]
        self.offer([candidates.fit(subset) for subset in subsets])
        self.advance(share)


@dataclass
class _Nodes:
    """Models with equally many columns still free to go, and for those the inverse Gram matrix and the slopes."""

    inverse: Array
    slopes: Array
    bits: Array
    mask: Array
    size: Array
    rss: Array

    def take(self, rows: slice) -> _Nodes:
        return _Nodes(*(values[rows] for values in vars(self).values()))


def search_columns(triangle: Array, limits: Array, report: Callable[[float], None]) -> list[int]:
    """Bit masks of the best subset of each size, where its RSS is under that size's limit.

    A node orders its free columns by the cost of dropping them; child i drops the i-th and keeps all before it for
    good (Gatu and Kontoghiorghes, 2006). So the largest subtrees have the worst bounds.
    """
    count = len(triangle) - 1
    root = invert_upper(triangle[:-1, :-1])
    bits = 1 << np.arange(count, dtype=np.int64)
    top = _Nodes(
        (root @ root.T)[None],
        (root @ triangle[:-1, -1])[None],
        bits[None],
        bits.sum()[None],
        np.array([count]),
        triangle[-1:, -1] ** 2,
    )
    queues: list[list[_Nodes]] = [[] for _ in range(count)] + [[top]]
    limits, found = limits * (1 + _MARGIN), {}
    while waiting := [free for free, queue in enumerate(queues) if queue]:
        lengths = {free: sum(len(nodes.rss) for nodes in queues[free]) for free in waiting}
        report(1 - sum(length * 2.0 ** (free - count) for free, length in lengths.items()))
        # Working from the top makes large batches; working from the bottom frees memory.
        free = waiting[0] if sum(length * free**2 for free, length in lengths.items()) > _QUEUE_VALUES else waiting[-1]
        step, batch = max(1, _BATCH_VALUES // free**2), [queues[free].pop()]
        while queues[free] and sum(len(nodes.rss) for nodes in batch) < step:
            batch.append(queues[free].pop())
        nodes = _Nodes(*map(np.concatenate, zip(*(vars(part).values() for part in batch), strict=True)))
        if len(nodes.rss) > 2 * step:
            queues[free].append(nodes.take(slice(step, None)))
            nodes = nodes.take(slice(step))
        for children in _expand(nodes, limits, found):
            queues[children.slopes.shape[1]].append(children)
    return [*found.values(), 0]


def _expand(nodes: _Nodes, limits: Array, found: dict[int, int]) -> list[_Nodes]:
    """Record the nodes' children in `limits` and `found`, and return those whose own subtrees may still win."""
    free = nodes.slopes.shape[1]
    variances = nodes.inverse.diagonal(axis1=1, axis2=2)
    costs = nodes.slopes**2 / variances
    order = np.argsort(-costs, axis=1)
    rss = nodes.rss[:, None] + np.take_along_axis(costs, order, axis=1)
    for row in np.flatnonzero(rss[:, -1] < limits[nodes.size - 1]).tolist():
        if rss[row, -1] < limits[size := int(nodes.size[row]) - 1]:
            limits[size], found[size] = rss[row, -1], int(nodes.mask[row] ^ nodes.bits[row, order[row, -1]])
    ceilings = np.maximum.accumulate(limits[::-1])[::-1]
    places, parents = np.nonzero((rss[:, :-1] < ceilings[nodes.size[:, None] - free + np.arange(free - 1)]).T)
    # A second look, at what dropping each further column would cost, spares building most children's matrices.
    dropped, rss = order[parents, places], rss[parents, places]
    pivot_rows = nodes.inverse[parents, dropped]
    multiples = pivot_rows / variances[parents, dropped][:, None]
    slopes = nodes.slopes[parents] - multiples * nodes.slopes[parents, dropped][:, None]
    later = np.argsort(order, axis=1)[parents] > places[:, None]
    further = np.full(later.shape, np.inf)
    np.divide(slopes**2, variances[parents] - multiples * pivot_rows, out=further, where=later)
    further.sort(axis=1)
    sizes = np.maximum(nodes.size[parents, None] - 2 - np.arange(free), 0)
    alive = np.flatnonzero((rss[:, None] + further < limits[sizes]).any(axis=1))
    children = []
    for group in np.split(alive, np.flatnonzero(np.diff(places[alive])) + 1) if len(alive) else ():
        parent, rows = parents[group], group[:, None]
        columns = order[parent, places[group[0]] + 1 :]
        inverse = nodes.inverse.take((parent[:, None] * free + columns)[:, :, None] * free + columns[:, None])
        inverse -= multiples[rows, columns][:, :, None] * pivot_rows[rows, columns][:, None]
        mask = nodes.mask[parent] ^ nodes.bits[parent, dropped[group]]
        children.append(
            _Nodes(
                inverse,
                slopes[rows, columns],
                nodes.bits[parent[:, None], columns],
                mask,
                nodes.size[parent] - 1,
                rss[group],
            )
        )
    return children
