"""A Monte Carlo study of any generator and estimators, over a grid, in parallel and resumable."""

from __future__ import annotations

import copy
import inspect
import math
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.errors import BetahatError, check_count, listing, quietly
from betahat.runtime.random_streams import root_seed, stream
from betahat.simulation.answers import Answer, answer, as_draws, by_parameter
from betahat.simulation.checkpoint import Checkpoint
from betahat.simulation.curves import quadrature, values_at
from betahat.simulation.parallel import in_parallel
from betahat.simulation.results import Arm, Study
from betahat.simulation.tally import Draws, Tally

Place = tuple[int, int]
"""A cell of the grid and a replication."""
_SAME_ANSWER = (1e-9, 1e-14)
"""The relative and absolute difference that another BLAS may make to a replication."""


@dataclass(frozen=True)
class Experiment:
    """Each replication has its own random stream, so it gives the same result wherever and whenever it runs."""

    generate: Callable[..., Any]
    estimators: Mapping[str, Callable[[Any], Any]]
    cells: list[dict[str, Any]]
    truths: list[Mapping[str, Any]]
    reps: int
    seed: int
    jobs: int | None

    def data(self, place: Place) -> Any:
        """The data set of one replication."""
        return self.generate(stream(self.seed, *place), **self.cells[place[0]])

    def run(self, place: Place) -> list[Answer]:
        """Each estimator's answer in one replication."""
        data, truth = self.data(place), self.truths[place[0]]
        # Each estimator gets its own copy, so that one which sorts or centres in place cannot affect the next
        # or, where the generator hands out the same design each time, a later replication.
        return [answer(estimator, copy.deepcopy(data), truth) for estimator in self.estimators.values()]

    def squared_errors(self, cell: int, name: str, over: tuple[float, float]) -> Array:
        """The replications are run again: that keeps no fitted functions in memory, and none in a checkpoint."""
        places = [(cell, rep) for rep in range(self.reps)]
        waves = in_parallel(partial(self._squared_error, name, over), places, self.jobs)
        return np.array([error for errors in waves for error in errors.values()])

    def _squared_error(self, name: str, over: tuple[float, float], place: Place) -> float:
        """Added over the functions that the estimator gives."""
        (points, weights), data = quadrature(over), copy.deepcopy(self.data(place))
        truth = self.truths[place[0]]
        true_values = {key: values_at(true, points) for key, true in truth.items() if callable(true)}
        try:
            with quietly():
                found = by_parameter(self.estimators[name](data), truth)
            gaps = [values_at(found[key], points) - true for key, true in true_values.items() if key in found]
            return float(np.sum(np.square(gaps) @ weights))
        except Exception:  # counted as a failure
            return math.nan


def study(
    generate: Callable[..., Any],
    estimators: Mapping[str, Callable[[Any], Any]],
    *,
    truth: Any,
    grid: Mapping[str, Sequence[Any]] | None = None,
    reps: int,
    seed: int | None,
    jobs: int | None = None,
    checkpoint: Any = None,
) -> Study:
    """Run each estimator on `reps` data sets from `generate(rng, **cell)`, for each cell of `grid`.

    Parameters
    ----------
    generate
        Draws one data set. It has to take all its randomness from `rng`.
    estimators
        Functions of the data by name. Each returns a fit, a function, or a dict of numbers, `(estimate, se)` pairs or
        functions.
    truth
        Maps the parameters' names to their values, or is a function of the cell that does.
    grid
        Values for each further argument of `generate`. Every combination is a cell.
    reps, seed
        The number of replications in each cell, and the seed that decides them all.
    jobs
        The number of workers, as in joblib.
    checkpoint
        A path. A run that was killed then resumes where it stopped.

    Examples
    --------
    >>> estimators = {"mean": lambda x: {"mu": x.mean()}}
    >>> bh.study(lambda rng, n: rng.normal(size=n), estimators, truth={"mu": 0}, grid={"n": [10, 40]}, reps=500, seed=1)
    """
    check_count("reps", reps, 1)
    named = dict(estimators) if isinstance(estimators, Mapping) else {}
    if not named or not all(map(callable, [generate, *named.values()])):
        raise BetahatError(
            'Give a function that draws the data, and estimators by name, as in {"mean": lambda x: {"mu": x.mean()}}.'
        )
    if jobs is not None and (not isinstance(jobs, numbers.Integral) or not jobs):
        raise BetahatError(f"jobs={jobs!r} must be a number of workers, or -1 for one on each core.")
    if checkpoint is not None and seed is None:
        raise BetahatError("A study without a seed cannot be resumed. Give a seed, such as seed=1.")
    cells = _cells_of({} if grid is None else grid)
    _check_arguments(generate, cells[0])
    truths = [_truth_of(truth, cell) for cell in cells]
    experiment = Experiment(generate, named, cells, truths, int(reps), root_seed(seed), jobs)
    finished = _run(experiment, None if checkpoint is None else _resumed(checkpoint, experiment))
    arms = [
        _arm(experiment, cell, name, [finished[cell, rep][which] for rep in range(reps)])
        for cell in range(len(cells))
        for which, name in enumerate(named)
    ]
    return Study("Monte Carlo study", arms, reps, experiment.seed)


