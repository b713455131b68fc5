"""The fit of a generalised linear model."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from betahat.arrays import Array
from betahat.errors import BetahatError, check_probability
from betahat.inference.anova import term_table
from betahat.inference.covariance import Covariance
from betahat.inference.distributions import Test, t_critical
from betahat.inference.estimates import Estimates
from betahat.inference.sandwich.scores import Scores
from betahat.inference.tables import profile_table
from betahat.linalg.cholesky import Cholesky
from betahat.linalg.rows import Block, Rows
from betahat.models.base.diagnostics import Diagnostics
from betahat.models.base.protocols import Description
from betahat.models.glm.estimation import estimate_glm
from betahat.models.glm.family_fit import FamilyFit
from betahat.models.glm.likelihood import Outcome
from betahat.models.glm.likelihood_ratio import Profiler, deviance_rise, deviance_slack
from betahat.present.numbers import number
from betahat.present.terms import large_terms

if TYPE_CHECKING:
    import pandas as pd

    from betahat.diagnostics.influence import Deletion
    from betahat.resampling.draws import Resampler

FEW_FOR_EACH = 10
"""With fewer binary observations for each level's effect, the test of a true 0 rejects more than 6% of the time."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GlmFit(Diagnostics, FamilyFit):
    """A generalised linear model, fitted by maximum likelihood."""

    deviance: float
    """Twice the log-likelihood that the fit lacks beside a perfect one, at dispersion 1."""
    null_deviance: float
    """The deviance of the constant alone, with any offset."""
    dispersion: float
    """1 for the binomial, Poisson and negative binomial; otherwise Pearson's estimate."""
    loglik: float
    """The log-likelihood with its constants; NaN for a quasi family."""
    iterations: int
    """The number of Newton steps."""
    firth: bool
    """Whether the likelihood had Firth's penalty."""
    _factor: Cholesky
    _weight: float

    saved_as: ClassVar[str] = "glm"

    @property
    def parameter_count(self) -> int:
        return self.rank + (self._theta_estimated or not self._outcome.family.fixed_dispersion)

    @property
    def _test_df(self) -> float:
        """n - r where the variance has an estimated parameter, for t and F tests; else infinite, for z and χ²."""
        return self.df_resid if self.parameter_count > self.rank else math.inf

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
        unknown = self.estimates.covariance.unknown if outcome.edge else None
        classical = Covariance(math.sqrt(self.dispersion), self._test_df, unknown=unknown)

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
        coef = self.estimates.working.coef
        return Profiler(self.design, self._outcome, self._weight, self.firth, coef, self.deviance, self._slack())

    def _slack(self) -> float:
        return deviance_slack(self._outcome, self._weight / self.design.count, self.null_deviance)

    @property
    def _deviance_unit(self) -> float:
        """The mean rise in deviance for each df of a true hypothesis.

        Maximum likelihood fits θ as if the residuals had n df, and so understates the variance as RSS / n does.
        """
        if self._theta_estimated and self.theta != math.inf and self.df_resid:
            return self.nobs / self.df_resid
        return self.dispersion

    def _deviance_test(self, rise: float, df: int) -> Test:
        return Test.wald(rise / self._deviance_unit if self._deviance_unit else math.nan, df, self._test_df)

    def anova(self, type: int = 2) -> pd.DataFrame:
        """The analysis of deviance: a likelihood-ratio test for each term, of `type` 1, 2 or 3.

        The rise in deviance without the term is referred to χ². Where a dispersion or θ is estimated, its mean over
        the dispersion, for θ over n / (n - r), is referred to F. Under a robust covariance the tests are Wald's.
        """
        if self.estimates.covariance.is_sandwich:
            return super().anova(type)
        with np.errstate(all="ignore"):
            dfs, changes = self._profiler().term_deviances(type, self.margins)
        tests = [self._deviance_test(change, df) for df, change in zip(dfs, changes, strict=True)]
        columns = {
            "df": np.array([*dfs, self.df_resid]),
            "deviance": np.array([*changes, self.deviance]),
            "statistic": np.array([*(test.statistic for test in tests), math.nan]),
            "p_value": np.array([*(test.p_value for test in tests), math.nan]),
        }
        return term_table(columns, [*self.terms, "Residual"], self.design.schema.layout, type)

    def profile_intervals(self, level: float = 0.95) -> pd.DataFrame:
        """The coefficients' profile-likelihood intervals, which hold up in small samples and under separation.

        A limit is where the deviance over the dispersion has risen by z², or by t² where `table()` uses t, for this
        confidence `level`.
        """
        check_probability("level", level)
        if self.estimates.covariance.is_sandwich:
            raise BetahatError(
                "A profile likelihood trusts the family, so it cannot use a robust covariance. Use table()."
            )
        with np.errstate(all="ignore"):
            lower, upper = self._profile_limits(t_critical((1 - level) / 2, self._test_df) ** 2 * self.dispersion)
        return profile_table(lower, upper, self.coef_index, level, self.scales())

    def _profile_limits(self, drop: float) -> tuple[Array, Array]:
        return self._profiler().intervals(self.coef_array(), self._limits, drop)

    def _likelihood_ratio(self, smaller: GlmFit) -> Test:
        if self.firth or smaller.firth:
            raise BetahatError(
                "Firth's penalty differs between the fits. Use anova() on the larger, which keeps it the same."
            )
        if self._theta_estimated and smaller._theta_estimated:  # deviances at different shapes are not comparable
            rise = deviance_rise(-2 * smaller.loglik, -2 * self.loglik, self._slack())
            df = self.rank - smaller.rank
            return replace(Test.chi_square(rise, df), p_value=self._deviance_test(rise, df).p_value)
        if self.theta != smaller.theta:
            raise BetahatError("The fits differ in theta. Give both the same theta=, or let both estimate it.")
        return self._deviance_test(
            deviance_rise(smaller.deviance, self.deviance, self._slack()), self.rank - smaller.rank
        )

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

    def table_notes(self, level: float) -> list[str]:
        notes = super().table_notes(level)
        if self._outcome.family.kind == "binomial" and not self.firth and self.design.absorbed is None:
            trials = self.nobs if self.has_sampling_weights else self._weight
            notes += [
                f"With {trials / len(columns):.1f} observations for each level of {term}, the other coefficients are "
                "biased away from 0, and their tests reject too often. Absorb the factor, as in y ~ x | id, for "
                "corrected tests and limits."
                for term, columns in large_terms(self.term_columns()).items()
                if trials < FEW_FOR_EACH * len(columns) and len(self.terms) > 1
            ]
        return notes

    def describe(self) -> Description:
        words = [
            f"deviance = {number(self.deviance, 5)} on {self.df_resid:,} df (null {number(self.null_deviance, 5)})"
        ]
        if self.theta or not self._outcome.family.fixed_dispersion:
            words.append(f"theta = {number(self.theta)}" if self.theta else f"dispersion = {number(self.dispersion)}")
        if not math.isnan(self.aic):
            words.append(f"AIC = {number(self.aic, 5)}")
        return Description(self.response_facts(), ["   ".join(words)], self.estimability_notes())
