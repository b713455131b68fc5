"""The link functions η = g(μ), with the derivatives that Newton's method needs."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from betahat.arrays import Array

Function = Callable[[Any], Any]
_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


@dataclass(frozen=True)
class Link:
    """A link function. All but `forward` take the linear predictor η."""

    forward: Function
    """η from the mean μ."""
    inverse: Function
    """μ from η."""
    slope: Function
    """dμ/dη."""
    bend: Function
    """d log|dμ/dη| / dη, which the observed information needs."""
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
    "sqrt": Link(np.sqrt, lambda eta: np.square(np.maximum(eta, 0)), lambda eta: 2 * eta, lambda eta: 1 / eta),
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
