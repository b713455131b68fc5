"""From a design to the maximum of its likelihood: starting values, separation, and the negative binomial's shape."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.design.design import Design
from betahat.errors import ConvergenceError, DataError
from betahat.inference.covariance import Covariance
from betahat.inference.estimates import Estimates
from betahat.linalg.bordered import to_dense
from betahat.linalg.cholesky import Cholesky
from betahat.linalg.matrices import DenseMatrix
from betahat.linalg.rows import Block, Rows
from betahat.linalg.subspace import Subspace
from betahat.models.glm.edge import split_by_rank
from betahat.models.glm.likelihood import Likelihood, Maximum, Outcome, Separation, State
from betahat.models.glm.responses import Totals
from betahat.models.glm.search import find_maximum
from betahat.models.glm.separation import (
    Divergence,
    PureLevels,
    factor_under,
    factor_without,
    find_separation,
    suspects_at,
)
from betahat.models.glm.shape import estimate_shape
from betahat.models.glm.warm_start import WarmStart

_LARGE_FIT_PRECISION = 1e-17
"""The last step is still taken, so this bounds only the error of the standard errors: about 1e-8."""
_FAR = 30.0
"""A linear predictor of this size fits a separated row to 13 digits."""
_SPANS_CONSTANT = 1e-11
"""Columns span the constant if they leave less than this share of its sum of squares."""


@dataclass(frozen=True)
class Estimated:
    """A maximised likelihood, with what is needed to make a fit of it."""

    design: Design
    likelihood: Likelihood
    maximum: Maximum
    totals: Totals
    iterations: int
    plain: Cholesky
    """The factor of the design under its prior weights."""
    divergence: Divergence | None = None

    @property
    def coef(self) -> Array:
        """The coefficients of the design's working columns."""
        return self.likelihood.subspace.lift(self.maximum.point)

    def estimates(self, covariance: Covariance) -> tuple[Estimates, Cholesky]:
        """The estimates under `covariance`, and the factor of Fisher's information at the maximum."""
        likelihood, schema = self.likelihood, self.design.schema
        outcome, subspace, coef = likelihood.outcome, likelihood.subspace, self.coef

        def information(block: Block) -> Array:
            return outcome.rows(block, block.with_offset(block.x.times(coef)))[2]

        as_they_stand = subspace.kept is None and subspace.rotation is None
        if outcome.family.canonical and not likelihood.firth and as_they_stand:
            factor = self.design.factorise(self.maximum.state.hessian, information, likelihood.rows)
        else:
            factor = factor_under(self.design, likelihood.rows, information)
        return Estimates.of(schema.names, schema.basis, factor, coef, covariance), factor

    def pinned_directions(self, factor: Cholesky) -> tuple[int, Array | None]:
        """How many rows the maximum pins to the edge of the link's range, and the projection onto their loadings."""
        likelihood, point = self.likelihood, self.maximum.point
        if not likelihood.outcome.edge:
            return 0, None

        def products(block: Block) -> tuple[int, Any]:
            pinned = likelihood.outcome.pinned(block, eta := likelihood.linear_predictor(block, point))
            information = pinned * likelihood.outcome.rows(block, eta)[2]
            return int(np.count_nonzero(information)), DenseMatrix(block.x.times(root)).gram(information)

        root = to_dense(factor.root)
        count, gram = likelihood.rows.reduce(products)
        span = split_by_rank(gram)[0]
        return count, span @ span.T

    def null_deviance(self) -> float:
        """The deviance of the constant alone where the columns span it, and else of the offset alone."""
        constant, rows, tally = constant_coefficients(self.design), self.likelihood.rows, self.totals.tally
        outcome, has_offset = (
            replace(self.likelihood.outcome, separation=None, edge=0.0),
            bool(self.design.plan.offsets),
        )
        level = 0.0 if constant is None else self.totals.null_level(outcome.family)
        if constant is not None and (math.isinf(level) or (level in outcome.family.limits and not has_offset)):
            return 0.0  # every response lies at one end of its range
        if constant is not None and has_offset:
            null = Likelihood(rows, outcome, Subspace(len(constant), rotation=constant[:, None]), self.totals.weight)
            try:
                return find_maximum(null, [null.first_step(), np.array([level])]).state.deviance
            except ConvergenceError:
                return math.nan
        if tally is not None and not has_offset:
            with np.errstate(all="ignore"):
                return 2 * float(
                    tally.weights @ outcome.family.rows(tally.values, np.full_like(tally.values, level))[0]
                )
        return 2 * rows.reduce(lambda b: float(outcome.rows(b, b.with_offset(np.full(b.size, level)))[0].sum()))


