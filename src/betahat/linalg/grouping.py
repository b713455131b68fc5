"""Sums over groups of rows, and cross-products in which factors stay integer codes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, combinations_with_replacement
from typing import Any

import numpy as np

from betahat.arrays import Array, places_in
from betahat.linalg.bordered import Arrowhead, Symmetric
from betahat.linalg.panels import symmetric_form
from betahat.linalg.products import cross_product, mixed_product

# Speed thresholds.
_SPARSE_ROWS = 12_000  # from which a sparse product repays its set-up
_FEW_ROWS = 7  # up to which Gram matrices within groups are summed entry by entry
_LARGE_TABLE = 2**17  # cells from which a table is copied by slices
_BATCH_VALUES = 2**18


def grouped_sums(codes: Array, size: int, rows: Sequence[Array] | Array, weights: Array | None = None) -> Array:
    """For each of `rows`, its weighted sum within each code: len(rows) x size. Codes must lie in `range(size)`."""
    count, height = len(codes), len(rows)
    if isinstance(rows, np.ndarray) and size * (12 + height) <= 16 * height:
        # With few groups, a dense product with their indicators is quickest.
        indicators = (codes == np.arange(size)[:, None]).astype(np.float64)
        if weights is not None:
            indicators *= weights
        return mixed_product(rows, indicators)
    sums = np.empty((height, size))
    if count < _SPARSE_ROWS or weights is None or height == 1:
        for i, row in enumerate(rows):
            sums[i] = sums_by_code(codes, size, row if weights is None else row * weights)
        return sums
    from scipy.sparse import coo_array

    # A sparse product applies the weights on the way.
    places = (codes.astype(np.intp, copy=False), np.arange(count))
    members = coo_array((np.asarray(weights, np.float64), places), (size, count))
    for i, row in enumerate(rows):
        sums[i] = members @ row
    return sums


def sums_by_code(codes: Array, size: int, values: Array) -> Array:
    """The sum of `values` within each code. Codes must lie in `range(size)`."""
    if len(codes) < _SPARSE_ROWS:
        return np.bincount(codes, values, size).astype(np.float64, copy=False)
    from scipy.sparse import csr_array

    # Making a sparse row dense sums its repeated entries. Unlike `bincount`, that lets other threads run.
    ends = np.array([0, len(codes)], np.result_type(codes, np.int32))
    sums: Array = csr_array((np.asarray(values, np.float64), codes, ends), (1, size)).toarray()[0]
    return sums


def membership(codes: Array, size: int, weights: Array | None = None) -> Any:
    """Sparse, size x len(codes): each column has its weight in the row of its code."""
    from scipy.sparse import csc_array

    entries = np.ones(len(codes)) if weights is None else np.asarray(weights, np.float64)
    return csc_array((entries, np.ascontiguousarray(codes, np.intp), np.arange(len(codes) + 1)), (size, len(codes)))


def equal_sized_groups(codes: Array, count: int, width: int) -> Iterator[tuple[Array, Array]]:
    """Batches of groups that have equally many rows: their codes, and their rows' positions as groups x rows.

    A batch holds a bounded number of values when each row has `width` of them.
    """
    sizes = np.bincount(codes, minlength=count)
    order = sort_by_code(codes, count)
    starts = np.cumsum(sizes) - sizes
    by_size = np.argsort(sizes, kind="stable")
    for alike in np.split(by_size, np.flatnonzero(np.diff(sizes[by_size])) + 1):
        if len(alike) and (size := int(sizes[alike[0]])):
            step = max(1, _BATCH_VALUES // (size * width))
            for first in range(0, len(alike), step):
                groups = alike[first : first + step]
                yield groups, order[starts[groups, None] + np.arange(size)]


def sort_by_code(codes: Array, count: int) -> Array:
    """A stable order of the rows by code. NumPy sorts 16-bit integers in linear time."""
    return np.argsort(codes.astype(np.uint16) if count <= 1 << 16 else codes, kind="stable")


def grouped_grams(codes: Array, count: int, rows: Array, weights: Array | None = None) -> Array:
    """The Gram matrix of `rows` within each code: k x k x count."""
    height = len(rows)
    if height <= _FEW_ROWS:
        grams = np.empty((height, height, count))
        for i, row in enumerate(rows):
            grams[i, i:] = grouped_sums(codes, count, rows[i:], row if weights is None else row * weights)
            grams[i + 1 :, i] = grams[i, i + 1 :]
        return grams
    rows = rows if weights is None else rows * np.sqrt(weights)
    grams = np.zeros((count, height, height))
    by_row = np.ascontiguousarray(rows.T)
    for groups, positions in equal_sized_groups(codes, count, height):
        stacked = by_row.take(positions, axis=0)
        grams[groups] = stacked.mT @ stacked
    return np.moveaxis(grams, 0, -1)


def cell_codes(factors: Sequence[int], codes: Sequence[Array] | Mapping[int, Array], sizes: Sequence[int]) -> Array:
    """Each row's cell in the cross of `factors`; the last factor varies fastest."""
    cells = codes[factors[0]].astype(np.intp, copy=False)
    for factor in factors[1:]:
        cells = cells * sizes[factor] + codes[factor]
    return cells


