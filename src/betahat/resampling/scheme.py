"""Which rows, clusters, errors or signs each resample is made of."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from betahat.arrays import Array
from betahat.resampling.draws import ParametricResampler, Resampler
from betahat.runtime.random_streams import stream
from betahat.runtime.threads import in_waves

_BATCH_VALUES = 2**20
_CACHED_COUNTS = 2**15


@dataclass(frozen=True)
class Scheme:
    """Draws resamples of `count` units: the rows, or the clusters that `codes` put them in."""

    resampler: Resampler
    kind: str
    codes: Array | None
    count: int
    errors: Array | None
    """What the residual bootstrap draws from, or the wild one flips."""
    seed: int

    def batches(self, reps: int, draw: Callable[[np.random.Generator, int], Array]) -> Array:
        """Each batch has its own random stream, so the result does not depend on the number of threads."""
        step = max(1, min(_BATCH_VALUES // self.resampler.size, 2048 if self.resampler.batched else 16))

        def batch(start: int) -> Array:
            return draw(stream(self.seed, start), min(step, reps - start))

        return np.concatenate(list(in_waves("Resampling", batch, range(0, reps, step), self.resampler.batched)))

    def on_rows(self, values: Array) -> Array:
        """From resamples x units to resamples x rows."""
        return values if self.codes is None else values.take(self.codes, axis=1)

    def signs(self, rng: np.random.Generator, reps: int) -> Array:
        """Resamples x units of -1 and 1, equally likely."""
        octets = rng.integers(256, size=(reps, -(-self.count // 8)), dtype=np.uint8)
        return np.asarray(2.0 * np.unpackbits(octets, axis=1, count=self.count) - 1)

    def counts(self, rng: np.random.Generator, reps: int) -> Array:
        """How often each unit is drawn."""
        counts = np.empty((reps, self.count))
        step = max(1, _CACHED_COUNTS // self.count)
        for first in range(0, reps, step):
            part = counts[first : first + step]
            drawn = rng.integers(self.count, size=part.shape)
            if len(part) > 1:
                drawn += self.count * np.arange(len(part))[:, None]
            part[:] = np.bincount(drawn.ravel(), minlength=part.size).reshape(part.shape)
        return counts

    @cached_property
    def _by_cluster(self) -> tuple[Array, Array] | None:
        """With these sums, a wild resample needs no pass over the rows."""
        if self.codes is None or self.errors is None:
            return None
        return self.resampler.by_cluster(self.errors, self.codes, self.count)

    def draw(self, rng: np.random.Generator, reps: int) -> Array:
        """The coefficients of so many resamples."""
        if isinstance(self.resampler, ParametricResampler):
            return self.resampler.simulated(rng, reps)
        if self.kind == "pairs":
            return self.resampler.with_counts(self.on_rows(self.counts(rng, reps)))
        assert self.errors is not None
        if self.kind == "wild":
            if self._by_cluster is not None:
                coef, changes = self._by_cluster
                return np.asarray(coef + self.signs(rng, reps) @ changes)
            return self.resampler.with_errors(self.on_rows(self.signs(rng, reps)) * self.errors)
        return self.resampler.with_errors(self.errors.take(rng.integers(self.count, size=(reps, self.count))))

    def jackknife(self) -> Array:
        """Leave out each unit, or where there are many, each of some random lots of them."""
        lots = min(self.count, 2000 if self.resampler.batched and self.count <= 50_000 else 200)
        lot_of = stream(self.seed, 0, 0).permutation(self.count) % lots
        parts = np.array_split(np.arange(lots), min(lots, 1 + lots * self.resampler.size // _BATCH_VALUES))
        return np.vstack([self.resampler.with_counts(self.on_rows(1.0 * (lot_of != part[:, None]))) for part in parts])
