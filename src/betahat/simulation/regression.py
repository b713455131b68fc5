"""A Monte Carlo study of a regression: draw the responses, fit them with each estimator, and judge the estimates."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.data.opening import open_source
from betahat.design.build import build_design
from betahat.design.design import Design
from betahat.errors import BetahatError, DataError, check_choice, check_count
from betahat.formula.terms import parse_formula
from betahat.inference.statements import by_name
from betahat.models.glm.families import Family
from betahat.runtime.random_streams import root_seed, stream
from betahat.runtime.threads import in_waves
from betahat.simulation.errors import Errors
from betahat.simulation.estimators import BATCHED, read_estimators
from betahat.simulation.results import Arm, Study
from betahat.simulation.sampling import Batch, Simulation
from betahat.simulation.stage import as_table, end_to_end
from betahat.simulation.tally import Tally

_BATCH_VALUES = 2**17
_KEPT_VALUES = 2**24
_PILOT_DRAWS = 20


def simulate(
    formula: str,
    design: Any,
    *,
    coef: Any,
    sigma: float = 1,
    errors: Any = "normal",
    family: str | None = None,
    link: str | None = None,
    estimators: Any = None,
    reps: int,
    seed: int | None,
) -> Study:
    """Draw `reps` responses from a known model, and fit each with every estimator.

    `design` is a table, or a function of `rng` that draws one. `errors` is "normal", "t", "skewed", "heteroskedastic"
    or "ar1", alone or paired with a number as in ("t", 3); a covariance as `gls` takes; or a function of `(rng, n)`.
    `family` is "binomial" or "poisson". `estimators` lists or labels "ols", "HC0" to "HC4", "HAC", "gls", "glm",
    "firth", "huber", "bisquare", "mm", "quantile", or functions of the data as a DataFrame.
    """
    check_count("reps", reps, 1)
    if not isinstance(sigma, numbers.Real) or not 0 < float(sigma) < math.inf:
        raise BetahatError(f"sigma={sigma!r} must be a positive number: the errors' standard deviation.")
    noise, seed = Errors.of(errors), root_seed(seed)
    response = _read_family(family, link, sigma, noise)
    pilot, size = _pilot(formula, design, seed)
    if noise.kind == "heteroskedastic" and not pilot.plan.labels:
        raise BetahatError("Heteroskedastic errors need a term that varies. Add one, or give errors a function.")
    truth = np.ravel(by_name(coef, pilot.schema.names, "coef"))
    chosen = read_estimators(estimators, response)
    runner = _Runner(Simulation(design, pilot, truth, float(sigma), noise, response, chosen, seed), reps, size)
    drawn = f"{response.name} responses" if response else f"{noise.kind} errors"
    return Study(f"Simulation of {formula}: {size:,} rows, {drawn}", runner.arms(), reps, seed)


def _read_family(family: str | None, link: str | None, sigma: float, errors: Errors) -> Family | None:
    check_choice("family", family, (None, "gaussian", "binomial", "poisson"))
    if family is None or family == "gaussian":
        if link not in (None, "identity"):
            raise BetahatError(f'link={link!r} needs family="binomial" or "poisson".')
        return None
    if sigma != 1 or errors.kind != "normal":
        raise BetahatError(f"A {family} response varies as its mean says. Leave out sigma and errors.")
    return Family.of(family, link)


def _pilot(formula: str, design: Any, seed: int) -> tuple[Design, int]:
    """A design that shows the model's columns, and the number of rows in one replication."""
    parsed = parse_formula(formula) if isinstance(formula, str) else None
    if parsed is None or parsed.left is None or parsed.left.kind != "name":
        raise BetahatError("The response is drawn, so the formula needs a plain name for it, as in 'y ~ x'.")
    if callable(design):
        # Several draws show the levels, which one alone might miss.
        rng = stream(seed, 0, 0)
        tables = [as_table(design(rng)) for _ in range(_PILOT_DRAWS)]
        size, table = tables[0].size, end_to_end(tables, list(tables[0].names))
    else:
        table = open_source(design, [node.value for node in parsed.predictor_nodes]).load(())
        size = table.size
    pilot = build_design(formula, table, response="none")
    if size <= len(pilot.schema.names) and size <= (rank := pilot.factorise().rank):
        raise DataError(f"{size} rows leave no degrees of freedom for {rank} coefficients. Use more rows.")
    return pilot, size


class _Runner:
    """Keeps the sums of all replications, and the draws of as many as fit a budget; the rest can be drawn again."""

    def __init__(self, simulation: Simulation, reps: int, size: int) -> None:
        self.simulation, self.reps = simulation, reps
        drawn = callable(simulation.design)
        batched = all(each in BATCHED for each in simulation.estimators.values())
        # Python code, the user's or a model's, gains nothing from threads and may not be safe in them.
        self.threaded = batched and not drawn and simulation.errors.function is None
        width = max(len(simulation.coef), 1)
        # A large fixed design is read once for each batch, so the responses should take as much room as it does.
        self.step = max(1, _BATCH_VALUES // (size * width)) if drawn else max(_BATCH_VALUES // size, min(width, 32))
        self.kept: list[Batch] = []

    def _batches(self, task: Callable[[Batch], Any]) -> Iterator[Any]:
        def run(start: int) -> Any:
            return task(self.simulation.batch(start, min(self.step, self.reps - start)))

        yield from in_waves("Simulating", run, range(0, self.reps, self.step), self.threaded)

    def _tallied(self, batch: Batch) -> tuple[dict[str, Tally], Batch]:
        truth, count = self.simulation.truth, len(self.simulation.coef)
        return {name: Tally.of_parts(parts, truth, count) for name, parts in batch.items()}, batch

    def arms(self) -> list[Arm]:
        batch_values = 2 * self.step * len(self.simulation.truth) * len(self.simulation.estimators)
        totals: dict[str, Tally] = {}
        for tallies, batch in self._batches(self._tallied):
            totals = {name: totals[name] + tally for name, tally in tallies.items()} if totals else tallies
            if len(self.kept) * batch_values < _KEPT_VALUES:
                self.kept.append(batch)
        return [self._arm(name, tally) for name, tally in totals.items()]

    def _arm(self, name: str, tally: Tally) -> Arm:
        simulation, count = self.simulation, len(self.simulation.coef)
        # An estimator that never gives a variance has no rows for it.
        size = len(simulation.names) if tally.count[count:].any() else count
        values = partial(self._values, name, size)
        theory = simulation.theory if simulation.has_theory(simulation.estimators[name]) else None
        return Arm({}, name, simulation.names[:size], simulation.truth[:size], tally.first(size), values, theory)

    def _values(self, name: str, size: int, field: str, every: bool) -> Array:
        def of_batch(batch: Batch) -> Array:
            return np.vstack([getattr(part, field) for part in batch[name]])[:size]

        if not every or len(self.kept) * self.step >= self.reps:
            return np.hstack([of_batch(batch) for batch in self.kept])
        values = np.empty((size, self.reps))
        for place, part in enumerate(self._batches(of_batch)):
            values[:, place * self.step :][:, : self.step] = part
        return values
