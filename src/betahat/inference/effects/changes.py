"""The part of a block's design that depends on one variable: as it is, at another value, or differentiated.

Only the pieces of the design that hold the variable are built, so an effect costs no more than its own terms.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import mul
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Categories, Column, as_numbers, level_label
from betahat.design.contrasts import Entries
from betahat.design.schema import Schema
from betahat.formula.evaluate import Evaluator, State
from betahat.formula.functions import Dual
from betahat.formula.names import column_nodes, is_logical
from betahat.formula.syntax import Node
from betahat.formula.variables import Monomial
from betahat.inference.effects.variables import Variable, names_in


class Differentiator(Evaluator):
    """Evaluates expressions with their exact derivatives by one column. A comparison counts as a constant."""

    def __init__(self, columns: Mapping[str, Any], state: State, name: str) -> None:
        super().__init__({**columns, name: Dual(as_numbers(columns[name], name), {0: 1.0})}, state)
        self._plain, self._name = Evaluator(columns, state), name

    def value(self, node: Node) -> Any:
        if is_logical(node) or all(column.value != self._name for column in column_nodes(node)):
            return self._plain.value(node)
        return super().value(node)


def slope_of(value: Any) -> Any:
    """The derivative that a `Differentiator`'s result carries."""
    return value.slopes.get(0, 0.0) if isinstance(value, Dual) else 0.0


def constant_column(like: Column, level: Any) -> Column:
    """A column of this kind and length that has one value in all rows."""
    if isinstance(like, Categories):
        return Categories(np.zeros(len(like), np.intp), [bool(level) if like.is_boolean else level])
    return np.full(len(like), float(level))


class Monomials:
    """The centred numeric parts of the design's columns, from an evaluator of the raw ones."""

    def __init__(self, schema: Schema, evaluator: Evaluator) -> None:
        self._plan, self._centring, self._evaluator = schema.plan, schema.reader.centring, evaluator
        self._known: dict[str, Any] = {}

    def _base(self, place: int) -> Any:
        base = self._plan.bases[place]
        if base.node.key not in self._known:
            evaluate = self._evaluator.number if base.column is None else self._evaluator.value
            self._known[base.node.key] = evaluate(base.node)
        value = self._known[base.node.key]
        if base.column is None or not isinstance(value, Dual):
            return value if base.column is None else value[base.column]
        return Dual(value.value[base.column], {0: value.slopes[0][base.column]})

    def value(self, monomial: Monomial) -> Any:
        """A number, a column, or a `Dual`."""
        shifts, scales = self._centring.shifts, self._centring.scales
        bases = [(self._base(base) - shifts[base]) * scales[base] for base, power in monomial for _ in range(power)]
        return reduce(mul, bases) if bases else 1.0

    def slope(self, monomial: Monomial) -> Any:
        """The derivative. That of a plain column is one number, which saves the work on its rows."""
        if len(monomial) == 1 == monomial[0][1]:
            return slope_of(self._base(monomial[0][0])) * self._centring.scales[monomial[0][0]]
        return slope_of(self.value(monomial))

    def offset(self) -> Any:
        """The sum of the offsets."""
        return sum((self._evaluator.number(node) for node in self._plan.offsets), 0.0)


@dataclass(frozen=True)
class Grouping:
    """The group of each of a block's rows, where effects are averaged within groups."""

    codes: Array | None = None
    count: int = 1

    def sums(self, values: Array, cells: Any = 0, size: int = 1) -> Array:
        """The sums of `values` in each group and cell: `count` x `size`."""
        if self.codes is None and not np.ndim(cells):
            sums = np.zeros((1, size))
            sums[0, cells] = values.sum()
            return sums
        places = cells if self.codes is None else self.codes * size + cells
        return np.bincount(places, values, self.count * size).reshape(self.count, size)


@dataclass(frozen=True)
class _Piece:
    """Design columns that are one monomial times the coding of some factors' cells."""

    columns: Array
    factors: tuple[int, ...]
    monomial: Monomial
    coding: Entries
    cell_coef: Array
    """The coefficient of the monomial in each cell."""


