"""Non-linear least squares, with exact derivatives from the formula."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.arrays import EPS, Array, series, table
from betahat.data.columns import Column, as_numbers
from betahat.data.opening import open_source
from betahat.data.table import Table
from betahat.design.build import build_design
from betahat.design.design import Design
from betahat.errors import (
    BetahatError,
    DataError,
    FormulaError,
    check_choice,
    check_probability,
    suggestion,
)
from betahat.formula.evaluate import CONSTANTS, Evaluator, not_finite
from betahat.formula.functions import Dual
from betahat.formula.terms import Formula, parse_formula
from betahat.inference.covariance import Covariance
from betahat.inference.distributions import t_critical
from betahat.inference.estimates import Estimates
from betahat.inference.linear import normal_loglik
from betahat.inference.prediction import COLUMNS, new_rows
from betahat.inference.sandwich.scores import Scores
from betahat.linalg.least_squares import length
from betahat.linalg.rows import Block, HeldRows
from betahat.models.base.curve_plot import CURVE_POINTS
from betahat.models.base.fit import Fit
from betahat.models.base.information import InformationCriteria
from betahat.models.base.protocols import Description, statistic_lines
from betahat.models.equations.differences import first_steps
from betahat.models.equations.estimate import named_start
from betahat.models.nonlinear.solver import CurveProblem, CurveSolution

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from betahat.resampling.draws import Resampler


@dataclass(frozen=True)
class Curve:
    """A formula's right side on some rows."""

    formula: Formula
    names: tuple[str, ...]
    columns: Mapping[str, Column]
    size: int

    def values(self, point: Array) -> Array:
        with np.errstate(all="ignore"):
            value = Evaluator({**self.columns, **dict(zip(self.names, point, strict=True))}).number(self.formula.right)
        return np.broadcast_to(value, self.size)

    def with_slopes(self, point: Array) -> Array:
        """The derivative by each parameter, and last the values."""
        parameters = {name: Dual(point[j], {j: 1.0}) for j, name in enumerate(self.names)}
        rows = np.empty((len(point) + 1, self.size))
        with np.errstate(all="ignore"):
            value = Evaluator({**self.columns, **parameters}).number(self.formula.right)
            for j, row in (*value.slopes.items(), (-1, value.value)):
                rows[j] = row
            if not math.isfinite(np.vdot(rows, rows)):
                self._mend_slopes(point, rows)
        return rows

    def _mend_slopes(self, point: Array, rows: Array) -> None:
        """The chain rule gives 0 x inf where a curve has levelled off, as a dose-response curve in log(0) has."""
        for j, step in enumerate(np.diag(first_steps(point, 1e-6))):
            if (undefined := ~np.isfinite(rows[j]) & np.isfinite(rows[-1])).any():
                slopes = (self.values(point + step) - self.values(point - step)) / (2 * step[j])
                rows[j, undefined] = slopes[undefined]

    def fit(self, y: Array, weights: Array | None, start: Array, at_start: Array | None = None) -> CurveSolution:
        """`at_start` is `with_slopes(start)`, if at hand."""
        roots = 1.0 if weights is None else np.sqrt(weights)

        def with_slopes(point: Array) -> Array:
            rows = at_start.copy() if point is start and at_start is not None else self.with_slopes(point)
            rows[-1] -= y
            return rows if weights is None else rows * roots

        rounding = 4 * EPS * length(y * roots)
        with np.errstate(all="ignore"):
            return CurveProblem(with_slopes, rounding, self.names).solve(start)

    def take(self, rows: Array) -> Curve:
        return Curve(self.formula, self.names, {name: column[rows] for name, column in self.columns.items()}, len(rows))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class NonlinearFit(InformationCriteria, Fit):
    """Inference rests on the curve's tangent plane at the estimate."""

    formula: str
    iterations: int
    _residual_norm: float
    design: Design
    """Of the response alone: it knows the rows used and their weights."""
    _curve: Curve | None

    @property
    def rss(self) -> float:
        return self._residual_norm * self._residual_norm

    @property
    def sigma(self) -> float:
        return self._residual_norm / math.sqrt(self.df_resid)

    @property
    def loglik(self) -> float:
        return float(normal_loglik(self._residual_norm, self.nobs, self.design.counts.log_weights))

    @property
    def parameter_count(self) -> int:
        return self.rank + 1

    @property
    def terms(self) -> list[str]:
        """The columns that the curve uses."""
        return _variables(parse_formula(self.formula), self.estimates.names, self.design.schema.reader.required)

    @cached_property
    def _observed(self) -> tuple[Curve, Array, Array | None]:
        block = self.design.joined()
        assert self._curve is not None
        return self._curve, block.response, block.weights

    @property
    def fitted(self) -> pd.Series[float]:
        return series(self._observed[0].values(self.estimates.user.coef), self.design.index(), "fitted")

    @property
    def residuals(self) -> pd.Series[float]:
        return series(self._observed[1] - self.fitted.to_numpy(), self.design.index(), "residual")

    def predict(self, new: Any = None, interval: str | None = None, level: float = 0.95, weights: Any = None) -> Any:
        """The curve at `new` rows, or at those fitted. Intervals are by the delta method."""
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
            curve = Curve(parse_formula(self.formula), estimates.names, rows.chunk(self.terms).columns, rows.size)
            index = rows.labels(np.ones(rows.size, bool))
        if interval is None:
            return series(curve.values(estimates.user.coef), index, "estimate")
        *slopes, values = curve.with_slopes(estimates.user.coef)
        loadings = np.nan_to_num(np.array(slopes).T) @ estimates.user.root
        se = np.where(np.isnan(values), np.nan, estimates.covariance.se(loadings))
        if interval == "prediction":
            se = np.hypot(se, self.sigma / np.sqrt(1.0 if weights is None else np.asarray(weights, np.float64)))
        margin = se * t_critical((1 - level) / 2, estimates.covariance.dfs(loadings))
        return table(dict(zip(COLUMNS, (values, se, values - margin, values + margin), strict=True)), index)

    def predict_in_batches(
        self, new: Any, interval: str | None, level: float, weights: str | None, scale: str | None, keep: Sequence[str]
    ) -> Iterator[dict[str, Column]]:
        """`predict` in bounded memory, with the columns in `keep` beside it."""
        source = open_source(new, self.terms)
        options = [name for name in (weights or self.design.schema.reader.weights,) if name and source.holds(name)]
        source.expect(self.terms, [name for name in keep if name not in (*self.terms, *options)])
        for chunk in source.chunks(list(dict.fromkeys([*self.terms, *options, *keep]))):
            found = self.predict(Table.of(chunk.columns, chunk.size), interval, level, weights)
            columns = {
                name: column.to_numpy() for name, column in (found.items() if interval else [("estimate", found)])
            }
            yield {name + "_" * (name in COLUMNS): chunk.columns[name] for name in keep} | columns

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
        return Resampler(
            self.design,
            len(start),
            lambda rows: curve.take(rows).fit(y[rows], None if weights is None else weights[rows], start).point,
            lambda errors: curve.fit(fitted + errors / roots, weights, start).point,
            (y - fitted) * roots,
        )

    def plot(self, ax: Axes | None = None) -> Figure:
        """The curve over the data where it has one variable, and else residuals against fitted values."""
        from betahat.present.residual_plots import Curve as Line
        from betahat.present.residual_plots import curves, residual_scatter

        curve, y, weights = self._observed
        if len(self.terms) != 1 or not isinstance(values := curve.columns[self.terms[0]], np.ndarray):
            return residual_scatter(self.fitted, self.residuals, ax)
        grid = np.linspace(values.min(), values.max(), CURVE_POINTS)
        new = {self.terms[0]: grid}

        def band(interval: str) -> Any:
            return self.predict(new, interval)[["lower", "upper"]].to_numpy().T

        line = Line("", grid, self.predict(new), band("confidence"), band("prediction") if weights is None else None)
        return curves(values, y, None, [line], (self.terms[0], self.design.plan.response_label, ""), 0.95, ax)

    @property
    def model_name(self) -> str:
        return "Non-linear least squares"

    def describe(self) -> Description:
        return Description([self.design.describe_rows()], statistic_lines(self.statistics()))

    def statistics(self) -> dict[str, float]:
        return {"sigma": self.sigma, "loglik": self.loglik, "aic": self.aic, "bic": self.bic}


