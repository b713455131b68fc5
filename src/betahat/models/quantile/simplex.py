"""Simplex steps to an exact minimiser of the check loss, after Barrodale and Roberts (1973)."""

from __future__ import annotations

import numpy as np

from betahat.arrays import Array, row_norms
from betahat.errors import ConvergenceError
from betahat.linalg.triangular import invert_upper, qr
from betahat.models.quantile.program import Program

_OPTIMAL = 1e-10
"""An edge along which the loss falls by less than this share of its row's weight is level."""
_NO_MOVE = 1e-11
"""A row that moves by less than this share of the largest move stays put, so it cannot be a pivot."""
_PREFERENCE = 1e-4
"""The length that pivoting sees in the farthest candidate for the first basis, where the nearest has 1."""
_TINY = 1e-300

# Speed thresholds.
_NEAREST = 256  # rows that a line search sorts at first
_CANDIDATES = 2  # rows for each column among which the first basis is chosen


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
            leaving, gain = step, abs(descents[step])
        else:
            gains = np.abs(descents - middles) - leeways
            leaving = int((gains / np.sqrt(np.vecdot(edges, edges.dot(metric)))).argmax())
            if (gain := gains[leaving]) <= 0:
                return point, basis
        edge, ahead = edges[leaving], 1 if descents[leaving] > 0 else -1
        moves = program.times(edge)
        entering = _crossing(moves, ahead, residuals, weights, gain)
        if entering is None and (entering := _crossing(moves, ahead := -ahead, residuals, weights, gain)) is None:
            break
        pivot, weight = moves[entering], weights[entering]
        distance = residuals[entering] / pivot
        point += distance * edge
        residuals -= distance * moves
        if step >= rank:
            left = basis[leaving]
            residuals[left], free_weights[left] = -ahead * max(ahead * distance, _TINY), weights[left]
            slopes_above[left] = weights[left] * tau
        residuals[entering], free_weights[entering], slopes_above[entering] = np.inf, 0, 0
        edge = edge / pivot
        edges -= np.outer(edges.dot(program.row(entering)), edge)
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
    place = costs.cumsum().searchsorted(gain)
    if place == len(order) or not lateness[order[place]] < 0:
        place = np.count_nonzero(lateness[order] < 0) - 1
    if place < 0:
        return None
    row, least = int(order[place]), _NO_MOVE * sizes.max()
    return row if sizes[row] > least else _crossing(moves * (sizes > least), sign, residuals, weights, gain)
