"""Dates written as text: the formats that a cell may have, and a column of them as days since 1970-01-01."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from datetime import date

import numpy as np
import polars as pl

from betahat.arrays import Array
from betahat.data.files.options import option
from betahat.data.files.spellings import SECONDS_A_DAY
from betahat.errors import DataError

_SHAPES = {
    r"\d{4}([-/.])\d\d?\1\d\d?": ["%Y{0}%m{0}%d"],
    r"\d\d?([-/])\d\d?\1\d{4}": ["%d{0}%m{0}%Y", "%m{0}%d{0}%Y"],
    r"\d\d?/\d\d?/\d\d": ["%d/%m/%y", "%m/%d/%y"],
    r"\d\d?-\d\d?-\d\d": ["%d-%m-%y", "%m-%d-%y", "%y-%m-%d"],
    r"\d\d?\.\d\d?\.\d{4}": ["%d.%m.%Y"],
    r"\d\d\.\d\d\.\d\d": ["%d.%m.%y"],
    r"\d\d?([-/ ]?)[A-Z]{3,9}\1\d{4}": ["%d{0}%b{0}%Y"],
    r"\d\d?([-/ ]?)[A-Z]{3}\1\d\d": ["%d{0}%b{0}%y"],
    r"[A-Z]{3,9} \d\d?(,?) \d{4}": ["%b %d{0} %Y"],
    r"[12]\d{3}([-/])\d\d": ["%Y{0}%m"],  # 2024-1 is more likely a term or a wave
    r"[12]\d{3}(M)\d\d?": ["%Y{0}%m"],
    r"\d\d?([-/])[12]\d{3}": ["%m{0}%Y"],
    r"[A-Z]{3,9}([- ]?)[12]\d{3}": ["%b{0}%Y"],
    r"[12]\d{3}([- ])[A-Z]{3,9}": ["%Y{0}%b"],
    r"[A-Z]{3}-\d\d": ["%b-%y"],
    r"[12]\d{3}([- ]?)(Q)[1-4]": ["%Y{0}{1}%q"],
    r"(Q)[1-4]([-/ ])[12]\d{3}": ["{0}%q{1}%Y"],
}
"""Formats as `strptime` writes them. %b also takes a month's full name, and %q is a quarter."""
_MONTH_NAMES = "January February March April June July August September October November December"
_ANY_TIME = r"(?:[ T,:]+\d\d?:\d\d.*)?"
_TIMES = ("", " %H:%M:%S%.f", " %H:%M", " %H:%M:%S%.f%#z", " %H:%M%#z", " %I:%M %p", " %I:%M:%S%.f %p")
_BEFORE_TIME = r"(\d)(?:T|, *)(\d\d?:)|([A-Za-z]{3}\d+):"
"""What stands for a space between date and time: ISO's T, a comma, or SAS's colon."""
_FIRST_FULL_YEAR = 1000  # polars takes "24" under %Y for the year 24
_FIRST_PLAIN_YEAR = 1969  # as in POSIX


