"""The covariance of the estimates, with the rule that gives its tests their degrees of freedom.

Everything here is in the coordinates u of `Estimates`, where coefficients are coef + root u and the model's own
covariance of u is a multiple of the identity. The function c'β has the *loadings* a = c' root.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from betahat.arrays import Array, row_norms
from betahat.inference.distributions import Test
from betahat.linalg.bordered import Operator, Symmetric, to_dense
from betahat.linalg.panels import form_sizes, unit_forms

_NO_INFORMATION = 1e-13
"""A variance this small, against the terms that were summed to get it, is rounding error."""
_DEPENDENCE = 1e-7
"""The share of a function in the `unknown` directions that rounding can explain."""
PROBES = 3
"""So many random vectors stand for a subspace: only a function orthogonal to it is orthogonal to them all."""

Adjust = Callable[[Array, Any, int, float], tuple[Array, Any]]
"""From t statistics, their df, the number of sides and α: their p-values as a family, and the critical value."""


class DfRule(Protocol):
    """Degrees of freedom that depend on what is tested, such as Satterthwaite's or Kenward and Roger's."""

    def of(self, directions: Array) -> Array:
        """The degrees of freedom of the t statistic of each row of `directions`: loadings of length 1, or 0."""

    def joint(self, directions: Array) -> tuple[float, float]:
        """The scale λ and the df ν for which λ W / q is about F(q, ν), for the Wald statistic W of q ≥ 2 functions.

        The q rows of `directions` are orthonormal loadings, and their estimates are uncorrelated under the
        covariance. Either number is NaN where the data allow no such test.
        """


class StructuredDfRule(ABC):
    """A `DfRule` that takes loadings as they come: of any length, and with a large factor's block structure."""

    @property
    def needs_rows(self) -> bool:
        """Whether it holds or reads something of single rows or clusters, which no saved file may."""
        return True

    @abstractmethod
    def of_loadings(self, loadings: Operator) -> Array:
        """The degrees of freedom of each row."""

    @abstractmethod
    def joint(self, directions: Array) -> tuple[float, float]:
        """As `DfRule.joint`."""

    def of(self, directions: Array) -> Array:
        """As `DfRule.of`."""
        return self.of_loadings(directions)

    def for_rows(self, count: float) -> DfRule:
        """The rule for predicting `count` rows, block by block, within a pass over them."""
        return self


def dfs_by(rule: DfRule, loadings: Operator) -> Array:
    """The degrees of freedom that `rule` gives each row of `loadings`."""
    if isinstance(rule, StructuredDfRule):
        return rule.of_loadings(loadings)
    return rule.of(unit_rows(to_dense(loadings), row_norms(loadings)))


class ChosenBySearch(Protocol):
    """How a model was selected, as `inference.truncated` needs to know it."""

    @property
    def sigma(self) -> float:
        """An estimate of the errors' standard deviation that the search has not biased."""

    @property
    def df(self) -> int:
        """Its degrees of freedom."""

    def moves(self, directions: Array, nulls: Array) -> Array:
        """For each unit row of `directions`, the intervals of moves along it after which the same model is chosen."""


class Pivot(Protocol):
    """What a model's p-values and limits come from, where Wald's statistic of its estimates does not hold its level."""

    def columns(
        self,
        columns: dict[str, Array],
        loadings: Operator,
        covariance: Covariance,
        nulls: Any,
        level: float,
        alternative: str,
        adjust: Adjust | None,
    ) -> dict[str, Array]:
        """The estimate table `columns`, of functions with these `loadings`, with its own p-values and limits."""

    def test(self, directions: Array, distances: Array, covariance: Covariance) -> Test | None:
        """Its test of the hypothesis that `Covariance.wald` takes, or None where Wald's stands."""


class Wald(NamedTuple):
    """A Wald statistic W on q functions, where `scale` W / q is referred to F(q, `df`)."""

    statistic: float
    scale: float
    df: float


