"""M-estimates of regression with Huber's or the bisquare loss, and the S-estimate that starts an MM-estimate."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.data.threads import fold
from betahat.errors import ConvergenceError
from betahat.linalg.rows import Block
from betahat.linalg.subspace import Subspace
from betahat.linalg.triangular import solve_definite

S_TUNING = 1.548
_SEARCH_ROWS = 1500


@dataclass(frozen=True)
class Loss:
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
    return float(sizes[count // 2] + (sizes[count // 2] if count % 2 else sizes[: count // 2].max())) / (2 * 0.6745)


def m_scale(residuals: Array, scale: Any, df: float, steps: int) -> Any:
    """Newton steps on the last axis towards the s at which the bisquare ρ(r / s) add up to df / 2."""
    for _ in range(steps):
        share = np.minimum(np.square(residuals / (S_TUNING * np.asarray(scale)[..., None])), 1)
        inside = np.square(1 - share)
        excess = (1 - inside * (1 - share)).sum(axis=-1) - df / 2
        change = np.clip(excess / np.maximum(6 * (share * inside).sum(axis=-1), 1e-300), -0.7, 0.7)
        scale = scale * np.exp(change)
        if np.abs(change).max() < 1e-8:
            break
    return scale


class Regression:
    """Rows in memory, each scaled by the root of its weight."""

    def __init__(self, blocks: list[Block], subspace: Subspace) -> None:
        self.subspace = subspace
        self.count = sum(block.size for block in blocks)
        ends = np.cumsum([block.size for block in blocks]).tolist()
        self._parts = [
            (
                subspace.matrix(b.x),
                b.target,
                b.weights,
                None if b.weights is None else np.sqrt(b.weights),
                slice(end - b.size, end),
            )
            for b, end in zip(blocks, ends, strict=True)
        ]
        sizes = np.abs(np.concatenate([block.target[:: 1 + self.count // 1000] for block in blocks]))
        typical = math.sqrt(np.mean([1.0 if b.weights is None else b.weights.mean() for b in blocks if b.size]))
        self.rounding = 1e-13 * typical * float(np.sort(sizes)[len(sizes) * 3 // 5] or 1e-3 * sizes.max())

    def residuals(self, point: Array) -> Array:
        coef, residuals = self.subspace.spread(point), np.empty(self.count)

        def fill(part: Any) -> None:
            x, y, _, roots, span = part
            np.subtract(y, x.times(coef), out=residuals[span])
            if roots is not None:
                residuals[span] *= roots

        fold(fill, self._parts)
        return residuals

    def products(
        self, residuals: Array, scale: float, loss: Loss, curvature: Callable[[Array], Array] | None
    ) -> tuple[Array, Array]:
        """Z'ψ in the residuals' units, and Z'WZ under the weights `curvature(u)`, by default ψ(u) / u."""

        def of_part(part: Any) -> tuple[Array, Any]:
            x, _, prior, roots, span = part
            u = residuals[span] / scale
            weights = loss.weights(u)
            pulls, weights = weights * u, weights if curvature is None else curvature(u)
            return (
                (x.cross(pulls), x.gram(weights))
                if prior is None
                else (x.cross(pulls * roots), x.gram(weights * prior))
            )

        cross, gram = fold(of_part, self._parts)
        return scale * self.subspace.cross(cross), self.subspace.gram(gram)

    def solve(
        self, loss: Loss, point: Array, rescale: Callable[[Array, float], float]
    ) -> tuple[Array, Array, float, int]:
        """The point, residuals, scale and iterations. The scale is 0 where most rows are fitted exactly.

        Reweighting picks the same minimum as the usual algorithm; once it is near, Newton's steps take over while they help.
        """
        scale, previous, newton, may_hurry, damping = math.nan, math.inf, False, True, 1.0
        for iteration in range(1, 5000):
            residuals = self.residuals(point)
            new = rescale(residuals, scale)
            if new <= self.rounding:
                return point, residuals, 0.0, iteration
            drift, scale = abs(new / scale - 1), new if iteration == 1 else scale + damping * (new - scale)
            cross, gram = self.products(residuals, scale, loss, loss.slopes if newton else None)
            step, definite = solve_definite(gram, cross)
            size = math.sqrt(abs(step @ (cross / scale)) / scale / self.count)
            if newton and (not definite or size > 2 * previous):
                newton, may_hurry = False, False
                continue
            point = point + step
            if size < 1e-11 + self.rounding / scale / 10 and not drift > 1e-9 + self.rounding / scale:
                return point, self.residuals(point), scale, iteration
            if iteration % 20 == 0:
                # Newton's steps and the median can chase each other; so, rarely, can plain reweighting.
                may_hurry, damping = False, damping if iteration < 200 else max(damping / 2, 0.05)
            newton, previous = may_hurry and (newton or size < (0.1 if loss.name == "huber" else 0.005)), size
        raise ConvergenceError(
            'The robust fit did not converge. Try loss="huber", which has one minimum, or method="mm".'
        )


