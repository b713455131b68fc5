"""Work out what the plots of a fit's rows show."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.arrays import Array, row_norms
from betahat.data.columns import as_numbers, level_label
from betahat.errors import BetahatError, suggestion
from betahat.inference.distributions import t_critical
from betahat.present.residual_plots import added_variables, curves, residual_scatter

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from betahat.models.checked_fit import CheckedFit
    from betahat.models.formula_fit import FormulaFit
    from betahat.models.nls import NonlinearFit

_GRID_POINTS = 150


def plot_curve(fit: FormulaFit, x: str | None, by: str | None, level: float, ax: Any) -> Figure:
    """Other covariates are at their means, and other factors averaged, as in `means`."""
    design, covariates = fit._design.loaded(), list(fit._margins().covariates)
    x = next(iter(covariates), "") if x is None else x
    if x not in covariates:
        raise BetahatError(
            f"The model has no numeric variable {x!r}; for factors use means(...).plot(). {suggestion(x, covariates)}"
        )
    factors = [spec.values.label for spec in design.plan.factors]
    by = factors[0] if by is None and len(factors) == 1 and len(design.schema.levels[0]) <= 8 else by
    if by is not None and by not in factors:
        raise BetahatError(f"The model has no factor {by!r}. {suggestion(by, factors)}")
    values, y = as_numbers(design.columns([x])[x], x), design.collect(fit._block_observed)
    groups = None if by is None else design.collect(lambda block: block.codes[factors.index(by)])
    lines = []
    for code, chosen in enumerate([None] if by is None else design.schema.levels[factors.index(by)]):
        own = values if groups is None else values[groups == code]
        grid = np.unique(np.linspace(own.min(), own.max(), _GRID_POINTS))
        means = fit.means(x, at={x: grid} | ({} if by is None else {by: chosen}), scale=fit._usual_scale).table(level)
        columns: dict[str, Any] = {"estimate": means["estimate"], "confidence": (means["lower"], means["upper"])}
        if (sigma := fit._common_sigma()) is not None:
            margin = np.hypot(means["se"], sigma) * t_critical((1 - level) / 2, means["df"].to_numpy())
            columns["prediction"] = (means["estimate"] - margin, means["estimate"] + margin)
        lines.append((level_label(chosen), grid, columns))
    return curves(values, y, groups, lines, (x, design.plan.response_label, by or ""), level, ax)


def plot_nonlinear(fit: NonlinearFit, ax: Any) -> Figure:
    curve, y, weights = fit._observed
    if len(fit.terms) != 1 or not isinstance(values := curve.columns[fit.terms[0]], np.ndarray):
        return residual_scatter(fit.fitted, fit.residuals, ax)
    grid = np.linspace(values.min(), values.max(), _GRID_POINTS)
    columns: dict[str, Any] = {"estimate": fit.predict({fit.terms[0]: grid})}
    for interval in ("confidence", "prediction") if weights is None else ("confidence",):
        columns[interval] = fit.predict({fit.terms[0]: grid}, interval)[["lower", "upper"]].to_numpy().T
    return curves(values, y, None, [("", grid, columns)], (fit.terms[0], fit._design.plan.response_label, ""), 0.95, ax)


def plot_added_variables(fit: CheckedFit, column: str | None, ax: Any) -> Figure:
    """A column's residual on the others is its BLUE weights, rescaled; so no further regression is needed."""
    estimates, deletion = fit._estimates, fit._deletion()
    norms = row_norms(estimates.user.root)
    usable = [
        name
        for j, name in enumerate(estimates.names)
        if estimates.estimable[j] and norms[j] > 0 and name != "Intercept"
    ]
    if not usable or (column is not None and column not in usable):
        raise BetahatError(
            f"There is no estimable coefficient {column or 'to plot'!r}. {suggestion(column or '', usable)}"
        )
    chosen = [estimates.names.index(name) for name in (usable[:12] if column is None else [column])]
    directions = deletion.root @ (estimates.user.root[chosen] / norms[chosen, None] / norms[chosen, None]).T

    def adjusted(block: Any) -> Array:
        weights, _, residuals = deletion.of_block(block)
        return np.vstack([block.x.times(directions) * (1 if weights is None else np.sqrt(weights)), residuals])

    *columns, residuals = deletion.rows.collect(adjusted)
    slopes = estimates.user.coef[chosen].tolist()
    found = {
        estimates.names[j]: (x, residuals + slope * x, slope)
        for j, x, slope in zip(chosen, columns, slopes, strict=True)
    }
    return added_variables(found, fit._design.plan.response_label, fit._design.index(), ax)
