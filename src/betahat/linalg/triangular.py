"""Triangular factors of small matrices, through LAPACK directly."""

from __future__ import annotations

import numpy as np
from scipy.linalg import blas, lapack, qr

from betahat.arrays import Array


def cholesky_skipping(gram: Array, floors: Array) -> tuple[Array, Array]:
    """Cholesky from left to right that skips a column whose pivot is at most its floor.

    Gives R (kept x all columns), and which are kept. A skipped column holds its part along the earlier kept ones.
    """
    size = len(gram)
    if size:
        factor, failed = lapack.dpotrf(gram.T, clean=1)
        if not failed and (factor.diagonal() > floors).all():
            return factor, np.ones(size, bool)
    alive = np.sqrt(np.maximum(gram.diagonal(), 0)) > floors
    if size <= 1 or not alive.any():
        return np.zeros((0, size)), np.zeros(size, bool)
    half = size // 2
    first, kept_first = cholesky_skipping(gram[:half, :half], floors[:half])
    across, rest = gram[:half, half:][kept_first], gram[half:, half:]
    if len(first):
        across = blas.dtrsm(1.0, first[:, kept_first], across, trans_a=1)
        rest = rest - np.dot(across.T, across)
    second, kept_second = cholesky_skipping(rest, floors[half:])
    factor = np.zeros((len(first) + len(second), size))
    factor[: len(first), :half], factor[: len(first), half:], factor[len(first) :, half:] = first, across, second
    return factor, np.concatenate([kept_first, kept_second])


def invert_upper(triangle: Array) -> Array:
    inverse: Array = lapack.dtrtri(triangle)[0] if len(triangle) else triangle
    return inverse


def orthonormal_basis(columns: Array, tolerance: float = 1e-9, complement: bool = True) -> tuple[Array, Array]:
    """An orthonormal basis of the span of `columns`, and of its `complement`."""
    if not columns.size:
        return np.zeros((len(columns), 0)), np.eye(len(columns))
    sizes = np.abs(columns).max(axis=0)
    mode = "full" if complement else "economic"
    basis, triangle, _ = qr(columns / np.where(sizes > 0, sizes, 1), mode=mode, pivoting=True, check_finite=False)
    rank = int((np.abs(triangle.diagonal()) > tolerance).sum())
    return basis[:, :rank], basis[:, rank:]
