"""Algebra on a small matrix for each level of a grouping.

Levels lie along the last axis, so that NumPy's loops run over them: matrices are q x q x levels, and c vectors of
effects are c x q x levels.
"""

from __future__ import annotations

import numpy as np

from betahat.arrays import Array

_NO_VARIANCE = 1e-60
"""Stands for a variance of 0 where one is divided by. It changes no sum, and its square is far from underflow."""


def product(left: Array, right: Array) -> Array:
    """The matrix product at each level. Leading axes are broadcast."""
    return np.asarray(np.einsum("...ijl,...jkl->...ikl", left, right))


def transposed(blocks: Array) -> Array:
    """The transpose at each level."""
    return blocks.swapaxes(-3, -2)


def applied(blocks: Array, vectors: Array) -> Array:
    """Each level's matrix times its part of each vector."""
    return np.asarray(np.einsum("ijl,cjl->cil", blocks, vectors))


def mapped(matrix: Array, vectors: Array) -> Array:
    """One matrix, or a stack of them, times every level's part of each vector."""
    return np.asarray(matrix * vectors if matrix.shape[-1] == 1 else matrix @ vectors)


def left_product(matrix: Array, blocks: Array) -> Array:
    """One matrix, or a stack of them, times every level's matrix."""
    return mapped(matrix, blocks.reshape(len(blocks), -1)).reshape(*matrix.shape[:-1], *blocks.shape[1:])


def congruent(matrix: Array, blocks: Array) -> Array:
    """M B M' for every level's B."""
    return mapped(matrix, left_product(matrix, blocks))


def flat(vectors: Array) -> Array:
    """A row for each entry of the first axis."""
    return vectors.reshape(len(vectors), -1)


def principal_axes(covariance: Array) -> tuple[Array, Array]:
    """The variances, none quite 0, and the axes of a positive semi-definite matrix."""
    variances, axes = (covariance[0], np.ones((1, 1))) if len(covariance) == 1 else np.linalg.eigh(covariance)
    return np.maximum(variances, _NO_VARIANCE), axes


def shrinkage(grams: Array, covariance: Array) -> tuple[Array, float]:
    """(I + AΓ)⁻¹ for each level's Gram matrix A, and the sum of log det(I + AΓ).

    In the axes of Γ the matrix is a rescaled positive definite one, so Gauss-Jordan elimination needs no pivoting.
    Nothing is subtracted from I, so the result keeps its digits however large the variances are.
    """
    if len(grams) == 1:
        scaled = grams * covariance[0, 0]
        return 1 / (1 + scaled), float(np.log1p(scaled).sum())
    variances, axes = principal_axes(covariance)
    matrix = congruent(axes.T, grams) * variances[:, None] + np.eye(len(grams))[..., None]
    pivots = np.empty(matrix.shape[1:])
    for j in range(len(matrix)):
        pivots[j], column = matrix[j, j], matrix[:, j].copy()
        matrix[:, j], matrix[j, j], column[j] = 0, 1, 0
        matrix[j] /= pivots[j]
        matrix -= column[:, None] * matrix[j]
    return congruent(axes, matrix), float(np.log(pivots).sum())


def paired_traces(first: Array, second: Array, left: Array, right: Array) -> Array:
    """The sum over the last axis of tr(Eᵢ A Fⱼ B'), for the matrices A in `first`, B in `second`, Eᵢ in `left` and
    Fⱼ in `right`. The last two are symmetric.
    """
    rows, columns = first.shape[:2]
    sums = first.reshape(rows * columns, -1) @ second.reshape(rows * columns, -1).T
    sums = sums.reshape(rows, columns, rows, columns).transpose(0, 2, 1, 3).reshape(rows * rows, -1)
    return np.asarray(flat(left) @ sums @ flat(right).T)
