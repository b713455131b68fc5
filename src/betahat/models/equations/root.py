"""Solve mean ψ(θ) = 0, for equations and parameters of any scale.

Powell's hybrid method (MINPACK's, through SciPy) does the work, on equations and parameters that are rescaled in
every round. Where it stalls, as on a plateau or where ψ jumps, each equation in turn is solved
for its own parameter by bisection.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from betahat.arrays import EPS, Array, row_norms
from betahat.errors import ConvergenceError, warn
from betahat.linalg.least_squares import length
from betahat.models.equations.differences import first_steps
from betahat.models.equations.parameters import not_identified
from betahat.models.equations.tangent import STEP, Equations, Tangent

_NEAR = 1e-6
"""A mean of ψ below this share of its spread across the rows is near enough for a check by central differences."""
_SOLVED = 1e-8
"""A root is confirmed when Newton's step from it changes ψ by less than this share of its spread."""
_SINGULAR = 1e-8
"""A scaled Jacobian with this reciprocal condition number is singular, as far as differences can tell."""
_MOST_ROUNDS = 150
_ROUNDS_PER_SWEEP = 12
_MOST_SWEEPS = 12
_STEPS_PER_ROUND = 30
_NO_EFFECT_CENTRAL, _NO_EFFECT_FORWARD = 1e-9, 1e-7
"""Below this share of the largest effect on the rows, a central or a forward difference shows only rounding."""
_SAME_JUMP = 1e-9
"""A sweep that moves no parameter by this share of its step has found the same jumps again."""
_UNMOVED = 1e-12
"""A parameter that changes by this share of itself has not moved."""
_VANISHED = 1e-10
"""Where ψ has shrunk to this share of its first size, what looks like a jump is its last bit."""


@dataclass(frozen=True)
class Root:
    """A solution of the equations."""

    point: Array
    inverse: Array | None
    """The inverse of the mean Jacobian, or None where ψ jumps and the user gave none."""
    iterations: int


class _RoundOver(Exception):
    """Ends a run of SciPy's solver, which has no other way to be stopped."""


