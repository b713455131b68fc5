"""Forward, backward and stepwise search."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.inference.distributions import f_tail
from betahat.runtime.progress import progress
from betahat.selection.candidates import Candidates, Model
from betahat.selection.criterion import TIE, Criterion

_SAME_RSS = 1e-11
"""Moves whose RSS differ by a smaller share are equal, as for a column and its double, and the first is taken."""


def step_p_value(rss: Any, rank: int, other_rss: Any, other_rank: int, nobs: int) -> Any:
    """Of the F test between two nested models, given in either order."""
    count, df = abs(rank - other_rank), nobs - max(rank, other_rank)
    if not count or df < 1:
        return np.nan * rss
    small, large = (rss, other_rss) if rank < other_rank else (other_rss, rss)
    return f_tail(np.maximum(small - large, 0) / count / (large / df), count, df)


def first_terms(candidates: Candidates, method: str, keep: frozenset[int]) -> frozenset[int]:
    """Where a search starts."""
    return keep if method == "forward" else frozenset(range(len(candidates.spans)))


def movable(
    candidates: Candidates, terms: frozenset[int], method: str, keep: frozenset[int]
) -> tuple[list[int], list[int]]:
    """The terms that a step may drop, and those that it may add."""
    return (
        candidates.droppable(terms, keep) if method != "forward" else [],
        candidates.addable(terms) if method != "backward" else [],
    )


def walk(candidates: Candidates, criterion: Criterion, method: str, keep: frozenset[int]) -> list[Model]:
    """The models visited. Each step takes the best move, as R's `step` does, until none improves."""
    path = [candidates.fit(first_terms(candidates, method, keep))]
    with progress("Selecting") as report:
        while True:
            terms = path[-1].terms
            leaving, entering = movable(candidates, terms, method, keep)
            ranks, sums = candidates.neighbours(terms, leaving, entering)
            place = int(best_moves(criterion, np.maximum(sums[0].T, candidates.floor), ranks, len(leaving))[0])
            if not place or any(seen.terms == terms ^ {[*leaving, *entering][place - 1]} for seen in path):
                return path
            path.append(candidates.model(terms ^ {[*leaving, *entering][place - 1]}, sums[0, 0, place], ranks[place]))
            report(None, f"step {len(path) - 1}, {len(path[-1].terms)} terms")


def best_moves(criterion: Criterion, rss: Array, ranks: Sequence[int], drops: int) -> Array:
    """The row of `rss` that a step goes to, for each of its columns: each is another response.

    Row 0 is the present model, and staying there ends the search. So many `drops` follow it, and then the additions.
    """
    count, by_rank = rss.shape[1], dict[int, list[int]]()
    for row, rank in enumerate(ranks):
        by_rank.setdefault(rank, []).append(row)
    # A term that adds nothing to the others goes first, the latest of them before the rest.
    redundant = max(row for row in by_rank.pop(ranks[0]) if row <= drops)
    if redundant or not by_rank:
        return np.full(count, redundant)
    # Among moves to the same rank, every criterion prefers the least RSS.
    rows, least = np.empty((len(by_rank), count), np.intp), np.empty((len(by_rank), count))
    for place, alike in enumerate(by_rank.values()):
        least[place] = (own := rss[index := np.array(alike)]).min(axis=0)
        rows[place] = index[(own <= least[place] * (1 + _SAME_RSS)).argmax(axis=0)]
    reached, every = np.array(list(by_rank))[:, None], np.arange(count)
    if criterion.name != "p_value":
        scores = criterion.score(least, reached)
        best = scores.argmin(axis=0)
        return np.where(scores[best, every] < criterion.score(rss[0], ranks[0]) - TIE, rows[best, every], 0)
    p_values = np.array(
        [step_p_value(rss[0], ranks[0], *move, criterion.nobs) for move in zip(least, by_rank, strict=True)]
    )
    leaving = (reached < ranks[0]) & (p_values > criterion.alpha)
    entering = (reached > ranks[0]) & (p_values < criterion.alpha)
    # Any drop comes before any addition. P-values that underflow to 0 are told apart by the RSS.
    best = np.lexsort((least, np.where(leaving, -p_values, np.where(entering, p_values, np.inf))), axis=0)[0]
    return np.where((leaving | entering)[best, every], rows[best, every], 0)
