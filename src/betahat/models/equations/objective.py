"""A user's losses at a current point, and how they change around it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from betahat.arrays import EPS, Array
from betahat.errors import ConvergenceError
from betahat.linalg.least_squares import length
from betahat.models.equations.differences import LEEWAY, first_steps, nudged, representable, tuned

STEP = 1e-4
"""A parameter's step changes the rows' losses by this share of their spread."""
_CLEAR_OF_ROUNDING = 1e6
"""A second difference is at least this many times the rounding of a loss."""
_MOST_STRETCH = 1e8
_WIDE = 4
_LINE_TRIES = 40
_NUDGE = 1e-8
"""In an exact fit, the losses' size is what this relative change of the parameters does to them."""


@dataclass(frozen=True)
class Curvature:
    """The loss to second order, along the columns of `steps`."""

    steps: Array
    scores: Array
    """Each row's slopes: k x n."""
    hessian: Array
    scales: Array
    """What the Hessian's diagonal would be if no rows cancelled, or a floor where that is mere rounding."""


class Objective:
    """The losses at the current `point`, within bounds. Call with floating-point warnings off."""

    def __init__(self, loss: Callable[[Array], Array], start: Array, low: Array, high: Array) -> None:
        self.loss, self.low, self.high = loss, low, high
        self._bounded = bool(np.isfinite([low, high]).any())
        self.steps, self.jumps, self.iterations = first_steps(start, STEP), False, -1
        self.move(start)

    def move(self, point: Array) -> None:
        """Make `point` the current one, and measure the `size` of the losses there."""
        self.point, self.losses, self.iterations = point, self.loss(point), self.iterations + 1
        self.value = float(self.losses.sum()) / len(self.losses)
        # A constant added to all losses changes their spread little. In an exact fit, their terms' size has to serve.
        spread = root_mean_square(self.losses - self.value) + 0.01 * abs(self.value)
        self.size = max(spread, self._effect_of_nudge(_NUDGE)) or 1.0

    def _effect_of_nudge(self, share: float) -> float:
        effect = root_mean_square(self.change_at(self.within(nudged(self.point, share))))
        return effect if math.isfinite(effect) else 0.0

    def rounding(self) -> float:
        """About how far a row's loss is from exact."""
        return max(EPS * root_mean_square(self.losses), self._effect_of_nudge(4 * EPS) / 4, EPS * self.size / 100)

    def within(self, point: Array) -> Array:
        """The nearest point inside the bounds."""
        return np.minimum(np.maximum(point, self.low), self.high) if self._bounded else point

    def allows(self, point: Array) -> bool:
        """Whether a point lies inside the bounds."""
        return not self._bounded or bool((self.within(point) == point).all())

    def value_at(self, point: Array) -> float:
        """The mean loss; infinite where it is undefined."""
        value = float(self.loss(point).sum()) / len(self.losses)
        return math.inf if math.isnan(value) else value

    def slopes_at(self, point: Array) -> Array:
        """The mean loss's change per step of each parameter, by central differences; 0 where it is undefined."""
        ahead, behind = self.within(point + np.diag(self.steps)), self.within(point - np.diag(self.steps))
        rises = np.array([self.value_at(up) - self.value_at(down) for up, down in zip(ahead, behind, strict=True)])
        return np.asarray(np.nan_to_num(rises * self.steps / (ahead - behind).diagonal(), posinf=0, neginf=0))

    def change_at(self, point: Array) -> Array:
        """Each row's loss there, less its current one."""
        return np.asarray(self.loss(point) - self.losses)

    def scores(self) -> Array:
        """Each row's change per step of each parameter, k x n. The steps are tuned on the way."""
        scores, self.jumps = np.zeros((len(self.point), len(self.losses))), False
        for j, axis in enumerate(np.diag(self.steps)):

            def change(multiple: float, axis: Array = axis) -> tuple[float, tuple[Array, Array, Array]]:
                step = axis if multiple == 1 else multiple * axis
                ahead, behind = self.within(self.point + step), self.within(self.point - step)
                up, down = self.change_at(ahead), self.change_at(behind)
                sizes = root_mean_square(up), root_mean_square(down)
                moved = math.nan if math.isnan(sum(sizes)) else max(sizes)
                return moved / self.size, (ahead, behind, up - down)

            moved, (ahead, behind, difference) = tuned(change, STEP)
            self.jumps |= moved > LEEWAY * STEP
            if moved:
                self.steps[j] = max(ahead[j] - self.point[j], self.point[j] - behind[j])
                scores[j] = difference * (self.steps[j] / (ahead[j] - behind[j]))
        return scores

    def line_search(self, step: Array) -> Array | None:
        """A lower point along `step`, which is shortened or stretched as need be."""
        for attempt in range(_LINE_TRIES):
            if (lower := self.value_at(self.within(self.point + step))) < self.value:
                while not attempt and (further := self.value_at(self.within(self.point + 3 * step))) < lower:
                    step, lower = 3 * step, further
                if not math.isfinite(lower) or np.abs(step).max() > 1e250:
                    raise ConvergenceError(
                        "The loss falls without end, so it has no minimum. Check its sign, or give bounds=."
                    )
                return self.within(self.point + step)
            step = step / 3
        return None

    def curvature(self, directions: Array) -> Curvature | None:
        """Second differences along tuned multiples of `directions`; None at a kink or next to a bound."""
        point, rounding = self.point, self.rounding()
        steps, scores, bends, noises = [], [], [], []
        for direction in directions.T:
            step, up, down = self._bending_step(direction, rounding)
            if not (self.allows(point + _WIDE * step) and self.allows(point - _WIDE * step)):
                return None
            far_up, far_down = self.change_at(point + _WIDE * step), self.change_at(point - _WIDE * step)
            bend, wider = up + down, (far_up + far_down) / _WIDE**2
            noises.append(rounding * (1 + STEP * np.abs(step / self.steps).max()))
            # At a kink the second difference grows as the step shrinks; elsewhere it stays.
            if not _total_size(bend - wider) <= 0.2 * _total_size(wider) + 100 * noises[-1] * len(bend):
                return None
            steps.append(step)
            bends.append(bend)
            scores.append((_WIDE**3 * (up - down) - (far_up - far_down)) / (2 * (_WIDE**3 - _WIDE)))  # Richardson
        hessian = np.diag(np.mean(bends, axis=1))
        for i, j in combinations(range(len(hessian)), 2):
            both = steps[i] + steps[j]
            bend = self.change_at(point + both) + self.change_at(point - both)
            hessian[i, j] = hessian[j, i] = (bend.sum() / len(bend) - hessian[i, i] - hessian[j, j]) / 2
        scales = np.maximum(np.abs(bends).mean(axis=1), 3e3 * np.array(noises))
        return Curvature(np.array(steps).T, np.array(scores), hessian, scales) if np.isfinite(hessian).all() else None

    def _bending_step(self, direction: Array, rounding: float) -> tuple[Array, Array, Array]:
        """A step over which the losses bend little beside their slopes, yet far beyond rounding; and their changes."""
        longest = _MOST_STRETCH / np.abs(direction / self.steps).max()

        def change(multiple: float) -> tuple[float, tuple[Array, Array, Array]]:
            step = representable(self.point, min(multiple, longest) * direction)
            up, down = self.change_at(self.within(self.point + step)), self.change_at(self.within(self.point - step))
            bend, slope = np.float64(_total_size(up + down)), _total_size(up - down)
            size = float(np.fmin(bend / slope, STEP * np.sqrt(bend / (_CLEAR_OF_ROUNDING * rounding * len(up)))))
            return STEP if multiple >= longest and size < STEP else size, (step, up, down)

        return tuned(change, STEP)[1]


def root_mean_square(values: Array) -> float:
    """The root of the mean square, without overflow."""
    return length(values) / math.sqrt(len(values))


def _total_size(values: Array) -> float:
    return float(np.abs(values).sum())
