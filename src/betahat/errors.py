"""The errors and warnings of betahat, and the checks of options that all parts share."""

from __future__ import annotations

import importlib
import os
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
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


def suggestion(word: str, known: Collection[str]) -> str:
    """A sentence that offers the known name nearest to `word`, or else lists them."""
    import difflib

    folded = {name.casefold(): name for name in known}
    close = difflib.get_close_matches(word.casefold()[:100], folded, n=1)
    if close:
        return f"Did you mean {folded[close[0]]!r}?"
    return f"Choose from: {listing(known, 12)}." if folded else "There are none to choose from."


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
