"""Newton's method for a generalised linear model with absorbed effects, on rows in memory.

Each step is a weighted least-squares problem in the columns and the effects. The columns are kept with the effects
taken out, so each step corrects them only for the change in the weights, and only as exactly as that step needs
(an inexact Newton method: Dembo, Eisenstat and Steihaug, 1982).
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import EPS, Array, row_norms
from betahat.errors import ConvergenceError
from betahat.linalg.absorb.equations import LevelEquations
from betahat.linalg.absorb.solver import LevelSolver
from betahat.linalg.absorb.within import Within, factor_within, less_effects, level_sums, level_values, within
from betahat.linalg.cholesky import Cholesky
from betahat.linalg.crosstab import CrossTabs, LevelColumns
from betahat.linalg.matrices import DenseMatrix
from betahat.linalg.products import cross_product
from betahat.linalg.rows import Block, HeldRows
from betahat.linalg.triangular import factor_and_inverse
from betahat.models.glm.families import Family
from betahat.runtime.threads import fold, in_threads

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

# Speed thresholds.
_RUN_ROWS = 2**16
_SCALING_SWEEPS = 1
_FRESH = 2e-3  # columns so nearly orthogonal to the effects serve the next step as they are

_Solved = tuple[Array, Array, float, float]
"""A step's coefficients and effects, its length, and a bound on its error."""


@dataclass(frozen=True)
class Problem:
    """All the rows of a fit. `weights` include frequencies and trials."""

    family: Family
    y: Array
    weights: Array | None
    offset: Array | None
    x: Array
    terms: Sequence[LevelColumns]
    uncentred: Callable[[Array, float], Array]
    """From the columns' lengths and the total weight: their lengths before they were centred."""
    rounding: float
    """Of a level's sums."""

    @cached_property
    def runs(self) -> list[slice]:
        """Runs of the rows that stay in the processor's cache."""
        return [slice(start, start + _RUN_ROWS) for start in range(0, len(self.y), _RUN_ROWS)]

    @cached_property
    def sides(self) -> Array:
        """-1 or 1 for a row that is fitted best by that infinity, and else 0."""
        return self.family.escapes(self.y) * self.family.can_separate

    @property
    def is_unitless(self) -> bool:
        """Whether a change of 1 in the linear predictor means the same whatever the response's unit."""
        return self.family.link_name in ("log", "logit", "probit", "cloglog", "cauchit")

    def take(self, places: Array) -> Problem:
        """The rows at `places`, with the levels that they have numbered anew."""
        terms = []
        for term in (term.take(places) for term in self.terms):
            seen = term.sums(None) > 0
            terms.append(LevelColumns((np.cumsum(seen) - 1).take(term.codes), int(seen.sum()), term.values))
        weights, offset = (None if values is None else values[places] for values in (self.weights, self.offset))
        return replace(
            self, y=self.y[places], weights=weights, offset=offset, x=self.x.take(places, axis=1), terms=terms
        )

    def over_runs(self, task: Callable[[slice], Any]) -> Any:
        """The sum of `task` over the runs."""

        def quietly(run: slice) -> Any:
            with np.errstate(all="ignore"):
                return task(run)

        return fold(quietly, self.runs)

    def side_by_side(self, task: Callable[[Any], Any], items: Any) -> list[Any]:
        """`task` of each item, where that goes over all rows."""
        return in_threads(task, items) if len(self.runs) > 1 else [task(item) for item in items]

    def terms_of(self, run: slice) -> list[LevelColumns]:
        """The absorbed columns of a run."""
        return [term.take(run) for term in self.terms]

    def sums(self, columns: Sequence[Array] | Array, weights: Array | None) -> Array:
        """D'Wv for each column."""

        def of_column(column: Array) -> Array:
            return level_sums(self.terms, [column if weights is None else column * weights], None)

        return np.reshape(self.side_by_side(of_column, columns), (len(columns), sum(t.width for t in self.terms)))

    def gram(self, columns: Array, weights: Array) -> Array:
        """V'WV."""
        return np.asarray(self.over_runs(lambda run: cross_product(columns[:, run], weights[run])))

    def solver(self, weights: Array | None, direct: bool = False) -> LevelSolver:
        """That of the effects under these weights."""
        return LevelSolver(LevelEquations(CrossTabs.of(self.terms, weights)), self.rounding, direct)

    def raw_lengths(self, weights: Array) -> Array:
        """The lengths that rounding in the columns is relative to."""
        squares = self.over_runs(lambda run: np.square(self.x[:, run]) @ weights[run])
        return self.uncentred(np.sqrt(squares), float(weights.sum()))

    def transformed(self, columns: Array, weights: Array, solver: LevelSolver, raw: Array) -> Within:
        """The within transformation of `columns` under `weights`, to full accuracy."""

        def products(values: Array) -> tuple[Array, Array]:
            return self.gram(values, weights), self.sums(values, weights)

        return within(solver, products(columns), lambda a: products(less_effects(self.terms, columns, a)), raw)

    def factor(self, columns: Array, weights: Array, found: Within) -> Cholesky:
        """The Cholesky factor of columns that have been transformed as `found` says."""
        block = Block(DenseMatrix(columns), self.y, self.y, range(len(self.y)), weights)
        return factor_within(HeldRows([block]), found.gram, found.sizes)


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
        self.effects, self.linear = _start(problem)
        self.column_effects = np.zeros((len(problem.x), len(self.effects)))
        self.deviance = math.nan
        self.scores, self.information = np.empty(len(problem.y)), np.empty(len(problem.y))
        self._is_direct, self._previous = False, 1.0
        self._growth = 1.0
        """The cancellation among the transformed columns."""
        self._staleness = 1.0
        """About how far they are from orthogonal to the effects, as a share of their lengths."""

    def try_start(self, coef: Array, effects: Array) -> None:
        """Start from these values instead, if their deviance is lower."""
        problem = self.problem
        linear = (
            coef @ problem.x + level_values(problem.terms, effects) + (0 if problem.offset is None else problem.offset)
        )
        if self.evaluate(linear, False) < self.evaluate(self.linear, False):
            self.coef, self.effects, self.linear = coef, effects, linear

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
            step = self._step()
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

    def _step(self) -> Step:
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


def _start(problem: Problem) -> tuple[Array, Array]:
    """Effects, and their linear predictor: the mean response, and under a log link each level's own mean.

    The latter is iterative proportional fitting, whose sweeps cost far less than Newton's steps.
    """
    family, y, weights = problem.family, problem.y, problem.weights
    effects = [np.zeros(term.width) for term in problem.terms]
    offset = np.zeros(len(y)) if problem.offset is None else problem.offset
    level = float(family.link.forward(np.average(y, weights=weights)))
    if family.link_name == "log":
        level -= offset.max() if family.kind == "binomial" else offset.mean()
    elif problem.is_unitless:
        level -= offset.mean()
    effects[0][: problem.terms[0].size] = level
    if family.link_name == "log" and family.kind != "binomial":
        means = np.exp(np.clip(offset + level, -700, 700)) * (1.0 if weights is None else weights)
        totals = problem.side_by_side(lambda term: term.cross([y], weights)[0, : term.size], problem.terms)
        for term, own, total in list(zip(problem.terms, effects, totals, strict=True)) * _SCALING_SWEEPS:
            ratios = np.where(total > 0, total / term.sums(means), 1.0)
            own[: term.size] += np.log(ratios)
            means *= ratios.take(term.codes, mode="clip")
    joined = np.concatenate(effects)
    return joined, level_values(problem.terms, joined) + offset
