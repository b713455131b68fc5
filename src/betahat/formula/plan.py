"""What a formula's terms are made of, once it is known which columns are factors."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Literal

from betahat.arrays import MAX_COLUMNS
from betahat.errors import DataError
from betahat.formula.arguments import bind
from betahat.formula.factors import FactorSpec, factor_spec, is_factor
from betahat.formula.names import (
    CHOICES,
    LAGS,
    MISSING_TESTS,
    SUMMARIES,
    TRANSFORMS,
    column_nodes,
    lag_calls,
    named_columns,
)
from betahat.formula.parts import Formula, parse_formula
from betahat.formula.syntax import Node
from betahat.formula.terms import MAX_LEVELS, Expansion, RandomTerm, expand, too_large
from betahat.formula.variables import Monomial, Variable, Variables, multiply

_MANY_LEVELS = 32  # speed: from this many columns on, a factor is worth eliminating first
_IDENTIFIER_SHARE = 0.75  # a factor with more levels than this share of the rows names rows, not groups

Role = Literal["exogenous", "instrument", "endogenous"]
"""Without instruments, every term is exogenous."""


@dataclass(frozen=True)
class Term:
    """A product of variables, with each of its factors coded by contrasts or by all its levels."""

    label: str
    text: str
    """The term as a formula has to spell it."""
    variables: tuple[Variable, ...]
    factors: tuple[int, ...]
    """Positions in `Plan.factors`."""
    omitted: tuple[int, ...]
    """For each factor, how many of its levels have no column."""
    by_level: tuple[bool, ...]
    """For each factor, whether its columns are named `[level]`, as indicators, rather than as contrasts."""
    written_order: tuple[int, ...] = ()
    """The places in `variables`, in the order in which a column's name lists them."""
    role: Role = "exogenous"

    @property
    def full(self) -> tuple[bool, ...]:
        """For each factor, whether every level has a column."""
        return tuple(not count for count in self.omitted)

    def width(self, level_counts: Sequence[int]) -> int:
        """The number of columns, given the number of levels of each of the plan's factors."""
        numeric = math.prod(len(variable.monomials) for variable in self.variables)
        return numeric * math.prod(
            max(level_counts[f] - omitted, 0) for f, omitted in zip(self.factors, self.omitted, strict=True)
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
    role: Role


_Written = dict[Node, tuple[Variable, ...]]
"""A term's operands as they are written, each with its variables."""


class Plan:
    """The terms of a formula's fixed part in R's order and coding. `terms[0]` is the intercept where there is one.

    The terms of an IV formula are the controls, any instruments, and the endogenous terms, in that order. The last two
    kinds are each coded as if they alone followed the controls. `plan_of` makes one, and describes the parameters.
    """

    def __init__(
        self,
        formula: Formula,
        dot: tuple[str, ...],
        categorical: frozenset[str],
        response: str,
        dropped: frozenset[tuple[int, int]],
        with_instruments: bool,
    ) -> None:
        self.formula, self.dot, self.categorical = formula, dot, categorical
        self.response_kind, self.dropped, self.with_instruments = response, dropped, with_instruments
        expansion = _expansion(formula, dot)
        self.absorbed, self.random = formula.absorbed, expansion.random
        self.intercept = expansion.intercept and not self.absorbed
        """Whether a column holds the constant. Absorbed effects span it, so they take the intercept's place."""
        self.random_plans = tuple(_effects_plan(term, categorical) for term in self.random)
        self.groupings = (*(term.grouping for term in self.absorbed), *(term.grouping for term in self.random))
        for offset in expansion.offsets:
            bind(offset, ())
        self.offsets = tuple(offset.args[0] for offset in expansion.offsets)
        found = Variables(categorical)
        instruments = expansion.instruments if with_instruments else ()
        # The instruments' variables are numbered last, so that the others' numbers do not depend on them.
        used = [
            i for terms in (expansion.terms, expansion.endogenous, instruments) for i in sorted(set().union(*terms))
        ]
        operands = {i: found.of(expansion.variables[i]) for i in dict.fromkeys(used)}
        self.bases, self.factors = found.bases, found.factors
        self.variables = tuple(dict.fromkeys(variable for own in operands.values() for variable in own))

        def written(terms: Sequence[tuple[int, ...]]) -> list[_Written]:
            return [{expansion.variables[i]: operands[i] for i in term} for term in terms]

        controls = written(expansion.terms)
        self.terms = self._coded(controls, dropped)
        sides: dict[Role, list[_Written]] = {
            "instrument": written(instruments),
            "endogenous": written(expansion.endogenous),
        }
        first = len(self.terms)
        for role, terms in sides.items():
            if terms:
                coded = self._coded(controls + terms, dropped if role == "endogenous" else frozenset())
                self.terms += tuple(replace(term, role=role) for term in coded[first:])
        self.check_size([2] * len(self.factors))
        self.pieces = tuple(self._pieces())

        self.responses: tuple[Node, ...] = ()
        self.response_factor: FactorSpec | None = None
        if formula.left is not None and response != "none":
            left = formula.left
            if response == "any" and is_factor(left, categorical):
                self.response_factor = factor_spec(left)
            else:
                self.responses = left.args if left.calls("cbind") and left.args else (left,)

        self.predictor_nodes = (*(variable.node for variable in self.variables), *self.offsets)
        self.predictor_names = _names(self.predictor_nodes)
        answers = (self.response_factor.values,) if self.response_factor else self.responses
        self.response_names = _names(answers)
        further = _part_nodes(formula, expansion)
        self.part_names = _names(further)
        """The columns that the absorbed and random parts read."""
        self.instrument_nodes = tuple(expansion.variables[i] for i in sorted(set().union(*expansion.instruments)))
        """The instruments' variables. Their gaps leave a row out, even where they have no columns."""
        evaluated = (*(base.node for base in self.bases), *(f.values for f in self.factors), *self.offsets, *answers)
        self.calculated_names = _names(node for node in evaluated if node.kind != "name")
        """The columns that enter some calculation."""
        inner = [each for node in (*evaluated, *_evaluated_parts(formula, self.random_plans)) for each in node.walk()]
        inner += [each for grouping in self.groupings for node in grouping.factors for each in node.walk()]
        self.transforms = tuple({node.key: node for node in inner if node.calls(*TRANSFORMS, *LAGS)}.values())
        """The calls that learn constants from the data, inner ones first."""
        self.lags = lag_calls([*self.predictor_nodes, *further])
        """The lags and differences that new rows need."""
        self.has_choices = any(
            node.calls(*CHOICES, *MISSING_TESTS)
            for node in [*inner, *(e for n in self.instrument_nodes for e in n.walk())]
        )
        """Whether a row can be usable although a column that it names is missing."""

    def __reduce__(self) -> tuple[object, ...]:
        return plan_of, (*self.recipe, self.dropped, self.with_instruments)

    @property
    def recipe(self) -> tuple[Formula, tuple[str, ...], frozenset[str], str]:
        """The first four arguments of `plan_of`."""
        return self.formula, self.dot, self.categorical, self.response_kind

    def without_reference(self, reference: tuple[int, int]) -> Plan:
        """The plan in which one of `references_with_columns` has lost its columns."""
        return plan_of(*self.recipe, self.dropped | {reference}, self.with_instruments)

    @property
    def columns_for_new_rows(self) -> tuple[str, ...]:
        """The columns of the data from which the fixed part is computed, those behind its lags included."""
        lags = {call.label: [node.value for node in named_columns(call)] for call in self.lags}
        return tuple(dict.fromkeys(column for name in self.predictor_names for column in lags.get(name, [name])))

    @property
    def labels(self) -> list[str]:
        """The names of the terms, without the intercept."""
        return [term.label for term in self.terms if term.variables]

    @property
    def response_label(self) -> str:
        """The response as results name it."""
        return "y" if self.formula.left is None else self.formula.left.label

    @property
    def response_text(self) -> str:
        """The response as a formula has to spell it."""
        return "" if self.formula.left is None else self.formula.left.text

    def term_texts(self, role: Role = "exogenous") -> list[str]:
        """The terms of one role as a formula has to spell them, without the intercept."""
        return [term.text for term in self.terms if term.variables and term.role == role]

    def formula_text(self, response: str | None = None, terms: Sequence[str] | None = None) -> str:
        """The formula with another response or other terms."""
        parts = list(self.term_texts() if terms is None else terms)
        parts += [*(f"offset({node.text})" for node in self.offsets), *(term.text for term in self.random)]
        fixed = " + ".join(parts if self.intercept or self.absorbed else ["0", *parts]) or "1"
        return f"{response or self.response_text} ~ {fixed} {self.formula.further_text}".rstrip()

    def check_size(self, level_counts: Sequence[int], qualifier: str = "", rows: float = math.inf) -> int:
        """The number of columns, if that is within the limit. Nearly as many as `rows` give an identifier away."""
        widths = [term.width(level_counts) for term in self.terms]
        if (width := sum(widths)) > MAX_COLUMNS:
            eliminated = self.eliminated_term(level_counts)
            dense = width if eliminated is None else width - widths[eliminated]
            if width > min(MAX_LEVELS, _IDENTIFIER_SHARE * rows) or width * dense > MAX_COLUMNS**2:
                raise DataError(too_large(self.terms[widths.index(max(widths))].label, f"{qualifier}{width:,}"))
        return width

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

    def references_with_columns(self, role: Role = "exogenous") -> list[tuple[int, int]]:
        """The pairs of a term and a factor in which the level named by `ref=` has columns of its own.

        The terms are numbered without the instruments.
        """
        return [
            (place, factor)
            for place, term in enumerate(term for term in self.terms if term.role != "instrument")
            for factor, full in zip(term.factors, term.full, strict=True)
            if full and self.factors[factor].references and self.factors[factor].coding == "treatment"
            if term.role == role
        ]

    def _coded(self, terms: list[_Written], dropped: frozenset[tuple[int, int]]) -> tuple[Term, ...]:
        """A factor has contrasts where earlier terms span the rest of its term, and else all its levels.

        R also counts an earlier term with further numeric variables, which does not span it.
        """

        def is_coded_here(variable: Variable) -> bool:
            """The columns of `i(g, ref=)` are the same in any term, like those of a numeric variable."""
            spec = None if variable.factor is None else self.factors[variable.factor]
            return spec is not None and not (spec.is_indicator and spec.references)

        coded = [Term("Intercept", "1", (), (), (), ())] if self.intercept else []
        earlier: dict[frozenset[Variable], dict[frozenset[Variable], None]] = {frozenset(): {frozenset(): None}}
        needs_constant = not self.intercept and not self.absorbed
        places = {variable: place for place, variable in enumerate(self.variables)}
        for written in terms:
            as_written = list(dict.fromkeys(variable for own in written.values() for variable in own))
            variables = tuple(sorted(as_written, key=places.__getitem__))
            crossed = frozenset(filter(is_coded_here, variables))
            alike = earlier.setdefault(frozenset(variables) - crossed, {})
            factors, omitted, by_level = [], [], []
            for variable in variables:
                if variable.factor is None:
                    continue
                spec, rest, is_full = self.factors[variable.factor], crossed - {variable}, False
                if variable in crossed:
                    is_spanned = rest in alike or any(rest <= other for other in alike)
                    is_full, needs_constant = needs_constant or not is_spanned or spec.coding == "full", False
                has_all = is_full and (len(coded), variable.factor) not in dropped
                factors.append(variable.factor)
                omitted.append(0 if has_all else max(len(spec.references), 1))
                by_level.append(is_full or spec.is_indicator)
            alike[crossed] = None
            label, text = ":".join(node.label for node in written), ":".join(node.text for node in written)
            order = tuple(map(variables.index, as_written))
            coded.append(Term(label, text, variables, tuple(factors), tuple(omitted), tuple(by_level), order))
        return tuple(coded)

    def _pieces(self) -> Iterable[Piece]:
        for place, term in enumerate(self.terms):
            # The first variable varies fastest, as in R.
            for reverse in product(*(range(len(v.monomials)) for v in reversed(term.variables))):
                choice = reverse[::-1]
                monomial = multiply(v.monomials[j] for v, j in zip(term.variables, choice, strict=True))
                yield Piece(place, term.factors, term.full, monomial, choice, term.role)


_expansion = lru_cache(maxsize=256)(expand)


@lru_cache(maxsize=256)
def plan_of(
    formula: Formula,
    dot: tuple[str, ...],
    categorical: frozenset[str],
    response: str,
    dropped: frozenset[tuple[int, int]] = frozenset(),
    with_instruments: bool = False,
) -> Plan:
    """The plan of a formula, made once for each set of arguments.

    Parameters
    ----------
    dot
        The columns that '.' stands for.
    categorical
        The columns that are factors by their type.
    response
        "numbers", "any" where a factor may be the response, or "none" to ignore it.
    dropped
        Those of `Plan.references_with_columns` that lose their columns, since the data make them redundant.
    with_instruments
        Whether the instruments get columns too. Without them, the plan is that of the structural equation.
    """
    return Plan(formula, dot, categorical, response, dropped, with_instruments)


@lru_cache(maxsize=256)
def names_used(formula: Formula, dot: tuple[str, ...], response: str) -> tuple[str, ...]:
    """The columns that the model reads. One that is only subtracted is not among them."""
    expansion = _expansion(formula, dot)
    used = sorted(set().union(*expansion.terms, *expansion.endogenous, *expansion.instruments))
    left = () if formula.left is None or response == "none" else (formula.left,)
    parts = _part_nodes(formula, expansion)
    nodes = [*left, *(expansion.variables[i] for i in used), *expansion.offsets, *parts]
    summarised = [inner.args[0] for node in nodes for inner in node.walk() if inner.calls(*SUMMARIES) and inner.args]
    return _names([*nodes, *summarised])


def _part_nodes(formula: Formula, expansion: Expansion) -> list[Node]:
    random = [node for term in expansion.random for node in (term.effects, *term.grouping.factors)]
    return [*random, *(node for term in formula.absorbed for node in (*term.grouping.factors, *term.slopes))]


def _evaluated_parts(formula: Formula, random_plans: Sequence[Plan]) -> list[Node]:
    slopes = [node for term in formula.absorbed for node in term.slopes]
    return [*slopes, *(call for plan in random_plans for call in plan.transforms)]


def _effects_plan(term: RandomTerm, categorical: frozenset[str]) -> Plan:
    plan = plan_of(parse_formula(f"~ {term.effects.text}"), (), categorical, "none")
    if not plan.terms or plan.offsets or plan.random:
        raise term.effects.error("A random term needs effects before its bar, as in (1 | g) or (0 + x | g).")
    return plan


def _names(nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.value for node in nodes for name in column_nodes(node)))
