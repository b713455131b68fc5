"""Estimated marginal means and slopes, and their contrasts."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.arrays import Array, table
from betahat.data.columns import level_label
from betahat.errors import BetahatError, listing, suggestion
from betahat.inference.functions import Columns, LinearFunctions
from betahat.inference.multiplicity.adjust import Family
from betahat.inference.scales import Scale
from betahat.inference.statements import finite_numbers
from betahat.present.summary import Summarised, Summary, estimate_grid

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_CONTRAST_VALUES = 2**27


@dataclass(frozen=True, eq=False, repr=False)
class Means(Summarised):
    """Marginal means or slopes: one for each cell of `factors` within each cell of `by`."""

    _functions: LinearFunctions
    _cells: list[tuple[Any, ...]]
    """The levels of `by` and then of `factors`, row by row."""
    factors: tuple[str, ...]
    by: tuple[str, ...]
    _title: str
    _scale: Scale | None = None

    def table(self, level: float = 0.95, alternative: str = "two-sided", adjust: str | None = None) -> pd.DataFrame:
        """The estimate table of the means themselves."""
        return table(self._own_columns(level, alternative, adjust), _index(self._cells, [*self.by, *self.factors]))

    def _own_columns(self, level: float = 0.95, alternative: str = "two-sided", adjust: str | None = None) -> Columns:
        columns = self._columns(None, level, alternative, Family.of(adjust))
        return self._scale.applied(columns) if self._scale else columns

    def summary(self) -> Summary:
        labels = [_label(cell) or "overall" for cell in self._cells]
        return Summary(
            self._title, grid=estimate_grid(", ".join([*self.by, *self.factors]), labels, self._own_columns())
        )

    def plot(self, level: float = 0.95, ax: Axes | None = None) -> Figure:
        """The means with their intervals; with a second variable, an interaction plot."""
        from betahat.present.plots import means_plot

        return means_plot(self.table(level), self._title, level, ax)

    def pairs(self, adjust: str | None = "tukey", level: float = 0.95, alternative: str = "two-sided") -> pd.DataFrame:
        """Every difference, first minus second in level order, on the model's linear scale."""

        def contrasts(labels: list[str]) -> tuple[list[str], Any]:
            return self._differences(labels, *np.triu_indices(len(labels), 1))

        return self._contrasts(contrasts, level, alternative, Family.of(adjust, pairwise=True))

    def versus(
        self, control: Any, adjust: str | None = "dunnett", level: float = 0.95, alternative: str = "two-sided"
    ) -> pd.DataFrame:
        """Each level minus the `control`, which is a tuple where there are several factors."""
        wanted = _label(control if isinstance(control, tuple) else (control,))

        def contrasts(labels: list[str]) -> tuple[list[str], Any]:
            if wanted not in labels:
                raise BetahatError(f"There is no level {wanted!r} to be the control. {suggestion(wanted, labels)}")
            others = np.delete(np.arange(len(labels)), labels.index(wanted))
            return self._differences(labels, others, np.full(len(others), labels.index(wanted)))

        return self._contrasts(contrasts, level, alternative, Family.of(adjust))

    def contrast(
        self,
        contrasts: Mapping[str, Any],
        adjust: str | None = None,
        level: float = 0.95,
        alternative: str = "two-sided",
    ) -> pd.DataFrame:
        """Named combinations: each has a weight for every level in order, or a dict of weights by level."""
        if not isinstance(contrasts, Mapping) or not contrasts:
            raise BetahatError('Give the contrasts by name, as in {"a vs b": [1, -1, 0]}.')

        def weights(labels: list[str]) -> tuple[list[str], Any]:
            return list(contrasts), np.array([_weights(name, given, labels) for name, given in contrasts.items()])

        return self._contrasts(weights, level, alternative, Family.of(adjust))

    def _differences(self, labels: list[str], first: Array, second: Array) -> tuple[list[str], Any]:
        from scipy.sparse import csr_array

        if len(first) * self._functions.matrix.shape[1] > MAX_CONTRAST_VALUES:
            raise BetahatError(
                f"{len(first):,} comparisons are too many for this model. Choose levels with at=, or use versus()."
            )
        rows = np.tile(np.arange(len(first)), 2)
        weights = csr_array(
            (np.repeat([1.0, -1.0], len(first)), (rows, np.append(first, second))), (len(first), len(labels))
        )
        return [f"{labels[i]} - {labels[j]}" for i, j in zip(first.tolist(), second.tolist(), strict=True)], weights

    def _groups(self) -> dict[tuple[Any, ...], list[int]]:
        groups: dict[tuple[Any, ...], list[int]] = {}
        for row, cell in enumerate(self._cells):
            groups.setdefault(cell[: len(self.by)], []).append(row)
        return groups

    def _columns(
        self, weights: Callable[[list[int]], Any] | None, level: float, alternative: str, family: Family | None
    ) -> Columns:
        parts = []
        for rows in self._groups().values():
            functions = self._functions.take(rows)
            if weights is not None:
                functions = functions.combined(weights(rows))
            parts.append(functions.columns(level, alternative, family=family))
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _contrasts(
        self, make: Callable[[list[str]], tuple[list[str], Any]], level: float, alternative: str, family: Family | None
    ) -> pd.DataFrame:
        if not self.factors:
            raise BetahatError("Contrasts compare the levels of the first argument of means(), and it names none.")
        cells: list[tuple[Any, ...]] = []

        def weights(rows: list[int]) -> Any:
            names, matrix = make([_label(self._cells[row][len(self.by) :]) for row in rows])
            cells.extend((*self._cells[rows[0]][: len(self.by)], name) for name in names)
            return matrix

        columns = self._columns(weights, level, alternative, family)
        return table(columns, _index(cells, [*self.by, "contrast"]))


def _label(cell: Sequence[Any]) -> str:
    return ", ".join(map(level_label, cell))


def _weights(name: str, given: Any, labels: list[str]) -> Array:
    if hasattr(given, "items"):
        by_label = {_label(key if isinstance(key, tuple) else (key,)): weight for key, weight in given.items()}
        if unknown := [label for label in by_label if label not in labels]:
            raise BetahatError(f"The contrast {name!r} names no level {unknown[0]!r}. {suggestion(unknown[0], labels)}")
        given = [by_label.get(label, 0.0) for label in labels]
    weights = finite_numbers(given, f"The contrast {name!r}")
    if weights.shape != (len(labels),):
        raise BetahatError(
            f"The contrast {name!r} needs a weight for each of the {len(labels)} levels: {listing(labels)}."
        )
    return weights


def _index(cells: list[tuple[Any, ...]], names: list[str]) -> Any:
    import pandas as pd

    if len(names) > 1:
        return pd.MultiIndex.from_tuples(cells, names=names)
    return pd.Index([cell[0] for cell in cells], name=names[0]) if names else pd.Index(["overall"])
