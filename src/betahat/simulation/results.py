"""The results of a Monte Carlo study."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.arrays import Array
from betahat.errors import BetahatError, check_choice, suggestion, warn
from betahat.present.summary import Summarised, Summary, number_grid
from betahat.simulation.tally import Tally, mean_with_error

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_RESULT_COLUMNS = {
    "estimator",
    "parameter",
    "truth",
    "mean",
    "bias",
    "sd",
    "mean_se",
    "rmse",
    "coverage",
    "rejection",
    "failures",
}
_OVER_GRID = ("coverage", "rejection", "bias", "rmse")


@dataclass
class Arm:
    """One estimator in one cell of the grid."""

    cell: Mapping[str, Any]
    estimator: str
    parameters: list[str]
    truth: Array
    tally: Tally
    values: Callable[[int | None], tuple[Array, Array]]
    """Estimates and standard errors, of at least so many replications or of all."""
    theory: dict[str, Callable[[str], Any]] = field(default_factory=dict)
    """For some parameters: the distribution that normal theory gives a kind of statistic, or None."""
    squared_errors: Callable[[tuple[float, float]], Array] | None = None
    """For estimated functions: each replication's integrated squared error over a range."""


class Study(Summarised):
    def __init__(self, title: str, arms: list[Arm], reps: int, seed: int) -> None:
        self._title, self._arms, self.reps, self.seed = title, arms, reps, seed
        self._grid = list(arms[0].cell)
        if notes := self._failure_notes():
            warn(f"Some replications failed; the table counts them and leaves them out. {notes[0]}")

    def _labelled(self, rows: list[tuple[Arm, Any]], names: list[str]) -> dict[str, list[Any]]:
        columns = {name: [arm.cell[name] for arm, _ in rows] for name in self._grid}
        # A grid's entry may be named like a column of results, such as "sd".
        columns = {f"grid_{name}" if name in _RESULT_COLUMNS else name: values for name, values in columns.items()}
        return (
            columns
            | {"estimator": [arm.estimator for arm, _ in rows]}
            | {name: [own for _, own in rows] for name in names}
        )

    def table(self) -> pd.DataFrame:
        """A row for each cell, estimator and parameter. A column ending in _mcse is a Monte Carlo standard error."""
        import pandas as pd

        parts = [arm.tally.columns(arm.truth) for arm in self._arms]
        labels = self._labelled([(arm, name) for arm in self._arms for name in arm.parameters], ["parameter"])
        return pd.DataFrame(
            labels | {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}, copy=False
        )

    def _wide(self, which: int) -> pd.DataFrame:
        import pandas as pd

        frames = [
            pd.DataFrame(arm.values(None)[which].T, pd.RangeIndex(self.reps), arm.parameters, copy=False)
            for arm in self._arms
        ]
        keys = [
            (*(value if np.isscalar(value) else str(value) for value in arm.cell.values()), arm.estimator)
            for arm in self._arms
        ]
        return pd.concat(frames, keys=keys, names=[*self._grid, "estimator", "rep"])

    @property
    def draws(self) -> pd.DataFrame:
        """Every estimate: a row for each cell, estimator and replication, and a column for each parameter."""
        return self._wide(0)

    @property
    def draws_se(self) -> pd.DataFrame:
        """The standard errors that go with `draws`."""
        return self._wide(1)

    @property
    def failures(self) -> pd.DataFrame:
        """How often each estimator failed, and why."""
        import pandas as pd

        rows = [(arm, reason) for arm in self._arms for reason, _ in arm.tally.reasons.most_common()]
        return pd.DataFrame(
            self._labelled(rows, ["reason"]) | {"count": [arm.tally.reasons[reason] for arm, reason in rows]}
        )

    def losses(self, over: tuple[float, float] | None = None) -> pd.DataFrame:
        """The mean `distance` ‖θ̂ - θ₀‖, and for estimated functions the mean integrated squared error `ise` over a range."""
        import pandas as pd

        if over is not None and not (np.shape(over) == (2,) and -np.inf < over[0] < over[1] < np.inf):
            raise BetahatError(f"over={over!r} must be a finite range (a, b) with a < b.")
        rows = []
        for arm in self._arms:
            row = dict(
                zip(
                    ("distance", "distance_mcse"),
                    mean_with_error(*arm.tally.distance * bool(arm.parameters)),
                    strict=True,
                )
            )
            if arm.squared_errors is not None:
                if over is None:
                    raise BetahatError(
                        "This study estimates functions. Give the range to integrate over, as in losses(over=(0, 1))."
                    )
                errors = arm.squared_errors(over)
                errors = errors[np.isfinite(errors)]
                row["ise"], row["ise_mcse"] = mean_with_error(len(errors), errors.sum(), errors @ errors)
                row["ise_failures"] = self.reps - len(errors)
            rows.append(row)
        return pd.DataFrame(self._labelled([(arm, None) for arm in self._arms], [])).join(pd.DataFrame(rows))

    def plot(self, kind: str | None = None, parameter: str | None = None, ax: Any = None) -> Figure:
        """Sampling distributions of the "estimate", "t" or "F" statistic over their theoretical densities.

        Or "coverage", "rejection" (the power), "bias" or "rmse" over the grid, which is the default where there is one.
        """
        from betahat.present.study_plots import distributions, over_grid

        table = self.table()
        usual = "estimate" if not self._grid else "coverage" if table["coverage"].notna().any() else "rmse"
        kind = {None: usual, "power": "rejection"}.get(kind, kind)
        check_choice("kind", kind, ("estimate", "t", "F", "power", *_OVER_GRID))
        known = list(dict.fromkeys(name for arm in self._arms for name in arm.parameters))
        if not known or (parameter is not None and parameter not in known):
            raise BetahatError(
                f"The study has no numeric parameter {parameter or ''!r}. {suggestion(parameter or '', known)}"
            )
        chosen = known[:12] if parameter is None else [parameter]
        if kind in _OVER_GRID:
            return over_grid(
                table[table["parameter"].isin(chosen)], list(table.columns[: len(self._grid)]), str(kind), ax
            )
        panels = {name: found for name in chosen if (found := self._samples(name, str(kind)))}
        if not panels:
            raise BetahatError(
                f'No estimator gave what a plot of "{kind}" needs: estimates and, for t and F, standard errors.'
            )
        return distributions(panels, str(kind), ax)

    def _samples(self, name: str, kind: str) -> list[tuple[str, Array, float | None, Any]]:
        """For each arm: its label, the statistic's draws, the true value, and the theory's distribution."""
        found = []
        for arm in (arm for arm in self._arms if name in arm.parameters):
            place = arm.parameters.index(name)
            estimate, se = (values[place, :200_000] for values in arm.values(200_000))
            with np.errstate(all="ignore"):
                values = {"estimate": estimate, "t": (estimate - arm.truth[place]) / se, "F": np.square(estimate / se)}[
                    kind
                ]
            if np.isfinite(values).any():
                theory = arm.theory[name](kind) if name in arm.theory else None
                found.append(
                    (
                        self._label(arm),
                        values[np.isfinite(values)],
                        arm.truth[place] if kind == "estimate" else None,
                        theory,
                    )
                )
        return found

    @staticmethod
    def _label(arm: Arm) -> str:
        return ", ".join([*(f"{name}={value}" for name, value in arm.cell.items()), arm.estimator])

    def _failure_notes(self) -> list[str]:
        return [
            f"{self._label(arm)}: {count:,} of {self.reps:,} failed with: {reason}"
            for arm in self._arms
            for reason, count in arm.tally.reasons.most_common(2)
        ][:10]

    def summary(self) -> Summary:
        table = self.table()
        labels = [f"{self._label(arm)}: {name}" for arm in self._arms for name in arm.parameters]
        shown = ["truth", "bias", "bias_mcse", "sd", "mean_se", "rmse", "coverage", "coverage_mcse", "rejection"]
        shown = [name for name in shown if table[name].notna().any()] + ["failures"] * bool(table["failures"].any())
        grid = number_grid("", labels, {name: table[name].tolist() for name in shown}, digits=3) if labels else None
        notes = ["Estimated functions are judged by losses(over=(a, b))."] * any(
            arm.squared_errors for arm in self._arms
        )
        return Summary(
            self._title, [f"{self.reps:,} replications, seed {self.seed}"], grid, notes=[*notes, *self._failure_notes()]
        )
