"""The square matrices of a design with one large factor, in space that grows only linearly with its levels.

That factor's columns are *absorbed*: no row has a 1 in two of them, so they are eliminated first, at no cost. What is
left of any matrix is a dense *panel* with a column for each of the other columns of the design.
"""

from __future__ import annotations

from collections.abc import Callable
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
            f"{MAX_COLUMNS:,}. Pool rare levels, or keep to what the manual's page on large factors lists."
        )


class Compact(NDArrayOperatorsMixin):
    """Stands in for an array. Products use its structure, and anything else makes it dense."""

    shape: tuple[int, int]
    rest: Array
    """The places of the panel's columns."""
    panel: Array
    ndim = 2

    def _times(self, right: Array) -> Array:
        raise NotImplementedError

    def _transposed_times(self, right: Array) -> Array:
        raise NotImplementedError

    def _fill(self, dense: Array) -> None:
        """Write the entries outside the panel."""
        raise NotImplementedError

    def as_array(self) -> Array:
        return cast("Array", self)

    @cached_property
    def _dense(self) -> Array:
        check_dense(max(self.shape))
        dense = np.zeros(self.shape)
        dense[:, self.rest] = self.panel
        self._fill(dense)
        return dense

    def __array__(self, dtype: object = None, copy: bool | None = None) -> Array:
        return self._dense.copy() if copy else self._dense

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if ufunc is np.matmul and not options:
            left, right = inputs
            return self._times(np.asarray(right)) if left is self else self._transposed_times(np.asarray(left).T).T
        return getattr(ufunc, method)(*(np.asarray(x) if isinstance(x, Compact) else x for x in inputs), **options)

    def dot(self, right: Array) -> Array:
        return self._times(np.asarray(right))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        return self._dense[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(self._dense, name)


@dataclass(frozen=True, eq=False)
class Bordered(Compact):
    """A factor or its inverse. Each of the `columns` has one entry, and no two of these share a row."""

    shape: tuple[int, int]
    rows: Array
    columns: Array
    values: Array
    rest: Array
    panel: Array

    def _times(self, right: Array) -> Array:
        product: Array = self.panel.dot(right[self.rest])
        product[self.rows] += (right[self.columns].T * self.values).T
        return product

    def _transposed_times(self, right: Array) -> Array:
        product = np.zeros((self.shape[1], *right.shape[1:]))
        product[self.rest], product[self.columns] = self.panel.T.dot(right), (right[self.rows].T * self.values).T
        return product

    def _fill(self, dense: Array) -> None:
        dense[self.rows, self.columns] = self.values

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

    def less(self, left: Array, right: Array) -> Bordered:
        """This matrix minus `left @ right`, where few columns of `right` outside the panel are not 0."""
        touched = right[:, self.columns].any(axis=0)
        rest = np.append(self.rest, self.columns[touched])
        panel = take_columns(self.as_array(), rest) - left @ right[:, rest]
        return Bordered(self.shape, self.rows[~touched], self.columns[~touched], self.values[~touched], rest, panel)

    def forms(self, middle: Array, norms: Array) -> Array:
        """a middle a' for each row a, divided by its entry of `norms`."""
        panel, values, beside = (
            self.panel / norms[:, None],
            self.values / norms[self.rows],
            take_columns(middle, self.rest),
        )
        forms: Array = np.vecdot(panel @ beside[self.rest], panel)
        crossed = np.vecdot(panel[self.rows], beside[self.columns])
        forms[self.rows] += values * (2 * crossed + values * middle.diagonal()[self.columns])
        return forms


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

    def _fill(self, dense: Array) -> None:
        dense[self.rest] = self.panel.T
        if self.spread is None:
            dense[self.absorbed, self.absorbed] = self.weights
        else:
            dense[np.ix_(self.absorbed, self.absorbed)] = (self.spread.multiply(self.weights) @ self.spread.T).toarray()

    def diagonal(self) -> Array:
        diagonal = np.empty(len(self))
        diagonal[self.rest] = self.panel[self.rest, np.arange(len(self.rest))]
        diagonal[self.absorbed] = self.weights if self.spread is None else self.spread.power(2) @ self.weights
        return diagonal

    def trace(self) -> float:
        return float(self.diagonal().sum())

    def any(self) -> bool:
        return bool(self.weights.any() or self.panel.any())

    def __add__(self, other: Any) -> Any:
        if isinstance(other, Arrowhead) and self.spread is other.spread and np.array_equal(self.rest, other.rest):
            return replace(self, weights=self.weights + other.weights, panel=self.panel + other.panel)
        return self._dense + other

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, float):
            return replace(self, weights=self.weights * other, panel=self.panel * other)
        return self._dense * other


