"""Least squares with absorbed effects."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from betahat.arrays import Array
from betahat.design.absorbed import AbsorbedDesign
from betahat.design.design import Design
from betahat.inference.level_effects import LevelEffects
from betahat.models.absorbed.effects import AbsorbedEffects
from betahat.models.linear.fit import LinearFit
from betahat.models.linear.solver import least_squares
from betahat.present.numbers import number, proportion

if TYPE_CHECKING:
    import pandas as pd

    from betahat.diagnostics.influence import Deletion
    from betahat.resampling.draws import Resampler


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AbsorbedLinearFit(AbsorbedEffects, LinearFit):
    """A least-squares fit with absorbed effects. `r2`, `aic` and `bic` are those of the dummy columns.

    `f_test`, `anova` and `vif` are of the other terms, given the effects.
    """

    design: AbsorbedDesign
    level_effects: LevelEffects

    @property
    def tss(self) -> float:
        """The total sum of squares about the mean."""
        return self.design.total_norm * self.design.total_norm

    @property
    def r2(self) -> float:
        """`1 - rss / tss`, so it counts what the effects explain; NaN for a constant response."""
        total = self.design.total_norm
        return 1 - (self.solved.residual_norm / total) ** 2 if total else math.nan

    @property
    def adj_r2(self) -> float:
        """R² adjusted for the number of coefficients and effects."""
        return 1 - (1 - self.r2) * (self.nobs - 1) / self.df_resid if self.df_resid > 0 else math.nan

    @property
    def within_r2(self) -> float:
        """The share that the regressors explain of what the effects alone leave."""
        return self.solved.r2

    def criteria(self) -> pd.Series[float]:
        """adj_r2, aic, aicc, bic, press, gcv, aic_per_obs and sc_per_obs, as for the dummy columns."""
        found = super().criteria()
        found["adj_r2"] = self.adj_r2
        return found

    def diagnose(self) -> NoReturn:
        """Not offered: the effects correlate the residuals, which these tests would take for a fault."""
        self.refuse("diagnose()", "the levels as columns, such as C(firm). plot() and robust(cluster=) work as usual")

    def deletion(self) -> Deletion:
        return replace(super().deletion(), absorbed=self.design.absorbed)

    def resampler(self) -> Resampler:
        from betahat.resampling.absorbed import AbsorbedResampler

        self._require_resampling()
        return AbsorbedResampler(self.solved, self.estimates, self.design)

    def _projected(self, design: Design, values: Array) -> Array:
        return np.asarray(super()._projected(design, values) + self.fit_on_effects(values))

    def statistics(self) -> dict[str, float]:
        return super().statistics() | {"within_r2": self.within_r2}

    def _statistic_lines(self) -> list[str]:
        words = [f"sigma = {number(self.sigma)} on {self.df_resid:,} df"]
        if not math.isnan(self.r2):
            words.append(f"R2 = {proportion(self.r2)} (adjusted {proportion(self.adj_r2)})")
        if self.solved.rank and not math.isnan(self.within_r2):
            words.append(f"within R2 = {proportion(self.within_r2)}")
        tests = [line.replace("All terms", "All regressors") for line in super()._statistic_lines()[1:]]
        return ["   ".join(words), *tests]


def fit_absorbed(design: AbsorbedDesign, restrict: Any = None) -> AbsorbedLinearFit:
    """The least-squares fit of a design whose effects have been taken out."""
    solved, estimates = least_squares(design, design, design.moments, restrict)
    return AbsorbedLinearFit(
        estimates=estimates,
        nobs=solved.nobs,
        df_resid=solved.df,
        design=design,
        solved=solved,
        level_effects=LevelEffects.of(design, estimates.working),
    )
