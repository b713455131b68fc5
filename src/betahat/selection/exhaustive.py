"""The best model of every size, by branch and bound.

Terms of one column that nothing contains and nothing confounds are searched in batches of nodes at once. The others,
which are usually few, are branched on one at a time, and each of their combinations starts one such search.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from betahat.arrays import row_norms
from betahat.errors import BetahatError
from betahat.linalg.triangular import invert_upper, residual_square, triangle_of
from betahat.runtime.progress import progress
from betahat.selection.candidates import Candidates, Model
from betahat.selection.column_search import search_columns
from betahat.selection.criterion import Criterion

MOST_TERMS = 60
MOST_AWKWARD_TERMS = 30
_MOST_INFLATION = 1e7  # the variance inflation up to which updating an inverse Gram matrix keeps 9 digits
_AT_FLOOR = 1e-6
"""A limit this near the least RSS that rounding allows is that of a perfect fit, which nothing can beat."""


def best_of_each_size(
    candidates: Candidates, criterion: Criterion, keep: frozenset[int], to_beat: frozenset[int] | None = None
) -> list[Model]:
    """Given terms `to_beat`, only the models that score better are sure to be found, which is quicker."""
    free = frozenset(range(len(candidates.spans))) - keep
    simple = _simple_terms(candidates, free) if len(free) <= MOST_TERMS else frozenset()
    if len(free - simple) > MOST_AWKWARD_TERMS:
        raise BetahatError(
            f"An exhaustive search over {len(free)} terms is hopeless: the limit is {MOST_TERMS}, of which "
            f"{MOST_AWKWARD_TERMS} may be factors, margins of interactions or nearly collinear. "
            'Use method="stepwise", or put the terms that are sure to stay in keep=.'
        )
    with progress("Searching subsets") as report:
        search = _Search(candidates, criterion, simple, report)
        if to_beat is not None:
            search.offer([model := candidates.fit(to_beat)])
            search.scores[:] = criterion.of([model])
        if free == simple and free:
            search.search_simple(keep, sorted(free), 1.0)
        else:
            search.seed(keep)
            search.branch(keep, candidates.fit(keep | free), 1.0)
    return list(search.best.values())


def _simple_terms(candidates: Candidates, free: frozenset[int]) -> frozenset[int]:
    if not free:
        return free
    columns = candidates.matrix[:, :-1]
    # A ridge of the size of rounding keeps dependent columns from making the others' inflation infinite too.
    ridged = triangle_of(np.concatenate([columns, np.diag(np.minimum(candidates.tolerances, 1 / _MOST_INFLATION))]))
    inflation = (row_norms(invert_upper(ridged)) ** 2).tolist()
    spans = candidates.spans
    return frozenset(
        t for t in free if len(spans[t]) == 1 and not candidates.above[t] and inflation[spans[t][0]] < _MOST_INFLATION
    )


class _Search:
    def __init__(
        self, candidates: Candidates, criterion: Criterion, simple: frozenset[int], report: Callable[[float, str], None]
    ) -> None:
        self.candidates, self.criterion, self.simple, self.report = candidates, criterion, simple, report
        self.scores = np.full(len(candidates.spans) + 1, np.inf)
        self.best: dict[int, Model] = {}
        self.done = 0.0

    def offer(self, models: list[Model]) -> None:
        for model, score in zip(models, self.criterion.of(models).tolist(), strict=True):
            if score < self.scores[size := len(model.terms)] or size not in self.best:
                self.scores[size], self.best[size] = score, model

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
        fixed_rank = candidates.base_rank if candidates.independent else candidates.fit(fixed).rank
        least_rank = np.maximum(largest.rank - np.cumsum(widths), fixed_rank)
        bounds = self.criterion.score(np.sort([model.rss for model in drops]), least_rank)
        if (bounds >= self.scores[len(largest.terms) - 1 - np.arange(len(drops))]).all():
            return self.advance(share)
        awkward = [(model.rss, term) for model, term in zip(drops, open_terms, strict=True) if term not in self.simple]
        if not awkward:
            return self.search_simple(fixed, open_terms, share)
        term = max(awkward)[1]
        self.branch(fixed | {term} | candidates.below[term], largest, share / 2)
        return self.branch(fixed, candidates.fit(largest.terms - {term} - candidates.above[term]), share / 2)

    def search_simple(self, fixed: frozenset[int], terms: list[int], share: float) -> None:
        candidates = self.candidates
        rest, rank = candidates.residualised(fixed)
        sizes = np.arange(len(terms) + 1)
        limits = None
        if self.best:
            limits = self.criterion.rss_at(self.scores[len(fixed) + sizes], rank + sizes)
            limits[limits <= candidates.floor * (1 + _AT_FLOOR)] = 0
        triangle = triangle_of(rest.take([*candidates.columns(terms), -1], axis=1))
        models = []
        for mask in search_columns(triangle, limits, lambda done: self.report(self.done + share * done, "")):
            places = [place for place in range(len(terms)) if mask >> place & 1]
            rss = residual_square(triangle.take([*places, -1], axis=1))
            models.append(candidates.model([*fixed, *(terms[place] for place in places)], rss, rank + len(places)))
        self.offer(models)
        self.advance(share)
