"""The covariance of the estimates, in coordinates where the model's own covariance is a multiple of the identity."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from betahat.arrays import Array, row_norms
from betahat.linalg.panels import blas_threads_on, form_sizes, unit_forms

_NO_INFORMATION = 1e-13
_DEPENDENCE = 1e-14


class DegreesOfFreedom(Protocol):
    def of(self, directions: Array) -> Array:
        """The degrees of freedom of each unit row of `directions`."""


@dataclass(frozen=True)
class Covariance:
    """A function whose loadings are the row a has the variance scale² a meat a'."""

    scale: float
    df: float
    label: str = "classical"
    meat: Array | None = None
    """None for the identity."""
    unknown: Array | None = None
    """A projection onto directions whose variance the residuals say nothing about."""
    satterthwaite: DegreesOfFreedom | None = None
    noise: float = 0.0
    """The rounding error of a function with unit loadings. It matters where `scale` is 0."""

    def se(self, loadings: Array, norms: Array | None = None) -> Array:
        norms = row_norms(loadings) if norms is None else norms
        if self.meat is None:
            return self.scale * norms
        with blas_threads_on(loadings):
            share = unit_forms(loadings, norms, self.meat)
            share[self._undefined(loadings, norms, share) & (norms > 0)] = np.nan
        se: Array = self.scale * norms * np.sqrt(share)
        return se

    def _undefined(self, loadings: Array, norms: Array, share: Array) -> Array:
        assert self.meat is not None
        undefined: Array = share <= _NO_INFORMATION * form_sizes(loadings, norms, self.meat)
        if self.unknown is not None:
            undefined |= unit_forms(loadings, norms, self.unknown) > _DEPENDENCE
        return undefined

    def matrix(self, loadings: Array) -> Array:
        scaled = self.scale * loadings
        with np.errstate(over="ignore"):
            if self.meat is None:
                return np.asarray(np.dot(scaled, scaled.T))
            product: Array = scaled @ self.meat @ scaled.T
        undefined = np.isnan(self.se(loadings))
        product[undefined] = product[:, undefined] = np.nan
        return np.asarray((product + product.T) / 2)

    def dfs(self, loadings: Array) -> float | Array:
        if self.satterthwaite is None:
            return self.df
        return self.satterthwaite.of(unit_rows(loadings, row_norms(loadings)))

    def wald(self, directions: Array, distances: Array) -> tuple[float, float]:
        """The Wald statistic of `distances` along orthonormal columns, and its degrees of freedom.

        The statistic is NaN where the covariance is singular along them.
        """
        if not len(distances):
            return math.nan, self.df
        if self.scale == 0:
            return (math.inf if row_norms(distances[None])[0] > self.noise else math.nan), self.df
        standard = distances / self.scale
        if self.meat is None:
            return float(standard @ standard), self.df
        if not np.isfinite(along := directions.T @ self.meat @ directions).all():
            return math.nan, self.df
        shares, axes = np.linalg.eigh(along)
        unit = (directions @ axes).T
        if self._undefined(unit, np.ones(len(unit)), shares).any():
            return math.nan, self.df
        statistic = float(np.square(axes.T @ standard) @ (1 / shares))
        return statistic, self.df if self.satterthwaite is None else _joint_df(self.satterthwaite.of(unit))


def _joint_df(dfs: Array) -> float:
    """The F distribution with the mean of the average of these squared t's (Fai and Cornelius, 1996)."""
    if len(dfs) == 1 or dfs.min() <= 2:
        return float(dfs.min())
    mean = float(np.sum(dfs / (dfs - 2)))
    return 2 * mean / (mean - len(dfs))


def unit_rows(matrix: Array, norms: Array) -> Array:
    unit: Array = matrix / np.where(norms > 0, norms, 1)[:, None]
    return unit
