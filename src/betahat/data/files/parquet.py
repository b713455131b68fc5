"""Parquet files."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from importlib.util import find_spec

import polars as pl

from betahat.data.columns import Column
from betahat.data.convert import from_polars
from betahat.data.files.file import SAMPLE_ROWS, Batch, Expectations, File, Work, batch_rows
from betahat.data.files.header import Header
from betahat.errors import warn

_TINY_BYTES = 2**15
_SMALL_BYTES = 2**21
_SMALL_ROWS = 2**15
_WRITERS_THAT_ORDER_LEVELS = {"pandas", "r"}


class ParquetFile(File):
    def __init__(self, path: str, expectations: Expectations) -> None:
        super().__init__(path, expectations)
        # A query's fixed cost, and that of threads, is most of a small file's time. It gets a single query.
        with open(path, "rb", buffering=0) as file:
            small = (size := os.fstat(file.fileno()).st_size) <= _SMALL_BYTES
            scan = _first_rows(file.readall()) if small else self._scan()
        whole = scan.collect() if size <= _TINY_BYTES else None  # quicker than choosing columns
        self._stored = scan.collect_schema().names() if whole is None else whole.columns
        self.header = Header(self._stored, self.label)
        wanted = [name for name in dict.fromkeys(expectations.wanted) if self.header.holds(name)]
        start = self._query(scan if whole is None else whole, wanted) if small and wanted else []
        is_all = bool(start) and len(start[0]) < _SMALL_ROWS
        self._kept = dict(zip(wanted, start, strict=True)) if is_all else {}
        self._count: int = len(start[0]) if is_all else self._scan().select(pl.len()).collect().item()
        self.expansion = 8 * self._count * len(self._stored) / size

    def _scan(self) -> pl.LazyFrame:
        return pl.scan_parquet(self.path, glob=False)

    def _query(self, rows: pl.LazyFrame | pl.DataFrame, names: Sequence[str]) -> list[pl.Series]:
        places = [self.header.place(name) for name in names]
        if isinstance(rows, pl.DataFrame):
            return list(map(rows.to_series, places))
        distinct = sorted(set(places))
        found = dict(zip(distinct, rows.select(pl.nth(distinct)).collect().get_columns(), strict=True))
        return [found[place] for place in places]

    @cached_property
    def _kinds(self) -> list[pl.DataType]:
        return self._scan().collect_schema().dtypes()

    def _kind(self, name: str) -> pl.DataType:
        return self._kept[name].dtype if name in self._kept else self._kinds[self.header.place(name)]

    def _declared_levels(self, names: Sequence[str]) -> dict[str, pl.Enum]:
        """The order that pandas or R gave to categories, which polars does not keep."""
        columns = {name: self._stored[self.header.place(name)] for name in names}
        own = {name: column for name, column in columns.items() if isinstance(self._kind(name), pl.Categorical)}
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
        if not start and count >= self._count and all(name in self._kept for name in names):
            found = [self._kept[name] for name in names]
        else:
            found = self._query(self._scan().slice(start, count), names)
        columns = {name: _column(values, name, levels.get(name)) for name, values in zip(names, found, strict=True)}
        return columns, min(count, self._count - start)

    def sample(self, names: Sequence[str]) -> Batch:
        return self._slice(names, {}, 0, SAMPLE_ROWS)

    def batches(self, names: Sequence[str]) -> Iterator[Work]:
        # Slices, not polars' own batches: those read ahead of a slow consumer, and keep the whole file mapped.
        levels, step, end = self._declared_levels(names), 2 * batch_rows(names), max(self._count, 1)
        for start in range(0, end, step):
            yield partial(self._slice, names, levels, start, step), min((start + step) / end, 1)


def _first_rows(content: bytes) -> pl.LazyFrame:
    return pl.scan_parquet(
        content,
        n_rows=_SMALL_ROWS,
        parallel="none",
        use_statistics=False,
        hive_partitioning=False,
        credential_provider=None,
    )


def _column(values: pl.Series, name: str, levels: pl.Enum | None) -> Column:
    if levels is not None:
        with suppress(pl.exceptions.InvalidOperationError):  # row groups with levels of their own declare no order
            values = values.cast(levels)
    return from_polars(values, name)
