"""The exact minimiser of the check loss.

An interior-point method comes close, on the rows near the fit where there are many (Portnoy and Koenker, 1997), and
simplex steps finish on a vertex whose optimality is verified. A tiny jitter of the response rules out cycling on ties.
With a factor of very many levels the interior-point method goes all the way, and duality verifies its answer.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from betahat.arrays import Array, places_in
from betahat.errors import ConvergenceError
from betahat.linalg.bordered import to_dense
from betahat.linalg.cholesky import Cholesky
from betahat.linalg.matrices import DenseMatrix, Matrix, QuadraticForm
from betahat.linalg.subspace import Subspace
from betahat.linalg.triangular import solve_definite
from betahat.models.quantile.interior_point import interior_point
from betahat.models.quantile.program import Program
from betahat.models.quantile.simplex import simplex
from betahat.runtime.memory import require_memory
from betahat.runtime.threads import in_threads

_JITTERS = (1e-9, 1e-12, 1e-15)
"""The shares of each response by which ties are broken. The next is tried if one changes the minimiser."""
_ROUNDING = 2e-14
"""A residual below this share of its response is 0."""
_PROVEN = 1e-9
"""Without a vertex, the dual solution has to prove the loss minimal to this share."""

# Speed thresholds.
_SIMPLEX_WORK = 60_000  # rows times columns up to which simplex steps alone are faster
_SIMPLEX_COLUMNS = 30
_VERTEX_COLUMNS = 500  # beyond which a large factor makes the simplex method's dense basis too dear
_RUN_ROWS = 16_000  # whose products stay in cache
_NARROWING = 8  # the factor by which Newton's steps thin the rows near the fit
_WORTH_NARROWING = 8000  # rows
_BAND_ROWS = 2000  # in a band, that are enough to find its limits
_GLANCE = 5000  # rows that show whether many are repeated


def _draws(count: int) -> Array:
    return np.random.default_rng(0).random(count) - 0.5


def _vertex(program: Program, tau: float, start: Array | None) -> tuple[Array, Array]:
    """The optimal vertex and the rows that it passes through."""
    if start is None:
        start = program.root.dot(program.cross(program.weights * program.y).dot(program.root))
    if is_close := len(program.y) * len(start) > _SIMPLEX_WORK or len(start) > _SIMPLEX_COLUMNS:
        start = interior_point(program, tau, start)[0]
    return simplex(program, tau, start, is_close)


def _without_vertex(program: Program, tau: float) -> tuple[Array, Array]:
    """The interior-point solution and its residuals. It takes only the sparse products of a large factor."""
    weights, y = program.weights, program.y
    start = solve_definite(program.gram(weights), program.cross(weights * y))[0]
    point, above = interior_point(program, tau, start, persist=True)
    residuals, slopes = y - program.times(point), above - (1 - tau) * weights
    loss, imbalance = float(weights @ (residuals * (tau - (residuals < 0)))), program.cross(slopes)
    # The loss exceeds its minimum by the duality gap, and by what the dual's error could gain over a typical step.
    excess = loss - slopes @ residuals + np.abs(imbalance).sum() * np.abs(residuals).mean()
    if not excess <= _PROVEN * loss + _ROUNDING * float(weights @ np.abs(y)):
        raise ConvergenceError("The quantile fit did not reach its minimum. Pool rare levels, or extreme weights.")
    return point, np.where(np.abs(residuals) > _PROVEN * np.abs(residuals).mean(), residuals, 0.0)


def _without_repeats(program: Program) -> tuple[Program, Array | slice]:
    """Counts by factors repeat a few rows, and such ties are slow to sort out. Also gives each row's new place."""
    y, some = program.y, slice(None, None, 1 + len(program.y) // _GLANCE)
    if len(y) * program.subspace.size <= _SIMPLEX_WORK or 2 * len(np.unique(y[some])) > len(y[some]):
        return program, slice(None)
    probe, check = program.root.dot(_draws(2 * program.root.shape[1]).reshape(-1, 2)).T
    if 2 * len(np.unique(program.take(some).times(probe))) > len(y[some]):
        return program, slice(None)
    marks, checks = program.times(probe), program.times(check)
    keys, places = np.unique(marks + y * (np.abs(marks).max() / (np.abs(y).max() or 1) / math.pi), return_inverse=True)
    rows = places_in(places, len(keys))
    if (y[rows][places] != y).any() or np.abs(checks[rows][places] - checks).max() > _ROUNDING * np.abs(checks).max():
        return program, slice(None)
    return replace(
        program.take(rows), weights=np.bincount(places, program.weights), known_metric=program.metric
    ), places


class QuantileSolver:
    """Solves one design for any τ. `factor` is its Cholesky factor under the weights."""

    def __init__(self, x: Matrix, factor: Cholesky, y: Array, weights: Array | None) -> None:
        subspace = Subspace.of(factor)
        self.x = subspace.matrix(x)
        given = Program(self.x, subspace, y, np.ones(len(y)) if weights is None else weights)
        self._finds_vertex = not factor.is_blocked or subspace.size <= _VERTEX_COLUMNS
        if self._finds_vertex:
            require_memory(10 * subspace.size**2, f"A quantile fit of {subspace.size:,} columns")
            triangle = (
                np.eye(factor.rank) if subspace.rotation is not None else subspace.cross(to_dense(factor.triangle).T).T
            )
            given = replace(given, known_metric=triangle.T @ triangle)
        self._exact, self._places = _without_repeats(given) if self._finds_vertex else (given, slice(None))
        count = len(self._exact.y)
        self._sample_size = int(3 * math.sqrt(subspace.size) * count ** (2 / 3) / 4) + 30 * subspace.size

    @cached_property
    def _jitter(self) -> tuple[Array, Array]:
        """A random change of each response by up to its own size, and the residual that is only rounding."""
        sizes = np.abs(self._exact.y)
        some = np.sort(sizes[:: max(1, len(sizes) // 1000)])
        sizes += some[(3 * len(some)) // 4] or sizes.max() or 1.0
        return sizes * _draws(len(sizes)), _ROUNDING * sizes

    def solve(self, tau: float, start: Array | None = None) -> tuple[Array, Array]:
        """The minimiser and its residuals. Call with floating-point warnings off."""
        if not self._finds_vertex:
            return _without_vertex(self._exact, tau)
        exact, (jitter, rounding) = self._exact, self._jitter
        find_vertex = self._with_few_rows if 0 < 3 * self._sample_size < len(exact.y) else _vertex
        for size in _JITTERS:
            program = replace(exact, y=exact.y + size * jitter)
            start, basis = find_vertex(program, tau, start)
            fitted = exact.times(start)
            through = exact.subspace.cross(exact.x.take(basis).dense()).T.dot(exact.root)
            point = start + exact.root.dot(np.linalg.solve(through, exact.y[basis] - fitted[basis]))
            residuals = exact.y - exact.times(point)
            residuals[np.abs(residuals) <= rounding] = residuals[basis] = 0
            # The jittered problem's proof of optimality carries over unless the jitter moved a row across the fit.
            if not np.count_nonzero(residuals * (program.y - fitted) < 0):
                break
        return point, residuals[self._places]

    @cached_property
    def _reach(self) -> Array:
        """How far each row's fitted value moves when the coefficients move by one standard error."""
        x, form = self._exact.x, QuadraticForm(self._exact.subspace.spread(self._exact.root))
        runs = [slice(start, start + _RUN_ROWS) for start in range(0, x.size, _RUN_ROWS)]
        squares: Array = np.concatenate(in_threads(lambda run: x.take(run).quadratic(form), runs))
        return np.sqrt(np.maximum(squares, 1e-300, out=squares), out=squares)

    def _with_few_rows(self, program: Program, tau: float, start: Array | None) -> tuple[Array, Array]:
        """Guess from a sample which rows lie surely above or below the fit, and let each lot stand as one row."""
        rng, size, count = np.random.default_rng(1), self._sample_size, len(program.y)
        influence = program.weights * self._reach
        influence *= 1 + self._reach / self._reach.mean()
        while 2 * size < count:
            chances = np.minimum(influence * (size / influence.sum()), 1)
            drawn = np.flatnonzero(rng.random(count) < chances)
            sample = replace(program.take(drawn), weights=program.weights[drawn] / chances[drawn])
            start, _ = _vertex(sample, tau, start)
            distances = program.y - program.times(start)
            distances /= self._reach
            width = min(int(count * 4.5 * math.sqrt(tau * (1 - tau) * len(start) / size)) + 10 * len(start), count // 3)
            shares = (np.count_nonzero(distances < 0) + np.array([-width, width])) / count
            low, high = np.quantile(distances[:: 1 + width // _BAND_ROWS], shares.clip(0, 1))
            sides = (distances > high).view(np.int8) - (distances < low).view(np.int8)
            if width > _WORTH_NARROWING / 2 + 100 * len(start):
                start = self._narrow(program, tau, start, sides, high - low)
            for _ in range(4):
                near = np.flatnonzero(sides == 0)
                start, basis = _vertex(_with_lots(program, near, sides), tau, start)
                wrong = np.flatnonzero((program.y - program.times(start)) * sides < 0)
                if not len(wrong) and (basis < len(near)).all() and len(basis) == program.root.shape[1]:
                    return start, near[basis]
                if not 0 < len(wrong) < len(near) // 2:
                    break
                sides[wrong] = 0
            size *= 2
        return _vertex(program, tau, start)

    def _narrow(self, program: Program, tau: float, start: Array, sides: Array, span: float) -> Array:
        """Improve on `start` by Newton's method, and if that settles, give a side to most rows that have none yet.

        Those rows lie in a band of this `span` around the fit, so they give a kernel estimate of the loss's Hessian.
        """
        near = np.flatnonzero(sides == 0)
        band, reach = program.take(near), self._reach[near]
        hessian, outside = (
            band.gram(band.weights / (reach * span)),
            program.cross(program.weights * (tau - (sides < 0)) * (sides != 0)),
        )
        point, residuals = start, band.y - band.times(start)
        for _ in range(5):
            point = point + solve_definite(hessian, outside + band.cross(band.weights * (tau - (residuals < 0))))[0]
            residuals, before = band.y - band.times(point), residuals
        distances = np.abs(residuals) / reach
        limit = np.quantile(distances, 1 / _NARROWING)
        if not (np.abs(residuals - before) / reach).max() < limit / 2:
            return start
        sides[near] = np.sign(residuals) * (distances > limit)
        return point


def _with_lots(program: Program, near: Array, sides: Array) -> Program:
    """The programme of the `near` rows, and of one summed row for all those on each side."""
    lots = [weights for side in (-1, 1) if (weights := program.weights * (sides == side)).any()]
    totals, middle = np.array([weights.sum() for weights in lots]), program.take(near)
    extra = np.array([program.cross(weights) for weights in lots]).reshape(len(lots), program.subspace.size).T / totals
    y = np.array([weights @ program.y for weights in lots]) / totals
    if isinstance(middle.x, DenseMatrix):
        x = DenseMatrix(np.hstack([middle.x.values, program.subspace.spread(extra)]))
        return Program(x, program.subspace, np.append(middle.y, y), np.append(middle.weights, totals))
    return Program(middle.x, program.subspace, np.append(middle.y, y), np.append(middle.weights, totals), extra)
