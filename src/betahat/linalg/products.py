"""The products that most time goes into. Values are stored with a row for each variable."""

from __future__ import annotations

import numpy as np

from betahat.arrays import Array

_NARROW = 10  # so few variables with many values are quicker through matrix-vector products
_RUN = 8192  # values of each variable that are weighted at a time


def cross_product(rows: Array, weights: Array | None = None) -> Array:
    """The Gram matrix of k x n values. BLAS halves the work where both factors are the same array."""
    if weights is not None and len(rows) <= _NARROW and 2 * rows.shape[1] >= _RUN:
        lower = np.zeros((len(rows), len(rows)))
        for j, row in enumerate(rows):
            lower[j:, j] = rows[j:].dot(row * weights)
        return lower + np.tril(lower, -1).T
    if weights is not None and rows.shape[1] >= 2 * _RUN:  # a weighted copy of it all would be fresh memory each time
        runs = [slice(start, start + _RUN) for start in range(0, len(weights), _RUN)]
        return np.asarray(sum(cross_product(rows[:, run], weights[run]) for run in runs))
    if weights is not None and weights.min(initial=0) < 0:
        return mixed_product(rows * weights, rows)
    rows = rows if weights is None else rows * np.sqrt(weights)
    return mixed_product(rows, rows)


def mixed_product(left: Array, right: Array) -> Array:
    """left right', for k x n and m x n values."""
    # Unlike `@`, `dot` lets other threads run when the result is small.
    product: Array = left.dot(right.T)
    return product


def combine(coef: Array, rows: Array) -> Array:
    """coef' rows, for a vector or matrix of coefficients."""
    product: Array = coef.T.dot(rows)
    return product
