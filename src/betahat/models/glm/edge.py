"""Fits under a link whose linear predictor has a limited range: a start inside it, and a maximum on its edge.

A level with only zero counts has its mean at 0 under the identity link, for example. Newton's steps jam against such
a limit, so a barrier keeps them inside and is then lowered (Fiacco and McCormick, 1968). The rows that follow it down
are pinned to the limit exactly, and the others are fitted with those held.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.errors import ConvergenceError
from betahat.linalg.rows import Block
from betahat.linalg.triangular import solve_definite, symmetric_eigen
from betahat.models.glm.likelihood import Likelihood, Maximum, Outcome, State

_BARRIER_HEIGHTS = 10.0 ** -np.arange(1, 11)
"""As shares of a row's usual deviance. A lower barrier would make the information too ill-conditioned to solve."""
_FOLLOWS_BARRIER = 0.3
"""When the barrier falls a hundredfold, a pinned row's gap shrinks tenfold or more, and any other's hardly at all."""
_NEAR_EDGE = 1e-5
"""With a gap below this share of the usual linear predictor, Newton's method may have jammed and not converged."""
_ZERO_EIGENVALUE = 1e-12
"""Below this share of the largest, an eigenvalue of a Gram matrix is rounding."""
_INSETS = (1e-1, 1e-3, 1e-6, 1e-10)
"""The margins, as shares of the usual linear predictor, by which a start is tried to be inside the range."""
_INERTIA = 1e-6
"""The weight that keeps the rows inside the range from moving more than they must."""
_PATH_PRECISION = 1e-6
"""That of each maximum on the way, as a share of the barrier's height."""


@dataclass(frozen=True)
class _Barrier(Outcome):
    """Adds `height` times log(1 + unit / gap) to the half deviance of each row that can reach the edge."""

    height: float = 0.0
    unit: float = 1.0

    def _unweighted_rows(self, y: Array, eta: Array, observed: bool) -> tuple[Array, Array, Array]:
        half_deviance, score, information = self.family.rows(y, eta, observed)
        gaps, away = self.family.edge_gaps(y, eta)
        near, far = 1 / gaps, 1 / (gaps + self.unit)
        return (
            half_deviance + self.height * np.log1p(self.unit * near),
            score + self.height * away * (near - far),
            information + self.height * (near * near - far * far),
        )


@dataclass(frozen=True)
class _Overshoot(Outcome):
    """In place of the deviance: the squared distance of η from its range, with that range narrowed by `inset`."""

    inset: float = 0.0

    def _unweighted_rows(self, y: Array, eta: Array, observed: bool) -> tuple[Array, Array, Array]:
        low, high = self.family.limits
        back = np.clip(eta, low + self.inset, high - self.inset) - eta
        return back * back / 2, back, np.where(back != 0, 1.0, _INERTIA)


def _usual_sizes(likelihood: Likelihood) -> tuple[float, float]:
    """The geometric and the arithmetic mean size of a linear predictor that would fit each response."""
    outcome = likelihood.outcome

    def sums(block: Block) -> Array:
        sizes = np.abs(outcome.family.start(outcome.observed(block)[0], 1.0))
        return np.array([np.log(sizes).sum(), sizes.sum()])

    logarithm, mean = likelihood.rows.reduce(sums) / likelihood.rows.count
    return math.exp(logarithm), float(mean)


def start_in_range(likelihood: Likelihood, point: Array, free: Array | None) -> State | None:
    """A point reached from `point` along `free` at which every mean is in range, or None if there is none."""
    outcome, unit = likelihood.outcome, _usual_sizes(likelihood)[0]
    for share in _INSETS:
        overshoot = _Overshoot(outcome.family, outcome.level_values, outcome.separation, inset=share * unit)
        with suppress(ConvergenceError):
            point = replace(likelihood, outcome=overshoot).maximise([point], free, patient=True).point
        if (state := likelihood.evaluate(point)).objective < math.inf:
            return state
    return None


def _gaps(likelihood: Likelihood, block: Block, point: Array) -> tuple[Array, Array]:
    """As `Family.edge_gaps`. Rows of no trials and separated rows have no edge."""
    outcome = likelihood.outcome
    y, weights = outcome.observed(block)
    gaps, away = outcome.family.edge_gaps(y, likelihood.linear_predictor(block, point))
    if outcome.separation is not None:
        gaps[outcome.separation.sides(block) != 0] = np.inf
    return gaps if weights is None else np.where(weights > 0, gaps, np.inf), away


