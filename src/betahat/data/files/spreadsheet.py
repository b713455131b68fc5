"""Spreadsheets. One sheet is held in memory: the one that has the wanted columns, unless another is named."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import polars as pl

from betahat.data.columns import as_categories
from betahat.data.convert import from_polars
from betahat.data.files.cells import shown_marks
from betahat.data.files.file import SAMPLE_ROWS, Batch, Expectations, File, Work
from betahat.data.files.header import FOOTER_ROWS, HEADER_ROWS, Header, find_header, footer_length, no_header_error
from betahat.data.files.options import option
from betahat.errors import DataError, import_extra, listing


def _load(book: Any, sheet: str, dtypes: str | None, skip_rows: int = 0, n_rows: int | None = None) -> pl.DataFrame:
    options = {"skip_rows": skip_rows, "n_rows": n_rows, "dtypes": dtypes}
    frame: pl.DataFrame = book.load_sheet(sheet, header_row=None, schema_sample_rows=None, **options).to_polars()
    return frame


class Spreadsheet(File):
    def __init__(self, path: str, expectations: Expectations) -> None:
        super().__init__(path, expectations)
        self.expansion = 0  # it cannot be streamed, so it is always kept
        book, given, wanted = self._book(), self.options.header_line, expectations.wanted
        headers = {}
        for sheet in self._sheets(book.sheet_names):
            rows = _load(book, sheet, "string", n_rows=given or HEADER_ROWS).fill_null("").rows()
            if header := find_header(rows[given - 1 :] if given else rows, wanted):
                headers[sheet] = header
        if not headers:
            raise no_header_error(self.label)
        complete = [sheet for sheet, header in headers.items() if header.found >= len(set(wanted)) > 0]
        if len(complete) > 1:
            raise DataError(
                f"The sheets {listing(map(repr, complete))} of {self.label} all have these columns. "
                f"Choose one with {option('sheet', complete[0])}."
            )
        self._sheet = max(headers, key=lambda sheet: headers[sheet].found)
        self._rows_before = given or headers[self._sheet].place + 1
        self.header = Header(headers[self._sheet].cells, self.label)

    def _book(self) -> Any:
        with open(self.path, "rb") as file:  # given bytes, the library goes by their format and not by the name
            return import_extra("fastexcel", "files").read_excel(file.read())

    def _sheets(self, names: list[str]) -> list[str]:
        given = self.options.sheet
        if given is None:
            return names
        if given in names:
            return [str(given)]
        if str(given).isdigit() and 0 < int(given) <= len(names):
            return [names[int(given) - 1]]
        raise DataError(
            f"{self.label} has no sheet {given!r}. Choose from {listing(map(repr, names))}, or count from 1."
        )

    def _table_rows(self, texts: pl.DataFrame) -> pl.Series:
        """The places of the rows under the header that are neither blank nor notes."""
        footer = self.options.skip_footer
        if footer is None:
            footer = footer_length(texts.tail(FOOTER_ROWS).rows()[::-1], texts.width, self.label)
        body = texts.head(max(texts.height - footer, 0))
        return body.select(pl.any_horizontal(pl.all().str.strip_chars() != "")).to_series().arg_true()

    def _read(self, names: Sequence[str]) -> Batch:
        book, first = self._book(), self._rows_before
        texts = _load(book, self._sheet, "string")[first:].fill_null("")
        numbers = _load(book, self._sheet, "float")[first:]
        rows = self._table_rows(texts)

        def marks_elsewhere(place: int) -> set[str]:
            """1.234 in a cell of numeric type is never a thousand, whatever the text in other columns shows."""
            marks = shown_marks(texts.head(SAMPLE_ROWS).to_numpy().ravel().tolist())
            if "," not in marks:
                return marks
            is_typed = _load(book, self._sheet, None, first, rows[-1] + 1).dtypes[place].is_numeric()
            return {"."} if is_typed else marks

        columns = {}
        for name in names:
            place = self.header.place(name)
            cells = _in_full(texts.to_series(place)[rows], numbers.to_series(place)[rows])
            sample = cells.gather_every(1 + len(cells) // (4 * SAMPLE_ROWS)).to_list()
            meaning = self.meaning(name, sample, partial(marks_elsewhere, place))
            columns[name] = meaning.coded_column(
                as_categories(from_polars(cells, name)), lambda row: f"row {first + rows[row] + 1} of {self.label}"
            )
        return columns, len(rows)

    def batches(self, names: Sequence[str]) -> Iterator[Work]:
        yield partial(self._read, names), 1.0


def _in_full(texts: pl.Series, numbers: pl.Series) -> pl.Series:
    """The library's text for a number is rounded, so where that has lost digits it is spelt anew from its value."""
    is_rounded = (texts.cast(pl.Float64, strict=False) != numbers).fill_null(False)
    return numbers.cast(pl.String).zip_with(is_rounded, texts)
