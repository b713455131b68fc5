"""The design matrix of a block of rows, and the few products that every model needs of it.

Data lie along the last axis: a matrix of p columns and n rows is held as p x n.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from betahat.arrays import MAX_COLUMNS, Array
from betahat.linalg.bordered import Bordered, Operator, Symmetric, check_dense, to_dense
from betahat.linalg.double_double import DoubleDouble, exact_sum, leading_part
from betahat.linalg.grouping import CellTables, Group, cell_codes, group_starts, grouped_sums
from betahat.linalg.products import combine, cross_product, mixed_product
from betahat.runtime.memory import require_memory

_FEW_COLUMNS = 48
"""A speed threshold: up to so many columns, rotating the rows beats a table of the levels' products."""
_MILD_CANCELLATION = 2.0**14
"""The terms of a quadratic form may exceed their sum so many times before fewer than 12 digits are left."""


class QuadraticForm:
    """The map z -> ‖z'root‖², with what coded matrices work out from it once for a whole pass."""

    def __init__(self, root: Operator) -> None:
        self.root = Bordered.of(root).collapsed()
        self.of_indicators: Array | None = None


class Matrix(ABC):
    """Z, for one block of rows."""

    values: Array

    @property
    def size(self) -> int:
        return int(self.values.shape[1])

    @abstractmethod
    def times(self, coef: Operator) -> Array:
        """Z coef: n values for a vector, k x n for p x k. Since the result is dense, so is `coef` made."""

    @abstractmethod
    def cross(self, rows: Array) -> Array:
        """Z'v: p values for a vector, p x k for k x n."""

    @abstractmethod
    def gram(self, weights: Array | None) -> Any:
        """Z'WZ in a form that merges with `+`, and that `resolved` turns into the matrix."""

    @abstractmethod
    def grouped(self, weights: Array, codes: Array, count: int) -> Array:
        """The weighted sum of Z's rows within each code: p x count."""

    @abstractmethod
    def take(self, rows: Any) -> Matrix:
        """Some rows, by slice or positions."""

    @abstractmethod
    def dense(self) -> Array:
        """Z itself, p x n. Not to be written to."""

    @abstractmethod
    def absolute(self) -> Matrix:
        """|Z|."""

    @abstractmethod
    def _with_values(self, values: Array) -> Matrix: ...

    @abstractmethod
    def _column_bounds(self, row_bounds: Array) -> Array: ...

    @abstractmethod
    def joined(self, others: Sequence[Any]) -> Matrix:
        """This matrix followed by the rows of others of its kind."""

    def sparsely_grouped(self, weights: Array, codes: Array, count: int) -> Any:
        """As `grouped`, but sparse and count x p."""
        from scipy.sparse import csr_array

        return csr_array(self.grouped(weights, codes, count).T)

    def row(self, place: int) -> Array:
        """One row of Z."""
        return self.take(slice(place, place + 1)).dense()[:, 0]

    def quadratic(self, form: QuadraticForm) -> Array:
        """‖z'root‖² for each row z."""
        rotated = self.times(form.root)
        squares: Array = np.einsum("ij,ij->j", rotated, rotated)
        return squares


class DenseMatrix(Matrix):
    """A design whose columns are all written out."""

    def __init__(self, values: Array) -> None:
        self.values = values

    def times(self, coef: Operator) -> Array:
        return combine(to_dense(coef), self.values)

    def cross(self, rows: Array) -> Array:
        product: Array = self.values.dot(rows) if rows.ndim == 1 else mixed_product(self.values, rows)
        return product

    def gram(self, weights: Array | None) -> Array:
        return cross_product(self.values, weights)

    def grouped(self, weights: Array, codes: Array, count: int) -> Array:
        return grouped_sums(codes, count, self.values, weights)

    def take(self, rows: Any) -> DenseMatrix:
        return DenseMatrix(_take(self.values, rows))

    def joined(self, others: Sequence[Matrix]) -> DenseMatrix:
        return DenseMatrix(np.hstack([part.values for part in (self, *others)]))

    def row(self, place: int) -> Array:
        return self.values[:, place]

    def dense(self) -> Array:
        return self.values

    def absolute(self) -> DenseMatrix:
        return DenseMatrix(np.abs(self.values))

    def _with_values(self, values: Array) -> DenseMatrix:
        return DenseMatrix(values)

    def _column_bounds(self, row_bounds: Array) -> Array:
        return row_bounds


