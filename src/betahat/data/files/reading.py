"""`read`: files with their options, to be given as the data of a model."""

from __future__ import annotations

import codecs
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from betahat.data.files.options import FileOptions
from betahat.data.files.paths import matching_files
from betahat.data.files.source import FileSource
from betahat.data.source import Source
from betahat.data.streaming import LoadedTable
from betahat.errors import BetahatError, DataError, check_choice, check_count
from betahat.runtime.forks import with_polars

_ROWS_PRINTED_FROM = 1_000_000


@dataclass(frozen=True, repr=False)
class Files:
    """Paths with their options. They are opened once the formula tells which columns to look for."""

    paths: tuple[str, ...]
    options: FileOptions

    def open(self, wanted: Sequence[str]) -> Source:
        """The files as a source of rows, whose header should hold the `wanted` columns."""
        source = FileSource(self.paths, self.options, wanted)
        return LoadedTable(source, wanted) if source.is_small else source

    def describe(self, rows: int | None = None) -> str:
        """What is decided in reading the files: their layout, and each column's kind, missing count and first values.

        Parameters
        ----------
        rows
            Stop counting after about this many rows. By default all are read.
        """
        (text,) = with_polars(self._descriptions, rows)
        return text

    def _descriptions(self, rows: int | None) -> Iterator[str]:
        from betahat.data.files.inspection import describe

        yield describe(FileSource(self.paths, self.options, ()), rows)

    def __repr__(self) -> str:
        try:
            return self.describe(_ROWS_PRINTED_FROM)
        except BetahatError as error:
            return str(error)


def read(
    path: Any,
    *,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    header_line: int | None = None,
    header_rows: int | None = None,
    skip_footer: int | None = None,
    fill: bool = False,
    sheet: str | int | None = None,
    date_format: str | None = None,
    first_year: int | None = None,
    labels: bool = True,
    missing: Any = (),
    text: str | Sequence[str] = (),
) -> Files:
    """Name files, with options for what they do not settle themselves. Give the result as `data`, or print it.

    Parameters
    ----------
    path
        A path, a glob, a folder of Parquet files, or a list of these.
    separator, decimal, encoding
        Of a text file, such as ";", "," and "cp1250".
    header_line
        The line or row that names the columns, counted from 1.
    header_rows
        How many rows the header takes. Those after the first, such as a row of units, are skipped.
    skip_footer
        How many lines to leave out at the end.
    fill
        Whether a row may leave out its last, empty cells. Otherwise a short row is an error.
    sheet
        A spreadsheet's sheet, by name or counted from 1.
    date_format
        As for `strptime`, such as "%d/%m/%Y".
    first_year
        Two-digit years fall in the hundred years from this one.
    labels
        Whether to use the value labels of a Stata, SPSS or SAS file. Without them, its codes are plain numbers.
    missing
        Further spellings of a missing value: a list for all columns, or a dict of lists by column.
    text
        Columns to read as factors, just as they are written. Only an empty cell is missing there, so NA is a level.

    Returns
    -------
    Files
        Printing it shows the encoding, separator and header found, and each column's kind, missing count and first
        values.

    Examples
    --------
    >>> data = bh.read("examples/penguins.csv", missing={"year": [2007]})
    >>> bh.lm("body_mass_g ~ year", data).nobs
    233
    """
    check_choice("decimal", decimal, (".", ",", None))
    separator = "\t" if separator in ("\\t", "tab") else separator
    if separator is not None and (len(separator.encode()) != 1 or separator in '"\r\n'):
        raise BetahatError(f"separator={separator!r} must be one character, such as ';'.")
    for name, value, least in [
        ("header_line", header_line, 1),
        ("header_rows", header_rows, 1),
        ("skip_footer", skip_footer, 0),
        ("first_year", first_year, 1000),
    ]:
        check_count(name, least if value is None else value, least)
    try:
        codecs.lookup(encoding or "utf-8")
    except LookupError:
        raise BetahatError(f"encoding={encoding!r} is not known. Use a name such as 'utf-8' or 'cp1252'.") from None
    paths = tuple(found for each in _several(path) for found in matching_files(each))
    if not paths:
        raise DataError("The list of paths is empty. Name at least one file.")
    by_column = missing if isinstance(missing, Mapping) else {None: missing}
    words = tuple((name, str(word)) for name, given in by_column.items() for word in _several(given))
    layout = (separator, decimal, encoding, header_line, header_rows, skip_footer, fill, sheet)
    return Files(paths, FileOptions(*layout, date_format, first_year, labels, words, tuple(map(str, _several(text)))))


def _several(given: Any) -> Iterable[Any]:
    return given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
