"""The reference grid: rows of the design averaged over factors, with covariates at their means."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Categories, as_numbers, is_labelled
from betahat.design.contrasts import Entries
from betahat.design.design import Design
from betahat.design.layout import Layout
from betahat.formula.names import column_nodes
from betahat.formula.plan import Plan
from betahat.linalg.grouping import cell_codes
from betahat.linalg.rows import Block

_CANCELLED = 1e-14  # what rounding leaves of contrasts that average to 0, which must not make a mean depend on them


@dataclass(frozen=True)
class Margins:
    """What marginal means need to know of the rows: the covariates' means, and the weights of the factors' cells."""

    covariates: dict[str, float]
    """The mean of each numeric column."""
    cells: dict[tuple[int, ...], Array]
    """The total weight in each cell of some crosses of factors."""
    parents: dict[int, tuple[int, ...]]
    """For a nested factor, those it is nested in."""

    def weights_of(self, factors: Sequence[int]) -> Array:
        """The cell weights of a cross of factors, given in rising order."""
        cross = min((cross for cross in self.cells if set(factors) <= set(cross)), key=len)
        return np.asarray(self.cells[cross].sum(axis=tuple(i for i, f in enumerate(cross) if f not in factors)))


def covariate_names(plan: Plan) -> list[str]:
    """The columns that the numeric terms and the offsets read."""
    nodes = [*(base.node for base in plan.bases), *plan.offsets]
    return list(dict.fromkeys(name.value for node in nodes for name in column_nodes(node)))


def margins_of(design: Design) -> Margins:
    """The design's margins. They take one pass over the rows, and the design remembers them."""
    if "margins" not in design.remembered:
        design.remembered["margins"] = _find_margins(design)
    margins: Margins = design.remembered["margins"]
    return margins


def _find_margins(design: Design) -> Margins:
    plan, sizes = design.plan, design.schema.layout.sizes
    names = [name for name in covariate_names(plan) if design.source.holds(name)]
    in_terms = {term.factors for term in plan.terms if term.factors}
    nestable = [(inner, outer) for inner, outer in permutations(range(len(sizes)), 2) if sizes[inner] > sizes[outer]]
    shapes = {cross: [sizes[f] for f in cross] for cross in sorted(in_terms | {tuple(sorted(p)) for p in nestable})}

    def totals(block: Block) -> tuple[Any, ...]:
        tables = [
            np.bincount(cell_codes(cross, block.codes, sizes), block.weights, math.prod(shape)).reshape(shape)
            for cross, shape in shapes.items()
        ]
        return [_block_moments(block, names)] if block.size else [], *tables

    moments, *tables = design.reduce(totals, extra=names)
    cells = {cross: 1.0 * table for cross, table in zip(shapes, tables, strict=True)}
    parents = _nested_by_formula(plan)
    for inner, outer in sorted(nestable, key=lambda pair: -sizes[pair[1]]):
        occupied = np.count_nonzero(cells[min(inner, outer), max(inner, outer)])
        if inner not in parents and inner not in parents.get(outer, ()) and occupied == sizes[inner]:
            parents[inner] = (outer,)
    needed = in_terms | {tuple(sorted([inner, *outer])) for inner, outer in parents.items()}
    return Margins(_pooled(moments, names), {cross: cells[cross] for cross in cells if cross in needed}, parents)


def _block_moments(block: Block, names: Sequence[str]) -> Array:
    """Each column's count and mean, as 2 x k. Text has the count 0.

    A column that only one branch of `ifelse` reads may have gaps, which are not counted.
    """
    moments = np.zeros((2, len(names)))
    for i, name in enumerate(names):
        column = block.extra[name]
        if isinstance(column, Categories) and not column.is_boolean and not is_labelled(column):
            continue
        values = as_numbers(column, name)
        if (present := ~np.isnan(values)).any():
            values, counts = values[present], None if block.freq is None else block.freq[present]
            moments[:, i] = len(values) if counts is None else counts.sum(), np.average(values, weights=counts)
    return moments


def _pooled(moments: list[Array], names: Sequence[str]) -> dict[str, float]:
    pooled = {}
    for name, (counts, means) in zip(names, np.transpose(moments), strict=True):
        if counts.any():
            shares, first = counts / counts.sum(), means[counts.argmax()]
            pooled[name] = float(first + shares @ (means - first))
    return pooled


