"""Read text such as "x1 + 2*g[T.b] = 1, x2 >= 0", in which the names are those of coefficients."""

from __future__ import annotations

import math
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import Array
from betahat.errors import FormulaError, suggestion
from betahat.formula.evaluate import CONSTANTS, Evaluator
from betahat.formula.functions import FUNCTIONS, Dual
from betahat.formula.syntax import NAME_CHARACTER, Node, Parser, Token, pointed_error, read_token

_CONTINUES_NAME = re.compile(rf"{NAME_CHARACTER}|[(\[:]")
_NAME_LIKE = re.compile(rf"(?:{NAME_CHARACTER}|:|\[[^\]]*\]|\([^)]*\))+")
_NUMBER_LIKE = re.compile(r"(?![eE])[\d.eE+-]*\d\.?|\s*")
_FACTOR_CALL = re.compile(rf"(?<!{NAME_CHARACTER})(?:C|factor|as\.factor)\(({NAME_CHARACTER}+)(?:,.*?)?\)(?=\[)")
_SIGNS = {"=": "=", "==": "=", "<=": "<=", "<": "<=", ">=": ">=", ">": ">="}
_MIRRORED = {"=": "=", "<=": ">=", ">=": "<="}


class Relation(NamedTuple):
    label: str
    function: Dual
    """Linear, or the tangent of a non-linear function: its value at 0 and its slopes."""
    sign: str
    target: float


class _Spellings:
    """The ways to write each coefficient: exactly, or loosely where it holds a call or an interaction."""

    def __init__(self, names: tuple[str, ...]) -> None:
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


_spellings = lru_cache(maxsize=32)(_Spellings)


def _loosely(text: str) -> str:
    return re.sub(r"[\s`]", "", text).replace("**", "^").replace("'", '"')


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
        if token.kind == "name" and word not in FUNCTIONS and token.text not in CONSTANTS:
            whole = _NAME_LIKE.match(source, position)
            assert whole is not None
            message = f"There is no coefficient {whole[0]!r}. {suggestion(whole[0], self._names)}"
            raise pointed_error(message, source, position, whole.end())
        return token

    def side(self) -> tuple[str, Node]:
        start = self.token.start
        node = self.arithmetic()
        return self.source[start : self.token.start].strip(), node

    def chain(self) -> tuple[list[tuple[str, Node]], list[str]]:
        """The sides of "a = b <= c", and the signs between them."""
        sides, signs = [self.side()], []
        while self.at(*_SIGNS):
            signs.append(_SIGNS[self.token.text])
            self.advance()
            sides.append(self.side())
        return sides, signs


class _Parameters(Mapping[str, Dual]):
    def __init__(self, names: tuple[str, ...], values: Array) -> None:
        self._places = {name: j for j, name in enumerate(names)}
        self._values = values

    def __getitem__(self, name: str) -> Dual:
        place = self._places[name]
        return Dual(self._values[place], {place: 1.0})

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


class _Side(NamedTuple):
    label: str
    node: Node
    at_zero: Any
    """A number, or a `Dual` that holds a linear function's constant exactly."""


@lru_cache(maxsize=32)
def _parsed(text: str, names: tuple[str, ...]) -> list[tuple[list[_Side], list[str]]]:
    parser = _CoefficientParser(text, names)
    chains = [parser.chain()]
    while parser.accept(","):
        chains.append(parser.chain())
    parser.finish()
    zero = Evaluator(_Parameters(names, np.zeros(len(names))))
    return [([_Side(label, node, zero.number(node)) for label, node in sides], signs) for sides, signs in chains]


def read_relations(text: str, names: tuple[str, ...], coef: Array) -> list[Relation]:
    """A bare function is set against 0. One that is not linear is replaced by its tangent at `coef`."""

    def evaluated(side: _Side) -> Any:
        if not isinstance(side.at_zero, Dual) or side.at_zero.linear:
            return side.at_zero
        value = Evaluator(_Parameters(names, coef)).number(side.node)
        return Dual(value.value - sum(slope * coef[j] for j, slope in value.slopes.items()), value.slopes, False)

    relations = []
    with np.errstate(all="ignore"):
        for sides, signs in _parsed(text, names):
            if not signs:
                relations.append(_relation(sides[0].label, evaluated(sides[0]), "=", 0.0))
            for (left, right), sign in zip(pairwise(sides), signs, strict=True):
                label = f"{left.label} {sign} {right.label}"
                relations.append(_relation(label, evaluated(left), sign, evaluated(right)))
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
