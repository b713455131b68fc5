"""Levenberg and Marquardt's method, for non-linear least squares and for solving estimating equations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from betahat.arrays import Array
from betahat.errors import NotIdentifiedError, listing


def damped_step(
    jacobian: Array, residuals: Array, radius: float, size: float, size_at: Callable[[Array], float], tries: int = 40
) -> tuple[Array, float] | None:
    """A step of at most `radius` that lowers the residuals' length from `size`, and the next radius.

    The linear model is `residuals + jacobian @ step`; `size` may also hold a part that no step can change.
    """
    left, singular, right = np.linalg.svd(jacobian, full_matrices=False)
    usable = singular > 1e-13 * singular.max(initial=0)
    singular, right, along = singular[usable], right[usable], (residuals / size) @ left[:, usable]
    for _ in range(tries if along.any() else 0):
        damping, reach = 0.0, radius / size
        while (norm := math.hypot(*(moves := along * singular / (singular**2 + damping)).tolist())) > 1.1 * reach:
            damping += (norm / reach - 1) / float(np.square(moves / norm) @ (1 / (singular**2 + damping)))
        step, promised = -size * (moves @ right), float((moves * singular) @ (2 * along - moves * singular))
        gained = 1 - (size_at(step) / size) ** 2
        if gained > 1e-4 * promised or (promised < 1e-13 and gained > -1e-13):
            good = gained > 0.75 * promised or promised < 1e-13
            return step, max(
                radius, 3 * norm * size
            ) if good else radius if gained > 0.25 * promised else norm * size / 2
        radius = norm * size / 4
    return None


def not_identified(directions: Array, names: Sequence[str]) -> NotIdentifiedError:
    """`directions` are columns along which nothing changes, in units in which the parameters are comparable."""
    sizes = np.abs(directions) / np.abs(directions).max(axis=0)
    involved = [name for name, size in zip(names, sizes.max(axis=1), strict=True) if size > 1e-4]
    how = "has no effect" if len(involved) == 1 else "can change together without any effect"
    return NotIdentifiedError(
        f"The Jacobian is singular: {listing(involved)} {how}, so {'it is' if len(involved) == 1 else 'they are'} not "
        "identified. Fix or remove a parameter. If the model should be identified, try other starting values."
    )
