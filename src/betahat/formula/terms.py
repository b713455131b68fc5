"""R's algebra of terms: what `a * b`, `(a + b)^2` or `. - c` stand for."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

from betahat.arrays import MAX_COLUMNS
from betahat.errors import FormulaError
from betahat.formula.names import column_nodes
from betahat.formula.parts import IV_FORM, Formula, Grouping, is_random
from betahat.formula.syntax import Node, name_node

MAX_LEVELS = 250_000
_MAX_PRODUCTS = 2_000_000  # pairs of terms that one ':' may multiply, which takes about a second

Term = frozenset[int]
Terms = dict[Term, None]
"""An ordered set."""


@dataclass(frozen=True)
class RandomTerm:
    """Effects that vary over the levels of one grouping. `(x | a/b)` makes two, for `a` and for `a:b`."""

    grouping: Grouping
    effects: Node
    """What stands before the bar. Like a formula's right side, it has an intercept unless that is removed."""
    correlated: bool
    """False for `(x || g)`, in which each coded column has a variance and there are no covariances."""

    @property
    def label(self) -> str:
        """The term's name, such as "(1 | a:b)"."""
        return f"({self.effects.label} {'|' if self.correlated else '||'} {self.grouping.label})"

    @property
    def text(self) -> str:
        """The term as a formula has to spell it."""
        groups = ":".join(node.text for node in self.grouping.factors)
        return f"({self.effects.text} {'|' if self.correlated else '||'} {groups})"


@dataclass(frozen=True)
class Expansion:
    """The terms of a formula's fixed part, before it is known which variables are factors."""

    variables: tuple[Node, ...]
    terms: tuple[tuple[int, ...], ...]
    """Positions in `variables`; main effects first, then two-way interactions, and so on."""
    intercept: bool
    offsets: tuple[Node, ...]
    random: tuple[RandomTerm, ...]
    endogenous: tuple[tuple[int, ...], ...]
    instruments: tuple[tuple[int, ...], ...]
    """The excluded instruments. The variables of these terms, and of the endogenous, are in their written order."""


def expand(formula: Formula, dot: Sequence[str]) -> Expansion:
    """The formula's terms, where '.' stands for the columns `dot`."""
    algebra = _Algebra(dot, formula.legacy)
    found = algebra.terms(formula.right, True)
    variables = [node for _, node in algebra.variables.values()]
    offsets, terms, random = [], [], []
    for term in sorted(found, key=len):
        nodes = [variables[i] for i in sorted(term)]
        for node in nodes:
            if node.calls("offset") and len(nodes) > 1:
                raise node.error("An offset cannot be part of an interaction. Add it on its own.")
            if is_random(node) and len(nodes) > 1:
                raise node.error(
                    "A random term cannot be part of an interaction. Add it on its own, as in 'y ~ x + (x | g)'. "
                    "For the logical 'or', write I(a | b)."
                )
            if formula.left is not None and node.key == formula.left.key and len(nodes) == 1:
                raise node.error("The response cannot also be a term. Remove it from the right side.")
        if nodes[0].calls("offset"):
            offsets.append(nodes[0])
        elif is_random(nodes[0]):
            random += _random_terms(nodes[0])
        else:
            terms.append(tuple(sorted(term)))
    endogenous, instruments = (_side_terms(side, algebra) for side in (formula.endogenous, formula.instruments))
    controls = set(map(frozenset, terms))
    instruments = tuple(term for term in instruments if frozenset(term) not in controls)
    variables = [node for _, node in algebra.variables.values()]
    expansion = Expansion(
        tuple(variables), tuple(terms), algebra.intercept, tuple(offsets), tuple(random), endogenous, instruments
    )
    if formula.endogenous is not None:
        _check_sides(formula, expansion)
    return expansion


def _side_terms(side: Node | None, shared: _Algebra) -> tuple[tuple[int, ...], ...]:
    """The terms of the endogenous or the instrument part, with their variables numbered as in the fixed part."""
    if side is None:
        return ()
    algebra = _Algebra(())
    found = algebra.terms(side, True)
    nodes = [node for _, node in algebra.variables.values()]
    for node in [*nodes, *(inner for inner in side.walk() if inner.kind == "dot")]:
        if node.kind == "dot" or node.calls("offset") or is_random(node):
            raise node.error(f"This belongs before the first bar, among the controls w of {IV_FORM}.")
    if not algebra.intercept:
        raise side.error("The intercept is removed before the first bar, as in 'y ~ 0 + w | x ~ z'.")
    places = [min(shared.variable(node)) for node in nodes]
    return tuple(tuple(places[i] for i in sorted(term)) for term in sorted(found, key=len))


def _check_sides(formula: Formula, expansion: Expansion) -> None:
    """An endogenous variable among the controls or the instruments would be taken for exogenous."""
    assert formula.endogenous is not None
    variables, endogenous = expansion.variables, set(map(frozenset, expansion.endogenous))
    if not endogenous:
        raise formula.endogenous.error(
            f"Name the endogenous variables here, the x of {IV_FORM}. Without any, use lm()."
        )
    for term in (*expansion.endogenous, *expansion.instruments):
        if len(term) == 1 and formula.left is not None and variables[term[0]].key == formula.left.key:
            raise variables[term[0]].error("The response cannot also be a term. Remove it from the right side.")
    for term in expansion.instruments:
        if frozenset(term) in endogenous:
            label = ":".join(variables[i].label for i in term)
            raise FormulaError(f"{label} cannot be its own instrument. If it is exogenous, it is a w in {IV_FORM}.")
    columns = ({name.value for i in term for name in column_nodes(variables[i])} for term in endogenous)
    tainted = {name for own in columns if len(own) == 1 for name in own}
    for term in expansion.terms:
        names = (name for i in term for name in column_nodes(variables[i]))
        if frozenset(term) in endogenous or any(name.value in tainted for name in names):
            raise variables[term[-1]].error(
                f"{':'.join(variables[i].label for i in term)} stands among the controls, but is endogenous. Keep "
                f"endogenous terms after the bar: {IV_FORM}. An interaction needs an instrument of its own, as in "
                "'y ~ w | x + x:w ~ z + z:w'."
            )


