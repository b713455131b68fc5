"""Linear functions of the coefficients: the one object behind every estimate, contrast and mean."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from betahat.arrays import Array, all_between, row_norms
from betahat.errors import check_choice, check_probability, warn
from betahat.inference.covariance import Adjust, Covariance
from betahat.inference.distributions import ALTERNATIVES, t_critical, t_tail
from betahat.inference.estimates import Space
from betahat.inference.multiplicity.adjust import Adjustment, adjusted
from betahat.linalg.bordered import Operator, to_dense
from betahat.linalg.matrices import DenseMatrix

Columns = dict[str, Array]
"""The columns of an estimate table."""
_CANCELLED = 1e-14
"""A weight this small, against the terms that were summed to get it, is 0 but for rounding."""


@dataclass(frozen=True)
class LinearFunctions:
    """The rows of `matrix` applied to the coefficients of `space`, plus `constants`."""

    matrix: Array
    space: Space
    covariance: Covariance
    constants: Any = 0.0

    @cached_property
    def estimable(self) -> Array:
        """Whether the data determine each function."""
        if not self.space.null.shape[1]:
            return np.ones(len(self.matrix), bool)
        return self.space.determines(DenseMatrix(self.matrix.T))

    @cached_property
    def values(self) -> Array:
        """The estimates: NaN where a function is not estimable."""
        return np.where(self.estimable, self.matrix @ self.space.coef + self.constants, np.nan)

    @cached_property
    def loadings(self) -> Array:
        """Each function's dependence on the estimation error, as `Covariance` takes it."""
        return self.space.loadings(self.matrix)

    def take(self, rows: Any) -> LinearFunctions:
        """Some of the functions, by positions or a slice."""
        constants = np.broadcast_to(self.constants, len(self.matrix))[rows]
        return LinearFunctions(self.matrix[rows], self.space, self.covariance, constants)

    def combined(self, weights: Any) -> LinearFunctions:
        """Combinations of these functions. One may be estimable although its parts are not."""
        matrix = weights @ self.matrix
        matrix[np.abs(matrix) <= _CANCELLED * (abs(weights) @ np.abs(self.matrix))] = 0
        constants = weights @ np.broadcast_to(self.constants, len(self.matrix))
        return LinearFunctions(matrix, self.space, self.covariance, constants)

    def columns(
        self, level: float = 0.95, alternative: str = "two-sided", nulls: Any = 0.0, family: Adjustment | None = None
    ) -> Columns:
        """The estimate table, with each function tested against its entry of `nulls` and adjusted within `family`."""
        return estimate_columns(
            self.values, self.loadings, self.estimable, self.covariance, level, alternative, nulls, family
        )


def estimate_columns(
    values: Array,
    loadings: Operator,
    estimable: Array,
    covariance: Covariance,
    level: float,
    alternative: str,
    nulls: Any = 0.0,
    family: Adjustment | None = None,
    norms: Array | None = None,
    asked: bool = True,
) -> Columns:
    """The estimate table of functions with these values and loadings, each tested against its entry of `nulls`."""
    norms = row_norms(loadings) if norms is None else norms
    se = standard_errors(covariance, values, loadings, norms, asked)
    adjust = None if family is None else partial(adjusted, family, loadings=to_dense(loadings), covariance=covariance)
    columns = tested_columns(
        values, se, covariance.dfs(loadings), covariance.noise * norms, estimable, level, alternative, nulls, adjust
    )
    return refined_columns(columns, lambda: loadings, covariance, nulls, level, alternative, adjust)


def refined_columns(
    columns: Columns,
    loadings: Callable[[], Operator],
    covariance: Covariance,
    nulls: Any,
    level: float,
    alternative: str,
    adjust: Adjust | None,
) -> Columns:
    """The table from `tested_columns`, with the p-values and limits of the covariance's pivot or selection, if any."""
    if covariance.pivot is not None:
        return covariance.pivot.columns(columns, loadings(), covariance, nulls, level, alternative, adjust)
    if covariance.selection is None:
        return columns
    from betahat.inference.truncated import conditional_columns

    return conditional_columns(columns, to_dense(loadings()), covariance, nulls, level, alternative, adjust)


def tested_columns(
    values: Array,
    se: Array,
    df: Any,
    noise: Array,
    estimable: Array,
    level: float,
    alternative: str,
    nulls: Any = 0.0,
    adjust: Adjust | None = None,
) -> Columns:
    """The estimate table from standard errors. `noise` is each value's rounding error, and 0 for one that is fixed."""
    check_probability("level", level)
    check_choice("alternative", alternative, ALTERNATIVES)
    distances = values - nulls
    if all_between(se, 0, math.inf) and all_between(distances, -math.inf, math.inf):
        statistic = distances / se
    else:
        se = np.where(np.isfinite(values), se, np.nan)
        # Without any error, a distance is either beyond doubt or, within rounding, 0 / 0.
        certain = (noise > 0) & (np.abs(distances) > noise)
        with np.errstate(divide="ignore", invalid="ignore"):
            statistic = np.where((se > 0) | certain, distances / se, np.nan)
    if not (is_whole := estimable.all()):
        # Such a coefficient's value depends on which columns are set to zero, so a test of it would mean nothing.
        statistic = np.where(estimable, statistic, np.nan)
    sides = 2 if alternative == "two-sided" else 1
    extremity = np.abs(statistic) if sides == 2 else statistic if alternative == "greater" else -statistic
    if adjust is None:
        p_value, critical = sides * t_tail(extremity, df), t_critical((1 - level) / sides, df)
    else:
        p_value, critical = adjust(extremity, df, sides, 1 - level)
    margin = critical * (se if is_whole else np.where(estimable, se, np.nan))
    return {
        "estimate": values,
        "se": se,
        "df": np.full(len(se), df, np.float64),
        "statistic": statistic,
        "p_value": p_value,
        "lower": margin - np.inf if alternative == "less" else values - margin,
        "upper": margin + np.inf if alternative == "greater" else values + margin,
        "estimable": estimable,
    }


def standard_errors(
    covariance: Covariance, values: Array, loadings: Operator, norms: Array, asked: bool = True
) -> Array:
    """NaN where the value is not finite, and with a warning where a robust covariance has none.

    A cluster's own level is expected to have none, so it is warned of only where the user `asked` for the functions.
    """
    se = covariance.se(loadings, norms)
    is_expected = covariance.clusters and not asked and covariance.unknown is not None
    warn_of_undefined(
        covariance, values, np.where(covariance.is_unknown(loadings, norms), 0, se) if is_expected else se
    )
    return se if all_between(values, -math.inf, math.inf) else np.where(np.isfinite(values), se, np.nan)


def warn_of_undefined(covariance: Covariance, values: Array, se: Array) -> None:
    """Warn where a sandwich has left a finite value without a standard error."""
    if covariance.is_sandwich and np.count_nonzero(np.isnan(se) & np.isfinite(values)):
        warn(UNDEFINED_VARIANCE)


UNDEFINED_VARIANCE = (
    "Some robust standard errors or tests are NaN: they depend on what one row or cluster alone determines (leverage "
    "1), their estimated variance is not positive, or a test has too many rows for the clusters. Pool rare levels, use "
    "more clusters, or use the classical covariance."
)
