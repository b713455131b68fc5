"""The subvector Anderson-Rubin test, of functions whose estimates inherit the error of a weakly instrumented one.

The estimate of a function is a multiple of that of the endogenous coefficient β, plus a rest that is uncorrelated with
it and nearly normal. At a given β, the hypothesis fixes the rest, which adds one square to Anderson and Rubin's
statistic. The test takes the least sum over β, and so loses one degree of freedom again. Under the classical
covariance that is the test of Guggenberger, Kleibergen, Mavroeidis and Chen (2012).

β is written as an angle, as in `AndersonRubin.angle`. The errors' standard deviation at β goes with 1 / cos(angle).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from betahat.arrays import Array
from betahat.models.iv.anderson_rubin import AndersonRubin

_LOOKS = 32
"""A curve may have several minima, so the search starts from the best of so many points."""
_LEAST_REST = 1e-9
"""A smaller share of a standard error is rounding, and the hypothesis then fixes β."""


def _least(curve: Callable[..., Array], period: float, *arguments: Array) -> Array:
    """The minimum over x of the periodic `curve(x, *arguments)`, for each entry of the arguments. It looks at 0."""
    from scipy.optimize.elementwise import find_minimum

    step = period / _LOOKS
    values = curve(step * np.arange(_LOOKS)[:, None], *arguments)
    best = step * values.argmin(axis=0)
    with np.errstate(invalid="ignore"):
        found = find_minimum(curve, (best - step, best, best + step), args=arguments, tolerances={"xatol": 1e-8})
    return np.asarray(np.fmin(found.f_x, values.min(axis=0)))


@dataclass(frozen=True)
class Subvector:
    """Functions in units of their standard errors: each is its `correlations` times β's error, plus its `rests`."""

    test: AndersonRubin
    estimate: float
    se: float
    """That of β's `estimate`."""
    correlations: Array
    rests: Array
    """The standard deviation of each rest, where β is its estimate."""

    @property
    def _lines(self) -> tuple[Array, Array, Array]:
        """At u = tan(angle), a function exceeds its estimate by `start` + `slope` u, give or take `spread` / cos."""
        here, slopes = self.test.angle(self.estimate), self.correlations * self.test.unit / self.se
        starts = self.correlations * (self.test.centre - self.estimate) / self.se
        return starts, slopes, np.maximum(self.rests, _LEAST_REST) * math.cos(here)

    def statistics(self, distances: Array, beside: float = 0.0) -> Array:
        """For hypotheses so far below the estimates. `beside` is the Wald statistic of any parts unrelated to β."""
        starts, slopes, spreads = self._lines
        beside /= math.cos(self.test.angle(self.estimate)) ** 2

        def total(turn: Array, exact: Array, steepness: Array) -> Array:
            """At `turn` from the angle where the rest is 0. The valley there can be very narrow."""
            angles = exact + turn
            return np.asarray(
                self.test.scaled_walds(angles) + (steepness * np.sin(turn)) ** 2 + beside * np.cos(angles) ** 2
            )

        gaps = distances + starts
        return _least(total, math.pi, np.arctan2(-gaps, slopes), np.hypot(gaps, slopes) / spreads)

    def limits(self, level: float) -> Array:
        """The least and the largest value that is not rejected, less the estimate, as 2 x functions."""
        pieces = self.test.confidence_set(level) or [(math.nan, math.nan)]
        if not np.isfinite(pieces).all():
            return np.outer([pieces[0][0], pieces[-1][1]], np.ones(len(self.rests)))
        reaches = np.array([self._reach(piece, self.test.critical_value(level)) for piece in pieces])
        return np.array([reaches[:, 0].min(axis=0), reaches[:, 1].max(axis=0)])

    def _reach(self, piece: tuple[float, float], critical: float) -> Array:
        (starts, slopes, spreads), (first, last) = self._lines, map(self.test.angle, piece)

        def edge(phase: Array, slope: Array, spread: Array) -> Array:
            """Once round the edge of the joint confidence region of β and the function."""
            angles = (first + last) / 2 + (last - first) / 2 * np.sin(phase)
            room = np.sqrt(np.maximum(critical - self.test.scaled_walds(angles), 0))
            return np.asarray(slope * np.tan(angles) + spread * np.copysign(room, np.cos(phase)) / np.cos(angles))

        lower, upper = _least(edge, 2 * math.pi, np.append(slopes, -slopes), np.tile(spreads, 2)).reshape(2, -1)
        return np.array([starts + lower, starts - upper])
