"""Least squares for each of many groups or responses, in one call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from betahat.arrays import EPS, Array, row_norms
from betahat.data.columns import Categories, as_categories, is_missing
from betahat.data.levels import in_model_order
from betahat.data.matrix import response_matrix
from betahat.data.source import per_row_options
from betahat.data.table import Table
from betahat.data.threads import in_threads
from betahat.design.build import formula_and_source, make_plan, make_reader, survey_design
from betahat.design.design import Design
from betahat.design.reader import Reader, choose_centring
from betahat.errors import BetahatError, DataError
from betahat.formula.evaluate import Evaluator, column_nodes, learn
from betahat.formula.plan import Plan
from betahat.formula.syntax import quote
from betahat.formula.terms import Formula, parse_formula
from betahat.inference.covariance import Covariance
from betahat.inference.estimates import Estimates
from betahat.linalg.batched import row_products, symmetric
from betahat.linalg.grouping import grouped_grams, grouped_sums, sort_by_code
from betahat.linalg.rows import Block
from betahat.models.collection import Batch, Fits
from betahat.models.linear_fit import LinearFit
from betahat.models.lm import fit_design, has_several_responses
from betahat.solvers.many import FEW_PROBLEMS, GRAM_GROWTH, REFINED_GROWTH, Solved, solve_many

_GROUP = "<group>"
_GRAM_VALUES = 2**24
_MOST_COLUMNS = 60


@dataclass(frozen=True)
class Options:
    weights: Any
    freq: Any
    restrict: Any
    not_in_dot: tuple[str, ...] = ()


def _suits_batch(design: Design, count: int, options: Options) -> bool:
    width = len(design.schema.names)
    return (
        options.restrict is None
        and 0 < width <= _MOST_COLUMNS
        and count > 4
        and count * (width + 1) ** 2 <= 4 * _GRAM_VALUES
    )


def _completed(batch: Batch, fit: Any) -> Batch:
    """Fit singly whatever the batch could not vouch for."""
    for place in np.flatnonzero(~batch.solved.sound).tolist():
        try:
            batch.put(place, fit(place))
        except BetahatError as error:
            batch.fail(place, str(error))
    return batch


def group_codes(table: Table, names: Sequence[str]) -> tuple[Categories, Any]:
    """Each row's group, and the groups' keys as a pandas index."""
    import pandas as pd

    factors = [in_model_order(as_categories(table.column(name))) for name in names]
    labels = [name.strip("<>") for name in names]
    if len(factors) == 1:
        return factors[0], pd.Index(factors[0].levels, name=labels[0])
    present, cells = np.all([factor.codes >= 0 for factor in factors], axis=0), factors[0]
    for factor in factors[1:]:
        cells = as_categories(np.where(present, cells.codes * float(len(factor.levels)) + factor.codes, np.nan))
    example = np.empty(len(cells.levels), np.intp)
    example[cells.codes[present]] = np.flatnonzero(present)
    return cells, pd.MultiIndex([f.levels for f in factors], [f.codes[example] for f in factors], names=labels)


class Groups:
    """All groups share the columns, and so the levels and the constants of transforms, of the whole table."""

    def __init__(self, formula: Formula, table: Table, groups: Categories, options: Options) -> None:
        self.groups, self.options = groups, options
        plan, sample = make_plan(formula, table, "numbers", options.not_in_dot)
        required = [_GROUP] if groups.codes.min(initial=0) < 0 else []
        self.reader, source = make_reader(
            plan, table.attach(_GROUP, groups), sample, options.weights, options.freq, required
        )
        self.table = source.load(())
        try:
            self.design = survey_design(self.reader, self.table)
        except DataError:
            # Groups with a bad value are set aside here; fitted singly, each then gives its own reason.
            bad = groups.codes[self.reader.bad_rows(self.table.chunk(self.reader.columns_read(self.table)))]
            if not len(bad):
                raise
            usable = Categories(np.where(np.isin(groups.codes, bad), -1, groups.codes), groups.levels)
            self.design = survey_design(replace(self.reader, required=(_GROUP,)), self.table.attach(_GROUP, usable))

    @cached_property
    def _sorted(self) -> tuple[Array, Array]:
        codes, count = self.groups.codes + 1, len(self.groups.levels) + 1
        return sort_by_code(codes, count), np.cumsum(np.bincount(codes, minlength=count))

    def fit(self, place: int) -> LinearFit:
        order, ends = self._sorted
        rows = self.table.take(order[ends[place] : ends[place + 1]])
        reader: Reader = replace(self.reader, required=())
        reader = replace(
            reader, centring=choose_centring(reader.structure, reader.state, rows.sample(reader.columns_read(rows)))
        )
        return fit_design(survey_design(reader, rows, self.design.schema.levels), self.options.restrict)

    def solve(self) -> Batch:
        design, count = self.design, len(self.groups.levels)
        schema, batch = (
            design.schema,
            Batch.blank(design.schema.names, count, design.schema.layout.constant is not None),
        )
        if not _suits_batch(design, count, self.options):
            return _completed(batch, self.fit)
        plain, intercept = schema.reader.weights is None and schema.reader.freq is None, design.plan.intercept

        def columns(block: Block) -> tuple[Array, Array]:
            codes = block.extra[_GROUP]
            assert isinstance(codes, Categories)
            return codes.codes.astype(np.intp, copy=False), np.vstack([block.x.dense(), block.target])

        def rooted(block: Block, values: Array) -> Array:
            return values if block.weights is None else values * np.sqrt(block.weights)

        def sums(block: Block) -> tuple[Array, Array | None, Array | None]:
            codes, values = columns(block)
            totals = (
                None
                if intercept
                else grouped_sums(codes, count, np.vstack([values, np.ones(block.size)]), block.weights)
            )
            counts = None
            if not plain or not intercept:
                copies, own = np.ones(block.size) if block.freq is None else block.freq, block.weights_per_copy()
                counts = grouped_sums(
                    codes, count, [np.ones(block.size), copies, copies * np.log(1.0 if own is None else own)]
                )
            return grouped_grams(codes, count, rooted(block, values)), totals, counts

        def again(chosen: Array, mix: Array) -> Array:
            places = np.full(count, -1)
            places[chosen] = np.arange(len(chosen))

            def products(block: Block) -> Array:
                codes, values = columns(block)
                rows = np.flatnonzero(places[codes] >= 0)
                codes, values = places[codes[rows]], rooted(block, values).take(rows, axis=1)
                for j in reversed(range(1, len(values))):
                    values[j] += np.einsum("in,in->n", mix[:j, j].take(codes, axis=1), values[:j])
                return grouped_grams(codes, len(chosen), values)

            return design.reduce(products, extra=[_GROUP], least=4 * count, dense=True)

        grams, totals, counts = design.reduce(sums, extra=[_GROUP], least=4 * count, dense=True)
        rows, nobs, batch.log_weights = (grams[0, 0], grams[0, 0], np.zeros(count)) if counts is None else counts
        totals = np.vstack([grams[0], grams[0, 0]]) if totals is None else totals
        with np.errstate(all="ignore"):
            batch.solved = solve_many(
                schema, grams, totals, rows, np.full(count, schema.reader.centring.targets[0]), again
            )
        batch.nobs, batch.solved.sound = nobs.round().astype(np.int64), batch.solved.sound & (rows > 0)
        return _completed(batch, self.fit)


class Responses:
    """`values` has a column for each response, and `right` is the right side of the formula."""

    def __init__(self, right: str, table: Table, values: Array, labels: Sequence[str], options: Options) -> None:
        self.right, self.table, self.values, self.labels, self.options = right, table, values, labels, options

    def _design(self, left: str, table: Table, response: str) -> Design:
        plan, sample = make_plan(parse_formula(f"{left} ~ {self.right}"), table, response, self.options.not_in_dot)
        return survey_design(*make_reader(plan, table, sample, self.options.weights, self.options.freq))

    @cached_property
    def design(self) -> Design:
        return self._design("", self.table, "none")

    def problem(self, place: int) -> tuple[Formula, Table]:
        name = self.labels[place]
        while name in self.design.plan.predictor_names:
            name += "_"
        table = self.table.joined(Table.of({name: self.values[:, place]}, self.table.size), [name])
        return parse_formula(self.design.plan.formula_text(response=quote(name))), table

    def fit(self, place: int) -> LinearFit:
        formula, table = self.problem(place)
        plan, sample = make_plan(formula, table, "numbers")
        reader, source = make_reader(
            plan, table, sample, self.options.weights, self.options.freq, state=self.design.schema.reader.state
        )
        return fit_design(survey_design(reader, source, self.design.schema.levels), self.options.restrict)

    def solve(self) -> Batch:
        design, count = self.design, len(self.labels)
        schema, counts = design.schema, design.counts
        batch = Batch.blank(schema.names, count, schema.layout.constant is not None)
        if (
            self.options.restrict is not None
            or count <= 4
            or (schema.layout.constant is None and count <= FEW_PROBLEMS)
        ):
            return _completed(batch, self.fit)
        block, factor = design.joined(), design.factorise()
        rows = slice(None) if design.count == counts.given else design.positions()
        roots = np.ones(block.size) if block.weights is None else np.sqrt(block.weights)
        basis = block.x.times(factor.root) * roots
        geometry = Estimates.of(schema.names, schema.basis, factor, np.zeros(len(schema.names)), Covariance(1, 1))
        ones, limit = basis @ roots, GRAM_GROWTH if count <= FEW_PROBLEMS else REFINED_GROWTH
        constant = ones / math.sqrt(ones @ ones) if batch.centred.all() else 0 * ones
        trusted = (factor.growth <= limit or count > FEW_PROBLEMS) and (
            constant.any() or ones @ ones < (1 - 1e-6) * (roots @ roots)
        )

        def targets(span: Any) -> tuple[Array, Array]:
            y = self.values[:, span][rows]
            y = y if block.offset is None else y - block.offset[:, None]
            shifts = (
                np.nan_to_num(np.fmin.reduce(y[:3]), posinf=0, neginf=0) if constant.any() else np.zeros(y.shape[1])
            )
            return y - shifts, shifts

        def complete(span: slice) -> None:
            with np.errstate(all="ignore"):
                y, shifts = targets(span)
                y = y if block.weights is None else y * roots[:, None]
                effects, total = np.dot(basis, y), np.einsum("ij,ij->j", y, y)
                left = total - np.einsum("ij,ij->j", effects, effects)
                if (close := np.flatnonzero(left * GRAM_GROWTH**2 < total)).size:
                    residuals = y[:, close] - basis.T @ effects[:, close]
                    effects[:, close] += (further := basis @ residuals)
                    left[close] = np.maximum(np.square(residuals).sum(axis=0) - np.square(further).sum(axis=0), 0)
                coef = geometry.without_aliased((geometry.user.root @ (effects + np.outer(ones, shifts))).T).T
                explained = row_norms((effects - np.outer(constant, constant @ effects)).T) * (
                    factor.rank > constant.any()
                )
                noise = EPS * (np.abs(shifts) * math.sqrt(roots @ roots) + 2 * np.sqrt(total))
                sound = trusted & (left * limit**2 >= total) & (total > 1e-280) & (total < 1e280) & (left > noise**2)
            shared = geometry.user.spreads[:, None], geometry.estimable[:, None], np.array(factor.rank)
            batch.solved.put(span, Solved(coef, *shared, np.sqrt(np.abs(left)), explained, noise, sound))

        step = max(1, 2**17 // block.size)
        in_threads(complete, [slice(i, i + step) for i in range(0, count, step)])
        batch.nobs[:], batch.log_weights[:] = counts.nobs, counts.log_weights
        gappy = np.flatnonzero(np.isnan(batch.solved.residual_norm))
        if _suits_batch(design, len(gappy), self.options) and block.size * len(schema.names) ** 2 <= 4 * _GRAM_VALUES:
            step = max(2 * FEW_PROBLEMS, _GRAM_VALUES // 4 // (block.size * (len(schema.names) + 1)))
            for places in (gappy[i : i + step] for i in range(0, len(gappy), step)):
                self._with_gaps(batch, places, block, *targets(places))
        return _completed(batch, self.fit)

    def _with_gaps(self, batch: Batch, places: Array, block: Block, y: Array, shifts: Array) -> None:
        """Each response has its own rows, and so its own Gram matrix."""
        z, present = block.x.dense(), ~np.isnan(y)
        y, weights = np.where(present, y, 0), present * block.weighted(np.ones(block.size))[:, None]
        width, weighted = len(z), y * weights
        grams = np.empty((width + 1, width + 1, len(places)))

        def again(chosen: Array, mix: Array) -> Array:
            columns = np.einsum("ijb,in->bjn", mix[:width], z, optimize=True)
            columns[:, width] += y[:, chosen].T
            return np.moveaxis((columns * weights[:, chosen].T[:, None]) @ columns.mT, 0, -1)

        with np.errstate(all="ignore"):
            grams[:width, :width] = symmetric(row_products(z) @ weights, width)
            grams[:width, width] = grams[width, :width] = z @ weighted
            grams[width, width] = np.einsum("ij,ij->j", y, weighted)
            totals = np.vstack([z @ weights, weighted.sum(axis=0), weights.sum(axis=0)])
            solved = solve_many(self.design.schema, grams, totals, present.sum(axis=0), shifts, again)
        solved.sound &= present.any(axis=0)
        batch.solved.put(places, solved)
        copies, own = np.ones(block.size) if block.freq is None else block.freq, block.weights_per_copy()
        batch.nobs[places], batch.log_weights[places] = (
            copies @ present,
            (copies * np.log(1.0 if own is None else own)) @ present,
        )


@dataclass(frozen=True)
class _GroupsOfResponses:
    parts: list[Groups]

    def fit(self, place: int) -> LinearFit:
        part, group = divmod(place, len(self.parts[0].groups.levels))
        return self.parts[part].fit(group)


def fit_many(given: Any, data: Any, weights: Any, freq: Any, restrict: Any, by: Any, intercept: bool) -> Fits:
    """`lm` with `by`, or with several responses. The columns used are loaded into memory."""
    import pandas as pd

    ways = [] if by is None else per_row_options(by)
    several, is_text = has_several_responses(given), isinstance(given, str)
    # A matrix of responses stays a matrix: the formula gets one of its columns as a stand-in.
    values, labels = response_matrix(given) if several and not is_text else (np.empty(0), [])
    formula, source = formula_and_source(values[:, 0] if labels else given, data, intercept, (weights, freq, *ways))
    named = [option for option in (weights, freq, *ways) if isinstance(option, str) and source.holds(option)]
    plan, sample = make_plan(formula, source, "numbers", [way for way in ways if isinstance(way, str)])
    table, names = source.load([*sample.columns, *named]), []
    for number, way in enumerate(ways):
        source, name = table.with_option("by" if len(ways) == 1 else f"by {number + 1}", way)
        table, names = source.load(()), [*names, name]
    options = Options(weights, freq, restrict, (*names, *plan.response_names))
    title = f"Linear models: {'Y ~ ' + formula.right_text if labels else formula.text}"
    if ways:
        groups, keys = group_codes(table, names)
    if not several:
        grouped = Groups(formula, table, groups, options)
        return Fits(keys, grouped.fit, title, grouped.solve())
    if is_text:
        values, labels = _evaluated_responses(plan, table), [node.label for node in plan.responses]
    if len(set(labels)) < len(labels):
        raise DataError("Two responses have the same name. Give each once.")
    responses = Responses(formula.right_text, table, values, labels, options)
    if not ways:
        return Fits(pd.Index(labels, name="response"), responses.fit, title, responses.solve())
    both = _GroupsOfResponses([Groups(*responses.problem(place), groups, options) for place in range(len(labels))])
    pairs = [(label, *(key if len(ways) > 1 else [key])) for label in labels for key in keys]
    batch = Batch.joined([part.solve() for part in both.parts])
    return Fits(pd.MultiIndex.from_tuples(pairs, names=["response", *keys.names]), both.fit, title, batch)


def _evaluated_responses(plan: Plan, table: Table) -> Array:
    """A column for each. A value that is undefined, not missing, is made infinite, so that its fit says so."""
    columns = table.chunk([name for name in plan.response_names if table.holds(name)]).columns
    evaluator, values = Evaluator(columns, learn(plan.transforms, table)), np.empty((len(plan.responses), table.size))
    for row, node in zip(values, plan.responses, strict=True):
        with np.errstate(all="ignore"):
            row[:] = evaluator.number(node)
        if node.kind != "name":
            gaps = [is_missing(columns[name.value]) for name in column_nodes(node) if name.value in columns]
            row[np.isnan(row) & ~np.any(gaps, axis=0)] = np.inf
    return values.T
