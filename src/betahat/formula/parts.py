"""A formula split into its named parts: `response ~ fixed + (random | g) | absorbed | endogenous ~ instruments`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

from betahat.errors import FormulaError
from betahat.formula.names import FACTOR_CALLS, column_nodes, lag_calls, named_columns
from betahat.formula.syntax import BARS, Node, Parser

IV_FORM = "'y ~ w | x ~ z', or 'y ~ w | firm | x ~ z' with absorbed effects"


@dataclass(frozen=True)
class Grouping:
    """The levels of one column, or the combinations of the levels of several. Each is a factor whatever its type."""

    factors: tuple[Node, ...]

    @property
    def label(self) -> str:
        """The name by which results refer to it, such as "firm" or "region:year"."""
        return ":".join(node.label for node in self.factors)

    @property
    def key(self) -> frozenset[str]:
        """The same for groupings that differ only in spelling or order."""
        return frozenset(node.key for node in self.factors)

    @staticmethod
    def of(nodes: list[Node]) -> Grouping:
        """The grouping by these expressions. `C(g)` is just `g`."""
        plain = [node.args[0] if node.calls(*FACTOR_CALLS) and node.args else node for node in nodes]
        for node in plain:
            if node.kind not in ("name", "call") or not any(column_nodes(node)):
                raise node.error("This does not name groups. Name a column, or several joined by ':'.")
        return Grouping(tuple({node.key: node for node in plain}.values()))


@dataclass(frozen=True)
class AbsorbedTerm:
    """An effect for each level of a grouping, and for each of `slopes` a slope for each level: `firm[t]`."""

    grouping: Grouping
    slopes: tuple[Node, ...] = ()

    @property
    def label(self) -> str:
        """The term's name, such as "firm", "region:year" or "firm[t]"."""
        slopes = f"[{', '.join(node.label for node in self.slopes)}]" if self.slopes else ""
        return self.grouping.label + slopes

    @property
    def text(self) -> str:
        """The term as a formula has to spell it."""
        slopes = f"[{', '.join(node.text for node in self.slopes)}]" if self.slopes else ""
        return ":".join(node.text for node in self.grouping.factors) + slopes


