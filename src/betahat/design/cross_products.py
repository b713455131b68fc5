"""The first pass over the rows, which turns a reader into a design: its levels, counts and cross-products."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from betahat.arrays import MAX_COLUMNS, Array, places_in
from betahat.data.columns import Categories, Chunk, Level, reads_as_number
from betahat.data.source import Source
from betahat.data.table import Table
from betahat.design.design import Design
from betahat.design.first_pass import Tally
from betahat.design.parts import Parts, raw_reader
from betahat.design.reader import Reader, overflow_error
from betahat.design.schema import Schema, block_rows, fits_densely
from betahat.design.variables import evaluate_factor
from betahat.errors import listing, warn
from betahat.formula.evaluate import Evaluator
from betahat.formula.plan import Plan
from betahat.linalg.bordered import Symmetric
from betahat.linalg.least_squares import Moments
from betahat.linalg.panels import symmetric_form, take_columns
from betahat.linalg.products import cross_product

_MOST_SUMS_PER_ROW = 400  # speed: beyond so many grouped sums a row, dummy columns are cheaper than tables of cells
_FEW_LEVELS = 10  # a factor with fewer levels is not taken for numbers that were read as text


def make_design(reader: Reader, source: Source, frozen: Sequence[tuple[Level, ...]] | None = None) -> Design:
    """The design of a reader's columns on a source. Its levels are those that occur, unless they are `frozen`."""
    plan, height = reader.structure.plan, reader.structure.height
    sizes = [2] * len(plan.factors)  # until the levels are known
    if isinstance(source, Table):
        chunk = source.chunk(reader.columns_read(source))
        sizes = [len(evaluate_factor(spec, Evaluator(chunk.columns, reader.state)).levels) for spec in plan.factors]
        width = plan.check_size(sizes, rows=source.size)
        if fits_densely(source.size, width) and source.size <= block_rows(height):
            return _design(source, *_of_one_block(reader, chunk, frozen))
    return _design(source, *_of_many_blocks(reader, source, sizes, frozen))


@np.errstate(all="ignore")
def _of_one_block(
    reader: Reader, chunk: Chunk, frozen: Sequence[tuple[Level, ...]] | None
) -> tuple[Schema, Tally, Symmetric]:
    """Few rows show their levels at once, so their dummy columns are multiplied directly, without SciPy's import."""
    rows = reader.read(chunk)
    tally = Tally.of(reader, rows, chunk.size, with_tables=False)
    levels, origins = tally.final_levels(reader.factor_specs, frozen)
    schema = Schema(reader, levels)
    codes = [_recoded(factor, origin) for factor, origin in zip(rows.factors, origins, strict=True)]
    return schema, tally, cross_product(schema.layout.augmented(rows.values, codes), rows.weights)


def _of_many_blocks(
    reader: Reader, source: Source, sizes: Sequence[int], frozen: Sequence[tuple[Level, ...]] | None
) -> tuple[Schema, Tally, Symmetric]:
    """One pass fills a table for each pair of crosses of factors. If those are too many, it finds only the levels."""
    structure, plan, names = reader.structure, reader.structure.plan, reader.columns_read(source)
    with_tables = not plan.factors or structure.sums_per_row <= _MOST_SUMS_PER_ROW + 2 * structure.height
    rows = block_rows(structure.height, structure.table_cells(sizes) if with_tables else 0)
    tally = source.reduce(names, lambda chunk: Tally.of_chunk(reader, chunk, with_tables), rows=rows)
    levels, origins = tally.final_levels(reader.factor_specs, frozen)
    plan.check_size([len(own) for own in levels], rows=tally.counts.given)
    schema = Schema(reader, levels)
    if tally.tables is None and schema.layout.width > MAX_COLUMNS:  # too wide for dummy columns after all
        tally = source.reduce(names, lambda chunk: Tally.of_chunk(reader, chunk, True), rows=schema.block_rows(True))
        origins = tally.final_levels(reader.factor_specs, levels)[1]
    eliminated = schema.layout.eliminated if schema.prefers_codes(tally.counts.used) else None
    if tally.tables is None:
        products = source.reduce(names, lambda chunk: _dense_products(schema, chunk), rows=schema.block_rows(False))
        return schema, tally, symmetric_form(products, eliminated)
    if plan.factors:
        return schema, tally, tally.tables.relevelled(origins).gram(schema.layout.augmented_coding, eliminated)
    return schema, tally, tally.tables.tables[0]


def _recoded(factor: Categories, origin: Array | None) -> Array:
    return factor.codes if origin is None else places_in(origin, len(factor.levels) + 1).take(factor.codes)


def _dense_products(schema: Schema, chunk: Chunk) -> Array:
    """Where many factors interact, dummy columns are cheaper than a table for every pair of crosses."""
    with np.errstate(all="ignore"):
        frame = schema.reader.read(chunk)
        return cross_product(schema.layout.augmented(frame.values, schema.codes(frame, chunk)), frame.weights)


def _warn_of_stray_words(name: str, levels: tuple[Level, ...]) -> None:
    """A table's text is a factor by definition, but one word can make another library read numbers as text."""
    if isinstance(middle := levels[len(levels) // 2], str) and reads_as_number(middle):
        words = [level for level in levels if not reads_as_number(level)]
        if 0 < 5 * len(words) < len(levels):
            warn(
                f"{name!r} is text, so it is a factor of {len(levels):,} levels, but all except "
                f"{listing(map(repr, words), 3)} are numbers. Convert it, or write C({name}) to mean a factor."
            )


def _design(source: Source, schema: Schema, tally: Tally, products: Symmetric) -> Design:
    layout = schema.layout
    target = len(products) - 1 if len(schema.plan.responses) == 1 else None
    moments = Moments.of(products, layout.width, layout.unit, target)
    if (count := len(schema.plan.responses)) > 1:
        moments.several_targets = take_columns(products, np.arange(len(products) - count, len(products)))
    if not np.isfinite(moments.gram.diagonal()).all():
        raise overflow_error()
    for spec, levels in zip(schema.plan.factors, schema.levels, strict=False):
        if len(levels) >= _FEW_LEVELS and spec.label == spec.values.value and not source.paths:
            _warn_of_stray_words(spec.label, levels)
    levels_of_effects = [_effect_levels(effects, schema.reader, source) for effects in schema.plan.random_plans]
    parts = Parts(schema.plan, schema.reader.state, levels_of_effects, schema.reader.date_groupings)
    return Design(schema, source, tally.counts, moments, tally.checksum, parts)


def _effect_levels(effects: Plan, fixed: Reader, source: Source) -> list[tuple[Level, ...]]:
    """The levels of the factors before a random term's bar, on the rows used. This takes a pass if there are any."""
    if not effects.factors:
        return []
    reader = raw_reader(effects, fixed.state, fixed.columns_used(source.names), fixed.weights)
    tally = source.reduce(reader.columns_read(source), lambda chunk: Tally.of_chunk(reader, chunk, False))
    return tally.final_levels(reader.factor_specs, None)[0]
