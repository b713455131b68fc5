"""Work out what the plots of a fit's rows show."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.arrays import Array, row_norms
from betahat.data.columns import as_numbers, level_label
from betahat.errors import BetahatError, suggestion
from betahat.inference.distributions import t_critical
from betahat.linalg.rows import Block
from betahat.present.canvas import COLOURS, MOST_PANELS
from betahat.present.residual_plots import Curve, added_variables, curves, residual_scatter

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from betahat.models.base.checked_fit import CheckedFit
    from betahat.models.base.formula_fit import FormulaFit
    from betahat.models.nonlinear.nls import NonlinearFit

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
    by = factors[0] if by is None and len(factors) == 1 and len(design.schema.levels[0]) <= len(COLOURS) else by
    if by is not None and by not in factors:
        raise BetahatError(f"The model has no factor {by!r}. {suggestion(by, factors)}")
    values, y = as_numbers(design.columns([x])[x], x), design.collect(fit._block_observed)
    groups = None if by is None else design.collect(lambda block: block.codes[factors.index(by)])
    lines = []
    for code, chosen in enumerate([None] if by is None else design.schema.levels[factors.index(by)]):
        own = values if groups is None else values[groups == code]
        grid = np.unique(np.linspace(own.min(), own.max(), _GRID_POINTS))
        means = fit.means(x, at={x: grid} | ({} if by is None else {by: chosen}), scale=fit._usual_scale).table(level)
        estimate, prediction = means["estimate"], None
        if (sigma := fit._common_sigma()) is not None:
            margin = np.hypot(means["se"], sigma) * t_critical((1 - level) / 2, means["df"].to_numpy())
            prediction = (estimate - margin, estimate + margin)
        lines.append(Curve(level_label(chosen), grid, estimate, (means["lower"], means["upper"]), prediction))
    return curves(values, y, groups, lines, (x, design.plan.response_label, by or ""), level, ax)


def plot_nonlinear(fit: NonlinearFit, ax: Any) -> Figure:
    curve, y, weights = fit._observed
    if len(fit.terms) != 1 or not isinstance(values := curve.columns[fit.terms[0]], np.ndarray):
        return residual_scatter(fit.fitted, fit.residuals, ax)
    grid = np.linspace(values.min(), values.max(), _GRID_POINTS)
    new = {fit.terms[0]: grid}

    def band(interval: str) -> Any:
        return fit.predict(new, interval)[["lower", "upper"]].to_numpy().T

    line = Curve("", grid, fit.predict(new), band("confidence"), band("prediction") if weights is None else None)
    return curves(values, y, None, [line], (fit.terms[0], fit._design.plan.response_label, ""), 0.95, ax)


def plot_added_variables(fit: CheckedFit, column: str | None, ax: Any) -> Figure:
    """A column's residual on the others is its BLUE weights, rescaled; so no further regression is needed."""
    estimates, deletion = fit._estimates, fit._deletion()
    norms = row_norms(estimates.user.root)
    free = estimates.estimable & (norms > 0)
    usable = [name for name, is_free in zip(estimates.names, free, strict=True) if is_free and name != "Intercept"]
    if not usable:
        raise BetahatError("No coefficient besides the intercept is estimable on its own. Use plot() instead.")
    if column is not None and column not in usable:
        raise BetahatError(f"There is no estimable coefficient {column!r}. {suggestion(column, usable)}")
    chosen = [estimates.names.index(name) for name in (usable[:MOST_PANELS] if column is None else [column])]
    directions = deletion.root @ (estimates.user.root[chosen] / norms[chosen, None] / norms[chosen, None]).T

    def adjusted(block: Block) -> Array:
        weights, _, residuals = deletion.of_block(block)
        return np.vstack([block.x.times(directions) * (1 if weights is None else np.sqrt(weights)), residuals])

    *columns, residuals = deletion.rows.collect(adjusted)
    slopes = estimates.user.coef[chosen].tolist()
    found = {
        estimates.names[j]: (x, residuals + slope * x, slope)
        for j, x, slope in zip(chosen, columns, slopes, strict=True)
    }
    return added_variables(found, fit._design.plan.response_label, fit._design.index(), ax)
