"""A structure bound to the rows, with parameters still to be estimated: their range, and what they mean."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from betahat.arrays import Array
from betahat.errors import DataError
from betahat.linalg.crosstab import LevelColumns
from betahat.models.gls.correlations import Correlation
from betahat.models.gls.unstructured import Visits
from betahat.models.gls.whitening import Scaling

_LARGEST_LOG = 250  # of a standard deviation whose square leaves room for the data's own size


@dataclass(frozen=True)
class CorrelationCurve:
    """Correlations along one unbounded coordinate x, which is 0 for independent errors."""

    at: Callable[[float], Correlation]
    place: Callable[[Array], Array]
    """The x at which a typical pair of neighbours has the correlation tanh(value), for values up to `FAR`."""
    given: float | None = None
    """The x of a correlation that is known."""
    advice: str = ""
    """A warning for an estimate of 0, where a change of the time's unit would let it be negative."""


@dataclass(frozen=True)
class PowerCurve:
    """Standard deviations |column|^power. The parameter is scaled so that at 1 they span a factor of e²."""

    column: str
    logs: Array

    @property
    def unit(self) -> float:
        """The power at which the parameter is 1."""
        return 2 / float(np.ptp(self.logs))

    @property
    def features(self) -> LevelColumns:
        return LevelColumns(np.zeros(len(self.logs), np.intp), 1, [(self.logs - self.logs.mean()) * self.unit])

    def scaling(self, power: float) -> Scaling:
        """The whitening at this power."""
        if abs(power) * np.abs(self.logs).max() > _LARGEST_LOG:
            raise DataError(
                f"{self.column!r} to the power {power:.4g} is beyond the range of numbers. "
                "Divide the column by its mean, or shift it nearer to 0."
            )
        return Scaling(np.exp(power * self.logs), {"power": power})

    def reported(self, theta: Array) -> Scaling:
        """The whitening on the scale that σ is defined on."""
        return self.scaling(float(theta[0]) * self.unit)

    def log_unit_slopes(self) -> Array:
        """The derivatives of the log standard deviation, on the search's scale, of a row whose reported one is σ."""
        return np.array([-self.unit * self.logs.mean()])


@dataclass(frozen=True)
class VarianceGroups:
    """A standard deviation for each group. The parameters are their logarithms."""

    codes: Array
    labels: list[str]

    @property
    def features(self) -> LevelColumns:
        return LevelColumns(self.codes, len(self.labels))

    def reported(self, theta: Array) -> Scaling:
        """As in `PowerCurve`."""
        spreads = np.exp(theta - theta[0])
        return Scaling(spreads[self.codes], dict(zip(self.labels, spreads.tolist(), strict=True)))

    def log_unit_slopes(self) -> Array:
        """As in `PowerCurve`."""
        return np.asarray(1.0 * (np.arange(len(self.labels)) == 0))


CorrelationFamily = CorrelationCurve | Visits
VarianceFamily = PowerCurve | VarianceGroups
