"""Least squares with coefficients that may not be negative."""

from __future__ import annotations

import numpy as np

from betahat.arrays import Array, row_norms
from betahat.errors import ConvergenceError

_OPTIMAL = 1e-10


def nonnegative_least_squares(columns: Array, goal: Array) -> Array:
    """The coefficients whose combination of the `columns` is nearest to `goal`.

    On degenerate problems SciPy's quick `nnls` can stop short of the minimum without a word, so the optimality
    conditions are checked, and its slower solver has the last say.
    """
    from scipy.optimize import lsq_linear, nnls

    def is_optimal(coef: Array) -> bool:
        pulls = (goal - columns @ coef) @ columns
        rounding = _OPTIMAL * lengths * (np.linalg.norm(goal) + lengths @ coef)
        return bool((np.where(coef > 0, np.abs(pulls), pulls) <= rounding).all())

    steps, lengths = 30 * columns.shape[1] + 100, row_norms(columns.T)
    coef: Array = nnls(columns, goal, maxiter=steps)[0]
    if is_optimal(coef) or is_optimal(coef := lsq_linear(columns, goal, (0, np.inf), "bvls", 1e-14, max_iter=steps).x):
        return coef
    raise ConvergenceError("A system of inequalities could not be solved. Remove nearly collinear terms or bounds.")
