"""What the text in a column's cells means: numbers, dates, times, truth values or words."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal

import numpy as np
import polars as pl

from betahat.arrays import Array
from betahat.data.columns import EXACT_INTEGERS, Categories, Column, Dates, Label, as_categories
from betahat.data.convert import from_polars
from betahat.data.files import spellings
from betahat.data.files.dates import date_formats, in_century, read_dates
from betahat.data.files.options import option
from betahat.data.files.spellings import MISSING_VALUES, NEARLY_A_NUMBER
from betahat.errors import DataError

_MANY_VALUES = 12
_WITH_UNIT = re.compile(r"[-+]?\d[\d.,]*\s*([^-\d\s.,]{1,8})|([^-\d\s.,]{1,3}) ?-?\d[\d.,']*[.,]\d\d")
"""A number before its unit, or a price after its currency."""
_PLAIN_NUMBERS = re.compile(r"(?:-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?\n)+")
_KINDS = {"number": "numbers", "date": "dates", "time": "times", "boolean": "true and false"}


@dataclass(frozen=True)
class Meaning:
    """How one file's column is read."""

    name: str
    kind: str
    """"number", "date", "time", "boolean", "text", or "codes" for numbers that must stay apart as they are written."""
    form: str = ""
    """The date's format, or the decimal mark. It is empty for numbers that have shown no mark so far."""
    missing: frozenset[str] = frozenset()
    """The user's words for a missing value, and in a column of text the usual ones too."""
    separator: str = ""
    first_year: int | None = None
    is_whole: bool = False
    """Whether the first cells are whole numbers, and so may be identifiers."""

    def _value(self, cell: str) -> float | None:
        """NaN for a missing value, and None for a cell that is not of this kind."""
        if cell.lower() in MISSING_VALUES:
            return np.nan
        try:
            if self.kind == "number":
                return spellings.read_number(cell, self.form or ".")
            return {"time": spellings.read_time, "boolean": spellings.read_truth}[self.kind](cell)
        except (ValueError, KeyError):
            return None

    def column(self, cells: pl.Series, place: Callable[[int], str]) -> Column:
        """`place` says where a row is in its file, for the error about a cell that does not fit."""
        if cells.dtype.is_numeric():
            return from_polars(cells, self.name)
        if self.kind in ("text", "codes"):
            return self._factor(as_categories(from_polars(cells, self.name)))
        cells = cells.str.strip_chars()
        if self.missing:
            cells = cells.set(cells.is_in(list(self.missing)), None)
        if self.kind == "number" and not self.form:
            marked = cells.filter(cells.str.contains("[.,]")).unique(maintain_order=True).to_list()
            return replace(self, form=decimal_mark(self, [marked], set) or ".").column(cells, place)
        values = self._completed(self._in_bulk(cells), cells, place)
        if self.kind == "boolean":
            return Categories(np.nan_to_num(values, nan=-1).astype(np.int8), (False, True), declared=True)
        if self.kind == "date":
            return (in_century(values, self.first_year, self.name) if "%y" in self.form else values).view(Dates)
        if self.is_whole and (np.abs(values) >= EXACT_INTEGERS).any():
            integers = cells.cast(pl.Int128, strict=False)
            if integers.null_count() == np.count_nonzero(np.isnan(values)):
                return from_polars(integers, self.name)
        return values

    def _in_bulk(self, cells: pl.Series) -> Array:
        """The values of the cells that polars can convert, and NaN for the others."""
        if self.kind == "date":
            return read_dates(cells, self.form)
        if self.kind != "number":
            return np.full(len(cells), np.nan)
        if self.form == ",":
            cells = cells.str.replace(".", "x", literal=True).str.replace(",", ".", literal=True)
        return cells.cast(pl.Float64, strict=False).to_numpy(writable=True)

    def _completed(self, values: Array, cells: pl.Series, place: Callable[[int], str]) -> Array:
        """Fill in the other cells, reading each distinct one once."""
        if len(rows := np.flatnonzero(np.isnan(values))) > cells.null_count():
            rest = as_categories(from_polars(cells[rows], self.name))
            found = [self._value(str(cell)) for cell in rest.levels]
            if None in found:
                row = int(rows[np.argmax(rest.codes == found.index(None))])
                raise self._stray_error(cells[row], place(row), row)
            values[rows] = np.array([*found, np.nan])[rest.codes]
        return values

    def _factor(self, cells: Categories) -> Categories:
        places: dict[str, int] = {}
        words = (spellings.read_word(str(level)) for level in cells.levels)
        recoding = [-1 if word in self.missing else places.setdefault(word, len(places)) for word in words]
        codes = cells.codes if len(places) == len(recoding) else np.array([*recoding, -1])[cells.codes]
        if self.kind == "codes":  # which may yet be wanted as numbers, for weights
            return Categories(codes, [w if (n := _number(w, ".")) is None else Label.of(w, n) for w in places])
        return Categories(codes, list(places))

    def _stray_error(self, cell: str, place: str, row: int) -> DataError:
        if self.kind == "number" and (unit := _WITH_UNIT.fullmatch(cell)):
            remedy = f"Remove the {unit[1] or unit[2]!r} from the cells"
        else:
            remedy = f"Correct it, or count it as missing with {option('missing', [cell])}"
        shown = cell if len(cell) < 200 else f"{cell[:200]}..."
        return DataError(
            f"The column {self.name!r} holds {_KINDS[self.kind]}, but {place} has {shown!r}. "
            f"{remedy.replace(cell, shown)}. To read the whole column as a factor, use {option('text', [self.name])}."
            + (f" If that row is part of the header, use {option('header_rows', 2)}." if row == 0 else "")
        )


