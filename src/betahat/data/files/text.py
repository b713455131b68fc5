"""A text file, compressed or not, as blocks of whole lines in UTF-8."""

from __future__ import annotations

import codecs
import importlib
import io
import os
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import chardet
import numpy as np

from betahat.data.files.options import option
from betahat.errors import DataError, listing

HEAD_BYTES = 2**16
ZIP_START = b"PK\x03\x04"
_COMPRESSIONS = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bz2",
    b"\xfd7zX": "lzma",
    b"\x28\xb5\x2f\xfd": "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd",
    ZIP_START: "zipfile",
}
"""The module that opens a file, by the file's first bytes."""
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252", "cp1251"]
"""A table has too few words to tell more code pages apart."""
_LONE_RETURN = re.compile(rb"\r[^\n]")
_MOST_LINES_IN_A_CELL = 1000


class Lines(NamedTuple):
    """A block of whole lines."""

    text: bytes
    share: float
    """How much of the file has been read."""
    last: bool


def count_byte(text: bytes, character: bytes) -> int:
    """Ten times as fast as `bytes.count` on a large block."""
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord(character)))


class TextFile:
    """The encoding is the one given, or else the one that chardet finds in the first 64 kB."""

    def __init__(self, path: str, encoding: str | None) -> None:
        self.path, self.size = path, os.path.getsize(path)
        with open(path, "rb") as raw:
            magic = raw.peek(4)
            self.compression = next((how for start, how in _COMPRESSIONS.items() if magic.startswith(start)), None)
            start = self._decompressed(raw).read(HEAD_BYTES + 1)
        encoding = encoding or chardet.detect(start, max_bytes=HEAD_BYTES, include_encodings=_ENCODINGS)["encoding"]
        if encoding is None:
            raise DataError(
                f"{os.path.basename(path)} is not text in a known encoding. "
                f"Save it as CSV in UTF-8, or use {option('encoding', 'cp932')}."
            )
        self.encoding = codecs.lookup("utf-8" if encoding == "ascii" else encoding).name
        self._is_ready = self.encoding.startswith("utf-8") and not _LONE_RETURN.search(start)

    def _decompressed(self, raw: Any) -> Any:
        if self.compression is None:
            return raw
        module = importlib.import_module(self.compression)
        if self.compression != "zipfile":
            return module.open(raw)
        archive = module.ZipFile(raw)
        names = [name for name in archive.namelist() if os.path.basename(name)[:1] not in ("", ".")]
        tables = [name for name in names if name.lower().endswith((".csv", ".tsv"))] or names
        if len(tables) != 1:
            raise DataError(
                f"{os.path.basename(self.path)} should hold one table, and holds {listing(tables) or 'none'}. "
                "Unpack it, and name the files to read."
            )
        return archive.open(tables[0])

    def blocks(self, size: int, skip: int = 0) -> Iterator[Lines]:
        """Blocks of about `size` bytes, after the first `skip` lines."""
        with open(self.path, "rb") as raw:
            stream = self._decompressed(raw)
            if not self._is_ready:
                stream = io.TextIOWrapper(stream, self.encoding)
            for _ in range(skip):
                stream.readline()
            text, last = _whole_lines(stream, size, self.size)
            text = text.removeprefix(codecs.BOM_UTF8)
            while not last:
                yield Lines(text, raw.tell() / self.size, False)
                text, last = _whole_lines(stream, size, self.size)
            yield Lines(text, 1.0, True)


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
    quotes = sum(count_byte(part, b'"') for part in parts if b'"' in part)
    # A stray quote, as in 5", does not count for long.
    while quotes % 2 and line and len(parts) < _MOST_LINES_IN_A_CELL:
        parts.append(line := _encoded(stream.readline()))
        quotes += line.count(b'"')
    return b"".join(parts), not line
