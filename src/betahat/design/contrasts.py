"""How a factor's levels become columns."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from betahat.arrays import Array
from betahat.errors import DataError, suggestion
from betahat.formula.plan import FactorSpec
from betahat.linalg.bordered import check_dense

MAX_POLY_LEVELS = 95


@dataclass(frozen=True)
class Entries:
    """A sparse matrix as its non-zero entries. Importing scipy.sparse would cost a small fit too much."""

    rows: Array
    columns: Array
    values: Array
    shape: tuple[int, int]

    @staticmethod
    def of(matrix: Array) -> Entries:
        rows, columns = np.nonzero(matrix)
        return Entries(rows, columns, matrix[rows, columns], (len(matrix), matrix.shape[1]))

    @staticmethod
    def selection(rows: Array, size: int) -> Entries:
        return Entries(rows, np.arange(len(rows)), np.ones(len(rows)), (size, len(rows)))

    @staticmethod
    def kronecker(parts: list[Entries]) -> Entries:
        rows, columns, values, shape = np.zeros(1, np.intp), np.zeros(1, np.intp), np.ones(1), (1, 1)
        for part in parts:
            rows = np.add.outer(rows * part.shape[0], part.rows).ravel()
            columns = np.add.outer(columns * part.shape[1], part.columns).ravel()
            values = np.outer(values, part.values).ravel()
            shape = (shape[0] * part.shape[0], shape[1] * part.shape[1])
        return Entries(rows, columns, values, shape)

    def dense(self) -> Array:
        matrix = np.zeros(self.shape)
        matrix[self.rows, self.columns] = self.values
        return matrix


class Coding:
    """One factor's contrasts over its levels."""

    def __init__(self, spec: FactorSpec, labels: tuple[str, ...]) -> None:
        self.labels = labels
        self.size = size = len(labels)
        self.kind = "treatment" if spec.coding == "full" else spec.coding
        if size < 2:
            raise DataError(
                f"The factor {spec.label!r} has only one level, {labels[0]!r}, in the rows used. "
                "Remove it from the formula, or check which rows were left out."
            )
        if spec.reference is not None and spec.reference not in labels:
            raise DataError(f"{spec.label} has no level {spec.reference!r}. {suggestion(spec.reference, labels)}")
        if self.kind == "poly" and size > MAX_POLY_LEVELS:
            raise DataError(f"{spec.label} has {size} levels, and poly coding takes at most {MAX_POLY_LEVELS}.")
        usual = size - 1 if self.kind == "sum" else 0
        self.reference = usual if spec.reference is None else labels.index(spec.reference)
        self.others = np.delete(np.arange(size), self.reference)

    def suffixes(self, full: bool) -> list[str]:
        if full:
            return [f"[{label}]" for label in self.labels]
        if self.kind == "poly":
            return [".Linear", ".Quadratic", ".Cubic", *(f"^{k}" for k in range(4, self.size))][: self.size - 1]
        return [f"[{self.kind[0].upper()}.{self.labels[i]}]" for i in self.others]

    def entries(self, full: bool) -> Entries:
        """Levels x columns."""
        if full or self.kind == "treatment":
            return Entries.selection(np.arange(self.size) if full else self.others, self.size)
        return Entries.of(self._contrasts)

    def ones(self) -> Entries:
        return Entries.of(np.ones((self.size, 1)))

    def columns(self, codes: Array, full: bool) -> Array:
        """The factor's design columns for these rows, as columns x rows."""
        if full or self.kind == "treatment":
            chosen: Array = codes == (np.arange(self.size) if full else self.others)[:, None]
            return chosen
        return self._contrasts.T.take(codes, axis=1)

    @cached_property
    def _contrasts(self) -> Array:
        size = self.size
        if self.kind == "sum":
            contrasts = np.eye(size)[:, self.others]
            contrasts[self.reference] = -1
            return contrasts
        if self.kind == "helmert":
            return np.eye(size, size - 1, -1) * np.arange(1, size) - np.triu(np.ones((size, size - 1)))
        scores = np.arange(size) - (size - 1) / 2
        basis = np.full((size, 1), size**-0.5)
        for _ in range(size - 1):
            column = scores * basis[:, -1]
            for _ in range(2):
                column -= basis @ (basis.T @ column)
            basis = np.column_stack([basis, column / np.linalg.norm(column)])
        return np.where(np.abs(basis) < 1e-15 * np.abs(basis).max(axis=1, keepdims=True), 0, basis)[:, 1:]

    @cached_property
    def decomposition(self) -> Array:
        """Each level's indicator in terms of the constant (row 0) and the contrasts."""
        check_dense(self.size)
        if self.kind != "treatment":
            return np.linalg.inv(np.column_stack([np.ones(self.size), self._contrasts]))
        parts = np.zeros((self.size, self.size))
        parts[np.arange(1, self.size), self.others] = 1
        parts[:, self.reference] = -1
        parts[0, self.reference] = 1
        return parts
