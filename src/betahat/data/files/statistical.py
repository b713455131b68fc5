"""The files of Stata, SPSS and SAS. A column whose values carry labels is a factor, in the order of its codes."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from betahat.arrays import Array
from betahat.data.columns import Categories, Column, Dates, as_categories, level_label, with_gaps
from betahat.data.convert import from_polars
from betahat.data.files.file import File, Shared
from betahat.data.files.header import Header
from betahat.data.files.labels import labelled, missing_codes, objection
from betahat.data.files.options import option
from betahat.data.files.spellings import SECONDS_A_DAY
from betahat.data.streaming import Batch, Work, batch_rows
from betahat.errors import DataError, import_extra, listing, warn

_READERS = {
    ".dta": ("Stata", "read_dta"),
    ".sav": ("SPSS", "read_sav"),
    ".zsav": ("SPSS", "read_sav"),
    ".por": ("SPSS", "read_por"),
    ".sas7bdat": ("SAS", "read_sas7bdat"),
    ".xpt": ("SAS", "read_xport"),
}
_ROWS_THAT_DECIDE = 20_000
_FROM_1960, _FROM_1582 = -3653, -141_428
"""1960-01-01 and 1582-10-14, in days since 1970-01-01."""
_TIME_FORMATS: dict[str, list[tuple[str, int, int | None]]] = {
    "Stata": [(r"%-?TC", 1000 * SECONDS_A_DAY, _FROM_1960), (r"%-?T?D", 1, _FROM_1960)],
    "SPSS": [
        (r"[DM]?TIME\d", SECONDS_A_DAY, None),
        (r"[AEJS]?DATE|QYR|MOYR|WKYR|YMDHMS", SECONDS_A_DAY, _FROM_1582),
    ],
    "SAS": [
        (r"(TIME|TIMEAMPM|TOD|HHMM|HOUR|MMSS|NLTIM\w+|(B|E|IS)8601(TM|TZ|LZ|TX))[\d.]*$", SECONDS_A_DAY, None),
        (
            r"(DATETIME|DATEAMPM|MDYAMPM|DT(DATE|MONYY|WKDATX|YEAR|YYQC)|EURDFDT|NLDATM\w*|(B|E|IS)8601(D[TNZX]|LX))[\d.]*$",
            SECONDS_A_DAY,
            _FROM_1960,
        ),
        (
            r"(DATE|DAY|DOWNAME|JULDAY|JULIAN|MONNAME|MONTH|MONYY|QTRR?|WEEK(DATE|DATX|DAY|[UVW])|WORDDAT[EX]|YEAR|YYMON|"
            r"(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|YYWEEK[UVW]|EURDF\w+|NLDATE\w*|MINGUO|NENGO|"
            r"(B|E|IS)8601DA)[\d.]*$",
            1,
            _FROM_1960,
        ),
    ],
}
"""Each program's display formats for time: a pattern, the units in a day, and day zero, which a duration has not."""
_STATA_MONTHS = {"M": 1, "Q": 3, "H": 6, "Y": 12}
_STATA_CLOCK = re.compile(r"%-?t[cC](HH|Hh|hH|hh|MM|mm|SS|ss|[AaPp]\.?[Mm]\.?|\.s+|[-_:.])+")


