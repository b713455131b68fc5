"""The Cholesky factor of a design, its rank and its null space, to the accuracy of a QR decomposition.

Cholesky of the Gram matrix is kept for every column where cancellation is provably mild. Any other column is
replaced by its residual on the earlier ones, computed from the rows, and the factor is taken again. This is
Cholesky QR with reorthogonalisation, applied only to the columns that need it, so factors stay codes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from betahat.arrays import EPS, MAX_COLUMNS, Array, all_between, row_norms, unrelated_weights
from betahat.errors import DataError
from betahat.linalg.bordered import Bordered, Operator, Symmetric, to_dense
from betahat.linalg.double_double import DoubleDouble
from betahat.linalg.matrices import ExtendedMatrix
from betahat.linalg.panels import map_panel, panel_of, panel_places, take_columns, with_columns, with_singles
from betahat.linalg.products import cross_product
from betahat.linalg.rank import rank_tolerance
from betahat.linalg.rows import Block, Rows
from betahat.linalg.triangular import factor_and_inverse, invert_upper
from betahat.runtime.threads import fold

Weigh = Callable[[Block], Array | None]

# A column's *growth* is the size of the terms that cancel in its residual on the earlier columns, over that residual's
# length. Arithmetic on the Gram matrix has relative errors of 2⁻⁵³ times its square.
MILD_GROWTH = 128.0
"""The growth up to which cross-products of the columns as they stand keep about 12 digits."""
_MILD_AMONG_LEVELS = 2.0**13
"""The same beside a large factor, where the intercept alone has the growth √(2n / rows of the reference level)."""
_SMALL_GROWTH = 16.0
"""The growth allowed in a small problem, where all the digits come cheaply."""
UNRESOLVED = 2.0**15
"""The growth beyond which a pivot from the Gram matrix may be mere rounding."""
_WHOLE_NUMBER = 1e-7
"""How near to whole numbers a null vector must be for an exact check of them to be worth trying."""
_MOST_PASSES = 12

# Speed thresholds.
_SMALL_PROBLEM = 2**15  # values in the design
_RUN_VALUES = 2**16  # values whose temporary arrays stay in cache

_NONE = np.empty(0, np.intp)


def is_small(rows: int, columns: int) -> bool:
    """Whether extended precision costs too little to matter."""
    return rows * columns <= _SMALL_PROBLEM


def growth_limit(rows: int, columns: int) -> float:
    """The cancellation up to which the Gram matrix is trusted: relative errors are 2⁻⁵³ times its square."""
    # The last dummy column of a balanced factor has the growth 2√levels by itself.
    return _SMALL_GROWTH if is_small(rows, columns) else max(MILD_GROWTH, 4 * math.sqrt(min(columns, MAX_COLUMNS)))


@dataclass(slots=True)
class Cholesky:
    """The Cholesky factorisation Z'WZ = R'R of a design Z of any rank, dense or blocked for a large factor.

    Z = Q R, where the columns of Q = Z root are orthonormal under the weights W.
    """

    triangle: Operator
    """R, which is r x p. Its rows follow the kept columns from left to right, after any that are eliminated."""
    root: Operator
    """The inverse of R, which is p x r: root root' is a generalised inverse of Z'WZ."""
    kept: Array
    """Which columns do not depend on earlier ones."""
    null: Operator
    """The null vectors, p x (p - r). An eliminated column without rows has a single entry here, and no bounds."""
    null_error: Array
    """For each null vector v, a bound on how far Zv is from exact dependence, by what was measured."""
    null_tolerance: Array
    """The same bound by what rounding in the data could do."""
    norms: Array
    """The columns' weighted lengths."""
    growth: float
    """The largest growth of any column: a condition number that ignores the columns' units."""

    @property
    def rank(self) -> int:
        """The number of independent columns."""
        return int(self.root.shape[1])

    @property
    def dependent(self) -> Array:
        """The columns that the dense null vectors belong to."""
        return np.asarray((~self.kept).nonzero()[0][panel_places(self.null)])

    @property
    def is_blocked(self) -> bool:
        """Whether a large factor was eliminated, so that the matrices are bordered and not dense."""
        return isinstance(self.root, Bordered)

    @property
    def is_mild(self) -> bool:
        """Whether cross-products of the columns as they stand can serve an iteration."""
        return self.growth <= (_MILD_AMONG_LEVELS if self.is_blocked else MILD_GROWTH)

    def half_solve(self, cross: Array) -> Array:
        """The solution u of R'u = cross. For cross = Z'Wy it is Q'Wy, the fitted values in orthonormal coordinates."""
        return (cross.T @ self.root).T

    def solve(self, cross: Array) -> Array:
        """A solution of the normal equations Z'WZ b = cross."""
        return self.root @ self.half_solve(cross)

    def inverse_diagonal(self) -> Array:
        """The diagonal of the generalised inverse of Z'WZ."""
        return np.square(row_norms(self.root))

    def logdet(self) -> float:
        """The logarithm of det(Z'WZ) over the kept columns."""
        blocks = Bordered.of(self.triangle)
        pivots = blocks.panel[len(blocks.rows) :, self.kept[blocks.rest]].diagonal()
        return 2 * float(np.log(blocks.values).sum() + np.log(np.abs(pivots)).sum())

    def to_dense(self) -> Cholesky:
        """The same factorisation with arrays for its matrices. For a large factor these take much memory."""
        return replace(self, triangle=to_dense(self.triangle), root=to_dense(self.root))


