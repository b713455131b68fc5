"""Parquet files."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec

import polars as pl

from betahat.data.columns import Column
from betahat.data.convert import from_polars
from betahat.data.files.file import SAMPLE_ROWS, Batch, Expectations, File, Work, batch_rows
from betahat.data.files.header import Header
from betahat.errors import warn

_SMALL_BYTES = 2**21
_SMALL_ROWS = 2**15
_WRITERS_THAT_ORDER_LEVELS = {"pandas", "r"}


class ParquetFile(File):
    def __init__(self, path: str, expectations: Expectations) -> None:
        super().__init__(path, expectations)
        # A query's fixed cost, and that of threads, is most of a small file's time. It gets a single query.
        with open(path, "rb", buffering=0) as file:
            small = (size := os.fstat(file.fileno()).st_size) <= _SMALL_BYTES
            scan = pl.scan_parquet(file.readall(), parallel="none", credential_provider=None) if small else self._scan()
        self._schema = scan.collect_schema()
        self.header = Header(self._schema.names(), self.label)
        self._kept: dict[str, pl.Series] = {}
        wanted = [name for name in dict.fromkeys(expectations.wanted) if self.header.holds(name)]
        if small and wanted and len((start := self._query(scan, wanted, 0, _SMALL_ROWS))[0]) < _SMALL_ROWS:
            self._kept, self._count = dict(zip(wanted, start, strict=True)), len(start[0])
        else:
            self._count = scan.select(pl.len()).collect().item()
        self.expansion = 8 * self._count * len(self._schema) / size

    def _scan(self) -> pl.LazyFrame:
        return pl.scan_parquet(self.path, glob=False)

    def _query(self, scan: pl.LazyFrame, names: Sequence[str], start: int, count: int) -> list[pl.Series]:
        places = [self.header.place(name) for name in names]
        distinct = sorted(set(places))
        frame = scan.select(pl.nth(distinct)).slice(start, count).collect()
        found = dict(zip(distinct, frame.get_columns(), strict=True))
        return [found[place] for place in places]

    def _declared_levels(self, names: Sequence[str]) -> dict[str, pl.Enum]:
        """The order that pandas or R gave to categories, which polars does not keep."""
        stored = self._schema.names()
        columns = {name: stored[self.header.place(name)] for name in names}
        own = {name: column for name, column in columns.items() if isinstance(self._schema[column], pl.Categorical)}
        if not own or _WRITERS_THAT_ORDER_LEVELS.isdisjoint(pl.read_parquet_metadata(self.path)):
            return {}
        if not find_spec("pyarrow"):
            warn(f"The categories in {self.label} are sorted. To keep their declared order, install pyarrow.")
            return {}
        from pyarrow import parquet

        with parquet.ParquetFile(self.path) as file:
            first = next(file.iter_batches(1, columns=list(set(own.values()))), None)
        return {name: pl.Enum(first[column].dictionary.to_pylist()) for name, column in own.items()} if first else {}

    def _slice(self, names: Sequence[str], levels: dict[str, pl.Enum], start: int, count: int) -> Batch:
        is_kept = not start and count >= self._count and all(name in self._kept for name in names)
        found = [self._kept[name] for name in names] if is_kept else self._query(self._scan(), names, start, count)
        columns = {name: _column(values, name, levels.get(name)) for name, values in zip(names, found, strict=True)}
        return columns, min(count, self._count - start)

    def sample(self, names: Sequence[str]) -> Batch:
        return self._slice(names, {}, 0, SAMPLE_ROWS)

    def batches(self, names: Sequence[str]) -> Iterator[Work]:
        # Slices, not polars' own batches: those read ahead of a slow consumer, and keep the whole file mapped.
        levels, step, end = self._declared_levels(names), 2 * batch_rows(names), max(self._count, 1)
        for start in range(0, end, step):
            yield partial(self._slice, names, levels, start, step), min((start + step) / end, 1)


def _column(values: pl.Series, name: str, levels: pl.Enum | None) -> Column:
    if levels is not None:
        with suppress(pl.exceptions.InvalidOperationError):  # row groups with levels of their own declare no order
            values = values.cast(levels)
    return from_polars(values, name)
