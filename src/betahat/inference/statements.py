"""Read functions, hypotheses and restrictions, written as text or as matrices, into rows of numbers."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.data.convert import is_instance
from betahat.errors import FormulaError, listing, suggestion
from betahat.formula.evaluate import CONSTANTS, Evaluator
from betahat.formula.functions import FUNCTIONS, Dual
from betahat.formula.syntax import NAME_CHARACTER, Node, Parser, Token, pointed_error, read_token

_NAME_CHARACTER = re.compile(NAME_CHARACTER)
_LOOSE_NOISE = re.compile(r"[\s`]")
_NAME_LIKE = re.compile(rf"(?:{NAME_CHARACTER}|:|\[[^\]]*\]|\([^)]*\))+")


@dataclass(frozen=True)
class Statements:
    """Row i says: `matrix[i] @ coef + constants[i]` stands in `relations[i]` to `targets[i]`."""

    labels: list[Any]
    matrix: Array
    constants: Array
    targets: Array
    relations: list[str]
    linear: bool = True
    """False where `matrix` is the gradient of some non-linear function at the estimates."""

    @property
    def sides(self) -> Array:
        """The right-hand sides, once the constants have been moved there."""
        return self.targets - self.constants

    def only_equalities(self, use: str) -> Statements:
        for label, relation in zip(self.labels, self.relations, strict=True):
            if relation != "=":
                raise FormulaError(
                    f"{use} takes equalities, and {label!r} is not one. For a one-sided test, "
                    'use estimate("x = 0", alternative="greater"); to impose a bound, use restrict=.'
                )
        return self

    def take(self, rows: Sequence[int]) -> Statements:
        chosen = list(rows)
        labels, relations = [self.labels[i] for i in chosen], [self.relations[i] for i in chosen]
        return Statements(
            labels, self.matrix[chosen], self.constants[chosen], self.targets[chosen], relations, self.linear
        )

    def named(self, rows: Any) -> str:
        return listing(
            repr(label) if isinstance(label, str) else f"row {label}" for label in (self.labels[i] for i in rows)
        )


def read_statements(what: Any, names: tuple[str, ...], coef: Array) -> Statements:
    """`what` is text, a list of texts, a dict of labelled texts or rows, a matrix, or `(T, t0)`."""
    if isinstance(what, str):
        return _from_text(what, names, coef)
    if isinstance(what, (list, tuple)) and what and all(isinstance(part, str) for part in what):
        return _joined([_from_text(part, names, coef) for part in what])
    if isinstance(what, Mapping) and what and not all(np.isscalar(v) and not isinstance(v, str) for v in what.values()):
        joined = _joined([read_statements(part, names, coef) for part in what.values()])
        if len(joined.labels) != len(what):
            raise FormulaError("Each entry of the dict must hold exactly one function.")
        joined.labels[:] = list(what)
        return joined
    if (
        isinstance(what, tuple)
        and len(what) == 2
        and (np.ndim(what[0]) == 2 or np.size(what[1]) == 1 < np.size(what[0]))
    ):
        return _from_matrix(what[0], what[1], names)
    return _from_matrix(what, 0.0, names)


def _joined(parts: list[Statements]) -> Statements:
    return Statements(
        [label for part in parts for label in part.labels],
        np.vstack([part.matrix for part in parts]),
        np.concatenate([part.constants for part in parts]),
        np.concatenate([part.targets for part in parts]),
        [relation for part in parts for relation in part.relations],
        all(part.linear for part in parts),
    )


def by_name(values: Any, names: Sequence[str], what: str) -> Array:
    """Numbers for the coefficients: in their order, or by name with 0 for those left out."""
    if isinstance(values, Mapping) or (is_instance(values, "pandas", "Series", "DataFrame") and _has_names(values)):
        places = {name: j for j, name in enumerate(names)}
        columns = {name: np.asarray(column, np.float64) for name, column in values.items()}
        array = np.zeros((*next(iter(columns.values()), np.zeros(())).shape, len(names)))
        for name, column in columns.items():
            if name not in places:
                raise FormulaError(f"There is no coefficient {name!r}. {suggestion(str(name), names)}")
            array[..., places[name]] = column
    else:
        try:
            array = np.array(values, np.float64)
        except (TypeError, ValueError) as error:
            raise FormulaError(f"{what} must be numbers, one for each of: {listing(names)}.") from error
    if array.ndim not in (1, 2) or array.shape[-1] != len(names) or not np.isfinite(array).all():
        raise FormulaError(
            f"{what} must have a finite number for each of the {len(names)} coefficients ({listing(names)}), "
            f"aliased ones included; its shape is {array.shape}."
        )
    return array


def _has_names(values: Any) -> bool:
    return any(isinstance(name, str) for name in values.keys())  # noqa: SIM118 (a Series iterates over values)


def _from_matrix(rows: Any, targets: Any, names: tuple[str, ...]) -> Statements:
    matrix = np.atleast_2d(by_name(rows, names, "Each row of the matrix"))
    sides = np.ravel(np.asarray(targets, np.float64))
    if len(sides) not in (1, len(matrix)) or not np.isfinite(sides).all():
        raise FormulaError(f"The right-hand side needs a finite number for each of the {len(matrix)} rows.")
    labels = list(rows.index) if is_instance(rows, "pandas", "DataFrame") else list(range(len(matrix)))
    return Statements(labels, matrix, np.zeros(len(matrix)), np.resize(sides, len(matrix)), ["="] * len(matrix))


@lru_cache(maxsize=32)
def _spellings(names: tuple[str, ...]) -> tuple[dict[str, str], dict[str, str], list[int], list[int]]:
    exact = {name: name for name in names if not re.fullmatch(r"[\d.eE+-]*\d\.?|\s*", name) or name[:1] in "eE"}
    if "Intercept" in names:
        exact.setdefault("(Intercept)", "Intercept")
    loose = {_loosely(name): name for name in names if "(" in name or ":" in name}
    return exact, loose, sorted(set(map(len, exact)) - {0}, reverse=True), sorted(set(map(len, loose)), reverse=True)


def _loosely(text: str) -> str:
    return _LOOSE_NOISE.sub("", text).replace("**", "^").replace("'", '"')


class _CoefficientParser(Parser):
    """Reads a coefficient's name as one word, whatever operators and brackets it holds."""

    def __init__(self, source: str, names: tuple[str, ...]) -> None:
        self._names = names
        self._exact, self._loose, self._lengths, self._loose_lengths = _spellings(names)
        self._text = _loosely(source)
        kept = re.finditer(r"\*\*|[^\s`]", source)
        self._ends = [match.end() for match in kept] if self._loose else []
        super().__init__(source)

    def _read(self, position: int) -> Token:
        source = self.source
        while source[position : position + 1].isspace():
            position += 1
        found = [(position + n, self._exact.get(source[position : position + n])) for n in self._lengths]
        if self._loose:
            first = bisect_right(self._ends, position)
            lengths = (n for n in self._loose_lengths if first + n <= len(self._ends))
            found += [(self._ends[first + n - 1], self._loose.get(self._text[first : first + n])) for n in lengths]
        for end, name in sorted(
            (pair for pair in found if pair[1] and pair[0] <= len(source)), key=lambda pair: -pair[0]
        ):
            end += source.count("`", position, end) % 2
            if name and not (_NAME_CHARACTER.match(source, end) or source[end : end + 1] in ("(", "[", ":")):
                return Token("quoted", name, position, end)
        token = read_token(source, position)
        word = re.sub(r"^(np|numpy)\.", "", token.text)
        if token.kind == "name" and word not in FUNCTIONS and token.text not in CONSTANTS:
            whole = _NAME_LIKE.match(source, position)
            assert whole is not None
            message = f"There is no coefficient {whole[0]!r}. {suggestion(whole[0], self._names)}"
            raise pointed_error(message, source, position, whole.end())
        return token