@dataclass(frozen=True)
class Part:
    """Some pieces of the design on a block of rows. Each has a cell and a value for every row, or one for all."""

    pieces: Sequence[tuple[_Piece, Any, Any]]
    offset: Any

    @property
    def columns(self) -> Array:
        """The design's columns that it makes up."""
        return np.concatenate([np.zeros(0, np.intp), *(piece.columns for piece, _, _ in self.pieces)])

    def predictor(self) -> Any:
        """Its share of the linear predictor."""
        return sum((piece.cell_coef[cells] * values for piece, cells, values in self.pieces), self.offset)

    def add_cross(self, gradient: Array, weights: Array, groups: Grouping) -> None:
        """Add the weighted sum of its rows within each group to `gradient`, which is groups x columns."""
        for piece, cells, values in self.pieces:
            coding = piece.coding
            if np.ndim(values):
                sums = groups.sums(weights * values, cells, coding.shape[0])
            else:
                sums = values * groups.sums(weights, cells, coding.shape[0])
            np.add.at(gradient.T, piece.columns[coding.columns], (sums[:, coding.rows] * coding.values).T)


class Dependence:
    """How the design depends on one variable."""

    def __init__(self, schema: Schema, coef: Array, variable: Variable) -> None:
        self.schema, self.variable = schema, variable
        plan, layout = schema.plan, schema.layout

        def follows(*nodes: Node) -> bool:
            return variable.is_column and variable.name in names_in(nodes)

        bases = {place for place, base in enumerate(plan.bases) if follows(base.node)}
        self._calculated = [
            f for f, spec in enumerate(plan.factors) if follows(spec.values) and f not in variable.factors
        ]
        self._has_offset = follows(*plan.offsets)
        self._pieces, self._numeric = [], []
        for piece, columns in zip(plan.pieces, layout.piece_columns, strict=True):
            is_numeric = any(base in bases for base, _ in piece.monomial)
            if is_numeric or set(piece.factors) & {*variable.factors, *self._calculated}:
                coding = Entries.kronecker(
                    [layout.codings[f].entries(full) for f, full in zip(piece.factors, piece.full, strict=True)]
                )
                cell_coef = np.bincount(coding.rows, coding.values * coef[columns][coding.columns], coding.shape[0])
                self._pieces.append(_Piece(columns, piece.factors, piece.monomial, coding, cell_coef))
                self._numeric += self._pieces[-1:] * is_numeric

    def _cells(self, piece: _Piece, codes: Sequence[Any]) -> Any:
        cells: Any = 0
        for place, factor in enumerate(piece.factors):
            cells = cells * self.schema.layout.sizes[factor] + codes[factor] if place else codes[factor]
        return cells

    def derivative(self, columns: Mapping[str, Any], codes: Sequence[Array]) -> Part:
        """The derivative of the design by a numeric variable."""
        found = Monomials(self.schema, Differentiator(columns, self.schema.reader.state, self.variable.name))
        pieces = [(piece, self._cells(piece, codes), found.slope(piece.monomial)) for piece in self._numeric]
        return Part(pieces, slope_of(found.offset()) if self._has_offset else 0.0)

    def observed(self, columns: Mapping[str, Any], codes: Sequence[Any]) -> Part:
        """The pieces that depend on the variable, at these columns and factor codes."""
        found = Monomials(self.schema, Evaluator(columns, self.schema.reader.state))
        pieces = [(piece, self._cells(piece, codes), found.value(piece.monomial)) for piece in self._pieces]
        return Part(pieces, found.offset() if self._has_offset else 0.0)

    def at(self, level: Any, columns: Mapping[str, Any], codes: Sequence[Array]) -> Part:
        """The same pieces with the variable set to `level` in all rows."""
        schema, variable, changed = self.schema, self.variable, list[Any](codes)
        for factor in variable.factors:
            changed[factor] = schema.labels[factor].index(level_label(level))
        if variable.name in columns:
            columns = {**columns, variable.name: constant_column(columns[variable.name], level)}
        unseen: Any = False
        for factor in self._calculated:
            found = Evaluator(columns, schema.reader.state).factor(schema.plan.factors[factor].values)
            places = {label: code for code, label in enumerate(schema.labels[factor])}
            recoded = np.array([*(places.get(level_label(own), -1) for own in found.levels), -1])[found.codes]
            changed[factor], unseen = np.maximum(recoded, 0), unseen | (recoded < 0).any()
        part = self.observed(columns, changed)
        return Part(part.pieces, math.nan) if unseen else part
