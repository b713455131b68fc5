"""The combinations of the levels of several factors, as one factor."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from betahat.data.columns import Categories, Level, as_categories, level_label
from betahat.errors import DataError


class Combinations(Sequence[Any]):
    """The levels of crossed factors, each a tuple. There may be millions, so a tuple is made only when asked for."""

    def __init__(self, factors: Sequence[Categories]) -> None:
        self.factors = factors
        """For each crossed factor, its level in each combination."""

    def __len__(self) -> int:
        return len(self.factors[0])

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return Combinations([factor[place] for factor in self.factors])
        return tuple(factor.levels[factor.codes[place]] for factor in self.factors)

    def __iter__(self) -> Iterator[Any]:
        return zip(*(map(factor.levels.__getitem__, factor.codes.tolist()) for factor in self.factors), strict=True)


def crossed(factors: Sequence[Categories]) -> Categories:
    """The combinations of levels that occur, ordered by the first factor's code, then the second's, and so on."""
    result, parts = factors[0], [np.arange(len(factors[0].levels))]
    for factor in factors[1:]:
        size = max(len(factor.levels), 1)
        cells = result.codes.astype(np.int64) * size + factor.codes
        if has_gaps := min(result.codes.min(initial=0), factor.codes.min(initial=0)) < 0:
            cells[(result.codes < 0) | (factor.codes < 0)] = -1
        found = as_categories(cells)
        # The cell -1 of the incomplete rows sorts first, so its code becomes -1 too.
        earlier, own = np.divmod(np.array(found.levels[int(has_gaps) :], np.int64), size)
        parts = [*(part[earlier] for part in parts), own]
        levels = Combinations([Categories(part, f.levels) for part, f in zip(parts, factors, strict=False)])
        result = Categories(found.codes - 1 if has_gaps else found.codes, levels)
    return result


class _Cell(str):
    """The name of a combination of levels. It sorts as the levels do, so that every chunk of rows agrees."""

    order: tuple[Level, ...]

    def __lt__(self, other: Any) -> bool:
        return bool(self.order < other.order)


def interaction(factors: Sequence[Categories], separator: str) -> Categories:
    """The combinations that occur, named "a.b" and in the order of R's `interaction`: the first varies fastest."""
    if len(factors) == 1:
        return factors[0]
    cells = crossed(factors)
    places = [dict(zip(f.levels, range(len(f.levels)) if f.declared else f.levels, strict=True)) for f in factors]
    levels = []
    combinations: Any = cells.levels
    for combination in combinations:
        levels.append(cell := _Cell(separator.join(map(level_label, combination))))
        cell.order = tuple(own[level] for own, level in zip(places, combination, strict=True))[::-1]
    if len(set(levels)) < len(levels):
        raise DataError(
            f"Two combinations of levels would have one name. Join them with another sep= than {separator!r}."
        )
    return Categories(cells.codes, levels)
