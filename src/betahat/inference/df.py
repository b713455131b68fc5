"""Rules for degrees of freedom that several covariances share."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from betahat.arrays import EPS, Array, row_norms
from betahat.errors import DataError, warn
from betahat.inference.covariance import DfRule, StructuredDfRule, dfs_by, unit_rows
from betahat.linalg.bordered import Bordered, Operator

_INVOLVED = 1e-9
"""A coefficient with a smaller share in a function than this is there only through rounding."""
_PARALLEL = 1e-14
"""Two directions whose cosine is this near to 1 are the same."""
_ROWS_ARE_GONE = (
    "The degrees of freedom need the fit's rows, which have changed or are gone, so the smallest of those of the "
    "coefficients involved are used. Fit again for the exact ones."
)


def hotelling(df: float, count: int) -> tuple[float, float]:
    """The scale and df of the F test of `count` functions whose covariance estimate is Wishart on `df` df."""
    left = df - count + 1
    return (left / df, left) if left > 0 else (math.nan, math.nan)


@dataclass(frozen=True)
class Wishart:
    """A covariance estimate that is the mean of `df` independent outer products, so that tests are Hotelling's T²."""

    df: float

    def of(self, directions: Array) -> Array:
        """The same df for every function."""
        return np.full(len(directions), float(self.df))

    def joint(self, directions: Array) -> tuple[float, float]:
        """The scale and df of Hotelling's test."""
        return hotelling(self.df, len(directions))


@dataclass(frozen=True)
class CoefficientDf(StructuredDfRule):
    """Each coefficient's df, kept beside a rule that needs the rows of the data.

    Without that rule, as in a saved fit, a function gets the smallest df of the coefficients that it involves.
    """

    root: Operator
    """The coefficients' loadings."""
    dfs: Array
    exact: DfRule | None = None

    @staticmethod
    def by(rule: DfRule, root: Operator) -> CoefficientDf:
        """The df that `rule` gives the coefficients whose loadings are `root`."""
        return CoefficientDf(root, dfs_by(rule, root), rule)

    def of_loadings(self, loadings: Operator) -> Array:
        """The df of each row: by the exact rule while it can be had, and else the smallest involved."""
        if loadings is self.root:
            return self.dfs
        if self.exact is not None:
            try:
                return dfs_by(self.exact, loadings)
            except DataError:
                warn(_ROWS_ARE_GONE)
        return self._smallest(Bordered.of(loadings))

    def joint(self, directions: Array) -> tuple[float, float]:
        """The exact rule's scale and df, or else Hotelling's on the smallest df involved."""
        if self.exact is not None:
            try:
                return self.exact.joint(directions)
            except DataError:
                warn(_ROWS_ARE_GONE)
        return hotelling(float(self._smallest(Bordered.of(directions)).min()), len(directions))

    def for_rows(self, count: float) -> DfRule:
        """The same with its exact rule prepared for `count` predictions."""
        if not isinstance(self.exact, StructuredDfRule):
            return self
        try:
            return replace(self, exact=self.exact.for_rows(count))
        except DataError:
            warn(_ROWS_ARE_GONE)
            return replace(self, exact=None)

    @cached_property
    def _others(self) -> tuple[Array, Array, Array]:
        """The coefficients outside a large factor: their places, unit loadings, and the inverse of those."""
        root = Bordered.of(self.root)
        norms = row_norms(root.panel)
        norms[root.rows] = 0
        places = np.flatnonzero(norms > 0)
        unit = unit_rows(root.panel[places], norms[places])
        return places, unit, np.linalg.pinv(unit)

    def _smallest(self, loadings: Bordered) -> Array:
        """Write each function as a combination of the coefficients, a large factor's levels first."""
        root, norms = Bordered.of(self.root), loadings.row_norms()
        dfs = np.where(np.isnan(self.dfs), np.inf, self.dfs)
        level, size = np.full(root.shape[1], -1), np.ones(root.shape[1])
        level[root.columns], size[root.columns] = root.rows, root.values
        left = loadings.take_columns(root.rest).copy()

        columns = loadings.rest[of_levels := level[loadings.rest] >= 0]
        entries = loadings.panel[:, of_levels]
        left -= entries / size[columns] @ root.panel[level[columns]]
        involved = np.abs(entries) > _INVOLVED * norms[:, None]
        smallest: Array = np.where(involved, dfs[level[columns]], np.inf).min(axis=1, initial=np.inf)

        own = (level[loadings.columns] >= 0) & (loadings.values != 0)
        rows, columns = loadings.rows[own], loadings.columns[own]
        left[rows] -= (loadings.values[own] / size[columns])[:, None] * root.panel[level[columns]]
        smallest[rows] = np.minimum(smallest[rows], dfs[level[columns]])

        places, unit, inverse = self._others
        tolerance = max(_INVOLVED, 100 * EPS * np.abs(inverse).max(initial=0))
        involved = np.abs(left @ inverse) > tolerance * norms[:, None]
        # Restrictions let a function be written in many ways. One that is a single coefficient is just that.
        same = np.abs(left @ unit.T) >= (1 - _PARALLEL) * norms[:, None]
        involved = np.where(same.any(axis=1, keepdims=True) & np.isinf(smallest)[:, None], same, involved)
        smallest = np.minimum(smallest, np.where(involved, dfs[places], np.inf).min(axis=1, initial=np.inf))
        return np.asarray(np.where(np.isinf(smallest), dfs.min(initial=np.inf), smallest))
