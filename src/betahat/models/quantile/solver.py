"""The exact minimiser of the check loss.

An interior-point method comes close, on the rows near the fit where there are many (Portnoy and Koenker, 1997), and
simplex steps finish on a vertex whose optimality is verified. A tiny jitter of the response rules out cycling on ties.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.linalg.blas import daxpy, dger
from scipy.linalg.lapack import dgesv

from betahat.arrays import Array, places_in, row_norms
from betahat.errors import ConvergenceError
from betahat.linalg.bordered import Symmetric, to_dense
from betahat.linalg.matrices import DenseMatrix, Matrix, QuadraticForm
from betahat.linalg.subspace import Subspace
from betahat.linalg.triangular import factor_and_inverse, invert_upper, qr, solve_definite

_SIMPLEX_WORK = 60_000  # rows times columns up to which simplex steps alone are faster
_SIMPLEX_COLUMNS = 30
_NEAREST = 256
_GLANCE = 5000
_CANDIDATES = 2
_PREFERENCE = 1e-4
_GAP = 1e-12  # well below the first jitter, so that ties are already sorted out
_OPTIMAL = 1e-10
_NO_MOVE = 1e-11
_TINY = 1e-300
_JITTERS = (1e-9, 1e-12, 1e-15)


def _draws(count: int) -> Array:
    return np.random.default_rng(0).random(count) - 0.5


_FIRST_DRAWS = _draws(2000)  # seeding a generator costs as much as several steps


@dataclass(frozen=True)
class Program:
    """Minimise Σ w ρ(y - z'b). The rows are those of `x`, and then the few dense `extra` ones."""

    x: Matrix
    subspace: Subspace
    y: Array
    weights: Array
    extra: Array | None = None

    def times(self, point: Array) -> Array:
        fitted = self.x.times(self.subspace.spread(point))
        return fitted if self.extra is None else np.append(fitted, point @ self.extra)

    def cross(self, values: Array) -> Array:
        own = self.subspace.cross(self.x.cross(values[: self.x.size]))
        return own if self.extra is None else own + self.extra @ values[self.x.size :]

    def gram(self, weights: Array) -> Symmetric:
        own = self.subspace.gram(self.x.gram(weights[: self.x.size]))
        return own if self.extra is None else to_dense(own) + (self.extra * weights[self.x.size :]) @ self.extra.T

    def row(self, place: int) -> Array:
        if self.extra is not None and place >= self.x.size:
            return self.extra[:, place - self.x.size]
        return self.subspace.cross(self.x.row(place))

    def take(self, rows: Array | slice) -> Program:
        return Program(self.x.take(rows), self.subspace, self.y[rows], self.weights[rows])

    def with_response(self, y: Array) -> Program:
        program = Program(self.x, self.subspace, y, self.weights, self.extra)
        vars(program).update(metric=self.metric, root=self.root)
        return program

    @cached_property
    def metric(self) -> Array:
        return to_dense(self.gram(self.weights))

    @cached_property
    def root(self) -> Array:
        """Directions that are orthonormal under the weights."""
        return to_dense(factor_and_inverse(self.metric, 1e-7 * np.sqrt(self.metric.diagonal()))[2])


def interior_point(program: Program, tau: float, start: Array, tolerance: float) -> Array:
    """Mehrotra's predictor-corrector method on the dual: maximise y'a with Z'a = (1 - τ) Z'w and 0 ≤ a ≤ w."""
    weights, point = program.weights, start
    above, below = (1 - tau) * weights, tau * weights
    residuals = program.y - program.times(point)
    cushion = float(np.median(np.abs(residuals))) or float(np.abs(residuals).mean())
    over = np.maximum(residuals, 0) + cushion
    under = over - residuals
    enough = tolerance * cushion * float(weights[: program.x.size].sum()) * tau * (1 - tau)
    for _ in range(100):
        gap = above @ under + below @ over
        if not gap > enough:
            break
        to_above, to_below = under / above, over / below
        softness = 1 / (to_above + to_below)
        gram, pull = program.gram(softness), over - under
        lift_under, lift_over = -under, -over
        for corrected in (False, True):
            step, definite = solve_definite(gram, program.cross(softness * pull))
            shift = softness * (pull - program.times(step))
            change_under, change_over = lift_under - to_above * shift, lift_over + to_below * shift
            primal = 0.9995 / max(-(shift / above).min(), (shift / below).max(), 0.9995)
            dual = 0.9995 / max(-(change_under / under).min(), -(change_over / over).min(), 0.9995)
            if not corrected:
                reached = (above + primal * shift) @ (under + dual * change_under) + (below - primal * shift) @ (
                    over + dual * change_over
                )
                centre = reached * (reached / gap) ** 2 / (2 * len(weights))
                lift_under = (centre - shift * change_under) / above - under
                lift_over = (centre + shift * change_over) / below - over
                pull = lift_under - lift_over
        if not definite or not math.isfinite(primal + dual + step.sum()):
            break
        shift *= primal
        above, below, point = above + shift, below - shift, point + dual * step
        under, over = under + dual * change_under, over + dual * change_over
    return point


def _through_nearest(program: Program, residuals: Array) -> tuple[Array, Array]:
    """Independent rows that are nearly fitted, and edges: each of the first moves one of these alone, the rest none."""
    edges, sizes = program.root.T, np.abs(residuals[: program.x.size])
    near = sizes.argsort()[: _CANDIDATES * len(edges)]
    rows = program.x.take(near).times(program.subspace.spread(edges.T))
    # Pivoting prefers long columns, and so the rows that lie nearest.
    scales = np.geomspace(1, _PREFERENCE, len(near)) / np.maximum(row_norms(rows.T), _TINY)
    frame, triangle, order = qr(rows * scales, "full", pivoting=True)
    count = int(np.append(np.abs(triangle.diagonal()) > _PREFERENCE / 100, False).argmin())
    edges = frame.T @ edges
    edges[:count] = scales[order[:count], None] * invert_upper(triangle[:count, :count]).dot(edges[:count])
    return near[order[:count]], edges


def simplex(program: Program, tau: float, start: Array, is_close: bool) -> tuple[Array, Array]:
    """The optimal vertex and the rows it passes through. Each step goes down an edge for as long as the loss falls.

    The first steps bring one row each into the basis; where the start `is_close`, most enter at once.
    Call with floating-point warnings off.
    """
    weights, metric, edges, point = program.weights, program.metric, program.root.T.copy(), start.copy()
    rank, residuals = len(edges), program.y - program.times(point)
    # A row that leaves the basis starts to cost: its slope may lie within `leeways` of `middles`.
    basis, middles, leeways = np.zeros(rank, np.intp), np.zeros(rank), np.zeros(rank)
    if not rank:
        return point, basis
    # A row in the basis has no slope, and an infinite residual keeps it out of the line search.
    slopes_above, free_weights = weights * tau, weights.copy()
    entered = 0
    if is_close:
        rows, edges = _through_nearest(program, residuals)
        point += residuals[rows] @ edges[: (entered := len(rows))]
        basis[:entered], residuals = rows, program.y - program.times(point)
        middles[:entered], leeways[:entered] = (0.5 - tau) * weights[rows], (0.5 + _OPTIMAL) * weights[rows]
        residuals[rows], free_weights[rows], slopes_above[rows] = np.inf, 0, 0
    for step in range(entered, 100 * rank + 1000):
        descents = edges.dot(program.cross(slopes_above - free_weights * np.signbit(residuals)))
        if step < rank:
            leaving, gain = step, abs(descents.item(step))
        else:
            gains = np.abs(descents - middles) - leeways
            leaving = int((gains / np.sqrt(np.vecdot(edges, edges.dot(metric)))).argmax())
            if (gain := gains.item(leaving)) <= 0:
                return point, basis
        edge, ahead = edges[leaving], 1 if descents.item(leaving) > 0 else -1
        moves = program.times(edge)
        entering = _crossing(moves, ahead, residuals, weights, gain)
        if entering is None and (entering := _crossing(moves, ahead := -ahead, residuals, weights, gain)) is None:
            break
        pivot, weight = moves.item(entering), weights.item(entering)
        distance = residuals.item(entering) / pivot
        point, residuals = daxpy(edge, point, rank, distance), daxpy(moves, residuals, len(moves), -distance)
        if step >= rank:
            left = basis.item(leaving)
            residuals[left], free_weights[left] = -ahead * max(ahead * distance, _TINY), weights.item(left)
            slopes_above[left] = weights.item(left) * tau
        residuals[entering], free_weights[entering], slopes_above[entering] = np.inf, 0, 0
        edge = edge / pivot
        edges = dger(-1.0, edge, edges.dot(program.row(entering)), 1, 1, edges.T, 1, 1, 1).T
        edges[leaving], basis[leaving] = edge, entering
        middles[leaving], leeways[leaving] = (0.5 - tau) * weight, (0.5 + _OPTIMAL) * weight
    raise ConvergenceError(
        "The quantile fit did not reach its minimum. Remove nearly collinear terms, or extreme weights."
    )


def _crossing(moves: Array, sign: int, residuals: Array, weights: Array, gain: float) -> int | None:
    """The row at which the loss stops falling, as the rows passed use up the `gain`; None if no row lies ahead."""
    sizes, lateness = np.abs(moves), (-moves if sign > 0 else moves) / residuals  # -1 / distance
    if len(moves) > 4 * _NEAREST:
        nearest = lateness.argpartition(_NEAREST)[:_NEAREST]
        order = nearest[lateness[nearest].argsort()]
        if lateness[order[-1]] < 0 and sizes[order] @ weights[order] < gain:
            ahead = np.flatnonzero(lateness < 0)
            order = ahead[lateness[ahead].argsort()]
        costs = sizes[order] * weights[order]
    else:
        order = lateness.argsort()
        costs = (sizes * weights).take(order)
    place = np.add.accumulate(costs).searchsorted(gain)
    if place == len(order) or not lateness.item(order.item(place)) < 0:
        place = np.count_nonzero(lateness[order] < 0) - 1
    if place < 0:
        return None
    row, least = order.item(place), _NO_MOVE * sizes.item(sizes.argmax())
    return row if sizes.item(row) > least else _crossing(moves * (sizes > least), sign, residuals, weights, gain)


def _vertex(program: Program, tau: float, start: Array | None) -> tuple[Array, Array]:
    if start is None:
        start = program.root.dot(program.cross(program.weights * program.y).dot(program.root))
    if is_close := len(program.y) * len(start) > _SIMPLEX_WORK or len(start) > _SIMPLEX_COLUMNS:
        start = interior_point(program, tau, start, _GAP)
    return simplex(program, tau, start, is_close)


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
    if (y[rows][places] != y).any() or np.abs(checks[rows][places] - checks).max() > 1e-14 * np.abs(checks).max():
        return program, slice(None)
    return replace(program.take(rows), weights=np.bincount(places, program.weights)), places


class QuantileSolver:
    """Solves one design for any τ."""

    def __init__(self, x: Matrix, subspace: Subspace, y: Array, weights: Array | None) -> None:
        self.x = subspace.matrix(x)
        given = Program(self.x, subspace, y, np.ones(len(y)) if weights is None else weights)
        self._exact, self._places = _without_repeats(given)
        count = len(self._exact.y)
        self._sample_size = int(3 * math.sqrt(subspace.size) * count ** (2 / 3) / 4) + 30 * subspace.size

    @cached_property
    def _jitter(self) -> tuple[Array, Array]:
        """A random change of each response by up to its own size, and the residual that is only rounding."""
        sizes = np.abs(self._exact.y)
        some = np.sort(sizes[:: max(1, len(sizes) // 1000)])
        sizes += some[(3 * len(some)) // 4] or sizes.max() or 1.0
        draws = _FIRST_DRAWS[: len(sizes)] if len(sizes) <= len(_FIRST_DRAWS) else _draws(len(sizes))
        return sizes * draws, 2e-14 * sizes

    def solve(self, tau: float, start: Array | None = None) -> tuple[Array, Array]:
        """The minimiser and its residuals. Call with floating-point warnings off."""
        exact, (jitter, rounding) = self._exact, self._jitter
        find_vertex = self._with_few_rows if 0 < 3 * self._sample_size < len(exact.y) else _vertex
        for size in _JITTERS:
            program = exact.with_response(exact.y + size * jitter)
            start, basis = find_vertex(program, tau, start)
            fitted = exact.times(start)
            through = exact.subspace.cross(exact.x.take(basis).dense()).T.dot(exact.root)
            point = start + exact.root.dot(dgesv(through, exact.y[basis] - fitted[basis])[2]) if len(basis) else start
            residuals = exact.y - exact.times(point)
            residuals[np.abs(residuals) <= rounding] = residuals[basis] = 0
            # The jittered problem's proof of optimality carries over unless the jitter moved a row across the fit.
            if not np.count_nonzero(residuals * (program.y - fitted) < 0):
                break
        return point, residuals[self._places]

    @cached_property
    def _reach(self) -> Array:
        """How far each row's fitted value moves when the coefficients move by one standard error."""
        exact = self._exact
        return np.sqrt(np.maximum(exact.x.quadratic(QuadraticForm(exact.subspace.spread(exact.root))), 1e-300))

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
            distances = (program.y - program.times(start)) / self._reach
            width = min(int(count * 4.5 * math.sqrt(tau * (1 - tau) * len(start) / size)) + 10 * len(start), count // 3)
            middle = int(np.count_nonzero(distances < 0))
            ranks = [max(middle - width, 0), min(middle + width, count - 1)]
            low, high = np.partition(distances, ranks)[ranks]
            sides = (distances > high).view(np.int8) - (distances < low).view(np.int8)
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


def _with_lots(program: Program, near: Array, sides: Array) -> Program:
    lots = [weights for side in (-1, 1) if (weights := program.weights * (sides == side)).any()]
    totals, middle = np.array([weights.sum() for weights in lots]), program.take(near)
    extra = np.array([program.cross(weights) for weights in lots]).reshape(len(lots), program.subspace.size).T / totals
    y = np.array([weights @ program.y for weights in lots]) / totals
    if isinstance(middle.x, DenseMatrix):
        x = DenseMatrix(np.hstack([middle.x.values, program.subspace.spread(extra)]))
        return Program(x, program.subspace, np.append(middle.y, y), np.append(middle.weights, totals))
    return Program(middle.x, program.subspace, np.append(middle.y, y), np.append(middle.weights, totals), extra)
