"""The tables of pandas, polars and Arrow, and dicts of arrays, as sources in memory."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from betahat.data.columns import Column, Dates
from betahat.data.convert import from_arrow, from_pandas, from_polars, is_instance, to_column
from betahat.data.source import STORED_INDEX, Table, check_alignment, index_of, reduce_chunk
from betahat.errors import DataError

__all__ = ["ArrowTable", "MappingTable", "PandasTable", "PolarsTable", "Table", "reduce_chunk"]

_CELLS_COPIED_AT_ONCE = 2**21


class _ConvertedTable(Table):
    """A table of the user's, in which dates can also name the levels of a factor."""

    def _given(self, name: str) -> Any:
        raise NotImplementedError

    def _convert(self, name: str) -> Column:
        return to_column(self._given(name), name)

    def expect(self, strict: Iterable[str] = (), text: Iterable[str] = ()) -> None:
        # A factor of periods or timestamps was fitted under their text, so new ones are read in that way too.
        for name in text:
            if name in self.names and isinstance(self.column(name), Dates):
                import pandas as pd

                self._columns[name] = from_pandas(pd.Categorical(self._given(name)), name)


class PandasTable(_ConvertedTable):
    """A snapshot of a DataFrame: unless it `is_private`, later edits of the frame must not reach the fit.

    From pandas 3 on, copy-on-write sees to that. Before, a small frame is copied, and a large one's columns as they
    are first used.
    """

    def __init__(self, frame: Any, is_private: bool = False) -> None:
        import pandas as pd

        is_shared = (
            not is_private and pd.__version__.startswith("2.") and pd.get_option("mode.copy_on_write") is not True
        )
        self._copies_columns = is_shared and frame.size > _CELLS_COPIED_AT_ONCE
        self._frame = frame.copy(deep=is_shared and not self._copies_columns)
        self._labels = frame.columns.tolist()
        names, self._places = _names_and_places(self._labels)
        super().__init__(names, len(index := frame.index), index)

    def head(self, count: int) -> Table:
        return PandasTable(self._frame.iloc[:count], is_private=True)

    def holds(self, name: str) -> bool:
        return name in self._places or name in self._columns

    def _given(self, name: str) -> Any:
        if self._places[name] < 0:
            raise _repeated_name(name)
        place, are_unique = self._places[name], len(self._places) == len(self._labels)
        values = self._frame[self._labels[place]] if are_unique else self._frame.iloc[:, place]
        return values.copy() if self._copies_columns else values


def _names_and_places(labels: list[Any]) -> tuple[tuple[str, ...], dict[str, int]]:
    """A name that occurs twice has the place -1."""
    names, places = tuple(map(str, labels)), dict[str, int]()
    for place, name in enumerate(names):
        places[name] = -1 if name in places else place
    return names, places


class PolarsTable(Table):
    """A snapshot of a polars DataFrame."""

    def __init__(self, frame: Any) -> None:
        self._frame = frame.clone()
        super().__init__([name for name in frame.columns if not STORED_INDEX.fullmatch(name)], frame.height)

    def head(self, count: int) -> Table:
        return PolarsTable(self._frame.head(count))

    def _convert(self, name: str) -> Column:
        return from_polars(self._frame.get_column(name), name)


class ArrowTable(Table):
    """A pyarrow Table or RecordBatch. An index that pandas stored in it is a column only where it is `wanted`."""

    def __init__(self, table: Any, wanted: Sequence[str] = ()) -> None:
        self._table = table
        index = (table.schema.pandas_metadata or {}).get("index_columns", [])
        super().__init__([name for name in table.column_names if name in wanted or name not in index], table.num_rows)

    def head(self, count: int) -> Table:
        return ArrowTable(self._table.slice(0, count), self.names)

    def holds(self, name: str) -> bool:
        return name in self._columns or name in self._table.column_names

    def _convert(self, name: str) -> Column:
        if self._table.column_names.count(name) > 1:
            raise _repeated_name(name)
        keeps_order = not {b"pandas", b"r"}.isdisjoint(self._table.schema.metadata or ())
        return from_arrow(self._table.column(name), name, keeps_order)


def _repeated_name(name: str) -> DataError:
    return DataError(f"The data have several columns named {name!r}. Rename or drop all but one.")


class MappingTable(_ConvertedTable):
    """A dict of equally long columns, each of any library's type."""

    def __init__(self, columns: Mapping[Any, Any]) -> None:
        self._values = {str(name): _held(values) for name, values in columns.items()}
        sizes = {}
        index = None
        for name, values in self._values.items():
            if isinstance(values, str) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0:
                raise DataError(f"{name!r} is a single value. Give a list or array, such as [{values!r}].")
            sizes[len(values)] = name
            if (own := index_of(values)) is not None:
                check_alignment(index, own, name)
                index = own if index is None else index
        if len(sizes) > 1:
            lengths = " and ".join(f"{name!r} has {size:,} values" for size, name in sizes.items())
            raise DataError(f"The columns differ in length: {lengths}. Give each one value for every row.")
        super().__init__(list(self._values), next(iter(sizes), 0), index)

    def head(self, count: int) -> Table:
        return MappingTable({name: getattr(v, "iloc", v)[:count] for name, v in self._values.items()})

    def _given(self, name: str) -> Any:
        return self._values[name]


def _held(values: Any) -> Any:
    """Arrays are watched by checksum; a Series or a list would let an edit change a column not yet read."""
    if isinstance(values, list):
        return values.copy()
    return values.copy(deep=False) if is_instance(values, "pandas", "Series") else values
