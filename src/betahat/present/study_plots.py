"""Plots of a Monte Carlo study."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.arrays import Array
from betahat.present.canvas import GUIDE, category_ticks, colour, legends, name_axes, panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_STATISTICS = {
    "estimate": "estimate",
    "t": "(estimate − truth) / se",
    "F": "(estimate / se)²",
    "joint test": "statistic",
}
_NOMINAL = {"coverage": 0.95, "rejection": 0.05}


@dataclass(frozen=True)
class Sample:
    """One estimator's draws of a statistic."""

    label: str
    values: Array
    truth: float | None
    theory: Any
    """A law with a `pdf` and a `name`, or None."""
    kind: str


def distributions(samples: Mapping[str, Sequence[Sample]], ax: Any) -> Figure:
    """A panel for each parameter, with each estimator's draws and, where there is one, the theory's density."""
    figure, axes = panels(len(samples), ax)
    legends(axes, [_histograms(each, _distinct(own)) for each, own in zip(axes, samples.values(), strict=True)])
    for each, name in zip(axes, samples, strict=True):
        name_axes(each, _STATISTICS[samples[name][0].kind], "density", name)
    return figure


def _distinct(samples: Sequence[Sample]) -> list[Sample]:
    """Estimators that differ only in their standard errors would hide each other, so they share an entry."""
    merged: dict[bytes, Sample] = {}
    for sample in samples:
        first = merged.get(key := sample.values.tobytes())
        merged[key] = sample if first is None else replace(first, label=f"{first.label} = {sample.label}")
    return list(merged.values())


def _histograms(ax: Any, samples: Sequence[Sample]) -> list[tuple[Any, str]]:
    """Returns the entries of their legend."""
    ends = np.array([np.quantile(sample.values, [0.002, 0.998]) for sample in samples])
    low, high = (ends.min(), ends.max()) if np.ptp(ends) else (ends.min() - 1, ends.max() + 1)
    edges = np.linspace(low, high, min(70, 8 + int(len(samples[0].values) ** 0.4)))
    grid, alone = np.linspace(low, high, 300), len(samples) == 1
    entries, theories, top = [], {}, 0.0
    for place, sample in enumerate(samples):
        density = np.histogram(sample.values, edges)[0] / (len(sample.values) * np.diff(edges))
        top = max(top, density.max())
        steps = ax.stairs(density, edges, fill=alone, color=colour(place), alpha=0.45 if alone else 1)
        entries.append((steps, sample.label))
        if sample.theory is not None:
            (line,) = ax.plot(grid, sample.theory.pdf(grid), color="black", linewidth=1, linestyle="--")
            theories[f"theory: {sample.theory.name}"] = line
    for truth in {sample.truth for sample in samples} - {None}:
        ax.axvline(truth, **GUIDE)
    ax.set_ylim(0, 1.15 * top)
    return [*entries[:10], *((line, label) for label, line in theories.items())]


def over_grid(table: Any, grid: list[str], measure: str, ax: Any) -> Figure:
    """A measure along the grid's first entry, with twice its Monte Carlo error either way."""
    names = list(dict.fromkeys(table["parameter"]))
    figure, axes = panels(len(names), ax)
    along = grid[0] if grid else "estimator"
    table = table.assign(_line=table["estimator"] if grid else "")
    for name in reversed(grid[1:]):
        table["_line"] = [f"{name}={value}, {line}" for value, line in zip(table[name], table["_line"], strict=True)]
    entries = []
    for each, name in zip(axes, names, strict=True):
        entries.append(_error_bars(each, table[table["parameter"] == name], along, measure, joined=bool(grid)))
        each.axhline(_NOMINAL.get(measure, 0), **GUIDE)
        name_axes(each, along, f"{measure} ± 2 Monte Carlo se", name)
    legends(axes, entries)
    return figure


def _error_bars(ax: Any, rows: Any, along: str, measure: str, joined: bool) -> list[tuple[Any, str]]:
    """Returns the entries of their legend."""
    if rows[along].dtype.kind in "if":
        rows = rows.assign(_x=rows[along]).sort_values("_x", kind="stable")
    else:
        codes, labels = rows[along].map(str).factorize()
        rows = rows.assign(_x=codes)
        category_ticks(ax, list(labels))
    entries = []
    for place, (label, part) in enumerate(rows.groupby("_line", sort=False)):
        style = {"marker": "o", "markersize": 4, "color": colour(place), "linestyle": "-" if joined else ""}
        entries.append((ax.errorbar(part["_x"], part[measure], 2 * part[f"{measure}_mcse"], **style), label))
    return entries if joined else []
