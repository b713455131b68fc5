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
    """Fit a linear model by least squares, from a formula and its data or from arrays `y` and `X`.

    Effects after a bar, as in "y ~ x | firm + year", are absorbed: they may have millions of levels.
    `weights` are inverse variances and `freq` counts repeated rows; each is a column name or an array.
    `sampling_weights` are a survey's: they give the same coefficients as `weights`, with a design-based covariance.
    `restrict` holds equalities or inequalities, such as "x1 + x2 = 1, x3 >= 0".
    With `by`, or with several responses, the result is a collection of fits.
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
