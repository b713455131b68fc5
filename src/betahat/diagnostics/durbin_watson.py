"""The null distribution of the Durbin-Watson statistic, which depends on the design."""

from __future__ import annotations

import math

import numpy as np
from scipy import special

from betahat.arrays import Array
from betahat.linalg.products import cross_product
from betahat.linalg.rows import Block, Rows
from betahat.linalg.triangular import orthonormal_basis

EXACT_ROWS = 600
_MOST_DIRECTIONS = 64
_BISECTIONS = 40


def _orthonormal(block: Block, root: Array) -> Array:
    rotated = block.x.times(root)
    return rotated if block.weights is None else rotated * np.sqrt(block.weights)


def p_value(statistic: float, rows: Rows, root: Array) -> float:
    """Two-sided; Z root is an orthonormal basis of the fit's directions."""
    if rows.count <= EXACT_ROWS:
        residual_space = orthonormal_basis(rows.collect(lambda block: _orthonormal(block, root)).T)[1]
        excess = np.linalg.eigvalsh(cross_product(np.diff(residual_space.T))) - statistic
        smaller = _positive_chance(excess if excess.sum() < 0 else -excess)
        return 2 * min(smaller, 1 - smaller)
    mean, variance = _moments(rows, root)
    # A beta distribution on (0, 4) with the exact mean and variance.
    total = mean * (4 - mean) / variance - 1
    a, b = total * mean / 4, total * (4 - mean) / 4
    return float(2 * min(special.betainc(a, b, statistic / 4), special.betainc(b, a, 1 - statistic / 4)))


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


def _moments(rows: Rows, root: Array) -> tuple[float, float]:
    """The design's part is of order r/n, so a sample of its directions and no regard for seams between blocks do."""
    n, rank = rows.count, root.shape[1]
    if rank > _MOST_DIRECTIONS:
        root = root @ np.linalg.qr(np.random.default_rng(0).standard_normal((rank, _MOST_DIRECTIONS)))[0]

    def products(block: Block) -> tuple[Array, float]:
        steps = np.diff(_orthonormal(block, root))
        gram = cross_product(steps)
        return gram, 2 * float(gram.trace() - np.einsum("ij,ij->", steps[:, 1:], steps[:, :-1]))

    gram, second = rows.reduce(products)
    share = rank / max(root.shape[1], 1)
    trace = 2 * (n - 1) - share * gram.trace()
    square = 2 * (3 * n - 4) + share * (np.square(gram).sum() - 2 * second)
    df = n - rank
    return trace / df, 2 * (square - trace**2 / df) / (df * (df + 2))
