"""Finite differences whose steps suit each parameter's own scale, for functions that users write."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from betahat.arrays import Array

Found = TypeVar("Found")


def tuned(change: Callable[[float], tuple[float, Found]], target: float) -> tuple[float, float, Found]:
    """A multiple of some step whose relative `change` is near `target`; that change; and what came with it.

    The change is 0 where no step has any effect, and stays far above `target` where the function jumps.
    """
    multiple, low, high, best = 1.0, 0.0, math.inf, None
    for attempt in range(40):
        size, found = change(multiple)
        if target / 8 <= size <= 8 * target:
            return multiple, size, found
        if size < target:
            low = multiple
        else:
            high = multiple
        if best is None or (math.isfinite(size) and (size > target or not best[1] > target)):
            best = multiple, size if math.isfinite(size) else 0.0, found
        guess = multiple * (min(max(target / size, 1e-12), 1e12) if 0 < size < math.inf else 1e8 if size == 0 else 1e-8)
        multiple = (
            guess
            if low < guess < high and (attempt < 6 or not low or high == math.inf)
            else math.sqrt(low) * math.sqrt(high)
        )
        if high < 1.5 * low or not 1e-280 < multiple < 1e280:
            break
    assert best is not None
    return best


def first_steps(start: Array, share: float) -> Array:
    """A guess for `tuned` to improve on: a column for each parameter."""
    return np.diag(share * np.where(start != 0, np.abs(start), 1))


def representable(point: Array, step: Array) -> Array:
    """The step that is really taken when `step` is added to `point`."""
    return np.asarray((point + step) - point)
