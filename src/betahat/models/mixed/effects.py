"""Estimated covariances and predicted effects of random terms, as tables, summary lines and plots.

Nothing here assumes normal errors or a residual variance.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.linalg import solve_triangular

from betahat.arrays import Array, label_index
from betahat.data.columns import Chunk
from betahat.errors import BetahatError, check_probability, listing, suggestion
from betahat.inference.effects.average import Effects
from betahat.inference.effects.variables import Variable
from betahat.inference.scales import Scale
from betahat.linalg.rows import Block
from betahat.models.mixed.marginal_effects import mixed_effects
from betahat.models.mixed.terms import RandomGrouping, seen_only
from betahat.present.caption import MOST_DATA_ROWS
from betahat.present.grid import Grid
from betahat.present.numbers import number
from betahat.present.table import result_table

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

ConditionalVariance = Callable[[int, Array], Array]
"""Given a grouping's place and a row z: Var(z'b | y) for the working effects b of each of its levels."""


@dataclass(frozen=True)
class GroupingEffects:
    """What was estimated for one grouping, in the units of the linear predictor."""

    terms: RandomGrouping
    roots: Sequence[Array]
    """For each component a square R, with RR' its covariance. A singular one has columns that are exactly 0."""
    effects: Array
    """The predicted working effects, q x levels."""
    within: Sequence[str]
    """The labels of the groupings that this one is nested in."""

    @cached_property
    def working_root(self) -> Array:
        """R with RR' the covariance of the working effects."""
        return np.hstack([own.loadings @ root for own, root in zip(self.terms.components, self.roots, strict=True)])

    @cached_property
    def named_root(self) -> Array:
        """The same for the named effects."""
        named = np.zeros((len(self.terms.names),) * 2)
        for own, root in zip(self.terms.components, self.roots, strict=True):
            named[own.named, own.named] = solve_triangular(own.triangle, root)
        return named

    @property
    def spreads(self) -> Array:
        """The standard deviations of the named effects."""
        return np.asarray(np.hypot.reduce(self.named_root, axis=1, initial=0.0))

    def correlations(self) -> Array:
        """Those of the named effects; NaN for an effect that does not vary."""
        with np.errstate(invalid="ignore"):
            unit = self.named_root / self.spreads[:, None]
        return np.asarray(np.clip(unit @ unit.T, -1, 1))

    def to_named(self) -> tuple[Array, Array]:
        """P for which the named effects are P times the working ones, plus a part that no row shows; its spreads."""
        inverse = np.linalg.pinv(self.working_root)
        hidden = self.named_root - self.named_root @ inverse @ self.working_root
        is_redundant = len(self.working_root) < len(self.named_root)
        return self.named_root @ inverse, np.hypot.reduce(hidden, axis=1, initial=0.0) * is_redundant

    def table(self, values: Array, title: str) -> pd.DataFrame:
        """A value for each named effect at each level."""
        columns = dict(zip(self.terms.names, values, strict=True))
        return result_table(columns, self.terms.index(), title, most_rows=MOST_DATA_ROWS)

    def boundary_notes(self) -> list[str]:
        """What it means that a covariance is singular, in plain words."""
        notes, label = [], self.terms.label
        for own, root in zip(self.terms.components, self.roots, strict=True):
            rank, names = int(root.any(axis=0).sum()), self.terms.names[own.named]
            if not rank:
                what = "" if names == ("Intercept",) else f" in {listing(names)}"
                notes.append(
                    f"The variance of {own.label} is estimated as exactly 0: the levels of {label} differ no "
                    f"more{what} than chance explains. The fit is the same as without it."
                )
            elif own.size == 2 > rank:
                sign = self.correlations()[own.named, own.named][0, 1]
                notes.append(
                    f"In {own.label}, the correlation is estimated as {sign:+.0f}: the data show the levels of "
                    f"{label} to differ in one way only, not in two."
                )
            elif own.size > rank:
                notes.append(
                    f"In {own.label}, the {own.size} effects vary in only {rank} independent way{'s' * (rank > 1)}: "
                    f"the data show no more than that among the levels of {label}."
                )
        return notes


