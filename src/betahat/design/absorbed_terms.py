"""A formula's absorbed terms bound to their levels: what turns any block of rows into their sparse columns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import accumulate, pairwise

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Chunk
from betahat.design.group_levels import GroupLevels, LevelTally
from betahat.design.parts import Parts
from betahat.errors import DataError, listing
from betahat.linalg.absorb.singletons import partner_sums, without_singletons
from betahat.linalg.crosstab import LevelColumns
from betahat.linalg.rows import Block, Rows, as_array

ALONE = "alone in a level"
_SAFE_EXPONENT = 200
_BLOCK_ROWS = 2**17  # a speed threshold


@dataclass(frozen=True)
class AbsorbedTerms:
    """The levels that the fit has of each absorbed term. A row in any other level is left out."""

    parts: Parts
    levels: Sequence[GroupLevels]
    centres: Sequence[Array]
    """For each term, slopes x levels: what is subtracted from the slopes' variables, so that they cost no digits."""
    scales: Sequence[Array]
    """For each term, the powers of two that those differences are multiplied by, so that their squares are safe."""
    largest_count: float = 0.0
    """The rows of the largest level."""
    left_out: dict[str, int] = field(default_factory=dict)
    """The complete rows that are left out, by reason."""
    mask: Array | None = None
    """For rows in memory: which of the source's are kept, where their levels alone do not tell."""

    @staticmethod
    def of_all_levels(rows: Rows, parts: Parts) -> AbsorbedTerms:
        """With every level that the rows have."""
        return AbsorbedTerms._counted(rows, parts)[0]

    @staticmethod
    def _counted(rows: Rows, parts: Parts) -> tuple[AbsorbedTerms, list[Array]]:
        def tally(block: Block) -> tuple[LevelTally, ...]:
            return tuple(
                LevelTally.of(parts.groups(term.grouping, block), list(parts.slopes(term, block)), block.freq)
                for term in parts.absorbed
            )

        levels, sums = zip(*(each.total() for each in rows.reduce(tally, least=_BLOCK_ROWS)), strict=True)
        counts = [own[0] for own in sums]
        centres = [own[1:] / own[0] for own in sums]
        exponents = [np.frexp(np.abs(own).max(axis=1))[1] for own in centres]
        scales = [np.ldexp(1.0, -np.clip(own, -1000, 1000) * (np.abs(own) > _SAFE_EXPONENT)) for own in exponents]
        return AbsorbedTerms(parts, levels, centres, scales, max(map(np.max, counts))), counts

    @staticmethod
    def find(rows: Rows, parts: Parts) -> AbsorbedTerms:
        """With the levels that remain once rows that are alone in a level have been left out, repeatedly."""
        terms, counts = AbsorbedTerms._counted(rows, parts)
        if all(count.min() > 1 for count in counts):
            return terms

        def alone(block: Block) -> list[Array]:
            codes = [terms.codes(place, block) for place in range(len(counts))]
            marks = (single.take(own) for single, own in zip(singles, codes, strict=True) if single.any())
            places = np.flatnonzero(reduce(np.logical_or, marks))
            return [np.array([own[places] for own in codes])]

        singles = [count == 1 for count in counts]
        gone = np.hstack(rows.reduce(alone))
        left = [count - np.bincount(codes, minlength=len(count)) for count, codes in zip(counts, gone, strict=True)]
        if any((count == 1).any() for count in left):  # any further rounds take one pass together
            sums = rows.reduce(lambda block: partner_sums(terms.columns(block), block.freq), least=terms.block_rows())
            left = without_singletons(counts, sums)
        return terms.only([count > 0 for count in left], {ALONE: round(counts[0].sum() - left[0].sum())})

    def only(self, kept: Sequence[Array], left_out: dict[str, int], mask: Array | None = None) -> AbsorbedTerms:
        """With just the levels marked for each term."""
        left_out = {reason: count for reason, count in left_out.items() if count}
        if not kept[0].any():
            reasons = " and ".join(f"{count:,} {reason}" for reason, count in left_out.items())
            raise DataError(
                f"No rows are left to estimate from: with the effects of {listing(self.labels)}, every row is fitted "
                f"exactly ({reasons}). Absorb fewer or coarser terms, or drop a regressor that separates the responses."
            )
        levels = [own.only(marks) for own, marks in zip(self.levels, kept, strict=True)]
        centres = [own[:, marks] for own, marks in zip(self.centres, kept, strict=True)]
        return replace(self, levels=levels, centres=centres, left_out=left_out, mask=mask)

    @property
    def labels(self) -> list[str]:
        """The terms' names."""
        return [term.label for term in self.parts.absorbed]

    @property
    def spans(self) -> list[slice]:
        """Each term's place in a vector of all effects: its levels, and then their slopes in each variable."""
        widths = (own.size * (1 + len(centres)) for own, centres in zip(self.levels, self.centres, strict=True))
        return [slice(*ends) for ends in pairwise(accumulate(widths, initial=0))]

    def block_rows(self) -> int:
        """Enough rows that a block's sums for every level cost no more than its rows do."""
        return max(_BLOCK_ROWS, self.spans[-1].stop)

    def codes(self, place: int, rows: Block | Chunk) -> Array:
        """Each row's level in one term, or -1 where the fit lacks that level."""
        return self.levels[place].codes(self.parts.groups(self.parts.absorbed[place].grouping, rows))

    def columns(self, rows: Block | Chunk) -> list[LevelColumns]:
        """Each term's columns. A row in a level that the fit lacks has the code -1."""
        found = []
        for place, (term, centres) in enumerate(zip(self.parts.absorbed, self.centres, strict=True)):
            codes = self.codes(place, rows)
            slopes = np.empty((0, len(codes)))
            if term.slopes:
                slopes = self.parts.slopes(term, rows) - centres.take(codes, axis=1, mode="clip")
                slopes *= self.scales[place][:, None]
            found.append(LevelColumns(codes, self.levels[place].size, (None, *slopes)))
        return found

    def kept(self, block: Block) -> tuple[Array | None, list[LevelColumns]]:
        """The places of the block's rows that are fitted, or None for all; and the columns of those rows."""
        columns = self.columns(block)
        if not self.left_out:
            return None, columns
        kept = has_levels(columns) if self.mask is None else self.mask[as_array(block.positions)]
        if kept.all():
            return None, columns
        rows = np.flatnonzero(kept)
        return rows, [term.take(rows) for term in columns]


def has_levels(columns: Sequence[LevelColumns]) -> Array:
    """Which rows are in one of the fit's levels of every term."""
    return np.asarray(np.logical_and.reduce([term.codes >= 0 for term in columns]))
