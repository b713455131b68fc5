"""What every fit with a family and a link has, with or without random effects."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from betahat.arrays import Array
from betahat.inference.confounding import describe_confounding
from betahat.inference.scales import Scales
from betahat.linalg.rows import Block
from betahat.models.base.formula_fit import FormulaFit
from betahat.models.base.information import InformationCriteria
from betahat.models.glm.likelihood import Outcome

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FamilyFit(InformationCriteria, FormulaFit):
    """A fit whose mean is the inverse link of its linear predictor, and whose rows may be separated."""

    _outcome: Outcome
    _theta_estimated: bool
    _limits: dict[int, float]
    """The coefficients that diverge: ±inf, or NaN where the sign is not determined."""
    _separation_note: str

    @property
    def family(self) -> str:
        """The name of the response's distribution."""
        return self._outcome.family.name

    @property
    def link(self) -> str:
        """The name of the link function."""
        return self._outcome.family.link_name

    @property
    def theta(self) -> float | None:
        """The negative binomial's shape: the variance is μ + μ² / theta."""
        return self._outcome.family.theta if self.family == "negative_binomial" else None

    @property
    def separated(self) -> list[str]:
        """The coefficients that have no finite estimate."""
        return [self.estimates.names[j] for j in self._limits]

    @property
    def aliased(self) -> list[str]:
        """The names of the columns that depend on earlier ones. Those that diverge are in `separated` instead."""
        return [self.estimates.names[j] for j in self.estimates.aliased.tolist() if j not in self._limits]

    def coef_array(self) -> Array:
        coef = super().coef_array().copy()
        coef[list(self._limits)] = list(self._limits.values())
        return coef

    def block_fitted(self, block: Block) -> Array:
        mean: Array = self._outcome.family.link.inverse(eta := self.block_linear(block))
        if self._outcome.edge:
            limit = np.inf if self.family == "inverse_gaussian" else self.block_observed(block)
            mean = np.where(self._outcome.pinned(block, eta), limit, mean)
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
        """The signed root of each row's part in the deviance."""
        return self.per_row(self.design.collect(lambda block: self._row_parts(block)[1]), "deviance_residual")

    @property
    def pearson_residuals(self) -> pd.Series[float]:
        """Each residual over its standard deviation at dispersion 1."""
        return self.per_row(self.design.collect(lambda block: self._row_parts(block)[2]), "pearson_residual")

    def scales(self) -> Scales:
        return Scales(self.design, self._outcome.family)

    def response_facts(self) -> list[str]:
        """The summary's lines on the rows used, and on which level of a factor response is the success."""
        facts, levels = (
            [self.design.describe_rows()],
            self.design.schema.levels[-1] if self._outcome.level_values else (),
        )
        if len(levels) == 2 and not isinstance(levels[1], bool):
            facts.append(f"Success: {self.design.plan.response_label} = {levels[1]}")
        return facts

    def estimability_notes(self) -> list[str]:
        """The summary's lines on separation and on aliased columns."""
        if not self._separation_note:
            return describe_confounding(self.estimates, self.design)
        return [self._separation_note, *([f"Aliased: {', '.join(self.aliased[:8])}"] if self.aliased else [])]
