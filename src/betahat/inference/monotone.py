"""Functions of the coefficients that are monotone in one linear function, such as exp(x) or 1 / (a + b).

Such a function takes its test from the linear function, and its limits from that function's limits. Unlike the delta
method's, these keep their level and stay inside the function's range.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.arrays import Array, unrelated_weights
from betahat.formula.functions import Dual
from betahat.formula.syntax import Node

Evaluate = Callable[[Node, Mapping[int, Any] | Array], Any]
"""The value of an expression, with its derivatives, where the coefficients with these positions have these values."""

_PARALLEL = 1e-10  # the relative difference between two gradients' directions that rounding can explain
_SIZES = np.geomspace(1e-4, 1e4, 65)
_BISECTIONS = 120


@dataclass(frozen=True)
class Monotone:
    """f(β) = g(t), where t = `weights`·β + `constant` and g is increasing, except perhaps across a pole."""

    weights: dict[int, float]
    constant: float
    _node: Node
    _evaluate: Evaluate

    def at(self, t: Any) -> tuple[Array, Array]:
        """g and its derivative."""
        t = np.asarray(t, np.float64)
        first, weight = next(iter(self.weights.items()))
        coef = dict.fromkeys(self.weights, np.float64(0)) | {first: (t - self.constant) / weight}
        with np.errstate(all="ignore"):
            found = self._evaluate(self._node, coef)
            return found.value + np.zeros_like(t), found.slopes[first] / weight + np.zeros_like(t)

    def _path(self, start: float, end: float) -> tuple[Array, Array, bool]:
        """Points from `start` towards `end` while g is defined and continuous, their values, and if a pole ends it."""
        end = max(min(end, 1e300), -1e300)
        # Even steps in asinh reach an infinite end, and t = 0 is where most domains end.
        unit = abs(start) or 1.0
        points = unit * np.sinh(
            np.linspace(math.asinh(start / unit), math.asinh(max(min(end / unit, 1e300), -1e300)), 257)
        )
        points[[0, -1]] = start, end
        if start * end < 0:
            points = np.insert(points, np.argmax(points * math.copysign(1, start) < 0), 0)
        values = self.at(points)[0]
        with np.errstate(all="ignore"):
            back = np.diff(values) * np.sign(end - start) < -_PARALLEL * np.minimum(
                np.abs(values[1:]), np.abs(values[:-1])
            )
        broken = np.flatnonzero(np.isnan(values[1:]) | back)
        if not len(broken):
            return points, values, False
        return points[: broken[0] + 2], values[: broken[0] + 2], bool(back[broken[0]])

    def _last(self, inside: float, outside: float, holds: Callable[[float], Any]) -> float:
        """The point furthest from `inside` at which the value of g still `holds`."""
        for _ in range(_BISECTIONS):
            middle = inside / 2 + outside / 2
            inside, outside = (middle, outside) if holds(float(self.at(middle)[0])) else (inside, middle)
        return inside

    def limits(self, estimate: float, lower: float, upper: float) -> tuple[float, float]:
        """The limits of f from those of t. Past g's domain one is the end of its range; a pole allows any value."""
        if math.isnan(estimate + float(self.at(estimate)[0])) or math.isnan(lower) or math.isnan(upper):
            return math.nan, math.nan
        limits = []
        for end in (lower, upper):
            points, values, has_pole = self._path(estimate, end)
            if has_pole:
                return -math.inf, math.inf
            if math.isnan(values[-1]):
                values[-1] = self.at(self._last(points[-2], points[-1], lambda value: not math.isnan(value)))[0]
            limits.append(float(values[-1]))
        return limits[0], limits[1]

    def solve(self, value: float, estimate: float) -> float | None:
        """The t at which g is `value`, if there is one. The search starts on the estimate's side of any pole."""
        mirrored = -estimate or 1.0
        for start in (estimate, mirrored, 1e8 * estimate, 1e8 * mirrored):
            if math.isnan(here := float(self.at(start)[0])):
                continue
            side = 1 if here < value else -1
            points, values, _ = self._path(start, side * math.inf)
            # The first point that is past the value or ends the path. A value that is only approached is not reached.
            stop = min([*np.flatnonzero(side * values[1:] > side * value) + 1, len(points) - 1])
            low = side * values[stop - 1]
            t = self._last(points[stop - 1], points[stop], lambda v: low <= side * v <= side * value)  # noqa: B023
            found, slope = self.at(t)
            if (
                slope > 1e-300
                and abs(t) < 1e299
                and abs(found - value) <= _PARALLEL * (abs(value) + slope * abs(t)) + 1e-30
            ):
                return t
        return None


def as_monotone(node: Node, evaluate: Evaluate, coef: Array) -> Monotone | None:
    """The expression as a monotone function of one linear function, if it is one."""
    with np.errstate(all="ignore"):
        parts = list(_linear_parts(node, evaluate, np.zeros(len(coef))))
        places = list(dict.fromkeys(place for part in parts for place in part.slopes))
        if all(_are_parallel(parts[0], part, places) for part in parts):
            line = parts[0]
        else:
            # In exp(a) / exp(b) no part is the linear function, but the gradient keeps its direction.
            line = evaluate(node, coef)
            moves = unrelated_weights(2 * len(coef)).reshape(2, -1) / 5
            others = (evaluate(node, coef + move * np.where(coef, coef, 1)) for move in moves * [[1], [-1]])
            if not all(_are_parallel(line, other, places) for other in others):
                return None
            line = Dual(0.0, {place: slope / abs(line.slopes[places[0]]) for place, slope in line.slopes.items()})
    weights = {place: float(line.slopes.get(place, 0)) for place in places}
    if not all(0 < abs(weight) < math.inf for weight in weights.values()) or not math.isfinite(line.value):
        return None
    function = Monotone(weights, float(line.value), node, evaluate)
    estimate = function.constant + sum(weight * coef[place] for place, weight in weights.items())
    points = np.outer([1, -1, estimate, -estimate], _SIZES).ravel()
    values, slopes = function.at(np.concatenate([points, estimate + points]))
    slopes = slopes[~np.isnan(values)]
    # Far out, rounding can give either sign to a slope that is practically 0.
    signs = np.sign(slopes[np.isfinite(slopes) & (np.abs(slopes) > _PARALLEL * abs(function.at(estimate)[1]))])
    if not len(signs) or abs(signs.sum()) < len(signs):
        return None
    sign = float(signs[0])
    return Monotone({place: sign * w for place, w in weights.items()}, sign * function.constant, node, evaluate)


def _linear_parts(node: Node, evaluate: Evaluate, zeros: Array) -> Iterator[Dual]:
    """The largest parts of the expression that are linear in the coefficients."""
    value = evaluate(node, zeros)
    if isinstance(value, Dual) and value.linear:
        yield value
    elif isinstance(value, Dual):
        for child in (*node.args, *(keyword for _, keyword in node.keywords)):
            yield from _linear_parts(child, evaluate, zeros)


def _are_parallel(first: Dual, second: Dual, places: list[int]) -> bool:
    a, b = (np.array([dual.slopes.get(place, 0.0) for place in places]) for dual in (first, second))
    return bool(np.allclose(a / a[0], b / b[0], rtol=_PARALLEL, atol=0))
