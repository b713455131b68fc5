"""A Monte Carlo study of any generator and estimators, over a grid, in parallel and resumable."""

from __future__ import annotations

import copy
import math
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.errors import BetahatError, check_count, listing, quietly
from betahat.progress import progress
from betahat.simulation.answers import Answer, answer, as_draws, by_parameter
from betahat.simulation.checkpoint import Checkpoint
from betahat.simulation.results import Arm, Study
from betahat.simulation.tally import Draws, Tally
from betahat.streams import root_seed, stream

Place = tuple[int, int]
"""A cell of the grid and a replication."""
_TASK_SECONDS = 0.25


@dataclass(frozen=True)
class Experiment:
    """Each replication has its own random stream, so it gives the same result wherever and whenever it runs."""

    generate: Callable[..., Any]
    estimators: Mapping[str, Callable[[Any], Any]]
    cells: list[dict[str, Any]]
    truths: list[Mapping[str, Any]]
    seed: int

    def data(self, place: Place) -> Any:
        return self.generate(stream(self.seed, *place), **self.cells[place[0]])

    def run(self, place: Place) -> list[Answer]:
        data, truth = self.data(place), self.truths[place[0]]
        # Each estimator gets its own copy, so that one which sorts or centres in place cannot affect the next.
        *earlier, last = self.estimators.values()
        return [*(answer(estimator, copy.deepcopy(data), truth) for estimator in earlier), answer(last, data, truth)]

    def squared_errors(self, name: str, over: tuple[float, float], place: Place) -> float:
        """Integrated by Gauss-Legendre on 64 panels, and added over the functions that the estimator gives."""
        nodes, weights = np.polynomial.legendre.leggauss(8)
        width = (over[1] - over[0]) / 64
        points = (over[0] + width * (np.arange(64)[:, None] + (nodes + 1) / 2)).ravel()
        data, truth = self.data(place), self.truths[place[0]]
        try:
            with quietly():
                found = by_parameter(self.estimators[name](data), truth)
            gaps = [
                _on(found[key], points) - _on(true, points)
                for key, true in truth.items()
                if callable(true) and key in found
            ]
        except Exception:  # counted as a failure
            return math.nan
        return float(np.sum(np.square(gaps) @ np.tile(weights, 64))) * width / 2


def _on(function: Callable[[Any], Any], points: Array) -> Array:
    try:
        return np.broadcast_to(np.asarray(function(points.copy()), np.float64).squeeze(), points.shape)
    except (TypeError, ValueError):  # a function of one number at a time
        return np.array([function(point) for point in points.tolist()], np.float64)


def _each(task: Callable[[Place], Any], places: Sequence[Place]) -> tuple[list[Any], float]:
    started = time.perf_counter()
    return [task(place) for place in places], time.perf_counter() - started


