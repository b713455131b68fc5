"""Generalised linear models."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from betahat.design.build import build_design
from betahat.errors import BetahatError, warn
from betahat.formula.parts import parse_formula
from betahat.inference.covariance import Covariance
from betahat.linalg.cholesky import Cholesky
from betahat.linalg.least_squares import length
from betahat.linalg.rows import Block
from betahat.models.absorbed.glm import fit_absorbed_glm
from betahat.models.base.survey import one_kind_of_weights, with_sampling_weights
from betahat.models.glm.arguments import check_trials, level_values, read_family
from betahat.models.glm.estimation import Estimated, estimate_glm
from betahat.models.glm.families import Family
from betahat.models.glm.fit import GlmFit
from betahat.models.glm.likelihood import Outcome
from betahat.models.glm.limits import describe_separation, diverging_coefficients

_ROUNDING = 1e-15
"""The relative rounding error of a fitted mean. Pearson residuals within it are those of a perfect fit."""


def glm(
    formula: Any,
    data: Any,
    *,
    family: str,
    link: str | None = None,
    weights: Any = None,
    sampling_weights: Any = None,
    freq: Any = None,
    firth: bool = False,
    theta: float | None = None,
    intercept: bool = True,
) -> GlmFit:
    """Fit a generalised linear model by maximum likelihood.

    Parameters
    ----------
    formula, data
        As in `lm`. A binomial response is 0/1, a two-level factor, a proportion with its trials as `weights`, or
        `cbind(successes, failures)`. An exposure enters as `offset(log(time))`. Effects after a bar, as in
        `y ~ x | firm + year`, are absorbed; the columns used are then held in memory.
    family
        "gaussian", "binomial", "poisson", "negative_binomial", "gamma", "inverse_gaussian", "quasibinomial" or
        "quasipoisson".
    link
        One of the family's links, such as "probit" or "log". The default is its canonical link, or "log" for counts.
    weights
        Prior weights, which divide each row's variance: a column's name or an array. Binomial ones are whole trials.
    sampling_weights
        A survey's weights. They give the same coefficients as `weights`, with a design-based covariance.
    freq
        How many identical rows each row stands for.
    firth
        Whether to add Firth's (1993) penalty, which keeps the estimates finite under separation.
    theta
        The negative binomial's shape. It is estimated unless given.
    intercept
        Whether to add a constant column, where the design is given as an array.

    Examples
    --------
    >>> counts = {"site": list("aaabbb"), "found": [2, 4, 3, 7, 5, 9]}
    >>> glm("found ~ site", counts, family="poisson").coef.round(3).tolist()
    [1.099, 0.847]
    """
    chosen = read_family(family, link, firth, theta)
    response = "any" if chosen.kind == "binomial" else "numbers"
    given = one_kind_of_weights(weights, sampling_weights)
    absorbs = isinstance(formula, str) and bool(parse_formula(formula).absorbed)
    if absorbs and firth:
        raise BetahatError("firth=True does not go with absorbed effects. Write them as terms, such as C(firm).")
    design = build_design(
        formula,
        data,
        weights=given,
        freq=freq,
        intercept=intercept,
        response=response,
        load=absorbs,
        parts=["absorbed"],
    )
    if chosen.name == "binomial" and weights is not None:
        design.reduce(check_trials)
    outcome, find_theta = Outcome(chosen, level_values(design)), chosen.name == "negative_binomial" and theta is None
    fit: GlmFit
    with np.errstate(all="ignore"):
        if absorbs:
            fit, totals = fit_absorbed_glm(design, outcome, find_theta, sampling_weights is not None)
        else:
            rows = design.for_iteration(just_read=True)
            found = estimate_glm(design, rows, design.factorise(), outcome, firth, find_theta)
            fit, totals = _fit(found, find_theta), found.totals
    if sampling_weights is not None:
        # The weighted likelihood is only an estimating equation, whose value depends on the weights' unit.
        fit = with_sampling_weights(replace(fit, loglik=math.nan))
    elif totals.fractional and chosen.fixed_dispersion:
        quasi = "quasibinomial" if chosen.name == "binomial" else "quasipoisson"
        warn(
            f"Some counts in {design.plan.response_label} are not whole numbers. "
            f'Use family="{quasi}" or .robust() for valid errors.'
        )
    if fit.theta == math.inf:
        warn(
            "The counts vary no more than Poisson counts do, so theta is infinite and this is the Poisson fit. "
            'Use family="poisson", or "quasipoisson" if they vary less.'
        )
    for note in filter(None, (fit._separation_note, *fit.notes)):
        warn(note)
    return fit


def _fit(found: Estimated, theta_estimated: bool) -> GlmFit:
    design, totals, outcome = found.design, found.totals, found.likelihood.outcome
    estimates, factor = found.estimates(Covariance(1.0, math.inf))
    df = totals.nobs - (found.plain if found.divergence else factor).rank
    deviance, dispersion = max(found.maximum.state.deviance, 0.0), 1.0
    covariance = Covariance(1.0, df if theta_estimated else math.inf)
    if not outcome.family.fixed_dispersion:
        square, noise = _pearson_statistic(found, factor)
        deviance, dispersion = deviance if square else 0.0, square / df if df > 0 else math.nan
        covariance = Covariance(math.sqrt(dispersion), df, noise=noise)
    pinned, unknown = found.pinned_directions(factor)
    if unknown is not None:
        covariance = replace(covariance, meat=np.eye(len(unknown)), unknown=unknown)
    estimates = estimates.with_covariance(covariance)
    limits = diverging_coefficients(found, estimates)
    return GlmFit(
        estimates=estimates,
        nobs=totals.nobs,
        df_resid=df,
        notes=(_describe_edge(pinned, outcome.family),) if pinned else (),
        design=design,
        deviance=deviance,
        null_deviance=found.null_deviance(),
        dispersion=dispersion,
        loglik=totals.loglik(outcome.family, deviance, design.counts.log_weights),
        iterations=found.iterations,
        firth=found.likelihood.firth,
        _outcome=outcome,
        _factor=factor,
        _weight=totals.weight,
        _theta_estimated=theta_estimated,
        _limits=limits,
        _separation_note=describe_separation(design, outcome, limits),
    )


def _pearson_statistic(found: Estimated, factor: Cholesky) -> tuple[float, float]:
    """The sum of squared Pearson residuals, or 0 where they are mere rounding; and the length of that rounding."""
    outcome, coef = found.likelihood.outcome, found.coef

    def of_block(block: Block) -> tuple[float, float]:
        _, score, information = outcome.rows(block, block.with_offset(block.x.times(coef)))
        return float(score @ (score / np.where(information > 0, information, 1))), float(information.sum())

    square, information = found.likelihood.rows.reduce(of_block)
    # The exponential rounds even where the linear predictor is 0.
    of_link = math.sqrt(information) if outcome.family.link_name == "log" else 0
    noise = _ROUNDING * math.hypot(length(coef * factor.norms), of_link)
    return square if square > noise * noise else 0.0, noise


def _describe_edge(rows: int, family: Family) -> str:
    return (
        f"The maximum lies on the edge of the {family.link_name} link's range: the fitted mean of {rows:,} "
        f"row{'s' * (rows != 1)} is at its limit. Estimates that depend on this have no standard error. "
        "Use profile_intervals() and anova(), or the family's default link."
    )
