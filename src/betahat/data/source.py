"""What every source of rows offers, wherever its data lives."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Chunk
from betahat.errors import DataError, suggestion
from betahat.runtime.threads import add

if TYPE_CHECKING:
    from betahat.data.table import Table

Result = TypeVar("Result")
CHUNK_ROWS = 32_000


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

    def expect(self, strict: Iterable[str] = (), text: Iterable[str] = ()) -> None:  # noqa: B027
        """For files without types: a stray word among numbers is an error in `strict` columns; `text` is words."""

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
