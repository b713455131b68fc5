"""The rows of a generalised linear model with absorbed effects, held in memory, and the passes over them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.linalg.absorb.equations import LevelEquations
from betahat.linalg.absorb.solver import LevelSolver
from betahat.linalg.absorb.within import Within, factor_within, less_effects, level_sums, level_values, within
from betahat.linalg.cholesky import Cholesky
from betahat.linalg.crosstab import CrossTabs, LevelColumns
from betahat.linalg.matrices import DenseMatrix
from betahat.linalg.products import cross_product
from betahat.linalg.rows import Block, HeldRows
from betahat.models.glm.families import Family
from betahat.runtime.threads import fold, in_threads

_RUN_ROWS = 2**16  # a speed threshold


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


def starting_values(problem: Problem) -> tuple[Array, Array]:
    """Effects, and their linear predictor: the mean response, and under a log link each level's own mean.

    The latter is a sweep of iterative proportional fitting, which costs far less than a Newton step.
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
        for term, own, total in zip(problem.terms, effects, totals, strict=True):
            ratios = np.where(total > 0, total / term.sums(means), 1.0)
            own[: term.size] += np.log(ratios)
            means *= ratios.take(term.codes, mode="clip")
    joined = np.concatenate(effects)
    return joined, level_values(problem.terms, joined) + offset
