"""Plots of a fit's rows: residual panels, added variables, and the fitted curve over the data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from betahat.arrays import Array
from betahat.present.canvas import (
    COLOURS,
    GREY,
    GUIDE,
    MOST_POINTS,
    colour,
    label_rows,
    legend,
    most_unusual,
    name_axes,
    panels,
    points,
    text,
    trend,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SAME_LEVERAGE = 1e-6  # a relative spread that is only rounding


def _scatter(ax: Any, x: Array, y: Array, index: Any, unusual: Array) -> None:
    points(ax, x, y)
    label_rows(ax, x[unusual], y[unusual], index[unusual])


def against_fitted(ax: Any, fitted: Array, residuals: Array, index: Any, unusual: Array) -> None:
    """Residuals against fitted values, with their trend and the labels of the `unusual` rows."""
    ax.axhline(0, **GUIDE)
    _scatter(ax, fitted, residuals, index, unusual)
    trend(ax, fitted, residuals)
    name_axes(ax, "fitted value", "residual", "Residuals: is the mean right?")


def residual_scatter(fitted: Any, residuals: Any, ax: Any) -> Figure:
    """One panel of residuals against fitted values, both given as Series."""
    figure, (axes,) = panels(1, ax)
    against_fitted(axes, fitted.to_numpy(), residuals.to_numpy(), residuals.index, most_unusual(residuals.to_numpy()))
    return figure


def residual_panels(fitted: Array, residuals: Array, influence: Any, rank: int, ax: Any, scale: str = "") -> Figure:
    """The four checks of a fit's rows. A GLM gives deviance residuals, and the name of its linear `scale`."""
    figure, (mean, normal, spread, pull) = panels(4, ax)
    standard, index = influence["std_residual"].to_numpy(), influence.index
    unusual = most_unusual(standard)
    against_fitted(mean, fitted, residuals, index, unusual)
    against_normal(normal, standard, index, unusual)
    _spread(spread, fitted, np.sqrt(np.abs(standard)), index, unusual)
    _against_leverage(pull, influence, rank)
    if scale:
        for each in (mean, spread):
            each.set_xlabel(text(f"fitted {scale.removeprefix('the ')}"))
        mean.set_ylabel("deviance residual")
    return figure


def against_normal(ax: Any, standard: Array, index: Any, unusual: Array) -> None:
    """A normal Q-Q plot of standardised values, with the labels of the `unusual` ones."""
    ordered = np.sort(standard[np.isfinite(standard)])
    size = len(ordered)
    ranks = np.arange(size)
    if size > MOST_POINTS:
        # Ranks that are evenly spaced in the picture, which keeps every point in the tails.
        ranks = np.unique((special.ndtr(np.linspace(-7, 7, 3000)) * size).astype(np.intp).clip(0, size - 1))

    def quantiles(ranks: Array) -> Array:
        return np.asarray(special.ndtri((ranks + 0.5) / max(size, 1)))

    ax.axline((0, 0), slope=1, **GUIDE)
    points(ax, quantiles(ranks), ordered[ranks])
    label_rows(ax, quantiles(ordered.searchsorted(standard[unusual])), standard[unusual], index[unusual])
    name_axes(ax, "normal quantile", "standardised residual", "Q-Q: are the errors normal?")


def _spread(ax: Any, fitted: Array, sizes: Array, index: Any, unusual: Array) -> None:
    _scatter(ax, fitted, sizes, index, unusual)
    trend(ax, fitted, sizes)
    name_axes(ax, "fitted value", "√|standardised residual|", "Spread: is the variance constant?")


def _against_leverage(ax: Any, influence: Any, rank: int) -> None:
    leverage, standard, cooks = (influence[name].to_numpy() for name in ("leverage", "std_residual", "cooks_d"))
    title = "Influence: does one row decide?"
    if np.ptp(leverage) <= _SAME_LEVERAGE * leverage.max():
        # In a balanced design every row has the same leverage, and the points would make one stripe.
        _scatter(ax, np.arange(len(cooks), dtype=np.float64), cooks, influence.index, most_unusual(cooks))
        ax.set_ylim(bottom=0)
        name_axes(ax, f"position of the row (each has leverage {leverage[0]:.3g})", "Cook's distance", title)
        return
    ax.axhline(0, **GUIDE)
    _scatter(ax, leverage, standard, influence.index, most_unusual(cooks))
    limits = {"xlim": ax.get_xlim(), "ylim": ax.get_ylim()}
    grid = np.linspace(1e-3, 1, 200) * min(limits["xlim"][1], 1)
    contour = np.sqrt(0.5 * rank * (1 - grid) / grid)
    if has_contour := contour.min() < np.abs(limits["ylim"]).max():
        ax.plot(grid, np.array([contour, -contour]).T, color=COLOURS[1], linewidth=1, linestyle="--")
    ax.set(**limits)
    ax.locator_params(axis="x", nbins=6)
    name_axes(ax, "leverage" + " (dashed: Cook's distance 0.5)" * bool(has_contour), "standardised residual", title)


def added_variables(columns: Mapping[str, tuple[Array, Array, float]], response: str, index: Any, ax: Any) -> Figure:
    """For each column: it and the response, both adjusted for the others, and the slope."""
    figure, axes = panels(len(columns), ax)
    for each, (name, (x, y, slope)) in zip(axes, columns.items(), strict=True):
        _scatter(each, x, y, index, np.union1d(most_unusual(y - slope * x, 2), most_unusual(x, 1)))
        ends = np.array([x.min(), x.max()])
        each.plot(ends, slope * ends, color=COLOURS[1], linewidth=1.5)
        name_axes(each, f"{name} | others", f"{response} | others", f"slope {slope:.4g}")
    return figure


@dataclass(frozen=True)
class Curve:
    """A fitted curve, with the lower and upper limits of its bands."""

    label: str
    grid: Array
    estimate: Any
    confidence: Any
    prediction: Any = None


def curves(
    x: Array, y: Array, groups: Array | None, lines: Sequence[Curve], names: Sequence[str], level: float, ax: Any
) -> Figure:
    """`groups` tells each row's curve; `names` are those of x, y and the groups."""
    figure, (axes,) = panels(1, ax)
    crowded, entries, bands = len(x) > MOST_POINTS, [], {}
    if groups is None or crowded:
        points(axes, x, y, GREY)
    for place, curve in enumerate(lines):
        shade = colour(place)
        (line,) = axes.plot(curve.grid, curve.estimate, color=shade, linewidth=1.8)
        if np.isfinite(curve.confidence).any():
            bands["confidence"] = axes.fill_between(curve.grid, *curve.confidence, color=shade, alpha=0.25, linewidth=0)
        if curve.prediction is not None:
            limits = np.transpose(curve.prediction)
            bands["prediction"] = axes.plot(curve.grid, limits, color=shade, linewidth=0.9, linestyle="--")[0]
        if groups is not None:
            entries.append((line, curve.label))
            if not crowded:
                points(axes, x[groups == place], y[groups == place], shade)
    legend(axes, [*entries[:10], *((band, f"{level * 100:g}% {name}") for name, band in bands.items())], names[2])
    name_axes(axes, names[0], names[1])
    return figure
