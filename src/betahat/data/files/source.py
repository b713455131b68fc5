"""One or more files as a source of rows."""

from __future__ import annotations

import codecs
import glob
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from betahat.data.columns import Categories, Chunk, Dates, as_categories, is_missing
from betahat.data.files.cells import Meaning
from betahat.data.files.delimited import DelimitedFile
from betahat.data.files.file import Batch, Expectations, File, Work
from betahat.data.files.options import FileOptions, option
from betahat.data.source import Source
from betahat.data.streaming import LoadedTable, Streamed, join_columns
from betahat.errors import BetahatError, DataError, check_choice, check_count, suggestion

SMALL_BYTES = 2**25
"""Files up to this size are parsed once and kept."""
_SPREADSHEET_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


@dataclass(frozen=True)
class Files:
    """Paths with their options. They are opened once the formula tells which columns to look for."""

    paths: tuple[str, ...]
    options: FileOptions

    def open(self, wanted: Sequence[str]) -> Source:
        source = FileSource(self, wanted)
        return LoadedTable(source, wanted) if source.is_small else source


def read(
    path: Any,
    *,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    header_line: int | None = None,
    skip_footer: int | None = None,
    sheet: str | int | None = None,
    date_format: str | None = None,
    missing: str | Sequence[str] = (),
    text: str | Sequence[str] = (),
) -> Files:
    """A path, glob or list of them, with options for what the files do not settle themselves. Give it as `data`.

    Lines and sheets count from 1. `missing` lists further spellings of a missing value, and `text` the columns to
    read as factors.
    """
    check_choice("decimal", decimal, (".", ",", None))
    separator = "\t" if separator in ("\\t", "tab") else separator
    if separator is not None and (len(separator.encode()) != 1 or separator in '"\r\n'):
        raise BetahatError(f"separator={separator!r} must be one character, such as ';'.")
    check_count("header_line", 1 if header_line is None else header_line, 1)
    check_count("skip_footer", skip_footer or 0, 0)
    try:
        codecs.lookup(encoding or "utf-8")
    except LookupError:
        raise BetahatError(f"encoding={encoding!r} is not known. Use a name such as 'utf-8' or 'cp1252'.") from None
    paths = tuple(found for each in _several(path) for found in _matching(each))
    if not paths:
        raise DataError("The list of paths is empty. Name at least one file.")
    words, columns = tuple(map(str, _several(missing))), tuple(map(str, _several(text)))
    options = FileOptions(separator, decimal, encoding, header_line, skip_footer, sheet, date_format, words, columns)
    return Files(paths, options)


def _several(given: Any) -> Iterable[Any]:
    return given if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _matching(given: Any) -> list[str]:
    path = os.path.expanduser(os.fspath(given))
    if os.path.isfile(path):
        return [path]
    if os.path.isdir(path):
        raise DataError(f"{path!r} is a folder. Name its files, as in {os.path.join(path, '*.csv')!r}.")
    if found := sorted(filter(os.path.isfile, glob.glob(path, recursive=True))):
        return found
    if os.path.exists(path):
        raise DataError(
            f"{path!r} is not a regular file, and may have to be read twice. "
            "Save it to a file; the command also takes '-'."
        )
    folder = os.path.dirname(path) or "."
    hint = suggestion(os.path.basename(path), os.listdir(folder)) if os.path.isdir(folder) else ""
    raise DataError(f"There is no file {path!r}. {hint if hint.startswith('Did') else 'Check the path.'}")