@dataclass(frozen=True)
class Covariance:
    """A function whose loadings are the row a has the variance scale² a meat a'."""

    scale: float
    df: float
    """The degrees of freedom of every test where there is no `df_rule`; infinite for z and χ² tests."""
    label: str = "classical"
    meat: Symmetric | None = None
    """None for the identity. A model may adjust its own covariance here, as Kenward and Roger's method does."""
    unknown: Array | None = None
    """Columns that span the directions whose variance the data do not tell, or random combinations of such columns.

    A function whose loadings are not orthogonal to them has the standard error NaN.
    """
    df_rule: DfRule | None = None
    noise: float = 0.0
    """The rounding error of a function with unit loadings. It matters where `scale` is 0."""
    is_sandwich: bool = False
    """Whether it is estimated from the scores and distrusts the model's variances, so that no likelihood applies."""
    clusters: int = 0
    """The number of clusters, where it is clustered."""
    selection: ChosenBySearch | None = None
    """Where the model's terms were chosen on these data: the search, on which p-values and limits are conditional."""
    pivot: Pivot | None = None

    @property
    def is_spherical(self) -> bool:
        """Whether a standard error is just `scale` times the length of the loadings."""
        return self.meat is None and self.unknown is None

    @property
    def is_classical(self) -> bool:
        """Whether a test needs only a sum of squares and `df`, and not the directions of its hypothesis."""
        return self.is_spherical and self.df_rule is None and not self.is_sandwich and self.selection is None

    @property
    def selection_facts(self) -> list[str]:
        """The line for a table whose tests allow for a search."""
        return [] if self.selection is None else ["P-values and limits are conditional on the search"]

    def se(self, loadings: Operator, norms: Array | None = None) -> Array:
        """The standard error of each row of `loadings`, whose lengths are `norms`."""
        norms = row_norms(loadings) if norms is None else norms
        if self.is_spherical:
            return self.scale * norms
        share = np.ones(len(norms)) if self.meat is None else unit_forms(loadings, norms, self.meat)
        share[self._undefined(loadings, norms, share) & (norms > 0)] = np.nan
        se: Array = self.scale * norms * np.sqrt(share)
        return se

    def _undefined(self, loadings: Operator, norms: Array, share: Array) -> Array:
        undefined = self.is_unknown(loadings, norms)
        if self.meat is not None:
            undefined |= share <= _NO_INFORMATION * form_sizes(loadings, norms, self.meat)
        return undefined

    def is_unknown(self, loadings: Operator, norms: Array) -> Array:
        """Which functions depend on a direction in `unknown`."""
        if self.unknown is None:
            return np.zeros(len(norms), bool)
        return np.asarray(row_norms(loadings @ self._probes) > _DEPENDENCE * norms)

    @cached_property
    def _probes(self) -> Array:
        assert self.unknown is not None
        return probes_of(self.unknown)

    def matrix(self, loadings: Operator) -> Array:
        """The covariance matrix of the functions with these loadings."""
        scaled = self.scale * to_dense(loadings)
        with np.errstate(over="ignore"):
            if self.is_spherical:
                return np.asarray(np.dot(scaled, scaled.T))
            product: Array = (scaled if self.meat is None else scaled @ self.meat) @ scaled.T
        undefined = np.isnan(self.se(loadings))
        product[undefined] = product[:, undefined] = np.nan
        return np.asarray((product + product.T) / 2)

    def dfs(self, loadings: Operator) -> float | Array:
        """The degrees of freedom of each row of `loadings`, as one number where all have the same."""
        if self.df_rule is None:
            return self.df
        return np.where(row_norms(loadings) > 0, dfs_by(self.df_rule, loadings), self.df)

    def for_rows(self, count: float) -> Covariance:
        """This covariance, prepared to give the degrees of freedom of `count` predictions."""
        rule = self.df_rule
        return replace(self, df_rule=rule.for_rows(count)) if isinstance(rule, StructuredDfRule) else self

    def wald(self, directions: Array, distances: Array) -> tuple[float, float]:
        """The scaled Wald statistic of `distances` along the orthonormal columns of `directions`, and its df.

        It is NaN where the covariance is singular along them. A classical covariance ignores `directions`.
        """
        statistic, scale, df = self.wald_parts(directions, distances)
        return scale * statistic, df

    def wald_parts(self, directions: Array, distances: Array) -> Wald:
        """As `wald`, with the statistic and its scale apart."""
        if not len(distances):
            return Wald(math.nan, 1.0, self.df)
        if self.scale == 0:
            return Wald(math.inf if row_norms(distances[None])[0] > self.noise else math.nan, 1.0, self.df)
        standard = distances / self.scale
        if self.unknown is not None and self.is_unknown(directions.T, np.ones(len(distances))).any():
            return Wald(math.nan, 1.0, self.df)
        if self.meat is None:
            return Wald(float(standard @ standard), *self._joint(directions.T))
        if not np.isfinite(along := directions.T @ self.meat @ directions).all():
            return Wald(math.nan, 1.0, self.df)
        shares, axes = np.linalg.eigh(along)
        unit = (directions @ axes).T
        if self._undefined(unit, np.ones(len(unit)), shares).any():
            return Wald(math.nan, 1.0, self.df)
        return Wald(float(np.square(axes.T @ standard) @ (1 / shares)), *self._joint(unit))

    def _joint(self, directions: Array) -> tuple[float, float]:
        if self.df_rule is None:
            return 1.0, self.df
        if len(directions) == 1:
            return 1.0, float(self.df_rule.of(directions)[0])
        return self.df_rule.joint(directions)


def fai_cornelius_df(dfs: Array) -> float:
    """The df of the F distribution that has the mean of the average of squared t's with these degrees of freedom.

    This is Fai and Cornelius's (1996) rule for a joint test. It depends on how the hypothesis is split into t's.
    """
    if len(dfs) == 1 or dfs.min() <= 2:
        return float(dfs.min())
    mean = float(np.sum(1 / (1 - 2 / dfs)))
    return 2 * mean / (mean - len(dfs)) if mean > len(dfs) else math.inf


def probes_of(columns: Symmetric) -> Array:
    """`PROBES` random combinations of `columns`, the same ones on every call; or the columns, if there are no more."""
    if columns.shape[1] <= PROBES:
        return to_dense(columns)
    return np.asarray(columns @ np.random.default_rng(0).standard_normal((columns.shape[1], PROBES)))


def joined_unknowns(parts: Iterable[Symmetric | None]) -> Array | None:
    """A value of `Covariance.unknown` that holds the directions of all these."""
    probes = [probes_of(part) for part in parts if part is not None]
    return probes_of(np.hstack(probes)) if probes else None


def unit_rows(matrix: Array, norms: Array) -> Array:
    """The rows of `matrix` divided by their `norms`. A row of zeros stays."""
    unit: Array = matrix / np.where(norms > 0, norms, 1)[:, None]
    return unit
