"""Maximise a generalised linear mixed model's likelihood, and take the covariance of its coefficients.

SciPy's quasi-Newton method does the climbing, in coordinates whose unit is about a standard error. Its end point is
accepted only if the Hessian shows a maximum from which Newton's step gains nothing, a rule that is free of units.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from betahat.arrays import Array
from betahat.errors import ConvergenceError
from betahat.models.glmer.likelihood import MarginalLikelihood
from betahat.models.reml.parameters import spans_of

MOST_NODES = 300
_NODES = (5, 9, 15, 25, 41, 71, 125, 225, MOST_NODES)
_SETTLED, _SETTLED_SHARE = 1e-5, 1e-9
"""Quadrature has settled when more nodes change the log-likelihood by less than this, plus this share of it."""
_UNSETTLED = 1e-2
"""A change above this between the two largest numbers of nodes leaves the log-likelihood unknown."""
_CLOSE = 1e-10
"""The gain in log-likelihood at which a climb ends."""
_NEGLIGIBLE = 1e-7
"""A gain in log-likelihood that leaves the estimates within 0.0005 standard errors before the last Newton step."""
_ROUNDING = 1e-14
"""The relative rounding error of a log-likelihood."""
_HESSIAN_STEP = 1e-3
"""The step of the gradient's central differences, in standard errors."""
_FLAT = 1e-5
"""A curvature below this, where 1 is expected, is that of a parameter which the boundary makes redundant."""
LARGEST_SPREAD = 100.0
"""A standard deviation beyond this on the link's scale is on its way to infinity."""
_MANY_LEVELS = 1000
"""With so many levels the log-likelihood is nearly quadratic, and short forward differences keep 6 digits."""
_CLEAR_OF_BOUNDARY = 10.0
"""A variance is not tried at 0 where that is so many standard errors away."""
_MOST_ROUNDS = 8
_LEAST_CURVATURE = 1e-2
"""No new axis is made longer than this curvature gives: ten times the old."""
_RIDGE = 1e-12
"""Keeps the first axes finite where the effects take nearly all information from a coefficient."""


@dataclass(frozen=True)
class Maximum:
    """The maximum of the marginal likelihood."""

    point: Array
    loglik: float
    information: Array
    """The inverse of the coefficients' covariance, which allows for the estimated variances and θ."""
    nodes: int
    iterations: int
    axes: Array
    """Directions along which a step of 1 is about a standard error."""


def maximise(likelihood: MarginalLikelihood, nodes: int | None, theta: float) -> Maximum:
    """With so many `nodes`, or as many as it takes. `theta` is a first value. Call with floating-point warnings off."""
    point, axes = _start(likelihood, theta)
    point, iterations = _climb(likelihood, point, axes, 1)
    used = nodes or _enough_nodes(likelihood, point, _NODES[0])
    for attempt in range(_MOST_ROUNDS):
        if attempt or used > 1:
            point, further = _climb(likelihood, point, axes, used)
            iterations += further
        if nodes is None and (enough := _enough_nodes(likelihood, point, used)) > used:
            used = enough
            continue
        point, value, gradient = _onto_boundary(likelihood, point, axes, used)
        curvatures, turn = np.linalg.eigh(hessian := _hessian(likelihood, point, gradient, axes, used))
        real, slopes = curvatures > _FLAT, gradient @ axes @ turn
        newton = -slopes[real] / curvatures[real]
        if curvatures.min(initial=0) > -_FLAT and -newton @ slopes[real] < _NEGLIGIBLE + _ROUNDING * abs(value):
            information = _fixed_information(hessian, axes, likelihood.rank)
            # What is on the boundary stays exactly there.
            step = np.where((point == 0) & (np.arange(len(point)) >= likelihood.rank), 0, axes @ turn[:, real] @ newton)
            return Maximum(point + step, -value - newton @ slopes[real] / 2, information, used, iterations, axes)
        if curvatures[0] < -_FLAT:  # a saddle, as a variance of 0 is where the likelihood rises away from it
            point = point - math.copysign(0.3, slopes[0]) * axes @ turn[:, 0]
        axes = (
            axes
            @ np.linalg.inv(np.linalg.cholesky((turn * np.maximum(np.abs(curvatures), _LEAST_CURVATURE)) @ turn.T)).T
        )
    raise ConvergenceError("The search for the variances did not converge. Simplify the random terms.")


def _start(likelihood: MarginalLikelihood, theta: float) -> tuple[Array, Array]:
    """A first point, and upper triangular axes along which a step of 1 is about a standard error.

    The variances are estimated by moments, from the levels' sums of the scores of the fit without random effects.
    """
    point, curvatures = np.zeros(likelihood.size), np.ones(likelihood.size)
    if likelihood.finds_theta:
        mean = likelihood.totals.total / likelihood.totals.weight
        point[-1] = 1 / math.sqrt(min(2 * theta, 10 * (1 + mean)))
        curvatures[-1] += 2 * likelihood.totals.weight * (point[-1] * mean / (1 + mean * point[-1] ** 2)) ** 2
    _, score, information = likelihood.rows(likelihood.family_at(point), likelihood.offset)
    for grouping, span in zip(likelihood.groupings, likelihood.spans, strict=True):
        sums = np.array([np.bincount(grouping.codes, score * z, grouping.count) for z in grouping.columns])
        sizes = np.array([np.bincount(grouping.codes, information * z * z, grouping.count) for z in grouping.columns])
        variances = ((sums**2 - sizes) / (1 + sizes) ** 2).sum(axis=1) / np.square(sizes / (1 + sizes)).sum(axis=1)
        variances = np.clip(np.nan_to_num(variances), np.minimum(1 / np.median(sizes, axis=1), 0.3), 2)[:, None]
        point[span] = np.diag(np.sqrt(variances[:, 0]))[grouping.free]
        by_row = 1 + (variances * np.square(sizes / (1 + variances * sizes))).sum(axis=1)
        curvatures[span] = (by_row[:, None] * (1 + np.eye(len(by_row))))[grouping.free]
    hessian, fixed = np.diag(curvatures), slice(likelihood.rank)
    hessian[fixed, fixed] = likelihood.fixed_information(likelihood.find_mode(point)) + _RIDGE * np.eye(likelihood.rank)
    return point, np.linalg.inv(np.linalg.cholesky(hessian)).T


