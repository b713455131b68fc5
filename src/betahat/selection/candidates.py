"""A model's terms as candidates: any subset is fitted on the triangular factor, without the rows."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from betahat.arrays import Array, row_norms
from betahat.design.schema import Schema
from betahat.inference.covariance import unit_rows
from betahat.inference.linear import LeastSquares
from betahat.linalg.least_squares import length
from betahat.linalg.triangular import invert_upper, orthonormal_basis, triangle_of

_DEPENDENT = 1e-9


@dataclass(frozen=True)
class Model:
    terms: frozenset[int]
    rss: float
    """In units of `Candidates.unit` squared."""
    rank: int


class Candidates:
    """Terms are numbered without the intercept, which every model keeps."""

    def __init__(self, schema: Schema, solved: LeastSquares, shift: float) -> None:
        plan = schema.plan
        self.base_rank = int(plan.intercept)
        self.terms = plan.terms[self.base_rank :]
        self.nobs = solved.nobs
        variables = [frozenset(term.variables) for term in self.terms]
        higher = [i for i, own in enumerate(variables) if len(own) > 1]
        self.above = [frozenset(i for i in higher if own < variables[i]) for own in variables]
        self.below = [
            frozenset(j for j, other in enumerate(variables) if other < own) if len(own) > 1 else frozenset()
            for own in variables
        ]
        parts = [self._columns(schema, solved, place) for place in range(len(self.terms))]
        ends = np.cumsum([0, *(part.shape[1] for part in parts)]).tolist()
        self.spans = [list(range(start, stop)) for start, stop in zip(ends, ends[1:], strict=False)]
        # The response was fitted less a constant, which only the intercept absorbs in every subset.
        effects = solved.effects if plan.intercept or not shift else solved.effects + shift * solved.ones
        response = np.append(effects[self.base_rank :], solved.residual_norm)
        self.unit = length(response) or 1.0
        self.floor = max((solved.noise / self.unit) ** 2, 1e-28)
        columns = np.hstack([np.zeros((len(effects), 0)), *parts])[self.base_rank :].T
        self.matrix = np.zeros((len(response), len(columns) + 1), order="F")
        self.matrix[:-1, :-1], self.matrix[:, -1] = unit_rows(columns, row_norms(columns)).T, response / self.unit
        self.independent = len(columns) + self.base_rank == solved.factor.rank

    def _columns(self, schema: Schema, solved: LeastSquares, place: int) -> Array:
        """Columns that span what the term adds to any model that holds its margins, however that model codes it."""
        layout, term, first = schema.layout, self.terms[place], self.base_rank
        own = layout.term_columns[place + first]
        margins = [*range(first), *(j + first for j in self.below[place])]
        covered = [j for t in (*margins, place + first) for j in layout.term_columns[t]]
        shifts, triangle = layout.shift_terms, solved.factor.triangle
        centred = np.isin(shifts.rows[(shifts.columns >= own.start) & (shifts.columns < own.stop)], covered).all()
        lower = {frozenset(layout.plan.terms[t].variables) for t in margins}
        contrasts = [v for v in term.variables if v.factor is not None and not term.full[term.factors.index(v.factor)]]
        if all(frozenset(term.variables) - {variable} in lower for variable in contrasts):
            found = (triangle if centred else schema.basis.raw_columns(triangle))[:, own]
        else:
            raw, cells = schema.basis.raw_columns(triangle), []
            for piece in (piece for piece in layout.plan.pieces if piece.term == place + first):
                rows, columns, weights = layout.express(dict.fromkeys(piece.factors, "full"), piece.monomial)
                coding = np.zeros((layout.width, math.prod(layout.sizes[f] for f in piece.factors)))
                np.add.at(coding, (rows, columns), weights)
                cells.append(raw @ coding)
                cells[-1][:, row_norms(cells[-1].T) <= 1e-12 * (row_norms(raw.T) @ np.abs(coding))] = 0
            found = np.hstack(cells)
        return np.where(row_norms(found[first:].T) <= 1e-13 * row_norms(found.T), 0, found)

    def columns(self, terms: Iterable[int]) -> list[int]:
        return [column for term in terms for column in self.spans[term]]

    def _model(self, terms: Iterable[int], rss: float, rank: int) -> Model:
        return Model(frozenset(terms), max(rss, self.floor), rank)

    def triangle(self, terms: Iterable[int]) -> Array | None:
        """R of the terms' columns and the response, unless the columns depend on each other."""
        columns = self.columns(terms)
        if len(columns) >= len(self.matrix):
            return None
        triangle = triangle_of(self.matrix[:, [*columns, -1]])
        return triangle if self.independent or (np.abs(triangle.diagonal()[:-1]) > 1e3 * _DEPENDENT).all() else None

    def residualised(self, terms: Iterable[int]) -> tuple[Array, int]:
        """Every column and the response, less their projection on the terms, and the rank of that model."""
        inside, outside = orthonormal_basis(self.matrix[:, self.columns(terms)], 0 if self.independent else _DEPENDENT)
        return outside.T @ self.matrix, self.base_rank + inside.shape[1]

    def fit(self, terms: Collection[int]) -> Model:
        triangle = self.triangle(terms)
        if triangle is not None:
            return self._model(terms, triangle[-1, -1] ** 2, self.base_rank + len(triangle) - 1)
        rest, rank = self.residualised(terms)
        return self._model(terms, rest[:, -1] @ rest[:, -1], rank)

    def drops(self, model: Model, terms: Iterable[int]) -> list[Model]:
        """The model without each of `terms`."""
        order = sorted(model.terms)
        triangle = self.triangle(order)
        if triangle is None:
            return [self.fit(model.terms - {term}) for term in terms]
        inverse, effects = invert_upper(triangle[:-1, :-1]), triangle[:-1, -1]
        single = (np.square(inverse @ effects) / np.einsum("ij,ij->i", inverse, inverse)).tolist()
        starts = dict(zip(order, np.cumsum([0, *(len(self.spans[term]) for term in order)]).tolist(), strict=False))
        found = []
        for term in terms:
            start, width = starts[term], len(self.spans[term])
            cost = single[start]
            if width > 1:
                cost = (
                    length(triangle_of(np.column_stack([inverse[start : start + width].T, effects]))[:width, -1]) ** 2
                )
            found.append(self._model(model.terms - {term}, triangle[-1, -1] ** 2 + cost, model.rank - width))
        return found

    def adds(self, model: Model, terms: Iterable[int]) -> list[Model]:
        """The model with each of `terms`."""
        rest, rank = self.residualised(model.terms)
        response, norms = rest[:, -1], row_norms(rest.T)
        real = norms > (0 if self.independent else _DEPENDENT)
        unit = rest * (real / np.where(real, norms, 1))
        left = response[:, None] - unit * (response @ unit)
        single, found = np.einsum("ij,ij->j", left, left).tolist(), []
        for term in terms:
            span = self.spans[term]
            if len(span) == 1:
                found.append(self._model(model.terms | {term}, single[span[0]], rank + int(real[span[0]])))
            else:
                basis = orthonormal_basis(unit[:, span], 0 if self.independent else 100 * _DEPENDENT, complement=False)[
                    0
                ]
                rss = length(response - basis @ (basis.T @ response)) ** 2
                found.append(self._model(model.terms | {term}, rss, rank + basis.shape[1]))
        return found

    def droppable(self, terms: frozenset[int], keep: frozenset[int]) -> list[int]:
        return [term for term in sorted(terms - keep) if not self.above[term] & terms]

    def addable(self, terms: frozenset[int]) -> list[int]:
        return [term for term in range(len(self.terms)) if term not in terms and self.below[term] <= terms]
