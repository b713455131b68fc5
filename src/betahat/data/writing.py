"""Write a file whole or not at all."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from betahat.errors import BetahatError


def check_output(path: str, inputs: Iterable[str]) -> None:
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
            f"Cannot write {given!r}: {error.strerror}. Check the folder, its permissions and its free space."
        ) from error


@contextmanager
def _replacing(target: str) -> Iterator[BinaryIO]:
    draft = os.path.join(os.path.dirname(target), f".betahat-{os.urandom(6).hex()}.tmp")
    try:
        with open(draft, "xb") as file:
            if os.path.exists(target):
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        with suppress(OSError):
            os.unlink(draft)
