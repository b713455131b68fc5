"""Undo a transformed response, such as log(y + 1) or asin(sqrt(y)), one operation at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from scipy import special

from betahat.arrays import Array
from betahat.errors import FormulaError
from betahat.formula.arguments import bind
from betahat.formula.evaluate import Evaluator, State
from betahat.formula.names import CONSTANTS, column_nodes
from betahat.formula.syntax import Node


class Step(Protocol):
    """A function that is monotone wherever it is continuous."""

    def value(self, v: Array) -> Array:
        """The function itself. Past an end of its domain it keeps the value that it has there."""

    def derivatives(self, v: Array) -> tuple[Any, Any]:
        """Its first and second derivatives."""

    def limit(self, v: Array, estimate: Array) -> Array:
        """The value of a confidence limit `v` that belongs to `estimate`. Across a pole it is infinite."""


_QUARTER_TURN = math.pi / 2
_Derivatives = Callable[[Array, Array], tuple[Any, Any]]
_FUNCTIONS: dict[str, tuple[Callable[[Array], Array], _Derivatives, float, float]] = {
    # Each function, its derivatives from its argument v and its value y, and the ends of its domain.
    "exp": (np.exp, lambda v, y: (y, y), -math.inf, math.inf),
    "expm1": (np.expm1, lambda v, y: (np.exp(v), np.exp(v)), -math.inf, math.inf),
    "expit": (special.expit, lambda v, y: (s := y * special.expit(-v), s * (1 - 2 * y)), -math.inf, math.inf),
    "sinh": (np.sinh, lambda v, y: (np.cosh(v), y), -math.inf, math.inf),
    "log": (np.log, lambda v, y: (1 / v, -1 / v**2), 0, math.inf),
    "log1p": (np.log1p, lambda v, y: (1 / (1 + v), -1 / (1 + v) ** 2), -1, math.inf),
    "sin": (np.sin, lambda v, y: (np.cos(v), -y), -_QUARTER_TURN, _QUARTER_TURN),
    "cos": (np.cos, lambda v, y: (-np.sin(v), -y), 0, math.pi),
    "tan": (np.tan, lambda v, y: (1 + y * y, 2 * y * (1 + y * y)), -_QUARTER_TURN, _QUARTER_TURN),
    "tanh": (np.tanh, lambda v, y: (s := np.cosh(v) ** -2, -2 * y * s), -math.inf, math.inf),
    "atanh": (np.arctanh, lambda v, y: (1 / (1 - v * v), 2 * v / (1 - v * v) ** 2), -1, 1),
}
_UNDONE_BY = {
    "log1p": "expm1",
    "exp": "log",
    "expm1": "log1p",
    "logit": "expit",
    "qlogis": "expit",
    "tanh": "atanh",
    "atanh": "tanh",
    "asin": "sin",
    "acos": "cos",
    "atan": "tan",
    "asinh": "sinh",
}
_LOG_BASES = {"log": math.e, "log2": 2.0, "log10": 10.0}


@dataclass(frozen=True)
class Elementary:
    """One of the functions in `_FUNCTIONS`."""

    name: str

    def value(self, v: Array) -> Array:
        function, _, low, high = _FUNCTIONS[self.name]
        return function(v if low == -math.inf else np.clip(v, low, high))

    def derivatives(self, v: Array) -> tuple[Any, Any]:
        _, derivatives, low, high = _FUNCTIONS[self.name]
        first, second = derivatives(v, self.value(v))
        outside = (v < low) | (v > high)
        return np.where(outside, 0, first), np.where(outside, 0, second)

    def limit(self, v: Array, estimate: Array) -> Array:
        return self.value(v)


@dataclass(frozen=True)
class Root:
    """The inverse of y^power. Only an odd power allows y to be negative."""

    power: float

    def _argument(self, v: Array) -> Array:
        return v if self.power % 2 == 1 else np.maximum(v, 0)

    def value(self, v: Array) -> Array:
        v = self._argument(v)
        return np.asarray(np.copysign(np.abs(v) ** (1 / self.power), v))

    def derivatives(self, v: Array) -> tuple[Any, Any]:
        k, v = 1 / self.power, self._argument(v)
        return k * np.abs(v) ** (k - 1), k * (k - 1) * np.abs(v) ** (k - 2) * np.sign(v)

    def limit(self, v: Array, estimate: Array) -> Array:
        return self.value(np.where(v * estimate < 0, 0 * estimate, v) if self.power < 0 else v)


@dataclass(frozen=True)
class Fractional:
    """(a v + b) / (c v + d), which is a straight line where c is 0."""

    a: float
    b: float
    c: float = 0.0
    d: float = 1.0

    def value(self, v: Array) -> Array:
        if not self.c:
            return (self.a * v + self.b) / self.d
        return np.where(np.isinf(v), self.a / self.c, (self.a * v + self.b) / (self.c * v + self.d))

    def derivatives(self, v: Array) -> tuple[Any, Any]:
        below = self.c * v + self.d if self.c else np.full_like(v, self.d)
        slope = (self.a * self.d - self.b * self.c) / below / below
        return slope, -2 * self.c * slope / below

    def limit(self, v: Array, estimate: Array) -> Array:
        if not self.c:
            return self.value(v)
        crosses = (self.c * v + self.d) * (self.c * estimate + self.d) <= 0
        return np.where(crosses, np.inf * (v - estimate) * (self.a * self.d - self.b * self.c), self.value(v))

    def inverse(self) -> Fractional:
        """The inverse function, which has the same form."""
        return Fractional(self.d, -self.b, -self.c, self.a)


@dataclass(frozen=True)
class Undoing:
    """The steps that take a response inwards to `inner`, which is a column if they get all the way."""

    steps: tuple[Step, ...]
    inner: Node
    logged: str = ""
    """Where the response is a + b log(q): this q in words."""
    log_factor: float = 1.0
    """1 / b, which turns a difference in the response into the logarithm of a ratio of q's."""
    odds: bool = False
    """Whether q is the odds of `inner`."""
    even_bases: tuple[Node, ...] = ()
    """What is raised to an even power. The steps take it to be positive."""


