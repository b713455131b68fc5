"""Figures, axes and marks that all plots share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.arrays import Array
from betahat.errors import BetahatError, import_extra
from betahat.present.summary import printable, shortened

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999933")
"""Okabe and Ito's, which colour-blind readers can tell apart."""
GREY = "#777777"
MOST_POINTS = 5000


def colour(place: int) -> str:
    return COLOURS[place % len(COLOURS)]


def text(value: object, most: int = 50) -> str:
    """Users' words as matplotlib has to be given them to stay words."""
    return shortened(printable(f"{value:.6g}" if isinstance(value, float) else str(value)), most).replace("$", r"\$")


def panels(count: int, ax: Any, height: float | None = None) -> tuple[Figure, list[Any]]:
    """A figure and `count` axes: new ones, the user's, or the user's one split into a grid."""
    columns = count if count <= 3 else 2 if count == 4 else 3 if count <= 9 else 4
    rows = math.ceil(count / columns)
    if ax is None:
        size = (6.4, height or 4.4) if count == 1 else (4.2 * columns, 3.4 * rows)
        figure = import_extra("matplotlib.pyplot", "plot").figure(figsize=size, layout="constrained")
        axes = [figure.add_subplot(rows, columns, place + 1) for place in range(count)]
    elif len(axes := list(np.ravel(ax))) == 1 < count and (spec := axes[0].get_subplotspec()) is not None:
        figure, grid = axes[0].figure, spec.subgridspec(rows, columns)
        axes[0].remove()
        axes = [figure.add_subplot(grid[divmod(place, columns)]) for place in range(count)]
    elif len(axes) < count:
        raise BetahatError(
            f"This plot has {count} panels, and ax holds {len(axes)} axes. Give {count}, or one to be split."
        )
    for each in axes[:count]:
        each.spines[["top", "right"]].set_visible(False)
    return axes[0].figure, axes[:count]


def points(ax: Any, x: Array, y: Array, shade: str = COLOURS[0]) -> None:
    """A scatter; for many points their density, with those in sparse places still drawn one by one."""
    shown = np.isfinite(x) & np.isfinite(y)
    x, y = (x, y) if shown.all() else (x[shown], y[shown])
    if len(x) <= MOST_POINTS:
        ax.scatter(x, y, s=16 if len(x) < 500 else 7, color=shade, alpha=0.65 if len(x) < 500 else 0.35, linewidths=0)
        return
    from matplotlib.colors import LinearSegmentedColormap, LogNorm

    bins, edges, cells = 130, [], np.zeros(len(x), np.intp)
    for values in (y, x):
        low, high = values.min(), values.max()
        low, high = (low, high) if low < high else (low - 0.5, high + 0.5)
        edges.append(np.linspace(low, high, bins + 1))
        cells = cells * bins + np.minimum(((values - low) * (bins / (high - low))).astype(np.intp), bins - 1)
    counts = np.bincount(cells, minlength=bins * bins)
    shades = LinearSegmentedColormap.from_list("density", ["#cfe3ef", shade, "#001c2e"])
    density = np.ma.masked_less(counts.reshape(bins, bins), 3)
    ax.pcolormesh(edges[1], edges[0], density, cmap=shades, norm=LogNorm(3, max(counts.max(), 4)), rasterized=True)
    sparse = counts[cells] < 3
    ax.scatter(x[sparse], y[sparse], s=4, color=shade, alpha=0.5, linewidths=0, rasterized=True)
    ax.use_sticky_edges = False


def trend(ax: Any, x: Array, y: Array) -> None:
    """A local mean of y, over x's ranks so that it follows the data wherever they are dense."""
    step = 1 + len(x) // 100_000
    x, y = x[::step], y[::step]
    shown = np.isfinite(x) & np.isfinite(y)
    if shown.sum() < 12 or np.ptp(x[shown]) <= 1e-12 * np.abs(x[shown]).max():
        return
    order = np.argsort(x[shown])
    starts = np.unique(np.linspace(0, len(order), 201)[:-1].astype(np.intp))
    counts = np.diff(starts, append=len(order))
    centres, means = (np.add.reduceat(values[shown][order], starts) / counts for values in (x, y))
    rising, tie = np.maximum.accumulate(centres), 1e-9 * np.ptp(centres)
    ranks = (rising.searchsorted(rising - tie) + rising.searchsorted(rising + tie)) / (2 * len(centres))
    weights = counts * np.exp(-0.5 * np.square((ranks[:, None] - ranks) / max(0.04, 0.4 * len(order) ** -0.25)))
    ax.plot(
        weights @ centres / weights.sum(axis=1), weights @ means / weights.sum(axis=1), color=COLOURS[1], linewidth=1.5
    )


def most_unusual(scores: Array, count: int = 3) -> Array:
    scores = np.nan_to_num(np.abs(scores), nan=-1)
    return np.argpartition(-scores, count)[:count] if len(scores) > count else np.arange(len(scores))


def label_rows(ax: Any, x: Array, y: Array, labels: Sequence[object]) -> None:
    """Name some points, each towards the middle of the plot and apart from the others."""
    middle = np.mean(ax.get_xlim())
    for place, row in enumerate(np.argsort(y)):
        if np.isfinite([x[row], y[row]]).all():
            side, crowded = -1 if x[row] > middle else 1, np.ptp(y) < 0.1 * np.ptp(ax.get_ylim())
            offset = (5 * side, 9 * (place - 1) if crowded else 0)
            align = "left" if side > 0 else "right"
            ax.annotate(
                text(labels[row], 20),
                (x[row], y[row]),
                offset,
                textcoords="offset points",
                ha=align,
                va="center",
                fontsize=8,
            )


def name_axes(ax: Any, x: object = "", y: object = "", title: object = "") -> None:
    ax.set_xlabel(text(x))
    ax.set_ylabel(text(y))
    if title:
        ax.set_title(text(title, 70), fontsize=11, loc="left")


def legend(ax: Any, entries: Sequence[tuple[Any, object]], title: object = "") -> None:
    if entries:
        handles, labels = zip(*entries[:12], strict=True)
        ax.legend(
            handles,
            [text(label, 40) for label in labels],
            title=text(title) or None,
            frameon=False,
            fontsize=8,
            title_fontsize=9,
        )


def category_ticks(ax: Any, labels: Sequence[object]) -> None:
    step, names = 1 + len(labels) // 30, [text(label, 24) for label in labels]
    slanted = sum(map(len, names[::step])) > 50
    ax.set_xticks(range(0, len(names), step), names[::step], rotation=40 * slanted, ha="right" if slanted else "center")
    ax.set_xlim(-0.5, len(names) - 0.5)
