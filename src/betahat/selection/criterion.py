"""Selection criteria as scores that rise with both the residual sum of squares and the rank."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.selection.candidates import Model

CRITERIA = ("aic", "aicc", "bic", "adj_r2", "cp", "p_value")
TIE = 1e-7
"""Scores that differ by less are equal."""


@dataclass(frozen=True)
class Criterion:
    """Every score is a function of the RSS plus a penalty of the rank; a model without residual df scores infinity."""

    name: str
    nobs: int
    variance: float
    """The full model's, for Mallows' Cp."""
    alpha: float = 0.05
    """The level of the F tests, where steps are judged by "p_value" instead of a score."""

    def _penalty(self, rank: Any) -> Any:
        n, count = self.nobs, np.asarray(rank) + 1.0
        df = n + 1 - count
        if self.name == "aicc":
            return np.where(df > 2, 2 * n * count / np.maximum(df - 2, 1), np.inf)
        if self.name == "adj_r2":
            penalty = -n * np.log(np.maximum(df, 1))
        else:
            penalty = (math.log(n) if self.name == "bic" else 2) * count
        return np.where(df > 0, penalty, np.inf)

    def score(self, rss: Any, rank: Any) -> Any:
        """Smaller is better."""
        return (np.asarray(rss) / self.variance if self.name == "cp" else self.nobs * np.log(rss)) + self._penalty(rank)

    def of(self, models: list[Model]) -> Any:
        """The models' scores."""
        return self.score([model.rss for model in models], [model.rank for model in models])

    def rss_at(self, score: Any, rank: Any) -> Any:
        """The RSS below which a model of this rank beats `score`."""
        with np.errstate(all="ignore"):
            rest = np.nan_to_num(score - self._penalty(rank), nan=-np.inf, posinf=np.inf, neginf=-np.inf)
            return rest * self.variance if self.name == "cp" else np.exp(rest / self.nobs)
