"""Degrees of freedom that make a default CR1 covariance hold its level where few clusters carry a function.

CR1 is then too small and too unsteady, and CR2 with its df allows for both. The standard errors stay CR1's, and each
function gets the df at which its 95% interval is as wide as CR2's.

Two ways are corrected one by one. Each way's variance is about as large as the whole, so by Satterthwaite's rule their
1 / df add up.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special

from betahat.arrays import Array, row_norms
from betahat.inference.covariance import Covariance, StructuredDfRule
from betahat.inference.df import hotelling
from betahat.inference.sandwich.clusters import FEW_CLUSTERS
from betahat.inference.sandwich.scores import Scores, slices
from betahat.inference.sandwich.sums import meat_of
from betahat.linalg.bordered import Bordered, Operator

ENOUGH_DF = 20
"""A function to which CR2 gives so many df keeps CR1's own, whose test then rejects at most about 6.5% of the time."""
_EVENLY_SPREAD = 30
"""CR2 is not worked out for many clusters if each coefficient's variance is spread over effectively so many."""
_MATCHED_AT = 0.975
_LEAST_DF = 0.2
"""Its 95% interval is a million standard errors wide."""


@dataclass(frozen=True)
class Way:
    """One way of clustering: its part in CR1, and its CR2 where that was worked out."""

    plain: Covariance
    adjusted: Covariance | None
    inverse_jacobian: Array | None
    """CR2 is that of the scores alone, so a bread of the model's own goes into the loadings."""

    def _for_adjusted(self, loadings: Operator) -> Operator:
        return loadings if self.inverse_jacobian is None else loadings @ self.inverse_jacobian

    def df(self, loadings: Operator) -> Array:
        """CR2's df of each function, or CR1's where it has none."""
        df = np.full(len(loadings), self.adjusted.dfs(self._for_adjusted(loadings)) if self.adjusted else np.nan)
        return np.where(np.isnan(df), self.plain.df, df)

    def added(self, loadings: Operator, norms: Array) -> Array:
        """What CR2 adds to the variance of each function, for loadings scaled to the length 1."""
        if self.adjusted is None:
            return np.zeros(len(loadings))
        larger, plain = self.adjusted.se(self._for_adjusted(loadings)) / norms, self.plain.se(loadings) / norms
        return np.nan_to_num(larger * larger - plain * plain)

    def joint(self, directions: Array) -> tuple[Array, float]:
        """What CR2 adds to the covariance of several functions, and the Wishart df of its HTZ test."""
        if self.adjusted is not None and self.adjusted.df_rule is not None:
            mapped = np.asarray(self._for_adjusted(directions))
            added = self.adjusted.matrix(mapped) - self.plain.matrix(directions)
            if not np.isnan(added).any():
                return added, self.adjusted.df_rule.joint(mapped)[1] + len(directions) - 1
        return np.zeros((len(directions),) * 2), self.plain.df


@dataclass(frozen=True)
class MatchedDf(StructuredDfRule):
    """The rule for the covariance `whole`. Its covariances have the scale 1, so that their squares are safe."""

    whole: Covariance
    ways: Sequence[Way]
    bread_df: float

    @property
    def needs_rows(self) -> bool:
        """Whether some way's CR2 does."""
        return any(way.adjusted and isinstance(way.adjusted.df_rule, StructuredDfRule) for way in self.ways)

    def _combined(self, dfs: Iterable[Any]) -> Any:
        return 1 / (sum(1 / df for df in dfs) + 1 / self.bread_df)

    def unwidened(self, loadings: Operator) -> Array:
        """The df of each function's CR2 variance."""
        return np.asarray(np.maximum(self._combined(way.df(loadings) for way in self.ways), 1))

    def of_loadings(self, loadings: Operator) -> Array:
        """The df of each row."""
        df, norms = self.unwidened(loadings), row_norms(loadings)
        with np.errstate(invalid="ignore", divide="ignore"):
            added = sum(way.added(loadings, norms) for way in self.ways)
            widening = np.sqrt(np.fmax(1 + added / (self.whole.se(loadings) / norms) ** 2, 1))
        is_enough = df >= ENOUGH_DF
        wider = np.flatnonzero((widening > 1) & ~is_enough)
        critical = special.stdtrit(df[wider], _MATCHED_AT) * widening[wider]
        df[wider] = special.stdtridf(_MATCHED_AT, np.minimum(critical, special.stdtrit(_LEAST_DF, _MATCHED_AT)))
        return np.where(is_enough, self.whole.df, np.minimum(df, self.whole.df))

    def joint(self, directions: Array) -> tuple[float, float]:
        """Hotelling's test, with the statistic divided by the mean factor by which CR2 is larger."""
        if (self.unwidened(directions) >= ENOUGH_DF).all():
            return 1.0, self.whole.df
        (added, dfs), count = zip(*(way.joint(directions) for way in self.ways), strict=True), len(directions)
        widening = max(1 + np.trace(np.linalg.solve(self.whole.matrix(directions), sum(added))) / count, 1)
        # The sum of two ways has the rank of the better one, so it loses no df to the number of functions.
        scale, df = hotelling(self._combined(dfs) + (len(dfs) - 1) * (count - 1), count)
        return scale / widening, df


def _is_uneven(scores: Scores, sums: Any, coefficients: Operator) -> bool:
    """Whether few clusters hold most of some coefficient's variance. A large factor's levels are not looked at."""
    root, loadings = Bordered.of(scores.root), Bordered.of(coefficients)
    if scores.is_sparse:
        functions = root.panel @ np.delete(loadings.take_columns(root.rest), loadings.rows, axis=0).T
    else:
        bread = scores.outer if scores.inverse_jacobian is None else scores.outer @ scores.inverse_jacobian.T
        functions = (coefficients @ bread.T).T
    functions = functions / np.maximum(np.abs(functions).max(axis=0, initial=0), np.finfo(float).tiny)
    for part in slices(functions.shape[1], sums.shape[0]):
        squares = np.square(sums @ functions[:, part])
        if (np.square(squares.sum(axis=0)) < _EVENLY_SPREAD * np.vecdot(squares.T, squares.T)).any():
            return True
    return False


def with_matched_df(
    covariance: Covariance,
    scores: Scores,
    sums: list[Any],
    factor: float,
    adjust: Callable[[int], Covariance | None],
    coefficients: Operator,
) -> Covariance:
    """CR1 with these df. It stays as it is if no coefficient's df would change.

    `sums` are each way's clusters' scores, `factor` is CR1's, and `adjust` gives a way's CR2 where that is affordable.
    """
    counts = [own.shape[0] for own in sums]
    adjusted = [
        adjust(way) if own.shape[0] <= FEW_CLUSTERS or _is_uneven(scores, own, coefficients) else None
        for way, own in enumerate(sums)
    ]
    if not any(adjusted) and (len(sums) == 1 or min(counts) > FEW_CLUSTERS):
        return covariance
    ways = [
        Way(
            Covariance(1.0, count - 1.0, meat=meat_of(scores, [(own, factor)]), clusters=count),
            better and replace(better, scale=1.0),
            scores.inverse_jacobian,
        )
        for own, count, better in zip(sums, counts, adjusted, strict=True)
    ]
    rule = MatchedDf(replace(covariance, scale=1.0), ways, scores.bread_df)
    if (rule.unwidened(coefficients) >= ENOUGH_DF).all():
        return covariance
    return replace(covariance, label=f"{covariance.label}, df matched to CR2", df_rule=rule)
