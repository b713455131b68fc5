"""How to read a file, where the file itself does not settle it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from betahat.data.columns import Categories, Column, level_label
from betahat.data.files.spellings import plain_numbers


@dataclass(frozen=True)
class FileOptions:
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header_line: int | None = None
    skip_footer: int | None = None
    sheet: str | int | None = None
    date_format: str | None = None
    missing: tuple[str, ...] = ()
    text: tuple[str, ...] = ()

    def without_missing(self, column: Column) -> Column:
        """`missing` by value, so that -99 also finds -99.0, and in files with types of their own."""
        if not self.missing:
            return column
        if isinstance(column, Categories):
            is_missing = np.array([*(level_label(level) in self.missing for level in column.levels), True])
            return Categories(np.where(is_missing[column.codes], -1, column.codes), column.levels, column.declared)
        codes = [code for word in self.missing for code in plain_numbers([word]) or ()]
        return np.where(np.isin(column, codes), np.nan, column)


def option(name: str, example: object) -> str:
    """How a user sets a file option, in the library and in the command."""
    value = example[0] if isinstance(example, list) else example
    return f"read(path, {name}={example!r}), or --{name.replace('_', '-')} {value!r}"
