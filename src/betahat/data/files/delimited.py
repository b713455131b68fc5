"""CSV and its relatives: the separator, the header, and the rows of each block of lines."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice

import numpy as np
import polars as pl

from betahat.arrays import Array
from betahat.data.columns import EXACT_INTEGERS, Column, is_missing
from betahat.data.files.cells import Meaning
from betahat.data.files.file import Shared, TextualFile
from betahat.data.files.header import FOOTER_ROWS, HEADER_ROWS, Header, find_header, footer_length, no_header_error
from betahat.data.files.options import option
from betahat.data.files.records import Records
from betahat.data.files.text import HEAD_BYTES, TextFile, count_byte
from betahat.data.streaming import SAMPLE_ROWS, Batch, Work
from betahat.errors import DataError

_SEPARATORS = ",;\t| "
_BLOCK_BYTES = 2**23
_LEAST_HEAD_LINES = 30
_USUAL_COMPRESSION = 5


def _rows(records: Records, cells: pl.DataFrame, start: int) -> Iterator[list[str]]:
    """The `cells` of the records from `start` on, row by row and without polars' padding."""
    for row, count in zip(cells.iter_rows(buffer_size=8), records.fields[start:], strict=False):
        yield [cell or "" for cell in row[:count]]


class DelimitedFile(TextualFile):
    def __init__(self, path: str, shared: Shared) -> None:
        super().__init__(path, shared)
        self._text = TextFile(path, self.options.encoding)
        self.expansion = _USUAL_COMPRESSION if self._text.compression else 1
        skipped, head = (self.options.header_line or 1) - 1, b""
        for block in self._text.blocks(HEAD_BYTES, skipped):
            head += block.text
            if block.last or count_byte(head, b"\n") >= _LEAST_HEAD_LINES:
                break
        records, cells, place = self._find_header(head)
        first = place + self.count_header_rows(islice(_rows(records, cells, 0), place + 1, None))
        first = min(first, len(records))
        self._lines_before = skipped + records.line(first) - 1 + (first == len(records) and head[-1:] != b"\n")
        self._head = cells[first : self._table_end(records, first, False) if block.last else None]
        self.facts = {
            "format": "delimited text",
            "encoding": self._text.encoding,
            "separator": repr(self.separator),
            "header": f"line {skipped + records.line(place)}",
            "first row": f"line {self._lines_before + 1}",
        }

    def _find_header(self, head: bytes) -> tuple[Records, pl.DataFrame, int]:
        """Settle the separator and the header together. Returns the first records, their cells and its place."""
        wanted, choices = self.shared.wanted, []
        for separator in self.options.separator or (s for s in _SEPARATORS if s == "," or s.encode() in head):
            records = Records(head, separator)
            cells = records.cells(0, min(len(records), SAMPLE_ROWS + (self.options.header_rows or 1)))
            rows = islice(_rows(records, cells, 0), 1 if self.options.header_line else HEADER_ROWS)
            if header := find_header(rows, wanted):
                width, below = len(header.cells), records.fields[header.place :]
                is_table = width > 1 and 2 * np.count_nonzero(below == width) > np.count_nonzero(below > 1)
                merit = (header.found, is_table and header.is_words, width > 1 and separator != " ", is_table)
                choices.append(((*merit, separator != " ", header.filled), separator, records, cells, header))
                if header.found >= len(wanted) > 1:
                    break
        if not choices:
            raise no_header_error(self.label)
        _, self.separator, records, cells, header = max(choices, key=lambda choice: choice[0])
        names, below = list(header.cells), records.fields[header.place + 1 :]
        # NumPy and gnuplot write the header as a comment: "# x y z".
        if self.separator == " " and names[0] in ("#", "%") and len(names) not in below[:1]:
            del names[0]
        self.header = Header(
            [names[0].removeprefix("# ") if names[0][2:] in wanted else names[0], *names[1:]], self.label
        )
        return records, cells, header.place

    def _table_end(self, records: Records, start: int = 0, checked: bool = True) -> int:
        """The first record under the table, in the file's last block."""
        stop, width = len(records), len(self.header.cells)
        while stop > start and not records.raw(stop - 1).strip(b"\r\n"):
            stop -= 1
        if self.options.skip_footer is not None or width == 1 or stop == start:
            return max(stop - (self.options.skip_footer or 0), start)
        if records.fields[stop - 1] == width and records.raw(stop - 1).lstrip(b'-"')[:1].isdigit():
            return stop
        start = max(stop - FOOTER_ROWS, start)
        rows = list(_rows(records, records.cells(start, stop), start))
        return stop - footer_length(rows, width, self.label, self.first_cells if checked else None)

    def _blocks(self) -> Iterator[tuple[Callable[[], _Block], float]]:
        """For each block of the table's lines, a function that splits it, and the share of the file done."""
        blocks = self._text.blocks(_BLOCK_BYTES, self._lines_before)
        held, number = next(blocks).text, 0
        for text, share, last in blocks:
            # A footer must not be cut in two.
            if last and count_byte(text, b"\n") <= (self.options.skip_footer or 0) + FOOTER_ROWS:
                held += text
            else:
                yield partial(self._split, held, number, False), share
                held, number = text, number + 1
        yield partial(self._split, held, number, True), 1.0

    def _place(self, block: int, line: int) -> str:
        """A line of a block, in words. Lines are counted only once an error needs them."""
        earlier = islice(self._text.blocks(_BLOCK_BYTES, self._lines_before), block)
        line += self._lines_before + sum(count_byte(text, b"\n") for text, _, _ in earlier)
        return f"line {line} of {self.label}"

    def _split(self, text: bytes, number: int, is_last: bool) -> _Block:
        place = partial(self._place, number)
        records = Records(text, self.separator, place)
        block = _Block(records, self._table_end(records) if is_last else len(records), len(self.header.cells), place)
        block.check_fields(1 if self.options.fill else self.header.named_width)
        return block

    def first_cells(self, place: int) -> list[str]:
        return self._head.to_series(place).drop_nulls().to_list() if place < self._head.width else []

    def all_cells(self, place: int) -> Iterator[list[str]]:
        for split, _ in self._blocks():
            yield split().parse({place: pl.String}).to_series().drop_nulls().unique(maintain_order=True).to_list()

    def _batch(self, split: Callable[[], _Block], meanings: list[Meaning]) -> Batch:
        return split().batch([(self.header.place(meaning.name), meaning) for meaning in meanings])

    def batches(self, names: Sequence[str]) -> Iterator[Work]:
        meanings = list(map(self.meaning, names))
        for split, share in self._blocks():
            yield partial(self._batch, split, meanings), share

    def sample(self, names: Sequence[str]) -> Batch:
        blocks = self._text.blocks(HEAD_BYTES, self._lines_before)
        if (first := next(blocks)).last or next(blocks).last:  # the footer may be near
            return super().sample(names)
        return self._batch(partial(self._split, first.text, 0, False), list(map(self.meaning, names)))


