"""The result of `lmer`."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from betahat.arrays import Array
from betahat.data.source import Source
from betahat.errors import BetahatError, check_probability
from betahat.inference.anova import wald_table
from betahat.inference.confounding import describe_confounding
from betahat.inference.prediction import NewError, Predictor, new_rows, weighted_error
from betahat.inference.sandwich.scores import Scores
from betahat.inference.smearing import Smeared, residual_points
from betahat.linalg.rows import Block
from betahat.models.base.formula_fit import FormulaFit
from betahat.models.base.information import InformationCriteria
from betahat.models.base.protocols import Description
from betahat.models.mixed.cross_products import CrossProducts
from betahat.models.mixed.effects import ConditionalVariance, HasRandomEffects, RandomEffects
from betahat.models.mixed.prediction import EffectsPredictor, MixedPredictor, random_columns
from betahat.models.mixed.problem import Problem
from betahat.models.mixed.rows import MixedRows, check_clusters
from betahat.models.reml.df import SamplingErrors
from betahat.present.numbers import number, proportion

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from betahat.resampling.draws import Resampler
    from betahat.resampling.results import Bootstrap


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MixedFit(HasRandomEffects, InformationCriteria, FormulaFit):
    """A linear mixed model. Its fitted values and residuals include the levels' predicted effects."""

    method: str
    """Whether the variances were estimated by "reml" or by "ml"."""
    loglik: float
    """Under REML the restricted log-likelihood, which compares only fits with the same fixed terms."""
    random: RandomEffects
    """The random part, in the order of `products`."""
    products: CrossProducts
    theta: Array
    """The covariance parameters, relative to `scale`²."""
    scale: float
    """The estimate of σ, which is tiny and not 0 where the `residual_vanishes`."""
    residual_vanishes: bool
    whitener: Array
    """Takes loadings from the least-squares coordinates of the design to those of `estimates`."""
    sampling_errors: SamplingErrors
    least_squares_norm: float
    """The length of the residuals without any random term."""
    gain: float
    """Twice the log-likelihood ratio against the model without any random term."""
    fixed_variance: float
    """That of Xβ over the rows, relative to `scale`²."""

    @property
    def problem(self) -> Problem:
        """The likelihood that was maximised."""
        groupings = [own.terms for own in self.random.groupings]
        return Problem(groupings, replace(self.products), self.nobs, self.method == "reml")

    @property
    def sigma(self) -> float:
        """The residual standard deviation: that of a row of weight 1, given its levels' effects."""
        return 0.0 if self.residual_vanishes else self.scale

    @property
    def singular(self) -> bool:
        """Whether some variance is estimated as 0, or some effects as fully correlated. That is no failure."""
        return self.random.singular or self.residual_vanishes

    @property
    def parameter_count(self) -> int:
        """The coefficients, the random terms' variances and covariances, and σ²."""
        return self.rank + self.random.parameter_count + 1

    def _variance_shares(self) -> Array:
        """Those of the fixed part, the random part and the errors, for a row of the mean weight."""
        random = sum(np.square(own.working_root / self.scale).sum() for own in self.random.groupings)
        parts = np.array([self.fixed_variance, random, self.nobs / self.design.moments.weight * (self.sigma > 0)])
        return np.asarray(parts / parts.sum())

    @property
    def icc(self) -> float:
        """The intraclass correlation: the random terms' share of the variance that the fixed terms leave.

        With random slopes, their variance is averaged over the rows (Johnson, 2014).
        """
        shares = self._variance_shares()
        return float(shares[1] / shares[1:].sum())

    @property
    def r2_marginal(self) -> float:
        """The share of the response's variance that the fixed terms explain (Nakagawa and Schielzeth, 2013)."""
        return float(self._variance_shares()[0])

    @property
    def r2_conditional(self) -> float:
        """The share of the response's variance that the fixed and random terms explain together."""
        return float(self._variance_shares()[:2].sum())

    def variance_intervals(self, level: float = 0.95) -> pd.DataFrame:
        """Profile-likelihood intervals for each variance and correlation, from the fit's own likelihood.

        The limits of a standard deviation are the square roots of those of its variance.

        Parameters
        ----------
        level
            The confidence level.
        """
        from betahat.models.mixed.profile import variance_intervals

        check_probability("level", level)
        return variance_intervals(self.problem, self.random, self.scale, self.least_squares_norm, level, self.sigma)

    def conditional_variance(self) -> ConditionalVariance:
        covariance, groupings = self.problem.covariance(self.theta), self.random.groupings

        def variance(place: int, row: Array) -> Array:
            size = groupings[place].terms.levels.size
            codes = [np.arange(size) * (t == place) for t in range(len(groupings))]
            columns = [np.zeros((len(own.effects), size)) for own in groupings]
            columns[place] += row[:, None]
            return self.scale**2 * covariance.conditional_variances(codes, columns)

        return variance

    def block_linear(self, block: Block) -> Array:
        """The linear predictor of a block of rows, with the offset and the levels' predicted effects."""
        return super().block_linear(block) + self.random.linear(block)

    def anova(self, type: int = 2) -> pd.DataFrame:
        """An F test for each term, on its own denominator df. A balanced design gives those of its error strata.

        Parameters
        ----------
        type
            1 tests each term after the earlier ones, 2 after all that do not contain it, and 3 after all others.
            The hypotheses are those of least squares.
        """
        return wald_table(self.design.schema.layout, self.estimates, type, self.margins, self.whitener)

    def new_error(self, source: Source | None, weights: Any) -> tuple[NewError, Source | None]:
        return weighted_error(self.scale, self.design.schema.reader.weights, source, weights)

    def predictor(
        self, new: Any, interval: str | None, level: float, weights: Any, scale: str | None, random: bool = True
    ) -> tuple[Predictor, Source | None]:
        if new is not None and (random or interval == "prediction"):
            names = [*self.design.plan.columns_for_new_rows, *random_columns(self.design.schema, random)]
            new = new_rows(new, list(dict.fromkeys(names)), plain=False)
        plain, source = super().predictor(new, interval, level, weights, scale)
        if isinstance(plain.scale, Smeared) and not random:
            # The mean over all levels averages over their effects as well as over the errors.
            errors, shares = residual_points(
                self.design, lambda rows: self.block_residuals(rows) + self.random.linear(rows)
            )
            count = min(own.terms.levels.size for own in self.random.groupings)
            plain = replace(plain, scale=replace(plain.scale, errors=errors, shares=shares, count=count))
        shared = {name: getattr(plain, name) for name in ("schema", "estimates", "level", "error", "scale")}
        if interval is None:
            return EffectsPredictor(**shared, random=self.random, conditional=random), source
        if interval == "confidence" and not random:
            return plain, source
        own: dict[str, Any] = {
            "covariance": self.problem.covariance(self.theta),
            "sampling_errors": self.sampling_errors,
            "whitener": self.whitener,
        }
        return MixedPredictor(**shared, **own, random=self.random, conditional=random, sigma=self.scale), source

    def predict(
        self,
        new: Any = None,
        interval: str | None = None,
        level: float = 0.95,
        weights: Any = None,
        scale: str | None = None,
        random: bool = True,
    ) -> Any:
        """Predictions for `new` rows, or for those fitted: NaN where a row is incomplete or not estimable.

        Parameters
        ----------
        new, interval, level, weights, scale
            As in any fit.
        random
            Whether to add the predicted effects of the rows' levels. A level that the fit has not seen has the
            effect 0, and its variance widens a prediction interval. With False every level is taken as unseen, and
            the new rows need no grouping columns.
        """
        return self.predictions(*self.predictor(new, interval, level, weights, scale, random=bool(random)), interval)

    def rows(self) -> MixedRows:
        """The fit's rows in memory, with their covariance. It draws new responses from the fitted model."""
        return MixedRows(self.design, self.estimates, self.random, self.scale)

    def scores(self) -> Scores:
        """Those of the whitened rows."""
        return self.rows().scores()

    def robust(
        self,
        kind: str | None = None,
        cluster: Any = None,
        lags: int | None = None,
        *,
        time: Any = None,
        group: Any = None,
        strata: Any = None,
    ) -> Self:
        """The same fit with a cluster-robust covariance, which holds even where the random terms are the wrong ones.

        Parameters
        ----------
        kind
            "CR1" to "CR3". By default CR2 with its df for up to 100 clusters, and else CR1.
        cluster
            Independent groups of rows, each made of whole levels of every grouping. By default it is the grouping
            that all others are nested in.
        lags, time, group, strata
            Not for mixed models.
        """
        if any(value is not None for value in (lags, time, group, strata)) or not str(kind or "CR").upper().startswith(
            "CR"
        ):
            raise BetahatError("The rows of a mixed model are correlated within groups. Use robust(cluster=) alone.")
        cluster, loaded = check_clusters(self.design, self.random, cluster)
        return replace(FormulaFit.robust(replace(self, design=loaded), kind, cluster), design=self.design)

    def resampler(self) -> Resampler:
        return self.rows().resampler(self.problem, self.whitener)

    def bootstrap(
        self, reps: int = 999, kind: str = "parametric", cluster: Any = None, seed: int | None = None
    ) -> Bootstrap:
        """Fit the model again, variances included, on `reps` responses drawn from the fitted model.

        Parameters
        ----------
        reps
            The number of responses.
        kind
            "parametric": new normal effects for the levels, and new normal errors.
        cluster
            Not for mixed models, whose random terms describe the clusters.
        seed
            Makes the draws repeatable.
        """
        if kind != "parametric" or cluster is not None:
            raise BetahatError(
                'A mixed model draws new effects and errors: use bootstrap(kind="parametric") without cluster=. '
                "For errors that do not rely on the model, use robust(cluster=)."
            )
        return super().bootstrap(reps, kind, None, seed)

    def plot(self, ax: Any = None) -> Figure:
        """The residuals against the fitted values and their Q-Q plot, and a Q-Q plot for each random effect.

        Parameters
        ----------
        ax
            Axes to draw on: one for each panel, or one to be split.
        """
        from betahat.present.effect_plots import mixed_panels

        roots = np.sqrt(self.design.collect(_weights))
        return mixed_panels(self.fitted, self.residuals, roots / self.scale, self.random_effects, ax)

    @property
    def model_name(self) -> str:
        return f"Linear mixed model ({self.method.upper()})"

    def statistics(self) -> dict[str, float]:
        names = ("sigma", "icc", "r2_marginal", "r2_conditional", "loglik", "aic", "bic")
        return {name: getattr(self, name) for name in names}

    def describe(self) -> Description:
        shares = (
            f"ICC = {proportion(self.icc)}   R2 = {proportion(self.r2_marginal)} by the fixed terms, "
            f"{proportion(self.r2_conditional)} with the random ones"
        )
        figures = {
            "restricted loglik" if self.method == "reml" else "loglik": self.loglik,
            "aic": self.aic,
            "bic": self.bic,
        }
        line = "   ".join(f"{name} = {number(value, 5)}" for name, value in figures.items() if not math.isnan(value))
        notes = [*describe_confounding(self.estimates, self.design), *self.random.notes()]
        if self.residual_vanishes:
            notes.append("The residual variance is estimated as 0: the random terms account for all of the variation.")
        facts = [self.design.describe_rows(), *self.random.facts()]
        return Description(facts, [shares, line], notes, [self.random.grid(self.sigma)])


def _weights(block: Block) -> Array:
    return block.weighted(np.ones(block.size))
