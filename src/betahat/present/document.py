"""A table for publication, as cells that every file format is written from."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

_NUMBER = re.compile(r"(?P<start>[(<]?-?[\d,]+)(?P<decimals>\.\d+)?(?P<exponent>e-?\d+)?(?P<marks>[)*†]*)")


class Number(str):
    """The text of a cell that betahat made from numbers. Any other cell may hold users' text, and is escaped."""

    value: float | None
    """The number before rounding, where the cell holds just one."""

    def __new__(cls, text: str, value: float | None = None) -> Number:
        cell = super().__new__(cls, text)
        cell.value = value
        return cell

    def parts(self) -> Parts | None:
        """The pieces of a single number, such as "(-1.23)" or "1.2e-8**"; None for anything else."""
        found = _NUMBER.fullmatch(self)
        return found and Parts(*(piece or "" for piece in found.groups()))


class Parts(NamedTuple):
    """The pieces of a number's text."""

    start: str
    """Up to the decimal point."""
    decimals: str
    exponent: str
    marks: str
    """A closing parenthesis, stars or a dagger."""


@dataclass(frozen=True, repr=False)
class Document:
    """A header and sections of rows, with a rule between sections, and a note below."""

    header: list[str]
    sections: Sequence[Sequence[Sequence[str]]]
    note: str = ""
    title: str = ""
    label_columns: int = 1
    """So many columns at the start hold labels."""

    @property
    def rows(self) -> list[Sequence[str]]:
        """The rows of all sections."""
        return [row for section in self.sections for row in section]

    def is_left(self, column: int) -> bool:
        """Whether a column holds labels or words, and so lines up on the left."""
        return column < self.label_columns or not any(isinstance(row[column], Number) for row in self.rows)

    def fillers(self) -> Iterator[list[str]]:
        """For each cell of each row, the characters whose width to its right brings the decimal points in line."""
        tails = [[_tail(cell) for cell in row] for row in self.rows]
        widest = [
            {kind: max(tail.count(kind) for tail in column if tail is not None) for kind in ".0e-)*†"}
            if any(tail is not None for tail in column)
            else {}
            for column in zip(*tails, strict=True)
        ]
        for row in tails:
            yield [
                "" if tail is None else "".join(kind * (count - tail.count(kind)) for kind, count in own.items())
                for tail, own in zip(row, widest, strict=True)
            ]


def _tail(cell: str) -> str | None:
    """What a number has from its decimal point on, with every digit as 0."""
    parts = cell.parts() if isinstance(cell, Number) else None
    return parts and re.sub(r"\d", "0", "".join(parts[1:]))
