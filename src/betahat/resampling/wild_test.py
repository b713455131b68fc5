"""The wild bootstrap with the null imposed (Cameron, Gelbach and Miller, 2008), and the intervals that invert it.

Data are rebuilt from the fit under the null, with the signs of each cluster's residuals flipped at random. Each such
sample's Wald statistic, with a CR0 variance, comes from sums over the clusters and needs no refit.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from betahat.arrays import Array
from betahat.inference.hypothesis import Hypothesis
from betahat.inference.inversion import accepted_range
from betahat.linalg.grouping import grouped_sums
from betahat.resampling.linear import LinearResampler
from betahat.resampling.scheme import Scheme

_TIE = 1e-9
"""Statistics within this share of each other are equal, as those of the signs all + and all - are."""
_HELD_VALUES = 2**23

_Flipped = Callable[[Array], tuple[Array, Array]]
"""From samples x clusters of signs to k distances (samples x k) and their scores (k x samples x clusters)."""


class WildTests:
    """Tests on the signs of one scheme. With few clusters, every pattern of signs is used once instead."""

    def __init__(self, resampler: LinearResampler, scheme: Scheme, reps: int) -> None:
        self._resampler, self._scheme, self._reps = resampler, scheme, reps
        self.is_exhaustive = scheme.count <= math.log2(reps)
        self.levels = resampler.levels
        self._refits_effects = resampler.effects_cross(scheme.codes)
        self._sums_fit = scheme.codes is not None and scheme.count * resampler.rank <= _HELD_VALUES
        self._sums_fit &= not self._refits_effects

    @property
    def work(self) -> int:
        """About how many values the test of one coefficient goes through."""
        return self._reps * (self._scheme.count if self._sums_fit else self._resampler.size) + self._resampler.size

    def _over_signs(self, task: Callable[[Array], Array]) -> Array:
        scheme = self._scheme
        if self.is_exhaustive:
            return task(1 - 2.0 * (np.arange(2**scheme.count)[:, None] >> np.arange(scheme.count) & 1))
        return scheme.batches(self._reps, lambda rng, size: task(scheme.signs(rng, size)))

    def _flipping(self, errors: Array, directions: Array) -> _Flipped:
        """For standardised `errors`, and the orthonormal `directions` (as columns) that are tested."""
        resampler, scheme, along = self._resampler, self._scheme, self._resampler.fitted(directions)
        codes, count = scheme.codes, scheme.count
        if codes is not None and self._sums_fit:
            totals, own = resampler.cluster_coordinates(errors, codes, count), grouped_sums(codes, count, along, errors)
            overlaps = [resampler.cluster_coordinates(row, codes, count) for row in along]

            def by_cluster(signs: Array) -> tuple[Array, Array]:
                fitted = np.array([np.linalg.multi_dot([signs, totals.T, overlap]) for overlap in overlaps])
                return signs @ own.T, signs * own[:, None] - fitted

            return by_cluster

        def by_row(signs: Array) -> tuple[Array, Array]:
            flipped = scheme.on_rows(signs) * errors
            shifts = resampler.coordinates(flipped)
            flipped -= resampler.fitted(shifts)
            if self._refits_effects:
                flipped = resampler.without_effects(flipped)
            if codes is None:
                return shifts.T @ directions, flipped * along[:, None]
            return shifts.T @ directions, np.array([grouped_sums(codes, count, flipped, row) for row in along])

        return by_row

    def _p_value(self, beyond: Array) -> Array:
        """From which samples, along the last axis, are at least as extreme as the data."""
        itself = not self.is_exhaustive
        return np.asarray((np.count_nonzero(beyond, axis=-1) + itself) / (beyond.shape[-1] + itself))

    def joint(self, hypothesis: Hypothesis) -> tuple[float, Array, float]:
        """The Wald statistic, its values in the samples, and the p-value."""
        resampler = self._resampler
        restricted = (resampler.residuals + resampler.fitted(hypothesis.step)) / resampler.unit
        flipped = self._flipping(restricted, hypothesis.directions)

        def statistics(signs: Array) -> Array:
            distances, scores = flipped(signs)
            scores = np.moveaxis(scores, 0, 1)
            inverse = np.linalg.pinv(scores @ scores.mT, hermitian=True)
            return np.asarray(np.einsum("bi,bij,bj->b", distances, inverse, distances))

        observed, draws = float(statistics(np.ones((1, self._scheme.count)))[0]), self._over_signs(statistics)
        return observed, draws, float(self._p_value(draws >= observed * (1 - _TIE)))

    def single(self, loadings: Array, estimate: float) -> PValueFunction:
        """The p-value of every null value of the function with these `loadings` and this `estimate`."""
        resampler, size = self._resampler, math.hypot(*loadings)
        direction = (loadings / size)[:, None]
        # The restricted residuals are the fit's own plus a multiple of one vector, and all sums are linear in them.
        parts = [resampler.residuals / resampler.unit, resampler.fitted(direction)[0]]
        at_estimate, per_step = (self._flipping(errors, direction) for errors in parts)

        def terms(signs: Array) -> Array:
            (first, (scores,)), (second, (slopes,)) = at_estimate(signs), per_step(signs)
            squares = np.vecdot(scores, scores), 2 * np.vecdot(scores, slopes), np.vecdot(slopes, slopes)
            return np.column_stack([first, second, *squares])

        se = math.sqrt(terms(np.ones((1, self._scheme.count)))[0, 2])
        scaled = self._over_signs(terms) / [se, 1, se * se, se, 1]
        return PValueFunction(estimate, se * size * resampler.unit, np.ascontiguousarray(scaled.T), self._p_value)


@dataclass(frozen=True)
class PValueFunction:
    """At a null value t standard errors below the estimate, a sample's statistic is (a + bt)² / (c + dt + et²).

    So one set of samples tests every null value (Roodman, MacKinnon, Nielsen and Webb, 2019).
    """

    estimate: float
    se: float
    terms: Array
    """a to e, for each sample."""
    share: Callable[[Array], Array]

    def _at(self, t: Array) -> Array:
        (a, b, c, d, e), t = self.terms, t[..., None]
        return self.share((a + b * t) ** 2 >= (1 - _TIE) * t * t * (c + t * (d + t * e)))

    def p_value(self) -> float:
        """Of the null value 0."""
        return float(self._at(np.array(self.estimate / self.se)))

    def limits(self, level: float) -> tuple[float, float]:
        """The null values that the test just fails to reject."""
        (below,), (above,) = accepted_range(self._at, np.array([self.estimate / self.se]), 1 - level)
        return self.estimate - below * self.se, self.estimate + above * self.se
