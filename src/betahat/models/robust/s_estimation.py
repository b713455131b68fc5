"""The S-estimate, which starts an MM-estimate: fast-S (Salibian-Barrera and Yohai, 2006)."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.linalg.cholesky import Cholesky
from betahat.linalg.matrices import QuadraticForm
from betahat.linalg.rows import Block
from betahat.models.robust.m_estimation import NORMAL_MAD, Loss, Regression, Reweighted, median_size

_LOSS = Loss("bisquare", 1.548)
"""With this tuning, the scale withstands up to half of the rows."""
_SEARCH_ROWS = 1500
_BATCH_VALUES = 2**21
_SCALE_PRECISION = 1e-8
"""The relative Newton step after which an M-scale has all its digits."""
_LEAST_SCALE = 1e-14
"""The share of the mean response that stands in for a scale of 0 while starts are compared."""
_TRACE = 1e-10
"""A weight that changes no fit, and keeps one solvable where a level has no other rows."""
_NEW_RANK = 1e-7
"""A row adds to a subset's rank if more than this share of it lies outside their span."""


def s_estimate(regression: Regression, whole: Block, factor: Cholesky, rng: np.random.Generator) -> Reweighted:
    """The fit whose residuals have the smallest M-scale. `whole` holds the regression's rows."""
    subspace, df, sample = regression.subspace, whole.size - factor.rank, _search_sample(whole, factor, rng)
    roots = 1.0 if sample.weights is None else np.sqrt(sample.weights)
    # The columns are only scaled: rotating them would spread a few bad leverage points over all.
    columns = subspace.cross(subspace.matrix(sample.x).dense()) * roots
    sizes = np.abs(columns).mean(axis=1)
    sizes[sizes == 0] = 1
    start = _best_start(columns / sizes[:, None], sample.target * roots, rng) / sizes

    def rescale(residuals: Array, scale: float) -> float:
        if np.count_nonzero(np.abs(residuals) > regression.rounding) <= df / 2:
            return 0.0
        guess = scale if scale > 0 else median_size(residuals) or np.abs(residuals).mean()
        return float(_m_scale(residuals, guess, df, 50))

    return regression.solve(_LOSS, start, rescale)


def _m_scale(residuals: Array, scale: Any, df: float, steps: int) -> Any:
    """Newton steps on the last axis towards the s at which the bisquare ρ(r / s) add up to df / 2."""
    for _ in range(steps):
        share = np.minimum(np.square(residuals / (_LOSS.tuning * np.asarray(scale)[..., None])), 1)
        inside = np.square(1 - share)
        excess = (1 - inside * (1 - share)).sum(axis=-1) - df / 2
        change = np.clip(excess / np.maximum(6 * (share * inside).sum(axis=-1), 1e-300), -0.7, 0.7)
        scale = scale * np.exp(change)
        if np.abs(change).max() < _SCALE_PRECISION:
            break
    return scale


def _search_sample(block: Block, factor: Cholesky, rng: np.random.Generator) -> Block:
    """The rows on which starts are compared: a uniform sample, and enough of any rare level."""
    size = max(_SEARCH_ROWS, 20 * factor.rank)
    if block.size <= 2 * size:
        return block
    leverage = block.weighted(block.x.quadratic(QuadraticForm(factor.root)))
    return block.take(np.flatnonzero(rng.random(block.size) < np.maximum(size / block.size, 5 * leverage)))


def _best_start(rows: Array, y: Array, rng: np.random.Generator) -> Array:
    """A point near the S-estimate, for r x m `rows`: many rough starts, of which ever fewer are improved."""
    rank, count = rows.shape
    points, scales = _rough_starts(rows, y, rng)
    floor, ridge = _LEAST_SCALE * (np.abs(y).mean() or 1.0), _TRACE * np.eye(rank)
    affordable = min(max(int(3e8 / (rank * rank * count)), 3), 40)
    for kept, steps in ((affordable, 2), (5, 8)):
        best = np.argsort(scales)[:kept]
        points, scales = points[best], np.maximum(scales[best], floor)
        for _ in range(steps):
            residuals = y - points @ rows
            scales = np.maximum(_m_scale(residuals, scales, count - rank, 1), floor)
            weighted = rows * _LOSS.weights(residuals / scales[:, None])[:, None]
            points = points + np.linalg.solve(weighted @ rows.T + ridge, weighted @ residuals[..., None])[..., 0]
        scales = _m_scale(y - points @ rows, scales, count - rank, 3)
    return np.asarray(points[np.argsort(scales)[0]])


def _rough_starts(rows: Array, y: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Points, and the scale of their residuals by the median."""
    rank, count = rows.shape
    # Enough subsets for one to be free of 35% bad rows in 9,999 runs of 10,000, within a budget.
    wanted = math.log(1e-4) / math.log1p(-max(0.65**rank, 1e-9))
    tries = int(min(max(wanted, 150), 6000, max(2e9 / rank**3, 20)))
    batch = max(1, _BATCH_VALUES // max(rank * rank, count))
    batches = [_trimmed_start(rows, y)[None]]
    batches += [_elemental_fits(rows, y, min(batch, tries - done), rng) for done in range(0, tries, batch)]
    scales = np.concatenate([np.partition(np.abs(y - part @ rows), count // 2)[:, count // 2] for part in batches])
    scales[0] = min(scales[0], 1.01 * scales.min())  # the trimmed start always goes through
    return np.vstack(batches), scales / NORMAL_MAD


def _trimmed_start(rows: Array, y: Array) -> Array:
    """Least squares on the most central rows. With many columns, random subsets are hardly ever all good."""
    values = np.vstack([rows, y / (np.abs(y).mean() or 1.0)])
    spread = np.abs(values - np.median(values, axis=1, keepdims=True))
    typical = np.median(spread, axis=1, keepdims=True)
    distances = np.square(spread / np.where(typical > 0, typical, np.inf)).sum(axis=0)
    weighted = rows * np.where(distances <= np.median(distances), 1, 10 * _TRACE)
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
        if (stuck := np.flatnonzero(np.abs(moves) <= _NEW_RANK * sizes[drawn])).size:
            reach = direction[stuck] @ rows
            drawn[stuck] = ((np.abs(reach) > _NEW_RANK * sizes) * rng.random(reach.shape)).argmax(axis=1)
            moves[stuck] = np.where(np.abs(reach).max(axis=1) > 0, reach[np.arange(len(stuck)), drawn[stuck]], np.inf)
        chosen, direction = by_row[drawn], direction / moves[:, None]
        points += direction * (y[drawn] - np.einsum("ij,ij->i", chosen, points))[:, None]
        free = free - (free @ chosen[..., None]) * direction[:, None]
    return points
