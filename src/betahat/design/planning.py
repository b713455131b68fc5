"""From a model's arguments to the plan of its formula, which takes only a sample of the rows."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from betahat.arrays import MAX_COLUMNS
from betahat.data.columns import Categories, Chunk, is_labelled
from betahat.data.matrix import response_and_matrix
from betahat.data.opening import open_source
from betahat.data.source import Source
from betahat.data.table import Table
from betahat.errors import DataError, FormulaError, suggestion
from betahat.formula.learning import with_lags
from betahat.formula.names import CONSTANTS, FACTOR_CALLS, named_columns, series_arguments
from betahat.formula.parts import Formula, parse_formula, refusal
from betahat.formula.plan import Plan, names_used, plan_of
from betahat.formula.syntax import quote
from betahat.formula.terms import MAX_LEVELS

_LONG_TABLE = 500_000  # speed: from so many rows on, a column of identifiers is looked for before it is coded


def check_argument_order(data: Any) -> None:
    """Refuse a call whose formula stands second."""
    if isinstance(data, str) and "~" in data:
        raise FormulaError(f"The formula comes first, and the data second, as in lm({data!r}, data).")


def formula_and_source(
    formula: Any, data: Any, intercept: bool = True, options: Sequence[Any] = (), response: str = "numbers"
) -> tuple[Formula, Source]:
    """The parsed formula and the opened data of a call, with any lags computed.

    Parameters
    ----------
    formula, data
        A formula's text and its data, or the arrays `y` and `X`.
    intercept
        False removes the intercept.
    options
        The call's per-row options, such as its weights. Those that are text name further columns.
    response
        As for `plan_of`.
    """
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
    if lags := parsed.predictor_lags if response == "none" else parsed.lags:
        _check_columns(parsed, source, response)
        _expect_numbers(parsed, source, source.names if parsed.has_dot else wanted)
        source = with_lags(lags, source)
    return parsed, source


def _check_columns(formula: Formula, source: Source, response: str) -> None:
    available = set(source.names)
    for node in formula.predictor_nodes if response == "none" else formula.response_nodes + formula.predictor_nodes:
        if node.value not in available and node.value not in CONSTANTS:
            raise node.error(f"The data have no column {node.value!r}. {suggestion(node.value, source.names)}")


def _expect_numbers(formula: Formula, source: Source, used: Sequence[str]) -> None:
    """In a file without types, a stray word among numbers is an error unless the column is a factor anyway."""
    if not source.paths:
        return
    calls = [node for side in formula.sides for node in side.walk()]
    factors = [first for node in calls if node.calls(*FACTOR_CALLS, "i") for first in node.args[:1]]
    factors += [argument for node in calls if node.calls("interaction") for argument in node.args]
    factors += [group for call in formula.lags for group in series_arguments(call)[1]]
    source.expect(strict=set(used) - {node.value for node in factors if node.kind == "name"} - formula.group_names)


def make_plan(
    formula: Formula, source: Source, response: str, not_in_dot: Sequence[str] = (), parts: Collection[str] = ()
) -> tuple[Plan, Chunk]:
    """The plan for this source's kinds of column, and the sample of rows that showed them.

    Parameters
    ----------
    response
        As for `plan_of`.
    not_in_dot
        Columns that '.' does not stand for.
    parts
        What the model takes beside the fixed part, among "absorbed", "random" and "instruments". Others are refused.
    """
    for part in formula.parts:
        if part not in parts:
            raise refusal(formula, part)
    _check_columns(formula, source, response)
    group_names = formula.group_names
    dot: tuple[str, ...] = ()
    if formula.has_dot:
        further = (name.value for node in formula.further_nodes for name in named_columns(node))
        taken = {*not_in_dot, *group_names, *further, *(node.value for node in formula.response_nodes)}
        dot = tuple(name for name in source.names if name not in taken)
    available = {*source.names, *(call.label for call in formula.lags)}
    used = [name for name in names_used(formula, dot, response) if name in available]
    _expect_numbers(formula, source, used)
    if isinstance(source, Table) and not source.paths and source.size > _LONG_TABLE:
        _refuse_identifiers(formula, dot, response, source, [name for name in used if name not in group_names])
    sample = source.sample(used)
    categorical = frozenset(name for name, column in sample.columns.items() if isinstance(column, Categories))
    plan = plan_of(formula, dot, categorical, response, frozenset(), formula.instruments is not None)
    labelled = {name for name in categorical if is_labelled(sample.columns[name])}
    if labelled and (scales := labelled & _calculated_with(plan)):
        # A labelled scale that enters a calculation is its numbers throughout, as in x + I(x^2).
        plan = plan_of(formula, dot, categorical - scales, response, frozenset(), formula.instruments is not None)
    return plan, sample


def _calculated_with(plan: Plan) -> set[str]:
    """The columns that enter a numeric variable, or stand alone inside I()."""
    wrapped = (node.args[0] for node in plan.formula.right.walk() if node.calls("I") and node.args)
    nodes = [*(base.node for base in plan.bases), *(node for node in wrapped if node.kind == "name")]
    return {name.value for node in nodes for name in named_columns(node)}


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