@dataclass(frozen=True)
class Indicators:
    """How numeric rows and factor codes make up a design: Z = (indicator columns) coding."""

    groups: Sequence[Group]
    sizes: Sequence[int]
    coding: Any
    """Sparse: indicator columns x design columns."""
    column_rows: Array
    """The numeric row that each design column is a multiple of."""
    eliminated: Array | None
    starts: list[int] = field(init=False)
    transposed: Any = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "starts", group_starts(self.groups, self.sizes))
        object.__setattr__(self, "transposed", self.coding.T.tocsr())

    @cached_property
    def absolute(self) -> Indicators:
        return replace(self, coding=abs(self.coding))

    @cached_property
    def trimmed(self) -> Indicators:
        """Without the last numeric rows where no column is made of them, as none is of the response."""
        numeric, *coded = self.groups
        needed = np.flatnonzero(np.diff(self.coding.indptr[: self.starts[1] + 1])).tolist()
        height = 1 + max([0, *needed, *(row for group in coded for row in group.rows)])
        coding = self.coding[np.r_[:height, self.starts[1] : self.starts[-1]]]
        return replace(self, groups=[replace(numeric, rows=numeric.rows[:height]), *coded], coding=coding)


@dataclass(frozen=True)
class _CodedGram:
    tables: CellTables
    form: Indicators

    def __add__(self, other: _CodedGram) -> _CodedGram:
        return _CodedGram(self.tables + other.tables, self.form)


def resolved(gram: Any) -> Symmetric:
    """The matrix that a sum of `Matrix.gram`s stands for."""
    matrix: Array = gram
    return gram.tables.gram(gram.form.coding, gram.form.eliminated) if type(gram) is _CodedGram else matrix


