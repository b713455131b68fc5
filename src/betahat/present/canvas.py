"""Figures, axes and marks that all plots share."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.arrays import Array
from betahat.errors import BetahatError, import_extra
from betahat.present.text import printable, shortened

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999933")
"""Okabe and Ito's, which colour-blind readers can tell apart."""
GREY = "#777777"
GUIDE = {"color": GREY, "linewidth": 0.8, "linestyle": ":"}
"""The style of a line of reference."""
MOST_POINTS = 5000
MOST_PANELS = 12
_MOST_ENTRIES = 12  # of a legend
_DENSITY_BINS = 130
_DENSE = 3  # points in a bin
_DENSITY_SHADES = {COLOURS[0]: ("#a9cde3", COLOURS[0], "#001c2e"), GREY: ("#e2e2e2", "#999999")}
_TREND_BINS = 150
_LABEL_LINE = 45  # characters that fit along a vertical axis
_LABEL_HEIGHT = 0.055  # of the axes


def colour(place: int) -> str:
    """The colour of the series at this place."""
    return COLOURS[place % len(COLOURS)]


def text(value: object, most: int = 50) -> str:
    """Users' words as matplotlib has to be given them to stay words."""
    return shortened(printable(f"{value:.6g}" if isinstance(value, float) else str(value)), most).replace("$", r"\$")


def panels(count: int, ax: Any, height: float | None = None) -> tuple[Figure, list[Any]]:
    """A figure and `count` axes: new ones, the user's, or the user's one split into a grid."""
    columns = count if count <= 3 else 2 if count == 4 else 3 if count <= 9 else 4
    rows = math.ceil(count / columns)
    if ax is None:
        size = (7.2, height or 4.4) if count == 1 else (4.2 * columns, 3.4 * rows)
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
        # Many leading zeros, as in the leverages of a large fit, would run the labels into each other.
        for axis in (each.xaxis, each.yaxis):
            if hasattr(formatter := axis.get_major_formatter(), "set_powerlimits"):
                formatter.set_powerlimits((-3, 6))
    return axes[0].figure, axes[:count]


def points(ax: Any, x: Array, y: Array, shade: str = COLOURS[0]) -> None:
    """A scatter; for many points their density, with those in sparse places still drawn one by one."""
    shown = np.isfinite(x) & np.isfinite(y)
    x, y = (x, y) if shown.all() else (x[shown], y[shown])
    if len(x) <= MOST_POINTS:
        ax.scatter(x, y, s=16 if len(x) < 500 else 7, color=shade, alpha=0.65 if len(x) < 500 else 0.35, linewidths=0)
        return
    _density(ax, x, y, shade)


def _density(ax: Any, x: Array, y: Array, shade: str) -> None:
    from matplotlib.colors import LinearSegmentedColormap, LogNorm

    bins, edges, cells = _DENSITY_BINS, [], np.zeros(len(x), np.intp)
    for values in (y, x):
        low, high = values.min(), values.max()
        if high - low <= 1e-12 * abs(high):
            low, high = low - 0.05 * (abs(low) or 1), high + 0.05 * (abs(high) or 1)
        edges.append(np.linspace(low, high, bins + 1))
        cells = cells * bins + np.minimum(((values - low) * (bins / (high - low))).astype(np.intp), bins - 1)
    counts = np.bincount(cells, minlength=bins * bins)
    shades = LinearSegmentedColormap.from_list("density", _DENSITY_SHADES[shade])
    density, scale = np.ma.masked_less(counts.reshape(bins, bins), _DENSE), LogNorm(1, max(counts.max(), _DENSE))
    ax.pcolormesh(edges[1], edges[0], density, cmap=shades, norm=scale, rasterized=True)
    sparse = counts[cells] < _DENSE
    ax.scatter(x[sparse], y[sparse], s=4, color=shade, alpha=0.35, linewidths=0, rasterized=True)
    ax.use_sticky_edges = False


