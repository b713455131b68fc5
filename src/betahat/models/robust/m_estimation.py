"""M-estimates of regression with Huber's or the bisquare loss."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.arrays import EPS, Array
from betahat.errors import ConvergenceError
from betahat.linalg.bordered import Symmetric
from betahat.linalg.matrices import Matrix
from betahat.linalg.rows import Block
from betahat.linalg.subspace import Subspace
from betahat.linalg.triangular import solve_definite
from betahat.runtime.threads import fold

NORMAL_MAD = 0.6745
"""The median of |Z| for a standard normal Z, to the digits that MASS uses."""
_PRECISION = 1e-11
"""The root mean square change of the fitted values, in units of the scale, at which the iteration ends."""
_SCALE_PRECISION = 1e-9
"""The relative change of the scale at which it has settled."""
_RESIDUAL_ROUNDING = 1e-13
"""A residual below this share of a typical response is rounding."""
_MOST_STEPS = 5000
_PATIENCE = 20
"""The steps after which an iteration counts as slow."""
_NEAR = {"huber": 0.1, "bisquare": 0.005}
"""The step, in units of the scale, below which Newton's method takes over."""
_SAME_SLOPES, _MANY_ROWS = 0.003, 10_000
"""After a step below this, among so many rows, Newton's matrix has changed too little to be worth a new one."""
_PARALLEL = 1e-8
"""Two steps lie on one line where their squared cosine is this near to 1."""


@dataclass(frozen=True)
class Loss:
    """Huber's or Tukey's bisquare loss ρ, with its tuning constant. ψ is its derivative."""

    name: str
    tuning: float

    def weights(self, u: Array) -> Array:
        """ψ(u) / u for standardised residuals."""
        if self.name == "huber":
            return np.asarray(self.tuning / np.maximum(np.abs(u), self.tuning))
        return np.asarray(np.square(np.maximum(1 - np.square(u / self.tuning), 0)))

    def slopes(self, u: Array) -> Array:
        """ψ'(u)."""
        if self.name == "huber":
            return np.asarray(1.0 * (np.abs(u) <= self.tuning))
        share = np.minimum(np.square(u / self.tuning), 1)
        return np.asarray((1 - share) * (1 - 5 * share))


