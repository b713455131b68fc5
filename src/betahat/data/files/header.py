"""The layout of a table: its header among a file's first rows, its columns by name, and the rows under it."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from betahat.data.files.options import option
from betahat.data.files.spellings import CURRENCIES, MISSING_VALUES, read_word
from betahat.data.source import STORED_INDEX
from betahat.errors import DataError, suggestion

HEADER_ROWS = 100
FOOTER_ROWS = 30
_ROWS_AFTER_A_MATCH = 8
_ROWS_UNDER_UNITS = 20
_MOST_EXTRA_HEADER_ROWS = 3
_TOTAL = re.compile(
    r"(grand |sub-?)?(totals?|sum|averages?|avg|means?|median|minimum|maximum|variance|st(andar)?d?\.? ?(dev|err)\w*)"
    r"( .*|[:.])?|summe|gesamt|mittelwert|moyenne",
    re.IGNORECASE,
)
_SHORT_TOTAL = re.compile(
    r"(s\.?d|s\.?e\.?m?|std|var|min|max|n|count|range|mode|cv ?%?|iqr|q[13]|(25|50|75)%|"
    r"skew\w*|kurt\w*|all|overall)[:.]*",
    re.IGNORECASE,
)
"""These are also states and names, so they count only beside another sign of a summary."""
_WORD = re.compile(r"[^\W\d_]{3}")
_VALUE = re.compile(rf"[-+−({CURRENCIES} ]*[.,]?\d[-\d.,:/'’ eETZ+%){CURRENCIES}]*")
"""A number, a date or a time."""
_SAVED_INDEX = re.compile(rf"Unnamed: 0(\.\d+)?|{STORED_INDEX.pattern}")


def _folded(name: str) -> str:
    return read_word(name).casefold()


def _is_value(cell: str) -> bool:
    return bool(_VALUE.fullmatch(cell.strip()))


class Candidate(NamedTuple):
    """A row that may be the header."""

    found: int
    """How many of the wanted names it holds."""
    filled: int
    place: int
    cells: Sequence[str]

    @property
    def is_words(self) -> bool:
        return not any(map(_is_value, self.cells))


def find_header(rows: Iterable[Sequence[str]], wanted: Sequence[str]) -> Candidate | None:
    """The first row with most of the `wanted` names that is about as full as the table, unlike a title."""
    names = set(map(_folded, wanted))
    candidates, last = [], HEADER_ROWS
    for place, row in enumerate(islice(rows, HEADER_ROWS)):
        cells = {*map(_folded, row), *(_folded(cell.lstrip("#")) for cell in row[:1])}
        if filled := sum(bool(cell.strip()) for cell in row):
            candidates.append(Candidate(len(names & cells), filled, place, row))
        if names and names <= cells:
            if len(names) > 1:
                return candidates[-1]
            last = min(last, place + _ROWS_AFTER_A_MATCH)  # a single name may also stand in a title
        if place == last:
            break
    most, fullest = max((candidate[:2] for candidate in candidates), default=(0, 0))
    likely = [row for row in candidates if row.found == most and 2 * row.filled > fullest]
    # Without names to go by, a full row of words is more likely than a row of details or of group names above it.
    full = (row for row in likely[:_ROWS_AFTER_A_MATCH] if row.is_words and row.filled >= fullest - 1)
    return next(full, likely[0]) if likely else None


def no_header_error(label: str) -> DataError:
    """The error for a file in which no row can be the header."""
    return DataError(f"{label} is empty, or has no header where one was expected. A row should name the columns.")


def extra_header_rows(below: Iterable[Sequence[str]]) -> int:
    """How many of the rows under the names also describe the columns, as units or a survey's questions do."""
    rows = [[cell.strip() for cell in row] for row in islice(below, 2)]
    if len(rows) == 2 and any(cell.startswith('{"ImportId"') for cell in rows[1]):  # Qualtrics
        return 2
    if not rows or any(map(_is_value, rows[0])):
        return 0
    rows += [[cell.strip() for cell in row] for row in islice(below, _ROWS_UNDER_UNITS)]
    count = next((place for place, row in enumerate(rows) if any(map(_is_value, row))), 0)
    if count > _MOST_EXTRA_HEADER_ROWS or len(rows[count]) < 2:
        return 0
    columns = [[row[place] for row in rows[count:] if place < len(row)] for place in range(len(rows[count]))]
    for place, row in enumerate(rows[:count]):
        words = [
            (cell, column) for cell, column in zip(row, columns, strict=False) if cell.lower() not in MISSING_VALUES
        ]
        over_values = sum(2 * sum(map(_is_value, column)) > len(column) for _, column in words)
        # A row of data with one stray word has other cells that are like those below them.
        is_data = over_values < min(2, len(words) or 1) or any(cell in column for cell, column in words)
        if is_data and any(row):
            return place
    return count


