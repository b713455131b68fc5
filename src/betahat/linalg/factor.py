"""The triangular factor of a design, its rank and its null space, to the accuracy of a QR decomposition.

Cholesky of the Gram matrix is kept for every column where cancellation is provably mild. Any other column is
replaced by its residual on the earlier ones, computed from the rows, and the factor is taken again. This is
Cholesky QR with reorthogonalisation, applied only to the columns that need it, so factors stay codes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from betahat.arrays import EPS, Array, row_norms
from betahat.linalg.extended import DoubleDouble
from betahat.linalg.matrices import ExtendedMatrix
from betahat.linalg.products import cross_product
from betahat.linalg.rows import Block, Rows
from betahat.linalg.triangular import cholesky_skipping, invert_upper

Weigh = Callable[[Block], Array | None]

MILD_GROWTH = 128.0
"""The cancellation up to which cross-products of the columns as they stand keep about 12 digits."""
_SMALL_PROBLEM = 2**15
_UNRESOLVED = 2.0**15  # cancellation beyond which a pivot from the Gram matrix may be mere rounding
_MOST_PASSES = 12


def is_small(rows: int, columns: int) -> bool:
    """Whether extended precision costs too little to matter."""
    return rows * columns <= _SMALL_PROBLEM


def growth_limit(rows: int, columns: int) -> float:
    """The cancellation up to which the Gram matrix is trusted: relative errors are 2⁻⁵³ times its square."""
    return 16.0 if is_small(rows, columns) else MILD_GROWTH


@dataclass(frozen=True)
class Factor:
    """Z = Q triangle, with Q = Z root orthonormal under the weights."""

    triangle: Array
    """r x p."""
    root: Array
    """p x r: root root' is a generalised inverse of Z'WZ."""
    kept: Array
    """Which columns do not depend on earlier ones."""
    null: Array
    """p x (p - r)."""
    null_error: Array
    """For each null vector v, a bound on how far Zv is from exact dependence, by what was measured."""
    null_tolerance: Array
    """The same bound by what rounding in the data could do."""
    norms: Array
    growth: float
    """The worst cancellation in any column's residual on the earlier ones."""

    @property
    def rank(self) -> int:
        return int(self.root.shape[1])

    def solve(self, cross: Array) -> Array:
        """A solution of the normal equations Z'WZ b = cross."""
        solution: Array = np.dot(self.root, np.dot(self.root.T, cross))
        return solution


def prior_weights(block: Block) -> Array | None:
    return block.weights


def factorise(rows: Rows, gram: Array, rounding: Array | None = None, weigh: Weigh = prior_weights) -> Factor:
    """The factor of the design whose Gram matrix under `weigh` is `gram`.

    Column j is aliased when its residual is at most 2⁻⁵²(10 S_raw + √n S), where S = ‖z_j‖ + Σ|c_k|‖z_k‖ for its
    slopes c. S_raw takes the norms from `rounding`: each column's size before it was centred.
    """
    norms = np.sqrt(gram.diagonal())
    tolerance = EPS * (10 * (norms if rounding is None else rounding) + math.sqrt(rows.count) * norms)
    limit = growth_limit(rows.count, len(gram))
    basis = _Basis(gram)
    for _ in range(_MOST_PASSES):
        attempt = _Attempt(basis, tolerance)
        doubtful = attempt.growth > limit
        if attempt.kept.all() and not doubtful.any():
            break
        unsettled = attempt.residual_bounds > attempt.null_tolerance
        columns, slopes = np.flatnonzero(attempt.kept)[doubtful], attempt.unit_residuals(doubtful)
        if unsettled.sum() > 2 and not doubtful.any() and _all_aliased(rows, weigh, attempt, unsettled):
            break
        if unsettled.sum() <= 2 or not doubtful.any():
            columns = np.append(columns, np.flatnonzero(~attempt.kept)[unsettled])
            slopes = np.hstack([slopes, attempt.null[:, unsettled]])
        if not len(columns):
            break
        basis = basis.with_residuals(columns, slopes, rows, weigh)
    return attempt.factor(norms)


class _Basis:
    """U = Z W, where W is the identity except for `mix` in the columns `replaced`, and U's Gram matrix."""

    def __init__(self, gram: Array) -> None:
        self.original = self.gram = gram
        self.replaced = np.empty(0, np.intp)
        self.mix = np.empty((len(gram), 0))

    def to_design(self, coef: Array) -> Array:
        """W coef."""
        if not len(self.replaced):
            return coef
        others = coef.copy()
        others[self.replaced] = 0
        return others + self.mix @ coef[self.replaced]

    def with_residuals(self, columns: Array, mix: Array, rows: Rows, weigh: Weigh) -> _Basis:
        stay = ~np.isin(self.replaced, columns)
        new = _Basis(self.original)
        new.replaced, new.mix = np.append(self.replaced[stay], columns), np.hstack([self.mix[:, stay], mix])
        cross, inner = _combination_products(rows, weigh, new.mix)
        cross[new.replaced] = inner
        new.gram = self.original.copy()
        new.gram[:, new.replaced], new.gram[new.replaced] = cross, cross.T
        return new