def prior_weights(block: Block) -> Array | None:
    """The weights that the user gave, as against a model's working weights."""
    return block.weights


def factorise(
    rows: Rows, gram: Symmetric, rounding: Callable[[Array], Array], weigh: Weigh, whole: Array | None
) -> Cholesky:
    """The factor of the design whose Gram matrix under `weigh` is `gram`.

    Column j is aliased when its residual is at most 2⁻⁵²(10 S_raw + √n S), where S = ‖z_j‖ + Σ|c_k|‖z_k‖ for its
    slopes c. `rounding` turns the norms into those of S_raw: each column's size before it was centred.
    `whole` marks columns whose products are exact, being sums of whole numbers.
    """
    norms = np.sqrt(gram.diagonal())
    tolerance = rank_tolerance(rounding(norms), norms, rows.count)
    limit, small = growth_limit(rows.count, len(gram)), is_small(rows.count, len(gram))
    basis = _Basis(gram)
    for _ in range(_MOST_PASSES):
        attempt = _Attempt(basis, tolerance)
        # Plain arithmetic is enough to confirm a dependency. A residual that proves real deserves more.
        sharpen = small and not basis.exact and bool(attempt.kept[basis.replaced].any())
        if len(attempt.triangle) == len(gram) and attempt.most_growth <= limit and not sharpen:
            break
        if whole is not None and not len(basis.replaced) and len(attempt.triangle) < len(gram):
            attempt.settle_exactly(whole)
        doubtful, unsettled = attempt.growth > limit, attempt.residual_bounds > attempt.null_tolerance
        columns, mix = attempt.studied()[doubtful], attempt.unit_residuals(doubtful)
        exact, many = small and bool(len(columns) or sharpen), np.count_nonzero(unsettled) > 2
        if many and not len(columns) and not sharpen and _all_aliased(rows, weigh, attempt, unsettled):
            break
        if not many or not len(columns):
            columns = np.concatenate([columns, attempt.skipped[unsettled]])
            mix = np.concatenate([mix, attempt.null[:, unsettled]], axis=1)
        if not len(columns) and not sharpen:
            break
        basis = basis.with_residuals(columns, mix, rows, weigh, exact)
    return attempt.factor(norms)


