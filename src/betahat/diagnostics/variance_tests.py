"""Breusch and Pagan's and White's tests: n R² from regressing the squared residuals on functions of the design."""

from __future__ import annotations

import numpy as np

from betahat.arrays import Array
from betahat.design.design import Design
from betahat.inference.distributions import Test
from betahat.linalg.factor import Factor
from betahat.linalg.rows import Block
from betahat.linalg.triangular import orthonormal_basis

WHITE_COLUMNS = 60
_PANEL_VALUES = 60_000


class VarianceTests:
    """`squares` are the squared standardised residuals; the auxiliary regressions weigh rows only by frequency."""

    def __init__(self, design: Design, factor: Factor | None, squares: Array, freq: Array | None) -> None:
        """`factor` is that of the design under those weights, if at hand."""
        self.design, self.nobs, self._span = design, design.counts.nobs, design.aligned()
        centred = squares - np.average(squares, weights=freq)
        self.weighted = centred if freq is None else centred * freq
        self.total = float(self.weighted @ centred)
        if factor is None:
            gram = np.asarray(design.reduce(lambda block: block.x.gram(block.freq)))
            factor = design.factorise(gram, lambda block: block.freq)
        self.root = factor.root
        ones = np.ones(len(squares)) if freq is None else freq
        self.effects, self.ones = (self.root.T @ design.cross(np.array([self.weighted, ones]))).T
        self.outside = self.nobs - self.ones @ self.ones
        """The squared length of the part of the constant that the columns do not span."""
        self.spans_constant = self.outside <= 1e-9 * self.nobs

    def _test(self, explained: float, df: int) -> Test | str:
        if df < 1:
            return "the model has no terms that the variance could depend on"
        if df >= self.design.count - 1:
            return "the auxiliary regression has as many columns as there are rows"
        if self.total <= 1e-20 * self.nobs:
            return "all residuals have the same size"
        return Test.chi_square(self.nobs * explained / self.total, df)

    def breusch_pagan(self) -> Test | str:
        explained = float(self.effects @ self.effects)
        if self.spans_constant:
            return self._test(explained, len(self.effects) - 1)
        return self._test(explained + float(self.ones @ self.effects) ** 2 / self.outside, len(self.effects))

    def white(self) -> Test | str:
        varying = self.root @ orthonormal_basis(self.ones[:, None])[1] if self.spans_constant else self.root
        if varying.shape[1] > WHITE_COLUMNS:
            return f"it squares the columns, so it takes at most {WHITE_COLUMNS}"
        size = varying.shape[1] + 1
        scaled, span, weighted = varying * self.nobs**0.5, self._span, self.weighted

        def products(block: Block) -> tuple[Array, Array]:
            columns = np.vstack([np.ones(block.size), block.x.times(scaled)])
            return _fourth_moments(columns, block.freq), np.dot(columns * weighted[span(block)], columns.T)

        moments, cross = self.design.reduce(products)
        first, second = np.triu_indices(size)
        i, j, k, m = np.sort(np.broadcast_arrays(first[:, None], second[:, None], first, second), axis=0)
        place = np.zeros((size, size), np.intp)
        place[first, second] = np.arange(len(first))
        gram = moments[j * (j + 1) // 2 + i, place[k, m]]
        # Squares of dummies, and products of exclusive ones, are exact dependencies that the rank has to see.
        norms = np.sqrt(np.maximum(gram.diagonal(), 1e-6 * self.nobs))
        values, axes = np.linalg.eigh(gram / np.outer(norms, norms))
        real = values > 1e-12 * values[-1]
        along = axes[:, real].T @ (cross[first, second] / norms)
        return self._test(float(along**2 @ (1 / values[real])), int(real.sum()) - 1)


def _fourth_moments(columns: Array, freq: Array | None) -> Array:
    """Σ z_i z_j z_k z_m for i ≤ j ≤ k ≤ m alone, which is two fifths of the work of the products' Gram matrix.

    The entry's row counts the pair (i, j) in order of j, and its column the pair (k, m) in order of k.
    """
    size = len(columns)
    pairs = size * (size + 1) // 2
    moments = np.zeros((pairs, pairs))
    starts = np.concatenate([[0], np.cumsum(np.arange(size, 0, -1))]).tolist()
    width = max(64, _PANEL_VALUES // pairs // 8 * 8)
    count = -(-columns.shape[1] // width)
    padded = np.zeros((size, count * width))
    padded[:, : columns.shape[1]] = columns if freq is None else columns * freq**0.25
    panels = padded.reshape(size, count, width).transpose(1, 0, 2)
    for first in range(0, count, 8):
        z = np.ascontiguousarray(panels[first : first + 8])
        later = np.empty((len(z), pairs, width))
        for j in reversed(range(size)):
            np.multiply(z[:, j:], z[:, j, None], out=later[:, starts[j] : starts[j + 1]])
            earlier = z[:, : j + 1] * z[:, j, None]
            moments[j * (j + 1) // 2 :][: j + 1, starts[j] :] += (earlier @ later[:, starts[j] :].mT).sum(axis=0)
    return moments
