"""Crossed groupings: the largest is eliminated level by level, and the other effects are factored as one dense matrix.

With Σ₁ holding the largest grouping alone and Γ₂ = ΛΛ' for the others, that matrix is M = I + Λ'Z₂'Σ₁⁻¹Z₂Λ.
Effects are ordered by grouping, then by column, then by level.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy.linalg import lapack
from scipy.sparse import csr_array

from betahat.arrays import Array
from betahat.models.mixed.blocks import (
    applied,
    flat,
    left_product,
    mapped,
    paired_traces,
    principal_axes,
    product,
    shrinkage,
    transposed,
)
from betahat.models.mixed.coupling import Coupling
from betahat.models.mixed.cross_products import CrossProducts
from betahat.models.mixed.elimination import Elimination
from betahat.runtime.threads import dense_factorisation

_BAND = 128  # rows of a large matrix that are transposed together, in cache
_ROW_ENTRIES = 2**17


class Crossed(Elimination):
    """Σ for groupings of any kind."""

    def __init__(self, products: CrossProducts, directions: Sequence[Array], theta: Array) -> None:
        super().__init__(products, directions, theta)
        self._coupling, self._places = products.coupling, products.other_effects
        self._shrink, self.log_det = shrinkage(products.grams[0], self.covariances[0])
        self._variance = left_product(self.covariances[0], self._shrink)
        axes = [principal_axes(covariance) for covariance in self.covariances[1:]]
        self._roots = [vectors * np.sqrt(values) for values, vectors in axes]
        self._inverse_roots = [(vectors / np.sqrt(values)).T for values, vectors in axes]
        matrix, (cells, values) = self._coupling.weighted_square(-self._variance), products.among_others
        matrix.ravel()[cells] += values
        self._scaled = self._congruent([root.T for root in self._roots], matrix)
        """M - I."""
        matrix = matrix.copy()
        matrix.ravel()[:: len(matrix) + 1] += 1
        with dense_factorisation(len(matrix)):
            self._factor, failed = lapack.dpotrf(matrix.T, lower=1, overwrite_a=1, clean=0)
        if failed:
            raise np.linalg.LinAlgError
        self.log_det += 2 * float(np.log(self._factor.diagonal()).sum())

    def _congruent(self, maps: Sequence[Array], matrix: Array) -> Array:
        """T matrix T' in place, where T applies each grouping's map at each of its levels."""
        for place, small in zip(self._places, maps, strict=True):
            if len(small) == 1:
                matrix[place] *= small
                matrix[:, place] *= small
            else:
                matrix[place] = (small @ matrix[place].reshape(len(small), -1)).reshape(-1, len(matrix))
                columns = matrix[:, place].reshape(len(matrix), len(small), -1)
                matrix[:, place] = flat(small @ columns)
        return matrix

    def _by_grouping(self, vectors: Array) -> list[Array]:
        parts = zip(self._places, self._roots, strict=True)
        return [vectors[:, place].reshape(len(vectors), len(root), -1) for place, root in parts]

    def _joined(self, maps: Sequence[Array], parts: Sequence[Array]) -> Array:
        return np.hstack([flat(mapped(small, part)) for small, part in zip(maps, parts, strict=True)])

    def forward(self, sums: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        first = applied(self._shrink, sums[0])
        passed = self._by_grouping(self._coupling.transposed_times(mapped(self.covariances[0], first)))
        others = [own - lost for own, lost in zip(sums[1:], passed, strict=True)]
        scaled = self._joined([root.T for root in self._roots], others)
        solved = self._by_grouping(lapack.dpotrs(self._factor, scaled.T, lower=1)[0].T)
        after = [mapped(inverse.T, part) for inverse, part in zip(self._inverse_roots, solved, strict=True)]
        return [sums[0], *others], [first, *after]

    def backward(self, partial: Sequence[Array]) -> list[Array]:
        effects = self._joined(self.covariances[1:], partial[1:])
        return [partial[0] - applied(self._shrink, self._coupling.times(effects)), *partial[1:]]

    @cached_property
    def _inverse(self) -> tuple[Array, Array]:
        """M⁻¹, and the diagonal of I - M⁻¹ from M⁻¹(M - I), which keeps its digits as a variance nears 0."""
        with dense_factorisation(len(self._factor)):
            inverse = lapack.dpotri(self._factor, lower=1)[0].T
        for start in range(0, len(inverse), _BAND):
            band, below = slice(start, start + _BAND), slice(start + _BAND, None)
            inverse[below, band] = inverse[band, below].T
            inverse[band, band] = np.triu(inverse[band, band]) + np.triu(inverse[band, band], 1).T
        diagonal = np.vecdot(inverse, self._scaled)
        del self._scaled
        return inverse, diagonal

    def _conditional(self) -> Array:
        """ΛM⁻¹Λ': the variance of the other effects given the data."""
        return self._congruent(self._roots, self._inverse[0].copy())

    @cached_property
    def _kept_conditional(self) -> Array:
        """`_conditional`, kept for the many blocks of a prediction. A search cannot spare the memory."""
        return self._conditional()

    @cached_property
    def _first_blocks(self) -> tuple[Array, Array]:
        """The diagonal blocks of Z₁'Σ₁⁻¹Z₁, and what the other effects take from them."""
        forms = self._coupling.forms(self._conditional())
        taken = product(product(self._shrink, forms), transposed(self._shrink))
        return product(self._shrink, self.products.grams[0]), taken

    @cached_property
    def _scaled_directions(self) -> list[Array]:
        """Λ⁻¹EᵢΛ⁻ᵀ, which go with Λ'KΛ = I - M⁻¹."""
        return [
            inverse @ each @ inverse.T for inverse, each in zip(self._inverse_roots, self.directions[1:], strict=True)
        ]

    def _table(self, t: int, u: int) -> Array:
        """M⁻¹ between two of the other groupings, as a view with the axes column, column, level, level."""
        part = self._inverse[0][self._places[t], self._places[u]]
        q, r = len(self._roots[t]), len(self._roots[u])
        return part.reshape(q, len(part) // q, r, -1).transpose(0, 2, 1, 3)

    @cached_property
    def _other_blocks(self) -> list[Array]:
        """The diagonal blocks of I - M⁻¹."""
        found = []
        for t, place in enumerate(self._places):
            blocks = -self._table(t, t).diagonal(axis1=2, axis2=3)
            blocks[np.diag_indices(len(blocks))] = self._inverse[1][place].reshape(len(blocks), -1)
            found.append(blocks)
        return found

    def _diagonal_blocks(self) -> zip[tuple[Array, Array]]:
        own, taken = self._first_blocks
        return zip([own - taken, *self._other_blocks], [self.directions[0], *self._scaled_directions], strict=True)

    def traces(self) -> Array:
        return np.concatenate([flat(each) @ blocks.sum(axis=-1).ravel() for blocks, each in self._diagonal_blocks()])

    def squared_traces(self, exact: bool) -> Array:
        result, (first, *spans) = np.zeros((self.spans[-1].stop,) * 2), self.spans
        for span, (blocks, each) in zip(self.spans, self._diagonal_blocks(), strict=True):
            result[span, span] = paired_traces(blocks, blocks, each, each)
        if not exact:
            return result
        inverse, scaled, each = self._inverse[0], self._scaled_directions, self.directions[0]
        solved = np.empty((len(each), *inverse.shape))
        for direction, out in zip(each, solved, strict=True):
            weights = product(transposed(self._shrink), left_product(direction, self._shrink))
            change = self._congruent([root.T for root in self._roots], self._coupling.weighted_square(weights))
            with dense_factorisation(len(inverse)):
                np.matmul(inverse, change, out=out)
        taken = self._first_blocks[1]
        result[first, first] += np.array([flat(solved) @ own.T.ravel() for own in solved])
        result[first, first] -= paired_traces(taken, taken, each, each)
        for t, (place, span) in enumerate(zip(self._places, spans, strict=True)):
            q = len(self._roots[t])
            sums = solved[:, place].reshape(len(each), q, -1) @ inverse[place].reshape(q, -1).T
            result[first, span] = flat(sums) @ flat(scaled[t]).T
            for u in range(t, len(spans)):
                table = self._table(t, u).copy()
                if u == t:  # The diagonal blocks are counted above.
                    table *= 1 - np.eye(table.shape[-1], dtype=np.int8)
                result[span, spans[u]] += paired_traces(table, table, scaled[t], scaled[u])
        return np.triu(result) + np.triu(result, 1).T

    def conditional_variances(self, codes: Sequence[Array], columns: Sequence[Array]) -> Array:
        pulled = applied(self._variance.take(codes[0], axis=-1), columns[0][None])[0]
        total, conditional = (pulled * columns[0]).sum(axis=0), self._kept_conditional
        sizes, width = self.products.sizes, len(conditional)
        step = max(64, _ROW_ENTRIES * sizes[0] // self._coupling.sparse.nnz)
        for start in range(0, len(total), step):
            run = slice(start, start + step)
            left = (
                -_sparse_rows(codes[0][run], pulled[:, run], sizes[0], 0, len(pulled) * sizes[0])
                @ self._coupling.sparse
            )
            for own, values, size, place in zip(codes[1:], columns[1:], sizes[1:], self._places, strict=True):
                left = left + _sparse_rows(own[run], values[:, run], size, place.start, width)
            left.sort_indices()
            entries = left.tocoo()
            total[run] += Coupling(entries.row, entries.col, entries.data[None], left.shape).forms(conditional)[0, 0]
        return np.asarray(total)


def _sparse_rows(codes: Array, values: Array, size: int, offset: int, width: int) -> csr_array:
    """Rows of Z for one grouping of `size` levels, whose effects begin at `offset`."""
    places = offset + codes[:, None] + size * np.arange(len(values))
    return csr_array((values.T.ravel(), places.ravel(), len(values) * np.arange(len(codes) + 1)), (len(codes), width))
