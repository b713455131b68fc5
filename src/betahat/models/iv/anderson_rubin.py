"""Anderson and Rubin's (1949) test of one endogenous coefficient, and the set of values that it does not reject.

If β is the true coefficient, the instruments explain nothing of y - xβ, however little they explain of x. So the test
of the instruments in the regression of y - xβ keeps its level under weak instruments.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from betahat.arrays import Array
from betahat.inference.distributions import Test, f_critical
from betahat.inference.sandwich.scores import slices

_NEARLY_REAL = 1e-6
"""A root with a smaller imaginary share may be a real one, so the test is looked at on both sides of it."""


@dataclass(frozen=True)
class AndersonRubin:
    """The test as a function of u, where β = `centre` + `unit` u.

    The instruments' q coordinates in the regression of y - xβ are g(u) = g₀ - u g₁, and their covariance is
    V(u) = V₀ - 2 u V₁ + u² V₂. The Wald statistic is g'V⁻¹g.
    """

    centre: float
    unit: float
    effects: Array
    """g₀ and g₁, as 2 x q."""
    covariances: Array
    """V₀, V₁ and V₂, as 3 x q x q. Multiples of the identity are held as 3 x 1 x 1."""
    scale: float
    df: float
    """`scale` times the Wald statistic over q is referred to F(q, `df`)."""

    def _walds(self, near: Array, far: Array) -> Array:
        """The statistic at each u = `far` / `near`. A covariance that is not positive definite rejects any effect."""
        effects = np.outer(near, self.effects[0]) - np.outer(far, self.effects[1])
        if not np.isfinite(self.covariances).all():
            return np.full(len(near), math.nan)
        covariances = np.tensordot(np.array([near * near, -2 * near * far, far * far]).T, self.covariances, 1)
        variances, axes = np.linalg.eigh(covariances)
        rotated = axes.mT @ effects.reshape(*variances.shape, -1)
        with np.errstate(divide="ignore", invalid="ignore"):
            walds = (np.square(rotated).sum(axis=2) / variances).sum(axis=1)
        return np.where(variances[:, 0] > 0, walds, np.where(effects.any(axis=1), math.inf, 0))

    def _wald(self, u: float) -> float:
        # Dividing both parts by the size of u keeps a far value from overflowing.
        return float(self._walds(*np.array([[1.0], [u]]) / max(1.0, abs(u)))[0])

    def scaled_walds(self, angles: Array) -> Array:
        """`scale` times the Wald statistic, at u = tan(angle)."""
        parts = (angles.flat[part] for part in slices(angles.size, self.covariances[0].size))
        walds = np.concatenate([self._walds(np.cos(part), np.sin(part)) for part in parts])
        return np.asarray(self.scale * walds.reshape(angles.shape))

    def angle(self, value: float) -> float:
        """The angle whose tangent is the u of β = `value`."""
        return math.atan((value - self.centre) / self.unit)

    def critical_value(self, level: float) -> float:
        """That of the scaled Wald statistic."""
        count = self.effects.shape[1]
        return float(count * f_critical(1 - level, count, self.df))

    def test(self, value: float) -> Test:
        """The F test of β = `value`."""
        return Test.wald(self.scale * self._wald((value - self.centre) / self.unit), self.effects.shape[1], self.df)

    def confidence_set(self, level: float) -> list[tuple[float, float]] | None:
        """The values that are not rejected, as intervals in rising order; None where the test is undefined."""
        from scipy.optimize import brentq

        critical = self.critical_value(level) / self.scale
        if not math.isfinite(critical) or not np.isfinite(self.covariances).all():
            return None

        def excess(u: float) -> float:
            """Positive where u is rejected, and bounded."""
            return float(0.5 - critical / (critical + self._wald(u)))

        roots = self._candidates(critical)
        outer = [roots[0] - 1 - abs(roots[0]), roots[-1] + 1 + abs(roots[-1])]
        between = [outer[0], *((a + b) / 2 for a, b in pairwise(roots)), outer[1]]
        inside = [excess(u) <= 0 for u in between]
        ends = [-math.inf] * inside[0]
        for (left, right), (was, now) in zip(pairwise(between), pairwise(inside), strict=True):
            if was != now:
                ends.append(self.centre + self.unit * brentq(excess, left, right, xtol=1e-300, maxiter=2000))
        ends += [math.inf] * inside[-1]
        return list(zip(ends[::2], ends[1::2], strict=True))

    def _candidates(self, critical: float) -> list[float]:
        """Sorted values among which are all those where the statistic is `critical`: the roots of det(c V - g g')."""
        from scipy.linalg import eigvals

        (first, second), size = self.effects, self.covariances.shape[1]
        product = np.outer if size > 1 else np.dot
        crossed = (product(first, second) + product(second, first)) / 2
        constant, linear, square = (
            critical * covariance - own
            for covariance, own in zip(
                self.covariances, (product(first, first), crossed, product(second, second)), strict=True
            )
        )
        # The quadratic eigenvalue problem, written as a linear one of twice the size.
        largest = max(np.abs([constant, linear, square]).max(), np.finfo(float).tiny)
        one, zero = largest * np.eye(size), np.zeros((size, size))
        with np.errstate(all="ignore"):
            roots = eigvals(np.block([[zero, one], [-constant, 2 * linear]]), np.block([[one, zero], [zero, square]]))
            is_real = np.isfinite(roots) & (np.abs(roots.imag) <= _NEARLY_REAL * np.abs(roots))
        return sorted(roots[is_real].real.tolist()) or [0.0]
