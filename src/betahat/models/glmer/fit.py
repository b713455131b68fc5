"""The result of `glmer`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from scipy.linalg import block_diag

from betahat.arrays import Array
from betahat.data.source import Source
from betahat.errors import BetahatError, DataError, check_probability, listing
from betahat.inference.prediction import Predictor, new_rows
from betahat.linalg.rows import Block
from betahat.models.base.protocols import Description, statistic_lines
from betahat.models.glm.family_fit import FamilyFit
from betahat.models.glm.likelihood import Outcome
from betahat.models.glmer.estimation import GlmerSolution, MixedData
from betahat.models.glmer.prediction import GlmerPredictor, Posterior
from betahat.models.mixed.effects import ConditionalVariance, HasRandomEffects, RandomEffects
from betahat.models.mixed.prediction import EffectsPredictor, random_columns

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from betahat.resampling.draws import Resampler
    from betahat.resampling.results import Bootstrap

_ENOUGH_LEVELS = 30
"""From so many levels on, a 5% z test between them rejects less than 7% of the time."""
_LATENT_VARIANCES = {"logit": math.pi**2 / 3, "probit": 1.0, "cloglog": math.pi**2 / 6}
"""Those of the logistic, normal and extreme-value errors whose distribution functions are the inverse links."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GlmerFit(HasRandomEffects, FamilyFit):
    """A generalised linear mixed model. Its fitted values and residuals include the levels' predicted effects.

    The coefficients are conditional: they compare rows that have the same effects.
    """

    loglik: float
    """The marginal log-likelihood, with its constants."""
    nodes: int
    """The number of quadrature nodes; 1 for Laplace's approximation."""
    iterations: int
    """The number of quasi-Newton steps."""
    random: RandomEffects
    """The random part."""
    _variances: Sequence[Array]
    _posterior: Posterior | None

    saved_as: ClassVar[str] = "glmer"

    @property
    def parameter_count(self) -> int:
        """The coefficients, the random terms' variances and covariances, and an estimated θ."""
        return self.rank + self.random.parameter_count + self._theta_estimated

    @property
    def icc(self) -> float:
        """For a binomial model: the random terms' share of the variance of the latent response behind the link.

        It is NaN for counts, whose own variance depends on their mean.
        """
        return self.random.mean_variance / (self.random.mean_variance + _LATENT_VARIANCES.get(self.link, math.nan))

    def conditional_variance(self) -> ConditionalVariance:
        return lambda place, row: np.einsum("i,ijl,j->l", row, self._variances[place], row)

    def block_linear(self, block: Block) -> Array:
        """The linear predictor of a block of rows, with the offset and the levels' predicted effects."""
        return super().block_linear(block) + self.random.linear(block)

    def predictor(
        self, new: Any, interval: str | None, level: float, weights: Any, scale: str | None, random: bool = True
    ) -> tuple[Predictor, Source | None]:
        if new is not None and random:
            names = [*self.design.plan.columns_for_new_rows, *random_columns(self.design.schema)]
            new = new_rows(new, list(dict.fromkeys(names)), plain=False)
        plain, source = super().predictor(new, interval, level, weights, scale)
        if not random:
            return plain, source
        shared = {name: getattr(plain, name) for name in ("schema", "estimates", "level", "error", "scale")}
        if interval is None:
            return EffectsPredictor(**shared, random=self.random), source
        if self._posterior is None:
            raise DataError(
                "An interval that includes the levels' effects needs the rows of the data, and a saved fit holds none. "
                "Use random=False, or fit the model again."
            )
        return GlmerPredictor(**shared, random=self.random, posterior=self._posterior), source

    def predict(
        self,
        new: Any = None,
        interval: str | None = None,
        level: float = 0.95,
        weights: Any = None,
        scale: str | None = None,
        random: bool = True,
    ) -> Any:
        """Predicted means for `new` rows, or for those fitted: NaN where a row is incomplete or not estimable.

        Parameters
        ----------
        new, interval, level, weights, scale
            As after `glm`.
        random
            Whether to add the predicted effects of the rows' levels. A level that the fit has not seen has the
            effect 0. With False every effect is 0, which gives the mean in a typical level and not that over all.
        """
        return self.predictions(*self.predictor(new, interval, level, weights, scale, bool(random)), interval)

    def _rows(self) -> MixedData:
        return MixedData.of(self.design, [own.terms for own in self.random.groupings])

    def _refit(self, rows: MixedData, nodes: int, level_values: tuple[float, ...]) -> GlmerSolution:
        family = replace(self._outcome.family, theta=math.inf) if self._theta_estimated else self._outcome.family
        return rows.estimate(Outcome(family, level_values), nodes, self._theta_estimated)

    def loglik_with(self, nodes: int) -> float:
        """The highest log-likelihood under quadrature with so many `nodes`. For another number it fits again."""
        if nodes == self.nodes:
            return self.loglik
        return self._refit(self._rows(), nodes, self._outcome.level_values).maximum.loglik

    def variance_intervals(self, level: float = 0.95) -> pd.DataFrame:
        """Profile-likelihood intervals for each variance and correlation.

        The limits of a standard deviation are the square roots of those of its variance.

        Parameters
        ----------
        level
            The confidence level.
        """
        from betahat.models.glmer.profile import variance_intervals

        check_probability("level", level)
        return variance_intervals(self._refit(self._rows(), self.nodes, self._outcome.level_values), level)

    def resampler(self) -> Resampler:
        from betahat.resampling.draws import ParametricResampler, usable_coefficients

        rows, outcome, family = self._rows(), self._outcome, self._outcome.family
        block, (y, weights) = rows.block, outcome.observed(rows.block)
        if weights is not None and family.kind != "binomial":
            raise BetahatError("New counts cannot be drawn for weighted rows. Repeat the rows in place of weights=.")
        fixed = block.with_offset(block.x.times(self.estimates.working.coef))
        separated = np.zeros(len(y), bool) if outcome.separation is None else outcome.separation.sides(block) != 0

        def refit(rng: np.random.Generator) -> Array:
            eta = fixed
            for own, columns in zip(self.random.groupings, rows.columns, strict=True):
                effects = block_diag(*own.roots) @ rng.standard_normal((len(columns.columns), columns.count))
                eta = eta + (columns.columns * effects[:, columns.codes]).sum(axis=0)
            drawn = np.where(separated, y, family.draw(rng, family.link.inverse(eta * ~separated), weights))
            found = self._refit(replace(rows, block=replace(block, response=drawn, weights=weights)), self.nodes, ())
            coef = usable_coefficients(found.estimates, self.estimates.user.root.shape[1])
            return np.concatenate([coef, found.estimates.user.spreads])

        return ParametricResampler(self.design, 2 * len(self.estimates.names), refit)

    def bootstrap(
        self, reps: int = 999, kind: str = "parametric", cluster: Any = None, seed: int | None = None
    ) -> Bootstrap:
        """Fit the model again, variances included, on `reps` responses drawn from the fitted model.

        Its table compares each z statistic with those of the refits, which holds its level with few levels too.

        Parameters
        ----------
        reps
            The number of responses.
        kind
            "parametric": new normal effects for the levels, and new responses from the family.
        cluster
            Not for mixed models, whose random terms describe the clusters.
        seed
            Makes the draws repeatable.
        """
        if kind != "parametric" or cluster is not None:
            raise BetahatError('A mixed model draws new effects: use bootstrap(kind="parametric") without cluster=.')
        return super().bootstrap(reps, kind, None, seed)

    def plot(self, ax: Any = None) -> Figure:
        """The deviance residuals against the fitted means and their Q-Q plot, and a Q-Q plot for each random effect.

        Parameters
        ----------
        ax
            Axes to draw on: one for each panel, or one to be split.
        """
        from betahat.present.effect_plots import mixed_panels

        return mixed_panels(self.fitted, self.deviance_residuals, np.ones(self.design.count), self.random_effects, ax)

    @property
    def model_name(self) -> str:
        return f"Generalised linear mixed model ({self.family}, {self.link} link)"

    def statistics(self) -> dict[str, float]:
        return {
            name: getattr(self, name) for name in [*(["theta"] if self.theta else []), "icc", "loglik", "aic", "bic"]
        }

    def describe(self) -> Description:
        method = "Laplace's approximation" if self.nodes == 1 else f"adaptive quadrature with {self.nodes} nodes"
        facts = [*self.response_facts(), *self.random.facts(), f"Likelihood: {method}"]
        notes = [*self.estimability_notes(), *self.random.notes()]
        if few := [own.terms.label for own in self.random.groupings if own.terms.levels.size < _ENOUGH_LEVELS]:
            notes.append(
                f"With fewer than {_ENOUGH_LEVELS} levels of {listing(few)}, the z test of an effect that is judged "
                "between the levels rejects too often. bootstrap().table() allows for that."
            )
        return Description(facts, statistic_lines(self.statistics()), notes, [self.random.grid()])
