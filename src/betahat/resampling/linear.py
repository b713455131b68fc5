"""The bootstrap of least squares: a whole batch of resamples is a few matrix products."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import numpy as np

from betahat.arrays import Array
from betahat.inference.covariance import Covariance
from betahat.inference.estimates import Estimates
from betahat.inference.linear import LeastSquares
from betahat.inference.restrictions import restrict
from betahat.linalg.batched import GRAM_GROWTH, cholesky_batch, row_products, symmetric
from betahat.linalg.bordered import Bordered
from betahat.linalg.cholesky import Cholesky, factorise, prior_weights
from betahat.linalg.matrices import DenseMatrix, Matrix, resolved
from betahat.linalg.rows import Block, HeldRows
from betahat.resampling.draws import Resampler, one_by_one, usable_coefficients

_DOUBTFUL_PIVOT = 1 / GRAM_GROWTH
"""A resample that keeps less than this of some direction of the fit is left to the solver of a single fit."""
_PRODUCT_VALUES = 2**25
_FEW_COLUMNS = 40
_CLUSTER_VALUES = 2**23


class LinearResampler(Resampler):
    """Works in the fit's orthonormal coordinates Q, where a resample's Gram matrix is near the identity."""

    batched = True
    residuals: Array

    def __init__(self, solved: LeastSquares, estimates: Estimates) -> None:
        self.rows, self.width, self.rank = solved.rows, len(estimates.names), solved.rank
        self._estimates, self._restriction = estimates, solved.restriction
        block, self.copies = one_by_one(solved.rows.joined())
        self._block = replace(block, target=solved.residuals(block))
        self._roots = np.ones(block.size) if block.weights is None else np.sqrt(block.weights)
        self.residuals, self.unit = self._block.target * self._roots, solved.sigma or 1.0
        self._x: Matrix = block.x
        self._root = solved.root
        self.levels = solved.factor.root.rows if isinstance(solved.factor.root, Bordered) else np.empty(0, np.intp)
        """The columns of a large factor."""
        products = block.size * (solved.rank + 1) * (solved.rank + 2) / 2
        self._few_columns = products <= _PRODUCT_VALUES and solved.rank <= _FEW_COLUMNS
        if self._few_columns or not solved.factor.is_mild:
            self._x, self._root = DenseMatrix(block.x.times(solved.root)), np.eye(solved.rank)

    def _weighted(self, values: Array) -> Array:
        return values if self._block.weights is None else values * self._roots

    def coordinates(self, values: Array) -> Array:
        """Q'v for k x n standardised values."""
        return np.asarray(self._root.T @ self._x.cross(self._weighted(values)))

    def cluster_coordinates(self, values: Array, codes: Array, count: int) -> Array:
        """What each cluster adds to Q'v for one vector v: r x clusters."""
        return np.asarray(self._root.T @ self._x.grouped(self._weighted(values), codes, count))

    def fitted(self, coordinates: Array) -> Array:
        """Q times r x k coordinates, as k x n standardised values."""
        return self._weighted(self._x.times(self._root @ coordinates))

    def without_effects(self, values: Array) -> Array:
        """k x n standardised values, less their fit on any absorbed effects."""
        return values

    def effects_cross(self, codes: Array | None) -> bool:
        """Whether some absorbed level has rows in several of these clusters; None makes each row a cluster."""
        return False

    def with_errors(self, errors: Array) -> Array:
        space = self._estimates.user
        return np.asarray(space.coef + (space.root @ self.coordinates(errors)).T)

    def by_cluster(self, errors: Array, codes: Array, count: int) -> tuple[Array, Array] | None:
        if count * self.width > _CLUSTER_VALUES:
            return None
        space = self._estimates.user
        return space.coef, np.asarray(space.root @ self.cluster_coordinates(errors, codes, count)).T

    @cached_property
    def _products(self) -> Array:
        return row_products(np.vstack([self._x.dense() * self._roots, self.residuals / self.unit]))

    def with_counts(self, counts: Array) -> Array:
        if not self._few_columns:
            return self._each(self._refitted, counts)
        space, rank = self._estimates.user, self.rank
        grams = symmetric(np.dot(self._products, counts.T), rank + 1)
        triangle, root, kept = cholesky_batch(grams, np.append(np.full(rank, _DOUBTFUL_PIVOT), 0)[:, None])
        steps = np.einsum("ijb,jb->bi", root[:rank, :rank], triangle[:rank, rank])
        found: Array = space.coef + self.unit * (space.root @ steps.T).T
        hard = ~kept[:rank].all(axis=0)
        found[hard] = self._each(self._refitted, counts[hard])
        return found

    def _weighted_problem(self, counts: Array) -> tuple[Block, Cholesky]:
        """The rows, each weighted by how often it was drawn, and their factor."""
        block, basis = replace(self._block, weights=self._block.weighted(counts)), self._estimates.basis
        assert basis is not None
        gram = resolved(block.x.gram(block.weights))
        return block, factorise(HeldRows([block]), gram, basis.rounding, prior_weights, None)

    def _refitted(self, counts: Array) -> Array:
        """One resample by the solver of a single fit. Regressing the residuals gives the change in the coefficients."""
        estimates, basis = self._estimates, self._estimates.basis
        assert basis is not None
        block, factor = self._weighted_problem(counts)
        weighted = block.weighted(block.target)
        change = Estimates.of(estimates.names, basis, factor, factor.solve(block.x.cross(weighted)), Covariance(1, 1))
        if self._restriction is not None:
            equations = self._restriction.equations[:, :-1]
            change = restrict(change, (equations, np.zeros(len(equations))))[0]
        return np.asarray(estimates.user.coef + usable_coefficients(change, self.rank))
