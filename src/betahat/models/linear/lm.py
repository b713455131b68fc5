"""Least squares."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, overload

import numpy as np

from betahat.design.build import build_design, without_redundant_references
from betahat.formula.parts import parse_formula
from betahat.models.base.survey import one_kind_of_weights, with_sampling_weights
from betahat.models.linear.fit import LinearFit
from betahat.models.linear.solver import fit_design

if TYPE_CHECKING:
    from betahat.models.grouped.fits import Fits


@overload
def lm(
    formula: Any,
    data: Any,
    *,
    weights: Any = None,
    sampling_weights: Any = None,
    freq: Any = None,
    restrict: Any = None,
    by: None = None,
    intercept: bool = True,
) -> LinearFit: ...
@overload
def lm(
    formula: Any,
    data: Any,
    *,
    weights: Any = None,
    sampling_weights: Any = None,
    freq: Any = None,
    restrict: Any = None,
    by: Any,
    intercept: bool = True,
) -> Fits: ...
def lm(
    formula: Any,
    data: Any,
    *,
    weights: Any = None,
    sampling_weights: Any = None,
    freq: Any = None,
    restrict: Any = None,
    by: Any = None,
    intercept: bool = True,
) -> LinearFit | Fits:
    """Fit a linear model by least squares.

    The result is a `LinearFit`. With `by`, or with several responses, it is a collection of them, a `Fits`.

    Parameters
    ----------
    formula
        A formula in R's notation, such as `"y ~ x + a * b"`. Effects after a bar, as in `"y ~ x | firm + year"`, are
        absorbed, and may have millions of levels. Or the response itself, as an array.
    data
        A pandas, polars or pyarrow table, a dict of arrays, one or several files, a LazyFrame or a Dask DataFrame.
        Where the response is an array, this is the design matrix X. Incomplete rows are left out and counted.
    weights
        The rows' inverse variances: a column's name or an array.
    sampling_weights
        A survey's weights. They give the same coefficients as `weights`, with a design-based covariance.
    freq
        How many identical rows each row stands for.
    restrict
        Linear equalities or inequalities in the coefficients, such as `"x1 + x2 = 1, x3 >= 0"`.
    by
        A column, an array or a list of them. Each group gets its own fit.
    intercept
        Whether to add a constant column, where the design is given as an array.

    Examples
    --------
    >>> fit = lm("y ~ x", {"x": [1, 2, 3, 4], "y": [3.1, 4.9, 7.2, 8.8]})
    >>> fit.coef.round(2).to_dict()
    {'Intercept': 1.15, 'x': 1.94}
    """
    several, weights = _has_several_responses(formula), one_kind_of_weights(weights, sampling_weights)
    if by is None and not several:
        design = build_design(formula, data, weights=weights, freq=freq, intercept=intercept, parts=["absorbed"])
        fit: LinearFit
        if design.plan.absorbed:
            from betahat.design.absorbed import absorb
            from betahat.models.absorbed.linear import fit_absorbed

            fit = fit_absorbed(without_redundant_references(design, absorb), restrict)
        else:
            fit = fit_design(design, restrict)
        return fit if sampling_weights is None else with_sampling_weights(fit)
    from betahat.models.grouped.many import fit_many

    fits = fit_many(formula, data, weights, freq, restrict, by, intercept, several)
    return fits if sampling_weights is None else fits.changed_by(with_sampling_weights)


def _has_several_responses(formula: Any) -> bool:
    if not isinstance(formula, str):
        return len(formula) > 1 if isinstance(formula, dict) else np.shape(formula)[1:] not in ((), (1,))
    left = parse_formula(formula).left
    return left is not None and left.calls("cbind") and len(left.args) > 1
