"""All that a mixed model's likelihood needs of the rows: Z'WZ and Z'WS, which merge across blocks of rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
from scipy.sparse import coo_array, csgraph

from betahat.arrays import EPS, Array
from betahat.linalg.crosstab import CrossTabs
from betahat.linalg.grouping import grouped_sums
from betahat.models.mixed.blocks import applied, flat, transposed
from betahat.models.mixed.coupling import Coupling
from betahat.models.reml.parameters import spans_of

_ROUNDING = 64 * EPS  # of a Gram matrix, relative to its largest entries
_PART_EFFECTS = 128  # a speed threshold: the crossed effects that are factored together, where the levels fall apart


@dataclass(frozen=True)
class Link:
    """Z'WZ between two groupings: a small matrix for each pair of levels that share a row, sorted by their codes."""

    first: Array
    second: Array
    values: Array

    @staticmethod
    def of(table: Any, heights: tuple[int, int]) -> Link:
        """From a table of `CrossTabs`, for groupings with so many columns each."""
        entries = coo_array(table) if isinstance(table, np.ndarray) else table.tocsr().tocoo()
        rows, columns = entries.row.astype(np.intp), entries.col.astype(np.intp)
        if heights == (1, 1):
            return Link(rows, columns, entries.data[None, None])
        sizes = [width // height for width, height in zip(table.shape, heights, strict=True)]
        (a, first), (b, second) = np.divmod(rows, sizes[0]), np.divmod(columns, sizes[1])
        pairs, places = np.unique(first * sizes[1] + second, return_inverse=True)
        values = np.zeros((*heights, len(pairs)))
        values[a, b, places] = entries.data
        return Link(*np.divmod(pairs, sizes[1]), values)

    def is_nested(self, size: int) -> bool:
        """Whether each of the first grouping's `size` levels meets at most one level of the second."""
        return len(self.first) <= size and bool(np.diff(self.first).all())

    def for_every_level(self, size: int) -> Link:
        """A nested link with a pair for each level, also for one whose columns are all 0."""
        if len(self.first) == size:
            return self
        second, values = np.zeros(size, np.intp), np.zeros((*self.values.shape[:2], size))
        second[self.first], values[..., self.first] = self.second, self.values
        return Link(np.arange(size), second, values)


@dataclass(frozen=True)
class CrossProducts:
    """The groupings are in the order of their elimination."""

    grams: Sequence[Array]
    """For each grouping, the q x q x levels diagonal blocks of Z'WZ."""
    sums: Sequence[Array]
    """For each grouping, Z'WS as k x q x levels."""
    links: dict[tuple[int, int], Link]
    """For each pair of groupings, the earlier first."""

    @staticmethod
    def of(tables: CrossTabs, sums: Sequence[Array]) -> tuple[CrossProducts, list[int]]:
        """The products and their order: from the finest grouping up if they are nested, and else by their effects."""

        def in_order(order: list[int]) -> CrossProducts:
            grams = [tables.blocks[t] for t in order]
            links = {
                (t, u): Link.of(tables.table(order[t], order[u]), (len(grams[t]), len(grams[u])))
                for t, u in combinations(range(len(order)), 2)
            }
            return CrossProducts(grams, [sums[t] for t in order], links)

        by_levels = sorted(range(len(sums)), key=lambda t: -sums[t].shape[-1])
        by_effects = sorted(by_levels, key=lambda t: -tables.blocks[t][0].size)
        products = in_order(by_levels)
        if not products.is_nested:
            return products if by_effects == by_levels else in_order(by_effects), by_effects
        return products, by_levels

    @property
    def sizes(self) -> list[int]:
        """The number of levels of each grouping."""
        return [grams.shape[-1] for grams in self.grams]

    @cached_property
    def is_nested(self) -> bool:
        """Whether every level lies within one level of each later grouping, and all of them within its parent's."""
        if not all(link.is_nested(self.sizes[t]) for (t, _), link in self.links.items()):
            return False
        chain = self.chain
        return all(
            np.array_equal(chain[t + 1, u].second[chain[t, t + 1].second[link.first]], link.second)
            for (t, u), link in self.links.items()
            if u > t + 1
        )

    @cached_property
    def chain(self) -> dict[tuple[int, int], Link]:
        """The `links` of nested groupings, with exactly one pair for each level."""
        return {(t, u): link.for_every_level(self.sizes[t]) for (t, u), link in self.links.items()}

    def outer(self, place: int) -> list[int]:
        """The groupings that the one at `place` is nested in."""
        found = [u for (t, u), link in self.links.items() if t == place and link.is_nested(self.sizes[t])]
        earlier = [(t, link.second) for (t, u), link in self.links.items() if u == place]
        return found + [t for t, own in earlier if self.sizes[t] < self.sizes[place] and np.bincount(own).max() == 1]

    def with_sums(self, sums: Sequence[Array]) -> CrossProducts:
        """The same Z with other columns S. What was worked out from Z alone is shared."""
        products = replace(self, sums=sums)
        vars(products).update(
            {name: known for name, known in vars(self).items() if name not in ("sums", "within_first")}
        )
        return products

    def times(self, place: int, vectors: Array) -> list[Array]:
        """Z'WZ v by grouping, for vectors that are 0 outside the grouping at `place`."""
        images = []
        for other, size in enumerate(self.sizes):
            if other == place:
                images.append(applied(self.grams[place], vectors))
            else:
                table = self._tables[other, place] if other < place else self._tables[place, other].T
                images.append(np.ascontiguousarray((table @ flat(vectors).T).T).reshape(len(vectors), -1, size))
        return images

    def _entries(self, t: int, u: int) -> tuple[Array, Array, Array]:
        """The rows, columns and values of Z'WZ between two groupings, or within one."""
        every = np.arange(self.sizes[t])
        link = Link(every, every, self.grams[t]) if t == u else self.links[t, u]
        a, b = np.indices(link.values.shape[:2])[..., None]
        return (a * self.sizes[t] + link.first).ravel(), (b * self.sizes[u] + link.second).ravel(), link.values.ravel()

    @cached_property
    def _tables(self) -> dict[tuple[int, int], Any]:
        tables = {}
        for t, u in self.links:
            rows, columns, values = self._entries(t, u)
            table = coo_array((values, (rows, columns)), (self.grams[t][0].size, self.grams[u][0].size))
            tables[t, u] = table.toarray() if table.shape[0] * table.shape[1] <= 4 * len(values) + 2**14 else table
        return tables

    @cached_property
    def with_ancestors(self) -> list[Array]:
        """For nested groupings: each level's rows of Z'WZ, over its own effects and then its ancestors'."""
        later = [[link.values for (t, _), link in self.chain.items() if t == place] for place in range(len(self.grams))]
        return [np.concatenate([grams, *own], axis=1) for grams, own in zip(self.grams, later, strict=True)]

    def to_parents(self, place: int, values: Array) -> Array:
        """For nested groupings: sums over the levels at `place` within each level of the next grouping."""
        parents, count = self.chain[place, place + 1].second, self.sizes[place + 1]
        return grouped_sums(parents, count, values.reshape(-1, len(parents))).reshape(*values.shape[:-1], count)

    @cached_property
    def parts(self) -> list[tuple[list[Array], CrossProducts]]:
        """Sets of levels that share no row with one another, with their own products; none if there is only one.

        The connected sets are gathered into parts of a size that is quick to factor.
        """
        if self.other_effects[-1].stop < 2 * _PART_EFFECTS:
            return []
        spans, links = spans_of(self.sizes), self.links.items()
        rows = np.concatenate([spans[t].start + link.first for (t, _), link in links])
        columns = np.concatenate([spans[u].start + link.second for (_, u), link in links])
        graph = coo_array((np.ones(len(rows), bool), (rows, columns)), (spans[-1].stop,) * 2)
        count, sets = csgraph.connected_components(graph, directed=False)
        effects = np.array(
            [len(g) * np.bincount(sets[at], minlength=count) for g, at in zip(self.grams, spans, strict=True)]
        )
        # A set lacks a grouping only where some columns are all 0. It joins the first set that has them all.
        is_whole = effects.all(axis=0)
        starts = np.cumsum(own := effects[1:].sum(axis=0) * is_whole) - own
        labels, part_of = np.unique(starts * is_whole // _PART_EFFECTS, return_inverse=True)
        if len(labels) == 1:
            return []
        levels = [_members(part_of[sets[span]], len(labels)) for span in spans]
        pairs = {pair: _members(part_of[sets[spans[pair[0]]][link.first]], len(labels)) for pair, link in links}
        return [
            self._part([own[j] for own in levels], {pair: own[j] for pair, own in pairs.items()})
            for j in range(len(labels))
        ]

    def _part(self, levels: list[Array], pairs: dict[tuple[int, int], Array]) -> tuple[list[Array], CrossProducts]:
        links = {
            (t, u): Link(
                levels[t].searchsorted(link.first[at]), levels[u].searchsorted(link.second[at]), link.values[..., at]
            )
            for ((t, u), link), at in zip(self.links.items(), pairs.values(), strict=True)
        }
        return levels, CrossProducts(
            [own.take(at, axis=-1) for own, at in zip(self.grams, levels, strict=True)], (), links
        )

    @cached_property
    def other_effects(self) -> list[slice]:
        """Where each grouping after the first has its effects, among those of all such groupings."""
        return spans_of([grams[0].size for grams in self.grams[1:]])

    @cached_property
    def coupling(self) -> Coupling:
        """Z'WZ between the first grouping and all others."""
        levels, columns, values = [], [], []
        for u, place in enumerate(self.other_effects, start=1):
            link = self.links[0, u]
            for b in range(link.values.shape[1]):
                levels.append(link.first)
                columns.append(place.start + b * self.sizes[u] + link.second)
                values.append(link.values[:, b])
        order = np.argsort(np.concatenate(levels), kind="stable")
        rows, places, entries = (
            np.concatenate(part, axis=-1).take(order, axis=-1) for part in (levels, columns, values)
        )
        return Coupling(rows, places, entries, (self.sizes[0], self.other_effects[-1].stop))

    @cached_property
    def among_others(self) -> tuple[Array, Array]:
        """Z'WZ among the groupings after the first: the flat positions of its entries, and their values."""
        places, width, cells, values = self.other_effects, self.other_effects[-1].stop, [], []
        for t in range(1, len(self.grams)):
            for u in range(t, len(self.grams)):
                rows, columns, entries = self._entries(t, u)
                rows, columns = rows + places[t - 1].start, columns + places[u - 1].start
                cells += [rows * width + columns] + [columns * width + rows] * (t != u)
                values += [entries] * (1 + (t != u))
        return np.concatenate(cells), np.concatenate(values)

    @cached_property
    def within_first(self) -> tuple[Array, Array]:
        """The regression of S on the first grouping's columns: the residuals' Gram matrix, and the coefficients."""
        inverses = np.linalg.pinv(self.grams[0].transpose(2, 0, 1), _ROUNDING, hermitian=True).transpose(1, 2, 0)
        coefficients = applied(transposed(inverses), self.sums[0])
        explained = flat(coefficients) @ flat(self.sums[0]).T
        values, vectors = np.linalg.eigh(np.eye(len(explained)) - explained)
        return (vectors * np.where(values > _ROUNDING, values, 0)) @ vectors.T, coefficients


def _members(codes: Array, count: int) -> list[Array]:
    """For each code, the places that have it."""
    return np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes, minlength=count))[:-1])