def _in_parallel(
    task: Callable[[Place], Any], places: list[Place], jobs: int | None
) -> Iterator[tuple[list[Place], list[Any]]]:
    """Results in waves of about a second's work at most, so that little is lost when a run is killed."""
    import joblib

    workers, done, size = joblib.effective_n_jobs(jobs), 0, 1
    with joblib.Parallel(jobs, batch_size=1) as parallel, progress("Simulating") as report:
        while done < len(places):
            wave = places[done : done + (1 if workers == 1 else 4 * workers * size)]
            if workers == 1:
                yield wave, [task(wave[0])]
            else:
                parts = parallel(joblib.delayed(_each)(task, wave[i : i + size]) for i in range(0, len(wave), size))
                size = max(
                    1, min(8 * size, int(_TASK_SECONDS * len(wave) / (sum(seconds for _, seconds in parts) + 1e-9)))
                )
                yield wave, [result for results, _ in parts for result in results]
            done += len(wave)
            report(done / len(places), "")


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

    An estimator returns a fit, a function, or a dict of numbers, `(estimate, se)` pairs or functions. `truth` maps the
    parameters' names to their values, or is a function of the cell that does. `jobs` is as in joblib. With
    `checkpoint`, a path, a run that was killed resumes where it stopped.
    """
    check_count("reps", reps, 1)
    if (
        not isinstance(estimators, Mapping)
        or not estimators
        or not all(map(callable, [generate, *estimators.values()]))
    ):
        raise BetahatError(
            'Give a function that draws the data, and estimators by name, as in {"mean": lambda x: {"mu": x.mean()}}.'
        )
    axes = {
        name: [values] if isinstance(values, str) or not np.iterable(values) else list(values)
        for name, values in (grid or {}).items()
    }
    if not all(axes.values()):
        raise BetahatError('Each entry of grid needs some values, as in {"n": [20, 50]}.')
    cells = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    experiment = Experiment(
        generate, dict(estimators), cells, [_truth_of(truth, cell) for cell in cells], root_seed(seed)
    )
    saved = None if checkpoint is None else _resumed(checkpoint, experiment, reps)
    finished: dict[Place, list[Answer]] = saved.finished if saved else {}
    unsaved, last_saved = [], time.monotonic()
    try:
        for places, results in _in_parallel(
            experiment.run, [p for p in product(range(len(cells)), range(reps)) if p not in finished], jobs
        ):
            finished.update(zip(places, results, strict=True))
            if saved:
                unsaved += [(*place, result) for place, result in zip(places, results, strict=True)]
                if time.monotonic() - last_saved > 0.05:
                    saved.add(unsaved)
                    unsaved, last_saved = [], time.monotonic()
    finally:
        if saved and unsaved:
            saved.add(unsaved)
    arms = [
        _arm(experiment, cell, name, [finished[cell, rep][which] for rep in range(reps)], jobs)
        for cell in range(len(cells))
        for which, name in enumerate(estimators)
    ]
    return Study("Monte Carlo study", arms, reps, experiment.seed)


def _truth_of(truth: Any, cell: dict[str, Any]) -> Mapping[str, Any]:
    if callable(truth):
        import inspect

        parameters = inspect.signature(truth).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        as_one = len(parameters) == 1 and not takes_all and not set(parameters) <= set(cell)
        truth = (
            truth(dict(cell))
            if as_one
            else truth(**{name: value for name, value in cell.items() if takes_all or name in parameters})
        )
    if (
        not hasattr(truth, "items")
        or not len(truth)
        or not all(callable(v) or (np.isscalar(v) and not isinstance(v, str)) for _, v in truth.items())
    ):
        raise BetahatError(
            'truth must map the parameters\' names to numbers or functions, as in {"mu": 0}, or be a function of the cell that does.'
        )
    return {name: value if callable(value) else float(value) for name, value in truth.items()}


def _resumed(path: Any, experiment: Experiment, reps: int) -> Checkpoint:
    """Functions cannot be compared, so some finished replications are run again and have to give what was saved."""

    def described(value: Any) -> str:
        return re.sub(r" at 0x[0-9a-fA-F]+", "", "function" if callable(value) else str(value))

    settings = {
        "seeds": experiment.seed,
        "reps": int(reps),
        "estimators": list(map(str, experiment.estimators)),
        "grids": [{name: described(value) for name, value in cell.items()} for cell in experiment.cells],
        "truths": [{name: described(value) for name, value in truth.items()} for truth in experiment.truths],
    }
    saved = Checkpoint(path, settings)
    for place in [place for place in saved.finished if place[1] < (2 if len(experiment.cells) < 3 else 1)]:
        for name, old, new in zip(experiment.estimators, saved.finished[place], experiment.run(place), strict=True):
            if isinstance(old, str) or isinstance(new, str):
                same = isinstance(old, str) and isinstance(new, str)
            else:
                same = list(old) == list(new) and all(
                    np.allclose(old[key], new[key], rtol=1e-9, atol=1e-14, equal_nan=True) for key in old
                )
            if not same:
                raise saved.refusal(
                    f"the generator or the estimator {name!r} now gives other results (do they draw only from rng?)"
                )
    return saved


def _arm(experiment: Experiment, cell: int, name: str, answers: list[Answer], jobs: int | None) -> Arm:
    truth, succeeded = experiment.truths[cell], [found for found in answers if not isinstance(found, str)]
    given = {key for found in succeeded for key in found} if succeeded else set(truth)
    if not given:
        raise BetahatError(
            f"The estimator {name!r} gives none of the parameters in truth: {listing(truth)}. Use the same names in both."
        )
    numbers = [key for key, value in truth.items() if key in given and not callable(value)]
    values, draws = np.array([truth[key] for key in numbers], np.float64), as_draws(answers, numbers)
    arm = Arm(
        experiment.cells[cell],
        str(name),
        numbers,
        values,
        Tally.of(draws, values, len(numbers)),
        partial(_stored, draws),
    )
    arm.theory = dict.fromkeys(numbers, _standard_normal)
    if len(given) > len(numbers):
        arm.squared_errors = partial(_squared_errors, experiment, cell, name, len(answers), jobs)
    return arm


def _stored(draws: Draws, least: int | None) -> tuple[Array, Array]:
    return draws.estimate, draws.se


def _standard_normal(kind: str) -> Any:
    from scipy import stats

    return stats.norm() if kind == "t" else None


def _squared_errors(
    experiment: Experiment, cell: int, name: str, reps: int, jobs: int | None, over: tuple[float, float]
) -> Array:
    """The replications are run again: that keeps no fitted functions in memory, and none in a checkpoint."""
    waves = _in_parallel(partial(experiment.squared_errors, name, over), [(cell, rep) for rep in range(reps)], jobs)
    return np.array([error for _, errors in waves for error in errors])
