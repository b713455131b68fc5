"""Least squares for a whole batch of simulated responses, which are n x replications.

A design's arrays are matrices, or have a leading axis of replications where the design is drawn anew for each.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import Array
from betahat.inference.sandwich.batched import BatchedSandwich
from betahat.linalg.batched import apply, batched_roots, symmetric
from betahat.linalg.bordered import to_dense
from betahat.linalg.cholesky import factorise, prior_weights
from betahat.linalg.rows import HeldRows

_SINGULAR = 1e6
"""The cancellation beyond which a covariance matrix is singular to within rounding."""
_MOST_GROWTH = 1e3
"""The cancellation up to which a drawn design is solved in a batch: it leaves 10 digits."""


def by_replication(values: Any) -> Any:
    """A vector, or one for each replication, as columns."""
    return values[:, None] if values.ndim == 1 else values.T


class Fitted(NamedTuple):
    """The least-squares fits of a batch."""

    effects: Array
    """The fitted values' coordinates in the projector's basis."""
    residuals: Array
    rss: Array


@dataclass(frozen=True)
class Projector:
    """The projection onto a design's columns, with the linear functions that are read off it."""

    basis: Any
    """r x n, with orthonormal rows."""
    loadings: Any
    """From coordinates in the basis to each coefficient and function. A row is NaN where that is not estimable."""
    tested: Any
    """The same for the left sides of the joint hypothesis, if there is one."""
    _sandwiches: dict[tuple[str, bool], BatchedSandwich] = field(default_factory=dict)

    @staticmethod
    def of(columns: Array, loadings: Array, tested: Array | None) -> Projector | None:
        """From r x n columns and the functions of their slopes. None where some replication needs the single solver."""
        if columns.ndim == 2:
            rows = HeldRows.of(columns, np.zeros(columns.shape[1]))
            root = to_dense(factorise(rows, columns @ columns.T, lambda norms: norms, prior_weights, None).root)
        else:
            roots, sound = batched_roots(np.ascontiguousarray((columns @ columns.mT).T), _MOST_GROWTH)
            if not sound.all():
                return None
            root = np.ascontiguousarray(roots.transpose(2, 0, 1))
        return Projector(root.mT @ columns, loadings @ root, None if tested is None else tested @ root)

    @property
    def df(self) -> int:
        """The residual degrees of freedom."""
        return int(self.basis.shape[-1] - self.basis.shape[-2])

    def least_squares(self, y: Array) -> Fitted:
        """The fit of each column of `y`."""
        effects = apply(self.basis, y)
        residuals = apply(self.basis.mT, -effects)
        residuals += y
        return Fitted(effects, residuals, np.einsum("ij,ij->j", residuals, residuals))

    def variances(self, kind: str, fitted: Fitted) -> Array:
        """The estimated variance of each coefficient and function, under "ols", "HC0" to "HC4", or "HAC"."""
        if kind == "ols":
            return np.asarray(by_replication(np.square(self.loadings).sum(axis=-1)) * (fitted.rss / self.df))
        if (kind, False) not in self._sandwiches:
            weights = self.loadings @ self.basis
            self._sandwiches[kind, False] = BatchedSandwich.of(kind, self.basis, weights, weights)
        return self._sandwiches[kind, False].covariances(fitted.residuals)

    def wald(self, kind: str, fitted: Fitted, sides: Array) -> Array:
        """The Wald statistic of the joint hypothesis, whose right-hand sides are given."""
        # In orthonormal directions the classical covariance is a multiple of the identity, and no other is far from it.
        directions, triangle = np.linalg.qr(self.tested.mT)
        nulls = np.linalg.solve(triangle.mT, sides[:, None])[..., 0]
        distances = apply(directions.mT, fitted.effects) - by_replication(nulls)
        if kind == "ols":
            return np.asarray(np.square(distances).sum(axis=0) * self.df / fitted.rss)
        if (kind, True) not in self._sandwiches:
            weights, pairs = directions.mT @ self.basis, np.triu_indices(len(sides))
            self._sandwiches[kind, True] = BatchedSandwich.of(
                kind, self.basis, *(weights[..., own, :] for own in pairs)
            )
        return wald_statistics(
            symmetric(self._sandwiches[kind, True].covariances(fitted.residuals), len(sides)), distances
        )


def wald_statistics(covariances: Array, distances: Array) -> Array:
    """d'V⁻¹d for q x q x replications covariances V; NaN where V is singular."""
    roots, sound = batched_roots(covariances, _SINGULAR)
    return np.where(sound, np.square(np.einsum("ijb,ib->jb", roots, distances)).sum(axis=0), np.nan)
