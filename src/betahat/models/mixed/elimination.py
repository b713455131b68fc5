"""Σ = I + ZΓZ' for a mixed model, and its derivatives, from cross-products alone.

Γ is block diagonal, with one small covariance matrix for all levels of a grouping, relative to σ². A subclass solves
with Σ by eliminating the groupings in turn. The parameters θ are linear: a grouping's matrix is the sum of θᵢEᵢ over
its `directions` Eᵢ. K stands for Z'Σ⁻¹Z, which is never formed.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from betahat.arrays import Array
from betahat.models.mixed.blocks import flat, mapped, paired_traces
from betahat.models.mixed.cross_products import CrossProducts
from betahat.models.reml.parameters import spans_of

_BATCH_VALUES = 2**17  # of vectors that are solved for together: they stay in cache
_MILD_SHRINKAGE = 1e-4
"""Below this, I - S'ZHZ'S has lost four digits to cancellation, and is summed from positive parts instead."""


class Elimination(ABC):
    """A `RowCovariance` for random effects."""

    log_det: float

    def __init__(self, products: CrossProducts, directions: Sequence[Array], theta: Array) -> None:
        self.products, self.directions = products, directions
        self.spans = spans_of([len(own) for own in directions])
        self.covariances = self.matrices(theta)

    def matrices(self, theta: Array) -> list[Array]:
        """Each grouping's covariance matrix at θ."""
        parts = zip(self.spans, self.directions, strict=True)
        return [(theta[span] @ flat(own)).reshape(own.shape[1:]) for span, own in parts]

    @abstractmethod
    def forward(self, sums: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        """From Z'y by grouping: Z'Σ⁻¹y with only the earlier groupings in Σ, and with its own as well."""

    @abstractmethod
    def backward(self, partial: Sequence[Array]) -> list[Array]:
        """From the second result of `forward`: Z'Σ⁻¹y."""

    @abstractmethod
    def traces(self) -> Array:
        """tr(KEᵢ) for each parameter."""

    @abstractmethod
    def squared_traces(self, exact: bool) -> Array:
        """tr(KEᵢKEⱼ) for each pair of parameters. Unless `exact`, K may be cut down to its diagonal blocks."""

    @abstractmethod
    def conditional_variances(self, codes: Sequence[Array], columns: Sequence[Array]) -> Array:
        """Var(z'b | y) / σ² with β known, for rows z given by each grouping's codes and its q x n columns."""

    def _only_blocks(self) -> Array:
        """K, where there is one grouping only."""
        return self.forward([self.products.grams[0].swapaxes(0, 1)])[1][0]

    @cached_property
    def _forward_basis(self) -> tuple[list[Array], list[Array]]:
        return self.forward(self.products.sums)

    @cached_property
    def gram(self) -> Array:
        """S'Σ⁻¹S."""
        before, after = self._forward_basis
        parts = zip(before, self.covariances, after, strict=True)
        first, *later = (flat(sums) @ flat(mapped(covariance, own)).T for sums, covariance, own in parts)
        gram = np.eye(len(first)) - first
        if np.linalg.eigvalsh(gram)[0] < _MILD_SHRINKAGE:
            within, coefficients = self.products.within_first
            gram = within + flat(coefficients) @ flat(after[0]).T
        gram = gram - sum(later)
        return np.asarray((gram + gram.T) / 2)

    @cached_property
    def scores(self) -> list[Array]:
        """Z'Σ⁻¹S by grouping. Γ times it gives the predicted effects."""
        return self.backward(self._forward_basis[1])

    def _times_k(self, place: int, vectors: Array) -> list[Array]:
        return self.backward(self.forward(self.products.times(place, vectors))[1])

    def slopes(self) -> tuple[Array, Array]:
        """See `RowCovariance`."""
        parts = zip(self.directions, self.scores, strict=True)
        return self.traces(), np.array([flat(own) @ flat(mapped(e, own)).T for each, own in parts for e in each])

    def _score_products(self, mix: Array) -> Array:
        """tr(mix' U'EᵢKEⱼU mix), where U is `scores`."""
        result = np.zeros((self.spans[-1].stop,) * 2)
        step = max(1, _BATCH_VALUES // (len(result) * sum(own[0].size for own in self.scores)))
        if not mix.size:
            return result
        mixed = [(mix.T @ flat(own)).reshape(-1, *own.shape[1:]) for own in self.scores]
        if len(mixed) == 1:  # K is block diagonal.
            squares, (each,) = np.einsum("cil,cjl->ijl", mixed[0], mixed[0]), self.directions
            return paired_traces(self._only_blocks(), squares, each, each)
        for start in range(0, mix.shape[1], step):
            parts = zip(self.directions, mixed, strict=True)
            moved = [mapped(each[:, None], own[start : start + step]) for each, own in parts]
            for place, (span, vectors) in enumerate(zip(self.spans, moved, strict=True)):
                images = self._times_k(place, vectors.reshape(-1, *vectors.shape[2:]))
                for other, image, others in zip(self.spans, images, moved, strict=True):
                    result[span, other] += image.reshape(len(vectors), -1) @ flat(others).T
        return np.asarray((result + result.T) / 2)

    @cached_property
    def _exact_traces(self) -> Array:
        return self.squared_traces(True)

    def information(self, mix: Array, exact: bool) -> Array:
        """See `RowCovariance`."""
        traces = self._exact_traces if exact else self.squared_traces(False)
        return np.asarray(traces - 2 * self._score_products(mix))

    def curvature(self, mix: Array, exact: bool) -> Array:
        """See `RowCovariance`. Σ is linear in θ, so it has no second derivatives of its own."""
        return -self.information(mix, exact)

    def squared(self, directions: Array) -> Array:
        """See `RowCovariance`."""
        total = np.zeros_like(self.gram)
        for direction in directions:
            moved = [mapped(change, own) for change, own in zip(self.matrices(direction), self.scores, strict=True)]
            for place, vectors in enumerate(moved):
                for image, others in zip(self._times_k(place, vectors), moved, strict=True):
                    total += flat(image) @ flat(others).T
        return np.asarray((total + total.T) / 2)


class Independent(Elimination):
    """Γ = 0, where nothing has to be eliminated. It shows cheaply what the design can determine, and where to start."""

    def __init__(self, products: CrossProducts, directions: Sequence[Array]) -> None:
        super().__init__(products, directions, np.zeros(sum(map(len, directions))))
        self.log_det = 0.0

    def forward(self, sums: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        return list(sums), list(sums)

    def backward(self, partial: Sequence[Array]) -> list[Array]:
        return list(partial)

    def traces(self) -> Array:
        parts = zip(self.directions, self.products.grams, strict=True)
        return np.concatenate([flat(each) @ grams.sum(axis=-1).ravel() for each, grams in parts])

    def squared_traces(self, exact: bool) -> Array:
        result = np.empty((self.spans[-1].stop,) * 2)
        tables = {(t, t): grams for t, grams in enumerate(self.products.grams)}
        for (t, u), table in (tables | {pair: link.values for pair, link in self.products.links.items()}).items():
            traces = paired_traces(table, table, self.directions[t], self.directions[u])
            result[self.spans[t], self.spans[u]], result[self.spans[u], self.spans[t]] = traces, traces.T
        return result

    def conditional_variances(self, codes: Sequence[Array], columns: Sequence[Array]) -> Array:
        return np.zeros(len(codes[0]))
