"""The bootstrap of least squares: a whole batch of resamples is a few matrix products."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from betahat.arrays import Array, row_norms
from betahat.inference.covariance import unit_rows
from betahat.inference.estimates import Estimates
from betahat.inference.hypothesis import Hypothesis
from betahat.inference.linear import LeastSquares
from betahat.linalg.batched import cholesky_batch, row_products, symmetric
from betahat.linalg.cholesky import MILD_GROWTH
from betahat.linalg.grouping import grouped_sums
from betahat.linalg.matrices import DenseMatrix, Matrix, resolved
from betahat.linalg.triangular import solve_definite
from betahat.resampling.draws import Resampler, one_by_one

_PRODUCT_VALUES = 2**25
_FEW_COLUMNS = 40
_DOUBTFUL_PIVOT = 1e-4
_LOST = 1e-9


class LinearResampler(Resampler):
    """Works in the fit's orthonormal coordinates, where a resample's Gram matrix is near the identity."""

    batched = True
    residuals: Array

    def __init__(self, solved: LeastSquares, estimates: Estimates) -> None:
        self.rows, self.width, self._space = solved.rows, len(estimates.names), estimates.user
        block, self.copies = one_by_one(solved.rows.joined())
        self._roots = np.ones(block.size) if block.weights is None else np.sqrt(block.weights)
        self.residuals = solved.residuals(block) * self._roots
        self._x: Matrix = block.x
        self._root, self._unit = solved.root, solved.sigma or 1.0
        products = block.size * (solved.rank + 1) * (solved.rank + 2) / 2
        self._few_columns = products <= _PRODUCT_VALUES and solved.rank <= _FEW_COLUMNS
        if self._few_columns or solved.factor.growth > MILD_GROWTH:
            self._x, self._root = DenseMatrix(block.x.times(solved.root)), np.eye(solved.rank)

    def _coordinates(self, values: Array) -> Array:
        """Q'v for k x n standardised values."""
        return np.asarray(self._root.T @ self._x.cross(values * self._roots))

    def with_errors(self, errors: Array) -> Array:
        return np.asarray(self._space.coef + (self._space.root @ self._coordinates(errors)).T)

    @cached_property
    def _products(self) -> Array:
        return row_products(np.vstack([self._x.dense() * self._roots, self.residuals / self._unit]))

    def with_counts(self, counts: Array) -> Array:
        rank = len(self._root.T)
        if self._few_columns:
            grams = symmetric(np.dot(self._products, counts.T), rank + 1)
            triangle, root, kept = cholesky_batch(grams, np.append(np.full(rank, _DOUBTFUL_PIVOT), 0)[:, None])
            steps = np.einsum("ijb,jb->bi", root[:rank, :rank], triangle[:rank, rank])
            found = self._space.coef + self._unit * steps @ self._space.root.T
            for place in np.flatnonzero(~kept[:rank].all(axis=0)).tolist():
                found[place] = self._deficient(grams[:rank, :rank, place], self._unit * grams[:rank, rank, place])
            return np.asarray(found)
        found = np.empty((len(counts), self.width))
        for place, cross in enumerate(self._coordinates(counts * self.residuals).T):
            gram = self._root.T @ resolved(self._x.gram(counts[place] * self._roots**2)) @ self._root
            step, definite = solve_definite(gram, cross, _DOUBTFUL_PIVOT)
            sound = definite and gram.diagonal().min(initial=1) > 1e-6
            found[place] = self._space.coef + self._space.root @ step if sound else self._deficient(gram, cross)
        return found

    def _deficient(self, gram: Array, cross: Array) -> Array:
        """A resample that may have lost a level: the coefficients that it still determines."""
        values, axes = np.linalg.eigh(gram)
        seen, root = values > _LOST, self._space.root
        coef = self._space.coef + root @ (axes[:, seen] @ (axes[:, seen].T @ cross / values[seen]))
        return np.where(row_norms(unit_rows(root, row_norms(root)) @ axes[:, ~seen]) > 1e-7, np.nan, coef)


class NullImposed:
    """The sandwich Wald statistic on data rebuilt from the residuals of the fit under the null, with flipped signs."""

    def __init__(self, resampler: LinearResampler, hypothesis: Hypothesis, codes: Array, count: int) -> None:
        x, root, roots = resampler._x, resampler._root, resampler._roots
        self._resampler, self._codes, self._directions = resampler, codes, hypothesis.directions
        self._errors = (resampler.residuals + x.times(root @ hypothesis.step) * roots) / resampler._unit
        along = x.times(root @ hypothesis.directions) * roots
        self._scores = root.T @ x.grouped(self._errors * roots, codes, count)
        self._own = grouped_sums(codes, count, along, self._errors)
        self._absorbed = np.array([root.T @ x.grouped(row * roots, codes, count) for row in along])

    def statistics(self, signs: Array) -> Array:
        """For resamples x clusters of signs."""
        shifts = signs @ self._scores.T
        residual_scores = np.moveaxis(signs * self._own[:, None] - shifts @ self._absorbed, 0, 1)
        distances = shifts @ self._directions
        inverse = np.linalg.pinv(residual_scores @ residual_scores.mT, hermitian=True)
        return np.asarray(np.einsum("bi,bij,bj->b", distances, inverse, distances))
