"""A polars LazyFrame as a source: its query runs again, in batches, for each pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import polars as pl

from betahat.data.columns import Chunk
from betahat.data.files.file import Work
from betahat.data.files.typed import batch_rows, frame_batch
from betahat.data.streamed import Streamed
from betahat.errors import DataError


class LazySource(Streamed):
    def __init__(self, frame: Any) -> None:
        self._frame, self.names, self._attached = frame, frame.collect_schema().names(), {}

    def _selected(self, names: Sequence[str]) -> Any:
        return self._frame.select(pl.selectors.by_name(names or self.names[:1]))

    def sample(self, names: Sequence[str]) -> Chunk:
        own = self._own(names)
        return Chunk(*frame_batch(next(self._frames(self._selected(own).head(500), 500)), own))

    def _frames(self, query: Any, rows: int) -> Iterator[Any]:
        try:
            batches = iter(query.collect_batches(chunk_size=rows))
            yield next(batches, pl.DataFrame(schema=query.collect_schema()))
            yield from batches
        except pl.exceptions.PolarsError as error:
            raise DataError(f"The LazyFrame's query failed: {error}") from error

    def _batches(self, names: Sequence[str]) -> Iterator[Work]:
        return (
            (partial(frame_batch, frame, names), None)
            for frame in self._frames(self._selected(names), batch_rows(names) // 4)
        )
