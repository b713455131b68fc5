"""Plots of a Monte Carlo study."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.arrays import Array
from betahat.present.canvas import GREY, category_ticks, colour, legend, name_axes, panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DENSITIES = {"norm": "normal", "t": "t", "chi2": "scaled χ²", "ncf": "noncentral F", "f": "F"}
_STATISTICS = {"estimate": "estimate", "t": "(estimate − truth) / se", "F": "(estimate / se)²"}


def distributions(samples: Mapping[str, Sequence[tuple[str, Array, float | None, Any]]], kind: str, ax: Any) -> Figure:
    """A panel for each parameter, with each estimator's draws and, where there is one, the theory's density."""
    figure, axes = panels(len(samples), ax)
    for each, (name, arms) in zip(axes, samples.items(), strict=True):
        ends = np.array([np.quantile(values, [0.002, 0.998]) for _, values, _, _ in arms])
        low, high = ends.min(), ends.max()
        edges = np.linspace(
            *((low, high) if low < high else (low - 1, high + 1)), min(70, 8 + int(len(arms[0][1]) ** 0.4))
        )
        grid, entries, theories, top = np.linspace(edges[0], edges[-1], 300), [], {}, 0.0
        for place, (label, values, truth, theory) in enumerate(arms):
            density = np.histogram(values, edges)[0] / (len(values) * np.diff(edges))
            entries.append(
                (
                    each.stairs(
                        density, edges, fill=len(arms) == 1, color=colour(place), alpha=0.45 if len(arms) == 1 else 1
                    ),
                    label,
                )
            )
            top = max(top, density.max())
            if theory is not None:
                (line,) = each.plot(grid, theory.pdf(grid), color="black", linewidth=1, linestyle="--")
                theories[f"theory: {_DENSITIES[theory.dist.name]}"] = line
            if truth is not None:
                each.axvline(truth, color=GREY, linewidth=0.8, linestyle=":")
        each.set_ylim(0, 1.3 * top)
        legend(each, [*entries[:10], *((line, label) for label, line in theories.items())])
        name_axes(each, _STATISTICS[kind], "density", name)
    return figure


def over_grid(table: Any, grid: list[str], measure: str, ax: Any) -> Figure:
    """A measure along the grid's first entry, with twice its Monte Carlo error either way."""
    names = list(dict.fromkeys(table["parameter"]))
    figure, axes = panels(len(names), ax)
    along, others = (grid[0], [*grid[1:], "estimator"]) if grid else ("estimator", [])
    for each, name in zip(axes, names, strict=True):
        rows = table[table["parameter"] == name]
        numeric, values = rows[along].dtype.kind in "if", list(dict.fromkeys(map(str, rows[along])))
        labels = [
            ", ".join(str(row[key]) if key == "estimator" else f"{key}={row[key]}" for key in others)
            for _, row in rows.iterrows()
        ]
        entries = []
        for place, label in enumerate(dict.fromkeys(labels)):
            part = rows[[own == label for own in labels]]
            part = part.sort_values(along) if numeric else part
            x = part[along] if numeric else [values.index(str(value)) for value in part[along]]
            style = {"marker": "o", "markersize": 4, "color": colour(place), "linestyle": "-" if grid else ""}
            entries.append((each.errorbar(x, part[measure], 2 * part[f"{measure}_mcse"], **style), label))
        if not numeric:
            category_ticks(each, values)
        each.axhline({"coverage": 0.95, "rejection": 0.05}.get(measure, 0), color=GREY, linewidth=0.8, linestyle=":")
        legend(each, entries if others else [])
        name_axes(each, along, f"{measure} ± 2 Monte Carlo se", name)
    return figure
