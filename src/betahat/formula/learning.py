"""What a formula needs from whole columns before any row can be evaluated: learnt constants, and lags."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Categories, Chunk, Column, is_missing
from betahat.data.source import Source
from betahat.data.table import Table
from betahat.errors import DataError, suggestion
from betahat.formula.evaluate import Evaluator, State, not_finite
from betahat.formula.lags import Series, lagged
from betahat.formula.names import CONSTANTS, FACTOR_CALLS, LAGS, TRANSFORMS, column_nodes, lag_calls, named_columns
from betahat.formula.syntax import Node
from betahat.formula.transforms import transform_of
from betahat.formula.values import Constants, Values


def learn(calls: Iterable[Node], source: Source) -> dict[str, Constants]:
    """The constants of the transforms and lags among `calls`, inner ones first, from every non-missing value."""
    state: dict[str, Constants] = {}
    for call in calls:
        if call.calls(*LAGS):
            state[call.key] = _series(call, _whole_columns(call, source.load(()))).learn()
            continue
        transform, argument = transform_of(call), call.args[0]
        names = [node.value for node in column_nodes(argument) if source.holds(node.value)]
        if not names:
            raise argument.error("This must involve a column of the data.")
        state[call.key] = transform.learn(Values(call.label, source, names, partial(_present_values, argument, state)))
    return state


def _present_values(argument: Node, state: State, chunk: Chunk) -> Array:
    with np.errstate(all="ignore"):
        values: Array = np.broadcast_to(Evaluator(chunk.columns, state).number(argument), chunk.size)
    if np.isfinite(values).all():
        return values
    if (infinite := np.isinf(values)).any():
        raise not_finite(argument.label, values, chunk.row_name, int(infinite.argmax()))
    return values[~np.isnan(values)]


def with_lags(calls: Sequence[Node], source: Source, state: State | None = None) -> Source:
    """The source in memory, with a further column for each of the `calls` of `lag` and `diff`, inner ones first.

    New rows come with the `state` of the fit. Their lags are taken among themselves, unless they have a column of
    the lag's name.
    """
    lags = [call for call in calls if state is None or not source.holds(call.label)]
    if not lags:
        return source
    names = [node.value for call in lags for node in named_columns(call)]
    for name in names:
        if not source.holds(name) and name not in CONSTANTS:
            raise DataError(f"The rows have no column {name!r}, which a lag needs. {suggestion(name, source.names)}")
    table = source.load(list(filter(source.holds, names)))
    for call in lags:
        chunk = _whole_columns(call, table)
        series = _series(call, chunk)
        earlier = series.earlier_rows(series.learn() if state is None else state[call.key], chunk.row_name)
        table = table.attach(call.label, lagged(call, _checked_argument(call, chunk), earlier))
    return table


def _whole_columns(call: Node, table: Table) -> Chunk:
    inner_lags = [node.label for node in lag_calls(call.args)]
    return table.chunk([name for name in (*(n.value for n in named_columns(call)), *inner_lags) if table.holds(name)])


@np.errstate(all="ignore")
def _series(call: Node, chunk: Chunk) -> Series:
    evaluator = Evaluator(chunk.columns)

    def column_of(node: Node) -> Column:
        column: Column = evaluator.factor(node) if node.calls(*FACTOR_CALLS) else evaluator.column(node)
        return column

    return Series(call, column_of, chunk.size)


@np.errstate(all="ignore")
def _checked_argument(call: Node, chunk: Chunk) -> Column:
    """A value outside a function's domain must not pass for a missing one in the row that it is moved to."""
    argument, evaluator = call.args[0], Evaluator(chunk.columns)
    for inner in argument.walk():
        if inner.calls(*TRANSFORMS):
            raise inner.error(f"Take the lag first, as in {inner.value}({call.value}(x)).")
    values: Column = evaluator.factor(argument) if argument.calls(*FACTOR_CALLS) else evaluator.column(argument)
    if not isinstance(values, Categories):
        is_bad = np.isinf(values) | is_missing(values)
        for _, rows in evaluator.gaps(argument):
            is_bad &= ~rows
        if is_bad.any():
            raise not_finite(repr(argument.label), values, chunk.row_name, int(is_bad.argmax()))
    return values