def _run(experiment: Experiment, saved: Checkpoint | None) -> dict[Place, list[Answer]]:
    finished = dict(saved.finished) if saved else {}
    places = product(range(len(experiment.cells)), range(experiment.reps))
    for results in in_parallel(experiment.run, [place for place in places if place not in finished], experiment.jobs):
        finished.update(results)
        if saved:
            saved.add(results)
    return finished


def _cells_of(grid: Any) -> list[dict[str, Any]]:
    def listed(values: Any) -> list[Any]:
        return [values] if isinstance(values, str) or not np.iterable(values) else list(values)

    cells = list(product(*map(listed, grid.values()))) if isinstance(grid, Mapping) else []
    if not cells:
        raise BetahatError('grid must give some values for each of the generator\'s arguments, as in {"n": [20, 50]}.')
    return [dict(zip(grid, values, strict=True)) for values in cells]


def _check_arguments(generate: Callable[..., Any], cell: dict[str, Any]) -> None:
    try:
        inspect.signature(generate).bind(None, **cell)
    except TypeError as error:
        call = ", ".join(["rng", *(f"{name}=..." for name in cell)])
        raise BetahatError(f"The generator is called as generate({call}): {error}. Match it to the grid.") from error
    except ValueError:  # a compiled function that does not tell its signature
        return


def _truth_of(truth: Any, cell: dict[str, Any]) -> Mapping[str, Any]:
    truth = _called_on_cell(truth, cell) if callable(truth) else truth
    values = dict(truth.items()) if hasattr(truth, "items") else {}
    if not values or not all(callable(value) or isinstance(value, numbers.Real) for value in values.values()):
        raise BetahatError(
            'truth must map the parameters\' names to numbers or functions, as in {"mu": 0}, '
            "or be a function of the cell that does."
        )
    return {str(name): value if callable(value) else float(value) for name, value in values.items()}


def _called_on_cell(function: Callable[..., Any], cell: dict[str, Any]) -> Any:
    """The function may take the whole cell as a dict, or any of its entries by name."""
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return function(**cell)
    if len(parameters) == 1 and not parameters.keys() <= cell.keys():
        return function(dict(cell))
    return function(**{name: value for name, value in cell.items() if name in parameters})


def _resumed(path: Any, experiment: Experiment) -> Checkpoint:
    """Functions cannot be compared, so each cell's first replications are run again and have to give what was saved."""

    def described(values: Mapping[str, Any]) -> dict[str, str]:
        texts = {name: "function" if callable(value) else str(value) for name, value in values.items()}
        return {name: re.sub(r" at 0x[0-9a-fA-F]+", "", text) for name, text in texts.items()}

    settings = {
        "seed": experiment.seed,
        "reps": experiment.reps,
        "estimators": list(map(str, experiment.estimators)),
        "grid": list(map(described, experiment.cells)),
        "truth": list(map(described, experiment.truths)),
    }
    saved, checked = Checkpoint(path, settings), 2 if len(experiment.cells) < 3 else 1
    for place in (place for place in saved.finished if place[1] < checked):
        for name, old, new in zip(experiment.estimators, saved.finished[place], experiment.run(place), strict=True):
            if not _agree(old, new):
                raise saved.refusal(
                    f"the generator or the estimator {name!r} now gives other results (do they draw only from rng?)"
                )
    return saved


def _agree(old: Answer, new: Answer) -> bool:
    if isinstance(old, str) or isinstance(new, str):
        return isinstance(old, str) and isinstance(new, str)
    return list(old) == list(new) and all(np.allclose(old[key], new[key], *_SAME_ANSWER, equal_nan=True) for key in old)


def _arm(experiment: Experiment, cell: int, name: str, answers: list[Answer]) -> Arm:
    truth, succeeded = experiment.truths[cell], [found for found in answers if not isinstance(found, str)]
    given = {key for found in succeeded for key in found} if succeeded else set(truth)
    if not given:
        raise BetahatError(
            f"The estimator {name!r} gives none of the parameters in truth: {listing(truth)}. "
            "Use the same names in both."
        )
    numeric = [key for key, value in truth.items() if key in given and not callable(value)]
    values, draws = np.array([truth[key] for key in numeric], np.float64), as_draws(answers, numeric)
    tally = Tally.of(draws, values, len(numeric))
    losses = partial(experiment.squared_errors, cell, name) if len(given) > len(numeric) else None
    return Arm(experiment.cells[cell], str(name), numeric, values, tally, partial(_stored, draws), _asymptotic, losses)


def _stored(draws: Draws, field: str, every: bool) -> Array:
    return np.array(getattr(draws, field))


def _asymptotic(parameter: str, kind: str) -> Any:
    from scipy import stats

    from betahat.simulation.laws import Law

    return Law("normal", stats.norm().pdf) if kind == "t" else None
