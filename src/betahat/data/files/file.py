"""What the readers of all formats have in common."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain

from betahat.data.columns import Level
from betahat.data.files.cells import Meaning, are_plain_fractions, decimal_mark, infer_kind, present, shown_marks
from betahat.data.files.dates import date_formats, narrowed
from betahat.data.files.header import Header, extra_header_rows
from betahat.data.files.options import FileOptions, option
from betahat.data.files.spellings import MISSING_WORDS, NEARLY_A_NUMBER
from betahat.data.streaming import SAMPLE_ROWS, Batch, Work
from betahat.errors import DataError, warn

_FEW_ROWS = 30


@dataclass
class Shared:
    """What the model says of the columns, and what has been decided of them. The files of one source share it."""

    options: FileOptions
    wanted: Sequence[str]
    """Columns that the header should hold."""
    files: Callable[[], Iterator[File]]
    strict: set[str] = field(default_factory=set)
    """Columns whose kind decides the model, so that a stray word must not turn them into factors."""
    levels: dict[str, Sequence[Level]] = field(default_factory=dict)
    """Columns that are text, with the levels that they are known to have."""
    kinds: dict[str, str] = field(default_factory=dict)
    """The first file with values in a column decides its kind."""
    date_formats: dict[str, str] = field(default_factory=dict)
    """A file whose own dates do not show the order of day and month follows the others."""


class File(ABC):
    """One open file, whose header has been found. Each format has a subclass."""

    header: Header
    facts: dict[str, str]
    """What was found out about the file, for the user to check."""

    def __init__(self, path: str, shared: Shared) -> None:
        self.path, self.label = path, os.path.basename(path)
        self.shared, self.options = shared, shared.options
        self.expansion = 1.0
        """About how many bytes of table a byte of the file holds."""

    @abstractmethod
    def batches(self, names: Sequence[str]) -> Iterator[Work]:
        """These columns, a batch at a time. There is at least one batch, even where there are no rows."""

    def sample(self, names: Sequence[str]) -> Batch:
        """The first rows."""
        make, _ = next(self.batches(names))
        return make()

    def spelling(self, name: str) -> str:
        """How a column's values are written, where that was a decision."""
        return ""


class TextualFile(File):
    """A file that does not declare its columns' kinds, so they are inferred from the cells."""

    separator = ""

    def __init__(self, path: str, shared: Shared) -> None:
        super().__init__(path, shared)
        self._meanings: dict[str, Meaning] = {}

    @abstractmethod
    def first_cells(self, place: int, count: int = SAMPLE_ROWS) -> list[str]:
        """About `count` cells of the column at this place."""

    @abstractmethod
    def all_cells(self, place: int) -> Iterator[list[str]]:
        """Its distinct text cells, a block at a time."""

    def first_text(self, place: int, count: int = SAMPLE_ROWS) -> list[str]:
        """Those of its first cells that are stored as text."""
        return self.first_cells(place, count)

    def count_header_rows(self, below: Iterable[Sequence[str]]) -> int:
        """The number of rows that the header takes, given the rows `below` its first."""
        return self.options.header_rows or 1 + extra_header_rows(below)

    def spelling(self, name: str) -> str:
        meaning = self.meaning(name)
        return {"date": meaning.form, "time": "time", "number": "decimal comma" * (meaning.form == ",")}.get(
            meaning.kind, ""
        )

    def meaning(self, name: str) -> Meaning:
        """How to read a column. Each file has its own decimal mark and date format."""
        options, missing = self.options, self.options.missing_in(name)
        if name in options.text or name in self.shared.levels:
            usual = {""} if name in options.text else MISSING_WORDS.difference(self.shared.levels[name])
            return Meaning(name, "text", missing=missing | usual)
        if name not in self._meanings:
            self._meanings[name] = self._infer(Meaning(name, "", "", missing, self.separator, options.first_year))
        return self._meanings[name]

    def _infer(self, blank: Meaning) -> Meaning:
        name, options, place = blank.name, self.options, self.header.place(blank.name)
        is_open = not (options.date_format or options.decimal) and self.shared.kinds.get(name, "number") == "number"
        if is_open and name in self.shared.strict and are_plain_fractions(self.first_text(place, _FEW_ROWS)):
            self.shared.kinds[name] = "number"
            return replace(blank, kind="number", form=".")
        first, later = self.first_cells(place), (present(cells, blank.missing) for cells in self.all_cells(place))
        values = written = present(first, blank.missing)
        if not values:
            values = written = next(filter(None, later), [])
        elif (text := self.first_text(place)) != first:
            written = present(text, blank.missing)
        if values and name not in self.shared.kinds:
            self.shared.kinds[name] = infer_kind(values[:SAMPLE_ROWS], options.date_format, name in self.shared.strict)
        kind = self.shared.kinds.get(name) or ("number" if MISSING_WORDS.issuperset(map(str.strip, first)) else "text")
        if kind == "number":
            _check_percentages(name, written)
            mark = options.decimal or decimal_mark(blank, chain([written], later), lambda: self._marks_shown)
            return replace(blank, kind=kind, form=mark, is_whole="." not in "".join(values[:SAMPLE_ROWS]))
        if kind == "date":
            written = written or next(filter(None, later), [])
            return replace(blank, kind=kind, form=self._date_format(name, list(dict.fromkeys(written)), later))
        return replace(blank, kind=kind, missing=blank.missing | MISSING_WORDS)

    @cached_property
    def _marks_shown(self) -> set[str]:
        return set().union(*(shown_marks(self.first_text(place)) for place in range(len(self.header.cells))))

    def _date_format(self, name: str, first: list[str], later: Iterator[list[str]]) -> str:
        """Where day and month can change places, any row settles it: of this file, or else of the others."""
        forms, known = date_formats(first, self.options.date_format) if first else [], self.shared.date_formats
        if len(forms) > 1:
            forms, example = narrowed(forms, chain([first], later))
            if len(forms) > 1 and known.get(name) in forms:
                return known[name]
            if len(forms) > 1:
                others = (
                    file for file in self.shared.files() if isinstance(file, TextualFile) and file.path != self.path
                )
                forms, other = narrowed(forms, chain.from_iterable(f.all_cells(f.header.place(name)) for f in others))
                if len(forms) > 1 and (example or other):
                    raise DataError(
                        f"The column {name!r} has dates such as {example or other!r}, where the day may come first or "
                        f"second. Say which, with {option('date_format', forms[0])} (or {forms[1]!r})."
                    )
        if not forms:
            return known.get(name, "%Y-%m-%d")
        if "%y" in forms[0] and self.options.first_year is None and name not in known:
            warn(
                f"The two-digit years of {name!r} are taken to lie between 1969 and this year. "
                f"To confirm or change that, give the earliest year with {option('first_year', 1969)}."
            )
        known.setdefault(name, forms[0])
        return forms[0]


def _check_percentages(name: str, cells: list[str]) -> None:
    """Beside 5%, a bare 0.07 is 7%, and a bare 7 may be 7% or 700%."""
    if "%" in "".join(cells):
        bare = (cell for cell in cells if NEARLY_A_NUMBER.fullmatch(cell) and "%" not in cell)
        if example := next((cell for cell in bare if cell.lstrip("-")[:1] != "0"), None):
            raise DataError(f"The column {name!r} has percentages, and also {example!r}. Write all of them with '%'.")