class _Block:
    """The first `stop` records of a block, which belong to a table of `width` columns."""

    def __init__(self, records: Records, stop: int, width: int, place: Callable[[int], str]) -> None:
        self._records, self._stop, self._width, self._place = records, stop, width, place

    def place(self, record: int) -> str:
        return self._place(self._records.line(record))

    def check_fields(self, least: int) -> None:
        """Refuse a record with too few or too many fields: its values may stand under the wrong names."""
        records = self._records
        fields = records.fields[: self._stop]
        for record in np.flatnonzero((fields < least) | (fields > self._width)).tolist():
            text, extra = records.raw(record), int(fields[record]) - self._width
            if records.is_blank(b"".join(text.rsplit(records.separator, extra)[1:]) if extra > 0 else text):
                continue
            holds = (
                f"Put quotes around any {'value' if extra > 0 else 'name'} that holds {records.separator.decode()!r}"
            )
            if record >= self._stop - 3 and record > 3:
                remedy = f"If it is not part of the table, use {option('skip_footer', self._stop - record)}"
            else:
                remedy = f"{holds}, or use {option('separator', ';')}"
            padding = "" if extra > 0 else f" If rows leave out their last, empty cells, use {option('fill', True)}."
            raise DataError(
                f"There are {fields[record]} fields on {self.place(record)}, and {self._width} in the header. "
                f"{remedy}.{padding}"
            )

    def parse(self, types: dict[int, type[pl.DataType]], **options: object) -> pl.DataFrame:
        return self._records.parse(types, self._width, 0, self._stop, **options)

    def _typed(self, meanings: list[tuple[int, Meaning]]) -> pl.DataFrame:
        """The columns, with plain numbers parsed as such. If some cell is anything else, all are left as text."""
        text, as_text = self._records.text, {place: pl.String for place, _ in meanings}
        numbers = {place: meaning for place, meaning in meanings if meaning.kind == "number"}
        has_commas = any(meaning.form == "," for meaning in numbers.values())
        # Polars reads "1.234" as a fraction even under decimal commas.
        if has_commas and (b"." in text or any(meaning.missing for meaning in numbers.values())):
            return self.parse({**as_text})
        # A column without a decimal mark so far must stay whole numbers, or be looked at again.
        types = {place: pl.Float64 if meaning.form else pl.Int64 for place, meaning in numbers.items()}
        gaps = dict.fromkeys(map(str, types), "NA") if _holds_na(text) else None
        with suppress(pl.exceptions.PolarsError):
            frame = self.parse({**as_text, **types}, decimal_comma=has_commas, null_values=gaps or None)
            whole = (frame[str(place)].to_numpy() for place, m in numbers.items() if m.is_whole and m.form)
            if not any((np.abs(values) >= EXACT_INTEGERS).any() for values in whole):
                return frame
        return self.parse({**as_text})

    def batch(self, meanings: list[tuple[int, Meaning]]) -> Batch:
        """The columns at these places, without the blank rows."""
        frame = self._typed(meanings) if meanings else pl.DataFrame()
        columns: dict[str, Column] = {m.name: m.column(frame[str(place)], self.place) for place, m in meanings}
        if not len(blank := self._blank_rows(columns)):
            return columns, self._stop
        rows = np.delete(np.arange(self._stop), blank)
        return {name: column[rows] for name, column in columns.items()}, len(rows)

    def _blank_rows(self, columns: dict[str, Column]) -> Array:
        # In a single column, an empty line is how many programs write a missing value.
        longest = 4 * self._width + 80 if self._width > 1 else 0
        rows = np.flatnonzero(np.diff(self._records.starts[: self._stop + 1]) < longest)
        for column in columns.values():
            rows = rows[is_missing(column[rows])] if len(rows) else rows
        return np.array([row for row in rows.tolist() if self._records.is_blank(self._records.raw(row))], np.intp)


def _holds_na(text: bytes) -> bool:
    """Watching for "NA" slows polars by a quarter, and `b"NA" in text` is slower still."""
    letters = np.frombuffer(text, np.uint8)
    return b"N" in text and bool(((letters[:-1] == ord("N")) & (letters[1:] == ord("A"))).any())
