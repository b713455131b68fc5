"""The square matrices of a design with one large factor, in space that grows only linearly with its levels.

That factor's columns are *absorbed*: no row has a 1 in two of them, so they are eliminated first, at no cost. What is
left of any matrix is a dense *panel* with a column for each of the other columns of the design.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from betahat.arrays import MAX_COLUMNS, Array, row_norms
from betahat.errors import DataError


def check_dense(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise DataError(
            f"This needs a dense matrix over all {columns:,} columns of the design, and the limit for that is "
            f"{MAX_COLUMNS:,}. Pool rare levels, or see the manual on large factors for what works at any size."
        )


class Compact(NDArrayOperatorsMixin):
    """Stands in for an array. Products use its structure, and anything else makes it dense."""

    shape: tuple[int, int]
    ndim = 2

    def _times(self, right: Array) -> Array:
        raise NotImplementedError

    def _transposed_times(self, right: Array) -> Array:
        raise NotImplementedError

    def _whole(self) -> Array:
        raise NotImplementedError

    def as_array(self) -> Array:
        return cast("Array", self)

    @cached_property
    def _dense(self) -> Array:
        if math.prod(self.shape) > MAX_COLUMNS**2:
            check_dense(max(self.shape))
        return self._whole()

    def __array__(self, dtype: object = None, copy: bool | None = None) -> Array:
        return self._dense.copy() if copy else self._dense

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if ufunc is np.matmul and not options:
            left, right = inputs
            return self.dot(right) if left is self else self._transposed_times(np.asarray(left).T).T
        return getattr(ufunc, method)(*(np.asarray(x) if isinstance(x, Compact) else x for x in inputs), **options)

    def dot(self, right: Any) -> Array:
        is_sparse = not isinstance(right, (np.ndarray, Compact))
        return np.asarray(self._dense @ right) if is_sparse else self._times(np.asarray(right))

    @property
    def T(self) -> Array:
        return _Transposed(self).as_array()

    def row_norms(self) -> Array:
        return row_norms(self._dense)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        return self._dense[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(self._dense, name)


class _Transposed(Compact):
    def __init__(self, matrix: Compact) -> None:
        self._matrix, self.shape = matrix, matrix.shape[::-1]

    def _times(self, right: Array) -> Array:
        return self._matrix._transposed_times(right)

    def _transposed_times(self, right: Array) -> Array:
        return self._matrix._times(right)

    def _whole(self) -> Array:
        return self._matrix._dense.T


@dataclass(frozen=True, eq=False)
class Bordered(Compact):
    """A factor, its inverse or its null space. Each of the `columns` has one entry, and no two share a row."""

    shape: tuple[int, int]
    rows: Array
    columns: Array
    values: Array
    rest: Array
    """The places of the panel's columns."""
    panel: Array

    def _times(self, right: Array) -> Array:
        product: Array = self.panel.dot(right[self.rest])
        product[self.rows] += (right[self.columns].T * self.values).T
        return product

    def _transposed_times(self, right: Array) -> Array:
        product = np.zeros((self.shape[1], *right.shape[1:]))
        product[self.rest], product[self.columns] = self.panel.T.dot(right), (right[self.rows].T * self.values).T
        return product

    def _whole(self) -> Array:
        dense = np.zeros(self.shape)
        dense[:, self.rest], dense[self.rows, self.columns] = self.panel, self.values
        return dense

    def __abs__(self) -> Bordered:
        return replace(self, values=np.abs(self.values), panel=np.abs(self.panel))

    def _by_row(self, values: Array) -> Array:
        spread = np.zeros(len(self))
        spread[self.rows] = values
        return spread

    def collapsed(self) -> Array:
        """The single entries in one column, beside the panel. Its rows are as long as the matrix's."""
        return np.column_stack([self._by_row(self.values), self.panel])

    def with_places(self) -> Array:
        """`collapsed`, after a column that has each single entry's number among them."""
        return np.column_stack([self._by_row(np.arange(len(self.rows))), self.collapsed()])

    def row_norms(self) -> Array:
        return np.asarray(np.hypot(self._by_row(self.values), row_norms(self.panel)))


@dataclass(frozen=True, eq=False)
class Arrowhead(Compact):
    """A symmetric matrix that is `spread diag(weights) spread'` among the `absorbed` columns."""

    absorbed: Array
    weights: Array
    rest: Array
    panel: Array
    spread: Any = None
    """Sparse; None for the identity."""

    @property
    def shape(self) -> tuple[int, int]:  # type: ignore[override]
        return len(self.panel), len(self.panel)

    def _among_absorbed(self, right: Any) -> Any:
        if self.spread is None:
            return (right.T * self.weights).T
        return self.spread @ ((self.spread.T @ right).T * self.weights).T

    def _times(self, right: Array) -> Array:
        product: Array = self.panel.dot(right[self.rest])
        own = np.zeros(right.shape)
        own[self.absorbed] = right[self.absorbed]
        product[self.rest] += self.panel.T.dot(own)
        product[self.absorbed] += self._among_absorbed(right[self.absorbed])
        return product

    _transposed_times = _times

    def _whole(self) -> Array:
        dense = np.zeros(self.shape)
        dense[:, self.rest], dense[self.rest] = self.panel, self.panel.T
        if self.spread is None:
            dense[self.absorbed, self.absorbed] = self.weights
        else:
            dense[np.ix_(self.absorbed, self.absorbed)] = (self.spread.multiply(self.weights) @ self.spread.T).toarray()
        return dense

    def diagonal(self) -> Array:
        diagonal = np.empty(len(self))
        diagonal[self.rest] = self.panel[self.rest, np.arange(len(self.rest))]
        diagonal[self.absorbed] = self.weights if self.spread is None else self.spread.power(2) @ self.weights
        return diagonal

    def trace(self) -> float:
        return float(self.diagonal().sum())

    def __add__(self, other: Any) -> Any:
        if isinstance(other, Arrowhead) and self.spread is other.spread and np.array_equal(self.rest, other.rest):
            return replace(self, weights=self.weights + other.weights, panel=self.panel + other.panel)
        return self._dense + other

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, float):
            return replace(self, weights=self.weights * other, panel=self.panel * other)
        return self._dense * other
