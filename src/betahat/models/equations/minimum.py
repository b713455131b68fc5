"""Minimise the mean of a user's losses, for parameters of any scale and losses with or without kinks.

SciPy's SLSQP comes close. Newton's method then proves the minimum smooth and gives its sandwich; where it cannot, the
ellipsoid method finishes, and the result is checked to be no mere stop on an endless flat.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from betahat.arrays import EPS, Array
from betahat.errors import ConvergenceError
from betahat.linalg.least_squares import length
from betahat.linalg.products import cross_product
from betahat.linalg.triangular import symmetric_eigen
from betahat.models.equations.differences import nudged
from betahat.models.equations.objective import STEP, Objective, root_mean_square
from betahat.models.equations.parameters import not_identified

_MOST_ROUNDS = 30
_MOST_NEWTON_STEPS = 40
_MOST_TURNS = 4
_CLOSE = 1e-12
"""A gain below this share of the losses' spread ends a search."""
_FLATTEST_SCORE = 1e-12
"""No direction's scores are taken to have less than this share of the usual variance."""
_FLAT = 1e-3
"""A curvature below this share of what the rows have one by one is none."""
_LAST_STEP = 1e-3
"""A Newton step below this share of the difference steps is the last."""
_PROBE = 1e-3
"""The share of a step over which a slope is taken, so that it seldom spans a kink."""
_ON_BOUND = 1e-4
"""A parameter within this share of its step from a bound is tried on it."""
_NO_EFFECT = 1e-5
"""A long move that changes the losses by this share of what one step should, changes nothing."""


@dataclass(frozen=True)
class Minimum:
    """A local minimum of the mean loss."""

    point: Array
    value: float
    iterations: int
    influence: Array | None = None
    """Each row's part in the estimate's error, k x n; None at a kink or a bound."""


def minimise(objective: Objective, names: Sequence[str]) -> Minimum:
    """The minimum; an error where there is none, or no single one. Call with floating-point warnings off."""
    start = objective.point
    try:
        return _minimise(objective, names)
    except ConvergenceError as failure:
        # A step may have leapt over a pole at 0, as of a shape or a variance, to where the loss means nothing.
        low, high = np.where(start > 0, 0, -np.inf), np.where(start < 0, 0, np.inf)
        within = Objective(objective.loss, start, np.maximum(objective.low, low), np.minimum(objective.high, high))
        with suppress(ConvergenceError):
            if start.any() and (found := _minimise(within, names)).influence is not None:
                return found
        raise failure from None


def _minimise(objective: Objective, names: Sequence[str]) -> Minimum:
    start, settled = objective.point, False
    for _ in range(_MOST_ROUNDS):
        _descend(objective)
        if (influence := _polish(objective, names)) is not None:
            return Minimum(objective.point, objective.value, objective.iterations, influence)
        if settled:
            _check_isolated(objective, start, names)
            return Minimum(objective.point, objective.value, objective.iterations)
        before = objective.value
        _shrink_ellipsoid(objective)
        settled = before - objective.value <= _CLOSE * objective.size
    raise _running_away()


def _descend(objective: Objective) -> None:
    """Runs of SciPy's quasi-Newton method, until one gains next to nothing. The units are chosen anew for each."""
    for _ in range(_MOST_ROUNDS):
        before, size, point = objective.value, objective.size, objective.point
        if (found := objective.line_search(_quasi_newton(objective) - point)) is None:
            return
        objective.move(found)
        if objective.size > size / 10 and before - objective.value < size:
            return


def _quasi_newton(objective: Objective) -> Array:
    """SLSQP, in coordinates where the scores are uncorrelated and of one size. It steps back from undefined losses."""
    from scipy.optimize import LinearConstraint, minimize

    scores, count = np.nan_to_num(objective.scores() / (objective.size * STEP)), len(objective.point)
    origin, value, size, units = objective.point, objective.value, objective.size, objective.steps / STEP
    spreads, turn = symmetric_eigen(cross_product(scores) / scores.shape[1])
    whitening = turn / np.sqrt(np.maximum(spreads, _FLATTEST_SCORE))
    axes, first = units[:, None] * whitening, scores.mean(axis=1) @ whitening

    def loss(move: Array) -> float:
        change = (objective.value_at(objective.within(origin + axes @ move)) - value) / size if move.any() else 0.0
        return min(max(change, -1e100), 1e100)

    def slopes(move: Array) -> Array:
        return (
            objective.slopes_at(objective.within(origin + axes @ move)) / (size * STEP) @ whitening
            if move.any()
            else first
        )

    limits = (np.array([objective.low, objective.high]) - origin) / units
    bounded = np.isfinite(limits).any(axis=0)
    inside = LinearConstraint(whitening[bounded], *limits[:, bounded]) if bounded.any() else ()
    options = {"ftol": _CLOSE, "maxiter": 30 + 5 * count}
    found = minimize(loss, np.zeros(count), jac=slopes, method="SLSQP", constraints=inside, options=options)
    objective.iterations += found.nit
    return objective.within(origin + axes @ np.nan_to_num(found.x))


