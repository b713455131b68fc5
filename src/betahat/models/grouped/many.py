"""`lm` with `by`, or with several responses: read the arguments, and hand them to the batched solvers."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from betahat.arrays import Array
from betahat.data.columns import Categories
from betahat.data.matrix import response_matrix
from betahat.data.source import Source, per_row_options
from betahat.data.table import Table
from betahat.design.planning import check_argument_order, formula_and_source, make_plan
from betahat.errors import DataError
from betahat.formula.evaluate import Evaluator
from betahat.formula.learning import learn
from betahat.formula.parts import parse_formula
from betahat.formula.plan import Plan
from betahat.models.grouped.fit_arrays import FitArrays, Options
from betahat.models.grouped.fits import Fits, crossed_index
from betahat.models.grouped.groups import Groups, group_codes
from betahat.models.grouped.joint import JointResponses
from betahat.models.grouped.responses import Responses
from betahat.models.linear.fit import LinearFit


def fit_many(
    given: Any, data: Any, weights: Any, freq: Any, restrict: Any, by: Any, intercept: bool, several: bool
) -> Fits:
    """`several` says whether there is more than one response. These stream; groups are loaded into memory."""
    if not isinstance(given, str):
        check_argument_order(data)
    ways = [] if by is None else per_row_options(by)
    # A matrix of responses stays a matrix: the formula gets one of its columns as a stand-in.
    values, labels = response_matrix(given) if several and not isinstance(given, str) else (np.empty(0), [])
    stand_in = given if not labels else given.iloc[:, 0] if isinstance(given, pd.DataFrame) else values[:, 0]
    formula, source = formula_and_source(stand_in, data, intercept, (weights, freq, *ways))
    plan, sample = make_plan(formula, source, "numbers", [way for way in ways if isinstance(way, str)], ["absorbed"])
    named = [option for option in (weights, freq, *ways) if isinstance(option, str) and source.holds(option)]
    title = f"Linear models: {'Y ~ ' + formula.right_text if labels else formula.text}"
    options, columns = Options(weights, freq, restrict, plan.response_names), [*sample.columns, *named]
    is_matrix, labels = bool(labels), labels or [node.label for node in plan.responses]
    if len(set(labels)) < len(labels):
        raise DataError("Two responses have the same name. Give each once.")
    index = pd.Index(labels, name="response")
    if several and not ways and not isinstance(source, Table) and not plan.absorbed:
        streamed = _Streamed(plan, source, columns, options)
        return Fits(index, streamed.fit, title, streamed.solve, streamed.joint if restrict is None else None)
    table, names = source.load(columns), list[str]()
    for number, way in enumerate(ways, start=1):
        source, name = table.with_option("by" if len(ways) == 1 else f"by {number}", way)
        table, names = source.load(()), [*names, name]
    options = replace(options, not_in_dot=(*names, *plan.response_names))
    if plan.absorbed:
        return _with_absorbed_effects(plan, table, names, options, index if several else None, title)
    if not several:
        groups, keys = group_codes(table, names)
        grouped = Groups(formula, table, groups, options)
        return Fits(keys, grouped.fit, title, grouped.solve())
    values = values if is_matrix else _evaluated_responses(plan, table)
    responses = Responses(formula.right_text, table, values, labels, options, () if is_matrix else plan.responses)
    if not ways:
        joint = responses.joint if is_matrix else partial(JointResponses, formula, table, weights, freq)
        return Fits(index, responses.fit, title, responses.solve(), joint if restrict is None else None)
    groups, keys = group_codes(table, names)
    parts = [Groups(*responses.problem(place), groups, options) for place in range(len(labels))]
    arrays = FitArrays.joined([part.solve() for part in parts])
    return Fits(crossed_index(index, keys), partial(_group_of_response, parts), title, arrays)


def _with_absorbed_effects(plan: Plan, table: Table, ways: list[str], options: Options, index: Any, title: str) -> Fits:
    """Each fit has levels of its own, so they are made one by one. `index` holds the responses, if several."""
    groups, keys = group_codes(table, ways) if ways else (Categories(np.zeros(table.size, np.intp), [0]), None)
    formulas = [parse_formula(f"{node.text} ~ {plan.formula.right_text}") for node in plan.responses]
    parts = [Groups(formula, table, groups, options) for formula in formulas]
    if len({part.design.schema.names for part in parts}) > 1:
        raise DataError("The responses' missing values leave them different factor levels. Fit each on its own.")
    keys = keys if index is None else index if keys is None else crossed_index(index, keys)
    return Fits(keys, partial(_group_of_response, parts), title).changed_by(lambda fit: fit)


class _Streamed:
    """One pass serves all responses, unless some have gaps or bad values. Then their own fits load the columns."""

    def __init__(self, plan: Plan, source: Source, columns: list[str], options: Options) -> None:
        self._plan, self._source, self._columns, self._options = plan, source, columns, options
        self._joint: JointResponses | None = None
        try:
            self._share_rows = not self.joint().has_gaps
        except DataError:
            self._share_rows = False
            self._loaded.solve()  # raises where the fault is not one response's alone

    def joint(self) -> JointResponses:
        if self._joint is None:
            self._joint = JointResponses(self._plan.formula, self._source, self._options.weights, self._options.freq)
        return self._joint

    @cached_property
    def _loaded(self) -> Responses:
        plan, table = self._plan, self._source.load(self._columns)
        labels = [node.label for node in plan.responses]
        values = _evaluated_responses(plan, table)
        return Responses(plan.formula.right_text, table, values, labels, self._options, plan.responses)

    def fit(self, place: int) -> LinearFit:
        return self.joint().fit(place, self._options.restrict) if self._share_rows else self._loaded.fit(place)

    def solve(self) -> FitArrays:
        if not self._share_rows:
            return self._loaded.solve()
        joint = self.joint()
        blank = FitArrays.blank(joint.design.schema, len(joint.labels))
        return blank.completed(partial(joint.from_products, restrict=self._options.restrict))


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
