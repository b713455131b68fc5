"""Spreadsheets. One sheet is held in memory: the one that has the wanted columns, unless another is named."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from datetime import date, datetime, time, timedelta
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from betahat.data.columns import Column, level_label
from betahat.data.files.file import Shared, TextualFile
from betahat.data.files.header import FOOTER_ROWS, HEADER_ROWS, Header, find_header, footer_length, no_header_error
from betahat.data.files.options import option
from betahat.data.streaming import SAMPLE_ROWS, Batch, Work
from betahat.errors import DataError, import_extra, listing

_KINDS = {float: "number", int: "number", date: "date", datetime: "date", time: "time", timedelta: "time"}
_DAY = timedelta(days=1)
_DAY_ZERO = datetime(1899, 12, 31)


def _spelt(cell: Any) -> str:
    return level_label(cell) if isinstance(cell, float) else str(cell)


def _spelt_rows(rows: Sequence[Sequence[Any]]) -> Iterator[list[str]]:
    return ([_spelt(cell) for cell in row] for row in rows)


def _number(cell: Any) -> float:
    """A typed cell's value. Dates count days since 1970-01-01, and times are in days too."""
    if isinstance(cell, time):
        cell = datetime.combine(_DAY_ZERO, cell) - _DAY_ZERO
    elif isinstance(cell, date):
        cell -= type(cell)(1970, 1, 1)
    return cell / _DAY if isinstance(cell, timedelta) else float(cell)


class Spreadsheet(TextualFile):
    """A sheet's cells have types of their own, and its columns have none."""

    def __init__(self, path: str, shared: Shared) -> None:
        super().__init__(path, shared)
        self.expansion = 0  # it cannot be streamed, so it is always kept
        skipped, wanted, found = (self.options.header_line or 1) - 1, shared.wanted, {}
        for sheet, rows in self._sheets():
            head = rows[skipped : skipped + (1 if self.options.header_line else HEADER_ROWS)]
            if header := find_header(_spelt_rows(head), wanted):
                found[sheet] = header, rows
        if not found:
            raise no_header_error(self.label)
        complete = [sheet for sheet, (header, _) in found.items() if header.found >= len(set(wanted)) > 0]
        if len(complete) > 1:
            raise DataError(
                f"The sheets {listing(map(repr, complete))} of {self.label} all have these columns. "
                f"Choose one with {option('sheet', complete[0])}."
            )
        sheet = max(found, key=lambda sheet: (found[sheet][0].found, len(found[sheet][1]) * found[sheet][0].filled))
        header, self._rows = found[sheet]
        self.header, place = Header(header.cells, self.label), skipped + header.place
        first = place + self.count_header_rows(_spelt_rows(self._rows[place + 1 : place + HEADER_ROWS]))
        self._places = [row for row in range(first, len(self._rows)) if any(str(c).strip() for c in self._rows[row])]
        """The places of the table's rows in the sheet."""
        footer, end = self.options.skip_footer, self._places[-1] + 1 if self._places else first
        if footer is None:
            tail = list(_spelt_rows(self._rows[max(first, end - FOOTER_ROWS) : end]))
            footer = footer_length(tail, len(header.cells), self.label, self.first_cells)
        self._places = [row for row in self._places if row < end - footer]
        self.facts = {
            "format": "spreadsheet",
            "sheet": repr(sheet) + (f", of {listing(map(repr, found))}" if len(found) > 1 else ""),
            "header": f"row {place + 1}",
            "first row": f"row {first + 1}",
        }

    def _sheets(self) -> Iterator[tuple[str, list[list[Any]]]]:
        with open(self.path, "rb") as file:  # so that the library goes by the content, and not by the name
            book = import_extra("python_calamine", "files").load_workbook(file)
        given, names = self.options.sheet, book.sheet_names
        if given is not None and given not in names:
            if not (str(given).isdigit() and 0 < int(given) <= len(names)):
                raise DataError(
                    f"{self.label} has no sheet {given!r}. Choose from {listing(map(repr, names))}, or count from 1."
                )
            given = names[int(given) - 1]
        for name in names if given is None else [str(given)]:
            yield name, book.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)

    def _cells(self, place: int, most: int | None = None) -> list[Any]:
        rows = self._places[:: 1 + len(self._places) // most] if most else self._places
        cells = [self._rows[row][place] for row in rows]
        if not {time, timedelta}.isdisjoint(map(type, cells)):
            # A duration of over a day in a clock's format comes as a date in 1900.
            cells = [c - _DAY_ZERO if type(c) is datetime and c.year <= 1900 else c for c in cells]
        return cells

    def first_cells(self, place: int, count: int = SAMPLE_ROWS) -> list[str]:
        filled = [cell for cell in self._cells(place) if cell != ""]
        return list(map(_spelt, filled[:: 1 + len(filled) // count]))

    def first_text(self, place: int, count: int = SAMPLE_ROWS) -> list[str]:
        return [cell for cell in self._cells(place, count) if isinstance(cell, str)]

    def all_cells(self, place: int) -> Iterator[list[str]]:
        yield list(dict.fromkeys(cell for cell in self._cells(place) if isinstance(cell, str)))

    def _column(self, name: str) -> Column:
        """A cell of the column's own type keeps its value. Only the others are read as text."""
        meaning, cells = self.meaning(name), self._cells(self.header.place(name))
        # Long identifiers are stored as text. Short ones beside them take the same way, which keeps all exact.
        has_long_ids = meaning.is_whole and any(isinstance(c, str) and c.isdigit() and len(c) > 15 for c in cells)
        typed = [_KINDS.get(type(cell)) == meaning.kind and not has_long_ids for cell in cells]
        text = pl.Series(
            [None if own else _spelt(cell) for cell, own in zip(cells, typed, strict=True)], dtype=pl.String
        )
        column = meaning.column(text, lambda row: f"row {self._places[row] + 1} of {self.label}")
        if any(typed) and isinstance(column, np.ndarray):
            column = column.astype(np.float64)
            column[typed] = [_number(cell) for cell, own in zip(cells, typed, strict=True) if own]
        return column

    def _read(self, names: Sequence[str]) -> Batch:
        return {name: self._column(name) for name in names}, len(self._places)

    def batches(self, names: Sequence[str]) -> Iterator[Work]:
        yield partial(self._read, names), 1.0
