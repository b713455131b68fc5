"""Columns of NumPy, pandas, polars and Arrow as betahat's own, without a copy where possible."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from betahat.arrays import Array, places_in
from betahat.data.columns import Categories, Column, Dates, Level, booleans, concatenate
from betahat.errors import DataError
from betahat.runtime.threads import in_threads

_DAY = np.timedelta64(1, "D")
_FEW_ROWS = 300
_MANY_ROWS = 200_000
_MANY_LEVELS = 2048

Read = TypeVar("Read")
_read_indexes: dict[tuple[int, object], tuple[Any, object]] = {}


def is_instance(value: object, module: str, *classes: str) -> bool:
    """`isinstance` that does not import a library which the user has not."""
    library = sys.modules.get(module)
    if library is not None:
        for name in classes:
            if isinstance(value, getattr(library, name)):
                return True
    return False


def of_index(index: Any, read: Callable[[Any], Read]) -> Read:
    """`read(index)` for a pandas index, remembered while that lives. Listing one costs a tenth of a small fit."""
    key = id(index), read
    if key not in _read_indexes:
        _read_indexes[key] = read(index), weakref.ref(index, lambda _: _read_indexes.pop(key, None))
    found: Read = _read_indexes[key][0]
    return found


def _category_levels(categories: Any) -> list[Level]:
    levels = np.asarray(categories, dtype=object).tolist()
    return [level if isinstance(level, (str, int, float)) else str(level) for level in levels]


def to_column(values: Any, name: str) -> Column:
    """Any one-dimensional sequence as a column."""
    if isinstance(values, Categories):
        return values
    if isinstance(values, np.ndarray):
        return _from_numpy(values, name)
    if is_instance(values, "pandas", "Series", "Index"):
        return from_pandas(values.array, name)
    if is_instance(values, "pandas.api.extensions", "ExtensionArray"):
        return from_pandas(values, name)
    if is_instance(values, "polars", "Series"):
        return from_polars(values, name)
    if is_instance(values, "pyarrow", "Array", "ChunkedArray"):
        import polars as pl

        return from_polars(pl.Series(values), name)
    if isinstance(values, (list, tuple)) and any(isinstance(value, (str, list, tuple)) for value in values):
        # NumPy would turn a NaN among words into the word "nan".
        return _from_numpy(np.array(values, dtype=object), name)
    return _from_numpy(np.asarray(values), name)


def _from_numpy(values: Array, name: str) -> Column:
    if values.ndim == 2 and values.shape[1] == 1:
        values = values.A1 if isinstance(values, np.matrix) else values[:, 0]
    if values.ndim != 1:
        raise DataError(f"{name!r} has shape {values.shape}. Give one value for each row.")
    if type(values) is not np.ndarray and np.ma.isMaskedArray(values):
        hidden = np.ma.getmaskarray(values)
        column = _from_numpy(np.ma.getdata(values), name)
        if isinstance(column, Categories):
            return Categories(np.where(hidden, -1, column.codes), column.levels, column.declared)
        return np.where(hidden, np.nan, column)
    kind = values.dtype.kind
    if kind in "fiu":
        return values
    if kind == "b":
        return booleans(values)
    if kind in "Mm":
        days: Array = (values - np.datetime64(0, "D") if kind == "M" else values) / _DAY
        return days.view(Dates) if kind == "M" else days
    if kind in "UST":
        return _from_objects((values.astype(str) if kind == "S" else values).astype(object), name)
    if kind == "O":
        return _from_objects(values, name)
    raise DataError(f"{name!r} has the type {values.dtype}. Give real numbers, dates, booleans or text.")


def _from_objects(values: Array, name: str) -> Column:
    import pandas as pd

    if (shared := _from_shared_words(values)) is not None:
        return shared
    kind = pd.api.types.infer_dtype(values, skipna=True)
    if kind == "string":
        return _from_text(values)
    missing = pd.isna(values)
    if kind == "boolean":
        return booleans(np.where(missing, False, values), missing)
    if kind == "integer" and not missing.any() and abs(values).max() < 1 << 63:
        return values.astype(np.int64)
    if kind in ("integer", "floating", "mixed-integer-float", "decimal", "integer-na") or missing.all():
        return np.where(missing, np.nan, values).astype(np.float64)
    if kind in ("date", "datetime", "datetime64"):
        return from_pandas(pd.to_datetime(values, utc=True).array, name)
    if kind in ("timedelta", "timedelta64"):
        return from_pandas(pd.to_timedelta(values).array, name)
    if kind == "time":
        return np.array([np.nan if gap else _day_fraction(t) for t, gap in zip(values, missing, strict=True)])
    rows = np.flatnonzero(~missing)
    first = values[rows[0]]
    odd = next((row for row in rows if isinstance(values[row], str) != isinstance(first, str)), rows[0])
    raise DataError(
        f"{name!r} is neither all numbers nor all text: row {rows[0]} holds {first!r} and row {odd} holds "
        f"{values[odd]!r}. Correct that value or make it missing; for a factor, convert the column to text."
    )


def _day_fraction(time: Any) -> float:
    return float(time.hour * 3600 + time.minute * 60 + time.second + time.microsecond / 1e6) / 86400


def from_words(words: list[Any]) -> Categories:
    """Codes for a short list, where a library's set-up would cost more than the work."""
    places = dict.fromkeys(words, -1)
    levels: list[Level] = [word for word in places if isinstance(word, str)]
    places.update(zip(levels, range(len(levels)), strict=True))
    return Categories(np.fromiter(map(places.__getitem__, words), np.intp, len(words)), levels)