def _variables(formula: Formula, parameters: tuple[str, ...], available: Any) -> list[str]:
    names = dict.fromkeys(node.value for node in formula.predictor_nodes)
    return [name for name in names if name not in parameters and (name in available or name not in CONSTANTS)]


def nls(formula: str, data: Any, *, start: Mapping[str, float], weights: Any = None) -> NonlinearFit:
    """Fit a curve such as "y ~ a * x / (b + x)" by least squares. `start` names the parameters."""
    if not isinstance(formula, str) or not hasattr(start, "keys") or (parsed := parse_formula(formula)).left is None:
        raise BetahatError('nls() takes a formula such as "y ~ a * exp(b * x)", and start={"a": 1, "b": 0.1}.')
    names, point = named_start(start)
    source = open_source(data, [name for name in parsed.names if name not in names and name not in CONSTANTS])
    variables = _variables(parsed, names, source.names)
    _check_names(parsed, names, variables, source.names)
    design = build_design(f"{parsed.left.text} ~ 0", source, weights=weights, required=variables, load=True)
    if (df := design.count - len(names)) <= 0:
        raise DataError(
            f"{design.count} rows are too few for {len(names)} parameters. Add rows, or simplify the curve."
        )
    block = design.joined()
    # The fit keeps its own copy, since these columns are not among those that the design watches for changes.
    columns = {name: column[np.arange(design.count)] for name, column in design.columns(variables).items()}
    curve = Curve(parsed, names, columns, design.count)
    found = curve.fit(block.response, block.weights, point, _defined_slopes(curve, point, block))
    covariance = Covariance(found.residual_norm / math.sqrt(df), df, noise=1e-13 * length(block.response))
    return NonlinearFit(
        estimates=Estimates.plain(names, found.point, found.root, covariance),
        nobs=design.count,
        df_resid=df,
        formula=formula,
        iterations=found.iterations,
        _residual_norm=found.residual_norm,
        design=design,
        _curve=curve,
    )


def _check_names(formula: Formula, parameters: Sequence[str], variables: list[str], columns: Sequence[str]) -> None:
    if unused := [name for name in parameters if all(node.value != name for node in formula.predictor_nodes)]:
        raise FormulaError(f"start names {unused[0]!r}, which the right side of the formula does not use. Remove it.")
    for node in formula.predictor_nodes:
        if node.value in variables and node.value not in columns:
            hint = suggestion(node.value, [*columns, *parameters])
            raise node.error(f"{node.value!r} is neither a column nor in start. {hint}")


def _defined_slopes(curve: Curve, start: Array, block: Block) -> Array:
    for name, column in curve.columns.items():
        if isinstance(column, np.ndarray) and (infinite := np.isinf(column)).any():
            raise not_finite(repr(name), column, block.row_name, int(infinite.argmax()))
    rows = curve.with_slopes(start)
    if not (finite := np.isfinite(rows).all(axis=0)).all():
        raise DataError(
            f"The curve or its derivative is undefined in {block.row_name(int(finite.argmin()))} "
            "at the starting values. Start where it is defined."
        )
    return rows
