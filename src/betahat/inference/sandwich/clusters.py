"""Which cluster each row belongs to, in one or two ways."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

import numpy as np

from betahat.arrays import Array, places_in
from betahat.data.columns import EXACT_INTEGERS, Categories, as_categories, concatenate, level_label
from betahat.data.levels import ByLevel, Levels
from betahat.data.source import per_row_options
from betahat.errors import BetahatError, DataError
from betahat.linalg.rows import Block, Rows

FEW_CLUSTERS = 100
"""Up to so many clusters, the default is CR2."""
_WORDS = 2**53


@dataclass(frozen=True)
class Clustering:
    """The cluster columns of some rows, checked as each block is read."""

    rows: Rows
    """The rows with those columns to hand: a pass asks for them with `extra=names`."""
    ways: list[tuple[str, ...]]
    """For each way of clustering, the columns whose combinations are its clusters."""
    labels: list[str]
    known_count: int
    """At least the number of clusters where the data are in memory, and else 0."""
    option: str = "cluster"

    @staticmethod
    def of(rows: Rows, cluster: Any, option: str = "cluster") -> Clustering:
        """`cluster` is a column's name, "a:b" for the combinations of several, an array, or a list of two of these."""
        if isinstance(cluster, Clustering):
            return cluster
        given = per_row_options(cluster)
        if not 1 <= len(given) <= 2:
            raise BetahatError(f"{option}= takes one or two columns, not {len(given)}.")
        ways, labels, counts = [], [], [0]
        for number, way in enumerate(given):
            called = f"second {option}" if number else option
            rows, names = _columns(rows, called, way)
            labels.append(":".join(name.strip("<>") for name in names))
            if (table := rows.in_table()) is not None:
                # Codes worked out once for all rows let the blocks' sums be added directly.
                coded = combinations([as_categories(table.column(name)) for name in names], labelled=False)
                rows, name = rows.with_option(f"{called} codes", coded)
                names = (name,)
                counts.append(len(coded.levels))
            ways.append(names)
        return Clustering(rows, ways, labels, max(counts), option)

    @property
    def names(self) -> list[str]:
        """The columns that a pass has to read."""
        return list(dict.fromkeys(name for way in self.ways for name in way))

    def label(self) -> str:
        """The columns' names, for the covariance's label."""
        return " and ".join(self.labels)

    def one_way(self, way: int) -> Clustering:
        """The clustering by one of the ways alone."""
        return replace(self, ways=[self.ways[way]], labels=[self.labels[way]])

    def factor(self, block: Block, way: int = 0) -> Categories:
        """The clusters of a block's rows."""
        return self._complete(combinations([as_categories(block.extra[name]) for name in self.ways[way]]), block, way)

    def _complete(self, factor: Categories, block: Block, way: int) -> Categories:
        if factor.codes.min(initial=0) < 0:
            raise DataError(
                f"The {self.option} {self.labels[way]!r} is missing in {block.row_name(int(factor.codes.argmin()))}, "
                "which was fitted. Fill it in, or drop such rows and fit again."
            )
        return Categories(factor.codes.astype(np.intp, copy=False), factor.levels)

    def codes(self) -> tuple[Array, int]:
        """The first way's cluster of every row used, numbered from 0, and how many there are."""
        parts = self.rows.reduce(lambda block: [self.factor(block)], extra=self.names)
        joined = concatenate(parts).compact()
        return joined.codes, enough_clusters(len(joined.levels))

    def sizes(self) -> Array:
        """The number of rows in each of the first way's clusters."""

        def count(block: Block) -> ByLevel:
            factor = self.factor(block)
            return ByLevel(Levels(factor.levels), np.bincount(factor.codes, minlength=len(factor.levels)))

        sizes = self.rows.reduce(count, extra=self.names).sums
        return np.asarray(sizes[sizes > 0])

    def identities(self, block: Block, way: int = 0) -> Array:
        """A number of at least 0 for each row, which in any block is the same exactly for rows of one cluster."""
        return self.factor(block, way).codes if self.known_count else self.tags(block, way)[0]

    def tags(self, block: Block, way: int = 0) -> Array:
        """Two numbers in (0, 1) for each row, as 2 x n, which look random and depend on its cluster alone."""
        if self.known_count:
            factor = self.factor(block, way)
            return np.random.default_rng(0).random((2, len(factor.levels))).take(factor.codes, axis=1)
        from pandas.util import hash_array

        words = np.zeros(block.size, np.uint64)
        for name in self.ways[way]:
            factor = self._complete(as_categories(block.extra[name]), block, way).compact()
            words = hash_array(words ^ _hashed(factor.levels)[factor.codes])
        return np.asarray(np.array([words, hash_array(words)]) % _WORDS / _WORDS)


def _hashed(levels: Sequence[Any]) -> Array:
    """A 64-bit word for each level: the same for 6 and 6.0, which different batches of one file may hold."""
    from pandas.util import hash_array

    values, numbers = np.array(levels, object), np.full(len(levels), np.inf)
    is_number = ~np.fromiter(map(isinstance, levels, repeat(str)), bool, len(levels))
    numbers[is_number] = values[is_number]
    words, by_label = hash_array(numbers + 0.0), np.abs(numbers) >= EXACT_INTEGERS  # adding 0 turns -0 into 0
    words[by_label] = hash_array(np.array(list(map(level_label, values[by_label])), object), categorize=False)
    return np.asarray(words)


def _columns(rows: Rows, option: str, way: Any) -> tuple[Rows, tuple[str, ...]]:
    """A column that is itself called "a:b" comes before the combinations of a and b."""
    try:
        rows, name = rows.with_option(option, way)
    except DataError:
        if not isinstance(way, str) or ":" not in way:
            raise
        names = tuple(part.strip() for part in way.split(":"))
        for name in names:
            rows = rows.with_option(option, name)[0]
        return rows, names
    return rows, (name,)


def combinations(factors: Sequence[Categories], labelled: bool = True) -> Categories:
    """The combinations of these factors that occur; missing where any is.

    If `labelled`, each level is the tuple of the factors' own, so that different blocks agree on it.
    """
    joint = factors[0]
    if len(factors) == 1:
        return joint
    for factor in factors[1:]:
        cells = as_categories((joint.codes.astype(np.int64) + 1) * (len(factor.levels) + 1) + factor.codes + 1)
        joint = Categories(cells.codes, range(len(cells.levels)))
    missing = np.any([factor.codes < 0 for factor in factors], axis=0)
    joint = Categories(np.where(missing, -1, joint.codes), joint.levels).compact()
    if not labelled:
        return Categories(joint.codes, range(len(joint.levels)))
    examples = places_in(joint.codes, len(joint.levels) + 1)[:-1]
    parts = ([factor.levels[code] for code in factor.codes[examples].tolist()] for factor in factors)
    levels: list[Any] = list(zip(*parts, strict=True))
    return Categories(joint.codes, levels)


def enough_clusters(count: int) -> int:
    """`count`, or an error where it is too small for any variance."""
    if count < 2:
        raise DataError("All rows are in one cluster, so no variance can be estimated. Cluster by a finer column.")
    return count
