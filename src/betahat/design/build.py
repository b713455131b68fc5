"""From a model's arguments to its design, in one pass over the rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import numpy as np

from betahat.arrays import MAX_COLUMNS, Array, places_in
from betahat.data.columns import Categories, Chunk, Level, is_labelled, reads_as_number
from betahat.data.matrix import response_and_matrix
from betahat.data.opening import open_source
from betahat.data.source import Source
from betahat.data.table import Table
from betahat.design.centring import choose_centring
from betahat.design.design import Design
from betahat.design.first_pass import Survey
from betahat.design.parts import Parts, evaluate_grouping, grouping_column, raw_reader
from betahat.design.reader import Reader, overflow_error
from betahat.design.schema import Schema, block_rows, fits_densely
from betahat.design.structure import structure_of
from betahat.design.variables import evaluate_factor, factor_column
from betahat.errors import DataError, FormulaError, listing, suggestion, warn
from betahat.formula.evaluate import Evaluator, State
from betahat.formula.learning import learn, with_lags
from betahat.formula.names import CONSTANTS, FACTOR_CALLS, lag_calls, named_columns, series_arguments
from betahat.formula.parts import Formula, parse_formula, random_nodes, refusal
from betahat.formula.plan import Plan, names_used, parts_of, plan_of
from betahat.formula.syntax import quote
from betahat.formula.terms import MAX_LEVELS
from betahat.linalg.bordered import Symmetric
from betahat.linalg.least_squares import Moments
from betahat.linalg.panels import symmetric_form, take_columns
from betahat.linalg.products import cross_product

_MOST_SUMS_PER_ROW = 400
_LONG_TABLE = 500_000

Prepared = TypeVar("Prepared", bound=Design)


def check_argument_order(data: Any) -> None:
    if isinstance(data, str) and "~" in data:
        raise FormulaError(f"The formula comes first, and the data second, as in lm({data!r}, data).")


def formula_and_source(
    formula: Any, data: Any, intercept: bool = True, options: Sequence[Any] = (), response: str = "numbers"
) -> tuple[Formula, Source]:
    """Read either `(formula, data)` or `(y, X)`. Those `options` that are text name further columns."""
    if not isinstance(formula, str):
        check_argument_order(data)
        table, responses, predictors, has_constant = response_and_matrix(formula, data)
        left = quote(responses[0]) if len(responses) == 1 else f"cbind({', '.join(map(quote, responses))})"
        first = "1" if intercept and not has_constant else "0"
        return parse_formula(f"{left} ~ {' + '.join([first, *map(quote, predictors)])}"), table
    parsed = parse_formula(formula)
    if parsed.left is None and response != "none":
        raise FormulaError(f"The formula {formula!r} has no response. Name one before '~', as in 'y ~ x'.")
    if not intercept:
        parsed = parsed.without_intercept()
    names = parsed.names if response != "none" else [node.value for node in parsed.predictor_nodes]
    wanted = [name for name in names if name not in CONSTANTS]
    source = open_source(data, [*wanted, *(option for option in options if isinstance(option, str))])
    if lags := lag_calls([None if response == "none" else parsed.left, parsed.right, *parsed.further_nodes]):
        _check_columns(parsed, source, response)
        _expect_numbers(parsed, source, source.names if parsed.has_dot else wanted)
        source = with_lags(lags, source)
    return parsed, source


def _check_columns(formula: Formula, source: Source, response: str) -> None:
    available = set(source.names)
    for node in formula.predictor_nodes if response == "none" else formula.response_nodes + formula.predictor_nodes:
        if node.value not in available and node.value not in CONSTANTS:
            raise node.error(f"The data have no column {node.value!r}. {suggestion(node.value, source.names)}")


def _group_names(formula: Formula) -> set[str]:
    """The columns that name the groups of absorbed and random terms."""
    groups = [node for term in formula.absorbed for node in term.grouping.factors]
    groups += [node.args[-1] for node in random_nodes(formula.right)]
    return {name.value for node in groups for name in named_columns(node)}


def _expect_numbers(formula: Formula, source: Source, used: Sequence[str]) -> None:
    """In a file without types, a stray word among numbers is an error unless the column is a factor anyway."""
    if not source.paths:
        return
    sides = [side for side in (formula.left, formula.right, *formula.further_nodes) if side is not None]
    calls = [node for side in sides for node in side.walk()]
    factors = [first for node in calls if node.calls(*FACTOR_CALLS, "i") for first in node.args[:1]]
    factors += [argument for node in calls if node.calls("interaction") for argument in node.args]
    factors += [group for call in lag_calls(sides) for group in series_arguments(call)[1]]
    source.expect(strict=set(used) - {node.value for node in factors if node.kind == "name"} - _group_names(formula))


def make_plan(
    formula: Formula, source: Source, response: str, not_in_dot: Sequence[str] = (), parts: Collection[str] = ()
) -> tuple[Plan, Chunk]:
    """The plan for this source's kinds of column, and the sample of rows that showed them.

    A formula with further `parts` than those named is refused.
    """
    for part in parts_of(formula):
        if part not in parts:
            raise refusal(formula, part)
    _check_columns(formula, source, response)
    group_names = _group_names(formula)
    dot: tuple[str, ...] = ()
    if formula.has_dot:
        further = (name.value for node in formula.further_nodes for name in named_columns(node))
        taken = {*not_in_dot, *group_names, *further, *(node.value for node in formula.response_nodes)}
        dot = tuple(name for name in source.names if name not in taken)
    available = {
        *source.names,
        *(call.label for call in lag_calls([formula.left, formula.right, *formula.further_nodes])),
    }
    used = [name for name in names_used(formula, dot, response) if name in available]
    _expect_numbers(formula, source, used)
    if isinstance(source, Table) and not source.paths and source.size > _LONG_TABLE:
        _refuse_identifiers(formula, dot, response, source, [name for name in used if name not in group_names])
    sample = source.sample(used)
    categorical = frozenset(name for name, column in sample.columns.items() if isinstance(column, Categories))
    plan = plan_of(formula, dot, categorical, response, frozenset(), formula.instruments is not None)
    # A labelled scale that enters a calculation is its numbers throughout, as in x + I(x^2).
    wrapped = (node.args[0] for node in formula.right.walk() if node.calls("I") and node.args)
    nodes = [*(base.node for base in plan.bases), *(node for node in wrapped if node.kind == "name")]
    calculated = categorical.intersection(name.value for node in nodes for name in named_columns(node))
    if scales := {name for name in calculated if is_labelled(sample.columns[name])}:
        plan = plan_of(formula, dot, categorical - scales, response, frozenset(), formula.instruments is not None)
    return plan, sample


def _refuse_identifiers(formula: Formula, dot: tuple[str, ...], response: str, table: Table, used: list[str]) -> None:
    """Coding millions of distinct words takes seconds, and the first rows show already that it is in vain."""
    for count in (2 * MAX_COLUMNS, MAX_LEVELS + MAX_COLUMNS):
        if count >= table.size or (head := table.head(count)) is None or not all(name in head.names for name in used):
            return
        try:
            factors = {name: column for name in used if isinstance(column := head.column(name), Categories)}
        except (DataError, TypeError):  # the whole table will tell
            return
        if all(len(column.levels) <= count / 2 for column in factors.values()):
            return
        plan = plan_of(formula, dot, frozenset(factors), response)
        known = [factors.get(spec.values.value) if spec.values.kind == "name" else None for spec in plan.factors]
        plan.check_size([2 if column is None else len(column.levels) for column in known], "at least ", table.size)


def make_reader(
    plan: Plan,
    source: Source,
    sample: Chunk,
    weights: Any = None,
    freq: Any = None,
    required: Sequence[str] = (),
    state: State | None = None,
) -> tuple[Reader, Source]:
    """The reader of a plan, and the source with the per-row options and computed factors attached."""
    if weights is not None:
        source, weights = source.with_option("weights", weights)
    if freq is not None:
        source, freq = source.with_option("freq", freq)
    structure = structure_of(plan)
    required = list(dict.fromkeys([*required, *filter(source.holds, plan.part_names)]))
    state = learn(plan.transforms, source) if state is None else state
    whole = source.chunk(list(sample.columns)) if isinstance(source, Table) and source.size > sample.size else sample
    reader = Reader(structure, state, choose_centring(structure, state, sample, whole), weights, freq, tuple(required))
    if isinstance(source, Table):
        for spec in reader.factor_specs:
            if spec.values.kind != "name" or spec.values.value not in plan.categorical:
                with np.errstate(all="ignore"):
                    factor = evaluate_factor(spec, Evaluator(whole.columns, state))
                source = source.attach(factor_column(spec), factor)
        for grouping in plan.groupings:
            source = source.attach(grouping_column(grouping), evaluate_grouping(grouping, whole.columns, state))
    return reader, source


def build_design(
    formula: Any,
    data: Any,
    *,
    weights: Any = None,
    freq: Any = None,
    intercept: bool = True,
    response: str = "numbers",
    required: Sequence[str] = (),
    load: bool = False,
    parts: Collection[str] = (),
) -> Design:
    """The design of `(formula, data)` or `(y, X)`. A row with a gap in a `required` column is left out too.

    `load` suits a model that needs all its rows at once. `parts` names what the model takes beside the fixed part,
    among "absorbed", "random" and "instruments". A row with a gap in any part is left out of all.
    """
    parsed, source = formula_and_source(formula, data, intercept, (weights, freq, *required), response)
    for name in required:
        source.with_option("the column", name)
    plan, sample = make_plan(parsed, source, response, parts=parts)
    if len(plan.responses) > (2 if response == "any" else 1):
        raise FormulaError(
            "This model takes one response, or binomial cbind(successes, failures). Only lm() takes several."
        )
    if load:
        source = source.load(
            [*sample.columns, *(o for o in (weights, freq, *required) if isinstance(o, str) and source.holds(o))]
        )
    design = survey_design(*make_reader(plan, source, sample, weights, freq, required))
    return design if plan.absorbed else without_redundant_references(design, lambda same: same)


def without_redundant_references(design: Design, prepare: Callable[[Design], Prepared]) -> Prepared:
    """The design, `prepare`d, without the columns of a level named by `ref=` where the other columns span them.

    In `C(period, ref=5):treat` every period has a column. If one of them is redundant, it should be the fifth's and
    not the last's, which the rank rule would choose. `prepare` does what else decides the rank: it absorbs effects.
    """
    prepared = prepare(design)
    for reference in design.plan.references_with_columns():
        if (rank := prepared.factorise().rank) == prepared.schema.layout.width:
            break
        reader, source = design.schema.reader, design.source
        plan = design.plan.without_reference(reference)
        sample = source.sample(list(filter(source.holds, names_used(plan.formula, plan.dot, plan.response_kind))))
        trial = survey_design(
            *make_reader(plan, source, sample, reader.weights, reader.freq, reader.required, reader.state)
        )
        if (prepared_trial := prepare(trial)).factorise().rank == rank:
            design, prepared = trial, prepared_trial
    return prepared


def rebuild_design(design: Design, formula: str) -> Design:
    """Another formula on the same rows, with the same weights and the constants already learnt."""
    reader, source = design.schema.reader, design.source
    plan, sample = make_plan(parse_formula(formula), source, "numbers", parts=parts_of(design.plan.formula))
    required = [name for name in reader.columns_used(source.names) if name in design.counts.missing]
    rebuilt = survey_design(*make_reader(plan, source, sample, reader.weights, reader.freq, required, reader.state))
    return rebuilt if plan.absorbed else without_redundant_references(rebuilt, lambda same: same)


def survey_design(reader: Reader, source: Source, frozen: Sequence[tuple[Level, ...]] | None = None) -> Design:
    """The levels are those that occur, unless they are `frozen`."""
    structure, plan = reader.structure, reader.structure.plan
    products: Symmetric
    names = reader.columns_read(source)
    sizes = [2] * len(plan.factors)
    if isinstance(source, Table):
        chunk = source.chunk(names)
        sizes = [len(evaluate_factor(spec, Evaluator(chunk.columns, reader.state)).levels) for spec in plan.factors]
        width = plan.check_size(sizes, rows=source.size) if sizes else len(plan.pieces)
        if fits_densely(source.size, width) and source.size <= block_rows(structure.height):
            with np.errstate(all="ignore"):
                frame = reader.read(chunk)
                survey = Survey.of(reader, frame, chunk.size, with_tables=False)
                levels, origins = survey.final_levels(reader.factor_specs, frozen)
                schema = Schema(reader, levels)
                codes = [_recoded(f, origin) for f, origin in zip(frame.factors, origins, strict=True)]
                products = cross_product(schema.layout.augmented(frame.values, codes), frame.weights)
            return _design(schema, source, survey, products)
    with_tables = not plan.factors or structure.sums_per_row <= _MOST_SUMS_PER_ROW + 2 * structure.height
    rows = block_rows(structure.height, structure.table_cells(sizes) if with_tables else 0)
    survey = source.reduce(names, lambda chunk: Survey.of_chunk(reader, chunk, with_tables), rows=rows)
    levels, origins = survey.final_levels(reader.factor_specs, frozen)
    plan.check_size([len(own) for own in levels], rows=survey.counts.given)
    schema = Schema(reader, levels)
    if survey.tables is None and schema.layout.width > MAX_COLUMNS:
        survey = source.reduce(names, lambda chunk: Survey.of_chunk(reader, chunk, True), rows=schema.block_rows(True))
        origins = survey.final_levels(reader.factor_specs, levels)[1]
    eliminated = schema.layout.eliminated if schema.prefers_codes(survey.counts.used) else None
    if survey.tables is None:
        products = source.reduce(names, lambda chunk: _dense_products(schema, chunk), rows=schema.block_rows(False))
        products = symmetric_form(products, eliminated)
    elif plan.factors:
        products = survey.tables.relevelled(origins).gram(schema.layout.augmented_coding, eliminated)
    else:
        products = survey.tables.tables[0]
    return _design(schema, source, survey, products)


def _recoded(factor: Categories, origin: Array | None) -> Array:
    return factor.codes if origin is None else places_in(origin, len(factor.levels) + 1).take(factor.codes)


def _dense_products(schema: Schema, chunk: Chunk) -> Array:
    """Where many factors interact, dummy columns are cheaper than a table for every pair of crosses."""
    with np.errstate(all="ignore"):
        frame = schema.reader.read(chunk)
        return cross_product(schema.layout.augmented(frame.values, schema.codes(frame, chunk)), frame.weights)


def _warn_of_stray_words(name: str, levels: tuple[Level, ...]) -> None:
    """A table's text is a factor by definition, but one word can make another library read numbers as text."""
    if isinstance(middle := levels[len(levels) // 2], str) and reads_as_number(middle):
        words = [level for level in levels if not reads_as_number(level)]
        if 0 < 5 * len(words) < len(levels):
            warn(
                f"{name!r} is text, so it is a factor of {len(levels):,} levels, but all except "
                f"{listing(map(repr, words), 3)} are numbers. Convert it, or write C({name}) to mean a factor."
            )


def _design(schema: Schema, source: Source, survey: Survey, products: Symmetric) -> Design:
    layout = schema.layout
    target = len(products) - 1 if len(schema.plan.responses) == 1 else None
    moments = Moments.of(products, layout.width, layout.unit, target)
    if (count := len(schema.plan.responses)) > 1:
        moments.several_targets = take_columns(products, np.arange(len(products) - count, len(products)))
    if not math.isfinite(sum(moments.gram.diagonal().tolist())):
        raise overflow_error()
    for spec, levels in zip(schema.plan.factors, schema.levels, strict=False):
        if len(levels) >= 10 and spec.label == spec.values.value and not source.paths:
            _warn_of_stray_words(spec.label, levels)
    levels_of_effects = [_effect_levels(effects, schema.reader, source) for effects in schema.plan.random_plans]
    parts = Parts(schema.plan, schema.reader.state, levels_of_effects)
    return Design(schema, source, survey.counts, moments, survey.checksum, parts)


def _effect_levels(effects: Plan, fixed: Reader, source: Source) -> list[tuple[Level, ...]]:
    """The levels of the factors before a random term's bar, on the rows used. This takes a pass if there are any."""
    if not effects.factors:
        return []
    reader = raw_reader(effects, fixed.state, fixed.columns_used(source.names), fixed.weights)
    survey = source.reduce(reader.columns_read(source), lambda chunk: Survey.of_chunk(reader, chunk, False))
    return survey.final_levels(reader.factor_specs, None)[0]
