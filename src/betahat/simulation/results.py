"""The results of a Monte Carlo study."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.arrays import Array
from betahat.errors import BetahatError, check_choice, suggestion, warn
from betahat.present.summary import Summarised, Summary, number_grid
from betahat.present.table import result_table
from betahat.simulation.tally import Tally, mean_with_error

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from betahat.present.study_plots import Sample

_DISTRIBUTIONS = ("estimate", "t", "F")
_OVER_GRID = ("coverage", "rejection", "bias", "rmse")
_SHOWN = ("truth", "bias", "bias_mcse", "sd", "mean_se", "rmse", "coverage", "coverage_mcse", "rejection")
_OWN_NAMES = {*_SHOWN, "estimator", "parameter", "mean", "failures", "rep", "reason", "count", "distance", "ise"}


@dataclass(frozen=True)
class Arm:
    """One estimator in one cell of the grid."""

    cell: Mapping[str, Any]
    estimator: str
    parameters: list[str]
    truth: Array
    tally: Tally
    values: Callable[[str, bool], Array]
    """A new array of each "estimate" or "se": of every replication, or of enough of them for a plot."""
    theory: Callable[[str, str], Any] | None = None
    """The distribution, if any, that theory gives a parameter's kind of statistic."""
    squared_errors: Callable[[tuple[float, float]], Array] | None = None
    """For estimated functions: each replication's integrated squared error over a range."""
    needs_range: bool = True
    """False where a function can be judged, but the estimator has numeric parameters first."""

    @property
    def label(self) -> str:
        """The cell and the estimator, in words."""
        return ", ".join([*(f"{name}={value}" for name, value in self.cell.items()), self.estimator])

    def losses(self, over: tuple[float, float] | None) -> dict[str, float]:
        """This arm's row of `Study.losses`."""
        count, total, square = self.tally.distance * bool(self.parameters)
        row: dict[str, float] = {}
        row["distance"], row["distance_mcse"] = mean_with_error(count, total, square)
        if self.squared_errors is None or (over is None and not self.needs_range):
            return row
        if over is None:
            raise BetahatError("This study estimates functions. Give their range, as in losses(over=(0, 1)).")
        errors = self.squared_errors(over)
        errors = errors[np.isfinite(errors)]
        row["ise"], row["ise_mcse"] = mean_with_error(len(errors), errors.sum(), float(errors @ errors))
        return row | {"ise_failures": self.tally.reps - len(errors)}

    def samples(self, kind: str, names: Sequence[str]) -> dict[str, Sample]:
        """For each of the parameters `names` that has it, a kind of statistic."""
        from betahat.present.study_plots import Sample

        statistics, is_test = self.values("estimate", False), np.isnan(self.truth)
        if kind != "estimate":
            with np.errstate(all="ignore"):
                se = self.values("se", False)
                scaled = (statistics - self.truth[:, None]) / se if kind == "t" else np.square(statistics / se)
            statistics = np.where(is_test[:, None] & (kind == "F"), statistics, scaled)
        found = {}
        for name, values, truth, own in zip(self.parameters, statistics, self.truth, is_test, strict=True):
            if (finite := np.isfinite(values)).any() and name in names:
                theory = None if self.theory is None else self.theory(name, kind)
                marked, axis = truth if kind == "estimate" and not own else None, "joint test" if own else kind
                found[name] = Sample(self.label, values[finite], marked, theory, axis)
        return found


