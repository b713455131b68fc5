"""Plots of a fit's rows: residual panels, added variables, and the fitted curve over the data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from betahat.arrays import Array
from betahat.present.canvas import (
    COLOURS,
    GREY,
    MOST_POINTS,
    colour,
    label_rows,
    legend,
    most_unusual,
    name_axes,
    panels,
    points,
    trend,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _scatter(ax: Any, x: Array, y: Array, index: Any, unusual: Array) -> None:
    points(ax, x, y)
    label_rows(ax, x[unusual], y[unusual], index[unusual])


def _against_fitted(ax: Any, fitted: Array, residuals: Array, index: Any, unusual: Array) -> None:
    ax.axhline(0, color=GREY, linewidth=0.8, linestyle=":")
    _scatter(ax, fitted, residuals, index, unusual)
    trend(ax, fitted, residuals)
    name_axes(ax, "fitted value", "residual", "Residuals: is the mean right?")


def residual_scatter(fitted: Any, residuals: Any, ax: Any) -> Figure:
    figure, (axes,) = panels(1, ax)
    _against_fitted(axes, fitted.to_numpy(), residuals.to_numpy(), residuals.index, most_unusual(residuals.to_numpy()))
    return figure


def residual_panels(fitted: Array, residuals: Array, influence: Any, rank: int, ax: Any) -> Figure:
    figure, (first, normal, spread, pull) = panels(4, ax)
    standard, leverage, index = influence["std_residual"].to_numpy(), influence["leverage"].to_numpy(), influence.index
    unusual = most_unusual(standard)
    _against_fitted(first, fitted, residuals, index, unusual)

    ordered = np.sort(standard[np.isfinite(standard)])
    size = len(ordered)
    ranks = np.arange(size)
    if size > MOST_POINTS:
        # Ranks that are evenly spaced in the picture, which keeps every point in the tails.
        ranks = np.unique((special.ndtr(np.linspace(-7, 7, 3000)) * size).astype(np.intp).clip(0, size - 1))
    normal.axline((0, 0), slope=1, color=GREY, linewidth=0.8, linestyle=":")
    points(normal, special.ndtri((ranks + 0.5) / max(size, 1)), ordered[ranks])
    label_rows(
        normal,
        special.ndtri((ordered.searchsorted(standard[unusual]) + 0.5) / max(size, 1)),
        standard[unusual],
        index[unusual],
    )
    name_axes(normal, "normal quantile", "standardised residual", "Q-Q: are the errors normal?")

    sizes = np.sqrt(np.abs(standard))
    _scatter(spread, fitted, sizes, index, unusual)
    trend(spread, fitted, sizes)
    name_axes(spread, "fitted value", "√|standardised residual|", "Spread: is the variance constant?")

    pull.axhline(0, color=GREY, linewidth=0.8, linestyle=":")
    _scatter(pull, leverage, standard, index, most_unusual(influence["cooks_d"].to_numpy()))
    limits = {"xlim": pull.get_xlim(), "ylim": pull.get_ylim()}
    grid = np.linspace(1e-3, 1, 200) * min(limits["xlim"][1], 1)
    contour = np.sqrt(0.5 * rank * (1 - grid) / grid)
    if contour.min() < np.abs(limits["ylim"]).max():
        lines = pull.plot(grid, np.array([contour, -contour]).T, color=COLOURS[1], linewidth=1, linestyle="--")
        legend(pull, [(lines[0], "Cook's distance 0.5")])
    pull.set(**limits)
    name_axes(pull, "leverage", "standardised residual", "Influence: does one row decide?")
    return figure


def added_variables(columns: Mapping[str, tuple[Array, Array, float]], response: str, index: Any, ax: Any) -> Figure:
    """For each column: it and the response, both adjusted for the others, and the slope."""
    figure, axes = panels(len(columns), ax)
    for each, (name, (x, y, slope)) in zip(axes, columns.items(), strict=True):
        _scatter(each, x, y, index, np.union1d(most_unusual(y - slope * x, 2), most_unusual(x, 1)))
        ends = np.array([x.min(), x.max()])
        each.plot(ends, slope * ends, color=COLOURS[1], linewidth=1.5)
        name_axes(each, f"{name} | others", f"{response} | others", f"slope {slope:.4g}")
    return figure


def curves(
    x: Array,
    y: Array,
    groups: Array | None,
    lines: list[tuple[Any, Array, Mapping[str, Any]]],
    names: tuple[str, str, str],
    level: float,
    ax: Any,
) -> Figure:
    """`lines` has each group's label, its grid, and its estimates and bands; `names` are those of x, y and the groups."""
    figure, (axes,) = panels(1, ax)
    entries = []
    if groups is None or len(x) > MOST_POINTS:
        points(axes, x, y, GREY)
    for place, (label, grid, columns) in enumerate(lines):
        if groups is not None and len(x) <= MOST_POINTS:
            points(axes, x[groups == place], y[groups == place], colour(place))
        shade = COLOURS[1] if len(lines) == 1 and len(x) > MOST_POINTS else colour(place)
        (line,) = axes.plot(grid, columns["estimate"], color=shade, linewidth=1.8)
        bands = [
            (
                axes.fill_between(grid, *columns["confidence"], color=shade, alpha=0.25, linewidth=0),
                f"{level * 100:g}% confidence",
            )
        ]
        if "prediction" in columns:
            bands.append(
                (
                    axes.plot(grid, np.transpose(columns["prediction"]), color=shade, linewidth=0.9, linestyle="--")[0],
                    f"{level * 100:g}% prediction",
                )
            )
        entries += [(line, label)] if groups is not None else []
    legend(axes, [*entries[:10], *bands], names[2])
    name_axes(axes, names[0], names[1])
    return figure
