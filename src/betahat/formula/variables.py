"""The variables of a formula: each is a factor, or numeric columns that are products of powers of some bases."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from betahat.arrays import MAX_COLUMNS
from betahat.formula.bases import Polynomial
from betahat.formula.factors import FactorSpec, factor_spec, indicator_spec, is_factor
from betahat.formula.names import FACTOR_CALLS, TRANSFORMS, column_nodes, data_arguments
from betahat.formula.syntax import Node, Parser
from betahat.formula.terms import too_large
from betahat.formula.transforms import MAX_DEGREE, transform_of

Monomial = tuple[tuple[int, int], ...]
"""A product of powers, as sorted pairs of a position in `Plan.bases` and an exponent. () is the constant 1."""


@dataclass(frozen=True)
class Base:
    """A numeric quantity that the design holds powers and products of."""

    node: Node
    column: int | None = None
    """Which column, where the node gives several."""


@dataclass(frozen=True, eq=False)
class Variable:
    """A factor, or one or more numeric columns."""

    node: Node
    factor: int | None
    """Its position in `Plan.factors`, if it is one."""
    monomials: tuple[Monomial, ...] = ((),)
    suffixes: tuple[str, ...] = ("",)
    """What follows a numeric variable's name in the name of each column."""


def multiply(monomials: Iterable[Monomial]) -> Monomial:
    """The product of monomials."""
    powers: dict[int, int] = {}
    for monomial in monomials:
        for base, power in monomial:
            powers[base] = powers.get(base, 0) + power
    return tuple(sorted(powers.items()))


class Variables:
    """Turns the operands of terms into variables, and numbers the bases and factors that they are made of."""

    def __init__(self, categorical: frozenset[str]) -> None:
        self.bases: list[Base] = []
        self.factors: list[FactorSpec] = []
        self._categorical = categorical
        self._places: dict[tuple[str, int | None], int] = {}
        self._numeric: dict[str, Variable] = {}

    def of(self, node: Node) -> tuple[Variable, ...]:
        """The variable that an operand stands for; two for `i(period, treat)`."""
        if not any(column_nodes(node)):
            raise node.error("A term must involve a column of the data.")
        if not node.calls("i"):
            return (
                self._factor(node, factor_spec(node)) if is_factor(node, self._categorical) else self._numbers(node),
            )
        spec, times = indicator_spec(node)
        indicators = self._factor(node.args[0], spec)
        if times is None:
            return (indicators,)
        # A column of truth values counts as 0 and 1 here, so only C() makes a second factor.
        return indicators, self._factor(times, factor_spec(times)) if times.calls(*FACTOR_CALLS) else self._numbers(
            times
        )

    def _factor(self, node: Node, spec: FactorSpec) -> Variable:
        self.factors.append(spec)
        return Variable(node, len(self.factors) - 1)

    def _numbers(self, node: Node) -> Variable:
        if node.key not in self._numeric:
            columns = self._columns(node)
            self._numeric[node.key] = Variable(node, None, tuple(columns.values()), tuple(columns))
        return self._numeric[node.key]

    def _columns(self, node: Node) -> dict[str, Monomial]:
        """A numeric variable's columns, by their suffixes."""
        if node.calls("poly") and len(data_arguments(node)) > 1:
            return self._polynomial_surface(node)
        if not node.calls(*TRANSFORMS) or (width := (transform := transform_of(node)).width) is None:
            return {"": self._monomial(node)}
        if isinstance(transform, Polynomial) and transform.raw:
            base = self._monomial(node.args[0])
            return {f"[{k}]": multiply([base] * k) for k in range(1, width + 1)}
        return {f"[{j + 1}]": ((self._base(node, j), 1),) for j in range(width)}

    def _polynomial_surface(self, call: Node) -> dict[str, Monomial]:
        """`poly(x, z, degree=)`: the products of each one's polynomials up to that total degree, as R's `polym`."""
        arguments = data_arguments(call)
        options = [node.text for node in call.args[len(arguments) :]]
        options += [f"{name}={node.text}" for name, node in call.keywords]
        calls = [Parser(f"poly({', '.join([node.text, *options])})").expression() for node in arguments]
        own = [[(), *self._columns(node).values()] for node in calls]
        degree = len(own[0]) - 1
        if math.comb(degree + len(own), degree) - 1 > MAX_COLUMNS or len(own) > MAX_DEGREE:
            raise call.error(too_large(call.label[:80], f"over {MAX_COLUMNS:,}"))
        return {
            f"[{'.'.join(map(str, degrees))}]": multiply(columns[k] for columns, k in zip(own, degrees, strict=True))
            for degrees in _degrees(len(own), degree)
            if any(degrees)
        }

    def _monomial(self, node: Node) -> Monomial:
        """Products and whole powers are kept as such, so that they can be computed exactly."""
        if node.calls("I") and len(node.args) == 1 and not node.keywords:
            return self._monomial(node.args[0])
        if node.kind == "chain" and set(node.value) == {"*"} and all(any(column_nodes(a)) for a in node.args):
            return multiply(map(self._monomial, node.args))
        if node.kind == "chain" and node.value == ("^",):
            base, exponent = node.args
            whole = exponent.kind == "number" and exponent.value in range(1, MAX_DEGREE + 1)
            if whole and not any(inner.value == ("^",) for inner in base.walk()):
                return multiply([self._monomial(base)] * int(exponent.value))
        return ((self._base(node, None), 1),)

    def _base(self, node: Node, column: int | None) -> int:
        place = self._places.setdefault((node.key, column), len(self.bases))
        if place == len(self.bases):
            self.bases.append(Base(node, column))
        return place


def _degrees(count: int, total: int) -> Iterator[tuple[int, ...]]:
    """All tuples of `count` degrees that add up to at most `total`. The first varies fastest."""
    if not count:
        yield ()
        return
    for last in range(total + 1):
        yield from ((*degrees, last) for degrees in _degrees(count - 1, total - last))
