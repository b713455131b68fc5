"""Plots of a mixed model's predicted effects."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from betahat.arrays import Array
from betahat.present.canvas import COLOURS, GUIDE, MOST_PANELS, most_unusual, name_axes, panels, text
from betahat.present.residual_plots import against_fitted, against_normal

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LABELS = 40
_MOST_LEVELS = 1000  # beyond these, evenly spaced ranks draw the same picture


def _labels(index: Any) -> Array:
    return np.array([":".join(map(str, level)) if isinstance(level, tuple) else level for level in index], object)


def caterpillars(groupings: Mapping[str, tuple[Any, Any]], level: float, ax: Any) -> Figure:
    """A panel for each effect of each grouping, given its tables of effects and of their standard deviations.

    The levels of a grouping are in the order of its first effect.
    """
    shown = [(label, name) for label, (effects, _) in groupings.items() for name in effects.columns][:MOST_PANELS]
    tallest = max(len(effects) for effects, _ in groupings.values())
    figure, axes = panels(len(shown), ax, 1.8 + 0.16 * min(tallest, _MOST_LABELS))
    for each, (label, name) in zip(axes, shown, strict=True):
        effects, spreads = groupings[label]
        ranks = np.unique(np.linspace(0, len(effects) - 1, min(len(effects), _MOST_LEVELS)).round().astype(np.intp))
        order = np.argsort(effects.iloc[:, 0].to_numpy(), kind="stable")[ranks]
        values, margins = (
            effects[name].to_numpy()[order],
            spreads[name].to_numpy()[order] * special.ndtri((1 + level) / 2),
        )
        is_few = len(ranks) <= _MOST_LABELS
        each.axvline(0, **GUIDE)
        each.hlines(ranks + 1, values - margins, values + margins, color=COLOURS[0], linewidth=1.2 if is_few else 0.3)
        each.scatter(values, ranks + 1, s=14 if is_few else 3, color=COLOURS[0], zorder=3)
        if is_few:
            size = "small" if len(ranks) <= 15 else "xx-small"
            each.set_yticks(ranks + 1, [text(word, 20) for word in _labels(effects.index[order])], size=size)
        name_axes(
            each, f"predicted effect with {level * 100:g}% interval", label if is_few else f"rank among {label}", name
        )
    return figure


def mixed_panels(fitted: Any, residuals: Any, scaling: Array, effects: Mapping[str, Any], ax: Any) -> Figure:
    """Residuals against fitted values, and Q-Q plots of the residuals times `scaling` and of the random effects."""
    shown = [(label, own[name]) for label, own in effects.items() for name in own.columns if own[name].any()]
    figure, (mean, normal, *rest) = panels(min(2 + len(shown), MOST_PANELS), ax)
    standard = residuals.to_numpy() * scaling
    unusual = most_unusual(standard)
    against_fitted(mean, fitted.to_numpy(), residuals.to_numpy(), residuals.index, unusual)
    against_normal(normal, standard / (standard.std() or 1), residuals.index, unusual)
    for each, (label, values) in zip(rest, shown, strict=False):
        standard = values.to_numpy() / np.sqrt(np.mean(np.square(values.to_numpy())))
        against_normal(each, standard, _labels(values.index), most_unusual(standard, 2))
        name_axes(each, "normal quantile", "standardised effect", f"Q-Q: {values.name} | {label}")
    return figure
