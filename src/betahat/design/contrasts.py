"""How a factor's levels become columns."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import level_label, reads_as_number
from betahat.data.iso_dates import days_of_text
from betahat.errors import DataError, suggestion
from betahat.formula.factors import FactorSpec
from betahat.linalg.bordered import check_dense

MAX_POLY_LEVELS = 95
_ROUNDED_ZERO = 1e-15  # an entry of a polynomial contrast this far below its row's largest is an exact zero


@dataclass(frozen=True)
class Entries:
    """A sparse matrix as its non-zero entries. Importing scipy.sparse would cost a small fit too much."""

    rows: Array
    columns: Array
    values: Array
    shape: tuple[int, int]

    @staticmethod
    def of(matrix: Array) -> Entries:
        """The entries of a dense matrix."""
        rows, columns = np.nonzero(matrix)
        return Entries(rows, columns, matrix[rows, columns], (len(matrix), matrix.shape[1]))

    @staticmethod
    def selection(rows: Array, size: int) -> Entries:
        """The columns `rows` of the identity matrix of this size."""
        return Entries(rows, np.arange(len(rows)), np.ones(len(rows)), (size, len(rows)))

    @staticmethod
    def kronecker(parts: list[Entries]) -> Entries:
        """The Kronecker product, in which the last part varies fastest."""
        rows, columns, values, shape = np.zeros(1, np.intp), np.zeros(1, np.intp), np.ones(1), (1, 1)
        for part in parts:
            rows = np.add.outer(rows * part.shape[0], part.rows).ravel()
            columns = np.add.outer(columns * part.shape[1], part.columns).ravel()
            values = np.outer(values, part.values).ravel()
            shape = (shape[0] * part.shape[0], shape[1] * part.shape[1])
        return Entries(rows, columns, values, shape)

    def dense(self) -> Array:
        """The matrix itself."""
        matrix = np.zeros(self.shape)
        matrix[self.rows, self.columns] = self.values
        return matrix


def _as_label(level: str, labels: tuple[str, ...]) -> str:
    """A date in quotes names the level that is its number of days."""
    days = None if level in labels else days_of_text(level)
    return level_label(days) if days is not None and level_label(days) in labels else level


class Coding:
    """One factor's contrasts over its levels.

    Parameters
    ----------
    labels
        The levels as they are written, in the model's order.
    equally_spaced
        Whether polynomial contrasts ignore the values of numeric levels.
    """

    def __init__(self, spec: FactorSpec, labels: tuple[str, ...], equally_spaced: bool = False) -> None:
        self._equally_spaced = equally_spaced
        self.labels = labels
        self.size = size = len(labels)
        self.kind = "treatment" if spec.coding == "full" else spec.coding
        if size < 2:
            raise DataError(
                f"The factor {spec.label!r} has only one level, {labels[0]!r}, in the rows used. "
                "Remove it from the formula, or check which rows were left out."
            )
        references = [_as_label(reference, labels) for reference in spec.references]
        for reference in references:
            if reference not in labels:
                raise DataError(f"{spec.label} has no level {reference!r}. {suggestion(reference, labels)}")
        if len(spec.references) == size:
            raise DataError(f"Every level of {spec.label} is a reference, which leaves no column. Name fewer.")
        if self.kind == "poly" and size > MAX_POLY_LEVELS:
            raise DataError(f"{spec.label} has {size} levels, and poly coding takes at most {MAX_POLY_LEVELS}.")
        usual = size - 1 if self.kind == "sum" else 0
        self.references = [labels.index(reference) for reference in references] or [usual]
        self.reference = self.references[0]
        self.others = np.delete(np.arange(size), self.references)
        """The levels that have a contrast."""

    def suffixes(self, full: bool, by_level: bool) -> list[str]:
        """What follows the factor's name in the name of each column."""
        if full or by_level:
            return [f"[{self.labels[i]}]" for i in (range(self.size) if full else self.others)]
        if self.kind == "poly":
            return [".Linear", ".Quadratic", ".Cubic", *(f"^{k}" for k in range(4, self.size))][: self.size - 1]
        return [f"[{self.kind[0].upper()}.{self.labels[i]}]" for i in self.others]

    def entries(self, full: bool) -> Entries:
        """The coding as a matrix of levels x columns: all indicators if `full`, and else the contrasts."""
        if full or self.kind == "treatment":
            return Entries.selection(np.arange(self.size) if full else self.others, self.size)
        return Entries.of(self._contrasts)

    def ones(self) -> Entries:
        """The constant, as levels x 1."""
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
        scores = self._scores()
        basis = np.full((size, 1), size**-0.5)
        for _ in range(size - 1):
            column = scores * basis[:, -1]
            for _ in range(2):
                column -= basis @ (basis.T @ column)
            basis = np.column_stack([basis, column / np.linalg.norm(column)])
        return np.where(np.abs(basis) < _ROUNDED_ZERO * np.abs(basis).max(axis=1, keepdims=True), 0, basis)[:, 1:]

    def _scores(self) -> Array:
        """Where the levels lie, about their mean: at their values if they are numbers, and else equally spaced."""
        scores = np.arange(self.size, dtype=np.float64)
        if not self._equally_spaced and all(map(reads_as_number, self.labels)):
            values = np.array(list(map(float, self.labels)))
            if np.isfinite(values).all() and len(set(values)) == self.size:
                # A power of two scales exactly, and keeps the products below from overflowing.
                scores = np.ldexp(values - values.min(), -np.frexp(np.ptp(values))[1])
        return np.asarray(scores - scores.mean())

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
