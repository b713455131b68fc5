"""Run a user's estimator on one data set, and read what it returns."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.errors import quietly
from betahat.inference.distributions import t_critical
from betahat.inference.statements import by_name
from betahat.models.base.fit import Fit
from betahat.models.linear.fit import LinearFit
from betahat.simulation.random_effects import variance_name
from betahat.simulation.tally import Draws
from betahat.simulation.targets import Targets

Answer = dict[str, list[float]] | str
"""For each parameter: estimate, se, covered and rejected. A function has an empty list. Or why the estimator failed."""
_SPREADS = ("sigma2", "sigma2_mle", "sigma")


def answer(
    estimator: Callable[[Any], Any],
    data: Any,
    truth: Mapping[str, Any],
    further: Callable[[Any], dict[str, list[float]]] = lambda fit: {},
) -> Answer:
    """Judge the estimator on one data set. `further` gives a fit's answers for what is no coefficient."""
    try:
        with quietly():
            result = estimator(data)
            if isinstance(result, Fit):
                return _of_fit(result, truth) | further(result)
            given = by_parameter(result, truth)
            return {
                name: [] if callable(value) else _of_number(given[name], value)
                for name, value in truth.items()
                if name in given
            }
    except Exception as error:  # a failure is a result of the study
        return f"{type(error).__name__}: {error}"[:300]


def by_parameter(result: Any, truth: Mapping[str, Any]) -> Mapping[str, Any]:
    """A bare function or number answers for the truth's only entry of that kind."""
    if hasattr(result, "keys"):
        return {str(name): value for name, value in result.items()}
    alike = [name for name, value in truth.items() if callable(value) == callable(result)]
    if len(alike) != 1 or result is None:
        raise TypeError(
            f"the estimator returned a {type(result).__name__}; return a fit, or a dict with the names in truth"
        )
    return {alike[0]: result}


def _of_number(given: Any, truth: float) -> list[float]:
    """A number, or a pair of an estimate and its standard error, which gets a normal interval."""
    if not isinstance(given, tuple):
        return [np.asarray(given, np.float64).item(), math.nan, math.nan, math.nan]
    estimate, se = map(float, given)
    margin = t_critical(0.025, math.inf) * se
    return _judged(estimate, se, estimate - margin, estimate + margin, truth)


def _judged(estimate: float, se: float, lower: float, upper: float, truth: float, null: float = 0) -> list[float]:
    if math.isnan(lower + upper):
        return [estimate, se, math.nan, math.nan]
    return [estimate, se, float(lower <= truth <= upper), float(not lower <= null <= upper)]


def _of_fit(fit: Fit, truth: Mapping[str, Any]) -> dict[str, list[float]]:
    columns = fit.coef_columns()
    estimates = np.where(columns["estimable"], columns["estimate"], np.nan)
    rows = np.array([estimates, columns["se"], columns["lower"], columns["upper"]]).T.tolist()
    found = {
        name: _judged(estimate, se, lower, upper, truth[name])
        for name, (estimate, se, lower, upper) in zip(fit.estimates.names, rows, strict=True)
        if name in truth
    }
    if isinstance(fit, LinearFit):
        found |= {name: _of_spread(fit, name, truth[name]) for name in _SPREADS if name in truth and name not in found}
    return found


def further_answers(targets: Targets, fit: Any) -> dict[str, list[float]]:
    """The rows of `simulate` beside the coefficients: functions, a mixed model's variances, and the joint test."""
    found, truth = {}, dict(zip(targets.names, targets.truth.tolist(), strict=True))
    if (functions := targets.functions) is not None:
        # The fit may be of another model, so the functions go by the coefficients' names.
        used = {
            name: column for name, column in zip(targets.coefficients, functions.matrix.T, strict=True) if column.any()
        }
        rows = fit.estimate(by_name(used, fit.estimates.names, "functions"))[["estimate", "se", "lower", "upper"]]
        shifted = rows.to_numpy() + np.outer(functions.constants, [1, 0, 1, 1])
        for label, (estimate, se, lower, upper), null in zip(targets.labels, shifted, functions.targets, strict=True):
            found[label] = _judged(estimate, se, lower, upper, truth[label], null)
    if hasattr(fit, "random_cov"):
        variances = {
            variance_name(name, label): own.loc[name, name] for label, own in fit.random_cov.items() for name in own
        }
        variances |= {"sigma2": fit.sigma**2} if "sigma2" in truth else {}
        found |= {name: _of_number(value, truth[name]) for name, value in variances.items() if name in truth}
    if targets.hypothesis is not None:
        test = fit.test(targets.hypothesis)
        found["F"] = [
            test.statistic,
            math.nan,
            math.nan,
            math.nan if math.isnan(test.p_value) else float(test.p_value <= 0.05),
        ]
    return found


def _of_spread(fit: LinearFit, name: str, truth: float) -> list[float]:
    low, high = fit.sigma2_interval()
    variance = truth * truth if name == "sigma" else truth
    covered = math.nan if name == "sigma2_mle" else float(low <= variance <= high)
    return [getattr(fit, name), math.nan, covered, math.nan]


def as_draws(answers: Sequence[Answer], names: Sequence[str], optional: bool = False) -> Draws:
    """A parameter that an answer lacks is a failure, unless all are `optional`."""
    blank = [math.nan] * 4
    rows = [[blank if isinstance(found, str) else found.get(name, blank) for name in names] for found in answers]
    values: Array = np.array(rows, np.float64).reshape(len(answers), len(names), 4).T
    reasons, given = Counter(found for found in answers if isinstance(found, str)), set[str]()
    for found, finite in zip(answers, np.isfinite(values[0]).T.tolist(), strict=True):
        if not isinstance(found, str):
            given.update(found)
            if lacking := [
                name for name, ok in zip(names, finite, strict=True) if not ok and (name in found or not optional)
            ]:
                reasons[f"no finite estimate of {lacking[0]}"] += 1
    estimate, se, covered, rejected = values
    return Draws(
        estimate, se, covered, rejected, reasons, np.array([name in given or not optional for name in names], bool)
    )
