"""The result of `nls`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.arrays import Array, series
from betahat.data.columns import Column, as_categories, as_numbers
from betahat.data.opening import open_source
from betahat.data.table import Table
from betahat.design.design import Design
from betahat.errors import (
    BetahatError,
    ConvergenceError,
    DataError,
    check_choice,
    check_probability,
)
from betahat.formula.names import CONSTANTS
from betahat.formula.parts import Formula, parse_formula
from betahat.inference.covariance import Covariance
from betahat.inference.distributions import Test, t_critical
from betahat.inference.effects.table import effects_table
from betahat.inference.linear import normal_loglik
from betahat.inference.means.reference_grid import as_names
from betahat.inference.prediction import COLUMNS, new_rows
from betahat.inference.sandwich.scores import Scores
from betahat.inference.scales import Scale, Scales
from betahat.inference.smearing import smeared
from betahat.inference.tables import prediction_table, profile_table
from betahat.linalg.bordered import to_dense
from betahat.linalg.rows import HeldRows
from betahat.models.base.fit import Fit
from betahat.models.base.information import InformationCriteria
from betahat.models.base.protocols import Description, statistic_lines
from betahat.models.nonlinear.effects import curve_effects
from betahat.models.nonlinear.mean_function import MeanFunction
from betahat.models.nonlinear.profile import profile_limits

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from betahat.resampling.draws import Resampler

_SAME_FIT = 1e-8
"""Residual norms that differ by less than this share are equal, as far as the iteration can tell."""
_SAME_ROWS = 1e-14
"""Responses and weights that differ by less than this share are the same."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class NonlinearFit(InformationCriteria, Fit):
    """A curve fitted by least squares. Standard errors rest on its tangent plane at the estimate."""

    formula: str
    iterations: int
    _residual_norm: float
    design: Design
    """Of the response alone: it knows the rows used and their weights."""
    _curve: MeanFunction | None

    @property
    def rss(self) -> float:
        """The weighted residual sum of squares."""
        return self._residual_norm * self._residual_norm

    @property
    def sigma(self) -> float:
        """The residual standard deviation, on `df_resid` degrees of freedom."""
        return self._residual_norm / math.sqrt(self.df_resid)

    @property
    def loglik(self) -> float:
        """The log-likelihood under normal errors."""
        return float(normal_loglik(self._residual_norm, self.nobs, self.design.counts.log_weights))

    @property
    def parameter_count(self) -> int:
        return self.rank + 1

    @property
    def terms(self) -> list[str]:
        """The columns that the curve uses."""
        return curve_variables(parse_formula(self.formula), self.estimates.names, self.design.schema.reader.required)

    @cached_property
    def _observed(self) -> tuple[MeanFunction, Array, Array | None]:
        block = self.design.joined()
        assert self._curve is not None
        return self._curve, block.response, block.weights

    @property
    def fitted(self) -> pd.Series[float]:
        """The curve at each row used."""
        return series(self._observed[0].values(self.estimates.user.coef), self.design.index(), "fitted")

    @property
    def residuals(self) -> pd.Series[float]:
        """The response minus the fitted values."""
        return series(self._observed[1] - self.fitted.to_numpy(), self.design.index(), "residual")

    def predict(
        self,
        new: Any = None,
        interval: str | None = None,
        level: float = 0.95,
        weights: Any = None,
        scale: str | None = None,
    ) -> Any:
        """The curve at `new` rows, or at those fitted.

        With `interval` ("confidence" or "prediction") the result is a table with limits at this `level`, by the delta
        method. A prediction interval after a weighted fit needs the new rows' `weights`. After a response such as
        log(y), `scale="response"` gives the median of y and `scale="mean"` its mean.
        """
        back = self._scale(scale, interval == "prediction")
        check_choice("interval", interval, ("confidence", "prediction", None))
        check_probability("level", level)
        estimates, own = self.estimates, self.design.schema.reader.weights
        if new is None:
            curve, index = self._observed[0], self.design.index()
            weights = self._observed[2] if weights is None else weights
        else:
            source = new_rows(new, self.terms, True)
            if weights is None and own is not None and interval == "prediction":
                if own not in source.names:
                    raise DataError(
                        "A prediction interval after a weighted fit needs the new rows' weights. Give weights=."
                    )
                weights = own
            rows = source.load([*self.terms, *([weights] if isinstance(weights, str) else [])])
            weights = as_numbers(rows.column(weights), weights) if isinstance(weights, str) else weights
            curve = MeanFunction(
                parse_formula(self.formula), estimates.names, rows.chunk(self.terms).columns, rows.size
            )
            index = rows.labels(np.ones(rows.size, bool))
        if interval is None:
            with np.errstate(all="ignore"):
                return series(back.inverse(curve.values(estimates.user.coef)), index, "estimate")
        own_weights = None if interval == "confidence" else np.asarray(1.0 if weights is None else weights, np.float64)
        found = back.applied(dict(zip(COLUMNS, self._intervals(curve, level, own_weights), strict=True)))
        return prediction_table(np.array(list(found.values())), index, back, interval, level, self.estimates.covariance)

    def _scale(self, scale: str | None, of_new_row: bool) -> Scale:
        check_choice("scale", scale, ("link", "response", "mean", None))
        scales = Scales(self.design)
        if scale != "mean" or not scales.is_transformed:
            return scales.named("response" if scale == "mean" else scale)
        residuals, span = self.residuals.to_numpy(), self.design.aligned()
        return smeared(scales.response, self.design, lambda block: residuals[span(block)], of_new_row)

    def _intervals(self, mean: MeanFunction, level: float, weights: Any) -> Array:
        """Estimates, standard errors and limits: for new rows with these `weights`, or without any for their means."""
        estimates = self.estimates
        *slopes, values = mean.with_slopes(estimates.user.coef)
        loadings = np.nan_to_num(np.array(slopes).T) @ estimates.user.root
        se = np.where(np.isnan(values), np.nan, estimates.covariance.se(loadings))
        if weights is not None:
            se = np.hypot(se, self.sigma / np.sqrt(weights))
        margin = se * t_critical((1 - level) / 2, estimates.covariance.dfs(loadings))
        return np.array([values, se, values - margin, values + margin])

    def predict_in_batches(
        self, new: Any, interval: str | None, level: float, weights: str | None, scale: str | None, keep: Sequence[str]
    ) -> Iterator[dict[str, Column]]:
        """`predict` in bounded memory, with the columns in `keep` beside it."""
        source = open_source(new, self.terms)
        options = [name for name in (weights or self.design.schema.reader.weights,) if name and source.holds(name)]
        source.expect(self.terms, [name for name in keep if name not in (*self.terms, *options)])
        for chunk in source.chunks(list(dict.fromkeys([*self.terms, *options, *keep]))):
            found = self.predict(Table.of(chunk.columns, chunk.size), interval, level, weights, scale)
            columns = {
                name: column.to_numpy() for name, column in (found.items() if interval else [("estimate", found)])
            }
            yield {name + "_" * (name in COLUMNS): chunk.columns[name] for name in keep} | columns

    def marginal_effects(
        self, variables: str | Sequence[str] | None = None, by: str | Sequence[str] | None = None, level: float = 0.95
    ) -> pd.DataFrame:
        """The effect of each variable on the curve, averaged over the rows fitted.

        Parameters
        ----------
        variables
            The columns whose effects to show; by default all.
        by
            Columns within whose levels the effects are averaged.
        level
            The confidence level of the intervals.
        """
        curve, within = self._observed[0], as_names(by)
        groups = [as_categories(self.design.with_option("by", name)[0].columns([name])[name]) for name in within]
        chosen = self.terms if variables is None else as_names(variables)
        effects = curve_effects(curve, self.estimates.user.coef, self.se.to_numpy(), chosen, groups)
        return effects_table(effects, self.estimates, self.design.plan.response_label, within, level)

    def scores(self) -> Scores:
        curve, y, weights = self._observed
        rows, root = curve.with_slopes(self.estimates.user.coef), self.estimates.user.root
        roots = 1.0 if weights is None else np.sqrt(weights)
        held = HeldRows.of(
            root.T @ rows[:-1] * roots, (y - rows[-1]) * roots, self.design.positions(), self.design.in_table()
        )
        return Scores(
            held,
            lambda block: (block.target, None),
            np.eye(len(root)),
            Covariance(self.sigma, self.df_resid),
            self.nobs,
        )

    def resampler(self) -> Resampler:
        from betahat.resampling.draws import Resampler

        (curve, y, weights), start = self._observed, self.estimates.user.coef
        roots, fitted = np.ones(len(y)) if weights is None else np.sqrt(weights), curve.values(start)

        def on_rows(rows: Array) -> Array:
            return curve.take(rows).residuals(y[rows], None if weights is None else weights[rows]).minimise(start).point

        def with_errors(errors: Array) -> Array:
            return curve.residuals(fitted + errors / roots, weights).minimise(start).point

        return Resampler(self.design, len(start), on_rows, with_errors, (y - fitted) * roots)

    def profile_intervals(self, level: float = 0.95) -> pd.DataFrame:
        """Intervals that follow the curvature of the model, and so can be lopsided or unbounded.

        A limit is where the residual sum of squares, with the other parameters refitted, has risen by s²t², for the
        t quantile of this confidence `level`.
        """
        check_probability("level", level)
        self._refuse_robust("A profile", "table()")
        (mean, y, weights), user = self._observed, self.estimates.user
        reach = self.sigma * t_critical((1 - level) / 2, self.df_resid)
        lower, upper = profile_limits(
            mean.residuals(y, weights), user.coef, to_dense(user.root), self._residual_norm, reach
        )
        return profile_table(lower, upper, self.coef_index, level, None)

    def compare(self, other: NonlinearFit) -> Test:
        """The F test of the extra sum of squares against `other`. One curve must be a special case of the other."""
        small, large = sorted((self, other), key=lambda fit: fit.rank)
        for fit in (small, large):
            fit._refuse_robust("The F test of two fits", "test() on the larger")
        a, b = (np.array([y, np.ones(len(y)) if w is None else w]) for _, y, w in (small._observed, large._observed))
        if a.shape != b.shape or not np.allclose(a, b, rtol=_SAME_ROWS, atol=0):
            raise BetahatError("The fits differ in their rows, response or weights. Fit both to the same data.")
        if not (extra := large.rank - small.rank):
            raise BetahatError("The fits have equally many parameters, so they are not nested. Compare their aic.")
        if small._residual_norm < (1 - _SAME_FIT) * large._residual_norm:
            raise ConvergenceError(
                "The fit with more parameters has the larger residual sum of squares. Either the curves are not "
                "nested, or it is at a local minimum: start it from the smaller fit's estimates, or compare their aic."
            )
        with np.errstate(all="ignore"):
            rise = max(np.square(np.float64(small._residual_norm) / large._residual_norm) - 1, 0)
        return Test.f(rise * large.df_resid / extra, extra, large.df_resid)

    def _refuse_robust(self, what: str, remedy: str) -> None:
        if self.estimates.covariance.is_sandwich:
            raise BetahatError(f"{what} assumes equal variances, so it cannot use a robust covariance. Use {remedy}.")

    def plot_fit(
        self, x: str | None = None, by: str | None = None, level: float = 0.95, ax: Axes | None = None
    ) -> Figure:
        """Plot the fitted curve over the data, with its bands.

        Other numeric variables are held at their means, and other factors at their commonest level.

        Parameters
        ----------
        x
            The variable along the horizontal axis. By default it is the first numeric one.
        by
            A variable, each of whose values gets its own curve. By default it is the model's factor, if it has just
            one.
        level
            The confidence level of the bands.
        ax
            The matplotlib axes to draw into. By default a new figure is made.
        """
        from betahat.models.nonlinear.plots import plot_mean

        check_probability("level", level)
        mean, y, weights = self._observed

        def bands(grid: MeanFunction) -> tuple[Array, Array, Array | None]:
            confidence = self._intervals(grid, level, None)
            return confidence[0], confidence[2:], self._intervals(grid, level, 1.0)[2:] if weights is None else None

        return plot_mean(mean, y, bands, x, by, level, ax)

    def plot(self, ax: Axes | None = None) -> Figure:
        """Plot the curve over the data if it has one variable, and else the residuals, into `ax` or a new figure."""
        from betahat.present.residual_plots import residual_scatter

        if len(self.terms) == 1 and isinstance(self._observed[0].columns[self.terms[0]], np.ndarray):
            return self.plot_fit(ax=ax)
        return residual_scatter(self.fitted, self.residuals, ax)

    @property
    def model_name(self) -> str:
        return "Non-linear least squares"

    def describe(self) -> Description:
        return Description([self.design.describe_rows()], statistic_lines(self.statistics()))

    def statistics(self) -> dict[str, float]:
        return {"sigma": self.sigma, "loglik": self.loglik, "aic": self.aic, "bic": self.bic}


def curve_variables(formula: Formula, parameters: tuple[str, ...], available: Any) -> list[str]:
    """The names on a formula's right side that stand for columns."""
    names = dict.fromkeys(node.value for node in formula.predictor_nodes)
    return [name for name in names if name not in parameters and (name in available or name not in CONSTANTS)]