@dataclass(frozen=True)
class Group:
    """Indicator columns: one for each cell of `factors`, times each of the numeric `rows`."""

    factors: tuple[int, ...]
    rows: tuple[int, ...]

    def cells(self, sizes: Sequence[int]) -> int:
        return math.prod(sizes[factor] for factor in self.factors)


def group_pairs(groups: Sequence[Group]) -> Iterator[tuple[int, int, tuple[int, ...]]]:
    """Every pair of groups, with the factors of both."""
    for a, b in combinations_with_replacement(range(len(groups)), 2):
        yield a, b, tuple(sorted({*groups[a].factors, *groups[b].factors}))


def group_starts(groups: Sequence[Group], sizes: Sequence[int]) -> list[int]:
    """Where each group's indicator columns begin; the last entry is their total number."""
    return [0, *accumulate(len(group.rows) * group.cells(sizes) for group in groups)]


def _place(matrix: Array, rows: Array, columns: Array, table: Array) -> None:
    """`matrix[rows, columns] = table`, by whole runs of columns where the table crosses two large factors."""
    if table.size > _LARGE_TABLE and rows.size * columns.size == table.size == math.prod(table.shape[-2:]):
        used = columns.ravel()[(spare := int(columns.item(0) < 0)) :]
        if rows.size > 1 and len(used) > 1 and used[0] >= 0 and (np.diff(used) == 1).all():
            square = table.reshape(table.shape[-2:])
            matrix[rows.ravel(), used[0] : used[-1] + 1] = (square.T if rows.shape[-1] > 1 else square)[:, spare:]
            return
    matrix[rows, columns] = table


