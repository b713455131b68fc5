"""A model's terms as candidates: any subset is fitted on the triangular factor, without the rows."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from betahat.arrays import EPS, Array, row_norms
from betahat.design.schema import Schema
from betahat.inference.linear import LeastSquares
from betahat.linalg.least_squares import length
from betahat.linalg.rank import Span, leading_rank
from betahat.linalg.triangular import invert_upper, qr, triangle_of
from betahat.selection.columns import hierarchy, term_columns

_LEAST_RSS = 1e-28
"""Of a response of length 1: the square of the rounding that a few orthogonal transformations leave."""


@dataclass(frozen=True)
class Model:
    """A subset of the terms, fitted."""

    terms: frozenset[int]
    rss: float
    """In units of `Candidates.unit` squared."""
    rank: int


def quadratic_terms(residuals: Array) -> Array:
    """The a, b and c of ‖e + s d‖² = a + 2bs + cs², as 3 x k x ..., from rows x (e, then k vectors d) x ...."""
    first, lines = residuals[:, 0], residuals[:, 1:]
    sums = np.empty((3, *lines.shape[1:]))
    sums[0], sums[1] = np.einsum("i...,i...->...", first, first), np.einsum("i...,ik...->k...", first, lines)
    sums[2] = np.einsum("ik...,ik...->k...", lines, lines)
    return sums


@dataclass(frozen=True, eq=False)
class Candidates:
    """Terms are numbered without the intercept, which every model keeps."""

    matrix: Array
    """The terms' unit columns and then the response, in orthonormal coordinates and without the intercept."""
    tolerances: Array
    """With these, the rule of `linalg.rank` decides whether a subset's columns depend on each other."""
    widths: Sequence[int]
    below: Sequence[frozenset[int]]
    """Each term's margins."""
    base_rank: int
    """The rank of the model without terms."""
    nobs: int
    unit: float
    """What the response was divided by."""
    floor: float
    """The RSS that rounding alone can cause."""

    @staticmethod
    def of(schema: Schema, solved: LeastSquares) -> Candidates:
        """From the fit of all terms, whose factor has to take the columns from left to right."""
        plan, parts = schema.plan, term_columns(schema, solved)
        first, shift = int(plan.intercept), schema.reader.centring.targets[0]
        # The response was fitted less a constant, which only the intercept absorbs in every subset.
        effects = solved.effects if plan.intercept or solved.ones is None else solved.effects + shift * solved.ones
        response = np.append(effects[first:], solved.residual_norm)
        unit = length(response) or 1.0
        columns = np.hstack([np.zeros((len(effects), 0)), *(part for part, _ in parts)]).T[:, first:]
        norms, tolerances = row_norms(columns), np.concatenate([np.zeros(0), *(part for _, part in parts)])
        varies = (norms > tolerances) | (len(columns) == len(response) - 1)
        norms[~varies] = np.inf
        matrix = np.zeros((len(response), len(columns) + 1), order="F")
        matrix[:-1, :-1], matrix[:, -1] = columns.T / norms, response / unit
        widths, floor = [part.shape[1] for part, _ in parts], max((solved.noise / unit) ** 2, _LEAST_RSS)
        tolerances = np.where(varies, tolerances / norms, 1)
        return Candidates(matrix, tolerances, widths, hierarchy(plan), first, solved.nobs, unit, floor)

    @cached_property
    def spans(self) -> list[list[int]]:
        """Each term's columns in `matrix`."""
        return [list(range(start, stop)) for start, stop in pairwise(accumulate(self.widths, initial=0))]

    @cached_property
    def above(self) -> list[frozenset[int]]:
        """For each term, those that it is a margin of."""
        interactions = [term for term, margins in enumerate(self.below) if margins]
        return [frozenset(i for i in interactions if term in self.below[i]) for term in range(len(self.below))]

    @property
    def independent(self) -> bool:
        """Whether no column depends on the others."""
        return bool(self.matrix.shape[0] == self.matrix.shape[1])

    @property
    def df(self) -> int:
        """The residual degrees of freedom of the model with every term."""
        return self.nobs - self.base_rank - len(self.matrix) + 1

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
        # Columns that the whole model keeps are independent in every subset, however near the limit they are.
        return Span.of(self.matrix[:, columns], self.tolerances[columns] * (EPS if self.independent else 1))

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

    def drops(self, model: Model, terms: Sequence[int]) -> list[Model]:
        """The model without each of `terms`."""
        if not terms:
            return []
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

    def new_directions(self, present: Span, terms: Iterable[int]) -> tuple[Array, list[list[int]]]:
        """Unit columns in the coordinates of `present.outside`, and for each term those that it would add to it."""
        rest = present.outside.T @ self.matrix[:, :-1]
        norms, spans = row_norms(rest.T), [self.spans[term] for term in terms]
        if self.independent:
            return rest / np.where(norms > 0, norms, 1), spans
        tolerances = self.tolerances + present.inherited(self.matrix[:, :-1])
        for place, span in enumerate(spans):
            real = norms[span] > tolerances[span]
            kept = Span.of(rest[:, span], tolerances[span], False).independent if real.sum() > 1 else real.nonzero()[0]
            spans[place] = [span[column] for column in kept]
        return rest / np.where(norms > 0, norms, 1), spans

    def adds(self, model: Model, terms: Sequence[int]) -> list[Model]:
        """The model with each of `terms`."""
        if not terms:
            return []
        present = self.span(model.terms)
        (unit, spans), response = self.new_directions(present, terms), present.outside.T @ self.matrix[:, -1]
        left, rank = response[:, None] - unit * (response @ unit), self.base_rank + present.inside.shape[1]
        single, found = np.einsum("ij,ij->j", left, left).tolist(), []
        for term, span in zip(terms, spans, strict=True):
            if len(span) == 1:
                rss = single[span[0]]
            else:
                basis = qr(unit[:, span])[0]
                rss = length(response - basis @ (basis.T @ response)) ** 2
            found.append(self.model(model.terms | {term}, rss, rank + len(span)))
        return found

    def droppable(self, terms: frozenset[int], keep: frozenset[int]) -> list[int]:
        """The `terms` that are not in `keep` and are no margin of another."""
        return [term for term in sorted(terms - keep) if not self.above[term] & terms]

    def addable(self, terms: frozenset[int]) -> list[int]:
        """The other terms whose margins are all among `terms`."""
        return [term for term in range(len(self.spans)) if term not in terms and self.below[term] <= terms]
