"""Many small factorisations at once. The batch is the last axis, so every step is one long vector operation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.linalg.cholesky import UNRESOLVED

GRAM_GROWTH = 32.0
"""The cancellation up to which a Gram matrix keeps about 13 digits."""


def cholesky_batch(grams: Array, floors: Array) -> tuple[Array, Array, Array]:
    """Upper factors of k x k x batch matrices, their inverses, and which pivots exceeded their floors.

    A skipped column's row is 0 in both. The steps that make the factor turn I into the inverse's transpose.
    """
    size, kept, least = len(grams), np.empty(grams.shape[1:], bool), floors * floors
    both = np.zeros((size, 2 * size, grams.shape[2]))
    diagonals(both[:, size:])[:] = 1
    for j in range(size):
        row = both[j, j : size + j + 1]
        row[: size - j] = grams[j, j:]
        if j:
            row -= np.einsum("ib,ijb->jb", both[:j, j], both[:j, j : size + j + 1])
        row /= np.sqrt(np.where(np.greater(row[0], least[j], out=kept[j]), row[0], np.inf))
    return both[:, :size], both[:, size:].transpose(1, 0, 2), kept


def _times(left: Array, right: Array) -> Array:
    return np.asarray(np.einsum("ijb,jkb->ikb", left, right))


def term_sizes(norms: Array, combinations: Array) -> Array:
    """For combinations of columns with these norms: the root of the sum of their terms' squared lengths."""
    return np.asarray(np.sqrt(np.einsum("ib,ijb,ijb->jb", norms * norms, combinations, combinations)))


@dataclass
class BatchedCholesky:
    """The factors of many designs from their Gram matrices, with what is needed to judge their rank and accuracy."""

    root: Array
    """Z root is orthonormal."""
    kept: Array
    residuals: Array
    """Column j: the combination that gives column j's residual on the earlier kept ones."""
    lengths: Array
    """Of these residuals."""
    cancelled: Array
    """The size of the terms that cancel in each, in the basis that the Gram matrix was taken in."""

    @staticmethod
    def of(grams: Array, mix: Array | None, floors: Array) -> BatchedCholesky:
        """`grams` are of the columns times `mix`, if that is given. All coefficients are for the columns themselves."""
        norms = np.sqrt(squares := grams.diagonal().T)
        triangle, root, kept = cholesky_batch(grams, np.maximum(floors, norms / UNRESOLVED))
        diagonals(triangle)[:] = 0
        residuals = -_times(root, triangle)
        diagonals(residuals)[:] = 1
        lengths = np.sqrt(np.maximum(squares - np.einsum("ijb,ijb->jb", triangle, triangle), 0))
        cancelled = term_sizes(norms, residuals)
        if mix is not None:
            root, residuals = _times(mix, root), _times(mix, residuals)
        return BatchedCholesky(root, kept, residuals, lengths, cancelled)


def batched_roots(grams: Array, limit: float) -> tuple[Array, Array]:
    """Inverse factors, and which can be trusted: those of full rank in which no column cancels more than `limit`.

    The others are left to the solver of a single fit.
    """
    norms = np.sqrt(diagonals(grams))
    _, root, kept = cholesky_batch(grams, norms / limit)
    return root, np.asarray((kept & (term_sizes(norms, root) <= limit)).all(axis=0))


def diagonals(matrices: Array) -> Array:
    """A view, k x batch, that can be written to."""
    view: Array = np.einsum("iib->ib", matrices)
    return view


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


def without_first_columns(triangles: Array, count: int) -> Array:
    """Upper factors, k x m x batch, with their first columns left out and made triangular again."""
    size = len(triangles)
    if count > 1 or triangles.shape[2] < 4 * size:
        rest = np.asarray(np.linalg.qr(triangles[:, count:].transpose(2, 0, 1), mode="r")).transpose(1, 2, 0)
        return np.pad(rest, ((0, size - len(rest)), (0, 0), (0, 0)))
    rest = triangles[:, 1:].copy()
    for j in range(size - 1):
        # A Givens rotation of two rows. The lower one starts with an old pivot, which is not 0.
        upper, lower = rest[j, j:], rest[j + 1, j:]
        cosine, sine = rest[j : j + 2, j] / np.hypot(upper[0], lower[0])
        rotated = cosine * upper + sine * lower
        lower *= cosine
        lower -= sine * upper
        upper[:] = rotated
    return rest
