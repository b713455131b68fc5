"""The exponential families: each row's deviance, score and information as functions of its linear predictor η."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.errors import BetahatError, check_choice
from betahat.models.glm.links import LINKS, Link

_TINY = 1e-300
"""Stands in for a mean or a proportion of 0 inside a logarithm."""
_LARGEST_LOG_MEAN = 200.0
"""Beyond this η the cube of the mean would overflow."""
_LARGEST_COUNT = 1e18
"""NumPy draws no Poisson count with a larger mean."""

_BINOMIAL_LINKS = ("logit", "probit", "cloglog", "cauchit", "log", "identity")
_COUNT_LINKS = ("log", "identity", "sqrt")
FAMILY_LINKS = {
    "gaussian": ("identity", "log", "inverse"),
    "binomial": _BINOMIAL_LINKS,
    "quasibinomial": _BINOMIAL_LINKS,
    "poisson": _COUNT_LINKS,
    "quasipoisson": _COUNT_LINKS,
    "negative_binomial": _COUNT_LINKS,
    "gamma": ("inverse", "log", "identity"),
    "inverse_gaussian": ("inverse_squared", "inverse", "log", "identity"),
}
"""The first link is the default."""
_LINKS_TAKEN_FOR_FAMILIES = {
    **{link: ("binomial", link) for link in ("logit", "probit", "cloglog", "cauchit")},
    "logistic": ("binomial", "logit"),
    "log": ("poisson", "log"),
    "identity": ("gaussian", "identity"),
}
_VARIANCE_POWERS = {"gaussian": 0, "poisson": 1, "gamma": 2, "inverse_gaussian": 3}
_CONCAVE_LINKS = {
    "gaussian": ("identity",),
    "binomial": ("logit", "probit", "cloglog", "log", "identity"),
    "poisson": _COUNT_LINKS,
    "negative_binomial": ("log",),
    "gamma": ("inverse", "log"),
    "inverse_gaussian": ("inverse_squared", "inverse"),
}
"""The links under which the log-likelihood is concave in η (Wedderburn, 1976)."""


@dataclass(frozen=True)
class Family:
    """A distribution for the response, with its link."""

    name: str
    link_name: str
    theta: float = math.inf
    """The negative binomial's shape."""

    @staticmethod
    def of(name: Any, link: str | None) -> Family:
        """The family that a user names, with its default link where `link` is None."""
        name = name.lower().replace(".", "_").replace(" ", "_") if isinstance(name, str) else name
        if isinstance(name, str) and (meant := _LINKS_TAKEN_FOR_FAMILIES.get(name)):
            raise BetahatError(f'family={name!r} names a link. Write family="{meant[0]}", link="{meant[1]}".')
        check_choice("family", name, FAMILY_LINKS)
        link = {None: FAMILY_LINKS[name][0], "1/mu^2": "inverse_squared"}.get(link, link)
        check_choice(f"For the {name} family, link", link, FAMILY_LINKS[name])
        return Family(name, str(link))

    @property
    def link(self) -> Link:
        return LINKS[self.link_name]

    @property
    def kind(self) -> str:
        """The name without "quasi": a quasi family has the same estimates."""
        return self.name.removeprefix("quasi")

    @property
    def fixed_dispersion(self) -> bool:
        """Whether the dispersion is 1, and not estimated."""
        return self.name in ("binomial", "poisson", "negative_binomial")

    @property
    def canonical(self) -> bool:
        """Whether the observed information is the expected one."""
        return self.link_name == FAMILY_LINKS[self.name][0] and self.theta == math.inf

    @property
    def can_separate(self) -> bool:
        """Whether some responses are fitted best by an infinite linear predictor."""
        return self.kind in ("binomial", "poisson", "negative_binomial") and self.link_name not in ("identity", "sqrt")

    @property
    def concave(self) -> bool:
        """Whether the log-likelihood is concave in η, so that it has no second peak."""
        is_poisson = self.kind == "negative_binomial" and self.theta == math.inf
        return is_poisson or self.link_name in _CONCAVE_LINKS[self.kind]

    @property
    def limits(self) -> tuple[float, float]:
        """The range of η over which the mean is one that the family can have."""
        if self.kind == "binomial":
            return {"log": (-math.inf, 0.0), "identity": (0.0, 1.0)}.get(self.link_name, (-math.inf, math.inf))
        return (-math.inf if self.kind == "gaussian" or self.link_name == "log" else 0.0), math.inf

    @property
    def has_edge(self) -> bool:
        """Whether the maximum can lie where some row's η is at one of the `limits`."""
        if self.kind in ("gamma", "inverse_gaussian"):
            return (self.kind, self.link_name) == ("inverse_gaussian", "inverse")
        return self.limits != (-math.inf, math.inf)

    def edge_gaps(self, y: Array, eta: Array) -> tuple[Array, Array]:
        """How far each η is from the limit at which its row's likelihood stays finite, and the sign that leads away.

        The gap is infinite for a row without such a limit, such as a positive count.
        """
        low, high = self.limits
        gaps = np.where((y == 0) | (self.kind == "inverse_gaussian"), eta - low, np.inf)
        return np.where(y == 1, np.minimum(high - eta, gaps), gaps), np.where((y == 1) & (high < math.inf), -1.0, 1.0)

    def escapes(self, y: Array) -> Array:
        """-1 or 1 where the response is fitted best by that infinity, and else 0."""
        upwards = self.kind == "binomial" and self.link_name != "log"
        return np.asarray(1.0 * ((y == 1) & upwards) - (y == 0))

    def start(self, y: Array, weights: Any) -> Array:
        """A linear predictor near each response."""
        if self.kind == "binomial":
            y = (weights * y + 0.5) / (weights + 1)
        elif self.kind in ("poisson", "negative_binomial"):
            y = y + 0.1
        return np.asarray(self.link.forward(y))

    def draw(self, rng: np.random.Generator, mean: Array, trials: Array | None = None) -> Array:
        """New counts with these means, or for the binomial new proportions of so many `trials`."""
        if self.kind == "binomial":
            whole = np.ones(len(mean), np.int64) if trials is None else trials.round().astype(np.int64)
            return np.asarray(rng.binomial(whole, mean) / np.maximum(whole, 1))
        if self.theta < math.inf:
            mean = mean * rng.gamma(self.theta, 1 / self.theta, len(mean))
        return rng.poisson(np.minimum(mean, _LARGEST_COUNT)).astype(np.float64)

    def beyond_reach(self, eta: Array) -> Array | None:
        """How far `eta` lies in a tail where the deviance is linear in it, if some does. The mean would overflow there.

        An outlier can lie there at the maximum.
        """
        if self.link_name != "log" or (self.kind not in ("gamma", "inverse_gaussian") and self.theta == math.inf):
            return None
        if not eta.size or not _LARGEST_LOG_MEAN + 1 < eta.max() < 1e12:
            return None
        return np.asarray(np.maximum(eta - _LARGEST_LOG_MEAN, 0))

    def rows(self, y: Array, eta: Array, observed: bool = False) -> tuple[Array, Array, Array]:
        """Half the deviance, the score and the information of each row, at weight 1. NaN where η is out of range.

        The score and the information are with respect to η, and the information is Fisher's unless `observed`.
        `eta` may have leading axes that `y` lacks. Call with floating-point warnings off.
        """
        if self.kind == "binomial":
            return _logit_rows(y, eta) if self.link_name == "logit" else self._binomial_rows(y, eta, observed)
        if (beyond := self.beyond_reach(eta)) is not None:
            half_deviance, score, information = self.rows(y, eta - beyond, observed)
            return half_deviance - score * beyond, score, information
        link = self.link
        mu = link.inverse(eta)
        if self.link_name == "log":
            slope = np.maximum(mu, _TINY, out=mu)
        else:
            mu, slope = mu if self.kind == "gaussian" else np.where(eta > 0, mu, np.nan), link.slope(eta)
        residual = y - mu
        if self.kind == "poisson" and self.link_name == "log":
            return self._half_deviance(y, mu, residual), residual, mu
        if self.kind == "negative_binomial":
            variance, growth = mu * (1 + mu / self.theta), 1 / mu + 1 / (mu + self.theta)
        else:
            power = _VARIANCE_POWERS[self.kind]
            variance, growth = mu**power, power / mu if power else 0
        gain = slope / variance
        score, information = residual * gain, slope * gain
        if observed and not self.canonical:
            information = information - score * (link.bend(eta) - slope * growth)
        return self._half_deviance(y, mu, residual), score, information

    def _half_deviance(self, y: Array, mu: Array, residual: Array) -> Any:
        if self.kind == "gaussian":
            return residual * residual / 2
        if self.kind in ("poisson", "negative_binomial") and self.theta == math.inf:
            # Both terms are taken from one rounded ratio, so that its error cancels where y is near μ.
            ratio = np.maximum(y / mu, _TINY)
            return y * np.log(ratio) - mu * (ratio - 1)
        relative = residual / mu
        if self.kind == "inverse_gaussian":
            return relative * relative / (2 * y)
        if self.kind == "gamma":
            return relative - np.log(y / mu)
        # This is y log(y / μ) - (y + θ) log((y + θ) / (μ + θ)), arranged so that huge counts cancel nothing.
        shifted, above = y + self.theta, mu + self.theta
        first = _log_ratio(np.where(y > 0, y / shifted * (above / mu), 1), relative * (self.theta / shifted))
        return y * first - self.theta * _log_ratio(shifted / above, residual / above)

    def _binomial_rows(self, y: Array, eta: Array, observed: bool) -> tuple[Array, Array, Array]:
        assert self.link.logs is not None
        log_mu, log_rest, log_slope = self.link.logs(eta)
        rising = np.exp(log_slope - log_mu)
        # For cloglog the two logarithms share a term that would swamp their difference.
        falling = -log_rest if self.link_name == "cloglog" else np.exp(log_slope - log_rest)
        failures = 1 - y
        up, down = y * rising, failures * falling
        if observed:
            bend = self.link.bend(eta)
            information = up * (rising - bend) + down * (1 if self.link_name == "cloglog" else falling + bend)
        else:
            information = rising * falling
        return _saturated(y) - y * log_mu - failures * log_rest, up - down, information


