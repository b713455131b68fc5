"""The levels of a grouping that may have millions: found in one mergeable pass, and then frozen."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from betahat.arrays import Array, places_in
from betahat.data.columns import Categories, level_label
from betahat.data.combinations import Combinations
from betahat.linalg.crosstab import LevelColumns

_BACKLOG = 2**19  # a speed threshold: levels that may wait before equal ones are merged


def _as_index(levels: Sequence[Any]) -> Any:
    """Levels as a pandas index, which matches millions of them without a Python loop."""
    import pandas as pd

    if isinstance(levels, Combinations):
        values, codes = zip(*((_as_index(factor.levels), factor.codes) for factor in levels.factors), strict=True)
        return pd.MultiIndex(list(values), list(codes), verify_integrity=False)
    return levels if isinstance(levels, pd.Index) else pd.Index(levels, tupleize_cols=False)


def _of_kinds(index: Any, is_text: Sequence[bool]) -> Any:
    """The levels as words or as numbers, for each crossed factor. So "6", "006", 6 and 6.0 can be one level."""
    import pandas as pd

    if isinstance(index, pd.MultiIndex):
        parts = zip(index.levels, index.codes, is_text, strict=True)
        return pd.MultiIndex.from_arrays([_of_kinds(values, [kind]).take(codes) for values, codes, kind in parts])
    if is_text[0]:
        return pd.Index(list(map(level_label, index.tolist())), dtype=object)
    return pd.to_numeric(index, errors="coerce")


def _is_text(index: Any) -> list[bool]:
    return [bool(len(values)) and isinstance(values[0], str) for values in getattr(index, "levels", [index])]


class GroupLevels:
    """The levels that a fit has, in their order: declared or else sorted. They are `levels[chosen]`, or all."""

    def __init__(self, levels: Sequence[Any], chosen: Array | None = None) -> None:
        self._levels = levels
        self._chosen = None if chosen is not None and np.array_equal(chosen, np.arange(len(levels))) else chosen
        self._recoding = None if self._chosen is None else places_in(chosen, len(levels) + 1).astype(np.int32)
        self._latest: tuple[Any, Array] | None = None
        self.size = len(levels if chosen is None else chosen)

    def __reduce__(self) -> tuple[object, ...]:
        return GroupLevels, (self._levels, self._chosen)

    def only(self, kept: Array) -> GroupLevels:
        """The levels marked in a boolean array."""
        return GroupLevels(self._levels, np.flatnonzero(kept) if self._chosen is None else self._chosen[kept])

    @cached_property
    def index(self) -> Any:
        """The levels as a pandas index, which is a MultiIndex for crossed factors."""
        index = _as_index(self._levels)
        index = index if self._chosen is None else index[self._chosen]
        index.get_indexer(index[:1])  # builds its hash table, which threads must not do side by side
        return index

    @property
    def is_text(self) -> list[bool]:
        """For each crossed factor, whether its levels are words."""
        return _is_text(self.index)

    def codes(self, groups: Categories) -> Array:
        """Each row's place among these levels: -1 where it is missing or has another level."""
        if groups.levels is self._levels:
            return groups.codes if self._recoding is None else self._recoding.take(groups.codes, mode="wrap")
        latest = self._latest
        if latest is None or latest[0] is not groups.levels:
            own, other = self.index, _as_index(groups.levels)
            if len(other) and _is_text(own) != _is_text(other):
                other = _of_kinds(other, _is_text(own))
            latest = self._latest = (groups.levels, np.append(own.get_indexer(other), -1).astype(np.int32))
        return latest[1].take(groups.codes, mode="wrap")


@dataclass(frozen=True)
class LevelTally:
    """Sums within the levels of a grouping. Those of blocks that each know only their own levels merge with `+`."""

    levels: list[Sequence[Any]]
    sums: list[Array]
    declared: bool = False

    @staticmethod
    def of(groups: Categories, rows: Sequence[Array] = (), weights: Array | None = None) -> LevelTally:
        """The total weight in each level, and then the weighted sum of each of `rows`."""
        columns = LevelColumns(groups.codes, len(groups.levels))
        sums = np.vstack([columns.sums(weights), columns.cross(rows, weights)])
        return LevelTally([groups.levels], [sums], groups.declared)

    def __add__(self, other: LevelTally) -> LevelTally:
        if len(other.levels) == 1 and other.levels[0] is self.levels[-1]:
            return LevelTally(self.levels, [*self.sums[:-1], self.sums[-1] + other.sums[0]], self.declared)
        joined = LevelTally(self.levels + other.levels, self.sums + other.sums)
        waiting = sum(map(len, joined.levels[1:]))
        return joined._merged() if waiting > max(len(joined.levels[0]), _BACKLOG) else joined

    def __reduce__(self) -> tuple[object, ...]:
        merged = self._merged()
        return LevelTally, (merged.levels, merged.sums, merged.declared)

    def _merged(self) -> LevelTally:
        if len(self.levels) == 1:
            return self
        import pandas as pd

        pairs = zip(self.levels, self.sums, strict=True)
        parts = [pd.DataFrame(sums.T, _as_index(levels))[sums[0] > 0] for levels, sums in pairs if sums[0].any()]
        if not parts:
            return LevelTally(self.levels[:1], self.sums[:1])
        ways = parts[0].index.nlevels
        merged: Any = pd.concat(parts).groupby(level=list(range(ways)) if ways > 1 else 0, sort=False).sum()
        return LevelTally([merged.index], [merged.to_numpy().T])

    def total(self) -> tuple[GroupLevels, Array]:
        """The levels that have any weight, and the sums in each."""
        merged = self._merged()
        levels, sums = merged.levels[0], merged.sums[0]
        order = np.arange(len(levels)) if merged.declared else _sorted_order(levels)
        chosen = order[sums[0, order] > 0]
        return GroupLevels(levels, chosen), sums[:, chosen]


def _sorted_order(levels: Sequence[Any]) -> Array:
    """Crossed levels are sorted by their first factor, then by their second, and so on."""
    if isinstance(levels, Combinations):
        keys = [f.codes if f.declared else np.argsort(_sorted_order(f.levels))[f.codes] for f in levels.factors]
        return np.asarray(np.lexsort(keys[::-1]))
    if isinstance(levels, list) and levels == sorted(levels):
        return np.arange(len(levels))
    index = _as_index(levels)
    if index.nlevels > 1:
        pairs = zip(index.levels, index.codes, strict=True)
        return _sorted_order(Combinations([Categories(codes, values) for values, codes in pairs]))
    return np.arange(len(index)) if index.is_monotonic_increasing else np.asarray(index.argsort())
