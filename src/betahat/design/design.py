"""A schema bound to its source: the rows of a fit, read again whenever they are needed."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Chunk, Column
from betahat.data.source import Source
from betahat.data.table import Table
from betahat.design.centring import Centring
from betahat.design.checksum import Checksum
from betahat.design.first_pass import RowCounts
from betahat.design.parts import Parts, grouping_column
from betahat.design.schema import Schema
from betahat.errors import ChangedDataError, DataError
from betahat.linalg.bordered import Symmetric, check_dense, to_dense
from betahat.linalg.cholesky import Cholesky, Weigh, factorise, prior_weights
from betahat.linalg.least_squares import Moments
from betahat.linalg.rows import Block, HeldRows, Result, Rows, as_array
from betahat.runtime.memory import require_memory
from betahat.runtime.threads import add

if TYPE_CHECKING:
    from betahat.design.absorption import Absorption

_FEW_ROWS = 100_000  # speed: so few rows are kept as blocks for an iteration, whatever their columns cost


class Design(Rows):
    """The model matrix of a formula on some data. It keeps its cross-products, and reads its rows anew in each pass.

    Parameters
    ----------
    schema
        How raw rows become columns.
    source
        The data; None for a saved fit.
    counts, moments
        The numbers of rows, and the cross-products, that the first pass found.
    checksum
        The fingerprint that later passes must find again; None where it is not checked.
    parts
        What reads the formula's absorbed and random terms.
    """

    absorbed: Absorption | None = None
    """The effects that have been taken out of the columns, if any."""
    _trusted = False
    """Whether the rows are known to be complete and unchanged."""

    def __init__(
        self,
        schema: Schema,
        source: Source | None,
        counts: RowCounts,
        moments: Moments,
        checksum: Checksum | None,
        parts: Parts | None = None,
    ) -> None:
        self.schema = schema
        self.plan = schema.plan
        self.parts = parts or Parts(schema.plan, schema.reader.state, dates=schema.reader.date_groupings)
        self.counts = counts
        self.count = counts.used
        self.moments = moments
        self.raw_moments = moments
        """Those of the columns before any absorbed effects are taken out."""
        self._source = source
        self._checksum = checksum
        self.remembered: dict[str, Any] = {}
        """Summaries of the rows that took a pass of their own. A saved fit carries them."""

    @property
    def has_rows(self) -> bool:
        """False for a saved fit."""
        return self._source is not None

    @property
    def checksum(self) -> Checksum | None:
        """The fingerprint of the rows as they were first read, where later passes check it."""
        return self._checksum

    @property
    def source(self) -> Source:
        """The data, or an error for a saved fit."""
        if self._source is None:
            raise DataError(
                "This needs the rows of the data, and a saved fit holds none. Fit the model again on the data."
            )
        return self._source

    @property
    def removed_norm(self) -> float:
        """The length of what was subtracted from the response to make the target. Rounding is relative to that too."""
        return abs(self.schema.reader.centring.targets[0]) * math.sqrt(self.moments.weight)

    def in_table(self) -> Table | None:
        return self._source if isinstance(self._source, Table) else None

    def columns_read(self) -> list[str]:
        """The source's columns that a pass reads."""
        return list(dict.fromkeys([*self.schema.reader.columns_read(self.source), *self.part_columns()]))

    def part_columns(self) -> list[str]:
        """The columns that every block carries in `extra`, for `parts` to read."""
        names = [*self.plan.part_names, *map(grouping_column, self.plan.groupings)]
        return [name for name in names if self.source.holds(name)]

    def reduce(
        self,
        task: Callable[[Block], Result],
        merge: Callable[[Result, Result], Result] = add,
        *,
        extra: Sequence[str] = (),
        exact: bool = False,
        least: int = 0,
        dense: bool = False,
    ) -> Result:
        """As `Rows.reduce`; `dense` suits a task that needs the dummy columns anyway."""
        schema, extra = self.schema, [*extra, *self.part_columns()]
        coded = not dense and schema.prefers_codes(self.count)
        if dense:
            check_dense(schema.layout.width)

        def of_chunk(chunk: Chunk) -> tuple[Checksum, Result]:
            with np.errstate(all="ignore"):
                frame = schema.reader.read(chunk, extra, exact, self._trusted)
                return Checksum.of(frame.checksum), task(schema.block(frame, coded, chunk))

        def merged(a: tuple[Checksum, Result], b: tuple[Checksum, Result]) -> tuple[Checksum, Result]:
            with np.errstate(all="ignore"):
                return a[0] + b[0], merge(a[1], b[1])

        names = list(dict.fromkeys([*self.columns_read(), *extra]))
        # An iteration makes many short NumPy calls on a block. Longer ones let the threads wait less for each other.
        rows = max(least, schema.block_rows(coded) * (2 if self._trusted else 1))
        checksum, result = self.source.reduce(names, of_chunk, merged, rows)
        # An exact pass, which only a fit under way makes, rounds its values differently.
        if self._checksum is not None and not exact and not self._checksum.matches(checksum):
            raise ChangedDataError
        return result

    def describe_rows(self) -> str:
        """The summary's line on the rows used, their weights, and those left out."""
        counts, reader = self.counts, self.schema.reader
        line = f"{counts.used:,} row{'s' * (counts.used != 1)}"
        if reader.freq is not None:
            line += f", standing for {counts.nobs:,}"
        if reader.weights is not None:
            line += ", weighted" + ("" if reader.weights.startswith("<") else f" by {reader.weights}")
        return line + (f"; left out: {counts.left_out()}" if counts.used < counts.given else "")

    def verify(self) -> None:
        """Raise where the rows are gone or have changed."""
        self.reduce(lambda block: None)

    def with_option(self, option: str, value: Any) -> tuple[Design, str]:
        source, name = self.source.with_option(option, value)
        return self.with_source(source), name

    def with_source(self, source: Source) -> Design:
        """The same design on a source that has the same rows, perhaps with further columns."""
        design = copy.copy(self)
        design._source = source
        return design

    def loaded(self, extra: Sequence[str] = ()) -> Design:
        """The design with its columns in memory."""
        design = self.with_source(self.source.load([*self.columns_read(), *extra]))
        if self.source.is_remote:
            # The checksum counts rows within partitions, and so fits only the source that has them.
            self.verify()
            design._checksum = None
        return design

    def for_iteration(self, just_read: bool = False) -> Rows:
        """The rows for many passes: kept as blocks where that beats building them anew from plain columns.

        Rows in memory that were `just_read` need no further checks. Do not keep them beyond the fit under way.
        """
        costly = self.plan.calculated_names or self.count < self.counts.given or self.count <= _FEW_ROWS
        table = self.in_table()
        if table is not None and costly:
            return HeldRows(self.reduce(lambda block: [block]), table)
        if table is None or not just_read:
            return self
        rows = Design(self.schema, table, self.counts, self.moments, None, self.parts)
        rows._trusted = True
        return rows

    def columns(self, names: Sequence[str]) -> dict[str, Column]:
        """Whole raw columns, on the rows used."""
        table = self.source.load([*self.columns_read(), *names])
        rows = slice(None) if self.count == self.counts.given else self.with_source(table).positions()
        return {name: table.column(name)[rows] for name in names}

    def positions(self) -> Array:
        """Where the rows used lie in the source."""
        if self.count == self.counts.given:
            return np.arange(self.count)
        return self.with_source(self.source.numbered()).collect(lambda block: as_array(block.positions))

    def index(self) -> Any:
        """The labels of the rows used."""
        used = np.ones(self.count, bool)
        if self.count < self.counts.given:
            used = np.zeros(self.counts.given, bool)
            used[self.positions()] = True
        return self.source.labels(used)

    def per_row(self, values: Any, name: str) -> Array:
        """A vector or matrix with a row for each row used, or for each row given, as k x n on the rows used."""
        array = np.asarray(values, np.float64)
        if array.ndim not in (1, 2) or len(array) not in (self.count, self.counts.given):
            raise DataError(f"{name} has shape {array.shape}. Give it {self.count:,} rows, one for each row used.")
        columns = np.atleast_2d(array.T if len(array) == self.count else array[self.positions()].T)
        if not np.isfinite(columns).all():
            raise DataError(f"{name} holds missing or infinite values on the rows used. Fill them in.")
        return columns

    def uncentred(self, unscaled: bool = False) -> Design:
        """The same rows with nothing subtracted from them. Its `moments` are still those of this design."""
        reader = self.schema.reader
        shifts, scales, targets = reader.centring.shifts, reader.centring.scales, reader.centring.targets
        centring = Centring([0.0] * len(shifts), [1.0] * len(scales) if unscaled else scales, [0.0] * len(targets))
        schema = Schema(replace(reader, centring=centring), self.schema.levels)
        return Design(schema, self.source, self.counts, self.moments, None, self.parts)

    def in_column_order(self) -> Design:
        """The design with a factor that takes the columns from left to right, even where some could be eliminated."""
        design = copy.copy(self)
        design.moments = replace(self.moments, gram=to_dense(self.moments.gram))
        return design

    def raw_matrix(self) -> Array:
        """X itself, p x n."""
        require_memory(2 * self.count * self.schema.layout.width, "The design matrix")
        self.verify()
        return np.hstack(self.uncentred(unscaled=True).reduce(lambda block: [block.x.dense() + 0.0], dense=True))

    def factorise(
        self, gram: Symmetric | None = None, weigh: Weigh = prior_weights, rows: Rows | None = None
    ) -> Cholesky:
        """The Cholesky factor of the design: under its own weights, or from the `gram` of `rows` under `weigh`."""
        gram = self.moments.gram if gram is None else gram
        counted = weigh is prior_weights and rows in (None, self) and self.schema.reader.weights is None
        whole = self.schema.layout.whole if counted else None
        return factorise(rows or self, gram, self.schema.basis.rounding, weigh, whole)
