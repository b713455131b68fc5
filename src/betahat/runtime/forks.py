"""Polars in a forked process.

A fork copies polars' thread pool without its threads, so a worker of `multiprocessing` would wait for ever on its
first query. Such a worker hands its reading to a fresh Python process instead.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

Item = TypeVar("Item")

_inherited_polars = False
_idle: list[Any] = []
"""Fresh processes that have finished their job. Each ends when this process does, and closes its input."""


def _after_fork() -> None:
    global _inherited_polars
    _inherited_polars = "polars" in sys.modules
    _idle.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def polars_may_hang() -> bool:
    """Whether this process was forked from one that had loaded polars."""
    return _inherited_polars


def with_polars(generator: Callable[..., Iterator[Item]], *arguments: Any) -> Iterator[Item]:
    """The items of `generator(*arguments)`, made in a process in which polars works. All of them must pickle."""
    return _relayed(generator, arguments) if _inherited_polars else generator(*arguments)


def _relayed(generator: Callable[..., Iterator[Item]], arguments: tuple[Any, ...]) -> Iterator[Item]:
    import pickle
    import subprocess

    from betahat.errors import DataError, warn

    if _idle:
        process = _idle.pop()
    else:
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
    kind = "item"
    try:
        process.stdin.write(pickle.dumps((os.getcwd(), generator, arguments)))
        process.stdin.flush()
        while kind == "item":
            kind, value, messages = pickle.load(process.stdout)
            for message in messages:
                warn(message)
            if kind == "item":
                yield value
    except (EOFError, BrokenPipeError) as error:
        raise DataError("The process that reads for this forked worker has died. Start workers by 'spawn'.") from error
    finally:
        if kind == "item":
            with process:
                process.kill()
        else:
            _idle.append(process)
    if kind == "error":
        raise value


def serve() -> None:
    """The fresh process: run each job from standard input, and write its items and warnings to standard output."""
    import pickle
    import warnings

    from betahat.errors import BetahatWarning

    def send(kind: str, value: Any) -> None:
        messages = [str(warning.message) for warning in caught if warning.category is BetahatWarning]
        sys.stdout.buffer.write(pickle.dumps((kind, value, messages)))
        sys.stdout.buffer.flush()
        caught.clear()

    with warnings.catch_warnings(record=True, action="always") as caught, suppress(EOFError, BrokenPipeError):
        while True:
            folder, generator, arguments = pickle.load(sys.stdin.buffer)
            try:
                os.chdir(folder)
                for item in generator(*arguments):
                    send("item", item)
                send("end", None)
            except Exception as error:
                send("error", error)
