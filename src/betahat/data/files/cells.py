"""What the text in a column's cells means: numbers, dates, truth values or words."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np

from betahat.data.columns import Categories, Column
from betahat.data.files.options import FileOptions, option
from betahat.errors import DataError

MISSING_WORDS = frozenset(
    ["", "NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "NULL", "null", "\\N", ".", "?"]
)
"""Missing in any column. "None" and "-" are good names for levels, so they are missing only among numbers and dates."""
_MISSING_VALUES = frozenset(
    [*map(str.lower, MISSING_WORDS), "none", "-", "--", "–", "—", "n.a.", "nat", "missing", "#null!"]
)
_TRUTH = {"true": 1.0, "false": 0.0}
_CURRENCY = re.compile(r"^([-+]?)\s*[$€£¥]\s*|\s*[$€£¥]$")
_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(?:[,\s'’]\d{3})+(?:\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(?:[.\s'’]\d{3})+(?:,\d*)?"),
}
_NEARLY_A_NUMBER = re.compile(r"[-+−($€£¥\s]*[.,]?\d[\d.,'’\s]*(?:[eE][-+]?\d+)?[\s%)$€£¥]*")
_DATE_SHAPES = {
    r"\d{4}-\d\d-\d\d": ["iso"],
    r"\d{4}([-/.])\d\d?\1\d\d?": ["%Y{0}%m{0}%d"],
    r"\d\d?([-/])\d\d?\1\d{4}": ["%d{0}%m{0}%Y", "%m{0}%d{0}%Y"],
    r"\d\d?([-/])\d\d?\1\d\d": ["%d{0}%m{0}%y", "%m{0}%d{0}%y"],
    r"\d\d?\.\d\d?\.\d{4}": ["%d.%m.%Y"],
    r"\d\d\.\d\d\.\d\d": ["%d.%m.%y"],
    r"\d\d?([- ]?)[A-Za-z]{3,9}\1\d{4}": ["%d{0}%b{0}%Y", "%d{0}%B{0}%Y"],
    r"\d\d?([- ])[A-Za-z]{3}\1\d\d": ["%d{0}%b{0}%y"],
    r"[A-Za-z]{3,9} \d\d?(,?) \d{4}": ["%b %d{0} %Y", "%B %d{0} %Y"],
}
_COULD_BE_A_DATE = re.compile(r"\d[-/.]\d+[-/.]\d|[A-Za-z]{3}.*\d\d")
_TIME = r"(?:[ T,]+\d\d?:\d\d.*)?"
_TIME_FORMATS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_CLOCK = re.compile(r"(\d\d?):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?")


@dataclass(frozen=True)
class Meaning:
    kind: str
    """"number", "date", "time", "boolean" or "text"."""
    form: str = "."
    """The decimal mark, or the date's format."""
    missing: tuple[str, ...] = ()

    def value(self, cell: str) -> float:
        """NaN for a missing value; ValueError for a cell that is not of this kind."""
        cell = cell.strip()
        if cell.lower() in _MISSING_VALUES or cell in self.missing:
            return math.nan
        if self.kind == "number":
            return _number(cell, self.form)
        if self.kind == "date":
            return _days(cell, self.form)
        if self.kind == "time" and (clock := _CLOCK.fullmatch(cell)):
            return (int(clock[1]) * 3600 + int(clock[2]) * 60 + float(clock[3] or 0)) / 86400
        if self.kind == "boolean" and cell.lower() in _TRUTH:
            return _TRUTH[cell.lower()]
        raise ValueError(cell)

    def reads(self, cell: str) -> bool:
        try:
            self.value(cell)
        except ValueError:
            return False
        return True

    def column(self, cells: Categories, stray: Callable[[int, str], DataError]) -> Column:
        """From a column's distinct cells; `stray` makes the error for a row whose cell does not fit."""
        if self.kind == "text":
            places: dict[str, int] = {}
            words = (str(cell).strip() for cell in cells.levels)
            codes = [
                -1 if word in MISSING_WORDS or word in self.missing else places.setdefault(word, len(places))
                for word in words
            ]
            unchanged = len(places) == len(codes)
            return Categories(cells.codes if unchanged else np.array([*codes, -1])[cells.codes], list(places))
        try:
            values = np.array([*map(self.value, map(str, cells.levels)), np.nan])[cells.codes]
        except ValueError:
            row = int(np.array([*(self.reads(str(cell)) for cell in cells.levels), True])[cells.codes].argmin())
            raise stray(row, str(cells.levels[cells.codes[row]])) from None
        return (
            Categories(np.nan_to_num(values, nan=-1).astype(np.int8), (False, True), True)
            if self.kind == "boolean"
            else values
        )

    def stray_error(self, name: str, place: str, cell: str) -> DataError:
        kinds = {"number": "numbers", "date": "dates", "time": "times", "boolean": "true and false"}
        remedy = (
            "Remove the % signs"
            if cell.strip().endswith("%")
            else f"Correct it, or count it as missing with {option('missing', [cell.strip()])}"
        )
        return DataError(
            f"The column {name!r} holds {kinds[self.kind]}, but {place} has {cell!r}. {remedy}. "
            f"To read the whole column as a factor, use {option('text', [name])}."
        )


