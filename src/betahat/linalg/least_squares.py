"""The least-squares solution from a factor, refined against the rows where cancellation calls for it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy.linalg.blas import dnrm2

from betahat.arrays import EPS, Array
from betahat.linalg.bordered import Symmetric
from betahat.linalg.cholesky import Cholesky, growth_limit, is_small
from betahat.linalg.double_double import DoubleDouble, power_of_two_above
from betahat.linalg.matrices import ExtendedMatrix
from betahat.linalg.panels import principal, take_columns
from betahat.linalg.rows import Block, Rows

_PLAIN_REFINEMENT = 2.0**14
"""The cancellation up to which float64 residuals keep 12 digits."""
_SAFE_SQUARES = 1e-280, 1e280
"""Between these, a sum of squares has neither underflowed nor overflowed."""
_EXTENDED_EPS = 2.0**-72
"""The precision of `ExtendedMatrix`'s products."""
_MOST_STEPS = 10


@dataclass(slots=True)
class Moments:
    """The weighted cross-products of a design Z, the constant 1 and a target y."""

    gram: Symmetric
    totals: Array
    """Z'W1."""
    weight: float
    cross: Array
    """Z'Wy."""
    target_total: float
    target_square: float
    several_targets: Array | None = None
    """Where there are several targets: a column for each, of its products with Z, any further 1, and the targets."""

    @staticmethod
    def of(products: Symmetric, columns: int, unit: int, target: int | None) -> Moments:
        """From the Gram matrix of Z followed by further columns, among them the constant and the target."""
        gram, ones = principal(products, np.arange(columns)), take_columns(products, np.array([unit]))[:, 0]
        y = np.zeros(len(products)) if target is None else take_columns(products, np.array([target]))[:, 0]
        square = 0.0 if target is None else float(y[target])
        return Moments(gram, ones[:columns], float(ones[unit]), y[:columns], float(y[unit]), square)


@dataclass(slots=True)
class Solution:
    """Least-squares coefficients, with bounds on their rounding error."""

    coef: Array
    low: Array | None
    """What rounding took from `coef`, after refinement in extended precision."""
    effects: Array
    """The fitted values in the orthonormal basis."""
    residual_norm: float
    noise: float
    """The length of a residual that rounding alone can cause. A shorter one is reported as 0."""
    error: float
    """About how far the fitted values may be from the exact ones."""


def length(vector: Array) -> float:
    """The Euclidean length, safe where the squares would overflow or vanish."""
    return float(dnrm2(vector)) if len(vector) else 0.0


def solve(
    rows: Rows, factor: Cholesky, cross: Array, square: float, raw_norm: float = 0.0, extended: bool = False
) -> Solution:
    """Minimise ‖y - Zb‖, given Z'Wy and y'Wy. `raw_norm` is the length of the constant shifted out of y.

    `extended` insists on refinement in extended precision.
    """
    effects = factor.half_solve(cross)
    coef = factor.root @ effects
    size = math.hypot(length(effects), length(coef * factor.norms))
    limit = growth_limit(rows.count, len(coef))
    representable = _SAFE_SQUARES[0] < square < _SAFE_SQUARES[1]
    if representable:
        residual = math.sqrt(max(square - effects.dot(effects), 0))
        size = math.hypot(size, residual)
        if factor.growth <= limit and size <= limit * residual and not extended:
            return _solution(coef, None, effects, residual, size, raw_norm, factor)
    else:
        size = max(size, rows.reduce(lambda block: np.abs(block.target).max(initial=0), max))
        residual = 0.0
    exact = (
        extended
        or is_small(rows.count, len(coef))
        or max(factor.growth * residual, size) > _PLAIN_REFINEMENT * residual
    )
    unit = float(power_of_two_above(size))
    refined = DoubleDouble(coef / unit, np.zeros(len(coef)))
    # A step leaves this share of the error, so its own size tells whether another is needed.
    rate = EPS * max(factor.growth, min(factor.growth, limit) ** 2)
    for _ in range(_MOST_STEPS):
        gradient, left = _residual_products(rows, refined, unit, exact)
        step = factor.half_solve(gradient)
        refined = refined + DoubleDouble(factor.root @ step)
        if rate * length(step) <= (_EXTENDED_EPS if exact else EPS):
            break
    residual = unit * math.sqrt(max(left - step @ step, 0))
    coef = refined.high * unit
    if factor.growth > limit:
        effects = factor.triangle @ coef
    return _solution(coef, refined.low * unit if exact else None, effects, residual, size, raw_norm, factor)


def _solution(
    coef: Array, low: Array | None, effects: Array, residual: float, size: float, raw_norm: float, factor: Cholesky
) -> Solution:
    noise = EPS * (raw_norm + 2 * min(size, 16 * math.hypot(length(effects), residual)))
    return Solution(
        coef,
        low,
        effects,
        residual if residual > noise else 0.0,
        noise,
        EPS * factor.growth * size if low is None else 0.0,
    )


def _residual_products(rows: Rows, coef: DoubleDouble, unit: float, exact: bool) -> tuple[Array, float]:
    """Z'Wr and r'Wr for r = y / unit - Z coef."""

    def products(block: Block) -> tuple[DoubleDouble, float]:
        if not exact:
            plain = block.target / unit - block.x.times(coef.high)
            scaled = block.weighted(plain)
            return DoubleDouble(block.x.cross(scaled)), float(scaled @ plain)
        low, target_low = block.low or (None, 0.0)
        x = ExtendedMatrix(block.x, low, len(coef.high))
        residual = DoubleDouble(block.target / unit, target_low / unit) - x.times(coef)
        weighted = residual if block.weights is None else residual * DoubleDouble(block.weights)
        return x.cross(weighted), float(weighted.high @ residual.high)

    gradient, square = rows.reduce(products, exact=exact)
    return gradient.high, square
