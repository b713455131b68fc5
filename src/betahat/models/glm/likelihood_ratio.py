"""Refit a generalised linear model under constraints: the analysis of deviance, and profile intervals."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from betahat.arrays import Array
from betahat.design.design import Design
from betahat.errors import ConvergenceError
from betahat.inference.covariance import Covariance
from betahat.inference.estimates import Estimates
from betahat.inference.hypothesis import Hypothesis
from betahat.inference.means.averaging import Margins
from betahat.inference.terms import term_tests
from betahat.linalg.bordered import to_dense
from betahat.linalg.search import root_beyond
from betahat.linalg.subspace import Subspace
from betahat.linalg.triangular import orthonormal_basis, solve_definite
from betahat.models.glm.estimation import factor_of_trials
from betahat.models.glm.likelihood import Likelihood, Maximum, Outcome
from betahat.models.glm.search import find_maximum

_OUT_OF_RANGE = 1e3
"""The excess where no fit keeps the means in their range: far outside any interval."""
_REFIT_PRECISION = 1e-14
"""The share of the deviance that a refit may leave ungained. Only its deviance is used, not its estimates."""
_UNRESOLVED_RISE = 1e-8
"""A difference of deviances below this share of their size may be left by the iterations, or by rounding."""
_UNRESOLVED_UNDER_SEPARATION = 1e-5
"""What the steps towards an infinite estimate may leave ungained, per unit of a row's weight."""
_LIMIT_PRECISION = 1e-8
"""That of a profile limit, as a share of the usual interval's width."""


def deviance_rise(constrained: float, free: float, slack: float = 0.0) -> float:
    """The deviance that a constraint costs. A negative cost, beyond rounding and `slack`, exposes a false maximum."""
    if free - constrained > _UNRESOLVED_RISE * abs(free) + slack:
        raise ConvergenceError(
            f"A model within this one has the lower deviance ({constrained:.6g} against {free:.6g}), so the larger fit "
            "is only at a local maximum of its likelihood. Use the family's default link, or fewer terms."
        )
    return max(constrained - free, 0.0)


def deviance_slack(outcome: Outcome, row_weight: float, null_deviance: float) -> float:
    """How far a deviance may be above its minimum without any fault, even where that minimum is 0."""
    of_separation = _UNRESOLVED_UNDER_SEPARATION * row_weight if outcome.family.can_separate else 0.0
    return of_separation + _REFIT_PRECISION * float(np.nan_to_num(null_deviance))


class Profiler:
    """Refits a model with some functions of its coefficients held fixed."""

    def __init__(
        self, design: Design, outcome: Outcome, weight: float, firth: bool, coef: Array, deviance: float, slack: float
    ) -> None:
        schema, is_grouped = design.schema, len(design.plan.responses) == 2
        self.plain = factor_of_trials(design, design, outcome) if is_grouped else design.factorise()
        self.layout, subspace = schema.layout, Subspace.of(self.plain)
        self.geometry = Estimates.of(schema.names, schema.basis, self.plain, coef, Covariance(1, 1))
        fitted = Likelihood(design.for_iteration(), outcome, subspace, weight, firth)
        self.likelihood, self.slack = replace(fitted, outcome=replace(outcome, separation=None, edge=0.0)), slack
        self.axes = subspace.locate(self.plain, self.plain.root)
        """The orthonormal coordinates, in the likelihood's."""
        self.best = None if outcome.separation else fitted.evaluate(subspace.locate(self.plain, coef), observed=False)
        self.lowest = self.best.objective if self.best else deviance

    def _constrained(self, anchor: Array, fixed: Array, near: Array | None = None) -> Maximum:
        """The maximum among points that agree with `anchor` along the orthonormal directions `fixed`."""
        free = self.axes @ orthonormal_basis(fixed)[1]

        def starts() -> Iterator[Array]:
            if self.best is not None:
                hessian, target = self.best.hessian, self.best.point if near is None else near
                yield anchor + free @ solve_definite(free.T @ hessian @ free, free.T @ hessian @ (target - anchor))[0]
            yield self.likelihood.first_step(anchor, free)

        return find_maximum(self.likelihood, starts(), free, precision=_REFIT_PRECISION)

    def term_deviances(self, type: int, margins: Callable[[], Margins]) -> tuple[list[int], list[float]]:
        """Each term's degrees of freedom, and the rise in deviance when it is left out, for this `type` of ANOVA."""
        known: dict[int, tuple[Hypothesis, float]] = {}

        def objective(hypothesis: Hypothesis) -> float:
            if hypothesis.df and id(hypothesis) not in known:
                found = self._constrained(np.zeros(len(self.axes)), hypothesis.directions)
                known[id(hypothesis)] = hypothesis, found.objective
            return known[id(hypothesis)][1] if hypothesis.df else self.lowest

        dfs, changes = [], []
        for term in term_tests(self.layout, self.geometry, type, margins, self.plain):
            dfs.append(term.without.df - term.given.df)
            changes.append(
                deviance_rise(objective(term.without), objective(term.given), self.slack) if dfs[-1] else math.nan
            )
        return dfs, changes

    def intervals(self, coef: Array, limits: dict[int, float], drop: float) -> tuple[Array, Array]:
        """Where each coefficient's profile has risen by `drop`."""
        ends = np.full((2, len(coef)), np.nan)
        for column, loadings in enumerate(to_dense(self.geometry.user.root)):
            if column in limits or (math.isfinite(coef[column]) and drop > 0):
                ends[:, column] = [self._end(loadings, coef[column], side, drop) for side in (-1, 1)]
        return ends[0], ends[1]

    def _end(self, loadings: Array, estimate: float, side: int, drop: float) -> float:
        if math.isnan(estimate) or estimate == side * math.inf:
            return side * math.inf
        norm = float(np.hypot.reduce(loadings))
        along, near = self.axes @ (loadings / norm) / norm, None

        def excess(value: float) -> float:
            """The root of the deviance's rise is nearly linear, so few refits find where it crosses."""
            nonlocal near
            if value == estimate:
                return -math.sqrt(drop)
            try:
                found = self._constrained(value * along, loadings[:, None], near)
            except ConvergenceError:
                return _OUT_OF_RANGE
            near = found.point
            return math.sqrt(deviance_rise(found.objective, self.lowest, self.slack)) - math.sqrt(drop)

        if math.isfinite(estimate):
            step = 1.1 * math.sqrt(drop * self._unit_dispersion(loadings))
            found = root_beyond(excess, estimate, side * step, estimate + side * 1e4 * step, _LIMIT_PRECISION * step)
        else:
            # The estimate is infinite: walk from 0, outwards if 0 is inside the interval, and else towards it.
            sign = 1 if excess(0) < 0 else -1
            step = sign * side * norm * math.sqrt(self.likelihood.weight / self.likelihood.rows.count)
            found = root_beyond(lambda value: sign * excess(value), 0, step, 1e9 * step, _LIMIT_PRECISION / 10 * norm)
        return side * math.inf if found is None else found

    def _unit_dispersion(self, loadings: Array) -> float:
        """A coefficient's variance at dispersion 1, or a guess at it where the information is singular."""
        if self.best is None:
            return float(loadings @ loadings)
        function = np.linalg.solve(self.axes.T, loadings)
        return float(function @ solve_definite(self.best.hessian, function)[0])
