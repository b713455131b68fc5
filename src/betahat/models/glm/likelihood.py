"""A generalised linear model's likelihood over blocks of rows, and Newton's method with step halving for it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.errors import ConvergenceError
from betahat.linalg.matrices import QuadraticForm
from betahat.linalg.rows import Block, Rows
from betahat.linalg.subspace import Subspace
from betahat.linalg.triangular import cholesky_skipping, invert_upper, solve_definite
from betahat.models.glm.families import Family

_PRECISION = 1e-20
_CRAWLING = 1e-7
"""A gain in deviance, per unit of a row's weight, below which only separation keeps Newton's method slow."""
_NEAR = 0.1
_MOST_FIRTH_STEPS = 2000  # its Hessian is only approximate
_MOST_HALVINGS = 60
_HALVINGS_AT_EDGE = 12


@dataclass(frozen=True)
class Separation:
    """The rows whose linear predictor along `direction` exceeds `margin` in size are fitted perfectly, in the limit."""

    direction: Array
    margin: float
    rows: int

    def sides(self, block: Block) -> Array:
        along = block.x.times(self.direction)
        return np.asarray(np.sign(along) * (np.abs(along) > self.margin))


@dataclass(frozen=True)
class Outcome:
    """How a block's response and weights enter the likelihood."""

    family: Family
    level_values: tuple[float, ...] = ()
    """For a response that is a factor: the number that each level stands for."""
    separation: Separation | None = None

    def observed(self, block: Block) -> tuple[Array, Array | None]:
        """The response, as a proportion for grouped binomial data, and the weights."""
        y, weights = block.response, block.weights
        if self.level_values:
            return np.array(self.level_values)[y.astype(np.intp)], weights
        if y.ndim == 2:
            trials = y[0] + y[1]
            return y[0] / np.where(trials > 0, trials, 1), block.weighted(trials)
        return y, weights

    def rows(self, block: Block, eta: Array, observed: bool = False) -> tuple[Array, Array, Array]:
        """As `Family.rows`, weighted. Separated rows contribute nothing."""
        y, weights = self.observed(block)
        half_deviance, score, information = self.family.rows(y, eta, observed)
        if self.separation is not None:
            separated = self.separation.sides(block) != 0
            half_deviance[separated] = score[separated] = information[separated] = 0
        if weights is None:
            return half_deviance, score, information
        return half_deviance * weights, score * weights, information * weights


@dataclass(frozen=True)
class _Pulled(Outcome):
    """Responses moved by the share `pull` towards 1/2, and so off the ends of their range."""

    pull: float = 0.0

    def observed(self, block: Block) -> tuple[Array, Array | None]:
        y, weights = super().observed(block)
        return y + self.pull * (0.5 - y), weights


@dataclass(frozen=True)
class State:
    point: Array
    deviance: float
    objective: float
    """The deviance, less the logarithm of the information's determinant under Firth's penalty."""
    gradient: Array
    hessian: Array

    @property
    def is_near_maximum(self) -> bool:
        """Whether Newton's step promises only a small share of the deviance."""
        if self.objective == math.inf:
            return False
        return bool(solve_definite(self.hessian, self.gradient)[0] @ self.gradient <= _NEAR * self.deviance)


@dataclass(frozen=True)
class Maximum:
    state: State
    point: Array
    """One step beyond `state`."""
    objective: float
    iterations: int
    crawling: bool
    """Whether the steps stopped shrinking as they do near a finite maximum."""


