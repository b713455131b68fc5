"""A direct solver for the levels' equations where iteration is slow: a band matrix with a dense border.

Levels that few rows link are what makes iteration slow. Where they link only to their neighbours, as firms do that
trade workers locally, the reverse Cuthill-McKee order gathers the matrix into a narrow band. Where they hang from a
well connected core, they can be eliminated first with little fill. Levels that are linked to very many others, such as
years, form the border. Unlike a general sparse factorisation, this one knows its cost before it starts.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg

from betahat.arrays import Array, places_in
from betahat.runtime.threads import dense_factorisation

MOST_ENTRIES = 2**26
"""The largest matrix or factor that is formed: 0.5 GB."""
_ALL_DENSE = 400  # a speed threshold: up to this size, looking for a band gains nothing
_DEAR_BAND = 20_000  # multiplications for each entry of the matrix, from which eliminating first is worth a try
_FEW_LINKS = 40
_LEAST_SHARE = 0.01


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


@dataclass(frozen=True)
class _Round:
    """Unknowns that are not linked to each other, and so are eliminated at once."""

    chosen: Array
    others: Array
    pivots: Array
    multipliers: Any
    """Sparse, others x chosen."""


class DirectSolver:
    """Plans the factorisation of a positive semi-definite matrix, so that its cost is known, and then makes it.

    A `ridge` of the size of rounding makes the matrix definite, whatever its null space.
    """

    def __init__(self, matrix: Any, ridge: float) -> None:
        self._core, self._ridge, self._rounds = matrix, ridge, list[_Round]()
        self._factor: BorderedBand | None = None
        self.ordering = Ordering.of(matrix)
        if not isinstance(matrix, np.ndarray) and self.ordering.operations > _DEAR_BAND * matrix.nnz:
            rounds, core = _eliminate_sparse(matrix, ridge)
            if (ordering := Ordering.of(core)).operations < self.ordering.operations:
                self._core, self._rounds, self.ordering = core, rounds, ordering

    def factorise(self) -> bool:
        """Whether it succeeds. Rounding can need a larger ridge."""
        for multiple in (1, 30, 1000):
            with suppress(np.linalg.LinAlgError):
                self._factor, self._core = BorderedBand(self._core, self.ordering, multiple * self._ridge), None
                return True
        return False

    def solve(self, right: Array) -> Array:
        """The solution for one right-hand side."""
        assert self._factor is not None
        eliminated = []
        for each in self._rounds:
            eliminated.append(right[each.chosen])
            right = right[each.others] - each.multipliers @ eliminated[-1]
        solution = self._factor.solve(right)
        for each, own in zip(reversed(self._rounds), reversed(eliminated), strict=True):
            known, solution = solution, np.empty(len(solution) + len(own))
            solution[each.others], solution[each.chosen] = known, own / each.pivots - known @ each.multipliers
        return solution


def _eliminate_sparse(matrix: Any, ridge: float) -> tuple[list[_Round], Any]:
    """Eliminate, round by round, the unknowns that have fewer links than all their neighbours; and give the rest."""
    from scipy.sparse import diags_array, eye_array

    rng, rounds, most = np.random.default_rng(0), [], min(8 * matrix.nnz, MOST_ENTRIES)
    matrix = (matrix + ridge * eye_array(matrix.shape[0])).tocsr()
    while (size := matrix.shape[0]) > _ALL_DENSE and matrix.nnz <= most and np.diff(matrix.indptr).all():
        links = np.diff(matrix.indptr)
        keys = links + rng.random(size)
        is_chosen = (keys <= np.minimum.reduceat(keys[matrix.indices], matrix.indptr[:-1])) & (links <= _FEW_LINKS)
        is_chosen[0] = False  # some core must remain
        chosen, others = np.flatnonzero(is_chosen), np.flatnonzero(~is_chosen)
        if len(chosen) < _LEAST_SHARE * size:
            break
        pivots, rows = np.maximum(matrix.diagonal()[chosen], ridge), matrix[others]
        across = rows[:, chosen]
        rounds.append(_Round(chosen, others, pivots, across @ diags_array(1 / pivots)))
        matrix = (rows[:, others] - rounds[-1].multipliers @ across.T).tocsr()
    return rounds, matrix
