"""Least squares within each of many groups, from one or two passes over all the rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from betahat.arrays import Array, places_in
from betahat.data.columns import Categories, as_categories
from betahat.data.levels import in_model_order
from betahat.data.table import Table
from betahat.design.absorbed import absorb
from betahat.design.build import make_reader, without_reference
from betahat.design.centring import choose_centring
from betahat.design.cross_products import make_design
from betahat.design.design import Design
from betahat.design.planning import make_plan
from betahat.errors import DataError
from betahat.formula.parts import Formula
from betahat.linalg.grouping import grouped_grams, grouped_sums, sort_by_code
from betahat.linalg.rows import Block
from betahat.models.absorbed.linear import fit_absorbed
from betahat.models.grouped.fit_arrays import FitArrays, Options, row_counts
from betahat.models.grouped.solver import FEW_PROBLEMS, Problems, solve_many, suits_batch
from betahat.models.linear.fit import LinearFit
from betahat.models.linear.solver import fit_design

_GROUP = "<group>"


def group_codes(table: Table, names: Sequence[str]) -> tuple[Categories, Any]:
    """Each row's group, and the groups' keys as a pandas index."""
    import pandas as pd

    factors = [in_model_order(as_categories(table.column(name))) for name in names]
    labels: Any = [name.strip("<>") for name in names]
    if len(factors) == 1:
        return factors[0], pd.Index(factors[0].levels, name=labels[0])
    present, cells = np.all([factor.codes >= 0 for factor in factors], axis=0), factors[0]
    for factor in factors[1:]:
        cells = as_categories(np.where(present, cells.codes * float(len(factor.levels)) + factor.codes, np.nan))
    example = np.empty(len(cells.levels), np.intp)
    example[cells.codes[present]] = np.flatnonzero(present)
    levels: Any = [factor.levels for factor in factors]
    codes: Any = [factor.codes[example] for factor in factors]
    return cells, pd.MultiIndex(levels, codes, names=labels)


@dataclass(frozen=True)
class _Passes:
    """Sums within groups of the columns [Z y], less each group's own `centres` if given."""

    design: Design
    count: int
    centres: Array | None = None

    def _columns(self, block: Block) -> tuple[Array, Array]:
        group = block.extra[_GROUP]
        assert isinstance(group, Categories)
        codes, values = group.codes.astype(np.intp, copy=False), np.concatenate([block.x.dense(), block.target[None]])
        if self.centres is not None:
            values[1:] -= self.centres[1:].take(codes, axis=1)
        return codes, values

    def _reduce(self, task: Any) -> Any:
        return self.design.reduce(task, extra=[_GROUP], least=6 * self.count, dense=True)

    def sums(self) -> tuple[Array, Array, Array]:
        """The Gram matrices, the weighted totals of [Z y 1], and `row_counts`."""
        intercept, count = self.design.plan.intercept, self.count

        def of_block(block: Block) -> tuple[Array, Array | None, Array | None]:
            codes, values = self._columns(block)
            totals = counts = None
            if not intercept:
                totals = grouped_sums(codes, count, np.vstack([values, np.ones(block.size)]), block.weights)
            if block.weights is not None or not intercept:
                counts = grouped_sums(codes, count, row_counts(block))
            return grouped_grams(codes, count, values, block.weights), totals, counts

        grams, totals, counts = self._reduce(of_block)
        totals = np.concatenate([grams[0], grams[0, :1]]) if totals is None else totals
        return grams, totals, np.array([totals[-1], totals[-1], np.zeros(count)]) if counts is None else counts

    def again(self, chosen: Array, mix: Array) -> Array:
        places = places_in(chosen, self.count)

        def of_block(block: Block) -> Array:
            codes, values = self._columns(block)
            rows = np.flatnonzero(places[codes] >= 0)
            codes, values = places[codes[rows]], values.take(rows, axis=1)
            for j in reversed(range(1, len(values))):
                values[j] += np.einsum("in,in->n", mix[:j, j].take(codes, axis=1), values[:j])
            return grouped_grams(codes, len(chosen), values, None if block.weights is None else block.weights[rows])

        grams: Array = self._reduce(of_block)
        return grams


