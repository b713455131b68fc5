"""Text to a tree, with R's operators and precedence. Nothing here runs code."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from betahat.errors import FormulaError
from betahat.formula.functions import SYNONYMS

MAX_LENGTH = 1_000_000
MAX_DEPTH = 40

NAME_CHARACTER = r"[^\s\x00-\x2d/:-@\[-^`{-\x7f]"
_TOKEN = re.compile(
    rf"""\s*(?:
    (?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)
    |(?P<name>(?:[A-Za-z][\w.]{{0,60}}:::?(?=[\w.]{{1,60}}\s*\())?{NAME_CHARACTER}+)
    |(?P<quoted>`(?:[^`\\]|\\.)*`)
    |(?P<text>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')
    |(?P<symbol>\*\*|\|\||%in%|%%|[<>=!]=|[-+*/^:~(),=<>&|!\[\]])
    |(?P<end>\Z)
    |(?P<stray>.))""",
    re.VERBOSE | re.DOTALL,
)
_PACKAGE = re.compile(r"^(?:np\.|numpy\.|[\w.]+:::?)")
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
BARS = ("|", "||")
_PRECEDENCE = {
    **dict.fromkeys(BARS, 1),
    "&": 2,
    **dict.fromkeys(COMPARISONS, 4),
    "+": 5,
    "-": 5,
    "*": 6,
    "/": 6,
    "%in%": 7,
    "%%": 7,
    ":": 8,
    "^": 10,
}
_PREFIX = {"!": 3, "+": 9, "-": 9}


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    """A number, text, name, call, subscript, prefix operator, or chain of operators of equal precedence."""

    kind: str
    value: Any
    """The constant, the name, the function's name, the prefix operator, or a chain's operators."""
    key: str
    """The same for nodes that differ only in spelling."""
    source: str = field(repr=False)
    start: int
    end: int
    args: tuple[Node, ...] = ()
    keywords: tuple[tuple[str, Node], ...] = ()

    @property
    def label(self) -> str:
        """The node as the user wrote it."""
        return str(self.value) if self.kind == "name" else " ".join(self.source[self.start : self.end].split())

    @property
    def text(self) -> str:
        """The node as a formula has to spell it."""
        return quote(self.value) if self.kind == "name" else self.source[self.start : self.end]

    def calls(self, *functions: str) -> bool:
        """Whether the node is a call of one of these functions."""
        return self.kind == "call" and self.value in functions

    def walk(self) -> Iterator[Node]:
        """Inner nodes first. Keyword arguments are constants, and are not visited."""
        for child in self.args:
            yield from child.walk()
        yield self

    def error(self, message: str) -> FormulaError:
        """An error that shows the node's place in the text."""
        return pointed_error(message, self.source, self.start, self.end)


def pointed_error(message: str, source: str, start: int, end: int) -> FormulaError:
    """An error that shows its place in the text."""
    left = max(0, start - 50)
    shown = re.sub(r"\s", " ", source[left : start + 60])
    marker = " " * (start - left) + "^" * max(1, min(end - start, 60))
    return FormulaError(f"{message}\n    {shown}\n    {marker}")


@lru_cache(maxsize=1024)
def quote(name: str) -> str:
    """A column's name as a formula has to spell it."""
    if name != "." and re.fullmatch(rf"(?!\.?[0-9]){NAME_CHARACTER}+", name):
        return name
    return "`" + re.sub(r"([`\\])", r"\\\1", name) + "`"


def name_node(name: str) -> Node:
    """A node that names a column, for one that no text spells."""
    return Node("name", name, quote(name), name, 0, len(name))


class Token(NamedTuple):
    """One word or symbol of the text, and where it stands."""

    kind: str
    text: str
    start: int
    end: int


def read_token(source: str, position: int) -> Token:
    """The first token at or after `position`."""
    match = _TOKEN.match(source, position)
    assert match is not None and match.lastgroup is not None
    kind = match.lastgroup
    text = match[kind]
    if kind == "stray":
        problem = "This quote is never closed." if text in "`'\"" else f"{text!r} has no meaning here."
        hint = " Put a name that holds such characters in `backticks`." if text not in "`'\"" else ""
        raise pointed_error(problem + hint, source, match.start(kind), match.end())
    if kind in ("quoted", "text"):
        text = re.sub(r"""\\([`'"\\])""", r"\1", text[1:-1])
    return Token(kind, "^" if (kind, text) == ("symbol", "**") else text, match.start(kind), match.end())


class Parser:
    """Reads expressions from one text, left to right."""

    takes_subscripts = False
    """Whether `firm[t]` may be read. It has a meaning only among absorbed terms."""

    def __init__(self, source: str) -> None:
        if len(source) > MAX_LENGTH:
            raise FormulaError(f"The text is longer than the limit of {MAX_LENGTH:,} characters. Use '.'.")
        self.source = source
        self._depth = 0
        self._end = 0
        self.token = self._read(0)

    def _read(self, position: int) -> Token:
        return read_token(self.source, position)

    def advance(self) -> Token:
        """Take the current token, and read the next."""
        token = self.token
        self._end = token.end
        self.token = self._read(token.end)
        return token

    def at(self, *symbols: str) -> bool:
        """Whether the current token is one of these symbols."""
        return self.token.kind == "symbol" and self.token.text in symbols

    def accept(self, symbol: str) -> bool:
        """Take the current token if it is this symbol, and say whether it was."""
        found = self.at(symbol)
        if found:
            self.advance()
        return found

    def error(self, message: str) -> FormulaError:
        """An error that shows the current token's place in the text."""
        return pointed_error(message, self.source, self.token.start, self.token.end)

    def finish(self) -> None:
        """Raise unless the text ends here."""
        if self.token.kind == "symbol":
            raise self.error(f"{self.token.text!r} is out of place here.")
        if self.token.kind != "end":
            raise self.error("An operator is missing here. Put a name that holds spaces in `backticks`.")

    def expression(self, lowest: int = 0) -> Node:
        """An expression whose operators bind more tightly than the precedence `lowest`."""
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise self.error(f"The nesting is deeper than the limit of {MAX_DEPTH}. Simplify the expression.")
        start = self.token.start
        left = self._operand()
        if self.takes_subscripts and self.accept("["):
            inside = self._call("c", start, "]")
            if not inside.args or inside.keywords:
                raise inside.error("Name the slope's column in the brackets, as in firm[t].")
            left = self._node("subscript", "[", f"{left.key}[{inside.key}]", start, (left, *inside.args))
        while (precedence := self._precedence()) > lowest:
            operators, operands = [], [left]
            while self._precedence() == precedence:
                operators.append(self.advance().text)
                # A power binds to the right, and its exponent may carry a sign.
                operands.append(self.expression(_PREFIX["-"] if operators[-1] == "^" else precedence))
            key = left.key + "".join(op + node.key for op, node in zip(operators, operands[1:], strict=True))
            left = self._node("chain", tuple(operators), f"({key})", start, tuple(operands))
        self._depth -= 1
        return left

    def arithmetic(self) -> Node:
        """An expression that stops at a comparison."""
        return self.expression(_PRECEDENCE["<"])

    def up_to_bar(self) -> Node:
        """An expression that stops at a bar outside parentheses."""
        return self.expression(_PRECEDENCE["|"])

    def _precedence(self) -> int:
        return _PRECEDENCE.get(self.token.text, 0) if self.token.kind == "symbol" else 0

    def _node(self, kind: str, value: Any, key: str, start: int, *children: Any) -> Node:
        return Node(kind, value, key, self.source, start, self._end, *children)

    def _operand(self) -> Node:
        if self.token.kind == "end" or (self.token.kind == "symbol" and not self.at("(", "[", *_PREFIX)):
            raise self.error("A name or a number is missing here.")
        kind, text, start, _ = self.advance()
        if kind == "number":
            return self._node(kind, float(text), repr(float(text)), start)
        if kind == "text":
            return self._node(kind, text, repr(text), start)
        if kind == "name" and self.accept("("):
            function = _PACKAGE.sub("", text)
            return self._call(SYNONYMS.get(function, function), start, ")")
        if kind == "name" and text == ".":
            return self._node("dot", text, text, start)
        if kind != "symbol":
            return self._node("name", text, quote(text), start)
        if text == "[":
            return self._call("c", start, "]")
        if text == "(":
            inner = self.expression()
            self._close(")")
            return inner
        operand = self.expression(_PREFIX[text])
        return self._node("prefix", text, f"({text}{operand.key})", start, (operand,))

    def _close(self, bracket: str) -> None:
        if self.at("~"):
            raise self.error("Instruments stand after a bar, without parentheses, as in 'y ~ w | x ~ z'.")
        if not self.accept(bracket):
            raise self.error(f"Expected {bracket!r} here.")

    def _call(self, function: str, start: int, bracket: str) -> Node:
        args: list[Node] = []
        keywords: dict[str, Node] = {}
        while not self.at(bracket):
            node = self.expression()
            if node.kind == "name" and self.accept("="):
                if node.value in keywords:
                    raise node.error(f"{node.value!r} is given twice.")
                keywords[node.value] = self.expression()
            else:
                args.append(node)
            if not self.accept(","):
                break
        self._close(bracket)
        if function == "Q" and len(args) == 1 and args[0].kind == "text" and not keywords:
            return self._node("name", args[0].value, quote(args[0].value), start)
        inside = [node.key for node in args] + [f"{name}={keywords[name].key}" for name in sorted(keywords)]
        key = f"{function}({','.join(inside)})"
        return self._node("call", function, key, start, tuple(args), tuple(keywords.items()))
