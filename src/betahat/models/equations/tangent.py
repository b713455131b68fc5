"""How a user's estimating equations ψ change near a point, from differences over tuned steps.

Steps are measured by how much they change ψ, relative to its size across the rows.
Call with floating-point warnings off.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

import numpy as np

from betahat.arrays import Array, all_between, row_norms
from betahat.linalg.least_squares import length
from betahat.linalg.triangular import invert_upper
from betahat.models.equations.differences import LEEWAY, nudged, representable, tuned

STEP = 1e-5
"""A parameter's step changes ψ by this share of its size across the rows."""
_STEP_OVER_JUMPS = 0.6
"""The same where ψ is a step function, so that a difference spans the jumps of many rows."""
_WELL_SPREAD = 0.01
"""Steps are distinct enough where no combination of them has less than this share of their effect."""
_NUDGE = 1e-6
"""In an exact fit, an equation's size is what this relative change of the parameters does to it."""
_CONSTANT = 1e-12
"""An equation that varies across the rows by less than this share of its mean holds no data."""
_LOPSIDED = 1e4
"""ψ levels off where the squared changes forwards and backwards differ by this factor."""
_RIDGE, _NO_SPREAD = 1e-14, 1e-4
"""The share added to each equation's variance, and the variance below which an equation keeps its own unit."""


@dataclass(slots=True)
class Tangent:
    """The linear approximation of ψ at a point, along steps that each change it by about as much."""

    steps: Array
    """One in each row."""
    changes: Array
    """Of the sketch, in `units`: steps x equations x rows."""
    slopes: Array
    """The mean Jacobian along the steps."""
    units: Array
    """The size of each equation."""
    jumps: bool
    one_sided: bool
    """Whether ψ levels off in one direction, as it does on the way to a root at infinity."""

    def skewed_axes(self) -> tuple[Array, Array] | None:
        """Combinations of the steps that change the rows in unrelated ways, and how much each does, falling from 1.

        None where the steps do so already.
        """
        rows = self.changes.reshape(len(self.steps), -1)
        gram = rows.dot(rows.T)
        if _cholesky(gram - _WELL_SPREAD**2 * gram.trace() * np.eye(len(gram))) is not None:
            return None
        norms = row_norms(rows)
        norms[norms == 0] = STEP
        _, singular, axes = np.linalg.svd(np.nan_to_num(rows.T / norms), full_matrices=False)
        effects = singular / (singular[0] or 1)
        return None if effects[-1] > _WELL_SPREAD else (axes.T * (STEP / norms)[:, None], effects)

    def whitening(self, here: Array) -> Array:
        """Weights that make the equations uncorrelated and of unit spread, so that none drowns another."""
        units = self.units[:, None]
        spread, slopes = here / units, self.slopes / units
        slopes /= np.abs(slopes).max(axis=0, initial=STEP) * 1e3
        moments = spread.dot(spread.T) + slopes.dot(slopes.T)
        moments += np.diag(_RIDGE * moments.diagonal() + (moments.diagonal() < _NO_SPREAD))
        triangle = _cholesky(moments)
        return np.asarray((np.eye(len(moments)) if triangle is None else invert_upper(triangle).T) / self.units)


def _cholesky(matrix: Array) -> Array | None:
    """The upper factor; None unless the matrix is positive definite."""
    try:
        return np.linalg.cholesky(matrix, upper=True) if np.isfinite(matrix).all() else None
    except np.linalg.LinAlgError:
        return None


