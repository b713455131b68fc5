"""Solve mean ψ(θ) = 0, for equations and parameters of any scale.

Damped Newton steps do the work. Where they stall, as on a plateau or where ψ jumps, each equation in turn is solved
for its own parameter by bisection.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from betahat.arrays import Array, row_norms
from betahat.errors import ConvergenceError, warn
from betahat.linalg.least_squares import length
from betahat.solvers.damped import damped_step, not_identified
from betahat.solvers.differences import LEEWAY, first_steps, nudged, representable, tuned

# Steps and residuals are measured by how much they change ψ, relative to its size across the rows.
_STEP = 1e-5
_STEP_OVER_JUMPS = 0.6
_NEAR = 1e-6
_SOLVED = 1e-8
_MOST_ROUNDS = 150
_ROUNDS_PER_SWEEP = 12
_MOST_SWEEPS = 12
_BROYDEN_STEPS = 30


@dataclass(frozen=True)
class Root:
    point: Array
    inverse: Array | None
    """The inverse of the mean Jacobian, or None where ψ jumps and the user gave none."""
    iterations: int


@dataclass(frozen=True)
class _Value:
    """ψ boiled down to its mean, and to a few sums with random signs that stand in for its rows."""

    mean: Array
    sketch: Array

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self.sketch).all())

    def less(self, other: _Value, share: float = 1.0) -> _Value:
        return _Value(share * (self.mean - other.mean), share * (self.sketch - other.sketch))


class _Sketcher:
    def __init__(self, count: int, equations: int) -> None:
        self.count, buckets = count, min(count, max(64, 4 * equations))
        signs = np.where(np.random.default_rng(0).random((buckets, count // buckets)) < 0.5, -1.0, 1.0)
        self._weights = np.stack([np.ones_like(signs), signs], axis=1)
        self._of_ones = np.append(signs.sum(axis=1), np.ones(count - signs.size)) / math.sqrt(count)

    def of(self, values: Array) -> _Value:
        buckets, _, depth = self._weights.shape
        sums, rest = self._weights @ values[: buckets * depth].reshape(buckets, depth, -1), values[buckets * depth :]
        mean = (sums[:, 0].sum(axis=0) + rest.sum(axis=0)) / self.count
        return _Value(mean, np.vstack([sums[:, 1], rest]) / math.sqrt(self.count))

    def constant(self, value: _Value) -> Array:
        """Which equations are the same in every row."""
        spreads = row_norms((value.sketch - np.outer(self._of_ones, value.mean)).T)
        return np.asarray(spreads <= 1e-12 * np.abs(value.mean))


@dataclass(frozen=True)
class _Difference:
    step: Array
    change: _Value
    jumps: bool = False
    one_sided: bool = False
    """Whether ψ levels off in one direction, as it does on the way to a root at infinity."""


@dataclass(frozen=True)
class _Tangent:
    """ψ near a point."""

    differences: list[_Difference]
    units: Array
    """The size of each equation."""

    @property
    def changes(self) -> Array:
        """The mean Jacobian along the steps."""
        return np.array([each.change.mean for each in self.differences]).T

    @property
    def jumps(self) -> bool:
        return any(each.jumps for each in self.differences)

    def principal_axes(self) -> tuple[Array, Array]:
        """Combinations of the steps that change the rows in unrelated ways, and how much each does, falling from 1."""
        rows = np.array([(each.change.sketch / self.units).ravel() for each in self.differences])
        norms = row_norms(rows)
        norms[norms == 0] = _STEP
        _, singular, axes = np.linalg.svd(np.nan_to_num(rows.T / norms), full_matrices=False)
        return axes.T * (_STEP / norms)[:, None], singular / (singular[0] or 1)

    def whitening(self, here: _Value) -> Array:
        """Weights that make the equations uncorrelated and of unit spread, so that none drowns another."""
        spread, slopes = here.sketch / self.units, self.changes / self.units[:, None]
        slopes = slopes / np.maximum(np.abs(slopes).max(axis=0), _STEP)
        moments = np.nan_to_num(spread.T @ spread + 1e-6 * slopes @ slopes.T)
        moments += np.diag(1e-14 * moments.diagonal() + (moments.diagonal() < 1e-4))
        return np.asarray(np.linalg.inv(np.linalg.cholesky(moments)) / self.units)


class RootFinder:
    """Call with floating-point warnings off."""

    def __init__(
        self,
        psi: Callable[[Array], Array],
        jacobian: Callable[[Array], Array] | None,
        start: Array,
        names: Sequence[str],
        count: int,
    ) -> None:
        self._psi, self._jacobian, self._names = psi, jacobian, names
        self._sketcher = _Sketcher(count, len(start))
        self._point, self._here = start, self._at(start)
        self._steps = np.diag(first_steps(start, _STEP))
        self._radius, self._iterations = 1 / _STEP, 0

    def solve(self) -> Root:
        start = self._point
        try:
            return self._search()
        except ConvergenceError as failure:
            # Newton's steps may have led away, down a tail of ψ. A change of sign near the start cannot.
            self._point = start
            with suppress(ConvergenceError):
                if self._sweep():
                    return self._search()
            raise failure from None

    def _search(self) -> Root:
        central, stalled, sweeps, flat = False, False, 0, None
        for turn in range(1, _MOST_ROUNDS):
            tangent, flat = self._conditioned_tangent(central)
            weights = tangent.whitening(self._here)
            residual = length(weights @ self._here.mean)
            if central and not tangent.jumps and residual <= _NEAR:
                if root := self._confirmed(tangent, weights, flat, stalled):
                    return root
            elif stalled or turn % _ROUNDS_PER_SWEEP == 0:
                before, sweeps = self._point, sweeps + 1
                if self._sweep() and tangent.jumps and flat is None and self._solved_at_jump(tangent, weights):
                    return self._root_at_jump()
                if sweeps > _MOST_SWEEPS or (stalled and (before == self._point).all()):
                    break
                central = stalled = False
                continue
            self._descend(weights @ self._slopes(tangent), weights, 1 if tangent.jumps else _BROYDEN_STEPS)
            reached = length(weights @ self._here.mean)
            stalled = not reached < 0.99 * residual
            central = stalled or reached < _NEAR
        if flat is not None:
            raise not_identified(flat, self._names)
        worst = int(np.abs(self._here.mean / tangent.units).argmax())
        raise ConvergenceError(
            f"The equations were not solved: the mean of equation {worst + 1} is still {self._here.mean[worst]:.3g}. "
            "They may have no finite root. Try other starting values, or m_estimate() on a loss."
        )

    def _at(self, point: Array) -> _Value:
        return self._sketcher.of(self._psi(point))

    def _slopes(self, tangent: _Tangent) -> Array:
        return tangent.changes if self._jacobian is None else self._jacobian(self._point) @ self._steps

    def _difference(self, step: Array, units: Array, central: bool) -> _Difference:
        point, here = self._point, self._here

        def change(multiple: float) -> tuple[float, tuple[Array, _Value]]:
            taken = representable(point, multiple * step)
            ahead = self._at(point + taken)
            moved = row_norms((ahead.sketch - here.sketch).T)
            size = float((moved / units).max())
            if not size and moved.any():  # only equations without data have changed
                size = float(np.abs(taken / np.where(point != 0, point, 1)).max())
            return size, (taken, ahead)

        size, (taken, ahead) = tuned(change, _STEP)
        if not size:
            step = -step
            size, (taken, ahead) = tuned(change, _STEP)
        if not size:
            return _Difference(step, here.less(here))
        if jumps := size > LEEWAY * _STEP:
            _, (taken, ahead) = tuned(change, _STEP_OVER_JUMPS)
        if not (central or jumps) or not (behind := self._at(point - taken)).finite:
            return _Difference(taken, ahead.less(here), jumps)
        low, high = sorted(row_norms((side.sketch - here.sketch).T) @ (1 / units) for side in (ahead, behind))
        return _Difference(taken, ahead.less(behind, 0.5), jumps, bool(low < 0.01 * high))

    def _tangent(self, central: bool) -> _Tangent:
        """Differences along the steps, which are tuned on the way."""
        here, constant = self._here, self._sketcher.constant(self._here)
        # Where the fit is exact ψ is mere rounding, and the size of its terms has to serve.
        terms = row_norms((self._at(nudged(self._point, 1e-6)).sketch - here.sketch).T)
        units = np.where(constant, np.inf, np.fmax(row_norms(here.sketch.T), terms))
        differences = [self._difference(step, units, central) for step in self._steps.T]
        self._steps = np.array([each.step for each in differences]).T
        units[constant] = np.abs([each.change.mean[constant] for each in differences]).max(axis=0) / _STEP
        return _Tangent(differences, np.where(units > 0, units, 1))

    def _conditioned_tangent(self, central: bool) -> tuple[_Tangent, Array | None]:
        """The tangent along steps that change the rows in unrelated ways, and the directions that change nothing."""
        tangent = self._tangent(central)
        axes, effects = tangent.principal_axes()
        if (flat := effects <= (1e-9 if central else 1e-7)).any():
            return tangent, self._comparable(axes[:, flat])
        if effects[-1] < 0.01 and not tangent.jumps:
            self._steps = self._steps @ (axes / effects)
            tangent = self._tangent(central)
        return tangent, None

    def _comparable(self, directions: Array) -> Array:
        return np.asarray(self._steps @ directions / np.abs(self._steps).max(axis=1, keepdims=True))

    def _descend(self, jacobian: Array, weights: Array, most: int) -> None:
        """Damped steps, with Broyden's updates of the Jacobian for as long as they make good progress."""
        trial = self._here

        def size_at(step: Array) -> float:
            nonlocal trial
            trial = self._at(self._point + self._steps @ step)
            return length(weights @ trial.mean) if trial.finite else math.inf

        for moves in range(most):
            residuals = weights @ self._here.mean
            size = length(residuals)
            found = damped_step(jacobian, residuals, self._radius, size, size_at, tries=2 if moves else 30)
            if found is None:
                self._radius = self._radius if moves else 1 / _STEP
                return
            step, self._radius = found
            self._point, self._here, self._iterations = self._point + self._steps @ step, trial, self._iterations + 1
            after = weights @ trial.mean
            if not _SOLVED / 10 < length(after) < 0.8 * size:
                return
            jacobian = jacobian + np.outer(after - residuals - jacobian @ step, step / (step @ step))

    def _sweep(self) -> bool:
        """Move each parameter to where its own equation changes sign. Tells whether all have such a place."""
        crossed = True
        for j in range(len(self._point)):

            def mean(value: float, j: int = j) -> float:
                trial = self._at(np.where(np.arange(len(self._point)) == j, value, self._point))
                return float(trial.mean[j]) if trial.finite else math.nan

            crossing = _sign_change(mean, float(self._point[j]))
            if crossing is None:
                crossed = False
            else:
                self._point = np.where(np.arange(len(self._point)) == j, crossing, self._point)
        self._here, self._iterations = self._at(self._point), self._iterations + 1
        self._steps, self._radius = np.diag(first_steps(self._point, _STEP)), 1 / _STEP
        return crossed

    def _confirmed(self, tangent: _Tangent, weights: Array, flat: Array | None, stalled: bool) -> Root | None:
        """The root, if a fresh Jacobian is regular and leaves only a negligible step."""
        jacobian = weights @ self._slopes(tangent)
        _, singular, axes = np.linalg.svd(np.nan_to_num(jacobian))
        if flat is not None or singular[-1] <= 1e-8 * singular[0]:
            raise not_identified(self._comparable(axes[-1:].T) if flat is None else flat, self._names)
        if any(each.one_sided for each in tangent.differences):
            raise ConvergenceError(
                "The equations only approach 0 as the parameters grow, so they have no finite root "
                "(as under separation). Remove a parameter, or add a penalty."
            )
        step = -np.linalg.solve(jacobian, weights @ self._here.mean)
        if length(step) * _STEP > (10 * _NEAR if stalled else _SOLVED):
            return None
        if np.abs(jacobian - weights @ tangent.changes).max() > 0.01 * singular[0]:
            warn("jacobian is not the derivative of psi at the estimate. The standard errors rest on it: check it.")
        inverse = self._steps @ np.linalg.solve(jacobian, weights)
        return Root(self._point + self._steps @ step, inverse, self._iterations + 1)

    def _solved_at_jump(self, tangent: _Tangent, weights: Array) -> bool:
        """A mean of step functions stays the share of a few rows from 0; with ties it only changes sign."""
        before, crossed = self._point, self._sweep()
        reach = np.abs([each.step for each in tangent.differences]).max(axis=0)
        settled = (np.abs(self._point - before) <= 1e-9 * reach + 1e-12 * np.abs(before)).all()
        close = length(weights @ self._here.mean) <= 3 * len(before) / self._sketcher.count
        # From afar a clipped ψ looks like a step function too, so look again from here.
        return crossed and bool(settled or close) and self._tangent(True).jumps

    def _root_at_jump(self) -> Root:
        inverse = None
        if self._jacobian is not None and np.linalg.det(given := self._jacobian(self._point)):
            inverse = np.linalg.inv(given)
        return Root(self._point, inverse, self._iterations)


def _sign_change(function: Callable[[float], float], start: float) -> float | None:
    """A place near `start` between values of opposite sign, or None. The function is NaN where it is undefined."""
    sign, reach = np.sign(function(start)), 1e-12 * (abs(start) or 1)
    for _ in range(60):
        values = {far: function(far) for far in (start + reach, start - reach)}
        if not sign and math.prod(np.sign(list(values.values()))) < 0:
            return start
        if beyond := [far for far, value in values.items() if sign * value < 0]:
            break
        reach *= 4
    else:
        return None
    near, far = start, beyond[0]
    for _ in range(60):
        if (middle := (near + far) / 2) in (near, far):
            break
        if (value := function(middle)) == 0:
            return middle
        near, far = (near, middle) if sign * value < 0 else (middle, far)
    return far
