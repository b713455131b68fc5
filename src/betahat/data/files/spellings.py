"""The ways in which people write numbers, times and missing values. Each reader raises ValueError for any other."""

from __future__ import annotations

import re
import unicodedata

SECONDS_A_DAY = 86400
_SPREADSHEET_ERRORS = ["#N/A", "#NA", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!", "#SPILL!", "#CALC!"]
MISSING_WORDS = frozenset(
    ["", "NA", "N/A", "n/a", "<NA>", "NaN", "nan", "NULL", "null", "\\N", ".", "?", *_SPREADSHEET_ERRORS]
)
"""Missing in any column."""
MISSING_VALUES = frozenset([*map(str.lower, MISSING_WORDS), "none", "-", "--", "–", "—", "n.a.", "nat", "missing"])
"""Missing among numbers and dates, in lower case. "None" and "-" are good names for levels."""
CURRENCIES = "$€£¥₹₩₽₺₪ЂЈҐ"
"""The last three are €, £ and ¥ in a Windows-1252 file that has no letters to tell it from Windows-1251."""
NEARLY_A_NUMBER = re.compile(rf"[-+−({CURRENCIES}\s]*[.,]?\d[\d.,'’\s]*(?:[eE][-+]?\d+)?[-\s%){CURRENCIES}]*")
CLOCK = re.compile(r"(-)?(?:(\d+) days?,? \+?)?(\d+):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?(?:\s?([ap])\.?m\.?)?", re.I)

_CURRENCY = re.compile(rf"^([-+]?)\s*[{CURRENCIES}]\s*|\s*[{CURRENCIES}]$")
_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(?:(?:,\d\d)*,\d{3}|(?:[,\s'’]\d{3})+)(?:\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(?:[.\s'’]\d{3})+(?:,\d*)?"),
}


def read_word(cell: str) -> str:
    """One spelling for text that looks the same, so that it makes one level."""
    return unicodedata.normalize("NFC", cell.strip().strip("\0")).replace("\N{NO-BREAK SPACE}", " ")


def read_number(cell: str, decimal: str) -> float:
    """A number with this decimal mark, and perhaps thousands marks, a currency or an accountant's minus. 5% is 0.05."""
    cell = unicodedata.normalize("NFKC", cell) if "\uff0c" in cell or "\uff0e" in cell else cell  # full-width marks
    if cell.startswith("(") and cell.endswith(")"):
        cell = f"-{cell[1:-1]}"
    elif cell.endswith("-"):
        cell = f"-{cell[:-1]}"
    scale = 100 if cell.endswith("%") else 1
    cell = _CURRENCY.sub(r"\1", cell.replace("−", "-").removesuffix("%").rstrip())
    if _GROUPED[decimal].fullmatch(cell):
        cell = re.sub(rf"[^-\d{decimal}]", "", cell)
    if "_" in cell or (decimal == "," and "." in cell):  # Python would take 1_000
        raise ValueError(cell)
    return float(cell.replace(decimal, ".")) / scale


def read_time(cell: str) -> float:
    """A time of day or a duration, in days: 18:00, 6:00 pm, 30:15:00 or 2 days 06:00:00."""
    if not (clock := CLOCK.fullmatch(cell)):
        raise ValueError(cell)
    minus, days, hours, minutes, seconds, half = clock.groups("")
    hour = int(hours) % 12 + 12 * (half.lower() == "p") if half else int(hours)
    time = (hour * 3600 + int(minutes) * 60 + float(seconds.replace(",", ".") or 0)) / SECONDS_A_DAY
    # In "-1 days +18:00:00", as pandas writes it, the minus belongs to the days alone.
    return int(minus + days) + time if days else -time if minus else time


def read_truth(cell: str) -> float:
    """1 for true and 0 for false, in any letter case."""
    return float(("false", "true").index(cell.lower()))