@dataclass(frozen=True, eq=False)
class Formula:
    """A parsed formula. Random terms stay inside `right` until its terms are expanded."""

    text: str
    left: Node | None
    right: Node
    """The fixed part: what stands between the first '~' and the first bar outside parentheses."""
    right_text: str
    """Everything after the first '~'."""
    further_text: str = ""
    """Everything from the first bar on."""
    absorbed: tuple[AbsorbedTerm, ...] = ()
    endogenous: Node | None = None
    instruments: Node | None = None
    legacy: bool = False
    """For a fit saved in format 1 or 2, in which `x^2` stands for `x` and polynomial coding spaces levels equally."""

    def __reduce__(self) -> tuple[object, ...]:
        return parse_formula, (self.text, self.legacy)

    @cached_property
    def has_dot(self) -> bool:
        """Whether the fixed part holds '.', which stands for the data's other columns."""
        return any(node.kind == "dot" for node in self.right.walk())

    @cached_property
    def further_nodes(self) -> tuple[Node, ...]:
        """The expressions after the first bar."""
        absorbed = [node for term in self.absorbed for node in (*term.grouping.factors, *term.slopes)]
        return (*absorbed, *(node for node in (self.endogenous, self.instruments) if node is not None))

    @cached_property
    def response_nodes(self) -> tuple[Node, ...]:
        """The places where the response names a column."""
        return () if self.left is None else tuple(named_columns(self.left))

    @cached_property
    def predictor_nodes(self) -> tuple[Node, ...]:
        """The places where any other part names a column."""
        return tuple(name for node in (self.right, *self.further_nodes) for name in named_columns(node))

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The columns that the text names."""
        return tuple(dict.fromkeys(node.value for node in self.response_nodes + self.predictor_nodes))

    @cached_property
    def sides(self) -> tuple[Node, ...]:
        """All the formula's expressions, the response's first."""
        return (*([] if self.left is None else [self.left]), self.right, *self.further_nodes)

    @cached_property
    def lags(self) -> tuple[Node, ...]:
        """The calls of `lag` and `diff`, inner ones first."""
        return lag_calls(self.sides)

    @cached_property
    def predictor_lags(self) -> tuple[Node, ...]:
        """Those outside the response."""
        return lag_calls([self.right, *self.further_nodes])

    @cached_property
    def parts(self) -> tuple[str, ...]:
        """Which of "instruments", "random" and "absorbed" the formula has."""
        found = {"instruments": self.instruments, "random": random_nodes(self.right), "absorbed": self.absorbed}
        return tuple(part for part, present in found.items() if present)

    @cached_property
    def group_names(self) -> frozenset[str]:
        """The columns that name the groups of absorbed and random terms."""
        groups = [node for term in self.absorbed for node in term.grouping.factors]
        groups += [node.args[-1] for node in random_nodes(self.right)]
        return frozenset(name.value for node in groups for name in named_columns(node))

    def without_intercept(self) -> Formula:
        """The formula with '- 1' at the end of its fixed part."""
        fixed = self.text.removesuffix(self.further_text).rstrip()
        return parse_formula(f"{fixed} - 1 {self.further_text}".rstrip())


@lru_cache(maxsize=256)
def parse_formula(text: str, legacy: bool = False) -> Formula:
    """Split a formula into its parts. A bar inside a call, as in `I(a | b)`, is the logical "or"."""
    parser = Parser(text)
    left = None if parser.at("~") else parser.expression()
    if not parser.accept("~"):
        parser.finish()
        raise parser.error("A formula needs '~' between the response and the terms, as in 'y ~ x'.")
    start = parser.token.start
    right = parser.up_to_bar()
    _refuse_error_strata(text, right)
    further_text = text[parser.token.start :]
    parser.takes_subscripts = True
    sections = []
    while parser.accept("|"):
        sections.append(parser.up_to_bar())
    endogenous = instruments = None
    if parser.at("~"):
        if not sections:
            raise parser.error(f"Endogenous variables stand after a bar. Write {IV_FORM}, and 1 for w if none.")
        parser.advance()
        endogenous, instruments = sections.pop(), parser.up_to_bar()
        if parser.at("|", "~"):
            raise parser.error(f"The instruments come last. Write {IV_FORM}.")
    if parser.at("||"):
        raise parser.error("A random term stands in parentheses, as in 'y ~ x + (x || g)'.")
    parser.finish()
    if len(sections) > 1:
        raise sections[1].error(
            "There is one bar too many. Join absorbed terms with '+', as in 'y ~ x | firm + year'. "
            f"For instruments write {IV_FORM}. For clusters use fit.robust(cluster=)."
        )
    absorbed = _absorbed_terms(sections[0]) if sections else ()
    return Formula(text, left, right, text[start:], further_text, absorbed, endogenous, instruments, legacy)


def is_random(node: Node) -> bool:
    """Whether a term of the fixed part is a random term, such as `(1 | g)`."""
    return node.kind == "chain" and node.value[0] in BARS


def random_nodes(right: Node) -> list[Node]:
    """The random terms among the fixed part's terms, as they are written."""
    if is_random(right):
        return [right]
    return [found for node in right.args for found in random_nodes(node)] if right.kind == "chain" else []


def _joined_by(node: Node, *operators: str) -> Iterator[Node]:
    if node.kind == "chain" and set(node.value) <= set(operators):
        for operand in node.args:
            yield from _joined_by(operand, *operators)
    else:
        yield node


