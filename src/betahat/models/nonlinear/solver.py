"""Least squares for a curve that is not linear in its parameters."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from betahat.arrays import EPS, Array, row_norms
from betahat.errors import ConvergenceError
from betahat.linalg.least_squares import length
from betahat.linalg.triangular import invert_upper, triangle_of
from betahat.models.equations.damped import damped_step, not_identified

_MOST_STEPS = 1000
_SINGULAR = 1e-11
_PRECISION = 1e-8
"""The length of the last step, in standard errors."""


@dataclass(frozen=True)
class CurveSolution:
    point: Array
    root: Array
    """A root of (J'J)⁻¹."""
    residual_norm: float
    iterations: int


@dataclass(frozen=True)
class CurveProblem:
    """Minimise the residuals' length. Call with floating-point warnings off."""

    with_slopes: Callable[[Array], Array]
    """The residuals' derivative by each parameter, and last the residuals."""
    rounding: float
    """The length of residuals that rounding alone can cause."""
    names: Sequence[str]

    def solve(self, start: Array) -> CurveSolution:
        """Levenberg and Marquardt's method from `start`, and where that fails, from better starts derived from it.

        A solution far from `start` may lie beyond a pole, in a poor local minimum, so it gets a second opinion.
        """
        best, failure, lowest, iterations = None, None, math.inf, 0
        for attempt, (begin, used, reach) in enumerate(self._starts(start)):
            point, further, triangle = self._descend(begin, reach)
            iterations, size = iterations + used + further, length(triangle[:, -1])
            # A new solution has to beat an old one, and to be no worse than where an attempt has failed.
            margin = 1e-8 * size + self.rounding
            if not attempt or size <= (lowest + margin if best is None else best.residual_norm - margin):
                try:
                    best = self._confirmed(point, triangle, iterations)
                except ConvergenceError as error:
                    failure, lowest = error, size if size < math.inf else math.inf
            if best is not None and (attempt or _is_near(best.point, start)):
                return best
        assert failure is not None
        raise failure

    def _starts(self, start: Array) -> Iterator[tuple[Array, int, float]]:
        """Points, the iterations that they took, and how far the first step may go as a share of the point."""
        yield start, 0, 1.0
        linear = self._linear_parameters(start)
        if 0 < linear.sum() < len(start):
            projected, completed = self._projected(linear)
            rescaled = min(
                (start[~linear] * 10.0**power for power in range(-12, 13)),
                key=lambda others: float(np.nan_to_num(length(projected.with_slopes(others)[-1]), nan=math.inf)),
            )
            for others, reach in ((start[~linear], 0.1), (start[~linear], 10.0), (rescaled, 0.1)):
                reached, iterations, _ = projected._descend(others, reach)
                yield completed(reached), iterations, 1.0
        yield start, 0, 100.0
        yield start, 0, 0.01

    def _descend(self, point: Array, reach: float) -> tuple[Array, int, Array]:
        """The last point, the iterations, and there the triangular factor of the Jacobian and the residuals."""
        rows = self.with_slopes(point)
        triangle = trial = triangle_of(rows.T)
        scales, radius, previous = np.zeros(len(point)), math.nan, math.inf

        def size_at(step: Array) -> float:
            nonlocal trial
            trial = triangle_of(self.with_slopes(point + step / units).T)
            return length(trial[:, -1])

        for iteration in range(1, _MOST_STEPS):
            size, jacobian, along = length(triangle[:, -1]), triangle[:-1, :-1], triangle[:-1, -1]
            offset = length(along)
            if not offset > _PRECISION * size / math.sqrt(rows.shape[1]) + self.rounding:
                break
            if previous <= offset < self._resolution(size):
                break
            scales = np.maximum(scales, np.hypot.reduce(jacobian, axis=0))
            units = scales + (scales == 0)
            if iteration == 1:
                radius = max(reach * (length(scales * point) or size), 1e-6 * size)
            found = damped_step(jacobian / units, along, radius, size, size_at, noise=1e-14 + 4 * self.rounding / size)
            if found is None:
                break
            point, radius, previous, triangle = point + found[0] / units, found[1], offset, trial
        return point, iteration, triangle

    def _resolution(self, size: float) -> float:
        """The length of a step in the fitted values whose gain rounding would hide."""
        return 1e-7 * size + 2 * math.sqrt(self.rounding * size)

    def _confirmed(self, point: Array, triangle: Array, iterations: int) -> CurveSolution:
        """The solution, if the residuals are orthogonal to a tangent plane of full rank."""
        if np.isfinite(triangle).all():
            size, jacobian = length(triangle[:, -1]), triangle[:-1, :-1]
            norms = row_norms(jacobian.T)
            _, singular, axes = np.linalg.svd(jacobian / np.where(norms > 0, norms, 1))
            if (flat := singular <= _SINGULAR * singular[0]).any():
                raise not_identified(axes[flat].T, self.names)
            if length(triangle[:-1, -1]) <= 10 * self._resolution(size) + 100 * self.rounding:
                return CurveSolution(point, invert_upper(jacobian), size if size > self.rounding else 0.0, iterations)
        reached = ", ".join(f"{name} = {value:.4g}" for name, value in zip(self.names, point, strict=True))
        raise ConvergenceError(
            f"The non-linear fit did not converge; it had reached {reached}. Try starting values nearer to the data, "
            "or a simpler curve if a parameter keeps growing."
        )

    def _linear_parameters(self, point: Array) -> Array:
        """A set of parameters whose own slopes stay the same when all of them change."""
        slopes, linear = self.with_slopes(point)[:-1], np.zeros(len(point), bool)
        for j in range(len(point)):
            linear[j] = True
            moved = self.with_slopes(np.where(linear, 1.37 * point + 0.61, point))[:-1]
            linear[j] = slopes[j].any() and np.allclose(moved[linear], slopes[linear], rtol=1e-10, atol=0)
        return linear

    def _projected(self, linear: Array) -> tuple[CurveProblem, Callable[[Array], Array]]:
        """The problem in the other parameters, with the `linear` ones always at their best; and the way back.

        This is variable projection, for which poor starts matter far less.
        """

        def completed(others: Array) -> Array:
            point = np.zeros(len(linear))
            point[~linear] = others
            rows = self.with_slopes(point)
            point[linear] = -_regression(rows[:-1][linear], rows[-1:])[0]
            return point

        def with_slopes(others: Array) -> Array:
            rows = self.with_slopes(completed(others))
            basis, rest = rows[:-1][linear], rows[np.append(~linear, True)]
            return np.asarray(rest - _regression(basis, rest) @ basis)

        return CurveProblem(with_slopes, self.rounding, ()), completed


def _is_near(point: Array, start: Array) -> bool:
    """Whether each parameter has kept its sign and its order of magnitude."""
    ratios = point / start
    return bool(((ratios > 1 / 4) & (ratios < 4)).all())


def _regression(basis: Array, targets: Array) -> Array:
    """The least-squares coefficients of each row of `targets` on the rows of `basis`; NaN if these are undefined."""
    norms = row_norms(basis)
    if not (np.isfinite(norms).all() and np.isfinite(targets).all()):
        return np.full((len(targets), len(basis)), np.nan)
    norms[norms == 0] = 1
    return np.asarray(np.linalg.lstsq(basis.T / norms, targets.T, rcond=100 * EPS)[0].T / norms)
