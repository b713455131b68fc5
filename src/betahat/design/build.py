"""From a model's arguments to its design: plan the formula, make its reader, and pass over the rows once."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import numpy as np

from betahat.data.columns import Chunk, Dates
from betahat.data.source import Source
from betahat.data.table import Table
from betahat.design.centring import choose_centring
from betahat.design.cross_products import make_design
from betahat.design.design import Design
from betahat.design.parts import evaluate_grouping, grouping_column
from betahat.design.planning import formula_and_source, make_plan
from betahat.design.reader import Reader
from betahat.design.structure import structure_of
from betahat.design.variables import evaluate_factor, factor_column
from betahat.errors import FormulaError
from betahat.formula.evaluate import Evaluator, State
from betahat.formula.learning import learn
from betahat.formula.parts import parse_formula
from betahat.formula.plan import Plan, names_used

Prepared = TypeVar("Prepared", bound=Design)


def make_reader(
    plan: Plan,
    source: Source,
    sample: Chunk,
    weights: Any = None,
    freq: Any = None,
    required: Sequence[str] = (),
    state: State | None = None,
) -> tuple[Reader, Source]:
    """The reader of a plan, and the source with the per-row options and computed factors attached.

    Parameters
    ----------
    sample
        Some rows, from which the centres are chosen.
    weights, freq, required
        As for `build_design`.
    state
        The constants of the formula's transforms, where they are known. Otherwise passes over the source learn them.
    """
    if weights is not None:
        source, weights = source.with_option("weights", weights)
    if freq is not None:
        source, freq = source.with_option("freq", freq)
    structure = structure_of(plan)
    required = list(dict.fromkeys([*required, *filter(source.holds, plan.part_names)]))
    state = learn(plan.transforms, source) if state is None else state
    whole = source.chunk(list(sample.columns)) if isinstance(source, Table) and source.size > sample.size else sample
    centring = choose_centring(structure, state, sample, whole)
    groupings = [node.value for grouping in plan.groupings for node in grouping.factors if node.kind == "name"]
    dates = tuple(name for name in groupings if isinstance(sample.columns.get(name), Dates))
    reader = Reader(structure, state, centring, weights, freq, tuple(required), date_groupings=dates)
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
    keep_references: bool = False,
) -> Design:
    """The design of a model's call. A row with a gap in any part of the formula is left out of all.

    Parameters
    ----------
    formula, data
        A formula's text and its data, or the arrays `y` and `X`.
    weights, freq
        Each a column's name or an array.
    intercept
        False removes the intercept.
    response
        "numbers", "any" where a factor or two columns may be the response, or "none" to ignore it.
    required
        Further columns in which a gap leaves the row out.
    load
        Whether to hold the columns in memory, for a model that needs all its rows at once.
    parts
        What the model takes beside the fixed part, among "absorbed", "random" and "instruments".
    keep_references
        Whether a redundant reference level keeps its columns, as it must where submodels are made of them.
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
    design = make_design(*make_reader(plan, source, sample, weights, freq, required))
    return design if plan.absorbed or keep_references else without_redundant_references(design, lambda same: same)


def without_redundant_references(design: Design, prepare: Callable[[Design], Prepared]) -> Prepared:
    """The design, `prepare`d, without the columns of a level named by `ref=` where the other columns span them.

    In `C(period, ref=5):treat` every period has a column. If one of them is redundant, it should be the fifth's and
    not the last's, which the rank rule would choose. `prepare` does what else decides the rank: it absorbs effects.
    """
    prepared = prepare(design)
    for reference in design.plan.references_with_columns():
        if (rank := prepared.factorise().rank) == prepared.schema.layout.width:
            break
        trial = without_reference(design, reference)
        if (prepared_trial := prepare(trial)).factorise().rank == rank:
            design, prepared = trial, prepared_trial
    return prepared


def without_reference(design: Design, reference: tuple[int, int]) -> Design:
    """The design on the same rows, without the columns of one of the plan's `references_with_columns`."""
    reader, source, plan = design.schema.reader, design.source, design.plan.without_reference(reference)
    sample = source.sample(list(filter(source.holds, names_used(plan.formula, plan.dot, plan.response_kind))))
    return make_design(*make_reader(plan, source, sample, reader.weights, reader.freq, reader.required, reader.state))


def rebuild_design(design: Design, formula: str) -> Design:
    """Another formula on the same rows, with the same weights and the constants already learnt."""
    reader, source = design.schema.reader, design.source
    plan, sample = make_plan(parse_formula(formula), source, "numbers", parts=design.plan.formula.parts)
    required = [name for name in reader.columns_used(source.names) if name in design.counts.missing]
    if required and design.plan.has_choices:
        # Some gaps in these columns left their rows in, so the rows themselves are marked.
        marks = np.full(design.counts.given, np.nan)
        marks[design.positions()] = 0
        source, name = source.with_option("other terms", marks)
        required = [name]
    rebuilt = make_design(*make_reader(plan, source, sample, reader.weights, reader.freq, required, reader.state))
    return rebuilt if plan.absorbed else without_redundant_references(rebuilt, lambda same: same)
