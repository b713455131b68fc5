"""The fast way through a block of a delimited file. Where anything is irregular it gives up, and the slow way decides."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from betahat.data.columns import Categories, Column, is_missing
from betahat.data.convert import from_polars
from betahat.data.files.cells import Meaning, present
from betahat.data.files.file import Batch
from betahat.errors import DataError

if TYPE_CHECKING:
    from betahat.data.files.delimited import DelimitedFile

_ISO_FORMATS = ("%Y-%m-%d", "%Y-%m-%d %H:%M:%S%.f", "%Y-%m-%dT%H:%M:%S%.f")


def _read(file: DelimitedFile, block: bytes, places: list[int] | None, numeric: set[int], **options: Any) -> Any:
    schema = {f"c{place}": pl.Float64 if place in numeric else pl.String for place in range(len(file.header.cells))}
    return pl.read_csv(block, has_header=False, schema=schema, columns=places, separator=file.separator, **options)


def first_values(file: DelimitedFile, block: bytes, place: int) -> list[str]:
    """Some of a column's cells that are not missing."""
    try:
        cells = _read(file, block, None, set(), truncate_ragged_lines=True)[f"c{place}"]
    except pl.exceptions.PolarsError:
        return []
    return present(cells.drop_nulls().unique(maintain_order=True).head(500).to_list(), file.options)


def parse(file: DelimitedFile, block: bytes, meanings: dict[str, Meaning]) -> Batch | None:
    try:
        columns, size = _parse(file, block, meanings)
        if np.all([is_missing(column) for column in columns.values()], axis=0).any():
            blank = re.compile(rb'^[ \t\r"' + re.escape(file.separator.encode()) + rb"]*(?:\n|\Z)", re.MULTILINE)
            if len(filled := blank.sub(b"", block)) < len(block):
                return _parse(file, filled, meanings)
    except (pl.exceptions.PolarsError, DataError):
        return None
    return columns, size


def _parse(file: DelimitedFile, block: bytes, meanings: dict[str, Meaning]) -> Batch:
    places = {name: file.header.place(name) for name in meanings}
    marks = {meaning.form for meaning in meanings.values() if meaning.kind == "number"}
    # Polars reads "1.234" as a fraction even under decimal commas, so then such blocks are read as text.
    typed = not file.options.missing and (marks == {"."} or (marks == {","} and b"." not in block))
    numeric = {places[name] for name, meaning in meanings.items() if meaning.kind == "number" and typed}
    options = {"decimal_comma": marks == {","}, "null_values": "NA"}
    try:
        frame = _read(file, block, sorted(set(places.values())), numeric, **options)
        regular = np.count_nonzero(np.frombuffer(block, np.uint8) == ord(file.separator)) == frame.height * (
            len(file.header.cells) - 1
        )
    except pl.exceptions.PolarsError:
        regular, numeric = False, set()
    if not regular:
        # Only with every column read does polars notice a line with too many fields.
        frame = _read(file, block, None, numeric, **options)
    return {name: _column(frame[f"c{places[name]}"], meaning, name) for name, meaning in meanings.items()}, frame.height


def _column(cells: Any, meaning: Meaning, name: str) -> Column:
    if cells.dtype == pl.Float64:
        return from_polars(cells, name)
    if meaning.kind not in ("number", "date") or meaning.missing:
        return _by_distinct_cells(cells, meaning, name)
    text = cells.str.strip_chars()
    if meaning.kind == "number":
        text = (
            text
            if meaning.form == "."
            else text.str.replace(".", "x", literal=True).str.replace(",", ".", literal=True)
        )
        values = text.cast(pl.Float64, strict=False)
    else:
        forms = (
            _ISO_FORMATS
            if meaning.form == "iso"
            else (meaning.form, f"{meaning.form} %H:%M", f"{meaning.form} %H:%M:%S")
        )
        moments = pl.select(
            pl.coalesce(text.str.to_datetime(form, time_unit="us", strict=False) for form in forms)
        ).to_series()
        values = moments.dt.epoch("us").cast(pl.Float64) / 1e6 / 86400
        values = values.set(moments.dt.year().fill_null(0) < 1000, None)
    numbers = values.to_numpy(writable=True)
    if len(rest := (values.is_null() & cells.is_not_null()).arg_true()):
        numbers[rest.to_numpy()] = _by_distinct_cells(cells[rest], meaning, name)
    return np.asarray(numbers)


def _by_distinct_cells(cells: Any, meaning: Meaning, name: str) -> Column:
    distinct = from_polars(cells, name)
    assert isinstance(distinct, Categories)
    return meaning.column(distinct, lambda row, cell: DataError(cell))
