"""Statistics that measure how far residuals are from normal. Each takes a row of residuals for each sample."""

from __future__ import annotations

import math

import numpy as np
from scipy import special

from betahat.arrays import Array

SHAPIRO_ROWS = 5000
_LAST_WEIGHTS = (
    (0, 0.221157, -0.147981, -2.071190, 4.434685, -2.706056),
    (0, 0.042981, -0.293762, -1.752461, 5.682633, -3.582633),
)
"""Royston's (1992) corrections to the two outermost weights of W, as polynomials in 1 / √n."""


def jarque_bera(residuals: Array, freq: Array | None = None) -> Array:
    """n (skewness² + (kurtosis - 3)² / 4) / 6."""
    counts = np.ones(residuals.shape[1]) if freq is None else freq
    shares = counts / counts.sum()
    centred = residuals - (residuals @ shares)[:, None]
    squares = centred * centred
    second, third, fourth = squares @ shares, (squares * centred) @ shares, (squares * squares) @ shares
    return np.asarray(counts.sum() / 6 * (third**2 / second**3 + (fourth / second**2 - 3) ** 2 / 4))


def shapiro_wilk_gap(residuals: Array) -> Array:
    """1 - W, which is large where the residuals are not normal. SciPy's `shapiro` takes one sample at a time."""
    n = residuals.shape[1]
    scores = special.ndtri((np.arange(n, n - n // 2, -1) - 0.375) / (n + 0.25))
    weights, outer = scores / math.sqrt(2 * scores @ scores), 0 if n == 3 else 1 if n <= 5 else 2
    weights[:outer] += [np.polynomial.polynomial.polyval(n**-0.5, terms) for terms in _LAST_WEIGHTS[:outer]]
    weights[outer:] *= math.sqrt((0.5 - weights[:outer] @ weights[:outer]) / (weights[outer:] @ weights[outer:]))
    ordered = np.sort(residuals, axis=1)
    ranges = ordered[:, ::-1][:, : n // 2] - ordered[:, : n // 2]
    return np.asarray(1 - (ranges @ weights) ** 2 / (n * residuals.var(axis=1)))


def shapiro_wilk_critical(n: int) -> float:
    """The 1 - W above which the 5% test rejects, by Royston's (1992) normal approximation."""
    polyval, z = np.polynomial.polynomial.polyval, special.ndtri(0.95)
    if n == 3:
        return 1 - math.sin(math.pi / 3 + 0.05 * math.pi / 6) ** 2
    if n <= 11:
        mean, log_sd = (0.5440, -0.39978, 0.025054, -0.0006714), (1.3822, -0.77857, 0.062767, -0.0020322)
        return math.exp(0.459 * n - 2.273 - math.exp(-polyval(n, mean) - z * math.exp(polyval(n, log_sd))))
    mean, spread = (-1.5861, -0.31082, -0.083751, 0.0038915), (-0.4803, -0.082676, 0.0030302)
    return math.exp(polyval(math.log(n), mean) + z * math.exp(polyval(math.log(n), spread)))
