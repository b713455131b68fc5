"""Recognise what the user gave as data."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from betahat.data.convert import is_instance
from betahat.data.source import Source
from betahat.data.table import ArrowTable, MappingTable, PandasTable, PolarsTable
from betahat.errors import DataError


def open_source(data: Any, wanted: Sequence[str] = ()) -> Source:
    """`data` as a source. `wanted` names columns that it should hold, which helps to find a file's header."""
    if isinstance(data, Source):
        return data
    if is_instance(data, "pandas", "DataFrame"):
        return PandasTable(data)
    if is_instance(data, "polars", "DataFrame"):
        return PolarsTable(data)
    if isinstance(data, Mapping):
        return MappingTable(data)
    if is_instance(data, "pyarrow", "Table", "RecordBatch"):
        return ArrowTable(data, wanted)
    if isinstance(data, np.ndarray) and data.dtype.names:
        return MappingTable({name: data[name] for name in data.dtype.names})
    if is_instance(data, "polars", "LazyFrame"):
        from betahat.data.lazy import LazySource

        return LazySource(data)
    if is_instance(data, "dask.dataframe", "DataFrame"):
        from betahat.data.dask import DaskSource

        return DaskSource(data)
    from betahat.data.files.reading import Files, read

    paths = data if isinstance(data, (list, tuple)) and data else [data]
    if all(isinstance(path, (str, os.PathLike)) for path in paths):
        data = read(paths)
    if isinstance(data, Files):
        return data.open(wanted)
    raise DataError(
        f"Cannot read data from a {type(data).__name__}. Give a pandas, polars, pyarrow or Dask table, "
        "a dict of arrays, or the path of a file."
    )
