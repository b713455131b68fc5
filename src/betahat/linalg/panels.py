"""Operations that take an array, or a bordered matrix in its place, and keep that one's structure."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, cast

import numpy as np

from betahat.arrays import Array, places_in, unit_vectors
from betahat.linalg.bordered import Arrowhead, Bordered
from betahat.runtime.threads import blas_threads_for

_PANELLED = (Bordered, Arrowhead)
_SQUARED_ROUNDING = 1e-9


def symmetric_form(matrix: Any, absorbed: Array | None) -> Array:
    """A Gram matrix, sparse or dense, as an array or as what stands in for one."""
    is_dense = isinstance(matrix, np.ndarray)
    if absorbed is None:
        return cast("Array", matrix if is_dense else matrix.toarray(order="C"))
    rest = np.delete(np.arange(matrix.shape[0]), absorbed)
    panel = matrix[:, rest] if is_dense else matrix[:, rest].toarray(order="C")
    return Arrowhead(absorbed, matrix.diagonal()[absorbed], rest, panel).as_array()


def panel_of(matrix: Array) -> Array:
    """The columns that are dense: all those of an array."""
    return matrix.panel if isinstance(matrix, _PANELLED) else matrix


def blas_threads_on(matrix: Array) -> AbstractContextManager[None]:
    """For algebra on this matrix, of which only the panel is dense."""
    return blas_threads_for(panel_of(matrix).shape[1], len(matrix))


def panel_places(matrix: Array) -> Array:
    return matrix.rest if isinstance(matrix, _PANELLED) else np.arange(matrix.shape[1])


def single_rows(matrix: Array) -> Array:
    """The rows that hold the single entries."""
    return matrix.rows if isinstance(matrix, Bordered) else np.empty(0, np.intp)


def with_singles(panel: Array, ends: Array, rows: Array, value: float = 1.0) -> Array:
    """With a further column that holds `value` for each of `rows`, ordered among the others, which lie at `ends`."""
    if not (count := len(rows)):
        return panel
    places = np.append(rows, ends).argsort().argsort()
    values = np.full(count, value)
    return Bordered((len(panel), len(places)), rows, places[:count], values, places[count:], panel).as_array()


def last_entries(matrix: Array) -> Array:
    """The row in which each column ends."""
    if not isinstance(matrix, Bordered):
        return np.asarray(len(matrix) - 1 - (matrix[::-1] != 0).argmax(axis=0) if matrix.size else (), np.intp)
    ends = np.empty(matrix.shape[1], np.intp)
    ends[matrix.columns], ends[matrix.rest] = matrix.rows, last_entries(matrix.panel)
    return ends


def map_panel(change: Callable[[Array], Array], matrix: Array) -> Array:
    """`change(matrix)`, for a linear map of the rows that leaves those of single entries as they are."""
    return replace(matrix, panel=change(matrix.panel)).as_array() if isinstance(matrix, Bordered) else change(matrix)


def take_columns(matrix: Array, places: Array) -> Array:
    if not isinstance(matrix, _PANELLED):
        return matrix.take(places, axis=1)
    within = places_in(matrix.rest, matrix.shape[1])[places]
    inside = within >= 0
    if inside.all():
        return np.asarray(matrix.panel[:, within])
    taken = np.empty((len(matrix), len(places)))
    taken[:, inside] = matrix.panel[:, within[inside]]
    taken[:, ~inside] = matrix @ unit_vectors(places[~inside], matrix.shape[1]).T
    return taken


def take_rows(matrix: Array, places: Array) -> Array:
    if not isinstance(matrix, Bordered):
        return matrix.take(places, axis=0)
    taken, order = np.zeros((len(places), matrix.shape[1])), places_in(places, len(matrix))
    single = order[matrix.rows] >= 0
    taken[:, matrix.rest] = matrix.panel[places]
    taken[order[matrix.rows[single]], matrix.columns[single]] = matrix.values[single]
    return taken


def principal(gram: Array, places: Array) -> Array:
    """The rows and columns at the rising `places`."""
    if not isinstance(gram, Arrowhead):
        return np.asarray(gram[np.ix_(places, places)])
    moved = places_in(places, len(gram))
    absorbed, rest = moved[gram.absorbed], moved[gram.rest]
    if len(places) and places[-1] == len(places) - 1:
        panel = gram.panel[: len(places), : np.count_nonzero(rest >= 0)].copy()
    else:
        panel = gram.panel.take(places, axis=0).compress(rest >= 0, axis=1)
    return Arrowhead(absorbed[absorbed >= 0], gram.weights[absorbed >= 0], rest[rest >= 0], panel).as_array()


def with_columns(matrix: Array, places: Array, columns: Array, symmetric: bool = False) -> Array:
    """A copy with other columns at `places`, which lie in the panel; and other rows too if it is `symmetric`."""
    panel = panel_of(matrix).copy()
    if not isinstance(matrix, _PANELLED):
        panel[:, places] = columns
        if symmetric:
            panel[places] = columns.T
        return panel
    panel[:, matrix.rest.searchsorted(places)] = columns
    if symmetric:
        panel[places] = columns[matrix.rest].T
    return replace(matrix, panel=panel).as_array()


def less_product(matrix: Array, left: Array, right: Array) -> Array:
    """matrix - left right, where few columns of `right` outside the panel are not 0."""
    if not isinstance(matrix, Bordered):
        return np.asarray(matrix - left @ right)
    stay = ~right[:, matrix.columns].any(axis=0)
    rest = np.append(matrix.rest, matrix.columns[~stay])
    panel = take_columns(matrix, rest) - left @ right[:, rest]
    return Bordered(matrix.shape, matrix.rows[stay], matrix.columns[stay], matrix.values[stay], rest, panel).as_array()


def unit_forms(rows: Array, norms: Array, middle: Array) -> Array:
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


def form_sizes(rows: Array, norms: Array, middle: Array) -> Array | float:
    """The size of the terms in `unit_forms`, for a `middle` whose entries would be about 1 if nothing cancelled."""
    diagonal = middle.diagonal()
    if not isinstance(rows, Bordered) or not isinstance(middle, Arrowhead) or middle.weights.min(initial=0) < 0:
        return float(max([1, *map(abs, diagonal.tolist())]))
    sizes: Array = np.square(rows.panel / np.where(norms > 0, norms, 1)[:, None]) @ np.abs(diagonal[rows.rest])
    sizes[rows.rows] += diagonal[rows.columns]
    return sizes + _SQUARED_ROUNDING
