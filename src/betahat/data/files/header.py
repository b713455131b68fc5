"""Find a table's header among a file's first rows, its columns by name, and the notes under it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from betahat.data.files.options import option
from betahat.data.files.spellings import read_word
from betahat.errors import DataError, suggestion

HEADER_ROWS = 100
FOOTER_ROWS = 30
_ROWS_AFTER_A_MATCH = 8
_TOTAL = re.compile(r"(grand )?(totals?|sum|subtotal|average|mean)( .*|:)?|summe|gesamt", re.IGNORECASE)
_WORD = re.compile(r"[^\W\d_]{3}")


@lru_cache(maxsize=4096)
def _folded(name: str) -> str:
    return read_word(name).casefold()


class Candidate(NamedTuple):
    """A row that may be the header."""

    found: int
    """How many of the wanted names it holds."""
    filled: int
    place: int
    cells: Sequence[str]


def find_header(rows: Iterable[Sequence[str]], wanted: Sequence[str]) -> Candidate | None:
    """The first row with most of the `wanted` names that is about as full as the table, unlike a title."""
    names = set(map(_folded, wanted))
    candidates, last = [], HEADER_ROWS
    for place, row in enumerate(islice(rows, HEADER_ROWS)):
        cells = set(map(_folded, row)) - {""}
        if cells:
            candidates.append(Candidate(len(names & cells), len(cells), place, row))
        if names and names <= cells:
            if len(names) > 1:
                return candidates[-1]
            last = min(last, place + _ROWS_AFTER_A_MATCH)  # a single name may also stand in a title
        if place == last:
            break
    most, fullest = max((candidate[:2] for candidate in candidates), default=(0, 0))
    return next((row for row in candidates if row.found == most and 2 * row.filled > fullest), None)


def no_header_error(label: str) -> DataError:
    return DataError(f"{label} is empty, or has no header where one was expected. A row should name the columns.")


class Header:
    """Names match exactly, or else whatever their letter case. A column without a name is ignored."""

    def __init__(self, cells: Sequence[str], label: str) -> None:
        self.cells, self.label = [cell.strip() for cell in cells], label
        self._places: dict[str, list[int]] = {}
        self._folded: dict[str, list[int]] = {}
        for place, cell in enumerate(self.cells):
            if cell:
                self._places.setdefault(cell, []).append(place)
                self._folded.setdefault(_folded(cell), []).append(place)

    def holds(self, name: str) -> bool:
        return name in self._places or _folded(name) in self._folded

    def place(self, name: str) -> int:
        places = self._places.get(name) or self._folded.get(_folded(name))
        if not places:
            raise DataError(f"{self.label} has no column {name!r}. {suggestion(name, self._places)}")
        if len(places) > 1:
            raise DataError(f"{self.label} has {len(places)} columns named {name!r}. Rename all but one.")
        return places[0]

    def names(self, wanted: Sequence[str]) -> list[str]:
        """The columns' names, spelt as `wanted` spells them."""
        respelt = {_folded(name): name for name in wanted if name not in self._places}
        if not respelt:
            return list(self._places)
        return list(
            dict.fromkeys(cell if cell in wanted else respelt.get(_folded(cell), cell) for cell in self._places)
        )


def footer_length(backwards: Iterable[Sequence[str]], width: int, label: str) -> int:
    """How many of a table's rows, from its last, are blank or notes under it. A row of totals is an error."""
    rows, certain = iter(backwards), 0
    doubtful: list[str] = []
    for count, row in enumerate(rows):
        filled = [cell.strip() for cell in row if cell.strip()]
        if len(filled) > 1 and _TOTAL.fullmatch(filled[0]) and not any(filled[0] in other for other in rows):
            raise DataError(
                f"The last row of {label} looks like a summary, {filled[0]!r}. "
                f"Leave it out with {option('skip_footer', count + 1)}, or keep it with 0."
            )
        if filled and not (len(filled) == 1 and width > 1 and _WORD.search(row[0])):
            # Text in the first cell alone may be a row with missing values, unless it is prose under numbers.
            are_notes = not _WORD.search(row[0]) and all(" " in text for text in doubtful)
            return count if are_notes else certain
        if not filled or (len(row) == 1 and not doubtful):
            certain, doubtful = count + 1, []
        else:
            doubtful.append(filled[0])
    return certain