def _nested_by_formula(plan: Plan) -> dict[int, tuple[int, ...]]:
    """b is nested in a where b never appears without a, and a does appear without b."""
    company = {
        factor: set.intersection(*(set(term.factors) for term in plan.terms if factor in term.factors))
        for factor in range(len(plan.factors))
    }
    parents = {
        factor: tuple(sorted(o for o in others if factor not in company[o])) for factor, others in company.items()
    }
    return {factor: outer for factor, outer in parents.items() if outer}


class Averaging:
    """Averages of factor columns within each cell of the `focus` factors, the last of which varies fastest."""

    def __init__(
        self,
        layout: Layout,
        margins: Margins | None,
        focus: Sequence[int],
        proportional: bool = False,
        allowed: Mapping[int, Array] | None = None,
        follow_focus: bool = True,
    ) -> None:
        """Levels count equally, or in proportion to their rows' weights if `proportional`.

        `allowed` marks, for some factors, the levels to average over. With `follow_focus`, a focus factor that is
        nested in others is averaged only over the levels of those in which it occurs.
        """
        self.layout, self.margins, self.focus = layout, margins, list(focus)
        self.proportional, self.allowed, self.follow_focus = proportional, allowed or {}, follow_focus
        self.parents = margins.parents if margins else {}
        self.count = math.prod(layout.sizes[factor] for factor in focus)

    def _weights(self, factors: Sequence[int]) -> tuple[Array, list[int]]:
        """The weight of each cell of `factors`, and the factor along each axis: the focus first, then the others."""
        axes = [*self.focus, *(factor for factor in factors if factor not in self.focus)]
        shown = len(axes)
        for factor in axes:
            if self.follow_focus or factor not in self.focus:
                axes += [parent for parent in self.parents.get(factor, ()) if parent not in axes]
        sizes = [self.layout.sizes[factor] for factor in axes]

        def placed(table: Array, own: Sequence[int]) -> Array:
            """`table`, whose axes are the factors `own`, ready to broadcast over `axes`."""
            ordered = table.transpose(np.argsort([axes.index(factor) for factor in own]))
            return ordered.reshape([size if factor in own else 1 for factor, size in zip(axes, sizes, strict=True)])

        weights = np.ones([1] * len(axes))
        averaged = axes[len(self.focus) :]
        for place, factor in enumerate(axes):
            if factor in self.focus and not self.follow_focus:
                continue
            share = placed(1.0 * self.allowed.get(factor, np.ones(sizes[place])), [factor])
            if self.margins and factor in self.parents:
                nest = sorted([factor, *self.parents[factor]])
                present = placed(self.margins.weights_of(nest) > 0, nest)
                if factor in averaged:
                    # An empty parent cell keeps its weight, as it does in the terms that lack this factor.
                    present = present | ~present.any(axis=place, keepdims=True)
                share = share * present
            if factor in averaged and not self.proportional:
                share = share / np.maximum(share.sum(axis=place, keepdims=True), 1)
            weights = weights * share
        if self.margins and self.proportional and (rest := axes[len(self.focus) : shown]):
            counted = sorted({*rest, *(p for f in rest for p in self.parents.get(f, ()) if p in factors)})
            weights = weights * placed(self.margins.weights_of(counted), counted)
        weights = np.broadcast_to(weights, sizes).sum(axis=tuple(range(shown, len(axes))))
        totals = weights.sum(axis=tuple(range(len(self.focus), shown)), keepdims=True)
        return weights / np.where(totals > 0, totals, 1), axes[:shown]

    def exists(self) -> Array:
        """Which focus cells there are: a nested factor has only its own levels within each parent."""
        return np.asarray(self._weights(())[0].ravel() > 0)

    def columns(self, place: int) -> Array:
        """The averaged factor part of the piece at `place`: focus cells x the piece's columns."""
        from scipy.sparse import csr_array

        layout = self.layout
        piece = layout.plan.pieces[place]
        if not piece.factors:
            return np.ones((self.count, 1))
        weights, axes = self._weights(piece.factors)
        where = np.nonzero(weights)
        codes: Any = dict(zip(axes, where, strict=True))
        rows = cell_codes(self.focus, codes, layout.sizes) if self.focus else np.zeros(len(where[0]), np.intp)
        coding = Entries.kronecker(
            [layout.codings[f].entries(full) for f, full in zip(piece.factors, piece.full, strict=True)]
        )
        averaging = csr_array(
            (weights[where], (rows, cell_codes(piece.factors, codes, layout.sizes))), (self.count, coding.shape[0])
        )
        averaged: Array = (
            averaging @ csr_array((coding.values, (coding.rows, coding.columns)), coding.shape)
        ).toarray()
        averaged[np.abs(averaged) < _CANCELLED] = 0
        return averaged