def _first_bytes(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read(4)


def _open(path: str, expectations: Expectations) -> File:
    """By the file's first bytes where they tell, since many an .xls is really text."""
    with _explained(path):
        suffix = os.path.splitext(path)[1].lower()
        if suffix in (".parquet", ".pq") or (start := _first_bytes(path)) == b"PAR1":
            from betahat.data.files.parquet import ParquetFile

            return ParquetFile(path, expectations)
        if start in _SPREADSHEET_STARTS:
            from betahat.data.files.spreadsheet import Spreadsheet

            return Spreadsheet(path, expectations)
        if suffix in (".dta", ".sav", ".zsav", ".sas7bdat", ".xpt"):
            from betahat.data.files.statistical import StatisticalFile

            return StatisticalFile(path, expectations)
        return DelimitedFile(path, expectations)


@contextmanager
def _explained(path: str) -> Iterator[None]:
    """Each format's library has its own errors for a damaged file."""
    try:
        yield
    except (BetahatError, ImportError, MemoryError, Warning):
        raise
    except UnicodeError as error:
        raise DataError(
            f"{os.path.basename(path)} has text that is not in the encoding of its first lines ({error}). "
            f"Name its encoding with {option('encoding', 'cp1252')}."
        ) from error
    except Exception as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise DataError(
            f"Cannot read {os.path.basename(path)}: {reason}. "
            "Check that it is whole, and of the format that its name says."
        ) from error


def _made(file: File, make: Callable[[], Batch]) -> Batch:
    with _explained(file.path):
        columns, size = make()
    for name, column in columns.items():
        meaning = file.expectations.meanings.get(name)
        is_dated = isinstance(column, Dates) or (meaning is not None and meaning.kind == "date")
        column = file.options.without_missing(column)
        if is_dated and not isinstance(column, Categories):
            column = np.asarray(column, np.float64).view(Dates)
        columns[name] = as_categories(column) if name in file.options.text else column
    return columns, size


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

    def __init__(self, given: Files, wanted: Sequence[str]) -> None:
        self._paths = [os.path.abspath(path) for path in given.paths]
        self._stamps = {path: _Stamp.of(path) or _Stamp(0, 0) for path in self._paths}
        self._bytes = sum(self._stamps[path].size for path in self._paths)
        self._expectations = Expectations(given.options, wanted)
        self._first = _open(self._paths[0], self._expectations)
        super().__init__(self._first.header.names(wanted))
        if unknown := [name for name in given.options.text if name not in self.names]:
            raise DataError(f"text={unknown[0]!r} is not a column of the data. {suggestion(unknown[0], self.names)}")
        self.description = f"Reading {self._first.label if len(self._paths) == 1 else f'{len(self._paths)} files'}"

    @property
    def is_small(self) -> bool:
        return self._bytes * self._first.expansion <= SMALL_BYTES

    @property
    def paths(self) -> Sequence[str]:
        return self._paths

    def holds(self, name: str) -> bool:
        return name in self._attached or self._first.header.holds(name)

    def expect(self, strict: Iterable[str] = (), text: Iterable[str] = ()) -> None:
        self._expectations.strict.update(strict)
        missing = self._expectations.options.missing
        self._expectations.meanings.update({name: Meaning(name, "text", missing=missing) for name in text})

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
            yield self._first if path == self._first.path else _open(path, self._expectations)
            self._check(path)

    def sample(self, names: Sequence[str]) -> Chunk:
        """From as many files as it takes for every column to show a value, and so its kind."""
        own = self._own(names)
        batches: list[Batch] = []
        unseen = set(own)
        for file in self._files():
            columns, size = _made(file, partial(file.sample, own))
            seen = {name for name in unseen if not is_missing(columns[name]).all()}
            if seen or not batches:
                batches.append((columns, size))
            if not (unseen := unseen - seen):
                break
        joined = {name: join_columns([columns[name] for columns, _ in batches]) for name in own}
        return Chunk(joined, sum(size for _, size in batches))

    def _batches(self, names: Sequence[str]) -> Iterator[Work]:
        done = 0
        for file in self._files():
            size = self._stamps[file.path].size
            with _explained(file.path):
                for make, share in file.batches(names):
                    yield partial(_made, file, make), share and (done + share * size) / self._bytes
            done += size
