"""Rows of a design with a large factor in orthonormal coordinates, where each has few entries."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.linalg.bordered import Arrowhead, Bordered
from betahat.linalg.grouping import grouped_sums
from betahat.linalg.matrices import Matrix
from betahat.linalg.products import cross_product

_SMALL_MATRIX = 250_000


@dataclass(frozen=True)
class RotatedRows:
    """Z root. The absorbed coordinates come first, and a row has at most one of them."""

    root: Bordered
    places: Array
    """Which one that is."""
    values: Array
    """Its value, and then the other coordinates."""

    def squares(self) -> Array:
        return np.asarray(np.einsum("ij,ij->j", self.values, self.values))

    def gram(self, weights: Array) -> Array:
        sums = grouped_sums(self.places, len(self.root.columns), self.values, self.values[0] * weights)
        panel = np.concatenate([sums[1:].T, cross_product(self.values[1:], weights)])
        return Arrowhead(self.root.columns, sums[0], self.root.rest, panel).as_array()

    def loadings(self) -> Array:
        """The rows, for their lengths and quadratic forms alone: unlike a factor's, they share their columns."""
        root, count = self.root, len(self.places)
        shape, columns = (count, root.shape[1]), root.columns[self.places]
        return Bordered(shape, np.arange(count), columns, self.values[0], root.rest, self.values[1:].T).as_array()

    def absorbed(self, weights: Array) -> Any:
        """The absorbed coordinates of the weighted rows, as a sparse matrix with a row for each."""
        from scipy.sparse import csr_array

        count = len(self.places)
        return csr_array((self.values[0] * weights, self.places, np.arange(count + 1)), (count, len(self.root.columns)))


@dataclass(frozen=True)
class Rotation:
    root: Bordered
    with_places: Array

    @staticmethod
    def by(root: Array) -> Rotation | None:
        """None for a root that is dense."""
        return Rotation(root, root.with_places()) if isinstance(root, Bordered) else None

    def of(self, x: Matrix) -> RotatedRows:
        rotated = x.times(self.with_places)
        return RotatedRows(self.root, rotated[0].astype(np.intp), rotated[1:])

    def outer_products(self, parts: list[tuple[float, Any, Array]]) -> Array:
        """Σ sign v v' over vectors given as a sign, sparse rows of absorbed coordinates, and columns of the others."""
        from scipy.sparse import vstack

        panel = sum(sign * np.concatenate([own.T @ rest.T, cross_product(rest)]) for sign, own, rest in parts)
        signs = np.concatenate([np.full(own.shape[0], sign) for sign, own, _ in parts])
        spread = vstack([own for _, own, _ in parts]).T.tocsr()
        total = Arrowhead(self.root.columns, signs, self.root.rest, np.asarray(panel), spread).as_array()
        return np.asarray(total) if len(total) ** 2 <= max(spread.nnz, _SMALL_MATRIX) else total
