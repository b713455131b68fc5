"""Sources that are read in batches, so that memory does not grow with the rows."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from betahat.data.columns import Categories, Chunk, Column, is_missing, join_columns
from betahat.data.convert import to_column
from betahat.data.source import CHUNK_ROWS, Result, Source, Table, reduce_chunk, wrong_length
from betahat.errors import DataError
from betahat.runtime.forks import with_polars
from betahat.runtime.memory import require_memory
from betahat.runtime.progress import progress
from betahat.runtime.threads import add, single_worker

SAMPLE_ROWS = 500
_BATCH_VALUES = 2**21
_LEAST_BATCH_ROWS = 4096
_READ_AHEAD = 3
_WORKING_COPIES = 4

Batch = tuple[dict[str, Column], int]
"""Some columns, and their number of rows."""
Work = tuple[Callable[[], Batch], float | None]
"""A function that makes a batch, perhaps in another thread, and the share of the input that is then done."""


def batch_rows(names: Sequence[str]) -> int:
    """How many rows of these columns to read at a time."""
    return max(_LEAST_BATCH_ROWS, _BATCH_VALUES // max(len(names), 1))


class Attaching(Source):
    """A source whose rows are elsewhere, with per-row options given as arrays beside it."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._attached: dict[str, Column] = {}

    def attach(self, name: str, values: Any) -> Source:
        source = copy.copy(self)
        source._attached = {**self._attached, name: to_column(values, name)}
        return source

    def holds(self, name: str) -> bool:
        return name in self._attached or name in self.names

    def _own(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name not in self._attached]

    def _check_lengths(self, count: int) -> None:
        for name, column in self._attached.items():
            if len(column) != count:
                raise wrong_length(name, len(column), count)

    def check_unchanged(self) -> None:
        """Raise if the rows are known to have changed."""

    def load(self, names: Sequence[str]) -> Table:
        table = LoadedTable(self)
        table.chunk(names)
        return table

    @abstractmethod
    def gather(self, names: Sequence[str]) -> Chunk:
        """All rows of these columns."""


class Streamed(Attaching):
    """A source that is read anew for each pass, with the next batches parsed while one is being used."""

    description = "Reading"

    @abstractmethod
    def _batches(self, names: Sequence[str]) -> Iterator[Work]: ...

    @abstractmethod
    def _sample(self, names: Sequence[str]) -> Chunk: ...

    def _samples(self, names: Sequence[str]) -> Iterator[Chunk]:
        yield self._sample(names)

    def sample(self, names: Sequence[str]) -> Chunk:
        (chunk,) = with_polars(self._samples, self._own(names))
        return chunk

    def _made_batches(self, names: Sequence[str]) -> Iterator[tuple[Batch, float | None]]:
        return _ahead(self._batches(names))

    def _read(self, names: Sequence[str]) -> Iterator[tuple[Chunk, float | None]]:
        start = 0
        is_factor: dict[str, bool] = {}
        with progress(self.description) as report:
            for (columns, size), share in with_polars(self._made_batches, self._own(names)):
                if len(self.paths) > 1:
                    _check_kinds(columns, is_factor, start)
                given = {name: self._attached[name][start : start + size] for name in names if name in self._attached}
                # An array that is too short is reported at the end, when the number of rows is known.
                if size and all(len(column) == size for column in given.values()):
                    yield Chunk(columns | given, size, start), share
                start += size
                report(share, f"{start:,} rows")
        self._check_lengths(start)
        if not start:
            yield Chunk(columns | given, 0), share

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        return (chunk for chunk, _ in self._read(names))

    def reduce(
        self,
        names: Sequence[str],
        task: Callable[[Chunk], Result],
        merge: Callable[[Result, Result], Result] = add,
        rows: int = CHUNK_ROWS,
    ) -> Result:
        # The other cores are busy parsing the next batches.
        with single_worker():
            results = (reduce_chunk(chunk, task, merge, rows) for chunk in self.chunks(names))
            total = next(results)
            for result in results:
                total = merge(total, result)
        return total

    def gather(self, names: Sequence[str]) -> Chunk:
        parts, count = [], 0
        for chunk, share in self._read(names):
            count += chunk.size
            check_fits_in_memory(count / (share or 1), len(names))
            parts.append(chunk.columns)
        return Chunk({name: join_columns([part.pop(name) for part in parts]) for name in names}, count)


def _check_kinds(columns: dict[str, Column], is_factor: dict[str, bool], start: int) -> None:
    """Typed files of one source may disagree on a column. `is_factor` holds what earlier batches have shown."""
    for name, column in columns.items():
        kind = isinstance(column, Categories)
        if is_factor.get(name) != kind and not is_missing(column).all() and is_factor.setdefault(name, kind) != kind:
            raise DataError(
                f"{name!r} holds numbers in some files and text in others, from row {start} on. "
                "Give it one type in all of them."
            )


def _ahead(work: Iterable[Work]) -> Iterator[tuple[Batch, float | None]]:
    """The batches in order, with the next few being made in other threads."""
    work = iter(work)
    make, share = next(work)
    if share == 1:
        yield make(), share
        yield from ((make(), share) for make, share in work)
        return
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(_READ_AHEAD) as pool:
        pending = deque([(pool.submit(make), share)])
        for make, share in work:
            pending.append((pool.submit(make), share))
            if len(pending) > _READ_AHEAD:
                future, done = pending.popleft()
                yield future.result(), done
        yield from ((future.result(), done) for future, done in pending)


def check_fits_in_memory(rows: float, columns: int) -> None:
    """Refuse to load a table that could not be worked on in this machine's memory."""
    require_memory(
        rows * columns * _WORKING_COPIES,
        f"Working on all rows at once, about {rows:,.0f} rows of {columns} columns,",
        remedy="Use a sample of the rows, or a model that streams: lm() or glm().",
    )


class LoadedTable(Table):
    """The columns of another source, each fetched when it is first needed and then kept.

    Those that are `wanted` come along with the first, to spare a pass.
    """

    def __init__(self, origin: Attaching, wanted: Sequence[str] = ()) -> None:
        self._wanted = [name for name in wanted if origin.holds(name)]
        self.names, self.origin, self.index, self._columns = origin.names, origin, None, {}
        self._size: int | None = None

    @property
    def size(self) -> int:  # type: ignore[override]
        return self.chunk(()).size if self._size is None else self._size

    @property
    def paths(self) -> Sequence[str]:
        return self.origin.paths

    def holds(self, name: str) -> bool:
        return name in self._columns or self.origin.holds(name)

    def expect(self, strict: Iterable[str] = (), text: Iterable[str] = ()) -> None:
        self.origin.expect(strict, text)

    def _convert(self, name: str) -> Column:
        return self.chunk([name]).columns[name]

    def chunk(self, names: Sequence[str]) -> Chunk:
        if self._size is not None:
            self.origin.check_unchanged()
        if (new := [name for name in names if name not in self._columns]) or self._size is None:
            found = self.origin.gather(list(dict.fromkeys([*new, *self._wanted])) if new else [])
            if self._size not in (None, found.size):
                raise DataError("The data have changed since they were first read. Fit the model again.")
            self._columns.update(found.columns)
            self._size, self.index = found.size, found.index
            self._wanted = [name for name in self._wanted if name not in self._columns]
        return Chunk({name: self._columns[name] for name in names}, self._size, 0, self.index)

    def sample(self, names: Sequence[str]) -> Chunk:
        self.chunk(names)
        return super().sample(names)

    def load(self, names: Sequence[str]) -> Table:
        self.chunk(names)
        return self
