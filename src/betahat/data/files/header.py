"""Find a table's header among a file's first rows, and its columns by name."""

from __future__ import annotations

import re
from collections.abc import Sequence

from betahat.errors import DataError, suggestion

HEADER_ROWS = 100
_TOTAL = re.compile(r"(grand )?(totals?|sum|subtotal|average|mean)( .*|:)?|summe|gesamt", re.IGNORECASE)


def header_score(row: Sequence[str], wanted: Sequence[str]) -> tuple[int, int]:
    """How many of the wanted names the row holds, and how many cells it fills."""
    cells = {cell.strip().casefold() for cell in row} - {""}
    return sum(name.casefold() in cells for name in wanted), len(cells)


def find_header(rows: Sequence[Sequence[str]], wanted: Sequence[str]) -> int:
    """The first row with most of the `wanted` names. Where none has any, the first that is about as full as the table."""
    scores = [header_score(row, wanted) for row in rows]
    most, fullest = max(scores, default=(0, 0))
    return next((i for i, (found, filled) in enumerate(scores) if found == most and 2 * filled > fullest), 0)


class Header:
    """Names match exactly, or else whatever their letter case. A column without a name, such as an index, is ignored."""

    def __init__(self, cells: Sequence[str], label: str) -> None:
        self.cells, self.label = [cell.strip() for cell in cells], label
        self._places: dict[str, list[int]] = {}
        self._folded: dict[str, list[int]] = {}
        for place, cell in enumerate(self.cells):
            if cell:
                self._places.setdefault(cell, []).append(place)
                self._folded.setdefault(cell.casefold(), []).append(place)

    def holds(self, name: str) -> bool:
        return name.casefold() in self._folded

    def place(self, name: str) -> int:
        places = self._places.get(name) or self._folded.get(name.casefold())
        if not places:
            raise DataError(f"{self.label} has no column {name!r}. {suggestion(name, self._places)}")
        if len(places) > 1:
            raise DataError(f"{self.label} has {len(places)} columns named {name!r}. Rename all but one.")
        return places[0]

    def names(self, wanted: Sequence[str]) -> list[str]:
        """The columns' names, spelt as `wanted` spells them."""
        spelt = {name.casefold(): name for name in wanted if name not in self._places}
        return list(
            dict.fromkeys(cell if cell in wanted else spelt.get(cell.casefold(), cell) for cell in self.cells if cell)
        )


def footer_length(rows: Sequence[Sequence[str]], width: int, label: str, remedy: str) -> int:
    """How many of a table's last `rows` are blank, or notes under it. A row of totals is an error."""
    count = 0
    for row in reversed(rows):
        filled = [cell.strip() for cell in row if cell.strip()]
        if len(filled) > 1 and _TOTAL.fullmatch(filled[0]) and sum(filled[0] in other for other in rows) == 1:
            raise DataError(f"The last row of {label} looks like a summary, {filled[0]!r}. {remedy}")
        is_note = (
            len(filled) == 1
            and width > 1
            and row[0].strip()
            and (len(row) == 1 or " " in filled[0])
            and re.search(r"[^\W\d_]{3}", filled[0])
        )
        if filled and not is_note:
            break
        count += 1
    return count