def median_size(residuals: Array) -> float:
    """The median absolute residual, scaled to estimate a normal σ."""
    sizes, count = np.abs(residuals), len(residuals)
    sizes.partition(count // 2)
    upper = sizes[count // 2]
    return float(upper + (upper if count % 2 else sizes[: count // 2].max())) / (2 * NORMAL_MAD)


@dataclass(frozen=True)
class Reweighted:
    """The end of an iteration. The residuals are scaled by the roots of the weights."""

    point: Array
    residuals: Array
    scale: float
    """0 where most rows are fitted exactly."""
    iterations: int


@dataclass(frozen=True)
class _Part:
    x: Matrix
    y: Array
    weights: Array | None
    roots: Array | None
    span: slice


class Regression:
    """Rows in memory, each scaled by the root of its weight."""

    def __init__(self, blocks: list[Block], subspace: Subspace) -> None:
        self.subspace, self.count, self._parts = subspace, 0, []
        for block in blocks:
            span, self.count = slice(self.count, self.count + block.size), self.count + block.size
            roots = None if block.weights is None else np.sqrt(block.weights)
            self._parts.append(_Part(subspace.matrix(block.x), block.target, block.weights, roots, span))
        every = slice(None, None, 1 + self.count // 1000)
        sizes = np.abs(np.concatenate([p.y[every] * (1 if p.roots is None else p.roots[every]) for p in self._parts]))
        sizes.sort()
        typical = sizes[len(sizes) * 3 // 5] or sizes[(sizes > 0).argmax()]
        self.rounding = _RESIDUAL_ROUNDING * float(typical)

    def residuals(self, point: Array) -> Array:
        """The scaled residuals of all rows."""
        coef, residuals = self.subspace.spread(point), np.empty(self.count)

        def fill(part: _Part) -> None:
            np.subtract(part.y, part.x.times(coef), out=residuals[part.span])
            if part.roots is not None:
                residuals[part.span] *= part.roots

        fold(fill, self._parts)
        return residuals

    def _products(
        self, residuals: Array, scale: float, loss: Loss, newton: bool, known: Symmetric | None
    ) -> tuple[Array, Symmetric]:
        """Z'ψ(u), and unless it is `known`, Z'WZ under the weights ψ'(u) for Newton's method or else ψ(u) / u."""

        def of_part(part: _Part) -> tuple[Array, Any]:
            u = residuals[part.span] / scale
            weights = loss.weights(u)
            pulls, weights = weights * u, loss.slopes(u) if newton and known is None else weights
            if part.weights is not None and part.roots is not None:
                pulls, weights = pulls * part.roots, weights * part.weights
            return part.x.cross(pulls), part.x.gram(weights) if known is None else None

        cross, gram = fold(of_part, self._parts)
        return self.subspace.cross(cross), self.subspace.gram(gram) if known is None else known

    def solve(self, loss: Loss, point: Array, rescale: Callable[[Array, float], float]) -> Reweighted:
        """Solve Σ ψ(r / s) z = 0 from `point` by iteratively reweighted least squares.

        Reweighting decides which local minimum is reached. Once that is near, Newton's steps take over while they help.
        `rescale` gives the next scale from the residuals and the last one.
        """
        scale, last_size, last_step = math.nan, math.inf, point
        newton, may_hurry, damping = False, True, 1.0
        known: Symmetric | None = None
        for iteration in range(1, _MOST_STEPS):
            residuals = self.residuals(point)
            # A scale that sinks slowly towards 0 loses its steps to rounding well before it gets there.
            if (new := rescale(residuals, scale)) <= self.rounding * (1 if iteration < _PATIENCE else 1000):
                return Reweighted(point, residuals, 0.0, iteration)
            drift, scale = abs(new / scale - 1), new if damping == 1 else scale + damping * (new - scale)
            cross, gram = self._products(residuals, scale, loss, newton, known if newton else None)
            step, definite = solve_definite(gram, cross)
            size, step = math.sqrt(abs(step @ cross) / self.count), scale * step
            if newton and (not definite or size > 2 * last_size):
                newton = may_hurry = False
                continue
            point, known = point + step, gram if newton and size < _SAME_SLOPES and self.count > _MANY_ROWS else None
            noise = self.rounding / scale
            if iteration > _PATIENCE and size >= last_size:
                # A few huge rows round far more than a typical one, which shows in steps that no longer shrink.
                noise += 100 * EPS * math.sqrt(np.abs(gram.diagonal()) @ np.square(point)) / scale
            if size < _PRECISION + noise / 10 and not drift > _SCALE_PRECISION + noise:
                return Reweighted(point, self.residuals(point), scale, iteration)
            if iteration % _PATIENCE == 0:
                # Newton's steps and the median can chase each other; so, rarely, can plain reweighting.
                may_hurry = False
                if (remaining := _remaining_steps(step, last_step, gram)) and not newton:
                    point = point + remaining * step
                elif iteration >= 10 * _PATIENCE:
                    damping = max(damping / 2, 0.05)
            newton, last_size, last_step = may_hurry and (newton or size < _NEAR[loss.name]), size, step
        raise ConvergenceError(
            'The robust fit did not converge: its scale keeps changing. Try method="mm", or rq() for the median.'
        )


def _remaining_steps(step: Array, last: Array, gram: Symmetric) -> float:
    """Where steps shrink slowly along one line, as when the scale sinks to 0: their geometric series, in steps."""
    overlap, square = step @ gram @ last, last @ gram @ last
    ratio, straight = overlap / square, overlap * overlap > (1 - _PARALLEL) * square * (step @ gram @ step)
    return float(0.999 * ratio / (1 - ratio)) if straight and 0.9 < ratio < 1 else 0.0
