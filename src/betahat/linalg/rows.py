"""Blocks of rows ready for arithmetic, and the passes that solvers make over them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, TypeVar

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Chunk, Column
from betahat.data.table import Table
from betahat.errors import DataError
from betahat.linalg.bordered import Operator
from betahat.linalg.matrices import DenseMatrix, Matrix
from betahat.runtime.memory import require_memory
from betahat.runtime.threads import add, fold

Result = TypeVar("Result")
_BLOCK_VALUES = 400_000
_SLICE_VALUES = 2**22


@dataclass(slots=True)
class Block:
    """Some of the rows that a fit uses."""

    x: Matrix
    target: Array
    """What least squares fits: the response minus its offset and a constant shift."""
    response: Array
    """The response as given; k x n where there are several."""
    positions: range | Array
    """Where these rows lie in their source."""
    weights: Array | None = None
    """The weights times the frequencies."""
    freq: Array | None = None
    offset: Array | None = None
    extra: dict[str, Column] = field(default_factory=dict)
    low: tuple[Array, Array] | None = None
    """In an exact pass: what rounding took from `x.values` and from `target`."""
    index: Any = None
    """The row labels of the whole source, where it has its own."""
    codes: Sequence[Array] = ()
    """The codes of the model's factors."""

    def row_name(self, row: int) -> str:
        return Chunk({}, 0, 0, self.index).row_name(self.positions[row])

    @property
    def size(self) -> int:
        return self.x.size

    def weighted(self, values: Any) -> Array:
        weighted: Array = values if self.weights is None else values * self.weights
        return weighted

    def weights_per_copy(self) -> Array | None:
        return self.weights if self.weights is None or self.freq is None else self.weights / self.freq

    def with_offset(self, values: Array) -> Array:
        return values if self.offset is None else values + self.offset

    def take(self, rows: Any) -> Block:
        """Some rows, by slice or positions."""
        positions = self.positions[rows] if isinstance(rows, slice) else as_array(self.positions)[rows]
        weights, freq, offset = (None if v is None else v[rows] for v in (self.weights, self.freq, self.offset))
        extra = {name: column[rows] for name, column in self.extra.items()}
        target, response = self.target[..., rows], self.response[..., rows]
        return Block(
            self.x.take(rows),
            target,
            response,
            positions,
            weights,
            freq,
            offset,
            extra,
            None,
            self.index,
            [codes[rows] for codes in self.codes],
        )

    def sampled(self, share: float) -> Block:
        """One row from each run of 1 / share. Its place there varies, so that no cycle in the data is followed."""
        runs = np.arange(int(self.size * share))
        return self.take(((runs + runs * runs * 0.6180339887498949 % 1) / share).astype(np.intp))


def join(blocks: Sequence[Block]) -> Block:
    first, *rest = blocks
    if not rest:
        return first

    def of(name: str) -> Any:
        return (
            None
            if getattr(first, name) is None
            else np.concatenate([getattr(block, name) for block in blocks], axis=-1)
        )

    x, positions = first.x.joined([block.x for block in rest]), np.concatenate([as_array(b.positions) for b in blocks])
    return Block(x, of("target"), of("response"), positions, of("weights"), of("freq"), of("offset"), index=first.index)


def as_array(positions: range | Array) -> Array:
    return np.arange(positions.start, positions.stop, positions.step) if isinstance(positions, range) else positions


