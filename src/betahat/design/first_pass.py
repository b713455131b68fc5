"""The first pass over the rows: counts, levels and cross-products, mergeable across chunks with different levels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Chunk, Level, level_label
from betahat.data.levels import Levels
from betahat.design.checksum import Checksum
from betahat.design.reader import Reader, UsableRows
from betahat.errors import DataError, listing
from betahat.formula.factors import FactorSpec
from betahat.formula.plan import Plan
from betahat.linalg.grouping import CellTables


@dataclass(slots=True)
class RowCounts:
    """How many rows there are, how many are used, and why the others are not. Counts of chunks add up."""

    given: int
    used: int
    nobs: int
    """The rows used, each counted as often as its frequency says."""
    log_weights: float = 0.0
    """The sum of the logarithms of the weights, which the likelihood needs."""
    zero_weights: int = 0
    missing: dict[str, int] = field(default_factory=dict)
    """For each column, the rows that lack it."""

    def __add__(self, other: RowCounts) -> RowCounts:
        return RowCounts(
            self.given + other.given,
            self.used + other.used,
            self.nobs + other.nobs,
            self.log_weights + other.log_weights,
            self.zero_weights + other.zero_weights,
            dict(Counter(self.missing) + Counter(other.missing)) if other.missing else self.missing,
        )

    def left_out(self) -> str:
        """Why rows were left out, in words."""
        reasons = []
        if incomplete := self.given - self.used - self.zero_weights:
            columns = listing((f"{name}: {count:,}" for name, count in self.missing.items()), 5)
            reasons.append(f"{incomplete:,} with missing values ({columns})")
        if self.zero_weights:
            reasons.append(f"{self.zero_weights:,} of weight zero")
        return " and ".join(reasons)


@dataclass(slots=True)
class Tally:
    """What the first pass has found in some rows. Two tallies add up, whatever levels each has met."""

    plan: Plan
    counts: RowCounts
    checksum: Checksum
    levels: list[Levels]
    seen: list[Array]
    """For each factor, which of its `levels` occur in a row that is used."""
    tables: CellTables | None
    """The cross-products within the cells of the factors, if they were asked for."""

    @staticmethod
    def of_chunk(reader: Reader, chunk: Chunk, with_tables: bool) -> Tally:
        """The tally of a chunk of raw rows."""
        with np.errstate(all="ignore"):
            return Tally.of(reader, reader.read(chunk), chunk.size, with_tables)

    @staticmethod
    def of(reader: Reader, frame: UsableRows, given: int, with_tables: bool) -> Tally:
        """The tally of the usable rows of a chunk that had `given` rows."""
        structure, weights, freq = reader.structure, frame.weights, frame.freq
        used, logs = len(frame.positions), 0.0
        if reader.weights is not None and weights is not None:
            logs = float(np.log(weights).sum() if freq is None else freq @ np.log(weights / freq))
        counts = RowCounts(
            given, used, used if freq is None else int(freq.sum()), logs, frame.zero_weights, frame.missing
        )
        tables = None
        if with_tables:
            sizes = [len(factor.levels) for factor in frame.factors]
            if sizes:
                structure.plan.check_size(sizes)
            codes = [factor.codes for factor in frame.factors]
            tables = CellTables.of(structure.groups, frame.values, structure.unit, codes, sizes, weights)
        levels = [Levels(factor.levels, factor.declared) for factor in frame.factors]
        tabled = [tables.seen(place, structure.unit) if tables else None for place in range(len(levels))]
        seen = [factor.seen() if known is None else known for factor, known in zip(frame.factors, tabled, strict=True)]
        return Tally(structure.plan, counts, Checksum.of(frame.checksum), levels, seen, tables)

    def __add__(self, other: Tally) -> Tally:
        unions = [mine.union(theirs) for mine, theirs in zip(self.levels, other.levels, strict=True)]
        levels = [union for union, _, _ in unions]
        mine, theirs = [origin for _, origin, _ in unions], [origin for _, _, origin in unions]
        if any(origin is not None for origin in mine):
            self.plan.check_size([len(union.values) for union in levels])
        seen = [_moved(a, i) | _moved(b, j) for a, i, b, j in zip(self.seen, mine, other.seen, theirs, strict=True)]
        with np.errstate(all="ignore"):
            tables = self.tables and other.tables and self.tables.relevelled(mine) + other.tables.relevelled(theirs)
        return Tally(self.plan, self.counts + other.counts, self.checksum + other.checksum, levels, seen, tables)

    def final_levels(
        self, specs: list[FactorSpec], frozen: Sequence[tuple[Level, ...]] | None
    ) -> tuple[list[tuple[Level, ...]], list[Array | None]]:
        """The levels that occur, in the model's order, and each one's code in this tally."""
        if not self.counts.used:
            reason = f"All {self.counts.given:,} are left out: {self.counts.left_out()}." if self.counts.given else ""
            raise DataError(
                f"There are no usable rows. {reason or 'The data are empty.'} Check the data and the columns."
            )
        if frozen is not None:
            return list(frozen), [
                _origin(levels, own, seen) for levels, own, seen in zip(frozen, self.levels, self.seen, strict=True)
            ]
        final: list[tuple[Level, ...]] = []
        origins: list[Array | None] = []
        for spec, levels, seen in zip(specs, self.levels, self.seen, strict=True):
            codes = levels.in_order(seen)
            if spec.order:
                codes = _in_given_order(spec, levels, codes)
            final.append(tuple(levels.values[code] for code in codes))
            origins.append(None if codes == list(range(len(seen))) else np.array(codes))
        return final, origins


def _origin(frozen: tuple[Level, ...], own: Levels, seen: Array) -> Array:
    codes = {own.values[code]: code for code in np.flatnonzero(seen).tolist()}
    origin = np.array([codes.pop(level, -1) for level in frozen])
    if codes:
        raise DataError(
            f"The levels {listing(map(repr, codes))} occur only in rows that other fits left out. "
            "Fit these rows on their own."
        )
    return origin


def _moved(seen: Array, origin: Array | None) -> Array:
    return seen if origin is None else np.append(seen, False)[origin]


def _in_given_order(spec: FactorSpec, levels: Levels, codes: list[int]) -> list[int]:
    by_label = {level_label(levels.values[code]): code for code in codes}
    if unlisted := [label for label in by_label if label not in spec.order]:
        raise DataError(f"{spec.label} does not list the levels {listing(map(repr, unlisted))}. Add them to levels=.")
    return [by_label[label] for label in dict.fromkeys(spec.order) if label in by_label]
