"""What every source of rows offers, wherever its data lives, and `Table`, the source that any other can load into."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Chunk, Column, Level
from betahat.data.convert import is_instance, to_column
from betahat.errors import DataError, suggestion
from betahat.runtime.threads import add, fold

Result = TypeVar("Result")
CHUNK_ROWS = 32_000
_SAMPLE_ROWS = 256
STORED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")
"""The names under which pandas and Dask store an unnamed index. It labels the rows, and is no part of `y ~ .`."""


class Source(ABC):
    """Rows that can be read again and again, a chunk at a time."""

    names: Sequence[str]
    is_remote = False
    """Whether the rows live on other machines, from which only summaries should travel."""

    @abstractmethod
    def sample(self, names: Sequence[str]) -> Chunk:
        """Some rows, cheaply. They show each column's kind and typical size, and no result depends on which."""

    @abstractmethod
    def reduce(
        self,
        names: Sequence[str],
        task: Callable[[Chunk], Result],
        merge: Callable[[Result, Result], Result] = add,
        rows: int = CHUNK_ROWS,
    ) -> Result:
        """One pass: `task` of every chunk of about `rows` rows, merged in row order.

        Tasks run side by side, perhaps in other processes. Chunks need not agree on their levels.
        An empty source gives one empty chunk.
        """

    @abstractmethod
    def load(self, names: Sequence[str]) -> Table:
        """These columns in memory."""

    @abstractmethod
    def attach(self, name: str, values: Any) -> Source:
        """This source with one more column, given as an array with a value for each row."""

    def holds(self, name: str) -> bool:
        """Whether `name` is a column, attached ones included."""
        return name in self.names

    @property
    def paths(self) -> Sequence[str]:
        """The files that the rows come from."""
        return ()

    def expect(self, strict: Iterable[str] = (), text: Iterable[str] | Mapping[str, Sequence[Level]] = ()) -> None:  # noqa: B027
        """Tell the source what the model needs of its columns, before they are read.

        In a `strict` column of a file without types, a stray word among numbers is an error. The columns in `text` are
        factors of text; a mapping also gives the levels that each is known to have.
        """

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        """The rows in order, in this thread."""
        yield self.load(names).chunk(names)

    def numbered(self) -> Source:
        """This source with chunks whose `start` counts from its very first row."""
        return self

    def labels(self, used: Array) -> Any:
        """The pandas index of the rows marked in the boolean array `used`."""
        import pandas as pd

        index = pd.RangeIndex(len(used))
        return index if used.all() else index[used]

    def with_option(self, option: str, value: Any) -> tuple[Source, str]:
        """A per-row option, given as a column name or an array, as a source and the name it has there."""
        if not isinstance(value, str):
            name = f"<{option}>"
            return self.attach(name, value), name
        if not self.holds(value):
            raise DataError(f"{option}={value!r} is not a column of the data. {suggestion(value, self.names)}")
        return self, value


def per_row_options(given: Any) -> list[Any]:
    """One or several per-row options, each a column name or an array. A short list of distinct words is names."""
    if hasattr(given, "columns"):
        return [given[name] for name in given.columns]
    if isinstance(given, np.ndarray) and given.ndim == 2:
        return list(given.T)
    if not isinstance(given, (list, tuple)):
        return [given]
    names = len(given) <= 8 and all(isinstance(item, str) for item in given) and len(set(given)) == len(given)
    return list(given) if names or any(np.ndim(item) for item in given[:8]) else [given]