class _Parameters(Mapping[str, Dual]):
    def __init__(self, names: tuple[str, ...], values: Array) -> None:
        self._places = {name: j for j, name in enumerate(names)}
        self._values = values

    def __getitem__(self, name: str) -> Dual:
        place = self._places[name]
        return Dual(self._values[place], {place: 1.0})

    def __iter__(self) -> Any:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


def _from_text(text: str, names: tuple[str, ...], coef: Array) -> Statements:
    parser = _CoefficientParser(text, names)
    at_zero, at_coef = Evaluator(_Parameters(names, np.zeros(len(names)))), Evaluator(_Parameters(names, coef))

    def evaluated(node: Node) -> Any:
        """A linear function at 0, which gives its constant exactly; any other as its tangent at the estimates."""
        value = at_zero.number(node)
        if not isinstance(value, Dual) or value.linear:
            return value
        value = at_coef.number(node)
        return Dual(value.value - sum(slope * coef[j] for j, slope in value.slopes.items()), value.slopes, False)

    rows = []
    while True:
        sides, relations = [_side(parser)], []
        while parser.at("=", "==", "<=", ">=", "<", ">"):
            relations.append({"==": "=", "<": "<=", ">": ">="}.get(parser.token.text, parser.token.text))
            parser.advance()
            sides.append(_side(parser))
        with np.errstate(all="ignore"):
            values = [(label, evaluated(node)) for label, node in sides]
        if not relations:
            rows.append(_row(*values[0], "=", 0.0))
        for ((left_label, left), (right_label, right)), relation in zip(pairwise(values), relations, strict=False):
            label = f"{left_label} {relation} {right_label}"
            if not isinstance(left, Dual):
                rows.append(_row(label, right, {"<=": ">=", ">=": "<="}.get(relation, relation), left))
            elif isinstance(right, Dual):
                rows.append(_row(label, left - right, relation, 0.0))
            else:
                rows.append(_row(label, left, relation, right))
        if not parser.accept(","):
            break
    parser.finish()
    matrix = np.zeros((len(rows), len(names)))
    for i, (_, function, _, _) in enumerate(rows):
        matrix[i, list(function.slopes)] = list(function.slopes.values())
    # A function that is undefined at the estimates keeps the coefficients it involves, and gets the value NaN.
    undefined = ~np.isfinite(matrix)
    matrix[undefined] = 1
    labels, functions, all_relations, targets = zip(*rows, strict=True)
    constants = np.array([function.value for function in functions], np.float64)
    constants[undefined.any(axis=1) | np.isinf(constants)] = np.nan
    linear = all(function.linear for function in functions)
    return Statements(list(labels), matrix, constants, np.array(targets, np.float64), list(all_relations), linear)


def _side(parser: Parser) -> tuple[str, Node]:
    start = parser.token.start
    node = parser.arithmetic()
    return parser.source[start : parser.token.start].strip(), node


def _row(label: str, function: Any, relation: str, target: Any) -> tuple[str, Dual, str, float]:
    if not isinstance(function, Dual):
        raise FormulaError(f"{label!r} involves no coefficient. Name one, as in 'x = 0'.")
    if not np.isfinite([target, *([function.value, *function.slopes.values()] if function.linear else [])]).all():
        raise FormulaError(f"{label!r} holds a number that is not finite. Check for a division by zero.")
    return label, function, relation, float(target)
