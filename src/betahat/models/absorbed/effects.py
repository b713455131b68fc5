"""What any fit gains from absorbed effects: the effects themselves, and predictions that include them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.arrays import Array
from betahat.data.source import Source
from betahat.design.absorbed import AbsorbedDesign, WithinMatrix
from betahat.errors import BetahatError
from betahat.inference.effects.absorbed import with_levels_eliminated
from betahat.inference.effects.average import Effects, LinearPredictor, average_effects
from betahat.inference.effects.variables import Variable
from betahat.inference.level_effects import AbsorbedPredictor, LevelEffects
from betahat.inference.means.means import Means
from betahat.inference.prediction import Predictor, new_rows
from betahat.inference.scales import Scale
from betahat.linalg.absorb.within import level_values
from betahat.linalg.rows import Block
from betahat.models.base.protocols import Description

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from betahat.models.base.formula_fit import FormulaFit as _Fit
else:
    _Fit = object


class AbsorbedEffects(_Fit):
    """Joins a `FormulaFit` whose design came from `absorb`. It stands first among the bases."""

    design: AbsorbedDesign
    level_effects: LevelEffects

    @property
    def effects(self) -> dict[str, pd.Series[float]]:
        """One solution for the absorbed effects: a Series over the levels of each term.

        A term `firm[t]` has its levels under "firm" and their slopes under "firm[t]". The first term carries the
        constant, and each later one is 0 at the first level of each connected set. Only differences within a
        connected set mean anything.
        """
        return self.level_effects.by_term(self.design.schema, self.estimates)

    def describe(self) -> Description:
        description = super().describe()
        description.facts.insert(1, self.design.absorbed.describe())
        return description

    def fit_on_effects(self, values: Array) -> Array:
        """The least-squares fit of k x n values on the absorbed effects alone, under the fit's working weights."""
        weights = self.precision_times(np.ones((1, self.design.count)))[0]  # type: ignore[attr-defined]
        return self.design.absorbed.projection(self.design.level_columns(), weights)(values)

    def means(
        self,
        factors: str | Sequence[str] | None = None,
        by: str | Sequence[str] | None = None,
        at: Mapping[str, Any] | None = None,
        weights: str = "equal",
        scale: str | None = "link",
    ) -> Means:
        """Estimated marginal means, as for any fit, at the average of the absorbed effects over the rows.

        A robust covariance says nothing of that average, so only contrasts of the means then have standard errors.

        Parameters
        ----------
        factors, by, at, weights, scale
            As in `FormulaFit.means`.
        """
        found = super().means(factors, by, at, weights, scale)
        return found.with_functions(self.level_effects.at_average, "The absorbed effects are averaged over the rows")

    def plot(self, ax: Any = None) -> Figure:
        """Draw the model's usual plot into `ax`, or only its residuals where the leverages cannot be computed."""
        from betahat.present.residual_plots import residual_scatter

        if self.design.absorbed.no_leverage:
            return residual_scatter(self.fitted, self.residuals, ax)
        return super().plot(ax)

    def block_linear(self, block: Block) -> Array:
        """The linear predictor of a block of rows, with their offset and their absorbed effects."""
        linear = super().block_linear(block)
        if isinstance(block.x, WithinMatrix):
            return linear
        return np.asarray(linear + level_values(self.design.absorbed.terms.columns(block), self.level_effects.coef))

    def average_effects(self, scale: Scale, variables: Sequence[Variable], by: Sequence[str]) -> Effects:
        """On a non-linear scale, marginal effects depend on the absorbed effects too."""
        design, coef = self.design.untransformed(), self.estimates.working.coef
        predictor = LinearPredictor(
            design, coef, self.block_linear, self.block_counts, None, design.absorbed.terms.columns
        )
        found = average_effects(predictor, scale, variables, by)
        return (
            with_levels_eliminated(found, design, self.estimates.covariance) if scale.steps and found.labels else found
        )

    def predictor(
        self, new: Any, interval: str | None, level: float, weights: Any, scale: str | None
    ) -> tuple[Predictor, Source | None]:
        plan = self.design.plan
        if new is not None:
            new = new_rows(new, [*plan.columns_for_new_rows, *plan.part_names], False)
        plain, source = super().predictor(new, interval, level, weights, scale)
        if interval is not None and not self.estimates.covariance.is_classical:
            raise BetahatError(
                "An interval needs the variance of the absorbed effects, which a robust covariance leaves out. "
                "Predict from the fit before robust(), or without interval=."
            )
        options = (plain.schema, plain.estimates, plain.level, plain.error, plain.scale)
        return AbsorbedPredictor(*options, design=self.design, effects=self.level_effects), source