def date_formats(cells: Sequence[str], given: str | None) -> list[str]:
    """The formats that read most of these distinct cells, if they read at least half. The `given` one comes first."""
    forms = [
        template.format(*match.groups())
        for cell in {cells[0], cells[len(cells) // 2], cells[-1]}
        if len(cell) > 5 and any(map(str.isdigit, cell[:40]))
        for shape, templates in _SHAPES.items()
        if (match := re.fullmatch(shape + _ANY_TIME, cell, re.IGNORECASE))
        for template in templates
    ]
    if forms and all(cell[5:] == f"{(int(cell[:4]) + 1) % 100:02}" for cell in cells if cell[:4].isdigit()):
        forms = [form for form in forms if form not in ("%Y-%m", "%Y/%m")]  # seasons, such as 2009-10 and 2010-11
    counts = {
        form: np.count_nonzero(~np.isnan(read_dates(pl.Series(cells), form)))
        for form in [*([given] if given else []), *sorted(set(forms))]
    }
    best = [form for form, count in counts.items() if count == max(counts.values()) and 2 * count >= len(cells)]
    return [given] if given and given in best else best


def narrowed(forms: list[str], blocks: Iterable[Sequence[str]]) -> tuple[list[str], str | None]:
    """Read blocks of cells until one of the rival `forms` is left. If several are, give a cell on which they differ."""
    example = None
    for cells in blocks:
        days = np.array([read_dates(pl.Series(cells, dtype=pl.String), form) for form in forms])
        counts = np.count_nonzero(~np.isnan(days), axis=1)
        forms, days = (
            [form for form, count in zip(forms, counts, strict=True) if count == counts.max()],
            days[counts == counts.max()],
        )
        if len(forms) == 1:
            return forms, None
        differing = np.flatnonzero((days != days[0]).any(axis=0) & ~np.isnan(days).all(axis=0))
        example = example or (cells[differing[0]] if len(differing) else None)
    return forms, example


def read_dates(cells: pl.Series, form: str) -> Array:
    """NaN for a cell that is not in this format, with or without a time. A time without a zone counts as UTC."""
    form = form.replace(".%f", "%.f").replace("%B", "%b").replace("%z", "%#z")
    if "%b" in form:
        short = {name: name[:3] for name in _MONTH_NAMES.split()}
        cells = cells.str.replace_many(short, ascii_case_insensitive=True).str.replace("Sept", "Sep", literal=True)
    if "%q" in form:
        quarters = {f"{letter}{k + 1}": f"{letter}{3 * k + 1}" for letter in "Qq" for k in range(4)}
        cells, form = cells.str.replace(r"[Qq][05-9]", "").str.replace_many(quarters), form.replace("%q", "%m")
    if not re.search("%[dejF]", form):  # a month stands for its first day
        cells, form = "1 " + cells, f"%d {form}"
    days, rows = np.full(len(cells), np.nan), np.arange(len(cells))
    for time in ("",) if re.search("%[HIT]", form) else _TIMES:
        moments = cells.str.to_datetime(form + time, time_unit="us", strict=False)
        days[rows] = moments.dt.epoch("us").to_numpy() / 1e6 / SECONDS_A_DAY
        unread = moments.is_null() & cells.is_not_null()
        rows, cells = rows[unread.to_numpy()], cells.filter(unread)
        if not len(rows):
            break
        if not time:
            cells = cells.str.replace(_BEFORE_TIME, "${1}${3} ${2}").str.strip_suffix(" UTC")
    return np.where(days < _days(np.array(_FIRST_FULL_YEAR)), np.nan, days)


def _days(years: Array) -> Array:
    return (years - 1970).astype("datetime64[Y]").astype("datetime64[D]").astype(np.float64)


def in_century(days: Array, first_year: int | None, name: str) -> Array:
    """Dates that were written with two-digit years, moved into the hundred years from `first_year`.

    Without it, only the years from 1969 to this one are taken: 55 may as well be a birth as a maturity.
    """
    known, first = ~np.isnan(days), first_year or _FIRST_PLAIN_YEAR
    months = np.floor(days[known]).astype(np.int64).astype("datetime64[D]").astype("datetime64[M]")
    years = months.astype(np.int64) // 12 + 1970
    meant = first + (years - first) % 100
    if first_year is None and (doubtful := meant[meant > date.today().year]).size:
        year = int(doubtful[0])
        raise DataError(
            f"The column {name!r} has dates with the two-digit year {year % 100}, which may be {year - 100} or {year}. "
            f"Give the earliest year that they can mean, with {option('first_year', date.today().year - 99)}."
        )
    moved = days.copy()
    moved[known] += ((months + 12 * (meant - years)).astype("datetime64[D]") - months).astype(np.float64)
    return moved
