"""The fitted curve of a non-linear model over its data."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Categories, Column, as_categories, level_label
from betahat.data.levels import in_model_order
from betahat.errors import BetahatError, suggestion
from betahat.models.base.curve_plot import CURVE_POINTS
from betahat.models.nonlinear.mean_function import MeanFunction
from betahat.present.canvas import COLOURS
from betahat.present.residual_plots import Curve, curves

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_WIDE_RANGE = 100
"""Values that span this ratio, as doses do, get grid points spread over their logarithm too."""


def plot_mean(
    mean: MeanFunction,
    y: Array,
    bands: Callable[[MeanFunction], tuple[Array, Array, Array | None]],
    x: str | None,
    by: str | None,
    level: float,
    ax: Any,
) -> Figure:
    """`bands` gives the estimate and its confidence and prediction limits on other rows. See `plot_fit`."""
    numeric = {name: column for name, column in mean.columns.items() if isinstance(column, np.ndarray)}
    groupings = [name for name in mean.columns if name not in numeric or np.isin(numeric[name], (0, 1)).all()]
    if (x := x or next((name for name in numeric if name not in groupings), next(iter(numeric), ""))) not in numeric:
        raise BetahatError(f"The model has no numeric variable {x!r}. {suggestion(x, numeric)}")
    others = [name for name in mean.columns if name != x]
    if by is not None and by not in others:
        raise BetahatError(f"The model has no other variable {by!r}. {suggestion(by, others)}")
    if by is None and len(groupings := [name for name in groupings if name != x]) == 1:
        by = groupings[0] if len(as_categories(mean.columns[groupings[0]]).compact().levels) <= len(COLOURS) else None
    groups = (
        Categories(np.zeros(len(y), np.intp), [""]) if by is None else in_model_order(as_categories(mean.columns[by]))
    )
    if len(groups.levels) > len(COLOURS):
        raise BetahatError(f"{by} has {len(groups.levels):,} values, and a plot tells {len(COLOURS)} curves apart.")
    lines = []
    for code, label in enumerate(groups.levels):
        rows = np.flatnonzero(groups.codes == code)
        grid = _grid(numeric[x][rows])
        columns = {name: _typical(mean.columns[name], rows[0] if name == by else None, len(grid)) for name in others}
        lines.append(
            Curve(
                level_label(label), grid, *bands(MeanFunction(mean.formula, mean.names, columns | {x: grid}, len(grid)))
            )
        )
    assert mean.formula.left is not None
    return curves(
        numeric[x], y, None if by is None else groups.codes, lines, (x, mean.formula.left.text, by or ""), level, ax
    )


def _grid(values: Array) -> Array:
    high, positive = float(values.max()), values[values > 0]
    grid = np.linspace(float(values.min()), high, CURVE_POINTS)
    if len(positive) and high > _WIDE_RANGE * positive.min():
        grid = np.union1d(grid, np.geomspace(float(positive.min()), high, CURVE_POINTS))
    return grid


def _typical(column: Column, row: int | None, count: int) -> Column:
    """`count` copies of the value in `row`, or else of the column's mean or its commonest level."""
    if row is None and isinstance(column, Categories):
        row = int(np.argmax(column.codes == np.bincount(column.codes).argmax()))
    return np.full(count, np.mean(np.asarray(column))) if row is None else column[np.full(count, row)]
