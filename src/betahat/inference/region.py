"""The joint confidence region of several linear functions."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.arrays import Array
from betahat.errors import BetahatError, check_probability
from betahat.inference.distributions import f_critical
from betahat.inference.estimates import Estimates
from betahat.inference.hypothesis import Hypothesis, read_hypothesis, require_estimable
from betahat.inference.statements import Statements, finite_numbers

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class ConfidenceRegion:
    """A joint confidence ellipsoid: the points b with (b - center)' covariance⁻¹ (b - center) ≤ radius².

    Attributes
    ----------
    labels
        The functions, as they were written.
    center, covariance
        Their estimates and covariance matrix.
    radius
        The square root of the Wald statistic's critical value.
    level
        The confidence level.
    """

    labels: tuple[str, ...]
    center: Array
    covariance: Array
    radius: float
    level: float
    _loadings: Array
    _estimates: Estimates

    @property
    def _caveat(self) -> str:
        return "" if self._estimates.covariance.selection is None else " (not adjusted for the search)"

    def contains(self, point: Any) -> bool:
        """Whether `point`, a sequence or a dict by label, lies in the region: whether the joint test accepts it."""
        if hasattr(point, "keys") and all(label in point for label in self.labels):
            point = [point[label] for label in self.labels]
        elif hasattr(point, "keys") and any(isinstance(key, str) for key in dict(point)):
            raise BetahatError(f"The point needs an entry for each of: {', '.join(self.labels)}.")
        values = np.ravel(finite_numbers(point, "The point"))
        if values.shape != self.center.shape:
            raise BetahatError(f"The point needs {len(self.center)} coordinates: {', '.join(self.labels)}.")
        hypothesis = Hypothesis.of(self._loadings, self.center - values, np.abs(self.center) + np.abs(values))
        statistic = self._estimates.covariance.wald_parts(hypothesis.directions, hypothesis.distances).statistic
        return hypothesis.consistent and (statistic <= self.radius**2 or bool((values == self.center).all()))

    def plot(self, ax: Axes | None = None) -> Figure:
        """Draw the ellipse of two functions, on `ax` or on new axes, and return the figure."""
        from betahat.present.plots import ellipse

        if len(self.center) != 2:
            raise BetahatError(f"Only the region of two functions can be drawn, and this has {len(self.center)}.")
        spread = np.sqrt(self.covariance.diagonal())
        angle = np.linspace(0, 2 * np.pi, 361)
        phase = math.acos(min(max(self.covariance[0, 1] / spread.prod(), -1), 1)) if spread.all() else 0
        outline = self.center[:, None] + self.radius * spread[:, None] * np.cos([angle, angle - phase])
        title = f"{self.level * 100:g}% joint confidence region{self._caveat}"
        return ellipse(outline, self.center, self.labels, title, ax)

    def __repr__(self) -> str:
        spans = self.radius * np.sqrt(self.covariance.diagonal())
        sides = (
            f"{label}: {c - s:.4g} to {c + s:.4g}" for label, c, s in zip(self.labels, self.center, spans, strict=True)
        )
        return f"{self.level * 100:g}% confidence ellipsoid{self._caveat}, reaching {'; '.join(sides)}"


def confidence_region(estimates: Estimates, statements: Statements, level: float) -> ConfidenceRegion:
    """The ellipsoid of values of the functions in `statements` that the joint Wald test accepts at `level`."""
    check_probability("level", level)
    functions = require_estimable(estimates, statements)
    hypothesis = read_hypothesis(estimates, replace(statements, targets=functions.values), contradictions=False)
    statistic, scale, df = estimates.covariance.wald_parts(hypothesis.directions, hypothesis.distances)
    if math.isnan(statistic * scale) and estimates.covariance.scale != 0:
        raise BetahatError(
            f"The fit has no covariance for {statements.named()} together, so there is no region. "
            "Check their standard errors with estimate(), and ask for fewer functions."
        )
    radius = math.sqrt(hypothesis.df * f_critical(1 - level, hypothesis.df, df) / scale)
    covariance = estimates.covariance.matrix(functions.loadings)
    return ConfidenceRegion(
        tuple(map(str, statements.labels)), functions.values, covariance, radius, level, functions.loadings, estimates
    )
