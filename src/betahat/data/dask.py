"""A Dask DataFrame as a source: each partition is reduced where it lives, and the summaries merge as a tree."""

from __future__ import annotations

import copy
import io
import pickle
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from itertools import accumulate, pairwise
from typing import Any

import cloudpickle
import dask
import numpy as np
import pandas as pd
from dask.base import get_scheduler
from dask.optimization import cull
from dask.task_spec import Task, TaskRef

from betahat.arrays import Array
from betahat.data.columns import Categories, Chunk, Column, is_missing, join_columns
from betahat.data.convert import to_column
from betahat.data.source import CHUNK_ROWS, Result, Source
from betahat.data.streaming import Attaching, check_fits_in_memory
from betahat.data.table import PandasTable, reduce_chunk
from betahat.runtime.threads import add, single_worker

_BRANCHING = 8
_SAMPLE_ROWS = 64
_RESERVED_BYTES = 2**24
_PIECE_BYTES = 120_000
"""Just under the size from which glibc maps memory apart from its heap."""


class _WithoutSources(cloudpickle.Pickler):  # type: ignore[misc]
    """Tasks are closures that may reach their own source. It stays behind, or the frame would travel with them."""

    def reducer_override(self, value: Any) -> Any:
        return (type(None), ()) if isinstance(value, Source) else super().reducer_override(value)


@dataclass(frozen=True)
class _Job:
    """One pass, as the workers need to know it."""

    names: Sequence[str]
    task: Callable[[Chunk], Any]
    merge: Callable[[Any, Any], Any]
    rows: int

    def packed(self) -> bytes:
        buffer = io.BytesIO()
        _WithoutSources(buffer).dump(self)
        return buffer.getvalue()


@dataclass(frozen=True)
class _Labels:
    """A partition's row labels, by position in the whole frame."""

    index: Any
    start: int

    def __getitem__(self, position: int) -> Any:
        return self.index[position - self.start]


