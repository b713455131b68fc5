"""Families of correlation matrices R(θ) among the rows, with the derivatives that the likelihood needs.

Ω stands for R⁻¹, and Rᵢ for ∂R/∂θᵢ. Values are k x n, with the rows of the data along the last axis.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.linalg.grouping import grouped_grams, grouped_sums
from betahat.linalg.products import cross_product, mixed_product
from betahat.models.gls.whitening import Autoregression, Equicorrelation, Lags, Whitening

FAR = 8.0
"""The end of a parameter's range, on its unbounded scale. A correlation is then within 1e-6 of its limit."""
_NO_CORRELATION = 1e-100  # stands for 0 under a logarithm
_RUN_VALUES = 2**16  # a speed threshold: rows are summarised in runs that stay in cache


class Correlation(ABC):
    """R at one value of its parameters."""

    size: int
    """The number of parameters."""
    log_det: float

    @abstractmethod
    def whitening(self) -> Whitening:
        """The transform that makes errors with this correlation independent."""

    @abstractmethod
    def summarise(self, values: Array) -> Any:
        """What `gram`, `slopes` and `curvature` need of values V. It serves at any value of the parameters."""

    @abstractmethod
    def gram(self, summary: Any) -> Array:
        """VΩV'."""

    @abstractmethod
    def slopes(self, summary: Any) -> tuple[Array, Array]:
        """tr(ΩRᵢ) and VΩRᵢΩV', as in `RowCovariance`."""

    @abstractmethod
    def curvature(self, summary: Any, mix: Array) -> Array:
        """As in `RowCovariance`."""

    @abstractmethod
    def information(self, values: Array) -> Array:
        """tr(ΩRᵢΩRⱼ) - 2 tr(VΩRᵢΩRⱼΩV')."""

    @abstractmethod
    def precision(self, values: Array) -> Array:
        """Ωv."""

    @abstractmethod
    def times(self, values: Array) -> Array:
        """Rv."""

    @abstractmethod
    def image(self, direction: Array, values: Array) -> Array:
        """ΩDΩv, where D is the derivative of R along `direction`."""

    @abstractmethod
    def diagonal(self, direction: Array) -> Array:
        """The diagonal of DΩ."""

    @abstractmethod
    def hadamard(self, vector: Array) -> Array:
        """The elementwise product of R and Ω, times a vector."""


class OneParameter(Correlation):
    """A correlation whose Ω is linear in a few `coefficients`, so that its derivatives have the same form."""

    size = 1

    @property
    @abstractmethod
    def coefficients(self) -> Array:
        """Those of Ω."""

    @property
    @abstractmethod
    def derivatives(self) -> tuple[Array, Array, tuple[float, float, float]]:
        """The first and second derivatives of `coefficients`; those of `log_det`; and tr(ΩR'ΩR')."""

    @abstractmethod
    def form(self, summary: Any, coefficients: Array) -> Array:
        """VMV' for the matrix M with these coefficients."""

    @abstractmethod
    def product(self, values: Array, coefficients: Array) -> Array:
        """Mv."""

    def gram(self, summary: Any) -> Array:
        return self.form(summary, self.coefficients)

    def slopes(self, summary: Any) -> tuple[Array, Array]:
        return np.array(self.derivatives[2][:1]), -self.form(summary, self.derivatives[0])[None]

    def curvature(self, summary: Any, mix: Array) -> Array:
        return np.array([[self.derivatives[2][1] + np.sum(self.form(summary, self.derivatives[1]) @ mix * mix)]])

    def information(self, values: Array) -> Array:
        image = self.image(np.ones(1), values)
        return np.array([[self.derivatives[2][2] - 2 * np.sum(image * self.times(image))]])

    def precision(self, values: Array) -> Array:
        return self.product(values, self.coefficients)

    def image(self, direction: Array, values: Array) -> Array:
        return self.product(values, -direction[0] * self.derivatives[0])


def _chained(first: Array, second: Array, slope: Any, bend: Any) -> tuple[Array, Array]:
    """Two derivatives in an inner variable, as those in x, given that variable's own `slope` and `bend` in x."""
    return first * slope, second * slope**2 + first * bend


