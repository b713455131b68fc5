"""Generalised linear models with absorbed effects."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from betahat.arrays import Array
from betahat.design.absorbed import AbsorbedDesign
from betahat.design.build import without_redundant_references
from betahat.design.design import Design
from betahat.errors import listing
from betahat.inference.confounding import describe_confounding
from betahat.inference.covariance import Covariance
from betahat.inference.estimates import Estimates
from betahat.inference.level_effects import LevelEffects
from betahat.linalg.absorb.within import level_values
from betahat.linalg.bordered import to_dense
from betahat.linalg.triangular import orthonormal_basis
from betahat.models.absorbed.effects import AbsorbedEffects
from betahat.models.absorbed.estimation import (
    Estimated,
    estimate_absorbed,
    null_deviance,
    problem_of,
    refit,
    rows_in_memory,
)
from betahat.models.absorbed.newton import ACCURACY, Newton
from betahat.models.glm.fit import GlmFit
from betahat.models.glm.likelihood import Maximum, Outcome, State
from betahat.models.glm.likelihood_ratio import Profiler
from betahat.models.glm.responses import Totals

if TYPE_CHECKING:
    from betahat.diagnostics.influence import Deletion
    from betahat.resampling.draws import Resampler

_FEW_FOR_EACH = 20
"""With T observations for each effect, a logit's coefficients are too large by about 1 / T: here 5%."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AbsorbedGlmFit(AbsorbedEffects, GlmFit):
    """A generalised linear model with absorbed effects, on the rows that are neither alone in a level nor separated."""

    design: AbsorbedDesign
    level_effects: LevelEffects
    _diverging: tuple[int, ...]

    @property
    def separated(self) -> list[str]:
        """The columns that only the separated rows could determine. Without those rows they are aliased."""
        return [self.estimates.names[j] for j in self._diverging]

    def estimability_notes(self) -> list[str]:
        notes = [*filter(None, [self._separation_note]), *describe_confounding(self.estimates, self.design)]
        is_binomial, effects = self._outcome.family.kind == "binomial", self.design.absorbed.rank
        each = (self._weight if is_binomial and not self.has_sampling_weights else self.nobs) / effects
        if (is_binomial or self._theta_estimated) and each < _FEW_FOR_EACH:
            what = "the coefficients are biased away from 0" if is_binomial else "theta is too large"
            notes.append(
                f"With {each:.1f} observations for each absorbed effect, {what} (the incidental parameter problem). "
                f"Use {'lm()' if is_binomial else 'the Poisson family'} with robust(cluster=), or glmer()."
            )
        return notes

    def deletion(self) -> Deletion:
        return replace(super().deletion(), absorbed=self.design.absorbed)

    def resampler(self) -> Resampler:
        from betahat.resampling.draws import Resampler, one_by_one, usable_coefficients

        design, schema, terms = self.design, self.design.schema, self.design.absorbed.terms
        rows, columns = rows_in_memory(design.untransformed(), terms)
        rows, copies = one_by_one(rows)
        columns = columns if copies is None else [term.take(copies) for term in columns]
        family = replace(self._outcome.family, theta=math.inf) if self._theta_estimated else self._outcome.family
        problem = problem_of(design, replace(self._outcome, family=family), rows, columns, terms.largest_count)

        def on_rows(drawn: Array) -> Array:
            coef, factor = refit(problem, np.bincount(drawn, minlength=rows.size), self._theta_estimated)
            estimates = Estimates.of(schema.names, schema.basis, factor, coef, self.estimates.covariance)
            return usable_coefficients(estimates, self._factor.rank)

        resampler = Resampler(design, len(schema.names), on_rows)
        resampler.copies, resampler.absorbed = copies, design.absorbed.rank
        return resampler

    def _profiler(self) -> Profiler:
        return _AbsorbedProfiler(self)


