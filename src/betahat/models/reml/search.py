"""Maximise the likelihood over covariance parameters: Fisher scoring to get near, then Newton's method to finish.

Newton's steps are kept in a trust region (Nocedal and Wright, 2006, chapter 4). SciPy's `trust-exact` cannot serve,
since the coordinates change from step to step and a parameter can reach its boundary and leave it again. The search
ends when the quadratic model promises no further fall in the deviance, which does not depend on any unit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from betahat.arrays import Array
from betahat.errors import ConvergenceError
from betahat.models.reml.likelihood import Likelihood, Model, inverse_root
from betahat.models.reml.parameters import Block, SemiDefinite, spans_of, theta_of

_GAIN_PER_ROW = 2e-16
"""The promised fall in deviance at which the search ends. A variance then has about 7 digits."""
_NEGLIGIBLE = 1e-6
"""A fall in deviance that changes no conclusion: the parameters are within 0.001 standard errors of the maximum."""
_MOST_NOISE = 1.0  # rounding in the deviance beyond which a maximum cannot be told
_EXACT_STEP = 1e-6
_MOST_STEPS = 300
_MOST_SCORING_STEPS = 12
_WORTH_SCORING = 10.0  # after a smaller fall in deviance, Newton's method is the quicker
_SLOW = 0.05  # near the maximum, approximate Hessians must shrink the promised fall by this factor in each step


@dataclass(frozen=True)
class Maximum:
    """A local maximum of the likelihood."""

    point: list[Block]
    likelihood: Likelihood
    jacobian: Array
    """Of θ in the local coordinates, which leave out what is on the boundary."""
    hessian: Array
    """Of the deviance in those coordinates."""
    model: Model


class SearchError(ConvergenceError):
    """A search that did not end, with where it was for the model to explain why."""

    def __init__(self, point: list[Block], deviance: float) -> None:
        super().__init__("The search for the covariance parameters did not converge. Simplify the covariance.")
        self.point, self.deviance = point, deviance


def score(model: Model, start: Sequence[SemiDefinite], likelihood: Likelihood) -> tuple[list[Block], Likelihood]:
    """Fisher scoring, for a Σ that is linear in θ. In a balanced design one step reaches the ANOVA estimates."""
    point = list(start)
    spans = spans_of([len(block.values) for block in point])
    for _ in range(_MOST_SCORING_STEPS):
        root = inverse_root(likelihood.expected_hessian(not model.is_large))
        step = -root.T @ (root @ likelihood.gradient)
        # θ is relative to σ², which the step changes too. Where that would vanish, it falls a thousandfold instead.
        target = theta_of(point) + step / max(1 - likelihood.scale_overlap @ step, 1e-3)
        moved = [block.towards(target[span]) for block, span in zip(point, spans, strict=True)]
        trial = model.at(theta_of(moved))
        if trial is None or (trial.deviance > likelihood.deviance and any(block.rank for block in point)):
            break
        gain, point, likelihood = likelihood.deviance - trial.deviance, moved, trial
        if gain < _WORTH_SCORING:
            break
    return list(point), likelihood


def climb(model: Model, point: list[Block], likelihood: Likelihood, known: float = math.nan) -> Maximum | None:
    """The maximum that Newton's method reaches from `point`; None if it is plainly the one of `known` deviance."""
    tolerance, exact = _GAIN_PER_ROW * max(model.nobs, 100), not model.is_large
    widest = math.sqrt(len(likelihood.gradient))
    radius, before = widest / 2, math.inf
    for _ in range(_MOST_STEPS):
        quadratic = _Quadratic(point, likelihood, exact)
        newton, gain = quadratic.step(widest)
        if not exact and (gain < tolerance or gain > (_SLOW if gain < 1 else 0.7) * before):
            exact, quadratic = True, _Quadratic(point, likelihood, True)
            newton, gain = quadratic.step(widest)
        if gain < 1e-2 and abs(likelihood.deviance - gain - known) < max(gain / 10, _NEGLIGIBLE):
            return None
        moved = _settled(model, point, newton) if gain < _NEGLIGIBLE else None
        # Rounding in the gradient can keep the promised fall above the tolerance, but not the search going.
        if moved is None and (gain < tolerance or (exact and _NEGLIGIBLE > gain > 0.9 * before)):
            moved = _released(model, point, likelihood, quadratic.natural, max(10 * tolerance, gain))
            if moved is None:
                return Maximum(point, likelihood, quadratic.jacobian, quadratic.hessian, model)
        if moved is not None:
            (point, likelihood), before = moved, math.inf
            continue
        point, likelihood, radius = _descend(model, quadratic, (newton, gain), radius)
        radius, before = min(radius, widest), gain
    raise SearchError(point, likelihood.deviance)


