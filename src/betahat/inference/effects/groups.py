"""The groups of rows within which effects are averaged, and the sums for them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Categories, as_categories
from betahat.design.schema import Schema
from betahat.inference.effects.changes import Grouping
from betahat.linalg.rows import Block

Keys = dict[tuple[Any, ...], tuple[Any, ...]]
"""The levels of each group, with what to sort it by."""


def group_codes(columns: Sequence[Categories]) -> tuple[Grouping, Keys, Array | None]:
    """The combinations of levels that occur; and where some rows have none, 1 for the others and 0 for these."""
    if not columns:
        return Grouping(), {(): ()}, None
    codes = np.array([column.codes for column in columns])
    complete, groups = (codes >= 0).all(axis=0), np.zeros(codes.shape[1], np.intp)
    first = np.zeros(0, np.intp)
    for own, column in zip(codes[:, complete], columns, strict=True):
        cells = groups[complete] * len(column.levels) + own
        _, first, groups[complete] = np.unique(cells, return_index=True, return_inverse=True)
    keys = {}
    for cell in codes[:, complete][:, first].T.tolist():
        levels = tuple(column.levels[code] for column, code in zip(columns, cell, strict=True))
        keys[levels] = tuple(
            code if column.declared else level for column, code, level in zip(columns, cell, levels, strict=True)
        )
    return Grouping(groups, len(keys)), keys, None if complete.all() else np.asarray(complete, np.float64)


def groups_of(block: Block, schema: Schema, by: Sequence[str]) -> tuple[Grouping, Keys, Array | None]:
    """`group_codes` for factors of the model or columns of the data."""
    factors = {spec.values.label: place for place, spec in enumerate(schema.plan.factors)}
    return group_codes(
        [
            Categories(block.codes[factors[name]], schema.levels[factors[name]], declared=True)
            if name in factors
            else as_categories(block.extra[name])
            for name in by
        ]
    )


@dataclass(frozen=True)
class GroupSums:
    """Sums for each group, which merge although each block has groups of its own."""

    keys: Keys
    weights: Array
    sums: Array
    kinds: Array
    """Codes that merge by their maximum."""

    def merged(self, other: GroupSums) -> GroupSums:
        """The sums over the rows of both."""
        keys = self.keys | other.keys
        places = {key: place for place, key in enumerate(keys)}
        weights, sums = np.zeros(len(keys)), np.zeros((len(keys), *self.sums.shape[1:]))
        for part in (self, other):
            rows = [places[key] for key in part.keys]
            weights[rows] += part.weights
            sums[rows] += part.sums
        return GroupSums(keys, weights, sums, np.maximum(self.kinds, other.kinds))

    def means(self) -> tuple[list[tuple[Any, ...]], Array]:
        """The groups in order, and their weighted means."""
        keys, ranks = list(self.keys), list(self.keys.values())
        order = sorted(range(len(keys)), key=ranks.__getitem__)
        return [keys[place] for place in order], self.sums[order] / self.weights[order, None, None]
