"""Plots of a fit's coefficients: a row for each, and an event study along its periods."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.errors import BetahatError
from betahat.present.canvas import COLOURS, GUIDE, MOST_PANELS, category_ticks, name_axes, panels, text
from betahat.present.plots import finite_estimates, interval_label
from betahat.present.terms import TermColumns, chosen, large_terms, relabelled

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LABELS = 60
_MOST_PERIOD_TICKS = 16


@dataclass(frozen=True)
class EffectAxis:
    """The axis along which the estimates lie."""

    quantity: str
    level: float
    is_ratio: bool = False

    @property
    def no_effect(self) -> int:
        """0 for a difference, and 1 for a ratio."""
        return int(self.is_ratio)

    def draw(self, ax: Any, side: str) -> str:
        """Set the scale of the "x" or "y" axis and mark no effect on it. Returns its label."""
        (ax.axvline if side == "x" else ax.axhline)(self.no_effect, **GUIDE)
        if self.is_ratio:
            from matplotlib import ticker

            ax.set(**{f"{side}scale": "log"})
            axis, (low, high) = getattr(ax, f"{side}axis"), getattr(ax, f"get_{side}lim")()
            steps = (1, 2, 5) if high < 300 * low else (1,)
            axis.set_major_locator(ticker.MaxNLocator(6) if high < 5 * low else ticker.LogLocator(subs=steps))
            axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
            axis.set_minor_locator(ticker.NullLocator())
        return interval_label(self.level, self.quantity)


def coefficients_plot(
    table: Any,
    terms: Sequence[TermColumns],
    effects: EffectAxis,
    keep: Any = None,
    drop: Any = None,
    labels: Mapping[str, str] | None = None,
    ax: Any = None,
) -> Figure:
    """A panel for each event study among the coefficients chosen, and one for all the others.

    The intercept and large factors are left out, unless `keep` names them or there is nothing else.
    """
    names, labels = list(table.index), labels or {}
    term_of = {names[j]: term.label for term in terms for j in term.columns}
    hidden = {*large_terms(terms), "Intercept"}
    shown = (
        chosen(term_of, keep, drop, hidden) or chosen(term_of, keep, drop, ["Intercept"]) or chosen(term_of, keep, drop)
    )
    if not shown:
        raise BetahatError("No coefficient is left to plot. Keep more, or drop fewer.")
    events = [term for term in terms if term.periods and term.label in map(term_of.get, shown)][: MOST_PANELS - 1]
    others = [name for name in shown if term_of[name] not in {term.label for term in events}]
    figure, axes = panels(len(events) + bool(others), ax, None if events else min(1.5 + 0.28 * len(others), 14))
    for each, term in zip(axes, events, strict=False):
        _event_study(each, table.iloc[term.columns.start : term.columns.stop], shown, term, effects, labels)
    if others:
        _rows(axes[-1], table.loc[others], effects, labels)
    return figure


def _rows(ax: Any, table: Any, effects: EffectAxis, labels: Mapping[str, str]) -> None:
    """A row for each estimate. One that is not estimable on its own is hollow."""
    (estimate, lower, upper), rows = finite_estimates(table), np.arange(len(table))
    step = 1 + len(table) // _MOST_LABELS
    ax.hlines(rows, lower, upper, color=COLOURS[0], linewidth=1.5 / step**0.5)
    fills = np.where(table["estimable"], COLOURS[0], "white")
    ax.scatter(estimate, rows, s=28 / step, zorder=3, edgecolors=COLOURS[0], c=fills)
    is_open = np.isinf(table["lower"]) | np.isinf(table["upper"])
    remarks = np.select([np.isnan(estimate), is_open], [" (no estimate)", " (unbounded)"], "")
    names = [text(relabelled(name, labels)) + remark for name, remark in zip(table.index, remarks, strict=True)]
    ax.set_yticks(rows[::step], names[::step])
    ax.set_ylim(len(rows) - 0.4, -0.6)
    name_axes(ax, effects.draw(ax, "x"))


def _event_study(
    ax: Any, table: Any, shown: Sequence[str], term: TermColumns, effects: EffectAxis, labels: Mapping[str, str]
) -> None:
    """The estimates along their periods. A reference period is a hollow square at no effect."""
    try:
        positions = np.array(term.periods, np.float64)
    except ValueError:
        positions = np.arange(len(term.periods), dtype=np.float64)
        category_ticks(ax, term.periods)
    else:
        if len(positions) <= _MOST_PERIOD_TICKS:
            ax.set_xticks(positions, term.periods)
        else:
            ax.xaxis.get_major_locator().set_params(integer=not (positions % 1).any())
    references = list(term.references)
    values = np.full((3, len(positions)), np.nan)
    values[:, np.delete(np.arange(len(positions)), references)] = np.where(
        table.index.isin(shown), finite_estimates(table), np.nan
    )
    values[0, references] = effects.no_effect
    order = np.argsort(positions)
    ax.vlines(positions, values[1], values[2], color=COLOURS[0], linewidth=1.5)
    ax.plot(positions[order], values[0, order], marker="o", markersize=5, color=COLOURS[0], linewidth=0.8)
    ax.plot(positions[references], values[0, references], "s", markersize=7, color=COLOURS[0], markerfacecolor="white")
    compared = ", ".join(term.periods[place] for place in references)
    along = relabelled(table.index[0].partition("[")[0].rpartition(":")[2], labels)
    along += f" (reference: {compared})" if compared else ""
    name_axes(ax, along, effects.draw(ax, "y"), relabelled(term.label, labels))
