"""The maximum-likelihood estimate of the negative binomial's shape θ, in turns with the coefficients."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np
from scipy import special

from betahat.arrays import Array
from betahat.errors import ConvergenceError
from betahat.linalg.rows import Block
from betahat.models.glm.likelihood import Likelihood, Maximum
from betahat.models.glm.responses import Tally, saturated_negative_binomial, saturated_poisson
from betahat.models.glm.search import find_maximum, local_maximum, sample_of

POISSON_SHAPE = 1e7
"""A shape so many times the largest count cannot be told from infinity."""
_SETTLED = 1e-9
"""The relative change in θ at which the turns end."""
_STALLED = 1e-4
"""A large θ is known only up to rounding: a change below this that no longer shrinks also ends the turns."""
_MOST_TURNS = 200
_GRID_STEP = 1.5
"""The spacing in log θ of the look for a second peak."""


def estimate_shape(likelihood: Likelihood, poisson: Maximum, tally: Tally) -> tuple[Likelihood, Maximum, int]:
    """From the Poisson fit: the likelihood at the best θ, its maximum, and the number of turns taken.

    The likelihood can have two peaks in θ, as where large counts vary little and small ones much. So a grid of other
    shapes is tried at the fitted means, and the turns start again from any that is a peak.
    """

    def loglik(found: tuple[Likelihood, Maximum, int]) -> float:
        theta = found[0].outcome.family.theta
        each = (
            saturated_poisson(tally.values) if theta == math.inf else saturated_negative_binomial(tally.values, theta)
        )
        return float(tally.weights @ each) - found[1].objective / 2

    best = _take_turns(likelihood, poisson, tally, next_shape(likelihood, poisson.point, tally))
    for theta in _other_peaks(best[0], best[1].point):
        with suppress(ConvergenceError):
            best = max(best, _take_turns(likelihood, poisson, tally, theta), key=loglik)
    return best


def _take_turns(start: Likelihood, poisson: Maximum, tally: Tally, theta: float) -> tuple[Likelihood, Maximum, int]:
    """The shape and the coefficients are orthogonal, so that fitting them in turn converges quickly."""
    maximum, change, previous = poisson, 1.0, math.inf
    for turn in range(1, _MOST_TURNS):
        if theta == math.inf:
            return start, poisson, 0
        likelihood = replace(start, outcome=replace(start.outcome, family=replace(start.outcome.family, theta=theta)))
        if change < _SETTLED or previous <= change < _STALLED:
            found = find_maximum(likelihood, [maximum.point], patient=True)
            if found.objective > maximum.objective - _STALLED * (1 + maximum.objective):
                return likelihood, found, turn
            maximum = found  # a higher peak in the coefficients, with a shape of its own
        else:
            maximum = local_maximum(likelihood, [maximum.point], patient=True, precision=min(change, 0.1) ** 2 / 100)
        new = next_shape(likelihood, maximum.point, tally)
        theta, change, previous = new, abs(1 - new / theta), change
    raise ConvergenceError('The negative binomial shape did not converge. Give theta=, or use family="quasipoisson".')


def next_shape(likelihood: Likelihood, point: Array, tally: Tally) -> float:
    """A Newton step in log θ at fixed means; from the Poisson fit, the estimate by moments."""
    outcome, theta = likelihood.outcome, likelihood.outcome.family.theta

    def sums(block: Block) -> Array:
        y, weights = outcome.observed(block)
        eta = likelihood.linear_predictor(block, point)
        beyond = outcome.family.beyond_reach(eta)
        mu = outcome.family.link.inverse(eta if beyond is None else eta - beyond)
        if outcome.separation is not None:
            mu = np.where(outcome.separation.sides(block) == 0, mu, 0)
        if theta == math.inf:
            terms = np.array([np.square(y - mu) - y, mu * mu])
        else:
            relative = (mu - y) / (theta + mu)
            terms = np.array([relative - np.log1p(mu / theta), (mu / theta - relative) / (theta + mu)])
            terms[0] -= 0 if beyond is None else beyond
        return np.asarray(terms.sum(axis=1) if weights is None else terms @ weights)

    first, second = likelihood.rows.reduce(sums)
    if theta == math.inf:
        new = second / first if first > 0 else math.inf
    else:
        y, weights = tally.values, tally.weights
        slope = theta * (first + weights @ (special.digamma(y + theta) - special.digamma(theta)))
        curvature = theta**2 * (second + weights @ (special.zeta(2, y + theta) - special.zeta(2, theta))) + slope
        new = theta * math.exp(min(max(-slope / curvature if curvature < 0 else math.copysign(1, slope), -1), 1))
    return float(new) if new < POISSON_SHAPE * (1 + tally.values.max()) else math.inf


def _other_peaks(likelihood: Likelihood, point: Array) -> list[float]:
    """The shapes on a grid at which a sample's likelihood at the fitted means has a peak, away from the present θ."""
    sample, family = sample_of(likelihood), likelihood.outcome.family
    y, weights = likelihood.outcome.observed(sample)
    weights = np.ones(len(y)) if weights is None else weights
    mu, tally = (
        np.clip(family.link.inverse(likelihood.linear_predictor(sample, point)), 1e-100, 1e100),
        Tally.of(y, weights),
    )
    grid = np.exp(np.arange(-6, math.log(100 * (1 + y.max(initial=0))), _GRID_STEP))[:, None]
    constants = -special.betaln(grid, tally.values + 1) - np.log(tally.values + grid)
    logliks = constants @ tally.weights - (grid * np.log1p(mu / grid) + y * np.log1p(grid / mu)) @ weights
    peaks = grid[1:-1, 0][(logliks[1:-1] > logliks[:-2]) & (logliks[1:-1] > logliks[2:])]
    return [theta for theta in peaks.tolist() if abs(math.log(theta) - math.log(family.theta)) > _GRID_STEP]