def present(cells: Iterable[str], missing: frozenset[str]) -> list[str]:
    """The cells that are not missing values."""
    return [cell for cell in map(str.strip, cells) if cell.lower() not in MISSING_VALUES and cell not in missing]


def are_plain_fractions(cells: list[str]) -> bool:
    """The usual case, which a few cells settle: plain numbers, with a point that groups no thousands."""
    text = "\n".join([*cells, ""])
    return bool(_PLAIN_NUMBERS.fullmatch(text) and re.search(r"\.(?!\d{3}\n)", text))


def infer_kind(values: list[str], date_format: str | None, strict: bool) -> str:
    """The kind of a column, from some of the values present in it.

    A `strict` column is of the kind of most of its values, so a stray word in it is an error. Any other is then text.
    """
    if strict and not date_format and _PLAIN_NUMBERS.fullmatch("\n".join([*values, ""])):
        return "number"
    distinct = list(dict.fromkeys(values))
    if forms := date_formats(distinct, date_format):
        return "date" if strict or not np.isnan(read_dates(pl.Series(distinct), forms[0])).any() else "text"
    if strict and _are_measurements(values, distinct):
        return "number"
    if all(NEARLY_A_NUMBER.fullmatch(c) and (_number(c, "."), _number(c, ",")) != (None, None) for c in distinct):
        return "codes" if _would_merge(distinct) else "number"
    if all(cell.lower() in ("true", "false") for cell in distinct):
        return "boolean"
    clocks = sum(bool(spellings.CLOCK.fullmatch(cell)) for cell in distinct)
    return "time" if clocks == len(distinct) or (strict and 2 * clocks > len(distinct)) else "text"


def _are_measurements(values: list[str], distinct: list[str]) -> bool:
    """Most cells are numbers; or there are too many different ones for a factor, beside a frequent word or a unit."""
    numbers = set(filter(NEARLY_A_NUMBER.fullmatch, distinct))
    if 2 * sum(map(numbers.__contains__, values)) >= len(values):
        return True
    if len(numbers) >= _MANY_VALUES and 2 * len(numbers) >= len(distinct):
        return True
    if len(distinct) < _MANY_VALUES or 2 * len(distinct) <= len(values):
        return False
    units = {match and (match[1] or match[2]) for match in map(_WITH_UNIT.fullmatch, distinct)}
    return len(units) == 1 and None not in units


def _would_merge(distinct: list[str]) -> bool:
    """Whether two codes, such as 007 and 7 or 1.1 and 1.10, would become one number. 7.0 is only a way to write 7."""
    codes = {re.sub(r"\.0+$", "", cell) for cell in distinct if re.fullmatch(r"\d+(\.\d+)?", cell)}
    return len(set(map(Decimal, codes))) < len(codes)


def _number(cell: str, mark: str) -> float | None:
    try:
        return spellings.read_number(cell, mark)
    except ValueError:
        return None


def shown_marks(cells: Sequence[str]) -> set[str]:
    """The marks that some cell shows to be decimal ones, since they cannot be grouping its thousands."""
    text = "".join(cells)
    return {
        own
        for own, other in (".,", ",.")
        if own in text
        and any(own in cell and _number(cell, own) is not None and _number(cell, other) is None for cell in cells)
    }


def decimal_mark(meaning: Meaning, blocks: Iterable[Sequence[str]], elsewhere: Callable[[], set[str]]) -> str:
    """The mark that the column's cells show, or else the one shown `elsewhere` in the file; empty if none is needed.

    Blocks after the first are read only while a cell such as 1,234 is in doubt.
    """
    example = None
    for cells in blocks:
        if marks := shown_marks(cells):
            return max(marks, key="".join(cells).count)
        marks = elsewhere() if example is None and any("," in cell or "." in cell for cell in cells) else set()
        # Where commas separate the fields, a "1,2" in another column is as likely a list as a number.
        if marks == {"."} or (marks == {","} and meaning.separator != ","):
            return marks.pop()
        points_in_doubt = meaning.separator == ";" or marks == {","}
        doubtful = (cell for cell in cells if "," in cell or (points_in_doubt and "." in cell))
        if not (example := example or next(filter(NEARLY_A_NUMBER.fullmatch, doubtful), None)):
            return "." if meaning.separator == "," else ""
    raise DataError(
        f"The column {meaning.name!r} has values such as {example!r}, where the mark may be a decimal one or may group "
        f"thousands. Say which is the decimal mark, with {option('decimal', ',')} (or '.')."
    )
