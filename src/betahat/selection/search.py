"""A search among the subsets of a model's terms, with all its settings."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from betahat.errors import check_choice
from betahat.selection.candidates import Candidates, Model
from betahat.selection.criterion import CRITERIA, TIE, Criterion
from betahat.selection.exhaustive import MOST_TERMS, best_of_each_size
from betahat.selection.stepwise import walk

METHODS = ("exhaustive", "stepwise", "forward", "backward")


@dataclass(frozen=True)
class Search:
    """The arguments of `select`, with terms by their numbers."""

    candidates: Candidates
    method: str
    criterion_name: str
    keep: frozenset[int]
    alpha: float

    def __post_init__(self) -> None:
        check_choice("method", self.method, METHODS)
        check_choice("criterion", self.criterion_name, CRITERIA)

    @cached_property
    def criterion(self) -> Criterion:
        """With the full model's variance, which Mallows' Cp needs."""
        candidates = self.candidates
        least = max(candidates.matrix[-1, -1] ** 2, candidates.floor)
        variance = least / candidates.df if candidates.df else math.nan
        return Criterion(self.criterion_name, candidates.nobs, variance, self.alpha)

    @property
    def is_feasible(self) -> bool:
        """Whether the method takes this many terms."""
        return self.method != "exhaustive" or len(self.candidates.spans) - len(self.keep) <= MOST_TERMS

    def run(self) -> tuple[list[Model], int]:
        """The best model of each size, or those along the path, and the place of the chosen one."""
        if self.method != "exhaustive":
            path = walk(self.candidates, self.criterion, self.method, self.keep)
            return path, len(path) - 1
        models = best_of_each_size(self.candidates, self.criterion, self.keep)
        models.sort(key=lambda model: len(model.terms))
        scores = self.criterion.of(models)
        return models, int((scores <= scores.min() + TIE).argmax())
