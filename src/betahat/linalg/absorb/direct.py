"""A direct solver for the levels' equations where iteration is slow: a band matrix with a dense border.

Levels that few rows link, such as firms that trade workers only with their neighbours, are what makes iteration slow.
They are also what lets the reverse Cuthill-McKee order gather the matrix into a narrow band. Levels that are linked
to very many others, such as years, form the border.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg

from betahat.arrays import Array, places_in
from betahat.runtime.threads import dense_factorisation

MOST_ENTRIES = 2**26
"""The largest matrix or factor that is formed: 0.5 GB."""
_ALL_DENSE = 400  # a speed threshold: up to this size, looking for a band gains nothing


@dataclass(frozen=True)
class Ordering:
    """The unknowns of a symmetric matrix, split into those of a band, in its order, and those of the border."""

    band: Array
    border: Array
    bandwidth: int

    @staticmethod
    def of(matrix: Any) -> Ordering:
        """The cheaper of a bordered band and a dense factor."""
        from scipy.sparse.csgraph import reverse_cuthill_mckee

        size = matrix.shape[0]
        dense = Ordering(np.arange(0), np.arange(size), 0)
        if isinstance(matrix, np.ndarray) or size <= _ALL_DENSE:
            return dense
        # The rule by which approximate minimum degree calls a row dense (Amestoy, Davis and Duff, 2004).
        crowded = np.diff(matrix.indptr) > min(10 * math.sqrt(size), size / 4)
        inner = np.flatnonzero(~crowded)
        if not len(inner):
            return dense
        links = matrix[inner][:, inner]
        order = reverse_cuthill_mckee(links, symmetric_mode=True)
        places, links = places_in(order, len(inner)), links.tocoo()
        width = int((places[links.row] - places[links.col]).max(initial=0))
        banded = Ordering(inner[order], np.flatnonzero(crowded), width)
        return banded if banded.operations < dense.operations else dense

    @property
    def entries(self) -> int:
        """The size of the factor."""
        return len(self.band) * (self.bandwidth + 1 + len(self.border)) + len(self.border) ** 2

    @property
    def operations(self) -> float:
        """About how many multiplications the factorisation takes."""
        return len(self.band) * (self.bandwidth + 2 * len(self.border)) ** 2 + len(self.border) ** 3 / 3


class BorderedBand:
    """The Cholesky factor of a positive semi-definite matrix with `ridge` added to its diagonal.

    It raises `LinAlgError` where rounding in the matrix exceeds the ridge.
    """

    def __init__(self, matrix: Any, ordering: Ordering, ridge: float) -> None:
        self._band, self._border = band, border = ordering.band, ordering.border
        if len(band):
            rows = matrix[band]
            inner = rows[:, band].tocoo()
            lower = inner.row >= inner.col
            packed = np.zeros((ordering.bandwidth + 1, len(band)), order="F")
            packed[(inner.row - inner.col)[lower], inner.col[lower]] = inner.data[lower]
            packed[0] += ridge
            self._packed = linalg.cholesky_banded(packed, overwrite_ab=True, lower=True, check_finite=False)
            self._across = self._half_solve(rows[:, border].toarray(order="F"), "N")
            corner = matrix[border][:, border].toarray() - self._across.T @ self._across
        else:
            corner = matrix.copy() if isinstance(matrix, np.ndarray) else matrix.toarray()
        corner[np.diag_indices_from(corner)] += ridge
        with dense_factorisation(len(corner)):
            self._corner = linalg.cho_factor(corner.T, overwrite_a=True, check_finite=False)

    def _half_solve(self, right: Array, transposed: str) -> Array:
        return np.asarray(linalg.lapack.dtbtrs(self._packed, right, "L", transposed)[0]) if right.size else right

    def solve(self, right: Array) -> Array:
        """The solution for one right-hand side."""
        if not len(self._band):
            return np.asarray(linalg.cho_solve(self._corner, right, check_finite=False))
        half, solution = self._half_solve(right[self._band], "N"), np.empty(len(right))
        solution[self._border] = linalg.cho_solve(
            self._corner, right[self._border] - half @ self._across, check_finite=False
        )
        solution[self._band] = self._half_solve(half - self._across @ solution[self._border], "T")
        return solution
