"""A model's terms as candidates: any subset is fitted on the triangular factor, without the rows."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise

import numpy as np

from betahat.arrays import EPS, Array, row_norms
from betahat.design.layout import Layout
from betahat.design.schema import Schema
from betahat.formula.plan import Plan
from betahat.inference.linear import LeastSquares
from betahat.linalg.bordered import to_dense
from betahat.linalg.least_squares import length
from betahat.linalg.rank import Span, leading_rank, rank_tolerance
from betahat.linalg.triangular import invert_upper, triangle_of

_LEAST_RSS = 1e-28
"""Of a response of length 1: the square of the rounding that a few orthogonal transformations leave."""


@dataclass(frozen=True)
class Model:
    """A subset of the terms, fitted."""

    terms: frozenset[int]
    rss: float
    """In units of `Candidates.unit` squared."""
    rank: int


@lru_cache(maxsize=64)
def _hierarchy(plan: Plan) -> tuple[list[frozenset[int]], list[frozenset[int]]]:
    """For each term but the intercept: the terms that contain it, and its margins."""
    terms = [frozenset(term.variables) for term in plan.terms[plan.intercept :]]
    interactions = [i for i, variables in enumerate(terms) if len(variables) > 1]
    above = [frozenset(i for i in interactions if own < terms[i]) for own in terms]
    margins = [j for j, containing in enumerate(above) if containing]
    return above, [frozenset(j for j in margins if i in above[j]) for i in range(len(terms))]


@lru_cache(maxsize=64)
def _forms(layout: Layout) -> list[str]:
    """Which columns span what each term adds to any model that holds its margins, however that model codes it.

    They are its "centred" ones, its "raw" ones, or one for each of its "cells".
    """
    plan, shifts, first, forms = layout.plan, layout.shift_terms, int(layout.plan.intercept), []
    for place, below in enumerate(_hierarchy(plan)[1], start=first):
        term, own, margins = plan.terms[place], layout.term_columns[place], [*range(first), *(j + first for j in below)]
        covered = {j for t in (*margins, place) for j in layout.term_columns[t]}
        centred = covered.issuperset(shifts.rows[(shifts.columns >= own.start) & (shifts.columns < own.stop)].tolist())
        lower = {frozenset(plan.terms[t].variables) for t in margins}
        contrasts = [v for v in term.variables if v.factor is not None and not term.full[term.factors.index(v.factor)]]
        coded_alike = all(frozenset(term.variables) - {variable} in lower for variable in contrasts)
        forms.append("cells" if not coded_alike else "centred" if centred else "raw")
    return forms


def _working_columns(schema: Schema, solved: LeastSquares) -> tuple[Array, Array]:
    """The working columns in orthonormal coordinates, and how much of each may be rounding."""
    factor = solved.factor
    triangle = to_dense(factor.triangle).copy()
    tolerances = rank_tolerance(schema.basis.rounding(factor.norms), factor.norms, solved.rows.count)
    if len(dependent := factor.dependent):
        # An aliased column becomes exactly the combination that the fit found it to be.
        triangle[:, dependent] -= triangle @ factor.null
        tolerances[dependent] = np.maximum(tolerances[dependent], factor.null_error)
    return triangle, tolerances


def _term_columns(schema: Schema, solved: LeastSquares) -> list[tuple[Array, Array]]:
    """For each term but the intercept: its columns in orthonormal coordinates, and their tolerances."""
    layout, forms, parts = schema.layout, _forms(schema.layout), []
    working = raw = _working_columns(schema, solved)
    if set(forms) - {"centred"}:
        raw = schema.basis.raw_columns(working[0]), np.abs(schema.basis.raw_columns(np.diag(working[1]))).sum(axis=0)
    for place, form in enumerate(forms, start=layout.plan.intercept):
        columns, tolerances = working if form == "centred" else raw
        if form == "cells":
            coding = _cell_coding(layout, place)
            parts.append((columns @ coding, tolerances @ np.abs(coding)))
        else:
            own = layout.term_columns[place]
            parts.append((columns[:, own.start : own.stop], tolerances[own.start : own.stop]))
    return parts


def _cell_coding(layout: Layout, term: int) -> Array:
    """Combines the whole model's raw columns into the term with a column for every cell of its factors."""
    parts = []
    for piece in (piece for piece in layout.plan.pieces if piece.term == term):
        rows, columns, weights = layout.express(dict.fromkeys(piece.factors, "full"), piece.monomial)
        parts.append(np.zeros((layout.width, math.prod(layout.sizes[factor] for factor in piece.factors))))
        np.add.at(parts[-1], (rows, columns), weights)
    return np.hstack(parts)