def _polish(objective: Objective, names: Sequence[str]) -> Array | None:
    """Newton's method. Gives the rows' influence if it ends at a smooth minimum."""
    directions, turns = np.diag(objective.steps), 0
    for _ in range(_MOST_NEWTON_STEPS):
        if (local := objective.curvature(directions)) is None:
            return None
        roots = np.sqrt(local.scales)
        values, axes = symmetric_eigen(local.hessian / (roots[:, None] * roots))
        axes, directions, sizes = axes / roots[:, None], local.steps, np.abs(values)
        if sizes.min() < 0.01 * sizes.max() and turns < _MOST_TURNS:
            # Differences along the principal axes resolve curvature that correlation hides.
            directions, turns = directions @ (axes * np.median(roots) / np.sqrt(np.maximum(sizes, _FLAT**2))), turns + 1
            continue
        slopes = axes.T @ local.scores
        if (flat := sizes <= _FLAT).any():
            if np.abs(slopes[flat]).mean(axis=1).max() > np.median(roots):
                return None  # the rows do change, in straight lines
            raise not_identified(directions @ axes[:, flat] / objective.steps[:, None], names)
        inverse = axes / sizes
        newton = -inverse @ slopes.mean(axis=1)
        if values[0] > 0 and length(newton) < 1:
            objective.move(objective.point + directions @ newton)
            if length(newton) < _LAST_STEP:
                return np.asarray(directions @ inverse @ slopes / -slopes.shape[1])
            continue
        if values[0] < 0:
            newton = newton + math.copysign(100 * roots.min(), -slopes[0].mean()) * axes[:, 0]
        if (found := objective.line_search(directions @ newton)) is None:
            return None
        objective.move(found)
    return None


def _shrink_ellipsoid(objective: Objective) -> None:
    """The ellipsoid method (Shor, 1977), for losses with kinks, at which SciPy's descent methods come to a halt."""
    objective.scores()
    count, low, high, steps = len(objective.point), objective.low, objective.high, objective.steps
    centre, axes, best, lowest = objective.point, np.diag(steps / STEP), objective.point, objective.value
    stretch = count / math.sqrt(count * count - 1) if count > 1 else 0.5
    for _ in range(100 * count * (count + 1)):
        beyond = np.maximum(low - centre, centre - high) / steps
        if beyond.max() > 0:
            worst = int(beyond.argmax())
            cut = axes[worst] * (1 if centre[worst] > high[worst] else -1)
        elif not math.isfinite(here := objective.value_at(centre)):
            cut = np.linalg.lstsq(axes, centre - best)[0]
        else:
            if here < lowest:
                best, lowest = centre, here
            cut = np.array([_rise(objective, centre, here, _PROBE * axis) for axis in axes.T])
            if length(cut) <= EPS / 2 * (objective.size + abs(here)):
                break
        if not 0 < length(cut) < math.inf:
            break
        cut = cut / length(cut)
        along = axes @ cut
        centre = centre - along / (count + 1)
        axes = stretch * axes + (count / (count + 1) - stretch) * np.outer(along, cut)
        objective.iterations += 1
    near = _ON_BOUND * steps
    on_bounds = np.where(best - low < near, low, np.where(high - best < near, high, best))
    objective.move(on_bounds if objective.value_at(on_bounds) <= lowest + _CLOSE * objective.size else best)


def _rise(objective: Objective, point: Array, value: float, step: Array) -> float:
    """The loss's change over `step`, taken backwards where a bound is in the way."""
    if objective.allows(point + step) and math.isfinite(ahead := objective.value_at(point + step)):
        return ahead - value
    return value - objective.value_at(objective.within(point - step))


def _check_isolated(objective: Objective, start: Array, names: Sequence[str]) -> None:
    """Without a Hessian to vouch for the minimum, see that the loss does rise in the directions most in doubt."""
    objective.scores()
    point, steps = objective.point, objective.steps
    reach = np.maximum(1e3 * np.abs(point), 1e8 * steps)
    rays = [*np.diag(reach), *np.diag(-reach)]
    if (travelled := np.abs((point - start) / reach).max()) > 0:
        rays.append((point - start) / travelled)
    level = objective.value + _CLOSE * objective.size
    if any(objective.allows(point + ray) and objective.value_at(point + ray) <= level for ray in rays):
        raise _running_away()
    if objective.jumps:
        raise ConvergenceError(
            "The loss moves in jumps, so no slope leads to its minimum. Smooth it, or search over a grid."
        )
    # Slopes are taken a little way off, clear of the kinks that meet at the minimum.
    aside = objective.within(point + (nudged(steps, 1) - steps))
    there = objective.change_at(aside)
    slopes = np.array([objective.change_at(objective.within(aside + _PROBE * step)) - there for step in np.diag(steps)])
    weakest = np.linalg.svd(np.nan_to_num(slopes.T), full_matrices=False)[2][-1]
    for moved in (point + 100 * steps * weakest, point - 100 * steps * weakest):
        if (
            objective.allows(moved)
            and root_mean_square(objective.change_at(moved)) < _NO_EFFECT * STEP * objective.size
        ):
            raise not_identified(weakest[:, None], names)


def _running_away() -> ConvergenceError:
    return ConvergenceError(
        "The loss does not rise as the parameters grow, so it has no finite minimum (as under separation). "
        "Try other starting values, give bounds=, or add a penalty."
    )
