"""Newton's method for many small problems at once: many starts, or many responses, on one dense design."""

from __future__ import annotations

from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.models.glm.families import Family

_FLATTEST = 1e-12
"""No curvature is taken to be below this share of the largest, so that a step stays finite."""
_SHORTEST_STEP = 1e-6
"""A problem is given up when no step of this share of Newton's lowers its deviance."""


def maximise_batch(
    family: Family,
    x: Array,
    y: Array,
    starts: Array,
    weights: Any = 1.0,
    offset: Any = 0.0,
    precision: float = 1e-12,
    most_steps: int = 60,
) -> tuple[Array, Array, Array]:
    """Climb from each of m `starts` to a local maximum. Call with floating-point warnings off.

    `x` is p x n and well conditioned, `y` is n or m x n, and `starts` is m x p. A problem has converged when its next
    step promises less than the share `precision` of its deviance.
    Gives the end points, their deviances (inf for a start out of range), and which have converged.
    """
    count, size = starts.shape
    squares = (x[:, None] * x).reshape(size * size, -1)
    points, deviances, converged = starts.copy(), np.full(count, np.inf), np.zeros(count, bool)
    steps, lengths, active = np.zeros_like(starts), np.ones(count), np.arange(count)
    for _ in range(most_steps):
        trials = points[active] + lengths[active, None] * steps[active]
        half_deviance, score, information = family.rows(y if y.ndim == 1 else y[active], trials @ x + offset, True)
        reached, information = 2 * (half_deviance * weights).sum(axis=1), information * weights
        lower = (reached < deviances[active]) & np.isfinite(information.sum(axis=1))
        moved, gradients = active[lower], (score[lower] * weights) @ x.T
        points[moved], deviances[moved] = trials[lower], reached[lower]
        steps[moved] = _ascent_steps((information[lower] @ squares.T).reshape(-1, size, size), gradients)
        converged[moved] = np.vecdot(steps[moved], gradients) <= precision * deviances[moved]
        lengths[active] = np.where(lower, np.minimum(3 * lengths[active], 1), lengths[active] / 3)
        active = active[~converged[active] & (lengths[active] > _SHORTEST_STEP) & (deviances[active] < np.inf)]
        if not len(active):
            break
    return points + steps * converged[:, None], deviances, converged


def _ascent_steps(information: Array, gradients: Array) -> Array:
    """Newton's steps with each curvature taken as positive, so that they also climb where there is no peak nearby."""
    values, vectors = np.linalg.eigh(information)
    values = np.maximum(np.abs(values), _FLATTEST * np.abs(values).max(axis=1, keepdims=True))
    along = np.einsum("mij,mi->mj", vectors, gradients) / values
    return np.asarray(np.einsum("mij,mj->mi", vectors, along))
