"""Operations on a matrix that is dense or has a large factor's block structure. They keep that structure."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from betahat.arrays import Array, places_in
from betahat.linalg.bordered import Arrowhead, BlockMatrix, Bordered, Operator, Symmetric

_SQUARED_ROUNDING = 1e-9
"""What a level's variance may inherit from rounding in the other columns, relative to the classical variance."""

AnyMatrix = TypeVar("AnyMatrix", Operator, Symmetric)


def symmetric_form(matrix: Any, eliminated: Array | None) -> Symmetric:
    """A sparse or dense Gram matrix as an array, or as an arrowhead where some columns are to be `eliminated`."""
    is_dense = isinstance(matrix, np.ndarray)
    if eliminated is None:
        return np.asarray(matrix if is_dense else matrix.toarray(order="C"))
    rest = np.delete(np.arange(matrix.shape[0]), eliminated)
    panel = matrix[:, rest] if is_dense else matrix[:, rest].toarray(order="C")
    return Arrowhead(eliminated, matrix.diagonal()[eliminated], rest, panel)


def panel_of(matrix: Operator | Symmetric) -> Array:
    """The columns that are dense: all those of an array."""
    return matrix.panel if isinstance(matrix, BlockMatrix) else matrix


def panel_places(matrix: Operator | Symmetric) -> Array:
    """The positions of the columns that are dense."""
    return matrix.rest if isinstance(matrix, BlockMatrix) else np.arange(matrix.shape[1])


def single_rows(matrix: Operator) -> Array:
    """The rows that hold the single entries."""
    return Bordered.of(matrix).rows


def with_singles(panel: Array, ends: Array, rows: Array, value: float = 1.0) -> Operator:
    """With a further column that holds `value` for each of `rows`, ordered among the others, which lie at `ends`."""
    if not (count := len(rows)):
        return panel
    places = np.append(rows, ends).argsort().argsort()
    return Bordered((len(panel), len(places)), rows, places[:count], np.full(count, value), places[count:], panel)


def last_entries(matrix: Operator) -> Array:
    """The row of each column's last entry that is not 0."""
    blocks = Bordered.of(matrix)
    ends = np.empty(matrix.shape[1], np.intp)
    ends[blocks.columns] = blocks.rows
    if blocks.panel.size:
        ends[blocks.rest] = len(matrix) - 1 - (blocks.panel[::-1] != 0).argmax(axis=0)
    return ends


def map_panel(change: Callable[[Array], Array], matrix: Operator) -> Operator:
    """`change(matrix)`, for a linear map of the rows that leaves those of single entries as they are."""
    return replace(matrix, panel=change(matrix.panel)) if isinstance(matrix, Bordered) else change(matrix)


def take_columns(matrix: Operator | Symmetric, places: Array) -> Array:
    """Some columns, as an array."""
    return matrix.take_columns(places) if isinstance(matrix, BlockMatrix) else matrix.take(places, axis=1)


def take_rows(matrix: Operator, places: Array) -> Array:
    """Some distinct rows, as an array."""
    blocks = Bordered.of(matrix)
    taken, order = np.zeros((len(places), matrix.shape[1])), places_in(places, len(matrix))
    single = order[blocks.rows] >= 0
    taken[:, blocks.rest] = blocks.panel[places]
    taken[order[blocks.rows[single]], blocks.columns[single]] = blocks.values[single]
    return taken


def principal(gram: Symmetric, places: Array) -> Symmetric:
    """The rows and columns at the rising `places`."""
    if not isinstance(gram, Arrowhead):
        return np.asarray(gram[np.ix_(places, places)])
    moved = places_in(places, len(gram))
    eliminated, rest = moved[gram.eliminated], moved[gram.rest]
    if len(places) and places[-1] == len(places) - 1:
        panel = gram.panel[: len(places), : np.count_nonzero(rest >= 0)].copy()
    else:
        panel = gram.panel.take(places, axis=0).compress(rest >= 0, axis=1)
    return Arrowhead(eliminated[eliminated >= 0], gram.weights[eliminated >= 0], rest[rest >= 0], panel)


def with_columns(matrix: AnyMatrix, places: Array, columns: Array, symmetric: bool = False) -> AnyMatrix:
    """A copy with other columns at `places`, which lie in the panel; and other rows too if it is `symmetric`."""
    panel, rest = panel_of(matrix).copy(), panel_places(matrix)
    panel[:, rest.searchsorted(places)] = columns
    if symmetric:
        panel[places] = columns[rest].T
    return panel if isinstance(matrix, np.ndarray) else replace(matrix, panel=panel)


def less_product(matrix: Operator, left: Array, right: Array) -> Operator:
    """matrix - left right, where few columns of `right` outside the panel are not 0."""
    blocks = Bordered.of(matrix)
    stay = ~right[:, blocks.columns].any(axis=0)
    rest = np.append(blocks.rest, blocks.columns[~stay])
    panel = blocks.take_columns(rest) - left @ right[:, rest]
    singles = blocks.rows[stay], blocks.columns[stay], blocks.values[stay]
    return Bordered(blocks.shape, *singles, rest, panel).simplified()


def unit_forms(rows: Operator, norms: Array, middle: Symmetric) -> Array:
    """a middle a' for each row a, divided by its length in `norms`."""
    norms = np.where(norms > 0, norms, 1)
    unit = panel_of(rows) / norms[:, None]
    if not isinstance(rows, Bordered):
        return np.asarray(np.vecdot(unit @ middle, unit))
    singles, beside = rows.values / norms[rows.rows], take_columns(middle, rows.rest)
    forms: Array = np.vecdot(unit @ beside[rows.rest], unit)
    crossed = np.vecdot(unit[rows.rows], beside[rows.columns])
    forms[rows.rows] += singles * (2 * crossed + singles * middle.diagonal()[rows.columns])
    return forms


def form_sizes(rows: Operator, norms: Array, middle: Symmetric) -> Array | float:
    """The size of the terms in `unit_forms`, for a `middle` whose entries would be about 1 if nothing cancelled."""
    diagonal = middle.diagonal()
    if not isinstance(rows, Bordered) or not isinstance(middle, Arrowhead) or middle.weights.min(initial=0) < 0:
        return float(np.abs(diagonal).max(initial=1))
    sizes: Array = np.square(rows.panel / np.where(norms > 0, norms, 1)[:, None]) @ np.abs(diagonal[rows.rest])
    sizes[rows.rows] += diagonal[rows.columns]
    return sizes + _SQUARED_ROUNDING