def in_slices(
    task: Callable[[Block], Result], width: int, merge: Callable[[Result, Result], Result] = add
) -> Callable[[Block], Result]:
    """A task that makes `width` values for each row, as one that needs a bounded number of bytes for any block.

    Blocks are sized for their numeric columns and codes. Dummy columns and rotated rows are far wider.
    """
    step = max(1, _SLICE_VALUES // max(width, 1))

    def sliced(block: Block) -> Result:
        if block.size <= step:
            return task(block)
        return reduce(merge, (task(block.take(slice(start, start + step))) for start in range(0, block.size, step)))

    return sliced


class Rows(ABC):
    """The rows of a fit, which can be passed over any number of times."""

    count: int

    @abstractmethod
    def reduce(
        self,
        task: Callable[[Block], Result],
        merge: Callable[[Result, Result], Result] = add,
        *,
        extra: Sequence[str] = (),
        exact: bool = False,
        least: int = 0,
    ) -> Result:
        """`task` of every block, merged in row order.

        Blocks carry the `extra` columns, and `low` if `exact`. A task with a large result asks for blocks of at
        `least` so many rows.
        """

    @abstractmethod
    def with_option(self, option: str, value: Any) -> tuple[Rows, str]:
        """These rows with a per-row option to hand, and the name to ask for it by in `extra`."""

    @abstractmethod
    def in_table(self) -> Table | None:
        """The table that these rows come from, where it is in memory."""

    def collect(self, task: Callable[[Block], Array], extra: Sequence[str] = (), width: int = 1) -> Array:
        """Per-row results, joined along their last axis.

        A task that makes many values for each row gives their number as `width`, and then gets shorter blocks.
        """

        def of_block(block: Block) -> list[Array]:
            values = task(block)
            # The parts and their join are held together.
            require_memory(2 * values.size / max(block.size, 1) * self.count, f"A result for {self.count:,} rows")
            return [values]

        parts = self.reduce(in_slices(of_block, width), extra=extra)
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)

    def positions(self) -> Array:
        """Where the rows lie in their source."""
        return self.collect(lambda block: as_array(block.positions))

    def aligned(self) -> Callable[[Block], slice]:
        """For rows in memory: a function that tells which of all the rows a block holds."""
        positions = self.positions()

        def span(block: Block) -> slice:
            start = int(positions.searchsorted(block.positions[0])) if block.size else 0
            return slice(start, start + block.size)

        return span

    def times(self, coef: Operator) -> Array:
        """Z coef, as k x n."""
        return self.collect(lambda block: block.x.times(coef), width=math.prod(coef.shape[1:]))

    def cross(self, values: Array) -> Array:
        """Z'v for k x n values, one for each row. The rows have to be in memory."""
        span = self.aligned()
        return self.reduce(lambda block: block.x.cross(values[..., span(block)]))

    def joined(self) -> Block:
        """All rows as one block."""
        return join(self.reduce(lambda block: [block]))


def _quietly(task: Callable[[Block], Result], block: Block) -> Result:
    with np.errstate(all="ignore"):
        return task(block)


class MappedRows(Rows):
    """Other rows, with each block changed on its way, as by giving it another target."""

    def __init__(self, rows: Rows, change: Callable[[Block], Block]) -> None:
        self._rows, self._change, self.count = rows, change, rows.count

    def reduce(
        self, task: Callable[[Block], Result], merge: Callable[[Result, Result], Result] = add, **options: Any
    ) -> Result:
        change = self._change
        return self._rows.reduce(lambda block: task(change(block)), merge, **options)

    def with_option(self, option: str, value: Any) -> tuple[Rows, str]:
        rows, name = self._rows.with_option(option, value)
        return MappedRows(rows, self._change), name

    def in_table(self) -> Table | None:
        return self._rows.in_table()


class HeldRows(Rows):
    """Blocks kept in memory, for models that pass over them often or have transformed them."""

    def __init__(
        self, blocks: Sequence[Block], table: Table | None = None, verify: Callable[[], None] | None = None
    ) -> None:
        """`verify` raises where the `table` no longer holds the rows that the blocks were made of."""
        self.blocks = blocks
        self._verify = verify
        self.table = table
        self.count = sum(block.size for block in blocks)

    @staticmethod
    def of(
        columns: Array,
        target: Array,
        positions: range | Array | None = None,
        table: Table | None = None,
        verify: Callable[[], None] | None = None,
    ) -> HeldRows:
        """A dense p x n design and its response, cut into blocks."""
        whole = Block(DenseMatrix(columns), target, target, range(len(target)) if positions is None else positions)
        step = max(2048, _BLOCK_VALUES // max(1, len(columns)))
        if whole.size <= step:
            return HeldRows([whole], table, verify)
        return HeldRows([whole.take(slice(i, i + step)) for i in range(0, whole.size, step)], table, verify)

    def reduce(
        self,
        task: Callable[[Block], Result],
        merge: Callable[[Result, Result], Result] = add,
        *,
        extra: Sequence[str] = (),
        exact: bool = False,
        least: int = 0,
    ) -> Result:
        if self._verify is not None:
            self._verify()
        if not extra or self.table is None:
            return fold(partial(_quietly, task), self.blocks, merge)
        whole = self.table.chunk(extra)

        def with_extra(block: Block) -> Result:
            rows = as_array(block.positions)
            return task(replace(block, extra={name: whole.columns[name][rows] for name in extra}, index=whole.index))

        return fold(partial(_quietly, with_extra), self.blocks, merge)

    def in_table(self) -> Table | None:
        return self.table

    def with_option(self, option: str, value: Any) -> tuple[HeldRows, str]:
        if self.table is None:
            raise DataError(f"{option}= needs the rows of the data, which this fit does not hold.")
        source, name = self.table.with_option(option, value)
        return HeldRows(self.blocks, source.load([name]), self._verify), name
