"""The ways in which people write numbers, dates, times and missing values. Each reader raises ValueError otherwise."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from datetime import UTC, datetime

SECONDS_A_DAY = 86400
MISSING_WORDS = frozenset(
    ["", "NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "NULL", "null", "\\N", ".", "?"]
)
"""Missing in any column."""
MISSING_VALUES = frozenset(
    [*map(str.lower, MISSING_WORDS), "none", "-", "--", "–", "—", "n.a.", "nat", "missing", "#null!"]
)
"""Missing among numbers and dates, in lower case. "None" and "-" are good names for levels."""
TRUTH = {"true": 1.0, "false": 0.0}
NEARLY_A_NUMBER = re.compile(r"[-+−($€£¥\s]*[.,]?\d[\d.,'’\s]*(?:[eE][-+]?\d+)?[-\s%)$€£¥]*")
DECIMAL_POINT = re.compile(r"\.(?!\d{3}(?![\deE]))")
"""In a plain number: a point that cannot be grouping thousands."""
CLOCK = re.compile(r"(\d\d?):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?")

_CURRENCY = re.compile(r"^([-+]?)\s*[$€£¥]\s*|\s*[$€£¥]$")
_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(?:[,\s'’]\d{3})+(?:\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(?:[.\s'’]\d{3})+(?:,\d*)?"),
}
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
_ANY_TIME = r"(?:[ T,]+\d\d?:\d\d.*)?"
_TIME_FORMATS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")


def read_word(cell: str) -> str:
    """One spelling for text that looks the same, so that it makes one level."""
    return unicodedata.normalize("NFC", cell.strip()).replace("\N{NO-BREAK SPACE}", " ")


def read_number(cell: str, decimal: str) -> float:
    if "_" in cell:  # Python's own way to group digits
        raise ValueError(cell)
    if decimal == "." or "." not in cell:
        try:
            return float(cell.replace(decimal, "."))
        except ValueError:
            pass
    if cell.startswith("(") and cell.endswith(")"):
        cell = f"-{cell[1:-1]}"
    cell = _CURRENCY.sub(r"\1", cell.replace("−", "-"))
    if _GROUPED[decimal].fullmatch(cell):
        cell = re.sub(rf"[^-\d{decimal}]", "", cell)
    if decimal == "," and "." in cell:
        raise ValueError(cell)
    return float(cell.replace(decimal, "."))


def plain_numbers(cells: Sequence[str]) -> list[float] | None:
    """The values, where every cell is a number as programs write it: the usual case, and a quick one."""
    try:
        return None if "_" in "".join(cells) else list(map(float, cells))
    except ValueError:
        return None


def date_formats(cell: str) -> list[str]:
    """The formats that a cell of this shape may have."""
    if not _COULD_BE_A_DATE.search(cell):
        return []
    return [
        template.format(*match.groups())
        for shape, templates in _DATE_SHAPES.items()
        if (match := re.fullmatch(shape + _ANY_TIME, cell))
        for template in templates
    ]


def read_date(cell: str, form: str) -> float:
    """Days since 1970-01-01. A time without a zone is taken as it stands."""
    moment = _moment(cell, form)
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp() / SECONDS_A_DAY


def _moment(cell: str, form: str) -> datetime:
    if form == "iso" and cell[4:5] == "-":
        return datetime.fromisoformat(cell.removesuffix(" UTC"))
    for time in _TIME_FORMATS:
        try:
            return datetime.strptime(cell, form + time)
        except (ValueError, re.error):  # the latter where `form` has a time of its own
            continue
    raise ValueError(cell)


def read_time(cell: str) -> float:
    """A time of day, as a fraction of the day."""
    if not (clock := CLOCK.fullmatch(cell)):
        raise ValueError(cell)
    return (int(clock[1]) * 3600 + int(clock[2]) * 60 + float(clock[3] or 0)) / SECONDS_A_DAY
