"""Merging results that are keyed by levels, when each chunk knows only its own."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from betahat.arrays import Array, places_in
from betahat.data.columns import Categories, Level
from betahat.errors import listing

# Punctuation beside a digit, and a sign at either end, tell levels apart: 1.5 and 15, A+ and A-.
_IDLE_MARKS = re.compile(r"(?<!\d)[\s.,;:!?'’\"_/]+(?!\d)|(?<=[^\W\d])[\s_](?=\d)|(?<=[^\W\d])-(?=[^\W\d])|[.,;]$")


@dataclass(slots=True)
class Levels:
    """A factor's levels as far as they are known, and whether their order is declared."""

    values: Sequence[Level]
    declared: bool = False

    def union(self, other: Levels) -> tuple[Levels, Array | None, Array | None]:
        """These levels and then the other's new ones, with each one's old code (or -1) on either side.

        None stands for codes that stay as they are.
        """
        if other.values is self.values or other.values == self.values:
            return self, None, None
        places = dict(zip(self.values, range(len(self.values)), strict=True))
        moved = [places.setdefault(level, len(places)) for level in other.values]
        theirs = places_in(moved, len(places))
        if len(places) == len(self.values):
            return Levels(self.values, self.declared and other.declared), None, theirs
        mine = np.arange(len(places))
        mine[len(self.values) :] = -1
        # Chunks that declare different levels say nothing about their joint order.
        return Levels(list(places), other.declared and not self.values), mine, theirs

    def in_order(self, seen: Array) -> list[int]:
        """The codes of the levels `seen`, in declared order or else sorted."""
        codes = [code for code, occurs in enumerate(seen.tolist()) if occurs]
        return codes if self.declared else sorted(codes, key=self.values.__getitem__)


def in_model_order(factor: Categories) -> Categories:
    """The factor with just the levels that occur, in declared order or else sorted."""
    codes = Levels(factor.levels, factor.declared).in_order(factor.seen())
    if codes == list(range(len(factor.levels))):
        return Categories(factor.codes, factor.levels, declared=True)
    recoding = places_in(codes, len(factor.levels) + 1)
    return Categories(recoding[factor.codes], [factor.levels[code] for code in codes], declared=True)


def similar_levels_note(name: str, levels: Iterable[Level]) -> str:
    """A sentence on the levels that differ only in letter case, spacing or punctuation; empty if there are none."""
    alike: dict[str, list[str]] = {}
    for level in levels:
        if isinstance(level, str):
            key = _IDLE_MARKS.sub("", unicodedata.normalize("NFKC", level).casefold())
            alike.setdefault(key or level, []).append(level)
    groups = [" and ".join(map(repr, group[:4])) for group in alike.values() if len(group) > 1]
    if not groups:
        return ""
    return (
        f"Some levels of {name} differ only in case or punctuation: {listing(groups, 3)}. "
        "They count as different levels. If they are the same, spell them in one way."
    )


@dataclass(slots=True)
class ByLevel:
    """Sums for each level, along the last axis. Mergeable."""

    levels: Levels
    sums: Array

    def __add__(self, other: ByLevel) -> ByLevel:
        levels, _, origin = self.levels.union(other.levels)
        if origin is None:
            return ByLevel(levels, self.sums + other.sums)
        sums = np.zeros((*self.sums.shape[:-1], len(origin)))
        sums[..., : self.sums.shape[-1]] = self.sums
        sums[..., origin >= 0] += other.sums[..., origin[origin >= 0]]
        return ByLevel(levels, sums)
