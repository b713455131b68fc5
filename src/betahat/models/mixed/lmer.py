"""Linear mixed models, by REML or ML."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.design.build import build_design
from betahat.design.design import Design
from betahat.errors import DataError, FormulaError
from betahat.linalg.bordered import to_dense
from betahat.models.base.formula_fit import target_estimates
from betahat.models.linear.solver import least_squares
from betahat.models.mixed.effects import GroupingEffects, RandomEffects
from betahat.models.mixed.elimination import Elimination
from betahat.models.mixed.fit import MixedFit
from betahat.models.mixed.problem import Problem
from betahat.models.mixed.terms import random_groupings
from betahat.models.reml.df import check_options, estimated_covariance, sampling_errors
from betahat.models.reml.likelihood import log_volume, normal_loglik
from betahat.models.reml.parameters import theta_of
from betahat.models.reml.search import Maximum


def lmer(formula: str, data: Any, *, method: str = "reml", weights: Any = None, df: str = "satterthwaite") -> MixedFit:
    """Fit a linear mixed model: y = Xβ + Zb + e, with normal random effects b and normal errors e.

    Parameters
    ----------
    formula
        Fixed terms, and random terms such as `(1 | g)`, `(x | g)`, `(0 + x | g)`, `(x || g)`, `(1 | a/b)` or
        `(1 | a:b)`. Groupings may be nested or crossed, and a grouping column is a factor whatever its type.
    data
        A table, a file, or a lazy or Dask frame. The rows are read three times, and need not fit in memory.
    method
        "reml" for restricted maximum likelihood, or "ml".
    weights
        The errors' inverse variances, as a column name or an array.
    df
        "satterthwaite", or "kenward-roger", which also adjusts the standard errors.

    Returns
    -------
    MixedFit

    Raises
    ------
    NotEstimableError
        Where the data cannot determine a variance. One that is estimated as 0 is a result: see `MixedFit.singular`.

    Examples
    --------
    >>> fit = bh.lmer("yield ~ variety * nitrogen + (1 | block/variety)", data)
    >>> fit.anova()
    >>> fit.means("variety").pairs()
    """
    method, df = check_options(method, df)
    if not isinstance(formula, str):
        raise FormulaError("lmer() takes a formula and then its data, as in lmer('y ~ x + (1 | g)', data).")
    design = build_design(formula, data, weights=weights, parts=["random"])
    if not design.parts.random:
        raise FormulaError(f"The formula {formula!r} has no random term. Add one such as (1 | g), or use lm().")
    return fit_mixed(design, method, df)


def fit_mixed(design: Design, method: str, df: str) -> MixedFit:
    """The fit of a design that has random terms."""
    groupings = random_groupings(design)
    solved, plain = least_squares(design, design, design.moments)
    if not solved.residual_norm or solved.df < 1:
        raise DataError("The fixed terms fit the rows exactly, so no variance can be estimated. Use fewer terms.")
    root, norm = to_dense(solved.root), solved.residual_norm
    problem = Problem.of(design, groupings, root, solved.coef, norm, method == "reml")
    problem.check_size()
    independent = problem.independent()
    problem.check_determined(independent)
    maximum = problem.maximise(independent)
    likelihood = maximum.likelihood
    sigma = norm * likelihood.residual_norm / math.sqrt(likelihood.df)
    residual = norm * likelihood.residual_mix
    errors = sampling_errors(maximum, df)
    covariance = estimated_covariance(likelihood, errors, df, sigma)
    estimates = target_estimates(design, solved.factor, solved.coef - root @ residual[:-1], covariance)
    whitener, weight = likelihood.whitener[:-1, :-1], design.moments.weight
    fixed = (solved.effects - residual[:-1]) / sigma
    fixed_squares = max(fixed @ fixed - (design.moments.totals @ root @ fixed) ** 2 / weight, 0)
    return MixedFit(
        estimates=estimates.in_coordinates(whitener),
        whitener=whitener,
        nobs=solved.nobs,
        df_resid=solved.df,
        design=design,
        method=method,
        loglik=normal_loglik(likelihood, norm, log_volume(plain)) + design.counts.log_weights / 2,
        random=_random_effects(problem, maximum, sigma, residual),
        # A copy of the products leaves behind the large tables that the search worked out from them.
        products=replace(problem.products),
        scale=sigma,
        residual_vanishes=any(block.held for block in maximum.point),
        sampling_errors=errors,
        theta=theta_of(maximum.point),
        least_squares_norm=norm,
        gain=-likelihood.deviance,
        fixed_variance=float(fixed_squares) / weight * solved.nobs / (solved.nobs - 1),
    )


def _random_effects(problem: Problem, maximum: Maximum, sigma: float, residual: Array) -> RandomEffects:
    """`residual` is the combination of the columns of S that gives y - Xβ."""
    covariance, groupings, products = maximum.likelihood.covariance, problem.groupings, problem.products
    assert isinstance(covariance, Elimination)
    blocks: Any = iter(maximum.point)
    found = []
    for place, grouping in enumerate(groupings):
        roots = [sigma * block.axes * block.spreads for _, block in zip(grouping.components, blocks, strict=False)]
        effects = covariance.covariances[place] @ np.tensordot(residual, covariance.scores[place], 1)
        found.append(GroupingEffects(grouping, roots, effects, [groupings[u].label for u in products.outer(place)]))
    return RandomEffects(found)
