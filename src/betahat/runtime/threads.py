"""How betahat uses this machine's cores: one policy, applied at the entry points.

For the length of a public call, BLAS is held to one thread and the cores are shared out over blocks of rows. NumPy
and SciPy each bring a BLAS whose idle threads spin, so on all but very large matrices their own threading costs more
than it gains. When the call returns, BLAS has its threads back and none of ours is left.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, cached_property, wraps
from types import FunctionType
from typing import Any, ParamSpec, TypeVar

from betahat.errors import DataError
from betahat.runtime.keywords import unknown_keyword
from betahat.runtime.progress import progress

Item = TypeVar("Item")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

_LARGE_MATRIX = 1500
"""From this order on, a dense factorisation is faster with BLAS's own threads."""


class _Call(threading.local):
    """The public call that this thread is in."""

    cleanup: ExitStack | None = None
    """None outside any call."""
    workers = 1
    holds_blas = False
    pool: Any = None


class _Blas:
    """BLAS's number of threads is one setting for the process, and only the thread that changed it can restore it."""

    lock = threading.Lock()
    threads = 1
    """The number that it had before the lock's holder changed it."""


_call = _Call()


@cache
def _libraries() -> Any:
    import scipy.linalg  # noqa: F401 (its BLAS must be loaded before the libraries are listed)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def _blas_threads() -> int:
    counts = [library.num_threads for library in _libraries().lib_controllers]
    return int(max(filter(None, counts), default=os.cpu_count() or 1))


@contextmanager
def computing() -> Iterator[None]:
    """Apply the policy until the outermost such block in this thread ends."""
    if _call.cleanup is not None:
        yield
        return
    with ExitStack() as cleanup:
        cleanup.callback(vars(_call).clear)
        if _Blas.lock.acquire(blocking=False):
            cleanup.callback(_Blas.lock.release)
            _Blas.threads, _call.holds_blas = _blas_threads(), True
            if _Blas.threads > 1:
                cleanup.enter_context(_libraries().limit(limits=1))
        _call.cleanup, _call.workers = cleanup, _Blas.threads
        yield


def entry_point(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Mark a public function: it runs under the policy, and running out of memory in it is a `DataError`.

    A keyword that it does not take gets an error that says where that option belongs.
    """

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if _call.cleanup is not None:
            return function(*args, **kwargs)
        try:
            with computing():
                return function(*args, **kwargs)
        except TypeError:
            if unknown := unknown_keyword(function, kwargs):
                raise unknown from None
            raise
        except MemoryError as error:
            raise DataError(
                f"There is not enough memory for {function.__name__}(). {f'{error}. ' if str(error) else ''}"
                "Use fewer rows or columns, or pool rare levels."
            ) from error

    return call


class EntryPoints:
    """Every public method and cached property of a subclass is an `entry_point`, those of its mixins included."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for owner in [cls, *(base for base in cls.__mro__ if not issubclass(base, EntryPoints))]:
            for name, member in list(vars(owner).items()) if owner.__module__.startswith("betahat.") else ():
                if name.startswith("_") or hasattr(getattr(member, "func", member), "__wrapped__"):
                    continue
                if isinstance(member, FunctionType):
                    setattr(owner, name, entry_point(member))
                elif isinstance(member, cached_property):
                    member.func = entry_point(member.func)


def dense_factorisation(order: int) -> AbstractContextManager[object]:
    """The policy's one exception: BLAS has its threads back while it factorises a very large matrix."""
    if order < _LARGE_MATRIX or not _call.holds_blas or _call.workers == 1:
        return nullcontext()
    limits: AbstractContextManager[object] = _libraries().limit(limits=_call.workers)
    return limits


def worker_count() -> int:
    """How many threads to use: as many as BLAS may, so that one setting governs both."""
    with computing():
        return _call.workers


@contextmanager
def single_worker() -> Iterator[None]:
    """Start no further threads from this one, because the other cores are busy already."""
    with computing():
        before, _call.workers = _call.workers, 1
        try:
            yield
        finally:
            _call.workers = before


def spans(count: int) -> list[slice]:
    """`range(count)` cut into one run for each worker."""
    parts = max(1, min(worker_count(), count))
    return [slice(count * i // parts, count * (i + 1) // parts) for i in range(parts)]


def _pool() -> Any:
    """The call's helper threads. They are kept from pass to pass, since new threads tend to start on the same core."""
    if _call.pool is None and _call.cleanup is not None:
        from concurrent.futures import ThreadPoolExecutor

        pool = ThreadPoolExecutor(_call.workers - 1, initializer=lambda: setattr(_call, "cleanup", ExitStack()))
        _call.pool = _call.cleanup.enter_context(pool)
    return _call.pool


def in_threads(task: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`task` of every item, in order. Where several fail, the error is that of the first."""
    with computing():
        if (workers := min(_call.workers, len(items))) <= 1:
            return [task(item) for item in items]
        places, results, errors = iter(range(len(items))), dict[int, Result](), dict[int, BaseException]()

        def work() -> None:
            while not errors and (place := next(places, None)) is not None:
                try:
                    results[place] = task(items[place])
                except BaseException as error:
                    errors[place if isinstance(error, Exception) else -1] = error

        helpers = [_pool().submit(work) for _ in range(workers - 1)]
        with single_worker():
            work()
        for helper in helpers:
            if not helper.cancel():
                helper.result()
        if errors:
            raise errors[min(errors)]
        return [results[place] for place in range(len(items))]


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
