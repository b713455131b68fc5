"""Sums within the occupied cells of a cross of factors, of which there can be as many as rows. Mergeable."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.arrays import Array, places_in
from betahat.data.columns import Categories, as_categories, concatenate
from betahat.linalg.grouping import cell_codes, membership

# Speed thresholds.
_LEAST_BACKLOG = 2**21  # values that may wait before the parts are merged
_SPARSE_WIDTH = 4  # the values that a sparse cell is taken to hold


@dataclass(frozen=True)
class Cells:
    """Sums by cell, in parts from several blocks of rows. A cell may occur in more than one part until `total`."""

    ways: list[list[Categories]]
    """For each factor, its level in each cell of each part."""
    parts: list[Any]
    """Dense or sparse, with a row for each cell."""

    @staticmethod
    def of(factors: list[Categories], grouped: Callable[[Array, int], Any]) -> Cells:
        """`grouped(codes, count)` gives the sums, once the rows' cells are numbered."""
        codes, sizes = [factor.codes for factor in factors], [len(factor.levels) for factor in factors]
        cells = as_categories(cell_codes(range(len(factors)), codes, sizes))
        example = places_in(cells.codes, len(cells.levels))
        sums = grouped(cells.codes.astype(np.intp, copy=False), len(example))
        return Cells([[factor[example]] for factor in factors], [sums])

    def __add__(self, other: Cells) -> Cells:
        joined = Cells([a + b for a, b in zip(self.ways, other.ways, strict=True)], self.parts + other.parts)
        waiting = sum(part.shape[0] for part in joined.parts[1:])
        # Settling only when the backlog has grown keeps both the time and the memory linear in the cells.
        first = joined.parts[0]
        width = max(first.shape[1], 1) if isinstance(first, np.ndarray) else _SPARSE_WIDTH
        return joined.settled() if waiting > max(4 * first.shape[0], _LEAST_BACKLOG // width) else joined

    def __reduce__(self) -> tuple[object, ...]:
        settled = self.settled()
        return Cells, (settled.ways, settled.parts)

    def settled(self) -> Cells:
        """The same sums in one part, with each cell once."""
        from scipy.sparse import vstack

        if len(self.parts) == 1:
            return self

        def grouped(codes: Array, count: int) -> Any:
            rows = np.concatenate(self.parts) if isinstance(self.parts[0], np.ndarray) else vstack(self.parts, "csr")
            return membership(codes, count).tocsr() @ rows

        return Cells.of(list(map(concatenate, self.ways)), grouped)

    def total(self) -> Any:
        """The sums, with one row for each occupied cell."""
        return self.settled().parts[0]
