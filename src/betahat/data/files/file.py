"""What the readers of all formats have in common."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from betahat.data.columns import Column
from betahat.data.files.cells import Meaning, any_present, decimal_mark, infer
from betahat.data.files.header import Header
from betahat.data.files.options import FileOptions

SAMPLE_ROWS = 500
_BATCH_VALUES = 2**21
_LEAST_BATCH_ROWS = 4096
Batch = tuple[dict[str, Column], int]
"""Some columns, and their number of rows."""
Work = tuple[Callable[[], Batch], float | None]
"""What makes a batch, perhaps in another thread, and the share of the input that is then done."""


def batch_rows(names: Sequence[str]) -> int:
    """How many rows of these columns to read at a time."""
    return max(_LEAST_BATCH_ROWS, _BATCH_VALUES // max(len(names), 1))


@dataclass
class Expectations:
    """What the model says of the columns, and what has been decided of them. The files of one source share it."""

    options: FileOptions
    wanted: Sequence[str]
    """Columns that the header should hold."""
    strict: set[str] = field(default_factory=set)
    """Columns whose kind decides the model, so that a stray word must not turn them into factors."""
    meanings: dict[str, Meaning] = field(default_factory=dict)


class File(ABC):
    header: Header
    separator = ""

    def __init__(self, path: str, expectations: Expectations) -> None:
        self.path, self.label = path, os.path.basename(path)
        self.expectations, self.options = expectations, expectations.options
        self.expansion = 1.0
        """About how many bytes of table a byte of the file holds."""

    @abstractmethod
    def batches(self, names: Sequence[str]) -> Iterator[Work]:
        """At least one, even where there are no rows."""

    def sample(self, names: Sequence[str]) -> Batch:
        make, _ = next(self.batches(names))
        return make()

    def meaning(
        self, name: str, cells: Sequence[str], marks_elsewhere: Callable[[], set[str]], mark: str = ""
    ) -> Meaning:
        """The first file with values in a column decides its kind. Each has its own decimal `mark`."""
        decided = self.expectations.meanings
        meaning = decided.get(name) or infer(name, cells, self.options, name in self.expectations.strict)
        if any_present(cells, self.options):
            decided[name] = meaning
        return self.with_decimal_mark(meaning, cells, marks_elsewhere, mark)

    def with_decimal_mark(
        self, meaning: Meaning, cells: Sequence[str], marks_elsewhere: Callable[[], set[str]] = set, mark: str = ""
    ) -> Meaning:
        if meaning.kind != "number" or meaning.form:
            return meaning
        mark = self.options.decimal or mark or decimal_mark(meaning.name, cells, marks_elsewhere, self.separator)
        return Meaning(meaning.name, meaning.kind, mark, meaning.missing)