def relative_to(
    likelihood: MarginalLikelihood, origin: Array, axes: Array, nodes: int
) -> tuple[float, Callable[[Array], tuple[float, Array]]]:
    """The value at `origin`, and a function that gives its rise and gradient after a step along the `axes`."""
    first = likelihood.with_gradient(origin, nodes)

    def with_gradient(step: Array) -> tuple[float, Array]:
        try:
            value, gradient = likelihood.with_gradient(origin + axes @ step, nodes) if step.any() else first
        except (ConvergenceError, np.linalg.LinAlgError):  # a trial step too far, which a search takes back
            return 1e100, np.zeros(len(step))
        return value - first[0], gradient @ axes

    return first[0], with_gradient


def _climb(likelihood: MarginalLikelihood, start: Array, axes: Array, nodes: int) -> tuple[Array, int]:
    from scipy.optimize import minimize

    value, with_gradient = relative_to(likelihood, start, axes, nodes)
    options = {"ftol": _CLOSE + _ROUNDING * abs(value), "maxiter": 100 + 5 * len(start)}
    found = minimize(with_gradient, np.zeros(len(start)), jac=True, method="SLSQP", options=options)
    point = start + axes @ found.x
    if not max(np.abs(root).max() for root in likelihood.roots(point)) < LARGEST_SPREAD:
        raise infinite_variance()
    return point, found.nit


def _enough_nodes(likelihood: MarginalLikelihood, point: Array, least: int) -> int:
    """The first number of nodes, from `least` on, beyond which the log-likelihood at this point no longer changes."""
    counts = [count for count in _NODES if count >= min(least, _NODES[-2])]
    value = likelihood.value(point, counts[0])
    for count, more in pairwise(counts):
        value, before = likelihood.value(point, more), value
        if abs(value - before) < _SETTLED + _SETTLED_SHARE * abs(value):
            return max(count, least)
    if least == MOST_NODES and not abs(value - before) < _UNSETTLED:
        raise infinite_variance()
    return MOST_NODES


def infinite_variance() -> ConvergenceError:
    """The error for a likelihood that keeps rising with a variance."""
    return ConvergenceError(
        "A random effect's variance grows without bound, as it does where the responses hardly ever differ within a "
        "level. Summarise each level in one row and use glm(), or drop the term."
    )


def _onto_boundary(likelihood: MarginalLikelihood, point: Array, axes: Array, nodes: int) -> tuple[Array, float, Array]:
    """The point without each variance, or 1 / θ, that the likelihood does as well without; its value and gradient."""
    value, gradient = likelihood.with_gradient(point, nodes)
    sizes = [size for grouping in likelihood.groupings for size in grouping.sizes] + [1] * likelihood.finds_theta
    spans = spans_of([likelihood.rank, *(size * (size + 1) // 2 for size in sizes)])[1:]
    mode, best = likelihood.mode, point
    for size, span in zip(sizes, spans, strict=True):
        lower, root = np.tril_indices(size), np.zeros((size, size))
        root[lower] = point[span]
        turn, spreads, _ = np.linalg.svd(root)
        for rank in reversed(range(size)):  # the principal axes are dropped from the smallest on
            trial, root = best.copy(), np.zeros((size, size))
            root[:, :rank] = np.linalg.qr((turn * spreads)[:, :rank].T).R.T
            trial[span] = root[lower]
            is_far = spreads[rank] > _CLEAR_OF_BOUNDARY * np.linalg.norm(axes[span])
            if is_far or likelihood.value(trial, nodes) > value + _NEGLIGIBLE:
                break
            best = trial
        likelihood.mode = mode
    return (point, value, gradient) if best is point else (best, *likelihood.with_gradient(best, nodes))


def _hessian(likelihood: MarginalLikelihood, point: Array, here: Array, axes: Array, nodes: int) -> Array:
    """Along the `axes`, from differences of the gradient, which is `here` at the point."""
    mode = likelihood.mode

    def gradient(step: Array) -> Array:
        likelihood.mode = mode
        return likelihood.with_gradient(point + step, nodes)[1]

    if likelihood.family.canonical and min(grouping.count for grouping in likelihood.groupings) >= _MANY_LEVELS:
        changes = [(gradient(step) - here) * 10 for step in _HESSIAN_STEP / 10 * axes.T]
    else:
        changes = [(gradient(step) - gradient(-step)) / 2 for step in _HESSIAN_STEP * axes.T]
    hessian = np.array(changes) @ axes / _HESSIAN_STEP
    if not np.isfinite(hessian).all():
        raise infinite_variance()
    return np.asarray((hessian + hessian.T) / 2)


def _fixed_information(hessian: Array, axes: Array, rank: int) -> Array:
    """The Schur complement of the other parameters. The axes are triangular, so their first move only coefficients."""
    curvatures, turn = np.linalg.eigh(hessian[rank:, rank:])
    shared = hessian[:rank, rank:] @ turn[:, curvatures > _FLAT] / np.sqrt(curvatures[curvatures > _FLAT])
    back = np.linalg.inv(axes[:rank, :rank])
    return np.asarray(back.T @ (hessian[:rank, :rank] - shared @ shared.T) @ back)
