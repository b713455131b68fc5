"""Levenberg and Marquardt's method, for non-linear least squares and for solving estimating equations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy.linalg import lapack

from betahat.arrays import Array
from betahat.errors import NotIdentifiedError, listing
from betahat.linalg.least_squares import length

_SINGULAR = 1e-13
_MOST_DAMPINGS = 30


def damped_step(
    jacobian: Array,
    residuals: Array,
    radius: float,
    size: float,
    size_at: Callable[[Array], float],
    tries: int = 40,
    noise: float = 1e-13,
) -> tuple[Array, float] | None:
    """A step of at most `radius` that lowers the residuals' length from `size`, and the next radius.

    The linear model is `residuals + jacobian @ step`, with a square matrix; `size` may also hold a part that no step
    can change. `noise` is the share of the squared size that rounding can hide. Call with floating-point warnings off.
    """
    if not 0 < size < math.inf:
        return None
    _, _, step, is_singular = lapack.dgesv(jacobian, -residuals)
    distance, promised, axes = math.nan if is_singular else length(step), (length(residuals) / size) ** 2, None
    for _ in range(tries):
        if not distance <= 1.1 * radius:
            if axes is None:
                if not math.isfinite(jacobian.sum()):
                    break
                left, singular, axes, _ = lapack.dgesvd(jacobian)
                rank = np.count_nonzero(singular > _SINGULAR * singular[0])
                singular, axes, along = singular[:rank], axes[:rank], (residuals / size).dot(left[:, :rank])
            moves = _moves_within(singular, along, radius / size)
            step, removed = -size * moves.dot(axes), moves * singular
            distance, promised = length(step), float(removed.dot(2 * along - removed))
        if not 0 < distance < math.inf:
            break
        ratio = size_at(step) / size
        gained = 1 - ratio * ratio
        if gained > 0.75 * promised or (promised < noise and gained > -noise):
            return step, max(radius, 3 * distance)
        if gained > 1e-4 * promised:
            return step, radius if gained > 0.25 * promised else distance / 2
        radius = distance / 4
    return None


def _moves_within(singular: Array, along: Array, reach: float) -> Array:
    """The least damped moves along the singular vectors that are about within `reach` (Hebden's iteration)."""
    squares, damping = singular * singular, np.float64(0)
    for _ in range(_MOST_DAMPINGS):
        moves: Array = along * singular / (squares + damping)
        norm = np.float64(math.hypot(*moves.tolist()))
        if not norm > 1.1 * reach:
            break
        damping += (norm / reach - 1) / (np.square(moves / norm).dot(1 / (squares + damping)))
    return moves


def not_identified(directions: Array, names: Sequence[str]) -> NotIdentifiedError:
    """`directions` are columns along which nothing changes, in units in which the parameters are comparable."""
    shares = (np.abs(directions) / np.abs(directions).max(axis=0)).max(axis=1)
    involved = [name for name, share in zip(names, shares, strict=True) if not share <= 1e-4]
    fault = "has no effect, so it is" if len(involved) == 1 else "can change together without any effect, so they are"
    return NotIdentifiedError(
        f"The Jacobian is singular: {listing(involved)} {fault} not identified. Fix or remove a parameter. "
        "If the model should be identified, try other starting values; there may also be no finite solution."
    )
