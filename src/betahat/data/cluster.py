"""A Dask DataFrame as a source: each partition is reduced where it lives, and the summaries merge as a tree."""

from __future__ import annotations

import copy
import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import dask
import numpy as np
import pandas as pd

from betahat.arrays import Array
from betahat.data.columns import Categories, Chunk, Column
from betahat.data.source import CHUNK_ROWS, Result, Source
from betahat.data.streamed import Attaching, check_fits_in_memory
from betahat.data.table import PandasTable, reduce_chunk
from betahat.data.threads import add, single_blas_thread, single_worker

_BRANCHING = 8
_UNKNOWN = "__UNKNOWN_CATEGORIES__"


class _WithoutSources(cloudpickle.Pickler):  # type: ignore[misc]
    """Tasks are closures that may reach their own source. It stays behind, or the whole frame would travel with them."""

    def reducer_override(self, value: Any) -> Any:
        return (type(None), ()) if isinstance(value, Source) else super().reducer_override(value)


def _chunk(frame: Any, names: Sequence[str], unordered: Sequence[str]) -> Chunk:
    chunk = PandasTable(frame).chunk(names)
    for name in unordered:
        if isinstance(column := chunk.columns.get(name), Categories):
            column.declared = False
    return chunk


def _reduce_partition(frame: Any, job: bytes, start: int, attached: dict[str, Column]) -> Any:
    names, unordered, task, merge, rows = pickle.loads(job)
    chunk = _chunk(frame, names, unordered)
    chunk = Chunk(chunk.columns | attached, chunk.size, start, _Labels(frame.index, start), start)
    # Dask runs the partitions side by side already.
    with single_blas_thread(), single_worker():
        return reduce_chunk(chunk, task, merge, rows)


def _merge_all(job: bytes, total: Any, *rest: Any) -> Any:
    merge = pickle.loads(job)[3]
    for part in rest:
        total = merge(total, part)
    return total


class _Labels:
    def __init__(self, index: Any, start: int) -> None:
        self.index, self.start = index, start

    def __getitem__(self, position: int) -> Any:
        return self.index[position - self.start]


def _first_rows(frame: Any) -> Any:
    return frame.iloc[:: max(1, len(frame) // 64)].copy()


class DaskSource(Attaching):
    is_remote = True

    def __init__(self, frame: Any) -> None:
        self._labels = {str(name): name for name in frame.columns}
        super().__init__(list(self._labels))
        self._frame = frame
        self._starts: list[int] | None = None
        self._partitions: dict[tuple[str, ...], list[Any]] = {}
        # Categories that Dask has not unified come in whatever order each partition met them.
        self._unordered = [
            str(name)
            for name, dtype in frame.dtypes.items()
            if isinstance(dtype, pd.CategoricalDtype) and _UNKNOWN in dtype.categories
        ]

    def _parts(self, names: Sequence[str]) -> list[Any]:
        """The same columns always give the same partitions, which a later pass's checksum relies on."""
        key = tuple(names)
        if key not in self._partitions:
            chosen = self._frame[[self._labels[name] for name in names or self.names[:1]]]
            self._partitions[key] = _projected(chosen, self._frame.npartitions)
        return self._partitions[key]

    def numbered(self) -> DaskSource:
        if self._starts is not None:
            return self
        source = copy.copy(self)
        source._starts = np.cumsum([0, *dask.compute(*map(dask.delayed(len), self._parts(())))]).tolist()
        return source

    def attach(self, name: str, values: Any) -> Source:
        source = Attaching.attach(self.numbered(), name, values)
        assert isinstance(source, DaskSource) and source._starts is not None
        source._check_lengths(source._starts[-1])
        return source

    def sample(self, names: Sequence[str]) -> Chunk:
        own = self._own(names)
        for part in self._parts(own):
            if len(frame := dask.delayed(_first_rows)(part).compute()):
                break
        chunk = _chunk(frame, own, self._unordered)
        for name in own:
            if self._frame.dtypes[self._labels[name]] == object and frame[self._labels[name]].isna().all():  # noqa: E721
                chunk.columns[name] = Categories(np.full(chunk.size, -1), [])
        return chunk

    def reduce(
        self,
        names: Sequence[str],
        task: Callable[[Chunk], Result],
        merge: Callable[[Result, Result], Result] = add,
        rows: int = CHUNK_ROWS,
    ) -> Result:
        own, buffer = self._own(names), io.BytesIO()
        _WithoutSources(buffer).dump((own, self._unordered, task, merge, rows))
        job, parts, level = dask.delayed(buffer.getvalue(), traverse=False), self._parts(own), []
        starts = self._starts or [0] * (len(parts) + 1)
        for part, start, stop in zip(parts, starts, starts[1:], strict=False):
            attached = {name: self._attached[name][start:stop] for name in names if name in self._attached}
            level.append(
                dask.delayed(_reduce_partition)(
                    part, job, start, dask.delayed(attached, traverse=False) if attached else {}
                )
            )
        while len(level) > 1:
            level = [
                dask.delayed(_merge_all)(job, *level[i : i + _BRANCHING]) for i in range(0, len(level), _BRANCHING)
            ]
        result: Result = level[0].compute(optimize_graph=False)
        return result

    def gather(self, names: Sequence[str]) -> Chunk:
        own, starts = self._own(names), self.numbered()._starts
        check_fits_in_memory(starts[-1] if starts else 0, len(names))
        chunk = _chunk(self._frame[[self._labels[name] for name in own]].compute(), own, self._unordered)
        return Chunk(
            chunk.columns | {name: self._attached[name] for name in names if name in self._attached},
            chunk.size,
            0,
            chunk.index,
        )

    def labels(self, used: Array) -> Any:
        return self._frame.index.compute()[used]


def _projected(chosen: Any, count: int) -> list[Any]:
    """Optimising reads only the columns used, but may also fuse small partitions, differently for different columns."""
    with dask.config.set({"optimization.tune.active": False}):
        parts: list[Any] = chosen.to_delayed()
    return parts if len(parts) == count else chosen.to_delayed(optimize_graph=False)
