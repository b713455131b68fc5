"""What a formula's terms are made of, once it is known which columns are factors."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

from betahat.arrays import MAX_COLUMNS
from betahat.data.columns import level_label
from betahat.errors import DataError, suggestion
from betahat.formula.arguments import bind, constant, constants
from betahat.formula.evaluate import FACTOR_CALLS, column_nodes, is_logical
from betahat.formula.parts import Formula, parse_formula, random_nodes
from betahat.formula.syntax import Node
from betahat.formula.terms import MAX_LEVELS, Expansion, RandomTerm, expand, too_large
from betahat.formula.transforms import MAX_DEGREE, TRANSFORMS, Polynomial, transform_of

CODINGS = ("treatment", "sum", "helmert", "poly", "full")

_MANY_LEVELS = 32

Monomial = tuple[tuple[int, int], ...]
"""A product of powers, as sorted pairs of a position in `Plan.bases` and an exponent. () is the constant 1."""


@dataclass(frozen=True)
class Base:
    """A numeric quantity that the design holds powers and products of."""

    node: Node
    column: int | None = None
    """Which column, where the node gives several."""


@dataclass(frozen=True)
class FactorSpec:
    label: str
    values: Node
    coding: str = "treatment"
    reference: str | None = None
    order: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Variable:
    """A factor, or one or more numeric columns."""

    node: Node
    factor: int | None
    monomials: tuple[Monomial, ...] = ((),)
    numbered: bool = False


@dataclass(frozen=True)
class Term:
    label: str
    variables: tuple[Variable, ...]
    factors: tuple[int, ...]
    full: tuple[bool, ...]
    """For each factor, whether every level has a column, instead of contrasts."""

    @property
    def text(self) -> str:
        return ":".join(variable.node.text for variable in self.variables) or "1"

    def width(self, level_counts: Sequence[int]) -> int:
        numeric = math.prod(len(variable.monomials) for variable in self.variables)
        return numeric * math.prod(
            level_counts[f] - (not full) for f, full in zip(self.factors, self.full, strict=True)
        )


@dataclass(frozen=True)
class Piece:
    """The columns of a term that share one monomial."""

    term: int
    factors: tuple[int, ...]
    full: tuple[bool, ...]
    monomial: Monomial
    choice: tuple[int, ...]
    """Which column of each of the term's variables; 0 for a factor."""


def multiply(monomials: Iterable[Monomial]) -> Monomial:
    powers: dict[int, int] = {}
    for monomial in monomials:
        for base, power in monomial:
            powers[base] = powers.get(base, 0) + power
    return tuple(sorted(powers.items()))


