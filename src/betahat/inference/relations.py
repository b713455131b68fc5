"""Read text such as "x1 + 2*g[T.b] = 1, x2 >= 0", in which the names are those of coefficients."""

from __future__ import annotations

import math
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import Array
from betahat.errors import FormulaError, interaction_key, suggestion
from betahat.formula.evaluate import Evaluator
from betahat.formula.functions import FUNCTIONS, SYNONYMS, Dual
from betahat.formula.names import CONSTANTS
from betahat.formula.syntax import NAME_CHARACTER, Node, Parser, Token, pointed_error, read_token
from betahat.inference.monotone import Monotone, as_monotone

_CONTINUES_NAME = re.compile(rf"{NAME_CHARACTER}|[(\[:]")
_NAME_LIKE = re.compile(rf"(?:{NAME_CHARACTER}|:|\[[^\]]*\]|\([^)]*\))+")
_BRACKET_OR_OPERATOR = re.compile(r"[-+*/^=<>,()\[\]]")
_NUMBER_LIKE = re.compile(r"(?![eE])[\d.eE+-]*\d\.?|\s*")
_FACTOR_CALL = re.compile(rf"(?<!{NAME_CHARACTER})(?:C|factor|as\.factor)\(({NAME_CHARACTER}+)(?:,.*?)?\)(?=[\[:]|$)")
# What a coefficient's name adds to a variable's. The last look-ahead lets a level itself hold "]:".
_LEVEL = re.compile(r"(?s:\[.*?\]|(?<=\))(?:\.Linear|\.Quadratic|\.Cubic|\^\d+))(?=$|:(?![^\[]*\]))")
_SIGNS = {"=": "=", "==": "=", "<=": "<=", "<": "<=", ">=": ">=", ">": ">="}
_MIRRORED = {"=": "=", "<=": ">=", ">=": "<="}


class Relation(NamedTuple):
    """One statement as read from text: `function` stands to `target` as `sign` says."""

    label: str
    function: Dual
    """Linear, or the tangent of a non-linear function: its value at 0 and its slopes."""
    sign: str
    target: float
    monotone: Monotone | None = None
    """The function itself, where it is a monotone function of one linear function."""
    stated: bool = True
    """Whether the text gives the target."""


@lru_cache(maxsize=32)
def coefficients_by_term(names: tuple[str, ...]) -> dict[str, list[str]]:
    """The names of the coefficients of each term that has levels or numbered columns, such as g or poly(x, 2)."""
    terms: dict[str, list[str]] = {}
    for name in names:
        if (term := _LEVEL.sub("", name)) != name:
            terms.setdefault(term, []).append(name)
    coefficients = set(names)
    return {term: own for term, own in terms.items() if term not in coefficients}


class _Spellings:
    """The ways to write each coefficient or term: exactly, or loosely where it holds a call or an interaction."""

    def __init__(self, names: tuple[str, ...]) -> None:
        names = (*names, *coefficients_by_term(names))
        self.exact = {name: name for name in names if not _NUMBER_LIKE.fullmatch(name)}
        if "Intercept" in names:
            self.exact.setdefault("(Intercept)", "Intercept")
        self.loose = {_loosely(name): name for name in names if "(" in name or ":" in name}
        # g[a] serves for C(g, ...)[a], unless that could mean two coefficients.
        short = [_FACTOR_CALL.sub(r"\1", name) for name in names]
        uses = Counter(short)
        for spelling, name in zip(short, names, strict=True):
            if spelling != name and uses[spelling] == 1:
                self.exact[spelling] = name
        self.exact_lengths, self.loose_lengths = set(map(len, self.exact)), set(map(len, self.loose))
        self.reordered = {interaction_key(_loosely(text)): name for text, name in self.exact.items() if ":" in text}
        """The interactions, by a key that ignores the order of their parts."""


_spellings = lru_cache(maxsize=32)(_Spellings)


def _loosely(text: str) -> str:
    return re.sub(r"[\s`]", "", text).replace("**", "^").replace("'", '"')


