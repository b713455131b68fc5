"""The values of a column from which a transform learns its constants, wherever its rows live."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Chunk
from betahat.data.quantiles import quantiles
from betahat.data.source import Source
from betahat.errors import DataError

Constants = tuple[float, ...]
"""What a transform has learnt."""


@dataclass(frozen=True)
class Values:
    """The non-missing values of a transform's argument, wherever they live."""

    label: str
    source: Source
    names: Sequence[str]
    of_chunk: Callable[[Chunk], Array]

    def quantiles(self, probabilities: Array, outline: tuple[int, float, float]) -> Array:
        """R's type 7 quantiles. `outline` holds the count, the least and the greatest value."""
        return quantiles(self.source, self.names, self.of_chunk, probabilities, outline)

    def total(self, task: Callable[[Array], Any]) -> Any:
        """The sum of `task` over the chunks of values."""
        of_chunk = self.of_chunk
        return self.source.reduce(self.names, lambda chunk: task(of_chunk(chunk)))

    def between(self, low: float, high: float) -> Values:
        """The values from `low` to `high`."""
        of_chunk = self.of_chunk
        return Values(
            self.label, self.source, self.names, lambda chunk: (x := of_chunk(chunk))[(x >= low) & (x <= high)]
        )

    def spread(self, centre: float, outline: tuple[int, float, float, float]) -> float:
        """The root of the sum of squares about `centre` over n - 1, in units in which no square overflows."""
        count, _, low, high = outline
        if count < 2:
            raise DataError(f"{self.label} needs at least two values, and there is one. Check the column.")
        unit = max(high - centre, centre - low) or 1.0
        return unit * math.sqrt(self.total(lambda x: np.square((x - centre) / unit).sum()) / (count - 1))

    def outline(self) -> tuple[int, float, float, float]:
        """Count, mean, least and greatest value."""
        parts = self.total(lambda x: [(len(x), x.mean(), x.min(), x.max())] if len(x) else [])
        if not parts:
            raise DataError(f"{self.label} has no values to work from: all are missing. Check the column.")
        counts, means, lows, highs = np.array(parts).T
        mean = means[0] + (means - means[0]) @ (counts / counts.sum())
        return int(counts.sum()), float(mean), float(lows.min()), float(highs.max())

    def varying_outline(self) -> tuple[int, float, float, float]:
        """The outline of values that must not all be equal."""
        outline = self.outline()
        if outline[2] == outline[3]:
            raise DataError(f"{self.label} needs a column that varies, and all values are equal. Drop the term.")
        return outline
