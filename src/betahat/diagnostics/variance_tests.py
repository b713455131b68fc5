"""Breusch and Pagan's and White's tests: n R² from regressing the squared residuals on functions of the design."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.linalg import lapack

from betahat.arrays import Array, row_norms
from betahat.design.design import Design
from betahat.inference.distributions import Test
from betahat.linalg.batched import row_products
from betahat.linalg.cholesky import Cholesky
from betahat.linalg.matrices import resolved
from betahat.linalg.products import cross_product
from betahat.linalg.rows import Block
from betahat.linalg.triangular import orthonormal_basis, solve_upper_transposed

WHITE_COLUMNS = 60
_WELL_CONDITIONED = 1e-2
"""The least eigenvalue of the products' correlations at which coefficients in float32 keep 5 digits."""
_LEAST_PIVOT = 1e-11
"""A product with a smaller squared share outside the others depends on them: fourth moments keep no more digits."""
_SINGLE_PRECISION_ROWS = 100_000  # from here on float32 finds the coefficients, and float64 what they explain
_PANEL_ROWS = 400
_PANELS_AT_ONCE = 10
_SPANNED = 1e-9
"""The columns span the constant where they leave less of its squared length."""
_EQUAL_SQUARES = 1e-20
"""Squared standardised residuals with a smaller variance are all the same."""
_VANISHING = 1e-6
"""A product with a smaller mean square, as of two exclusive dummies, is not scaled up to length 1."""


class VarianceTests:
    """`squares` are the squared standardised residuals; the auxiliary regressions weigh rows only by frequency."""

    def __init__(self, design: Design, factor: Cholesky | None, squares: Array, freq: Array | None) -> None:
        """`factor` is that of the design under those weights, if at hand."""
        self.design, self.nobs = design, design.counts.nobs
        centred = squares - np.average(squares, weights=freq)
        self.target = centred if freq is None else centred * freq
        self.total = float(self.target @ centred)
        totals = design.moments.totals
        if factor is None:
            gram, totals = design.reduce(lambda b: (b.x.gram(b.freq), b.x.cross(_frequencies(b))))
            factor = design.factorise(resolved(gram), lambda block: block.freq)
        self.root = factor.root
        self.ones = self.root.T @ totals
        self.outside = self.nobs - self.ones @ self.ones
        """The squared length of the part of the constant that the columns do not span."""
        self.spans_constant = self.outside <= _SPANNED * self.nobs
        self.width = factor.rank - self.spans_constant

    def _obstacle(self, df: int) -> str | None:
        if df < 1:
            return "the model has no terms that the variance could depend on"
        if df >= self.design.count - 1:
            return "the auxiliary regression has as many columns as there are rows"
        if self.total <= _EQUAL_SQUARES * self.nobs:
            return "all residuals have the same size"
        return None

    def _test(self, explained: float, df: int) -> Test | str:
        return self._obstacle(df) or Test.chi_square(self.nobs * explained / self.total, df)

    def _explained(self, targets: Array) -> Array:
        """The sum of squares that the columns and the constant explain in each row of centred `targets`."""
        effects = self.root.T @ self.design.cross(targets)
        along_constant = 0.0 if self.spans_constant else (self.ones @ effects) ** 2 / self.outside
        return np.asarray(np.square(effects).sum(axis=0) + along_constant)

    def breusch_pagan(self) -> Test | str:
        """Koenker's studentised test on the design's columns, or why it does not apply."""
        return self._test(float(self._explained(self.target[None])[0]), self.width)

    def statistic_of(self, name: str) -> Callable[[Array], Array]:
        """The statistic "breusch_pagan" or "white" as a function of other residuals, a row for each sample."""
        basis = None
        if name == "white":
            columns = self.design.times(self._to_unit_columns())
            columns[0] = 1
            products = row_products(columns)
            products[row_norms(products) ** 2 < _LEAST_PIVOT * self.nobs] = 0
            basis = orthonormal_basis(products.T, _LEAST_PIVOT**0.5, complement=False)[0]

        def statistic(residuals: Array) -> Array:
            targets = np.square(residuals)
            targets -= targets.mean(axis=1, keepdims=True)
            explained = self._explained(targets) if basis is None else row_norms(targets @ basis) ** 2
            return np.asarray(self.nobs * explained / np.vecdot(targets, targets))

        return statistic

    def _to_unit_columns(self) -> Array:
        """Gives a column of zeros, to be replaced by ones, and then orthogonal columns of mean square 1."""
        varying = self.root @ orthonormal_basis(self.ones[:, None])[1] if self.spans_constant else self.root
        return np.column_stack([np.zeros(len(varying)), varying * self.nobs**0.5])

    def white(self) -> Test | str:
        """White's test on the columns, their squares and their products, or why it does not apply."""
        if self.width > WHITE_COLUMNS:
            return f"it squares the columns, so it takes at most {WHITE_COLUMNS}"
        if obstacle := self._obstacle(self.width):
            return obstacle
        to_unit_columns = self._to_unit_columns()
        # Squares of dummies, and products of exclusive ones, are exact dependencies that only float64 can see.
        if self.design.count >= _SINGLE_PRECISION_ROWS and not self.design.plan.factors:
            gram, cross, norms = self._products(to_unit_columns, np.float32)
            values, axes = np.linalg.eigh(gram)
            if values[0] >= _WELL_CONDITIONED:
                # 2b'c - b'Gb is stationary at the solution, so the error of b enters squared.
                coef = axes @ (cross @ axes / values)
                explained = 2 * float(coef @ cross) - self._squared_length(to_unit_columns, coef / norms)
                return self._test(explained, len(gram) - 1)
        gram, cross, _ = self._products(to_unit_columns, np.float64)
        triangle, order, rank, _ = lapack.dpstrf(gram, _LEAST_PIVOT)
        effects = solve_upper_transposed(triangle[:rank, :rank], cross[order[:rank] - 1])
        return self._test(float(effects @ effects), rank - 1)

    def _squared_length(self, to_unit_columns: Array, coef: Array) -> float:
        """The sum of squares of a combination of the products, taken as a quadratic form in its principal axes."""
        form = np.zeros((to_unit_columns.shape[1],) * 2)
        form[np.triu_indices(len(form))] = coef
        values, axes = np.linalg.eigh((form + form.T) / 2)
        to_axes = to_unit_columns @ axes

        def squares(block: Block) -> float:
            along = block.x.times(to_axes)
            along += axes[0, :, None]
            fitted = values @ np.square(along, out=along)
            return float(fitted @ (fitted if block.freq is None else fitted * block.freq))

        return float(self.design.reduce(squares))

    def _products(self, to_unit_columns: Array, precision: type) -> tuple[Array, Array, Array]:
        """The Gram matrix of all products scaled to unit length, their products with the target, and the scales."""
        span, target = self.design.aligned(), self.target

        def products(block: Block) -> tuple[Array, Array]:
            columns = block.x.times(to_unit_columns)
            columns[0] = 1
            cross = cross_product(columns, target[span(block)])
            return _fourth_moments(columns if block.freq is None else columns * block.freq**0.25, precision), cross

        moments, cross = self.design.reduce(products)
        gram = _gram_of_products(moments, len(cross))
        norms = np.sqrt(np.maximum(gram.diagonal(), _VANISHING * self.nobs))
        return gram / np.outer(norms, norms), cross[np.triu_indices(len(cross))] / norms, norms


