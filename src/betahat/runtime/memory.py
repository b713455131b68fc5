"""How much memory this process may use, so that a job beyond it is refused before it starts."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from pathlib import Path

from betahat.errors import DataError

_ALWAYS_FITS = 2**27
"""Bytes that any machine has, so that small jobs skip the system calls."""


def memory_limit() -> float:
    """In bytes: the least of the machine's memory, its container's and the process's own limits."""
    if os.name != "posix":
        return math.inf
    import resource

    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    with suppress(OSError, ValueError):  # outside a container there is no such file, or it says "max"
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limit for limit in limits if limit > 0)


def require_memory(values: float, what: str, remedy: str = "Use fewer rows or columns, or pool rare levels.") -> None:
    """Raise a `DataError` where so many float64 `values`, working copies included, cannot be held at once.

    `what` is the subject of the message, such as "The design matrix".
    """
    if (needed := 8 * values) > _ALWAYS_FITS and needed > (limit := memory_limit()):
        raise DataError(
            f"{what} needs about {needed / 1e9:,.1f} GB of memory, and {limit / 1e9:,.1f} GB is all there is. {remedy}"
        )
