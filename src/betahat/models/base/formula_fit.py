"""What every fit with a linear predictor adds: its design, predictions, marginal means and tests by term."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.arrays import Array, series
from betahat.data.columns import Column
from betahat.data.levels import similar_levels_note
from betahat.data.source import Source
from betahat.data.table import reduce_chunk
from betahat.design.design import Design
from betahat.errors import BetahatError, check_choice, check_probability
from betahat.formula.learning import with_lags
from betahat.inference.anova import wald_table
from betahat.inference.confounding import describe_confounding
from betahat.inference.covariance import Covariance
from betahat.inference.estimates import Estimates
from betahat.inference.functions import warn_of_undefined
from betahat.inference.means.averaging import Margins, margins_of
from betahat.inference.prediction import COLUMNS, NewError, Predictor, new_rows
from betahat.inference.scales import Scale, Scales
from betahat.inference.tables import columns_by_term, prediction_table
from betahat.linalg.cholesky import Cholesky
from betahat.linalg.rows import Block
from betahat.models.base.fit import Fit
from betahat.models.base.protocols import Description, statistic_lines
from betahat.present.summary import Summary
from betahat.present.terms import TermColumns
from betahat.runtime.threads import add

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from betahat.inference.effects.average import Effects
    from betahat.inference.effects.variables import Variable
    from betahat.inference.means.means import Means


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FormulaFit(Fit):
    """A fit with a linear predictor. A model supplies its `design`."""

    design: Design
    """The formula bound to the data: the columns' definitions, and the rows if the fit still has them."""

    @property
    def formula(self) -> str:
        """The formula as it was given."""
        return self.design.plan.formula.text

    @property
    def terms(self) -> list[str]:
        """The labels of the terms, without the intercept."""
        return self.design.plan.labels

    def block_linear(self, block: Block) -> Array:
        """The linear predictor of a block of rows, offset included."""
        return block.with_offset(block.x.times(self.estimates.working.coef))

    def block_observed(self, block: Block) -> Array:
        """The response of a block of rows, on the scale of the fitted values."""
        return block.response

    def block_residuals(self, block: Block) -> Array:
        """Observed less fitted values in a block of rows. A model overrides this where it can keep more digits."""
        return np.asarray(self.block_observed(block) - self.block_linear(block))

    def block_fitted(self, block: Block) -> Array:
        """The fitted values of a block of rows."""
        return np.asarray(block.response - self.block_residuals(block))

    def common_sigma(self) -> float | None:
        """The standard deviation of any new row's error, where all have the same and are taken as normal."""
        return None

    def per_row(self, values: Array, name: str) -> pd.Series[float]:
        """A value for each row used, as a Series with the data's own row labels."""
        return series(values, self.design.index(), name, copy=False)

    @property
    def fitted(self) -> pd.Series[float]:
        """The fitted value of each row used."""
        return self.per_row(self.design.collect(self.block_fitted), "fitted")

    @property
    def residuals(self) -> pd.Series[float]:
        """The response minus the fitted values."""
        return self.per_row(self.design.collect(self.block_residuals), "residual")

    def design_matrix(self) -> pd.DataFrame:
        """X, on the rows used."""
        import pandas as pd

        return pd.DataFrame(self.design.raw_matrix().T, self.design.index(), self.coef_index.rename(None), copy=False)

    def scales(self) -> Scales:
        """The scales of the linear predictor and of the response. A model with a link adds its family."""
        return Scales(self.design)

    def term_columns(self) -> list[TermColumns]:
        """Which coefficients belong to each term."""
        return columns_by_term(self.design.schema.layout)

    def _prediction_scale(self, scale: str | None, of_new_row: bool) -> Scale:
        check_choice("scale", scale, ("link", "response", "mean", None))
        scales = self.scales()
        if scale != "mean":
            return scales.named(scale)
        if not scales.is_transformed and not scales.quantiles:
            return scales.response
        if not scales.has_additive_errors:
            self.refuse('scale="mean"', "errors that add to the transformed response, as those of lm() do")
        from betahat.inference.smearing import smeared

        return smeared(scales.response, self.design, self.block_residuals, of_new_row)

    def new_error(self, source: Source | None, weights: Any) -> tuple[NewError, Source | None]:
        """The spread of a new row's own error, and `source` with any columns that it needs."""
        raise BetahatError(
            'A prediction interval needs normal errors, which this model does not assume. Use interval="confidence".'
        )

    def predictor(
        self, new: Any, interval: str | None, level: float, weights: Any, scale: str | None
    ) -> tuple[Predictor, Source | None]:
        """What predicts a block of rows under the options of `predict`, and the `new` rows as a source."""
        check_choice("interval", interval, ("confidence", "prediction", None))
        check_probability("level", level)
        plan = self.design.plan
        source = error = None
        if new is not None:
            plain = not plan.offsets and all(variable.node.kind == "name" for variable in plan.variables)
            fitted = self.design.source.names if self.design.has_rows else ()
            source = new_rows(new, plan.columns_for_new_rows, plain, fitted)
            source = with_lags(plan.lags, source, self.design.schema.reader.state)
        if interval == "prediction":
            error, source = self.new_error(source, weights)
        back = self._prediction_scale(scale, interval == "prediction")
        predictor = Predictor(self.design.schema, self.estimates, level if interval else None, error, back)
        return predictor.prepared(self.design.count if source is None else getattr(source, "size", np.inf)), source

    def predict(
        self,
        new: Any = None,
        interval: str | None = None,
        level: float = 0.95,
        weights: Any = None,
        scale: str | None = None,
    ) -> Any:
        """Predictions for `new` rows, or for those fitted: NaN where a row is incomplete or not estimable.

        Parameters
        ----------
        new
            A table, a file, a dict of columns or single values, or a list of dicts.
        interval
            "confidence" for the limits of the prediction itself, or "prediction" for those of a new row's response.
            With either, the result is a table and not a Series.
        level
            The confidence level.
        weights
            The new rows' weights, which a prediction interval after a weighted fit needs.
        scale
            By default that of the fitted values. "link" keeps to the linear predictor. "response" undoes the link and
            then a transform such as log(y), where it gives medians. "mean" gives the mean of y instead, by Duan's
            smearing.
        """
        return self.predictions(*self.predictor(new, interval, level, weights, scale), interval)

    def predictions(self, predictor: Predictor, source: Source | None, interval: str | None) -> Any:
        """The result of `predict`, from that of `predictor`."""
        if source is None:
            parts = self.design.reduce(
                lambda block: [predictor.of_block(block)], extra=predictor.extra, dense=predictor.needs_dense
            )
            rows, index = np.hstack(parts), self.design.index()
        else:
            rows = predictor.of_source(source)
            index = source.labels(np.ones(rows.shape[1], bool))
        if interval is None or (level := predictor.level) is None:
            return series(rows[0], index, "estimate", copy=False)
        warn_of_undefined(self.estimates.covariance, rows[0], rows[1])
        return prediction_table(rows, index, predictor.scale, interval, level, self.estimates.covariance)

    def predict_in_batches(
        self, new: Any, interval: str | None, level: float, weights: str | None, scale: str | None, keep: Sequence[str]
    ) -> Iterator[dict[str, Column]]:
        """`predict` in bounded memory, with the columns in `keep` beside it."""
        predictor, source = self.predictor(new, interval, level, weights, scale)
        assert source is not None
        names = predictor.columns_read(source)
        source.expect(text=[source.with_option("keep", name)[1] for name in keep if name not in names])
        for chunk in source.chunks(list(dict.fromkeys([*names, *keep]))):
            rows = np.hstack(reduce_chunk(chunk, lambda part: [predictor.of_chunk(part)], add, predictor.chunk_rows))
            kept = {f"{name}_" if name in COLUMNS else name: chunk.columns[name] for name in keep}
            yield kept | dict(zip(COLUMNS, rows, strict=False))

    def margins(self) -> Margins:
        """The covariates' means and the factors' cell counts, which marginal means need."""
        return margins_of(self.design)

    def means(
        self,
        factors: str | Sequence[str] | None = None,
        by: str | Sequence[str] | None = None,
        at: Mapping[str, Any] | None = None,
        weights: str = "equal",
        scale: str | None = "link",
    ) -> Means:
        """Estimated marginal means: the model's predictions, averaged over the factors that are not named.

        Parameters
        ----------
        factors
            The variables whose levels get a mean each.
        by
            Variables within whose levels the means are compared.
        at
            Values of covariates, which are otherwise at their means, or the levels of factors to use.
        weights
            "equal", or "proportional" to the rows at the levels that are averaged over.
        scale
            "link" for the linear scale. "response" undoes the link and then the response's transform, and turns
            contrasts on a log or logit scale into ratios. None undoes only the link.

        Examples
        --------
        >>> bh.lm("log(y) ~ dose * sex", trial).means("dose", by="sex", scale="response").pairs()
        """
        check_choice("scale", scale, ("link", "response", None))
        from betahat.inference.means.means import Means
        from betahat.inference.means.reference_grid import ReferenceGrid, as_names

        within, shown, scales = as_names(by), as_names(factors), self.scales()
        grid = ReferenceGrid(self.design.schema, self.margins(), (*within, *shown), at, weights)
        back, ratio = scales.named(scale), scales.ratio if scale == "response" else None
        return Means(grid.means(self.estimates), grid.cells, shown, within, scales.linear, back, ratio, grid.facts)

    def slopes(
        self, x: str, by: str | Sequence[str] | None = None, at: Mapping[str, Any] | None = None, weights: str = "equal"
    ) -> Means:
        """The derivative of the linear predictor by a covariate, on the same grid as `means`.

        Parameters
        ----------
        x
            The covariate.
        by
            The variables whose levels get a slope each. Contrasts compare these levels.
        at, weights
            As for `means`.
        """
        from betahat.inference.means.means import Means
        from betahat.inference.means.reference_grid import ReferenceGrid, as_names

        grid, linear = (
            ReferenceGrid(self.design.schema, self.margins(), as_names(by), at, weights),
            self.scales().linear,
        )
        functions = grid.slopes(self.estimates, x)
        return Means(functions, grid.cells, as_names(by), (), linear, linear, None, grid.facts, x)

    def marginal_effects(
        self,
        variables: str | Sequence[str] | None = None,
        by: str | Sequence[str] | None = None,
        level: float = 0.95,
        scale: str | None = None,
    ) -> pd.DataFrame:
        """The effect of each variable on the prediction, averaged over the rows fitted.

        A numeric variable gets a derivative, a 0/1 variable the change from 0 to 1, and each level of a factor the
        change from the reference level. Every term that holds the variable counts, whether interaction or transform.

        Parameters
        ----------
        variables
            The variables whose effects to show; by default all.
        by
            Factors or other columns, within whose levels the effects are averaged.
        level
            The confidence level of the intervals.
        scale
            By default that of the fitted values, such as probabilities. "link" and "response" are as for `predict`.

        Examples
        --------
        >>> bh.glm("low ~ age * race + log(lwt)", births, family="binomial").marginal_effects()
        """
        check_choice("scale", scale, ("link", "response", None))
        check_probability("level", level)
        from betahat.inference.effects.table import effects_table
        from betahat.inference.effects.variables import chosen_variables
        from betahat.inference.means.reference_grid import as_names

        shown, within, design = self.scales().named(scale), as_names(by), self.design
        given = None if variables is None else as_names(variables)
        chosen, notes = chosen_variables(design.schema, design.source.names, given)
        return effects_table(
            self.average_effects(shown, chosen, within),
            self.estimates,
            shown.quantity,
            within,
            level,
            [*notes, *self.notes],
        )

    def average_effects(self, scale: Scale, variables: Sequence[Variable], by: Sequence[str]) -> Effects:
        """The values and gradients behind `marginal_effects`. A model with further effects overrides this."""
        from betahat.inference.effects.average import LinearPredictor, average_effects

        predictor = LinearPredictor(self.design, self.estimates.working.coef, self.block_linear, self.block_counts)
        return average_effects(predictor, scale, variables, by)

    def block_counts(self, block: Block) -> Array | None:
        """How many members of the population each row of a block stands for; None for one each."""
        return block.weights if self.has_sampling_weights else block.freq

    def anova(self, type: int = 2) -> pd.DataFrame:
        """A Wald test for each term of the formula.

        Parameters
        ----------
        type
            1 tests each term after the terms before it. 2 tests it after all terms that do not contain it. 3 tests
            its contrasts of equally weighted cell means, with covariates at zero.
        """
        self.require_inference("An ANOVA table")
        return wald_table(self.design.schema.layout, self.estimates, type, self.margins)

    def plot_fit(
        self, x: str | None = None, by: str | None = None, level: float = 0.95, ax: Axes | None = None
    ) -> Figure:
        """Plot the fitted curve over the data, with its bands. Other variables are held as in `means`.

        Parameters
        ----------
        x
            The numeric variable along the horizontal axis.
        by
            A factor, each of whose levels gets its own curve.
        level
            The confidence level of the bands.
        ax
            The matplotlib axes to draw into. By default a new figure is made.
        """
        from betahat.models.base.curve_plot import plot_curve

        return plot_curve(self, x, by, level, ax)

    def plot(self, ax: Any = None) -> Figure:
        """Plot the residuals against the fitted values, into `ax` or a new figure."""
        from betahat.present.residual_plots import residual_scatter

        return residual_scatter(self.fitted, self.residuals, ax)

    def describe(self) -> Description:
        confounding = describe_confounding(self.estimates, self.design)
        return Description([self.design.describe_rows()], statistic_lines(self.statistics()), confounding)

    def summary(self, level: float = 0.95) -> Summary:
        """What `print(fit)` shows, with intervals at this confidence `level`."""
        summary, schema = super().summary(level), self.design.schema
        factors = zip(schema.reader.factor_specs, schema.levels, strict=False)
        similar = [note for factor, levels in factors if (note := similar_levels_note(factor.label, levels))]
        return replace(summary, notes=[*summary.notes, *similar])


def target_estimates(
    design: Design, factor: Cholesky, coef: Array, covariance: Covariance | Callable[[], Covariance]
) -> Estimates:
    """The estimates from coefficients for the target, which is the response less a constant."""
    schema = design.schema
    if schema.layout.constant is not None:
        coef = coef + schema.reader.centring.targets[0] * schema.layout.constant
    return Estimates.of(schema.names, schema.basis, factor, coef, covariance)
