"""Sources that are wholly in memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from betahat.arrays import Array
from betahat.data.columns import Chunk, Column
from betahat.data.convert import from_pandas, from_polars, is_instance, of_index, to_column
from betahat.data.source import CHUNK_ROWS, Result, Source
from betahat.errors import DataError, suggestion
from betahat.runtime.threads import add, fold

SAMPLE_ROWS = 256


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
        step = self.size // SAMPLE_ROWS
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
        check_alignment(self.index, _index_of(values), name)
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
    return DataError(
        f"{name.strip('<>')} has {count:,} values, and the data have {rows:,} rows. "
        "Give one value for each row of the data, incomplete rows included."
    )


def _index_of(values: Any) -> Any:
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


class PandasTable(Table):
    def __init__(self, frame: Any) -> None:
        # Copy-on-write then keeps later edits of the user's frame away from this one.
        self._frame = frame.copy(deep=False)
        names, self._places = of_index(frame.columns, _names_and_places)
        super().__init__(names, len(index := frame.index), index)

    def head(self, count: int) -> Table:
        return PandasTable(self._frame.iloc[:count])

    def holds(self, name: str) -> bool:
        return name in self._places or name in self._columns

    def _convert(self, name: str) -> Column:
        if self._places[name] < 0:
            raise DataError(f"The data have several columns named {name!r}. Rename or drop all but one.")
        # Ten times faster than building a Series, which matters for small fits.
        return from_pandas(self._frame._get_column_array(self._places[name]), name)


def _names_and_places(columns: Any) -> tuple[tuple[str, ...], dict[str, int]]:
    """A name that occurs twice has the place -1."""
    names, places = tuple(map(str, columns.tolist())), dict[str, int]()
    for place, name in enumerate(names):
        places[name] = -1 if name in places else place
    return names, places


class PolarsTable(Table):
    def __init__(self, frame: Any) -> None:
        self._frame = frame.clone()
        super().__init__(frame.columns, frame.height)

    def head(self, count: int) -> Table:
        return PolarsTable(self._frame.head(count))

    def _convert(self, name: str) -> Column:
        return from_polars(self._frame.get_column(name), name)


class MappingTable(Table):
    def __init__(self, columns: Mapping[Any, Any]) -> None:
        self._given = {str(name): _held(values) for name, values in columns.items()}
        sizes = {}
        index = None
        for name, values in self._given.items():
            if isinstance(values, str) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0:
                raise DataError(f"{name!r} is a single value. Give a list or array, such as [{values!r}].")
            sizes[len(values)] = name
            if (own := _index_of(values)) is not None:
                check_alignment(index, own, name)
                index = own if index is None else index
        if len(sizes) > 1:
            lengths = " and ".join(f"{name!r} has {size:,} values" for size, name in sizes.items())
            raise DataError(f"The columns differ in length: {lengths}. Give each one value for every row.")
        super().__init__(list(self._given), next(iter(sizes), 0), index)

    def head(self, count: int) -> Table:
        return MappingTable({name: getattr(v, "iloc", v)[:count] for name, v in self._given.items()})

    def _convert(self, name: str) -> Column:
        return to_column(self._given[name], name)


def _held(values: Any) -> Any:
    """Arrays are watched by checksum; a Series or a list would let an edit change a column not yet read."""
    if isinstance(values, list):
        return values.copy()
    return values.copy(deep=False) if is_instance(values, "pandas", "Series") else values
