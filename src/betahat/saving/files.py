"""Write a fit's record as a JSON file, and read one back. Reading runs no code of the file's choosing."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from typing import Any

from betahat.arrays import Array
from betahat.data.writing import atomic_write
from betahat.errors import DataError
from betahat.inference.smearing import condensed, error_distribution
from betahat.saving.codecs import Reading, require
from betahat.saving.design import read_design, write_design
from betahat.saving.fits import FIT
from betahat.saving.older_formats import converted

FORMAT = "betahat fit"
VERSION = 3


def digest(design: Any, fit: Any) -> str:
    """The checksum of a file's two records. It detects damage, and is no signature."""
    return hashlib.sha256(_canonical(design, fit)).hexdigest()


def _canonical(design: Any, fit: Any) -> bytes:
    return json.dumps({"design": design, "fit": fit}, allow_nan=False, sort_keys=True, separators=(",", ":")).encode()


def _errors(fit: Any) -> Array | None:
    """After a transformed response, what stands for the residuals in `predict(scale="mean")`."""
    scales, design = fit.scales(), fit.design
    if not design.has_rows:
        saved: Array | None = design.remembered.get("errors")
        return saved
    if scales is None or not (scales.is_transformed and scales.has_additive_errors):
        return None
    return condensed(error_distribution(design, fit.block_residuals))


def write_fit(fit: Any, path: Any) -> None:
    """Write the file whole or not at all, and never over the fit's own data."""
    record = FIT.write(fit)
    design = write_design(fit.design, hasattr(fit, "margins"), _errors(fit))
    # Turning numbers into text takes nearly all the time, so the text that is hashed is also what is written.
    records = _canonical(design, record)
    head = {"format": FORMAT, "version": VERSION, "sha256": hashlib.sha256(records).hexdigest()}
    with atomic_write(path, fit.design.source.paths if fit.design.has_rows else ()) as file:
        file.write(json.dumps(head, separators=(",", ":"))[:-1].encode() + b"," + records[1:])


def read_fit(path: Any, classes: Mapping[str, Callable[..., Any]]) -> Any:
    """The fit in a file of any released format. `classes` are those that the layouts name."""
    name = os.fspath(path)
    try:
        design, fit = _records(name)
        reading = Reading(classes)
        reading.design = read_design(design, reading)
        return FIT.read(fit, reading)
    except OSError as error:
        raise DataError(f"Cannot read {name!r}: {error.strerror}. Check the path.") from error
    except _ForeignFileError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise DataError(
            f"{name!r} is damaged ({error}). Restore it from a copy, or fit and save the model again."
        ) from error


class _ForeignFileError(DataError):
    """The file is sound, but not one that this version reads."""


def _records(name: str) -> tuple[Any, Any]:
    with open(os.path.expanduser(name), "rb") as file:
        # Looking first spares a large data file, given by mistake, from being read whole.
        saved = json.load(file) if file.peek(1).lstrip(b"\xef\xbb\xbf \t\r\n")[:1] == b"{" else None
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise _ForeignFileError(
            f"{name!r} is not a saved betahat fit. Write one with fit.save(), or with betahat fit --save."
        )
    if (version := saved["version"]) > VERSION:
        raise _ForeignFileError(
            f"{name!r} has format version {version}, and this betahat reads up to {VERSION}. Upgrade betahat."
        )
    design, fit = saved["design"], saved["fit"]
    require(version >= 1 and saved["sha256"] == digest(design, fit), "its content does not match its checksum")
    return converted(design, fit) if version < VERSION else (design, fit)
