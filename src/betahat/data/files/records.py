"""The records of a block of delimited text. Polars parses them all.

Polars takes only strict CSV, and pads a short record without a word. So loose quoting is put right first, and each
record's fields are counted.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import polars as pl

from betahat.arrays import Array
from betahat.errors import DataError

_QUOTED = rb'"[^"]*+(?:""[^"]*+)*+"'
_SPACES = re.compile(rb"(?m)(?<![^ \t\n])(" + _QUOTED + rb")|^[ \t]+|[ \t]+(?=\r?$)|([ \t])[ \t]*")


class Records:
    """`place` names a line of the block, counted from 1. Without it, an unclosed quote is read as text."""

    def __init__(self, text: bytes, separator: str, place: Callable[[int], str] | None = None) -> None:
        self.separator, self._place = separator.encode(), place
        if separator == " ":  # any run of blanks is one separator
            text = _SPACES.sub(lambda found: found[1] or (b" " if found[2] else b""), text)
        if (quotes := self._paired_quotes(text)) is None:
            text = self._requoted(text)
            quotes = np.flatnonzero(np.frombuffer(text, np.uint8) == ord('"'))
        letters = np.frombuffer(text, np.uint8)
        ends = np.flatnonzero(letters == ord("\n")) + 1
        ends = ends[np.searchsorted(quotes, ends - 1) % 2 == 0] if len(quotes) else ends
        self.text, self._has_quotes = text, bool(len(quotes))
        self.starts = np.r_[0, ends] if text[-1:] in b"\n" else np.r_[0, ends, len(text)]
        """Where each record starts, and at last where the text ends."""
        before = _counter(letters == ord(self.separator))
        quoted = np.r_[0, np.cumsum(before(quotes[1::2]) - before(quotes[::2]))]
        self.fields = 1 + np.diff(before(self.starts) - quoted[np.searchsorted(quotes[::2], self.starts)])
        """The number of fields in each record."""

    def __len__(self) -> int:
        return len(self.fields)

    def _paired_quotes(self, text: bytes) -> Array | None:
        """The positions of the quotes, provided that each opens a cell, closes one, or is doubled inside one."""
        if b'"' not in text:
            return np.zeros(0, np.intp)
        letters, is_edge = np.frombuffer(b"\n" + text + b"\n", np.uint8), np.zeros(256, bool)
        is_edge[list(b'\r\n"' + self.separator)] = True
        quotes = np.flatnonzero(letters == ord('"'))
        are_paired = (
            len(quotes) % 2 == 0 and (is_edge[letters[quotes[::2] - 1]] & is_edge[letters[quotes[1::2] + 1]]).all()
        )
        return quotes - 1 if are_paired else None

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
        return not text.strip(b' \t\r\n"' + self.separator)

    def parse(self, types: Mapping[int, Any], width: int, start: int, stop: int, **options: Any) -> pl.DataFrame:
        """The records from `start` to `stop`. The columns are those at the places in `types`, named by their places."""
        text = self.text[self.starts[start] : self.starts[stop]]
        is_even = width > 1 and stop > start and (self.fields[start:stop] == width).all()
        frame = pl.read_csv(
            # Polars takes the number of columns from the first line.
            text if is_even else b"".join([b'""', self.separator * (width - 1), b"\n", text]),
            has_header=False,
            schema={str(place): types.get(place, pl.String) for place in range(width)},
            columns=sorted(types) if len(types) < width else None,
            separator=self.separator.decode(),
            quote_char='"' if self._has_quotes or not is_even else None,
            truncate_ragged_lines=True,
            **options,
        )
        return frame if is_even else frame[1:]

    def cells(self, start: int, stop: int) -> pl.DataFrame:
        """Every field of these records, as text."""
        width = int(self.fields[start:stop].max(initial=1))
        return self.parse(dict.fromkeys(range(width), pl.String), width, start, stop, encoding="utf8-lossy")


def _counter(marks: Array) -> Callable[[Array], Array]:
    """A function that counts the true `marks` before given positions. It sums 64 marks at a time, for speed."""
    packed = np.packbits(marks, bitorder="little")
    words = np.concatenate([packed, np.zeros(8 - len(packed) % 8, np.uint8)]).view("<u8")
    totals = np.cumsum(np.bitwise_count(words), dtype=np.int64)
    return lambda at: totals[at >> 6] - np.bitwise_count(words[at >> 6] >> (at & 63).astype(np.uint64))