def undo(response: Node, state: State) -> Undoing:
    """Take a response apart from the outside in. `state` holds the constants that its transforms have learnt."""
    columns = {node.value for node in column_nodes(response)} - CONSTANTS.keys()
    peeler = _Peeler(Evaluator(dict.fromkeys(columns, np.full(1, np.nan)), state))
    steps: list[Step] = []
    node, logged, factor, after_log = _bare(response), "", 1.0, 0
    even_bases: list[Node] = []
    with np.errstate(all="ignore"):
        while (peeled := peeler.outermost(node)) is not None:
            node = _bare(peeled[1])
            for step in peeled[0]:
                lines = [line for line in steps if isinstance(line, Fractional) and not line.c]
                if isinstance(step, Elementary) and step.name in ("exp", "expm1", "expit") and lines == steps:
                    logged = f"1 + {node.label}" if step.name == "expm1" else node.label
                    factor, after_log = math.prod(line.a / line.d for line in lines), len(steps)
                if isinstance(step, Root) and step.power % 2 == 0:
                    even_bases.append(node)
                steps.append(step)
    odds = bool(logged) and _are_log_odds(steps[after_log:])
    return Undoing(tuple(steps), node, node.label if odds else logged, factor, odds, tuple(even_bases))


def _are_log_odds(steps: list[Step]) -> bool:
    """Whether the steps undo logit(p), or log(p / (m - p)) for a constant m."""
    last = steps[-1]
    return steps[0] == Elementary("expit") or (
        len(steps) == 2 and isinstance(last, Fractional) and not last.b and last.c * last.d > 0
    )


def box_cox_steps(power: float) -> list[Step]:
    """Those that undo Box and Cox's transform, as exp(log1p(λ v) / λ), which keeps its digits for a λ near 0."""
    logarithm: list[Step] = [Fractional(power, 0), Elementary("log1p"), Fractional(1, 0, 0, power)] if power else []
    return [*logarithm, Elementary("exp")]


def _bare(node: Node) -> Node:
    return _bare(node.args[0]) if node.calls("I") and len(node.args) == 1 else node


_Peeled = tuple[list[Step], Node] | None
"""The steps that undo a node's outermost operation and the operand that they lead to, if there are such."""
_Quotient = tuple[Array, Array]
"""The coefficients of a numerator and a denominator that are polynomials in one operand, lowest power first."""