class _Basis:
    """U = Z W, where W is the identity except for `mix` in the columns `replaced`, and U's Gram matrix."""

    def __init__(self, gram: Symmetric, exact: bool = True) -> None:
        self.original = self.gram = gram
        self.exact = exact
        self.replaced = _NONE
        self.mix = np.empty((len(gram), 0))

    def to_design(self, coef: Array) -> Array:
        """W coef."""
        if not len(self.replaced):
            return coef
        others = coef.copy()
        others[self.replaced] = 0
        return np.asarray(others + self.mix.dot(coef[self.replaced]))

    def with_residuals(self, columns: Array, mix: Array, rows: Rows, weigh: Weigh, exact: bool) -> _Basis:
        new = _Basis(self.original, exact)
        new.replaced, new.mix = columns, mix
        if len(self.replaced):
            stay = ~np.isin(self.replaced, columns)
            new.replaced, new.mix = np.append(self.replaced[stay], columns), np.hstack([self.mix[:, stay], mix])
        cross, inner = _combination_products(rows, weigh, new.mix, exact)
        cross[new.replaced] = inner
        new.gram = with_columns(self.original, new.replaced, cross, symmetric=True)
        return new


def _combination_products(rows: Rows, weigh: Weigh, mix: Array, exact: bool = False) -> tuple[Array, Array]:
    """Z'WE and E'WE for E = Z mix, with E computed from the rows."""

    def products(block: Block) -> tuple[Array, Array]:
        if exact:
            combined = ExtendedMatrix(block.x, block.low and block.low[0], len(mix)).times(DoubleDouble(mix)).high
        else:
            combined = block.x.times(mix)
        weights = weigh(block)
        return block.x.cross(combined if weights is None else combined * weights), cross_product(combined, weights)

    return rows.reduce(products, exact=exact)


def _scaled_lengths(matrix: Array, scales: Array) -> Array:
    return row_norms(matrix.T * scales)


def _scaled_sizes(matrix: Array, scales: Array) -> Array:
    sizes: Array = scales.dot(np.abs(matrix))
    return sizes


def _down_columns(matrix: Array, scales: Array, measure: Callable[[Array, Array], Array], merge: np.ufunc) -> Array:
    """`measure` of a large matrix by runs of rows, whose temporary arrays stay in cache."""
    if matrix.size <= 16 * _RUN_VALUES:
        return measure(matrix, scales)
    step = 1 + _RUN_VALUES // matrix.shape[1]
    return fold(lambda at: measure(matrix[at : at + step], scales[at : at + step]), range(0, len(matrix), step), merge)


