"""From paths, globs and folders to files, and the columns that a partitioned folder keeps in its names."""

from __future__ import annotations

import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import polars as pl

from betahat.data.columns import Column
from betahat.data.files.cells import Meaning, infer_kind, present
from betahat.data.files.dates import date_formats
from betahat.errors import DataError, suggestion

_NO_VALUE = frozenset(["", "__HIVE_DEFAULT_PARTITION__"])


def matching_files(given: Any) -> list[str]:
    """The file of this name, the Parquet files in this folder, or the files that this glob matches, in sorted order."""
    path = os.path.expanduser(os.fspath(given))
    if os.path.isfile(path):
        return [path]
    if os.path.isdir(path):
        inside = glob.glob(os.path.join("**", "*"), root_dir=path, recursive=True)
        # Spark and Dask keep their bookkeeping under names that start with an underscore.
        parts = [
            name for name in inside if not any(part.startswith("_") and "=" not in part for part in Path(name).parts)
        ]
        if found := sorted(os.path.join(path, name) for name in parts if name.lower().endswith((".parquet", ".pq"))):
            return [name for name in found if os.path.isfile(name)]
        raise DataError(
            f"{path!r} is a folder without Parquet files. Name its files, as in {os.path.join(path, '*.csv')!r}."
        )
    if found := sorted(filter(os.path.isfile, glob.glob(path, recursive=True))):
        return found
    if os.path.exists(path):
        raise DataError(
            f"{path!r} is not a regular file, and may have to be read twice. "
            "Save it to a file; the command also takes '-'."
        )
    folder = os.path.dirname(path) or "."
    hint = suggestion(os.path.basename(path), os.listdir(folder)) if os.path.isdir(folder) else ""
    raise DataError(f"There is no file {path!r}. {hint if hint.startswith('Did') else 'Check the path.'}")


def partition_keys(paths: Sequence[str]) -> dict[str, list[str]]:
    """For each key that all the paths have in a folder's name, as in year=2024/, its value for each path."""
    folders = ([part.partition("=") for part in Path(path).parent.parts] for path in paths)
    pairs = [{unquote(key): unquote(value) for key, equals, value in own if equals} for own in folders]
    return {key: [own[key] for own in pairs] for key in pairs[0] if all(key in own for own in pairs)}


def partition_column(name: str, cells: list[str], is_text: bool) -> Column:
    """A key's values, one for each file, read as numbers or dates where all of them are."""
    values = present(cells, _NO_VALUE)
    kind = infer_kind(values, None, strict=False) if values and not is_text else "text"
    forms = date_formats(values, None) if kind == "date" else ["."]
    meaning = Meaning(name, kind if len(forms) == 1 else "text", forms[0], _NO_VALUE, is_whole=True)
    return meaning.column(pl.Series(cells), lambda _: "a folder's name")
