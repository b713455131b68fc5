"""From a design with absorbed terms to the maximum of a family's likelihood, on the rows that tell anything."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from betahat.arrays import Array
from betahat.design.absorbed import AbsorbedDesign, absorbers, raw_lengths, rows_for_levels
from betahat.design.absorbed_terms import ALONE, AbsorbedTerms
from betahat.design.absorption import Absorption
from betahat.design.design import Design
from betahat.errors import ConvergenceError, DataError
from betahat.linalg.absorb.solver import rounding_of_sums
from betahat.linalg.absorb.within import Within, less_effects
from betahat.linalg.cholesky import Cholesky
from betahat.linalg.crosstab import LevelColumns
from betahat.linalg.least_squares import Moments
from betahat.linalg.matrices import DenseMatrix
from betahat.linalg.rows import Block, HeldRows, as_array, join
from betahat.linalg.subspace import Subspace
from betahat.models.absorbed.newton import Newton
from betahat.models.absorbed.problem import Problem
from betahat.models.absorbed.separation import alone_or_pure, maximise_or_separate
from betahat.models.glm.likelihood import Likelihood, Outcome
from betahat.models.glm.responses import Tally, Totals
from betahat.models.glm.shape import next_shape
from betahat.runtime.memory import require_memory

SEPARATED = "separated"
_NO_TRIALS = "of no trials"
_SETTLED_SHAPE = 1e-9
_STALLED_SHAPE = 1e-4
"""A large θ is known only up to rounding: a relative change below this that no longer shrinks also ends the turns."""
_MOST_TURNS = 200


@dataclass(frozen=True)
class Estimated:
    """The maximum, with the design transformed under its information."""

    design: AbsorbedDesign
    newton: Newton
    totals: Totals
    diverging: list[int]
    """The aliased columns that the separated rows alone would determine."""


def rows_in_memory(design: Design, terms: AbsorbedTerms) -> tuple[Block, list[LevelColumns]]:
    """All the design's rows as one block, and their absorbed columns."""
    width = design.schema.layout.width
    require_memory((4 * width + 12) * design.count, "A generalised linear model with absorbed effects")
    blocks, parts = zip(*design.reduce(lambda block: [(block, terms.columns(block))], dense=True), strict=True)
    return join(blocks), [LevelColumns.joined(own) for own in zip(*parts, strict=True)]


def problem_of(design: Design, outcome: Outcome, rows: Block, columns: list[LevelColumns], most_rows: float) -> Problem:
    """The arrays that Newton's method works on. `most_rows` are those of the largest level."""
    y, weights = outcome.observed(rows)
    uncentred, rounding = partial(raw_lengths, design.schema), rounding_of_sums(most_rows)
    return Problem(outcome.family, y, weights, rows.offset, rows.x.dense(), columns, uncentred, rounding)


def estimate_absorbed(whole: Design, outcome: Outcome, find_theta: bool) -> Estimated:
    """Rows that are alone in a level or separated are left out, repeatedly. `whole` has its columns in memory."""
    label, found = whole.plan.response_label, AbsorbedTerms.of_all_levels(rows_for_levels(whole), whole.parts)
    every, all_columns = rows_in_memory(whole, found)
    totals = Totals.of(outcome, every, label)
    full = problem_of(whole, outcome, every, all_columns, found.largest_count)
    kept = np.ones(every.size, bool) if full.weights is None else full.weights > 0
    if not kept.any():
        raise DataError("There are no usable rows: none has any trials. Check the counts.")
    places, alone, newton = _maximum(full, every.freq, kept)
    terms, rows = found, every
    if len(places) < every.size:
        tried, mask = int(kept.sum()), np.zeros(whole.counts.given, bool)
        left_out = {_NO_TRIALS: every.size - tried, ALONE: alone, SEPARATED: tried - alone - len(places)}
        rows = every.take(places)
        mask[as_array(rows.positions)] = True
        terms = found.only([term.take(places).sums(None) > 0 for term in all_columns], left_out, mask)
        totals = Totals.of(outcome, rows, label)
    assert newton is not None  # `only` has refused a fit without rows
    if find_theta:
        assert totals.tally is not None
        _estimate_shape(newton, totals.tally)
    design = _transformed_design(whole, terms, rows, newton, totals)
    diverging: list[int] = []
    if SEPARATED in terms.left_out and not design.factorise().kept.all():
        diverging = np.flatnonzero(_independent(full, 1.0 * kept) & ~design.factorise().kept).tolist()
    return Estimated(design, newton, totals, diverging)


