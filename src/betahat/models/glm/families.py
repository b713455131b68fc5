"""Links and families: each row's deviance, score and information as functions of its linear predictor."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from betahat.arrays import Array
from betahat.errors import check_choice

Function = Callable[[Any], Any]
_TINY = 1e-300
_REACH = 200.0
_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


@dataclass(frozen=True)
class Link:
    forward: Function
    inverse: Function
    slope: Function
    """dμ/dη."""
    bend: Function
    """The derivative of the slope's logarithm."""
    logs: Function | None = None
    """log μ, log(1 - μ) and the slope's logarithm, accurate in both tails."""


def _cauchy(eta: Array) -> Array:
    return np.asarray(np.arctan2(1, -eta) / np.pi)


def _cloglog_logs(eta: Array) -> tuple[Array, Array, Array]:
    rate = np.exp(np.minimum(eta, 700))
    return np.where(eta < -40, eta, np.log(-np.expm1(-rate))), -rate, eta - rate


LINKS = {
    "identity": Link(
        lambda mu: mu, lambda eta: eta, np.ones_like, np.zeros_like, lambda eta: (np.log(eta), np.log1p(-eta), 0)
    ),
    "log": Link(np.log, np.exp, np.exp, np.ones_like, lambda eta: (eta, np.log(-np.expm1(eta)), eta)),
    "inverse": Link(lambda mu: 1 / mu, lambda eta: 1 / eta, lambda eta: -1 / (eta * eta), lambda eta: -2 / eta),
    "inverse_squared": Link(
        lambda mu: mu**-2.0, lambda eta: eta**-0.5, lambda eta: eta**-1.5 / -2, lambda eta: -1.5 / eta
    ),
    "sqrt": Link(np.sqrt, lambda eta: np.where(eta > 0, eta * eta, np.nan), lambda eta: 2 * eta, lambda eta: 1 / eta),
    "logit": Link(
        special.logit,
        special.expit,
        lambda eta: special.expit(eta) * special.expit(-eta),
        lambda eta: -np.tanh(eta / 2),
    ),
    "probit": Link(
        special.ndtri,
        special.ndtr,
        lambda eta: np.exp(eta * eta / -2 - _LOG_ROOT_TWO_PI),
        np.negative,
        lambda eta: (special.log_ndtr(eta), special.log_ndtr(-eta), eta * eta / -2 - _LOG_ROOT_TWO_PI),
    ),
    "cloglog": Link(
        lambda mu: np.log(-np.log1p(-mu)),
        lambda eta: -np.expm1(-np.exp(eta)),
        lambda eta: np.exp(eta - np.exp(eta)),
        lambda eta: -np.expm1(np.minimum(eta, 700)),
        _cloglog_logs,
    ),
    "cauchit": Link(
        lambda mu: np.tan(np.pi * (mu - 0.5)),
        _cauchy,
        lambda eta: 1 / (np.pi * (1 + eta * eta)),
        lambda eta: -2 * eta / (1 + eta * eta),
        lambda eta: (np.log(_cauchy(eta)), np.log(_cauchy(-eta)), -np.log(np.pi * (1 + eta * eta))),
    ),
}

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
_VARIANCE_POWERS = {"gaussian": 0, "poisson": 1, "gamma": 2, "inverse_gaussian": 3}


@dataclass(frozen=True)
class Family:
    name: str
    link_name: str
    theta: float = math.inf
    """The negative binomial's shape."""

    @staticmethod
    def of(name: Any, link: str | None) -> Family:
        name = name.lower().replace(".", "_").replace(" ", "_") if isinstance(name, str) else name
        check_choice("family", name, FAMILY_LINKS)
        link = {None: FAMILY_LINKS[name][0], "1/mu^2": "inverse_squared"}.get(link, link)
        check_choice(f"For the {name} family, link", link, FAMILY_LINKS[name])
        return Family(name, str(link))

    @property
    def link(self) -> Link:
        return LINKS[self.link_name]

    @property
    def kind(self) -> str:
        return self.name.removeprefix("quasi")

    @property
    def fixed_dispersion(self) -> bool:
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
    def has_edge(self) -> bool:
        """Whether a finite linear predictor can take the mean to an end of its range that the likelihood allows."""
        if self.kind == "binomial":
            return self.link_name in ("log", "identity")
        return self.kind in ("poisson", "negative_binomial") and self.link_name != "log"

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

    def beyond_reach(self, eta: Array) -> Array | None:
        """How far `eta` lies in a tail where the deviance is linear in it, if some does. The mean would overflow there.

        An outlier can lie there at the maximum.
        """
        if self.link_name != "log" or (self.kind not in ("gamma", "inverse_gaussian") and self.theta == math.inf):
            return None
        if not eta.size or not _REACH + 1 < eta.max() < 1e12:
            return None
        return np.asarray(np.maximum(eta - _REACH, 0))

    def rows(self, y: Array, eta: Array, observed: bool = False) -> tuple[Array, Array, Array]:
        """Half the deviance, the score and the information of each row, at weight 1. NaN outside the family's range."""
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
            mu, slope = mu if self.kind == "gaussian" else np.where(mu > 0, mu, np.nan), link.slope(eta)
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
        relative = residual / mu
        if self.kind == "inverse_gaussian":
            return relative * relative / (2 * y)
        if self.kind == "gamma":
            return relative - np.log(y / mu)
        if self.theta == math.inf:
            return y * np.log1p(np.maximum(relative, 2.0**-53 - 1, out=relative), out=relative) - residual
        shifted, above = y + self.theta, mu + self.theta
        return y * _log_ratio(np.where(y > 0, y, mu), mu, residual) - shifted * _log_ratio(shifted, above, residual)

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


def _log_ratio(top: Array, bottom: Array, difference: Array) -> Array:
    """log(top / bottom), accurate both near 1 and near 0."""
    relative = difference / bottom
    logs: Array = np.log1p(np.maximum(relative, -0.999))
    if np.count_nonzero(small := relative < -0.999):
        logs[small] = np.log(top[small] / bottom[small])
    return logs


def _saturated(y: Array) -> Any:
    """The log-likelihood of proportions at themselves."""
    spread = y * (1 - y)
    if not spread.any():
        return 0.0
    return y * np.log(np.maximum(y, _TINY)) + (1 - y) * np.log(np.maximum(1 - y, _TINY))


def _logit_rows(y: Array, eta: Array) -> tuple[Array, Array, Array]:
    """With one exponential, and without forming 1 - μ."""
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
