"""Newton's method for many small problems at once: many starts, or many responses, on one dense design."""

from __future__ import annotations

from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.linalg.batched import batched_roots, row_products, symmetric
from betahat.models.glm.families import Family

_FLATTEST = 1e-12
"""No curvature is taken to be below this share of the largest, so that a step stays finite."""
_SHORTEST_STEP = 1e-6
"""A problem is given up when no step of this share of Newton's lowers its deviance."""
_NO_INFORMATION = 1e-8
"""A mean with less information is at the end of its range. Under a bounded link, so is one with the inverse."""
_MANY_PROBLEMS = 64
_PRODUCT_VALUES = 2**24


class _Designs:
    """One design for all problems, or one for each. Its methods take the `places` of the problems meant."""

    def __init__(self, x: Array) -> None:
        self._x = x
        self._products = row_products(x) if x.ndim == 2 and x.size * len(x) <= _PRODUCT_VALUES else None

    def times(self, points: Array, places: Array) -> Array:
        return np.asarray(points @ self._x if self._x.ndim == 2 else (points[:, None] @ self._x[places])[:, 0])

    def cross(self, values: Array, places: Array) -> Array:
        return np.asarray(values @ self._x.T if self._x.ndim == 2 else (self._x[places] @ values[..., None])[..., 0])

    def grams(self, weights: Array, places: Array) -> Array:
        """p x p x problems."""
        x, size = self._x, self._x.shape[-2]
        if self._products is not None:
            return symmetric(self._products @ weights.T, size)
        grams = [(x * own) @ x.T for own in weights] if x.ndim == 2 else (x[places] * weights[:, None]) @ x[places].mT
        return np.ascontiguousarray(np.reshape(grams, (-1, size, size)).T)


def _own(values: Any, places: Array) -> Any:
    """The rows of these problems, where each problem has its own."""
    return values[places] if np.ndim(values) == 2 and len(values) > 1 else values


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

    `x` is p x n or m x p x n, and well conditioned; `y` is n or m x n, and `starts` is m x p.
    A problem has converged when its next
    step promises less than the share `precision` of its deviance.
    Gives the end points, their deviances (inf for a start out of range), and which have converged.
    """
    count, design = len(starts), _Designs(x)
    points, deviances, converged = starts.copy(), np.full(count, np.inf), np.zeros(count, bool)
    steps, lengths, active = np.zeros_like(starts), np.ones(count), np.arange(count)
    for _ in range(most_steps):
        trials = points[active] + lengths[active, None] * steps[active]
        half_deviance, score, information = family.rows(
            _own(y, active), design.times(trials, active) + _own(offset, active), True
        )
        reached, information = 2 * (half_deviance * weights).sum(axis=1), information * weights
        lower = (reached < deviances[active]) & np.isfinite(information.sum(axis=1))
        moved, gradients = active[lower], design.cross(score[lower] * weights, active[lower])
        points[moved], deviances[moved] = trials[lower], reached[lower]
        steps[moved] = _ascent_steps(design.grams(information[lower], moved), gradients)
        converged[moved] = np.vecdot(steps[moved], gradients) <= precision * deviances[moved]
        lengths[active] = np.where(lower, np.minimum(3 * lengths[active], 1), lengths[active] / 3)
        active = active[~converged[active] & (lengths[active] > _SHORTEST_STEP) & (deviances[active] < np.inf)]
        if not len(active):
            break
    return points + steps * converged[:, None], deviances, converged


def _ascent_steps(information: Array, gradients: Array) -> Array:
    """Newton's steps with each curvature taken as positive, so that they also climb where there is no peak nearby."""
    steps, hard = np.empty(gradients.shape), np.ones(len(gradients), bool)
    if len(gradients) >= _MANY_PROBLEMS:
        roots, sound = batched_roots(information, _FLATTEST**-0.5)
        steps, hard = np.einsum("ijb,jb->bi", roots, np.einsum("ijb,bi->jb", roots, gradients)), ~sound
    values, vectors = np.linalg.eigh(information[..., hard].T)
    values = np.maximum(np.abs(values), _FLATTEST * np.abs(values).max(axis=1, keepdims=True))
    steps[hard] = np.einsum("mij,mj->mi", vectors, np.einsum("mij,mi->mj", vectors, gradients[hard]) / values)
    return steps


def fit_batch(family: Family, basis: Array, y: Array, starts: Array, offset: Any) -> tuple[Array, Array, Array]:
    """Fit m responses with a known dispersion on an orthonormal `basis`. The arguments are as for `maximise_batch`.

    Gives the estimates (p x m), the roots of their covariances (p x p x m), and which responses are separated. The
    first two are NaN for those, and for any whose maximum only the solver of a single fit can be trusted to find.
    """
    points, deviances, converged = maximise_batch(family, basis, y, starts, offset=offset)
    design, every = _Designs(basis), np.arange(len(y))
    information = family.rows(y, design.times(points, every) + offset)[2]
    roots, definite = batched_roots(design.grams(information, every), _FLATTEST**-0.5)
    # Under separation the climb goes on until some direction has next to no information left.
    is_flat = ~definite | (np.square(roots).sum(axis=(0, 1)) * _NO_INFORMATION > 1)
    separated = is_flat & np.isfinite(deviances) & (information.max(axis=1) < 1 / _NO_INFORMATION)
    unsolved = np.where(converged & ~is_flat & (information.max(axis=1) < 1 / _NO_INFORMATION), 0, np.nan)
    return points.T + unsolved, roots + unsolved, separated
