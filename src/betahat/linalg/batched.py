"""Many small factorisations at once. The batch is the last axis, so every step is one long vector operation.

Only the arrays' own namespace is used, so the same code serves any library that follows the array API.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from betahat.arrays import Array


def cholesky_batch(grams: Any, floors: Any) -> tuple[Any, Any]:
    """Upper factors of k x k x batch matrices, and which pivots exceeded their floors. A skipped column's row is 0."""
    xp, size = grams.__array_namespace__(), grams.shape[0]
    triangle = xp.zeros_like(grams)
    kept = []
    for j in range(size):
        row = grams[j, j:, :]
        for i in range(j):
            row = row - triangle[i, j, :] * triangle[i, j:, :]
        kept.append(row[0, :] > floors[j, :] ** 2)
        triangle[j, j:, :] = row / xp.sqrt(xp.where(kept[-1], row[0, :], xp.inf))
    return triangle, xp.stack(kept)


def invert_upper_batch(triangle: Any) -> Any:
    """The inverses on the kept columns; rows and columns of skipped ones are 0."""
    xp, size = triangle.__array_namespace__(), triangle.shape[0]
    inverse = xp.zeros_like(triangle)
    for i in range(size - 1, -1, -1):
        row = xp.zeros_like(triangle[i, i:, :])
        row[0, :] = 1
        for j in range(i + 1, size):
            row[j - i :, :] -= triangle[i, j, :] * inverse[j, j:, :]
        inverse[i, i:, :] = row / xp.where(triangle[i, i, :] > 0, triangle[i, i, :], xp.inf)
    return inverse


def apply(matrix: Any, vectors: Any) -> Any:
    """One m x k matrix, or batch x m x k of them, times k x batch vectors."""
    return matrix @ vectors if matrix.ndim == 2 else (matrix @ vectors.T[..., None])[..., 0].T


def row_products(rows: Array) -> Array:
    """The products of every pair i ≤ j of k x n values. Weights times these give many Gram matrices at once."""
    products, start = np.empty((len(rows) * (len(rows) + 1) // 2, rows.shape[1])), 0
    for i, row in enumerate(rows):
        np.multiply(rows[i:], row, out=products[start : start + len(rows) - i])
        start += len(rows) - i
    return products


def symmetric(pairs: Array, size: int) -> Array:
    """Sums of `row_products` as size x size x batch matrices."""
    places = np.zeros((size, size), np.intp)
    places[np.triu_indices(size)] = np.arange(len(pairs))
    return pairs[np.maximum(places, places.T)]
