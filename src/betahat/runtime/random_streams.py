"""Independent random streams from one seed, so that results do not depend on who draws what when."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from betahat.errors import BetahatError


def root_seed(seed: Any) -> int:
    """The seed itself; for None or a Generator, a number drawn from the system or from it."""
    if seed is None or isinstance(seed, np.random.Generator):
        return int(np.random.default_rng(seed).integers(2**63))
    if not isinstance(seed, numbers.Integral) or seed < 0:
        raise BetahatError(f"seed={seed!r} must be a whole number from 0.")
    return int(seed)


def stream(seed: int, *place: int) -> np.random.Generator:
    """The generator for one `place` in a computation, such as a replication's number."""
    return np.random.Generator(np.random.SFC64(np.random.SeedSequence(seed, spawn_key=place)))
