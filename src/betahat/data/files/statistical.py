"""The files of Stata, SPSS and SAS. A column whose values carry labels is a factor, in the order of its codes."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from betahat.data.columns import Categories, Column, as_categories, level_label
from betahat.data.convert import from_polars
from betahat.data.files.file import Batch, Expectations, File, Work, batch_rows
from betahat.data.files.header import Header
from betahat.data.files.options import option
from betahat.errors import import_extra, listing, warn

_READERS = {
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}
_ROWS_THAT_DECIDE = 20_000


class StatisticalFile(File):
    def __init__(self, path: str, expectations: Expectations) -> None:
        super().__init__(path, expectations)
        _, about = self._load(metadataonly=True)
        self._columns, self._count = about.column_names, about.number_rows
        self._labels = dict(about.variable_value_labels)
        self._is_factor: dict[str, bool] = {}
        self.header = Header(self._columns, self.label)
        if os.path.exists(catalog := os.path.splitext(path)[0] + ".sas7bcat"):
            formats = import_extra("pyreadstat", "files").read_sas7bcat(catalog)[1].value_labels
            self._labels = {name: formats[form] for name, form in about.variable_to_label.items() if form in formats}

    def _load(self, **options: Any) -> Any:
        read = getattr(import_extra("pyreadstat", "files"), _READERS[os.path.splitext(self.path)[1].lower()])
        return read(self.path, output_format="polars", encoding=self.options.encoding, **options)

    def _slice(self, names: Sequence[str], start: int, count: int) -> Batch:
        own = {name: self._columns[self.header.place(name)] for name in names}
        used = list(dict.fromkeys(own.values())) or self._columns[:1]
        frame, _ = self._load(usecols=used, row_offset=start, row_limit=count)
        return {name: self._column(frame[own[name]], name) for name in names}, frame.height

    def _column(self, values: pl.Series, name: str) -> Column:
        is_text = values.dtype == pl.String
        column = self.options.without_missing(from_polars(values.replace("", None) if is_text else values, name))
        # Stata labels its missing values .a to .z too, under codes that are letters.
        labels = {
            code: label for code, label in self._labels.get(values.name, {}).items() if isinstance(code, str) == is_text
        }
        labels = {code: label for code, label in labels.items() if level_label(code) not in self.options.missing}
        if not labels or not self._is_factor.get(name, True):
            return column
        factor = as_categories(column)
        if name not in self._is_factor:
            self._is_factor[name] = is_text or _mostly_labelled(factor, labels, name)
        return _labelled(factor, labels) if self._is_factor[name] else column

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


def _mostly_labelled(factor: Categories, labels: dict[Any, str], name: str) -> bool:
    if not factor.levels or 2 * sum(level in labels for level in factor.levels) > len(factor.levels):
        return True
    named = listing(f"{level_label(code)} = {label!r}" for code, label in labels.items())
    warn(
        f"Only some values of {name!r} have labels ({named}), so it is read as numbers. "
        f"Name any codes for missing values with {option('missing', [level_label(max(labels))])}."
    )
    return False


def _labelled(factor: Categories, labels: dict[Any, str]) -> Categories:
    places: dict[str, int] = {}
    recoding = {
        code: places.setdefault(labels.get(code, level_label(code)), len(places))
        for code in sorted({*labels, *factor.levels})
    }
    return Categories(np.array([*map(recoding.get, factor.levels), -1])[factor.codes], list(places), declared=True)
