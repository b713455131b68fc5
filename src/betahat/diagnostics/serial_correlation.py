"""The null distributions, given the design, of the Durbin-Watson statistic and of the residuals' autocorrelation.

Both are ratios e'Ae / e'e of quadratic forms in the residuals e. Under independent normal errors such a ratio is
distributed as Σ λ χ²₁ / Σ χ²₁, where the λ are the eigenvalues of A on the residual space (Durbin and Watson, 1950).
"""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np
from scipy import special

from betahat.arrays import Array
from betahat.linalg.bordered import Operator
from betahat.linalg.products import cross_product
from betahat.linalg.rows import Block, Rows
from betahat.linalg.triangular import orthonormal_basis

EXACT_ROWS = 600
"""Up to here Durbin and Watson's p-value is exact. Its eigenvalues take time cubic in the rows."""
_EXACT_AUTOCORRELATION_ROWS = 150
_MOST_DIRECTIONS = 64
_BISECTIONS = 40


class SerialCorrelation:
    """P-values for the residuals of a fit on `rows`, where Z `root` is an orthonormal basis of the fitted space."""

    def __init__(self, rows: Rows, root: Operator) -> None:
        self._rows, self._root = rows, root

    def durbin_watson(self, statistic: float) -> float:
        """The two-sided p-value of Σ(eᵢ - eᵢ₋₁)² / Σeᵢ²."""
        if self._rows.count <= EXACT_ROWS:
            values = np.linalg.eigvalsh(cross_product(np.diff(self._residual_space.T)))
            return 2 * min(_tails(values - statistic))
        return 2 * min(_beta_tails(statistic / 4, self._moments[0] / 4, self._moments[1] / 16))

    def autocorrelation(self, value: float) -> float:
        """The chance that Σ eᵢeᵢ₋₁ / Σeᵢ² is at least as far from 0 as `value`."""
        size = abs(value)
        if self._rows.count <= min(EXACT_ROWS, _EXACT_AUTOCORRELATION_ROWS):
            lagged = self._residual_space[1:].T @ self._residual_space[:-1]
            values = np.linalg.eigvalsh(lagged + lagged.T) / 2
            return min(_tails(values + size)[0] + _tails(values - size)[1], 1.0)
        # The autocorrelation is 1 - d/2, less half the first and the last residual's share of the sum of squares.
        mean, variance = 1 - self._moments[0] / 2 - 1 / self._rows.count, self._moments[1] / 4
        below, above = (_beta_tails((1 + end) / 2, (1 + mean) / 2, variance / 4) for end in (-size, size))
        return min(below[0] + above[1], 1.0)

    @cached_property
    def _residual_space(self) -> Array:
        return orthonormal_basis(self._rows.collect(lambda block: _orthonormal(block, self._root)).T)[1]

    @cached_property
    def _moments(self) -> tuple[float, float]:
        """The mean and variance of Durbin and Watson's d.

        The design's part is of order r/n, so a sample of its directions and no regard for seams between blocks do.
        """
        n, rank, root = self._rows.count, self._root.shape[1], self._root
        if rank > _MOST_DIRECTIONS:
            root = root @ np.linalg.qr(np.random.default_rng(0).standard_normal((rank, _MOST_DIRECTIONS)))[0]

        def products(block: Block) -> tuple[Array, float]:
            steps = np.diff(_orthonormal(block, root))
            gram = cross_product(steps)
            return gram, 2 * float(gram.trace() - np.einsum("ij,ij->", steps[:, 1:], steps[:, :-1]))

        gram, second = self._rows.reduce(products)
        share, inner = rank / max(len(gram), 1), float(np.square(gram).sum())
        if share > 1:
            # The sample has 1 / share of the diagonal entries of the whole matrix, and 1 / share² of the others.
            diagonal = float(np.square(gram.diagonal()).sum())
            inner = diagonal + (inner - diagonal) * (rank - 1) / (len(gram) - 1)
        trace = 2 * (n - 1) - share * gram.trace()
        square = 2 * (3 * n - 4) + share * (inner - 2 * second)
        df = n - rank
        return trace / df, 2 * (square - trace**2 / df) / (df * (df + 2))


def _orthonormal(block: Block, root: Operator) -> Array:
    rotated = block.x.times(root)
    return rotated if block.weights is None else rotated * np.sqrt(block.weights)


def _beta_tails(value: float, mean: float, variance: float) -> tuple[float, float]:
    """The chances below and above `value` of the beta distribution with this mean and variance."""
    total = mean * (1 - mean) / variance - 1
    a, b = total * mean, total * (1 - mean)
    return float(special.betainc(a, b, value)), float(special.betainc(b, a, 1 - value))


def _tails(weights: Array) -> tuple[float, float]:
    """The chances that Σ w χ²₁ is negative and that it is positive. The smaller one is computed directly."""
    if weights.sum() < 0:
        above = _positive_chance(weights)
        return 1 - above, above
    below = _positive_chance(-weights)
    return below, 1 - below


def _positive_chance(weights: Array) -> float:
    """P(Σ w χ²₁ > 0) by inverting the moment generating function through its saddle point, which keeps tiny tails."""
    if weights.max() <= 0:
        return 0.0
    weights = weights / weights.max()
    low, high = 0.0, 0.5
    for _ in range(_BISECTIONS):
        saddle = (low + high) / 2
        low, high = (saddle, high) if np.sum(weights / (1 - 2 * saddle * weights)) < 1 / saddle else (low, saddle)
    width = 1 / math.sqrt(2 * np.square(weights / (1 - 2 * saddle * weights)).sum() + saddle**-2)
    # The midpoint rule, after a substitution that makes the integrand die away quickly.
    step = 0.08
    u = np.arange(step / 2, 4 + 64 / len(weights), step)
    s = saddle + 1j * width * np.sinh(u)
    terms = np.exp(-np.log(1 - 2 * s[:, None] * weights).sum(axis=1) / 2) / s
    return float((terms.real * np.cosh(u)).sum() * width * step / math.pi)