@dataclass(frozen=True)
class Likelihood:
    rows: Rows
    outcome: Outcome
    subspace: Subspace
    weight: float
    """The rows' total weight."""
    firth: bool = False
    most_steps: int = 200

    def evaluate(self, point: Array, observed: bool = True) -> State:
        outcome, subspace, coef = self.outcome, self.subspace, self.subspace.spread(point)

        def products(block: Block) -> tuple[float, Array, Any]:
            x = subspace.matrix(block.x)
            half_deviance, score, information = outcome.rows(block, block.with_offset(x.times(coef)), observed)
            return 2 * float(half_deviance.sum()), x.cross(score), x.gram(information)

        deviance, gradient, gram = self.rows.reduce(products)
        state = State(point, deviance, deviance, subspace.cross(gradient), subspace.gram(gram))
        if not math.isfinite(deviance + state.hessian.trace()):
            return replace(state, objective=math.inf)
        return self._penalised(state) if self.firth else state

    def _penalised(self, state: State) -> State:
        """Firth's correction adds to each row its leverage's worth of data, half of it successes."""
        outcome, subspace, coef = self.outcome, self.subspace, self.subspace.spread(state.point)
        triangle, kept = cholesky_skipping(state.hessian, 1e-7 * np.sqrt(state.hessian.diagonal()))
        if not kept.all():
            return replace(state, objective=math.inf)
        form, logit = QuadraticForm(subspace.spread(invert_upper(triangle))), outcome.family.kind == "binomial"

        def products(block: Block) -> tuple[Array, Any]:
            x = subspace.matrix(block.x)
            eta = block.with_offset(x.times(coef))
            leverage, bend = outcome.rows(block, eta)[2] * x.quadratic(form), outcome.family.link.bend(eta)
            return x.cross(leverage * bend / 2), x.gram(leverage * (1 - bend * bend) / 4 if logit else 0 * leverage)

        gradient, gram = self.rows.reduce(products)
        objective = state.deviance - 2 * float(np.log(triangle.diagonal()).sum())
        return State(
            state.point,
            state.deviance,
            objective,
            state.gradient + subspace.cross(gradient),
            state.hessian + subspace.gram(gram),
        )

    def first_step(self, anchor: Array | None = None, free: Array | None = None) -> Array:
        """One weighted least-squares fit to the responses themselves, among the points `anchor + free @ u`."""
        outcome, subspace = self.outcome, self.subspace

        def products(block: Block) -> tuple[Array, Any]:
            y, weights = outcome.observed(block)
            trials = 1.0 if weights is None else weights if block.freq is None else weights / block.freq
            eta = outcome.family.start(y, trials)
            _, score, information = outcome.rows(block, eta)
            pull = information * (eta if block.offset is None else eta - block.offset) + score
            usable, x = np.isfinite(pull), subspace.matrix(block.x)
            return x.cross(np.where(usable, pull, 0)), x.gram(np.where(usable, information, 0))

        cross, gram = self.rows.reduce(products)
        anchor, hessian = np.zeros(subspace.size) if anchor is None else anchor, subspace.gram(gram)
        return np.asarray(anchor + _newton_step(hessian, subspace.cross(cross) - hessian @ anchor, free)[0])

    def maximise(
        self,
        starts: Iterable[Array | State],
        free: Array | None = None,
        patient: bool = False,
        precision: float | None = None,
        edge: bool = False,
    ) -> Maximum:
        """From the first start that lies in the family's range, moving along `free`.

        It stops early where the steps crawl, as they do under separation, unless told to be `patient`.
        `precision` is the share of the deviance that the last step may still gain.
        `edge` accepts a maximum at which some mean is at the end of its range.
        """
        family = self.outcome.family
        states = (start if isinstance(start, State) else self.evaluate(start) for start in starts)
        state = next((state for state in states if state.objective < math.inf), None)
        if state is None:
            raise ConvergenceError(
                f"No starting values keep the {family.name} mean in its range under the {family.link_name} link. "
                'Add an intercept, or use a link such as "log" or "logit".'
            )
        found = self._newton(state, free, patient, precision)
        if found is None and family.has_edge:
            state = self.evaluate(self._from_inside(state.point, free))
            found = self._newton(state, free, patient, precision)
            if found is None and edge:
                return Maximum(state, state.point, state.objective, 0, False)
        if found is None:
            place = "where a mean reaches the edge of its range" if family.has_edge else "at infinity"
            raise ConvergenceError(
                f"The {family.name} fit with the {family.link_name} link did not converge. "
                f"Its maximum may lie {place}: try another link, or fewer terms."
            )
        return found

    def _from_inside(self, point: Array, free: Array | None) -> Array:
        """Newton's steps can jam at the edge of the mean's range. Responses pulled inwards act as a barrier there."""
        outcome = self.outcome
        for pull in 10.0 ** -np.arange(1, 10):
            pulled = replace(self, outcome=_Pulled(outcome.family, outcome.level_values, outcome.separation, pull))
            if found := pulled._newton(pulled.evaluate(point), free, True, pull / 1e4):
                point = found.state.point
        return point

    def _newton(self, state: State, free: Array | None, patient: bool, precision: float | None) -> Maximum | None:
        family = self.outcome.family
        watchful = family.can_separate and not self.firth and not patient
        row_weight, previous = self.weight / max(self.rows.count, 1), math.inf
        for iteration in range(1, _MOST_FIRTH_STEPS if self.firth else self.most_steps):
            step, definite = _newton_step(state.hessian, state.gradient, free)
            if not definite and not family.canonical:
                step, definite = _newton_step(self.evaluate(state.point, observed=False).hessian, state.gradient, free)
            gain = float(step @ state.gradient)
            scale = self.weight if family.can_separate else state.deviance
            # The squared length of the linear predictor's terms: rounding in them hides any gain far below this.
            terms = float(np.abs(state.hessian.diagonal()) @ np.square(state.point))
            converged = gain <= (precision or _PRECISION) * scale + 1e-29 * terms
            stalled = previous <= gain < 1e-13 * scale + 1e-23 * terms
            crawling = watchful and gain < _CRAWLING * row_weight and (gain > 0.05 * previous or not definite)
            if converged or stalled or crawling:
                return Maximum(state, state.point + step, state.objective - gain, iteration, crawling)
            size = abs(state.objective)
            rounding = 1e-11 * (size + scale) + 1e-23 * terms + 1e-15 * math.sqrt(size) * math.sqrt(terms)
            if (trial := self._halving(state, step, state.objective + rounding)) is None:
                break
            state, previous = trial, gain
        return None

    def _halving(self, state: State, step: Array, ceiling: float) -> State | None:
        for _ in range(_HALVINGS_AT_EDGE if self.outcome.family.has_edge else _MOST_HALVINGS):
            if (trial := self.evaluate(state.point + step)).objective <= ceiling:
                return trial
            step = step / 2
        return None


def _newton_step(hessian: Array, gradient: Array, free: Array | None) -> tuple[Array, bool]:
    if free is None:
        return solve_definite(hessian, gradient)
    step, definite = solve_definite(free.T @ hessian @ free, free.T @ gradient)
    return free @ step, definite
