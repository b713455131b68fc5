"""Adjust p-values and intervals for a family of comparisons."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from betahat.arrays import Array, row_norms
from betahat.errors import BetahatError, check_choice
from betahat.inference.covariance import Adjust, Covariance, unit_rows
from betahat.inference.distributions import f_critical, f_tail, t_critical, t_tail
from betahat.inference.multiplicity.maxima import largest_t, studentised_range

GENERAL_METHODS = ("bonferroni", "holm", "scheffe", "fdr", "sidak", "dunnett")
_NAMES = {"scheffe": "Scheffé", "sidak": "Šidák", "fdr": "Benjamini and Hochberg"}
_DEPENDENT = 1e-9
"""Comparisons of unit length with a singular value below this are linearly dependent."""
_LEAST_TAIL = 1e-280
"""A smaller p-value has no finite t statistic in floating point."""


@dataclass(frozen=True)
class Adjustment:
    """How a family of comparisons is judged together. Those that are not estimable do not count."""

    method: str

    @staticmethod
    def of(method: str | None, pairwise: bool = False) -> Adjustment | None:
        """The one that the option `adjust=` names; None for none."""
        if method is None or method == "none":
            return None
        if method == "tukey" and not pairwise:
            raise BetahatError('Tukey\'s adjustment is for all pairs of means. Use .pairs(), or adjust="scheffe".')
        check_choice("adjust", method, (*GENERAL_METHODS, *(["tukey"] if pairwise else []), None))
        return Adjustment(method)

    def facts(self, count: int | None = None, within: str = "") -> list[str]:
        """The line of a table's caption that names the adjustment, for families of `count` tests."""
        name = _NAMES.get(self.method, self.method.capitalize())
        size = "" if count is None else f" for {count:,} test{'s' * (count != 1)}"
        remarks = {"holm": "; intervals by Bonferroni's", "fdr": " (false discovery rate); intervals by Bonferroni's"}
        return [f"{name}'s adjustment{size}{within}{remarks.get(self.method, '')}"]


def adjusted_p_values(p_values: Array, df: Any, alternative: str, level: float, adjust: Adjust) -> tuple[Array, Array]:
    """Adjust p-values of any origin as the t statistics that have them. Also gives each test's own α."""
    sides = 2 if alternative == "two-sided" else 1
    equivalent = -special.stdtrit(df, np.clip(p_values / sides, _LEAST_TAIL, 1 - 1e-16))
    found, critical = adjust(equivalent, df, sides, 1 - level)
    return found, np.broadcast_to(sides * special.stdtr(df, -critical), len(found))


def adjusted(
    family: Adjustment,
    extremity: Array,
    df: Any,
    sides: int,
    alpha: float,
    loadings: Array | Callable[[Array], Array],
    covariance: Covariance,
) -> tuple[Array, Any]:
    """Adjusted p-values, and the multiple of the standard error that gives simultaneous intervals.

    Holm's and the false discovery rate's methods have no intervals of their own, and get Bonferroni's. `loadings` may
    be a function that gives those of the rows that count, since few methods need them.
    """
    method, counted = family.method, ~np.isnan(extremity)
    if sides == 1 and method in ("tukey", "scheffe"):
        raise BetahatError(f'adjust="{method}" is two-sided. For one side use "dunnett", "holm" or "bonferroni".')
    count = int(counted.sum())
    plain = sides * t_tail(extremity, df)
    if count <= 1:
        return plain, t_critical(alpha / sides, df)
    if method == "sidak":
        with np.errstate(divide="ignore"):
            return -np.expm1(count * np.log1p(-plain)), t_critical(-math.expm1(math.log1p(-alpha) / count) / sides, df)
    counted_loadings = loadings if callable(loadings) else loadings.__getitem__
    if method == "scheffe":
        own = counted_loadings(counted)
        rank = int(np.linalg.matrix_rank(unit_rows(own, row_norms(own)), _DEPENDENT))
        return f_tail(extremity**2 / rank, rank, df), np.sqrt(rank * f_critical(alpha, rank, df))
    if method == "tukey":
        # The number of means that has this many pairs, so that those that are not estimable do not count.
        maximum = studentised_range((1 + math.sqrt(1 + 8 * count)) / 2)
    elif method == "dunnett":
        maximum = largest_t(_correlation(counted_loadings(counted), covariance), sides)
    else:
        return _from_bonferroni(method, plain, count), t_critical(alpha / (sides * count), df)
    p_value = np.clip(maximum.tail(extremity, df), plain, np.minimum(count * plain, 1))
    return p_value, maximum.critical(alpha, df, count)


def _correlation(loadings: Array, covariance: Covariance) -> Array:
    if not covariance.scale:
        return np.eye(len(loadings))
    return covariance.matrix(loadings / covariance.se(loadings)[:, None])


def _from_bonferroni(method: str, plain: Array, count: int) -> Array:
    """Bonferroni's p-values, or Holm's step down or Benjamini and Hochberg's step up from them."""
    p_value = count * plain
    order = np.argsort(plain)[:count]
    if method == "holm":
        p_value[order] = np.maximum.accumulate(plain[order] * np.arange(count, 0, -1))
    elif method == "fdr":
        p_value[order] = np.minimum.accumulate((p_value[order] / np.arange(1, count + 1))[::-1])[::-1]
    return np.asarray(np.minimum(p_value, 1))
