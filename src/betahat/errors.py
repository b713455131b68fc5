"""The errors and warnings of betahat, and the checks of options that all parts share."""

from __future__ import annotations

import importlib
import os
import re
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise
from types import FrameType
from typing import Any


class BetahatError(ValueError):
    """Base of every error that betahat raises for bad input."""


class FormulaError(BetahatError):
    """A formula or hypothesis cannot be read, or does not fit the data."""


class DataError(BetahatError):
    """The data cannot be used as given."""


class ChangedDataError(DataError):
    """A result needs the fit's rows again, and they are no longer the same."""

    def __init__(self, *_: object) -> None:
        super().__init__(
            "The data were changed in place after the fit, and this needs the rows as they were. Fit again, or give "
            "the fit a copy of the data. A query must keep its row order: use .collect() in polars, .persist() in Dask."
        )


class NotEstimableError(BetahatError):
    """The data cannot determine the quantity asked for."""


class ConvergenceError(BetahatError):
    """An iteration did not reach its answer."""


class NotIdentifiedError(NotEstimableError, ConvergenceError):
    """An iteration has no one answer, since some parameters can change without changing the fit."""


class NotOfferedError(BetahatError, AttributeError):
    """A model does not have the method asked for, and the message says why. `hasattr` gives False for that method."""


class UnknownOptionError(BetahatError, TypeError):
    """A function has no such keyword, and the message says where that job is done."""


class BetahatWarning(UserWarning):
    """A result needs care."""


_quiet = ContextVar("quiet", default=False)


@contextmanager
def quietly() -> Iterator[None]:
    """No BetahatWarning in this thread: for fits by the thousand, whose failures are counted instead."""
    token = _quiet.set(True)
    try:
        yield
    finally:
        _quiet.reset(token)


def warn(message: str) -> None:
    """Issue a BetahatWarning that points at the caller's own line."""
    if _quiet.get():
        return
    package = os.path.dirname(__file__) + os.sep
    frame: FrameType | None = sys._getframe()
    depth = 1
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, depth = frame.f_back, depth + 1
    warnings.warn(message, BetahatWarning, stacklevel=depth)


def listing(items: Iterable[object], most: int = 8) -> str:
    """The first few items, comma-separated, and a count of the rest."""
    words = [str(item) for item in items]
    rest = f" and {len(words) - most:,} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest


def interaction_key(name: str) -> tuple[str, ...]:
    """The same for `a:b` and `b:a`: a name's parts between colons outside brackets, sorted."""
    cuts, depth = [-1], 0
    for match in re.finditer(r"[(\[:)\]]", name):
        depth += (match[0] in "([") - (match[0] in ")]")
        if match[0] == ":" and not depth:
            cuts.append(match.start())
    return tuple(sorted(name[start + 1 : end].strip() for start, end in pairwise([*cuts, len(name)])))


def known_name(word: str, known: Collection[str]) -> str | None:
    """`word` if it is known, or else the known interaction that has its parts in another order."""
    if word in known or ":" not in word:
        return word if word in known else None
    key = interaction_key(word)
    return next((name for name in known if ":" in name and interaction_key(name) == key), None)


def suggestion(word: str, known: Collection[str]) -> str:
    """A sentence that offers the known name that `word` may be a slip for, or else lists the names.

    Another number or another level, as x2 for x3 or g[T.b] for g[T.a], is a different thing and not a slip.
    """
    import difflib

    def outline(name: str) -> str:
        return re.sub(r"\[.*?\]", "[]", re.sub(r"-?\d[\d.]*", "0", name))

    folded = {name.casefold(): name for name in known}
    if same := folded.get(word.casefold()) or known_name(word, known):
        return f"Did you mean {same!r}?"
    close = difflib.get_close_matches(word.casefold()[:100], folded, n=1)
    if close and outline(close[0]) != (own := outline(word.casefold())):
        return f"Did you mean {folded[close[0]]!r}?"
    alike = [name for name in known if outline(name.casefold()) == own] if close else known
    reference = " A reference level has no coefficient." if close and "[T." in word else ""
    return f"Choose from: {listing(alike, 12)}.{reference}" if folded else "There are none to choose from."


def check_choice(option: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        raise BetahatError(f"{option}={value!r} is not known. Choose from: {listing(map(repr, choices), 20)}.")


def check_probability(option: str, value: float) -> None:
    if not hasattr(value, "__float__") or not 0 < value < 1:
        raise BetahatError(f"{option}={value!r} must lie strictly between 0 and 1: write 95% as 0.95.")


def check_count(option: str, value: Any, least: int) -> None:
    if not hasattr(value, "__index__") or value < least:
        raise BetahatError(f"{option}={value!r} must be a whole number, at least {least}.")


def import_extra(module: str, extra: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module.partition('.')[0]}, which comes with the extra betahat[{extra}]. "
            f'Install it from a clone of betahat with: pip install ".[{extra}]"'
        ) from error
