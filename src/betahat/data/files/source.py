"""One or more files as a source of rows."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from betahat.data.columns import Chunk
from betahat.data.files.cells import Meaning
from betahat.data.files.delimited import DelimitedFile
from betahat.data.files.file import Batch, Expectations, File, Work
from betahat.data.files.options import FileOptions, option
from betahat.data.source import Source
from betahat.data.streamed import LoadedTable, Streamed
from betahat.errors import BetahatError, DataError, check_choice, check_count, suggestion

SMALL_BYTES = 2**25
"""Files up to this size are parsed once and kept."""


@dataclass(frozen=True)
class Files:
    """Paths with their options. They are opened once the formula tells which columns to look for."""

    paths: tuple[str, ...]
    options: FileOptions

    def open(self, wanted: Sequence[str]) -> Source:
        source = FileSource(self, wanted)
        return LoadedTable(source) if sum(file.size for file in source.files) <= SMALL_BYTES else source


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

    Lines and sheets count from 1. `missing` lists further spellings of a missing value, and `text` columns to read as factors.
    """
    check_choice("decimal", decimal, (".", ",", None))
    separator = "\t" if separator in ("\\t", "tab") else separator
    if separator is not None and (len(separator.encode()) != 1 or separator in '"\r\n'):
        raise BetahatError(f"separator={separator!r} must be one character, such as ';'.")
    check_count("header_line", 1 if header_line is None else header_line, 1)
    check_count("skip_footer", skip_footer or 0, 0)
    words, columns = ((given,) if isinstance(given, str) else tuple(map(str, given)) for given in (missing, text))
    paths = tuple(found for each in (path if isinstance(path, (list, tuple)) else [path]) for found in _matching(each))
    return Files(
        paths, FileOptions(separator, decimal, encoding, header_line, skip_footer, sheet, date_format, words, columns)
    )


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
            f"{path!r} is not a regular file, and may have to be read twice. Save it to a file; the command also takes '-'."
        )
    folder = os.path.dirname(path) or "."
    hint = suggestion(os.path.basename(path), os.listdir(folder)) if os.path.isdir(folder) else ""
    raise DataError(f"There is no file {path!r}. {hint if hint.startswith('Did') else 'Check the path.'}")


def _reader_of(path: str) -> Any:
    with open(path, "rb") as file:
        start = file.read(4)
    suffix = os.path.splitext(path)[1].lower()
    if start == b"PAR1" or suffix in (".parquet", ".pq"):
        from betahat.data.files.typed import ParquetFile

        return ParquetFile
    if suffix in (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"):
        from betahat.data.files.typed import Spreadsheet

        return Spreadsheet
    if suffix in (".dta", ".sav", ".zsav", ".sas7bdat", ".xpt"):
        from betahat.data.files.typed import StatisticalFile

        return StatisticalFile
    return DelimitedFile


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
            f"Cannot read {path!r}: {reason}. Check that it is whole, and of the format that its name says."
        ) from error


def _made(path: str, make: Any) -> Batch:
    with _explained(path):
        batch: Batch = make()
    return batch


class FileSource(Streamed):
    def __init__(self, given: Files, wanted: Sequence[str]) -> None:
        self._expectations, self._attached = Expectations(given.options), {}
        self.files: list[File] = []
        for path in given.paths:
            with _explained(path):
                self.files.append(_reader_of(path)(path, self._expectations, wanted))
        self.names = self.files[0].header.names(wanted)
        self.description = f"Reading {self.files[0].label if len(self.files) == 1 else f'{len(self.files)} files'}"

    @property
    def paths(self) -> Sequence[str]:
        return [file.path for file in self.files]

    def holds(self, name: str) -> bool:
        return name in self._attached or self.files[0].header.holds(name)

    def expect(self, strict: Iterable[str] = (), text: Iterable[str] = ()) -> None:
        self._expectations.strict.update(strict)
        self._expectations.meanings.update(
            dict.fromkeys(text, Meaning("text", missing=self._expectations.options.missing))
        )

    def check_unchanged(self) -> None:
        for file in self.files:
            file.check_unchanged(needed=False)

    def sample(self, names: Sequence[str]) -> Chunk:
        for file in self.files:
            columns, size = _made(file.path, partial(file.sample, self._own(names)))
            if size:
                break
        return Chunk(columns, size)

    def _batches(self, names: Sequence[str]) -> Iterator[Work]:
        total, done = sum(file.stamp[0] for file in self.files) or 1, 0
        if len(self.files) > 1:
            self.sample(names)  # so that a first file without rows does not decide the columns' kinds
        for file in self.files:
            file.check_unchanged()
            with _explained(file.path):
                for make, share in file.batches(names):
                    yield (
                        partial(_made, file.path, make),
                        None if share is None else (done + share * file.stamp[0]) / total,
                    )
            file.check_unchanged()
            done += file.stamp[0]