class RootFinder:
    """The search for a root of `psi`, whose values at `start` are `at_start`. Call with floating-point warnings off."""

    def __init__(
        self,
        psi: Callable[[Array], Array],
        jacobian: Callable[[Array], Array] | None,
        start: Array,
        names: Sequence[str],
        at_start: Array,
    ) -> None:
        self._equations, self._jacobian, self._names = Equations(psi, *at_start.shape), jacobian, names
        self._first = self._equations.sketch(at_start)
        self._point, self._here, self._mean = start, self._first, self._equations.mean(self._first)
        self._steps = np.diag(first_steps(start, STEP))
        self._radius, self._iterations = 1 / STEP, 0

    def solve(self) -> Root:
        """The root; an error where there is none, or no single one."""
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
            residual = length(weights.dot(self._mean))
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
            reached = self._descend(
                weights.dot(self._slopes(tangent)), weights, 1 if tangent.jumps else _STEPS_PER_ROUND
            )
            stalled = not reached < 0.99 * residual
            central = stalled or reached < _NEAR
        if flat is not None:
            raise not_identified(flat, self._names)
        worst = int(np.abs(self._mean / tangent.units).argmax())
        raise ConvergenceError(
            f"The equations were not solved: the mean of equation {worst + 1} is still {self._mean[worst]:.3g}. "
            "They may have no finite root. Try other starting values, or m_estimate() on a loss."
        )

    def _move(self, point: Array, here: Array) -> None:
        self._point, self._here, self._mean = point, here, self._equations.mean(here)

    def _slopes(self, tangent: Tangent) -> Array:
        return tangent.slopes if self._jacobian is None else self._jacobian(self._point).dot(self._steps.T)

    def _tangent(self, central: bool) -> Tangent:
        tangent = self._equations.tangent(self._point, self._here, self._steps, central)
        self._steps = tangent.steps
        return tangent

    def _conditioned_tangent(self, central: bool) -> tuple[Tangent, Array | None]:
        """The tangent along steps that change the rows in unrelated ways, and the directions that change nothing."""
        tangent = self._tangent(central)
        if (skewed := tangent.skewed_axes()) is None:
            return tangent, None
        axes, effects = skewed
        if (flat := effects <= (_NO_EFFECT_CENTRAL if central else _NO_EFFECT_FORWARD)).any():
            return tangent, self._comparable(axes[:, flat])
        if not tangent.jumps:
            self._steps = (axes / effects).T @ self._steps
            tangent = self._tangent(central)
        return tangent, None

    def _comparable(self, directions: Array) -> Array:
        return np.asarray(self._steps.T @ directions / np.abs(self._steps).max(axis=0)[:, None])

    def _descend(self, jacobian: Array, weights: Array, most: int) -> float:
        """At most so many steps, until the method needs a new Jacobian. Gives the length of the `weights` mean ψ."""
        from scipy.optimize import root

        equations, origin, first = self._equations, self._point, weights.dot(self._mean)
        size, moves, farthest = length(first), 0, 0.0

        def residuals(step: Array) -> Array:
            nonlocal size, moves, farthest
            if not step.any():
                return np.asarray(first)
            trial = equations.at(point := origin + step.dot(self._steps))
            reached = length(after := weights.dot(equations.mean(trial)))
            if is_better := reached < size:
                self._move(point, trial)
                before, size, moves, farthest = size, reached, moves + 1, length(step)
            if moves and (not is_better or moves == most or not _SOLVED / 10 < size < 0.8 * before):
                raise _RoundOver
            # Where ψ is undefined or huge, its values would only spoil the updates of the Jacobian.
            return np.asarray(after if reached < 10 * size else 2 * first)

        # The method gives up after its trust region has shrunk a thousandfold.
        for radius in self._radius * 1e-3 ** np.arange(4 if size > 0 and np.isfinite(jacobian).all() else 0):
            options = {"factor": radius, "diag": np.ones(len(origin)), "xtol": 0}
            with suppress(_RoundOver):
                root(residuals, np.zeros(len(origin)), jac=lambda _: jacobian, method="hybr", options=options)
            if moves:
                break
        self._iterations, self._radius = self._iterations + moves, max(3 * farthest, 1 / STEP)
        return size

    def _sweep(self) -> bool:
        """Move each parameter to where its own equation changes sign. Tells whether all have such a place."""
        crossed = True
        for j in range(len(self._point)):

            def total(value: float, j: int = j) -> float:
                return self._equations.total(np.where(np.arange(len(self._point)) == j, value, self._point), j)

            crossing = _sign_change(total, float(self._point[j]))
            if crossing is None:
                crossed = False
            else:
                self._point = np.where(np.arange(len(self._point)) == j, crossing, self._point)
        self._move(self._point, self._equations.at(self._point))
        self._iterations += 1
        self._steps, self._radius = np.diag(first_steps(self._point, STEP)), 1 / STEP
        return crossed

    def _confirmed(self, tangent: Tangent, weights: Array, flat: Array | None, stalled: bool) -> Root | None:
        """The root, if a fresh Jacobian is regular and leaves only a negligible step."""
        jacobian = weights.dot(self._slopes(tangent))
        left, singular, axes = np.linalg.svd(np.nan_to_num(jacobian))
        if flat is not None or singular[-1] <= _SINGULAR * singular[0]:
            raise not_identified(self._comparable(axes[-1:].T) if flat is None else flat, self._names)
        if tangent.one_sided:
            raise _root_at_infinity()
        inverse = axes.T.dot(left.T.dot(weights) / singular[:, None])
        step = inverse.dot(self._mean)
        if length(step) * STEP > (10 * _NEAR if stalled else _SOLVED):
            return None
        if self._jacobian is not None and np.abs(jacobian - weights @ tangent.slopes).max() > 0.01 * singular[0]:
            warn("jacobian is not the derivative of psi at the estimate. The standard errors rest on it: check it.")
        return Root(self._point - step.dot(self._steps), self._steps.T.dot(inverse), self._iterations + 1)

    def _solved_at_jump(self, tangent: Tangent, weights: Array) -> bool:
        """A mean of step functions stays the share of a few rows from 0; with ties it only changes sign."""
        before, crossed = self._point, self._sweep()
        reach = np.abs(tangent.steps).max(axis=0)
        settled = (np.abs(self._point - before) <= _SAME_JUMP * reach + _UNMOVED * np.abs(before)).all()
        close = length(weights.dot(self._mean)) <= 3 * len(before) / self._equations.count
        # From afar a clipped ψ looks like a step function too, so look again from here.
        return crossed and bool(settled or close) and self._tangent(True).jumps

    def _root_at_jump(self) -> Root:
        if (row_norms(self._here) <= _VANISHED * row_norms(self._first)).all():
            raise _root_at_infinity()
        inverse = None
        if self._jacobian is not None and np.linalg.det(given := self._jacobian(self._point)):
            inverse = np.linalg.inv(given)
        return Root(self._point, inverse, self._iterations)


def _root_at_infinity() -> ConvergenceError:
    return ConvergenceError(
        "The equations only approach 0 as the parameters grow, so they have no finite root "
        "(as under separation). Remove a parameter, or add a penalty."
    )


def _sign_change(function: Callable[[float], float], start: float) -> float | None:
    """A place near `start` between values of opposite sign, or None. The function is NaN where it is undefined."""
    from scipy.optimize import bisect

    sign, reach = np.sign(function(start)), _UNMOVED * (abs(start) or 1)
    for _ in range(60):
        values = {far: function(far) for far in (start + reach, start - reach)}
        if not sign and math.prod(np.sign(list(values.values()))) < 0:
            return start
        if beyond := [far for far, value in values.items() if sign * value < 0]:
            break
        reach *= 4
    else:
        return None

    def side(value: float) -> float:
        """Where the function is undefined, it counts as not having crossed yet."""
        return float(np.nan_to_num(sign * np.sign(function(value)), nan=1))

    return float(bisect(side, start, beyond[0], xtol=EPS * reach / 256, disp=False))
