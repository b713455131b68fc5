"""The absorbed and random parts of a formula, read from blocks of the fixed part's rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Categories, Chunk, Column, Level
from betahat.data.combinations import crossed
from betahat.data.iso_dates import date_index
from betahat.design.centring import Centring
from betahat.design.reader import Reader
from betahat.design.schema import Schema
from betahat.design.structure import structure_of
from betahat.design.variables import evaluate_factor
from betahat.formula.evaluate import Evaluator, State, not_finite
from betahat.formula.factors import FactorSpec
from betahat.formula.parts import AbsorbedTerm, Grouping
from betahat.formula.plan import Plan
from betahat.linalg.rows import Block


def grouping_column(grouping: Grouping) -> str:
    """The name under which a table in memory holds a grouping that has been coded for all its rows."""
    return f"<grouping {':'.join(node.key for node in grouping.factors)}>"


@np.errstate(all="ignore")
def evaluate_grouping(grouping: Grouping, columns: Mapping[str, Column], state: State) -> Categories:
    """The group of each row, or -1 where a column is missing."""
    if isinstance(ready := columns.get(grouping_column(grouping)), Categories):
        return ready
    evaluator = Evaluator(columns, state)
    return crossed([evaluate_factor(FactorSpec(node.label, node), evaluator) for node in grouping.factors])


def raw_reader(plan: Plan, state: State, required: Sequence[str] = (), weights: str | None = None) -> Reader:
    """A reader of the plan's columns as they are, with nothing subtracted."""
    count = len(plan.bases)
    centring = Centring([0.0] * count, [1.0] * count, [])
    return Reader(structure_of(plan), state, centring, weights, None, tuple(required), responds=False)


@dataclass(frozen=True)
class _RowLabels:
    """A block's row labels, looked up only when an error names one."""

    block: Block

    def __getitem__(self, row: int) -> Any:
        position = self.block.positions[row]
        return position if self.block.index is None else self.block.index[position]


def chunk_of(rows: Block | Chunk) -> Chunk:
    """The raw columns that a block carries."""
    return rows if isinstance(rows, Chunk) else Chunk(rows.extra, rows.size, 0, _RowLabels(rows))


class Parts:
    """Reads a formula's absorbed and random terms from a block of its design, or from a chunk of new rows.

    Parameters
    ----------
    plan, state
        Those of the fixed part.
    levels
        For each random term, the levels of the factors among its effects. With these, a saved fit rebuilds it.
    dates
        The grouping columns that hold dates.
    """

    def __init__(
        self, plan: Plan, state: State, levels: Sequence[Sequence[tuple[Level, ...]]] = (), dates: Sequence[str] = ()
    ) -> None:
        self.absorbed, self.random = plan.absorbed, plan.random
        self.state, self.levels, self._dates = state, levels, dates
        self._schemas = [
            Schema(raw_reader(effects, state), own) for effects, own in zip(plan.random_plans, levels, strict=False)
        ]

    def groups(self, grouping: Grouping, rows: Block | Chunk) -> Categories:
        """The group of each row. A level of crossed factors is a tuple.

        Blocks of a table in memory share one list of levels, some of which may occur only in rows left out.
        Blocks of a streamed source each have their own, which `Levels.union` merges. In a chunk of new rows,
        -1 marks a missing value.
        """
        chunk = chunk_of(rows)
        groups = evaluate_grouping(grouping, chunk.columns, self.state)
        if isinstance(rows, Block) and groups.codes.min(initial=0) < 0:
            values = np.where(groups.codes < 0, np.nan, 0)
            raise not_finite(repr(grouping.label), values, chunk.row_name, int(groups.codes.argmin()))
        return groups

    def labelled(self, grouping: Grouping, index: Any) -> Any:
        """A pandas index of the grouping's levels as results show it: under its columns' names, with dates as dates."""
        for place, node in enumerate(grouping.factors):
            if node.kind == "name" and node.value in self._dates:
                is_crossed = index.nlevels > 1
                dates = date_index(index.levels[place] if is_crossed else index)
                index = index.set_levels(dates, level=place) if is_crossed else dates
        return index.set_names([node.label for node in grouping.factors])

    @np.errstate(all="ignore")
    def slopes(self, term: AbsorbedTerm, rows: Block | Chunk) -> Array:
        """The variables in which an absorbed term has slopes, as k x n, not centred. New rows may hold NaN."""
        chunk = chunk_of(rows)
        evaluator, values = Evaluator(chunk.columns, self.state), np.empty((len(term.slopes), chunk.size))
        for row, node in zip(values, term.slopes, strict=True):
            row[:] = evaluator.number(node)
            if (bad := ~np.isfinite(row) if isinstance(rows, Block) else np.isinf(row)).any():
                raise not_finite(repr(node.label), row, chunk.row_name, int(bad.argmax()))
        return values

    def effect_names(self, place: int) -> tuple[str, ...]:
        """The names of the coded columns of `random[place]`, such as ("Intercept", "x")."""
        return self._schemas[place].names

    @np.errstate(all="ignore")
    def effects(self, place: int, rows: Block | Chunk) -> Array:
        """The coded columns of `random[place]`, as q x n, not centred. An incomplete new row is NaN."""
        schema, chunk = self._schemas[place], chunk_of(rows)
        frame = schema.reader.read(chunk)
        columns = schema.layout.augmented(frame.values, schema.codes(frame, chunk))[: schema.layout.width]
        if len(frame.positions) == chunk.size:
            return columns
        padded = np.full((len(columns), chunk.size), np.nan)
        padded[:, np.asarray(frame.positions) - chunk.start] = columns
        return padded