def _log_ratio(ratio: Array, excess: Array) -> Array:
    """The logarithm of a ratio, accurate both near 0 and near 1. `excess` is the ratio less 1, without cancellation."""
    logs: Array = np.log1p(np.maximum(excess, -0.999))
    if np.count_nonzero(small := excess < -0.999):
        logs[small] = np.log(ratio[small])
    return logs


def _saturated(y: Array) -> Any:
    """The log-likelihood of proportions at themselves."""
    spread = y * (1 - y)
    if not spread.any():
        return 0.0
    return y * np.log(np.maximum(y, _TINY)) + (1 - y) * np.log(np.maximum(1 - y, _TINY))


def _logit_rows(y: Array, eta: Array) -> tuple[Array, Array, Array]:
    """`Family.rows` for the logit, with one exponential and without forming 1 - μ."""
    odds = np.copysign(eta, -1.0)
    larger = 1 + np.exp(odds, out=odds)
    np.reciprocal(larger, out=larger)
    smaller = odds * larger
    miss = y - ~np.signbit(eta)
    half_deviance = np.log1p(odds, out=odds)
    half_deviance -= miss * eta
    half_deviance += _saturated(y)
    larger *= smaller
    miss += np.copysign(smaller, eta, out=smaller)
    return half_deviance, miss, larger
