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
from betahat.linalg.rank import Span
from betahat.linalg.triangular import invert_upper, qr, triangle_of
from betahat.selection.columns import hierarchy, term_columns

_CANCELLATION = 1e-3
"""An RSS that subtraction leaves at a smaller share of the one before has lost three digits."""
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


def _parts(
    columns: Array, widths: list[int], values: Array, tolerances: Array | None = None
) -> tuple[list[int], Array]:
    """For runs of so many `columns`: the rank of each, and the `quadratic_terms` of `values` within its span."""
    starts, norms = list(accumulate(widths, initial=0)), row_norms(columns.T)
    real = norms > (0 if tolerances is None else tolerances)
    singles = quadratic_terms((values.T @ (columns / np.where(real, norms, np.inf)))[None])
    if widths.count(1) == len(widths):
        return real[: len(widths)].astype(int).tolist(), singles[..., : len(widths)]
    ranks, parts = [], []
    for start, stop in pairwise(starts):
        if stop - start == 1:
            rank, part = int(real[start]), singles[..., start]
        else:
            run = columns[:, start:stop]
            basis = qr(run)[0] if tolerances is None else Span.of(run, tolerances[start:stop], False).inside
            rank, part = basis.shape[1], quadratic_terms(basis.T @ values)
        ranks.append(rank)
        parts.append(part)
    return ranks, np.stack(parts, axis=-1)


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
        (rank,), sums = self.neighbours(terms, [], [])
        return self.model(terms, sums[0, 0, 0], rank)

    def drops(self, model: Model, terms: Sequence[int]) -> list[Model]:
        """The model without each of `terms`."""
        ranks, sums = self.neighbours(model.terms, terms, [])
        return list(map(self.model, (model.terms - {term} for term in terms), sums[0, 0, 1:].tolist(), ranks[1:]))

    def adds(self, model: Model, terms: Sequence[int]) -> list[Model]:
        """The model with each of `terms`."""
        ranks, sums = self.neighbours(model.terms, [], terms)
        return list(map(self.model, (model.terms | {term} for term in terms), sums[0, 0, 1:].tolist(), ranks[1:]))

    def neighbours(
        self, terms: Collection[int], leaving: Sequence[int], entering: Sequence[int], lines: Array | None = None
    ) -> tuple[list[int], Array]:
        """The model of these `terms`, then that without each `leaving` term, then that with each `entering` one.

        Gives their ranks, and the `quadratic_terms` of their RSS as the response moves along each column of `lines`.
        """
        order = [*leaving, *sorted(set(terms).difference(leaving))]
        own, others = self.columns(order), self.columns(entering)
        lines = np.zeros((len(self.matrix), 1)) if lines is None else lines
        values = np.concatenate([self.matrix.take([*own, *others, -1], axis=1), lines], axis=1)
        count, first = len(own), len(own) + len(others)
        duals: Array | None
        tolerances: Array | None
        if self.independent:
            triangle, tolerances = triangle_of(values), None
            effects, outside, duals = triangle[:count, first:], triangle[count:], invert_upper(triangle[:count, :count])
        else:
            span = self.span(order)
            effects, outside = span.inside.T @ values[:, first:], span.outside.T @ values
            duals = span.inverse[span.independent.argsort()] if len(effects) == count else None
            tolerances = self.tolerances[others] + span.inherited(values[:, count:first])
        rank, present = self.base_rank + len(effects), quadratic_terms(outside[:, first:, None])
        ranks, sums = [rank], [present]
        if leaving and duals is None:
            smaller = [self.neighbours(set(terms) - {term}, [], [], lines) for term in leaving]
            ranks, sums = ranks + [each[0][0] for each in smaller], sums + [each[1] for each in smaller]
        elif leaving and duals is not None:
            # A row of the inverse factor is the direction that only its own column reaches.
            widths, parts = _parts(duals.T, [self.widths[term] for term in leaving], effects)
            ranks, sums = ranks + [rank - width for width in widths], [*sums, present + parts]
        if entering:
            rest, residuals = outside[:, count:first], outside[:, first:]
            widths, parts = _parts(rest, [self.widths[term] for term in entering], residuals, tolerances)
            ranks, sums = ranks + [rank + width for width in widths], [*sums, present - parts]
            # Where a term explains nearly all that was left, subtracting has lost the digits of the RSS.
            for place in np.flatnonzero(sums[-1][0, 0] < _CANCELLATION * present[0, 0, 0]).tolist():
                sums[-1][..., place] = self.neighbours({*terms, entering[place]}, [], [], lines)[1][..., 0]
        return ranks, np.concatenate(sums, axis=2)

    def droppable(self, terms: frozenset[int], keep: frozenset[int]) -> list[int]:
        """The `terms` that are not in `keep` and are no margin of another."""
        return [term for term in sorted(terms - keep) if not self.above[term] & terms]

    def addable(self, terms: frozenset[int]) -> list[int]:
        """The other terms whose margins are all among `terms`."""
        return [term for term in range(len(self.spans)) if term not in terms and self.below[term] <= terms]