def is_near_edge(likelihood: Likelihood, point: Array) -> bool:
    """Whether some row's linear predictor is so near a limit that `point` may be no maximum."""
    least = likelihood.rows.reduce(lambda block: float(_gaps(likelihood, block, point)[0].min(initial=np.inf)), min)
    return least < math.inf and least < _NEAR_EDGE * _usual_sizes(likelihood)[1]


def maximum_with_edge(likelihood: Likelihood, start: Array, free: Array | None, patient: bool) -> Maximum:
    """The maximum over the range of the linear predictor and its edge. The arguments are `Likelihood.maximise`'s."""
    small, large = _usual_sizes(likelihood)
    with suppress(ConvergenceError):
        return _along_barrier(likelihood, start, free, patient, small)
    # Where huge terms cancel in a pinned row, their rounding hides a barrier on the scale of the small responses.
    return _along_barrier(likelihood, start, free, patient, large)


def _along_barrier(likelihood: Likelihood, start: Array, free: Array | None, patient: bool, unit: float) -> Maximum:
    outcome = likelihood.outcome
    inside = np.array([-unit if outcome.family.limits[1] == 0 else unit])
    row_deviance = unit * unit * float(outcome.family.rows(outcome.family.link.inverse(inside), inside)[2][0])
    if is_near_edge(likelihood, start) and (inner := start_in_range(likelihood, start, free)) is not None:
        start = inner.point
    path, iterations = [start], 0
    for share in _BARRIER_HEIGHTS:
        barrier = _Barrier(outcome.family, outcome.level_values, outcome.separation, 0.0, share * row_deviance, unit)
        is_first = len(path) == 1
        # Near its end the path is a straight line in the barrier's height.
        starts = [path[-1] + (path[-1] - path[-2]) / 10, path[-1]] if len(path) > 2 else [path[-1]]
        precision = None if is_first else share * _PATH_PRECISION
        found = replace(likelihood, outcome=barrier).maximise(starts, free, patient or not is_first, precision)
        if found.crawling:
            return found
        path, iterations = [*path, found.state.point], iterations + found.iterations
    point, held_free = _pin(likelihood, path[-3], path[-1], free)
    edge = 0.0 if held_free is free else unit
    found = replace(likelihood, outcome=replace(outcome, edge=edge)).maximise([point], held_free, patient=True)
    return replace(found, iterations=iterations + found.iterations, edge=edge)


def _pin(likelihood: Likelihood, earlier: Array, point: Array, free: Array | None) -> tuple[Array, Array | None]:
    """Move to the edge the rows that approached it since `earlier`. Also gives the directions that keep them there."""
    subspace = likelihood.subspace

    def products(block: Block) -> tuple[Array, Any]:
        gaps, away = _gaps(likelihood, block, point)
        pinned, x = gaps < _FOLLOWS_BARRIER * _gaps(likelihood, block, earlier)[0], subspace.matrix(block.x)
        return x.cross(np.where(pinned, -away * gaps, 0)), x.gram(1.0 * pinned)

    cross, gram = likelihood.rows.reduce(products)
    if not (gram := subspace.gram(gram)).diagonal().any():
        return point, free
    # The directions are made orthonormal over all rows, so that the rank of the pinned ones is free of units.
    axes = np.eye(len(point)) if free is None else free
    whole = axes.T @ (subspace.gram(likelihood.rows.reduce(lambda block: subspace.matrix(block.x).gram(None))) @ axes)
    axes = axes @ np.linalg.inv(np.linalg.cholesky(whole)).T
    moving, still = (axes @ basis for basis in split_by_rank(axes.T @ (gram @ axes)))
    return point + moving @ solve_definite(moving.T @ (gram @ moving), moving.T @ subspace.cross(cross))[0], still


def split_by_rank(gram: Array) -> tuple[Array, Array]:
    """Orthonormal bases of the range and of the null space of a Gram matrix whose columns have like units."""
    values, vectors = symmetric_eigen(gram)
    real = values > _ZERO_EIGENVALUE * values.max(initial=0)
    return vectors[:, real], vectors[:, ~real]
