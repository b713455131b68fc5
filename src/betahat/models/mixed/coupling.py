"""B = Z₁'Z₂ between the largest grouping and all other effects, and the two products that eliminating it takes."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from betahat.arrays import Array

_DENSE_SHARE = 1 / 8  # of the columns: a level that meets more is quicker through BLAS than pair by pair
_MOST_PAIRS = 60_000_000  # 12 bytes each
_DENSE_VALUES = 2**21
_SMALL = 2**14  # entries of a matrix that is quicker dense, however few are filled


class Coupling:
    """For each level a q x c matrix Bₗ, most often sparse.

    A level that meets few columns is stored as the products of its pairs of entries, so that both products below are
    one sparse matrix times a vector. The other levels are multiplied as dense rows.
    """

    def __init__(self, levels: Array, columns: Array, values: Array, shape: tuple[int, int]) -> None:
        """The entries, sorted by level and then by column, with q `values` each; `shape` is levels by columns."""
        self.q, (self.count, self.width) = len(values), shape
        counts = np.bincount(levels, minlength=self.count)
        starts = np.append(0, counts.cumsum())
        rows = np.append(0, np.tile(counts, self.q).cumsum())
        self.sparse = csr_array((values.ravel(), np.tile(columns, self.q), rows), (self.q * self.count, self.width))
        """B, with the row `effect * levels + level`."""
        self._matrix = self.sparse.toarray() if self.count * self.width <= 4 * len(levels) + _SMALL else self.sparse
        order = np.argsort(counts, kind="stable")
        few = (counts[order] <= _DENSE_SHARE * self.width) & (self._matrix is self.sparse)
        few &= np.cumsum(np.square(self.q * counts[order]) / 2) <= _MOST_PAIRS
        self._paired, crowded = order[few], np.sort(order[~few])
        self._pairs = self._pair_products(starts[self._paired], counts[self._paired], columns, values)
        step = max(1, _DENSE_VALUES // (self.q * self.width))
        self._runs = [self._rows_of(crowded[at : at + step]) for at in range(0, len(crowded), step)]

    def _rows_of(self, levels: Array) -> tuple[Array, Any]:
        return levels, self._matrix[(levels[:, None] + self.count * np.arange(self.q)).ravel()]

    def _pair_products(self, starts: Array, counts: Array, columns: Array, values: Array) -> Any:
        """Bₗ[a, i] Bₗ[b, j] for i ≤ j, halved where i = j, in the row (l, a, b) and the column (i, j)."""
        if not len(counts):
            return None
        ends = np.append(0, np.repeat(counts * (counts + 1) // 2, self.q**2).cumsum()).astype(np.int32)
        data, cells, columns = np.empty(ends[-1]), np.empty(ends[-1], np.int32), columns.astype(np.int32)
        edges = [0, *(np.flatnonzero(np.diff(counts)) + 1).tolist(), len(counts)]
        for first, last in pairwise(edges):
            left, right = np.triu_indices(counts[first])
            entries = starts[first:last, None] + np.arange(counts[first])
            own, where = values.take(entries, axis=1).swapaxes(0, 1), columns.take(entries)
            span, shape = (
                slice(ends[first * self.q**2], ends[last * self.q**2]),
                (last - first, self.q, self.q, len(left)),
            )
            np.multiply(own.take(left, axis=2)[:, :, None], own.take(right, axis=2)[:, None], data[span].reshape(shape))
            data[span].reshape(shape)[..., left == right] /= 2
            both = (where * self.width).take(left, axis=1) + where.take(right, axis=1)
            cells[span].reshape(shape)[:] = both[:, None, None]
        return csr_array((data, cells, ends), (len(ends) - 1, self.width**2))

    def _dense_runs(self) -> Any:
        for levels, rows in self._runs:
            yield levels, rows if isinstance(rows, np.ndarray) else rows.toarray()

    def times(self, vectors: Array) -> Array:
        """B v for each row v, by level."""
        return np.asarray(vectors @ self._matrix.T).reshape(len(vectors), self.q, self.count)

    def transposed_times(self, vectors: Array) -> Array:
        """B'v for each vector of the first grouping's effects."""
        return np.asarray(vectors.reshape(len(vectors), -1) @ self._matrix)

    def weighted_square(self, weights: Array) -> Array:
        """The sum of Bₗ'WₗBₗ, for symmetric q x q matrices Wₗ."""
        by_level, total = weights.transpose(2, 0, 1), None
        if self._pairs is not None:
            half = (self._pairs.T @ by_level[self._paired].ravel()).reshape(self.width, self.width)
            total = half + half.T
        for levels, rows in self._dense_runs():
            stacked, own = rows.reshape(len(levels), self.q, self.width), by_level[levels]
            part = rows.T @ (own * stacked if self.q == 1 else own @ stacked).reshape(rows.shape)
            total = part if total is None else np.add(total, part, out=total)
        return np.asarray(total)

    def forms(self, matrix: Array) -> Array:
        """Bₗ M Bₗ' for each level and a symmetric M."""
        forms = np.empty((self.count, self.q, self.q))
        if self._pairs is not None:
            half = (self._pairs @ matrix.ravel()).reshape(-1, self.q, self.q)
            forms[self._paired] = half + half.mT
        for levels, rows in self._dense_runs():
            shape = (len(levels), self.q, self.width)
            forms[levels] = (rows @ matrix).reshape(shape) @ rows.reshape(shape).mT
        return np.ascontiguousarray(forms.transpose(1, 2, 0))
