"""Draw a batch of responses from a known regression, and fit them with each estimator."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.data.table import Table
from betahat.errors import BetahatError, quietly
from betahat.runtime.random_streams import stream
from betahat.simulation.answers import answer, as_draws, further_answers
from betahat.simulation.batched import Reference, glm_draws, linear_draws
from betahat.simulation.estimators import LINEAR, as_frame, named_estimator, response_name
from betahat.simulation.stage import Scenario, Stage, as_table, drawn_stages, single_stage
from betahat.simulation.tally import Draws

Results = dict[str, list[Draws]]
"""For each estimator, the draws of all the targets' rows, in parts."""
_LARGEST_MEAN = {"binomial": 1, "poisson": 1e15}


@dataclass(frozen=True)
class Simulation:
    """Any batch of replications can be made from the seed alone, in any order."""

    design: Any
    """The table, or a function of `rng` that draws one."""
    scenario: Scenario
    estimators: dict[str, Any]
    seed: int

    @cached_property
    def fixed(self) -> Stage:
        """The stage of a design that is not drawn."""
        return single_stage(self.scenario, self.design, self.scenario.true, self.scenario.fitted)

    @cached_property
    def _default_sandwich(self) -> Reference:
        with quietly():
            return Reference.of_default_sandwich(self.fixed)

    def is_batched(self, estimator: Any) -> bool:
        """The df of `robust()` are too dear to be worked out for each of a batch of designs."""
        return bool(estimator in (*LINEAR, "glm") and not (estimator == "robust" and callable(self.design)))

    def responses(self, start: int, reps: int) -> Iterator[tuple[Stage, Array]]:
        """The stages of the batch that begins at replication `start`, each with its n x replications responses."""
        rng = stream(self.seed, start)
        tables = [as_table(self.design(rng)) for _ in range(reps)] if callable(self.design) else []
        stages = drawn_stages(self.scenario, tables, "gls" in self.estimators.values()) if tables else [self.fixed]
        return ((stage, _drawn(stage, rng, reps // len(stages))) for stage in stages)

    def batch(self, start: int, reps: int) -> Results:
        """Every estimator's results on those responses."""
        with np.errstate(all="ignore"):
            parts = [self.fitted(stage, y, self.estimators) for stage, y in self.responses(start, reps)]
        if len(parts) == 1:
            return parts[0]
        return {
            name: [Draws.joined(alike) for alike in zip(*(part[name] for part in parts), strict=True)]
            for name in self.estimators
        }

    def fitted(self, stage: Stage, y: Array, estimators: dict[str, Any]) -> Results:
        """The results of these `estimators` on a stage's responses."""
        target, targets = y - stage.offset if np.ndim(stage.offset) else y, self.scenario.targets
        textbook, ordinary = Reference(stage.ordinary.df, 1, stage.ordinary.df), None
        found: Results = {}
        for name, estimator in estimators.items():
            if not self.is_batched(estimator):
                found[name] = [self._one_by_one(estimator, stage, y, np.arange(y.shape[1]))]
            elif estimator == "glm":
                parts, hard = glm_draws(stage, y)
                found[name] = [Draws.stacked(parts)]
                if len(hard):
                    found[name][0].put(hard, self._one_by_one(estimator, stage, y, hard))
            elif estimator == "gls":
                assert stage.efficient is not None
                fitted = stage.efficient.least_squares(stage.whitened(target))
                found[name] = linear_draws(stage.efficient, fitted, "ols", textbook, targets)
            else:
                ordinary = ordinary or stage.ordinary.least_squares(target)
                kind, reference = ("HC3", self._default_sandwich) if estimator == "robust" else (estimator, textbook)
                found[name] = linear_draws(stage.ordinary, ordinary, kind, reference, targets)
        return found

    def data_sets(
        self, estimator: Any, stage: Stage, y: Array, reps: Array
    ) -> tuple[Callable[[Any], Any], Iterator[Any]]:
        """The estimator as a function of the data, and the data of these replications. A user's gets DataFrames."""
        name, tables = response_name(self.scenario.true), stage.tables
        if callable(estimator):
            frames = [as_frame(table) for table in tables]
            return estimator, (frames[rep % len(frames)].assign(**{name: y[:, rep]}) for rep in reps)
        data = (tables[rep % len(tables)].joined(Table.of({name: y[:, rep]}, len(y)), [name]) for rep in reps)
        return named_estimator(estimator, self.scenario.fitted, self.scenario.family), data

    def _one_by_one(self, estimator: Any, stage: Stage, y: Array, reps: Array) -> Draws:
        targets, (function, data) = self.scenario.targets, self.data_sets(estimator, stage, y, reps)
        truth, further = (
            dict(zip(targets.names, targets.truth.tolist(), strict=True)),
            partial(further_answers, targets),
        )
        return as_draws([answer(function, each, truth, further) for each in data], targets.names, optional=True)

    def has_theory(self, estimator: Any) -> bool:
        """Whether `theory` describes the estimator, at least for large samples."""
        scenario = self.scenario
        if callable(self.design) or (scenario.random_cov and (scenario.family or estimator != "gls")):
            return False
        if scenario.family is not None:
            return bool(estimator == "glm")
        return bool(estimator == "gls" or (estimator in LINEAR and scenario.errors.independent))

    def theory(self, estimator: Any, parameter: str, kind: str) -> Any:
        """The `Law` of a row's kind of statistic, if there is one."""
        from betahat.simulation.laws import law_of

        projector = self.fixed.efficient if estimator == "gls" else self.fixed.ordinary
        return projector and law_of(self.fixed, projector, estimator == "gls", parameter, kind)


def _drawn(stage: Stage, rng: np.random.Generator, reps: int) -> Array:
    scenario, size = stage.scenario, len(stage.mean)
    mean = sum((effects.draw(rng, reps) for effects in stage.random_effects), stage.mean)
    if scenario.family is None:
        y = stage.coloured(scenario.errors.draw(rng, size, reps))
        if scenario.sigma != 1:
            y *= scenario.sigma
        y += mean
        return y
    name, mean = scenario.family.name, scenario.family.link.inverse(mean)
    if not ((mean >= 0) & (mean <= _LARGEST_MEAN[name])).all():
        raise BetahatError(f"These coefficients put the {name} mean outside its range. Change coef or the link.")
    counts = rng.random((size, reps)) < mean if name == "binomial" else rng.poisson(mean, (size, reps))
    return np.asarray(counts, np.float64)
