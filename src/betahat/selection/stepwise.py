"""Forward, backward and stepwise search."""

from __future__ import annotations

import numpy as np

from betahat.inference.distributions import f_tail
from betahat.runtime.progress import progress
from betahat.selection.candidates import Candidates, Model
from betahat.selection.criterion import TIE, Criterion


def step_p_value(a: Model, b: Model, nobs: int) -> float:
    """Of the F test between two nested models."""
    small, large = (a, b) if a.terms < b.terms else (b, a)
    count, df = large.rank - small.rank, nobs - large.rank
    if not count or df < 1:
        return float("nan")
    return float(f_tail(max(small.rss - large.rss, 0) / count / (large.rss / df), count, df))


def walk(candidates: Candidates, criterion: Criterion, method: str, keep: frozenset[int], alpha: float) -> list[Model]:
    """The models visited. Each step takes the best move, as R's `step` does, until none improves."""
    path = [candidates.fit(keep if method == "forward" else range(len(candidates.terms)))]
    with progress("Selecting") as report:
        while True:
            model = path[-1]
            drops = candidates.drops(model, candidates.droppable(model.terms, keep)) if method != "forward" else []
            adds = candidates.adds(model, candidates.addable(model.terms)) if method != "backward" else []
            adds = [added for added in adds if added.rank > model.rank]
            # A term that adds nothing to the others goes first, the latest of them before the rest.
            redundant = [dropped for dropped in drops if dropped.rank == model.rank]
            if redundant:
                chosen: Model | None = redundant[-1]
            elif criterion.name == "p_value":
                chosen = _by_p_value(model, drops, adds, alpha, criterion.nobs)
            else:
                chosen = _by_score(model, [*drops, *adds], criterion)
            if chosen is None or any(chosen.terms == seen.terms for seen in path):
                return path
            path.append(chosen)
            report(None, f"step {len(path) - 1}, {len(chosen.terms)} terms")


def _by_score(model: Model, moves: list[Model], criterion: Criterion) -> Model | None:
    *scores, current = criterion.of([*moves, model])
    return moves[int(np.argmin(scores))] if moves and min(scores) < current - TIE else None


def _by_p_value(model: Model, drops: list[Model], adds: list[Model], alpha: float, nobs: int) -> Model | None:
    leaving = [(step_p_value(model, other, nobs), -other.rss, place) for place, other in enumerate(drops)]
    if leaving and max(leaving)[0] > alpha:
        return drops[max(leaving)[2]]
    entering = [(step_p_value(model, other, nobs), other.rss, place) for place, other in enumerate(adds)]
    entering = [entry for entry in entering if entry[0] < alpha]
    return adds[min(entering)[2]] if entering else None
