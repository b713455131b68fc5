"""Check a response against its family, and gather what the likelihood needs of it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from betahat.arrays import Array
from betahat.errors import ConvergenceError, DataError
from betahat.linalg.rows import Block
from betahat.solvers.families import Family
from betahat.solvers.likelihood import Likelihood, Outcome

_RANGES = {
    "binomial": "between 0 and 1; give counts as cbind(successes, failures)",
    "poisson": "at least 0",
    "negative_binomial": "at least 0",
    "gamma": "positive",
    "inverse_gaussian": "positive",
}


@dataclass(frozen=True)
class Tally:
    """The total weight of each distinct count, so that special functions are taken once for each."""

    values: Array
    weights: Array

    @staticmethod
    def of(values: Array, weights: Array | None) -> Tally:
        if len(values) and values.max() < 1 << 16 and ((codes := values.astype(np.intp)) == values).all():
            totals = np.bincount(codes, weights)
            return Tally(np.flatnonzero(totals) + 0.0, totals[totals > 0] + 0.0)
        distinct, codes = np.unique(values, return_inverse=True)
        return Tally(distinct, np.bincount(codes, weights, len(distinct)) + 0.0)

    def __add__(self, other: Tally) -> Tally:
        return Tally.of(np.append(self.values, other.values), np.append(self.weights, other.weights))


@dataclass(frozen=True)
class Totals:
    weight: float
    total: float
    nobs: int
    """Without rows of no trials."""
    saturated: float
    """Binomial and Poisson: the log-likelihood of a perfect fit. Gamma and inverse Gaussian: Σ w log y."""
    fractional: bool
    tally: Tally | None

    def __add__(self, other: Totals) -> Totals:
        tally = self.tally and other.tally and self.tally + other.tally
        sums = (
            self.weight + other.weight,
            self.total + other.total,
            self.nobs + other.nobs,
            self.saturated + other.saturated,
        )
        return Totals(*sums, self.fractional or other.fractional, tally)

    @staticmethod
    def of(outcome: Outcome, block: Block, label: str) -> Totals:
        kind, given = outcome.family.kind, block.response
        y, weights = outcome.observed(block)
        if kind != "gaussian" and block.size:
            bad = (given < 0).any(axis=0) if given.ndim == 2 else y <= 0 if _RANGES[kind] == "positive" else y < 0
            if kind == "binomial":
                bad |= y > 1
            if bad.any():
                row = int(bad.argmax())
                raise DataError(
                    f"{label} is {', '.join(f'{v:g}' for v in np.atleast_1d(given[..., row]))} in {block.row_name(row)}. For "
                    f"the {outcome.family.name} family, {'counts must be at least 0' if given.ndim == 2 else 'it must be ' + _RANGES[kind]}."
                )
        copies = np.ones(block.size) if block.freq is None else block.freq
        every = copies if weights is None else weights
        saturated, fractional, tally = 0.0, False, None
        if kind == "binomial" and (inner := np.flatnonzero(y * (1 - y))).size:
            trials = given[0, inner] + given[1, inner] if given.ndim == 2 else every[inner] / copies[inner]
            successes = trials * y[inner]
            fractional = bool((np.abs(successes - successes.round()) > 1e-3).any())
            each = _log_ratio(successes) + _log_ratio(trials - successes) - _log_ratio(trials)
            saturated = float(each @ (every[inner] / np.where(trials > 0, trials, 1)))
        elif kind in ("poisson", "negative_binomial"):
            tally = Tally.of(y, weights)
            saturated, fractional = float(tally.weights @ _log_ratio(tally.values)), bool((tally.values % 1).any())
            tally = tally if kind == "negative_binomial" else None
        elif kind in ("gamma", "inverse_gaussian"):
            saturated = float(every @ np.log(y))
        nobs = int(copies.sum() if given.ndim == 1 else copies @ (every > 0))
        return Totals(float(every.sum()), float(every @ y), nobs, saturated, fractional, tally)

    def loglik(self, family: Family, deviance: float, log_weights: float) -> float:
        """As R: a dispersion is taken at the deviance over the total weight, for the Gaussian over n."""
        if family.name in ("binomial", "poisson"):
            return self.saturated - deviance / 2
        if self.tally is not None:
            y, theta = self.tally.values, family.theta
            each = (
                -special.betaln(theta, y + 1)
                - np.log(y + theta)
                - theta * np.log1p(y / theta)
                + special.xlogy(y, y / (y + theta))
            )
            return float(self.tally.weights @ each) - deviance / 2
        if family.name != family.kind:
            return math.nan
        if deviance <= 0:
            return math.inf
        if family.name == "gaussian":
            return (log_weights - self.nobs * (math.log(2 * math.pi * deviance / self.nobs) + 1)) / 2
        if family.name == "inverse_gaussian":
            return -(self.weight * (math.log(2 * math.pi * deviance / self.weight) + 1) + 3 * self.saturated) / 2
        shape = self.weight / deviance
        return self.weight * (math.log(shape) + float(_log_ratio(np.array(shape))) - 0.5) - self.saturated


def _log_ratio(count: Array) -> Array:
    """log(k^k e^-k / k!); by Stirling's series where the terms would cancel."""
    with np.errstate(all="ignore"):
        series = -np.log(2 * np.pi * count) / 2 - 1 / (12 * count) + 1 / (360 * count**3)
    return np.where(count > 1000, series, special.xlogy(count, count) - count - special.gammaln(count + 1))


def theta_step(likelihood: Likelihood, point: Array, tally: Tally) -> float:
    """The next shape of the negative binomial, by a Newton step in its logarithm; from the Poisson fit, by moments."""
    outcome, coef, theta = likelihood.outcome, likelihood.subspace.lift(point), likelihood.outcome.family.theta

    def sums(block: Block) -> Array:
        y, weights = outcome.observed(block)
        mu = outcome.family.link.inverse(block.with_offset(block.x.times(coef)))
        if outcome.separation is not None:
            mu = np.where(outcome.separation.sides(block) == 0, mu, 0)
        if theta == math.inf:
            terms = np.array([np.square(y - mu) - y, mu * mu])
        else:
            relative = (mu - y) / (theta + mu)
            terms = np.array([relative - np.log1p(mu / theta), (mu / theta - relative) / (theta + mu)])
        return np.asarray(terms.sum(axis=1) if weights is None else terms @ weights)

    first, second = likelihood.rows.reduce(sums)
    if theta == math.inf:
        new = second / first if first > 0 else math.inf
    else:
        y, weights = tally.values, tally.weights
        slope = theta * (first + weights @ (special.digamma(y + theta) - special.digamma(theta)))
        curvature = theta**2 * (second + weights @ (special.zeta(2, y + theta) - special.zeta(2, theta))) + slope
        new = theta * math.exp(min(max(-slope / curvature if curvature < 0 else math.copysign(1, slope), -1), 1))
    if not new < 1e7 * (1 + tally.values.max()):
        raise ConvergenceError(
            "The counts vary no more than Poisson counts do, so the negative binomial's theta is infinite. "
            'Use family="poisson", or "quasipoisson" if they vary less.'
        )
    return float(new)
