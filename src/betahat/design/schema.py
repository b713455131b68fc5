"""The frozen schema: levels, knots and centres, which turn any chunk of rows into the same design columns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Categories, Chunk, Level, level_label
from betahat.design.basis import Basis
from betahat.design.layout import layout_of
from betahat.design.reader import Reader, UsableRows
from betahat.errors import DataError, suggestion
from betahat.linalg.matrices import CodedMatrix, DenseMatrix, Matrix
from betahat.linalg.rows import Block

# Speed thresholds.
_DENSE_VALUES = 2**19  # the size of a design whose dummy columns are simply written out
_BLOCK_VALUES = 720_000  # the size of a block that stays in cache
_BLOCK_ROWS = 4096, 64_000  # fewer rows show Python's overhead, and more gain nothing
_MOST_BLOCK_VALUES = 2**23


def fits_densely(rows: int, columns: int) -> bool:
    """Whether dummy columns are cheaper than the set-up that keeping factors as codes needs."""
    return rows * columns <= _DENSE_VALUES and rows * columns**2 <= 128 * _DENSE_VALUES


def block_rows(height: int, table_cells: int = 0) -> int:
    """How many rows of `height` values make a block. Merging tables of `table_cells` pays only on as many rows."""
    fewest, most = _BLOCK_ROWS
    for_cache = min(max(_BLOCK_VALUES // height, min(fewest, _MOST_BLOCK_VALUES // height)), most)
    return max(for_cache, min(table_cells, _MOST_BLOCK_VALUES // (2 * height)))


class Schema:
    """A reader with its levels frozen, which makes the same columns of any rows, fitted or new."""

    def __init__(self, reader: Reader, levels: Sequence[tuple[Level, ...]]) -> None:
        self.reader = reader
        self.plan = reader.structure.plan
        self.levels = levels
        """For each factor, and last for a response that is one."""
        self.labels = tuple(tuple(map(level_label, factor)) for factor in levels)
        self.layout = layout_of(reader.structure, self.labels[: len(self.plan.factors)])
        self.basis = Basis(self.layout, reader.centring.shifts, reader.centring.scales)
        self._recodings: dict[int, tuple[Any, Array | None]] = {}

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the design's columns."""
        return self.layout.names

    @cached_property
    def for_new_rows(self) -> Schema:
        """The schema for rows without a response or weights."""
        return Schema(replace(self.reader, weights=None, freq=None, required=(), responds=False), self.levels)

    @cached_property
    def constants(self) -> Array:
        """The c of Z = X M + 1 c', so that X β = Z θ - c'θ. It is 0 unless absorbed effects span the constant."""
        layout, centring = self.layout, self.reader.centring
        # Z and X on a row in which every number is 0 and every factor has its first level.
        origin = -np.multiply(centring.shifts, centring.scales)
        values = np.zeros((layout.structure.height, 2))
        values[layout.structure.unit] = 1
        for row, monomial in enumerate(layout.structure.monomials):
            values[row, 0] = np.prod([origin[base] ** power for base, power in monomial])
        working, raw = layout.augmented(values, [np.zeros(2, np.intp)] * len(layout.codings))[: layout.width].T
        return np.asarray(working - self.basis.functions_to_working(raw))

    def prefers_codes(self, rows: int) -> bool:
        """Whether a pass over so many rows is quicker with factors as codes than with dummy columns."""
        width = self.layout.width
        # Rough costs of a row: its grouped sums, against writing its columns and multiplying them.
        cheaper = 1.5 * self.reader.structure.sums_per_row < 20 + 2 * width + width**2 / 100
        return (
            bool(self.plan.factors)
            and (cheaper or self.layout.eliminated is not None)
            and not fits_densely(rows, width)
        )

    def block_rows(self, coded: bool) -> int:
        """The rows in a block, with factors as codes or as dummy columns."""
        if not coded:
            return block_rows(self.layout.width + 2)
        return block_rows(self.reader.structure.height, self.reader.structure.table_cells(self.layout.sizes))

    def block(self, frame: UsableRows, coded: bool, chunk: Chunk) -> Block:
        """The usable rows of a chunk, ready for arithmetic."""
        structure, width = self.reader.structure, self.layout.width
        codes = self.codes(frame, chunk)
        first_target = len(structure.monomials)
        x: Matrix
        if coded:
            x = CodedMatrix(frame.values, structure.unit, codes, self.layout.indicators)
        else:
            x = DenseMatrix(self.layout.augmented(frame.values, codes)[:width])
        if len(frame.responses) == 1:
            target, response = frame.values[first_target], np.asarray(frame.responses[0], np.float64)
        elif len(codes) > len(self.plan.factors):
            target = response = codes[-1].astype(np.float64)
        else:
            target, response = frame.values[first_target:], np.array(frame.responses, np.float64)
        block = Block(x, target, response, frame.positions, frame.weights, frame.freq, frame.offset, frame.extra)
        block.index, block.codes = chunk.index, codes
        if frame.low is not None:
            low = frame.low if coded else self.layout.augmented(frame.low, codes)[:width]
            block.low = (low, frame.low[-1])
        return block

    def codes(self, frame: UsableRows, chunk: Chunk) -> list[Array]:
        """Each factor's codes among the schema's levels. A level that it lacks is an error."""
        return [self._recode(place, factor, frame, chunk) for place, factor in enumerate(frame.factors)]

    def _recode(self, place: int, factor: Categories, frame: UsableRows, chunk: Chunk) -> Array:
        """The chunk's own codes as the schema's. Levels match by label, so "6", 6 and 6.0 are one."""
        known, recoding = self._recodings.get(place, (None, None))
        if known is not factor.levels:
            own, labels = tuple(map(level_label, factor.levels)), self.labels[place]
            recoding = None
            if own != labels[: len(own)]:
                codes = dict(zip(labels, range(len(labels)), strict=True))
                recoding = np.array([codes.get(label, -1) for label in own], np.intp)
            self._recodings[place] = (factor.levels, recoding)
        if recoding is None:
            return factor.codes.astype(np.intp, copy=False)
        recoded = recoding.take(factor.codes)
        if recoded.min(initial=0) < 0:
            row = int(recoded.argmin())
            level = level_label(factor.levels[factor.codes[row]])
            raise DataError(
                f"{self.reader.factor_specs[place].label!r} has the level {level!r} in "
                f"{chunk.row_name(frame.positions[row] - chunk.start)}, which the fit has not seen. "
                f"{suggestion(level, self.labels[place])}"
            )
        return recoded
