"""Confidence limits by inverting a test whose p-value has no closed-form inverse."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from betahat.arrays import Array

_STEPS = np.concatenate([np.arange(0.5, 6, 0.5), 6 * 1.5 ** np.arange(6), 2.0 ** np.arange(6, 21)])
"""The distances that are tried, in standard errors. A limit beyond the last is infinite."""
_BISECTIONS = 34
_ROUNDING = 1e-9
"""Lets a p-value of exactly 0.1 reject at the level 0.9, although 1 - 0.9 is a little less."""


def accepted_range(p_values: Callable[[Array], Array], tested: Array, alpha: Array | float) -> tuple[Array, Array]:
    """How far the null value can lie below and above each of k estimates before the test rejects.

    A p-value need not fall steadily with distance. So the range ends at the first rejection on each side, except that
    it always reaches the value that is `tested` where that is accepted: the limits then agree with the p-value.

    Parameters
    ----------
    p_values
        From k x m distances, each the estimate less a null value in standard errors, to their p-values.
    tested
        For each estimate, that distance for the null value of its table.
    alpha
        The level of each test.
    """
    least, sides = np.reshape(alpha, (-1, 1)) * (1 + _ROUNDING), np.array([1.0, -1.0])
    steps = np.sort(np.column_stack([np.tile(_STEPS, (len(tested), 1)), np.abs(tested)]))
    accepted = np.where(p_values(tested[:, None]) > least, tested[:, None], 0)
    rejected = np.stack([(p_values(side * steps) <= least) & (steps > side * accepted) for side in sides], axis=1)
    first = rejected.argmax(axis=2)
    inner, outer = (np.take_along_axis(ends, first, 1) for ends in (np.pad(steps, ((0, 0), (1, 0))), steps))
    for _ in range(_BISECTIONS):
        middle = (inner + outer) / 2
        inner, outer = np.where(p_values(sides * middle) > least, (middle, outer), (inner, middle))
    below, above = np.where(rejected.any(axis=2), inner, np.inf).T
    return below, above
