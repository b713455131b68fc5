"""CSV and its relatives: the separator, the header, and the rows of each block of lines."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice

import numpy as np
import polars as pl

from betahat.data.files.block import Block
from betahat.data.files.cells import Meaning
from betahat.data.files.file import Shared, TextualFile
from betahat.data.files.header import (
    FOOTER_ROWS,
    HEADER_ROWS,
    Candidate,
    Header,
    find_header,
    footer_length,
    no_header_error,
)
from betahat.data.files.records import Records
from betahat.data.files.text import HEAD_BYTES, TextFile, count_byte
from betahat.data.streaming import SAMPLE_ROWS, Batch, Work

_SEPARATORS = ",;\t| "
_BLOCK_BYTES = 2**23
_LEAST_HEAD_LINES = 30
_USUAL_COMPRESSION = 5


def _merit(choice: tuple[Candidate, Records]) -> tuple[int, ...]:
    """The best separator gives the wanted names; failing that, words above rows of the same length."""
    header, records = choice
    width, below, is_mark = len(header.cells), records.fields[header.place :], records.separator != b" "
    is_table = bool(width > 1 and 2 * np.count_nonzero(below == width) > np.count_nonzero(below > 1))
    return header.found, is_table and header.is_words, width > 1 and is_mark, is_table, is_mark, header.filled


class DelimitedFile(TextualFile):
    """The layout is settled from the first 64 kB. The rest is read a block of lines at a time."""

    def __init__(self, path: str, shared: Shared) -> None:
        super().__init__(path, shared)
        self._text = TextFile(path, self.options.encoding)
        self.expansion = _USUAL_COMPRESSION if self._text.compression else 1
        skipped, head = (self.options.header_line or 1) - 1, b""
        for block in self._text.blocks(HEAD_BYTES, skipped):
            head += block.text
            if block.last or count_byte(head, b"\n") >= _LEAST_HEAD_LINES:
                break
        records, place = self._find_header(head)
        first = min(place + self.count_header_rows(records.rows(place + 1, len(records))), len(records))
        self._lines_before = skipped + records.line(first) - 1 + (first == len(records) and head[-1:] != b"\n")
        self._head, self._first, self._samples = records, first, dict[int, list[list[str]]]()
        self._head_end = self._table_end(records, first, False) if block.last else len(records)
        self.facts = {
            "format": "delimited text",
            "encoding": self._text.encoding,
            "separator": repr(self.separator),
            "header": f"line {skipped + records.line(place)}",
            "first row": f"line {self._lines_before + 1}",
        }

    def _find_header(self, head: bytes) -> tuple[Records, int]:
        """Settle the separator and the header together. Returns the first records, and the header's place in them."""
        wanted, choices = self.shared.wanted, []
        for separator in self.options.separator or (s for s in _SEPARATORS if s == "," or s.encode() in head):
            records = Records(head, separator)
            if header := find_header(records.rows(0, 1 if self.options.header_line else HEADER_ROWS), wanted):
                choices.append((header, records))
                if header.found >= len(wanted) > 1:
                    break
        if not choices:
            raise no_header_error(self.label)
        header, records = max(choices, key=_merit) if len(choices) > 1 else choices[0]
        self.separator, names = records.separator.decode(), list(header.cells)
        # NumPy and gnuplot write the header as a comment: "# x y z".
        if (
            self.separator == " "
            and names[0] in ("#", "%")
            and len(names) not in records.fields[header.place + 1 :][:1]
        ):
            del names[0]
        if names[0] not in wanted and names[0].lstrip("# ") in wanted:
            names[0] = names[0].lstrip("# ")
        self.header = Header(names, self.label)
        return records, header.place

    def _table_end(self, records: Records, start: int = 0, checked: bool = True) -> int:
        """The first record under the table, in the file's last block."""
        stop, width = len(records), len(self.header.cells)
        while stop > start and not records.raw(stop - 1).strip(b"\r\n"):
            stop -= 1
        if self.options.skip_footer is not None or width == 1 or stop == start:
            return max(stop - (self.options.skip_footer or 0), start)
        rows = list(records.rows(max(stop - FOOTER_ROWS, start), stop))
        return stop - footer_length(rows, width, self.label, self.first_cells if checked else None)

    def _blocks(self) -> Iterator[tuple[Callable[[], Block], float]]:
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

    def _split(self, text: bytes, number: int, is_last: bool) -> Block:
        place = partial(self._place, number)
        records = Records(text, self.separator, place)
        least = 1 if self.options.fill else self.header.named_width
        return Block(records, self._table_end(records) if is_last else None, len(self.header.cells), least, place)

    def first_cells(self, place: int, count: int = SAMPLE_ROWS) -> list[str]:
        if count not in self._samples:
            self._samples[count] = list(self._head.rows(self._first, min(self._first + count, self._head_end)))
        return [row[place] for row in self._samples[count] if place < len(row)]

    def all_cells(self, place: int) -> Iterator[list[str]]:
        for split, _ in self._blocks():
            yield split().parse({place: pl.String}).to_series().drop_nulls().unique(maintain_order=True).to_list()

    def _batch(self, split: Callable[[], Block], meanings: list[Meaning]) -> Batch:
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
