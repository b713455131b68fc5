"""A plan's factors, numeric bases and offset on a chunk of raw rows."""

from __future__ import annotations

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Categories, Dates, as_categories
from betahat.data.iso_dates import date_text
from betahat.errors import DataError
from betahat.formula.evaluate import Evaluator
from betahat.formula.factors import FactorSpec
from betahat.formula.plan import Plan
from betahat.formula.syntax import Node


def factor_column(spec: FactorSpec) -> str:
    """The name under which a source in memory holds a factor that has been worked out for all its rows."""
    return f"<{'indicators' if spec.is_indicator else 'factor'} {spec.values.key}>"


def evaluate_factor(spec: FactorSpec, evaluator: Evaluator) -> Categories:
    """A factor on the evaluator's rows, with their own levels."""
    ready = evaluator.values.get(factor_column(spec))
    value = evaluator.value(spec.values) if ready is None else ready
    if not isinstance(value, Categories):
        if np.ndim(value) != 1:
            raise spec.values.error("A factor must be made of one column of the data.")
        if np.isinf(value).any():
            raise DataError(f"{spec.label} holds an infinite value. Correct it, or set it to missing.")
    factor = as_categories(value)
    if spec.is_indicator and isinstance(value, Dates):
        # An event study's periods are named by their dates, which sort as text in the same order.
        return Categories(factor.codes, [date_text(float(days)) for days in factor.levels])
    return factor


def evaluate_bases(plan: Plan, evaluator: Evaluator, size: int) -> list[Array]:
    """Each of the plan's numeric bases. A call that gives several is evaluated once."""
    several: dict[str, Array] = {}
    found = []
    for base in plan.bases:
        node = base.node
        if base.column is None:
            found.append(evaluate_numbers(node, evaluator, size))
        else:
            if node.key not in several:
                several[node.key] = evaluator.value(node)
            found.append(several[node.key][base.column])
    return found


def evaluate_numbers(node: Node, evaluator: Evaluator, size: int) -> Array:
    """A numeric expression. A plain column stays in its own dtype: centring converts it without a further copy."""
    column = evaluator.values.get(node.value) if node.kind == "name" else None
    return column if type(column) is np.ndarray else np.broadcast_to(evaluator.number(node), size)


def evaluate_offset(plan: Plan, evaluator: Evaluator, size: int) -> Array | None:
    """The sum of the plan's offsets, or None if it has none."""
    if not plan.offsets:
        return None
    total: Array = sum((evaluator.number(node) for node in plan.offsets), np.zeros(size))
    return total
