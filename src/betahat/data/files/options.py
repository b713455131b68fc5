"""How to read a file, where the file itself does not settle it."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from betahat.data.columns import Categories, Column, LongIntegers, as_categories, level_label, with_gaps


@dataclass(frozen=True)
class FileOptions:
    """The options of `read`, which describes them."""

    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header_line: int | None = None
    header_rows: int | None = None
    skip_footer: int | None = None
    fill: bool = False
    sheet: str | int | None = None
    date_format: str | None = None
    first_year: int | None = None
    labels: bool = True
    missing: tuple[tuple[str | None, str], ...] = ()
    """Pairs of a column, or None for every column, and a spelling of a missing value."""
    text: tuple[str, ...] = ()

    def missing_in(self, name: str) -> frozenset[str]:
        """The user's own spellings of a missing value in this column."""
        return frozenset(word for column, word in self.missing if (column or name).casefold() == name.casefold())

    def without_missing(self, name: str, column: Column) -> Column:
        """Apply `missing` by value, so that -99 also finds -99.0, and in files with types of their own."""
        if not (words := self.missing_in(name)):
            return column
        if isinstance(column, (Categories, LongIntegers)):
            factor = as_categories(column)
            is_code = np.array([*(level_label(level) in words for level in factor.levels), False])
            return with_gaps(column, is_code[factor.codes])
        gaps = np.zeros(len(column), bool)
        for word in words:
            # NumPy compares a Python number in the column's own type, so -99.9 finds the nearest float32.
            with suppress(ValueError), np.errstate(over="ignore"):
                gaps |= column == (int(word) if word.lstrip("-").isdigit() else float(word))
        return with_gaps(column, gaps)


def option(name: str, example: object) -> str:
    """How a user sets a file option, in the library and in the command."""
    flag = f"--{name.replace('_', '-')}"
    if isinstance(example, bool):
        command = flag if example else f"--no-{name}"
    elif isinstance(example, dict):
        command = " ".join(f"{flag} {f'{column}={word}'!r}" for column, words in example.items() for word in words)
    else:
        command = f"{flag} {example[0] if isinstance(example, list) else example!r}"
    return f"read(path, {name}={example!r}), or {command}"
