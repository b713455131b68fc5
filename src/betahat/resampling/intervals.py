"""Confidence limits from the quantiles of one coefficient's bootstrap draws, with the p-values that match them."""

from __future__ import annotations

import numpy as np
from scipy import special

from betahat.arrays import Array

_LEAST_DIVISOR = 1e-9
"""Where the acceleration takes BCa's divisor to 0 or below, the limit is the most extreme draw."""


def normal_score(draws: Array, value: float) -> float:
    """Of a value's rank among the draws."""
    return float(special.ndtri((np.sum(draws < value) + np.sum(draws == value) / 2 + 0.5) / (len(draws) + 1)))


def bca_interval(draws: Array, level: float, bias: float, acceleration: float) -> tuple[float, float, float]:
    """Efron's BCa limits, and one less the level at which they reach 0. Without corrections they are percentiles."""
    ends = bias + special.ndtri([(1 - level) / 2, (1 + level) / 2])
    shares = special.ndtr(bias + ends / np.maximum(1 - acceleration * ends, _LEAST_DIVISOR))
    lower, upper = np.quantile(draws, shares, method="weibull")
    reach = normal_score(draws, 0) - bias
    p_value = 2 * special.ndtr(-abs(reach / max(1 + acceleration * reach, _LEAST_DIVISOR) - bias))
    return lower, upper, min(max(p_value, 2 / (len(draws) + 1)), 1)


def studentised_interval(statistics: Array, estimate: float, se: float, level: float) -> tuple[float, float, float]:
    """The symmetric bootstrap-t limits (Hall, 1988) from the resamples' t `statistics`, and the p-value that agrees."""
    sizes = np.sort(np.abs(statistics))
    shares = np.arange(len(sizes) + 1) / (len(sizes) + 1)
    margin = se * np.interp(level, shares, np.append(0, sizes), right=np.inf)
    return estimate - margin, estimate + margin, 1 - np.interp(abs(estimate) / se, np.append(0, sizes), shares)


def spread(draws: Array) -> float:
    """The standard deviation of normal draws with the same central 95%. A few wild ones do not change it."""
    return float(np.ptp(np.quantile(draws, [0.025, 0.975])) / (2 * special.ndtri(0.975)))


def expanded_interval(
    draws: Array, estimate: float, level: float, inflation: float, df: float
) -> tuple[float, float, float]:
    """Percentile limits, moved away from the median by `inflation` times the ratio of t on `df` to the normal quantile.

    In a small sample percentiles are too close together, as z is beside t (Hesterberg, 2015). They would also add
    the estimate's bias a second time, so their median is mirrored about the `estimate`. Also gives the p-value.
    """
    shares, middle = np.arange(1, len(draws) + 1) / (len(draws) + 1), np.median(draws)
    # The ratio is smooth in z, so a few values of it are enough.
    scores = np.abs(special.ndtri(shares))
    knots = np.linspace(0.01, scores[0], 200)
    ratios = 1 if df == np.inf else np.interp(scores, knots, -special.stdtrit(df, special.ndtr(-knots)) / knots)
    limits = 2 * estimate - middle + (np.sort(draws) - middle) * inflation * ratios
    lower, upper = np.interp([(1 - level) / 2, (1 + level) / 2], shares, limits)
    # Where draws tie at 0, each side counts them all.
    tails = np.interp(0, limits, shares), np.interp(0, -limits[::-1], shares)
    return lower, upper, min(2 * min(tails), 1)
