"""Columns of NumPy, pandas, polars and Arrow as betahat's own, without a copy where possible."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any

import numpy as np

from betahat.arrays import Array, places_in
from betahat.data.columns import Categories, Column, Dates, Level, LongIntegers, booleans, concatenate, with_gaps
from betahat.errors import DataError
from betahat.runtime.forks import polars_may_hang
from betahat.runtime.threads import in_threads

_DAY = np.timedelta64(1, "D")
_THREADED_ROWS = 200_000
_MANY_LEVELS = 2048


def is_instance(value: object, module: str, *classes: str) -> bool:
    """`isinstance` that does not import a library which the user has not."""
    library = sys.modules.get(module)
    if library is not None:
        for name in classes:
            if isinstance(value, getattr(library, name)):
                return True
    return False


def _declared(codes: Array, categories: list[Any]) -> Categories:
    """A factor whose levels have a declared order. Intervals, periods and the like are named by their text."""
    levels: list[Level] = [level if isinstance(level, (str, int, float)) else str(level) for level in categories]
    column = Categories(codes, levels, declared=True)
    return column.compact() if len(levels) > _MANY_LEVELS else column


def to_column(values: Any, name: str) -> Column:
    """Any one-dimensional sequence as a column."""
    if isinstance(values, Categories):
        return values
    if isinstance(values, np.ndarray):
        return _from_numpy(values, name)
    if is_instance(values, "pandas", "Series", "Index"):
        is_plain = isinstance(values.dtype, np.dtype)
        return _from_numpy(values.to_numpy(), name) if is_plain else from_pandas(values.array, name)
    if is_instance(values, "pandas.api.extensions", "ExtensionArray"):
        return from_pandas(values, name)
    if is_instance(values, "polars", "Series"):
        return from_polars(values, name)
    if is_instance(values, "pyarrow", "Array", "ChunkedArray"):
        return from_arrow(values, name)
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
        return with_gaps(_from_numpy(np.ma.getdata(values), name), np.ma.getmaskarray(values))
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
    raise _unusable(name, values.dtype)


def _from_objects(values: Array, name: str) -> Column:
    import pandas as pd

    if len(values) and isinstance(values[0], str):
        with suppress(TypeError):  # of a list among the words
            factor = _from_text(values)
            if all(isinstance(level, str) for level in factor.levels):
                return factor
    kind = pd.api.types.infer_dtype(values, skipna=True)
    if kind == "string":
        return _from_text(values)
    missing = pd.isna(values)
    if kind == "boolean":
        return booleans(np.where(missing, False, values), missing)
    if kind in ("integer", "integer-na", "decimal") and not missing.all():
        numbers = values[~missing]
        if kind != "decimal" or all(number.is_finite() and number == int(number) for number in numbers):
            return _from_integers(values, missing)
    if kind in ("floating", "mixed-integer-float", "decimal") or missing.all():
        return np.where(missing, np.nan, values).astype(np.float64)
    if kind in ("period", "interval"):
        return from_pandas(pd.array(values), name)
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


def _from_integers(objects: Array, missing: Array) -> Column:
    """Python's integers, of any size."""
    import pandas as pd

    try:
        return with_gaps(np.where(missing, 0, objects).astype(np.int64), missing)
    except OverflowError:
        codes, levels = pd.factorize(objects)
        return LongIntegers.of(Categories(codes, list(map(int, levels))))


def _from_text(values: Any) -> Categories:
    """Codes for an object array or a pandas array of text."""
    import pandas as pd

    def coded(span: slice) -> Categories:
        codes, levels = pd.factorize(values[span])
        return Categories(codes, np.asarray(levels, dtype=object).tolist())

    in_arrow = getattr(values.dtype, "storage", "python") != "python"
    # Arrow codes text outside the interpreter's lock. Merging the parts pays only while the levels are few.
    if len(values) < _THREADED_ROWS or not in_arrow or len(coded(slice(2 * _MANY_LEVELS)).levels) > _MANY_LEVELS:
        return coded(slice(None))
    return concatenate(in_threads(coded, [slice(start, start + 2**17) for start in range(0, len(values), 2**17)]))


