"""CSV and its relatives, read in blocks of whole lines so that memory stays bounded whatever the encoding."""

from __future__ import annotations

import bz2
import codecs
import csv
import gzip
import io
import lzma
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np

from betahat.data.columns import Column
from betahat.data.convert import from_words
from betahat.data.files.cells import Meaning, present
from betahat.data.files.file import Batch, Expectations, File, Work
from betahat.data.files.header import HEADER_ROWS, Header, find_header, footer_length, header_score
from betahat.data.files.options import option
from betahat.errors import DataError

SEPARATORS = (",", ";", "\t", "|", " ")
OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252", "cp1251"]
MAX_LINE_BYTES = 2**26
_HEAD_BYTES = 2**16
_BLOCK_BYTES = 2**22
_PLAIN_PYTHON_BYTES = 2**15
_SAMPLE_ROWS = 500
_QUOTE, _NEWLINE = ord('"'), ord("\n")


def count_byte(block: bytes, byte: int) -> int:
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == byte))


class DelimitedFile(File):
    def __init__(self, path: str, expectations: Expectations, wanted: Sequence[str]) -> None:
        super().__init__(path, expectations)
        self._opener = next((opener for suffix, opener in OPENERS.items() if path.lower().endswith(suffix)), None)
        self.size *= 5 if self._opener else 1
        self.encoding = self.options.encoding or self._encoding()
        blocks = self._blocks(_HEAD_BYTES)
        head, _, self._whole = next(blocks)
        while not self._whole and head.count(b"\n") < 30:
            more, _, self._whole = next(blocks)
            head += more
        self._head = head
        self._find_header(head.decode(), wanted)
        self.spaced = self.separator == " " or f'{self.separator} "'.encode() in head
        """Whether spaces before a field matter, which polars cannot skip."""

    def _encoding(self) -> str:
        from charset_normalizer import from_bytes

        with (self._opener or open)(self.path, "rb") as stream:
            start = stream.read(_HEAD_BYTES) + stream.readline(_HEAD_BYTES)
        guess = from_bytes(
            start[: len(start) // 2 * 2] if b"\0" in start else start, cp_isolation=ENCODINGS, threshold=1
        ).best()
        if guess is None:
            raise DataError(
                f"{self.label} is not text in a known encoding. Save it as CSV in UTF-8, or use {option('encoding', 'cp932')}."
            )
        return "utf_8" if guess.encoding == "ascii" else guess.encoding

    def _blocks(self, size: int) -> Iterator[tuple[bytes, float, bool]]:
        """UTF-8 blocks of whole lines, the share of the file done, and whether it is the last."""
        decoder = (
            None if codecs.lookup(self.encoding).name == "utf-8" else codecs.getincrementaldecoder(self.encoding)()
        )
        with open(self.path, "rb") as raw:
            stream, rest, first = self._opener(raw) if self._opener else raw, b"", True
            while True:
                data = stream.read(size)
                last = len(data) < size
                block = rest + (decoder.decode(data, last).encode() if decoder else data)
                if first:
                    block, first = block.removeprefix(codecs.BOM_UTF8), False
                if b"\n" not in block[:_HEAD_BYTES]:
                    block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
                end = len(block) if last else _last_line_end(block)
                if end or last:
                    yield block[:end], raw.tell() / max(self.stamp[0], 1), last
                if last:
                    return
                if len(rest := block[end:]) > MAX_LINE_BYTES:
                    raise DataError(
                        f"{self.label} has a line of over {MAX_LINE_BYTES >> 20} MB. Look for a quote that is never closed."
                    )

    def _find_header(self, text: str, wanted: Sequence[str]) -> None:
        lines, given = io.StringIO(text, newline="").readlines(), self.options.header_line
        first = lines[: max(HEADER_ROWS, given or 0)]
        choices = []
        for separator in (
            [self.options.separator] if self.options.separator else [s for s in SEPARATORS if s == "," or s in text]
        ):
            rows = [
                next(self._rows([line], separator), [])
                for line in first[: 1 + _last_likely_header(first, wanted, given)]
            ]
            place = given - 1 if given else find_header(rows, wanted)
            if place < len(rows):
                found, filled = header_score(rows[place], wanted)
                choices.append(((found, separator != " ", filled, -place), separator, place, rows[place]))
        if not choices or not any(max(choices)[3]):
            raise DataError(
                f"{self.label} is empty, or has no header where one was expected. Its first row should name the columns."
            )
        _, self.separator, place, cells = max(choices)
        self.header, self._lines_before = Header(cells, self.label), place + 1
        self._bytes_before = len("".join(lines[: place + 1]).encode())

    @staticmethod
    def _rows(lines: Any, separator: str) -> Any:
        return csv.reader(lines, delimiter=separator, skipinitialspace=True)

    def _table(self, block: bytes, line: int, most: int | None = None) -> tuple[list[list[str]], list[int]]:
        """The block's rows that are not blank, each as wide as the header, and their line numbers."""
        reader, width = self._rows(io.StringIO(block.decode(), newline=""), self.separator), len(self.header.cells)
        rows, lines = [], []
        for row in islice(reader, most):
            if len(row) != width and any(map(str.strip, row[width:])):
                raise DataError(
                    f"Line {line + reader.line_num} of {self.label} has {len(row)} fields, and the header has {width}. Put quotes "
                    f"around values that hold {self.separator!r}, or set the separator with {option('separator', ';')}."
                )
            if (row and row[0].strip()) or any(map(str.strip, row)):
                rows.append(row if len(row) >= width else row + [""] * (width - len(row)))
                lines.append(line + reader.line_num)
        if (
            lines
            and reader.line_num - (lines[-2] - line if len(lines) > 1 else 0) > 1
            and most is None
            and count_byte(block, _QUOTE) % 2
        ):
            if any("\n" in cell.rstrip() for cell in rows[-1]):
                raise DataError(
                    f"A quote after line {lines[-2] if len(lines) > 1 else line} of {self.label} is never closed. Close or remove it."
                )
        return rows, lines

    def _bodies(self) -> Iterator[tuple[bytes, int, float]]:
        """Blocks of the table's own lines, the number of lines before each, and the share done."""
        line, skip, held = self._lines_before, self._bytes_before, None
        for block, share, last in [(self._head, 1.0, True)] if self._whole else self._blocks(_BLOCK_BYTES):
            block, skip = block[skip:], max(skip - len(block), 0)
            # The last two blocks go together, so that a footer is never cut in two.
            if held is not None and not last:
                yield held, line, share
                line += count_byte(held, _NEWLINE)
            held = held + block if held is not None and last else block
        yield self._without_footer(held or b""), line, 1.0

    def _without_footer(self, block: bytes) -> bytes:
        given = self.options.skip_footer
        lines = block.rstrip().rsplit(b"\n", (given or 0) + 30)
        if given is None:
            rows = [next(self._rows([line.decode()], self.separator), []) for line in lines[-30:]]
            remedy = f"Leave it out with {option('skip_footer', 1)}, or keep it with 0."
            given = 0 if lines[-1].count(b'"') % 2 else footer_length(rows, len(self.header.cells), self.label, remedy)
        return b"\n".join(lines[: max(len(lines) - given, 0)]) if given else block

    @cached_property
    def _first_rows(self) -> tuple[list[list[str]], list[int]]:
        body = self._head[self._bytes_before :]
        return self._table(self._without_footer(body) if self._whole else body, self._lines_before, _SAMPLE_ROWS)

    def _meaning(self, name: str) -> Meaning:
        place = self.header.place(name)

        def cells() -> list[str]:
            found = [row[place] for row in self._first_rows[0]]
            if not present(found, self.options):
                from betahat.data.files.polars_csv import first_values

                found += next(filter(None, (first_values(self, block, place) for block, _, _ in self._bodies())), [])
            return found

        return self.expectations.meaning(
            name, cells, lambda: (cell.strip() for row in self._first_rows[0] for cell in row), self.separator
        )

    def _convert(self, rows: list[list[str]], lines: list[int], meanings: dict[str, Meaning]) -> Batch:
        columns: dict[str, Column] = {}
        for name, meaning in meanings.items():
            place = self.header.place(name)

            def stray(row: int, cell: str, name: str = name, meaning: Meaning = meaning) -> DataError:
                return meaning.stray_error(name, f"line {lines[row]} of {self.label}", cell)

            columns[name] = meaning.column(from_words([row[place] for row in rows]), stray)
        return columns, len(rows)

    def _parse(self, block: bytes, line: int, meanings: dict[str, Meaning]) -> Batch:
        """Polars parses what is regular. The csv module takes small blocks, sparing that import, and explains faults."""
        if len(block) > _PLAIN_PYTHON_BYTES and meanings and not self.spaced:
            from betahat.data.files.polars_csv import parse

            if (batch := parse(self, block, meanings)) is not None:
                return batch
        return self._convert(*self._table(block, line), meanings)

    def sample(self, names: Sequence[str]) -> Batch:
        return self._convert(*self._first_rows, {name: self._meaning(name) for name in names})

    def batches(self, names: Sequence[str]) -> Iterator[Work]:
        meanings = {name: self._meaning(name) for name in names}
        if self._whole and self._head.count(b"\n") < _SAMPLE_ROWS:
            yield partial(self._convert, *self._first_rows, meanings), 1.0
            return
        for block, line, share in self._bodies():
            yield partial(self._parse, block, line, meanings), share


def _last_likely_header(lines: list[str], wanted: Sequence[str], given: int | None) -> int:
    """Splitting a hundred lines in five ways would cost a small file more than its fit."""
    if given:
        return given - 1
    names = [name.casefold() for name in wanted]
    holding = (
        i
        for i, line in enumerate(map(str.casefold, lines))
        if all(re.search(rf"(?<!\w){re.escape(n)}(?!\w)", line) for n in names[:3])
    )
    return min(next(holding, HEADER_ROWS) + 8, HEADER_ROWS) if names else HEADER_ROWS


def _last_line_end(block: bytes) -> int:
    """Just past the last line break that lies outside quotes. A stray quote, as in 5", does not count for long."""
    last = end = block.rfind(b"\n") + 1
    if b'"' in block:
        quotes = count_byte(block, _QUOTE) - block.count(b'"', end)
        for _ in range(1000):
            if quotes % 2 == 0 or not end:
                return end if end else last
            start = block.rfind(b"\n", 0, end - 1) + 1
            quotes, end = quotes - block.count(b'"', start, end), start
    return last
