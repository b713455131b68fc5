"""The fit of a generalised linear model."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from betahat.arrays import Array, table
from betahat.errors import BetahatError, check_probability
from betahat.inference.anova import term_table
from betahat.inference.confounding import describe_confounding
from betahat.inference.covariance import Covariance
from betahat.inference.distributions import Test
from betahat.inference.estimates import Estimates
from betahat.inference.sandwich.scores import Scores
from betahat.inference.scales import Scale
from betahat.linalg.cholesky import Cholesky
from betahat.linalg.rows import Block, Rows
from betahat.models.base.diagnostics import Diagnostics
from betahat.models.base.formula_fit import FormulaFit
from betahat.models.base.information import InformationCriteria
from betahat.models.base.protocols import Description
from betahat.models.glm.estimation import estimate_glm
from betahat.models.glm.likelihood import Outcome
from betahat.models.glm.likelihood_ratio import Profiler
from betahat.present.numbers import number
from betahat.runtime.threads import blas_threads_for

if TYPE_CHECKING:
    import pandas as pd

    from betahat.diagnostics.influence import Deletion
    from betahat.resampling.draws import Resampler


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GlmFit(InformationCriteria, Diagnostics, FormulaFit):
    """A generalised linear model, fitted by maximum likelihood."""

    deviance: float
    null_deviance: float
    dispersion: float
    """1 for the binomial, Poisson and negative binomial; otherwise Pearson's estimate."""
    loglik: float
    iterations: int
    firth: bool
    _outcome: Outcome
    _factor: Cholesky
    _weight: float
    _theta_estimated: bool
    _limits: dict[int, float]
    """The coefficients that diverge: ±inf, or NaN where the sign is not determined."""
    _separation_note: str

    saved_as: ClassVar[str] = "glm"
    usual_scale: ClassVar[str] = "response"

    @property
    def family(self) -> str:
        return self._outcome.family.name

    @property
    def link(self) -> str:
        return self._outcome.family.link_name

    @property
    def theta(self) -> float | None:
        """The negative binomial's shape: the variance is μ + μ² / theta."""
        return self._outcome.family.theta if self.family == "negative_binomial" else None

    @property
    def parameter_count(self) -> int:
        return self.rank + (self._theta_estimated or not self._outcome.family.fixed_dispersion)

    @property
    def separated(self) -> list[str]:
        """The coefficients that have no finite estimate."""
        return [self.estimates.names[j] for j in self._limits]

    @property
    def aliased(self) -> list[str]:
        return [self.estimates.names[j] for j in self.estimates.aliased.tolist() if j not in self._limits]

    def coef_array(self) -> Array:
        coef = super().coef_array().copy()
        coef[list(self._limits)] = list(self._limits.values())
        return coef

    def block_fitted(self, block: Block) -> Array:
        mean: Array = self._outcome.family.link.inverse(self.block_linear(block))
        if (separation := self._outcome.separation) is None:
            return mean
        return np.where(separation.sides(block) == 0, mean, self.block_observed(block))

    def block_observed(self, block: Block) -> Array:
        return self._outcome.observed(block)[0]

    def block_residuals(self, block: Block) -> Array:
        return np.asarray(self._outcome.observed(block)[0] - self.block_fitted(block))

    def _row_parts(self, block: Block) -> tuple[Array, Array, Array]:
        """For one copy of each row: its working weight, and its deviance and Pearson residuals."""
        half_deviance, score, information = self._outcome.rows(block, self.block_linear(block))
        if block.freq is not None:
            half_deviance, score, information = half_deviance / block.freq, score / block.freq, information / block.freq
        sign = np.sign(self.block_residuals(block))
        pearson = np.abs(score) / np.sqrt(np.where(information > 0, information, 1))
        return information, sign * np.sqrt(2 * np.maximum(half_deviance, 0)), sign * pearson

    @property
    def deviance_residuals(self) -> pd.Series[float]:
        return self.per_row(self.design.collect(lambda block: self._row_parts(block)[1]), "deviance_residual")

    @property
    def pearson_residuals(self) -> pd.Series[float]:
        return self.per_row(self.design.collect(lambda block: self._row_parts(block)[2]), "pearson_residual")

    def response_scale(self) -> Scale:
        link = self._outcome.family.link
        return Scale(link.inverse, link.slope)

    def weighted_cholesky(self) -> Cholesky:
        return self._factor

    def deletion(self) -> Deletion:
        from betahat.diagnostics.influence import Deletion

        fixed, norm = self._outcome.family.fixed_dispersion, math.sqrt(self.deviance)
        return Deletion(
            self.design, self._row_parts, self._factor.root, norm, self.df_resid, math.sqrt(self.dispersion), fixed
        )

    def scores(self) -> Scores:
        outcome, coef = self._outcome, self.estimates.working.coef
        classical = Covariance(
            math.sqrt(self.dispersion), math.inf if outcome.family.fixed_dispersion else self.df_resid
        )

        def of_block(block: Block) -> tuple[Array, Array]:
            return outcome.rows(block, block.with_offset(block.x.times(coef)))[1:]

        return Scores(self.design, of_block, self._factor.root, classical, self.nobs, self._factor.growth)

    def resampler(self) -> Resampler:
        from betahat.resampling.draws import RefitResampler

        return RefitResampler(self.design, self.estimates.user.root.shape[1], self._refit, None)

    def _refit(self, rows: Rows, plain: Cholesky) -> Estimates:
        family = replace(self._outcome.family, theta=math.inf) if self._theta_estimated else self._outcome.family
        outcome = Outcome(family, self._outcome.level_values)
        found = estimate_glm(self.design, rows, plain, outcome, self.firth, self._theta_estimated)
        return found.estimates(self.estimates.covariance)[0]

    def _profiler(self) -> Profiler:
        return Profiler(
            self.design, self._outcome, self._weight, self.firth, self.estimates.working.coef, self.deviance
        )

    def anova(self, type: int = 2) -> pd.DataFrame:
        """The analysis of deviance: a likelihood-ratio test for each term. Under a robust covariance, Wald tests."""
        if self.estimates.covariance.is_sandwich:
            return super().anova(type)
        with blas_threads_for(len(self.estimates.names), self.nobs), np.errstate(all="ignore"):
            dfs, changes = self._profiler().term_deviances(type, self.margins)
        tests = [Test.chi_square(_scaled(change, self.dispersion), df) for df, change in zip(dfs, changes, strict=True)]
        columns = {
            "df": np.array([*dfs, self.df_resid]),
            "deviance": np.array([*changes, self.deviance]),
            "statistic": np.array([*(test.statistic for test in tests), math.nan]),
            "p_value": np.array([*(test.p_value for test in tests), math.nan]),
        }
        return term_table(columns, [*self.terms, "Residual"], self.design.schema.layout, type)

    def profile_intervals(self, level: float = 0.95) -> pd.DataFrame:
        """The coefficients' profile-likelihood intervals, which hold up in small samples and under separation."""
        check_probability("level", level)
        if self.estimates.covariance.is_sandwich:
            raise BetahatError(
                "A profile likelihood trusts the family, so it cannot use a robust covariance. Use table()."
            )
        drop = Test.chi_square(0, 1).critical_value(1 - level) * self.dispersion
        with blas_threads_for(len(self.estimates.names), self.nobs), np.errstate(all="ignore"):
            lower, upper = self._profiler().intervals(self.coef_array(), self.coef_columns()["se"], self._limits, drop)
        return table({"lower": lower, "upper": upper}, self.coef_index)

    def _likelihood_ratio(self, smaller: GlmFit) -> Test:
        if self.firth or smaller.firth:
            raise BetahatError(
                "Firth's penalty differs between the fits. Use anova() on the larger, which keeps it the same."
            )
        # Negative binomial deviances at different shapes are not comparable.
        change = 2 * (self.loglik - smaller.loglik) if self.theta else smaller.deviance - self.deviance
        return Test.chi_square(_scaled(max(change, 0), self.dispersion), self.rank - smaller.rank)

    def precision_times(self, values: Array) -> Array:
        return np.asarray(
            values * self.design.collect(lambda block: self._outcome.rows(block, self.block_linear(block))[2])
        )

    @property
    def model_name(self) -> str:
        return f"Generalised linear model ({self.family}, {self.link} link{', Firth' * self.firth})"

    def statistics(self) -> dict[str, float]:
        names = ["deviance", "null_deviance", "dispersion", *(["theta"] if self.theta else []), "loglik", "aic", "bic"]
        return {name: getattr(self, name) for name in names}

    def describe(self) -> Description:
        facts, levels = (
            [self.design.describe_rows()],
            self.design.schema.levels[-1] if self._outcome.level_values else (),
        )
        if len(levels) == 2 and not isinstance(levels[1], bool):
            facts.append(f"Success: {self.design.plan.response_label} = {levels[1]}")
        words = [
            f"deviance = {number(self.deviance, 5)} on {self.df_resid:,} df (null {number(self.null_deviance, 5)})"
        ]
        if self.theta or not self._outcome.family.fixed_dispersion:
            words.append(f"theta = {number(self.theta)}" if self.theta else f"dispersion = {number(self.dispersion)}")
        if not math.isnan(self.aic):
            words.append(f"AIC = {number(self.aic, 5)}")
        if self._separation_note:
            notes = [self._separation_note, *([f"Aliased: {', '.join(self.aliased[:8])}"] if self.aliased else [])]
        else:
            notes = describe_confounding(self.estimates, self.design)
        return Description(facts, ["   ".join(words)], notes)


def _scaled(change: float, dispersion: float) -> float:
    return change / dispersion if dispersion else math.nan