@dataclass(frozen=True)
class CellTables:
    """The Gram matrix of indicator columns, as a table for each pair of groups. Mergeable.

    `groups[0]` has no factors and holds every numeric row. A table's axes are the two groups' rows, then factors.
    """

    groups: Sequence[Group]
    sizes: Sequence[int]
    tables: list[Array]

    @staticmethod
    def of(
        groups: Sequence[Group],
        values: Array,
        unit: int | None,
        codes: Sequence[Array],
        sizes: Sequence[int],
        weights: Array | None,
    ) -> CellTables:
        """`unit` is the row of `values` that holds ones."""
        tables: list[Array] = []
        every = sorted({factor for group in groups for factor in group.factors})
        cross_shape = [sizes[factor] for factor in every]
        # Where the cross of all factors is small, every table is a margin of the sums within its cells.
        is_small = 2 * math.prod(cross_shape) <= min(values.shape[1], _LARGE_TABLE)
        by_margins = is_small and len(groups) > 2 and values.shape[1] >= _SPARSE_ROWS

        def weighted(row: int) -> Array | None:
            return weights if row == unit else values[row] if weights is None else values[row] * weights

        @cache
        def crossed(row: int) -> Array:
            sums = grouped_sums(cell_codes(every, codes, sizes), math.prod(cross_shape), values, weighted(row))
            return sums.reshape(len(values), *cross_shape)

        for a, b, factors in group_pairs(groups):
            first, second = groups[a].rows, groups[b].rows
            if not factors:
                tables.append(cross_product(values, weights))
            elif a == b:
                tables.append(tables[b][list(first)])
            elif by_margins:
                others = tuple(axis for axis, factor in enumerate(every, start=1) if factor not in factors)
                tables.append(np.stack([crossed(row)[list(first)].sum(axis=others) for row in second], axis=1))
            else:
                shape = [sizes[factor] for factor in factors]
                cells, count = cell_codes(factors, codes, sizes), math.prod(shape)
                rows = values if a == 0 else [values[i] for i in first]
                table = np.empty((len(first), len(second), count))
                for j, row in enumerate(second):
                    table[:, j] = grouped_sums(cells, count, rows, weighted(row))
                tables.append(table.reshape(len(first), len(second), *shape))
        return CellTables(groups, sizes, tables)

    def seen(self, factor: int, unit: int) -> Array | None:
        """Which of the factor's levels have any weight, where some table shows it."""
        for group, table in zip(self.groups, self.tables, strict=False):
            if factor in group.factors and unit in group.rows:
                others = tuple(axis for axis, other in enumerate(group.factors) if other != factor)
                return np.asarray(table[unit, group.rows.index(unit)].sum(axis=others) > 0)
        return None

    def __add__(self, other: CellTables) -> CellTables:
        return CellTables(self.groups, self.sizes, [a + b for a, b in zip(self.tables, other.tables, strict=True)])

    def relevelled(self, origins: Sequence[Array | None]) -> CellTables:
        """The tables over other levels. `origins` has each new level's old code, or -1; None changes nothing."""
        if all(origin is None for origin in origins):
            return self
        tables = []
        for (_, _, factors), table in zip(group_pairs(self.groups), self.tables, strict=True):
            for axis, factor in enumerate(factors, start=2):
                origin = origins[factor]
                if origin is not None:
                    zeros = np.zeros((*table.shape[:axis], 1, *table.shape[axis + 1 :]))
                    table = np.concatenate([table, zeros], axis).take(origin, axis)
            tables.append(table)
        sizes = [size if origin is None else len(origin) for size, origin in zip(self.sizes, origins, strict=True)]
        return CellTables(self.groups, sizes, tables)

    def gram(self, coding: Any, eliminated: Array | None) -> Symmetric:
        """The Gram matrix of the columns that the sparse matrix `coding` makes of the indicator columns."""
        from scipy.sparse import csr_array

        entries = np.diff(coding.indptr)
        if coding.nnz == coding.shape[1] and entries.max() == 1 and (coding.data == 1).all():
            places = np.full(len(entries), -1)
            places[entries == 1] = coding.indices
            return self._selected(places, coding.shape[1], eliminated)
        parts = []
        for (a, b, factors), table in zip(group_pairs(self.groups), self.tables, strict=True):
            where = np.nonzero(table)
            parts.append((table[where] / 2 if a == b else table[where], *self._indicators(a, b, factors, where)))
        values, lefts, rights = map(np.concatenate, zip(*parts, strict=True))
        half = coding.T @ csr_array((values, (lefts, rights)), (len(entries), len(entries))) @ coding
        return symmetric_form(half + half.T, eliminated)

    def _indicators(self, a: int, b: int, factors: Sequence[int], where: Sequence[Array]) -> list[Array]:
        """For the entries `where` of the table of groups `a` and `b`: their indicator column in each."""
        starts, codes = group_starts(self.groups, self.sizes), dict(zip(factors, where[2:], strict=True))
        return [
            starts[side] + row * group.cells(self.sizes) + (cell_codes(group.factors, codes, self.sizes) if side else 0)
            for side, row in zip((a, b), where, strict=False)
            for group in [self.groups[side]]
        ]

    def _selected(self, places: Array, width: int, eliminated: Array | None) -> Symmetric:
        """Where each column is one indicator, the tables need only be laid side by side. The place -1 is a spare."""
        rest = np.arange(width) if eliminated is None else np.delete(np.arange(width), eliminated)
        panel, diagonal, slots = np.zeros((width + 1, len(rest) + 1)), np.zeros(width + 1), places_in(rest, width + 1)
        for (a, b, factors), table in zip(group_pairs(self.groups), self.tables, strict=True):
            where = np.indices(table.shape, sparse=True)
            left, right = (places[columns] for columns in self._indicators(a, b, factors, where))
            for rows, columns in ((left, slots[right]), (right, slots[left])):
                if columns.max(initial=-1) >= 0:
                    _place(panel, rows, columns, table)
            if a == b:
                diagonal[np.where(left == right, left, -1)] = table
        panel = np.ascontiguousarray(panel[:-1, :-1])
        return panel if eliminated is None else Arrowhead(eliminated, diagonal[eliminated], rest, panel)
