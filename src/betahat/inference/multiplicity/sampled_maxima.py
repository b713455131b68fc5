"""How the tail of the largest of several normal statistics differs between two correlation matrices.

Both get the same draws, so the closer they are, the sooner the answer settles.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy import special

from betahat.arrays import Array

_DRAWS_A_ROUND = 1024
_MOST_VALUES = 2**25
_ERROR, _RELATIVE_ERROR = 2.5e-4, 5e-3  # the standard errors at which a tail is settled
_RADII = 2048


def sampled_ratios(correlation: Array, other: Array, sides: int, points: Array, tails: Array) -> Array:
    """The tail under `correlation` over that under `other`, which is `tails` at `points`."""
    sampler, is_far = _Sampler(np.stack([correlation, other]), sides), tails < _ERROR / _RELATIVE_ERROR
    near = sampler.ratios(sampler.along_rays, points[~is_far], _ERROR / tails[~is_far])
    return np.append(near, sampler.ratios(sampler.past_the_point, points[is_far], _RELATIVE_ERROR))


class _Sampler:
    def __init__(self, pair: Array, sides: int) -> None:
        self._sides, self._size, self._rng = sides, pair.shape[1], np.random.default_rng(0)
        values, axes = np.linalg.eigh(pair)
        self._roots = ((axes * np.sqrt(np.maximum(values, 0))[:, None]) @ axes.mT).astype(np.float32)
        self._forced = np.arange(self._size * max(1, _DRAWS_A_ROUND // self._size)) % self._size
        self._along = np.ascontiguousarray(pair[:, :, self._forced], np.float32)
        self._step = (self._size**0.5 + 5) / _RADII
        self._longer = special.chdtrc(self._size, np.square(self._step * (np.arange(_RADII) + 0.5)))

    def ratios(self, draw: Callable[[Array], Array], points: Array, error: Array | float) -> Array:
        """`draw` gives values by point, matrix and draw, whose means are in the ratio of the tails."""
        sums, squares, unsettled = np.zeros((len(points), 2)), np.zeros(len(points)), np.arange(len(points))
        for _ in range(max(8, _MOST_VALUES // self._along[0].size)):
            values = draw(points[unsettled])
            sums[unsettled] += values.sum(axis=2)
            squares[unsettled] += np.square(values[:, 0] - values[:, 1]).sum(axis=1)
            if not len(unsettled := np.flatnonzero(np.sqrt(squares) > error * sums[:, 1])):
                break
        return np.asarray(sums[:, 0] / sums[:, 1])

    def _normals(self) -> Array:
        return self._rng.standard_normal(self._along.shape[1:], np.float32)

    def _signed(self, statistics: Array) -> Array:
        return np.abs(statistics, out=statistics) if self._sides == 2 else statistics

    def along_rays(self, points: Array) -> Array:
        """The chance of passing each point given a draw's direction, whose length is a chi variate (Deák, 1980)."""
        normals = self._normals()
        largest = self._signed(self._roots @ normals).max(axis=1) / np.sqrt(np.square(normals).sum(axis=0))
        with np.errstate(all="ignore"):
            places = (points[:, None, None] / (self._step * largest)).astype(np.intp)
        longer: Array = self._longer.take(places, mode="clip")
        return longer if self._sides == 2 else np.where(largest > 0, longer, 1 - longer)

    def past_the_point(self, points: Array) -> Array:
        """Force one statistic past the point, and share the draw among all that are past it (Owen et al., 2019)."""
        draws = np.arange(len(self._forced))
        free = self._roots @ self._normals()
        free -= self._along * free[:, None, self._forced, draws]
        depths = (self._rng.permutation(draws) + self._rng.random()) / len(draws)
        counts = []
        for point in points.tolist():
            statistics = self._along * -special.ndtri(depths * special.ndtr(-point)).astype(np.float32)
            statistics += free
            counts.append((self._signed(statistics) >= point).sum(axis=1, dtype=np.uint16))
        return np.asarray(1 / np.maximum(counts, 1))