def symmetric_form(matrix: Any, absorbed: Array | None) -> Array:
    """A Gram matrix, sparse or dense, as an array or as what stands in for one."""
    is_dense = isinstance(matrix, np.ndarray)
    if absorbed is None:
        return cast("Array", matrix if is_dense else matrix.toarray(order="C"))
    rest = np.delete(np.arange(matrix.shape[0]), absorbed)
    panel = matrix[:, rest] if is_dense else matrix[:, rest].toarray(order="C")
    return Arrowhead(absorbed, matrix.diagonal()[absorbed], rest, panel).as_array()


def panel_of(matrix: Array) -> Array:
    """The columns that are dense: all those of an array."""
    return matrix.panel if isinstance(matrix, Compact) else matrix


def map_panel(change: Callable[[Array], Array], matrix: Array) -> Array:
    """`change(matrix)`, for a linear map of the rows that leaves those of single entries as they are."""
    return replace(matrix, panel=change(matrix.panel)).as_array() if isinstance(matrix, Bordered) else change(matrix)


def take_columns(matrix: Array, places: Array) -> Array:
    if not isinstance(matrix, Compact):
        return matrix.take(places, axis=1)
    within = np.full(matrix.shape[1], -1)
    within[matrix.rest] = np.arange(len(matrix.rest))
    inside = within[places] >= 0
    taken, selection = np.empty((len(matrix), len(places))), np.zeros((matrix.shape[1], np.count_nonzero(~inside)))
    selection[places[~inside], np.arange(selection.shape[1])] = 1
    taken[:, inside], taken[:, ~inside] = matrix.panel[:, within[places[inside]]], matrix @ selection
    return taken


def take_rows(matrix: Array, places: Array) -> Array:
    if not isinstance(matrix, Bordered):
        return matrix.take(places, axis=0)
    taken, order = np.zeros((len(places), matrix.shape[1])), np.full(len(matrix), -1)
    order[places] = np.arange(len(places))
    single = order[matrix.rows] >= 0
    taken[:, matrix.rest] = matrix.panel[places]
    taken[order[matrix.rows[single]], matrix.columns[single]] = matrix.values[single]
    return taken


def principal(gram: Array, places: Array) -> Array:
    """The rows and columns at the rising `places`."""
    if not isinstance(gram, Arrowhead):
        return gram[np.ix_(places, places)]
    moved = np.full(len(gram), -1)
    moved[places] = np.arange(len(places))
    absorbed, rest = moved[gram.absorbed], moved[gram.rest]
    panel = gram.panel[np.ix_(places, rest >= 0)]
    return Arrowhead(absorbed[absorbed >= 0], gram.weights[absorbed >= 0], rest[rest >= 0], panel).as_array()


def with_columns(matrix: Array, places: Array, columns: Array, symmetric: bool = False) -> Array:
    """A copy with other columns at `places`, which lie in the panel; and other rows too if it is `symmetric`."""
    panel = panel_of(matrix).copy()
    if not isinstance(matrix, (Arrowhead, Bordered)):
        panel[:, places] = columns
        if symmetric:
            panel[places] = columns.T
        return panel
    panel[:, matrix.rest.searchsorted(places)] = columns
    if symmetric:
        panel[places] = columns[matrix.rest].T
    return replace(matrix, panel=panel).as_array()