class Study(Summarised):
    """The result of `simulate` or `study`."""

    def __init__(self, title: str, arms: list[Arm], reps: int, seed: int, facts: Sequence[str] = ()) -> None:
        self._facts = [*facts, f"{reps:,} replications, seed {seed}"]
        self._title, self._arms, self.reps, self.seed = title, arms, reps, seed
        # A grid's entry may be named like a column of results, such as "sd".
        self._grid = {f"grid_{name}" if name in _OWN_NAMES else name: name for name in arms[0].cell}
        if notes := self._failure_notes():
            warn(f"Some replications failed; the table counts them and leaves them out. {notes[0]}")

    def _labels(self, arms: Sequence[Arm]) -> dict[str, Any]:
        """The columns that tell which arm each row belongs to."""
        cells = {column: [arm.cell[name] for arm in arms] for column, name in self._grid.items()}
        return cells | {"estimator": [arm.estimator for arm in arms]}

    def table(self) -> pd.DataFrame:
        """A row for each cell, estimator and parameter. A column ending in _mcse is a Monte Carlo standard error."""
        import pandas as pd

        columns = self._labels([arm for arm in self._arms for _ in arm.parameters])
        columns["parameter"] = [name for arm in self._arms for name in arm.parameters]
        parts = [arm.tally.columns(arm.truth) for arm in self._arms]
        columns |= {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        notes = ["A column that ends in _mcse is a Monte Carlo standard error. A blank does not apply to its row."]
        return self._table(pd.DataFrame(columns, copy=False), self._title, notes)

    def _table(self, frame: pd.DataFrame, title: str, notes: Sequence[str] = ()) -> pd.DataFrame:
        return result_table(frame, None, title, facts=self._facts, notes=notes)

    def _by_replication(self, field: str) -> pd.DataFrame:
        import pandas as pd

        frames = [pd.DataFrame(arm.values(field, True).T, columns=arm.parameters, copy=False) for arm in self._arms]
        cells = ([value if np.isscalar(value) else str(value) for value in arm.cell.values()] for arm in self._arms)
        keys = [(*cell, arm.estimator) for cell, arm in zip(cells, self._arms, strict=True)]
        return pd.concat(frames, keys=keys, names=[*self._grid, "estimator", "rep"])

    @property
    def draws(self) -> pd.DataFrame:
        """Every estimate: a row for each cell, estimator and replication, and a column for each parameter."""
        return self._by_replication("estimate")

    @property
    def draws_se(self) -> pd.DataFrame:
        """The standard errors that go with `draws`."""
        return self._by_replication("se")

    @property
    def failures(self) -> pd.DataFrame:
        """How often each estimator failed, and why."""
        import pandas as pd

        rows = [(arm, *counted) for arm in self._arms for counted in arm.tally.reasons.most_common()]
        arms, reasons, counts = zip(*rows, strict=True) if rows else ((), (), ())
        frame = pd.DataFrame(self._labels(arms) | {"reason": reasons, "count": counts})
        return self._table(frame, "Failed replications")

    def losses(self, over: tuple[float, float] | None = None) -> pd.DataFrame:
        """Each estimator's mean `distance` ‖θ̂ - θ₀‖ from the truth, or its mean integrated squared error `ise`.

        Parameters
        ----------
        over
            For estimates that are functions, the range (a, b) over which to integrate the squared error.
        """
        import pandas as pd

        if over is not None and not (np.shape(over) == (2,) and -np.inf < over[0] < over[1] < np.inf):
            raise BetahatError(f"over={over!r} must be a finite range (a, b) with a < b.")
        if over is not None and not any(arm.squared_errors for arm in self._arms):
            raise BetahatError("over= is the range of an estimated function, and truth names none. Leave it out.")
        frame = pd.DataFrame(self._labels(self._arms)).join(pd.DataFrame([arm.losses(over) for arm in self._arms]))
        return self._table(frame, "Mean losses")

    def plot(self, kind: str | None = None, parameter: str | None = None, ax: Any = None) -> Figure:
        """Plot sampling distributions over their theoretical densities, or a measure of performance along the grid.

        Parameters
        ----------
        kind
            "estimate", "t" or "F" for a distribution. "coverage", "rejection" (the power), "bias" or "rmse" for a
            measure along the grid. The default is such a measure where there is a grid.
        parameter
            One row of the table. With a joint hypothesis, "F" shows that test's statistic by default.
        ax
            The matplotlib axes to draw into. By default a new figure is made.
        """
        from betahat.present.canvas import MOST_PANELS
        from betahat.present.study_plots import distributions, over_grid

        table = self.table()
        if kind is None:
            kind = "estimate" if not self._grid else "coverage" if table["coverage"].notna().any() else "rmse"
        check_choice("kind", kind, (*_DISTRIBUTIONS, "power", *_OVER_GRID))
        kind, names = "rejection" if kind == "power" else kind, list(dict.fromkeys(table["parameter"]))
        if parameter is not None and parameter not in names:
            raise BetahatError(f"The study has no numeric parameter {parameter!r}. {suggestion(parameter, names)}")
        if parameter is None and kind == "F" and table["truth"].isna().any():
            parameter = "F"
        names = names[:MOST_PANELS] if parameter is None else [parameter]
        if kind in _OVER_GRID:
            if len(rows := table[table["parameter"].isin(names) & table[kind].notna()]):
                return over_grid(rows, list(self._grid), kind, ax)
        else:
            arms = [arm.samples(kind, names) for arm in self._arms]
            if panels := {name: found for name in names if (found := [arm[name] for arm in arms if name in arm])}:
                return distributions(panels, ax)
        needs = "numeric estimates" if kind in ("estimate", "bias", "rmse") else "standard errors"
        raise BetahatError(f'A plot of "{kind}" needs {needs}, and no estimator gave any. Return fits or such pairs.')

    def _failure_notes(self) -> list[str]:
        return [
            f"{arm.label}: {count:,} of {self.reps:,} failed with: {reason}"
            for arm in self._arms
            for reason, count in arm.tally.reasons.most_common(2)
        ][:10]

    def summary(self) -> Summary:
        """What printing shows: the main columns of `table`."""
        table = self.table()
        labels = [f"{arm.label}: {name}" for arm in self._arms for name in arm.parameters]
        shown = [name for name in _SHOWN if table[name].notna().any()]
        if table["truth"].isna().any():
            shown.insert(1, "mean")
        if table["failures"].any():
            shown.append("failures")
        grid = number_grid("", labels, {name: table[name].tolist() for name in shown}, digits=3) if labels else None
        notes = self._failure_notes()
        if any(arm.squared_errors and arm.needs_range for arm in self._arms):
            notes.insert(0, "Estimated functions are judged by losses(over=(a, b)).")
        return Summary(self._title, self._facts, grid, notes=notes)