def _random_terms(node: Node) -> list[RandomTerm]:
    effects, groups = node.args[0], node.args[-1]
    if len(node.args) > 2 or any(inner.kind == "dot" or is_random(inner) for inner in (effects, groups)):
        raise node.error("A random term names its effects, then one bar, then its groups, as in (1 + x | g).")
    algebra = _Algebra(())
    found = algebra.terms(groups, True)
    if not found:
        raise groups.error("This does not name groups. Name a column, or several joined by ':' or '/'.")
    factors = [factor for _, factor in algebra.variables.values()]
    groupings = [Grouping.of([factors[i] for i in sorted(term)]) for term in found]
    return [RandomTerm(grouping, effects, node.value == ("|",)) for grouping in groupings]


def too_large(term: str, columns: str) -> str:
    """The message for a design with too many columns, which `term` is most to blame for."""
    return (
        f"The term {term} makes the design too large: {columns} columns, and the limit is {MAX_COLUMNS:,}, "
        f"or {MAX_LEVELS:,} where all but a few belong to one factor with repeated levels. "
        "Leave out identifiers, pool rare levels, or lower the order of the interactions. "
        "lm, glm and iv absorb factors of any size after a bar, as in 'y ~ x | worker + firm'."
    )


class _Algebra:
    """Wilkinson and Rogers's (1973) rules for the operators between terms. A term is a set of numbered variables."""

    def __init__(self, dot: Sequence[str], legacy: bool = False) -> None:
        self.dot, self.legacy = dot, legacy
        self.variables: dict[str, tuple[int, Node]] = {}
        self.intercept = True

    def terms(self, node: Node, adding: bool) -> Terms:
        """The terms that an expression stands for. `adding` is False under a minus sign, where 1 means no intercept."""
        if node.kind == "dot":
            return self._limited(node, (self.variable(name_node(name)) for name in self.dot))
        if node.kind in ("name", "call") or is_random(node):
            return {self.variable(node): None}
        if node.kind == "number" and node.value in (0, 1):
            self.intercept = adding == (node.value == 1)
            return {}
        if node.kind == "prefix" and node.value in "+-":
            inner = self.terms(node.args[0], adding == (node.value == "+"))
            return inner if node.value == "+" else {}
        if node.kind != "chain":
            raise node.error("This is not a term. Name a column, or put arithmetic inside I(), as in I(2 * x).")
        left = self.terms(node.args[0], adding)
        for operator, operand in zip(node.value, node.args[1:], strict=True):
            if operator == "+":
                left.update(self.terms(operand, adding))
                self._check_size(node, left)
            elif operator == "-":
                for term in self.terms(operand, not adding):
                    left.pop(term, None)
            elif operator == "^":
                left = self._power(node, left, operand)
            else:
                left = self._combine(node, operator, left, operand, adding)
        return left

    def _combine(self, node: Node, operator: str, left: Terms, operand: Node, adding: bool) -> Terms:
        if operator not in (":", "*", "/", "%in%"):
            raise node.error(f"{operator!r} does not join terms. Put a calculation inside I(), as in I(x > 0).")
        right = self.terms(operand, adding)
        if not left or not right:
            raise node.error(f"{operator!r} needs a term on each side. Put arithmetic inside I().")
        if operator == "%in%":
            within = frozenset().union(*right)
            return {term | within: None for term in left}
        if operator == "/":
            within = frozenset().union(*left)
            return self._limited(node, chain(left, (within | term for term in right)))
        products = self._products(node, left, right)
        return products if operator == ":" else self._limited(node, chain(left, right, products))

    def _power(self, node: Node, base: Terms, exponent: Node) -> Terms:
        if exponent.kind != "number" or exponent.value < 1 or not exponent.value.is_integer():
            raise exponent.error(
                f"The order of interactions is a whole number from 1. For a power, use I({node.text})."
            )
        has_dot = any(inner.kind == "dot" for inner in node.args[0].walk())
        if len(base) == 1 and exponent.value > 1 and not has_dot and not self.legacy:
            raise node.error(
                "Outside I(), '^' crosses terms with each other, and there is only one here. "
                f"For a power, write I({node.text})."
            )
        result = base
        for _ in range(min(int(exponent.value), len(base)) - 1):
            result = self._products(node, base, result)
        return result

    def _products(self, node: Node, left: Terms, right: Terms) -> Terms:
        if len(left) * len(right) > _MAX_PRODUCTS:
            raise self._refusal(node)
        return self._limited(node, (a | b for a in left for b in right))

    def variable(self, node: Node) -> Term:
        """The term of one variable, which is numbered when it is first met."""
        return frozenset([self.variables.setdefault(node.key, (len(self.variables), node))[0]])

    def _limited(self, node: Node, terms: Iterable[Term]) -> Terms:
        found: Terms = {}
        for term in terms:
            found[term] = None
            self._check_size(node, found)
        return found

    def _check_size(self, node: Node, terms: Terms) -> None:
        if len(terms) > MAX_COLUMNS:
            raise self._refusal(node)

    @staticmethod
    def _refusal(node: Node) -> FormulaError:
        return node.error(too_large(node.label[:80], f"over {MAX_COLUMNS:,}"))
