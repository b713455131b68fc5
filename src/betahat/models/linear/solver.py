"""Least squares on one design, to the digits that its data allow."""

from __future__ import annotations

from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.design.design import Design
from betahat.inference.estimates import Estimates
from betahat.inference.linear import LeastSquares, hidden_constant
from betahat.inference.restrictions import restrict as restricted
from betahat.linalg.cholesky import is_small
from betahat.linalg.least_squares import Moments, solve
from betahat.linalg.rows import Rows
from betahat.models.linear.fit import LinearFit


def fit_design(design: Design, restrict: Any = None) -> LinearFit:
    """The least-squares fit of a design, under any restrictions."""
    solved, estimates = least_squares(design, design, design.moments, restrict)
    return LinearFit(estimates=estimates, nobs=solved.nobs, df_resid=solved.df, design=design, solved=solved)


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
    level = hidden_constant(rows, factor, moments, ones) if constant is None else factor.triangle @ constant
    for extended in (False, True):
        solution = solve(rows, factor, moments.cross, moments.target_square, design.removed_norm, extended)
        solved = LeastSquares(
            rows,
            factor,
            solution.coef,
            solution.effects,
            solution.residual_norm,
            solution.noise,
            design.counts.nobs,
            level,
            absorbed=design.absorbed.rank if design.absorbed else 0,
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
