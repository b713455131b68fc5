"""Newton's method for a generalised linear model with absorbed effects, on rows in memory.

Each step is a weighted least-squares problem in the columns and the effects. The columns are kept with the effects
taken out, so each step corrects them only for the change in the weights, and only as exactly as that step needs
(an inexact Newton method: Dembo, Eisenstat and Steihaug, 1982).
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from betahat.arrays import EPS, Array, row_norms
from betahat.errors import ConvergenceError
from betahat.linalg.absorb.solver import LevelSolver
from betahat.linalg.absorb.within import Within, level_sums, level_values
from betahat.linalg.cholesky import Cholesky
from betahat.linalg.triangular import factor_and_inverse
from betahat.models.absorbed.problem import Problem, starting_values
from betahat.models.glm.families import Family

ACCURACY = 1e-9
"""The error that may remain in the linear predictor, as a weighted root mean square."""
_LAST_STEP = 2e-5
"""Newton's method squares the error, so a step of this size leaves less than `ACCURACY`."""
_LAST_ROW_STEP = 2e-4
"""The same for any single row, where the linear predictor has no unit."""
_DEVIANCE_ROUNDING = 1e-11
_LONGEST_LEVEL_STEP = 4.0
"""A level far from its maximum has almost no information, and its own Newton step would overshoot without bound."""
_MOST_GROWTH = 1e3
"""The cancellation in a column up to which inexact steps can tell it from an aliased one."""
_MOST_STEPS = 300
_MOST_HALVINGS = 50
_IDLE_STEPS = 6

_FRESH = 2e-3  # a speed threshold: columns so nearly orthogonal to the effects serve the next step as they are

_Solved = tuple[Array, Array, float, float]
"""A step's coefficients and effects, its length, and a bound on its error."""


class Step(NamedTuple):
    """A Newton step, for the transformed columns."""

    coef: Array
    effects: Array
    linear: Array
    """The change in each row's linear predictor."""
    size: float
    """Its weighted root mean square, on the scale of `ACCURACY`."""
    error: float
    """How far, on that scale, it may be from the exact step."""


