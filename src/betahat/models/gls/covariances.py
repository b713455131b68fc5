"""The error covariances of `gls` as the likelihood sees them: each is a `RowCovariance` at one value of θ.

In general Σ = DRD, for a correlation R and a diagonal D whose logarithm is linear in the variance parameters.
The parameters of R come first.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.linalg.crosstab import LevelColumns
from betahat.linalg.grouping import grouped_sums
from betahat.linalg.products import combine, cross_product, mixed_product
from betahat.models.gls.correlations import Correlation


class Correlated:
    """Σ = R. The search reads only the `summary` of the basis S, which is worked out once."""

    def __init__(self, correlation: Correlation, basis: Array, summary: Any) -> None:
        self.correlation, self.basis, self._summary = correlation, basis, summary
        self.log_det, self.gram = correlation.log_det, correlation.gram(summary)

    def slopes(self) -> tuple[Array, Array]:
        return self.correlation.slopes(self._summary)

    def curvature(self, mix: Array, exact: bool) -> Array:
        return self.correlation.curvature(self._summary, mix)

    def information(self, mix: Array, exact: bool) -> Array:
        return self.correlation.information(mix.T @ self.basis)

    def squared(self, directions: Array) -> Array:
        images = (self.correlation.image(direction, self.basis) for direction in directions)
        return sum((image @ self.correlation.times(image).T for image in images), np.zeros_like(self.gram))


class ByGroup:
    """Independent rows with the log standard deviation θ[g] in group g, from the Gram matrix of S in each group."""

    def __init__(self, grams: Array, sizes: Array, theta: Array) -> None:
        self._grams, self._sizes = grams * np.exp(-2 * theta)[:, None, None], sizes
        self.log_det, self.gram = 2 * float(sizes @ theta), self._grams.sum(axis=0)

    def slopes(self) -> tuple[Array, Array]:
        return 2.0 * self._sizes, 2 * self._grams

    def _squares(self, mix: Array) -> Array:
        return np.asarray(np.tensordot(self._grams, mix @ mix.T, 2))

    def curvature(self, mix: Array, exact: bool) -> Array:
        return np.diag(4 * self._squares(mix))

    def information(self, mix: Array, exact: bool) -> Array:
        return np.diag(4 * self._sizes - 8 * self._squares(mix))

    def squared(self, directions: Array) -> Array:
        return np.asarray(np.tensordot(4 * (directions * directions).sum(axis=0), self._grams, 1))


class ByPower:
    """Independent rows with the log standard deviation θ times their `feature`, which has the mean 0."""

    def __init__(self, basis: Array, feature: Array, theta: Array) -> None:
        self._basis, self._feature, self._weights = basis, feature, np.exp(-2 * theta[0] * feature)
        self.log_det, self.gram = 0.0, cross_product(basis, self._weights)

    @cached_property
    def _second(self) -> Array:
        return 4 * cross_product(self._basis, self._weights * self._feature**2)

    def slopes(self) -> tuple[Array, Array]:
        return np.zeros(1), 2 * mixed_product(self._basis, self._basis * (self._weights * self._feature))[None]

    def curvature(self, mix: Array, exact: bool) -> Array:
        return np.array([[np.sum(self._second @ mix * mix)]])

    def information(self, mix: Array, exact: bool) -> Array:
        return np.asarray(4 * self._feature @ self._feature - 2 * self.curvature(mix, exact))

    def squared(self, directions: Array) -> Array:
        return np.asarray(np.square(directions).sum() * self._second)


class Scaled:
    """Σ = DRD, where log D is the product of the `features` and their parameters. Fᵢ is feature i as a diagonal."""

    def __init__(self, correlation: Correlation, basis: Array, features: LevelColumns, theta: Array) -> None:
        logs = features.times(theta)
        self._correlation, self._features, self._basis = correlation, features, basis * np.exp(-logs)
        self._inner = Correlated(correlation, self._basis, correlation.summarise(self._basis))
        self.log_det, self.gram = correlation.log_det + 2 * float(logs.sum()), self._inner.gram
        self._size = correlation.size + features.width

    def _sums(self, values: Array) -> Array:
        return np.asarray(self._features.cross([values])[0])

    def slopes(self) -> tuple[Array, Array]:
        (traces, grams), features = self._inner.slopes(), self._features
        solved, (weights,) = list(self._correlation.precision(self._basis)), features.values
        rows = self._basis if weights is None else self._basis * weights
        half = np.array([grouped_sums(features.codes, features.size, solved, row) for row in rows]).transpose(2, 0, 1)
        return np.append(traces, 2 * self._sums(np.ones(len(features.codes)))), np.concatenate([grams, half + half.mT])

    def _images(self, directions: Array, values: Array) -> Iterator[Array]:
        """DΣ⁻¹Σ'Σ⁻¹D v, for the derivative Σ' along each direction."""
        correlation, solved = self._correlation, self._correlation.precision(values)
        for direction in directions:
            own, feature, image = (
                direction[: correlation.size],
                self._features.times(direction[correlation.size :]),
                0 * values,
            )
            if own.any():
                image += correlation.image(own, values)
            if feature.any():
                image += correlation.precision(feature * values) + feature * solved
            yield image

    def _joined(self, own: Array, others: list[Array]) -> Array:
        """The symmetric matrix with the correlation's `own` block, and these last columns."""
        size, columns = len(own), np.array(others)
        return np.block([[own, columns[:size]], [columns.T]])

    def curvature(self, mix: Array, exact: bool) -> Array:
        values = combine(mix, self._basis)
        others = [2 * self._sums((values * image).sum(axis=0)) for image in self._images(np.eye(self._size), values)]
        return self._joined(self._inner.curvature(mix, exact), others)

    def information(self, mix: Array, exact: bool) -> Array:
        correlation, values, others = self._correlation, mix.T @ self._basis, []
        solved, axes = correlation.precision(values), np.eye(self._size)
        for axis, image in zip(axes, self._images(axes, values), strict=True):
            feature = self._features.times(axis[correlation.size :])
            diagonal = correlation.diagonal(axis[: correlation.size]) + feature + correlation.hadamard(feature)
            others.append(2 * self._sums(diagonal - (values * image + solved * correlation.times(image)).sum(axis=0)))
        return self._joined(self._inner.information(mix, exact), others)

    def squared(self, directions: Array) -> Array:
        images = self._images(directions, self._basis)
        return sum((image @ self._correlation.times(image).T for image in images), np.zeros_like(self.gram))
