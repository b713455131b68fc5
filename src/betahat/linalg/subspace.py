"""Coordinates of full rank and mild conditioning, for models that iterate on weighted cross-products."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.linalg.bordered import Operator, Symmetric, to_dense
from betahat.linalg.cholesky import Cholesky
from betahat.linalg.matrices import DenseMatrix, Matrix, resolved
from betahat.linalg.panels import panel_of, principal


@dataclass(frozen=True)
class Subspace:
    """Either the columns `kept` as they stand, or the combinations in `rotation` computed from the rows."""

    width: int
    kept: Array | None = None
    rotation: Array | None = None

    @staticmethod
    def of(factor: Cholesky) -> Subspace:
        width = len(factor.kept)
        if not factor.is_mild:
            return Subspace(width, rotation=to_dense(factor.root))
        return Subspace(width, None if factor.rank == width else np.flatnonzero(factor.kept))

    @property
    def size(self) -> int:
        return (
            self.rotation.shape[1] if self.rotation is not None else self.width if self.kept is None else len(self.kept)
        )

    def matrix(self, x: Matrix) -> Matrix:
        return x if self.rotation is None else DenseMatrix(x.times(self.rotation))

    def spread(self, point: Array) -> Array:
        """The coefficients for `matrix`."""
        if self.kept is None:
            return point
        coef = np.zeros((self.width, *point.shape[1:]))
        coef[self.kept] = point
        return coef

    def lift(self, point: Array) -> Array:
        """The coefficients for the design."""
        return self.spread(point) if self.rotation is None else self.rotation @ point

    def locate(self, factor: Cholesky, coef: Operator) -> Array:
        """The point with the same fitted values as the design's coefficients `coef`; one for each of its columns."""
        coef = to_dense(coef)
        if self.rotation is None and self.kept is None:
            return coef
        effects = factor.triangle @ coef
        if self.rotation is not None:
            return np.asarray(effects)
        same, null, skipped = factor.root @ effects, panel_of(factor.null), factor.dependent
        return np.asarray((same - null @ np.linalg.solve(null[skipped], same[skipped]))[self.kept])

    def cross(self, products: Array) -> Array:
        return products if self.kept is None else products[self.kept]

    def gram(self, products: Any) -> Symmetric:
        return resolved(products) if self.kept is None else principal(resolved(products), self.kept)
