"""Files whose columns have types of their own: Parquet, spreadsheets, and those of Stata, SPSS and SAS."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from betahat.data.columns import Categories, Column, as_categories, level_label
from betahat.data.convert import from_polars
from betahat.data.files.cells import Meaning
from betahat.data.files.file import Batch, Expectations, File, Work
from betahat.data.files.header import HEADER_ROWS, Header, find_header, footer_length, header_score
from betahat.data.files.options import option
from betahat.errors import DataError, import_extra, listing, warn

_BATCH_VALUES = 2**21
STATISTICAL_FORMATS = {
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}


def batch_rows(names: Sequence[str]) -> int:
    return max(4096, _BATCH_VALUES // max(len(names), 1))


def frame_batch(frame: Any, names: Sequence[str]) -> Batch:
    return {name: from_polars(frame[name], name) for name in names}, frame.height


class ParquetFile(File):
    def __init__(self, path: str, expectations: Expectations, wanted: Sequence[str]) -> None:
        super().__init__(path, expectations)
        self._columns = self._scan().collect_schema().names()
        self._count = int(self._scan().select(pl.len()).collect().item())
        self.header, self.size = Header(self._columns, self.label), 8 * self._count * len(self._columns)

    def _scan(self) -> Any:
        return pl.scan_parquet(self.path, glob=False)

    def _slice(self, names: Sequence[str], start: int, count: int) -> Batch:
        chosen = [pl.nth(self.header.place(name)).alias(name) for name in names]
        columns, _ = frame_batch(self._scan().slice(start, count).select(chosen).collect(), names)
        return columns, min(count, self._count - start)

    def sample(self, names: Sequence[str]) -> Batch:
        return self._slice(names, 0, 500)

    def batches(self, names: Sequence[str]) -> Iterator[Work]:
        # Slices, not polars' own batches: those read ahead of a slow consumer, and keep the whole file mapped.
        step = 2 * batch_rows(names)
        for start in range(0, max(self._count, 1), step):
            yield partial(self._slice, names, start, step), min((start + step) / max(self._count, 1), 1)


class Spreadsheet(File):
    """One sheet, held in memory: the first that has the wanted columns, unless another is named."""

    def __init__(self, path: str, expectations: Expectations, wanted: Sequence[str]) -> None:
        super().__init__(path, expectations)
        self.size, book, given = 0, self._book(), self.options.sheet
        if (
            given is not None
            and given not in book.sheet_names
            and not (str(given).isdigit() and 0 < int(given) <= len(book.sheet_names))
        ):
            raise DataError(
                f"{self.label} has no sheet {given!r}. Choose from {listing(map(repr, book.sheet_names))}, or count from 1."
            )
        choices = []
        for sheet in (
            book.sheet_names
            if given is None
            else [given if given in book.sheet_names else book.sheet_names[int(given) - 1]]
        ):
            rows = self._cells(book, sheet, n_rows=max(HEADER_ROWS, self.options.header_line or 0))
            place = self.options.header_line - 1 if self.options.header_line else find_header(rows, wanted)
            if place < len(rows):
                choices.append((header_score(rows[place], wanted)[0], sheet, place, rows[place]))
        if not choices:
            raise DataError(f"{self.label} is empty. Its first row should name the columns.")
        best = max(choices, key=lambda choice: choice[0])
        if len(alike := [sheet for found, sheet, _, _ in choices if found == best[0] == len(wanted) > 0]) > 1:
            raise DataError(
                f"The sheets {listing(map(repr, alike))} of {self.label} all have these columns. Choose one with {option('sheet', alike[0])}."
            )
        _, self._sheet, self._place, cells = best
        self.header = Header(cells, self.label)

    def _book(self) -> Any:
        return import_extra("fastexcel", "files").read_excel(self.path)

    def _frame(self, book: Any, sheet: str, dtypes: str | None, skip_rows: int = 0, **options: Any) -> Any:
        return book.load_sheet(
            sheet, header_row=None, skip_rows=skip_rows, dtypes=dtypes, schema_sample_rows=None, **options
        ).to_polars()

    def _cells(self, book: Any, sheet: str, **options: Any) -> list[list[str]]:
        return [[cell or "" for cell in row] for row in self._frame(book, sheet, "string", **options).iter_rows()]

    def _read(self, names: Sequence[str]) -> Batch:
        book, first = self._book(), self._place + 1
        texts = self._frame(book, self._sheet, "string")[first:].fill_null("")
        footer = self.options.skip_footer
        if footer is None:
            remedy = f"Leave it out with {option('skip_footer', 1)}, or keep it with 0."
            footer = footer_length(texts.tail(30).rows(), texts.width, self.label, remedy)
        filled = (
            texts.head(max(texts.height - footer, 0))
            .select(pl.any_horizontal(pl.all().str.strip_chars() != ""))
            .to_series()
        )
        rows, numbers, columns = filled.arg_true(), self._frame(book, self._sheet, "float")[first:], {}
        for name in names:
            place = self.header.place(name)
            cells, exact = texts.to_series(place)[rows], numbers.to_series(place)[rows]
            # The library's text for a number is rounded, so true numbers are spelt anew from their values.
            is_number = (
                exact.is_not_null()
                & cells.cast(pl.Float64, strict=False).is_not_null()
                & cells.str.contains(r"[.eE]|^0$")
            )
            distinct = from_polars(exact.cast(pl.String).str.strip_suffix(".0").zip_with(is_number, cells), name)
            assert isinstance(distinct, Categories)
            sample = [str(distinct.levels[code]) for code in distinct.codes[:: 1 + len(rows) // 2000]]
            meaning = self.expectations.meaning(name, sample.copy, texts.head(200).to_numpy().ravel().tolist, "\t")

            def stray(row: int, cell: str, name: str = name, meaning: Meaning = meaning) -> DataError:
                return meaning.stray_error(name, f"row {first + rows[row] + 1} of {self.label}", cell)

            columns[name] = meaning.column(distinct, stray)
        return columns, len(rows)

    def batches(self, names: Sequence[str]) -> Iterator[Work]:
        yield partial(self._read, names), 1.0


class StatisticalFile(File):
    """A column whose values carry labels is a factor, with its levels in the order of their codes."""

    def __init__(self, path: str, expectations: Expectations, wanted: Sequence[str]) -> None:
        super().__init__(path, expectations)
        _, about = self._load(metadataonly=True)
        self._columns, self._count, self._labels = (
            about.column_names,
            about.number_rows,
            dict(about.variable_value_labels),
        )
        self.header, self._labelled = Header(self._columns, self.label), dict[str, bool]()
        if os.path.exists(catalog := os.path.splitext(self.path)[0] + ".sas7bcat"):
            formats = import_extra("pyreadstat", "files").read_sas7bcat(catalog)[1].value_labels
            self._labels = {name: formats[form] for name, form in about.variable_to_label.items() if form in formats}

    def _load(self, **options: Any) -> Any:
        read = getattr(import_extra("pyreadstat", "files"), STATISTICAL_FORMATS[os.path.splitext(self.path)[1].lower()])
        return read(self.path, output_format="polars", encoding=self.options.encoding, **options)

    def _slice(self, names: Sequence[str], start: int, count: int) -> Batch:
        own = {name: self._columns[self.header.place(name)] for name in names}
        frame = self._load(
            usecols=list(dict.fromkeys(own.values())) or self._columns[:1], row_offset=start, row_limit=count
        )[0]
        return {
            name: self._column(frame[column], name, self._labels.get(column)) for name, column in own.items()
        }, frame.height

    def _column(self, values: Any, name: str, labels: dict[Any, str] | None) -> Column:
        column = from_polars(values.replace("", None) if values.dtype == pl.String else values, name)
        if not labels or not (self._labelled.get(name, True)):
            return column
        factor = as_categories(column)
        known = [level for level in factor.levels if level in labels]
        if not self._labelled.setdefault(name, 2 * len(known) > len(factor.levels) or not factor.levels):
            named = listing(
                f"{level_label(code)} = {label!r}" for code, label in labels.items() if not isinstance(code, str)
            )
            if named:
                warn(
                    f"Only some values of {name!r} have labels ({named}), so it is read as numbers. Set any codes for missing values to missing."
                )
            return column
        codes = sorted(
            {code for code in labels if isinstance(code, str) == (values.dtype == pl.String)} | set(factor.levels)
        )
        levels = list(dict.fromkeys(labels.get(code, level_label(code)) for code in codes))
        recoding = np.array([*(levels.index(labels.get(level, level_label(level))) for level in factor.levels), -1])
        return Categories(recoding[factor.codes], levels, declared=True)

    def sample(self, names: Sequence[str]) -> Batch:
        return self._slice(names, 0, 20_000)

    def batches(self, names: Sequence[str]) -> Iterator[Work]:
        start, step = 0, batch_rows(names)
        while True:
            batch = self._slice(names, start, step)
            start += batch[1]
            yield partial(tuple, batch), start / self._count if self._count else None  # type: ignore[misc]
            if batch[1] < step or start == self._count:
                return