def _frequencies(block: Block) -> Array:
    return np.ones(block.size) if block.freq is None else block.freq


def _fourth_moments(columns: Array, precision: type) -> Array:
    """Σ z_i z_j z_k z_m for i ≤ j ≤ k ≤ m alone, which is two fifths of the work of the products' Gram matrix.

    The entry's row counts the pair (i, j) in order of j, and its column the pair (k, m) in order of k.
    """
    size, rows = columns.shape
    pairs, starts = size * (size + 1) // 2, np.append(0, np.cumsum(np.arange(size, 0, -1))).tolist()
    runs = max(1, -(-rows // (_PANEL_ROWS * _PANELS_AT_ONCE)))
    run = _PANEL_ROWS * max(1, -(-rows // (runs * _PANEL_ROWS)))
    padded: Array = np.zeros((size, runs * run), precision)
    padded[:, :rows] = columns
    products: Array = np.empty((size + pairs, run), precision)
    earlier, later = products[:size], products[size:]
    # Short panels let BLAS use its kernels for small matrices.
    panels = products.reshape(len(products), -1, _PANEL_ROWS).transpose(1, 0, 2)
    sums = [np.zeros((run // _PANEL_ROWS, j + 1, pairs - starts[j]), precision) for j in range(size)]
    for z in np.split(padded, runs, axis=1):
        for j in reversed(range(size)):
            np.multiply(z[j:], z[j], out=later[starts[j] : starts[j + 1]])
            np.multiply(z[: j + 1], z[j], out=earlier[: j + 1])
            sums[j] += panels[:, : j + 1] @ panels[:, size + starts[j] :].mT
    moments = np.zeros((pairs, pairs))
    for j, parts in enumerate(sums):
        moments[j * (j + 1) // 2 :][: j + 1, starts[j] :] = parts.sum(axis=0, dtype=np.float64)
    return moments


def _gram_of_products(moments: Array, size: int) -> Array:
    """Spread `_fourth_moments` over all pairs of products, which are in the order of `np.triu_indices`."""
    first, second = np.triu_indices(size)
    i, m = np.minimum.outer(first, first), np.maximum.outer(second, second)
    between = np.maximum.outer(first, first), np.minimum.outer(second, second)
    j, k = np.minimum(*between), np.maximum(*between)
    place = np.zeros((size, size), np.intp)
    place[first, second] = np.arange(len(first))
    gram: Array = moments[j * (j + 1) // 2 + i, place[k, m]]
    return gram
