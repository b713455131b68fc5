"""The normal equations D'WD a = D'Wv of the absorbed effects, with the largest term eliminated exactly.

What is left is the Schur complement S over the other terms' levels (Abowd, Creecy and Kramarz, 2002).
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from itertools import accumulate, combinations, pairwise
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.linalg.crosstab import CrossTabs
from betahat.runtime.threads import in_threads

_FLAT_SLOPE = 1e-12
"""A level has no slope of its own in a variable that keeps less than this share of its squared length there, after the
level's mean and its earlier slopes. Rounding in the level's sums leaves about a thousandth of that."""
_DENSE_SPEED = 40  # a speed threshold: dense multiplications in the time of a sparse one
_BATCH_VALUES = 2**21


class LevelBlocks:
    """One term's part of the diagonal: a q x q block B for each level, with a root R such that RR' is its inverse."""

    def __init__(self, blocks: Array) -> None:
        self.blocks = blocks
        self.height, _, self.size = blocks.shape
        self.width = self.height * self.size
        self.root = root = np.zeros_like(blocks)
        # Gram-Schmidt in all levels at once. A column that is empty or dependent in a level is 0 there.
        for j in range(self.height):
            root[j, j], left = 1, blocks[j, j]
            for i in range(j):
                along = np.einsum("kl,kl->l", root[:, i], blocks[:, j])
                root[:, j] -= along * root[:, i]
                left = left - along * along
            root[:, j] /= np.sqrt(np.where(left > _FLAT_SLOPE * blocks[j, j], left, np.inf))
        self.free = np.einsum("jjl->jl", root).ravel() > 0
        """Which columns are independent within their level."""
        self._inverse = np.einsum("ikl,jkl->ijl", root, root)

    def _apply(self, matrices: Array, vector: Array) -> Array:
        if self.height == 1:
            return np.asarray(matrices[0, 0] * vector)
        return np.asarray(np.einsum("ijl,jl->il", matrices, vector.reshape(self.height, self.size)).ravel())

    def times(self, vector: Array) -> Array:
        """B v."""
        return self._apply(self.blocks, vector)

    def solve(self, vector: Array) -> Array:
        """B⁻ v."""
        return self._apply(self._inverse, vector)

    @cached_property
    def sparse_root(self) -> Any:
        """R as a sparse matrix."""
        from scipy.sparse import csr_array

        row, column, level = np.nonzero(self.root)
        places = (row * self.size + level, column * self.size + level)
        return csr_array((self.root[row, column, level], places), (self.width, self.width))


def _slices(widths: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(widths, initial=0))]


def _for_products(table: Any) -> Any:
    """A table in the form whose products with vectors are fastest. It shares the entries, so it serves nothing else.

    Where the data are sorted by one of the terms, compressing that side costs no sort and saves two thirds of the time.
    """
    from scipy.sparse import csr_array

    if isinstance(table, np.ndarray) or table.format != "coo":
        return table
    for side, (lines, places) in enumerate((table.coords, table.coords[::-1])):
        if (lines[:-1] <= lines[1:]).all():
            shape = (table.shape[side], table.shape[1 - side])
            starts = np.searchsorted(lines, np.arange(shape[0] + 1, dtype=lines.dtype)).astype(lines.dtype)
            compressed = csr_array((table.data, places, starts), shape)
            return compressed.T if side else compressed
    return table


class LevelEquations:
    """A = D'WD. A full vector runs over every term's columns in turn, and a reduced one leaves out the largest term.

    Products use `dot`, which unlike `@` lets other threads run when its result is small.
    """

    def __init__(self, tabs: CrossTabs) -> None:
        self.terms = [LevelBlocks(blocks) for blocks in tabs.blocks]
        self.spans = _slices([term.width for term in self.terms])
        self.width = self.spans[-1].stop
        self.largest = int(np.argmax([term.width for term in self.terms]))
        others = [t for t in range(len(self.terms)) if t != self.largest]
        self.others = dict(zip(others, _slices([self.terms[t].width for t in others]), strict=True))
        """For each other term, its place in a reduced vector."""
        self.size = self.width - self.terms[self.largest].width
        pairs = list(tabs.pairs)

        def total(pair: tuple[int, int]) -> tuple[Any, Any]:
            return (table := tabs.table(*pair, summed=False)), _for_products(table)

        is_large = sum(part.size for table in tabs.pairs.values() for part in table.parts) > _BATCH_VALUES
        self.tables: dict[tuple[int, int], Any] = {}
        self._operators: dict[tuple[int, int], Any] = {}
        totals = in_threads(total, pairs) if is_large else map(total, pairs)
        for (t, u), (table, fast) in zip(pairs, totals, strict=True):
            self.tables |= {(t, u): table, (u, t): table.T}
            self._operators |= {(t, u): fast, (u, t): fast.T}

    @property
    def has_slopes(self) -> bool:
        """Whether some term has slopes beside its levels."""
        return any(term.height > 1 for term in self.terms)

    def times(self, full: Array) -> Array:
        """A v."""
        parts = [term.times(full[span]) for term, span in zip(self.terms, self.spans, strict=True)]
        for (t, u), table in self.tables.items():
            parts[t] += table @ full[self.spans[u]]
        return np.concatenate(parts)

    def column_totals(self) -> Array:
        """D'W1."""
        return np.concatenate([term.blocks[0].ravel() for term in self.terms])

    def _each_other(self, task: Callable[[int], Array]) -> list[Array]:
        """`task` of each other term. A single right-hand side leaves threads free for this."""
        terms = list(self.others)
        return in_threads(task, terms) if self.product_cost > _BATCH_VALUES else list(map(task, terms))

    def _to_largest(self, reduced: Array) -> Array:
        parts = self._each_other(lambda t: self._operators[self.largest, t].dot(reduced[self.others[t]]))
        return reduce(operator.iadd, parts) if parts else np.zeros(self.terms[self.largest].width)

    def eliminate(self, sums: Array) -> tuple[Array, float]:
        """The reduced right-hand side, and the sum of squares that the largest term explains alone."""
        own = sums[self.spans[self.largest]]
        means = self.terms[self.largest].solve(own)
        parts = self._each_other(lambda t: sums[self.spans[t]] - self._operators[t, self.largest].dot(means))
        reduced = np.concatenate([np.zeros(0), *parts])
        return reduced, float(np.dot(own, means))

    def back_substitute(self, sums: Array, reduced: Array) -> Array:
        """The full solution that goes with a reduced one."""
        own = self.spans[self.largest]
        effects = self.terms[self.largest].solve(sums[own] - self._to_largest(reduced) if reduced.any() else sums[own])
        return np.concatenate([reduced[: own.start], effects, reduced[own.start :]])

    def without_largest(self, full: Array) -> Array:
        """The entries of full vectors that a reduced vector has."""
        return np.delete(full, self.spans[self.largest], axis=-1)

    def schur_times(self, reduced: Array) -> Array:
        """S v, without forming S."""
        means = self.terms[self.largest].solve(self._to_largest(reduced))

        def of_term(t: int) -> Array:
            product = self.terms[t].times(reduced[self.others[t]]) - self._operators[t, self.largest].dot(means)
            for u, span in self.others.items():
                if u != t:
                    product += self._operators[t, u].dot(reduced[span])
            return np.asarray(product)

        return np.concatenate(self._each_other(of_term))

    def precondition(self, reduced: Array) -> Array:
        """One symmetric Gauss-Seidel sweep over the other terms, as if the largest were not there.

        Dense tables are left out: their terms have few levels, which a few more steps settle at less cost.
        """
        order, parts = list(self.others), dict[int, Array]()
        linked = {pair for pair, table in self.tables.items() if not isinstance(table, np.ndarray)}
        for place, t in enumerate(order):
            earlier = (self._operators[t, u].dot(parts[u]) for u in order[:place] if (t, u) in linked)
            parts[t] = self.terms[t].solve(reduced[self.others[t]] - sum(earlier))
        for place, t in reversed(list(enumerate(order))):
            if later := [self._operators[t, u].dot(parts[u]) for u in order[place + 1 :] if (t, u) in linked]:
                parts[t] -= self.terms[t].solve(sum(later[1:], later[0]))
        return np.concatenate([parts[t] for t in order])

    def residual_square(self, reduced: Array) -> float:
        """The sum of squares that each term alone would explain of a column with these level sums, over the terms."""
        return sum(float(np.dot(reduced[span], self.terms[t].solve(reduced[span]))) for t, span in self.others.items())

    def diagonal_square(self, reduced: Array) -> float:
        """The sum over the terms of ‖Dv‖², which is the size of v before the terms cancel."""
        return sum(float(np.dot(reduced[span], self.terms[t].times(reduced[span]))) for t, span in self.others.items())

    def squares(self, full: Array) -> Array:
        """As `diagonal_square`, for each of k full vectors."""
        pairs = list(zip(self.terms, self.spans, strict=True))
        return np.array([sum(np.dot(v[span], term.times(v[span])) for term, span in pairs) for v in full])

    def explained_by_one(self, sums: Array) -> float:
        """The length of a column's fit on the term that explains most of it alone."""
        pairs = zip(self.terms, self.spans, strict=True)
        return math.sqrt(max(abs(np.dot(sums[span], term.solve(sums[span]))) for term, span in pairs))

    @cached_property
    def root(self) -> Any:
        """The other terms' roots R, side by side. R'SR has a diagonal of at most 1."""
        from scipy.sparse import block_diag

        return block_diag([self.terms[t].sparse_root for t in self.others], "csr")

    def _scaled_table(self, t: int, u: int) -> Any:
        table, left, right = self.tables[t, u], self.terms[t], self.terms[u]
        if isinstance(table, np.ndarray) and left.height == right.height == 1:
            scaled = table * left.root[0, 0, :, None]
            scaled *= right.root[0, 0]
            return scaled
        return (
            left.sparse_root.T.tocsr() @ (table if isinstance(table, np.ndarray) else table.tocsr()) @ right.sparse_root
        )

    def scaled_links(self) -> list[Any]:
        """The largest term's table with each other term, scaled by the roots of both."""
        return [self._scaled_table(self.largest, t) for t in self.others]

    @cached_property
    def product_cost(self) -> float:
        """The time of one product with S, in sparse multiplications."""
        entries = (table.size / (4 if isinstance(table, np.ndarray) else 1) for table in self.tables.values())
        return float(sum(entries) + 4 * self.width)

    @cached_property
    def schur_cost(self) -> tuple[float, float]:
        """About how long forming S takes, in sparse multiplications, and a bound on its entries."""
        links, dense = np.zeros(self.terms[self.largest].width), 0
        for t in self.others:
            table = self.tables[self.largest, t]
            if isinstance(table, np.ndarray):
                dense += table.shape[1]
            else:
                links += np.bincount(table.tocoo().row, minlength=len(links))
        products = float(links @ links)
        entries = min(self.size**2, products + 2 * dense * self.size)
        work = min(4 * products + dense * links.sum(), len(links) * self.size**2 / _DENSE_SPEED)
        return work + len(links) * dense**2 / _DENSE_SPEED + 20 * entries, entries

    def scaled_schur(self, dense: bool = False) -> Any:
        """R'SR, as a sparse matrix unless it is asked for `dense`."""
        from scipy.sparse import block_array, coo_array, diags_array

        others, links = list(self.others), self.scaled_links()
        grid: list[list[Any]] = [[None] * len(others) for _ in others]
        for i, t in enumerate(others):
            grid[i][i] = diags_array(1.0 * self.terms[t].free) - table_product(links[i], links[i])
        for (i, t), (j, u) in combinations(enumerate(others), 2):
            grid[i][j] = self._scaled_table(t, u) - table_product(links[i], links[j])
            grid[j][i] = grid[i][j].T
        if dense:
            return np.block([[b if isinstance(b, np.ndarray) else b.toarray() for b in row] for row in grid])
        return block_array([[coo_array(block) for block in row] for row in grid], format="csr")


def table_product(left: Any, right: Any) -> Any:
    """left' right, for tables that may be sparse. Well filled ones go through BLAS, a run of rows at a time."""
    if isinstance(left, np.ndarray) or isinstance(right, np.ndarray):
        return left.T @ right
    cells = left.shape[1] * right.shape[1]
    if 4 * _DENSE_SPEED * (np.diff(left.indptr) @ np.diff(right.indptr).astype(np.float64)) < left.shape[0] * cells:
        return left.T.tocsr() @ right
    total, step = np.zeros((left.shape[1], right.shape[1])), max(256, _BATCH_VALUES // (left.shape[1] + right.shape[1]))
    for start in range(0, left.shape[0], step):
        run = left[start : start + step].toarray()
        total += run.T @ (run if right is left else right[start : start + step].toarray())
    return total
