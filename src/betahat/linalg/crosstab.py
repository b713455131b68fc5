"""Cross-tabulations of groupings with any number of levels: the sparse matrix D'WD, mergeable across blocks of rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, combinations_with_replacement
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.linalg.grouping import sums_by_code

# Speed thresholds.
_BACKLOG = 2**22  # entries that may wait before those of one cell are summed
_SAMPLED_SHARE = 64  # one in so many of a table's rows shows whether its cells repeat


def _product(*factors: Array | None) -> Array | None:
    """The product of per-row values, where None stands for ones."""
    result = None
    for factor in factors:
        result = factor if result is None else result if factor is None else result * factor
    return result


@dataclass(frozen=True)
class LevelColumns:
    """The sparse columns D of one term on a block of rows: for each level, its indicator times each of `values`.

    Column `j * size + level` belongs to `values[j]`, and None stands for ones.
    """

    codes: Array
    size: int
    values: Sequence[Array | None] = (None,)

    @property
    def width(self) -> int:
        """The number of columns."""
        return len(self.values) * self.size

    @staticmethod
    def joined(parts: Sequence[LevelColumns]) -> LevelColumns:
        """The rows of several blocks, one after another."""
        values = zip(*(part.values for part in parts), strict=True)
        joined = [None if own[0] is None else np.concatenate(own) for own in values]
        return LevelColumns(np.concatenate([part.codes for part in parts], dtype=np.intp), parts[0].size, joined)

    def take(self, rows: Any) -> LevelColumns:
        """Some rows, by slice or positions."""
        return LevelColumns(self.codes[rows], self.size, [v if v is None else v[rows] for v in self.values])

    @cached_property
    def indices(self) -> Array:
        """The codes as the 32-bit integers that sparse arrays work fastest with."""
        return self.codes.astype(np.int32, copy=False)

    def sums(self, values: Array | None) -> Array:
        """The sum of `values` within each level."""
        return sums_by_code(self.indices, self.size, np.ones(len(self.codes)) if values is None else values)

    def cross(self, rows: Sequence[Array] | Array, weights: Array | None = None) -> Array:
        """D'Wv for each of the k `rows`: k x width."""
        products = np.empty((len(rows), len(self.values), self.size))
        for j, values in enumerate(self.values):
            both = _product(weights, values)
            for i, row in enumerate(rows):
                products[i, j] = self.sums(_product(row, both))
        return products.reshape(len(rows), self.width)

    def times(self, coef: Array) -> Array:
        """D coef: n values for a vector, and k x n for k x width."""
        total = None
        for j, values in enumerate(self.values):
            part = coef[..., j * self.size : (j + 1) * self.size].take(self.codes, axis=-1, mode="clip")
            if values is not None:
                part *= values
            total = part if total is None else np.add(total, part, out=total)
        return np.asarray(total)

    def blocks(self, weights: Array | None) -> Array:
        """The diagonal blocks of D'WD, one for each level: q x q x size."""
        blocks = np.empty((len(self.values), len(self.values), self.size))
        for i, j in combinations_with_replacement(range(len(self.values)), 2):
            blocks[i, j] = blocks[j, i] = self.sums(_product(weights, self.values[i], self.values[j]))
        return blocks

    def matrix(self) -> Any:
        """D as a sparse array, n x width."""
        from scipy.sparse import csr_array

        count, height = len(self.codes), len(self.values)
        entries = np.column_stack([np.ones(count) if v is None else v for v in self.values])
        columns = self.codes[:, None] + self.size * np.arange(height)
        return csr_array((entries.ravel(), columns.ravel(), height * np.arange(count + 1)), (count, self.width))