@dataclass(frozen=True)
class RandomEffects:
    """The random part of a fit."""

    groupings: Sequence[GroupingEffects]

    @property
    def in_formula_order(self) -> list[GroupingEffects]:
        return sorted(self.groupings, key=lambda own: own.terms.places)

    @property
    def singular(self) -> bool:
        return not all(root.any(axis=0).all() for own in self.groupings for root in own.roots)

    @property
    def parameter_count(self) -> int:
        return sum(len(own.terms.directions) for own in self.groupings)

    @property
    def mean_variance(self) -> float:
        """The variance of a row's random part, averaged over the rows (Johnson, 2014)."""
        return float(sum(np.square(own.working_root).sum() for own in self.groupings))

    def linear(self, rows: Block | Chunk) -> Array:
        """Zb: the sum of the predicted effects in each row, to which a level that the fit has not seen adds 0."""
        parts = [seen_only(own.terms.columns(rows)).times(own.effects.ravel()) for own in self.groupings]
        return sum(parts[1:], parts[0])

    def facts(self) -> list[str]:
        """The summary's line on the groupings: their levels, and whether they are nested or crossed."""
        shown, words = self.in_formula_order, []
        for place, own in enumerate(shown):
            label, text = own.terms.label, f"{own.terms.label} ({own.terms.levels.size:,} levels"
            outer = [other for other in shown if other.terms.label in own.within]
            direct = [o.terms.label for o in outer if not any(o.terms.label in other.within for other in outer)]
            crossed = [
                o.terms.label for o in shown[:place] if o.terms.label not in own.within and label not in o.within
            ]
            text += f", nested in {' and '.join(direct)}" if direct else ""
            words.append(text + (f", crossed with {' and '.join(crossed)})" if crossed else ")"))
        return [f"Groups: {'; '.join(words)}"]

    def grid(self, residual: float | None = None) -> Grid:
        """The summary's table of standard deviations, variances and correlations, with the `residual` one last."""
        labels, spreads, remarks = [], [], []
        for own in self.in_formula_order:
            names, correlations = own.terms.names, own.correlations()
            labels += [(own.terms.label, name) for name in names]
            spreads += own.spreads.tolist()
            for part in own.terms.components:
                for j in range(part.named.start, part.named.stop):
                    earlier = correlations[j, part.named.start : j]
                    remarks.append(" ".join("    ." if np.isnan(value) else f"{value:5.2f}" for value in earlier))
        if residual is not None:
            labels, spreads, remarks = [*labels, ("Residual", "")], [*spreads, residual], [*remarks, ""]
        columns = {"sd": [number(s) for s in spreads], "variance": [number(s * s) for s in spreads]}
        if any(remarks):
            columns["correlations"] = remarks
        return Grid(("random", "effect"), labels, columns, words=("correlations",))

    def notes(self) -> list[str]:
        """The summary's account of a singular fit."""
        notes = [note for own in self.in_formula_order for note in own.boundary_notes()]
        return [*notes, "Such a singular fit is a result and not a failure. Its tests stay valid."] if notes else []


class HasRandomEffects:
    """Gives the tables and the plot of random effects to a fit with `random` and `conditional_variance`."""

    random: RandomEffects

    def conditional_variance(self) -> ConditionalVariance:
        """The variances of the effects given the data, for the groupings in the order of `random.groupings`."""
        raise NotImplementedError

    def average_effects(self, scale: Scale, variables: Sequence[Variable], by: Sequence[str]) -> Effects:
        """What `marginal_effects` shows, with the random slopes where they count."""
        return mixed_effects(self, scale, variables, by)

    @property
    def singular(self) -> bool:
        """Whether some covariance matrix is on its boundary: a variance of 0, or effects that are fully correlated."""
        return self.random.singular

    @property
    def random_cov(self) -> dict[str, pd.DataFrame]:
        """For each grouping, the covariance matrix of the effects at one level."""
        tables = {}
        for own in self.random.in_formula_order:
            label, names = own.terms.label, own.terms.names
            columns = dict(zip(names, own.named_root @ own.named_root.T, strict=True))
            tables[label] = result_table(columns, label_index(names), f"Covariance of the random effects of {label}")
        return dict(tables)

    @property
    def random_effects(self) -> dict[str, pd.DataFrame]:
        """For each grouping, the predicted effects of its levels: their conditional modes given the data."""
        return {
            own.terms.label: own.table(own.to_named()[0] @ own.effects, f"Predicted effects of {own.terms.label}")
            for own in self.random.in_formula_order
        }

    @property
    def random_effects_se(self) -> dict[str, pd.DataFrame]:
        """For each grouping, the effects' standard deviations given the data, with the parameters taken as known."""
        variance, tables = self.conditional_variance(), {}
        for place, own in enumerate(self.random.groupings):
            spreads = [
                np.hypot(np.sqrt(np.maximum(variance(place, z), 0)), s) for z, s in zip(*own.to_named(), strict=True)
            ]
            title = f"Conditional standard deviations of the effects of {own.terms.label}"
            tables[own.terms.label] = own.table(np.array(spreads), title)
        return {own.terms.label: tables[own.terms.label] for own in self.random.in_formula_order}

    def plot_random_effects(self, grouping: str | None = None, level: float = 0.95, ax: Any = None) -> Figure:
        """The levels' predicted effects in rising order, each with its interval: a caterpillar plot.

        Parameters
        ----------
        grouping
            The grouping to show; by default all.
        level
            The probability that an effect lies in its interval, given the data and the estimated parameters.
        ax
            Axes to draw on: one for each panel, or one to be split.
        """
        from betahat.present.effect_plots import caterpillars

        check_probability("level", level)
        effects, spreads = self.random_effects, self.random_effects_se
        if grouping is not None and grouping not in effects:
            raise BetahatError(f"The fit has no grouping {grouping!r}. {suggestion(str(grouping), effects)}")
        return caterpillars(
            {name: (effects[name], spreads[name]) for name in effects if grouping in (None, name)}, level, ax
        )
