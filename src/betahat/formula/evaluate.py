"""The evaluator of formula expressions. It knows a fixed set of operators and functions, and nothing else."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import (
    Categories,
    Label,
    as_categories,
    as_numbers,
    booleans,
    concatenate,
    is_missing,
    level_label,
    reads_as_number,
)
from betahat.data.combinations import interaction
from betahat.data.iso_dates import days_of_text
from betahat.errors import DataError, suggestion
from betahat.formula.arguments import bind, constant, constants
from betahat.formula.factors import is_factor
from betahat.formula.functions import FUNCTIONS, OF_TWO, Dual, apply
from betahat.formula.names import (
    CHOICES,
    CONSTANTS,
    FACTOR_CALLS,
    KNOWN_CALLS,
    LAGS,
    MISSING_TESTS,
    SUMMARIES,
    TRANSFORMS,
    column_nodes,
    data_arguments,
    is_logical,
    unknown_function,
)
from betahat.formula.syntax import Node
from betahat.formula.transforms import Intervals, Summary, transform_of
from betahat.formula.values import Constants

State = Mapping[str, Constants]
"""What the transforms have learnt, by the key of their call."""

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


class Evaluator:
    """Evaluates expressions on named values: columns, numbers or `Dual` parameters.

    Call it with floating-point warnings off, and check the result: a value outside a domain is NaN.
    """

    def __init__(self, values: Mapping[str, Any], state: State | None = None) -> None:
        self.values = values
        self.state = state or {}

    def value(self, node: Node) -> Any:
        """The expression's value: a number, a column, a `Dual`, or k x n numbers for a call such as `poly`."""
        if node.kind == "name":
            if node.value in self.values:
                return self.values[node.value]
            if node.value in CONSTANTS:
                return np.float64(CONSTANTS[node.value])
            raise node.error(f"{node.value!r} is not known. {suggestion(node.value, self.values)}")
        if node.kind == "number":
            return np.float64(node.value)
        if node.kind == "text" and (days := days_of_text(node.value)) is not None:
            return np.float64(days)
        if is_logical(node):
            return self._logical(node)
        if node.kind == "prefix":
            operand = self.number(node.args[0])
            return -operand if node.value == "-" else operand
        if node.kind == "chain":
            result = self.number(node.args[0])
            for symbol, operand in zip(node.value, node.args[1:], strict=True):
                right = self.number(operand)
                if symbol not in _ARITHMETIC or (symbol == "%%" and isinstance(right, Dual)):
                    hint = "For 'or', use '|'." if symbol == "||" else "To multiply, use '*'."
                    raise node.error(f"{symbol!r} cannot be used in this calculation. {hint}")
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

    def column(self, node: Node) -> Any:
        """The value, which has to be one column."""
        return self._column(node, self.value(node))

    def factor(self, node: Node) -> Categories:
        """The value as a factor, in which each distinct number is a level."""
        return as_categories(self.column(node.args[0] if node.calls(*FACTOR_CALLS) and node.args else node))

    def gaps(self, node: Node) -> Iterator[tuple[str, Array]]:
        """For each column that the expression reads, the rows in which it is both missing and needed.

        The branch of `ifelse` that a row does not take is not needed, and `is.na` needs no value.
        """
        if node.kind == "name" or node.calls(*LAGS):
            if node.label in self.values:
                yield node.label, is_missing(self.values[node.label])
        elif node.calls(*CHOICES) and len(node.args) == 3:
            condition = self.number(node.args[0])
            yield from self.gaps(node.args[0])
            for branch, is_taken in zip(node.args[1:], (np.abs(condition) > 0, condition == 0), strict=True):
                yield from ((name, rows & is_taken) for name, rows in self.gaps(branch))
        elif not node.calls(*SUMMARIES, *MISSING_TESTS):
            for child in data_arguments(node):
                yield from self.gaps(child)

    def _call(self, node: Node) -> Any:
        name = node.value
        if name in TRANSFORMS and node.key in self.state:
            learnt = self.state[node.key]
            if name in SUMMARIES:
                return np.float64(learnt[0])
            transform, x = transform_of(node), self.number(node.args[0])
            if not isinstance(x, Dual):
                return transform.apply(x, learnt)
            if isinstance(transform, (Intervals, Summary)):
                raise node.error("This has no derivative.")
            return x.through(transform.apply(x.value, learnt), transform.slope(x.value, learnt))
        if name in LAGS and node.label in self.values:
            return self.values[node.label]
        if name in CHOICES:
            return self._choice(node)
        if name == "log" and "base" in (given := bind(node, ("base",))):
            return apply("log", self.number(node.args[0])) / apply("log", self.number(given["base"]))
        if name in OF_TWO and len(node.args) == 2 and not node.keywords:
            first, second = map(self.number, node.args)
            if name != "power" and Dual in (type(first), type(second)):
                # The larger of two is their mean plus half their distance, which has a derivative.
                return (first + second + apply("abs", first - second) * (1 if "max" in name else -1)) / 2
            return OF_TWO[name](first, second)
        if name == "boxcox":
            power = constant(given["lmbda"]) if (given := bind(node, ("lmbda",))) else None
            if not isinstance(power, float):
                raise node.error("Give the power as a number, as in boxcox(y, 0.5).")
            logarithm = apply("log", self.number(node.args[0]))
            return apply("expm1", power * logarithm) / power if power else logarithm
        if name == "round":
            return self._rounded(node)
        if name in ("as.numeric", "as.integer"):
            return self._as_numeric(node) if name == "as.numeric" else apply("trunc", self._as_numeric(node))
        if name == "interaction" and node.args and {key for key, _ in node.keywords} <= {"sep", "drop"}:
            separator = next((str(constant(value)) for key, value in node.keywords if key == "sep"), ".")
            return interaction([self.factor(argument) for argument in node.args], separator)
        if name in FUNCTIONS or name == "I":
            bind(node, ())
            return self.value(node.args[0]) if name == "I" else apply(name, self.number(node.args[0]))
        if name in (*KNOWN_CALLS, "c"):
            raise node.error(f"{name}() does not take these arguments, or cannot be used inside this calculation.")
        raise unknown_function(node)

    def _rounded(self, node: Node) -> Any:
        given = bind(node, ("digits", "decimals"))
        digits = constant(next(iter(given.values()))) if given else 0.0
        if len(given) > 1 or not isinstance(digits, float) or not digits.is_integer() or abs(digits) > 300:
            raise node.error("Give the digits as a whole number, as in round(x, 1).")
        value = self.number(node.args[0])
        if isinstance(value, Dual):
            return value.through(np.round(value.value, int(digits)), 0.0)
        return np.round(value, int(digits))

    def _as_numeric(self, node: Node) -> Any:
        """Levels that are numbers give those numbers, where R would give their places."""
        bind(node, ())
        inner = node.args[0]
        if inner.calls(*FACTOR_CALLS):
            raise node.error("The places of a factor's levels are not numbers here. Make a column of scores.")
        value = self.value(inner)
        if isinstance(value, Categories) and all(map(reads_as_number, value.levels)):
            return np.array([*map(float, value.levels), np.nan])[value.codes]
        return self.number(inner)

    def _choice(self, node: Node) -> Any:
        """`ifelse(condition, a, b)`: numbers, or a factor if a branch is text or both are factors."""
        if len(node.args) != 3 or node.keywords:
            raise node.error(f"Give a condition and two values, as in {node.value}(x > 0, x, 0).")
        condition = self.number(node.args[0])
        if isinstance(condition, Dual):
            raise node.error("A condition cannot involve a parameter: it has no derivative.")
        factors = {name.value for name in column_nodes(node) if isinstance(self.values.get(name.value), Categories)}
        if is_factor(node, factors):
            size = len(self._column(node.args[0], condition))
            both = concatenate([self._branch_levels(branch, size) for branch in node.args[1:]])
            codes = np.where(condition != 0, both.codes[:size], both.codes[size:])
            return Categories(np.where(np.isnan(condition), -1, codes), both.levels)

        def chosen(yes: Any, no: Any) -> Any:
            return np.where(np.isnan(condition), np.nan, np.where(condition != 0, yes, no))[()]

        branches = [self.number(branch) for branch in node.args[1:]]
        if not any(isinstance(branch, Dual) for branch in branches):
            return chosen(*branches)
        yes, no = (branch if isinstance(branch, Dual) else Dual(branch, {}) for branch in branches)
        slopes = {i: chosen(yes.slopes.get(i, 0.0), no.slopes.get(i, 0.0)) for i in yes.slopes | no.slopes}
        return Dual(chosen(yes.value, no.value), slopes, yes.linear and no.linear)

    def _branch_levels(self, branch: Node, size: int) -> Categories:
        """A branch as text, so that the levels of both can be sorted together."""
        if branch.kind in ("text", "number"):
            return Categories(np.zeros(size, np.intp), [level_label(branch.value)])
        factor = self.factor(branch)
        return Categories(factor.codes, list(map(level_label, factor.levels)))

    def _logical(self, node: Node) -> Categories:
        if node.calls(*MISSING_TESTS):
            bind(node, ())
            return booleans(is_missing(self.column(node.args[0])))
        first = node.args[0]
        symbol = "!" if node.kind == "prefix" else node.value[0]
        if len(node.args) > 2 and symbol not in "&|":
            raise node.error("Comparisons cannot be chained. Join them with '&', as in (a < x) & (x < b).")
        if symbol == "%in%" or (symbol in ("==", "!=") and "text" in (first.kind, node.args[1].kind)):
            column, wanted = (node.args[1], first) if first.kind == "text" else node.args
            factor = self.factor(column)
            dates = (days for days in map(days_of_text, constants(wanted)) if days is not None)
            labels = set(map(level_label, [*constants(wanted), *dates]))
            # A value label answers to its text and to its code.
            names = ({level_label(x), level_label(x.code if isinstance(x, Label) else x)} for x in factor.levels)
            hits = np.array([labels.isdisjoint(own) == (symbol == "!=") for own in names] + [0])
            return booleans(hits[factor.codes], factor.codes < 0)
        operands = [self.number(operand) for operand in node.args]
        if any(isinstance(operand, Dual) for operand in operands):
            raise node.error("A comparison cannot involve a parameter: it has no derivative.")
        # Beside a float32 column, 0.1 means the float32 nearest to it.
        stored = (self.values.get(operand.value) for operand in node.args if operand.kind == "name")
        if any(getattr(column, "dtype", None) == np.float32 for column in stored):
            operands = [operand if np.ndim(operand) else np.float32(operand) for operand in operands]
        result, missing = operands[0], np.isnan(operands[0])
        for operand in operands[1:]:
            result, missing = _LOGIC[symbol](result, operand), missing | np.isnan(operand)
        return booleans(self._column(node, result == 0 if symbol == "!" else result), missing)

    @staticmethod
    def _column(node: Node, value: Any) -> Any:
        if not isinstance(value, Categories) and np.ndim(value) != 1:
            raise node.error("This must involve a column of the data.")
        return value


def not_finite(label: str, values: Array, row_name: Callable[[int], str], row: int) -> DataError:
    """The error for a value that is infinite, or undefined although nothing that it is made of is missing."""
    problem = "infinite" if np.isinf(values[row]) else "undefined"
    if label.lstrip("'\"").startswith("cut("):
        remedy = "Its value lies outside the breaks: widen them, perhaps to -Inf or Inf, or set include.lowest=TRUE."
    else:
        remedy = "Correct the value, set it to missing to leave the row out, or use another transform."
    return DataError(f"{label} is {problem} in {row_name(row)}. {remedy}")