class Autoregressive(OneParameter):
    """AR(1) errors. tanh(x) is the correlation at the gap `step`, and φ is that between a row and the one before.

    With d a row's change and b the row before, the quadratic form of Ω is a sum of terms in d², db and b². Changes
    are used since products of the rows themselves would cancel as φ nears 1.
    """

    def __init__(self, lags: Lags, step: float, x: float) -> None:
        self._lags, self._step, self._x = lags, step, x
        self._powers = lags.gaps[:-1] / step
        small = abs(x) < 1
        self._log = (
            math.log(max(math.tanh(abs(x)), _NO_CORRELATION)) if small else -2 * math.atanh(math.exp(-2 * abs(x)))
        )
        negative, sizes = lags.odd[:-1] & (x < 0), np.exp(self._log * self._powers)
        near, far = -np.expm1(self._log * self._powers), 1 + sizes
        self._phi = np.append(np.where(negative, -sizes, sizes), 0)
        self._below = np.append(1 / np.where(negative, far, near), 1)
        """1 / (1 - φ) for each gap."""
        self._above = np.append(1 / np.where(negative, near, far), 1)
        """1 / (1 + φ)."""
        self.log_det = -float(lags.counts @ np.log(self._below * self._above))

    def whitening(self) -> Autoregression:
        return Autoregression(self._lags, self._log / self._step if self._x else -math.inf, self._x < 0)

    @cached_property
    def coefficients(self) -> Array:
        return np.array([self._below * self._above, self._above, self._above / self._below])

    @cached_property
    def _phi_slopes(self) -> tuple[Array, Array]:
        rho, slope = math.copysign(math.exp(self._log), self._x + 0.0), math.cosh(self._x) ** -2
        first = self._powers * self._phi[:-1] / rho
        slopes = _chained(first, first * (self._powers - 1) / rho, slope, -2 * rho * slope)
        return np.append(slopes[0], 0), np.append(slopes[1], 0)

    @cached_property
    def derivatives(self) -> tuple[Array, Array, tuple[float, float, float]]:
        below, above, counts = self._below, self._above, self._lags.counts
        first = np.array([(below**2 - above**2) / 2, -(above**2), -2 * above**2, above - below])
        second = np.array([below**3 + above**3, 2 * above**3, 4 * above**3, -(above**2) - below**2])
        first, second = _chained(first, second, *self._phi_slopes)
        squared = counts @ (first[3] ** 2 + 2 * below * above * self._phi_slopes[0] ** 2)
        return first[:3], second[:3], (float(counts @ first[3]), float(counts @ second[3]), float(squared))

    def summarise(self, values: Array) -> Array:
        """For each gap the Gram matrix of the changes and the rows before; or those rows, if the gaps are many."""
        lags, k = self._lags, len(values)

        def stacked(rows: slice) -> Array:
            both = np.empty((2 * k, len(previous := lags.previous[rows])))
            np.subtract(values[:, rows], values.take(previous, axis=1, out=both[k:], mode="clip"), out=both[:k])
            return both

        if 4 * k * len(lags.gaps) > len(lags.previous):
            return stacked(slice(None))
        grams, usual = np.zeros((2 * k, 2 * k, len(lags.gaps))), lags.counts.argmax()
        step = max(_RUN_VALUES // k, 4 * k * len(lags.gaps))
        for start in range(0, len(lags.previous), step):
            both, kinds = stacked(slice(start, start + step)), lags.kinds[start : start + step]
            # Most rows share one gap, and need no gathering.
            others = np.flatnonzero(kinds != usual)
            grams += grouped_grams(kinds[others], len(lags.gaps), both.take(others, axis=1))
            both[:, others] = 0
            grams[..., usual] += cross_product(both)
        return grams

    def form(self, summary: Array, coefficients: Array) -> Array:
        k = len(summary) // 2
        if summary.ndim == 2:
            a, b, c = coefficients.take(self._lags.kinds, axis=1)
            changes, before = summary[:k], summary[k:]
            half = mixed_product(changes, a * changes + 2 * b * before) + mixed_product(before, c * before)
        else:
            a, b, c = coefficients
            half = summary[:k, :k] @ a + 2 * summary[:k, k:] @ b + summary[k:, k:] @ c
        return np.asarray((half + half.T) / 2)

    def product(self, values: Array, coefficients: Array) -> Array:
        (a, b, c), before = coefficients.take(self._lags.kinds, axis=1), values.take(self._lags.previous, axis=1)
        own = a * (values - before) + b * before
        return np.asarray(own + self._to_previous(b * (values - before) + c * before - own))

    def _to_previous(self, values: Array) -> Array:
        return grouped_sums(self._lags.previous, len(self._lags.previous), list(values))

    def times(self, values: Array) -> Array:
        return self.whitening().covariance_times(values)

    def diagonal(self, direction: Array) -> Array:
        link = (-direction[0] * self._phi_slopes[0] * self._phi * self.coefficients[0]).take(self._lags.kinds)
        return np.asarray(link + self._to_previous(link[None])[0])

    def hadamard(self, vector: Array) -> Array:
        flow = (self._phi**2 * self.coefficients[0]).take(self._lags.kinds) * (vector - vector[self._lags.previous])
        return np.asarray(vector + flow - self._to_previous(flow[None])[0])


class Equicorrelated(OneParameter):
    """One correlation within each group. x is half the logarithm of the ratio of the largest group's two eigenvalues.

    Ω has one eigenvalue within the groups, and one for the mean of a group of each size: those are its coefficients.
    """

    def __init__(self, groups: GroupSizes, x: float) -> None:
        self._groups, largest, ratio = groups, groups.distinct[-1], math.exp(2 * x)
        total = ratio - 1 + largest
        self._rho, self._slope = math.expm1(2 * x) / total, 2 * ratio * largest / total**2
        self._bend = self._slope * (2 - 4 * ratio / total)
        self._eigenvalues = np.append(largest, largest - groups.distinct + groups.distinct * ratio) / total
        self._rates = np.append(-1, groups.distinct - 1)
        """The eigenvalues' derivatives in rho."""
        self.log_det = float(groups.multiplicities @ np.log(self._eigenvalues))

    def whitening(self) -> Equicorrelation:
        return Equicorrelation(self._groups.codes, self._groups.sizes, self._rho)

    @property
    def coefficients(self) -> Array:
        return np.asarray(1 / self._eigenvalues)

    @cached_property
    def derivatives(self) -> tuple[Array, Array, tuple[float, float, float]]:
        rates, counts = self._rates / self._eigenvalues, self._groups.multiplicities
        first, second = _chained(-rates * self.coefficients, 2 * rates**2 * self.coefficients, self._slope, self._bend)
        slope, bend = _chained(counts @ rates, -counts @ rates**2, self._slope, self._bend)
        return first, second, (float(slope), float(bend), float(counts @ (rates * self._slope) ** 2))

    def summarise(self, values: Array) -> Array:
        """The Gram matrix within the groups, and that of the means of the groups of each size."""
        groups, means = self._groups, self._groups.means(values)
        between = grouped_grams(groups.kinds, len(groups.distinct), means, 1.0 * groups.sizes)
        return np.dstack([cross_product(values - means.take(groups.codes, axis=1)), between])

    def form(self, summary: Array, coefficients: Array) -> Array:
        return np.asarray(summary @ coefficients)

    def product(self, values: Array, coefficients: Array) -> Array:
        shifts = self._groups.means(values) * (coefficients[1:] - coefficients[0]).take(self._groups.kinds)
        return np.asarray(coefficients[0] * values + shifts.take(self._groups.codes, axis=1))

    def times(self, values: Array) -> Array:
        return self.product(values, self._eigenvalues)

    def _off_diagonal(self) -> Array:
        """For each row, the entry of Ω with any other row of its group."""
        return np.asarray(
            (-self._rho / self._eigenvalues[0] / self._eigenvalues[1:])[self._groups.kinds][self._groups.codes]
        )

    def diagonal(self, direction: Array) -> Array:
        return np.asarray(
            direction[0] * self._slope * (self._groups.sizes[self._groups.codes] - 1) * self._off_diagonal()
        )

    def hadamard(self, vector: Array) -> Array:
        groups = self._groups
        excess = groups.sizes[groups.codes] * (vector - groups.means(vector[None])[0, groups.codes])
        return np.asarray(vector - self._rho * self._off_diagonal() * excess)


@dataclass(frozen=True)
class GroupSizes:
    """Rows in groups, and the groups by their size: group g has `distinct[kinds[g]]` rows."""

    codes: Array
    sizes: Array
    distinct: Array
    kinds: Array
    multiplicities: Array
    """The number of contrasts within the groups, and then the number of groups of each size."""

    @staticmethod
    def of(codes: Array) -> GroupSizes:
        sizes = np.bincount(codes)
        distinct, kinds, counts = np.unique(sizes, return_inverse=True, return_counts=True)
        return GroupSizes(codes, sizes, distinct, kinds, np.append(len(codes) - len(sizes), counts))

    def means(self, values: Array) -> Array:
        """Each group's mean of each row of `values`."""
        return np.asarray(grouped_sums(self.codes, len(self.sizes), values) / self.sizes)
