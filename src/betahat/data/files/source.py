"""One or more files as a source of rows."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from betahat.data.columns import Chunk, Column, as_categories, is_missing, join_columns
from betahat.data.files.file import File, Shared
from betahat.data.files.header import Header
from betahat.data.files.options import FileOptions, option
from betahat.data.files.paths import partition_column, partition_keys
from betahat.data.files.text import ZIP_START
from betahat.data.streaming import Batch, Streamed, Work
from betahat.errors import BetahatError, DataError, suggestion
from betahat.runtime.forks import with_polars

SMALL_BYTES = 2**25
"""Files up to this size are parsed once and kept."""
_DELIMITED, _SPREADSHEET, _PARQUET = "delimited.DelimitedFile", "spreadsheet.Spreadsheet", "columnar.ParquetFile"
_BY_START = {b"PAR1": _PARQUET, b"ARROW1\0": "columnar.FeatherFile", b"\xd0\xcf\x11\xe0": _SPREADSHEET}
_BY_SUFFIX = {
    **dict.fromkeys([".parquet", ".pq"], _PARQUET),
    **dict.fromkeys([".dta", ".sav", ".zsav", ".por", ".sas7bdat", ".xpt"], "statistical.StatisticalFile"),
}


def _reader_of(path: str) -> type[File]:
    """By the file's first bytes where they tell, since many an .xls is really text. Only that reader is imported."""
    with open(path, "rb", buffering=0) as file:
        start = file.read(8)
    name = _BY_SUFFIX.get(os.path.splitext(path)[1].lower(), _DELIMITED)
    name = next((reader for magic, reader in _BY_START.items() if start.startswith(magic)), name)
    if start.startswith(ZIP_START):
        import zipfile

        with zipfile.ZipFile(path) as archive:
            name = _DELIMITED if {"[Content_Types].xml", "mimetype"}.isdisjoint(archive.namelist()) else _SPREADSHEET
    module, reader = name.split(".")
    found: type[File] = getattr(importlib.import_module(f"betahat.data.files.{module}"), reader)
    return found


@contextmanager
def _explained(path: str) -> Iterator[None]:
    """Each format's library has its own errors for a damaged file."""
    try:
        yield
    except (BetahatError, ImportError, MemoryError, Warning):
        raise
    except Exception as error:
        reason, label = str(error).strip().partition("\n")[0] or type(error).__name__, os.path.basename(path)
        if isinstance(error, UnicodeError) or "invalid utf-8" in reason.lower():
            raise DataError(
                f"{label} has text that is not in the encoding of its first lines. "
                f"Name its encoding with {option('encoding', 'cp1252')}."
            ) from error
        raise DataError(
            f"Cannot read {label}: {reason}. Check that it is whole, and of the format that its name says."
        ) from error


class _Stamp(NamedTuple):
    size: int
    changed: int

    @staticmethod
    def of(path: str) -> _Stamp | None:
        try:
            status = os.stat(path)
        except OSError:
            return None
        return _Stamp(status.st_size, status.st_mtime_ns)


class FileSource(Streamed):
    """Only the first file stays open, so that memory does not grow with their number."""

    def __init__(self, paths: Sequence[str], options: FileOptions, wanted: Sequence[str]) -> None:
        self._paths = [os.path.abspath(path) for path in paths]
        self._stamps = {path: _Stamp.of(path) or _Stamp(0, 0) for path in self._paths}
        self._bytes = sum(self._stamps[path].size for path in self._paths)
        self._shared = Shared(options, wanted, self._files)
        self._first: File | None = None
        ((self.header, self._expansion),) = with_polars(self._outline)
        self._keys = {key: cells for key, cells in partition_keys(paths).items() if not self.header.holds(key)}
        varying = [key for key, cells in self._keys.items() if key in wanted or len(set(cells)) > 1]
        super().__init__([*self.header.names(wanted), *varying])
        named = [("text", name) for name in options.text] + [("missing", name) for name, _ in options.missing if name]
        for given, name in named:
            if not self.holds(name):
                raise DataError(f"{given}={name!r} is not a column of the data. {suggestion(name, self.names)}")
        self.description = f"Reading {self.header.label if len(self._paths) == 1 else f'{len(self._paths)} files'}"

    def _open(self, path: str) -> File:
        with _explained(path):
            return _reader_of(path)(path, self._shared)

    @property
    def first(self) -> File:
        """The first file, open."""
        self._first = self._first or self._open(self._paths[0])
        return self._first

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_first": None}

    def _outline(self) -> Iterator[tuple[Header, float]]:
        yield self.first.header, self.first.expansion

    @property
    def is_small(self) -> bool:
        return self._bytes * self._expansion <= SMALL_BYTES

    @property
    def paths(self) -> Sequence[str]:
        return self._paths

    def holds(self, name: str) -> bool:
        return name in self._attached or name in self._keys or self.header.holds(name)

    def expect(self, strict: Iterable[str] = (), text: Iterable[str] = ()) -> None:
        self._shared.strict.update(strict)
        self._shared.levels.update(text if isinstance(text, Mapping) else dict.fromkeys(text, ()))

    def _check(self, path: str, needed: bool = True) -> None:
        """A file that is gone matters only if it is `needed`."""
        stamp = _Stamp.of(path)
        if stamp != self._stamps[path] and (stamp or needed):
            raise DataError(
                f"{os.path.basename(path)} has changed or gone since it was first read. "
                "Fit the model again, on a file that stays as it is."
            )

    def check_unchanged(self) -> None:
        for path in self._paths:
            self._check(path, needed=False)

    def _files(self) -> Iterator[File]:
        for path in self._paths:
            self._check(path)
            yield self.first if path == self._paths[0] else self._open(path)
            self._check(path)

    def _partitions(self, names: Sequence[str]) -> dict[str, Column]:
        """Those of the columns that come from the folders' names, with one value for each file."""
        text = {*self._shared.options.text, *self._shared.levels}
        return {name: partition_column(name, self._keys[name], name in text) for name in names if name in self._keys}

    def _made(self, file: File, make: Callable[[], Batch], keys: dict[str, Column], number: int) -> Batch:
        with _explained(file.path):
            columns, size = make()
        columns |= {name: values[np.full(size, number)] for name, values in keys.items()}
        for name, column in columns.items():
            column = file.options.without_missing(name, column)
            columns[name] = as_categories(column) if name in file.options.text else column
        return columns, size

    def _sample(self, names: Sequence[str]) -> Chunk:
        """From as many files as it takes for every column to show a value, and so its kind."""
        keys = self._partitions(names)
        batches: list[Batch] = []
        unseen = set(names)
        for number, file in enumerate(self._files()):
            make = partial(file.sample, [name for name in names if name not in keys])
            columns, size = self._made(file, make, keys, number)
            seen = {name for name in unseen if not is_missing(columns[name]).all()}
            if seen or not batches:
                batches.append((columns, size))
            if not (unseen := unseen - seen):
                break
        joined = {name: join_columns([columns[name] for columns, _ in batches]) for name in names}
        return Chunk(joined, sum(size for _, size in batches))

    def _batches(self, names: Sequence[str]) -> Iterator[Work]:
        done, keys = 0, self._partitions(names)
        for number, file in enumerate(self._files()):
            size = self._stamps[file.path].size
            with _explained(file.path):
                for make, share in file.batches([name for name in names if name not in keys]):
                    yield partial(self._made, file, make, keys, number), share and (done + share * size) / self._bytes
            done += size
