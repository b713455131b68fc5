"""Least squares of each of many responses on one design."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from betahat.arrays import EPS, Array, row_norms
from betahat.data.table import Table
from betahat.design.build import make_reader, without_redundant_references
from betahat.design.cross_products import make_design
from betahat.design.design import Design
from betahat.design.planning import make_plan
from betahat.formula.parts import Formula, parse_formula
from betahat.formula.plan import plan_of
from betahat.formula.syntax import Node, quote
from betahat.inference.covariance import Covariance
from betahat.inference.estimates import Estimates
from betahat.linalg.batched import GRAM_GROWTH, row_products, symmetric
from betahat.linalg.rows import Block
from betahat.models.grouped.fit_arrays import FitArrays, Options, row_counts
from betahat.models.grouped.joint import JointResponses, too_many_responses
from betahat.models.grouped.solver import (
    FEW_PROBLEMS,
    NEARLY_ALL,
    REFINED_GROWTH,
    SAFE_LENGTHS,
    Problems,
    Solved,
    solve_many,
    suits_batch,
)
from betahat.models.linear.fit import LinearFit
from betahat.models.linear.solver import fit_design
from betahat.runtime.threads import in_threads

_PART_VALUES = 2**17
_GAP_VALUES = 2**22


class Responses:
    """`values` has a column for each response, and `right` is the right side of the formula.

    `nodes` are the responses as the formula writes them, if it does.
    """

    def __init__(
        self, right: str, table: Table, values: Array, labels: Sequence[str], options: Options, nodes: Sequence[Node]
    ) -> None:
        self._nodes = nodes
        self.table, self.values, self.labels, self.options = table, values, labels, options
        plan, sample = make_plan(parse_formula(f"~ {right}"), table, "none", options.not_in_dot)
        design = make_design(*make_reader(plan, table, sample, options.weights, options.freq))
        self.design = without_redundant_references(design, lambda same: same)

    def problem(self, *places: int) -> tuple[Formula, Table]:
        """The formula and the table for some of the responses."""
        if len(places) == 1 and self._nodes and (node := self._nodes[places[0]]).kind != "name":
            # The fit keeps an expression such as log(y), so that scale="response" can undo it.
            return parse_formula(self.design.plan.formula_text(response=node.text)), self.table
        columns: dict[str, Any] = {}
        for place in places:
            name = self.labels[place]
            while name in columns or name in self.design.columns_read():
                name += "_"
            columns[name] = self.values[:, place]
        left = ", ".join(map(quote, columns))
        formula = parse_formula(self.design.plan.formula_text(response=left if len(places) == 1 else f"cbind({left})"))
        return formula, self.table.joined(Table.of(columns, self.table.size), list(columns))

    def joint(self) -> JointResponses:
        """All responses as one multivariate model."""
        if len(self.labels) > self.design.counts.nobs:
            raise too_many_responses(self.labels, self.design)
        return JointResponses(*self.problem(*range(len(self.labels))), self.options.weights, self.options.freq)

    def fit(self, place: int) -> LinearFit:
        """One response by the solver of a single fit."""
        (formula, table), schema, options = self.problem(place), self.design.schema, self.options
        shared, (plan, sample) = schema.plan, make_plan(formula, table, "numbers")
        # The shared levels follow the order in which the factors were written, which `problem` does not keep.
        written = parse_formula(f"{plan.response_text} ~ {shared.formula.right_text}")
        plan = plan_of(written, shared.dot, plan.categorical, "numbers", shared.dropped)
        state = schema.reader.state if all(call.key in schema.reader.state for call in plan.transforms) else None
        reader, source = make_reader(plan, table, sample, options.weights, options.freq, state=state)
        return fit_design(make_design(reader, source, schema.levels), options.restrict)

    def solve(self) -> FitArrays:
        """All responses: together where that is accurate, and else singly."""
        count, width = len(self.labels), len(self.design.schema.names)
        arrays = FitArrays.blank(self.design.schema, count)
        if self.options.restrict is None and count > 2:
            shared = _SharedDesign(self.design, self.values)
            step = max(1, _PART_VALUES // self.design.count)
            spans = [slice(start, start + step) for start in range(0, count, step)]
            counts = row_counts(shared.block).sum(axis=1, keepdims=True)
            for span, solved in zip(spans, in_threads(shared.complete, spans), strict=True):
                arrays.put_many(span, solved, counts)
            gappy = np.flatnonzero(np.isnan(arrays.solved.residual_norm))
            if suits_batch(width, len(gappy)) and self.design.count * width**2 <= 16 * _GAP_VALUES:
                step = max(2 * FEW_PROBLEMS, _GAP_VALUES // (self.design.count * (width + 1)))
                for places in (gappy[start : start + step] for start in range(0, len(gappy), step)):
                    arrays.put_many(places, *shared.with_gaps(places))
        return arrays.completed(self.fit)


class _SharedDesign:
    def __init__(self, design: Design, values: Array) -> None:
        self.schema, self.values = design.schema, values
        self.block: Block = design.joined()
        self.rows = slice(None) if design.count == design.counts.given else design.positions()
        self.roots = np.ones(design.count) if self.block.weights is None else np.sqrt(self.block.weights)
        self.weight, self.centred = design.moments.weight, self.schema.layout.constant is not None
        factor = design.factorise()
        self.basis = self.block.x.times(factor.root) * self.roots
        self.ones = self.basis @ self.roots
        self.geometry = Estimates.of(
            self.schema.names, self.schema.basis, factor, np.zeros(len(factor.root)), Covariance(1, 1)
        )
        few = values.shape[1] <= FEW_PROBLEMS
        self.limit = GRAM_GROWTH if few else REFINED_GROWTH
        # Columns that add up to a constant unannounced change R², and are rare: a single fit finds them.
        hidden_constant = not self.centred and self.ones @ self.ones > NEARLY_ALL * self.weight
        self.trusted = not hidden_constant and not (few and factor.growth > GRAM_GROWTH)

    def _targets(self, chosen: Any) -> tuple[Array, Array]:
        """Each response less the offset and a shift, and the shifts."""
        y = self.values[:, chosen][self.rows]
        y = y if self.block.offset is None else y - self.block.offset[:, None]
        shifts = np.nan_to_num(np.fmin.reduce(y[:3]), posinf=0, neginf=0) if self.centred else np.zeros(y.shape[1])
        return y - shifts, shifts

    @np.errstate(all="ignore")
    def complete(self, span: slice) -> Solved:
        """A response with a gap gets NaN."""
        basis, geometry, (y, shifts) = self.basis, self.geometry, self._targets(span)
        y = y if self.block.weights is None else y * self.roots[:, None]
        effects, total = np.dot(basis, y), np.einsum("ij,ij->j", y, y)
        left = total - np.einsum("ij,ij->j", effects, effects)
        if (close := np.flatnonzero(left * GRAM_GROWTH**2 < total)).size:
            residuals = y[:, close] - basis.T @ effects[:, close]
            effects[:, close] += (further := basis @ residuals)
            left[close] = np.square(residuals).sum(axis=0) - np.square(further).sum(axis=0)
        coef = geometry.user.root @ effects
        if (constant := self.schema.layout.constant) is not None:
            level = self.schema.basis.to_user(constant)
            coef += np.outer(level - geometry.user.null @ level[geometry.aliased], shifts)
            effects -= np.outer(self.ones, self.ones @ effects / self.weight)
        explained = row_norms(effects.T) * (len(basis) > self.centred)
        noise = EPS * (np.abs(shifts) * math.sqrt(self.weight) + 2 * np.sqrt(total))
        accurate = (
            (left * self.limit**2 >= total)
            & (left > noise**2)
            & (total > SAFE_LENGTHS[0] ** 2)
            & (total < SAFE_LENGTHS[1] ** 2)
        )
        shared = geometry.user.spreads[:, None], geometry.estimable[:, None], np.array(len(basis))
        coef = geometry.without_aliased(coef.T).T
        return Solved(coef, *shared, np.sqrt(np.abs(left)), explained, noise, accurate & self.trusted)

    @cached_property
    def _products(self) -> Array:
        return row_products(self.block.x.dense())

    @np.errstate(all="ignore")
    def with_gaps(self, places: Array) -> tuple[Solved, Array]:
        """Each response has its own rows, and so its own Gram matrix. Also gives their `row_counts`."""
        z, (y, shifts) = self.block.x.dense(), self._targets(places)
        width, present = len(z), ~np.isnan(y)
        y, weights = np.where(present, y, 0), present * np.square(self.roots)[:, None]
        weighted, grams = y * weights, np.empty((width + 1, width + 1, len(places)))
        grams[:width, :width] = symmetric(self._products @ weights, width)
        grams[:width, width] = grams[width, :width] = z @ weighted
        grams[width, width] = np.einsum("ij,ij->j", y, weighted)
        totals = np.vstack([z @ weights, weighted.sum(axis=0), weights.sum(axis=0)])

        def again(chosen: Array, mix: Array) -> Array:
            columns = mix[:width].T @ z
            columns[:, width] += y[:, chosen].T
            return np.asarray((columns * weights[:, chosen].T[:, None]) @ columns.mT).T

        counts = row_counts(self.block) @ present
        return solve_many(Problems(self.schema, grams, totals, counts[0], shifts), again), counts
