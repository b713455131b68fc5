"""A fingerprint of the rows, by which a later pass notices that they were changed in place."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np

from betahat.arrays import Array

_PROBE_PERIOD = 65_521  # a prime, so that no usual cycle in the data lines up with it
_SAME_SUM = 1e-11  # the same terms, added in other blocks, differ by less than this share of their sizes


@cache
def _probe_cycle() -> Array:
    """Two periods of weights between 1 and 2, spread by the golden ratio."""
    steps = np.arange(_PROBE_PERIOD) ** 2 * 0.6180339887498949
    return np.tile(1 + (steps - np.floor(steps)), 2)


def probe_weights(start: int, size: int) -> Array:
    """Weights that depend on a row's position alone, so that a checksum notices rows that have moved."""
    first = start % _PROBE_PERIOD
    cycle = _probe_cycle()
    return (
        cycle[first : first + size] if size <= _PROBE_PERIOD else np.resize(cycle[first : first + _PROBE_PERIOD], size)
    )


def fingerprint(values: Array, weights: Array | None, offset: Array | None, probe: Array) -> Array:
    """A fingerprint of the rows. It is also the cheapest way to learn whether all are finite."""
    sums: Array = values.dot(probe)
    if weights is None and offset is None:
        return sums
    return np.append(sums, [np.dot(further, probe) for further in (weights, offset) if further is not None])


@dataclass(slots=True)
class Checksum:
    """The fingerprints of all blocks added up, and beside them the sizes against which their rounding is judged."""

    sums: Array
    magnitudes: Array

    def __add__(self, other: Checksum) -> Checksum:
        return Checksum(self.sums + other.sums, self.magnitudes + other.magnitudes)

    @staticmethod
    def of(sums: Array) -> Checksum:
        """That of one block, from its `fingerprint`."""
        return Checksum(sums, np.abs(sums))

    def take(self, rows: list[int], rest: int) -> Checksum:
        """The checksum of a design that has these of the numeric rows, and all from `rest` on."""
        places = [*rows, *range(rest, len(self.sums))]
        return Checksum(self.sums[places], self.magnitudes[places])

    def matches(self, other: Checksum) -> bool:
        """Whether the two are of the same rows, up to rounding."""
        return bool((np.abs(self.sums - other.sums) <= _SAME_SUM * (self.magnitudes + other.magnitudes)).all())