def trend(ax: Any, x: Array, y: Array) -> None:
    """A local linear smooth, of the means in narrow bins so that its cost does not grow with the rows."""
    shown = np.isfinite(x) & np.isfinite(y)
    x, y = x[shown], y[shown]
    if len(x) < 12 or np.ptp(x) <= 1e-12 * np.abs(x).max():
        return
    low, width = x.min(), np.ptp(x)
    x = (x - low) / width
    even = np.linspace(0, 1, _TREND_BINS)
    bins = np.union1d(even, np.quantile(x[:: 1 + len(x) // 20_000], even)).searchsorted(x)
    counts = np.bincount(bins)
    centres, means = (np.bincount(bins, values)[counts > 0] / counts[counts > 0] for values in (x, y))
    counts, gaps = counts[counts > 0], centres - centres[:, None]
    # Each point's window reaches as far as its nearest neighbours, and at least a tenth of the way across.
    order, neighbours = np.argsort(np.abs(gaps), axis=1), min(0.75 * len(x), 12 * math.sqrt(len(x)))
    last = (counts[order].cumsum(axis=1) >= neighbours).argmax(axis=1)
    reach = np.maximum(1.001 * np.abs(centres[order[np.arange(len(last)), last]] - centres), 0.1)
    weights = counts * np.maximum(1 - np.abs(gaps / reach[:, None]) ** 3, 0) ** 3
    weights /= weights.sum(axis=1, keepdims=True)
    middle = (weights * gaps).sum(axis=1)
    gaps -= middle[:, None]
    slopes = (weights * gaps) @ means / ((weights * gaps * gaps).sum(axis=1) + 1e-9)
    ax.plot(low + width * centres, weights @ means - slopes * middle, color=COLOURS[1], linewidth=1.5)


def most_unusual(scores: Array, count: int = 3) -> Array:
    """The positions of the scores that are largest in size."""
    scores = np.nan_to_num(np.abs(scores), nan=-1)
    return np.argpartition(-scores, count)[:count] if len(scores) > count else np.arange(len(scores))


def label_rows(ax: Any, x: Array, y: Array, labels: Sequence[object]) -> None:
    """Name some points. A name that would cover another moves towards the middle of the plot."""
    (left, right), (bottom, top) = ax.get_xlim(), ax.get_ylim()
    across, up = (x - left) / (right - left), (y - bottom) / (top - bottom)
    taken: list[tuple[float, float]] = []
    for row in np.argsort(-np.abs(up - 0.5)):
        if not np.isfinite(across[row] + up[row]):
            continue
        side, height = -1 if across[row] > 0.5 else 1, up[row]
        while any(abs(across[row] - a) < 0.3 and abs(height - b) < _LABEL_HEIGHT for a, b in taken):
            height -= math.copysign(_LABEL_HEIGHT / 4, up[row] - 0.5)
        taken.append((across[row], height))
        moved = height != up[row]
        ax.annotate(
            text(labels[row], 20),
            (x[row], y[row]),
            (across[row] + side * (0.05 if moved else 0.015), height),
            textcoords="axes fraction",
            ha="left" if side > 0 else "right",
            va="center",
            fontsize=8,
            arrowprops={"arrowstyle": "-", "color": GREY, "linewidth": 0.5, "shrinkA": 0} if moved else None,
        )


def name_axes(ax: Any, x: object = "", y: object = "", title: object = "") -> None:
    """Label the axes, and give them a title."""
    ax.set_xlabel(text(x, 80))
    ax.set_ylabel("\n".join(textwrap.wrap(text(y, 90), _LABEL_LINE)))
    if title:
        ax.set_title(text(title, 70), fontsize=11, loc="left")


def legend(ax: Any, entries: Sequence[tuple[Any, object]], title: object = "") -> None:
    """A legend to the right of the axes, where it covers no data. `entries` are pairs of a mark and its name."""
    if not entries:
        return
    handles, labels = zip(*entries[:_MOST_ENTRIES], strict=True)
    names = [text(label, 40) for label in labels]
    place = {"loc": "upper left", "bbox_to_anchor": (1.01, 1), "borderaxespad": 0}
    box = ax.legend(handles, names, title=text(title) or None, frameon=False, fontsize=8, title_fontsize=9, **place)
    if ax.figure.figure.get_layout_engine() is None:
        # Nothing else would make room for it, so the axes give up its width.
        own = ax.get_position()
        share = min(box.get_window_extent().width / ax.get_window_extent().width, 0.5)
        ax.set_position([own.x0, own.y0, own.width * (1 - share), own.height])


def legends(axes: Sequence[Any], entries: Sequence[Sequence[tuple[Any, object]]]) -> None:
    """A legend for each panel, except where the next panel's would be the same."""
    names = [[label for _, label in own] for own in entries]
    for each, own, these, following in zip(axes, entries, names, [*names[1:], None], strict=True):
        if these != following:
            legend(each, own)


def category_ticks(ax: Any, labels: Sequence[object]) -> None:
    """Name the positions 0, 1, 2 and so on along the x axis, or some of them where there are many."""
    step, names = 1 + len(labels) // 30, [text(label, 24) for label in labels]
    slanted = sum(map(len, names[::step])) > 50
    ax.set_xticks(range(0, len(names), step), names[::step], rotation=40 * slanted, ha="right" if slanted else "center")
    ax.set_xlim(-0.5, len(names) - 0.5)
