"""`lm` with `by`, or with several responses: read the arguments, and hand them to the batched solvers."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from betahat.arrays import Array
from betahat.data.matrix import response_matrix
from betahat.data.source import per_row_options
from betahat.data.table import Table
from betahat.design.build import check_argument_order, formula_and_source, make_plan
from betahat.errors import DataError
from betahat.formula.evaluate import Evaluator
from betahat.formula.learning import learn
from betahat.formula.plan import Plan
from betahat.models.grouped.batch import Batch, Options
from betahat.models.grouped.fits import Fits, crossed_index
from betahat.models.grouped.groups import Groups, group_codes
from betahat.models.grouped.responses import Responses
from betahat.models.linear.fit import LinearFit


def fit_many(
    given: Any, data: Any, weights: Any, freq: Any, restrict: Any, by: Any, intercept: bool, several: bool
) -> Fits:
    """The columns used are loaded into memory. `several` says whether there is more than one response."""
    if not isinstance(given, str):
        check_argument_order(data)
    ways = [] if by is None else per_row_options(by)
    # A matrix of responses stays a matrix: the formula gets one of its columns as a stand-in.
    values, labels = response_matrix(given) if several and not isinstance(given, str) else (np.empty(0), [])
    stand_in = given if not labels else given.iloc[:, 0] if isinstance(given, pd.DataFrame) else values[:, 0]
    formula, source = formula_and_source(stand_in, data, intercept, (weights, freq, *ways))
    plan, sample = make_plan(formula, source, "numbers", [way for way in ways if isinstance(way, str)])
    named = [option for option in (weights, freq, *ways) if isinstance(option, str) and source.holds(option)]
    table = source.load([*sample.columns, *named])
    names: list[str] = []
    for number, way in enumerate(ways, start=1):
        source, name = table.with_option("by" if len(ways) == 1 else f"by {number}", way)
        table, names = source.load(()), [*names, name]
    options = Options(weights, freq, restrict, (*names, *plan.response_names))
    title = f"Linear models: {'Y ~ ' + formula.right_text if labels else formula.text}"
    if not several:
        groups, keys = group_codes(table, names)
        grouped = Groups(formula, table, groups, options)
        return Fits(keys, grouped.fit, title, grouped.solve())
    if not labels:
        values, labels = _evaluated_responses(plan, table), [node.label for node in plan.responses]
    if len(set(labels)) < len(labels):
        raise DataError("Two responses have the same name. Give each once.")
    responses, index = Responses(formula.right_text, table, values, labels, options), pd.Index(labels, name="response")
    if not ways:
        return Fits(index, responses.fit, title, responses.solve())
    groups, keys = group_codes(table, names)
    parts = [Groups(*responses.problem(place), groups, options) for place in range(len(labels))]
    batch = Batch.joined([part.solve() for part in parts])
    return Fits(crossed_index(index, keys), partial(_group_of_response, parts), title, batch)


def _group_of_response(parts: list[Groups], place: int) -> LinearFit:
    response, group = divmod(place, parts[0].count)
    return parts[response].fit(group)


def _evaluated_responses(plan: Plan, table: Table) -> Array:
    """A column for each. A value that is undefined, not missing, is made infinite, so that its fit refuses it."""
    columns = table.chunk([name for name in plan.response_names if table.holds(name)]).columns
    evaluator, values = Evaluator(columns, learn(plan.transforms, table)), np.empty((len(plan.responses), table.size))
    for row, node in zip(values, plan.responses, strict=True):
        with np.errstate(all="ignore"):
            row[:] = evaluator.number(node)
        if node.kind != "name":
            with np.errstate(all="ignore"):
                gaps = [rows for _, rows in evaluator.gaps(node)]
            row[np.isnan(row) & ~np.any(gaps, axis=0)] = np.inf
    return values.T
