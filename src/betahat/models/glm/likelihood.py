"""A generalised linear model's likelihood over blocks of rows, and Newton's method with step halving for it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.errors import ConvergenceError
from betahat.linalg.bordered import Symmetric, to_dense
from betahat.linalg.matrices import DenseMatrix, QuadraticForm
from betahat.linalg.rows import Block, Rows
from betahat.linalg.subspace import Subspace
from betahat.linalg.triangular import PIVOT_TOLERANCE, cholesky_skipping, invert_upper, solve_definite
from betahat.models.glm.families import Family

_PRECISION = 1e-20
"""The share of the deviance that the last step may still gain. The estimates then have about 10 digits before it."""
_STALLED = 1e-13
"""A gain below this share of the deviance that no longer shrinks is rounding."""
_DEVIANCE_ROUNDING = 1e-11
"""A rise in the deviance by this share may be rounding in the sum over the rows."""
_TERM_ROUNDING = 3e-15
"""The relative rounding error of the terms of a linear predictor."""
_CRAWLING = 1e-7
"""A gain in deviance, per unit of a row's weight, below which only separation keeps Newton's method slow."""
_NEAR = 0.1
"""A start is near the maximum if Newton's step promises less than this share of the deviance."""
_CLEAR_PIVOT = 1e-5
"""A Cholesky pivot below this share of its column's length keeps fewer than 6 digits."""
_ON_EDGE = 1e-8
"""A linear predictor within this share of its usual size from a limit of its range is on that limit."""
_MOST_FIRTH_STEPS = 2000  # its Hessian is only approximate
_MOST_HALVINGS = 60
_HALVINGS_AT_EDGE = 12
_MOST_ROTATED_COLUMNS = 500
_SHIFT = 1e-12
"""The share of its diagonal that makes a Gram matrix safe to factor. One rotation resolves 6 digits of a column."""


@dataclass(frozen=True)
class Separation:
    """The rows whose linear predictor along `direction` exceeds `margin` in size are fitted perfectly, in the limit."""

    direction: Array
    margin: float
    rows: int

    def sides(self, block: Block) -> Array:
        """For each row: 1 or -1 if its linear predictor goes to that infinity, and else 0."""
        along = block.x.times(self.direction)
        return np.asarray(np.sign(along) * (np.abs(along) > self.margin))


@dataclass(frozen=True)
class Outcome:
    """How a block's response and weights enter the likelihood."""

    family: Family
    level_values: tuple[float, ...] = ()
    """For a response that is a factor: the number that each level stands for."""
    separation: Separation | None = None
    edge: float = 0.0
    """Where the maximum pins rows to the edge of the link's range: the usual size of the linear predictor. Else 0."""

    def observed(self, block: Block) -> tuple[Array, Array | None]:
        """The response, as a proportion for grouped binomial data, and the weights."""
        y, weights = block.response, block.weights
        if self.level_values:
            return np.array(self.level_values)[y.astype(np.intp)], weights
        if y.ndim == 2:
            trials = y[0] + y[1]
            return y[0] / np.where(trials > 0, trials, 1), block.weighted(trials)
        return y, weights

    def pinned(self, block: Block, eta: Array) -> Array:
        """Which rows have their linear predictor on the edge of its range."""
        return np.asarray(np.abs(self.family.edge_gaps(self.observed(block)[0], eta)[0]) <= _ON_EDGE * self.edge)

    def rows(self, block: Block, eta: Array, observed: bool = False) -> tuple[Array, Array, Array]:
        """As `Family.rows`, weighted. Separated rows contribute nothing."""
        y, weights = self.observed(block)
        if block.response.ndim == 2 and self.family.has_edge:  # a row of no trials sets no limit to the fit
            eta = np.where(weights == 0, self.family.start(y, 1.0), eta)
        half_deviance, score, information = self._unweighted_rows(y, eta, observed)
        if self.separation is not None:
            separated = self.separation.sides(block) != 0
            half_deviance[separated] = score[separated] = information[separated] = 0
        if weights is None:
            return half_deviance, score, information
        return half_deviance * weights, score * weights, information * weights

    def _unweighted_rows(self, y: Array, eta: Array, observed: bool) -> tuple[Array, Array, Array]:
        if not self.edge:
            return self.family.rows(y, eta, observed)
        # A pinned row's information is infinite. Any finite value serves, since what depends on it gets no error.
        gaps, away = self.family.edge_gaps(y, eta)
        pinned = np.abs(gaps) <= _ON_EDGE * self.edge
        half_deviance, score, information = self.family.rows(y, eta + pinned * away * (self.edge / 2), observed)
        half_deviance[pinned], score[pinned] = 0.5 / y[pinned] if self.family.kind == "inverse_gaussian" else 0, 0
        return half_deviance, score, information


