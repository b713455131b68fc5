"""The records of a block of delimited text, and their columns as polars parses them.

Polars takes only strict CSV, and pads a short record without a word. So loose quoting is put right first, and each
record's fields are counted.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from betahat.arrays import Array
from betahat.errors import DataError

_QUOTED = rb'"[^"]*+(?:""[^"]*+)*+"'
_SPACES = re.compile(rb"(?m)(?<![^ \t\n])(" + _QUOTED + rb")|^[ \t]+|[ \t]+(?=\r?$)|([ \t]{2,}|\t)")
_BLANKS = b' \t\r\n"'
_PIECE_BYTES = 2**19


class Records:
    """`place` names a line of the block, counted from 1. Without it, an unclosed quote is read as text."""

    def __init__(self, text: bytes, separator: str, place: Callable[[int], str] | None = None) -> None:
        self.separator, self._place = separator.encode(), place
        if separator == " ":  # any run of blanks is one separator
            text = _SPACES.sub(lambda found: found[1] or (b" " if found[2] else b""), text)
        self.text, self._quotes = text, _positions(text, b'"')
        if not self._is_strict():
            self.text = self._requoted(text)
            self._quotes = _positions(self.text, b'"')

    @cached_property
    def starts(self) -> Array:
        """Where each record starts, and at last where the text ends."""
        ends = _positions(self.text, b"\n")
        ends = ends[np.searchsorted(self._quotes, ends) % 2 == 0] if len(self._quotes) else ends
        return np.concatenate([[0], ends + 1, np.full(int(self.text[-1:] not in b"\n"), len(self.text))])

    def __len__(self) -> int:
        return len(self.starts) - 1

    @cached_property
    def fields(self) -> Array:
        """The number of fields in each record."""
        before, opening, closing = _counter(self.text, self.separator), self._quotes[::2], self._quotes[1::2]
        quoted = np.concatenate([[0], np.cumsum(before(closing) - before(opening))])
        return np.asarray(1 + np.diff(before(self.starts) - quoted[np.searchsorted(opening, self.starts)]))

    def _is_strict(self) -> bool:
        """Whether each quote opens a cell, closes one, or is doubled inside one."""
        if not len(self._quotes) or len(self._quotes) % 2:
            return not len(self._quotes)
        letters, is_edge = np.frombuffer(self.text + b"\n", np.uint8), np.zeros(256, bool)
        is_edge[list(b'\r\n"' + self.separator)] = True
        return bool((is_edge[letters[self._quotes[::2] - 1]] & is_edge[letters[self._quotes[1::2] + 1]]).all())

    def _requoted(self, text: bytes) -> bytes:
        """Drop the spaces around a quoted cell, and quote a cell that has a quote of its own, such as 5"."""

        def cell(found: re.Match[bytes]) -> bytes:
            if found[1]:
                return found[1]
            if self._place and found[0].lstrip().startswith(b'"') and found[0].count(b'"') % 2:
                line = text.count(b"\n", 0, found.start()) + 1
                raise DataError(f"A quote on {self._place(line)} is never closed. Close or remove it.")
            return b'"' + found[0].replace(b'"', b'""') + b'"'

        inside = b"[^\r\n%s]" % re.escape(self.separator)
        padding = b"" if self.separator == b" " else b" *+"
        loose = b'[^"\r\n%s]*+"%s*' % (re.escape(self.separator), inside)
        return re.sub(b"(?<!%s)(?:%s(%s)%s(?!%s)|%s)" % (inside, padding, _QUOTED, padding, inside, loose), cell, text)

    def line(self, record: int) -> int:
        """The line of the block on which a record starts, counted from 1."""
        return self.text.count(b"\n", 0, self.starts[record]) + 1

    def raw(self, record: int) -> bytes:
        return self.text[self.starts[record] : self.starts[record + 1]]

    def is_blank(self, text: bytes) -> bool:
        return not text.strip(_BLANKS + self.separator)

    def blank_among(self, records: Array) -> list[int]:
        """Those of these records that hold nothing but separators, spaces and quotes."""
        # The first and the middle byte rule out nearly all others, without a loop.
        letters, starts = np.frombuffer(self.text, np.uint8), self.starts[records]
        probes = letters[np.array([starts, (starts + self.starts[records + 1]) // 2])]
        likely = records[np.isin(probes, list(_BLANKS + self.separator)).all(axis=0)]
        return [record for record in likely.tolist() if self.is_blank(self.raw(record))]

    def rows(self, start: int, stop: int) -> Iterator[list[str]]:
        """A look at a few records, as lists of cells, from which to judge the table's layout and its columns' kinds."""
        separator = self.separator.decode()
        between = re.compile(rf'("(?:[^"]|"")*+")|{re.escape(separator)}')
        for record in range(start, min(stop, len(self))):
            text = self.raw(record).decode(errors="replace").rstrip("\r\n")
            if '"' in text:
                yield between.sub(lambda m: m[1][1:-1].replace('""', '"') if m[1] else "\x1f", text).split("\x1f")
            else:
                yield text.split(separator)

    def parse(self, types: Mapping[int, Any], width: int, stop: int, **options: Any) -> pl.DataFrame:
        """The first `stop` records. The columns are those at the places in `types`, and are named by their places."""
        text = self.text[: self.starts[stop]]
        if width > 1 and stop and self.fields[0] == width:
            return self._read(text, types, width, truncate_ragged_lines=True, **options)
        # Polars takes the number of columns from the first line, and skips empty lines before it.
        text = b"".join([b'""', self.separator * (width - 1), b"\n", text])
        return self._read(text, types, width, truncate_ragged_lines=True, **options)[1:]

    def parse_if_even(self, types: Mapping[int, Any], width: int, **options: Any) -> pl.DataFrame | None:
        """All records, without counting the fields of each; or None where only that count can tell that all is well.

        Polars raises on a long record if it reads every column. The number of separators then rules out a short one.
        """
        if len(types) < width or width == 1 or len(self._quotes):
            return None
        frame = self._read(self.text, types, width, truncate_ragged_lines=False, **options)
        count = sum(np.count_nonzero(marks) for _, marks in _marks(self.text, self.separator))
        return frame if count == frame.height * (width - 1) and self.text[:1] not in b"\r\n" else None

    def _read(self, text: bytes, types: Mapping[int, Any], width: int, **options: Any) -> pl.DataFrame:
        return pl.read_csv(
            text,
            has_header=False,
            schema={str(place): types.get(place, pl.String) for place in range(width)},
            columns=sorted(types) if len(types) < width else None,
            separator=self.separator.decode(),
            quote_char='"' if len(self._quotes) or text.startswith(b'"') else None,
            **options,
        )


def _marks(text: bytes, character: bytes) -> Iterator[tuple[int, Array]]:
    """Where the text has this character, as boolean arrays that fit the processor's cache, each with its start."""
    letters = np.frombuffer(text, np.uint8)
    for start in range(0, len(text) + 1, _PIECE_BYTES):
        yield start, letters[start : start + _PIECE_BYTES] == ord(character)


def _positions(text: bytes, character: bytes) -> Array:
    if character not in text:
        return np.zeros(0, np.intp)
    return np.concatenate([start + np.flatnonzero(marks) for start, marks in _marks(text, character)])


def _counter(text: bytes, character: bytes) -> Callable[[Array], Array]:
    """A function that counts this character before given positions. It sums 64 positions at a time, for speed."""
    packed = [np.packbits(marks, bitorder="little") for _, marks in _marks(text, character)]
    words = np.concatenate([*packed, np.zeros(8 - len(packed[-1]) % 8, np.uint8)]).view("<u8")
    totals = np.cumsum(np.bitwise_count(words), dtype=np.int64)
    return lambda at: totals[at >> 6] - np.bitwise_count(words[at >> 6] >> (at & 63).astype(np.uint64))
