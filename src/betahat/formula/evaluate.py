"""The evaluator of formula expressions. It knows a fixed set of operators and functions, and nothing else."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Categories, Chunk, as_categories, as_numbers, booleans, level_label
from betahat.data.source import Source
from betahat.errors import DataError, FormulaError, suggestion
from betahat.formula.arguments import TRUTH, bind, constant, constants
from betahat.formula.functions import FUNCTIONS, Dual, apply
from betahat.formula.syntax import COMPARISONS, Node
from betahat.formula.transforms import TRANSFORMS, Constants, Values, transform_of

State = Mapping[str, Constants]
"""What the transforms have learnt, by the key of their call."""

CONSTANTS = {"pi": math.pi, "np.pi": math.pi, "numpy.pi": math.pi, **TRUTH}
"""Names that have a value where no column has the name."""
FACTOR_CALLS = ("C", "factor", "as.factor")
_OF_TWO: dict[str, Callable[[Any, Any], Any]] = {
    **dict.fromkeys(("pmax", "maximum"), np.maximum),
    **dict.fromkeys(("pmin", "minimum"), np.minimum),
    "power": operator.pow,
}
_KNOWN_CALLS = ("I", "offset", "cbind", "boxcox", *FUNCTIONS, *_OF_TWO, *TRANSFORMS, *FACTOR_CALLS)
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "^": operator.pow,
    "%%": operator.mod,
}
_LOGIC: dict[str, Callable[[Any, Any], Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "&": np.logical_and,
    "|": np.logical_or,
}


def column_nodes(node: Node) -> Iterator[Node]:
    """The names in an expression that stand for columns."""
    if node.kind == "name":
        yield node
    elif node.kind == "call" and node.value not in (*_KNOWN_CALLS, "c"):
        raise _unknown_function(node)
    for child in node.args[:1] if node.calls(*FACTOR_CALLS, *TRANSFORMS) else node.args:
        yield from column_nodes(child)


def _unknown_function(call: Node) -> FormulaError:
    return call.error(f"There is no function {call.value!r}. {suggestion(call.value, _KNOWN_CALLS)}")


def is_logical(node: Node) -> bool:
    if node.kind == "chain":
        return node.value[0] in (*COMPARISONS, "&", "|", "%in%")
    return node.kind == "prefix" and node.value == "!"


class Evaluator:
    """Evaluates expressions on named values: columns, numbers or `Dual` parameters.

    Call it with floating-point warnings off, and check the result: a value outside a domain is NaN.
    """

    def __init__(self, values: Mapping[str, Any], state: State | None = None) -> None:
        self.values = values
        self.state = state or {}

    def value(self, node: Node) -> Any:
        if node.kind == "name":
            if node.value in self.values:
                return self.values[node.value]
            if node.value in CONSTANTS:
                return np.float64(CONSTANTS[node.value])
            raise node.error(f"{node.value!r} is not known. {suggestion(node.value, self.values)}")
        if node.kind == "number":
            return np.float64(node.value)
        if is_logical(node):
            return self._logical(node)
        if node.kind == "prefix":
            operand = self.number(node.args[0])
            return -operand if node.value == "-" else operand
        if node.kind == "chain":
            result = self.number(node.args[0])
            for symbol, operand in zip(node.value, node.args[1:], strict=True):
                right = self.number(operand)
                if symbol not in _ARITHMETIC or (symbol == "%%" and Dual in (type(result), type(right))):
                    raise node.error(f"{symbol!r} cannot be used in this calculation. To multiply, use '*'.")
                result = _ARITHMETIC[symbol](result, right)
            return result
        if node.kind == "call":
            return self._call(node)
        raise node.error("A column or a number is needed here. Put a name with odd characters in `backticks`.")

    def number(self, node: Node) -> Any:
        """The value as float64, or as a `Dual`."""
        value = self.value(node)
        if isinstance(value, (Dual, float)):
            return value
        value = as_numbers(value, node.label)
        if value.ndim > 1:
            raise node.error("This gives several columns, so it has to stand alone as a term.")
        return value

    def _call(self, node: Node) -> Any:
        name = node.value
        if name in TRANSFORMS and node.key in self.state:
            return transform_of(node).apply(self.number(node.args[0]), self.state[node.key])
        if name == "log" and "base" in (given := bind(node, ("base",))):
            return apply("log", self.number(node.args[0])) / apply("log", self.number(given["base"]))
        if name in _OF_TWO and len(node.args) == 2 and not node.keywords:
            first, second = map(self.number, node.args)
            if name != "power" and Dual in (type(first), type(second)):
                # The larger of two is their mean plus half their distance, which has a derivative.
                return (first + second + apply("abs", first - second) * (1 if "max" in name else -1)) / 2
            return _OF_TWO[name](first, second)
        if name == "boxcox":
            power = constant(given["lmbda"]) if (given := bind(node, ("lmbda",))) else None
            if not isinstance(power, float):
                raise node.error("Give the power as a number, as in boxcox(y, 0.5).")
            logarithm = apply("log", self.number(node.args[0]))
            return apply("expm1", power * logarithm) / power if power else logarithm
        if name in FUNCTIONS or name == "I":
            bind(node, ())
            return self.value(node.args[0]) if name == "I" else apply(name, self.number(node.args[0]))
        if name in (*_KNOWN_CALLS, "c"):
            raise node.error(f"{name}() does not take these arguments, or cannot be used inside a calculation.")
        raise _unknown_function(node)

    def _logical(self, node: Node) -> Categories:
        first = node.args[0]
        symbol = "!" if node.kind == "prefix" else node.value[0]
        if len(node.args) > 2 and symbol not in "&|":
            raise node.error("Comparisons cannot be chained. Join them with '&', as in (a < x) & (x < b).")
        if symbol == "%in%" or (symbol in ("==", "!=") and "text" in (first.kind, node.args[1].kind)):
            column, wanted = (node.args[1], first) if first.kind == "text" else node.args
            factor = as_categories(self._column(column, self.value(column)))
            labels = set(map(level_label, constants(wanted)))
            hits = np.array([(level_label(level) in labels) != (symbol == "!=") for level in factor.levels] + [0])
            return booleans(hits[factor.codes], factor.codes < 0)
        operands = [self.number(operand) for operand in node.args]
        if any(isinstance(operand, Dual) for operand in operands):
            raise node.error("A comparison cannot involve a parameter: it has no derivative.")
        result, missing = operands[0], np.isnan(operands[0])
        for operand in operands[1:]:
            result, missing = _LOGIC[symbol](result, operand), missing | np.isnan(operand)
        return booleans(self._column(node, result == 0 if symbol == "!" else result), missing)

    @staticmethod
    def _column(node: Node, value: Any) -> Any:
        if not isinstance(value, Categories) and np.ndim(value) != 1:
            raise node.error("This must involve a column of the data.")
        return value


def learn(nodes: Iterable[Node], source: Source) -> dict[str, Constants]:
    """The constants of the transform calls `nodes`, inner ones first, from every non-missing value."""
    state: dict[str, Constants] = {}
    for call in nodes:
        argument = call.args[0]

        def of_chunk(chunk: Chunk, argument: Node = argument) -> Array:
            with np.errstate(all="ignore"):
                values: Array = np.broadcast_to(Evaluator(chunk.columns, state).number(argument), chunk.size)
            if np.isfinite(values).all():
                return values
            if (infinite := np.isinf(values)).any():
                raise not_finite(argument.label, values, chunk.row_name, int(infinite.argmax()))
            return values[~np.isnan(values)]

        names = [node.value for node in column_nodes(argument) if node.value in source.names]
        if not names:
            raise argument.error("This must involve a column of the data.")
        state[call.key] = transform_of(call).learn(Values(call.label, source, names, of_chunk))
    return state


def not_finite(label: str, values: Array, row_name: Callable[[int], str], row: int) -> DataError:
    problem = "infinite" if np.isinf(values[row]) else "undefined"
    return DataError(
        f"{label} is {problem} in {row_name(row)}. "
        "Correct the value, set it to missing to leave the row out, or use another transform."
    )