class Equations:
    """ψ, reduced to a *sketch* from which its mean and its size across the rows can be read.

    Few rows are their own sketch. Many are summed with random signs into a few hundred, which nearly keeps their sums
    of squares. A sketch has a row for each equation, whose length is about that equation's root mean square.
    """

    def __init__(self, psi: Callable[[Array], Array], count: int, equations: int) -> None:
        self._psi, self.count, self._scale = psi, count, count**-0.5
        buckets, self._weights = max(256, 4 * equations), None
        if count < 2 * buckets:
            self._averaging = self._of_ones = np.full(count, self._scale)
        else:
            signs = np.where(np.random.default_rng(0).random((buckets, count // buckets)) < 0.5, -1.0, 1.0)
            self._weights = np.stack([np.ones_like(signs), signs], axis=1)
            self._of_ones = self.sketch(np.ones((count, 1)))[0]
            self._averaging = np.append(np.zeros(len(self._of_ones) - 1), 1)
        self._length_of_ones = length(self._of_ones)

    def sketch(self, values: Array) -> Array:
        """The sketch of n x k values of ψ."""
        return np.asarray(np.multiply(self._summed(values).T, self._scale, order="C"))

    def _summed(self, values: Array) -> Array:
        """Where rows are summed, the last holds the mean."""
        if self._weights is None:
            return values
        buckets, _, depth = self._weights.shape
        sums, rest = self._weights @ values[: buckets * depth].reshape(buckets, depth, -1), values[buckets * depth :]
        total = sums[:, 0].sum(axis=0) + rest.sum(axis=0)
        return np.concatenate([sums[:, 1], rest, total[None] * self._scale])

    def at(self, point: Array) -> Array:
        """The sketch of ψ at a point."""
        return self.sketch(self._psi(point))

    def _changes(self, points: Array, here: Array) -> Array:
        changes = np.empty((len(points), *here.shape))
        for j in range(len(points)):
            changes[j] = self._summed(self._psi(points[j])).T
        changes *= self._scale
        changes -= here
        return changes

    def mean(self, sketch: Array) -> Array:
        """The mean of ψ over the rows, which its sketch holds exactly."""
        mean: Array = sketch.dot(self._averaging)
        return mean

    def total(self, point: Array, equation: int) -> float:
        """One equation's sum, which is exactly 0 where steps cancel; NaN where ψ is undefined."""
        values = self._psi(point)
        return float(values[:, equation].sum()) if np.isfinite(values).all() else math.nan

    def _units(self, point: Array, here: Array) -> Array:
        """The size of each equation; infinite for one that is the same in every row."""
        mean, units = self.mean(here), row_norms(here)
        suspect = not all_between(mean / units, -0.999 / self._length_of_ones, 0.999 / self._length_of_ones)
        if point.any():  # where the fit is exact ψ is mere rounding, and the size of its terms has to serve
            units = np.fmax(units, row_norms(self.at(nudged(point, _NUDGE)) - here))
        if suspect:
            units[row_norms(here - mean[:, None] * self._of_ones) <= _CONSTANT * np.abs(mean)] = np.inf
        return units

    def tangent(self, point: Array, here: Array, steps: Array, central: bool) -> Tangent:
        """Differences along `steps`, which are tuned on the way."""
        units, steps, one_sided = self._units(point, here), representable(point, steps), False
        jumps: list[int] = []

        def squares(changes: Array) -> Array:
            relative = changes / units[:, None]
            return np.asarray(np.vecdot(relative, relative).max(axis=1))

        changes = self._changes(point + steps, here)
        forward = squares(changes)
        for j, square in enumerate(forward.tolist()):
            if not (STEP / LEEWAY) ** 2 <= square <= (STEP * LEEWAY) ** 2:
                size, steps[j], changes[j], jump = self._retuned(point, here, steps[j], changes[j], units)
                forward[j], jumps = size * size, jumps + [j] * jump
        if chosen := slice(None) if central else jumps:
            ahead, behind = changes[chosen], self._changes(point - steps[chosen], here)
            if not all_between(ratios := squares(behind) / forward[chosen], 1 / _LOPSIDED, _LOPSIDED):
                defined = np.isfinite(behind).all(axis=(1, 2)) & (forward[chosen] > 0)
                one_sided = not all_between(
                    ratios[defined & ahead[:, units < np.inf].any(axis=(1, 2))], 1 / _LOPSIDED, _LOPSIDED
                )
                behind[~defined] = -ahead[~defined]
            changes[chosen] = (ahead - behind) * 0.5
        slopes = changes.reshape(-1, here.shape[1]).dot(self._averaging).reshape(len(steps), -1).T
        if not all_between(units, 0, math.inf):
            units = np.where(units < np.inf, units, np.abs(slopes).max(axis=1) / STEP)
            units = np.where(units > 0, units, 1)
        changes /= units[:, None]
        return Tangent(steps, changes, slopes, units, bool(jumps), one_sided)

    def _retuned(
        self, point: Array, here: Array, step: Array, first: Array, units: Array
    ) -> tuple[float, Array, Array, bool]:
        """For a `step` whose change, `first`, is off target: a better size, step and change, and whether ψ jumps."""
        given, with_data = step, units < np.inf
        probes = (self.at(point + far * step) - here for far in (1e8, -1e8))
        # A function of the other parameters, such as a ratio, has no effect on the rows to measure its step by.
        is_derived = first.any() and not any(moved[with_data].any() for moved in chain([first], probes))

        def change(multiple: float) -> tuple[float, tuple[Array, Array]]:
            taken = representable(point, multiple * step)
            moved = first if multiple == 1 and step is given else self.at(point + taken) - here
            if (is_derived or not with_data.any()) and moved.any():
                return float(np.abs(taken / np.where(point != 0, point, 1)).max()), (taken, moved)
            return float((row_norms(moved) / units).max(initial=0, where=with_data)), (taken, moved)

        size, found = tuned(change, STEP)
        if not size:
            step = -step
            size, found = tuned(change, STEP)
        if not size:
            return 0.0, step, np.zeros_like(here), False
        if jumps := size > LEEWAY * STEP:
            size, found = tuned(change, _STEP_OVER_JUMPS)
        return size, *found, jumps
