"""What the text in a column's cells means: numbers, dates, truth values or words."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Categories, Column
from betahat.data.convert import from_words
from betahat.data.files import spellings
from betahat.data.files.options import FileOptions, option
from betahat.data.files.spellings import MISSING_VALUES, MISSING_WORDS, NEARLY_A_NUMBER, TRUTH
from betahat.errors import DataError

UNSETTLED = ""
"""The decimal mark of a column that has shown none so far."""
_EXACT_DIGITS = 15
_MANY_VALUES = 12
_WITH_UNIT = re.compile(r"[-+]?\d[\d.,]*\s*([^-\d\s.,]{1,8})")
_KINDS = {"number": "numbers", "date": "dates", "time": "times", "boolean": "true and false"}


@dataclass(frozen=True)
class Meaning:
    name: str
    kind: str
    """"number", "date", "time", "boolean" or "text"."""
    form: str = UNSETTLED
    """The decimal mark, or the date's format."""
    missing: tuple[str, ...] = ()

    def value(self, cell: str) -> float:
        """NaN for a missing value; ValueError for a cell that is not of this kind."""
        cell = cell.strip()
        if cell.lower() in MISSING_VALUES or cell in self.missing:
            return math.nan
        if self.kind == "number":
            return spellings.read_number(cell, self.form or ".")
        if self.kind == "date":
            return spellings.read_date(cell, self.form)
        if self.kind == "time":
            return spellings.read_time(cell)
        if cell.lower() not in TRUTH:
            raise ValueError(cell)
        return TRUTH[cell.lower()]

    def reads(self, cell: str) -> bool:
        try:
            self.value(cell)
        except ValueError:
            return False
        return True

    def column(self, cells: Sequence[str], place: Callable[[int], str]) -> Column:
        """`place` says where a row is in its file, for the error about a cell that does not fit."""
        may_be_plain = self.kind == "number" and self.form != "," and not self.missing
        if may_be_plain and (values := spellings.plain_numbers(cells)) is not None:
            return np.array(values, np.float64)
        return self.coded_column(from_words(list(cells)), place)

    def coded_column(self, cells: Categories, place: Callable[[int], str]) -> Column:
        """As `column`, reading each distinct cell once."""
        distinct = list(map(str, cells.levels))
        if self.kind == "text":
            return self._factor(distinct, cells)
        try:
            values: Array = np.array([*map(self.value, distinct), np.nan])[cells.codes]
        except ValueError:
            row = int(np.array([*map(self.reads, distinct), True])[cells.codes].argmin())
            raise self._stray_error(distinct[cells.codes[row]].strip(), place(row)) from None
        if self.kind == "boolean":
            return Categories(np.nan_to_num(values, nan=-1).astype(np.int8), (False, True), declared=True)
        return values

    def _factor(self, distinct: list[str], cells: Categories) -> Categories:
        places: dict[str, int] = {}
        recoding = [
            -1 if word in MISSING_WORDS or word in self.missing else places.setdefault(word, len(places))
            for word in map(spellings.read_word, distinct)
        ]
        codes = cells.codes if len(places) == len(recoding) else np.array([*recoding, -1])[cells.codes]
        return Categories(codes, list(places))

    def _stray_error(self, cell: str, place: str) -> DataError:
        if self.kind == "number" and (unit := _WITH_UNIT.fullmatch(cell)):
            remedy = f"Remove the {unit[1]!r} from the cells"
        else:
            remedy = f"Correct it, or count it as missing with {option('missing', [cell])}"
        return DataError(
            f"The column {self.name!r} holds {_KINDS[self.kind]}, but {place} has {cell!r}. {remedy}. "
            f"To read the whole column as a factor, use {option('text', [self.name])}."
        )


def present(cells: Iterable[str], options: FileOptions) -> list[str]:
    """The cells that are not missing values."""
    stripped = map(str.strip, cells)
    return [cell for cell in stripped if cell.lower() not in MISSING_VALUES and cell not in options.missing]


def any_present(cells: Iterable[str], options: FileOptions) -> bool:
    return any(present([cell], options) for cell in cells)


