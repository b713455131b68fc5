"""Profile intervals of a non-linear fit (Bates and Watts, 1988, chapter 6)."""

from __future__ import annotations

import math

import numpy as np

from betahat.arrays import Array
from betahat.errors import ConvergenceError
from betahat.linalg.least_squares import length
from betahat.linalg.search import root_beyond
from betahat.models.nonlinear.solver import Residuals, describe_point

_PRECISION = 1e-8
"""The accuracy of a limit, as a share of the tangent-plane interval."""
_FARTHEST = 1e8
"""A profile that is still low at this many times the tangent-plane interval has levelled off: its limit is infinite."""
_LOWER = 1e-6
"""A residual norm that is lower by this share is a better fit, and not rounding."""


def profile_limits(problem: Residuals, best: Array, root: Array, norm: float, reach: float) -> Array:
    """The lower and upper limits, 2 x k, at which the residual sum of squares has risen by `reach`².

    The other parameters are refitted at each value. `best` is the estimate, `norm` the length of its residuals and
    `root` a root of (J'J)⁻¹ there.
    """
    if not reach:
        return np.array([best, best])
    with np.errstate(all="ignore"):
        return np.array(
            [
                [_limit(problem, best, root @ root[j], j, norm, side * reach) for j in range(len(best))]
                for side in (-1, 1)
            ]
        )


def _limit(problem: Residuals, best: Array, covariances: Array, j: int, norm: float, reach: float) -> float:
    """Walk along parameter j in the direction of the sign of `reach`. Each refit starts from the path so far."""
    half_width = reach * math.sqrt(covariances[j])
    # The points of the profile that lie inside the interval, each with the path's slope there.
    path = [(best, covariances / covariances[j])]

    def excess(value: float) -> float:
        """The root of the rise is nearly linear in the parameter, so that few refits find where it crosses."""
        if value == best[j]:
            return -abs(reach)
        near, slope = min(path, key=lambda known: abs(known[0][j] - value))
        held, starts = problem.holding(j, value), [near + slope * (value - near[j]), near]
        reached = math.inf
        for start in starts:
            others, _, triangle = held.descend(np.delete(start, j))
            if (size := length(triangle[:, -1])) < reached:
                point, reached = np.insert(others, j, value), size
            if reached <= math.hypot(norm, reach):
                break
        if reached < (1 - _LOWER) * norm - problem.rounding:
            raise ConvergenceError(
                "The profile found a better fit, so the estimate is only a local minimum. "
                f"Fit again from {describe_point(problem.names, point)}."
            )
        rise = math.sqrt(max(reached - norm, 0)) * math.sqrt(reached + norm)
        if rise < abs(reach) and value != near[j]:
            path.append((point, (point - near) / (value - near[j])))
        return min(rise, 1e3 * abs(reach)) - abs(reach)  # where the curve is undefined, the value lies outside

    found = root_beyond(excess, best[j], half_width / 8, best[j] + _FARTHEST * half_width, _PRECISION * abs(half_width))
    return math.copysign(math.inf, reach) if found is None else found