def _from_shared_words(objects: Array) -> Categories | None:
    """A long column of text usually repeats a few objects, whose addresses are far quicker to tell apart than words."""
    if len(objects) < _MANY_ROWS or len(set(map(id, objects[:: len(objects) // 4000]))) > 2000:
        return None
    import pandas as pd

    def coded(span: slice) -> Categories | None:
        codes, addresses = pd.factorize(np.frombuffer(objects[span].tobytes(), np.intp))
        distinct = objects[span][places_in(codes, len(addresses))]
        if pd.api.types.infer_dtype(distinct, skipna=True) != "string":
            return None
        return from_words(distinct.tolist())[codes]

    parts = in_threads(coded, [slice(start, start + 2**16) for start in range(0, len(objects), 2**16)])
    return None if any(part is None for part in parts) else concatenate([part for part in parts if part is not None])


def _from_text(values: Any) -> Categories:
    """Codes for an object array or a pandas array of text."""
    import pandas as pd

    if len(values) <= _FEW_ROWS:
        return from_words(np.asarray(values, dtype=object).tolist())

    def coded(span: slice) -> Categories:
        codes, levels = pd.factorize(values[span])
        return Categories(codes, np.asarray(levels, dtype=object).tolist())

    # Arrow codes text outside the interpreter's lock. Merging the parts pays only while the levels are few.
    if len(values) < _MANY_ROWS or isinstance(values, np.ndarray) or len(coded(slice(4000)).levels) > 2000:
        return coded(slice(None))
    return concatenate(in_threads(coded, [slice(start, start + 2**17) for start in range(0, len(values), 2**17)]))


def from_pandas(values: Any, name: str) -> Column:
    """The array behind a pandas column."""
    if isinstance(values, np.ndarray):
        return values if values.dtype.kind in "fiu" else _from_numpy(values, name)
    import pandas as pd

    dtype = values.dtype
    if isinstance(dtype, pd.StringDtype):
        shared = _from_shared_words(np.asarray(values)) if dtype.storage == "python" else None
        return _from_text(values) if shared is None else shared
    if isinstance(dtype, pd.CategoricalDtype):
        levels = of_index(dtype.categories, _category_levels)
        column = Categories(values.codes, levels, declared=True)
        return column.compact() if len(levels) > _MANY_LEVELS else column
    if isinstance(dtype, pd.ArrowDtype):
        return to_column(values.__arrow_array__(), name)
    if isinstance(dtype, pd.BooleanDtype):
        return booleans(values.to_numpy(bool, na_value=False), values.isna())
    if isinstance(dtype, pd.DatetimeTZDtype):
        values = values.tz_convert(None)
    elif isinstance(dtype, pd.PeriodDtype):
        values = values.to_timestamp()
    elif hasattr(values, "_mask") and values.isna().any():
        values = values.to_numpy(np.float64, na_value=np.nan)
    return _from_numpy(np.asarray(values), name)


def _polars_factor(values: Any) -> Column:
    import polars as pl

    def codes(coded: Any) -> Array:
        return np.asarray(coded.to_physical().cast(pl.Int32).fill_null(-1).to_numpy())

    if values.dtype == pl.Enum:
        column = Categories(codes(values), values.dtype.categories.to_list(), True)
        return column.compact() if len(column.levels) > _MANY_LEVELS else column
    if len(values) <= _FEW_ROWS:
        return from_words(values.to_list())
    if values.dtype == pl.String:
        # The first rows usually show every level, which spares a pass.
        levels = values.head(_MANY_LEVELS).unique(maintain_order=True).drop_nulls()
        coded = values.cast(pl.Enum(levels), strict=False)
        if coded.null_count() > values.null_count():
            coded = values.cast(pl.Enum(levels := values.unique(maintain_order=True).drop_nulls()))
        return Categories(codes(coded), levels.to_list())
    levels = values.unique(maintain_order=True).drop_nulls()
    # A Categorical shares its codes with other columns, so they have gaps.
    used = codes(levels)
    places = places_in(used, used.max(initial=-1) + 2).astype(np.int32)
    return Categories(places.take(codes(values)), levels.to_list())


def from_polars(values: Any, name: str) -> Column:
    import polars as pl

    dtype = values.dtype
    if isinstance(dtype, pl.Float64):
        return np.asarray(values.to_numpy())
    if dtype == pl.Boolean:
        return booleans(values.fill_null(False).to_numpy(), values.is_null().to_numpy())
    if dtype in (pl.String, pl.Categorical, pl.Enum):
        return _polars_factor(values)
    if dtype == pl.Time:
        values = values.cast(pl.Duration("ns"))
    elif dtype in (pl.Decimal, pl.Null, pl.Int128):
        values = values.cast(pl.Float64)
    elif not (dtype.is_numeric() or dtype.is_temporal()):
        raise DataError(f"{name!r} has the type {dtype}. Give real numbers, dates, booleans or text.")
    elif dtype.is_integer() and values.has_nulls():
        values = values.cast(pl.Float64)
    return _from_numpy(values.to_numpy(), name)
