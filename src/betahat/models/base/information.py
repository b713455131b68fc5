"""The information criteria of any fit that has a likelihood."""

from __future__ import annotations

import math
from typing import Protocol


class HasLikelihood(Protocol):
    """What `InformationCriteria` needs of a fit."""

    @property
    def loglik(self) -> float:
        """The maximum of the log-likelihood."""

    @property
    def nobs(self) -> int:
        """The number of observations."""

    @property
    def parameter_count(self) -> int:
        """The number of free parameters, estimated variances included."""


class InformationCriteria:
    """Gives `aic` and `bic` to a fit that follows `HasLikelihood`."""

    @property
    def aic(self: HasLikelihood) -> float:
        """Akaike's criterion, -2 loglik + 2k, where k counts an estimated variance too."""
        return -2 * self.loglik + 2 * self.parameter_count

    @property
    def bic(self: HasLikelihood) -> float:
        """Schwarz's criterion, -2 loglik + k ln n."""
        return -2 * self.loglik + math.log(self.nobs) * self.parameter_count