@dataclass(frozen=True)
class _Table:
    """A sum of dense and sparse matrices, kept apart until that would take too much memory."""

    parts: list[Any]

    @staticmethod
    def of(first: LevelColumns, second: LevelColumns, weights: Array) -> _Table:
        from scipy.sparse import coo_array

        shape = (first.width, second.width)
        rows, columns = first.indices, second.indices
        parts = [
            coo_array(
                (
                    _product(weights, left, right),
                    (rows + i * first.size if i else rows, columns + j * second.size if j else columns),
                ),
                shape,
            )
            for i, left in enumerate(first.values)
            for j, right in enumerate(second.values)
        ]
        return _Table([_Table(parts).total()] if first.size * second.size <= len(rows) else parts)

    def __add__(self, other: _Table) -> _Table:
        joined = _Table(self.parts + other.parts)
        waiting = sum(part.size for part in joined.parts[1:])
        # Summing only when the backlog has grown keeps both the time and the memory linear in the cells.
        is_due = waiting > max(joined.parts[0].size, _BACKLOG) or isinstance(other.parts[0], np.ndarray)
        return _Table([joined.total(summed=True)]) if is_due else joined

    def __reduce__(self) -> tuple[object, ...]:
        return _Table, ([self.total(summed=True)],)

    def total(self, summed: bool = False) -> Any:
        """Dense where at least half as many entries as cells have come in, and else sparse."""
        shape = self.parts[0].shape
        if 2 * sum(part.size for part in self.parts) >= shape[0] * shape[1]:
            dense = [part for part in self.parts if isinstance(part, np.ndarray)]
            sparse = [part for part in self.parts if not isinstance(part, np.ndarray)]
            if sparse:
                # Products with a vector are twice as fast where the longer side is contiguous.
                dense.append(_Table(sparse)._joined().toarray(order="F" if shape[0] > shape[1] else "C"))
            return sum(dense[1:], dense[0])
        if len(self.parts) == 1 and self.parts[0].format == "csr":
            return self.parts[0]
        table = self._joined()
        return table.tocsr() if summed or _repeats_cells(table) else table

    def _joined(self) -> Any:
        from scipy.sparse import coo_array

        parts = [part.tocoo() for part in self.parts]
        if len(parts) == 1:
            return parts[0]
        data, rows, columns = (
            np.concatenate([getattr(part, name) for part in parts]) for name in ("data", "row", "col")
        )
        return coo_array((data, (rows, columns)), parts[0].shape)


def _repeats_cells(table: Any) -> bool:
    """Whether the entries of a sample of the table's rows lie in far fewer cells, so that summing them pays."""
    chosen = np.flatnonzero(table.row <= table.shape[0] // _SAMPLED_SHARE)
    cells = np.sort(table.row[chosen].astype(np.int64) * table.shape[1] + table.col[chosen])
    return 2 * int(np.count_nonzero(np.diff(cells))) <= len(cells)


@dataclass(frozen=True)
class CrossTabs:
    """D'WD for the columns of several terms. It takes memory for the levels and their pairs, not for the rows."""

    blocks: list[Array]
    """For each term, the q x q x size blocks on the diagonal."""
    pairs: dict[tuple[int, int], _Table]

    @staticmethod
    def of(terms: Sequence[LevelColumns], weights: Array | None = None) -> CrossTabs:
        """The tables of one block of rows. Those of several blocks, with the same codes, merge with `+`."""
        weights = np.ones(len(terms[0].codes)) if weights is None else np.asarray(weights, np.float64)
        pairs = {(t, u): _Table.of(terms[t], terms[u], weights) for t, u in combinations(range(len(terms)), 2)}
        return CrossTabs([term.blocks(weights) for term in terms], pairs)

    def __add__(self, other: CrossTabs) -> CrossTabs:
        blocks = [a + b for a, b in zip(self.blocks, other.blocks, strict=True)]
        return CrossTabs(blocks, {pair: table + other.pairs[pair] for pair, table in self.pairs.items()})

    def table(self, first: int, second: int, summed: bool = True) -> Any:
        """The block of D'WD between two terms: an ndarray where it is well filled, and else a SciPy sparse array.

        Unless it is `summed`, a sparse table may hold several entries for one cell, which products allow.
        """
        if first > second:
            return self.table(second, first, summed).T
        return self.pairs[first, second].total(summed)
