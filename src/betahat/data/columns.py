"""The two kinds of column, numbers and categories, and a chunk of rows made of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.errors import DataError

Level = str | int | float | bool
EXACT_INTEGERS = 2**53
"""Float64 holds every integer below this size, and not all above it."""


class Label(str):
    """A level that remembers the number it stands for, such as a value label in a Stata, SPSS or SAS file."""

    code: float
    objection = ""
    """Why the code must not be used as a number, where it marks a missing answer."""

    @staticmethod
    def of(text: str, code: float, objection: str = "") -> Label:
        label = Label(text)
        label.code, label.objection = code, objection
        return label


@dataclass(slots=True)
class Categories:
    """A factor column: `codes` index into `levels`, and -1 is missing."""

    codes: Array
    levels: Sequence[Level]
    declared: bool = False
    """Whether the order of `levels` is meant. Otherwise a model sorts them."""

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Any) -> Categories:
        return Categories(self.codes[rows], self.levels, self.declared)

    @property
    def is_boolean(self) -> bool:
        return len(self.levels) > 0 and all(isinstance(level, bool) for level in self.levels)

    def seen(self) -> Array:
        """A boolean array that says which levels occur."""
        seen = np.zeros(len(self.levels) + 1, bool)
        head = 20 * len(seen) + 1000
        seen.put(self.codes[:head], True)
        if len(self.codes) > head and not seen[:-1].all():
            seen[self.codes[head:]] = True
        return seen[:-1]

    def compact(self) -> Categories:
        """The same values without the levels that do not occur."""
        seen = self.seen()
        if np.count_nonzero(seen) == len(seen):
            return self
        recode = np.append(np.cumsum(seen) - 1, -1).astype(np.int32)
        return Categories(recode[self.codes], list(compress(self.levels, seen.tolist())), self.declared)


class Dates(np.ndarray[Any, Any]):
    """A numeric column that holds dates, as days since 1970-01-01. Arithmetic on it gives plain numbers."""

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(np.ndarray)


class LongIntegers(np.ndarray[Any, Any]):
    """Integers that no NumPy type holds exactly, being both long and sometimes missing. Most are identifiers.

    The array has their float64 values, for arithmetic. `exact` has the integers themselves, for use as levels.
    """

    exact: Categories | None = None

    @staticmethod
    def of(exact: Categories) -> LongIntegers:
        column = np.array([*exact.levels, np.nan], np.float64)[exact.codes].view(LongIntegers)
        column.exact = exact
        return column

    def __getitem__(self, rows: Any) -> Any:
        part = super().__getitem__(rows)
        if isinstance(part, LongIntegers) and self.exact is not None and part.ndim == 1:
            part.exact = self.exact[rows]
        return part

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(np.ndarray)

    def __reduce__(self) -> Any:
        return super().__reduce__() if self.exact is None else (LongIntegers.of, (self.exact,))


Column = Array | Categories
"""Numbers come in any real dtype, with NaN for missing."""


@dataclass(slots=True)
class Chunk:
    """Consecutive rows of some columns."""

    columns: dict[str, Column]
    size: int
    start: int = 0
    """The position of the first row in its source."""
    index: Any = None
    """The row labels of the whole source, where it has its own."""
    origin: int = 0
    """Where its partition starts, for a source that does not always count rows across partitions."""

    def slice(self, start: int, stop: int) -> Chunk:
        columns = {name: column[start:stop] for name, column in self.columns.items()}
        return Chunk(columns, min(stop, self.size) - start, self.start + start, self.index, self.origin)

    def row_name(self, row: int) -> str:
        position = self.start + int(row)
        return f"row {position if self.index is None else self.index[position]}"


def concatenate(parts: Sequence[Categories]) -> Categories:
    """Factors end to end, over the union of their levels."""
    if all(part.levels is parts[0].levels for part in parts):
        return Categories(np.concatenate([part.codes for part in parts]), parts[0].levels, parts[0].declared)
    places: dict[Level, int] = {}
    codes, start = np.empty(sum(map(len, parts)), np.int32), 0
    latest, recoding = None, np.empty(0, np.int32)
    for part in parts:
        if part.levels is not latest:  # the blocks of one batch share their levels
            latest = part.levels
            recoding = np.array([*(places.setdefault(level, len(places)) for level in latest), -1], np.int32)
        recoding.take(part.codes, out=codes[start : start + len(part)], mode="wrap")
        start += len(part)
    return Categories(codes, list(places), all(part.declared and len(part.levels) == len(places) for part in parts))


def join_columns(parts: list[Column]) -> Column:
    """The parts of a column end to end."""
    if len(parts) == 1:
        return parts[0]
    # A part that is all missing shows no kind of its own.
    if any(isinstance(part, Categories) and part.levels for part in parts):
        return concatenate([as_categories(part) for part in parts if len(part)] or [as_categories(parts[0])])
    arrays = [np.full(len(part), np.nan) if isinstance(part, Categories) else part for part in parts]
    joined = np.concatenate(arrays)
    if joined.dtype.kind == "f" and any(map(_has_long_integers, arrays)):
        return LongIntegers.of(concatenate([as_categories(part) for part in arrays]))
    return joined.view(Dates) if any(isinstance(part, Dates) for part in parts) else joined


def _has_long_integers(column: Array) -> bool:
    if column.dtype.kind not in "iu":
        return isinstance(column, LongIntegers)
    return bool(len(column)) and max(int(column.max()), -int(column.min())) >= EXACT_INTEGERS


def with_gaps(column: Column, gaps: Array) -> Column:
    """The column with the rows marked in the boolean array `gaps` made missing."""
    if not gaps.any():
        return column
    if not isinstance(column, Categories) and not _has_long_integers(column):
        numbers = np.where(gaps, np.nan, column)
        return numbers.view(Dates) if isinstance(column, Dates) else numbers
    factor = as_categories(column)
    factor = Categories(np.where(gaps, -1, factor.codes), factor.levels, factor.declared)
    return factor if isinstance(column, Categories) else LongIntegers.of(factor)


def level_label(level: object) -> str:
    """A level as it is written in names. 6.0 is "6", since a missing value turns integers into floats."""
    if isinstance(level, float) and level.is_integer() and abs(level) < 1e16:
        return str(int(level))
    return str(level)


def is_missing(column: Column) -> Array:
    """A boolean array that marks the missing rows."""
    return column.codes < 0 if isinstance(column, Categories) else np.isnan(column)


def booleans(values: Array, missing: Array | None = None) -> Categories:
    """Truth values as a factor with the levels False and True."""
    codes = values.astype(np.int8)
    if missing is not None:
        codes[missing] = -1
    return Categories(codes, (False, True), declared=True)


def as_numbers(column: Column, name: str) -> Array:
    """The column as float64, with booleans as 0 and 1, and value labels as their codes."""
    if not isinstance(column, Categories):
        return np.asarray(column, np.float64)
    levels: Sequence[Any] = column.levels
    if is_labelled(column):
        for level, occurs in zip(levels, column.seen(), strict=True):
            if occurs and level.objection:
                raise DataError(level.objection)
        levels = [level.code for level in levels]
    elif levels and not column.is_boolean:
        example = next((level for level in column.levels if not reads_as_number(level)), column.levels[0])
        raise DataError(
            f"{name!r} holds text or categories, such as {example!r}, where numbers are needed. "
            "Convert the column to numbers, or use it as a factor."
        )
    numbers: Array = np.array([*levels, np.nan], np.float64)[column.codes]
    return numbers


def is_labelled(column: Column) -> bool:
    """Whether the column is a factor of value labels, and so can also be used as its numeric codes."""
    return isinstance(column, Categories) and bool(column.levels) and all(isinstance(x, Label) for x in column.levels)


def reads_as_number(level: Level) -> bool:
    """Whether a level is a number, or the text of one."""
    try:
        float(level)
    except ValueError:
        return False
    return True


def as_categories(column: Column) -> Categories:
    """The column as a factor. Each distinct number is a level."""
    if isinstance(column, Categories):
        return column
    if isinstance(column, LongIntegers) and column.exact is not None:
        return column.exact
    if column.dtype.kind in "iu" and len(column):
        low, high = int(column.min()), int(column.max())
        if high - low <= min(4 * len(column), 1 << 20) and high < 1 << 62:
            codes = np.subtract(column, low, dtype=np.int32 if abs(low) < 1 << 30 else np.int64, casting="unsafe")
            return Categories(codes, range(low, high + 1)).compact()
    import pandas as pd

    codes, levels = pd.factorize(np.asarray(column), sort=True)
    if levels.dtype.kind == "f" and levels.itemsize < 8:
        # The level is 0.1, as the user wrote it, and not the 0.10000000149 that float32 holds.
        levels = np.where(levels == np.floor(levels), levels, levels.astype(str).astype(np.float64))
    return Categories(codes, levels.tolist())
