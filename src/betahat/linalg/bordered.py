"""The square matrices of a design with one large factor, in space that grows only linearly with its levels.

No row has a 1 in two of that factor's columns, so they are *eliminated* first, at no cost. What is left of any matrix
is a dense *panel* with a column for each of the design's other columns. These matrices are not arrays: they offer
products with arrays through `@`, and anything else needs the openly expensive `to_dense`.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.arrays import MAX_COLUMNS, Array, places_in, row_norms, unit_vectors
from betahat.errors import DataError
from betahat.runtime.memory import require_memory

_DENSE_COPIES = 4
"""Algebra on a dense matrix holds about so many of its size at once."""
_NONE = np.empty(0, np.intp)


def check_dense(columns: int) -> None:
    """Refuse a dense square matrix of this order where it is beyond the limit."""
    if columns > MAX_COLUMNS:
        raise DataError(
            f"This needs a dense matrix over all {columns:,} columns of the design, and the limit for that is "
            f"{MAX_COLUMNS:,}. Pool rare levels, or see the manual on large factors for what works at any size."
        )
    require_memory(_DENSE_COPIES * columns**2, f"A dense matrix over all {columns:,} columns")


class BlockMatrix(ABC):
    """A matrix that is known by its blocks. It multiplies arrays from either side."""

    shape: tuple[int, int]
    rest: Array
    """The positions of the panel's columns."""
    panel: Array

    __array_ufunc__ = None  # makes NumPy hand `array @ matrix` to `__rmatmul__`

    if not TYPE_CHECKING:

        def __array__(self, *_: Any, **__: Any) -> Array:
            raise TypeError("A block matrix is not an array. Use to_dense() where its size is acceptable.")

    @abstractmethod
    def __matmul__(self, right: Array) -> Array: ...

    @abstractmethod
    def __rmatmul__(self, left: Array) -> Array: ...

    @abstractmethod
    def _fill(self, dense: Array) -> None:
        """Write the entries outside the panel."""

    def __len__(self) -> int:
        return self.shape[0]

    def to_dense(self) -> Array:
        """A new array with every entry. Nothing keeps it, so its memory is freed with the caller's reference."""
        size = math.isqrt(math.prod(self.shape))
        check_dense(max(self.shape) if size > MAX_COLUMNS else size)
        dense = np.zeros(self.shape)
        dense[:, self.rest] = self.panel
        self._fill(dense)
        return dense

    def take_columns(self, places: Array) -> Array:
        """Some columns, as an array."""
        within = places_in(self.rest, self.shape[1])[places]
        inside = within >= 0
        if inside.all():
            return np.asarray(self.panel[:, within])
        taken = np.empty((len(self), len(places)))
        taken[:, inside] = self.panel[:, within[inside]]
        taken[:, ~inside] = self @ unit_vectors(places[~inside], self.shape[1]).T
        return taken


@dataclass(frozen=True, eq=False)
class Bordered(BlockMatrix):
    """A Cholesky factor, its inverse or its null space: a panel, beside columns that each have a single entry.

    Column `columns[i]` holds `values[i]` in row `rows[i]`, and no two of these share a row. Any other column is 0.
    """

    shape: tuple[int, int]
    rows: Array
    columns: Array
    values: Array
    rest: Array
    panel: Array

    @staticmethod
    def of(matrix: Operator) -> Bordered:
        """Any operator in this form, without a copy. An array is all panel."""
        if isinstance(matrix, Bordered):
            return matrix
        return Bordered((len(matrix), matrix.shape[1]), _NONE, _NONE, np.empty(0), np.arange(matrix.shape[1]), matrix)

    def simplified(self) -> Operator:
        """The inverse of `of`: the panel itself where that is the whole matrix."""
        is_all_panel = np.array_equal(self.rest, np.arange(self.shape[1]))
        return self.panel if is_all_panel else self

    def __matmul__(self, right: Array) -> Array:
        product: Array = self.panel.dot(right[self.rest])
        product[self.rows] += (right[self.columns].T * self.values).T
        return product

    def __rmatmul__(self, left: Array) -> Array:
        product = np.zeros((*left.shape[:-1], self.shape[1]))
        product[..., self.rest], product[..., self.columns] = left.dot(self.panel), left[..., self.rows] * self.values
        return product

    @property
    def T(self) -> Transposed:
        return Transposed(self)

    def _fill(self, dense: Array) -> None:
        dense[self.rows, self.columns] = self.values

    def __abs__(self) -> Bordered:
        return replace(self, values=np.abs(self.values), panel=np.abs(self.panel))

    def _by_row(self, values: Array) -> Array:
        spread = np.zeros(len(self))
        spread[self.rows] = values
        return spread

    def collapsed(self) -> Array:
        """The single entries in one column, beside the panel. Its rows are as long as the matrix's."""
        return np.column_stack([self._by_row(self.values), self.panel]) if len(self.rows) else self.panel

    def with_places(self) -> Array:
        """`collapsed`, after a column that has each single entry's number among them."""
        return np.column_stack([self._by_row(np.arange(len(self.rows))), self.collapsed()])

    def row_norms(self) -> Array:
        """The Euclidean length of each row."""
        return np.asarray(np.hypot(self._by_row(self.values), row_norms(self.panel)))


