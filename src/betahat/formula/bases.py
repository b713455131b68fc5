"""Orthogonal polynomials and splines, with the same bases as R's poly, bs and ns."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.errors import DataError
from betahat.formula.functions import Dual
from betahat.formula.values import Constants, Values

_VANISHED = 1e-22  # a polynomial with this share of the last one's sum of squares is rounding noise, (1e-11)²


@dataclass(frozen=True)
class Polynomial:
    """Orthonormal polynomials by their three-term recurrence, or plain powers."""

    width: int
    raw: bool

    def learn(self, values: Values) -> Constants:
        """The constants of Forsythe's recurrence, with one pass for each degree."""
        if self.raw:
            return ()
        count, mean, low, high = values.varying_outline()
        learnt: Constants = (mean, high - low)
        previous = float(count)
        for degree in range(self.width + 1):

            def moments(x: Array, learnt: Constants = learnt) -> Array:
                square = np.square(self._monic(x, learnt)[-1])
                return np.array([square.sum(), (square * ((x - learnt[0]) / learnt[1])).sum()])

            square, first = values.total(moments).tolist()
            if square <= _VANISHED * previous:
                raise DataError(
                    f"{values.label} needs more than {self.width} distinct values, and there are {degree}. "
                    "Lower the degree."
                )
            learnt, previous = (*learnt, first / square, square), square
        return learnt

    @staticmethod
    def _monic(x: Any, learnt: Constants) -> list[Any]:
        """The polynomials with leading coefficient 1, of an array or a `Dual`.

        `learnt` holds the shift and unit of x, and then each polynomial's centre and sum of squares.
        """
        x = (x - learnt[0]) / learnt[1]
        centres, squares = learnt[2::2], learnt[3::2]
        found = [x * 0 + 1]
        for k, centre in enumerate(centres):
            following = (x - centre) * found[k]
            found.append(following - squares[k] / squares[k - 1] * found[k - 1] if k else following)
        return found

    def apply(self, x: Array, learnt: Constants) -> Array:
        """The polynomials at `x`, as width x n."""
        if self.raw:
            return np.array([x**k for k in range(1, self.width + 1)])
        columns: Array = np.array(self._monic(x, learnt[:-2])[1:]) / np.sqrt(learnt[5::2])[:, None]
        return columns

    def slope(self, x: Array, learnt: Constants) -> Array:
        """Their derivatives by x."""
        if self.raw:
            return np.array([k * x ** (k - 1) for k in range(1, self.width + 1)])
        monic = self._monic(Dual(x, {0: np.ones_like(x)}), learnt[:-2])[1:]
        return np.asarray(np.array([each.slopes[0] for each in monic]) / np.sqrt(learnt[5::2])[:, None])


@dataclass(frozen=True)
class Spline:
    """B-splines, or natural cubic splines, without the intercept's column."""

    width: int
    degree: int
    natural: bool
    knots: Constants | None
    boundary: Constants | None
    """The two outer knots, where they are not the least and greatest value."""

    def learn(self, values: Values) -> Constants:
        """All the knots in rising order. Without given ones, the inner knots lie at equally spaced quantiles."""
        low, high = self.boundary or values.varying_outline()[2:]
        if self.knots is not None:
            if self.knots and not low < self.knots[0] <= self.knots[-1] < high:
                raise DataError(f"The knots of {values.label} must lie inside its range, {low:g} to {high:g}.")
            return (low, *self.knots, high)
        count = self.width - (1 if self.natural else self.degree)
        if not count:
            return low, high
        inside = values.between(low, high) if self.boundary else values
        size, _, least, greatest = inside.outline()
        inner = inside.quantiles(np.arange(1, count + 1) / (count + 1), (size, least, greatest))
        # Ties can put a quantile on the boundary; as in R, it moves an eighth of the way to its neighbour.
        for edge in (low, high):
            on_edge = inner == edge
            if on_edge.all():
                raise DataError(f"{values.label} has too many values equal to {edge:g} to place knots. Give knots=.")
            gaps = inner[~on_edge] - edge
            inner[on_edge] += gaps[np.abs(gaps).argmin()] / 8
        return (low, *inner.tolist(), high)

    def apply(self, x: Array, learnt: Constants) -> Array:
        """The basis at `x`, as width x n. Beyond the outer knots a natural spline is linear."""
        spline = _spline_basis(learnt, self.degree, self.natural)
        x = (x - learnt[0]) / (learnt[-1] - learnt[0])
        inside = np.clip(x, 0, 1) if self.natural else x
        columns: Array = spline(inside)
        if (beyond := np.abs(x - inside) > 0).any():
            columns[beyond] += (x - inside)[beyond, None] * spline(inside[beyond], 1)
        return columns.T

    def slope(self, x: Array, learnt: Constants) -> Array:
        """Its derivative by x."""
        span = learnt[-1] - learnt[0]
        x = (x - learnt[0]) / span
        slopes: Array = _spline_basis(learnt, self.degree, self.natural)(np.clip(x, 0, 1) if self.natural else x, 1)
        return slopes.T / span


@lru_cache(maxsize=64)
def _spline_basis(knots: Constants, degree: int, natural: bool) -> Any:
    """The basis as one vector-valued spline on [0, 1]."""
    from scipy.interpolate import BSpline

    padded = np.pad((np.array(knots) - knots[0]) / (knots[-1] - knots[0]), degree, mode="edge")
    weights = np.eye(len(padded) - degree - 1)[:, 1:]
    if natural:
        curvature = BSpline(padded, weights, degree)([0.0, 1.0], 2)
        weights = weights @ np.linalg.qr(curvature.T, mode="complete")[0][:, 2:]
    return BSpline(padded, weights, degree)