def _end_of_name(source: str, start: int) -> int:
    """Where a name with its calls, levels and colons ends: at the first operator outside its brackets."""
    depth = 0
    for match in _BRACKET_OR_OPERATOR.finditer(source, start):
        if not depth and (match[0] not in "([" or match.start() == start):
            return start + len(source[start : match.start()].rstrip())
        depth += (match[0] in "([") - (match[0] in ")]")
    return len(source.rstrip())


class _Written(NamedTuple):
    """One side of a relation, with its place in the text, brackets included."""

    node: Node
    start: int
    end: int


class _CoefficientParser(Parser):
    """Reads a coefficient's name as one word, whatever operators and brackets it holds."""

    def __init__(self, source: str, names: tuple[str, ...]) -> None:
        self._names, self._spellings = names, _spellings(names)
        self._loose_text = _loosely(source)
        # Where each character of the loose text ends in the source.
        self._ends = [match.end() for match in re.finditer(r"\*\*|[^\s`]", source)] if self._spellings.loose else []
        super().__init__(source)

    def _names_at(self, position: int) -> Iterator[tuple[int, str]]:
        """The coefficients that the text at `position` starts with, and where each ends."""
        spellings, first = self._spellings, bisect_right(self._ends, position)
        for length in spellings.exact_lengths:
            text = self.source[position : position + length]
            if len(text) == length and text in spellings.exact:
                yield position + length, spellings.exact[text]
        for length in spellings.loose_lengths:
            text = self._loose_text[first : first + length]
            if first + length <= len(self._ends) and text in spellings.loose:
                yield self._ends[first + length - 1], spellings.loose[text]
        if self.source.startswith("i(", position):
            # The term i(period, treat, ref=5) has the coefficients of period:treat.
            end = _end_of_name(self.source, position)
            parts = Parser(self.source[position:end]).expression().args[:2]
            if (
                name := ":".join(part.label for part in parts if part.kind not in ("number", "text"))
            ) in spellings.exact:
                yield end, spellings.exact[name]
        if spellings.reordered:
            end = _end_of_name(self.source, position)
            if reordered := spellings.reordered.get(interaction_key(_loosely(self.source[position:end]))):
                yield end, reordered

    def _read(self, position: int) -> Token:
        source = self.source
        while source[position : position + 1].isspace():
            position += 1
        for end, name in sorted(self._names_at(position), key=lambda found: -found[0]):
            end += source.count("`", position, end) % 2
            if not _CONTINUES_NAME.match(source, end):
                return Token("quoted", name, position, end)
        token = read_token(source, position)
        word = re.sub(r"^(np|numpy)\.", "", token.text)
        if token.kind == "name" and SYNONYMS.get(word, word) not in FUNCTIONS and token.text not in CONSTANTS:
            whole = _NAME_LIKE.match(source, position)
            assert whole is not None
            message = f"There is no coefficient {whole[0]!r}. {suggestion(whole[0], self._names)}"
            raise pointed_error(message, source, position, whole.end())
        return token

    def side(self) -> _Written:
        start = self.token.start
        node = self.arithmetic()
        return _Written(node, start, self.token.start)

    def chain(self) -> tuple[list[_Written], list[str]]:
        """The sides of "a = b <= c", and the signs between them."""
        sides, signs = [self.side()], []
        while self.at(*_SIGNS):
            signs.append(_SIGNS[self.token.text])
            self.advance()
            sides.append(self.side())
        return sides, signs


class _Parameters(Mapping[str, Dual]):
    """The coefficients as numbers that carry their derivatives."""

    def __init__(self, places: Mapping[str, int], values: Any) -> None:
        self._places, self._values = places, values

    def __getitem__(self, name: str) -> Dual:
        place = self._places[name]
        return Dual(self._values[place], {place: 1.0})

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


def _evaluate(places: Mapping[str, int], node: Node, values: Any) -> Any:
    return Evaluator(_Parameters(places, values)).number(node)


class _Side(NamedTuple):
    label: str
    node: Node
    places: Mapping[str, int]
    """The position of the coefficient that each name stands for."""
    at_zero: Any
    """A number, or a `Dual` that holds a linear function's constant exactly."""