@dataclass(frozen=True)
class Transposed:
    """The transpose of a bordered matrix, for products alone."""

    T: Bordered

    __array_ufunc__ = None

    def __matmul__(self, right: Array) -> Array:
        return self.T.__rmatmul__(right.T).T

    def __rmatmul__(self, left: Array) -> Array:
        return (self.T @ left.T).T


@dataclass(frozen=True, eq=False)
class Arrowhead(BlockMatrix):
    """A symmetric matrix that is `spread diag(weights) spread'` among the `eliminated` columns."""

    eliminated: Array
    weights: Array
    rest: Array
    panel: Array
    spread: Any = None
    """Sparse; None for the identity."""

    @property
    def shape(self) -> tuple[int, int]:  # type: ignore[override]
        return len(self.panel), len(self.panel)

    def _among_eliminated(self, right: Any) -> Any:
        if self.spread is None:
            return (right.T * self.weights).T
        return self.spread @ ((self.spread.T @ right).T * self.weights).T

    def __matmul__(self, right: Array) -> Array:
        product: Array = self.panel.dot(right[self.rest])
        own = np.zeros(right.shape)
        own[self.eliminated] = right[self.eliminated]
        product[self.rest] += self.panel.T.dot(own)
        product[self.eliminated] += self._among_eliminated(right[self.eliminated])
        return product

    def __rmatmul__(self, left: Array) -> Array:
        return (self @ left.T).T

    def _fill(self, dense: Array) -> None:
        dense[self.rest] = self.panel.T
        if self.spread is None:
            dense[self.eliminated, self.eliminated] = self.weights
        else:
            among = self.spread.multiply(self.weights) @ self.spread.T
            dense[np.ix_(self.eliminated, self.eliminated)] = among.toarray()

    def diagonal(self) -> Array:
        diagonal = np.empty(len(self))
        diagonal[self.rest] = self.panel[self.rest, np.arange(len(self.rest))]
        diagonal[self.eliminated] = self.weights if self.spread is None else self.spread.power(2) @ self.weights
        return diagonal

    def trace(self) -> float:
        return float(self.diagonal().sum())

    def __add__(self, other: Arrowhead) -> Arrowhead:
        """The sum with a matrix of the same structure, as from another block of rows."""
        if not isinstance(other, Arrowhead) or self.spread is not other.spread or len(self.rest) != len(other.rest):
            return NotImplemented
        return replace(self, weights=self.weights + other.weights, panel=self.panel + other.panel)

    def __mul__(self, factor: float) -> Arrowhead:
        return replace(self, weights=self.weights * factor, panel=self.panel * factor)


Operator = Array | Bordered
"""A Cholesky factor, a root of a covariance or a basis of a null space: dense, or bordered for a large factor."""
Symmetric = Array | Arrowhead
"""A Gram matrix or a sandwich's meat: dense, or an arrowhead for a large factor."""


def to_dense(matrix: Array | BlockMatrix) -> Array:
    """Any of these matrices as an array. For a large factor this takes memory in the square of its levels."""
    return matrix if isinstance(matrix, np.ndarray) else matrix.to_dense()
