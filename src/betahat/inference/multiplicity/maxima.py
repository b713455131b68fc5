"""The distribution of the largest of several t statistics: Tukey's range and Dunnett's maximum.

The tail for a known variance is tabulated once; each p-value is then one integral over the estimated variance.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
from scipy import special

from betahat.arrays import Array
from betahat.inference.distributions import t_critical
from betahat.inference.multiplicity.sampled_maxima import sampled_ratios

_DEGREE = 13
_LOWEST, _HIGHEST = -8, 36  # beyond these the tail is 1, or underflows
_INSIDE = 1e-9  # keeps the highest point within the last panel
_VARIANCE_NODES = 400
_NEGLIGIBLE = 1e-17  # the probability left out at each end of the variance's distribution
_UNDERFLOW = 1e-280  # a smaller tail has lost digits to underflow
_SOLVED = 1e-12  # the relative error in the tail at which a critical value is final
_SAME_CORRELATION = 1e-9  # correlations this close need no sampled correction
_SETTLED = 1e-13  # the change in the loadings at which their search stops
_NO_FACTOR = 1e-30  # loadings whose squares add up to less than this are 0
_MANY_STATISTICS = 20_000  # speed: for more, the tail is interpolated
_SPLINE_STEP, _SPLINE_END = 0.002, 10.0  # in asinh(t)
_REACH = 8.5  # standard deviations, beyond which a chance is negligible


class Maximum:
    """The distribution of the largest of several t statistics, or of their absolute values."""

    def __init__(self, normal_tail: Callable[[Array], Array], sides: int, panel: float) -> None:
        """`normal_tail(w)` is the chance that the maximum exceeds w; its logarithm is interpolated on panels."""
        self._sides, self._panel = sides, panel
        self._start = 0 if sides == 2 else _LOWEST
        nodes = np.cos(np.pi * (np.arange(_DEGREE + 1) + 0.5) / (_DEGREE + 1))
        points = np.arange(self._start, _HIGHEST, panel) + panel * (nodes[:, None] + 1) / 2
        logs = np.log(normal_tail(points.ravel())).reshape(points.shape)
        self._polynomials = np.linalg.solve(np.vander(nodes), logs)
        self.correction: tuple[Array, Array] | None = None

    def log_tail(self, w: Array) -> Array:
        """The logarithm of the probability that the maximum exceeds `w` when the variance is known."""
        position = (np.clip(w, self._start, _HIGHEST - _INSIDE) - self._start) / self._panel
        panels = position.astype(np.intp)
        x = 2 * (position - panels) - 1
        logs = self._polynomials[0].take(panels)
        for coefficients in self._polynomials[1:]:
            logs *= x
            logs += coefficients.take(panels)
        if self.correction is not None:
            logs += np.interp(w, *self.correction)
        return np.where(w < _HIGHEST, logs, -np.inf)

    def tail(self, t: Array, df: Any) -> Array:
        """P(maximum > t) when the variance is estimated on `df` degrees of freedom."""
        if len(t) > _MANY_STATISTICS and np.ndim(df) == 0 and 0 < df < math.inf and (finite := np.isfinite(t)).any():
            return np.where(finite, self._interpolated(np.where(finite, t, t[finite][0]), df), 1 - np.heaviside(t, 0))
        result = np.where(np.isnan(t) | np.isnan(df), np.nan, 1.0 * (t < 0))
        for rows in np.array_split(np.flatnonzero(np.isfinite(t) & ~np.isnan(df)), 1 + len(t) // 64):
            if np.all(np.isinf(df)):
                result[rows] = np.exp(self.log_tail(t[rows]))
            else:
                result[rows] = self._mixed(t[rows, None], df if np.ndim(df) == 0 else df[rows, None])
        return np.minimum(result, 1)

    def _interpolated(self, t: Array, df: float) -> Array:
        """A spline through the tail's logarithm, which keeps about ten digits."""
        from scipy.interpolate import CubicSpline

        points = np.arcsinh(t)
        grid = np.arange(max(points.min(), -_SPLINE_END), min(points.max(), _SPLINE_END), _SPLINE_STEP)
        tails = np.zeros(len(t))
        known = self.tail(np.sinh(grid), df)
        grid, known = grid[known > _UNDERFLOW], known[known > _UNDERFLOW]
        inside = (points >= grid[0]) & (points <= grid[-1]) if len(grid) > 3 else np.zeros(len(t), bool)
        if inside.any():
            tails[inside] = np.exp(CubicSpline(grid, np.log(known))(points[inside]))
        tails[~inside] = self.tail(t[~inside], np.full(np.count_nonzero(~inside), df))
        return np.minimum(tails, 1)

    def _mixed(self, t: Array, df: Any) -> Array:
        """The trapezoid rule in log s, which converges geometrically for an integrand that dies at both ends."""
        half = df / 2
        lowest = np.log(special.gammaincinv(half, _NEGLIGIBLE) / half / (1 + np.maximum(t, 0) ** 2 / df)) / 2
        highest = np.log(special.gammainccinv(half, _NEGLIGIBLE) / half) / 2
        step = (highest - lowest) / (_VARIANCE_NODES - 1)
        u = lowest + step * np.arange(_VARIANCE_NODES)
        stirling = np.where(
            half < 1e4,
            half * np.log(half) - half - special.gammaln(half),
            np.log(half / (2 * np.pi)) / 2 - 1 / (12 * half),
        )
        density = stirling + math.log(2) + half * (2 * u - np.expm1(2 * u))
        return np.asarray((np.exp(density + self.log_tail(t * np.exp(u))) * step).sum(axis=1))

    def critical(self, alpha: float, df: Any, count: int) -> Any:
        """The value that the maximum of `count` statistics exceeds with probability `alpha`.

        It lies between the unadjusted and Bonferroni's values, and is found by the secant method on the logarithm.
        """
        low, high = (np.atleast_1d(t_critical(alpha / (self._sides * k), df)) for k in (1, count))

        def excess(t: Array) -> Array:
            return np.asarray(np.log(self.tail(t, df) / alpha))

        at_low, at_high = excess(low), excess(high)
        for _ in range(30):
            moving = np.abs(at_high) > _SOLVED
            if not moving.any():
                break
            with np.errstate(all="ignore"):
                new = np.where(moving & (at_high != at_low), high - at_high * (high - low) / (at_high - at_low), high)
            low, at_low, high, at_high = high, at_high, new, excess(new)
        return high


