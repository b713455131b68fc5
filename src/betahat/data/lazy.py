"""A polars LazyFrame as a source: its query runs again, in batches, for each pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import polars as pl

from betahat.data.columns import Chunk
from betahat.data.convert import from_polars
from betahat.data.source import STORED_INDEX
from betahat.data.streaming import SAMPLE_ROWS, Batch, Streamed, Work, batch_rows
from betahat.errors import DataError
from betahat.runtime.forks import with_polars


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, OSError) as error:
        raise DataError(f"The LazyFrame's query failed: {error}") from error


def _batch(frame: pl.DataFrame, names: Sequence[str]) -> Batch:
    return {name: from_polars(frame[name], name) for name in names}, frame.height


def _column_names(frame: pl.LazyFrame) -> Iterator[list[str]]:
    with _explained():
        yield frame.collect_schema().names()


class LazySource(Streamed):
    """Only the columns that a pass needs are selected, so polars can skip the rest."""

    def __init__(self, frame: pl.LazyFrame) -> None:
        self._frame = frame
        (self._stored,) = with_polars(_column_names, frame)
        super().__init__([name for name in self._stored if not STORED_INDEX.fullmatch(name)])

    def _selected(self, names: Sequence[str]) -> pl.LazyFrame:
        # By place, since a name such as ^a$ would be taken for a pattern.
        return self._frame.select(pl.nth([self._stored.index(name) for name in names] or 0))

    def _sample(self, names: Sequence[str]) -> Chunk:
        with _explained():
            return Chunk(*_batch(self._selected(names).head(SAMPLE_ROWS).collect(engine="streaming"), names))

    def _batches(self, names: Sequence[str]) -> Iterator[Work]:
        with _explained():
            query = self._selected(names)
            frames = iter(query.collect_batches(chunk_size=batch_rows(names) // 4))
            yield partial(_batch, next(frames, pl.DataFrame(schema=query.collect_schema())), names), None
            for frame in frames:
                yield partial(_batch, frame, names), None