def estimate_glm(
    design: Design, rows: Rows, plain: Cholesky, outcome: Outcome, firth: bool, find_theta: bool
) -> Estimated:
    """Maximise the likelihood on `rows`, whose factor under their prior weights is `plain`.

    One pass checks the responses and draws a sample for a start. Newton's method follows. Rows that turn out to be
    separated are set aside, and the rest fitted again. Last comes the negative binomial's shape, if `find_theta`.
    """
    label, likelihood = design.plan.response_label, Likelihood(rows, outcome, Subspace.of(plain), math.nan, firth)
    warm = WarmStart.of(likelihood, plain, design.source.is_remote)
    by_level = plain.is_blocked and outcome.family.can_separate and not firth

    def of_block(block: Block) -> tuple[Totals, Any, Array | None]:
        counts = PureLevels.count(outcome, block) if by_level else None
        return Totals.of(outcome, block, label), warm.gather(block), counts

    totals, gathered, counts = rows.reduce(of_block, least=warm.block_rows)
    if not totals.weight:
        raise DataError("There are no usable rows: none has any trials. Check the counts.")
    likelihood, factor = replace(likelihood, weight=totals.weight), plain
    if len(design.plan.responses) == 2 and totals.nobs < design.counts.nobs:
        tried = factor_of_trials(design, rows, outcome)
        if tried.rank < plain.rank:
            return estimate_glm(design, rows, tried, outcome, firth, find_theta)
    if pure := None if counts is None else PureLevels.of(design, plain, counts):
        likelihood, factor = _without(design, likelihood, pure.separation)
    near = None if pure else warm.start(*gathered)

    def starts() -> Iterator[Array | State]:
        if near is not None:
            yield near[0]
        yield likelihood.first_step()
        if (constant := constant_coefficients(design)) is not None:
            yield likelihood.subspace.locate(factor, constant * totals.null_level(outcome.family))

    maximum = find_maximum(likelihood, starts(), precision=None if near is None else _LARGE_FIT_PRECISION)
    found = Estimated(design, likelihood, maximum, totals, maximum.iterations + (near[1] if near else 0), plain)
    if maximum.crawling:
        found = _in_the_limit(found, pure)
    elif pure:
        known = pure.separation
        separated = find_separation(design, likelihood, plain, factor, known.sides, pure.sides, known.direction)
        found = replace(found, divergence=separated and separated[1])
    if find_theta:
        assert totals.tally is not None
        likelihood, maximum, turns = estimate_shape(found.likelihood, found.maximum, totals.tally)
        found = replace(found, likelihood=likelihood, maximum=maximum, iterations=found.iterations + turns)
    outcome = replace(found.likelihood.outcome, edge=found.maximum.edge)
    return replace(found, likelihood=replace(found.likelihood, outcome=outcome))


def factor_of_trials(design: Design, rows: Rows, outcome: Outcome) -> Cholesky:
    """The factor under the numbers of trials. Its rank is lower where only rows of no trials tell columns apart."""
    return factor_under(design, rows, lambda block: outcome.observed(block)[1])


def constant_coefficients(design: Design) -> Array | None:
    """The coefficients that give 1 in every row: by the formula's structure, or from columns such as one of ones."""
    if design.schema.layout.constant is not None:
        return design.schema.layout.constant
    coef = design.factorise().solve(design.moments.totals)
    return coef if coef @ design.moments.totals > (1 - _SPANS_CONSTANT) * design.moments.weight else None


def _without(design: Design, likelihood: Likelihood, separation: Separation) -> tuple[Likelihood, Cholesky]:
    """The likelihood and the factor of the rows that are not separated."""
    rest = factor_without(design, likelihood, separation.sides, weighted=True)
    outcome = replace(likelihood.outcome, separation=separation)
    return replace(likelihood, outcome=outcome, subspace=Subspace.of(rest)), rest


def _in_the_limit(found: Estimated, pure: PureLevels | None) -> Estimated:
    """Finish a fit whose steps crawl: on the other rows alone, if some prove to be separated."""
    design, likelihood, start, divergence = found.design, found.likelihood, found.maximum.state.point, None
    coef = likelihood.subspace.lift(start)
    suspects = suspects_at(likelihood, coef)
    rest = factor_without(design, likelihood, suspects, weighted=False)
    sides, guess = (0 * coef, coef) if pure is None else (pure.sides, coef + _FAR * pure.separation.direction)
    if separated := find_separation(design, likelihood, found.plain, rest, suspects, sides, guess):
        (likelihood, rest), divergence = _without(design, likelihood, separated[0]), separated[1]
        start = likelihood.subspace.locate(rest, coef)
    maximum = find_maximum(likelihood, [start], patient=True)
    iterations = found.iterations + maximum.iterations
    return replace(found, likelihood=likelihood, maximum=maximum, iterations=iterations, divergence=divergence)