class Table(Source):
    """Columns in memory, each converted when it is first used."""

    def __init__(self, names: Sequence[str], size: int, index: Any = None) -> None:
        self.names = names
        self.size = size
        self.index = index
        self._columns: dict[str, Column] = {}

    @staticmethod
    def of(columns: Mapping[str, Column], size: int, index: Any = None) -> Table:
        """A table of columns that are converted already."""
        table = Table(list(columns), size, index)
        table._columns.update(columns)
        return table

    def _convert(self, name: str) -> Column:
        raise KeyError(name)

    def column(self, name: str) -> Column:
        column = self._columns.get(name)
        if column is None:
            if not self.holds(name):
                raise DataError(f"The data have no column {name!r}. {suggestion(name, self.names)}")
            column = self._columns[name] = self._convert(name)
        return column

    def chunk(self, names: Sequence[str]) -> Chunk:
        """All rows."""
        return Chunk({name: self.column(name) for name in names}, self.size, 0, self.index)

    def take(self, rows: Array) -> Table:
        """The rows at these positions, under their labels."""
        return _Subset(self, rows)

    def head(self, count: int) -> Table | None:
        """The first rows, where they can be had without converting the rest."""
        return None

    def sample(self, names: Sequence[str]) -> Chunk:
        step = self.size // _SAMPLE_ROWS
        if step < 2:
            return self.chunk(names)
        return Chunk({name: self.column(name)[::step] for name in names}, len(range(0, self.size, step)))

    def reduce(
        self,
        names: Sequence[str],
        task: Callable[[Chunk], Result],
        merge: Callable[[Result, Result], Result] = add,
        rows: int = CHUNK_ROWS,
    ) -> Result:
        return reduce_chunk(self.chunk(names), task, merge, rows)

    def load(self, names: Sequence[str]) -> Table:
        return self

    def attach(self, name: str, values: Any) -> Table:
        check_alignment(self.index, index_of(values), name)
        column = to_column(values, name)
        if len(column) != self.size:
            raise wrong_length(name, len(column), self.size)
        return self._with_columns({name: column})

    def _with_columns(self, columns: Mapping[str, Column]) -> Table:
        table = object.__new__(type(self))
        vars(table).update(vars(self), _columns={**self._columns, **columns})
        return table

    def joined(self, other: Table, names: Sequence[str]) -> Table:
        """This table with the other's columns beside its own, under the new `names`."""
        check_alignment(self.index, other.index, names[0] if names else "y")
        table = self._with_columns(dict(zip(names, map(other.column, other.names), strict=True)))
        table.names = [*self.names, *names]
        table.index = other.index if self.index is None else self.index
        return table

    def holds(self, name: str) -> bool:
        return name in self._columns or name in self.names

    def labels(self, used: Array) -> Any:
        if self.index is None:
            return super().labels(used)
        return self.index.view() if used.all() else self.index[used]


def reduce_chunk(
    whole: Chunk, task: Callable[[Chunk], Result], merge: Callable[[Result, Result], Result], rows: int
) -> Result:
    """`Source.reduce` for rows in memory."""
    if whole.size <= rows:
        return task(whole)
    # An even number of equal parts keeps the threads busy to the end.
    rows = -(-whole.size // (2 * -(-whole.size // (2 * rows))))
    return fold(lambda start: task(whole.slice(start, start + rows)), range(0, whole.size, rows), merge)


def wrong_length(name: str, count: int, rows: int) -> DataError:
    """The error for a per-row option that does not have one value for each row."""
    return DataError(
        f"{name.strip('<>')} has {count:,} values, and the data have {rows:,} rows. "
        "Give one value for each row of the data, incomplete rows included."
    )


def index_of(values: Any) -> Any:
    """The row labels of a pandas Series, and None for any other sequence."""
    return values.index if is_instance(values, "pandas", "Series") else None


def check_alignment(index: Any, other: Any, name: str) -> None:
    """Refuse a Series whose labels are the table's in another order: by label or by position is unclear."""
    if index is None or other is None or index.equals(other):
        return
    if len(index) == len(other) and index.isin(other).all():
        raise DataError(
            f"{name.strip('<>')} has the same row labels as the rest of the data, in another order. "
            "Match the rows by label with .loc[data.index], or by position with .to_numpy()."
        )


class _Subset(Table):
    def __init__(self, whole: Table, rows: Array) -> None:
        import pandas as pd

        super().__init__(whole.names, len(rows), pd.Index(rows) if whole.index is None else whole.index[rows])
        self._whole, self._rows = whole, rows

    def holds(self, name: str) -> bool:
        return name in self._columns or self._whole.holds(name)

    def _convert(self, name: str) -> Column:
        return self._whole.column(name)[self._rows]
