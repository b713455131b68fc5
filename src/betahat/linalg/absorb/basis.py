"""An orthonormal basis Q of the absorbed columns, for the leverages that HC2, HC3 and CR2 correct for.

The largest term's own columns, scaled within each level, are its first part Q₁. The other terms' residuals on those
are sparse, U = D₂ - Q₁ Q₁'WD₂, and have the Gram matrix S. The second part Q₂ has Q₂Q₂' = US⁻U'.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import lapack

from betahat.arrays import Array
from betahat.linalg.absorb.equations import LevelEquations, table_product
from betahat.linalg.absorb.rank import pivoted_cholesky
from betahat.linalg.crosstab import LevelColumns
from betahat.linalg.triangular import invert_upper

MOST_IN_BASIS = 6000
"""The most levels outside the largest term: their matrix takes 0.3 GB, and some seconds to invert."""

# Speed thresholds.
_GATHER_COST = 150  # dense multiplications in the time that one entry is looked up in
_BATCH_VALUES = 2**20


@dataclass(frozen=True)
class LevelBasis:
    """Its memory is the square, and its time the cube, of the number of levels outside the largest term."""

    equations: LevelEquations
    links: Any
    """Q₁'WD₂, with D₂ scaled within each level. Sparse."""
    inverse: Array
    """A generalised inverse of S, for D₂ so scaled."""

    @staticmethod
    def of(equations: LevelEquations) -> LevelBasis:
        """The basis under the weights of these equations."""
        from scipy.sparse import csr_array, hstack

        empty = csr_array((equations.terms[equations.largest].width, 0))
        links = hstack([empty, *map(csr_array, equations.scaled_links())], "csr")
        inverse = np.zeros((equations.size, equations.size))
        if equations.size:
            triangle, columns = pivoted_cholesky(equations)
            if len(columns):
                upper = lapack.dpotri(triangle, overwrite_c=True)[0]
                inverse[np.ix_(columns, columns)] = upper + np.triu(upper, 1).T
        return LevelBasis(equations, links, inverse)

    def root(self) -> Array:
        """Columns R with RR' = `inverse`, so that Q₂ = UR."""
        size = self.equations.size
        triangle, columns = pivoted_cholesky(self.equations) if size else (np.zeros((0, 0)), np.zeros(0, np.intp))
        root = np.zeros((size, len(columns)))
        root[columns] = invert_upper(triangle)
        return root

    def scaled(self, columns: Sequence[LevelColumns]) -> tuple[Any, Any]:
        """Q₁ and the scaled D₂ on these rows, as sparse matrices."""
        from scipy.sparse import csr_array, hstack

        parts = [own.matrix() @ term.sparse_root for own, term in zip(columns, self.equations.terms, strict=True)]
        largest = parts.pop(self.equations.largest)
        return largest, hstack([csr_array((largest.shape[0], 0)), *parts], "csr")

    def projection(self, columns: Sequence[LevelColumns], weights: Array | None) -> Callable[[Array], Array]:
        """QQ'W, for k x n values on all the rows."""
        largest, others = self.scaled(columns)

        def fitted(values: Array) -> Array:
            weighted = (values if weights is None else values * weights).T
            first = largest.T @ weighted
            second = self.inverse @ (others.T @ weighted - self.links.T @ first)
            return np.asarray(largest @ (first - self.links @ second) + others @ second).T

        return fitted

    def quadratic(self, columns: Sequence[LevelColumns]) -> Array:
        """d'(D'WD)⁻d for each row d. Times the row's weight, it is its leverage on the effects."""
        return self.squares(*self.scaled(columns))

    def squares(self, largest: Any, others: Any) -> Array:
        """The squared length of each row of Q, from the two parts that `scaled` gives."""
        squares = np.asarray(largest.multiply(largest).sum(axis=1))
        if self.equations.size:
            step = max(1, 4 * _BATCH_VALUES // (1 + int(np.diff(self.links.indptr).max())))
            for start in range(0, len(squares), step):
                run = slice(start, start + step)
                squares[run] += _row_forms(others[run] - largest[run] @ self.links, self.inverse)
        return squares

    @staticmethod
    def products(largest: Any, others: Any, dense: Array, weights: Array) -> tuple[Any, ...]:
        """The blocks of [Q₁ D₂]' Λ [Q₁ D₂ X] on some rows, for Λ = diag(weights) and k x n values X. Mergeable."""
        first, second = (part.multiply(weights[:, None]).T.tocsr() for part in (largest, others))
        return first @ largest, first @ others, second @ others, first @ dense.T, second @ dense.T

    def square_of(self, products: tuple[Any, ...]) -> float:
        """‖Q'ΛQ‖² + 2‖Q'ΛX‖², from the sum of `products` over all rows."""
        first, across, second, first_dense, second_dense = products
        total = float(first.data @ first.data + 2 * np.vdot(first_dense, first_dense))
        if not self.equations.size:
            return total
        # The same products with U in place of D₂.
        mixed, sums = (across - first @ self.links).tocsr(), second_dense - self.links.T @ first_dense
        own = self.inverse @ (second.toarray() - _dense_product(self.links, mixed) - _dense_product(across, self.links))
        crossed = np.vdot(self.inverse, _dense_product(mixed, mixed)) + np.vdot(sums, self.inverse @ sums)
        return total + float(2 * crossed + np.einsum("ij,ji->", own, own))


def _dense_product(left: Any, right: Any) -> Array:
    """left' right, for sparse matrices."""
    product = table_product(left, right)
    return product if isinstance(product, np.ndarray) else np.asarray(product.toarray())


def _row_forms(rows: Any, middle: Array) -> Array:
    """u' middle u for each sparse row u."""
    lengths, forms, size = np.diff(rows.indptr), np.zeros(rows.shape[0]), len(middle)
    order = np.argsort(lengths, kind="stable")
    for alike in np.split(order, np.flatnonzero(np.diff(lengths[order])) + 1):
        length = int(lengths[alike[0]])
        is_dense = _GATHER_COST * length**2 > size**2
        step = max(1, _BATCH_VALUES // (size if is_dense else 1 + length**2))
        for chosen in np.split(alike, range(step, len(alike), step)):
            if is_dense:
                values = rows[chosen].toarray()
                forms[chosen] = np.einsum("ij,ij->i", values @ middle, values)
            else:
                entries = rows.indptr[chosen, None] + np.arange(length)
                places, values = rows.indices[entries].astype(np.intp), rows.data[entries]
                blocks = middle.take(places[:, :, None] * size + places[:, None])
                forms[chosen] = np.einsum("ij,ij->i", np.einsum("ijk,ik->ij", blocks, values), values)
    return forms
