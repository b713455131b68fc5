"""Which expressions are factors, and how the formula asks for each to be coded."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from betahat.data.columns import level_label
from betahat.errors import suggestion
from betahat.formula.arguments import bind, constant, constants
from betahat.formula.names import CHOICES, FACTOR_CALLS, LAGS, is_logical
from betahat.formula.syntax import Node

CODINGS = ("treatment", "sum", "helmert", "poly", "full")


@dataclass(frozen=True)
class FactorSpec:
    """A factor as the formula describes it, before its levels are known."""

    label: str
    values: Node
    """The expression whose distinct values are the levels."""
    coding: str = "treatment"
    references: tuple[str, ...] = ()
    """The levels named to have no contrast. Only `i()` takes more than one."""
    order: tuple[str, ...] = ()
    is_indicator: bool = False
    """Whether it comes from `i()`, whose columns are named `[level]` and never include a reference's."""


def is_factor(node: Node, categorical: Collection[str]) -> bool:
    """Whether an expression is a factor, given the names of the columns that are."""
    if node.calls("I") and len(node.args) == 1:
        return is_factor(node.args[0], categorical)
    if node.calls(*CHOICES):
        branches = node.args[1:]
        return any(map(_is_text, branches)) or all(is_factor(branch, categorical) for branch in branches)
    if node.kind == "name" or node.calls(*LAGS):
        return node.label in categorical
    return is_logical(node) or node.calls(*FACTOR_CALLS, "cut", "interaction")


def _is_text(branch: Node) -> bool:
    return branch.kind == "text" or (branch.calls(*CHOICES) and any(map(_is_text, branch.args[1:])))


def factor_spec(node: Node) -> FactorSpec:
    """The description of a factor. In `relevel(C(g, Sum), "b")`, the outer call adds to the inner."""
    if not node.calls(*FACTOR_CALLS):
        return FactorSpec(node.label, node)
    given = bind(node, ("ref",) if node.calls("relevel") else ("coding", "ref", "levels"))
    spec, reference = replace(factor_spec(node.args[0]), label=node.label), given.get("ref")
    if node.calls("relevel") and reference is None:
        raise node.error('Name the reference level, as in relevel(g, ref="b").')
    if (chosen := given.get("coding")) is not None:
        spec = replace(spec, coding=str(chosen.value).lower().removeprefix("contr."))
        if spec.coding not in CODINGS:
            raise chosen.error(f"There is no such coding. {suggestion(spec.coding, CODINGS)}")
        inner = [*chosen.args, *(value for _, value in chosen.keywords)]
        if len(inner) + (reference is not None) > 1:
            raise chosen.error("Give one reference level.")
        reference = inner[0] if inner else reference
    if reference is not None:
        spec = replace(spec, references=(level_label(constant(reference)),))
    if spec.references and spec.coding not in ("treatment", "sum"):
        raise (reference or node).error(f"The {spec.coding} coding has no reference level.")
    return replace(spec, order=tuple(map(level_label, constants(given["levels"])))) if "levels" in given else spec


def indicator_spec(call: Node) -> tuple[FactorSpec, Node | None]:
    """The factor of `i(period, treat, ref=5)`, and the variable that multiplies its indicators, if there is one."""
    given = bind(call, ("var", "ref"))
    variable = call.args[1] if len(call.args) > 1 else None
    if "var" in given and (variable is None or variable.kind in ("number", "text")):
        raise given["var"].error("Write i(period, treat, ref=5), or i(period, ref=5) for the indicators alone.")
    inner = factor_spec(call.args[0])
    references = tuple(dict.fromkeys(map(level_label, constants(given["ref"])))) if "ref" in given else inner.references
    return FactorSpec(inner.label, inner.values, "treatment", references, inner.order, True), variable
