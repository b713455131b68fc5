"""A study's finished replications on disk, as lines of JSON that are only ever appended."""

from __future__ import annotations

import json
import os
from typing import Any

from betahat.errors import BetahatError

_FORMAT = "betahat study 1"


class Checkpoint:
    def __init__(self, path: Any, settings: dict[str, Any]) -> None:
        self.path = os.path.expanduser(os.fspath(path))
        self.finished: dict[tuple[int, int], Any] = {}
        header = json.dumps({"format": _FORMAT, **settings}).encode() + b"\n"
        try:
            with open(self.path, "a+b") as file:
                file.seek(0)
                first = file.readline(len(header) + 2**20)
                if first != header and not header.startswith(first):
                    raise self.refusal(_difference(first, settings))
                whole = len(header) if first == header else 0
                for line in file:
                    # A run that was killed while writing leaves an unfinished last line.
                    if line.endswith(b"\n"):
                        self._remember(line)
                        whole += len(line)
                file.truncate(whole)
                file.write(b"" if whole else header)
        except OSError as error:
            raise BetahatError(f"Cannot use the checkpoint {self.path!r}: {error.strerror}. Check the path.") from error

    def _remember(self, line: bytes) -> None:
        try:
            self.finished.update({(cell, rep): answers for cell, rep, answers in json.loads(line)})
        except (ValueError, TypeError, RecursionError) as error:
            raise BetahatError(f"The checkpoint {self.path!r} is damaged. Delete it to start afresh.") from error

    def refusal(self, reason: str) -> BetahatError:
        return BetahatError(
            f"The checkpoint {self.path!r} belongs to a different study: {reason}. Give another path, or delete it."
        )

    def add(self, records: list[tuple[int, int, Any]]) -> None:
        with open(self.path, "ab") as file:
            file.write(json.dumps(records).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())


def _difference(first: bytes, settings: dict[str, Any]) -> str:
    try:
        saved = json.loads(first)
        return f"its {next(name for name in settings if json.dumps(saved[name]) != json.dumps(settings[name]))} differ"
    except (ValueError, TypeError, LookupError, StopIteration, RecursionError):
        return "it is not a checkpoint"