def from_pandas(values: Any, name: str) -> Column:
    """The extension array behind a pandas column, as `Series.array` gives it."""
    import pandas as pd

    dtype = values.dtype
    if isinstance(dtype, pd.StringDtype):
        return _from_text(values)
    if isinstance(dtype, pd.IntervalDtype):
        return from_pandas(pd.Categorical(values), name)
    if isinstance(dtype, pd.CategoricalDtype):
        return _declared(values.codes, dtype.categories.tolist())
    if isinstance(dtype, pd.ArrowDtype):
        return from_arrow(values.__arrow_array__(), name, keeps_order=True)
    if isinstance(values, (pd.arrays.BooleanArray, pd.arrays.IntegerArray, pd.arrays.FloatingArray)):
        return with_gaps(_from_numpy(values.to_numpy(dtype.numpy_dtype, na_value=0), name), values.isna())
    if isinstance(dtype, pd.DatetimeTZDtype):
        values = values.tz_convert(None)
    elif isinstance(dtype, pd.PeriodDtype):
        values = values.to_timestamp()
    return _from_numpy(np.asarray(values), name)


def from_arrow(values: Any, name: str, keeps_order: bool = False) -> Column:
    """A pyarrow array. A dictionary is a factor, whatever the type of its values.

    Its order is declared, unless it is merely the order of first appearance, which is what `dictionary_encode`
    gives. With `keeps_order`, for data from pandas or R, it is declared even then.
    """
    import pyarrow as pa

    kind = values.type
    if pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind):
        coded = (values.cast(pa.large_string()) if pa.types.is_string_view(kind) else values).dictionary_encode()
        return Categories(*_codes_and_values(coded))
    if pa.types.is_dictionary(kind):
        codes, levels = _codes_and_values(values)
        column = _declared(codes, levels)
        if not (keeps_order or kind.ordered):
            column.declared = np.diff(np.maximum.accumulate(codes), prepend=-1).max(initial=0) > 1
        return column
    if isinstance(kind, pa.BaseExtensionType):  # such as pandas' periods and intervals
        return to_column(values.to_pandas(), name)
    if values.null_count and (pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
        filled = from_arrow(values.fill_null(pa.scalar(0).cast(kind)), name)
        return with_gaps(filled, np.asarray(values.is_null()))
    if pa.types.is_time(kind):
        values = values.cast(pa.time64("ns")).cast(pa.int64()).cast(pa.duration("ns"))
    elif pa.types.is_nested(kind):
        raise _unusable(name, kind)
    return _from_numpy(values.to_numpy(zero_copy_only=False), name)


def _codes_and_values(dictionary: Any) -> tuple[Array, list[Any]]:
    whole = dictionary.combine_chunks() if hasattr(dictionary, "chunks") else dictionary
    codes = whole.indices.cast("int32").fill_null(-1).to_numpy()
    levels = whole.dictionary.to_pylist()
    if None not in levels:
        return codes, levels
    known = np.flatnonzero([level is not None for level in levels])
    return places_in(known, len(levels) + 1)[codes], [levels[place] for place in known]


def _unusable(name: str, dtype: object) -> DataError:
    return DataError(f"{name!r} has the type {dtype}. Give real numbers, dates, booleans or text.")


def _polars_factor(values: Any) -> Categories:
    import polars as pl

    def codes(coded: Any) -> Array:
        return np.asarray(coded.to_physical().cast(pl.Int32).fill_null(-1).to_numpy())

    if values.dtype == pl.Enum:
        return _declared(codes(values), values.dtype.categories.to_list())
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
    """A polars Series."""
    import polars as pl

    dtype = values.dtype
    if isinstance(dtype, pl.Float64):
        return np.asarray(values.to_numpy())
    if polars_may_hang() and not (dtype.is_float() or dtype in (pl.Date, pl.Datetime, pl.Duration)):
        import pandas as pd

        cells = np.array(values.to_list(), object)  # which needs none of polars' threads
        return to_column(pd.Categorical(cells, dtype.categories.to_list()) if dtype == pl.Enum else cells, name)
    if dtype == pl.Boolean:
        return booleans(values.fill_null(False).to_numpy(), values.is_null().to_numpy())
    if dtype in (pl.String, pl.Categorical, pl.Enum):
        return _polars_factor(values)
    if dtype == pl.Decimal and (values == values.floor()).all():
        values, dtype = values.cast(pl.Int128), pl.Int128()
    if dtype in (pl.Int128, pl.UInt128):  # NumPy has neither
        if (narrow := values.cast(pl.Int64, strict=False)).null_count() > values.null_count():
            return _from_integers(np.array(values.to_list(), object), values.is_null().to_numpy())
        values = narrow
    if dtype.is_integer() and values.has_nulls():
        return with_gaps(values.fill_null(0).to_numpy(), values.is_null().to_numpy())
    if dtype == pl.Time:
        values = values.cast(pl.Duration("ns"))
    elif dtype in (pl.Decimal, pl.Null):
        values = values.cast(pl.Float64)
    elif not (dtype.is_numeric() or dtype.is_temporal()):
        raise _unusable(name, dtype)
    return _from_numpy(values.to_numpy(), name)
