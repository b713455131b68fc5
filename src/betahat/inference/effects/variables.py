"""The variables of a model that have marginal effects."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from betahat.design.schema import Schema
from betahat.errors import BetahatError, listing, suggestion
from betahat.formula.names import CONSTANTS, column_nodes
from betahat.formula.syntax import Node

MOST_LEVELS = 100
"""A factor with more levels gets effects only when it is named, since each level costs as much as a variable."""


@dataclass(frozen=True)
class Variable:
    """A numeric column, or a factor."""

    name: str
    columns: tuple[str, ...]
    """The data's columns that it is made of."""
    factors: tuple[int, ...] = ()
    """For a factor, its places among the plan's. A formula can hold one twice, as in g + C(g, ref="b"):x."""
    is_column: bool = True
    """False for a calculated factor, such as cut(x, 3)."""


def names_in(nodes: Iterable[Node]) -> tuple[str, ...]:
    """The columns that these expressions read."""
    return tuple(dict.fromkeys(name.value for node in nodes for name in column_nodes(node)))


def _all_variables(schema: Schema, columns: Sequence[str]) -> dict[str, Variable]:
    """In the formula's order, with those that are only in an offset last."""
    plan = schema.plan
    found: dict[str, Variable] = {}
    for place, spec in enumerate(plan.factors):
        name, own = spec.values.label, names_in([spec.values])
        earlier = found[name].factors if name in found else ()
        found[name] = Variable(name, own, (*earlier, place), own == (name,))
    # A factor that is calculated from other factors of the model follows them.
    found = {name: own for name, own in found.items() if own.is_column or not set(own.columns) <= set(found)}
    for name in names_in([*(base.node for base in plan.bases), *plan.offsets]):
        if name in columns or name not in CONSTANTS:
            found.setdefault(name, Variable(name, (name,)))
    order = {name: place for place, name in enumerate(plan.predictor_names)}
    return dict(sorted(found.items(), key=lambda item: min(order[name] for name in item[1].columns)))


def chosen_variables(
    schema: Schema, columns: Sequence[str], given: Sequence[str] | None
) -> tuple[list[Variable], list[str]]:
    """The variables that are `given`, or by default all that can be had; and notes on those that the default omits."""
    plan, every = schema.plan, _all_variables(schema, columns)
    absorbed = set(names_in(node for term in plan.absorbed for node in (*term.grouping.factors, *term.slopes)))
    if given is None:
        in_terms = names_in(variable.node for variable in plan.variables)
        usable = [own for own in every.values() if own.columns[0] in in_terms and not absorbed & {own.name}]
        large = [own.name for own in usable if own.factors and schema.layout.sizes[own.factors[0]] > MOST_LEVELS]
        note = f"Left out for having more than {MOST_LEVELS} levels: {listing(large)}. Name them in variables=."
        return [own for own in usable if own.name not in large], [note] if large else []
    chosen: dict[str, Variable] = {}
    for name in given:
        if name in absorbed:
            raise BetahatError(f"{name!r} is absorbed, so its effects have no standard errors. Make it a term instead.")
        matches = [own for own in every.values() if name in (own.name, *(plan.factors[f].label for f in own.factors))]
        if not (matches := matches or [own for own in every.values() if name in own.columns]):
            raise BetahatError(f"The model has no variable {name!r}. {suggestion(str(name), every)}")
        chosen |= {own.name: own for own in matches}
    return list(chosen.values()), []
