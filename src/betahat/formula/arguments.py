"""The constant arguments of calls such as `poly(x, 2)` and `C(g, ref="b")`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from betahat.errors import suggestion
from betahat.formula.syntax import Node

TRUTH = {"True": True, "TRUE": True, "False": False, "FALSE": False}
_INFINITY = ("Inf", "inf", "np.inf", "numpy.inf")


def bind(call: Node, parameters: Sequence[str]) -> dict[str, Node]:
    """The arguments of `call` after its first, by name."""
    if not 1 <= len(call.args) <= len(parameters) + 1:
        usage = ", ".join(["x", *(f"{name}=" for name in parameters)])
        raise call.error(f"The arguments do not fit {call.value}({usage}).")
    bound = dict(zip(parameters, call.args[1:], strict=False))
    for name, node in call.keywords:
        if name in bound:
            raise node.error(f"{name!r} is given twice.")
        if name not in parameters:
            raise node.error(f"{call.value}() has no argument {name!r}. {suggestion(name, parameters)}")
        bound[name] = node
    return bound


def constant(node: Node) -> Any:
    """A number, text, truth value, or a list of them."""
    if node.kind in ("number", "text"):
        return node.value
    if node.kind == "name" and node.value in (*TRUTH, "T", "F"):
        return node.value[0] == "T"
    if node.kind == "name" and node.value in _INFINITY:
        return math.inf
    if node.kind == "prefix" and node.value == "-" and isinstance(value := constant(node.args[0]), float):
        return -value
    if node.calls("c") and not node.keywords and not any(item.calls("c") for item in node.args):
        return [constant(item) for item in node.args]
    raise node.error('This must be a constant, such as 3, True or "b" in quotes.')


def constants(node: Node) -> list[Any]:
    """A list of constants, or one constant as a list."""
    value = constant(node)
    return value if isinstance(value, list) else [value]


def whole_number(node: Node, lowest: int, highest: int) -> int:
    """A constant that has to be a whole number in this range."""
    if node.kind != "number" or not lowest <= node.value <= highest or not node.value.is_integer():
        raise node.error(f"This must be a whole number from {lowest} to {highest}.")
    return int(node.value)


def flag(node: Node | None, default: bool) -> bool:
    """A constant that has to be True or False, or the default if it is not given."""
    if node is None:
        return default
    value = constant(node)
    if not isinstance(value, bool):
        raise node.error("This must be True or False.")
    return value
