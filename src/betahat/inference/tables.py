"""The tables that `table()`, `estimate()` and `predict()` return, with the captions that say what their numbers are."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.arrays import Array
from betahat.design.layout import Layout
from betahat.errors import listing
from betahat.inference.covariance import Covariance
from betahat.inference.estimates import Estimates
from betahat.inference.functions import Columns, LinearFunctions
from betahat.inference.multiplicity.adjust import Adjustment
from betahat.inference.scales import Scale, Scales
from betahat.inference.statements import Statements
from betahat.present.caption import MOST_DATA_ROWS, covariance_facts
from betahat.present.table import result_table
from betahat.present.terms import TermColumns

if TYPE_CHECKING:
    import pandas as pd


def columns_by_term(layout: Layout) -> list[TermColumns]:
    """The positions of each term's coefficients."""
    found = []
    for term, columns in zip(layout.plan.terms, layout.term_columns, strict=True):
        own = TermColumns(term.label, columns, max((layout.sizes[factor] for factor in term.factors), default=0))
        if len(term.factors) == 1 and layout.plan.factors[term.factors[0]].is_indicator:
            coding = layout.codings[term.factors[0]]
            references = [] if term.full[0] else coding.references
            if len(columns) + len(references) == coding.size:
                own = own._replace(periods=coding.labels, references=tuple(references))
        found.append(own)
    return found


def prediction_table(
    rows: Array, index: Any, scale: Scale | None, interval: str, level: float, covariance: Covariance
) -> pd.DataFrame:
    """The table of `predict`, from `rows` that hold the estimates, standard errors and limits."""
    kind = "prediction intervals for new rows" if interval == "prediction" else "confidence intervals"
    notes = [f"{scale.note}."] if scale and scale.note else []
    selection = covariance.selection_facts if interval == "confidence" else []
    return result_table(
        dict(zip(("estimate", "se", "lower", "upper"), rows, strict=True)),
        index,
        "Predictions" if scale is None else f"Predictions of {scale.quantity}",
        facts=[*covariance_facts(covariance.label), f"{level * 100:g}% {kind}", *selection],
        notes=notes,
        most_rows=MOST_DATA_ROWS,
    )


def effects_title(what: str, scales: Scales | None) -> str:
    """Such as "Coefficients, on the scale of the log-odds of y"."""
    return what if scales is None else f"{what}, on the scale of {scales.linear.quantity}"


def profile_table(lower: Array, upper: Array, index: Any, level: float, scales: Scales | None) -> pd.DataFrame:
    """The table of the coefficients' profile intervals."""
    reasons = dict.fromkeys(index[np.isinf(lower) | np.isinf(upper)], "the data set no limit on one side or both")
    reasons |= dict.fromkeys(
        index[np.isnan(lower) | np.isnan(upper)], "not estimable, or its profile could not be followed"
    )
    title = effects_title(f"{level * 100:g}% profile intervals of the coefficients", scales)
    return result_table({"lower": lower, "upper": upper}, index, title, reasons=reasons)


def function_table(
    estimates: Estimates,
    statements: Statements,
    scales: Scales | None,
    level: float,
    alternative: str,
    family: Adjustment | None,
) -> pd.DataFrame:
    """The estimate table of a user's functions of the coefficients."""
    import pandas as pd

    linear = statements.untransformed(estimates.user.general_solution)
    functions = LinearFunctions(linear.matrix, estimates.user, estimates.covariance, linear.constants)
    columns = functions.columns(level, alternative, linear.targets, family)
    notes = _transform(columns, statements)
    facts = [
        *covariance_facts(estimates.covariance.label),
        *estimates.covariance.selection_facts,
        *(family.facts(len(linear.labels)) if family else []),
    ]
    if statements.linear:
        title = effects_title("Linear functions of the coefficients", scales)
    else:
        title = "Functions of the coefficients" + (f", which are effects on {scales.linear.quantity}" if scales else "")
        facts.append("Standard errors of non-linear functions by the delta method")
    index = pd.Index(statements.labels, name="function")
    return result_table(columns, index, title, facts=facts, notes=notes, level=level, alternative=alternative)


def _transform(columns: Columns, statements: Statements) -> list[str]:
    """Takes the rows of monotone functions from their linear functions to themselves, in place. Returns the notes."""
    nulls: dict[str, list[Any]] = {}
    for row, relation in statements.monotone.items():
        function = relation.monotone
        assert function is not None
        estimate, lower, upper = (float(columns[name][row]) for name in ("estimate", "lower", "upper"))
        value, slope = function.at(estimate)
        columns["estimate"][row] = value
        columns["se"][row] *= np.abs(slope)
        columns["lower"][row], columns["upper"][row] = function.limits(estimate, lower, upper)
        null = relation.target if relation.stated else float(function.at(0.0)[0])
        nulls.setdefault(f" against {null:z.6g}" if math.isfinite(null) else "", []).append(relation.label)
    return [
        f"{listing(labels)}: the limits and the test{against} come from the linear function inside."
        for against, labels in nulls.items()
    ]
