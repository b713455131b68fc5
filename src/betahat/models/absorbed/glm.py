"""Generalised linear models with absorbed effects."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.arrays import Array
from betahat.design.absorbed import AbsorbedDesign
from betahat.design.build import without_redundant_references
from betahat.design.design import Design
from betahat.errors import listing
from betahat.inference.bias_correction import BiasCorrection, Corrected
from betahat.inference.confounding import describe_confounding
from betahat.inference.covariance import Covariance
from betahat.inference.estimates import Estimates
from betahat.inference.level_effects import LevelEffects
from betahat.inference.region import ConfidenceRegion, confidence_region
from betahat.linalg.absorb.within import level_values
from betahat.linalg.bordered import to_dense
from betahat.linalg.least_squares import length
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
from betahat.models.absorbed.incidental import (
    LINKS,
    TOLERATED_BIAS,
    corrected_binomial,
    corrected_dispersion,
)
from betahat.models.absorbed.newton import ACCURACY, Newton
from betahat.models.absorbed.problem import Problem
from betahat.models.glm.fit import FEW_FOR_EACH, GlmFit
from betahat.models.glm.likelihood import Maximum, Outcome, State
from betahat.models.glm.likelihood_ratio import Profiler
from betahat.models.glm.responses import Totals

if TYPE_CHECKING:
    from betahat.diagnostics.influence import Deletion
    from betahat.resampling.draws import Resampler

_CORRECTED_AT_ONCE = 20_000
"""A fit of more rows reads them again for its bias correction, when a test first needs that."""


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
        return [*filter(None, [self._separation_note]), *describe_confounding(self.estimates, self.design)]

    @property
    def _each(self) -> float:
        """The number of observations for each absorbed effect."""
        has_trials = self._outcome.family.kind == "binomial" and not self.has_sampling_weights
        return (self._weight if has_trials else self.nobs) / self.design.absorbed.rank

    def table_notes(self, level: float) -> list[str]:
        notes, start = super().table_notes(level), f"With {self._each:.1f} observations for each absorbed effect"
        if not isinstance(correction := self.estimates.covariance.pivot, BiasCorrection):
            return notes
        if self._theta_estimated:
            return [*notes, f"{start}, theta is too large. The tests and limits use Pearson's dispersion instead."]
        if np.isnan(correction.found.bias).any():
            return [*notes, f"{start}, the estimates are biased. No correction was found, so there are no tests."]
        return [
            *notes,
            f"{start}, the estimates are biased away from 0 (the incidental parameter problem). The tests and limits "
            "are about corrected estimates, which lie midway between the limits on the link's scale.",
        ]

    @property
    def _deviance_unit(self) -> float:
        if not isinstance(correction := self.estimates.covariance.pivot, BiasCorrection):
            return super()._deviance_unit
        if self._theta_estimated:
            return float(correction.found.meat[0, 0])
        return self._each / (self._each - 1) if self._outcome.family.fixed_dispersion else self.dispersion

    def confidence_region(self, what: Any, level: float = 0.95) -> ConfidenceRegion:
        """The joint confidence ellipsoid, as for any fit. Where the tests are about corrected estimates, so is this.

        Parameters
        ----------
        what, level
            As in `Fit.confidence_region`.
        """
        correction = self.estimates.covariance.pivot
        estimates = correction.applied(self.estimates) if isinstance(correction, BiasCorrection) else self.estimates
        return confidence_region(estimates, self.statements(what), level)

    def _profile_limits(self, drop: float) -> tuple[Array, Array]:
        """The profile keeps its shape, and takes the corrected estimate's place and spread."""
        limits, own = super()._profile_limits(drop), self.estimates
        if not isinstance(correction := own.covariance.pivot, BiasCorrection):
            return limits
        corrected = correction.applied(own)
        ratios = corrected.covariance.se(own.user.root) / own.covariance.se(own.user.root)
        lower, upper = corrected.user.coef + ratios * (np.array(limits) - own.user.coef)
        return lower, upper

    def _fitted_problem(self) -> Problem:
        """The rows in the transformed columns, with the effects taken out of their offset."""
        design, terms = self.design, self.design.absorbed.terms
        rows, columns = rows_in_memory(design, terms)
        problem = problem_of(design, self._outcome, rows, columns, terms.largest_count)
        offset = rows.with_offset(-level_values(columns, design.transform.effects[-1]))
        return replace(problem, offset=offset, uncentred=lambda lengths, _: lengths)

    def _corrected(self) -> Corrected:
        problem, design = self._fitted_problem(), self.design
        units: Array | float = self.dispersion
        if self.has_sampling_weights:
            units = design.collect(lambda block: np.asarray(block.weights_per_copy()))
        with np.errstate(all="ignore"):
            orthonormal = replace(problem, x=to_dense(self._factor.root).T @ problem.x)
            return corrected_binomial(
                orthonormal, self._coordinates, design.transform.effects[-1], design.absorbed.rank, units
            )

    @property
    def _coordinates(self) -> Array:
        return np.asarray(self._factor.triangle @ self.estimates.working.coef)

    def _correction(self, newton: Newton) -> BiasCorrection | None:
        """For a fit with so few observations to each effect that its own tests and limits would mislead."""
        family, rank = self._outcome.family, self._factor.rank
        if not rank or not self.df_resid or not self.dispersion > 0:
            return None
        if self._theta_estimated and self._each < FEW_FOR_EACH:
            return BiasCorrection(corrected_dispersion(newton, rank, self.df_resid))
        if family.kind != "binomial" or family.link_name not in LINKS:
            return None
        unit = self._weight / self.nobs if self.has_sampling_weights else self.dispersion
        if self._each >= FEW_FOR_EACH and length(self._coordinates) / math.sqrt(unit) <= TOLERATED_BIAS * self._each:
            return None
        return BiasCorrection(self._corrected() if self.design.count <= _CORRECTED_AT_ONCE else self._corrected)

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
        design, self._problem = fit.design, fit._fitted_problem()
        self.plain, self.layout, self.geometry = design.factorise(), design.schema.layout, fit.estimates
        self.axes, self.best, self.lowest, self.slack = to_dense(self.plain.root), None, fit.deviance, fit._slack()
        self._effects, self._coef = design.transform.effects[-1], fit.estimates.working.coef

    def _constrained(self, anchor: Array, fixed: Array, near: Array | None = None) -> Maximum:
        whole, directions = self._problem, orthonormal_basis(fixed)[1]
        free, start = self.axes @ directions, directions.T @ (self.plain.triangle @ (self._coef - anchor))
        newton = Newton(replace(whole, x=free.T @ whole.x, offset=anchor @ whole.x + whole.offset))
        newton.try_start(start, self._effects)
        newton.maximise()
        point, deviance = anchor + free @ newton.coef, newton.deviance
        state = State(point, deviance, deviance, np.zeros(0), np.zeros((0, 0)))
        return Maximum(state, point, deviance, newton.iterations, False)


def fit_absorbed_glm(
    whole: Design, outcome: Outcome, find_theta: bool, is_survey: bool
) -> tuple[AbsorbedGlmFit, Totals]:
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
        information, square = newton.information, newton.pearson()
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
        has_sampling_weights=is_survey,
        level_effects=LevelEffects.of(design, estimates.working),
        _outcome=replace(outcome, family=family),
        _factor=factor,
        _weight=totals.weight,
        _theta_estimated=find_theta,
        _limits={},
        _diverging=tuple(found.diverging),
        _separation_note=_describe_separation([schema.names[j] for j in found.diverging]),
    )
    return replace(fit, estimates=estimates.with_covariance(replace(covariance, pivot=fit._correction(newton)))), totals


def _describe_separation(names: list[str]) -> str:
    if not names:
        return ""
    return (
        f"Separation: there is no finite estimate of {listing(names)}, which with the absorbed effects would fit some "
        "rows perfectly. Those rows are left out, and the other estimates are valid."
    )