def _number(cell: str, decimal: str) -> float:
    if "_" not in cell and (decimal == "." or "." not in cell):
        try:
            return float(cell if decimal == "." else cell.replace(",", "."))
        except ValueError:
            pass
    cell = cell.replace("−", "-")
    cell = _CURRENCY.sub(r"\1", f"-{cell[1:-1]}" if cell.startswith("(") and cell.endswith(")") else cell)
    if _GROUPED[decimal].fullmatch(cell):
        cell = re.sub(rf"[^-\d{decimal}]", "", cell)
    if "_" in cell or (decimal == "," and "." in cell):
        raise ValueError(cell)
    return float(cell.replace(decimal, "."))


def _days(cell: str, form: str) -> float:
    """Since 1970-01-01. A time without a zone is taken as it stands."""
    moment = None
    if form == "iso":
        moment = datetime.fromisoformat(cell.removesuffix(" UTC")) if cell[4:5] == "-" else None
    else:
        for time in _TIME_FORMATS:
            try:
                moment = datetime.strptime(cell, form + time)
                break
            except ValueError:
                continue
    if moment is None:
        raise ValueError(cell)
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp() / 86400


def present(cells: Iterable[str], options: FileOptions) -> list[str]:
    return [
        cell for cell in map(str.strip, cells) if cell.lower() not in _MISSING_VALUES and cell not in options.missing
    ]


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The marks that some cell shows to be decimal ones, since it cannot be grouped by thousands with them."""
    marks = set()
    for cell in cells:
        for mark, other in (".,", ",."):
            if mark not in marks and mark in cell and _NEARLY_A_NUMBER.fullmatch(cell):
                if Meaning("number", mark).reads(cell) and not Meaning("number", other).reads(cell):
                    marks.add(mark)
    return marks


def infer(
    name: str,
    cells: Sequence[str],
    others: Callable[[], Iterable[str]],
    separator: str,
    options: FileOptions,
    any_kind: bool,
) -> Meaning:
    """From a column's first `cells`; the `others` in the file may settle its decimal mark.

    A column of mostly numbers or dates is of that kind, so a stray word in it is an error, unless `any_kind` will do.
    """
    values, text = present(cells, options), Meaning("text", missing=options.missing)
    if name in options.text:
        return text
    numeric = [cell for cell in values if _NEARLY_A_NUMBER.fullmatch(cell)]
    if values and (dated := _date_meaning(name, values, options)):
        meaning = dated
    elif 2 * len(numeric) >= len(values) and (values or all(cell.strip() in MISSING_WORDS for cell in cells)):
        # Long identifiers would lose digits as floats.
        if any_kind and any(len(cell) > 15 and cell.isdigit() for cell in numeric):
            return text
        meaning = Meaning("number", options.decimal or _decimal_mark(name, numeric, others, separator), options.missing)
    elif values and all(cell.lower() in _TRUTH for cell in values):
        meaning = Meaning("boolean", missing=options.missing)
    elif values and all(map(_CLOCK.fullmatch, values)):
        meaning = Meaning("time", missing=options.missing)
    else:
        return text
    return text if any_kind and not all(map(meaning.reads, values)) else meaning


def _decimal_mark(name: str, cells: list[str], others: Callable[[], Iterable[str]], separator: str) -> str:
    doubtful = next((cell for cell in cells if "," in cell or (separator == ";" and "." in cell)), None)
    if doubtful is None and separator != ";":
        return "."
    marks = decimal_marks(cells)
    if len(marks) == 2:
        return "." if sum("." in cell for cell in cells) >= sum("," in cell for cell in cells) else ","
    marks = marks or decimal_marks(others())
    if len(marks) == 1 or doubtful is None:
        return marks.pop() if len(marks) == 1 else ","
    raise DataError(
        f"The column {name!r} has values such as {doubtful!r}, where the mark may be a decimal one or may group thousands. "
        f"Say which is the decimal mark, with {option('decimal', ',')} (or '.')."
    )


def _date_meaning(name: str, values: list[str], options: FileOptions) -> Meaning | None:
    forms = [options.date_format] if options.date_format else []
    for cell in (values[0], values[len(values) // 2], values[-1]):
        for shape, templates in _DATE_SHAPES.items() if _COULD_BE_A_DATE.search(cell) else ():
            if match := re.fullmatch(shape + _TIME, cell):
                forms += [template.format(*match.groups()) for template in templates]
    if not forms:
        return None
    distinct = list(dict.fromkeys(values))
    meanings = [Meaning("date", form, options.missing) for form in dict.fromkeys(forms)]
    counts = [sum(map(meaning.reads, distinct)) for meaning in meanings]
    if 2 * max(counts) < len(distinct):
        return None
    best, *rivals = (meaning for meaning, count in zip(meanings, counts, strict=True) if count == max(counts))
    for rival in rivals if best.form != options.date_format else ():
        if unclear := next(
            (
                cell
                for cell in distinct
                if best.reads(cell) and rival.reads(cell) and best.value(cell) != rival.value(cell)
            ),
            None,
        ):
            raise DataError(
                f"The column {name!r} has dates such as {unclear!r}, where the day may come first or second. "
                f"Say which, with {option('date_format', best.form)} (or {rival.form!r})."
            )
    return best
