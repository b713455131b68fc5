"""Minima and roots of smooth functions of one variable."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache


def minimise_scalar(function: Callable[[float], float], grid: Sequence[float], low: float, high: float) -> float:
    """The minimum between `low` and `high`, looked for around the best point of a rising `grid`."""
    from scipy.optimize import minimize_scalar

    function = cache(function)
    points = [low, *grid, high]
    best = min(range(1, len(points) - 1), key=lambda i: function(points[i]))
    left, middle, right = points[best - 1 : best + 2]
    if 1 < best < len(points) - 2 and function(middle) < min(function(left), function(right)):
        return float(minimize_scalar(function, (left, middle, right), method="brent", tol=1e-8).x)
    found = float(minimize_scalar(function, bounds=(left, right), method="bounded", options={"xatol": 1e-9}).x)
    return found if function(found) <= function(middle) else middle


def minimise_downhill(function: Callable[[float], float], start: float, step: float, low: float, high: float) -> float:
    """The local minimum that lies downhill from `start`, walking by doubling steps; or `low` or `high`."""
    from scipy.optimize import minimize_scalar

    function = cache(function)
    behind, here = sorted((start, start - step if start > 0 else start + step), key=function, reverse=True)
    while low < here < high:
        ahead = min(max(here + 2 * (here - behind), low), high)
        if function(ahead) >= function(here):
            bounds = sorted((behind, ahead))
            found = minimize_scalar(function, bounds=bounds, method="bounded", options={"xatol": 1e-9}).x
            return min(float(found), here, key=function)
        behind, here = here, ahead
    return here


def root_beyond(
    function: Callable[[float], float], start: float, step: float, limit: float, tolerance: float
) -> float | None:
    """Where a function that is negative at `start` reaches 0, walking by doubling steps; None if not before `limit`."""
    from scipy.optimize import brentq

    function = cache(function)
    near = start
    while near != limit:
        far = min(near + step, limit) if step > 0 else max(near + step, limit)
        if function(far) >= 0:
            return float(brentq(function, near, far, xtol=tolerance))
        near, step = far, 2 * step
    return None
