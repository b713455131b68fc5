"""How the estimate s² of σ², and that of any row's variance, vary where the whole covariance was estimated.

s² / σ² is taken to be (χ²(df) / df) ** power, a generalised gamma variable (Stacy, 1962), whose likelihood has the
second and third derivatives of the model's. The power 1 is Satterthwaite's χ². That alone is not skewed enough for a
sum of variances between and within a few groups, and far too skewed for a variance extrapolated along a power.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from betahat.arrays import Array
from betahat.models.reml.df import SamplingErrors
from betahat.models.reml.parameters import theta_of
from betahat.models.reml.search import Maximum

_STEP = 0.05
"""In standard errors of log s², for the difference that gives the third derivative."""
_MOST_POWER = 50.0  # log s² is then as good as normal
_FEWEST_DF = 2.0  # to which skewness may take the χ². With fewer, its lower limit is too near the estimate


LogVarianceErrors = dict[str, tuple[float, ...]]


class VarianceErrors(NamedTuple):
    """The `df_and_power` of s², and the errors of the rows' variances. The defaults stand for a known covariance."""

    df: float | None = None
    power: float = 1.0
    of_rows: LogVarianceErrors | None = None


class Spreads(NamedTuple):
    """The parameters `own` of θ that make rows' variances differ, and how each row's log variance moves with them."""

    own: slice
    names: list[str]
    """Those in `cov_params`, of which one applies to each row."""
    places: Array
    """Each name's parameter."""
    slopes: Array
    slope_per_log: float = 0.0
    """What each unit of log |column| adds to the slope of a power."""

    def log_variance_errors(self, errors: SamplingErrors, log_unit_slopes: Array) -> LogVarianceErrors:
        """For each name, the variance of such a row's estimated log variance, as a polynomial in log |column|."""
        others = log_unit_slopes.copy()
        others[self.own] = 0
        shared = errors.scales + errors.moves @ others
        cross, squares = (shared @ errors.moves)[self.places], (errors.moves**2).sum(axis=0)[self.places]
        terms = [shared @ shared + self.slopes * (2 * cross + self.slopes * squares)]
        if self.slope_per_log:
            terms += [2 * self.slope_per_log * (cross + self.slopes * squares), self.slope_per_log**2 * squares]
        return dict(zip(self.names, map(tuple, np.transpose(terms).tolist()), strict=True))


def df_and_power(errors: SamplingErrors, log_unit_slopes: Array, maximum: Maximum | None) -> tuple[float, float]:
    """The distribution's parameters. Without a `maximum` its skewness is not measured, but taken to be a χ²'s.

    `log_unit_slopes` are the derivatives in θ of the reported log σ², less those of the search's own.
    """
    effects = errors.scales + errors.moves @ log_unit_slopes
    variance = float(effects @ effects)
    power = 1.0 if maximum is None else _power(maximum, errors, effects / math.sqrt(variance), math.sqrt(variance))
    satterthwaite = 2 / variance
    df = max(satterthwaite * power**2, float(np.clip(satterthwaite, 1, _FEWEST_DF)))
    return df, math.sqrt(df / satterthwaite)


def _power(maximum: Maximum, errors: SamplingErrors, direction: Array, se: float) -> float:
    """From the deviance on both sides, along the line that the profile of log σ² starts on.

    At t standard errors the deviance of the generalised gamma has risen by t² - t³ se / (3 power).
    """
    best, rises = maximum.likelihood, []
    for step in (_STEP * direction, -_STEP * direction):
        move = step @ errors.moves
        if (there := maximum.model.at(theta_of(maximum.point) + move)) is None:
            return 1.0
        excess = 2 * math.log(there.residual_norm / best.residual_norm) - step @ errors.scales
        rises.append(there.deviance - best.gradient @ move + best.df * (math.expm1(excess) - excess))
    return 1 / max(1.5 * float(rises[1] - rises[0]) / (_STEP**3 * se), 1 / _MOST_POWER)
