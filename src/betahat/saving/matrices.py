"""Matrices in a saved fit: dense, or in the compact forms that a large factor gives them."""

from __future__ import annotations

from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.linalg.bordered import Arrowhead, Bordered
from betahat.saving.codecs import Numbers, Reading, require

_VALUES, _POSITIONS, _PANEL = Numbers(""), Numbers("", dtype=int), Numbers("", "")


def _require_positions(size: int, *parts: Array) -> None:
    """Together, the parts must be distinct members of `range(size)`."""
    steps = np.diff(np.sort(np.concatenate(parts)), prepend=-1, append=size)
    require((steps > 0).all(), "a position is repeated or out of range")


class Matrix:
    """A dense or bordered matrix with these two axes."""

    def __init__(self, rows: str, columns: str) -> None:
        self._axes = rows, columns

    def write(self, value: Any) -> Any:
        if not isinstance(value, Bordered):
            return _PANEL.write(value)
        arrays = {key: _VALUES.write(getattr(value, key)) for key in ("rows", "columns", "values", "rest", "panel")}
        return {"kind": "bordered", "shape": list(map(int, value.shape)), **arrays}

    def read(self, saved: Any, reading: Reading) -> Any:
        if saved.get("kind") != "bordered":
            return Numbers(*self._axes).read(saved, reading)
        rows, columns, rest = (_POSITIONS.read(saved[key], reading) for key in ("rows", "columns", "rest"))
        values, panel = _VALUES.read(saved["values"], reading), _PANEL.read(saved["panel"], reading)
        require(max(saved["shape"]) <= max(reading.sizes.values()), "a matrix is larger than the design")
        height, width = reading.agree(self._axes, saved["shape"])
        require(panel.shape == (height, len(rest)), "a matrix does not match its declared shape")
        require(len(rows) == len(columns) == len(values), "a matrix has entries without a place")
        _require_positions(height, rows)
        _require_positions(width, columns, rest)
        return Bordered((height, width), rows, columns, values, rest, panel)


class Symmetric:
    """A dense or arrowhead matrix, with this axis both ways. A dense one may have another axis as its `columns`."""

    def __init__(self, axis: str, columns: str | None = None) -> None:
        self._axes = axis, axis if columns is None else columns

    def write(self, value: Any) -> Any:
        if not isinstance(value, Arrowhead):
            return _PANEL.write(value)
        spread = None
        if value.spread is not None:
            if (np.diff(value.spread.indptr) > 1).any():
                # A level's score within each cluster may be that of a single row, and the file holds no rows.
                return _PANEL.write(value.to_dense())
            entries = value.spread.tocoo()
            arrays = {"rows": entries.row, "columns": entries.col, "values": entries.data}
            spread = {"shape": list(map(int, entries.shape)), **{k: _VALUES.write(v) for k, v in arrays.items()}}
        arrays = {"eliminated": value.eliminated, "weights": value.weights, "rest": value.rest, "panel": value.panel}
        return {"kind": "arrowhead", **{key: _VALUES.write(array) for key, array in arrays.items()}, "spread": spread}

    def read(self, saved: Any, reading: Reading) -> Any:
        if saved.get("kind") != "arrowhead":
            return Numbers(*self._axes).read(saved, reading)
        eliminated, rest = (_POSITIONS.read(saved[key], reading) for key in ("eliminated", "rest"))
        weights, panel = _VALUES.read(saved["weights"], reading), _PANEL.read(saved["panel"], reading)
        _require_positions(reading.agree(self._axes, [len(panel)] * 2)[0], eliminated, rest)
        require(panel.shape[1] == len(rest), "a matrix does not match its declared shape")
        if (spread := saved["spread"]) is None:
            require(len(weights) == len(eliminated), "a matrix does not match its declared shape")
        else:
            from scipy.sparse import coo_array

            shape = len(eliminated), len(weights)
            require(tuple(spread["shape"]) == shape, "a sparse matrix does not match its declared shape")
            places = tuple(_POSITIONS.read(spread[key], reading) for key in ("rows", "columns"))
            spread = coo_array((_VALUES.read(spread["values"], reading), places), shape).tocsr()
        return Arrowhead(eliminated, weights, rest, panel, spread)
