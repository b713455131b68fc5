"""Finite differences whose steps suit each parameter's own scale, for functions that users write."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from betahat.arrays import Array

Found = TypeVar("Found")

LEEWAY = 8
"""A tuned change is within this factor of its target."""
_MOST_ATTEMPTS = 40
_PROPORTIONAL_ATTEMPTS = 6
_WIDEST = 1e100


def tuned(change: Callable[[float], tuple[float, Found]], target: float) -> tuple[float, Found]:
    """Look for a multiple of some step whose `change` is near `target`. Gives that change, and what came with it.

    The change is 0 where no step has any effect, and stays far above `target` where the function jumps.
    """
    multiple, too_short, too_long = 1.0, 0.0, math.inf
    below = above = None
    for attempt in range(_MOST_ATTEMPTS):
        size, found = change(multiple)
        if target / LEEWAY <= size <= target * LEEWAY:
            return size, found
        if size < target:
            too_short = multiple
            below = (size, found) if below is None or size > 2 * below[0] else below
        else:
            too_long = multiple
            above = (size, found) if math.isfinite(size) else above
        multiple *= 1e8 if size == 0 else min(max(target / size, 1e-12), 1e12) if math.isfinite(size) else 1e-8
        bracketed = too_short > 0 and too_long < math.inf
        if bracketed and (attempt >= _PROPORTIONAL_ATTEMPTS or not too_short < multiple < too_long):
            multiple = math.sqrt(too_short * too_long)
        if too_long < 1.02 * too_short or not 1 / _WIDEST < multiple < _WIDEST:
            break
    return above or below or (0.0, found)


def first_steps(start: Array, share: float) -> Array:
    """A guess at each parameter's step, for `tuned` to improve on."""
    return np.asarray(share * np.where(start != 0, np.abs(start), 1))


def representable(point: Array, step: Array) -> Array:
    """The step that is really taken when `step` is added to `point`."""
    return np.asarray((point + step) - point)


def nudged(point: Array, share: float) -> Array:
    """Each parameter moved by an unrelated part of `share` of itself: the effect shows how large the terms are."""
    return np.asarray(point * (1 + share * np.cos(2.4 * np.arange(len(point)))))
