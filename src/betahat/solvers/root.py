"""Solve mean ψ(θ) = 0, for equations and parameters of any scale."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from betahat.arrays import Array, row_norms
from betahat.errors import ConvergenceError
from betahat.linalg.least_squares import length
from betahat.solvers.damped import damped_step, not_identified
from betahat.solvers.differences import first_steps, representable, tuned

_STEP = 1e-5
_WIDE_STEP = 0.2
_SINGULAR = 1e-7


@dataclass(frozen=True)
class Root:
    point: Array
    values: Array
    """ψ at the root: n x k."""
    inverse: Array | None
    """The inverse of the mean Jacobian, or None where ψ jumps."""
    iterations: int


class Equations:
    """Each evaluation is boiled down to the mean and to a few signed sums, which stand in for the rows' own changes."""

    def __init__(
        self,
        psi: Callable[[Array], Array],
        jacobian: Callable[[Array], Array] | None,
        start: Array,
        names: Sequence[str],
        count: int,
    ) -> None:
        self.psi, self.jacobian, self.names = psi, jacobian, names
        self.count = count
        self.buckets = min(self.count, max(64, 2 * len(start)))
        self.depth = self.count // self.buckets
        signs = np.where(np.random.default_rng(0).random((self.buckets, self.depth)) < 0.5, -1.0, 1.0)
        self.weights = np.stack([np.ones_like(signs), signs], axis=1)
        self.of_ones = np.append(signs.sum(axis=1), np.ones(count - signs.size)) / math.sqrt(count)
        self.point, self.steps, self.jumps = start, first_steps(start, _STEP), False
        self.mean, self.sketch = self.evaluate(start)
        self.units, self.floor = np.ones(len(start)), np.zeros(len(start))

    def evaluate(self, point: Array) -> tuple[Array, Array]:
        values, whole = self.psi(point), self.buckets * self.depth
        sums = self.weights @ values[:whole].reshape(self.buckets, self.depth, -1)
        sketch = np.vstack([sums[:, 1], values[whole:]])
        return (sums[:, 0].sum(axis=0) + values[whole:].sum(axis=0)) / self.count, sketch / math.sqrt(self.count)

    def linearise(self, central: bool) -> tuple[Array, Array]:
        """The changes in the mean and in the sketch along each of `steps`, which are tuned on the way."""
        point, sizes = self.point, row_norms(self.sketch.T)
        # An equation without data in it is near 0 in every row at the root, so its size is that of its terms.
        constant = self._constant()
        self.units = np.where(constant, np.inf, np.maximum(sizes, self.floor))
        means, sketches, self.jumps = [], [], False
        for j, step in enumerate(self.steps.T.copy()):

            def change(multiple: float, step: Array = step) -> tuple[float, tuple[Array, Array, Array]]:
                taken = representable(point, multiple * step)
                mean, sketch = self.evaluate(point + taken)
                moved = row_norms((sketch - self.sketch).T)
                size = float((moved / self.units).max())
                if not size and moved.any():
                    size = float(np.abs(taken[taken != 0] / np.where(point != 0, point, 1)[taken != 0]).max())
                return size, (taken, mean, sketch)

            _, size, (taken, mean, sketch) = tuned(change, _STEP)
            if jump := size > 8 * _STEP:
                self.jumps, (_, size, (taken, mean, sketch)) = True, tuned(change, _WIDE_STEP)
            before = self.evaluate(point - taken) if size and (central or jump) else None
            if not size:
                taken, mean, sketch = step, self.mean, self.sketch
            two_sided = before is not None and np.isfinite(before[1]).all()
            means.append((mean - before[0]) / 2 if before and two_sided else mean - self.mean)
            sketches.append((sketch - before[1]) / 2 if before and two_sided else sketch - self.sketch)
            self.steps[:, j] = taken
        changes = np.array(means).T
        self.units = np.where(constant, np.abs(changes).max(axis=1) / _STEP, self.units)
        self.units[self.units == 0] = 1
        self.floor = np.where(self.floor > 0, self.floor, 1e-6 * self.units)
        return changes if self.jacobian is None else self.jacobian(point) @ self.steps, np.array(sketches) / self.units

    def _constant(self) -> Array:
        """The equations that have the same value in every row."""
        return np.asarray(row_norms((self.sketch - np.outer(self.of_ones, self.mean)).T) <= 1e-12 * np.abs(self.mean))

    def conditioned(self, central: bool) -> tuple[Array, Array | None]:
        """The Jacobian along steps that change the rows in unrelated ways, and the directions that change nothing."""
        changes, sketches = self.linearise(central)
        rows = sketches.reshape(len(sketches), -1)
        norms = row_norms(rows)
        _, singular, axes = np.linalg.svd((rows / np.where(norms > 0, norms, 1)[:, None]).T, full_matrices=False)
        axes = axes.T * (_STEP / np.where(norms > 0, norms, _STEP))[:, None]
        flat = singular <= (1e-9 if central else _SINGULAR) * singular[0]
        if flat.any():
            return changes, self.comparable(axes[:, flat])
        if singular[-1] < 0.01 * singular[0] and not self.jumps:
            self.steps = self.steps @ (axes / singular)
            changes, _ = self.linearise(central)
        return changes, None

    def comparable(self, directions: Array) -> Array:
        return np.asarray(self.steps @ directions / np.abs(self.steps).max(axis=1, keepdims=True))

    def whitening(self, changes: Array) -> Array:
        """Weights that make the equations uncorrelated and of unit spread, so that none drowns another."""
        spread = self.sketch / self.units
        moments = spread.T @ spread + 1e-6 * (slopes := changes / self.units[:, None] / _STEP) @ slopes.T
        moments += np.diag(1e-15 * moments.diagonal() + (moments.diagonal() < 1e-4))
        return np.asarray(np.linalg.inv(np.linalg.cholesky(moments)) / self.units)

    def solve(self) -> Root:
        """Broyden's updates serve while they make good progress; a fresh Jacobian confirms the root."""
        radius, iterations, central, stuck = 1 / _STEP, 0, False, 0
        for _ in range(150):
            changes, flat = self.conditioned(central)
            weights = self.whitening(changes)
            jacobian = weights @ changes
            if central and (root := self._confirmed(jacobian, weights, flat, iterations, stuck)):
                return root
            moves = 0
            while moves < 30 and (size := length(residuals := weights @ self.mean)) > 1e-10 * (moves > 0):
                trials = []

                def size_at(step: Array, trials: list[tuple[Array, Array]] = trials, weights: Array = weights) -> float:
                    trials.append(self.evaluate(self.point + self.steps @ step))
                    return length(weights @ trials[-1][0]) if np.isfinite(trials[-1][1]).all() else math.inf

                found = damped_step(jacobian, residuals, radius, size, size_at, tries=2 if moves else 30)
                if found is None:
                    break
                step, radius = found
                self.point, (self.mean, self.sketch) = self.point + self.steps @ step, trials[-1]
                moves, iterations, after = moves + 1, iterations + 1, weights @ self.mean
                jacobian = jacobian + np.outer(after - residuals - jacobian @ step, step / (step @ step))
                if length(after) > 0.8 * size or self.jumps:
                    break
            stuck = 0 if moves else stuck + 1
            central = length(weights @ self.mean) < 1e-6 or stuck > 0
            radius = radius if moves else 1 / _STEP
            if stuck > 2:
                break
        if flat is not None:
            raise not_identified(flat, self.names)
        worst = int(np.abs(self.mean / self.units).argmax())
        raise ConvergenceError(
            f"The equations were not solved: the mean of equation {worst + 1} is still {self.mean[worst]:.3g}, or the "
            "parameters keep growing. They may have no finite root. Try other starting values, or m_estimate() on a loss."
        )

    def _confirmed(
        self, jacobian: Array, weights: Array, flat: Array | None, iterations: int, stuck: int
    ) -> Root | None:
        residuals = weights @ self.mean
        if self.jumps:
            # The mean of a step function can come no closer to 0 than the share of a few rows.
            close = stuck and length(residuals) <= 3 * len(residuals) / self.count
            return Root(self.point, self.psi(self.point), None, iterations) if close else None
        if length(residuals) > 1e-6:
            return None
        _, singular, axes = np.linalg.svd(jacobian)
        if flat is not None or singular[-1] <= 1e-8 * singular[0]:
            raise not_identified(self.comparable(axes[-1:].T) if flat is None else flat, self.names)
        step = -np.linalg.solve(jacobian, residuals)
        if length(step) * _STEP > (1e-5 if stuck else 1e-8):
            return None
        point = self.point + self.steps @ step
        return Root(point, self.psi(point), self.steps @ np.linalg.solve(jacobian, weights), iterations + 1)
