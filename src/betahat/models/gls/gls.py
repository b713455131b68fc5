"""Generalised least squares, with the covariance known or estimated by REML or ML."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.design.build import build_design
from betahat.design.design import Design
from betahat.errors import DataError
from betahat.inference.estimates import Estimates
from betahat.inference.linear import LeastSquares
from betahat.linalg.least_squares import Moments
from betahat.linalg.matrices import DenseMatrix
from betahat.linalg.products import cross_product
from betahat.linalg.rows import Block, HeldRows
from betahat.linalg.triangular import orthonormal_basis
from betahat.models.gls.estimation import ErrorModel, error_model
from betahat.models.gls.fit import GlsFit, profiled_loglik
from betahat.models.gls.structures import structure_of
from betahat.models.gls.whitening import KnownMatrix, Weighted, cholesky_of, square_matrix
from betahat.models.linear.solver import least_squares
from betahat.models.reml.df import check_options
from betahat.runtime.memory import require_memory

_COPIES = 7  # of the dense design, at the peak of a search
_RUN_VALUES = 2**17  # a speed threshold: the design is whitened in place, a few columns at a time


def gls(
    formula: Any,
    data: Any,
    *,
    cov: Any,
    method: str = "reml",
    weights: Any = None,
    restrict: Any = None,
    intercept: bool = True,
    df: str = "satterthwaite",
) -> GlsFit:
    """Fit a linear model whose errors are correlated or differ in variance: y = Xβ + e, with Var e = σ²Σ.

    Parameters
    ----------
    formula, data
        A formula and its data, or arrays y and X. The rows and the dense design are held in memory.
    cov
        Σ: a known n x n matrix; `AR1`, `Exchangeable`, `Unstructured`, `GroupVariances` or `PowerVariance`; or a list
        of one of the first three with one of the last two.
    method
        How the structure's parameters that are left as None are estimated: "reml" or "ml".
    weights
        They divide each row's variance and leave the correlations. A column name or an array.
    restrict
        Restrictions on the coefficients, as in `lm`. Inequalities need a known Σ.
    intercept
        False leaves out the intercept.
    df
        The degrees of freedom where Σ is estimated: "satterthwaite", or "kenward-roger", which also adjusts the
        standard errors. A known Σ has n - r.

    Returns
    -------
    GlsFit

    Examples
    --------
    >>> bh.gls("y ~ x", panel, cov=[bh.AR1(time="year", group="firm"), bh.GroupVariances("sector")])
    """
    method, df = check_options(method, df)
    structure = structure_of(cov)
    names = structure.columns if structure else []
    design = build_design(formula, data, weights=weights, intercept=intercept, required=names, load=True)
    width = design.schema.layout.width
    require_memory(
        _COPIES * design.count * (width + 2),
        f"gls() on {design.count:,} rows and {width:,} columns",
        "Make a factor of many levels a random term in lmer(), or absorb it in lm() and use robust(cluster=).",
    )
    values = _dense_values(design)
    positions, unit_variances = design.positions(), True
    if weights is not None:
        values *= (roots := np.sqrt(design.collect(lambda block: block.weighted(1.0))))
    if structure is None:
        matrix = square_matrix(cov, design.counts.given, "cov")[np.ix_(positions, positions)]
        errors, unit_variances = ErrorModel(KnownMatrix(matrix), {}), bool(np.allclose(matrix.diagonal(), 1, 1e-12, 0))
    else:
        errors = error_model(structure, design, positions, values, restrict, method == "reml")
    for run in np.array_split(values, min(len(values), 1 + values.size // _RUN_VALUES)):
        run[:] = errors.whitening.apply(run)
    solved, estimates = _solve_whitened(design, positions, values, restrict)
    whitening = errors.whitening if weights is None else Weighted.of(errors.whitening, roots)
    covariance, of_variances = errors.covariance(errors.counted(solved), df)
    return GlsFit(
        estimates=estimates.with_covariance(covariance),
        nobs=solved.nobs,
        df_resid=solved.df,
        notes=tuple(errors.notes),
        design=design,
        solved=errors.counted(solved),
        method=method,
        cov=structure,
        _params=errors.params,
        _estimated=errors.estimated,
        _loglik=profiled_loglik(solved, estimates, whitening.log_det, method),
        _whitening=whitening,
        _unit_variances=unit_variances,
        _sigma_df=of_variances.df,
        _sigma_power=of_variances.power,
        _log_variance_errors=of_variances.of_rows,
    )


def _dense_values(design: Design) -> Array:
    """The design's columns, the constant and the target, written in place block by block."""
    values, span = np.empty((design.schema.layout.width + 2, design.count)), design.aligned()

    def fill(block: Block) -> None:
        own = values[:, span(block)]
        own[:-2], own[-2], own[-1] = block.x.dense(), 1, block.target

    design.reduce(fill)
    return values


def _solve_whitened(design: Design, positions: Array, whitened: Array, restrict: Any) -> tuple[LeastSquares, Estimates]:
    """`whitened` holds the design's columns, the constant and the target."""
    width = len(whitened) - 2
    count = 1 + min(whitened.size // (4 * _RUN_VALUES), len(positions) // 2048)
    runs = zip(np.array_split(whitened, count, axis=1), np.array_split(positions, count), strict=True)
    # The blocks are views, since a copy of the design would be the peak of a fit's memory.
    blocks = [Block(DenseMatrix(run[:width]), run[-1], run[-1], own) for run, own in runs]
    rows = HeldRows(blocks, design.in_table(), design.verify)
    ones = np.zeros(design.counts.given)
    ones[positions] = whitened[width]
    with np.errstate(all="ignore"):
        moments = Moments.of(cross_product(whitened), width, width, width + 1)
    return least_squares(design, rows, moments, restrict, ones)


def ols_is_blue(X: Any, Sigma: Any) -> bool:
    """Whether ordinary least squares is the best linear unbiased estimator under errors of covariance `Sigma`.

    That is so exactly when the columns of Sigma X lie in the span of X's (Zyskind, 1967).

    Parameters
    ----------
    X
        The design matrix, n x p, of any rank.
    Sigma
        The errors' covariance matrix, n x n, which may be singular.
    """
    try:
        columns = np.asarray(X, np.float64).reshape(len(X), -1)
    except (TypeError, ValueError) as error:
        raise DataError("X must be a matrix of numbers, such as a fit's design_matrix().") from error
    if not np.isfinite(columns).all():
        raise DataError("X holds missing or infinite values. Leave those rows out of X and Sigma.")
    covariance = square_matrix(Sigma, len(columns), "Sigma")
    # The theorem holds for a singular Sigma too, so only a negative eigenvalue or asymmetry is refused.
    cholesky_of(covariance + 1e-12 * np.abs(covariance).max() * np.eye(len(columns)), "Sigma")
    basis = orthonormal_basis(columns, 1e-13 * math.sqrt(len(columns)), complement=False)[0]
    image = covariance / np.abs(covariance).max() @ basis
    return bool(np.linalg.norm(image - basis @ (basis.T @ image)) <= 1e-8 * np.linalg.norm(image))
