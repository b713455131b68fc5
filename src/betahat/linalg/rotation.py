"""Rows of a design with a large factor in orthonormal coordinates, where each has few entries."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.linalg.bordered import Arrowhead, Bordered, Operator, Symmetric
from betahat.linalg.grouping import grouped_sums
from betahat.linalg.matrices import Matrix
from betahat.linalg.products import cross_product

# Speed thresholds.
_SMALL_MATRIX = 250_000  # entries up to which a dense matrix is quicker than its blocks
_BLOCK_VALUES = 2**20


@dataclass(frozen=True)
class RotatedRows:
    """Z root. The eliminated coordinates come first, and a row has at most one of them."""

    root: Bordered
    places: Array
    """Which one that is."""
    values: Array
    """Its value, and then the other coordinates."""

    def squares(self) -> Array:
        """Each row's squared length: its leverage, before weighting."""
        return np.asarray(np.einsum("ij,ij->j", self.values, self.values))

    def gram(self, weights: Array) -> Arrowhead:
        """The weighted Gram matrix of the rows."""
        sums = grouped_sums(self.places, len(self.root.columns), self.values, self.values[0] * weights)
        panel = np.concatenate([sums[1:].T, cross_product(self.values[1:], weights)])
        return Arrowhead(self.root.columns, sums[0], self.root.rest, panel)

    def loadings(self) -> Bordered:
        """The rows, for their lengths and quadratic forms alone: unlike a factor's, they share their columns."""
        root, count = self.root, len(self.places)
        shape, columns = (count, root.shape[1]), root.columns[self.places]
        return Bordered(shape, np.arange(count), columns, self.values[0], root.rest, self.values[1:].T)


@dataclass(frozen=True)
class Rotation:
    """Takes blocks of rows to the orthonormal coordinates of a bordered `root`."""

    root: Bordered
    with_places: Array

    @staticmethod
    def by(root: Operator) -> Rotation | None:
        """None for a root without eliminated columns."""
        return Rotation(root, root.with_places()) if isinstance(root, Bordered) and len(root.rows) else None

    def of(self, x: Matrix) -> RotatedRows:
        rotated = x.times(self.with_places)
        return RotatedRows(self.root, rotated[0].astype(np.intp), rotated[1:])


def rotated_products(root: Bordered, rows: Any, signs: Array) -> Symmetric:
    """root' rows' diag(signs) rows root, for sparse `rows`."""
    products, step = np.zeros(root.panel.shape), max(_BLOCK_VALUES // max(len(root.rest), 1), len(root))
    for start in range(0, len(signs), step):
        part = rows[start : start + step]
        products += part.T @ (part @ root.panel * signs[start : start + step, None])
    spread = rows[:, root.rows].multiply(root.values).T.tocsr()
    total = Arrowhead(root.columns, signs, root.rest, root.T @ products, spread)
    return total.to_dense() if len(total) ** 2 <= max(spread.nnz, _SMALL_MATRIX) else total