class _Peeler:
    def __init__(self, evaluator: Evaluator) -> None:
        """The `evaluator` has NaN for every column, so that only a constant comes out finite."""
        self._evaluator = evaluator

    def _constant(self, node: Node) -> float | None:
        try:
            value = float(np.ravel(self._evaluator.number(node))[0])
        except FormulaError:
            return None
        return value if math.isfinite(value) else None

    def outermost(self, node: Node) -> _Peeled:
        if node.kind == "call":
            return self._call(node)
        if node.kind == "chain" and node.value == ("^",):
            base, power = map(self._constant, node.args)
            if power:
                return [Root(power)], node.args[0]
            if base is not None and 0 < base != 1:
                return [Elementary("log"), Fractional(1, 0, 0, math.log(base))], node.args[1]
        elif node.kind in ("chain", "prefix"):
            return self._arithmetic(node) or self._difference_of_logs(node)
        return None

    def _call(self, node: Node) -> _Peeled:
        name, inner = node.value.replace("arc", "a", 1), node.args[0]
        if name in _UNDONE_BY and len(node.args) == 1:
            return [Elementary(_UNDONE_BY[name])], inner
        if name in _LOG_BASES:
            given = bind(node, ("base",))
            base = self._constant(given["base"]) if given else _LOG_BASES[name]
            return None if base is None else ([Fractional(math.log(base), 0), Elementary("exp")], inner)
        if name in ("sqrt", "power") and (power := 0.5 if name == "sqrt" else self._constant(node.args[-1])):
            return [Root(power)], inner
        if name in ("center", "scale"):
            centre, spread = self._evaluator.state[node.key]
            return [Fractional(spread, centre)], inner
        if name == "boxcox":
            return box_cox_steps(self._constant(bind(node, ("lmbda",))["lmbda"]) or 0.0), inner
        return None

    def _arithmetic(self, node: Node) -> _Peeled:
        """Sums, products and quotients in which one operand stands, perhaps twice as in p / (1 - p)."""
        operands: dict[str, Node] = {}
        return _undone_quotient(self._quotient(node, operands), operands) if _is_arithmetic(node) else None

    def _difference_of_logs(self, node: Node) -> _Peeled:
        """log(p) - log(1 - p)."""
        if node.value != ("-",) or not all(arg.calls("log") and not arg.args[1:] + arg.keywords for arg in node.args):
            return None
        operands: dict[str, Node] = {}
        first, second = (self._quotient(arg.args[0], operands) for arg in node.args)
        peeled = _undone_quotient(_combined(first, "/", second), operands)
        return peeled and ([Elementary("exp"), *peeled[0]], peeled[1])

    def _quotient(self, node: Node, operands: dict[str, Node]) -> _Quotient:
        """Whatever is neither a constant nor arithmetic is added to `operands`."""
        node, one = _bare(node), np.ones(1)
        if (value := self._constant(node)) is not None:
            return np.array([value]), one
        if not _is_arithmetic(node):
            operands[node.key] = node
            return np.array([0.0, 1.0]), one
        result = self._quotient(node.args[0], operands)
        if node.kind == "prefix":
            return (-result[0], result[1]) if node.value == "-" else result
        for symbol, operand in zip(node.value, node.args[1:], strict=True):
            result = _combined(result, symbol, self._quotient(operand, operands))
        return result


def _is_arithmetic(node: Node) -> bool:
    return node.kind in ("chain", "prefix") and set(node.value) <= set("+-*/")


def _combined(left: _Quotient, symbol: str, right: _Quotient) -> _Quotient:
    (a, b), (c, d) = left, right[::-1] if symbol == "/" else right
    if symbol in "*/":
        return np.convolve(a, c), np.convolve(b, d)
    return np.polynomial.polynomial.polyadd(np.convolve(a, d), np.convolve(b, c if symbol == "+" else -c)), np.convolve(
        b, d
    )


def _undone_quotient(quotient: _Quotient, operands: dict[str, Node]) -> _Peeled:
    if len(operands) != 1 or any(part[2:].any() for part in quotient):
        return None
    (b, a), (d, c) = ([*part.tolist(), 0.0][:2] for part in quotient)
    return ([Fractional(a, b, c, d).inverse()], next(iter(operands.values()))) if a * d != b * c else None
