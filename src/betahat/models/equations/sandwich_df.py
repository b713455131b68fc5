"""Degrees of freedom for the sandwich covariance of estimating equations, which have no leverages to take them from."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from betahat.arrays import Array
from betahat.inference.df import hotelling


@dataclass(frozen=True)
class SandwichDf:
    """Satterthwaite's approximation, with the sandwich's own variance estimated from the rows (Pan and Wall, 2002).

    The sandwich is a sum over the rows. Where a few of them dominate it, it is as unsteady as a variance on few df.
    """

    influence: Array
    """Each row's part in the estimate's error, k x n. The sandwich is its Gram matrix."""

    def _wishart_df(self, directions: Array) -> float:
        """Those of the Wishart matrix that varies as much as the sandwich does along uncorrelated `directions`."""
        parts, (q, count) = directions @ self.influence, (len(directions), self.influence.shape[1])
        squares = np.square(parts)
        with np.errstate(invalid="ignore"):
            lengths = (squares / squares.sum(axis=1, keepdims=True)).sum(axis=0)
        return float(q * (q + 1) / np.fmax(lengths @ lengths - q / count, q * (q + 1) / (count - 1)))

    def of(self, directions: Array) -> Array:
        """The df of each function: at most n - 1."""
        return np.array([self._wishart_df(direction[None]) for direction in directions])

    def joint(self, directions: Array) -> tuple[float, float]:
        """The scale and df of Hotelling's test."""
        return hotelling(self._wishart_df(directions), len(directions))
