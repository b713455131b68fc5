"""The integrated squared error of an estimated function of one variable."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from betahat.arrays import Array

_PANELS, _NODES = 64, 8


@cache
def _unit_rule() -> tuple[Array, Array]:
    nodes, weights = np.polynomial.legendre.leggauss(_NODES)
    return (np.arange(_PANELS)[:, None] + (nodes + 1) / 2).ravel() / _PANELS, np.tile(weights, _PANELS) / (2 * _PANELS)


def quadrature(over: tuple[float, float]) -> tuple[Array, Array]:
    """The points and weights of a composite Gauss-Legendre rule on a range."""
    nodes, weights = _unit_rule()
    return over[0] + (over[1] - over[0]) * nodes, (over[1] - over[0]) * weights


def values_at(function: Callable[[Any], Any], points: Array) -> Array:
    """Of a user's function, which may take one number at a time."""
    try:
        return np.broadcast_to(np.asarray(function(points.copy()), np.float64).squeeze(), points.shape)
    except (TypeError, ValueError):
        return np.array([function(point) for point in points.tolist()], np.float64)
