"""Many small factorisations at once. The batch is the last axis, so every step is one long vector operation.

The factorisations use only the arrays' own namespace, so they are not tied to NumPy.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from betahat.arrays import Array


def cholesky_batch(grams: Any, floors: Any) -> tuple[Any, Any]:
    """Upper factors of k x k x batch matrices, and which pivots exceeded their floors. A skipped column's row is 0."""
    xp = grams.__array_namespace__()
    triangle, kept, least = xp.zeros(grams.shape), xp.empty(grams.shape[1:], bool), floors * floors
    for j in range(len(grams)):
        row = grams[j, j:] - xp.einsum("ib,ijb->jb", triangle[:j, j], triangle[:j, j:]) if j else grams[0]
        usable = xp.greater(row[0], least[j], out=kept[j])
        xp.divide(row, xp.sqrt(xp.where(usable, row[0], xp.inf)), out=triangle[j, j:])
    return triangle, kept


def invert_upper_batch(triangle: Any) -> Any:
    """The inverses on the kept columns; rows and columns of skipped ones are 0."""
    xp = triangle.__array_namespace__()
    inverse, pivots = xp.zeros(triangle.shape), triangle.diagonal().T
    pivots = xp.where(pivots > 0, pivots, xp.inf)
    diagonals(inverse)[:], negated = 1 / pivots, -pivots
    for i in reversed(range(len(triangle) - 1)):
        later = slice(i + 1, None)
        xp.divide(xp.einsum("jb,jkb->kb", triangle[i, later], inverse[later, later]), negated[i], out=inverse[i, later])
    return inverse


def diagonals(matrices: Any) -> Any:
    """A view, k x batch, that can be written to."""
    return matrices.__array_namespace__().einsum("iib->ib", matrices)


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
