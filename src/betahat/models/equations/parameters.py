"""The named parameters of a model that the user writes: their starts, their bounds, and which are not identified."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.errors import BetahatError, NotIdentifiedError, listing, suggestion

_INVOLVED = 1e-4
"""A parameter takes part in a direction where it has at least this share of the largest entry."""


def named_start(start: Any) -> tuple[tuple[str, ...], Array]:
    """The parameters' names and first values. A dict or a Series gives the names."""
    named = dict(start) if hasattr(start, "keys") else None
    try:
        values = np.array(start if named is None else list(named.values()), np.float64, ndmin=1)
    except (TypeError, ValueError):
        values = np.empty(0)
    if values.ndim != 1 or not len(values) or not np.isfinite(values).all():
        raise BetahatError(f'start={start!r} must hold a finite number for each parameter, as in {{"a": 1, "b": 0.5}}.')
    return tuple(map(str, named or (f"theta{j + 1}" for j in range(len(values))))), values


def read_bounds(bounds: Any, names: tuple[str, ...]) -> tuple[Array, Array]:
    """The lowest and the highest value of each parameter, from a list or a dict of pairs."""
    if bounds is None or isinstance(bounds, Mapping):
        given = bounds or {}
        if unknown := [str(name) for name in given if name not in names]:
            raise BetahatError(f"bounds names {unknown[0]!r}, which is not in start. {suggestion(unknown[0], names)}")
        bounds = [given.get(name, (None, None)) for name in names]
    try:
        limits = np.array(bounds, np.float64, ndmin=2)
    except (TypeError, ValueError):
        limits = np.empty(0)
    if limits.shape != (len(names), 2) or (limits[:, 0] >= limits[:, 1]).any():
        raise BetahatError(f"bounds must hold a pair (low, high) with low < high for each of: {listing(names)}.")
    return np.fmax(limits[:, 0], -np.inf), np.fmin(limits[:, 1], np.inf)


def not_identified(directions: Array, names: Sequence[str]) -> NotIdentifiedError:
    """The error for `directions`: columns along which nothing changes, in units that make the parameters comparable."""
    shares = (np.abs(directions) / np.abs(directions).max(axis=0)).max(axis=1)
    involved = [name for name, share in zip(names, shares, strict=True) if not share <= _INVOLVED]
    fault = "has no effect, so it is" if len(involved) == 1 else "can change together without any effect, so they are"
    return NotIdentifiedError(
        f"The Jacobian is singular: {listing(involved)} {fault} not identified. Fix or remove a parameter. "
        "If the model should be identified, try other starting values; there may also be no finite solution."
    )
