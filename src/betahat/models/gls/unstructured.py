"""Any covariance matrix over the visits of a group, of which each group may miss some."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from betahat.arrays import Array
from betahat.linalg.grouping import grouped_sums
from betahat.models.gls.correlations import Correlation
from betahat.models.gls.whitening import Whitening
from betahat.models.mixed.blocks import flat, paired_traces
from betahat.models.reml.parameters import lower_triangle, symmetric, symmetric_units

MOST_VISITS = 50
"""Their covariance matrix then has 1,275 parameters."""


@dataclass(frozen=True)
class Visits:
    """Each row's group and visit. Groups that attended the same visits share a pattern, and so a covariance matrix."""

    groups: Array
    visits: Array
    labels: list[str]
    patterns: Array
    """The pattern of each group."""
    attended: Array
    """Patterns x visits, boolean."""

    @staticmethod
    def of(groups: Array, visits: Array, labels: list[str]) -> Visits:
        """No group may have a visit twice."""
        bits = np.bincount(groups, np.ldexp(1.0, visits)).astype(np.int64)
        distinct, patterns = np.unique(bits, return_inverse=True)
        return Visits(groups, visits, labels, patterns, (distinct[:, None] >> np.arange(len(labels))) % 2 == 1)

    @cached_property
    def counts(self) -> Array:
        """The number of groups with each pattern."""
        return np.bincount(self.patterns)

    @cached_property
    def pairs(self) -> Array:
        """For each pattern, which pairs of visits it has."""
        return np.asarray(self.attended[:, :, None] & self.attended[:, None])

    def padded(self, values: Array) -> Array:
        """k x n values as groups x visits x k, with 0 for a visit that was missed."""
        padded = np.zeros((len(self.patterns), len(self.labels), len(values)))
        padded[self.groups, self.visits] = values.T
        return padded

    def times(self, matrices: Array, values: Array) -> Array:
        """Each group's values, multiplied by the matrix of its pattern."""
        stacked = values.reshape(-1, values.shape[-1])
        return np.asarray(
            (matrices[self.patterns] @ self.padded(stacked))[self.groups, self.visits].T.reshape(values.shape)
        )

    def of_rows(self, table: Array) -> Array:
        """Each row's entry of a table of patterns x visits."""
        return np.asarray(table[self.patterns[self.groups], self.visits])


class ByPattern(Whitening):
    """Whitens each group with the Cholesky factor of the covariance matrix of its own visits."""

    def __init__(self, visits: Visits, matrix: Array) -> None:
        self._visits, self.params = visits, {}
        self._factors = np.linalg.cholesky(np.where(visits.pairs, matrix, np.eye(len(matrix))))
        self.inverses = np.linalg.inv(self._factors) * visits.pairs
        self.log_det = 2 * float(visits.counts @ np.log(self._factors.diagonal(axis1=1, axis2=2)).sum(axis=1))

    def apply(self, values: Array) -> Array:
        return self._visits.times(self.inverses, values)

    def transposed(self, values: Array) -> Array:
        return self._visits.times(self.inverses.mT, values)

    def colour(self, values: Array) -> Array:
        return self._visits.times(self._factors, values)

    def precisions(self) -> Array:
        return self._visits.of_rows(np.square(self.inverses).sum(axis=1))


class OverVisits(Correlation):
    """The parameters are the distinct entries of the matrix, so it is linear in them."""

    def __init__(self, visits: Visits, theta: Array) -> None:
        self._visits, self.size, self._units = visits, len(theta), symmetric_units(len(visits.labels))
        self._matrix = symmetric(theta, len(visits.labels))
        self._whitening = ByPattern(visits, self._matrix)
        self._precisions, self.log_det = self._whitening.inverses.mT @ self._whitening.inverses, self._whitening.log_det

    def whitening(self) -> Whitening:
        return self._whitening

    def summarise(self, values: Array) -> Array:
        return self._visits.padded(values)

    def _solved(self, padded: Array) -> Array:
        return np.asarray(self._precisions[self._visits.patterns] @ padded)

    def gram(self, summary: Array) -> Array:
        whitened = (self._whitening.inverses[self._visits.patterns] @ summary).reshape(-1, summary.shape[-1])
        return np.asarray(whitened.T @ whitened)

    def slopes(self, summary: Array) -> tuple[Array, Array]:
        solved, (count, k), (rows, columns) = (
            flat(self._solved(summary)),
            summary.shape[1:],
            lower_triangle(summary.shape[1]),
        )
        half = (solved.T @ solved).reshape(count, k, count, k)[rows, :, columns]
        half[rows == columns] /= 2
        return flat(self._units) @ (self._visits.counts @ flat(self._precisions)), half + half.mT

    def _information(self, padded: Array) -> Array:
        solved, visits, precisions = self._solved(padded), self._visits, self._precisions.transpose(1, 2, 0)
        squares = grouped_sums(visits.patterns, len(visits.counts), flat(solved @ solved.mT).T).reshape(
            precisions.shape
        )
        traces = paired_traces(precisions, precisions * visits.counts - 2 * squares, self._units, self._units)
        return np.asarray((traces + traces.T) / 2)

    def curvature(self, summary: Array, mix: Array) -> Array:
        return -self._information(summary @ mix)

    def information(self, values: Array) -> Array:
        return self._information(self._visits.padded(values))

    def precision(self, values: Array) -> Array:
        return self._visits.times(self._precisions, values)

    def times(self, values: Array) -> Array:
        return self._visits.times(self._matrix * self._visits.pairs, values)

    def image(self, direction: Array, values: Array) -> Array:
        return self._visits.times(self._precisions @ symmetric(direction, len(self._matrix)) @ self._precisions, values)

    def diagonal(self, direction: Array) -> Array:
        return self._visits.of_rows((symmetric(direction, len(self._matrix)) * self._precisions).sum(axis=-1))

    def hadamard(self, vector: Array) -> Array:
        return self._visits.times(self._matrix * self._precisions, vector)
