"""A study's finished replications on disk, as lines of JSON that are only ever appended."""

from __future__ import annotations

import json
import os
import time
from typing import Any

from betahat.errors import BetahatError

_FORMAT = "betahat study 1"
_LONGEST_FOREIGN_HEADER = 2**20
_SYNC_SECONDS = 1.0


class Checkpoint:
    """Opens or creates the file, and holds what it has `finished` by cell and replication."""

    def __init__(self, path: Any, settings: dict[str, Any]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise BetahatError(f'checkpoint={path!r} must be the path of a file, such as "study.jsonl".')
        self.path = os.path.expanduser(path)
        self.finished: dict[tuple[int, int], Any] = {}
        self._synced = time.monotonic()
        try:
            self._resume(settings)
        except OSError as error:
            raise BetahatError(
                f"Cannot use the checkpoint {self.path!r}: {error.strerror}. Check the path and the disk's free space."
            ) from error

    def _resume(self, settings: dict[str, Any]) -> None:
        header = json.dumps({"format": _FORMAT, **settings}).encode() + b"\n"
        with open(self.path, "a+b") as file:
            file.seek(0)
            first = file.readline(len(header) + _LONGEST_FOREIGN_HEADER)
            if not header.startswith(first):
                raise self.refusal(_difference(first, settings))
            complete = len(header) if first == header else 0
            for line in file:
                # A run that was killed while writing leaves an unfinished last line.
                if line.endswith(b"\n"):
                    self._remember(line)
                    complete += len(line)
            file.truncate(complete)
            file.write(b"" if complete else header)

    def _remember(self, line: bytes) -> None:
        try:
            self.finished.update({(cell, rep): answers for cell, rep, answers in json.loads(line)})
        except (ValueError, TypeError, RecursionError) as error:
            raise BetahatError(f"The checkpoint {self.path!r} is damaged. Delete it to start afresh.") from error

    def refusal(self, reason: str) -> BetahatError:
        """The error for a file that another study wrote."""
        return BetahatError(
            f"The checkpoint {self.path!r} belongs to a different study: {reason}. Give another path, or delete it."
        )

    def add(self, finished: dict[tuple[int, int], Any]) -> None:
        """Once this returns, the records survive a kill; a power cut loses at most the last second's."""
        try:
            with open(self.path, "ab") as file:
                file.write(json.dumps([(*place, answers) for place, answers in finished.items()]).encode() + b"\n")
                if time.monotonic() - self._synced > _SYNC_SECONDS:
                    file.flush()
                    os.fsync(file.fileno())
                    self._synced = time.monotonic()
        except OSError as error:
            raise BetahatError(
                f"Cannot write to the checkpoint {self.path!r}: {error.strerror}. The replications in it are safe. "
                "Free some space, and run the study again to continue from them."
            ) from error


def _difference(first: bytes, settings: dict[str, Any]) -> str:
    try:
        saved = json.loads(first)
        name = next(name for name in settings if json.dumps(saved[name]) != json.dumps(settings[name]))
    except (ValueError, TypeError, LookupError, StopIteration, RecursionError):
        return "it is not a checkpoint"
    return f"it was run with other values of {name}="
