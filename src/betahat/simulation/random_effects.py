"""The random effects of a simulated mixed model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.design.design import Design
from betahat.errors import BetahatError, listing
from betahat.inference.statements import finite_numbers

_ROUNDING = 1e-10
"""A covariance may be asymmetric, or have a negative eigenvalue, by this share of its largest entry."""


def effect_names(design: Design) -> dict[str, list[str]]:
    """For each grouping, the effects that vary over its levels."""
    names: dict[str, list[str]] = {}
    for place, term in enumerate(design.plan.random):
        names.setdefault(term.grouping.label, []).extend(design.parts.effect_names(place))
    return names


def read_covariances(given: Any, design: Design) -> dict[str, Array]:
    """`random_cov` as a checked matrix for each grouping of the formula."""
    names = effect_names(design)
    if not names and given is None:
        return {}
    if not names:
        raise BetahatError('random_cov= needs a formula with random terms, as in "y ~ x + (1 | subject)".')
    if not isinstance(given, Mapping) or set(given) != set(names):
        example = ", ".join(f'"{label}": {[1] * len(own) if own[1:] else 1}' for label, own in names.items())
        raise BetahatError(
            f"random_cov= must give the variance, or covariance matrix, of each grouping's effects: {{{example}}}."
        )
    return {label: _covariance(given[label], label, own) for label, own in names.items()}


def _covariance(given: Any, label: str, names: list[str]) -> Array:
    matrix = np.atleast_1d(finite_numbers(given, f"random_cov[{label!r}]"))
    matrix = np.diag(matrix) if matrix.ndim == 1 else matrix
    if matrix.shape != (len(names), len(names)):
        raise BetahatError(
            f"random_cov[{label!r}] needs a variance for each of {listing(names)}, or their covariance matrix."
        )
    if max(np.abs(matrix - matrix.T).max(), -np.linalg.eigvalsh(matrix)[0]) > _ROUNDING * np.abs(matrix).max():
        raise BetahatError(
            f"random_cov[{label!r}] is no covariance matrix. Check its symmetry, signs and correlations."
        )
    return matrix


def variance_name(effect: str, grouping: str) -> str:
    """The row of the table for a random effect's variance."""
    return f"var({effect} | {grouping})"


@dataclass(frozen=True)
class RandomEffects:
    """One grouping's part Zb of the response."""

    codes: Array
    """Each row's level."""
    loadings: Array
    """q x n: each row's multiples of q independent standard normal effects of its level."""

    @staticmethod
    def of(design: Design, covariances: Mapping[str, Array]) -> list[RandomEffects]:
        """For each grouping of a design in memory."""
        found, plan, table = [], design.plan, design.source.load(())
        for label, covariance in covariances.items():
            rows = table.chunk([name for name in plan.part_names if table.holds(name)])
            places = [place for place, term in enumerate(plan.random) if term.grouping.label == label]
            values, axes = np.linalg.eigh(covariance)
            columns = np.vstack([design.parts.effects(place, rows) for place in places])
            codes = design.parts.groups(plan.random[places[0]].grouping, rows).codes
            found.append(RandomEffects(codes.astype(np.intp), (axes * np.sqrt(np.maximum(values, 0))).T @ columns))
        return found

    def draw(self, rng: np.random.Generator, reps: int) -> Array:
        """n x reps."""
        effects = rng.standard_normal((len(self.loadings), self.codes.max() + 1, reps))
        return np.asarray(np.einsum("qn,qnb->nb", self.loadings, effects[:, self.codes]))

    def covariance(self) -> Array:
        """ZGZ', n x n."""
        return np.asarray(self.loadings.T @ self.loadings * (self.codes == self.codes[:, None]))