def _maximum(full: Problem, freq: Array | None, kept: Array) -> tuple[Array, int, Newton | None]:
    """Among the rows `kept`: the places of those that tell anything, how many were alone, and the maximum on them."""
    alone = 0
    while True:
        kept, more = alone_or_pure(full.terms, full.sides, freq, kept)
        places, alone = np.flatnonzero(kept), alone + more
        if not len(places):
            return places, alone, None
        newton = Newton(full if len(places) == len(kept) else full.take(places))
        if (separated := maximise_or_separate(newton)) is None:
            return places, alone, newton
        kept[places[separated]] = False


def refit(full: Problem, counts: Array, find_theta: bool) -> tuple[Array, Cholesky]:
    """The coefficients and their factor, with each row taken `counts` times."""
    weights = 1.0 * counts if full.weights is None else counts * full.weights
    newton = _maximum(replace(full, weights=weights), 1.0 * counts, weights > 0)[2]
    if newton is None:
        raise DataError("The effects fit every row of this resample exactly.")
    if find_theta:
        _estimate_shape(newton, Tally.of(newton.problem.y, newton.problem.weights))
    solver = newton.expected_solver()
    return newton.coef, newton.transform(newton.information, solver)[1]


def _independent(problem: Problem, weights: Array) -> Array:
    """Which columns depend neither on the effects nor on earlier columns."""
    found = problem.transformed(problem.x, weights, problem.solver(weights), problem.raw_lengths(weights))
    return problem.factor(less_effects(problem.terms, problem.x, found.effects), weights, found).kept


def _estimate_shape(newton: Newton, tally: Tally) -> None:
    """The negative binomial's θ, in turns with the coefficients and effects, from the Poisson fit."""
    problem, previous = newton.problem, math.inf
    for _ in range(_MOST_TURNS):
        family, y = newton.problem.family, problem.y
        rows = Block(DenseMatrix(np.empty((0, len(y)))), y, y, range(len(y)), problem.weights, None, newton.linear)
        theta = next_shape(Likelihood(HeldRows([rows]), Outcome(family), Subspace(0), math.nan), np.empty(0), tally)
        change = 0.0 if theta == family.theta else abs(1 - theta / family.theta)
        if change < _SETTLED_SHAPE or previous <= change < _STALLED_SHAPE:
            return
        newton.use(replace(family, theta=theta))
        newton.maximise()
        if theta == math.inf:
            return
        previous = change
    raise ConvergenceError('The negative binomial shape did not converge. Give theta=, or use family="quasipoisson".')


def _transformed_design(
    whole: Design, terms: AbsorbedTerms, rows: Block, newton: Newton, totals: Totals
) -> AbsorbedDesign:
    """Its blocks' offset holds the effects at the maximum."""
    problem, solver = newton.problem, newton.expected_solver()
    weights, width = newton.information, len(newton.coef)
    found, factor = newton.transform(weights, solver)
    gone = {}
    if found.absorbed.any():
        products = problem.gram(problem.x, weights), problem.sums(problem.x, weights)
        gone = absorbers(terms, solver, products, found.absorbed)
    absorption = Absorption.of(terms, solver, lambda: problem.solver(None), gone)
    logs = 0.0
    if whole.schema.reader.weights is not None and (per_copy := rows.weights_per_copy()) is not None:
        logs = float(np.log(per_copy).sum() if rows.freq is None else rows.freq @ np.log(per_copy))
    counts = replace(whole.counts, used=rows.size, nobs=totals.nobs, log_weights=logs)
    moments = Moments(found.gram, np.zeros(width), float(weights.sum()), np.zeros(width), 0.0, 0.0)
    effects = np.vstack([found.effects, newton.effects])
    transform = Within(effects, found.gram, np.append(found.sizes, 0.0), np.append(found.absorbed, False))
    design = AbsorbedDesign(whole, absorption, counts, moments, transform)
    design.factor, design.shift = factor, 0.0
    return design


def null_deviance(problem: Problem, totals: Totals) -> float:
    """That of the constant alone, with any offset."""
    family, size = problem.family, len(problem.y)
    if problem.offset is not None:
        newton = Newton(
            replace(
                problem,
                x=np.empty((0, size)),
                terms=[LevelColumns(np.zeros(size, np.intp), 1)],
                uncentred=lambda lengths, _: lengths,
            )
        )
        try:
            newton.maximise()
        except ConvergenceError:
            return math.nan
        return newton.deviance
    y, weights = (problem.y, problem.weights) if totals.tally is None else (totals.tally.values, totals.tally.weights)
    half = family.rows(y, np.full(len(y), totals.null_level(family)))[0]
    return 2 * float(half.sum() if weights is None else half @ weights)
