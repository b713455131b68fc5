"""Generalised linear mixed models."""

from __future__ import annotations

import math
from typing import Any

from betahat.design.build import build_design
from betahat.errors import BetahatError, FormulaError, check_choice, check_count, warn
from betahat.models.glm.arguments import check_trials, level_values, read_family
from betahat.models.glm.families import Family
from betahat.models.glm.likelihood import Outcome
from betahat.models.glm.limits import describe_separation, diverging_coefficients
from betahat.models.glmer.estimation import MixedData
from betahat.models.glmer.fit import GlmerFit
from betahat.models.glmer.search import MOST_NODES
from betahat.models.mixed.terms import random_groupings

_LINKS = {"binomial": ("logit", "probit", "cloglog"), "poisson": ("log",), "negative_binomial": ("log",)}
"""Normal effects need a linear predictor without limits, and one mode needs a concave likelihood."""


def glmer(
    formula: str,
    data: Any,
    *,
    family: str,
    link: str | None = None,
    weights: Any = None,
    nodes: int | None = None,
    theta: float | None = None,
) -> GlmerFit:
    """Fit a generalised linear model with normal random effects, by maximum likelihood. The rows are held in memory.

    Parameters
    ----------
    formula, data
        As in `lmer`, with a response as in `glm`.
    family
        "binomial", "poisson" or "negative_binomial".
    link
        For the binomial "logit", the default, "probit" or "cloglog". For counts "log".
    weights
        For a proportion, its trials. Otherwise, how often each row counts in its level's likelihood.
    nodes
        The number of nodes of adaptive Gauss-Hermite quadrature; 1 is Laplace's approximation. By default one scalar
        random term gets as many as it takes for the log-likelihood to settle. Any other structure gets 1.
    theta
        The negative binomial's shape. It is estimated unless given.

    Raises
    ------
    NotEstimableError
        Where the data cannot determine a variance. One that is estimated as 0 is a result: see `singular`.

    Examples
    --------
    >>> fit = bh.glmer("cbind(sick, size - sick) ~ period + (1 | herd)", herds, family="binomial")
    >>> fit.table(ratio=True)
    """
    chosen = _family(family, link, theta)
    if nodes is not None:
        check_count("nodes", nodes, 1)
        if nodes > MOST_NODES:
            raise BetahatError(f"nodes={nodes} is beyond the limit of {MOST_NODES}. Leave it out to get enough.")
    if not isinstance(formula, str):
        raise FormulaError(
            "glmer() takes a formula and then its data, as in glmer('y ~ x + (1 | g)', data, family=...)."
        )
    response = "any" if chosen.kind == "binomial" else "numbers"
    design = build_design(formula, data, weights=weights, response=response, load=True, parts=["random"])
    if not design.parts.random:
        raise FormulaError(f"The formula {formula!r} has no random term. Add one such as (1 | g), or use glm().")
    if chosen.name == "binomial" and weights is not None:
        design.reduce(check_trials)
    outcome, find_theta = Outcome(chosen, level_values(design)), chosen.name == "negative_binomial" and theta is None
    rows = MixedData.of(design, random_groupings(design))
    if sum(len(own.columns) for own in rows.columns) > 1:
        if nodes not in (None, 1):
            raise BetahatError("Quadrature integrates one scalar random term, such as (1 | g). Leave out nodes=.")
        nodes = 1
    rows.check_determined(outcome)
    found = rows.estimate(outcome, nodes, find_theta)
    totals, limits = found.without_random.totals, diverging_coefficients(found.without_random, found.estimates)
    fit = GlmerFit(
        estimates=found.estimates,
        nobs=totals.nobs,
        df_resid=totals.nobs - found.without_random.plain.rank,
        design=design,
        loglik=found.maximum.loglik,
        nodes=found.maximum.nodes,
        iterations=found.maximum.iterations,
        random=found.random,
        _outcome=found.outcome,
        _theta_estimated=find_theta,
        _limits=limits,
        _separation_note=describe_separation(design, found.outcome, limits, offers_firth=False),
        _variances=found.variances,
        _posterior=found.posterior,
    )
    if totals.fractional:
        warn(f"Some counts in {design.plan.response_label} are not whole numbers, so the likelihood does not fit them.")
    if fit.theta == math.inf:
        warn(
            "Given the random effects, the counts vary no more than Poisson counts do, so theta is infinite and this "
            'is the Poisson fit. Use family="poisson".'
        )
    if fit._separation_note:
        warn(fit._separation_note)
    return fit


def _family(name: str, link: str | None, theta: float | None) -> Family:
    family = read_family(name, link, False, theta)
    if family.name not in _LINKS:
        remedy = "For a continuous response use lmer(), perhaps on log(y)."
        if family.name != family.kind:
            remedy = "For overdispersion add a random term with a level for each row."
        raise BetahatError(f'glmer() takes the families "binomial", "poisson" and "negative_binomial". {remedy}')
    check_choice(f"With random effects and the {family.name} family, link", family.link_name, _LINKS[family.name])
    return family