class Groups:
    """All groups share the columns, and so the levels and the constants of transforms, of the whole table."""

    def __init__(self, formula: Formula, table: Table, groups: Categories, options: Options) -> None:
        self.groups, self.options, self.count = groups, options, len(groups.levels)
        plan, sample = make_plan(formula, table, "numbers", options.not_in_dot, ["absorbed"])
        required = [_GROUP] if np.count_nonzero(groups.codes < 0) else []
        grouped = table.attach(_GROUP, groups)
        reader, source = make_reader(plan, grouped, sample, options.weights, options.freq, required)
        self.table = source.load(())
        try:
            self.design = make_design(reader, self.table)
        except DataError:
            # Groups with a bad value are set aside here; fitted singly, each then gives its own reason.
            bad = groups.codes[reader.bad_rows(self.table.chunk(reader.columns_read(self.table)))]
            if not len(bad):
                raise
            self.design = make_design(reader, self.table.take(np.flatnonzero(~np.isin(groups.codes, bad))))
        for reference in plan.references_with_columns():
            if self._spans_as_much(trial := without_reference(self.design, reference)):
                self.design = trial

    def _spans_as_much(self, trial: Design) -> bool:
        """Whether a design with fewer columns has the same rank in every group, as it has if it does on all rows."""

        def agrees(place: int | None) -> bool:
            pair = (self.design, trial) if place is None else (self._of_group(d, place) for d in (self.design, trial))
            try:
                return len({(absorb(d) if d.plan.absorbed else d).factorise().rank for d in pair}) == 1
            except DataError:
                return True  # such rows give no fit either way

        return agrees(None) or all(map(agrees, range(self.count)))

    @cached_property
    def _sorted(self) -> tuple[Array, Array]:
        codes = self.groups.codes + 1
        return sort_by_code(codes, self.count + 1), np.cumsum(np.bincount(codes, minlength=self.count + 1))

    def _of_group(self, whole: Design, place: int) -> Design:
        (order, ends), reader = self._sorted, whole.schema.reader
        rows = self.table.take(order[ends[place] : ends[place + 1]])
        centring = choose_centring(reader.structure, reader.state, rows.sample(reader.columns_read(rows)))
        required = tuple(name for name in reader.required if name != _GROUP)
        return make_design(replace(reader, centring=centring, required=required), rows, whole.schema.levels)

    def fit(self, place: int) -> LinearFit:
        """One group by the solver of a single fit."""
        design = self._of_group(self.design, place)
        if design.plan.absorbed:
            return fit_absorbed(absorb(design), self.options.restrict)
        return fit_design(design, self.options.restrict)

    def solve(self) -> FitArrays:
        """All groups: together where that is accurate, and else singly."""
        schema = self.design.schema
        if self.options.restrict is not None or not suits_batch(len(schema.names), self.count):
            return FitArrays.blank(schema, self.count).completed(self.fit)
        passes = _Passes(self.design, self.count)
        grams, totals, counts = passes.sums()
        if (centres := self._own_centres(grams)) is not None:
            passes = _Passes(self.design.uncentred(), self.count, centres)
            grams, totals, counts = passes.sums()
        shifts = np.full(self.count, passes.design.schema.reader.centring.targets[0])
        problems = Problems(passes.design.schema, grams, totals, counts[0], shifts, centres)
        solved = solve_many(problems, passes.again)
        return FitArrays.of(schema, solved, counts).completed(self.fit)

    def _own_centres(self, grams: Array) -> Array | None:
        """Each group's means of the raw [Z y], where many groups lie far from the common centre."""
        schema, size, few = self.design.schema, len(grams), FEW_PROBLEMS // 10
        if self.count <= few or not schema.plan.intercept or schema.reader.structure.degree > 1:
            return None
        if any(piece.monomial and piece.factors for piece in schema.plan.pieces):
            return None
        numeric = np.append(~schema.layout.whole, True)
        numeric[: size - 1] &= schema.layout.column_rows != schema.reader.structure.unit
        with np.errstate(all="ignore"):
            means = grams[0] / grams[0, 0]
            distant = (means * grams[0] > 0.99 * grams[range(size), range(size)]) & (grams[0, 0] > 0)
        if np.count_nonzero(distant[numeric].any(axis=0)) <= few:
            return None
        raw = np.vstack([schema.basis.uncentred_columns(means[:-1].T).T, means[-1] + schema.reader.centring.targets[0]])
        return np.asarray(np.nan_to_num(raw) * numeric[:, None])
