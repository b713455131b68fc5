"""Sampling weights: a model is fitted with them as with any weights, and then gets a survey's covariance."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, TypeVar

from betahat.errors import BetahatError
from betahat.models.base.fit import Fit

AnyFit = TypeVar("AnyFit", bound=Fit)


def one_kind_of_weights(weights: Any, sampling_weights: Any) -> Any:
    """The weights to fit with: whichever of the two was given."""
    if weights is not None and sampling_weights is not None:
        raise BetahatError(
            "weights= are inverse variances and sampling_weights= are a survey's, so give one of them. "
            "For both, give their product as sampling_weights=."
        )
    return weights if sampling_weights is None else sampling_weights


def with_sampling_weights(fit: AnyFit) -> AnyFit:
    """The fit with its weights taken as a survey's, and so with the design-based covariance."""
    return replace(fit, has_sampling_weights=True).robust()