class Header:
    """Names match exactly, or else whatever their letter case. A column without a name is ignored.

    A stored index labels the rows. It can be named, but is left out of `y ~ .`.
    """

    def __init__(self, cells: Sequence[str], label: str, index: Collection[str] = ()) -> None:
        self.cells, self.label = [cell.strip() for cell in cells], label
        self.index = [cell for cell in self.cells if cell in index or _SAVED_INDEX.fullmatch(cell)]
        self._places: dict[str, list[int]] = {}
        self._folded: dict[str, list[int]] = {}
        self.named_width = 0
        """The number of columns up to the last that has a name."""
        for place, cell in enumerate(self.cells):
            if cell:
                self._places.setdefault(cell, []).append(place)
                self._folded.setdefault(_folded(cell), []).append(place)
                self.named_width = place + 1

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
        names = (cell if cell in wanted else respelt.get(_folded(cell), cell) for cell in self._places)
        return [name for name in dict.fromkeys(names) if name in wanted or name not in self.index]


def footer_length(
    rows: Sequence[Sequence[str]], width: int, label: str, first_cells: Callable[[int], list[str]] | None
) -> int:
    """How many of a table's last `rows` are blank or notes under it.

    Rows of totals are an error, given the `first_cells` of a column to compare their labels with.
    """
    certain, doubtful, count = 0, list[str](), len(rows)
    for back, row in enumerate(reversed(rows)):
        filled = [cell.strip() for cell in row if cell.strip()]
        is_prose = len(row) < width and not any(map(_is_value, filled)) and (len(row) == 1 or " " in row[0].strip())
        if not filled or (is_prose and not doubtful):
            certain, doubtful = back + 1, []
        elif len(filled) == 1 and width > 1 and _WORD.search(row[0]):
            doubtful.append(filled[0])
        else:
            count = back
            break
    if first_cells:
        _refuse_summaries(rows[: len(rows) - count], count, label, first_cells)
    # Text in the first cell alone may be a row with missing values, unless it is prose under numbers.
    are_notes = count < len(rows) and not _WORD.search(rows[-count - 1][0]) and all(" " in text for text in doubtful)
    return count if are_notes else certain


def _is_label(cell: str) -> bool:
    return bool(_TOTAL.fullmatch(cell) or _SHORT_TOTAL.fullmatch(cell))


def _refuse_summaries(
    rows: Sequence[Sequence[str]], notes: int, label: str, first_cells: Callable[[int], list[str]]
) -> None:
    names, start, is_certain = list[str](), len(rows), False
    for place in reversed(range(len(rows))):
        filled = [(column, cell.strip()) for column, cell in enumerate(rows[place]) if cell.strip()]
        if not filled:
            is_certain |= bool(names)
            continue
        # The label comes first, or stands in a column that is otherwise empty.
        column, name = filled[0] if _is_label(filled[0][1]) or any(first_cells(filled[-1][0])[:3]) else filled[-1]
        if not _is_label(name):
            break
        above = [row[column].strip() for row in rows[:place] if column < len(row)]
        if name in above or first_cells(column).count(name) > 1:  # so it is a level
            break
        names, start = [name, *names], place
        is_odd = len(names) > 1 or not any(map(str.isalpha, "".join(above[:1])))
        is_certain |= bool(_TOTAL.fullmatch(name)) or (is_odd and not _is_value(name))
    if is_certain:
        raise DataError(
            f"{label} ends in what looks like a summary of its rows ({', '.join(map(repr, names))}). "
            f"Leave it out with {option('skip_footer', len(rows) - start + notes)}, or keep it with 0."
        )