@contextmanager
def _reusing_memory() -> Iterator[None]:
    """Spare a pass its page faults, which otherwise double its time.

    Dask has glibc hand freed memory straight back to the system, so each block's temporaries are paged in anew.
    Free memory below a piece that is still in use stays with the process, and serves them all.
    """
    pieces = [np.empty(_PIECE_BYTES, np.uint8) for _ in range(_RESERVED_BYTES // _PIECE_BYTES)]
    del pieces[:-1]
    yield


def _reduce_partition(packed: bytes, start: int, attached: dict[str, Column], frame: Any) -> Any:
    job: _Job = pickle.loads(packed)
    columns = PandasTable(frame, is_private=True).chunk(job.names).columns | attached
    chunk = Chunk(columns, len(frame), start, _Labels(frame.index, start), origin=start)
    # Dask runs the partitions side by side already.
    with single_worker(), _reusing_memory():
        return reduce_chunk(chunk, job.task, job.merge, job.rows)


def _merge_all(packed: bytes, *parts: Any) -> Any:
    return reduce(pickle.loads(packed).merge, parts)


def _some_rows(frame: Any) -> Any:
    return frame.iloc[:: max(1, len(frame) // _SAMPLE_ROWS)].copy()


class _Partitions:
    """The graph that makes some columns' partitions, built once for all passes."""

    def __init__(self, chosen: Any) -> None:
        # Optimising reads only the columns used, but may also fuse small partitions, differently for other columns.
        with dask.config.set({"optimization.tune.active": False}):
            parts = chosen.to_delayed()
        if len(parts) != chosen.npartitions:
            parts = chosen.to_delayed(optimize_graph=False)
        self._graph, self._keys, self._frame = dict(parts[0].dask), [part.key for part in parts], chosen

    def __len__(self) -> int:
        return len(self._keys)

    def run(self, functions: dict[int, Callable[[Any], Any]], merge: Callable[..., Any]) -> Any:
        """Each function of its partition, merged as a tree."""
        name, graph = f"betahat-{uuid.uuid4().hex}", dict(self._graph)

        def add_task(function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
            key = (name, len(graph))
            graph[key] = Task(key, function, *map(TaskRef, inputs))
            return key

        level = [add_task(function, [self._keys[place]]) for place, function in functions.items()]
        while len(level) > 1:
            level = [add_task(merge, level[first : first + _BRANCHING]) for first in range(0, len(level), _BRANCHING)]
        needed, _ = cull(graph, level)
        return get_scheduler(collections=[self._frame])(needed, level)[0]


def _lengths(frame: Any) -> list[int]:
    return [len(frame)]


def _listed(frame: Any) -> list[Any]:
    return [frame]


def _joined(*parts: list[Any]) -> list[Any]:
    return [item for part in parts for item in part]


class DaskSource(Attaching):
    """Each pass is one graph, which runs on the scheduler that the user has chosen."""

    is_remote = True

    def __init__(self, frame: Any) -> None:
        self._frame, self._labels = frame, {str(name): name for name in frame.columns}
        super().__init__(list(self._labels))
        self._types = dict(zip(map(str, frame.columns), frame.dtypes, strict=True))
        self._starts: list[int] | None = None
        self._graphs: dict[tuple[str, ...], _Partitions] = {}

    def _chosen(self, names: Sequence[str]) -> Any:
        return self._frame[[self._labels[name] for name in names or self.names[:1]]]

    def _partitions(self, names: Sequence[str]) -> _Partitions:
        key = tuple(sorted(names))
        if key not in self._graphs:
            self._graphs[key] = _Partitions(self._chosen([name for name in self.names if name in key]))
        return self._graphs[key]

    def _count_rows(self) -> list[int]:
        """Where each partition starts, and at last the number of rows."""
        if self._starts is not None:
            return self._starts
        partitions = self._partitions(())
        return [0, *accumulate(partitions.run(dict.fromkeys(range(len(partitions)), _lengths), _joined))]

    def numbered(self) -> DaskSource:
        source = copy.copy(self)
        source._starts = self._count_rows()
        return source

    def attach(self, name: str, values: Any) -> Source:
        source = self.numbered()
        source._attached = {**self._attached, name: to_column(values, name)}
        source._check_lengths(source._count_rows()[-1])
        return source

    def sample(self, names: Sequence[str]) -> Chunk:
        own = self._own(names)
        partitions = self._partitions(own)
        for place in range(len(partitions)):
            if len(frame := partitions.run({place: _some_rows}, _joined)):
                break
        chunk = PandasTable(frame, is_private=True).chunk(own)
        for name in own:
            # Objects that are all missing here are most likely text further on.
            if pd.api.types.is_object_dtype(self._types[name]) and is_missing(chunk.columns[name]).all():
                chunk.columns[name] = Categories(np.full(chunk.size, -1), [])
        return chunk

    def reduce(
        self,
        names: Sequence[str],
        task: Callable[[Chunk], Result],
        merge: Callable[[Result, Result], Result] = add,
        rows: int = CHUNK_ROWS,
    ) -> Result:
        own = self._own(names)
        partitions, job = self._partitions(own), _Job(own, task, merge, rows).packed()
        functions: dict[int, Callable[[Any], Any]] = {}
        for place, (start, stop) in enumerate(pairwise(self._starts or [0] * (len(partitions) + 1))):
            attached = {name: column[start:stop] for name, column in self._attached.items() if name in names}
            functions[place] = partial(_reduce_partition, job, start, attached)
        result: Result = partitions.run(functions, partial(_merge_all, job))
        return result

    def gather(self, names: Sequence[str]) -> Chunk:
        own = self._own(names)
        check_fits_in_memory(self._count_rows()[-1], len(names))
        # Each partition is converted alone: Dask would join differing categories in the order in which it met them.
        partitions = self._partitions(own)
        frames = partitions.run(dict.fromkeys(range(len(partitions)), _listed), _joined)
        tables = [PandasTable(frame, is_private=True) for frame in frames if len(frame)] or [PandasTable(frames[0])]
        index = tables[0].index.append([table.index for table in tables[1:]])
        columns = {name: join_columns([table.column(name) for table in tables]) for name in own}
        chunk = Chunk(columns, len(index), 0, index)
        chunk.columns.update({name: column for name, column in self._attached.items() if name in names})
        return chunk

    def labels(self, used: Array) -> Any:
        return self._frame.index.compute()[used]