@dataclass(frozen=True)
class State:
    """The deviance at a point, with the log-likelihood's gradient and the information there."""

    point: Array
    deviance: float
    objective: float
    """The deviance, less the logarithm of the information's determinant under Firth's penalty; inf out of range."""
    gradient: Array
    hessian: Symmetric

    @property
    def is_near_maximum(self) -> bool:
        """Whether Newton's step promises only a small share of the deviance."""
        if self.objective == math.inf:
            return False
        return bool(solve_definite(self.hessian, self.gradient)[0] @ self.gradient <= _NEAR * self.deviance)


@dataclass(frozen=True)
class Maximum:
    """Where Newton's method has ended."""

    state: State
    point: Array
    """One step beyond `state`."""
    objective: float
    iterations: int
    crawling: bool
    """Whether the steps stopped shrinking as they do near a finite maximum."""
    edge: float = 0.0
    """As in `Outcome`."""


@dataclass(frozen=True)
class Likelihood:
    """The likelihood as a function of a point in `subspace`. Call its methods with floating-point warnings off."""

    rows: Rows
    outcome: Outcome
    subspace: Subspace
    weight: float
    """The rows' total weight."""
    firth: bool = False
    most_steps: int = 200

    def linear_predictor(self, block: Block, point: Array) -> Array:
        """η for the rows of a block."""
        return block.with_offset(block.x.times(self.subspace.lift(point)))

    def evaluate(self, point: Array, observed: bool = True) -> State:
        """One pass over the rows. The information is the `observed` one, or else Fisher's."""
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
        triangle, kept = cholesky_skipping(to_dense(state.hessian), PIVOT_TOLERANCE * np.sqrt(state.hessian.diagonal()))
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
            to_dense(state.hessian) + to_dense(subspace.gram(gram)),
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
        return np.asarray(anchor + _solve_along(hessian, subspace.cross(cross) - hessian @ anchor, free)[0])

    def first_in_range(self, starts: Iterable[Array | State]) -> State | None:
        """The first of the starts at which every mean lies in the family's range."""
        states = (start if isinstance(start, State) else self.evaluate(start) for start in starts)
        return next((state for state in states if state.objective < math.inf), None)

    def maximise(
        self,
        starts: Iterable[Array | State],
        free: Array | None = None,
        patient: bool = False,
        precision: float | None = None,
    ) -> Maximum:
        """Newton's method with step halving, from the first start in range. It finds a local maximum inside the range.

        The steps are combinations of the columns of `free`, where given. They stop early where they crawl, as they do
        under separation, unless `patient`. `precision` is the share of the deviance that the last step may still gain.
        """
        family = self.outcome.family
        if (state := self.first_in_range(starts)) is None:
            raise ConvergenceError(
                f"No coefficients keep the {family.name} mean in its range under the {family.link_name} link. "
                'Add an intercept, or use a link such as "log" or "logit".'
            )
        watchful = family.can_separate and not self.firth and not patient
        row_weight, previous = self.weight / max(self.rows.count, 1), math.inf
        for iteration in range(1, _MOST_FIRTH_STEPS if self.firth else self.most_steps):
            step, gain, definite = self._newton_step(state, free)
            # Separation takes the deviance to 0, so that it cannot be the measure of a gain.
            size, scale = abs(state.objective), self.weight if family.can_separate else state.deviance
            # The gain that rounding in the linear predictor's terms can feign.
            noise = _TERM_ROUNDING**2 * float(np.abs(state.hessian.diagonal()) @ np.square(state.point))
            converged = gain <= (precision or _PRECISION) * scale + noise
            stalled = previous <= gain < _STALLED * scale + 1e6 * noise
            crawling = watchful and gain < _CRAWLING * row_weight and (gain > 0.05 * previous or not definite)
            if converged or stalled or crawling:
                return Maximum(state, state.point + step, state.objective - gain, iteration, crawling)
            rounding = _DEVIANCE_ROUNDING * (size + scale) + 1e6 * noise + math.sqrt(size) * math.sqrt(noise)
            if (trial := self._halving(state, step, state.objective + rounding)) is None:
                break
            state, previous = trial, gain
        raise ConvergenceError(
            f"The {family.name} fit with the {family.link_name} link did not converge. "
            "Its maximum may lie at infinity: try another link, or fewer terms."
        )

    def _newton_step(self, state: State, free: Array | None) -> tuple[Array, float, bool]:
        """The step, the fall in deviance that it promises, and whether the information was positive definite."""
        rotatable = len(state.point) <= _MOST_ROTATED_COLUMNS and not self.firth
        hessian, pivot = state.hessian, _CLEAR_PIVOT if rotatable else PIVOT_TOLERANCE
        step, definite = _solve_along(hessian, state.gradient, free, pivot)
        if not definite and not self.outcome.family.canonical:
            hessian = self.evaluate(state.point, observed=False).hessian
            step, definite = _solve_along(hessian, state.gradient, free, pivot)
        if not definite and rotatable and (found := self._rotated_step(state.point, hessian, free)):
            return *found, False
        return step, float(step @ state.gradient), definite

    def _rotated_step(self, point: Array, hessian: Symmetric, free: Array | None) -> tuple[Array, float] | None:
        """Fisher scoring's step and gain, where the rows' weights differ by too many magnitudes for their Gram matrix.

        The rows are rotated by the factor of that matrix and multiplied out again (shifted Cholesky QR).
        """
        axes = np.eye(len(point)) if free is None else free
        gram = axes.T @ (hessian @ axes)

        def products(block: Block) -> tuple[Array, Array]:
            x = DenseMatrix(block.x.times(self.subspace.lift(axes)))
            _, score, information = self.outcome.rows(block, self.linear_predictor(block, point))
            return x.cross(score), x.gram(information)

        for _ in range(2):
            triangle, kept = cholesky_skipping(gram + np.diag(_SHIFT * gram.diagonal()), np.zeros(len(gram)))
            if not kept.all():
                return None
            axes = axes @ invert_upper(triangle)
            gradient, gram = self.rows.reduce(products)
            if gram.diagonal().min() > math.sqrt(_SHIFT):
                break
        step, definite = solve_definite(gram, gradient)
        return (axes @ step, float(step @ gradient)) if definite else None

    def _halving(self, state: State, step: Array, ceiling: float) -> State | None:
        for _ in range(_HALVINGS_AT_EDGE if self.outcome.family.has_edge else _MOST_HALVINGS):
            if (trial := self.evaluate(state.point + step)).objective <= ceiling:
                return trial
            step = step / 2
        return None


def _solve_along(
    hessian: Symmetric, gradient: Array, free: Array | None, pivot: float = PIVOT_TOLERANCE
) -> tuple[Array, bool]:
    if free is None:
        return solve_definite(hessian, gradient, pivot)
    step, definite = solve_definite(free.T @ (hessian @ free), free.T @ gradient, pivot)
    return free @ step, definite
