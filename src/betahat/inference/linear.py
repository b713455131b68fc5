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

_ZERO_LOADING = 1e-13
"""An inner product of two unit vectors this small is 0 but for rounding."""
_FAR_OUTSIDE = 1e-6
"""Cross-products alone show that the constant is not in the columns' span if this share of its square is outside."""
_ROUNDING = 1e-14
"""The relative rounding error of a linear combination of the columns."""


@dataclass(frozen=True)
class LeastSquares:
    """A solved least-squares problem. Sums of squares are kept as their square roots, which cannot overflow."""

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
        """The same problem with its solution moved to satisfy `restriction`."""
        return replace(self, coef=self.coef + self.factor.root @ restriction.step, restriction=restriction)

    @property
    def centred(self) -> bool:
        """Whether the columns span the constant, so that sums of squares are taken about the mean."""
        return self.ones is not None

    @property
    def root(self) -> Operator:
        """Z root is an orthonormal basis of the directions in which the fit is free."""
        return self.factor.root if self.restriction is None else self.factor.root @ self.restriction.free

    @property
    def rank(self) -> int:
        """The number of directions in which the fit is free."""
        return self.factor.rank if self.restriction is None else int(self.restriction.free.shape[1])

    @property
    def df(self) -> int:
        """The residual degrees of freedom."""
        return max(self.nobs - self.rank - self.absorbed, 0)

    @property
    def residual_norm(self) -> float:
        """The square root of the residual sum of squares; 0 for a fit that is perfect to within rounding."""
        if self.restriction is None:
            return self.unrestricted_norm
        norm = math.hypot(self.unrestricted_norm, length(self.restriction.step))
        return norm if norm > self.noise else 0.0

    @property
    def sigma(self) -> float:
        """The square root of RSS / df."""
        return self.residual_norm / math.sqrt(self.df) if self.df > 0 else math.nan

    def classical(self) -> Covariance:
        """The covariance σ²(X'WX)⁻. It has no scale where an inequality binds."""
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
        """The square root of the total sum of squares."""
        return math.hypot(length(self.explained()), self.unrestricted_norm)

    @property
    def r2(self) -> float:
        """1 - RSS / TSS; NaN for a constant response."""
        total = self.total_norm
        if total == 0:
            return math.nan
        if self.restriction is None:
            return (length(self.explained()) / total) ** 2
        return 1 - (self.residual_norm / total) ** 2

    @property
    def adj_r2(self) -> float:
        """R² with each sum of squares divided by its degrees of freedom."""
        return 1 - (1 - self.r2) * (self.nobs - self.centred) / self.df if self.df > 0 else math.nan

    def overall_test(self, covariance: Covariance, quiet: bool = False) -> Test:
        """The test of the fit against the constant alone, or against 0 where the columns do not span the constant.

        It is NaN where restrictions exclude that smaller model.
        """
        if self.restriction is None and covariance.is_classical:
            count = len(self.effects) - self.centred
            statistic, df = covariance.wald(np.empty(0), self.explained() if count else np.empty(0))
            return Test.wald(statistic, count, df)
        others = orthonormal_basis(self.constant())[1].T
        if self.restriction is None:
            return Hypothesis(others.T, others @ self.effects).test(covariance, quiet)
        loadings = others @ self.restriction.free
        loadings[np.abs(loadings) < _ZERO_LOADING] = 0
        fitted = self.effects + self.restriction.step
        return Hypothesis.of(loadings, others @ fitted, np.full(len(others), length(fitted))).test(covariance, quiet)

    def loglik(self, log_weights: float) -> float:
        """The maximised normal log-likelihood, given the sum of the weights' logarithms."""
        return float(normal_loglik(self.residual_norm, self.nobs, log_weights))

    def sigma2_interval(self, level: float) -> tuple[float, float]:
        """The confidence interval of σ², from RSS / σ² ~ χ²(df)."""
        check_probability("level", level)
        low, high = chi_square_limits(self.df, level)
        rss = self.residual_norm * self.residual_norm
        return rss / high, rss / low

    def test_sigma2(self, value: float, alternative: str) -> Test:
        """The chi-square test of σ² = `value`."""
        if not 0 < value < math.inf:
            raise BetahatError(f"The variance to test against must be positive and finite, not {value!r}.")
        return Test.chi_square(self.residual_norm * (self.residual_norm / value), self.df, alternative)

    def residuals(self, block: Block) -> Array:
        """The residuals of a block's rows."""
        if self.residual_norm == 0:
            return np.zeros(block.size)
        residuals = block.x.times(self.coef)
        return np.subtract(block.target, residuals, out=residuals)

    def scores(self) -> Scores:
        """The normal equations row by row, for sandwich covariances."""

        def of_block(block: Block) -> tuple[Array, Array | None]:
            return block.weighted(self.residuals(block)), block.weights

        return Scores(self.rows, of_block, self.root, self.classical(), self.nobs, self.factor.growth)


def normal_loglik(residual_norm: Any, nobs: Any, log_weights: Any) -> Any:
    """The normal log-likelihood at the variance RSS / n; infinite for a perfect fit."""
    with np.errstate(divide="ignore"):
        return (log_weights - nobs * (np.log(2 * math.pi / nobs) + 1 + 2 * np.log(residual_norm))) / 2


def chi_square_limits(df: float, level: float) -> tuple[float, float]:
    """The quantiles of χ²(df) that leave (1 - level) / 2 in each tail."""
    if df <= 0:
        return math.nan, math.nan
    tail = (1 - level) / 2
    return float(2 * special.gammaincinv(df / 2, tail)), float(special.chdtri(df, tail))


def hidden_constant(rows: Rows, factor: Cholesky, moments: Moments, ones: Array | None = None) -> Array | None:
    """The constant's orthonormal coordinates where the columns span it although the formula has no intercept.

    Shares that add up to 1 do so. Otherwise the result is None. `ones` stands for the constant on rows that have been
    transformed.
    """
    along = factor.half_solve(moments.totals)
    if moments.weight - along @ along > _FAR_OUTSIDE * moments.weight:
        return None
    coef = factor.root @ along

    def products(block: Block) -> tuple[Array, float]:
        left = (1.0 if ones is None else ones[as_array(block.positions)]) - block.x.times(coef)
        return block.x.cross(block.weighted(left)), float(block.weighted(left) @ left)

    cross, square = rows.reduce(products)
    spanned = square - np.square(factor.half_solve(cross)).sum() <= (_ROUNDING * np.abs(coef) @ factor.norms) ** 2
    return along + factor.half_solve(cross) if spanned else None
