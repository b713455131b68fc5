"""What was decided in reading some files, as text for the user to check."""

from __future__ import annotations

import textwrap
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from betahat.data.columns import Categories, Column, Dates, as_categories, is_labelled, is_missing, level_label
from betahat.data.files.source import FileSource
from betahat.data.files.spellings import SECONDS_A_DAY
from betahat.data.levels import similar_levels_note
from betahat.errors import BetahatWarning, DataError, listing

_WIDTH = 100
_VALUES_SHOWN = 4
_MOST_LEVELS_COUNTED = 100_000


@dataclass
class _Tally:
    """What one column has shown so far."""

    kind: str = "empty"
    missing: int = 0
    values: dict[Any, None] = field(default_factory=dict)
    """A factor's levels, or a few numbers, in the order in which they first occur."""
    error: str = ""

    def add(self, column: Column) -> None:
        gaps = is_missing(column)
        self.missing += int(np.count_nonzero(gaps))
        if gaps.all():
            return
        if isinstance(column, Categories):
            self.kind = "boolean" if column.is_boolean else "labelled" if is_labelled(column) else "factor"
        else:
            self.kind = "date" if isinstance(column, Dates) else "number"
        if len(self.values) < (_MOST_LEVELS_COUNTED if isinstance(column, Categories) else _VALUES_SHOWN):
            factor = column if isinstance(column, Categories) else as_categories(column[~gaps][:100])
            codes = np.flatnonzero(factor.seen()).tolist() if factor.declared else dict.fromkeys(factor.codes.tolist())
            self.values.update(dict.fromkeys(factor.levels[code] for code in codes if code >= 0))

    def cells(self, spelling: str) -> list[str]:
        """Its kind, missing count and first values."""
        if self.error:
            return ["unreadable", "", ""]
        kind = "time" if spelling == "time" and self.kind == "number" else self.kind
        if kind in ("factor", "labelled"):
            count = len(self.values)
            spelling = f"{count:,}{'+' * (count >= _MOST_LEVELS_COUNTED)} level{'s' * (count > 1)}"
        shown = [_shown(value, kind) for value in list(self.values)[:_VALUES_SHOWN]]
        return [f"{kind} ({spelling})" if spelling not in ("", kind) else kind, f"{self.missing:,}", ", ".join(shown)]


def _shown(value: Any, kind: str) -> str:
    if kind in ("date", "time") and abs(value) < 1e7:
        seconds = round(value * SECONDS_A_DAY)
        if kind == "date":
            return str(np.datetime64(seconds, "s")).replace("T", " ").removesuffix(" 00:00:00")
        return f"{'-' * (seconds < 0)}{abs(seconds) // 3600}:{abs(seconds) // 60 % 60:02}:{abs(seconds) % 60:02}"
    if kind == "labelled":
        return f"{level_label(value.code)} = {value[:30]!r}"
    return repr(value[:30]) if isinstance(value, str) else f"{value:.10g}" if isinstance(value, float) else str(value)


def _tallies(source: FileSource, names: Sequence[str], most: int | None) -> tuple[dict[str, _Tally], int]:
    """One pass over these columns, and the number of rows read. A column that cannot be read is found by halving."""
    tallies, count = {name: _Tally() for name in names}, 0
    try:
        for chunk in source.chunks(names):
            for name in names:
                tallies[name].add(chunk.columns[name])
            count += chunk.size
            if most and count > most:
                break
    except DataError as error:
        if not names:
            raise
        if len(names) == 1:
            return {names[0]: _Tally(error=str(error))}, 0
        (first, count), (second, other) = (
            _tallies(source, half, most) for half in (names[: len(names) // 2], names[len(names) // 2 :])
        )
        return first | second, max(count, other)
    return tallies, count


def describe(source: FileSource, most: int | None) -> str:
    """The first file's layout, and a line for each column, from all rows or the first `most` or so."""
    file, names = source.first, list(source.names)
    source.expect(strict=names)
    source.sample([])  # a fault in the layout belongs to no column
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", BetahatWarning)
        tallies, count = _tallies(source, names, most)
    if all(tally.error for tally in tallies.values()):
        count = _tallies(source, [], most)[1]
    rows = [["column", "kind", "missing", "values"]]
    notes = [str(warning.message) for warning in caught if warning.category is BetahatWarning]
    for name, tally in tallies.items():
        spelling = file.spelling(name) if file.header.holds(name) and not tally.error else ""
        rows.append([name[:40] if name.isprintable() else repr(name[:40]), *tally.cells(spelling)])
        notes += [tally.error, similar_levels_note(repr(name), tally.values)]
        notes += [level.objection for level in tally.values if tally.kind == "labelled" and level.objection][:1]
    if file.header.index:
        notes.append(f"{listing(map(repr, file.header.index))} labels the rows, and is left out of 'y ~ .'.")
    others = f" and {len(source.paths) - 1:,} more files" if len(source.paths) > 1 else ""
    size = f"{'the first ' * bool(most and count > most)}{count:,} rows, {len(names):,} columns"
    facts = "; ".join(f"{key}: {value}" for key, value in file.facts.items())
    a, b, c = (max(len(row[place]) for row in rows) for place in range(3))
    table = [f"{name:<{a}}  {kind:<{b}}  {missing:>{c}}  {values}".rstrip() for name, kind, missing, values in rows]
    table = [line if len(line) <= _WIDTH else f"{line[: _WIDTH - 3]}..." for line in table]
    remarks = [textwrap.fill(note, _WIDTH) for note in dict.fromkeys(notes) if note]
    return "\n".join(
        [f"{file.label}{others}: {size}", textwrap.fill(facts, _WIDTH), "", *table, *["", *remarks] * bool(remarks)]
    )