def s_start(rows: Array, y: Array, df_share: float, rng: np.random.Generator) -> Array:
    """A point near the S-estimate, for r x m well-conditioned `rows`: fast-S (Salibian-Barrera and Yohai, 2006)."""
    rank, count = rows.shape
    # Enough subsets for one to be free of 35% bad rows in 9,999 runs of 10,000, within a budget.
    wanted = math.log(1e-4) / math.log1p(-max(0.65**rank, 1e-9))
    tries = int(min(max(wanted, 150), 6000, max(2e9 / rank**3, 20)))
    batch = max(1, 2**21 // max(rank * rank, count))
    points = np.vstack(
        [
            _trimmed_start(rows, y),
            *(_elemental_fits(rows, y, min(batch, tries - i), rng) for i in range(0, tries, batch)),
        ]
    )
    scales = np.concatenate(
        [
            np.partition(np.abs(y - part @ rows), count // 2)[:, count // 2]
            for part in np.array_split(points, 1 + len(points) // batch)
        ]
    )
    scales[0], floor = min(scales[0], scales.min() * 1.01), 1e-14 * (np.abs(y).mean() or 1.0)
    for kept, steps in ((max(3, min(40, int(3e8 / (rank * rank * count)))), 2), (5, 8), (1, 0)):
        best = np.argsort(scales)[:kept]
        points, scales = points[best], np.maximum(scales[best] / (0.6745 if steps == 2 else 1), floor)
        for _ in range(steps):
            residuals = y - points @ rows
            scales = np.maximum(m_scale(residuals, scales, df_share * count, 1), floor)
            weighted = rows * Loss("bisquare", S_TUNING).weights(residuals / scales[:, None])[:, None]
            points = (
                points
                + np.linalg.solve(weighted @ rows.T + 1e-10 * np.eye(rank), weighted @ residuals[..., None])[..., 0]
            )
        if steps:
            scales = m_scale(y - points @ rows, scales, df_share * count, 3)
    return np.asarray(points[0])


def _trimmed_start(rows: Array, y: Array) -> Array:
    """Least squares on the most central rows. With many columns, random subsets are hardly ever all good."""
    values = np.vstack([rows, y / (np.abs(y).mean() or 1.0)])
    spread = np.abs(values - np.median(values, axis=1, keepdims=True))
    typical = np.median(spread, axis=1, keepdims=True)
    distances = np.square(spread / np.where(typical > 0, typical, np.inf)).sum(axis=0)
    weighted = rows * np.where(distances <= np.median(distances), 1, 1e-9)
    return np.asarray(np.linalg.lstsq(weighted @ rows.T, weighted @ y)[0])


def _elemental_fits(rows: Array, y: Array, tries: int, rng: np.random.Generator) -> Array:
    """Exact fits through random sets of rows. A row that adds no rank is replaced, so rare levels do no harm."""
    rank, count = rows.shape
    by_row, sizes = np.ascontiguousarray(rows.T), np.abs(rows).max(axis=0)
    points, free = np.zeros((tries, rank)), np.tile(np.eye(rank), (tries, 1, 1))
    for drawn in rng.integers(count, size=(rank, tries)):
        direction, free = free[:, 0], free[:, 1:]
        direction = direction / np.abs(direction).max(axis=1, keepdims=True)
        moves = np.einsum("ij,ij->i", by_row[drawn], direction)
        if (stuck := np.flatnonzero(np.abs(moves) <= 1e-7 * sizes[drawn])).size:
            reach = direction[stuck] @ rows
            drawn[stuck] = ((np.abs(reach) > 1e-7 * sizes) * rng.random(reach.shape)).argmax(axis=1)
            moves[stuck] = np.where(np.abs(reach).max(axis=1) > 0, reach[np.arange(len(stuck)), drawn[stuck]], np.inf)
        chosen, direction = by_row[drawn], direction / moves[:, None]
        points += direction * (y[drawn] - np.einsum("ij,ij->i", chosen, points))[:, None]
        free = free - (free @ chosen[..., None]) * direction[:, None]
    return points


def search_sample(block: Block, leverage: Callable[[], Array], rank: int, rng: np.random.Generator) -> Block:
    """The rows on which starts are compared: a uniform sample, and enough of any rare level."""
    size = max(_SEARCH_ROWS, 20 * rank)
    if block.size <= 2 * size:
        return block
    chances = np.maximum(size / block.size, 5 * leverage())
    return block.take(np.flatnonzero(rng.random(block.size) < chances))
