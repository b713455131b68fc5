"""Crossed groupings whose levels fall into sets that share no row, as when two factors are crossed within subjects.

Σ is then block diagonal, and each block is eliminated on its own, so the time is linear in the number of sets.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from betahat.arrays import Array
from betahat.models.mixed.cross_products import CrossProducts
from betahat.models.mixed.crossed import Crossed
from betahat.models.mixed.elimination import Elimination


class Apart(Elimination):
    """Σ for products that have several `parts`."""

    def __init__(self, products: CrossProducts, directions: Sequence[Array], theta: Array) -> None:
        super().__init__(products, directions, theta)
        self._levels = [levels for levels, _ in products.parts]
        self._parts = [Crossed(own, directions, theta) for _, own in products.parts]
        self.log_det = sum(part.log_det for part in self._parts)

    def _split(self, vectors: Sequence[Array]) -> list[list[Array]]:
        return [[own.take(at, axis=-1) for own, at in zip(vectors, levels, strict=True)] for levels in self._levels]

    def _joined(self, parts: Sequence[Sequence[Array]]) -> list[Array]:
        joined = [np.empty((*own.shape[:-1], size)) for own, size in zip(parts[0], self.products.sizes, strict=True)]
        for part, levels in zip(parts, self._levels, strict=True):
            for whole, own, at in zip(joined, part, levels, strict=True):
                whole[..., at] = own
        return joined

    def forward(self, sums: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        found = [part.forward(own) for part, own in zip(self._parts, self._split(sums), strict=True)]
        return self._joined([before for before, _ in found]), self._joined([after for _, after in found])

    def backward(self, partial: Sequence[Array]) -> list[Array]:
        return self._joined([part.backward(own) for part, own in zip(self._parts, self._split(partial), strict=True)])

    def traces(self) -> Array:
        return np.asarray(sum(part.traces() for part in self._parts))

    def squared_traces(self, exact: bool) -> Array:
        """Always exact: within a small set, the blocks off the diagonal of K are not small."""
        return np.asarray(sum(part.squared_traces(True) for part in self._parts))

    def conditional_variances(self, codes: Sequence[Array], columns: Sequence[Array]) -> Array:
        total = np.zeros(len(codes[0]))
        for part, levels in zip(self._parts, self._levels, strict=True):
            places = [np.minimum(at.searchsorted(own), len(at) - 1) for at, own in zip(levels, codes, strict=True)]
            inside = [at[place] == own for at, place, own in zip(levels, places, codes, strict=True)]
            if len(rows := np.flatnonzero(np.any(inside, axis=0))):
                masked = [own[:, rows] * mask[rows] for own, mask in zip(columns, inside, strict=True)]
                total[rows] += part.conditional_variances([place[rows] for place in places], masked)
        return total
