"""Exact quantiles of values computed from a source."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Chunk
from betahat.data.source import Source


def quantiles(
    source: Source, names: Sequence[str], values: Callable[[Chunk], Array], probabilities: Array
) -> Array:
    """Linearly interpolated quantiles (R's type 7) of `values`, which gives each chunk's finite numbers."""
    found: Array = np.quantile(np.concatenate(source.reduce(names, lambda chunk: [values(chunk)])), probabilities)
    return found