def _days(values: Array, program: str, form: str) -> Array:
    """A column with a display format for time as days: since 1970-01-01 for a date, and in all for a duration."""
    if program == "Stata" and (unit := re.match(r"%-?t([wmqhy])", form)):
        counts = np.nan_to_num(np.floor(values)).astype(np.int64) - 1960 * (unit[1] == "y")
        # Stata's year has 52 weeks, the first of which starts on 1 January.
        months, days = (
            (counts // 52 * 12, counts % 52 * 7) if unit[1] == "w" else (counts * _STATA_MONTHS[unit[1].upper()], 0)
        )
        starts = (np.datetime64("1960-01") + months).astype("datetime64[D]").astype(np.float64)
        return np.where(np.isnan(values), np.nan, starts + days).view(Dates)
    for pattern, units, origin in _TIME_FORMATS[program]:
        if re.match(pattern, form.upper()):
            days = values.astype(np.float64)
            if origin is None or _STATA_CLOCK.fullmatch(form):
                return days / units
            return ((days + origin * units) / units).view(Dates)
    return values


class StatisticalFile(File):
    """Read by pyreadstat, which gives raw numbers. Labels and time formats are applied here."""

    def __init__(self, path: str, shared: Shared) -> None:
        super().__init__(path, shared)
        stem, suffix = os.path.splitext(path)
        self._program, self._reader = _READERS[suffix.lower()]
        _, about = self._load(metadataonly=True)
        self._columns, self._count = about.column_names, about.number_rows
        self._formats, self._types = about.original_variable_types, about.readstat_variable_types
        self._labels = dict(about.variable_value_labels)
        if self._program == "SAS" and os.path.exists(catalog := f"{stem}.sas7bcat"):
            formats = import_extra("pyreadstat", "files").read_sas7bcat(catalog)[1].value_labels
            formats = {_format_name(form): labels for form, labels in formats.items()}
            self._labels = {name: formats.get(_format_name(form), {}) for name, form in about.variable_to_label.items()}
        self._decided: dict[str, tuple[bool, list[float]]] = {}
        """For each labelled column: whether it is a factor, and its codes for missing answers."""
        # pandas saves its row numbers in a Stata file under this name.
        has_index = self._program == "Stata" and self._columns[:1] == ["index"] and self._types["index"] == "int32"
        self.header = Header(self._columns, self.label, ["index"] * has_index)
        self.facts = {"format": self._program, **({"encoding": about.file_encoding} if about.file_encoding else {})}

    def _load(self, **options: Any) -> Any:
        read = getattr(import_extra("pyreadstat", "files"), self._reader)
        options |= {"encoding": self.options.encoding} if self.options.encoding else {}
        return read(self.path, output_format="polars", disable_datetime_conversion=True, **options)

    def _slice(self, names: Sequence[str], start: int, count: int) -> Batch:
        own = {name: self._columns[self.header.place(name)] for name in names}
        used = list(dict.fromkeys(own.values())) or self._columns[:1]
        frame, _ = self._load(usecols=used, row_offset=start, row_limit=count)
        return {name: self._column(frame[own[name]], name) for name in names}, frame.height

    def _column(self, values: pl.Series, name: str) -> Column:
        is_text, stored = values.dtype == pl.String, values.name
        if self._types[stored] == "float":  # the library widens it, and -99.9 would become -99.9000015
            values = values.cast(pl.Float32)
        column = self.options.without_missing(name, from_polars(values.replace("", None) if is_text else values, name))
        # Stata labels its missing values .a to .z too, under codes that are letters.
        labels = {code: text for code, text in self._labels.get(stored, {}).items() if isinstance(code, str) == is_text}
        if labels and self.options.labels:
            column = self._with_labels(column, name, labels)
        return column if isinstance(column, Categories) else _days(column, self._program, self._formats[stored] or "")

    def _with_labels(self, column: Column, name: str, labels: dict[Any, str]) -> Column:
        words = self.options.missing_in(name)
        dropped = [code for code, label in labels.items() if not words.isdisjoint((level_label(code), label))]
        if not (labels := {code: label for code, label in labels.items() if code not in dropped}) and not dropped:
            return column
        if isinstance(column, Categories):
            return labelled(column, name, labels, ())
        column = with_gaps(column, np.isin(column, dropped))
        if name not in self._decided:
            self._decided[name] = self._decide(name, as_categories(column).levels, labels)
        is_factor, missing = self._decided[name]
        if is_factor:
            return labelled(as_categories(column), name, labels, missing)
        if isinstance(column, np.ndarray) and len(found := column[np.isin(column, missing)]):
            raise DataError(objection(name, found[0].item(), labels, missing))
        return column

    def _decide(self, name: str, values: Sequence[Any], labels: dict[Any, str]) -> tuple[bool, list[float]]:
        missing = missing_codes(labels, values)
        answers = [value for value in values if value not in missing]
        is_factor = (
            2 * sum(value in labels for value in answers) > len(answers) if answers else len(labels) > len(missing)
        )
        is_factor = is_factor or name in self.options.text
        if labels and not is_factor and set(missing).isdisjoint(values):
            named = listing(f"{level_label(code)} = {label!r}" for code, label in labels.items())
            warn(
                f"Only some values of {name!r} have labels ({named}), so it is read as numbers. "
                f"Name any codes for missing values with {option('missing', {name: [level_label(max(labels))]})}."
            )
        return is_factor, missing

    def spelling(self, name: str) -> str:
        form = self._formats[self._columns[self.header.place(name)]] or ""
        probe = np.ones(1)
        days = _days(probe, self._program, form)
        return "" if days is probe else form if isinstance(days, Dates) else "time"

    def sample(self, names: Sequence[str]) -> Batch:
        return self._slice(names, 0, _ROWS_THAT_DECIDE)

    def batches(self, names: Sequence[str]) -> Iterator[Work]:
        # Not every format knows its number of rows, so each batch is read here, to see whether it is the last.
        start, step = 0, batch_rows(names)
        while True:
            batch = self._slice(names, start, step)
            start += batch[1]
            yield [batch].pop, start / self._count if self._count else None
            if batch[1] < step or start == self._count:
                return


def _format_name(form: str | None) -> str:
    """A SAS format without its width, as ARM for arm12."""
    return (form or "").upper().rstrip(".0123456789")