def _descend(
    model: Model, quadratic: _Quadratic, newton: tuple[Array, float], radius: float
) -> tuple[list[Block], Likelihood, float]:
    """One step that lowers the deviance, as far as its rounding can tell, and the radius to trust for the next."""
    point, likelihood = quadratic.point, quadratic.likelihood
    noise, first = max(likelihood.rounding, _NEGLIGIBLE * (newton[1] < _NEGLIGIBLE)), radius
    while noise < _MOST_NOISE:
        step, promised = newton if np.linalg.norm(newton[0]) <= radius else quadratic.step(radius)
        target = [block.moved(step[span]) for block, span in zip(point, quadratic.spans, strict=True)]
        trial, length = model.at(theta_of(target)), float(np.linalg.norm(step))
        fall = -math.inf if trial is None else likelihood.deviance - trial.deviance
        radius = length / 3 if fall + noise < promised / 4 else max(radius, 2 * length)
        if trial is not None and fall + noise > 0:
            return target, trial, radius
        if length < _EXACT_STEP:  # The quadratic model is exact over so short a step, so the rise was rounding.
            noise, radius = 4 * (promised - fall), first
    raise SearchError(point, likelihood.deviance)


def highest(
    model: Model,
    first: tuple[list[Block], Likelihood],
    others: Callable[[list[Block]], Iterable[list[Block]]] = lambda point: (),
    within: float = math.inf,
) -> Maximum:
    """The highest of the maxima reached from `first`, and from the `others` that are chosen given where that ended.

    Of those, only starts whose deviance is `within` so much of the best are tried. A search that runs into a
    singularity of the likelihood has found no maximum, and is an error only if all do.
    """
    best = failure = None
    try:
        best = climb(model, *first)
    except SearchError as error:
        failure = error
    for start in others(first[0] if best is None else best.point):
        likelihood, least = model.at(theta_of(start)), math.inf if best is None else best.likelihood.deviance
        if likelihood is not None and likelihood.deviance <= min(least, first[1].deviance) + within:
            with suppress(SearchError):
                found = climb(model, start, likelihood, least)
                best = found if found is not None and found.likelihood.deviance < least - _NEGLIGIBLE else best
    if best is None:
        raise failure or SearchError(first[0], math.inf)
    return best


class _Quadratic:
    """The deviance's quadratic model in the local coordinates of a point."""

    def __init__(self, point: list[Block], likelihood: Likelihood, exact: bool) -> None:
        self.point, self.likelihood = point, likelihood
        self.natural, self.spans = likelihood.hessian(exact), spans_of([block.freedom for block in point])
        if not np.isfinite(self.natural).all():
            raise SearchError(point, likelihood.deviance)
        self.jacobian = np.zeros((len(self.natural), self.spans[-1].stop))
        self.hessian = np.zeros((self.spans[-1].stop,) * 2)
        for block, own, free in zip(point, spans_of([len(b.values) for b in point]), self.spans, strict=True):
            self.jacobian[own, free], self.hessian[free, free] = block.chart(likelihood.gradient[own])
        self.hessian += self.jacobian.T @ self.natural @ self.jacobian
        self.gradient = likelihood.gradient @ self.jacobian

    def step(self, radius: float) -> tuple[Array, float]:
        """The best step of about this length at most, and the fall in deviance that it promises."""
        if not len(self.gradient):
            return self.gradient, 0.0
        _, step, failed = lapack.dposv(self.hessian, -self.gradient)
        if failed or np.linalg.norm(step) > radius:
            curvatures, axes = np.linalg.eigh(self.hessian)
            step = axes @ _step_to_sphere(curvatures, self.gradient @ axes, radius)
        return step, float(-self.gradient @ step - step @ self.hessian @ step / 2)


def _step_to_sphere(curvatures: Array, slopes: Array, radius: float) -> Array:
    """The minimum of a diagonal quadratic on a sphere (Moré and Sorensen, 1983)."""
    shifted = curvatures + max(0, -curvatures[0]) + 1e-12 * np.abs(curvatures).max() + 1e-100
    step = -slopes / shifted
    if (length := np.linalg.norm(step)) < radius:
        if curvatures[0] < 0:  # A saddle is left along its negative curvature.
            step[0] += math.copysign(math.sqrt(radius**2 - length**2), step[0])
        return np.asarray(step)
    while length > 1.05 * radius:
        shifted = shifted + (length / radius - 1) / (np.square(step / length) @ (1 / shifted))
        step = -slopes / shifted
        length = np.linalg.norm(step)
    return np.asarray(step)


def _settled(model: Model, point: list[Block], newton: Array) -> tuple[list[Block], Likelihood] | None:
    """The point with the parameters that are heading for the boundary put on it; None if there are none."""
    settled: list[Block] = []
    for block, span in zip(point, spans_of([block.freedom for block in point]), strict=True):
        settled.append(block.settled(newton[span], may_hold=not any(other.held for other in [*point, *settled])))
    if all(new is old for new, old in zip(settled, point, strict=True)):
        return None
    likelihood = model.at(theta_of(settled))
    return None if likelihood is None else (settled, likelihood)


def _released(
    model: Model, point: list[Block], likelihood: Likelihood, hessian: Array, least: float
) -> tuple[list[Block], Likelihood] | None:
    """A better point off the boundary, if leaving it promises the deviance a fall of at `least` so much."""
    for place, span in enumerate(spans_of([len(block.values) for block in point])):
        for share in (1.0, 0.1, 0.01, 1e-4):
            block, gain = point[place].release(likelihood.gradient[span], hessian[span, span], share)
            if gain < max(least, likelihood.rounding):
                break
            target = [*point[:place], block, *point[place + 1 :]]
            if (trial := model.at(theta_of(target))) is not None and trial.deviance < likelihood.deviance:
                return target, trial
    return None