class Plan:
    """The terms in R's order and coding. `terms[0]` is the intercept where there is one."""

    def __init__(self, formula: Formula, dot: tuple[str, ...], categorical: frozenset[str], response: str) -> None:
        self.recipe = (formula, dot, categorical, response)
        self.formula = formula
        self.dot = dot
        self.categorical = categorical
        self._bases: dict[tuple[str, int | None], int] = {}
        self._checked: tuple[tuple[int, ...] | None, int] = None, 0
        self.bases: list[Base] = []
        self.factors: list[FactorSpec] = []

        expansion = _expansion(formula, dot)
        self.absorbed, self.random = formula.absorbed, expansion.random
        self.intercept = expansion.intercept and not self.absorbed
        """Whether a column holds the constant. Absorbed effects span it, so they take the intercept's place."""
        self.random_plans = tuple(_effects_plan(term, categorical) for term in self.random)
        self.groupings = (*(term.grouping for term in self.absorbed), *(term.grouping for term in self.random))
        for offset in expansion.offsets:
            bind(offset, ())
        self.offsets = tuple(offset.args[0] for offset in expansion.offsets)
        used = sorted({i for term in expansion.terms for i in term})
        variables = {i: self._variable(expansion.variables[i]) for i in used}
        self.variables = tuple(variables.values())
        self.terms = self._coded([tuple(variables[i] for i in term) for term in expansion.terms])
        self.check_size([2] * len(self.factors))
        self.pieces = tuple(self._pieces())

        self.responses: tuple[Node, ...] = ()
        self.response_factor: FactorSpec | None = None
        if formula.left is not None and response != "none":
            left = formula.left
            if response == "any" and self._is_factor(left):
                self.response_factor = _factor_spec(left)
            else:
                self.responses = left.args if left.calls("cbind") and left.args else (left,)

        self.predictor_nodes = (*(variable.node for variable in self.variables), *self.offsets)
        self.predictor_names = _names(self.predictor_nodes)
        answers = (self.response_factor.values,) if self.response_factor else self.responses
        self.response_names = _names(answers)
        parts = _part_nodes(formula, expansion)
        self.part_names = _names(parts)
        """The columns that the absorbed, random and instrument parts read."""
        calls = (inner for node in (*self.predictor_nodes, *answers, *parts) for inner in node.walk())
        self.transforms = tuple({node.key: node for node in calls if node.calls(*TRANSFORMS)}.values())
        calculations = (*(base.node for base in self.bases), *(f.values for f in self.factors), *self.offsets, *answers)
        self.calculated_names = _names(node for node in calculations if node.kind != "name")

    def __reduce__(self) -> tuple[object, ...]:
        return plan_of, self.recipe

    @property
    def labels(self) -> list[str]:
        return [term.label for term in self.terms if term.variables]

    @property
    def response_label(self) -> str:
        return "y" if self.formula.left is None else self.formula.left.label

    @property
    def response_text(self) -> str:
        return "" if self.formula.left is None else self.formula.left.text

    def formula_text(self, response: str | None = None, terms: Sequence[str] | None = None) -> str:
        """The formula with another response or other terms."""
        parts = [term.text for term in self.terms if term.variables] if terms is None else list(terms)
        parts += [*(f"offset({node.text})" for node in self.offsets), *(term.text for term in self.random)]
        fixed = " + ".join(parts if self.intercept or self.absorbed else ["0", *parts]) or "1"
        return f"{response or self.response_text} ~ {fixed} {self.formula.further_text}".rstrip()

    def check_size(self, level_counts: Sequence[int], qualifier: str = "", rows: float = math.inf) -> int:
        """The number of columns, if that is within the limit. Nearly as many as `rows` give an identifier away."""
        counts = tuple(level_counts)
        if (checked := self._checked)[0] != counts or checked[1] > MAX_COLUMNS:
            widths = [term.width(counts) for term in self.terms]
            width, eliminated = sum(widths), self.eliminated_term(counts)
            dense = width if eliminated is None else width - widths[eliminated]
            if width > MAX_COLUMNS and (width > min(MAX_LEVELS, 0.75 * rows) or width * dense > MAX_COLUMNS**2):
                raise DataError(too_large(self.terms[widths.index(max(widths))].label, f"{qualifier}{width:,}"))
            checked = self._checked = counts, width
        return checked[1]

    def eliminated_term(self, level_counts: Sequence[int]) -> int | None:
        """The place of a term of indicator columns that is large enough to be worth eliminating first."""
        widths = [term.width(level_counts) for term in self.terms]
        disjoint = [
            place
            for place, term in enumerate(self.terms)
            if 0 < len(term.factors) == len(term.variables)
            and all(
                full or self.factors[f].coding == "treatment" for f, full in zip(term.factors, term.full, strict=True)
            )
        ]
        if (place := max(disjoint, key=widths.__getitem__, default=None)) is None or widths[place] < _MANY_LEVELS:
            return None
        return place if 3 * widths[place] >= sum(widths) or sum(widths) > MAX_COLUMNS else None

    def _is_factor(self, node: Node) -> bool:
        while node.calls("I") and len(node.args) == 1:
            node = node.args[0]
        return is_logical(node) or node.calls(*FACTOR_CALLS) or (node.kind == "name" and node.value in self.categorical)

    def _variable(self, node: Node) -> Variable:
        if not any(column_nodes(node)):
            raise node.error("A term must involve a column of the data.")
        if self._is_factor(node):
            self.factors.append(_factor_spec(node))
            return Variable(node, len(self.factors) - 1)
        if not node.calls(*TRANSFORMS) or (width := transform_of(node).width) is None:
            return Variable(node, None, (self._monomial(node),))
        transform = transform_of(node)
        if isinstance(transform, Polynomial) and transform.raw:
            base = self._monomial(node.args[0])
            return Variable(node, None, tuple(multiply([base] * k) for k in range(1, width + 1)), True)
        return Variable(node, None, tuple(((self._base(node, j), 1),) for j in range(width)), True)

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
        place = self._bases.setdefault((node.key, column), len(self.bases))
        if place == len(self.bases):
            self.bases.append(Base(node, column))
        return place

    def _coded(self, terms: list[tuple[Variable, ...]]) -> tuple[Term, ...]:
        """A factor has contrasts where earlier terms span the rest of its term, and else all its levels.

        R also counts an earlier term with further numeric variables, which does not span it.
        """
        coded = [Term("Intercept", (), (), ())] if self.intercept else []
        earlier: dict[frozenset[Variable], dict[frozenset[int], None]] = {frozenset(): {frozenset(): None}}
        needs_constant = not self.intercept and not self.absorbed
        for variables in terms:
            factors = tuple(variable.factor for variable in variables if variable.factor is not None)
            alike = earlier.setdefault(frozenset(v for v in variables if v.factor is None), {})
            full = []
            for factor in factors:
                rest = frozenset(factors) - {factor}
                spanned = rest in alike or any(rest <= other for other in alike)
                full.append(needs_constant or not spanned or self.factors[factor].coding == "full")
                needs_constant = False
            alike[frozenset(factors)] = None
            coded.append(Term(":".join(v.node.label for v in variables), variables, factors, tuple(full)))
        return tuple(coded)

    def _pieces(self) -> Iterable[Piece]:
        for place, term in enumerate(self.terms):
            # The first variable varies fastest, as in R.
            for reverse in product(*(range(len(v.monomials)) for v in reversed(term.variables))):
                choice = reverse[::-1]
                monomial = multiply(v.monomials[j] for v, j in zip(term.variables, choice, strict=True))
                yield Piece(place, term.factors, term.full, monomial, choice)


