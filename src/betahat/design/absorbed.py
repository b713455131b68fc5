"""A design with its absorbed effects taken out of every column, so that a model fits it as it would any other."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.design.absorbed_terms import AbsorbedTerms
from betahat.design.absorption import Absorption
from betahat.design.design import Design
from betahat.design.first_pass import RowCounts
from betahat.design.reader import overflow_error
from betahat.design.schema import Schema
from betahat.linalg.absorb.equations import LevelEquations
from betahat.linalg.absorb.solver import LevelSolver, rounding_of_sums
from betahat.linalg.absorb.within import Within, column_products, factor_within, less_effects, level_values, within
from betahat.linalg.bordered import Symmetric, check_dense
from betahat.linalg.cholesky import Cholesky, Weigh, prior_weights
from betahat.linalg.crosstab import CrossTabs, LevelColumns
from betahat.linalg.double_double import power_of_two_above
from betahat.linalg.least_squares import Moments
from betahat.linalg.matrices import DenseMatrix
from betahat.linalg.rows import Block, HeldRows, Result, Rows
from betahat.runtime.memory import require_memory
from betahat.runtime.threads import add

# Speed thresholds.
_BLOCK_VALUES = 2**23
_LEVEL_ROWS = 2**18


class WithinMatrix(DenseMatrix):
    """Columns that the effects have been taken out of. It tells a fitted block from one of new rows."""

    def take(self, rows: Any) -> WithinMatrix:
        return WithinMatrix(super().take(rows).values)


class AbsorbedDesign(Design):
    """Its blocks hold the rows that are kept, with `x` and `target` less their fit on the effects.

    The effects that go with coefficients of 0 are moved from the target to the blocks' `offset`, so that
    `block.with_offset(block.x.times(coef))` is still the linear predictor, with the best effects for `coef`.
    """

    absorbed: Absorption
    factor: Cholesky | None = None
    """Where the effects were taken out under a model's working weights: the factor under those."""
    total_norm = math.nan
    """The length of the target about its mean, before the effects were taken out."""

    def __init__(
        self, whole: Design, absorbed: Absorption, counts: RowCounts, moments: Moments, transform: Within
    ) -> None:
        """The last column of `transform` is the target's."""
        vars(self).update(vars(whole), remembered={})
        self.absorbed, self.transform = absorbed, transform
        self.counts, self.count, self.moments = counts, counts.used, moments
        self.is_within = True
        self.shift = float(sum(whole.schema.reader.centring.targets[:1]))
        """The constant that the target's effects lack."""

    @property
    def removed_norm(self) -> float:
        return 2 * float(self.transform.sizes[-1])

    def untransformed(self) -> AbsorbedDesign:
        """The same rows, with their columns as they are."""
        design = copy.copy(self)
        design.is_within, design.moments = False, self.raw_moments
        return design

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
        """As `Design.reduce`. The transformation rounds, so no pass is `exact`."""
        terms, transform, is_within = self.absorbed.terms, self.transform, self.is_within
        shift = self.shift

        def of_block(block: Block) -> Result:
            rows, columns = terms.kept(block)
            block = block if rows is None else block.take(rows)
            return task(within_block(block, columns, transform, shift) if is_within else block)

        return super().reduce(of_block, merge, extra=extra, least=least, dense=dense or is_within)

    def level_columns(self) -> list[LevelColumns]:
        """Each absorbed term's columns, on all the rows used."""
        terms = self.absorbed.terms
        parts = self.untransformed().reduce(lambda block: [terms.columns(block)])
        return [LevelColumns.joined(own) for own in zip(*parts, strict=True)]

    def for_iteration(self, just_read: bool = False) -> Rows:
        table = self.in_table()
        return self if table is None else HeldRows(self.reduce(lambda block: [block]), table)

    def raw_matrix(self) -> Array:
        """X itself, p x n, without the absorbed columns."""
        plain = self.untransformed()
        plain.schema, plain._checksum = self.uncentred(unscaled=True).schema, None
        require_memory(2 * self.count * self.schema.layout.width, "The design matrix")
        self.verify()
        return np.hstack(plain.reduce(lambda block: [block.x.dense() + 0.0], dense=True))

    def factorise(
        self, gram: Symmetric | None = None, weigh: Weigh = prior_weights, rows: Rows | None = None
    ) -> Cholesky:
        """The factor of the transformed columns. Their rounding is that of the columns that they came from."""
        if gram is None and rows is None and self.factor is not None:
            return self.factor
        return factor_within(
            rows or self, self.moments.gram if gram is None else gram, self.transform.sizes[:-1], weigh
        )

    def describe_rows(self) -> str:
        reasons = [f"{count:,} {reason}" for reason, count in self.absorbed.terms.left_out.items()]
        complete = copy.copy(self)
        complete.counts = replace(self.counts, given=self.counts.given - sum(self.absorbed.terms.left_out.values()))
        joint = " and " if complete.counts.given > self.count else "; left out: "
        return Design.describe_rows(complete) + (joint + " and ".join(reasons) if reasons else "")


def within_block(block: Block, columns: Sequence[LevelColumns], transform: Within, shift: float) -> Block:
    """The block with the effects taken out. `shift` is the constant that its target lacks."""
    x, fitted = (
        less_effects(columns, block.x.dense(), transform.effects[:-1]),
        level_values(columns, transform.effects[-1]),
    )
    x[transform.absorbed[:-1]] = 0
    target = np.zeros(block.size) if transform.absorbed[-1] else block.target - fitted
    return replace(block, x=WithinMatrix(x), target=target, offset=block.with_offset(fitted + shift), low=None)