def _absorbed_terms(section: Node) -> tuple[AbsorbedTerm, ...]:
    """Terms of one grouping are merged, so `firm + firm[t]` is `firm[t]`. A lone 0 stands for none."""
    if section.kind == "number" and section.value == 0:
        return ()
    found: dict[frozenset[str], tuple[Grouping, dict[str, Node]]] = {}
    for term in _joined_by(section, "+"):
        *factors, last = _joined_by(term, ":", "^")
        slopes = last.args[1:] if last.kind == "subscript" else ()
        factors += _joined_by(last.args[0], ":", "^") if slopes else [last]
        for node in factors:
            if node.kind not in ("name", "call") or node.calls("offset", "i", "poly", "bs", "ns"):
                raise node.error(
                    "This cannot be absorbed. After the bar stand factors joined by '+', their combinations such as "
                    "region:year, and slopes such as firm[t]. Regressors and offsets stand before the bar."
                )
        for node in slopes:
            if node.kind not in ("name", "call") or node.calls("c") or not any(column_nodes(node)):
                raise node.error("A slope is a numeric column or a call, as in firm[t] or firm[t, I(t^2)].")
        grouping = Grouping.of(factors)
        found.setdefault(grouping.key, (grouping, {}))[1].update((node.key, node) for node in slopes)
    return tuple(AbsorbedTerm(grouping, tuple(slopes.values())) for grouping, slopes in found.values())


def _refuse_error_strata(text: str, right: Node) -> None:
    """The `Error(B/V)` of R's `aov` is the random term `(1 | B/V)`."""
    for node in _joined_by(right, "+", "-"):
        if node.calls("Error") and len(node.args) == 1:
            inner = text[node.start : node.end].partition("(")[2][:-1].strip()
            mixed = f"{text[: node.start]}(1 | {inner}){text[node.end :]}"
            raise node.error(f"Error strata are random terms here. Fit them with lmer({mixed!r}, data).")


def without_instruments(formula: Formula) -> FormulaError:
    """The error for an IV formula without instruments. One in AER's form, `y ~ x + w | z + w`, is translated."""
    regressors = {node.key: node.text for node in _joined_by(formula.right, "+")}
    others = (
        Parser(formula.further_text[1:]).expression() if formula.absorbed and "[" not in formula.further_text else None
    )
    exogenous = {node.key: node.text for node in _joined_by(others, "+")} if others else {}
    controls = [text for key, text in regressors.items() if key in exogenous or text in ("0", "1")]
    endogenous = [text for text in regressors.values() if text not in controls]
    instruments = [text for key, text in exogenous.items() if key not in regressors]
    message = f"The formula names no instruments. Write {IV_FORM}, for controls w, endogenous x and instruments z."
    if formula.left is not None and 0 < len(endogenous) <= len(instruments):
        sides = f"{' + '.join(controls) or 1} | {' + '.join(endogenous)} ~ {' + '.join(instruments)}"
        message += f" If this is the form of R's ivreg, it becomes {f'{formula.left.text} ~ {sides}'!r}."
    return FormulaError(message)


def refusal(formula: Formula, part: str) -> FormulaError:
    """The error for a model that does not take the `part` "absorbed", "random" or "instruments"."""
    text = formula.text if len(formula.text) <= 200 else "..."
    if part == "instruments":
        return FormulaError(f"This model takes no instruments. Fit the formula with iv({text!r}, data).")
    if part == "random":
        return FormulaError(
            f"This model takes no random terms. Fit the formula with lmer({text!r}, data), or with glmer for a "
            "binomial or count response. For the logical 'or', write I(a | b)."
        )
    columns = [
        ":".join([*(f"C({node.text})" for node in term.grouping.factors), *slope])
        for term in formula.absorbed
        for slope in [(), *((node.text,) for node in term.slopes)]
    ]
    fixed = text.removesuffix(formula.further_text).rstrip()
    return FormulaError(
        "This model does not absorb effects after a bar; lm, glm and iv do. "
        f"Give each level a column instead, as in {' + '.join([fixed, *columns])!r}. "
        "A random term stands in parentheses, as in lmer('y ~ x + (1 | g)', data), and the logical 'or' inside I()."
    )
