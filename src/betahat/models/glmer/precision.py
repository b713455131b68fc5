"""The precision M = I + A'WA of the standardised random effects given the data, for weights W that keep changing.

Each row of A has k entries, whose columns are `places` and whose values are `loadings`, both k x n. The places never
change, so the pattern of M is worked out once.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np

from betahat.arrays import Array
from betahat.errors import DataError
from betahat.runtime.memory import require_memory
from betahat.runtime.threads import dense_factorisation

MOST_COUPLED_EFFECTS = 6000
"""The effects beside the largest grouping's that may be linked to each other. They form one dense matrix."""

# Speed thresholds.
_DENSE_EFFECTS = 100  # up to which one dense matrix is quicker than its blocks
_RUN_VALUES = 2**21  # of a dense product that are held at once


class Precision(Protocol):
    """M, factored."""

    log_det: float

    def solve(self, right: Array) -> Array:
        """M⁻¹ times a vector, or times the columns of a matrix."""

    def inverse_at(self, j: int, k: int) -> Array:
        """For each row of the data, the entry of M⁻¹ between its j-th and its k-th effect."""

    def solve_rows(self, loadings: Array) -> Array:
        """M⁻¹a for each row a of A, at that row's own effects: k x n."""

    def forms(self, rows: Any) -> Array:
        """a'M⁻¹a for each row a of any sparse matrix."""


def factoriser(places: Array, first: int, size: int) -> Callable[[Array, Array], Precision]:
    """A function of the loadings and the weights. The `first` of the `size` effects belong to one grouping."""
    if len(places) == 1:
        return partial(_Diagonal, places[0], size)
    return partial(_Eliminated, _Pattern(places, first, size))


class _Diagonal:
    """For one scalar random term."""

    def __init__(self, places: Array, size: int, loadings: Array, weights: Array) -> None:
        self._places, diagonal = places, 1 + np.bincount(places, weights * np.square(loadings[0]), size)
        self._inverse, self.log_det = 1 / diagonal, float(np.log(diagonal).sum())

    def solve(self, right: Array) -> Array:
        return np.asarray((right.T * self._inverse).T)

    def inverse_at(self, j: int, k: int) -> Array:
        return self._inverse.take(self._places)

    def solve_rows(self, loadings: Array) -> Array:
        return np.asarray(loadings * self.inverse_at(0, 0))

    def forms(self, rows: Any) -> Array:
        return np.asarray(rows.power(2) @ self._inverse)


class _Blocks:
    """A split of a symmetric matrix into blocks that share no entry. Those of one size are inverted together."""

    def __init__(self, labels: Array) -> None:
        sizes = np.bincount(labels)[labels]
        order = np.lexsort((labels, sizes))
        self._members = [order[sizes[order] == size].reshape(-1, size) for size in np.unique(sizes).tolist()]
        self.largest = int(sizes.max(initial=0))

    def invert(self, matrix: Any) -> tuple[Any, float]:
        """The sparse inverse of a sparse positive definite matrix, and the logarithm of its determinant."""
        from scipy.sparse import csr_array

        entries, log_det = [], 0.0
        for members in self._members:
            count, size = members.shape
            rows, columns = members.repeat(size, axis=1).ravel(), np.tile(members, size).ravel()
            blocks = matrix[rows, columns].reshape(count, size, size)
            roots = np.sqrt(blocks) if size == 1 else np.linalg.cholesky(blocks)
            log_det += 2 * float(np.log(roots.diagonal(axis1=1, axis2=2)).sum())
            entries.append(((1 / blocks if size == 1 else np.linalg.inv(blocks)).ravel(), rows, columns))
        values, rows, columns = map(np.concatenate, zip(*entries, strict=True))
        return csr_array((values, (rows, columns)), matrix.shape), log_det


class _Pattern:
    """The entries of M that can differ from 0, and the entry that each pair of a row's effects adds to."""

    def __init__(self, places: Array, first: int, size: int) -> None:
        from scipy.sparse import csr_array
        from scipy.sparse.csgraph import connected_components

        self.first, self.size, (k, count) = first, size, places.shape
        require_memory(4 * k * k * count, f"A model with {k} random effects in each row", "Use fewer random slopes.")
        keys = np.append(np.arange(size) * (size + 1), places[:, None] * size + places)
        keys, entries = np.unique(keys, return_inverse=True)
        self.diagonal, self.entries = entries[:size], entries[size:].reshape(k, k, count)
        self.rows, self.columns = np.divmod(keys, size)
        self.starts = self.rows.searchsorted(np.arange(size + 1))
        links = csr_array((np.ones(len(keys)), self.columns, self.starts), (size, size))
        self.levels = _Blocks(connected_components(links[:first, :first], directed=False)[1])
        # Nested groupings fall apart into a block for each outermost level. Crossed ones are all linked.
        self.others = _Blocks(connected_components(links, directed=False)[1][first:])
        self.is_dense = size - first <= max(_DENSE_EFFECTS, 2 * self.others.largest)
        if self.others.largest > MOST_COUPLED_EFFECTS:
            raise DataError(
                f"Beside its largest grouping the model has {self.others.largest:,} crossed effects, and glmer() takes "
                f"{MOST_COUPLED_EFFECTS:,}. Pool levels, or drop a random term."
            )
        require_memory(4 * (size - first) * self.others.largest, "The matrix of the crossed effects")