def _combination_products(rows: Rows, weigh: Weigh, mix: Array) -> tuple[Array, Array]:
    """Z'WE and E'WE for E = Z mix, with E computed from the rows."""
    exact = is_small(rows.count, len(mix))

    def products(block: Block) -> tuple[Array, Array]:
        if exact:
            combined = ExtendedMatrix(block.x, block.low and block.low[0], len(mix)).times(DoubleDouble(mix)).high
        else:
            combined = block.x.times(mix)
        weights = weigh(block)
        return block.x.cross(combined if weights is None else combined * weights), cross_product(combined, weights)

    return rows.reduce(products, exact=exact)


class _Attempt:
    """What the Gram matrix of one basis tells."""

    def __init__(self, basis: _Basis, tolerance: Array) -> None:
        self.basis = basis
        squares = basis.gram.diagonal()
        lengths = np.sqrt(squares)
        floors = tolerance.copy()
        if len(basis.replaced):
            floors[basis.replaced] = tolerance @ np.abs(basis.mix)
        np.maximum(floors, lengths / _UNRESOLVED, out=floors)
        while True:
            self.triangle, self.kept = cholesky_skipping(basis.gram, floors)
            if len(self.triangle) == len(floors):
                inverse = invert_upper(self.triangle)
            else:
                inverse = np.zeros(self.triangle.shape[::-1])
                inverse[self.kept] = invert_upper(self.triangle[:, self.kept])
            self.root = basis.to_design(inverse)
            self.growth = np.sqrt(np.einsum("i,ij,ij->j", squares, inverse, inverse))
            noise = tolerance @ np.abs(self.root)
            if not len(noise) or (noise.max() < 1 and self.growth.max() <= 8 * _UNRESOLVED):
                break
            # Later columns may only look aliased because they lean on the first such column.
            skip = self.growth > 8 * _UNRESOLVED
            skip[np.argmax(skip | (noise >= 1))] = True
            floors[np.flatnonzero(self.kept)[skip]] = np.inf
        skipped = np.flatnonzero(~self.kept)
        self.null = np.empty((len(floors), 0))
        self.residual_bounds = self.null_tolerance = self.solve_error = np.empty(0)
        if len(skipped):
            along = self.triangle[:, skipped]
            null = -inverse @ along
            null[skipped, np.arange(len(skipped))] = 1
            self.null = basis.to_design(null)
            self.null_tolerance = tolerance @ np.abs(self.null)
            spread = lengths @ np.abs(null)
            left = np.maximum(squares[skipped] - np.einsum("ij,ij->j", along, along), 0)
            self.residual_bounds = np.sqrt(left + 16 * EPS * spread**2)
            self.solve_error = 8 * EPS * self.growth.max(initial=1) * spread

    def unit_residuals(self, chosen: Array) -> Array:
        """The combinations that give the residuals of the chosen kept columns."""
        pivots = self.triangle[np.arange(len(self.triangle)), self.kept]
        combinations: Array = self.root[:, chosen] * pivots[chosen]
        return combinations

    def factor(self, norms: Array) -> Factor:
        triangle, growth, basis, null = self.triangle, self.growth, self.basis, self.null
        if len(basis.replaced):
            # Undo the change of basis: triangle(Z) W = triangle(U).
            others = basis.mix.copy()
            others[basis.replaced] = 0
            order = np.argsort(basis.replaced)
            columns = basis.replaced[order]
            triangle = triangle.copy()
            own = invert_upper(basis.mix[columns][:, order])
            triangle[:, columns] = (triangle[:, columns] - triangle @ others[:, order]) @ own
            growth = row_norms(self.root.T * norms)
        error = self.solve_error
        if len(error):
            error = error + np.minimum(self.residual_bounds, self.null_tolerance) + 4 * EPS * (norms @ np.abs(null))
            noise = np.abs(null) <= np.outer(row_norms(self.root), error)
            null = np.where(noise & self.kept[:, None], 0.0, null)
        tolerance = np.maximum(error, self.null_tolerance)
        return Factor(triangle, self.root, self.kept, null, error, tolerance, norms, growth.max(initial=1))


def _all_aliased(rows: Rows, weigh: Weigh, attempt: _Attempt, suspects: Array) -> bool:
    """Test many suspected dependencies at the cost of one, through a sum of them with unrelated weights."""
    weights = 1 + np.sqrt(np.arange(2, suspects.sum() + 2) * math.pi) % 1
    probe = attempt.null[:, suspects] @ (weights / attempt.null_tolerance[suspects])
    cross, inner = _combination_products(rows, weigh, probe[:, None])
    left = math.sqrt(max(inner[0, 0] - np.square(attempt.root.T @ cross).sum(), 0))
    if left <= 1:
        attempt.residual_bounds[suspects] = left * attempt.null_tolerance[suspects]
    return left <= 1
