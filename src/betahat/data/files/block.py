"""A block of a delimited file's records as columns: checked, parsed and without its blank rows."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from betahat.data.columns import EXACT_INTEGERS, Column, is_missing
from betahat.data.files.cells import Meaning
from betahat.data.files.options import option
from betahat.data.files.records import Records
from betahat.data.streaming import Batch
from betahat.errors import DataError


class Block:
    """The records before `stop`, or all of them, of a table with `width` columns. Each needs `least` fields."""

    def __init__(self, records: Records, stop: int | None, width: int, least: int, place: Callable[[int], str]) -> None:
        self._records, self._stop, self._width, self._least, self._place = records, stop, width, least, place

    def place(self, record: int) -> str:
        return self._place(self._records.line(record))

    @cached_property
    def _count(self) -> int:
        """The number of records. One with too few or too many fields is refused: its values may be out of place."""
        records, least = self._records, self._least
        fields = records.fields[: self._stop]
        for record in np.flatnonzero((fields < least) | (fields > self._width)).tolist():
            text, extra = records.raw(record), int(fields[record]) - self._width
            if records.is_blank(b"".join(text.rsplit(records.separator, extra)[1:]) if extra > 0 else text):
                continue
            raise self._length_error(record, int(fields[record]))
        return len(fields)

    def _length_error(self, record: int, count: int) -> DataError:
        is_short, separator = count < self._width, self._records.separator.decode()
        if self._stop and record >= max(self._stop - 3, 3):
            remedy = f"If it is not part of the table, use {option('skip_footer', self._stop - record)}."
        else:
            cell = "name" if is_short else "value"
            remedy = f"Put quotes around any {cell} that holds {separator!r}, or use {option('separator', ';')}."
        if is_short:
            remedy += f" If rows leave out their last, empty cells, use {option('fill', True)}."
        found = "is 1 field" if count == 1 else f"are {count} fields"
        return DataError(f"There {found} on {self.place(record)}, and {self._width} in the header. {remedy}")

    def parse(self, types: dict[int, Any], **options: Any) -> pl.DataFrame:
        """The columns at the places in `types`, once it is sure that every record has its fields."""
        return self._records.parse(types, self._width, self._count, **options)

    def _typed(self, meanings: list[tuple[int, Meaning]]) -> pl.DataFrame:
        """The columns, with plain numbers parsed as such. If some cell is anything else, all are left as text."""
        text, as_text = self._records.text, dict[int, Any]((place, pl.String) for place, _ in meanings)
        numbers = {place: meaning for place, meaning in meanings if meaning.kind == "number"}
        has_commas = any(meaning.form == "," for meaning in numbers.values())
        # Polars reads "1.234" as a fraction even under decimal commas.
        if has_commas and (b"." in text or any(meaning.missing for meaning in numbers.values())):
            return self.parse(as_text)
        # A column without a decimal mark so far must stay whole numbers, or be looked at again.
        types = {place: pl.Float64 if meaning.form else pl.Int64 for place, meaning in numbers.items()}
        gaps = dict.fromkeys(map(str, types), "NA") if _holds_na(text) else None
        with suppress(pl.exceptions.PolarsError):
            options = {"decimal_comma": has_commas, "null_values": gaps or None}
            is_inner = self._stop is None
            frame = self._records.parse_if_even(as_text | types, self._width, **options) if is_inner else None
            if frame is None:
                frame = self.parse(as_text | types, **options)
            # Float64 would round long identifiers.
            whole = (frame[str(place)].to_numpy() for place, m in numbers.items() if m.is_whole and m.form)
            if not any((np.abs(values) >= EXACT_INTEGERS).any() for values in whole):
                return frame
        return self.parse(as_text)

    def batch(self, meanings: list[tuple[int, Meaning]]) -> Batch:
        """The columns at these places, without the blank rows."""
        frame = self._typed(meanings) if meanings else pl.DataFrame()
        columns: dict[str, Column] = {m.name: m.column(frame[str(place)], self.place) for place, m in meanings}
        count = frame.height if meanings else self._count
        if not (blank := self._blank_rows(columns, count)):
            return columns, count
        rows = np.delete(np.arange(count), blank)
        return {name: column[rows] for name, column in columns.items()}, len(rows)

    def _blank_rows(self, columns: dict[str, Column], count: int) -> list[int]:
        # In a single column, an empty line is how many programs write a missing value.
        empty = np.full(count, self._width > 1)
        for column in columns.values():
            if not (empty := empty & is_missing(column)).any():
                return []
        return self._records.blank_among(np.flatnonzero(empty))


def _holds_na(text: bytes) -> bool:
    """Watching for "NA" slows polars by a quarter, and `b"NA" in text` is slower still."""
    letters = np.frombuffer(text, np.uint8)
    return b"N" in text and bool(((letters[:-1] == ord("N")) & (letters[1:] == ord("A"))).any())
