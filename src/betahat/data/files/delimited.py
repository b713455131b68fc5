"""CSV and its relatives: the separator, the header, and the rows of each block of lines."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import Any

from betahat.data.files.blocks import HEAD_BYTES, TextFile, count_byte
from betahat.data.files.cells import Meaning, any_present, present, shown_marks
from betahat.data.files.file import SAMPLE_ROWS, Batch, Expectations, File, Work
from betahat.data.files.header import FOOTER_ROWS, Candidate, Header, find_header, footer_length, no_header_error
from betahat.data.files.options import option
from betahat.data.files.spellings import DECIMAL_POINT, plain_numbers
from betahat.errors import DataError

_SEPARATORS = (",", ";", "\t", "|", " ")
_BLOCK_BYTES = 2**23
_LEAST_HEAD_LINES = 30
_FEW_ROWS = 30
_PLAIN_PYTHON_BYTES = 2**15
_USUAL_COMPRESSION = 5


@dataclass
class _Cells:
    """The rows of a block, column by column."""

    columns: list[Sequence[str]]
    offset: int
    """How many bytes of the file come before the block."""
    lines: Sequence[int]
    """The line of the block on which each row starts."""


def _reader(lines: Iterable[str], separator: str, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _lines(text: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(text), "utf-8", newline="")


def _last_lines(text: bytes) -> Iterator[bytes]:
    """From the last that is not empty, backwards, without copying the rest."""
    end = len(text)
    while end and text[end - 1] in b"\r\n":
        end -= 1
    while end >= 0:
        start = text.rfind(b"\n", 0, end) + 1
        yield text[start:end]
        end = start - 1


class DelimitedFile(File):
    def __init__(self, path: str, expectations: Expectations) -> None:
        super().__init__(path, expectations)
        self._text = TextFile(path, self.options.encoding)
        self.expansion = _USUAL_COMPRESSION if self._text.decompress else 1
        head = b""
        for block in self._text.blocks(_BLOCK_BYTES if 8 * self._text.size < _BLOCK_BYTES else HEAD_BYTES):
            head, self._head_is_all = head + block.text, block.last
            if block.last or count_byte(head, "\n") >= _LEAST_HEAD_LINES + (self.options.header_line or 0):
                break
        self._start = self._find_header(head)
        """How many bytes come before the table's first row."""
        self._head = head[self._start :]
        if self._head_is_all:
            self._head = self._without_footer(self._head)
        self._is_tiny = self._head_is_all and len(head) <= HEAD_BYTES and self._head.count(b"\n") < SAMPLE_ROWS

    def _find_header(self, head: bytes) -> int:
        """Settle the separator and the header together, and return where the header ends."""
        given, wanted = self.options.header_line, self.expectations.wanted
        skipped = given - 1 if given else 0
        choices: list[tuple[str, Candidate]] = []
        for separator in self.options.separator or (s for s in _SEPARATORS if s == "," or s.encode() in head):
            with suppress(csv.Error):  # the wrong separator can make a field too long
                rows = _reader(islice(_lines(head), skipped, None), separator)
                if header := find_header(islice(rows, 1) if given else rows, wanted):
                    choices.append((separator, header))
                    if header.found >= len(wanted) > 1:
                        break
        if not choices:
            raise no_header_error(self.label)
        self.separator, header = max(choices, key=lambda c: (c[1].found, c[0] != " ", c[1].filled, -c[1].place))
        self.header = Header(header.cells, self.label)
        rows = _reader(islice(_lines(head), skipped, None), self.separator)
        next(islice(rows, header.place, None))
        return len("".join(islice(_lines(head), skipped + rows.line_num)).encode())

    @property
    def _ending_lines(self) -> int:
        return (self.options.skip_footer or 0) + FOOTER_ROWS

    def _ending(self, text: bytes) -> Iterator[bytes]:
        """The lines that may be a footer, from the last."""
        return islice(_last_lines(text), self._ending_lines)

    def _without_footer(self, text: bytes) -> bytes:
        count, width = self.options.skip_footer, len(self.header.cells)
        if width == 1 and not count:
            return text.rstrip(b"\r\n")
        if count is None:
            if next(_last_lines(text)).count(b'"') % 2:  # the end of a cell of several lines
                return text
            rows: Iterable[list[str]] = (
                next(_reader(line.decode().splitlines(), self.separator), []) for line in self._ending(text)
            )
            count = footer_length(rows, width, self.label)
        return (
            text.rstrip(b"\r\n")[: -sum(len(line) + 1 for line in islice(_last_lines(text), count))] if count else text
        )

    def _bodies(self) -> Iterator[tuple[bytes, int, float]]:
        """Blocks of the table's own lines, the number of bytes before each, and the share done."""
        if self._head_is_all:
            yield self._head, self._start, 1.0
            return
        blocks = self._text.blocks(_BLOCK_BYTES, skip=self._start)
        held, offset = next(blocks).text, self._start
        for text, share, last in blocks:
            if last and len(list(self._ending(text))) < self._ending_lines:  # a footer must not be cut in two
                held += text
            else:
                yield held, offset, share
                held, offset = text, offset + len(held)
        yield self._without_footer(held), offset, 1.0

    def _place(self, offset: int, line: int) -> str:
        """A line of the block at `offset`, in words. Lines are counted only once an error needs them."""
        for block in self._text.blocks(_BLOCK_BYTES):
            line += count_byte(block.text[:offset], "\n")
            if (offset := offset - len(block.text)) <= 0:
                break
        return f"line {line} of {self.label}"

    def _split(self, text: bytes, offset: int, most: int | None = None) -> _Cells:
        reader, width = _reader(_lines(text), self.separator), len(self.header.cells)
        rows = list(islice(reader, most))
        if rows and reader.line_num == len(rows) and set(map(len, rows)) == {width}:
            columns: list[Sequence[str]] = list(zip(*rows, strict=True))
            if any(all(map(str.strip, column)) for column in columns):  # so no row is blank
                return _Cells(columns, offset, range(1, len(rows) + 1))
        rows, lines = self._tidy_rows(text, offset, most)
        return _Cells(list(zip(*rows, strict=True)) or [()] * width, offset, lines)

    def _tidy_rows(self, text: bytes, offset: int, most: int | None) -> tuple[list[list[str]], list[int]]:
        """The rows that are not blank, each as wide as the header, and the line on which each starts."""
        lines, width = list(_lines(text)), len(self.header.cells)
        reader, done = _reader(lines, self.separator), 0
        rows, starts = [], []
        for row in islice(reader, most):
            start, done = done + 1, reader.line_num
            if done > start and not self._quotes_close(lines[start - 1 : done]):
                raise DataError(f"A quote on {self._place(offset, start)} is never closed. Close or remove it.")
            if any(map(str.strip, row[width:])):
                raise DataError(
                    f"There are {len(row)} fields on {self._place(offset, start)}, and {width} in the header. Put "
                    f"quotes around values that hold {self.separator!r}, or use {option('separator', ';')}."
                )
            # In a single column, an empty line is how many programs write a missing value.
            if width == 1 or any(map(str.strip, row)):
                rows.append(row[:width] + [""] * (width - len(row)))
                starts.append(start)
        return rows, starts

    def _quotes_close(self, lines: list[str]) -> bool:
        try:
            list(_reader(lines, self.separator, strict=True))
        except csv.Error:
            return False
        return True

    @cached_property
    def _first_rows(self) -> _Cells:
        return self._split(self._head, self._start, SAMPLE_ROWS)

    @cached_property
    def _few_rows(self) -> _Cells:
        return self._first_rows if self._is_tiny else self._split(self._head, self._start, _FEW_ROWS)

    @cached_property
    def _marks_shown(self) -> set[str]:
        return set().union(*map(shown_marks, self._first_rows.columns))

    def _meaning(self, name: str) -> Meaning:
        place = self.header.place(name)
        cells = self._few_rows.columns[place]
        if plain_numbers(cells) and DECIMAL_POINT.search(" ".join(cells)):  # a fraction settles it, and spares the rest
            return self.meaning(name, cells, set, ".")
        cells = self._first_rows.columns[place]
        if name not in self.expectations.meanings and not any_present(cells, self.options):
            cells = [*cells, *self._later_values(place)]
        return self.meaning(name, cells, lambda: self._marks_shown)

    def _later_values(self, place: int) -> list[str]:
        """The first values of a column that starts out empty."""
        from betahat.data.files.polars_csv import distinct_cells

        for text, offset, _ in self._bodies():
            cells = distinct_cells(self, text, place)
            if values := present(self._split(text, offset).columns[place] if cells is None else cells, self.options):
                return values[:SAMPLE_ROWS]
        return []

    def _convert(self, cells: _Cells, meanings: list[Meaning]) -> Batch:
        def place(row: int) -> str:
            return self._place(cells.offset, cells.lines[row])

        columns = {}
        for meaning in meanings:
            own = cells.columns[self.header.place(meaning.name)]
            columns[meaning.name] = self.with_decimal_mark(meaning, own).column(own, place)
        return columns, len(cells.columns[0])

    def _parse(self, text: bytes, offset: int, meanings: list[Meaning]) -> Batch:
        """Polars parses what is regular. The csv module spares small blocks that import, and explains faults."""
        if len(text) > _PLAIN_PYTHON_BYTES and meanings:
            from betahat.data.files.polars_csv import parse

            if (batch := parse(self, text, meanings)) is not None:
                return batch
        return self._convert(self._split(text, offset), meanings)

    def sample(self, names: Sequence[str]) -> Batch:
        return self._convert(self._first_rows, list(map(self._meaning, names)))

    def batches(self, names: Sequence[str]) -> Iterator[Work]:
        meanings = list(map(self._meaning, names))
        if self._is_tiny:
            yield partial(self._convert, self._first_rows, meanings), 1.0
            return
        for text, offset, share in self._bodies():
            yield partial(self._parse, text, offset, meanings), share
