"""A solved least-squares problem, and the normal theory that follows from it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special

from betahat.arrays import Array
from betahat.errors import BetahatError, check_probability
from betahat.inference.covariance import Covariance
from betahat.inference.distributions import Test
from betahat.inference.hypothesis import Hypothesis
from betahat.inference.restrictions import Restriction
from betahat.inference.sandwich.scores import Scores
from betahat.linalg.bordered import Operator
from betahat.linalg.cholesky import Cholesky
from betahat.linalg.least_squares import Moments, length
from betahat.linalg.rows import Block, Rows, as_array
from betahat.linalg.triangular import orthonormal_basis


@dataclass(frozen=True)
class LeastSquares:
    """Sums of squares are kept as their roots, which cannot overflow."""

    rows: Rows
    """Under generalised least squares, the whitened rows."""
    factor: Cholesky
    coef: Array
    """The working coefficients for the blocks' `target`."""
    effects: Array
    """The unrestricted fitted values in orthonormal coordinates."""
    unrestricted_norm: float
    noise: float
    nobs: int
    ones: Array | None
    """The constant in orthonormal coordinates, where the columns span it."""
    restriction: Restriction | None = None
    absorbed: int = 0
    """The number of effects that were taken out of the rows."""

    def restricted(self, restriction: Restriction) -> LeastSquares:
        return replace(self, coef=self.coef + self.factor.root @ restriction.step, restriction=restriction)

    @property
    def centred(self) -> bool:
        return self.ones is not None

    @property
    def root(self) -> Operator:
        """Z root is an orthonormal basis of the directions in which the fit is free."""
        return self.factor.root if self.restriction is None else self.factor.root @ self.restriction.free

    @property
    def rank(self) -> int:
        return self.factor.rank if self.restriction is None else int(self.restriction.free.shape[1])

    @property
    def df(self) -> int:
        return max(self.nobs - self.rank - self.absorbed, 0)

    @property
    def residual_norm(self) -> float:
        if self.restriction is None:
            return self.unrestricted_norm
        norm = math.hypot(self.unrestricted_norm, length(self.restriction.step))
        return norm if norm > self.noise else 0.0

    @property
    def sigma(self) -> float:
        return self.residual_norm / math.sqrt(self.df) if self.df > 0 else math.nan

    def classical(self) -> Covariance:
        at_boundary = self.restriction is not None and self.restriction.active
        return Covariance(math.nan if at_boundary else self.sigma, self.df, noise=self.noise)

    def constant(self) -> Array:
        """The constant's direction as a column, or no column."""
        return np.zeros((len(self.effects), 0)) if self.ones is None else (self.ones / length(self.ones))[:, None]

    def explained(self) -> Array:
        """The unrestricted fitted values, less their mean where the fit is centred."""
        constant = self.constant()
        explained: Array = self.effects - constant @ (constant.T @ self.effects)
        return explained if length(explained) > self.noise and len(explained) > self.centred else 0 * explained

    @property
    def total_norm(self) -> float:
        return math.hypot(length(self.explained()), self.unrestricted_norm)

    @property
    def r2(self) -> float:
        total = self.total_norm
        if total == 0:
            return math.nan
        if self.restriction is None:
            return (length(self.explained()) / total) ** 2
        return 1 - (self.residual_norm / total) ** 2

    @property
    def adj_r2(self) -> float:
        return 1 - (1 - self.r2) * (self.nobs - self.centred) / self.df if self.df > 0 else math.nan

    def overall_test(self, covariance: Covariance, quiet: bool = False) -> Test:
        """Against the constant alone, or against 0. NaN where restrictions exclude that model."""
        if self.restriction is None and covariance.is_classical:
            count = len(self.effects) - self.centred
            statistic, df = covariance.wald(np.empty(0), self.explained() if count else np.empty(0))
            return Test.wald(statistic, count, df)
        others = orthonormal_basis(self.constant())[1].T
        if self.restriction is None:
            return Hypothesis(others.T, others @ self.effects).test(covariance, quiet)
        loadings = others @ self.restriction.free
        loadings[np.abs(loadings) < 1e-13] = 0
        fitted = self.effects + self.restriction.step
        return Hypothesis.of(loadings, others @ fitted, np.full(len(others), length(fitted))).test(covariance, quiet)

    def loglik(self, log_weights: float) -> float:
        return float(normal_loglik(self.residual_norm, self.nobs, log_weights))

    def sigma2_interval(self, level: float) -> tuple[float, float]:
        check_probability("level", level)
        low, high = chi_square_limits(self.df, level)
        rss = self.residual_norm * self.residual_norm
        return rss / high, rss / low

    def test_sigma2(self, value: float, alternative: str) -> Test:
        if not 0 < value < math.inf:
            raise BetahatError(f"The variance to test against must be positive and finite, not {value!r}.")
        return Test.chi_square(self.residual_norm * (self.residual_norm / value), self.df, alternative)

    def residuals(self, block: Block) -> Array:
        if self.residual_norm == 0:
            return np.zeros(block.size)
        residuals = block.x.times(self.coef)
        return np.subtract(block.target, residuals, out=residuals)

    def scores(self) -> Scores:
        def of_block(block: Block) -> tuple[Array, Array | None]:
            return block.weighted(self.residuals(block)), block.weights

        return Scores(self.rows, of_block, self.root, self.classical(), self.nobs, self.factor.growth)


def normal_loglik(residual_norm: Any, nobs: Any, log_weights: Any) -> Any:
    """At the maximum-likelihood variance; infinite for a perfect fit."""
    with np.errstate(divide="ignore"):
        return (log_weights - nobs * (np.log(2 * math.pi / nobs) + 1 + 2 * np.log(residual_norm))) / 2


def chi_square_limits(df: float, level: float) -> tuple[float, float]:
    if df <= 0:
        return math.nan, math.nan
    tail = (1 - level) / 2
    return float(2 * special.gammaincinv(df / 2, tail)), float(special.chdtri(df, tail))


def hidden_constant(rows: Rows, factor: Cholesky, moments: Moments, ones: Array | None = None) -> Array | None:
    """The constant's coordinates, where columns add up to it, as shares do, without the formula showing it.

    `ones` stands for the constant on rows that have been transformed.
    """
    along = factor.half_solve(moments.totals)
    if moments.weight - along @ along > 1e-6 * moments.weight:
        return None
    coef = factor.root @ along

    def products(block: Block) -> tuple[Array, float]:
        left = (1.0 if ones is None else ones[as_array(block.positions)]) - block.x.times(coef)
        return block.x.cross(block.weighted(left)), float(block.weighted(left) @ left)

    cross, square = rows.reduce(products)
    spanned = square - np.square(factor.half_solve(cross)).sum() <= (1e-14 * np.abs(coef) @ factor.norms) ** 2
    return along + factor.half_solve(cross) if spanned else None
