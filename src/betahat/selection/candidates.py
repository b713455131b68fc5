"""A model's terms as candidates: any subset is fitted on the triangular factor, without the rows."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from betahat.arrays import Array, row_norms
from betahat.design.layout import Layout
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


def _hierarchy(terms: list[frozenset[object]]) -> tuple[list[frozenset[int]], list[frozenset[int]]]:
    """For each term, given as its variables: the terms that contain it, and its margins."""
    interactions = [i for i, variables in enumerate(terms) if len(variables) > 1]
    above = [frozenset(i for i in interactions if own < terms[i]) for own in terms]
    margins = [j for j, containing in enumerate(above) if containing]
    return above, [frozenset(j for j in margins if i in above[j]) for i in range(len(terms))]


def _cell_columns(layout: Layout, raw: Array, term: int) -> Array:
    """The term with a column for every cell of its factors, from the `raw` columns of the whole model."""
    parts = []
    for piece in (piece for piece in layout.plan.pieces if piece.term == term):
        rows, columns, weights = layout.express(dict.fromkeys(piece.factors, "full"), piece.monomial)
        coding = np.zeros((layout.width, math.prod(layout.sizes[factor] for factor in piece.factors)))
        np.add.at(coding, (rows, columns), weights)
        cells = raw @ coding
        cells[:, row_norms(cells.T) <= 1e-12 * (row_norms(raw.T) @ np.abs(coding))] = 0
        parts.append(cells)
    return np.hstack(parts)


class Candidates:
    """Terms are numbered without the intercept, which every model keeps.

    `matrix` has the terms' unit columns and then the response, in orthonormal coordinates and without the intercept.
    """

    def __init__(self, schema: Schema, solved: LeastSquares, shift: float) -> None:
        plan = schema.plan
        self.base_rank = int(plan.intercept)
        self.terms = plan.terms[self.base_rank :]
        self.nobs = solved.nobs
        self.above, self.below = _hierarchy([frozenset(term.variables) for term in self.terms])
        parts = [self._columns(schema, solved, place) for place in range(len(self.terms))]
        ends = np.cumsum([0, *(part.shape[1] for part in parts)]).tolist()
        self.spans = [list(range(start, stop)) for start, stop in pairwise(ends)]
        # The response was fitted less a constant, which only the intercept absorbs in every subset.
        effects = solved.effects if plan.intercept or solved.ones is None else solved.effects + shift * solved.ones
        response = np.append(effects[self.base_rank :], solved.residual_norm)
        self.unit = length(response) or 1.0
        self.floor = max((solved.noise / self.unit) ** 2, 1e-28)
        columns = np.hstack([np.zeros((len(effects), 0)), *parts])[self.base_rank :].T
        self.matrix = np.zeros((len(response), len(columns) + 1), order="F")
        self.matrix[:-1, :-1], self.matrix[:, -1] = unit_rows(columns, row_norms(columns)).T, response / self.unit
        self.independent = len(columns) + self.base_rank == solved.factor.rank
        self._tolerance = 0 if self.independent else _DEPENDENT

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
            found = _cell_columns(layout, schema.basis.raw_columns(triangle), place + first)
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
        inside, outside = orthonormal_basis(self.matrix[:, self.columns(terms)], self._tolerance)
        return outside.T @ self.matrix, self.base_rank + inside.shape[1]

    def fit(self, terms: Collection[int]) -> Model:
        triangle = self.triangle(terms)
        if triangle is not None:
            return self._model(terms, triangle[-1, -1] ** 2, self.base_rank + len(triangle) - 1)
        rest, rank = self.residualised(terms)
        return self._model(terms, length(rest[:, -1]) ** 2, rank)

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
                along = triangle_of(np.column_stack([inverse[start : start + width].T, effects]))[:width, -1]
                cost = length(along) ** 2
            found.append(self._model(model.terms - {term}, triangle[-1, -1] ** 2 + cost, model.rank - width))
        return found

    def adds(self, model: Model, terms: Iterable[int]) -> list[Model]:
        """The model with each of `terms`."""
        rest, rank = self.residualised(model.terms)
        response, norms = rest[:, -1], row_norms(rest.T)
        real = norms > (self._tolerance)
        unit = rest * (real / np.where(real, norms, 1))
        left = response[:, None] - unit * (response @ unit)
        single, found = np.einsum("ij,ij->j", left, left).tolist(), []
        for term in terms:
            span = self.spans[term]
            if len(span) == 1:
                found.append(self._model(model.terms | {term}, single[span[0]], rank + int(real[span[0]])))
            else:
                basis, _ = orthonormal_basis(unit[:, span], 100 * self._tolerance, complement=False)
                rss = length(response - basis @ (basis.T @ response)) ** 2
                found.append(self._model(model.terms | {term}, rss, rank + basis.shape[1]))
        return found

    def droppable(self, terms: frozenset[int], keep: frozenset[int]) -> list[int]:
        return [term for term in sorted(terms - keep) if not self.above[term] & terms]

    def addable(self, terms: frozenset[int]) -> list[int]:
        return [term for term in range(len(self.terms)) if term not in terms and self.below[term] <= terms]
