"""Estimated marginal means and slopes, and their contrasts."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.errors import BetahatError, check_probability, suggestion
from betahat.inference.functions import Columns, LinearFunctions
from betahat.inference.means import contrasts as sets
from betahat.inference.means.comparisons import compact_letters, contrast_columns, equality_test
from betahat.inference.means.contrasts import Cell, Contrasts
from betahat.inference.multiplicity.adjust import Adjustment
from betahat.inference.scales import RATIO_NOTE, Ratio, Scale
from betahat.present.caption import covariance_facts
from betahat.present.summary import Summarised, Summary
from betahat.present.table import result_table

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from betahat.present.frame import ResultTable

_ZERO_SUM = 1e-8  # weights such as thirds, typed to eight digits, still make a contrast


@dataclass(frozen=True, eq=False, repr=False)
class Means(Summarised):
    """Marginal means or slopes: one for each cell of `factors` within each cell of `by`.

    A fit's `means` and `slopes` make these. Contrasts, tests and adjustments stay within each level of `by`.

    Examples
    --------
    >>> means = bh.lm("yield ~ block + variety", trial).means("variety")
    >>> means.pairs()
    >>> means.letters()
    """

    _functions: LinearFunctions
    _cells: list[Cell]
    """The levels of `by` and then of `factors`, row by row."""
    factors: tuple[str, ...]
    by: tuple[str, ...]
    _linear: Scale
    """The scale of the functions, on which tests are made."""
    _shown: Scale
    _ratio: Ratio | None = None
    """Where it is given, contrasts are shown as ratios."""
    _facts: Sequence[str] = ()
    _covariate: str | None = None
    """For slopes, the variable that they are in."""

    def with_functions(self, change: Callable[[LinearFunctions], LinearFunctions], fact: str) -> Means:
        """For a model with a further part: the means as `change` completes them, with a line that says how."""
        return replace(self, _functions=change(self._functions), _facts=[*self._facts, fact])

    def _subject(self, scale: Scale) -> str:
        if self._covariate is None:
            return f"means of {scale.quantity}"
        return f"slopes of {scale.quantity} in {self._covariate}"

    @property
    def _title(self) -> str:
        subject = self._subject(self._shown)
        return f"Marginal {subject}" if self._covariate is None else f"S{subject[1:]}"

    def _groups(self) -> dict[Cell, list[int]]:
        groups: dict[Cell, list[int]] = {}
        for row, cell in enumerate(self._cells):
            groups.setdefault(cell[: len(self.by)], []).append(row)
        return groups

    def _within(self, rows: list[int]) -> list[Cell]:
        if not self.factors:
            raise BetahatError("Contrasts compare the levels of the first argument of means(), and it names none.")
        return [self._cells[row][len(self.by) :] for row in rows]

    def _method(self, family: Adjustment | None = None, parts: Sequence[Columns] = ()) -> list[str]:
        facts = [
            *self._facts,
            *covariance_facts(self._functions.covariance.label),
            *self._functions.covariance.selection_facts,
        ]
        if family is None:
            return facts
        sizes = {int(np.count_nonzero(~np.isnan(part["p_value"]))) for part in parts}
        within = f" within each level of {', '.join(self.by)}" if self.by else ""
        return [*facts, *family.facts(sizes.pop() if len(sizes) == 1 else None, within)]

    def table(self, level: float = 0.95, alternative: str = "two-sided", adjust: str | None = None) -> ResultTable:
        """The estimate table of the means themselves.

        Parameters
        ----------
        level
            The confidence level of the intervals.
        alternative
            "two-sided", "less" or "greater". Each mean is tested against 0 on the linear scale.
        adjust
            A multiplicity adjustment, such as "bonferroni" or "scheffe".
        """
        family, shown = Adjustment.of(adjust), self._shown
        parts = [
            self._functions.take(rows).columns(level, alternative, family=family) for rows in self._groups().values()
        ]
        columns, index = shown.applied(_stacked(parts)), _index(self._cells, [*self.by, *self.factors])
        notes = [f"{shown.note}."] if shown.note else []
        if shown.quantity != self._linear.quantity:
            notes.append(f"Tests are of whether {self._linear.quantity} is 0.")
        facts = self._method(family, parts)
        return result_table(columns, index, self._title, facts=facts, notes=notes, level=level, alternative=alternative)

    def summary(self) -> Summary:
        """What `print` shows: the table of the means."""
        return self.table().summary()

    def plot(self, level: float = 0.95, ax: Axes | None = None) -> Figure:
        """Plot the means with their intervals. With a second variable, this is an interaction plot.

        Parameters
        ----------
        level
            The confidence level.
        ax
            The matplotlib axes to draw into. By default a new figure is made.
        """
        from betahat.present.plots import means_plot

        quantity = self._shown.quantity if self._covariate is None else f"slope in {self._covariate}"
        return means_plot(self.table(level), self._title, quantity, level, ax)

    def pairs(self, adjust: str | None = "tukey", level: float = 0.95, alternative: str = "two-sided") -> pd.DataFrame:
        """Every difference, first minus second in level order. After `scale="response"` on a log scale, every ratio.

        Parameters
        ----------
        adjust
            "tukey", "scheffe", "dunnett", "bonferroni", "sidak", "holm", "fdr" or None.
        level, alternative
            As for `table`.
        """
        return self._contrasts("Differences", sets.pairwise, level, alternative, Adjustment.of(adjust, pairwise=True))

    def versus(
        self, control: Any, adjust: str | None = "dunnett", level: float = 0.95, alternative: str = "two-sided"
    ) -> pd.DataFrame:
        """Each level against a control.

        Parameters
        ----------
        control
            A level, or a tuple of levels where there are several factors.
        adjust, level, alternative
            As for `pairs`.
        """
        return self._contrasts(
            "Differences", partial(sets.against_control, control), level, alternative, Adjustment.of(adjust)
        )

    def contrast(
        self,
        contrasts: str | Mapping[str, Any],
        adjust: str | None = None,
        level: float = 0.95,
        alternative: str = "two-sided",
    ) -> pd.DataFrame:
        """A standard set of contrasts, or your own.

        Parameters
        ----------
        contrasts
            "poly" for trends, "consecutive" for each level against the one before, or "interaction" for the products
            of the factors' pairwise differences. Or a dict that gives each name a weight for every level in order, or
            a dict of weights by level.
        adjust, level, alternative
            As for `pairs`.
        """
        make: Callable[[Sequence[Cell], str], Contrasts]
        if isinstance(contrasts, str):
            if contrasts not in sets.NAMED:
                raise BetahatError(f"There are no contrasts named {contrasts!r}. {suggestion(contrasts, sets.NAMED)}")
            name, make = sets.NAMED[contrasts]
        elif isinstance(contrasts, Mapping) and contrasts:
            name, make = "Contrasts", partial(sets.written, contrasts)
        else:
            raise BetahatError(
                'Give the contrasts by name, as in {"a vs b": [1, -1, 0]}, or name a set such as "poly".'
            )
        return self._contrasts(name, make, level, alternative, Adjustment.of(adjust))

    def _contrasts(
        self,
        name: str,
        make: Callable[[Sequence[Cell], str], Contrasts],
        level: float,
        alternative: str,
        family: Adjustment | None,
    ) -> pd.DataFrame:
        groups, ratio = self._groups(), self._ratio
        made = [make(self._within(rows), "/" if ratio else "-") for rows in groups.values()]
        # A combination whose weights do not sum to 0 is no ratio.
        if any((abs(own.weights.sum(axis=1)) > _ZERO_SUM * abs(own.weights).sum(axis=1)).any() for own in made):
            ratio = None
        side = ratio.side(alternative) if ratio else alternative
        parts = [
            contrast_columns(self._functions.take(rows), own, level, side, family)
            for rows, own in zip(groups.values(), made, strict=True)
        ]
        columns, notes = _stacked(parts), []
        if ratio:
            title = ratio.title if name == "Differences" else f"{name.replace('differences', 'levels')}: {ratio.title}"
            columns, notes = ratio.applied(columns), [RATIO_NOTE]
        else:
            title = f"{name} in the {self._subject(self._linear)}"
            if self._shown.quantity != self._linear.quantity:
                notes = [f"These are on the linear scale. They are not differences in {self._shown.quantity}."]
            elif self._shown.note:
                notes = [f"{self._shown.note}."]
        cells = [(*key, label) for key, own in zip(groups, made, strict=True) for label in own.labels]
        facts = self._method(family, parts) + (["No adjustment for multiple comparisons"] if family is None else [])
        index = _index(cells, [*self.by, "contrast"])
        return result_table(columns, index, title, facts=facts, notes=notes, level=level, alternative=alternative)

    def test(self) -> pd.DataFrame:
        """The joint F test that the means are equal, within each level of `by`: the tests of simple effects.

        Where some means are not estimable, the differences that are estimable are tested. A model with z tests has
        infinite `den_df`, and its F is the chi-square statistic divided by `df`.
        """
        groups, rows = self._groups(), []
        for own in groups.values():
            test, df = equality_test(self._functions.take(own), sets.consecutive(self._within(own), "-"))
            is_f = len(test.df) == 2
            statistic = test.statistic if is_f or not df else test.statistic / df
            rows.append((df, float(test.df[1]) if is_f else math.inf, statistic, test.p_value))
        columns = dict(
            zip(("df", "den_df", "statistic", "p_value"), map(np.array, zip(*rows, strict=True)), strict=True)
        )
        compared = ", ".join(self.factors)
        index = _index(list(groups), list(self.by)) if self.by else _index([(compared,)], ["term"])
        reasons = dict.fromkeys(index[columns["df"] == 0], "the data determine no difference between these")
        title = f"F tests that the {self._subject(self._linear)} are equal across {compared}"
        in_part = (columns["df"] > 0).any() and not self._functions.estimable.all()
        notes = ["Some means are not estimable, so only the differences that are estimable are tested."]
        return result_table(
            columns, index, title, facts=self._method(), notes=notes if in_part else [], reasons=reasons
        )

    def letters(self, alpha: float = 0.05, adjust: str | None = "tukey", level: float = 0.95) -> pd.DataFrame:
        """The table of the means with a column `letters`. Two means share one unless they differ significantly.

        Parameters
        ----------
        alpha
            The significance level of the pairwise tests.
        adjust
            Their adjustment, as for `pairs`.
        level
            The confidence level of the means' own intervals.
        """
        check_probability("alpha", alpha)
        family, table = Adjustment.of(adjust, pairwise=True), self.table(level)
        estimates, letters, parts = table["estimate"].to_numpy(), [], []
        for rows in self._groups().values():
            pairs = sets.pairwise(self._within(rows), "-")
            parts.append(contrast_columns(self._functions.take(rows), pairs, level, "two-sided", family))
            p_values = np.full((len(rows), len(rows)), np.nan)
            p_values[np.triu_indices(len(rows), 1)] = parts[-1]["p_value"]
            p_values = np.fmin(p_values, p_values.T)
            compared = np.flatnonzero(~np.isnan(p_values).all(axis=0) | (len(rows) == 1))
            order = compared[np.argsort(estimates[rows][compared], kind="stable")]
            letters += compact_letters(p_values < alpha, order)
        note = f"Means that share a letter are not shown to differ at the {alpha * 100:g}% level."
        facts = self._method(family, parts)
        if family is not None:
            facts[-1] = f"Letters: {facts[-1]}"
        return result_table(
            table.assign(letters=letters),
            None,
            self._title,
            facts=facts,
            notes=[*table.caption.notes, note],
            level=level,
        )


def _stacked(parts: Sequence[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _index(cells: list[Cell], names: list[str]) -> Any:
    import pandas as pd

    if len(names) > 1:
        return pd.MultiIndex.from_tuples(cells, names=names)
    return pd.Index([cell[0] for cell in cells], name=names[0]) if names else pd.Index(["overall"])
