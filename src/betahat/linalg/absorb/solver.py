"""Solve the levels' equations by whichever method suits them, to a stated accuracy or not at all.

Conjugate gradients take a few steps where the levels mix well. They are given as much time as a direct factorisation
would take, and then the factorisation is made, so no design costs much more than its better method.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import EPS, Array
from betahat.errors import ConvergenceError
from betahat.linalg.absorb.direct import MOST_ENTRIES, DirectSolver
from betahat.linalg.absorb.equations import LevelEquations
from betahat.runtime.threads import in_threads, worker_count

_MOST_STEPS = 30_000
_MOST_REFINEMENTS = 200

# Speed thresholds, in sparse multiplications.
_STEP_OVERHEAD = 30_000
_FIRST_STEPS = 10
_FACTOR_SPEED = 20
_WORTH_THREADS = 200_000


def rounding_of_sums(largest_count: float) -> float:
    """A bound on the relative rounding error in a level's sums, which grows with its rows up to those of a block."""
    return EPS * min(max(largest_count / 4, 512.0), 2.0**16)


class Solution(NamedTuple):
    """For each of k columns v, the a that minimises ‖v - Da‖."""

    effects: Array
    """k x width."""
    explained: Array
    """V'WDA⁻D'WV, k x k. Its error is of second order in that of `effects`."""
    errors: Array
    """About how far each Da is from the exact one."""
    sizes: Array
    """The length of each Da before the terms cancel. Rounding errors are relative to this."""


@dataclass
class _Column:
    """One right-hand side on its way to a solution x, with the residual r = b - Sx."""

    right: Array
    explained: float
    """By the largest term."""
    square: float | None
    solution: Array
    residual: Array
    steps: Iterator[None] | None = None
    error: float = math.inf
    noise: float = 0.0


