"""Run a simulation batch by batch in bounded memory, and hand each estimator's results to its `Study`."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.data.table import Table
from betahat.design.design import Design
from betahat.errors import BetahatError, listing, quietly
from betahat.models.base.formula_fit import FormulaFit
from betahat.runtime.threads import in_waves
from betahat.simulation.curves import quadrature, values_at
from betahat.simulation.results import Arm
from betahat.simulation.sampling import Results, Simulation
from betahat.simulation.stage import Stage
from betahat.simulation.tally import Tally

_BATCH_VALUES = 2**17
_KEPT_VALUES = 2**24


class Runner:
    """Keeps the sums of all replications, and the draws of as many as fit a budget; the rest can be drawn again."""

    def __init__(self, simulation: Simulation, reps: int, size: int) -> None:
        self.simulation, self.reps, self.targets = simulation, reps, simulation.scenario.targets
        drawn, width = callable(simulation.design), max(len(self.targets.coef), 1)
        batched = all(map(simulation.is_batched, simulation.estimators.values()))
        # Python code, the user's or a model's, gains nothing from threads and may not be safe in them.
        self.threaded = batched and not drawn and simulation.scenario.errors.function is None
        # A large fixed design is read once for each batch, so the responses should take as much room as it does.
        self.step = max(1, _BATCH_VALUES // (size * width)) if drawn else max(_BATCH_VALUES // size, min(width, 32))
        self.kept: list[Results] = []

    def _each_batch(self, task: Callable[[int, int], Any]) -> Iterator[Any]:
        def run(start: int) -> Any:
            return task(start, min(self.step, self.reps - start))

        return in_waves("Simulating", run, range(0, self.reps, self.step), self.threaded)

    def _tallied(self, start: int, reps: int) -> tuple[dict[str, Tally], Results]:
        truth, count, results = self.targets.truth, len(self.targets.coef), self.simulation.batch(start, reps)
        return {name: Tally.of_parts(parts, truth, count) for name, parts in results.items()}, results

    def arms(self) -> list[Arm]:
        """Runs the simulation."""
        batch_values = 2 * self.step * len(self.targets.truth) * len(self.simulation.estimators)
        totals: dict[str, Tally] = {}
        for tallies, results in self._each_batch(self._tallied):
            totals = {name: totals[name] + tally for name, tally in tallies.items()} if totals else tallies
            if len(self.kept) * batch_values < _KEPT_VALUES:
                self.kept.append(results)
        return [self._arm(name, tally) for name, tally in totals.items()]

    def _arm(self, name: str, tally: Tally) -> Arm:
        """An estimator has no row for what it never gives, such as a coefficient that its model leaves out."""
        simulation, estimator, names = self.simulation, self.simulation.estimators[name], self.targets.names
        if not tally.given.any() and not tally.reasons:
            raise BetahatError(f"The estimator {name!r} gives none of: {listing(names)}. Use these names.")
        rows = np.flatnonzero(tally.given) if tally.given.any() else np.arange(len(self.targets.coef))
        tally, parameters = tally.take(rows), [names[row] for row in rows]
        if not tally.reasons and not simulation.is_batched(estimator) and (lacking := self.reps - tally.count.min()):
            reason = f"the result lacks {parameters[int(tally.count.argmin())]}"
            tally = replace(tally, reasons=Counter({reason: int(lacking)}))
        theory = partial(simulation.theory, estimator) if simulation.has_theory(estimator) else None
        values, errors = partial(self._values, name, rows), partial(self._squared_errors, name)
        return Arm({}, name, parameters, self.targets.truth[rows], tally, values, theory, errors, needs_range=False)

    def _values(self, name: str, rows: Array, field: str, every: bool) -> Array:
        def of_batch(results: Results) -> Array:
            return np.asarray(np.vstack([getattr(part, field) for part in results[name]])[rows])

        if not every or len(self.kept) * self.step >= self.reps:
            return np.hstack([of_batch(results) for results in self.kept])
        values = np.empty((len(rows), self.reps))
        for place, part in enumerate(self._each_batch(lambda *batch: of_batch(self.simulation.batch(*batch)))):
            values[:, place * self.step :][:, : self.step] = part
        return values

    def _squared_errors(self, name: str, over: tuple[float, float]) -> Array:
        """Each replication's ∫(f̂ - f)² for the mean response f, as a function of the model's one variable."""
        scenario, (points, weights) = self.simulation.scenario, quadrature(over)
        plans = (scenario.true.plan, scenario.fitted.plan)
        variables = list(dict.fromkeys(name for plan in plans for name in plan.predictor_names))
        if len(variables) != 1 or any(plan.factors or plan.lags for plan in plans):
            raise BetahatError(
                "over= integrates the fitted curve's squared error along the model's one numeric variable, and this "
                f"model has {listing(variables) if variables else 'none'}. Leave it out, or use study()."
            )
        grid = Table.of({variables[0]: points}, len(points))

        def of_batch(start: int, reps: int) -> Array:
            with np.errstate(all="ignore"):
                stages = self.simulation.responses(start, reps)
                return np.concatenate([list(self._curve_errors(name, *each, grid, weights)) for each in stages])

        return np.concatenate(list(self._each_batch(of_batch)))

    def _curve_errors(self, name: str, stage: Stage, y: Array, grid: Table, weights: Array) -> Iterator[float]:
        simulation, estimator = self.simulation, self.simulation.estimators[name]
        true = self._means(stage.true, grid, stage.scenario.coef[:, None])
        if simulation.is_batched(estimator):
            coef = simulation.fitted(stage, y, {name: estimator})[name][0].estimate[: len(self.targets.coef)]
            for part in np.array_split(coef, 1 + coef.shape[1] * grid.size // _BATCH_VALUES, axis=1):
                yield from np.square(self._means(stage.fitted, grid, part) - true) @ weights
            return
        function, data = simulation.data_sets(estimator, stage, y, np.arange(y.shape[1]))
        yield from (np.square(_curve_of(function, each, grid) - true[0]) @ weights for each in data)

    def _means(self, design: Design, grid: Table, coef: Array) -> Array:
        """The mean response at the `grid`'s rows, for each column of coefficients."""
        schema, rows, family = design.schema.for_new_rows, grid.chunk(grid.names), self.simulation.scenario.family
        block = schema.block(schema.reader.read(rows), False, rows)
        linear = block.with_offset(block.x.times(design.schema.basis.to_working(coef)))
        return linear if family is None else np.asarray(family.link.inverse(linear))


def _curve_of(estimator: Callable[[Any], Any], data: Any, grid: Table) -> Any:
    """What an estimator's fit predicts, or the values of the function that it returns; NaN where it fails."""
    try:
        with quietly():
            if isinstance(result := estimator(data), FormulaFit):
                return np.asarray(result.predict(grid))
            return values_at(result, np.asarray(grid.column(grid.names[0])))
    except Exception:  # a failure is a result of the study
        return math.nan
