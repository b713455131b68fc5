"""Quantile regression as a linear programme over a design's rows."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from betahat.arrays import Array
from betahat.linalg.bordered import Symmetric, to_dense
from betahat.linalg.matrices import Matrix
from betahat.linalg.subspace import Subspace
from betahat.linalg.triangular import PIVOT_TOLERANCE, factor_and_inverse


@dataclass(frozen=True)
class Program:
    """Minimise Σ w ρ(y - z'b), for the check loss ρ(r) = r (τ - [r < 0]).

    The rows z are those of `x`, and then the few dense `extra` ones. `times`, `cross` and `gram` are a `Matrix`'s.
    """

    x: Matrix
    subspace: Subspace
    y: Array
    weights: Array
    extra: Array | None = None
    known_metric: Array | None = None

    def times(self, point: Array) -> Array:
        fitted = self.x.times(self.subspace.spread(point))
        return fitted if self.extra is None else np.append(fitted, point @ self.extra)

    def cross(self, values: Array) -> Array:
        own = self.subspace.cross(self.x.cross(values[: self.x.size]))
        return own if self.extra is None else own + self.extra @ values[self.x.size :]

    def gram(self, weights: Array) -> Symmetric:
        own = self.subspace.gram(self.x.gram(weights[: self.x.size]))
        return own if self.extra is None else to_dense(own) + (self.extra * weights[self.x.size :]) @ self.extra.T

    def row(self, place: int) -> Array:
        """One row of the design."""
        if self.extra is not None and place >= self.x.size:
            return self.extra[:, place - self.x.size]
        return self.subspace.cross(self.x.row(place))

    def take(self, rows: Array | slice) -> Program:
        """The programme of some of the rows of `x`."""
        return Program(self.x.take(rows), self.subspace, self.y[rows], self.weights[rows])

    @cached_property
    def metric(self) -> Array:
        """Z'WZ."""
        return to_dense(self.gram(self.weights)) if self.known_metric is None else self.known_metric

    @cached_property
    def root(self) -> Array:
        """Directions that are orthonormal under the weights."""
        return to_dense(factor_and_inverse(self.metric, PIVOT_TOLERANCE * np.sqrt(self.metric.diagonal()))[2])
