"""Array types, and the pandas objects that results are handed out in."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import pandas as pd

Array = NDArray[Any]
EPS = 2.0**-52
MAX_COLUMNS = 12_000
"""Of a dense square matrix."""


def all_between(vector: Array, low: float, high: float) -> bool:
    """Strictly, and False for NaN. On a few values, Python is quicker than two calls to NumPy."""
    if len(vector) <= 16:
        for value in vector.tolist():  # noqa: SIM110 (a generator takes twice as long)
            if not low < value < high:
                return False
        return True
    return bool(low < vector.min() and vector.max() < high)


def row_norms(matrix: Array) -> Array:
    """The Euclidean length of each row, safe where the squares would overflow or vanish."""
    if not isinstance(matrix, np.ndarray):
        return matrix.row_norms()
    if matrix.size <= 128:
        return np.asarray(np.hypot.reduce(matrix, axis=1, initial=0.0))
    norms: Array = np.sqrt(np.einsum("ij,ij->i", matrix, matrix))
    if not all_between(norms, 1e-140, 1e140):
        unsafe = ~((norms > 1e-140) & (norms < 1e140))
        norms[unsafe] = np.hypot.reduce(matrix[unsafe], axis=1, initial=0.0)
    return norms


def places_in(codes: Any, size: int) -> Array:
    """For each of `range(size)`: a place where it stands in `codes`, or -1."""
    places = np.full(size, -1)
    places[codes] = np.arange(len(codes))
    return places


def unit_vectors(places: Array, size: int) -> Array:
    """These rows of the identity matrix."""
    rows = np.zeros((len(places), size))
    rows[np.arange(len(places)), places] = 1
    return rows


def unrelated_weights(count: int) -> Array:
    """Fixed numbers in (1, 2) that no data are likely to cancel, for testing many vectors through one combination."""
    return np.asarray(1 + np.sqrt(np.arange(2, count + 2) * np.pi) % 1)


def label_index(labels: tuple[str, ...], name: str | None = None) -> pd.Index[str]:
    """An index of text labels. Building one costs as much as a small fit, so they are remembered."""
    index: pd.Index[str] = _remembered_index(labels, name).view()
    return index


@lru_cache(maxsize=64)
def _remembered_index(labels: tuple[str, ...], name: str | None) -> Any:
    import pandas as pd

    return pd.Index(labels, name=name, dtype="str")


def series(values: Array, index: Any, name: str | None = None, copy: bool = True) -> pd.Series[float]:
    """By default with its own copy of `values`, so that editing it leaves the fit alone."""
    kind, manager = _series_types()
    # The constructor's checks would be a sixth of a small fit.
    made: Any = kind._from_mgr(manager.from_array(values.copy() if copy else values, index), [index])
    object.__setattr__(made, "_name", name)
    return cast("pd.Series[float]", made)


@cache
def _series_types() -> tuple[Any, Any]:
    import pandas as pd

    example: Any = pd.Series([0.0])
    return type(example), type(example._mgr)


def table(columns: Mapping[str, Any], index: Any) -> pd.DataFrame:
    """A DataFrame of arrays, NumPy's or pandas' own, built several times faster than by the constructor."""
    from pandas.api.internals import create_dataframe_from_blocks

    arrays = list(columns.values())
    kinds = tuple([array.dtype.num if isinstance(array, np.ndarray) else name for name, array in columns.items()])
    placements, names = _table_layout(tuple(columns), kinds)
    blocks = [
        (
            np.array([arrays[j] for j in alike]) if isinstance(first := arrays[alike[0]], np.ndarray) else first.copy(),
            at,
        )
        for alike, at in placements
    ]
    frame: pd.DataFrame = create_dataframe_from_blocks(blocks, index, names.view())
    return frame


@lru_cache(maxsize=64)
def _table_layout(names: tuple[str, ...], kinds: tuple[Any, ...]) -> tuple[list[tuple[list[int], Array]], Any]:
    """The columns of each kind, as a list and as an array, and the index of their names."""
    alike = [[place for place, other in enumerate(kinds) if other == kind] for kind in dict.fromkeys(kinds)]
    return [(places, np.array(places)) for places in alike], _remembered_index(names, None)
