"""What every fit with a linear predictor adds: its design, predictions, marginal means and tests by term."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from betahat.arrays import Array, series, table
from betahat.data.columns import Column
from betahat.data.source import Source
from betahat.data.table import reduce_chunk
from betahat.design.design import Design
from betahat.errors import BetahatError, check_choice, check_probability
from betahat.inference.anova import wald_table
from betahat.inference.confounding import describe_confounding
from betahat.inference.covariance import Covariance
from betahat.inference.estimates import Estimates
from betahat.inference.functions import warn_of_undefined
from betahat.inference.means.averaging import Margins, margins_of
from betahat.inference.means.means import Means
from betahat.inference.means.reference_grid import ReferenceGrid, as_names
from betahat.inference.prediction import COLUMNS, NewError, Predictor, new_rows
from betahat.inference.scales import Scale, response_scale
from betahat.linalg.cholesky import Cholesky
from betahat.linalg.rows import Block
from betahat.models.base.fit import Fit
from betahat.models.base.protocols import Description, statistic_lines
from betahat.runtime.threads import add

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FormulaFit(Fit):
    """A fit with a linear predictor. A model supplies its `design`."""

    design: Design
    """The formula bound to the data: the columns' definitions, and the rows if the fit still has them."""

    usual_scale: ClassVar[str] = "link"
    """The scale that `predict` uses by default."""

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

    def response_scale(self) -> Scale | None:
        """The way back from the linear predictor to the response; None where they are on one scale."""
        return response_scale(self.design.plan.responses[0])

    def _scale(self, scale: str | None) -> Scale | None:
        check_choice("scale", scale, ("link", "response", None))
        return self.response_scale() if scale == "response" else None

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
            source = new_rows(new, plan.predictor_names, plain, fitted)
        if interval == "prediction":
            error, source = self.new_error(source, weights)
        back = self._scale(scale or self.usual_scale)
        return Predictor(self.design.schema, self.estimates, level if interval else None, error, back), source

    def predict(
        self,
        new: Any = None,
        interval: str | None = None,
        level: float = 0.95,
        weights: Any = None,
        scale: str | None = None,
    ) -> Any:
        """Predictions for `new` rows, or for those fitted: NaN where a row is incomplete or not estimable.

        With `interval` ("confidence" or "prediction") the result is a table. `scale="response"` undoes a link, or a
        transform such as log(y), where it gives medians; `scale="link"` keeps to the linear scale.
        """
        predictor, source = self.predictor(new, interval, level, weights, scale)
        if source is None:
            parts = self.design.reduce(
                lambda block: [predictor.of_block(block)], extra=predictor.extra, dense=predictor.needs_dense
            )
            rows, index = np.hstack(parts), self.design.index()
        else:
            rows = predictor.of_source(source)
            index = source.labels(np.ones(rows.shape[1], bool))
        if interval is None:
            return series(rows[0], index, "estimate", copy=False)
        warn_of_undefined(self.estimates.covariance, rows[0], rows[1])
        return table(dict(zip(COLUMNS, rows, strict=True)), index)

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
        scale: str = "link",
    ) -> Means:
        """Estimated marginal means of `factors` within each level of `by`, with covariates at their means or `at`."""
        within, shown = as_names(by), as_names(factors)
        grid = ReferenceGrid(self.design.schema, self.margins(), (*within, *shown), at, weights)
        title = f"Marginal means of {self.design.plan.response_label}"
        return Means(grid.means(self.estimates), grid.cells, shown, within, title, self._scale(scale))

    def slopes(
        self, x: str, by: str | Sequence[str] | None = None, at: Mapping[str, Any] | None = None, weights: str = "equal"
    ) -> Means:
        """The slope of the linear predictor in `x`, for each level of `by`. Contrasts compare these levels."""
        grid = ReferenceGrid(self.design.schema, self.margins(), as_names(by), at, weights)
        title = f"Slopes of {self.design.plan.response_label} in {x}"
        return Means(grid.slopes(self.estimates, x), grid.cells, as_names(by), (), title)

    def anova(self, type: int = 2) -> pd.DataFrame:
        """A Wald test for each term, of type 1, 2 or 3."""
        self.require_inference("An ANOVA table")
        return wald_table(self.design.schema.layout, self.estimates, type, self.margins)

    def plot_fit(
        self, x: str | None = None, by: str | None = None, level: float = 0.95, ax: Axes | None = None
    ) -> Figure:
        """The fitted curve in `x` over the data, with its bands, for each level of `by`."""
        from betahat.models.base.curve_plot import plot_curve

        return plot_curve(self, x, by, level, ax)

    def plot(self, ax: Any = None) -> Figure:
        """Residuals against fitted values."""
        from betahat.present.residual_plots import residual_scatter

        return residual_scatter(self.fitted, self.residuals, ax)

    def describe(self) -> Description:
        confounding = describe_confounding(self.estimates, self.design)
        return Description([self.design.describe_rows()], statistic_lines(self.statistics()), confounding)


def target_estimates(
    design: Design, factor: Cholesky, coef: Array, covariance: Covariance | Callable[[], Covariance]
) -> Estimates:
    """The estimates from coefficients for the target, which is the response less a constant."""
    schema = design.schema
    if schema.layout.constant is not None:
        coef = coef + schema.reader.centring.targets[0] * schema.layout.constant
    return Estimates.of(schema.names, schema.basis, factor, coef, covariance)