class _AbsorbedProfiler(Profiler):
    """Each refit estimates the effects anew. Its points are the design's own coefficients."""

    def __init__(self, fit: AbsorbedGlmFit) -> None:
        design, terms = fit.design, fit.design.absorbed.terms
        self.plain, self.layout, self.geometry = design.factorise(), design.schema.layout, fit.estimates
        self.axes, self.best, self.lowest, self.slack = to_dense(self.plain.root), None, fit.deviance, fit._slack()
        rows, columns = rows_in_memory(design, terms)
        problem = problem_of(design, fit._outcome, rows, columns, terms.largest_count)
        self._effects, self._coef = design.transform.effects[-1], fit.estimates.working.coef
        offset = rows.with_offset(-level_values(columns, self._effects))
        self._problem = replace(problem, offset=offset, uncentred=lambda lengths, _: lengths)

    def _constrained(self, anchor: Array, fixed: Array, near: Array | None = None) -> Maximum:
        whole, directions = self._problem, orthonormal_basis(fixed)[1]
        free, start = self.axes @ directions, directions.T @ (self.plain.triangle @ (self._coef - anchor))
        newton = Newton(replace(whole, x=free.T @ whole.x, offset=anchor @ whole.x + whole.offset))
        newton.try_start(start, self._effects)
        newton.maximise()
        point, deviance = anchor + free @ newton.coef, newton.deviance
        state = State(point, deviance, deviance, np.zeros(0), np.zeros((0, 0)))
        return Maximum(state, point, deviance, newton.iterations, False)


def fit_absorbed_glm(whole: Design, outcome: Outcome, find_theta: bool) -> tuple[AbsorbedGlmFit, Totals]:
    """The fit of a design whose formula has absorbed terms, and the totals of its responses."""
    fits: list[Estimated] = []

    def prepare(design: Design) -> AbsorbedDesign:
        fits.append(estimate_absorbed(design, outcome, find_theta))
        return fits[-1].design

    design = without_redundant_references(whole, prepare)
    found = next(each for each in fits if each.design is design)
    newton, totals, factor, schema = found.newton, found.totals, design.factorise(), design.schema
    family, df = newton.problem.family, max(totals.nobs - factor.rank - design.absorbed.rank, 0)
    deviance, dispersion = max(newton.deviance, 0.0), 1.0
    covariance = Covariance(1.0, df if find_theta else math.inf)
    if not family.fixed_dispersion:
        information = newton.information
        square = float(newton.scores @ (newton.scores / np.where(information > 0, information, 1)))
        noise = ACCURACY / 1000 * math.sqrt(information @ (np.square(newton.linear) + newton.problem.is_unitless))
        deviance, square = (deviance, square) if square > noise * noise else (0.0, 0.0)
        dispersion = square / df if df else math.nan
        covariance = Covariance(math.sqrt(dispersion), df, noise=noise)
    estimates = Estimates.of(schema.names, schema.basis, factor, newton.coef, covariance)
    fit = AbsorbedGlmFit(
        estimates=estimates,
        nobs=totals.nobs,
        df_resid=df,
        design=design,
        deviance=deviance,
        null_deviance=null_deviance(newton.problem, totals),
        dispersion=dispersion,
        loglik=totals.loglik(family, deviance, design.counts.log_weights),
        iterations=newton.iterations,
        firth=False,
        level_effects=LevelEffects.of(design, estimates.working),
        _outcome=replace(outcome, family=family),
        _factor=factor,
        _weight=totals.weight,
        _theta_estimated=find_theta,
        _limits={},
        _diverging=tuple(found.diverging),
        _separation_note=_describe_separation([schema.names[j] for j in found.diverging]),
    )
    return fit, totals


def _describe_separation(names: list[str]) -> str:
    if not names:
        return ""
    return (
        f"Separation: there is no finite estimate of {listing(names)}, which with the absorbed effects would fit some "
        "rows perfectly. Those rows are left out, and the other estimates are valid."
    )