class _Attempt:
    """The Cholesky factor of one basis's Gram matrix, with bounds that tell which of its columns can be trusted."""

    def __init__(self, basis: _Basis, tolerance: Array) -> None:
        self.basis = basis
        squares = basis.gram.diagonal()
        lengths = np.sqrt(squares)
        floors = tolerance
        if len(basis.replaced):
            floors = tolerance.copy()
            floors[basis.replaced] = tolerance.dot(np.abs(basis.mix))
        floors = np.maximum(floors, lengths / UNRESOLVED)
        while True:
            self.triangle, self.kept, inverse = factor_and_inverse(basis.gram, floors)
            self.root = map_panel(basis.to_design, inverse) if len(basis.replaced) else inverse
            self.growth = _down_columns(panel_of(inverse), lengths, _scaled_lengths, np.hypot)
            noise = _down_columns(panel_of(self.root), tolerance, _scaled_sizes, np.add)
            self.most_growth = max(self.growth.tolist(), default=1.0)
            if all_between(noise, -1, 1) and self.most_growth <= 8 * UNRESOLVED:
                break
            # Later columns may only look aliased because they lean on the first such column.
            skip = self.growth > 8 * UNRESOLVED
            skip[np.argmax(skip | (noise >= 1))] = True
            floors[self.studied()[skip]] = np.inf
        self.null = np.empty((len(floors), 0))
        self.residual_bounds = self.null_tolerance = self.solve_error = np.empty(0)
        self.skipped = self.empty = _NONE
        if len(self.triangle) < len(floors):
            skipped = (~self.kept).nonzero()[0]
            if isinstance(self.triangle, Bordered):
                in_panel = np.isin(skipped, self.triangle.rest)
                skipped, self.empty = skipped[in_panel], skipped[~in_panel]
            self.skipped = skipped
            if len(skipped) * len(floors) > MAX_COLUMNS**2:
                raise DataError(
                    f"{len(skipped):,} of the {len(floors):,} columns are aliased or fitted perfectly, too many to "
                    "describe. Leave out terms that a factor makes redundant, or slopes within levels of few rows."
                )
            along = take_columns(self.triangle, skipped)
            null = -(inverse @ along)
            null[skipped, np.arange(len(skipped))] = 1
            self.null = basis.to_design(null)
            self.null_tolerance = tolerance.dot(np.abs(self.null))
            spread = lengths.dot(np.abs(null))
            left = np.maximum(squares[skipped] - np.vecdot(along.T, along.T), 0)
            self.residual_bounds = np.sqrt(left + 16 * EPS * spread**2)
            self.solve_error = 8 * EPS * self.most_growth * spread

    def settle_exactly(self, whole: Array) -> None:
        """An empty cell or a nested factor gives a whole-numbered dependency, which the Gram matrix alone can prove."""
        suspects = (whole[self.skipped] & (self.residual_bounds > 0)).nonzero()[0]
        if not len(suspects):
            return
        null = self.null[:, suspects]
        rounded = null.round() * whole[:, None] + 0.0
        proven = (np.abs(null - rounded) <= _WHOLE_NUMBER).all(axis=0) & ~(self.basis.gram @ rounded)[whole].any(axis=0)
        chosen = suspects[proven]
        self.null[:, chosen], self.residual_bounds[chosen], self.solve_error[chosen] = rounded[:, proven], 0, 0

    def studied(self) -> Array:
        """The kept columns that have a `growth`: all but the eliminated ones."""
        triangle = self.triangle
        return triangle.rest[self.kept[triangle.rest]] if isinstance(triangle, Bordered) else self.kept.nonzero()[0]

    def unit_residuals(self, chosen: Array) -> Array:
        """The combinations that give the residuals of the chosen `studied` columns."""
        places = chosen.nonzero()[0]
        own = take_columns(self.triangle, self.studied()[places])
        pivots = own[places + (len(self.triangle) - len(chosen)), np.arange(len(places))]
        combinations: Array = panel_of(self.root).take(places, axis=1) * pivots
        return combinations

    def factor(self, norms: Array) -> Cholesky:
        triangle, growth, basis, null = self.triangle, self.most_growth, self.basis, self.null
        if len(basis.replaced):
            # Undo the change of basis: triangle(Z) W = triangle(U).
            others = basis.mix.copy()
            others[basis.replaced] = 0
            order = basis.replaced.argsort()
            columns = basis.replaced[order]
            own = invert_upper(basis.mix[columns][:, order])
            undone = (take_columns(triangle, columns) - triangle @ others[:, order]).dot(own)
            triangle = with_columns(triangle, columns, undone)
            growth = max([1.0, *_scaled_lengths(panel_of(self.root), norms).tolist()])
        error = self.solve_error
        if len(error):
            error = error + np.minimum(self.residual_bounds, self.null_tolerance) + 4 * EPS * norms.dot(np.abs(null))
            noise = np.abs(null) <= row_norms(self.root)[:, None] * error
            null = np.where(noise & self.kept[:, None], 0.0, null)
        tolerance = np.maximum(error, self.null_tolerance)
        every_null = with_singles(null, self.skipped, self.empty)
        return Cholesky(triangle, self.root, self.kept, every_null, error, tolerance, norms, growth)


def _all_aliased(rows: Rows, weigh: Weigh, attempt: _Attempt, suspects: Array) -> bool:
    """Test many suspected dependencies at the cost of one, through a sum of them with unrelated weights."""
    weights = unrelated_weights(int(suspects.sum())) / attempt.null_tolerance[suspects]
    cross, inner = _combination_products(rows, weigh, (attempt.null[:, suspects] @ weights)[:, None])
    # The part along the kept columns must be the null vectors' own error, and no residual that later columns span.
    along = float(np.linalg.norm(cross.T @ attempt.root))
    left = math.sqrt(max(inner[0, 0] - along * along, 0))
    if aliased := left <= 1 and along <= 1 + attempt.solve_error[suspects] @ weights:
        attempt.residual_bounds[suspects] = left * attempt.null_tolerance[suspects]
    return bool(aliased)