class CodedMatrix(Matrix):
    """Numeric rows and factor codes. No product builds a dummy column."""

    def __init__(self, values: Array, unit: int | None, codes: Sequence[Array], form: Indicators) -> None:
        self.values = values
        self.unit = unit
        self.codes = codes
        self.form = form
        self._parts = [
            (start + j * group.cells(form.sizes), group.cells(form.sizes), cells, row)
            for group, start in zip(form.groups[1:], form.starts[1:], strict=False)
            for cells in [cell_codes(group.factors, codes, form.sizes)]
            for j, row in enumerate(group.rows)
        ]

    def _scaled(self, rows: Array, row: int) -> Array:
        return rows if row == self.unit else rows * self.values[row]

    def times(self, coef: Operator) -> Array:
        require_memory(3 * math.prod(coef.shape[1:]) * self.size, f"A dense form of {self.size:,} rows")
        spread = (self.form.coding @ to_dense(coef)).T
        product: Array = np.dot(spread[..., : len(self.values)], self.values)
        for start, count, cells, row in self._parts:
            product += self._scaled(spread[..., start : start + count].take(cells, axis=-1, mode="clip"), row)
        return product

    def cross(self, rows: Array) -> Array:
        stacked = np.atleast_2d(rows)
        sums = [np.dot(stacked, self.values.T)]
        sums += [grouped_sums(cells, count, self._scaled(stacked, row)) for _, count, cells, row in self._parts]
        product: Array = self.form.transposed @ np.hstack(sums).T
        return product[:, 0] if rows.ndim == 1 else product

    def gram(self, weights: Array | None) -> _CodedGram:
        form = self.form.trimmed
        tables = CellTables.of(form.groups, self.values[: form.starts[1]], self.unit, self.codes, form.sizes, weights)
        return _CodedGram(tables, form)

    def grouped(self, weights: Array, codes: Array, count: int) -> Array:
        sums = [grouped_sums(codes, count, self.values, weights)]
        for _, size, cells, row in self._parts:
            sums.append(
                np.bincount(cells * count + codes, self._scaled(weights, row), size * count).reshape(size, count)
            )
        product: Array = self.form.transposed @ np.vstack(sums)
        return product

    def sparsely_grouped(self, weights: Array, codes: Array, count: int) -> Any:
        from scipy.sparse import coo_array, csr_array

        shape, numeric = (count, self.form.starts[-1]), grouped_sums(codes, count, self.values, weights).T
        columns = np.concatenate([start + cells for start, _, cells, _ in self._parts])
        entries = np.concatenate([self._scaled(weights, row) for _, _, _, row in self._parts])
        coded = coo_array((entries, (np.tile(codes, len(self._parts)), columns)), shape).tocsr()
        return coded @ self.form.coding + csr_array(numeric) @ self.form.coding[: len(self.values)]

    def take(self, rows: Any) -> CodedMatrix:
        return CodedMatrix(_take(self.values, rows), self.unit, [codes[rows] for codes in self.codes], self.form)

    def joined(self, others: Sequence[CodedMatrix]) -> CodedMatrix:
        parts = (self, *others)
        codes = [np.concatenate(factor) for factor in zip(*(part.codes for part in parts), strict=True)]
        return CodedMatrix(np.hstack([part.values for part in parts]), self.unit, codes, self.form)

    def dense(self) -> Array:
        if self.size > _FEW_COLUMNS:
            check_dense(len(self.form.column_rows))
        require_memory(2 * self.form.starts[-1] * self.size, f"Dummy coding of {self.size:,} rows")
        indicators = np.zeros((self.form.starts[-1], self.size))
        indicators[: len(self.values)] = self.values
        for start, _, cells, row in self._parts:
            indicators[start + cells, np.arange(self.size)] = self.values[row]
        columns: Array = self.form.transposed @ indicators
        return columns

    def quadratic(self, form: QuadraticForm) -> Array:
        if (
            form.root.shape[1] <= _FEW_COLUMNS
            or 20 * form.root.shape[1] <= len(form.root)
            or len(form.root) > MAX_COLUMNS
        ):
            return super().quadratic(form)
        if form.of_indicators is None:
            form.of_indicators = cross_product(self.form.coding @ form.root)
        middle, m = form.of_indicators, len(self.values)
        partial = np.dot(middle[:m, :m], self.values)
        squares = np.zeros(self.size)
        for place, (start, count, cells, row) in enumerate(self._parts):
            partial += self._scaled((2 * middle[:m, start : start + count]).take(cells, axis=1), row)
            for earlier, (other_start, _, other_cells, other_row) in enumerate(self._parts[: place + 1]):
                entries = middle.take((start + cells) * len(middle) + (other_start + other_cells))
                squares += self._scaled(self._scaled(entries, row), other_row) * (1 if earlier == place else 2)
        squares += np.einsum("ij,ij->j", partial, self.values)
        # Nearly collinear columns make these terms cancel.
        terms = middle.diagonal()[:m] @ np.vecdot(self.values, self.values)
        return squares if terms <= _MILD_CANCELLATION * squares.sum() else super().quadratic(form)

    def absolute(self) -> CodedMatrix:
        return CodedMatrix(np.abs(self.values), self.unit, self.codes, self.form.absolute)

    def _with_values(self, values: Array) -> CodedMatrix:
        return CodedMatrix(values, None, self.codes, self.form)

    def _column_bounds(self, row_bounds: Array) -> Array:
        return row_bounds[self.form.column_rows]


def _take(values: Array, rows: Any) -> Array:
    return np.ascontiguousarray(values[:, rows]) if isinstance(rows, slice) else values.take(rows, axis=1)


class ExtendedMatrix:
    """Products with Z that carry about 20 bits more than float64, at the price of a few BLAS calls.

    `low` is what rounding took from `matrix.values`, where that is known.
    """

    def __init__(self, matrix: Matrix, low: Array | None, columns: int) -> None:
        self._bits = (53 - max(matrix.size, columns).bit_length()) // 2
        head, bounds = leading_part(matrix.values, self._bits, axis=1)
        tail = matrix.values - head
        if low is not None:
            tail += low
        self._head, self._tail = matrix._with_values(head), matrix._with_values(tail)
        self._bounds = matrix._column_bounds(bounds[:, 0])

    def times(self, coef: DoubleDouble) -> DoubleDouble:
        bounds = self._bounds if coef.high.ndim == 1 else self._bounds[:, None]
        head = leading_part(coef.high * bounds, self._bits, axis=0)[0] / bounds
        rest = self._head.times(coef.high - head + coef.low) + self._tail.times(coef.high)
        return exact_sum(self._head.times(head), rest)

    def cross(self, vector: DoubleDouble) -> DoubleDouble:
        head = leading_part(vector.high, self._bits, axis=0)[0]
        rest = self._head.cross(vector.high - head + vector.low) + self._tail.cross(vector.high)
        return exact_sum(self._head.cross(head), rest)