@lru_cache(maxsize=32)
def _parsed(text: str, names: tuple[str, ...]) -> list[tuple[_Side, str, _Side | None]]:
    """Each relation's two sides and the sign between them. A bare function has no right side."""
    parser = _CoefficientParser(text, names)
    chains = [parser.chain()]
    while parser.accept(","):
        chains.append(parser.chain())
    parser.finish()
    terms, zeros = coefficients_by_term(names), np.zeros(len(names))
    places = {name: j for j, name in enumerate(names)}

    def readings(side: _Written) -> list[_Side]:
        """The side itself; or, where it names a term, the same for each of that term's coefficients."""
        used = [node for node in side.node.walk() if node.kind == "name"]
        uses = sorted((node for node in used if node.value in terms), key=lambda node: node.start)
        if len({node.value for node in uses}) > 1:
            raise uses[-1].error("A function can use only one term's name. Name the coefficients instead.")
        cuts = [side.start, *(end for node in uses for end in (node.start, node.end)), side.end]
        pieces = [text[start:end] for start, end in zip(cuts[::2], cuts[1::2], strict=True)]
        own = {node.value: places[node.value] for node in used if node.value in places}
        meanings = {name: own | {uses[0].value: places[name]} for name in terms[uses[0].value]} if uses else {"": own}
        return [
            _Side(name.join(pieces).strip(), side.node, meant, _evaluate(meant, side.node, zeros))
            for name, meant in meanings.items()
        ]

    relations: list[tuple[_Side, str, _Side | None]] = []
    for written, signs in chains:
        sides = list(map(readings, written))
        if not signs:
            relations += [(side, "=", None) for side in sides[0]]
        elif set(signs) == {"="} and 1 == min(map(len, sides)) < max(map(len, sides)):
            # In "a = b = 0", every coefficient of a and of b equals the last side that is a single function.
            last = next(own for own in reversed(sides) if len(own) == 1)
            relations += [(side, "=", last[0]) for own in sides if own is not last for side in own]
        else:
            for (left, right), sign in zip(pairwise(sides), signs, strict=True):
                if min(len(left), len(right)) > 1:
                    raise right[0].node.error('Compare a term with a single value, as in "g = 0", not with a term.')
                relations += [(first, sign, second) for first in left for second in right]
    return relations


def read_relations(text: str, names: tuple[str, ...], coef: Array) -> list[Relation]:
    """A bare function is set against 0. One that is not linear is replaced by its tangent at `coef`.

    A term's name stands for each of its coefficients in turn.
    """

    def is_curved(side: _Side) -> bool:
        return isinstance(side.at_zero, Dual) and not side.at_zero.linear

    def evaluated(side: _Side) -> Any:
        if not is_curved(side):
            return side.at_zero
        value = _evaluate(side.places, side.node, coef)
        return Dual(value.value - sum(slope * coef[j] for j, slope in value.slopes.items()), value.slopes, False)

    relations = []
    with np.errstate(all="ignore"):
        for left, sign, right in _parsed(text, names):
            if right is None:
                relation = _relation(left.label, evaluated(left), sign, 0.0)._replace(stated=False)
            else:
                relation = _relation(f"{left.label} {sign} {right.label}", evaluated(left), sign, evaluated(right))
            varying = [side for side in (left, right) if side is not None and isinstance(side.at_zero, Dual)]
            if len(varying) == 1 and is_curved(side := varying[0]):
                relation = relation._replace(monotone=as_monotone(side.node, partial(_evaluate, side.places), coef))
            relations.append(relation)
    return relations


def _relation(label: str, left: Any, sign: str, right: Any) -> Relation:
    """With the coefficients on the left."""
    if isinstance(right, Dual):
        left, sign, right = (left - right, sign, 0.0) if isinstance(left, Dual) else (right, _MIRRORED[sign], left)
    if not isinstance(left, Dual):
        raise FormulaError(f"{label!r} involves no coefficient. Name one, as in 'x = 0'.")
    if not all(map(math.isfinite, [right, left.value, *left.slopes.values()] if left.linear else [right])):
        raise FormulaError(f"{label!r} holds a number that is not finite. Check for a division by zero.")
    return Relation(label, left, sign, float(right))
