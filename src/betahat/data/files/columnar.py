"""Parquet and Feather files."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import polars as pl

from betahat.data.columns import Column, as_categories, with_gaps
from betahat.data.convert import from_pandas, from_polars
from betahat.data.files.file import File, Shared
from betahat.data.files.header import Header
from betahat.data.streaming import SAMPLE_ROWS, Batch, Work, batch_rows
from betahat.data.table import ArrowTable
from betahat.errors import import_extra, warn

_SMALL_BYTES = 2**21
_SMALL_ROWS = 2**15


def _stored_index(pandas_metadata: dict[str, Any] | None) -> list[str]:
    return [name for name in (pandas_metadata or {}).get("index_columns", []) if isinstance(name, str)]


class ParquetFile(File):
    """Read by polars. What pandas noted about the columns' types is put back."""

    def __init__(self, path: str, shared: Shared) -> None:
        super().__init__(path, shared)
        self.facts = {"format": "Parquet"}
        metadata = pl.read_parquet_metadata(path)
        pandas = json.loads(metadata.get("pandas", "{}"))
        self._pandas_types = {column["field_name"]: column for column in pandas.get("columns", [])}
        self._orders_levels = "pandas" in metadata or "r" in metadata
        # A query's fixed cost, and that of threads, is most of a small file's time. It gets a single query.
        small = (size := os.path.getsize(path)) <= _SMALL_BYTES
        scan = self._scan(n_rows=_SMALL_ROWS, parallel="none", use_statistics=False) if small else self._scan()
        self._schema = scan.collect_schema()
        self._stored = self._schema.names()
        self.header = Header(self._stored, self.label, _stored_index(pandas))
        wanted = [name for name in shared.wanted if self.header.holds(name)]
        start = self._query(scan, wanted) if small and wanted else {}
        self._kept = start if start and len(start[wanted[0]]) < _SMALL_ROWS else {}
        self._count: int = len(start[wanted[0]]) if self._kept else self._scan().select(pl.len()).collect().item()
        self.expansion = 8 * self._count * len(self._stored) / size

    def _scan(self, **options: Any) -> pl.LazyFrame:
        return pl.scan_parquet(self.path, glob=False, hive_partitioning=False, credential_provider=None, **options)

    def _query(self, rows: pl.LazyFrame, names: Sequence[str]) -> dict[str, pl.Series]:
        frame = rows.select(pl.nth(sorted(set(map(self.header.place, names))))).collect()
        return {name: frame.get_column(self._stored[self.header.place(name)]) for name in names}

    def _declared_levels(self, names: Sequence[str]) -> dict[str, pl.Enum]:
        """The order that pandas or R gave to categories, which polars does not keep."""
        columns = {name: self._stored[self.header.place(name)] for name in names}
        own = {name: column for name, column in columns.items() if self._schema[column] == pl.Categorical}
        if not own or not self._orders_levels:
            return {}
        if not find_spec("pyarrow"):
            warn(f"The categories in {self.label} are sorted. To keep their declared order, install pyarrow.")
            return {}
        from pyarrow import parquet

        with parquet.ParquetFile(self.path) as file:
            first = next(file.iter_batches(1, columns=list(set(own.values()))), None)
        return {name: pl.Enum(first[column].dictionary.to_pylist()) for name, column in own.items()} if first else {}

    def _column(self, values: pl.Series, name: str, levels: pl.Enum | None) -> Column:
        """Parquet stores pandas' periods and categories of numbers as plain numbers, with a note of what they were."""
        note = self._pandas_types.get(values.name, {})
        if str(note.get("numpy_type")).startswith("period["):
            import pandas as pd

            counts = values.to_physical().fill_null(0).to_numpy()
            periods = pd.PeriodIndex.from_ordinals(counts, freq=note["numpy_type"][7:-1])
            return with_gaps(from_pandas(periods.array, name), np.asarray(values.is_null()))
        if levels is not None:
            with suppress(pl.exceptions.InvalidOperationError):  # row groups with levels of their own declare no order
                values = values.cast(levels)
        column = from_polars(values, name)
        return as_categories(column) if note.get("pandas_type") == "categorical" else column

    def _slice(self, names: Sequence[str], levels: dict[str, pl.Enum], start: int, count: int) -> Batch:
        is_kept = not start and count >= self._count and all(name in self._kept for name in names)
        found = self._kept if is_kept else self._query(self._scan().slice(start, count), names)
        return {name: self._column(found[name], name, levels.get(name)) for name in names}, min(
            count, self._count - start
        )

    def sample(self, names: Sequence[str]) -> Batch:
        return self._slice(names, {}, 0, SAMPLE_ROWS)

    def batches(self, names: Sequence[str]) -> Iterator[Work]:
        # Slices, not polars' own batches: those read ahead of a slow consumer, and keep the whole file mapped.
        levels, step, end = self._declared_levels(names), 2 * batch_rows(names), max(self._count, 1)
        for start in range(0, end, step):
            yield partial(self._slice, names, levels, start, step), min((start + step) / end, 1)


class FeatherFile(File):
    """Read by pyarrow, which keeps the order of a dictionary's levels."""

    def __init__(self, path: str, shared: Shared) -> None:
        super().__init__(path, shared)
        self.facts = {"format": "Feather"}
        with open(path, "rb") as file:
            schema = import_extra("pyarrow.ipc", "files").open_file(file).schema
        self.header = Header(schema.names, self.label, _stored_index(schema.pandas_metadata))

    def _batch(self, rows: Any, names: Sequence[str]) -> Batch:
        table, stored = ArrowTable(rows), {name.strip(): name for name in rows.schema.names}
        return {name: table.column(stored[self.header.cells[self.header.place(name)]]) for name in names}, len(rows)

    def batches(self, names: Sequence[str]) -> Iterator[Work]:
        from pyarrow import ipc

        options = ipc.IpcReadOptions(included_fields=sorted(set(map(self.header.place, names))) or [0])
        with open(self.path, "rb") as file:
            reader = ipc.open_file(file, options=options)
            if not (count := reader.num_record_batches):
                yield partial(self._batch, reader.schema.empty_table(), names), 1.0
            for place in range(count):
                yield partial(self._batch, reader.get_batch(place), names), (place + 1) / count
