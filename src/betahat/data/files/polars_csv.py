"""The fast way through a block of a delimited file. It gives up on anything irregular, and the slow way decides."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from betahat.data.columns import Column, as_categories, is_missing
from betahat.data.convert import from_polars
from betahat.data.files.blocks import count_byte
from betahat.data.files.cells import Meaning
from betahat.data.files.file import SAMPLE_ROWS, Batch
from betahat.data.files.spellings import SECONDS_A_DAY
from betahat.errors import DataError

if TYPE_CHECKING:
    from betahat.data.files.delimited import DelimitedFile

_ISO_FORMATS = ("%Y-%m-%d", "%Y-%m-%d %H:%M:%S%.f", "%Y-%m-%dT%H:%M:%S%.f", "%Y-%m-%dT%H:%M:%S%.fZ")
_FIRST_FULL_YEAR = 1000


def _holds_na(text: bytes) -> bool:
    """Watching for "NA" slows polars by a quarter, and `b"NA" in text` is slower still."""
    letters = np.frombuffer(text, np.uint8)
    return b"N" in text and bool(((letters[:-1] == ord("N")) & (letters[1:] == ord("A"))).any())


def _read(file: DelimitedFile, text: bytes, types: Mapping[int, Any], decimal_comma: bool = False) -> pl.DataFrame:
    """The columns at the places in `types`, named by their places."""
    width, quote, null = len(file.header.cells), '"' if b'"' in text else None, "NA" if _holds_na(text) else None
    if file.separator == " " or (quote and f'{file.separator} "'.encode() in text):
        raise DataError("Polars cannot skip the spaces before a field.")

    def read(places: list[int] | None) -> pl.DataFrame:
        return pl.read_csv(
            text,
            has_header=False,
            schema={str(place): types.get(place, pl.String) for place in range(width)},
            columns=places,
            separator=file.separator,
            quote_char=quote,
            null_values=null,
            decimal_comma=decimal_comma,
        )

    if len(types) < width:
        frame = read(sorted(types))
        if count_byte(text, file.separator) == frame.height * (width - 1):
            return frame
    # Only with every column read does polars notice a line with too many fields.
    return read(None)


def distinct_cells(file: DelimitedFile, text: bytes, place: int) -> list[str] | None:
    try:
        frame = _read(file, text, {place: pl.String})
    except (pl.exceptions.PolarsError, DataError):
        return None
    return frame[str(place)].drop_nulls().unique(maintain_order=True).to_list()


def parse(file: DelimitedFile, text: bytes, meanings: list[Meaning]) -> Batch | None:
    try:
        columns, size = _parse(file, text, meanings)
        if len(file.header.cells) > 1 and _has_empty_row(columns):
            blank = re.compile(rb'^[ \t\r"' + re.escape(file.separator.encode()) + rb"]*(?:\n|\Z)", re.MULTILINE)
            if any(line.count(b'"') % 2 for line in blank.findall(text)):
                return None  # such a line ends a cell of several lines
            if len(filled := blank.sub(b"", text)) < len(text):
                return _parse(file, filled, meanings)
    except (pl.exceptions.PolarsError, DataError):
        return None
    return columns, size


def _has_empty_row(columns: dict[str, Column]) -> bool:
    empty = None
    for column in columns.values():
        empty = is_missing(column) if empty is None else empty & is_missing(column)
        if not np.count_nonzero(empty):
            return False
    return True


def _parse(file: DelimitedFile, text: bytes, meanings: list[Meaning]) -> Batch:
    places = [file.header.place(meaning.name) for meaning in meanings]
    numbers = {place: meaning for place, meaning in zip(places, meanings, strict=True) if meaning.kind == "number"}
    as_text = dict.fromkeys(places, pl.String)
    has_commas = any(meaning.form == "," for meaning in numbers.values())
    # Polars reads "1.234" as a fraction even under decimal commas.
    if file.options.missing or (has_commas and b"." in text):
        numbers = {}
    # A column without a decimal mark so far must stay whole numbers, or be looked at again.
    typed = {place: pl.Float64 if meaning.form else pl.Int64 for place, meaning in numbers.items()}
    try:
        frame = _read(file, text, {**as_text, **typed}, has_commas and bool(typed))
    except pl.exceptions.PolarsError:
        frame = _read(file, text, as_text)
    columns = {
        m.name: _column(file, frame.get_column(str(place)), m) for place, m in zip(places, meanings, strict=True)
    }
    return columns, frame.height


def _column(file: DelimitedFile, cells: pl.Series, meaning: Meaning) -> Column:
    if (dtype := cells.dtype).is_numeric():
        return (cells if dtype.is_float() else cells.cast(pl.Float64)).to_numpy()
    if meaning.kind == "number" and not meaning.form:
        marked = cells.filter(cells.str.contains("[.,]")).head(SAMPLE_ROWS)
        meaning = file.with_decimal_mark(meaning, marked.to_list())
    if meaning.kind not in ("number", "date"):
        return _by_distinct_cells(cells, meaning)
    text = cells.str.strip_chars()
    if meaning.missing:
        text = text.set(text.is_in(meaning.missing), None)
    values = _numbers(text, meaning.form) if meaning.kind == "number" else _days(text, meaning.form)
    numbers = values.to_numpy(writable=True)
    if len(rest := (values.is_null() & text.is_not_null()).arg_true()):
        numbers[rest.to_numpy()] = _by_distinct_cells(cells[rest], meaning)
    return np.asarray(numbers)


def _numbers(text: pl.Series, decimal: str) -> pl.Series:
    """Null for a cell that is not a plain number."""
    if decimal == ",":
        text = text.str.replace(".", "x", literal=True).str.replace(",", ".", literal=True)
    return text.cast(pl.Float64, strict=False)


def _days(text: pl.Series, form: str) -> pl.Series:
    """Null for a cell that has none of the usual forms."""
    forms = _ISO_FORMATS if form == "iso" else (form, f"{form} %H:%M", f"{form} %H:%M:%S")
    # Polars puts the turn of the century elsewhere than Python does, and takes "24" for the year 24 under %Y.
    if "%y" in form:
        return pl.repeat(None, len(text), dtype=pl.Float64, eager=True)
    tries = (text.str.to_datetime(each, time_unit="us", strict=False) for each in forms)
    moments = pl.select(pl.coalesce(tries)).to_series()
    days = moments.dt.epoch("us").cast(pl.Float64) / 1e6 / SECONDS_A_DAY
    return days.set(moments.dt.year().fill_null(0) < _FIRST_FULL_YEAR, None)


def _by_distinct_cells(cells: pl.Series, meaning: Meaning) -> Column:
    return meaning.coded_column(as_categories(from_polars(cells, meaning.name)), str)
