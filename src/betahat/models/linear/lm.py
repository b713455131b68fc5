"""Least squares."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from betahat.arrays import Array
from betahat.design.build import build_design
from betahat.design.design import Design
from betahat.formula.terms import parse_formula
from betahat.inference.estimates import Estimates
from betahat.inference.linear import LeastSquares, hidden_constant
from betahat.inference.restrictions import restrict as restricted
from betahat.linalg.cholesky import is_small
from betahat.linalg.least_squares import Moments, solve
from betahat.linalg.panels import blas_threads_on
from betahat.linalg.rows import Rows
from betahat.models.linear.fit import LinearFit

if TYPE_CHECKING:
    from betahat.models.grouped.fits import Fits


@overload
def lm(
    formula: Any,
    data: Any,
    *,
    weights: Any = None,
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
    freq: Any = None,
    restrict: Any = None,
    by: Any = None,
    intercept: bool = True,
) -> LinearFit | Fits:
    """Fit a linear model by least squares, from a formula and its data or from arrays `y` and `X`.

    `weights` are inverse variances and `freq` counts repeated rows; each is a column name or an array.
    `restrict` holds equalities or inequalities, such as "x1 + x2 = 1, x3 >= 0".
    With `by`, or with several responses, the result is a collection of fits.
    """
    if by is None and not has_several_responses(formula):
        return fit_design(build_design(formula, data, weights=weights, freq=freq, intercept=intercept), restrict)
    from betahat.models.grouped.many import fit_many

    return fit_many(formula, data, weights, freq, restrict, by, intercept)


def has_several_responses(formula: Any) -> bool:
    if not isinstance(formula, str):
        return len(formula) > 1 if isinstance(formula, dict) else np.shape(formula)[1:] not in ((), (1,))
    left = parse_formula(formula).left
    return left is not None and left.calls("cbind") and len(left.args) > 1


def fit_design(design: Design, restrict: Any = None) -> LinearFit:
    with blas_threads_on(design.moments.gram):
        solved, estimates = least_squares(design, design, design.moments, restrict)
    return LinearFit(_estimates=estimates, nobs=solved.nobs, df_resid=solved.df, _design=design, _solved=solved)


def _short_of_digits(design: Design, estimates: Estimates, error: float) -> bool:
    """Whether some coefficient is so small beside the terms that make it up that its own digits suffer.

    On large data that happens by chance to many a coefficient near 0, so there it counts only among powers.
    """
    small, powers = is_small(design.count, len(estimates.names)), design.schema.reader.structure.has_powers
    if not error or not (small or powers):
        return False
    allowed = 1e-12 if small and powers else 1e-10
    return bool(np.count_nonzero(estimates.user.spreads * (error / allowed) > np.abs(estimates.user.coef)))


def least_squares(
    design: Design, rows: Rows, moments: Moments, restrict: Any = None, ones: Array | None = None
) -> tuple[LeastSquares, Estimates]:
    """Solve on `rows`: the design's own, or a transform of them that takes the constant to `ones`."""
    schema = design.schema
    shift, constant = schema.reader.centring.targets[0], schema.layout.constant
    factor = design.factorise(moments.gram, rows=rows)
    level = hidden_constant(rows, factor, moments, ones) if constant is None else factor.triangle.dot(constant)
    for extended in (False, True):
        solution = solve(
            rows, factor, moments.cross, moments.target_square, abs(shift) * math.sqrt(moments.weight), extended
        )
        solved = LeastSquares(
            rows,
            factor,
            solution.coef,
            solution.effects,
            solution.residual_norm,
            solution.noise,
            design.counts.nobs,
            level,
        )
        parts = [solution.coef] if constant is None else [solution.coef, shift * constant]
        exact = None if solution.low is None else schema.basis.to_user_exactly([*parts, solution.low])
        estimates = Estimates.of(
            schema.names, schema.basis, factor, sum(parts[1:], parts[0]), solved.classical(), exact
        )
        if not _short_of_digits(design, estimates, solution.error):
            break
    if restrict is None:
        return solved, estimates
    estimates, restriction = restricted(estimates, restrict)
    solved = solved.restricted(restriction)
    return solved, estimates.with_covariance(solved.classical())
