"""Check a response against its family, and gather what the likelihood needs of it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from betahat.arrays import Array
from betahat.errors import DataError
from betahat.linalg.rows import Block
from betahat.models.glm.families import Family
from betahat.models.glm.likelihood import Outcome

_FEW_COUNTS = 1 << 16
"""Whole numbers below this are tallied by counting, without a sort."""
_WHOLE = 1e-3
"""Successes this near a whole number are one: a proportion is often given to few digits."""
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
        """The tally of some values with their weights."""
        if len(values) and values.max() < _FEW_COUNTS and ((codes := values.astype(np.intp)) == values).all():
            totals = np.bincount(codes, weights)
            return Tally(np.flatnonzero(totals) + 0.0, totals[totals > 0] + 0.0)
        distinct, codes = np.unique(values, return_inverse=True)
        return Tally(distinct, np.bincount(codes, weights, len(distinct)) + 0.0)

    def __add__(self, other: Tally) -> Tally:
        return Tally.of(np.append(self.values, other.values), np.append(self.weights, other.weights))


@dataclass(frozen=True)
class Totals:
    """Sums over the responses that do not depend on the coefficients. Those of two blocks merge with `+`."""

    weight: float
    total: float
    """The weighted sum of the responses."""
    nobs: int
    """Without rows of no trials."""
    saturated: float
    """Binomial and Poisson: the log-likelihood of a perfect fit. Gamma and inverse Gaussian: Σ w log y."""
    fractional: bool
    """Whether some counts are not whole numbers."""
    tally: Tally | None
    """Of the responses: for the negative binomial, and for other counts where few are distinct."""

    def __add__(self, other: Totals) -> Totals:
        return Totals(
            self.weight + other.weight,
            self.total + other.total,
            self.nobs + other.nobs,
            self.saturated + other.saturated,
            self.fractional or other.fractional,
            self.tally and other.tally and self.tally + other.tally,
        )

    @staticmethod
    def of(outcome: Outcome, block: Block, label: str) -> Totals:
        """The totals of one block. A response outside the family's range is an error that names it by `label`."""
        kind, (y, weights) = outcome.family.kind, outcome.observed(block)
        _check_range(outcome.family, block, y, label)
        copies = np.ones(block.size) if block.freq is None else block.freq
        weights_or_ones = copies if weights is None else weights
        weight, total = float(weights_or_ones.sum()), float(weights_or_ones @ y)
        saturated, fractional, tally = 0.0, False, None
        if kind == "binomial" and (inner := np.flatnonzero((y > 0) & (y < 1))).size:
            given, weighted = block.response, weights_or_ones[inner]
            trials = given[:, inner].sum(axis=0) if given.ndim == 2 else weighted / copies[inner]
            successes = trials * y[inner]
            fractional = bool((np.abs(successes - successes.round()) > _WHOLE).any())
            each = saturated_poisson(successes) + saturated_poisson(trials - successes) - saturated_poisson(trials)
            saturated = float(each @ (weighted / trials))
        elif kind == "binomial":
            tally = Tally(np.array([0.0, 1.0]), np.array([float(weights_or_ones @ (1 - y)), total]))
        elif kind in ("poisson", "negative_binomial"):
            tally = Tally.of(y, weights)
            saturated, fractional = (
                float(tally.weights @ saturated_poisson(tally.values)),
                bool((tally.values % 1).any()),
            )
            if kind == "poisson" and (fractional or tally.values.max(initial=0) >= _FEW_COUNTS):
                tally = None
        elif kind in ("gamma", "inverse_gaussian"):
            saturated = float(weights_or_ones @ np.log(y))
        nobs = int(copies.sum() if block.response.ndim == 1 else copies @ (weights_or_ones > 0))
        return Totals(weight, total, nobs, saturated, fractional, tally)

    def null_level(self, family: Family) -> float:
        """The linear predictor of the mean response."""
        with np.errstate(all="ignore"):
            return float(family.link.forward(np.float64(self.total / self.weight)))

    def loglik(self, family: Family, deviance: float, log_weights: float) -> float:
        """As R: a dispersion is taken at the deviance over the total weight, for the Gaussian over n."""
        if family.fixed_dispersion and family.theta == math.inf:
            return self.saturated - deviance / 2
        if family.name == "negative_binomial" and self.tally is not None:
            return (
                float(self.tally.weights @ saturated_negative_binomial(self.tally.values, family.theta)) - deviance / 2
            )
        if family.name != family.kind:
            return math.nan
        if deviance <= 0:
            return math.inf
        if family.name == "gaussian":
            return (log_weights - self.nobs * (math.log(2 * math.pi * deviance / self.nobs) + 1)) / 2
        if family.name == "inverse_gaussian":
            return -(self.weight * (math.log(2 * math.pi * deviance / self.weight) + 1) + 3 * self.saturated) / 2
        shape = self.weight / deviance
        return self.weight * (math.log(shape) + float(saturated_poisson(np.array(shape))) - 0.5) - self.saturated


def _check_range(family: Family, block: Block, y: Array, label: str) -> None:
    if family.kind == "gaussian":
        return
    given, wanted = block.response, _RANGES[family.kind]
    if given.ndim == 2:
        bad, wanted = (given < 0).any(axis=0), "at least 0 in both counts"
    elif family.kind == "binomial":
        bad = (y < 0) | (y > 1)
    else:
        bad = y <= 0 if wanted == "positive" else y < 0
    if bad.any():
        row = int(bad.argmax())
        values = ", ".join(f"{value:g}" for value in np.atleast_1d(given[..., row]))
        raise DataError(f"{label} is {values} in {block.row_name(row)}. The {family.name} family needs it {wanted}.")


def saturated_poisson(count: Array | float) -> Array:
    """log(k^k e^-k / k!): the Poisson log-probability of k at the mean k. Stirling's series serves for a large k."""
    count = np.asarray(count, np.float64)
    with np.errstate(all="ignore"):
        series = -np.log(2 * np.pi * count) / 2 - (1 / 12 - (1 / 360 - 1 / (1260 * count**2)) / count**2) / count
    return np.asarray(np.where(count > 50, series, special.xlogy(count, count) - count - special.gammaln(count + 1)))


def saturated_negative_binomial(y: Array, theta: float) -> Array:
    """The log-probability of each count under the negative binomial with that count as its mean, for a finite θ."""
    return np.asarray(
        saturated_poisson(y) + saturated_poisson(theta) - saturated_poisson(y + theta) - np.log1p(y / theta)
    )
