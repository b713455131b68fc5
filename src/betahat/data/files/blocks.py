"""A text file, compressed or not, as blocks of whole lines in UTF-8."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from betahat.data.files.options import option
from betahat.errors import DataError

HEAD_BYTES = 2**16
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zX": lzma.open}
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252", "cp1251"]
_MOST_LINES_IN_A_CELL = 1000


class Block(NamedTuple):
    text: bytes
    share: float
    """How much of the file has been read."""
    last: bool


def count_byte(text: bytes, character: str) -> int:
    """Ten times as fast as `bytes.count` on a large block."""
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord(character)))


class TextFile:
    def __init__(self, path: str, encoding: str | None) -> None:
        self.path = path
        with open(path, "rb") as raw:
            magic, self.size = raw.peek(4), os.fstat(raw.fileno()).st_size
            self.decompress = next((how for start, how in _DECOMPRESSORS.items() if magic.startswith(start)), None)
            stream = self.decompress(raw) if self.decompress else raw
            start = stream.read(HEAD_BYTES)
            start += b"" if b"\0" in start else stream.readline(HEAD_BYTES)  # so as not to cut a character
        self.encoding = codecs.lookup(encoding or self._encoding_of(start)).name
        self._is_ready = self.encoding == "utf-8" and b"\n" in start

    def _encoding_of(self, start: bytes) -> str:
        from charset_normalizer import from_bytes

        guess = from_bytes(start, cp_isolation=_ENCODINGS, threshold=1, preemptive_behaviour=False).best()
        if guess is None:
            raise DataError(
                f"{os.path.basename(self.path)} is not text in a known encoding. "
                f"Save it as CSV in UTF-8, or use {option('encoding', 'cp932')}."
            )
        return guess.encoding

    def blocks(self, size: int, skip: int = 0) -> Iterator[Block]:
        """The first `skip` bytes are read by lines and left out, which spares a copy of a large block."""
        with open(self.path, "rb") as raw:
            total = max(self.size, 1)
            stream: Any = self.decompress(raw) if self.decompress else raw
            if not self._is_ready:
                stream = io.TextIOWrapper(stream, self.encoding)
            start = b""
            while len(start) < skip and (line := _encoded(stream.readline())):
                start = (start + line).removeprefix(codecs.BOM_UTF8)
            text, last = _whole_lines(stream, size, total)
            text = start[skip:] + text if skip else text.removeprefix(codecs.BOM_UTF8)
            while not last:
                yield Block(text, raw.tell() / total, False)
                text, last = _whole_lines(stream, size, total)
            yield Block(text, 1.0, True)


def _encoded(part: str | bytes) -> bytes:
    return part.encode() if isinstance(part, str) else part


def _whole_lines(stream: Any, size: int, file_size: int) -> tuple[bytes, bool]:
    """About `size` bytes, up to a line break outside quotes, and whether they are the last."""
    if isinstance(stream, io.BufferedReader):  # looking ahead spares a copy of the block
        start = stream.seek(size, os.SEEK_CUR) - size
        line = stream.readline()
        stream.seek(start)
        parts = [stream.read(min(size + len(line), file_size - start))]
    else:
        parts = [_encoded(stream.read(size)), line := _encoded(stream.readline())]
    quotes = sum(count_byte(part, '"') for part in parts if b'"' in part)
    # A stray quote, as in 5", does not count for long.
    while quotes % 2 and line and len(parts) < _MOST_LINES_IN_A_CELL:
        parts.append(line := _encoded(stream.readline()))
        quotes += line.count(b'"')
    return b"".join(parts), not line
