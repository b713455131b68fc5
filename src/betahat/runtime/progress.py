"""A progress bar on a terminal, for work that turns out to be long."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_PATIENCE = 1.0
_showing = threading.Lock()


def _is_watched() -> bool:
    return sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)


@contextmanager
def progress(description: str) -> Iterator[Callable[[float | None, str], None]]:
    """Gives a function to call with the share done (None if unknown) and a remark. Only one bar shows at a time."""
    started = time.monotonic()
    bar: Any = None

    def report(share: float | None, remark: str = "") -> None:
        nonlocal bar
        if bar is None:
            if time.monotonic() - started < _PATIENCE or not _is_watched() or not _showing.acquire(blocking=False):
                return
            from rich import progress as parts
            from rich.console import Console

            columns = (
                parts.TextColumn("{task.description}", markup=False),
                parts.BarColumn(),
                parts.TaskProgressColumn(),
            )
            bar = parts.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
            bar.add_task(description, total=None if share is None else 1)
            bar.start()
        bar.update(bar.task_ids[0], completed=share or 0, description=f"{description} {remark}".strip())

    try:
        yield report
    finally:
        if bar is not None:
            bar.stop()
            _showing.release()