@lru_cache(maxsize=32)
def studentised_range(means: float) -> Maximum:
    """The largest |t| over all pairs of so many independent means, which is their range over √2."""

    def normal_tail(t: Array) -> Array:
        w, step = math.sqrt(2) * t[:, None], 0.08
        largest = w / 2 + np.arange(-9, 10, step)
        below = special.ndtr(largest)
        with np.errstate(divide="ignore"):
            any_far = -np.expm1((means - 1) * np.log1p(-np.minimum(special.ndtr(largest - w) / below, 1)))
        return np.asarray(means * step * (_density(largest) * below ** (means - 1) * any_far).sum(axis=1))

    return Maximum(normal_tail, 2, 0.5 if means > 20 else 1.0)


def _density(z: Array) -> Array:
    return np.asarray(np.exp(-z * z / 2) / math.sqrt(2 * math.pi))


def largest_t(correlation: Array, sides: int) -> Maximum:
    """Exact where the statistics share one common factor, as comparisons with a control do.

    Otherwise the nearest such structure is corrected by sampling with a fixed seed.
    """
    loadings = _common_factor(correlation)
    maximum = Maximum(partial(_one_factor_tail, loadings, sides), sides, 2.0)
    nearest = np.outer(loadings, loadings)
    np.fill_diagonal(nearest, 1)
    if np.abs(nearest - correlation).max() > _SAME_CORRELATION:
        points = np.concatenate([np.arange(-3.0 * (sides == 1), 5, 0.2), [5, 6, 8, 12, 20, 30]])
        ratios = sampled_ratios(correlation, nearest, sides, points, np.exp(maximum.log_tail(points)))
        maximum.correction = points, np.log(ratios)
    return maximum


def _one_factor_tail(loadings: Array, sides: int, points: Array) -> Array:
    """The trapezoid rule over the common factor, which lies near a loading times w once a statistic is past w."""
    distinct, counts = np.unique((np.abs(loadings) if sides == 2 else loadings).round(12), return_counts=True)
    rest = np.sqrt(1 - distinct**2)
    tail = sides * len(loadings) * special.ndtr(-points)
    # Further out no two statistics pass w together, and Bonferroni's bound is the tail.
    strongest = float(np.square(distinct).max())
    near = points * math.sqrt((1 - strongest) / (1 + strongest)) < _REACH
    w, step = points[near, None], min(0.3, float(rest.min()) / 3)
    start = np.floor((distinct[0] * np.maximum(w, 0) - _REACH) / step)
    nodes = np.arange((np.ptp(distinct) * w.max() + 2 * _REACH) / step + 1)
    common = ((np.maximum(start, 0) if sides == 2 else start) + nodes + 0.5) * step  # two sides make it even
    none_beyond = np.zeros(common.shape)
    for loading, own, count in zip(distinct, rest, counts, strict=True):
        beyond = special.ndtr((loading * common - w) / own)
        if sides == 2:
            beyond += special.ndtr((-loading * common - w) / own)
        with np.errstate(divide="ignore"):
            none_beyond += count * np.log1p(-np.minimum(beyond, 1))
    tail[near] = -sides * step * (np.expm1(none_beyond) * _density(common)).sum(axis=1)
    return np.asarray(tail)


def _common_factor(correlation: Array) -> Array:
    """Loadings whose products are nearest to the correlations, by coordinate descent."""
    off_diagonal = correlation - np.diag(correlation.diagonal())
    loadings = np.linalg.eigh(correlation)[1][:, -1] * math.sqrt(len(correlation) * np.abs(off_diagonal).max())
    for _ in range(500):
        before = loadings.copy()
        for i, row in enumerate(off_diagonal):
            others = loadings @ loadings - loadings[i] ** 2
            loadings[i] = min(max(row @ loadings / others, -0.99), 0.99) if others > _NO_FACTOR else 0.0
        if np.abs(loadings - before).max() < _SETTLED:
            break
    return np.asarray(loadings)
