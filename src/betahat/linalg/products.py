"""The products that most time goes into, each in the form that BLAS does fastest."""

from __future__ import annotations

from functools import cache

import numpy as np

from betahat.arrays import Array
from betahat.runtime.threads import has_small_matrix_kernels

_PANEL = 256
_NARROW = 32


def _panels(rows: Array) -> Array:
    """A view of the whole panels of k x n values, as panels x k x `_PANEL`."""
    count = rows.shape[1] // _PANEL
    return rows[:, : count * _PANEL].reshape(len(rows), count, _PANEL).transpose(1, 0, 2)


def _suits_panels(rows: Array) -> bool:
    """Kernels for small matrices skip the copying that dominates a product with few columns."""
    narrow = 1 < len(rows) <= _NARROW and rows.shape[1] >= 16 * _PANEL and rows.strides[1] == 8
    return narrow and has_small_matrix_kernels()


def cross_product(rows: Array, weights: Array | None = None) -> Array:
    """The Gram matrix of k x n values."""
    if _suits_panels(rows):
        return _panel_product(rows if weights is None else rows * weights, rows)
    left = rows
    if weights is not None and (rows.size < 4096 or weights.min(initial=0) < 0):
        left = rows * weights
    elif weights is not None:
        left = rows = rows * np.sqrt(weights)
    # Unlike `@`, `dot` lets other threads run when the result is small.
    product: Array = left.dot(rows.T)
    return product


def mixed_product(left: Array, right: Array) -> Array:
    """left right', for k x n and m x n values."""
    if not (_suits_panels(left) and _suits_panels(right)):
        return np.asarray(np.dot(left, right.T))
    done = left.shape[1] // _PANEL * _PANEL
    return np.asarray(np.dot(left[:, done:], right[:, done:].T) + (_panels(left) @ _panels(right).mT).sum(axis=0))


def _panel_product(left: Array, right: Array) -> Array:
    """left right', known to be symmetric."""
    done, half = right.shape[1] // _PANEL * _PANEL, len(right) // 2
    product: Array = np.dot(left[:, done:], right[:, done:].T)
    lefts, rights = _panels(left), _panels(right).mT
    # Two rectangles cover a triangle. Neither is square, which would send NumPy to its slower symmetric routine.
    product[half:] += (lefts[:, half:] @ rights).sum(axis=0)
    product[:half, : half + 1] += (lefts[:, :half] @ rights[..., : half + 1]).sum(axis=0)
    return np.where(_lower_triangle(len(right)), product, product.T)


@cache
def _lower_triangle(size: int) -> Array:
    return np.tri(size, dtype=bool)


def combine(coef: Array, rows: Array) -> Array:
    """coef' rows, for a vector or matrix of coefficients."""
    if coef.ndim == 1 or not 1 < coef.shape[1] <= _NARROW or not _suits_panels(rows):
        product: Array = coef.T.dot(rows)
        return product
    product = np.empty((coef.shape[1], rows.shape[1]))
    done = rows.shape[1] // _PANEL * _PANEL
    np.matmul(np.ascontiguousarray(coef.T), _panels(rows), out=_panels(product))
    product[:, done:] = np.dot(coef.T, rows[:, done:])
    return product
