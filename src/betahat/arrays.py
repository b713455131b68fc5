"""Array types, and the pandas objects that results are handed out in."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import pandas as pd

Array = NDArray[Any]
EPS = 2.0**-52


def row_norms(matrix: Array) -> Array:
    """The Euclidean length of each row, safe where the squares would overflow or vanish."""
    norms: Array = np.sqrt(np.einsum("ij,ij->i", matrix, matrix))
    if norms.size and not 1e-140 < norms.min() <= norms.max() < 1e140:
        unsafe = ~((norms > 1e-140) & (norms < 1e140))
        norms[unsafe] = np.hypot.reduce(matrix[unsafe], axis=1, initial=0.0)
    return norms


def label_index(labels: tuple[str, ...], name: str | None = None) -> pd.Index[str]:
    """An index of text labels. Building one costs as much as a small fit, so they are remembered."""
    return _remembered_index(labels, name).view()


@lru_cache(maxsize=64)
def _remembered_index(labels: tuple[str, ...], name: str | None) -> Any:
    import pandas as pd

    return pd.Index(labels, name=name, dtype="str")


def series(values: Array, index: Any, name: str | None = None, copy: bool = True) -> pd.Series[float]:
    """By default with its own copy of `values`, so that editing it leaves the fit alone."""
    import pandas as pd

    return pd.Series(values, index=index, name=name, copy=copy)


def table(columns: Mapping[str, Array], index: Any) -> pd.DataFrame:
    """A DataFrame of numeric and boolean columns, built several times faster than by the constructor."""
    from pandas.api.internals import create_dataframe_from_blocks

    arrays = list(columns.values())
    places: dict[Any, list[int]] = {}
    for place, array in enumerate(arrays):
        places.setdefault(array.dtype, []).append(place)
    blocks = [(np.array([arrays[place] for place in alike]), np.array(alike)) for alike in places.values()]
    frame: pd.DataFrame = create_dataframe_from_blocks(blocks, index, label_index(tuple(columns)))
    return frame