_expansion = lru_cache(maxsize=256)(expand)


@lru_cache(maxsize=256)
def plan_of(formula: Formula, dot: tuple[str, ...], categorical: frozenset[str], response: str) -> Plan:
    """`response` is "numbers", "any" where a factor may be the response, or "none" to ignore it."""
    return Plan(formula, dot, categorical, response)


@lru_cache(maxsize=256)
def names_used(formula: Formula, dot: tuple[str, ...], response: str) -> tuple[str, ...]:
    """The columns that the model reads. One that is only subtracted is not among them."""
    expansion = _expansion(formula, dot)
    used = sorted({i for term in expansion.terms for i in term})
    left = () if formula.left is None or response == "none" else (formula.left,)
    parts = _part_nodes(formula, expansion)
    return _names([*left, *(expansion.variables[i] for i in used), *expansion.offsets, *parts])


def parts_of(formula: Formula) -> list[str]:
    """Which of "instruments", "random" and "absorbed" the formula has."""
    found = {
        "instruments": formula.instruments is not None,
        "random": bool(random_nodes(formula.right)),
        "absorbed": bool(formula.absorbed),
    }
    return [part for part, present in found.items() if present]


def _part_nodes(formula: Formula, expansion: Expansion) -> list[Node]:
    random = [node for term in expansion.random for node in (term.effects, *term.grouping.factors)]
    return [*random, *formula.further_nodes]


def _effects_plan(term: RandomTerm, categorical: frozenset[str]) -> Plan:
    plan = plan_of(parse_formula(f"~ {term.effects.text}"), (), categorical, "none")
    if not plan.terms or plan.offsets or plan.random:
        raise term.effects.error("A random term needs effects before its bar, as in (1 | g) or (0 + x | g).")
    return plan


def _names(nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.value for node in nodes for name in column_nodes(node)))


def _factor_spec(node: Node) -> FactorSpec:
    if not node.calls(*FACTOR_CALLS):
        return FactorSpec(node.label, node)
    given = bind(node, ("coding", "ref", "levels"))
    coding, reference = "treatment", given.get("ref")
    if (chosen := given.get("coding")) is not None:
        coding = str(chosen.value).lower().removeprefix("contr.")
        if coding not in CODINGS:
            raise chosen.error(f"There is no such coding. {suggestion(coding, CODINGS)}")
        inner = [*chosen.args, *(value for _, value in chosen.keywords)]
        if len(inner) + (reference is not None) > 1:
            raise chosen.error("Give one reference level.")
        reference = inner[0] if inner else reference
    if reference is not None and coding not in ("treatment", "sum"):
        raise reference.error(f"The {coding} coding has no reference level.")
    order = tuple(map(level_label, constants(given["levels"]))) if "levels" in given else ()
    label = None if reference is None else level_label(constant(reference))
    return FactorSpec(node.label, node.args[0], coding, label, order)
