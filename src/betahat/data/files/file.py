"""What the readers of all formats have in common."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from betahat.data.columns import Column
from betahat.data.files.cells import Meaning, infer
from betahat.data.files.header import Header
from betahat.data.files.options import FileOptions
from betahat.errors import DataError

Batch = tuple[dict[str, Column], int]
"""Some columns, and their number of rows."""
Work = tuple[Callable[[], Batch], float | None]
"""What makes a batch, perhaps in another thread, and the share of the input that is then done."""


@dataclass
class Expectations:
    """What the model says of the columns, and what has been decided of them. The files of one source share it."""

    options: FileOptions
    strict: set[str] = field(default_factory=set)
    """Columns whose kind decides the model, so that a stray word must not turn them into factors."""
    meanings: dict[str, Meaning] = field(default_factory=dict)

    def meaning(
        self, name: str, cells: Callable[[], Sequence[str]], others: Callable[[], Iterable[str]], separator: str
    ) -> Meaning:
        if name not in self.meanings:
            self.meanings[name] = infer(name, cells(), others, separator, self.options, name not in self.strict)
        return self.meanings[name]


class File(ABC):
    header: Header

    def __init__(self, path: str, expectations: Expectations) -> None:
        self.path, self.expectations, self.options = os.path.abspath(path), expectations, expectations.options
        self.label = os.path.basename(path)
        self.stamp = self._stamp()
        self.size = self.stamp[0]
        """About how many bytes its table takes."""

    def _stamp(self) -> tuple[int, int]:
        status = os.stat(self.path)
        return status.st_size, status.st_mtime_ns

    def check_unchanged(self, needed: bool = True) -> None:
        """A file that is gone matters only if it is `needed`."""
        try:
            changed = self._stamp() != self.stamp
        except OSError:
            changed = needed
        if changed:
            raise DataError(
                f"{self.label} has changed or gone since it was first read. Fit the model again, on a file that stays as it is."
            )

    @abstractmethod
    def batches(self, names: Sequence[str]) -> Iterator[Work]: ...

    def sample(self, names: Sequence[str]) -> Batch:
        return next(self.batches(names))[0]()
