"""Write a file whole or not at all."""

from __future__ import annotations

import os
import shutil
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

from betahat.errors import BetahatError


def check_output(path: str, inputs: Iterable[str]) -> None:
    """Refuse a path that cannot be written, or that is one of the `inputs`."""
    if os.path.isdir(path) or not os.path.isdir(os.path.dirname(os.path.realpath(path))):
        raise BetahatError(f"Cannot write {path!r}: it is a folder, or its folder does not exist. Choose another path.")
    if os.path.isfile(path) and any(os.path.exists(given) and os.path.samefile(path, given) for given in inputs):
        raise BetahatError(f"{path!r} is an input, and would be overwritten. Choose another path.")


@contextmanager
def atomic_write(path: Any, inputs: Iterable[str] = ()) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is complete."""
    given = os.path.expanduser(os.fspath(path))
    check_output(given, inputs)
    is_device = os.path.exists(given) and not os.path.isfile(given)  # or a pipe: neither can be replaced
    try:
        with open(given, "wb") if is_device else _replacing(os.path.realpath(given)) as file:
            yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        raise BetahatError(
            f"Cannot write {given!r}: {error.strerror or error}. Check the folder, its permissions and its free space."
        ) from error


@contextmanager
def _replacing(target: str) -> Iterator[BinaryIO]:
    with temporary_path(os.path.dirname(target)) as draft:
        with open(draft, "xb") as file:
            if os.path.exists(target):
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)


@contextmanager
def temporary_path(folder: str) -> Iterator[str]:
    """A new name in `folder`. What is made under it is removed afterwards, also if the process is told to stop."""
    path = os.path.join(folder, f".betahat-{os.urandom(6).hex()}.tmp")
    with _on_termination(partial(_remove, path)):
        try:
            yield path
        finally:
            _remove(path)


def _remove(path: str) -> None:
    with suppress(OSError):
        shutil.rmtree(path) if os.path.isdir(path) else os.unlink(path)


@dataclass
class _Handler:
    """Tidies up, and then lets a signal do what it would have done."""

    action: Callable[[], None]
    earlier: Any

    def __call__(self, number: int, frame: object) -> None:
        self.action()
        signal.signal(number, self.earlier)
        signal.raise_signal(number)


@contextmanager
def _on_termination(action: Callable[[], None]) -> Iterator[None]:
    """By default these signals end Python without running `finally` blocks. A program's own handlers are left alone."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    with ExitStack() as handlers:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            if (earlier := signal.getsignal(number)) is signal.SIG_DFL or isinstance(earlier, _Handler):
                signal.signal(number, _Handler(action, earlier))
                handlers.callback(signal.signal, number, earlier)
        yield