class Candidates:
    """Terms are numbered without the intercept, which every model keeps.

    `matrix` has the terms' unit columns and then the response, in orthonormal coordinates and without the intercept.
    Whether a subset's columns depend on each other is decided by the rule of `linalg.rank`, with their `tolerances`.
    """

    def __init__(self, schema: Schema, solved: LeastSquares, shift: float) -> None:
        plan = schema.plan
        self.base_rank = int(plan.intercept)
        self.terms = plan.terms[self.base_rank :]
        self.nobs = solved.nobs
        self.above, self.below = _hierarchy(plan)
        parts = _term_columns(schema, solved)
        ends = accumulate((part.shape[1] for part, _ in parts), initial=0)
        self.spans = [list(range(start, stop)) for start, stop in pairwise(ends)]
        # The response was fitted less a constant, which only the intercept absorbs in every subset.
        effects = solved.effects if plan.intercept or solved.ones is None else solved.effects + shift * solved.ones
        response = np.append(effects[self.base_rank :], solved.residual_norm)
        self.unit = length(response) or 1.0
        self.floor = max((solved.noise / self.unit) ** 2, _LEAST_RSS)
        columns = np.hstack([np.zeros((len(effects), 0)), *(part for part, _ in parts)]).T[:, self.base_rank :]
        norms, tolerances = row_norms(columns), np.concatenate([np.zeros(0), *(part for _, part in parts)])
        self.independent = len(columns) + self.base_rank == solved.factor.rank
        varies = (norms > tolerances) | self.independent
        norms[~varies] = np.inf
        self.tolerances = np.where(varies, tolerances / norms, 1)
        self.matrix = np.zeros((len(response), len(columns) + 1), order="F")
        self.matrix[:-1, :-1], self.matrix[:, -1] = columns.T / norms, response / self.unit

    def columns(self, terms: Iterable[int]) -> list[int]:
        """The places of the terms' columns in `matrix`."""
        return [column for term in terms for column in self.spans[term]]

    def model(self, terms: Iterable[int], rss: float, rank: int) -> Model:
        """A model whose RSS is no less than rounding, so that all perfect fits tie."""
        return Model(frozenset(terms), max(rss, self.floor), rank)

    def triangle(self, terms: Iterable[int]) -> Array | None:
        """R of the terms' columns and the response, unless the columns depend on each other."""
        columns = self.columns(terms)
        if len(columns) >= len(self.matrix):
            return None
        triangle = triangle_of(self.matrix.take([*columns, -1], axis=1))
        sound = self.independent or leading_rank(triangle[:, :-1] / self.tolerances[columns])[0] == len(columns)
        return triangle if sound else None

    def span(self, terms: Iterable[int]) -> Span:
        """Of the terms' columns."""
        columns = self.columns(terms)
        return self._span(self.matrix[:, columns], self.tolerances[columns], complement=True)

    def _span(self, columns: Array, tolerances: Array, complement: bool) -> Span:
        # Columns that the whole model keeps are independent in every subset, however near the limit they are.
        return Span.of(columns, tolerances * (EPS if self.independent else 1), complement)

    def residualised(self, terms: Iterable[int]) -> tuple[Array, int]:
        """Every column and the response, less their projection on the terms, and the rank of that model."""
        span = self.span(terms)
        return span.outside.T @ self.matrix, self.base_rank + span.inside.shape[1]

    def fit(self, terms: Collection[int]) -> Model:
        """Least squares on these terms."""
        triangle = self.triangle(terms)
        if triangle is not None:
            return self.model(terms, triangle[-1, -1] ** 2, self.base_rank + len(triangle) - 1)
        rest, rank = self.residualised(terms)
        return self.model(terms, length(rest[:, -1]) ** 2, rank)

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
            found.append(self.model(model.terms - {term}, triangle[-1, -1] ** 2 + cost, model.rank - width))
        return found

    def adds(self, model: Model, terms: Iterable[int]) -> list[Model]:
        """The model with each of `terms`."""
        present = self.span(model.terms)
        rest, rank = present.outside.T @ self.matrix[:, :-1], self.base_rank + present.inside.shape[1]
        response, norms = present.outside.T @ self.matrix[:, -1], row_norms(rest.T)
        tolerances = self.tolerances + (0 if self.independent else present.inherited(self.matrix[:, :-1]))
        real = norms > (0 if self.independent else tolerances)
        unit = rest * (real / np.where(real, norms, 1))
        left = response[:, None] - unit * (response @ unit)
        single, found = np.einsum("ij,ij->j", left, left).tolist(), []
        for term in terms:
            span = self.spans[term]
            if len(span) == 1:
                found.append(self.model(model.terms | {term}, single[span[0]], rank + int(real[span[0]])))
            else:
                basis = self._span(rest[:, span], tolerances[span], complement=False).inside
                rss = length(response - basis @ (basis.T @ response)) ** 2
                found.append(self.model(model.terms | {term}, rss, rank + basis.shape[1]))
        return found

    def droppable(self, terms: frozenset[int], keep: frozenset[int]) -> list[int]:
        """The `terms` that are not in `keep` and are no margin of another."""
        return [term for term in sorted(terms - keep) if not self.above[term] & terms]

    def addable(self, terms: frozenset[int]) -> list[int]:
        """The other terms whose margins are all among `terms`."""
        return [term for term in range(len(self.terms)) if term not in terms and self.below[term] <= terms]