def raw_lengths(schema: Schema, lengths: Array, weight: float) -> Array:
    """The lengths of the columns before they were centred, from those that they have after it."""
    return np.asarray(schema.basis.rounding(lengths) + np.abs(schema.constants) * math.sqrt(weight))


def absorbers(terms: AbsorbedTerms, solver: LevelSolver, products: tuple[Array, Array], gone: Array) -> dict[int, str]:
    """For each of the columns that are `gone`, the first term that explains it alone, or ""."""
    (gram, sums), equations = products, solver.equations

    def explains(j: int, t: int) -> bool:
        own = sums[j, equations.spans[t]]
        return bool(own @ equations.terms[t].solve(own) >= (1 - 100 * solver.rounding) * gram[j, j])

    return {
        j: next((label for t, label in enumerate(terms.labels) if explains(j, t)), "")
        for j in np.flatnonzero(gone).tolist()
    }


def solver_of(tabs: CrossTabs, terms: AbsorbedTerms, direct: bool = False) -> LevelSolver:
    """The solver of these tables."""
    if not all(np.isfinite(blocks).all() for blocks in tabs.blocks):
        raise overflow_error()
    return LevelSolver(LevelEquations(tabs), rounding_of_sums(terms.largest_count), direct)


def rows_for_levels(design: Design) -> Rows:
    """The design's rows for a pass that needs only their levels. A table without gaps need not compute its columns."""
    table = design.in_table()
    if table is None or design.count < design.counts.given or design.schema.reader.freq is not None:
        return design
    whole, nothing = table.chunk(design.part_columns()), np.empty((0, table.size))
    block = Block(DenseMatrix(nothing), nothing, nothing, range(table.size), extra=whole.columns, index=whole.index)
    return HeldRows([block.take(slice(start, start + _LEVEL_ROWS)) for start in range(0, table.size, _LEVEL_ROWS)])


def absorb(design: Design) -> AbsorbedDesign:
    """Take the formula's absorbed effects out of a design's columns and its target, under its weights.

    Rows that are alone in a level are left out. The rows are read for the levels and for their tables, once more if
    there are such rows, and again where the effects leave little of some column. No pass keeps them.
    """
    terms, width = AbsorbedTerms.find(rows_for_levels(design), design.parts), design.schema.layout.width
    check_dense(width)
    require_memory(
        6 * (width + 1) * terms.spans[-1].stop, "Each column's absorbed effects", remedy="Absorb large factors too."
    )
    unit, is_weighted = _unit_of_target(design), design.schema.reader.weights is not None
    least = min(terms.block_rows(), max(terms.spans[-1].stop, _BLOCK_VALUES // (width + 2)))

    def read(block: Block) -> tuple[list[LevelColumns], Array, Array | None, Array | None]:
        rows, columns = terms.kept(block)
        values = np.empty((width + 1, block.size if rows is None else len(rows)))
        for out, column in zip(values, (*block.x.dense(), block.target), strict=True):
            if rows is None:
                out[:] = column
            else:
                column.take(rows, out=out, mode="clip")
        if unit != 1:
            values[-1] /= unit
        weights, freq = (v if v is None or rows is None else v[rows] for v in (block.weights, block.freq))
        return columns, values, weights, freq

    def tabulate(block: Block) -> tuple[Any, ...]:
        columns, values, weights, freq = read(block)
        logs = 0.0
        if is_weighted and weights is not None:
            logs = float(np.log(weights).sum() if freq is None else freq @ np.log(weights / freq))
        return CrossTabs.of(columns, weights), column_products(columns, values, weights), logs

    def again(effects: Array) -> tuple[Array, Array]:
        def of_block(block: Block) -> tuple[Array, Array]:
            columns, values, weights, _ = read(block)
            return column_products(columns, less_effects(columns, values, effects), weights)

        return design.reduce(of_block, least=least, dense=True)

    def unweighted() -> LevelSolver:
        return solver_of(design.reduce(lambda block: CrossTabs.of(terms.kept(block)[1]), least=least), terms)

    tabs, products, log_weights = design.reduce(tabulate, least=least, dense=True)
    solver, (gram, sums) = solver_of(tabs, terms), products
    weight, total = float(tabs.blocks[0][0, 0].sum()), float(sums[-1, : terms.levels[0].size].sum())
    del tabs
    shift = abs(design.schema.reader.centring.targets[0]) / unit
    raw = np.append(
        raw_lengths(design.schema, np.sqrt(gram.diagonal()[:-1]), weight),
        math.sqrt(gram[-1, -1]) + shift * math.sqrt(weight),
    )
    found = within(solver, products, again, raw)
    gone = absorbers(terms, solver, products, found.absorbed[:-1])
    absorption = Absorption.of(terms, solver, unweighted if is_weighted else None, gone)
    found.effects[-1] *= unit
    found.sizes[-1] *= unit
    square = float(found.gram[-1, -1]) * unit * unit
    moments = Moments(found.gram[:-1, :-1], np.zeros(width), weight, found.gram[:-1, -1] * unit, 0.0, square)
    dropped, given = sum(terms.left_out.values()), design.counts
    counts = replace(given, used=given.used - dropped, nobs=given.nobs - dropped, log_weights=log_weights)
    result = AbsorbedDesign(design, absorption, counts, moments, found)
    result.total_norm = unit * math.sqrt(max(gram[-1, -1] - total * total / weight, 0))
    return result


def _unit_of_target(design: Design) -> float:
    """A power of two that keeps the target's squares from overflowing or vanishing."""
    if 1e-200 < design.moments.target_square < 1e200:
        return 1.0
    largest = design.reduce(lambda block: float(np.abs(block.target).max(initial=0)), max)
    return float(power_of_two_above(largest)) if largest else 1.0