class Newton:
    """The linear predictor is offset + `columns`'θ + D `effects`, where `columns` is x less D `column_effects`."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.iterations = problem, 0
        self.columns, self.coef = problem.x.copy(), np.zeros(len(problem.x))
        self.effects, self.linear = starting_values(problem)
        self.column_effects = np.zeros((len(problem.x), len(self.effects)))
        self.deviance = math.nan
        self.scores, self.information = np.empty(len(problem.y)), np.empty(len(problem.y))
        self._is_direct, self._previous = False, 1.0
        self._growth = 1.0
        """The cancellation among the transformed columns."""
        self._staleness = 1.0
        """About how far they are from orthogonal to the effects, as a share of their lengths."""

    def start_at(self, coef: Array, effects: Array) -> None:
        """Start from these values."""
        problem = self.problem
        self.coef, self.effects = coef, effects
        self.linear = (
            coef @ problem.x + level_values(problem.terms, effects) + (0 if problem.offset is None else problem.offset)
        )

    def try_start(self, coef: Array, effects: Array) -> None:
        """Start from these values instead, if their deviance is lower."""
        before = self.coef, self.effects, self.linear
        self.start_at(coef, effects)
        if not self.evaluate(self.linear, False) < self.evaluate(before[2], False):
            self.coef, self.effects, self.linear = before

    def use(self, family: Family) -> None:
        """Go on from here with another shape of the family."""
        self.problem, self._staleness = replace(self.problem, family=family), 1.0

    def evaluate(self, linear: Array, observed: bool) -> float:
        """The deviance at `linear`. It leaves each row's score and information in their arrays."""
        problem, scores, information = self.problem, self.scores, self.information

        def of_run(run: slice) -> float:
            half, score, own = problem.family.rows(problem.y[run], linear[run], observed)
            if problem.weights is None:
                scores[run], information[run] = score, own
                return 2 * float(half.sum())
            np.multiply(score, problem.weights[run], out=scores[run])
            np.multiply(own, problem.weights[run], out=information[run])
            return 2 * float(np.dot(half, problem.weights[run]))

        deviance = problem.over_runs(of_run)
        return deviance if math.isfinite(deviance + information.sum()) else math.inf

    def maximise(self, separated: Callable[[Array], Array | None] = lambda step: None) -> Array | None:
        """Go to the maximum, or return the rows that `separated` finds from the change in the linear predictor."""
        problem, family, idle = self.problem, self.problem.family, 0
        observed = family.concave and not family.has_edge
        self.deviance = self.evaluate(self.linear, observed)
        for _ in range(_MOST_STEPS if self.deviance < math.inf else 0):
            step = self.step()
            self.iterations += 1
            longest = max(step.linear.max(), -step.linear.min()) if problem.is_unitless else 0.0
            if longest > _LAST_ROW_STEP and (rows := separated(step.linear)) is not None:
                return rows
            if (share := self._advance(step, observed)) is None:
                break
            # Rows of next to no weight can go on moving when nothing else does.
            idle = idle + 1 if step.size <= ACCURACY else 0
            is_last = step.size <= (_LAST_STEP if observed else ACCURACY / 10) and step.error <= ACCURACY
            if (is_last and share == 1 and longest <= _LAST_ROW_STEP) or idle > _IDLE_STEPS:
                return None
        place = "where a mean reaches the edge of its range" if family.has_edge else "at infinity"
        raise ConvergenceError(
            f"The {family.name} fit with the {family.link_name} link did not converge. Its maximum may lie {place}: "
            "try the family's default link, or absorb fewer terms."
        )

    def _advance(self, step: Step, observed: bool) -> float | None:
        """Halve the step until the deviance falls, and give the share of it that was taken."""
        ceiling = self.deviance + _DEVIANCE_ROUNDING * (abs(self.deviance) + self._scale(self.information))
        for share in 0.5 ** np.arange(_MOST_HALVINGS):
            linear = self.linear + (step.linear if share == 1 else share * step.linear)
            if (deviance := self.evaluate(linear, observed)) <= ceiling:
                self.linear, self.deviance = linear, deviance
                self.coef, self.effects = self.coef + share * step.coef, self.effects + share * step.effects
                return float(share)
        return None

    def move(self, step: Step, share: float) -> None:
        """Take this share of a step, whatever it does to the deviance."""
        self.coef, self.effects = self.coef + share * step.coef, self.effects + share * step.effects
        self.linear = self.linear + share * step.linear

    def pearson(self) -> float:
        """The sum of the squared Pearson residuals, where `information` is Fisher's."""
        return float(self.scores @ (self.scores / np.where(self.information > 0, self.information, 1)))

    def _scale(self, weights: Array) -> float:
        """The square that steps are measured against."""
        if self.problem.is_unitless:
            return float(weights.sum())
        return self.deviance + (1e3 * EPS / ACCURACY) ** 2 * float(np.square(self.linear) @ weights)

    def _damped_equations(self) -> tuple[Array, LevelSolver, Array]:
        """The effects' gradient, and their solver with its weights.

        The rows of a level whose own step would be too long get more weight. Near the maximum there is none.
        """
        problem, weights = self.problem, self.information
        tasks = (
            partial(problem.solver, weights, self._is_direct),
            partial(level_sums, problem.terms, [self.scores], None),
        )
        solver, (gradient,) = problem.side_by_side(operator.call, tasks)
        pairs = zip(solver.equations.terms, solver.equations.spans, strict=True)
        far = [np.abs(gradient[span][: own.size]) > _LONGEST_LEVEL_STEP * own.blocks[0, 0] for own, span in pairs]
        if not problem.is_unitless or not any(marks.any() for marks in far):
            return gradient, solver, weights
        rows = np.logical_or.reduce([marks[term.codes] for marks, term in zip(far, problem.terms, strict=True)])
        weights = np.where(rows, np.maximum(weights, np.abs(self.scores) / _LONGEST_LEVEL_STEP), weights)
        return gradient, problem.solver(weights, self._is_direct), weights

    def step(self) -> Step:
        """The step from the present `scores` and `information`."""
        problem = self.problem
        gradient, solver, weights = self._damped_equations()
        unit = math.sqrt(self._scale(weights)) or 1.0
        # The effects' part of the step is at least this long, and is needed to its square.
        least = solver.equations.explained_by_one(gradient) / unit
        enough = unit * max(min(0.3 * least, 0.03) * least, ACCURACY / 4)
        found = self._inexact_step(solver, weights, gradient, enough) if self._growth <= _MOST_GROWTH else None
        coef, effects, length, error = found or self._step_with_exact_columns(solver, weights, gradient, enough)
        linear = np.empty(len(weights))

        def change(run: slice) -> None:
            np.add(level_values(problem.terms_of(run), effects), np.dot(coef, self.columns[:, run]), out=linear[run])

        problem.over_runs(change)
        self._is_direct, self._previous = solver.is_direct, length / unit
        self._staleness += length / unit
        return Step(coef, effects, linear, length / unit, error / unit)

    def _inexact_step(self, solver: LevelSolver, weights: Array, gradient: Array, enough: float) -> _Solved | None:
        """None where the columns are too nearly aliased for it."""
        problem, width = self.problem, len(self.coef)
        gram = np.pad(problem.gram(self.columns, weights), (0, 1))
        gram[:-1, -1], gram[-1, -1] = np.dot(self.columns, self.scores), abs(self.deviance)
        sizes = np.sqrt(gram.diagonal()[:-1] + solver.equations.squares(self.column_effects))
        is_fresh = self._staleness * self._growth <= _FRESH
        tolerance = min(max(self._previous**2, _FRESH / 10), 0.03) / self._growth
        chosen = np.arange(width if is_fresh else 0, width + 1)
        sums = np.vstack([problem.sums(self.columns[:0] if is_fresh else self.columns, weights), gradient])
        is_step = chosen == width
        found = solver.solve(sums, tolerance * ~is_step, gram.diagonal()[chosen], enough=enough * is_step)
        gram[np.ix_(chosen, chosen)] -= found.explained
        _, kept, root = factor_and_inverse(gram[:-1, :-1], sizes / _MOST_GROWTH)
        lengths = np.sqrt(np.abs(gram.diagonal()[:-1]))
        self._growth = float(row_norms(root.T @ np.diag(lengths)).max(initial=1)) if kept.all() else math.inf
        if self._growth > _MOST_GROWTH:
            return None
        if not is_fresh:
            self._take_out(found.effects[:-1])
            self._staleness = float((found.errors[:-1] / lengths).max(initial=0))
        coordinates = root.T @ gram[:-1, -1]
        length = math.sqrt(max(found.explained[-1, -1], 0) + coordinates @ coordinates)
        error = found.errors[-1] + self._staleness * self._growth * length
        return root @ coordinates, found.effects[-1], length, float(error)

    def _step_with_exact_columns(self, solver: LevelSolver, weights: Array, gradient: Array, enough: float) -> _Solved:
        root = self.transform(weights, solver)[1].root
        coordinates = root.T @ np.dot(self.columns, self.scores)
        found = solver.solve(gradient[None], 0.0, np.array([abs(self.deviance)]), enough=np.array([enough]))
        length = math.sqrt(max(found.explained[0, 0], 0) + coordinates @ coordinates)
        return root @ coordinates, found.effects[0], length, float(found.errors[0])

    def _take_out(self, effects: Array) -> None:
        def subtract(run: slice) -> None:
            self.columns[:, run] -= level_values(self.problem.terms_of(run), effects)

        if effects.size:
            self.problem.over_runs(subtract)
            self.column_effects += effects
            self.effects = self.effects + self.coef @ effects

    def transform(self, weights: Array, solver: LevelSolver) -> tuple[Within, Cholesky]:
        """Take the effects out of the columns to full accuracy. The result has the effects of x itself."""
        problem = self.problem
        raw = problem.raw_lengths(weights) + np.sqrt(solver.equations.squares(self.column_effects))
        found = problem.transformed(self.columns, weights, solver, raw)
        self._take_out(found.effects)
        return replace(found, effects=self.column_effects), problem.factor(self.columns, weights, found)

    def expected_solver(self) -> LevelSolver:
        """That under Fisher's information at the maximum, which is left in `information`."""
        if not self.problem.family.canonical:
            self.evaluate(self.linear, observed=False)
        return self.problem.solver(self.information, self._is_direct)
