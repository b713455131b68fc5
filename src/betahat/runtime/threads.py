"""Work spread over this machine's cores, with BLAS held to one thread meanwhile."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, TypeVar

from betahat.runtime.progress import progress

Item = TypeVar("Item")
Result = TypeVar("Result")

_lock = threading.Lock()
_holders = 0
_limiter: Any = None
_local = threading.local()
_UNCHANGED = nullcontext()


@cache
def _blas() -> Any:
    import scipy.linalg  # noqa: F401 (its BLAS must be loaded before the libraries are listed)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def worker_count() -> int:
    """How many threads to use: as many as BLAS may, so that one setting governs both."""
    if getattr(_local, "busy", False):
        return 1
    with _lock:
        allowed = _limiter.get_original_num_threads()["blas"] if _holders else None
        if allowed is None:
            allowed = max((library.num_threads for library in _blas().lib_controllers), default=None)
    return int(allowed or os.cpu_count() or 1)


@cache
def has_small_matrix_kernels() -> bool:
    """Whether BLAS is an OpenBLAS with its AVX-512 kernels for small matrices."""
    kinds = [getattr(library, "architecture", None) for library in _blas().lib_controllers]
    return bool(kinds) and all(kind in ("SkylakeX", "Cooperlake", "SapphireRapids") for kind in kinds)


def blas_threads_for(size: int, rows: int = 0) -> AbstractContextManager[None]:
    """One thread for algebra on mid-sized matrices, and for an iteration over many `rows`.

    NumPy and SciPy each bring a BLAS whose idle threads spin. Waking both costs far more than they gain here.
    """
    return single_blas_thread() if size < 1500 and (size > 24 or rows > 2000) else _UNCHANGED


@contextmanager
def single_blas_thread() -> Iterator[None]:
    """Hold BLAS to one thread. The setting is process-wide, so the last holder to leave restores it."""
    global _holders, _limiter
    with _lock:
        if not _holders:
            _limiter = _blas().limit(limits=1)
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _limiter.restore_original_limits()


@contextmanager
def single_worker() -> Iterator[None]:
    """Start no further threads from this one."""
    before, _local.busy = getattr(_local, "busy", False), True
    try:
        yield
    finally:
        _local.busy = before


def spans(count: int) -> list[slice]:
    """`range(count)` cut into one run for each worker."""
    parts = max(1, min(worker_count(), count))
    return [slice(count * i // parts, count * (i + 1) // parts) for i in range(parts)]


def in_threads(task: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`task` of every item, in order."""
    workers = min(worker_count(), len(items)) if len(items) > 1 else 1
    if workers == 1:
        return [task(item) for item in items]
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(workers, initializer=setattr, initargs=(_local, "busy", True))
    with single_blas_thread():
        try:
            return list(pool.map(task, items))
        finally:
            pool.shutdown(cancel_futures=True)


def in_waves(
    description: str, task: Callable[[Item], Result], items: Sequence[Item], threaded: bool = True
) -> Iterator[Result]:
    """`task` of every item, in order. Few are under way at a time, so a run shows progress and can be stopped."""
    step = 16 * worker_count() if threaded else 1
    with progress(description) as report:
        for start in range(0, len(items), step):
            yield from in_threads(task, items[start : start + step])
            report(min((start + step) / len(items), 1), "")


def add(first: Any, second: Any) -> Any:
    """The usual merge: `+`, taken through tuples. Lists are joined in row order; None stays None."""
    if type(first) is tuple:
        return tuple(add(a, b) for a, b in zip(first, second, strict=True))
    return None if first is None else first + second


def fold(
    task: Callable[[Item], Result], items: Sequence[Item], merge: Callable[[Result, Result], Result] = add
) -> Result:
    """`task` of every item, merged in order. Each thread holds one running result."""
    if len(items) == 1:
        return task(items[0])

    def run(span: slice) -> Result:
        total = task(items[span.start])
        for item in items[span.start + 1 : span.stop]:
            total = merge(total, task(item))
        return total

    total, *rest = in_threads(run, spans(len(items)))
    for part in rest:
        total = merge(total, part)
    return total