def infer(name: str, cells: Sequence[str], options: FileOptions, strict: bool) -> Meaning:
    """From some of a column's cells. The decimal mark is left to `decimal_mark`.

    A `strict` column of mostly numbers or dates is of that kind, so a stray word in it is an error. Any other is text.
    """

    def meaning(kind: str, form: str = UNSETTLED) -> Meaning:
        return Meaning(name, kind, form, options.missing)

    if name in options.text:
        return meaning("text")
    if strict and not options.date_format and spellings.plain_numbers(cells) is not None:
        return meaning("number")
    values = present(cells, options)
    distinct = list(dict.fromkeys(values))
    if not values:
        return meaning("number" if MISSING_WORDS.issuperset(map(str.strip, cells)) else "text")
    if dated := _date_meaning(name, distinct, options):
        return dated if strict or all(map(dated.reads, distinct)) else meaning("text")
    if _are_measurements(values, distinct) if strict else all(map(_is_exact_number, distinct)):
        return meaning("number")
    if all(cell.lower() in TRUTH for cell in distinct):
        return meaning("boolean")
    return meaning("time" if all(map(spellings.CLOCK.fullmatch, distinct)) else "text")


def _are_measurements(values: list[str], distinct: list[str]) -> bool:
    """Most cells are numbers; or there are too many different ones for a factor, beside a frequent word or a unit."""
    numbers = set(filter(NEARLY_A_NUMBER.fullmatch, distinct))
    if 2 * sum(map(numbers.__contains__, values)) >= len(values):
        return True
    if len(numbers) >= _MANY_VALUES and 2 * len(numbers) >= len(distinct):
        return True
    if len(distinct) < _MANY_VALUES or 2 * len(distinct) <= len(values):
        return False
    units = {match and match[1] for match in map(_WITH_UNIT.fullmatch, distinct)}
    return len(units) == 1 and None not in units


def _is_exact_number(cell: str) -> bool:
    """Long identifiers would lose digits as floats."""
    if not NEARLY_A_NUMBER.fullmatch(cell) or (cell.isdigit() and len(cell) > _EXACT_DIGITS):
        return False
    return _WITH_POINT.reads(cell) or _WITH_COMMA.reads(cell)


_WITH_POINT, _WITH_COMMA = Meaning("", "number", "."), Meaning("", "number", ",")


def shown_marks(cells: Sequence[str]) -> set[str]:
    """The marks that some cell shows to be decimal ones, since they cannot be grouping its thousands."""
    text = "".join(cells)
    return {
        own.form
        for own, other in ((_WITH_POINT, _WITH_COMMA), (_WITH_COMMA, _WITH_POINT))
        if own.form in text and any(own.form in cell and own.reads(cell) and not other.reads(cell) for cell in cells)
    }


def decimal_mark(name: str, cells: Sequence[str], elsewhere: Callable[[], set[str]], separator: str) -> str:
    """The mark that the cells show, or else the one shown `elsewhere` in the file."""
    marks = shown_marks(cells)
    if len(marks) == 2:
        return max(".,", key="".join(cells).count)
    if marks:
        return marks.pop()
    marks = elsewhere()
    # Where commas separate the fields, a "1,2" in another column is as likely a list as a number.
    if marks == {"."} or (marks == {","} and separator != ","):
        return next(iter(marks))
    points_in_doubt = separator == ";" or marks == {","}
    doubtful = (cell for cell in cells if "," in cell or (points_in_doubt and "." in cell))
    if example := next(filter(NEARLY_A_NUMBER.fullmatch, doubtful), None):
        raise DataError(
            f"The column {name!r} has values such as {example!r}, where the mark may be a decimal one or may group "
            f"thousands. Say which is the decimal mark, with {option('decimal', ',')} (or '.')."
        )
    return "." if separator == "," else UNSETTLED


def _date_meaning(name: str, distinct: list[str], options: FileOptions) -> Meaning | None:
    """The format that reads most of the cells, if it reads at least half."""
    forms = [options.date_format] if options.date_format else []
    for cell in (distinct[0], distinct[len(distinct) // 2], distinct[-1]):
        forms += spellings.date_formats(cell)
    meanings = [Meaning(name, "date", form, options.missing) for form in dict.fromkeys(forms)]
    counts = [sum(map(meaning.reads, distinct)) for meaning in meanings]
    if 2 * max(counts, default=0) < len(distinct):
        return None
    best, *rivals = (meaning for meaning, count in zip(meanings, counts, strict=True) if count == max(counts))
    for rival in rivals if best.form != options.date_format else ():
        for cell in distinct:
            if best.reads(cell) and rival.reads(cell) and best.value(cell) != rival.value(cell):
                raise DataError(
                    f"The column {name!r} has dates such as {cell!r}, where the day may come first or second. "
                    f"Say which, with {option('date_format', best.form)} (or {rival.form!r})."
                )
    return best
