"""Generalised linear models."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.data.threads import blas_threads_for
from betahat.design.build import build_design
from betahat.design.design import Design
from betahat.errors import BetahatError, ConvergenceError, DataError, listing, warn
from betahat.inference.confounding import separated_levels
from betahat.inference.covariance import Covariance
from betahat.inference.estimates import Estimates
from betahat.linalg.factor import Factor
from betahat.linalg.rows import Block, HeldRows, Rows, join
from betahat.linalg.subspace import Subspace
from betahat.models.glm_fit import GlmFit
from betahat.solvers.families import Family
from betahat.solvers.likelihood import Likelihood, Maximum, Outcome
from betahat.solvers.responses import Totals, theta_step
from betahat.solvers.separation import Cone, find_separation

_SAMPLE_ROWS = 24_000


def glm(
    formula: Any,
    data: Any,
    *,
    family: str,
    link: str | None = None,
    weights: Any = None,
    freq: Any = None,
    firth: bool = False,
    theta: float | None = None,
    intercept: bool = True,
) -> GlmFit:
    """Fit a generalised linear model by maximum likelihood.

    A binomial response is 0/1, a two-level factor, a proportion with its trials as `weights`, or
    `cbind(successes, failures)`. `firth` gives Firth's bias-reduced estimates, which stay finite under separation.
    `theta` fixes the negative binomial's shape, which is otherwise estimated.
    """
    chosen = Family.of(family, link)
    if firth and (chosen.name, chosen.link_name) not in (("binomial", "logit"), ("poisson", "log")):
        raise BetahatError(
            "firth=True needs the binomial family with the logit link, or the Poisson with the log link."
        )
    if theta is not None:
        if chosen.name != "negative_binomial" or not 0 < theta < math.inf:
            raise BetahatError('theta is a positive number, and goes with family="negative_binomial".')
        chosen = replace(chosen, theta=float(theta))
    design = build_design(
        formula,
        data,
        weights=weights,
        freq=freq,
        intercept=intercept,
        response="any" if chosen.kind == "binomial" else "numbers",
    )
    outcome = Outcome(chosen, _level_values(design))
    with blas_threads_for(len(design.schema.names)):
        rows = design.for_iteration()
        found = estimate_glm(
            design, rows, design.factorise(), outcome, firth, chosen.name == "negative_binomial" and theta is None
        )
        fit = _fit(design, found, theta is None)
    if found.totals.fractional and chosen.fixed_dispersion:
        quasi = "quasibinomial" if chosen.name == "binomial" else "quasipoisson"
        warn(
            f'Some counts in {design.plan.response_label} are not whole numbers. Use family="{quasi}" or .robust() for valid errors.'
        )
    if fit._separation_note:
        warn(fit._separation_note)
    return fit


def _level_values(design: Design) -> tuple[float, ...]:
    if design.plan.response_factor is None:
        return ()
    levels = design.schema.levels[-1]
    if all(isinstance(level, bool) for level in levels):
        return tuple(map(float, levels))
    if len(levels) != 2:
        raise DataError(
            f"A binomial response needs two levels, and {design.plan.response_label} has {len(levels)}: "
            f'{listing(map(repr, levels))}. Say which is a success, as in I(y == "yes").'
        )
    return 0.0, 1.0


@dataclass(frozen=True)
class Estimated:
    likelihood: Likelihood
    maximum: Maximum
    totals: Totals
    iterations: int
    plain: Factor
    """Of the design under its prior weights."""
    cone: Cone | None


def estimate_glm(
    design: Design, rows: Rows, plain: Factor, outcome: Outcome, firth: bool, find_theta: bool
) -> Estimated:
    label, size = design.plan.response_label, max(_SAMPLE_ROWS, 150 * plain.rank)
    # Newton's method from a fit to a sample needs only a few passes. Rows on a cluster stay there.
    share = size / rows.count if rows.count > 6 * size and not design.source.is_remote and not firth else 0

    def survey(block: Block) -> tuple[Totals, list[Block]]:
        return Totals.of(outcome, block, label), [block.sampled(share)] if share else []

    totals, sample = rows.reduce(survey)
    if not totals.weight:
        raise DataError("There are no usable rows: none has any trials. Check the counts.")
    likelihood = Likelihood(rows, outcome, Subspace.of(plain), totals.weight, firth)

    def starts(likelihood: Likelihood) -> Iterator[Array]:
        if sample:
            try:
                rough = replace(likelihood, rows=HeldRows([join(sample)]), weight=totals.weight * share)
                found = rough.maximise([rough.first_step()], precision=1e-6)
                if not found.crawling:
                    yield found.point
            except ConvergenceError:
                pass
        yield likelihood.first_step()
        if design.schema.layout.constant is not None:
            yield likelihood.subspace.locate(plain, design.schema.layout.constant * null_start(outcome, totals))

    maximum, cone = likelihood.maximise(starts(likelihood)), None
    iterations = maximum.iterations
    if maximum.crawling:
        separated = find_separation(design, plain, likelihood, maximum.state.point)
        if separated is None:
            maximum = likelihood.maximise([maximum.state.point], patient=True)
        else:
            outcome, cone = replace(outcome, separation=separated[0]), separated[1]
            rest = _weighted_factor(design, replace(likelihood, outcome=outcome), None)
            likelihood = Likelihood(rows, outcome, Subspace.of(rest), totals.weight)
            start = likelihood.subspace.locate(rest, Subspace.of(plain).lift(maximum.state.point))
            maximum = likelihood.maximise([start], patient=True)
        iterations += maximum.iterations
    if find_theta:
        likelihood, maximum, rounds = _with_theta(likelihood, maximum, totals)
        iterations += rounds
    return Estimated(likelihood, maximum, totals, iterations, plain, cone)


def null_start(outcome: Outcome, totals: Totals) -> float:
    with np.errstate(all="ignore"):
        return float(outcome.family.link.forward(np.float64(totals.total / totals.weight)))


def _with_theta(likelihood: Likelihood, maximum: Maximum, totals: Totals) -> tuple[Likelihood, Maximum, int]:
    """The shape and the coefficients are orthogonal, so taking turns converges quickly."""
    assert totals.tally is not None
    previous = math.inf
    for turn in range(1, 200):
        family = likelihood.outcome.family
        theta = theta_step(likelihood, maximum.point, totals.tally)
        change = abs(1 - theta / family.theta)
        likelihood = replace(likelihood, outcome=replace(likelihood.outcome, family=replace(family, theta=theta)))
        done = change < 1e-9 or previous <= change < 1e-4
        maximum = likelihood.maximise(
            [maximum.point], patient=True, precision=None if done else min(change, 0.1) ** 2 * 1e-2
        )
        if done:
            return likelihood, maximum, turn
        previous = change
    raise ConvergenceError(
        'The negative binomial\'s theta did not converge. Give theta=, or use family="quasipoisson".'
    )


def _weighted_factor(design: Design, likelihood: Likelihood, maximum: Maximum | None) -> Factor:
    """The factor of the expected information at the `maximum`; without one, of the rows that are not separated."""
    outcome, subspace = likelihood.outcome, likelihood.subspace
    coef = None if maximum is None else subspace.lift(maximum.state.point)

    def weigh(block: Block) -> Array:
        if coef is not None:
            return outcome.rows(block, block.with_offset(block.x.times(coef)))[2]
        weights = outcome.observed(block)[1]
        assert outcome.separation is not None
        return np.asarray((outcome.separation.sides(block) == 0) * (1.0 if weights is None else weights))

    if (
        maximum
        and outcome.family.canonical
        and not likelihood.firth
        and subspace.kept is None
        and subspace.rotation is None
    ):
        gram = maximum.state.hessian
    else:
        gram = np.asarray(likelihood.rows.reduce(lambda block: block.x.gram(weigh(block))))
    return design.factorise(gram, weigh, likelihood.rows)


def glm_estimates(design: Design, found: Estimated, covariance: Covariance) -> tuple[Estimates, Factor]:
    factor = _weighted_factor(design, found.likelihood, found.maximum)
    coef = found.likelihood.subspace.lift(found.maximum.point)
    return Estimates.of(design.schema.names, design.schema.basis, factor, coef, covariance), factor


def _null_deviance(design: Design, found: Estimated) -> float:
    """Of the constant alone where the columns span it, and else of the offset alone."""
    constant, likelihood = design.schema.layout.constant, found.likelihood
    outcome = replace(likelihood.outcome, separation=None)
    start = null_start(outcome, found.totals) if constant is not None else 0.0
    if math.isinf(start):
        return 0.0
    if constant is not None and design.plan.offsets:
        null = Likelihood(
            likelihood.rows, outcome, Subspace(len(constant), rotation=constant[:, None]), likelihood.weight
        )
        try:
            return null.maximise([null.first_step(), np.array([start])]).state.deviance
        except ConvergenceError:
            return math.nan
    return 2 * likelihood.rows.reduce(lambda b: float(outcome.rows(b, b.with_offset(np.full(b.size, start)))[0].sum()))


def _fit(design: Design, found: Estimated, theta_estimated: bool) -> GlmFit:
    likelihood, totals, schema = found.likelihood, found.totals, design.schema
    outcome, family, coef = likelihood.outcome, likelihood.outcome.family, likelihood.subspace.lift(found.maximum.point)
    estimates, factor = glm_estimates(design, found, Covariance(1.0, math.inf))
    df, deviance, dispersion = (
        totals.nobs - (found.plain if found.cone else factor).rank,
        max(found.maximum.state.deviance, 0),
        1.0,
    )
    if not family.fixed_dispersion:

        def pearson(block: Block) -> float:
            _, score, information = outcome.rows(block, block.with_offset(block.x.times(coef)))
            return float(score @ (score / np.where(information > 0, information, 1)))

        noise = 1e-14 * math.hypot(
            *(coef * factor.norms).tolist(), 0 if family.link_name == "identity" else factor.norms.max(initial=0)
        )
        square = likelihood.rows.reduce(pearson)
        dispersion = (square if square > noise * noise else 0.0) / df if df > 0 else math.nan
        estimates = estimates.with_covariance(Covariance(math.sqrt(dispersion), df, noise=noise))
    limits, note = {}, ""
    if found.cone is not None and outcome.separation is not None:
        new = found.plain.kept[estimates.aliased]
        diverging = np.flatnonzero(estimates.user.null[:, new].any(axis=1))
        signs = found.cone.signs(schema.basis.to_user(found.cone.axes)[diverging])
        limits = dict(zip(diverging.tolist(), (signs * np.inf).tolist(), strict=True))
        note = _describe_separation(design, outcome, limits)
    return GlmFit(
        _estimates=estimates,
        nobs=totals.nobs,
        df_resid=df,
        _design=design,
        deviance=deviance,
        null_deviance=_null_deviance(design, found),
        dispersion=dispersion,
        loglik=totals.loglik(family, deviance, design.counts.log_weights),
        iterations=found.iterations,
        firth=likelihood.firth,
        _outcome=outcome,
        _factor=factor,
        _weight=totals.weight,
        _theta_estimated=theta_estimated and family.name == "negative_binomial",
        _limits=limits,
        _separation_note=note,
    )


def _describe_separation(design: Design, outcome: Outcome, limits: dict[int, float]) -> str:
    separation, names = outcome.separation, design.schema.names
    assert separation is not None
    binomial = outcome.family.kind == "binomial"
    words = {-1: "only failures" if binomial else "only zero counts", 1: "only successes"}
    levels = [f"{level} has {words[side]}" for level, side in separated_levels(design, separation.sides)]
    extent = "Complete separation: all" if separation.rows == design.count else f"Separation: {separation.rows:,} of"
    remedy = (
        "Use firth=True for finite estimates, pool"
        if outcome.family.fixed_dispersion and outcome.family.canonical
        else "Pool"
    )
    return (
        f"{extent} {design.count:,} rows are fitted perfectly{f' ({listing(levels, 5)})' if levels else ''}, so there is no "
        f"finite estimate of {listing(names[j] for j in limits)}. {remedy} levels, or drop the term."
    )
