"""Run a task on many items through joblib, and hand the results back as they come."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from betahat.runtime.progress import progress

Item = TypeVar("Item")
_TASK_SECONDS = 0.25
_TASKS_PER_WORKER = 4
_MOST_GROWTH = 8


def in_parallel(task: Callable[[Item], Any], items: Sequence[Item], jobs: int | None) -> Iterator[dict[Item, Any]]:
    """Results by item, in waves of about a second's work at most, so that little is lost when a run is killed."""
    import joblib

    workers, done, size = joblib.effective_n_jobs(jobs), 0, 1
    with joblib.Parallel(jobs, batch_size=1) as parallel, progress("Simulating") as report:
        while done < len(items):
            if workers == 1:
                results = {items[done]: task(items[done])}
            else:
                wave = items[done : done + _TASKS_PER_WORKER * workers * size]
                parts = parallel(joblib.delayed(_timed)(task, wave[i : i + size]) for i in range(0, len(wave), size))
                results = dict(zip(wave, (result for part, _ in parts for result in part), strict=True))
                seconds_each = sum(seconds for _, seconds in parts) / len(wave) + 1e-9
                size = max(1, min(_MOST_GROWTH * size, int(_TASK_SECONDS / seconds_each)))
            yield results
            done += len(results)
            report(done / len(items), "")


def _timed(task: Callable[[Item], Any], items: Sequence[Item]) -> tuple[list[Any], float]:
    started = time.perf_counter()
    return [task(item) for item in items], time.perf_counter() - started
