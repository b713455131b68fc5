"""Plots of estimates: means, regions and paths."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.arrays import Array
from betahat.present.canvas import COLOURS, GUIDE, MOST_PANELS, category_ticks, colour, legend, name_axes, panels, text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LONGEST_MODEL = 50  # characters in a model's label


def finite_estimates(table: Any) -> tuple[Array, ...]:
    """An estimate table's estimates and limits, with NaN for any that is infinite."""
    return tuple(np.where(np.isfinite(table[name]), table[name], np.nan) for name in ("estimate", "lower", "upper"))


def interval_label(level: float, quantity: str = "estimate") -> str:
    """The label of an axis that shows estimates of this `quantity` with their intervals."""
    return f"{quantity.removeprefix('the ')}, with {level * 100:g}% interval"


def _series(ax: Any, positions: Array, table: Any, shade: str, joined: bool) -> Any:
    estimate, lower, upper = finite_estimates(table)
    ax.vlines(positions, lower, upper, color=shade, linewidth=1.5)
    # An arrowhead stands for a limit that is infinite.
    for limit, other, marker in (("upper", lower, "^"), ("lower", upper, "v")):
        if (is_open := np.isinf(table[limit].to_numpy())).any():
            ax.vlines(positions[is_open], other[is_open], estimate[is_open], color=shade, linewidth=1.5)
            ax.plot(positions[is_open], estimate[is_open], marker, markersize=11, color=shade)
    return ax.plot(positions, estimate, marker="o", markersize=5, color=shade, linewidth=1 if joined else 0)[0]


def means_plot(table: Any, title: str, quantity: str, level: float, ax: Any) -> Figure:
    """The last variable runs along the axis, with a line for each combination of the others."""
    figure, (axes,) = panels(1, ax)
    keys = [key if isinstance(key, tuple) else (key,) for key in table.index]
    along, lines = list(dict.fromkeys(key[-1] for key in keys)), list(dict.fromkeys(key[:-1] for key in keys))
    places, entries = {value: place for place, value in enumerate(along)}, []
    for place, line in enumerate(lines):
        rows = [row for row, key in enumerate(keys) if key[:-1] == line]
        dodge = 0.25 * (place - (len(lines) - 1) / 2) / len(lines)
        positions = np.array([places[keys[row][-1]] for row in rows]) + dodge
        drawn = _series(axes, positions, table.iloc[rows], colour(place), len(lines) > 1)
        entries.append((drawn, ", ".join(map(str, line))))
    category_ticks(axes, along)
    legend(axes, entries if lines[0] else [], ", ".join(table.index.names[:-1]))
    name_axes(axes, table.index.names[-1] or "", interval_label(level, quantity), title)
    return figure


def coefficient_paths(table: Any, level: float, ax: Any) -> Figure:
    """A panel for each term of a table indexed by key and term."""
    terms = list(table.index.unique("term"))[:MOST_PANELS]
    figure, axes = panels(len(terms), ax)
    for each, term in zip(axes, terms, strict=True):
        rows = table.xs(term, level="term")
        if rows.index.dtype.kind == "f":
            rows = rows.sort_index()
            estimate, lower, upper = finite_estimates(rows)
            each.fill_between(rows.index, lower, upper, color=COLOURS[0], alpha=0.2, linewidth=0)
            each.plot(rows.index, estimate, marker="o", markersize=4, color=COLOURS[0])
        else:
            _series(each, np.arange(len(rows)), rows, COLOURS[0], False)
            category_ticks(each, list(rows.index))
        name_axes(each, ", ".join(rows.index.names).replace("tau", "τ"), interval_label(level), term)
    return figure


def ellipse(outline: Array, centre: Array, labels: Sequence[str], title: str, ax: Any) -> Figure:
    """A confidence region for two functions, from the points of its `outline`."""
    figure, (axes,) = panels(1, ax)
    axes.fill(*outline, facecolor=COLOURS[0] + "33", edgecolor=COLOURS[0])
    axes.plot(*centre, marker="o", color=COLOURS[0])
    name_axes(axes, labels[0], labels[1], title)
    return figure


def profile_plot(
    points: Array, values: Array, best: float, limits: tuple[float, float], cut: float, level: float, ax: Any
) -> Figure:
    """Box and Cox's profile log-likelihood, with the interval in which it lies above `cut`."""
    figure, (axes,) = panels(1, ax)
    axes.plot(points, values, color=COLOURS[0])
    axes.axhline(cut, **GUIDE)
    span = axes.axvspan(*np.clip(limits, points[0], points[-1]), color=COLOURS[0], alpha=0.12, linewidth=0)
    mark = axes.axvline(best, color=COLOURS[1], linewidth=1)
    legend(axes, [(mark, f"λ = {best:.4g}"), (span, f"{level * 100:g}%: {limits[0]:.4g} to {limits[1]:.4g}")])
    name_axes(axes, "λ", "log-likelihood, less its maximum", "Box-Cox profile")
    return figure


def _model_names(models: Sequence[str]) -> list[str]:
    """Each model's terms; or where those are too many to write, how they differ from the model before."""
    names, before = [], list[str]()
    for model in models:
        terms = model.split(" + ")
        changes = [
            *(f"+ {term}" for term in terms if term not in before),
            *(f"− {t}" for t in before if t not in terms),
        ]
        names.append(model if len(model) <= _LONGEST_MODEL or not before else "as above " + " ".join(changes))
        before = terms
    return names


def selection_path(scores: Any, actions: Any, models: Any, chosen: int, ax: Any) -> Figure:
    """A row for each model, named by the step's action in a stepwise search and else by its terms."""
    figure, (axes,) = panels(1, ax, min(1.8 + 0.28 * len(scores), 14))
    values, rows = scores.where(np.isfinite(scores)).to_numpy(), np.arange(len(scores))
    axes.plot(values, rows, marker="o", markersize=4, color=COLOURS[0])
    place = scores.index.get_loc(chosen)
    axes.plot(values[place], place, "o", markersize=11, fillstyle="none", color=COLOURS[1])
    names = _model_names([model or "1" for model in models]) if actions is None else list(actions)
    if actions is not None:
        names[0] += f": {models.iloc[0] or 1}"
    axes.set_yticks(rows, [text(name, _LONGEST_MODEL) for name in names], fontsize=8)
    axes.get_yticklabels()[place].set(color=COLOURS[1], fontweight="bold")
    axes.set_ylim(len(rows) - 0.4, -0.6)
    name_axes(
        axes,
        f"{scores.name}; the chosen model is ringed",
        "",
        "Best model of each size" if actions is None else "Selection path",
    )
    return figure


def ridge_trace(path: Any, penalty: float, ax: Any) -> Figure:
    """Each standardised coefficient along the penalties. The largest are named."""
    figure, (axes,) = panels(1, ax)
    largest = np.argsort(-path.abs().max().to_numpy())
    for j in largest[len(COLOURS) :]:
        axes.semilogx(path.index, path.iloc[:, j], color="#cccccc", linewidth=0.8)
    entries = [
        (axes.semilogx(path.index, path.iloc[:, j], color=shade)[0], path.columns[j])
        for j, shade in zip(largest, COLOURS, strict=False)
    ]
    if penalty:
        entries.append((axes.axvline(penalty, **GUIDE), f"penalty {penalty:.3g}"))
    legend(axes, entries)
    name_axes(axes, "penalty", "coefficient × its column's sd", "Ridge trace")
    return figure
