"""Array types, and the pandas objects that results are handed out in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import pandas as pd

Array = NDArray[Any]
EPS = 2.0**-52
"""The machine epsilon of float64."""
MAX_COLUMNS = 12_000
"""The most columns that a dense square matrix may have. Such a matrix takes 1.2 GB."""
_SAFE_NORMS = (1e-140, 1e140)
"""Between these lengths, the squares that matter to a sum of squares neither underflow nor overflow."""


def all_between(vector: Array, low: float, high: float) -> bool:
    """Whether every value lies strictly between `low` and `high`. A NaN does not."""
    return not vector.size or bool(low < vector.min() and vector.max() < high)


class HasRowNorms(Protocol):
    def row_norms(self) -> Array: ...


def row_norms(matrix: Array | HasRowNorms) -> Array:
    """The Euclidean length of each row, safe where the squares would overflow or vanish."""
    if not isinstance(matrix, np.ndarray):
        return matrix.row_norms()
    norms: Array = np.sqrt(np.einsum("ij,ij->i", matrix, matrix))
    if not all_between(norms, *_SAFE_NORMS):
        unsafe = ~((norms > _SAFE_NORMS[0]) & (norms < _SAFE_NORMS[1]))
        norms[unsafe] = np.hypot.reduce(matrix[unsafe], axis=1, initial=0.0)
    return norms


def places_in(codes: Any, size: int) -> Array:
    """The inverse of an index: for each of `range(size)`, a position at which `codes` holds it, or -1."""
    places = np.full(size, -1)
    places[codes] = np.arange(len(codes))
    return places


def unit_vectors(places: Array, size: int) -> Array:
    """The rows of the identity matrix of order `size` that `places` selects."""
    rows = np.zeros((len(places), size))
    rows[np.arange(len(places)), places] = 1
    return rows


def unrelated_weights(count: int) -> Array:
    """Fixed numbers in (1, 2) that no data are likely to cancel, for testing many vectors through one combination."""
    return np.asarray(1 + np.sqrt(np.arange(2, count + 2) * np.pi) % 1)


def label_index(labels: Sequence[str], name: str | None = None) -> pd.Index[str]:
    """A pandas index of text labels. A fit's results share theirs, and pandas is slow to build one, so it is cached."""
    index: pd.Index[str] = _cached_index(tuple(labels), name).view()
    return index


@lru_cache(maxsize=64)
def _cached_index(labels: tuple[str, ...], name: str | None) -> Any:
    import pandas as pd

    return pd.Index(list(labels), name=name, dtype="str")


def series(values: Array, index: Any, name: str | None = None, copy: bool = True) -> pd.Series[float]:
    """A pandas Series. By default it has its own copy of `values`, so that editing it leaves the fit alone."""
    import pandas as pd

    return pd.Series(values, index, name=name, copy=copy)


def table(columns: Mapping[str, Any], index: Any) -> pd.DataFrame:
    """A DataFrame with its own copy of `columns`, which are NumPy or pandas arrays."""
    import pandas as pd

    return pd.DataFrame(dict(columns), index)