class LevelSolver:
    """Solves `equations` for any right-hand sides, and keeps a factorisation once it has made one.

    `rounding` is the relative error of the tables. `direct` skips the iteration, where it is known to be slow.
    """

    def __init__(self, equations: LevelEquations, rounding: float, direct: bool = False) -> None:
        self.equations = equations
        self.rounding = rounding
        self._factor: DirectSolver | None = None
        self._impatient = direct

    @property
    def is_direct(self) -> bool:
        """Whether the equations have been factorised."""
        return self._factor is not None

    def solve(
        self,
        sums: Array,
        tolerance: float | Array,
        squares: Array | None = None,
        floors: Array | None = None,
        enough: Array | None = None,
    ) -> Solution:
        """The effects of k columns, from their sums D'Wv as k x width.

        The fitted values' error is at most `tolerance` times the length of the residuals, where the `squares` v'Wv
        are given, and else of the fitted values. It can be more only where rounding in the sums leaves no better.
        `floors` are the lengths that this rounding is relative to, where the sums have cancelled. An error within
        `enough` is accepted in any case.
        """
        equations, tolerances = self.equations, np.broadcast_to(tolerance, len(sums)).tolist()

        def begin(j: int) -> _Column:
            right, explained = equations.eliminate(sums[j])
            square = None if squares is None else float(squares[j])
            column = _Column(right, explained, square, np.zeros(len(right)), right.copy())
            if len(right):
                size = explained + equations.residual_square(right)
                size += 0.0 if floors is None else floors[j] ** 2
                column.noise = self.rounding**2 * size + (8 * EPS) ** 2 * (square or 0.0)
                column.steps = self._conjugate_gradients(column, tolerances[j], 0 if enough is None else enough[j])
            else:
                column.error = 0.0
            return column

        columns = self._each(begin, range(len(sums)))
        self._settle(columns)
        effects = np.empty(sums.shape)

        def finish(j: int) -> None:
            effects[j] = equations.back_substitute(sums[j], columns[j].solution)

        self._each(finish, range(len(sums)))
        shape = (len(sums), equations.size)
        solutions, residuals = (
            np.reshape([getattr(c, name) for c in columns], shape) for name in ("solution", "residual")
        )
        explained = sums @ effects.T + solutions @ residuals.T
        sizes = np.sqrt([c.explained + equations.diagonal_square(c.solution) for c in columns])
        return Solution(effects, (explained + explained.T) / 2, np.array([c.error for c in columns]), sizes)

    def _each(self, task: Any, items: Any) -> list[Any]:
        is_large = self.equations.product_cost > _WORTH_THREADS
        return in_threads(task, items) if is_large else [task(item) for item in items]

    def _advance(self, columns: list[_Column], steps: float) -> list[_Column]:
        """Iterate on each column for up to so many steps, and give those still open. One failure stops the rest."""

        def run(column: _Column) -> None:
            assert column.steps is not None
            if not any(count >= steps for count, _ in enumerate(column.steps, start=1)):
                column.steps = None

        wave = worker_count() if self.equations.product_cost > _WORTH_THREADS else 1
        for start in range(0, len(columns) if steps >= 1 else 0, wave):
            self._each(run, columns[start : start + wave])
            if any(column.steps is not None for column in columns[start : start + wave]):
                break
        return [column for column in columns if column.steps is not None]

    def _settle(self, columns: list[_Column]) -> None:
        equations, columns = self.equations, [column for column in columns if column.steps is not None]
        step_cost = (equations.product_cost + _STEP_OVERHEAD) * max(len(columns), 1)
        patience = 0.0 if self._impatient or self.is_direct else 1.0
        # Forming a small S costs no more than the first steps would.
        is_small = equations.terms[equations.largest].width * equations.size**2 <= 100 * step_cost
        columns = self._advance(columns, 0 if is_small else patience * _FIRST_STEPS)
        if columns and self._factor is None and equations.schur_cost[1] <= MOST_ENTRIES:
            columns = self._advance(columns, 0 if is_small else patience * equations.schur_cost[0] / step_cost)
            direct = DirectSolver(equations.scaled_schur(dense=is_small), self.rounding) if columns else None
            if direct is not None and direct.ordering.entries <= MOST_ENTRIES:
                columns = self._advance(columns, patience * direct.ordering.operations / _FACTOR_SPEED / step_cost)
                self._factor = direct if columns and direct.factorise() else None
            del direct
        if self._factor is not None:
            self._each(self._refine, columns)
        elif self._advance(columns, _MOST_STEPS):
            raise self._failure()

    def _failure(self) -> ConvergenceError:
        return ConvergenceError(
            "The absorbed effects could not be found to 8 digits: some of their levels are linked too weakly. "
            "Look for weights of very different sizes, or absorb fewer or coarser terms."
        )

    def _noise(self, column: _Column) -> float:
        """The squared residual that rounding in the tables and sums can cause, in the preconditioner's norm."""
        return column.noise + self.rounding**2 * self.equations.diagonal_square(column.solution)

    def _conjugate_gradients(self, column: _Column, tolerance: float, enough: float) -> Iterator[None]:
        """Yields before each step, and ends at convergence.

        The squared error of the fitted values is at most r'r / λ, for the smallest eigenvalue λ that is not 0. The
        search directions' Rayleigh quotients approach it. S is singular, so steps beyond rounding would diverge.
        Where λ is small, the error gathers in the few rows that link the levels, so less of it is tolerated.
        """
        equations, solution, residual = self.equations, column.solution, column.residual
        direction = equations.precondition(residual)
        square = length = float(np.dot(residual, direction))
        explained, stiffness = column.explained, 1.0
        while True:
            column.error = math.sqrt(stiffness * max(square, 0.0))
            scale = explained if column.square is None else column.square - explained
            if column.error**2 <= max(tolerance**2 * scale / stiffness, enough**2) or square <= self._noise(column):
                return
            yield
            product = equations.schur_times(direction)
            curvature = float(np.dot(direction, product))
            if not curvature > 0:
                raise self._failure()
            step, stiffness = square / curvature, max(stiffness, length / curvature)
            solution += step * direction
            residual -= step * product
            explained += step * square
            descent = equations.precondition(residual)
            previous, square = square, float(np.dot(residual, descent))
            direction = descent + square / previous * direction
            length = square + (square / previous) ** 2 * length

    def _refine(self, column: _Column) -> None:
        """Iterative refinement takes out what the factor's ridge has changed."""
        assert self._factor is not None
        equations, root, previous = self.equations, self.equations.root, math.inf
        column.solution, column.residual = np.zeros(equations.size), column.right
        for _ in range(_MOST_REFINEMENTS):
            column.solution += root @ self._factor.solve(root.T @ column.residual)
            column.residual = column.right - equations.schur_times(column.solution)
            square, noise = (
                equations.residual_square(column.residual),
                self._noise(column),
            )
            # Each step leaves the share ridge / λ, so go on well below the bound on rounding while that gains.
            if square <= noise and (square <= 1e-4 * noise or square > 0.8 * previous):
                column.error = math.sqrt(max(square, 0.0))
                return
            previous = square
        raise self._failure()
