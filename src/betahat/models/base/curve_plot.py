"""Work out the fitted curve in one variable, with its bands."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.data.columns import as_numbers, level_label
from betahat.errors import BetahatError, suggestion
from betahat.inference.distributions import t_critical
from betahat.present.canvas import COLOURS
from betahat.present.residual_plots import Curve, curves

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CURVE_POINTS = 150


def plot_curve(fit: Any, x: str | None, by: str | None, level: float, ax: Any) -> Figure:
    """For a `FormulaFit`. Other covariates are at their means, and other factors averaged."""
    design, covariates = fit.design.loaded(), list(fit.margins().covariates)
    x = next(iter(covariates), "") if x is None else x
    if x not in covariates:
        raise BetahatError(
            f"The model has no numeric variable {x!r}; for factors use means(...).plot(). {suggestion(x, covariates)}"
        )
    factors = [spec.values.label for spec in design.plan.factors]
    by = factors[0] if by is None and len(factors) == 1 and len(design.schema.levels[0]) <= len(COLOURS) else by
    if by is not None and by not in factors:
        raise BetahatError(f"The model has no factor {by!r}. {suggestion(by, factors)}")
    values, y = as_numbers(design.columns([x])[x], x), design.collect(fit.block_observed)
    groups = None if by is None else design.collect(lambda block: block.codes[factors.index(by)])
    lines = []
    for code, chosen in enumerate([None] if by is None else design.schema.levels[factors.index(by)]):
        own = values if groups is None else values[groups == code]
        grid = np.unique(np.linspace(own.min(), own.max(), CURVE_POINTS))
        means = fit.means(x, at={x: grid} | ({} if by is None else {by: chosen}), scale=None).table(level)
        estimate, prediction = means["estimate"], None
        if (sigma := fit.common_sigma()) is not None:
            margin = np.hypot(means["se"], sigma) * t_critical((1 - level) / 2, means["df"].to_numpy())
            prediction = (estimate - margin, estimate + margin)
        lines.append(Curve(level_label(chosen), grid, estimate, (means["lower"], means["upper"]), prediction))
    return curves(values, y, groups, lines, (x, fit.scales().fitted.quantity.removeprefix("the "), by or ""), level, ax)
