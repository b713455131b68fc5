"""The information criteria of any fit that has a likelihood."""

from __future__ import annotations

import math
from typing import Protocol


class _HasLikelihood(Protocol):
    @property
    def loglik(self) -> float: ...

    @property
    def nobs(self) -> int: ...

    def _parameter_count(self) -> int: ...


class InformationCriteria:
    @property
    def aic(self: _HasLikelihood) -> float:
        """-2 loglik + 2k, where k counts an estimated variance too."""
        return -2 * self.loglik + 2 * self._parameter_count()

    @property
    def bic(self: _HasLikelihood) -> float:
        """-2 loglik + k ln n."""
        return -2 * self.loglik + math.log(self.nobs) * self._parameter_count()
