"""Parquet files."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from functools import partial

import polars as pl

from betahat.data.convert import from_polars
from betahat.data.files.file import SAMPLE_ROWS, Batch, Expectations, File, Work, batch_rows
from betahat.data.files.header import Header


class ParquetFile(File):
    def __init__(self, path: str, expectations: Expectations) -> None:
        super().__init__(path, expectations)
        names = self._scan().collect_schema().names()
        self.header = Header(names, self.label)
        self._count = int(self._scan().select(pl.len()).collect().item())
        self.expansion = 8 * self._count * len(names) / os.path.getsize(path)

    def _scan(self) -> pl.LazyFrame:
        return pl.scan_parquet(self.path, glob=False)

    def _slice(self, names: Sequence[str], start: int, count: int) -> Batch:
        chosen = [pl.nth(self.header.place(name)).alias(name) for name in names]
        frame = self._scan().slice(start, count).select(chosen).collect()
        return {column.name: from_polars(column, column.name) for column in frame}, min(count, self._count - start)

    def sample(self, names: Sequence[str]) -> Batch:
        return self._slice(names, 0, SAMPLE_ROWS)

    def batches(self, names: Sequence[str]) -> Iterator[Work]:
        # Slices, not polars' own batches: those read ahead of a slow consumer, and keep the whole file mapped.
        step, end = 2 * batch_rows(names), max(self._count, 1)
        for start in range(0, end, step):
            yield partial(self._slice, names, start, step), min((start + step) / end, 1)
