"""Minimise the mean of a user's losses, for parameters of any scale and losses with or without kinks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from betahat.arrays import Array
from betahat.errors import ConvergenceError
from betahat.linalg.least_squares import length
from betahat.linalg.products import cross_product
from betahat.solvers.damped import not_identified
from betahat.solvers.differences import first_steps, representable, tuned

_STEP = 1e-4


@dataclass(frozen=True)
class Minimum:
    point: Array
    value: float
    iterations: int
    scores: Array | None = None
    """k x n, along some steps; None at a kink or a bound."""
    inverse: Array | None = None
    """What takes the mean of these scores to a change in the parameters."""
    at_bounds: tuple[int, ...] = ()


class Objective:
    def __init__(
        self, loss: Callable[[Array], Array], start: Array, low: Array, high: Array, names: Sequence[str]
    ) -> None:
        self.loss, self.low, self.high, self.names = loss, low, high, names
        self.point, self.losses, self.iterations = start, loss(start), 0
        self.steps = np.diagonal(first_steps(start, _STEP)).copy()
        self.least_size = 1e-10 * self._size(0)

    def _size(self, least: float) -> float:
        """The losses' spread, which a constant added to them all changes little."""
        losses = self.losses
        return max(length(losses - losses.mean()) / len(losses) ** 0.5 + 0.01 * abs(losses.mean()), least) or 1.0

    def _within(self, point: Array) -> Array:
        return np.clip(point, self.low, self.high)

    def _value(self, point: Array) -> float:
        value = float(self.loss(point).mean())
        return value if not math.isnan(value) else math.inf

    def _pair(self, step: Array, limit: float = math.inf) -> tuple[Array, Array, Array, Array]:
        """Points on either side along a tuned multiple of `step`, and the losses' changes there."""
        size = self._size(self.least_size) * len(self.losses) ** 0.5

        def change(multiple: float) -> tuple[float, tuple[Array, Array, Array, Array]]:
            taken = representable(self.point, min(multiple, limit) * step)
            ahead, behind = self._within(self.point + taken), self._within(self.point - taken)
            up, down = self.loss(ahead) - self.losses, self.loss(behind) - self.losses
            moved = float(np.maximum(length(up), length(down))) / size
            return _STEP if multiple >= limit and moved < _STEP else moved, (ahead, behind, up, down)

        return tuned(change, _STEP)[2]

    def _scores(self) -> Array:
        """Each row's slope along each parameter, per step; the steps are tuned on the way."""
        scores = np.zeros((len(self.point), len(self.losses)))
        for j, axis in enumerate(np.diag(self.steps)):
            ahead, behind, up, down = self._pair(axis)
            if ahead[j] > behind[j] and np.isfinite(up - down).all():
                self.steps[j] = max(ahead[j] - self.point[j], self.point[j] - behind[j])
                scores[j] = (up - down) * (self.steps[j] / (ahead[j] - behind[j]))
        return scores

    def _blocked(self, gradient: Array) -> Array:
        return np.asarray(((self.point <= self.low) & (gradient >= 0)) | ((self.point >= self.high) & (gradient <= 0)))

    def _move(self, point: Array) -> None:
        self.point, self.losses, self.iterations = point, self.loss(point), self.iterations + 1

    def descend(self) -> None:
        """BFGS, started from the scores' own cross-products, which carry the parameters' scales and correlations."""
        hessian, last, slow = None, None, 0
        for _ in range(200 + 20 * len(self.point)):
            before, size = self.steps.copy(), self._size(self.least_size)
            scores = self._scores() / (size * _STEP)
            gradient, rescale = scores.mean(axis=1), self.steps / before
            if hessian is None or last is None:
                hessian = cross_product(scores) / scores.shape[1] + 1e-12 * np.eye(len(scores))
            else:
                hessian = hessian * np.outer(rescale, rescale) * (last[2] / size)
                moved, turned = last[0] / rescale, gradient - last[1] * rescale * (last[2] / size)
                if moved @ turned > 1e-10 * length(moved) * length(turned):
                    pushed = hessian @ moved
                    hessian += np.outer(turned, turned / (moved @ turned)) - np.outer(pushed, pushed / (moved @ pushed))
            free, direction = ~self._blocked(gradient), np.zeros(len(gradient))
            direction[free] = -np.linalg.lstsq(hessian[np.ix_(free, free)], gradient[free], rcond=1e-15)[0]
            value, origin = float(self.losses.mean()), self.point
            found = self._line_search(direction * self.steps / _STEP, value) if -direction @ gradient > 1e-14 else None
            if found is None and (last is None or -direction @ gradient <= 1e-14):
                return
            if found is not None:
                self._move(found)
            slow += value - self.losses.mean() < 1e-9 * size
            if slow > 3:
                return
            last = None if found is None else ((self.point - origin) / self.steps * _STEP, gradient, size)

    def _line_search(self, step: Array, value: float) -> Array | None:
        for halvings in range(30):
            if (lower := self._value(self._within(self.point + step))) < value:
                while not halvings and (further := self._value(self._within(self.point + 3 * step))) < lower:
                    step, lower = 3 * step, further
                if not math.isfinite(lower) or np.abs(step).max() > 1e250:
                    raise ConvergenceError(
                        "The loss falls without end, so it has no minimum. Check its sign, or give bounds=."
                    )
                return self._within(self.point + step)
            step = step / 3
        return None

    def _curvature(self, steps: Array, limit: float) -> tuple[Array, Array, Array] | None:
        """Tuned `steps`, the rows' slopes and the mean Hessian along them; None where the loss has kinks or a bound is near."""
        pairs = [self._pair(step, limit) for step in steps.T]
        steps = np.array([ahead - self.point for ahead, _, _, _ in pairs]).T
        reach = 4 * np.abs(steps).max(axis=1)
        if (self.point - reach < self.low).any() or (self.point + reach > self.high).any():
            return None
        bends, scores = [up + down for _, _, up, down in pairs], []
        rounding = 1e-14 * np.abs(self.losses).sum()
        for step, bend, (_, _, up, down) in zip(steps.T, bends, pairs, strict=True):
            far_up, far_down = (self.loss(self.point + side * step) - self.losses for side in (4, -4))
            wider = (far_up + far_down) / 16
            # At a kink the second difference grows as the step shrinks; elsewhere it stays.
            if not np.abs(bend - wider).sum() <= 0.2 * np.abs(wider).sum() + rounding:
                return None
            if np.abs(wider).sum() <= rounding and np.abs(up).sum() > 1e6 * rounding:
                return None
            scores.append((64 * (up - down) - (far_up - far_down)) / 120)
        hessian = np.diag([bend.mean() for bend in bends])
        for i, j in zip(*np.triu_indices(len(hessian), 1), strict=True):
            both = steps[:, i] + steps[:, j]
            bend = (self.loss(self.point + both) - self.losses) + (self.loss(self.point - both) - self.losses)
            hessian[i, j] = hessian[j, i] = (bend.mean() - hessian[i, i] - hessian[j, j]) / 2
        return (steps, np.array(scores), hessian) if np.isfinite(hessian).all() else None

    def polish(self) -> Minimum | None:
        """Newton's method, which also proves the minimum smooth and gives its sandwich."""
        steps, limit, turns = np.diag(self.steps), 1e6, 0
        for _ in range(25):
            if (found := self._curvature(steps, limit)) is None:
                return None
            steps, scores, hessian = found
            floor = 3e-15 * float(np.abs(self.losses).mean()) + 1e-14 * self._size(self.least_size)
            scales = np.sqrt(np.maximum(np.abs(hessian.diagonal()), floor))
            values, axes = np.linalg.eigh(hessian / np.outer(scales, scales))
            axes = axes / scales[:, None]
            if values[0] < 0.01 * values[-1] and turns < 2:
                steps, limit, turns = (
                    steps @ (axes * np.median(scales) / np.sqrt(np.maximum(np.abs(values), 1e-6))),
                    30,
                    turns + 1,
                )
                continue
            if (flat := np.abs(values) <= floor * np.square(axes).sum(axis=0)).any():
                if (
                    np.abs(scores.T @ axes[:, flat]).sum(axis=0).max()
                    > 1e-4 * np.abs(scores).sum() * np.abs(axes[:, flat]).max()
                ):
                    return None
                raise not_identified(steps @ axes[:, flat] / self.steps[:, None], self.names)
            inverse = (axes / np.abs(values)) @ axes.T
            newton = -inverse @ scores.mean(axis=1)
            if length(newton) < 1e-3 and values[0] > 0:
                self._move(self.point + steps @ newton)
                return Minimum(self.point, float(self.losses.mean()), self.iterations, scores, steps @ inverse)
            step = steps @ (newton if values[0] > 0 else newton + 100 * axes[:, 0] * scales.min())
            point = (
                self.point + step
                if length(newton) < 1 and values[0] > 0
                else self._line_search(step, float(self.losses.mean()))
            )
            if point is None:
                return None
            self._move(point)
        raise _running_away()

    def shrink_ellipsoids(self) -> None:
        """The ellipsoid method needs no smoothness, and its centres do not settle on kinks as a descent's points do."""
        count = len(self.point)
        for _ in range(30):
            self._scores()
            origin, value, size = self.point, float(self.losses.mean()), self._size(self.least_size)
            centre, axes, best = origin, np.diag(self.steps / _STEP), (value, origin)
            for _ in range(100 * count * (count + 1)):
                beyond = np.maximum(self.low - centre, centre - self.high) / self.steps
                if beyond.max() > 0:
                    worst = int(beyond.argmax())
                    cut = axes[worst] * (1 if centre[worst] > self.high[worst] else -1)
                elif not math.isfinite(here := self._value(centre)):
                    cut = np.linalg.solve(axes, centre - best[1])
                else:
                    best = (here, centre) if here < best[0] else best
                    cut = np.array([self._slope(centre, here, 1e-3 * axis) for axis in axes.T])
                    if not 1e-16 * (size + abs(here)) < length(cut) < math.inf:
                        break
                cut = cut / length(cut)
                along = axes @ cut
                centre = centre - along / (count + 1)
                stretch = count / math.sqrt(count * count - 1) if count > 1 else 0.5
                axes = stretch * axes + (count / (count + 1) - stretch) * np.outer(along, cut)
                self.iterations += 1
            self._move(best[1])
            if value - best[0] <= 1e-12 * size:
                return
        raise _running_away()

    def _slope(self, point: Array, value: float, step: Array) -> float:
        ahead = point + step
        return (
            self._value(ahead) - value
            if (self._within(ahead) == ahead).all()
            else value - self._value(self._within(point - step))
        )

    def minimise(self) -> Minimum:
        self.descend()
        if (found := self.polish()) is None:
            self.shrink_ellipsoids()
            near = 1e-4 * self.steps
            self._move(
                np.where(
                    self.point - self.low < near,
                    self.low,
                    np.where(self.high - self.point < near, self.high, self.point),
                )
            )
            found = self.polish()
        at_bounds = tuple(np.flatnonzero((self.point == self.low) | (self.point == self.high)).tolist())
        return found or Minimum(self.point, float(self.losses.mean()), self.iterations, at_bounds=at_bounds)


def _running_away() -> ConvergenceError:
    return ConvergenceError(
        "The loss keeps falling as the parameters grow, so it may have no finite minimum (as under separation). "
        "Try other starting values, give bounds=, or add a penalty."
    )
