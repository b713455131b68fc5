"""Say in plain words what the data cannot tell apart."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.arrays import Array
from betahat.design.design import Design
from betahat.errors import listing
from betahat.inference.estimates import Estimates
from betahat.linalg.grouping import cell_codes, grouped_sums
from betahat.linalg.panels import take_columns, take_rows
from betahat.linalg.rows import Block

if TYPE_CHECKING:
    from betahat.design.absorption import Absorption

_MOST_LINES = 8
_EMPTY = 1e-12
"""A cell's total weight comes from sums that may cancel. Below this share of their size, it has no rows."""


def combination(weights: Array, names: Sequence[str]) -> str:
    """For example "x1 - 0.5 x2"."""
    involved = np.flatnonzero(weights)
    words = []
    for j in involved[:_MOST_LINES]:
        size = f"{abs(weights[j]):.7g}"
        words += ["-" if weights[j] < 0 else "+", names[j] if size == "1" else f"{size} {names[j]}"]
    if len(involved) > _MOST_LINES:
        words.append(f"and {len(involved) - _MOST_LINES:,} more terms")
    if not words:
        return "0"
    return ("-" if words[0] == "-" else "") + " ".join(words[1:])


def empty_cells(design: Design) -> list[str]:
    """The combinations of levels that the model's terms cross and that no row has."""
    layout, moments = design.schema.layout, design.raw_moments
    crosses = [term.factors for term in design.plan.terms if len(term.factors) == len(term.variables) > 1]
    lines: list[str] = []
    explained: list[dict[int, Array]] = []
    for cross in crosses:
        rows, cells, weights = layout.express(dict.fromkeys(cross, "full"), ())
        shape = [layout.sizes[factor] for factor in cross]
        totals = np.bincount(cells, weights * moments.totals[rows], int(np.prod(shape)))
        sizes = np.bincount(cells, np.abs(weights * moments.totals[rows]), len(totals))
        empty = (totals <= _EMPTY * sizes).reshape(shape)
        news = empty.copy()
        for earlier in explained:
            if set(earlier) <= set(cross):
                news[tuple(earlier.get(factor, slice(None)) for factor in cross)] = False
        explained.append(dict(zip(cross, np.nonzero(empty), strict=True)))
        lines += [f"no rows with {_cell_name(design, cross, codes)}" for codes in np.argwhere(news).tolist()]
    return lines


def separated_levels(design: Design, sides: Callable[[Block], Array]) -> list[tuple[str, int]]:
    """The levels and cells all of whose rows are fitted perfectly on the same side, with that side."""
    layout = design.schema.layout
    crosses = [term.factors for term in design.plan.terms if term.factors]

    def counts(block: Block) -> tuple[Array, ...]:
        rows = np.array([np.ones(block.size), sides(block)])
        shapes = (math.prod(layout.sizes[factor] for factor in cross) for cross in crosses)
        return tuple(
            grouped_sums(cell_codes(c, block.codes, layout.sizes), n, rows)
            for c, n in zip(crosses, shapes, strict=True)
        )

    found = {}
    for cross, (rows, total) in zip(crosses, design.reduce(counts), strict=True):
        whole = (np.abs(total) == rows) & (rows > 0)
        cells = np.argwhere(whole.reshape([layout.sizes[factor] for factor in cross])).tolist()
        for codes, rises in zip(cells, (total[whole] > 0).tolist(), strict=True):
            found[_cell_name(design, cross, codes)] = 1 if rises else -1
    return list(found.items())


def _cell_name(design: Design, cross: Sequence[int], codes: Any) -> str:
    labels = design.schema.labels
    return ", ".join(
        f"{design.plan.factors[f].values.label}={labels[f][code]}" for f, code in zip(cross, codes, strict=True)
    )


def describe_confounding(estimates: Estimates, design: Design | None, identified: bool = False) -> list[str]:
    """Lines for the summary. With side conditions (`identified`), null vectors are no longer the columns' relations."""
    aliased, names = estimates.aliased, estimates.names
    if not len(aliased):
        return []
    cells = empty_cells(design) if design else []
    causes = []
    first = np.arange(min(len(aliased), 20 * _MOST_LINES))
    for column, null in zip(aliased, take_columns(estimates.user.null, first).T, strict=False):
        others = -null
        others[column] = 0
        if design and design.absorbed and (others.any() or column in design.absorbed.absorbers):
            causes.append(_absorbed_relation(design.absorbed, column, others, names))
        elif others.any() or not cells:
            causes.append(f"{names[column]} = {combination(others, names)}" + ("" if others.any() else " in every row"))
    if design and design.count < len(names):
        cells.insert(0, f"there are only {design.count:,} rows for {len(names):,} columns")
    verb, which = "is" if len(aliased) == 1 else "are", listing((names[j] for j in aliased), 4)
    lines = [f"{len(aliased):,} of {len(names):,} columns {verb} aliased ({which}):"]
    lines += _indented(cells) + ([] if identified else _indented(causes))
    affected = np.setdiff1d(np.flatnonzero(~estimates.estimable), aliased)
    if len(affected):
        lines.append("The coefficients marked † are not estimable on their own:")
        meanings = []
        shown = affected[: _MOST_LINES + 1]
        for column, moves in zip(shown, take_rows(estimates.user.null, shown), strict=True):
            function = np.zeros(len(names))
            function[column], function[aliased] = 1, -moves
            meanings.append(f"{names[column]} estimates {combination(function, names)}")
        lines += _indented(meanings)
    return lines


def _absorbed_relation(absorbed: Absorption, column: int, others: Array, names: Sequence[str]) -> str:
    if others.any():
        return f"{names[column]} = {combination(others, names)}, apart from the absorbed effects"
    term = next((term for term in absorbed.terms.parts.absorbed if term.label == absorbed.absorbers[column]), None)
    if term is None:
        return f"{names[column]} is absorbed: it is a sum of the effects of {' and '.join(absorbed.terms.labels)}"
    how = f"is linear in {listing(node.label for node in term.slopes)}" if term.slopes else "does not vary"
    return f"{names[column]} is absorbed: it {how} within each {term.grouping.label}"


def _indented(lines: list[str]) -> list[str]:
    rest = ["  and more: see null_space and estimable_functions()"] if len(lines) > _MOST_LINES else []
    return [f"  {line}" for line in lines[:_MOST_LINES]] + rest