class _Eliminated:
    """M = [D B; B' C], with the first grouping's D eliminated level by level. That leaves S = C - B'D⁻¹B."""

    def __init__(self, pattern: _Pattern, loadings: Array, weights: Array) -> None:
        from scipy.linalg import cho_factor
        from scipy.sparse import csr_array

        self._pattern, first = pattern, pattern.first
        values = np.bincount(
            pattern.entries.ravel(), (loadings[:, None] * (loadings * weights)).ravel(), len(pattern.rows)
        )
        values[pattern.diagonal] += 1
        matrix = csr_array((values, pattern.columns, pattern.starts), (pattern.size,) * 2)
        self._own, self.log_det = pattern.levels.invert(matrix[:first, :first])
        coupling = matrix[:first, first:]
        self._reach = self._own @ coupling
        """T = D⁻¹B."""
        taken = coupling.T @ self._reach
        if pattern.is_dense:
            with dense_factorisation(matrix.shape[0] - first):
                self._rest = cho_factor(matrix[first:, first:].toarray() - taken.toarray(), check_finite=False)
            self.log_det += 2 * float(np.log(self._rest[0].diagonal()).sum())
        else:
            self._rest, log_det = pattern.others.invert(matrix[first:, first:] - taken)
            self.log_det += log_det

    def _solve_rest(self, right: Array) -> Array:
        from scipy.linalg import cho_solve

        return np.asarray(
            cho_solve(self._rest, right, check_finite=False) if self._pattern.is_dense else self._rest @ right
        )

    def solve(self, right: Array) -> Array:
        own, others = right[: self._pattern.first], right[self._pattern.first :]
        others = self._solve_rest(others - self._reach.T @ own)
        return np.concatenate([self._own @ own - self._reach @ others, others])

    @cached_property
    def _rest_inverse(self) -> Any:
        width = self._pattern.size - self._pattern.first
        return np.ascontiguousarray(self._solve_rest(np.eye(width))) if self._pattern.is_dense else self._rest

    def forms(self, rows: Any) -> Array:
        first, forms = self._pattern.first, np.empty(rows.shape[0])
        step = max(
            _RUN_VALUES // (1 + self._pattern.size - first if self._pattern.is_dense else self._pattern.others.largest),
            1,
        )
        for start in range(0, len(forms), step):
            own, others = rows[start : start + step, :first], rows[start : start + step, first:]
            left = others - own @ self._reach
            forms[start : start + step] = own.multiply(own @ self._own).sum(axis=1) + left.multiply(
                left @ self._rest_inverse
            ).sum(axis=1)
        return forms

    @cached_property
    def _inverse(self) -> Array:
        """M⁻¹ = [D⁻¹ + TS⁻¹T', -TS⁻¹; -S⁻¹T', S⁻¹] at the entries of the pattern."""
        from scipy.sparse import csr_array

        pattern, first, width = self._pattern, self._pattern.first, self._pattern.size - self._pattern.first
        rows, columns, inverse = pattern.rows, pattern.columns, np.zeros(len(pattern.rows))
        own = np.flatnonzero((rows < first) & (columns < first))
        inverse[own] = self._own[rows[own], columns[own]]
        if not width:
            return inverse
        rest = self._rest_inverse
        across, among = np.flatnonzero((rows < first) & (columns >= first)), (rows >= first) & (columns >= first)
        step = max(_RUN_VALUES // width, 1) if pattern.is_dense else first
        for start in range(0, first, step):
            run = across[slice(*rows[across].searchsorted([start, start + step]))]
            if len(run):
                inverse[run] = -(self._reach[start : start + step] @ rest)[rows[run] - start, columns[run] - first]
        # TS⁻¹ matters to a level's own block only where T has entries.
        spread = csr_array((inverse[across], (rows[across], columns[across] - first)), (first, width))
        inverse[own] -= spread[rows[own]].multiply(self._reach[columns[own]]).sum(axis=1)
        inverse[among] = rest[rows[among] - first, columns[among] - first]
        return inverse

    def inverse_at(self, j: int, k: int) -> Array:
        return np.asarray(self._inverse.take(self._pattern.entries[min(j, k), max(j, k)]))

    def solve_rows(self, loadings: Array) -> Array:
        return np.array(
            [sum(self.inverse_at(j, k) * row for k, row in enumerate(loadings)) for j in range(len(loadings))]
        )
