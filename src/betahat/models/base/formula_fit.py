"""What every fit with a linear predictor adds: its design, predictions, marginal means and tests by term."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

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
from betahat.inference.estimates import Estimates, Space
from betahat.inference.functions import warn_of_undefined
from betahat.inference.means.averaging import Margins, margins_of
from betahat.inference.means.means import Means
from betahat.inference.means.reference_grid import ReferenceGrid, as_names
from betahat.inference.prediction import COLUMNS, NewError, Predictor, new_rows
from betahat.inference.scales import Scale, response_scale
from betahat.linalg.cholesky import Cholesky
from betahat.linalg.rows import Block, Rows
from betahat.models.base.fit import Fit
from betahat.present.summary import shortened
from betahat.runtime.threads import add

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from betahat.resampling.draws import Resampler


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FormulaFit(Fit):
    _design: Design

    _usual_scale: ClassVar[str] = "link"
    _resamples_errors: ClassVar[bool] = False

    @property
    def formula(self) -> str:
        return self._design.plan.formula.text

    @property
    def terms(self) -> list[str]:
        """The labels of the terms, without the intercept."""
        return self._design.plan.labels

    def _block_residuals(self, block: Block) -> Array:
        raise NotImplementedError

    def _block_observed(self, block: Block) -> Array:
        return block.response

    def _common_sigma(self) -> float | None:
        """The standard deviation of any new row's error, where all have the same and are taken as normal."""
        return None

    def _with_aliased_at_zero(self) -> Self:
        """The fit with its arbitrary choice among equally good solutions taken as the truth."""
        estimates = self._estimates
        if not estimates.aliased.size:
            return self
        working = Space.determined(self._design.schema.basis.to_working(estimates.user.coef), estimates.working.root)
        return replace(self, _estimates=replace(estimates, working=working))

    def _block_fitted(self, block: Block) -> Array:
        return np.asarray(block.response - self._block_residuals(block))

    def _per_row(self, values: Array, name: str) -> pd.Series[float]:
        return series(values, self._design.index(), name, copy=False)

    @property
    def fitted(self) -> pd.Series[float]:
        return self._per_row(self._design.collect(self._block_fitted), "fitted")

    @property
    def residuals(self) -> pd.Series[float]:
        """The response minus the fitted values."""
        return self._per_row(self._design.collect(self._block_residuals), "residual")

    def design_matrix(self) -> pd.DataFrame:
        """X, on the rows used."""
        import pandas as pd

        return pd.DataFrame(self._design.raw_matrix().T, self._design.index(), self._names.rename(None), copy=False)

    def _response_scale(self) -> Scale | None:
        return response_scale(self._design.plan.responses[0])

    def _scale(self, scale: str | None) -> Scale | None:
        check_choice("scale", scale, ("link", "response", None))
        return self._response_scale() if scale == "response" else None

    def _new_error(self, source: Source | None, weights: Any) -> tuple[NewError, Source | None]:
        raise BetahatError(
            'A prediction interval needs normal errors, which this model does not assume. Use interval="confidence".'
        )

    def _predictor(
        self, new: Any, interval: str | None, level: float, weights: Any, scale: str | None
    ) -> tuple[Predictor, Source | None]:
        check_choice("interval", interval, ("confidence", "prediction", None))
        check_probability("level", level)
        plan = self._design.plan
        source = error = None
        if new is not None:
            plain = not plan.offsets and all(variable.node.kind == "name" for variable in plan.variables)
            fitted = self._design.source.names if self._design.has_rows else ()
            source = new_rows(new, plan.predictor_names, plain, fitted)
        if interval == "prediction":
            error, source = self._new_error(source, weights)
        back = self._scale(scale or self._usual_scale)
        return Predictor(self._design.schema, self._estimates, level if interval else None, error, back), source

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
        predictor, source = self._predictor(new, interval, level, weights, scale)
        if source is None:
            parts = self._design.reduce(
                lambda block: [predictor.of_block(block)], extra=predictor.extra, dense=predictor.needs_dense
            )
            rows, index = np.hstack(parts), self._design.index()
        else:
            rows = predictor.of_source(source)
            index = source.labels(np.ones(rows.shape[1], bool))
        if interval is None:
            return series(rows[0], index, "estimate", copy=False)
        warn_of_undefined(self._estimates.covariance, rows[0], rows[1])
        return table(dict(zip(COLUMNS, rows, strict=True)), index)

    def _predict_in_batches(
        self, new: Any, interval: str | None, level: float, weights: str | None, scale: str | None, keep: Sequence[str]
    ) -> Iterator[dict[str, Column]]:
        """`predict` in bounded memory, with the columns in `keep` beside it."""
        predictor, source = self._predictor(new, interval, level, weights, scale)
        assert source is not None
        names = predictor.columns_read(source)
        source.expect(text=[source.with_option("keep", name)[1] for name in keep if name not in names])
        for chunk in source.chunks(list(dict.fromkeys([*names, *keep]))):
            rows = np.hstack(reduce_chunk(chunk, lambda part: [predictor.of_chunk(part)], add, predictor.chunk_rows))
            kept = {f"{name}_" if name in COLUMNS else name: chunk.columns[name] for name in keep}
            yield kept | dict(zip(COLUMNS, rows, strict=False))

    def _refit(self, rows: Rows, plain: Cholesky) -> Estimates:
        """The same model on other rows, whose factor under their prior weights is `plain`."""
        raise NotImplementedError

    def _resampler(self) -> Resampler:
        from betahat.resampling.draws import RefitResampler

        return RefitResampler(
            self._design,
            self._estimates.user.root.shape[1],
            self._refit,
            self._block_residuals if self._resamples_errors else None,
        )

    def _margins(self) -> Margins:
        return margins_of(self._design)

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
        grid = ReferenceGrid(self._design.schema, self._margins(), (*within, *shown), at, weights)
        title = f"Marginal means of {self._design.plan.response_label}"
        return Means(grid.means(self._estimates), grid.cells, shown, within, title, self._scale(scale))

    def slopes(
        self, x: str, by: str | Sequence[str] | None = None, at: Mapping[str, Any] | None = None, weights: str = "equal"
    ) -> Means:
        """The slope of the linear predictor in `x`, for each level of `by`. Contrasts compare these levels."""
        grid = ReferenceGrid(self._design.schema, self._margins(), as_names(by), at, weights)
        title = f"Slopes of {self._design.plan.response_label} in {x}"
        return Means(grid.slopes(self._estimates, x), grid.cells, as_names(by), (), title)

    def anova(self, type: int = 2) -> pd.DataFrame:
        """A Wald test for each term, of type 1, 2 or 3."""
        return wald_table(self._design.schema.layout, self._estimates, type, self._margins)

    def plot_fit(
        self, x: str | None = None, by: str | None = None, level: float = 0.95, ax: Axes | None = None
    ) -> Figure:
        """The fitted curve in `x` over the data, with its bands, for each level of `by`."""
        from betahat.models.base.views import plot_curve

        return plot_curve(self, x, by, level, ax)

    def plot(self, ax: Any = None) -> Figure:
        """Residuals against fitted values."""
        from betahat.present.residual_plots import residual_scatter

        return residual_scatter(self.fitted, self.residuals, ax)

    def save(self, path: Any) -> None:
        """Write the fit to a JSON file that holds no rows of the data. `betahat.load` reads it."""
        from betahat.saving.files import save

        save(self, path)

    def _kind(self) -> str:
        raise NotImplementedError

    def _title(self) -> str:
        return f"{self._kind()}: {shortened(' '.join(self.formula.split()), 300)}"

    def _facts(self) -> list[str]:
        return [self._design.describe_rows()]

    def _remarks(self) -> list[str]:
        return describe_confounding(self._estimates, self._design)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TargetFit(FormulaFit):
    """A fit of the blocks' `target` by some loss of its residuals."""

    _factor: Cholesky
    _coef: Array

    _resamples_errors: ClassVar[bool] = True

    def _block_residuals(self, block: Block) -> Array:
        return np.asarray(block.target - block.x.times(self._coef))


def target_estimates(
    design: Design, factor: Cholesky, coef: Array, covariance: Covariance | Callable[[], Covariance]
) -> Estimates:
    """The estimates from coefficients for the target, which is the response less a constant."""
    schema = design.schema
    if schema.layout.constant is not None:
        coef = coef + schema.reader.centring.targets[0] * schema.layout.constant
    return Estimates.of(schema.names, schema.basis, factor, coef, covariance)
