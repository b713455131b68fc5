"""Least squares for residuals that are not linear in the parameters.

Levenberg and Marquardt's method is MINPACK's, through SciPy. Around it are the checks that its end point is a minimum
with identified parameters, and further starts for where it is not.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from betahat.arrays import EPS, Array, row_norms
from betahat.errors import ConvergenceError
from betahat.linalg.least_squares import length
from betahat.linalg.triangular import invert_upper, triangle_of
from betahat.models.equations.parameters import not_identified
from betahat.runtime.threads import in_threads

_PRECISION = 3e-9
"""The length of a step, in standard errors, that need not be taken."""
_LEAST_GAIN = 1e-14
"""The relative fall in the sum of squares that can still be told from rounding."""
_SAME_FIT = 1e-8
"""Residual norms that differ by less than this share belong to one minimum."""
_SINGULAR = 1e-11
"""A Jacobian of unit columns with this reciprocal condition number leaves its parameters fewer than 5 digits."""
_ILL_CONDITIONED = 1e-6
_NUDGE = 1e-7
"""A relative change of the parameters that rounds the curve anew, and whose square is too small to show."""
_MOST_STEPS = 1500
_MOST_FINAL_STEPS = 30
_LEAST_REACH = 1e-6
"""The first step may change the residuals by this share at least, however small the start."""
_SAME_SLOPE = 1e-10
"""Derivatives that differ by less than this share at two points do not depend on the parameters."""


@dataclass(frozen=True)
class CurveSolution:
    """A local minimum of the sum of squares."""

    point: Array
    root: Array
    """A root of (J'J)⁻¹."""
    residual_norm: float
    iterations: int


@dataclass(frozen=True)
class Residuals:
    """`count` residuals as a function of the parameters in `names`."""

    with_slopes: Callable[[Array], Array]
    """A row for the residuals' derivative by each parameter, and last the residuals."""
    count: int
    rounding: float
    """The length of residuals that rounding alone can cause."""
    names: Sequence[str]
    blocks: Sequence[Callable[[Array], Array]] = ()
    """For many rows: `with_slopes` of each run of them."""

    def triangle(self, point: Array) -> Array:
        """The R of a QR decomposition of the Jacobian with the residuals beside it."""
        if not self.blocks:
            return triangle_of(self.with_slopes(point).T)
        return triangle_of(np.vstack(in_threads(lambda block: triangle_of(block(point).T), self.blocks)))

    @np.errstate(all="ignore")
    def minimise(self, start: Array) -> CurveSolution:
        """The least-squares solution from `start`, or where that fails, from better starts derived from it.

        A solution far from `start` may lie beyond a pole, in a poor local minimum, so it gets a second opinion.
        """
        best, failure, lowest, iterations = None, None, math.inf, 0
        for attempt, (begin, used, reach) in enumerate(self._starts(start)):
            point, further, triangle = self.descend(begin, reach)
            iterations, size = iterations + used + further, length(triangle[:, -1])
            # A new solution has to beat an old one, and to be no worse than where an attempt has failed.
            margin = _SAME_FIT * size + self.rounding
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
                reached, iterations, _ = projected.descend(others, reach)
                yield completed(reached), iterations, 1.0
        yield start, 0, 100.0
        yield start, 0, 0.01

    def descend(self, start: Array, reach: float = 1.0) -> tuple[Array, int, Array]:
        """Go downhill, with a first step of at most `reach` times the start. Call with floating-point warnings off.

        Gives the last point, the number of steps, and there the triangular factor of the Jacobian and the residuals.
        """
        from scipy.optimize import leastsq

        @lru_cache(maxsize=3)
        def factor(*point: float) -> Array:
            return self.triangle(np.array(point))

        first = factor(*start)
        if not len(start) or not np.isfinite(first).all() or not (unit := length(first[:, -1])):
            return start, 0, first

        # The factor has the same sum of squares and normal equations as all the rows, so MINPACK gets it instead.
        def residuals(point: Array) -> Array:
            triangle = factor(*point)
            return triangle[:, -1] / unit if np.isfinite(triangle).all() else np.full(len(triangle), 1e100)

        extent = length(row_norms(first.T)[:-1] * start) / unit
        point, _, report, _, _ = leastsq(
            residuals,
            start,
            Dfun=lambda point: factor(*point)[:, :-1] / unit,
            full_output=True,
            ftol=_LEAST_GAIN,
            xtol=EPS,
            maxfev=_MOST_STEPS,
            factor=max(reach, _LEAST_REACH / extent) if extent else reach,
        )
        # The sum of squares resolves only half of the digits. Gauss-Newton steps add the rest while they shrink.
        triangle, steps = factor(*point), report["njev"]
        for _ in range(_MOST_FINAL_STEPS):
            size, offset = length(triangle[:, -1]), length(triangle[:-1, -1])
            if not _PRECISION * size / math.sqrt(self.count) + self.rounding < offset < 100 * self._resolution(size):
                break
            trial = point - invert_upper(triangle[:-1, :-1]) @ triangle[:-1, -1]
            after = factor(*trial)
            if not (length(after[:-1, -1]) < offset and length(after[:, -1]) < (1 + _SAME_FIT) * size + self.rounding):
                break
            point, triangle, steps = trial, after, steps + 1
        return point, steps, triangle

    def holding(self, j: int, value: float) -> Residuals:
        """The residuals as a function of the other parameters, with parameter j at `value`."""

        def with_slopes(others: Array) -> Array:
            return np.delete(self.with_slopes(np.insert(others, j, value)), j, axis=0)

        return Residuals(with_slopes, self.count, self.rounding, [*self.names[:j], *self.names[j + 1 :]])

    def _resolution(self, size: float) -> float:
        """The length of a step in the fitted values whose gain rounding would hide."""
        return math.sqrt(_LEAST_GAIN) * size + 2 * math.sqrt(self.rounding * size)

    def _confirmed(self, point: Array, triangle: Array, iterations: int) -> CurveSolution:
        """The solution, if the residuals are orthogonal to a tangent plane of full rank."""
        if np.isfinite(triangle).all():
            size, jacobian = length(triangle[:, -1]), triangle[:-1, :-1]
            norms = row_norms(jacobian.T)
            _, singular, axes = np.linalg.svd(jacobian / np.where(norms > 0, norms, 1))
            if (flat := singular <= _SINGULAR * singular[0]).any():
                raise not_identified(axes[flat].T, self.names)
            is_stationary = length(triangle[:-1, -1]) <= 10 * self._resolution(size) + 100 * self.rounding
            if is_stationary and not self._rests_on_rounding(point, size, norms, singular):
                return CurveSolution(point, invert_upper(jacobian), size if size > self.rounding else 0.0, iterations)
        reached = describe_point(self.names, point)
        raise ConvergenceError(
            f"The non-linear fit did not converge; it had reached {reached}. Try starting values nearer to the data, "
            "or a simpler curve if a parameter keeps growing."
        )

    def _rests_on_rounding(self, point: Array, size: float, norms: Array, singular: Array) -> bool:
        """Whether the residuals are the curve's own rounding, and that alone could move the parameters far.

        A search for a minimum at infinity ends so, where cancellation within the curve has used up its digits.
        """
        if not len(point) or singular[-1] > _ILL_CONDITIONED * singular[0]:
            return False
        here = self.with_slopes(point)
        noise = length(self.with_slopes(point * (1 + _NUDGE))[-1] - here[-1] - _NUDGE * point @ here[:-1])
        return bool(size <= 10 * noise and noise > singular[-1] * length(norms * point) / 1000)

    def _linear_parameters(self, point: Array) -> Array:
        """A set of parameters whose own slopes stay the same when all of them change."""
        slopes, linear = self.with_slopes(point)[:-1], np.zeros(len(point), bool)
        for j in range(len(point)):
            linear[j] = True
            moved = self.with_slopes(np.where(linear, 1.37 * point + 0.61, point))[:-1]
            linear[j] = slopes[j].any() and np.allclose(moved[linear], slopes[linear], rtol=_SAME_SLOPE, atol=0)
        return linear

    def _projected(self, linear: Array) -> tuple[Residuals, Callable[[Array], Array]]:
        """The problem in the other parameters, with the `linear` ones always at their best; and the way back.

        This is Golub and Pereyra's variable projection, for which poor starts matter far less.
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

        return Residuals(with_slopes, self.count, self.rounding, ()), completed


def describe_point(names: Sequence[str], point: Array) -> str:
    """The parameters' values, for a message."""
    return ", ".join(f"{name} = {value:.4g}" for name, value in zip(names, point, strict=True))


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
