"""The command's results as JSON and CSV."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, BinaryIO

import numpy as np

from betahat.data.columns import Categories, Column, level_label
from betahat.errors import BetahatError
from betahat.present.text import inert


def records(columns: Any, labels: Mapping[str, Sequence[str]] | None = None) -> list[dict[str, Any]]:
    """A table as a list of rows, each of which starts with its `labels`."""
    lists = {**(labels or {}), **{name: column.tolist() for name, column in columns.items()}}
    return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]


def as_json(value: Any) -> str:
    """JSON has no NaN or infinity, so these are null."""

    def plain(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: plain(inner) for key, inner in item.items()}
        if isinstance(item, (list, tuple)):
            return [plain(inner) for inner in item]
        item = item.item() if isinstance(item, np.generic) else item
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(plain(value), indent=2, allow_nan=False)


def _series(name: str, column: Column) -> Any:
    import polars as pl

    if not isinstance(column, Categories):
        return pl.Series(inert(name), column, nan_to_null=True)
    words = [*(inert(level_label(level)) for level in column.levels), None]
    return pl.Series(inert(name), words, pl.String).gather(column.codes.astype(np.int64) % len(words))


def write_rows(batches: Iterable[Mapping[str, Column]], file: BinaryIO, path: str) -> None:
    """CSV, or TSV or gzip by the ending of `path`. A missing value is NA, so that no row is a blank line."""
    import gzip

    import polars as pl

    name = path.lower().removesuffix(".gz")
    if name.endswith((".parquet", ".xlsx", ".json", ".dta", ".sav")):
        raise BetahatError(f"Predictions are written as text. Name the output .csv, .tsv or .csv.gz, not {path!r}.")
    separator, is_compressed = "\t" if name.endswith(".tsv") else ",", name != path.lower()
    with gzip.GzipFile("", "wb", compresslevel=3, fileobj=file) if is_compressed else nullcontext(file) as stream:
        for number, batch in enumerate(batches):
            frame = pl.DataFrame([_series(*item) for item in batch.items()])
            stream.write(frame.write_csv(include_header=not number, separator=separator, null_value="NA").encode())
