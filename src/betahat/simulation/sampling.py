"""Draw a batch of responses from a known regression, and fit them with each estimator."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from betahat.arrays import Array, row_norms
from betahat.data.table import Table
from betahat.design.design import Design
from betahat.errors import BetahatError
from betahat.models.glm.families import Family
from betahat.runtime.random_streams import stream
from betahat.simulation.answers import answer, as_draws
from betahat.simulation.engine import Projector, glm_draws, linear_draws
from betahat.simulation.errors import Errors
from betahat.simulation.estimators import LINEAR, as_frame, named_estimator
from betahat.simulation.stage import Stage, as_table, drawn_stages
from betahat.simulation.tally import Draws

Batch = dict[str, list[Draws]]
"""For each estimator: the draws of the coefficients and, apart from them, those of the variances."""
_LARGEST_MEAN = {"binomial": 1, "poisson": 1e15}


@dataclass(frozen=True)
class Simulation:
    design: Any
    """A table, or a function of `rng` that draws one."""
    pilot: Design
    """The fixed design, or some drawn ones end to end."""
    coef: Array
    sigma: float
    errors: Errors
    family: Family | None
    estimators: dict[str, Any]
    seed: int

    @property
    def names(self) -> list[str]:
        return [*self.pilot.schema.names, *(() if self.family else ("sigma2", "sigma2_mle"))]

    @cached_property
    def truth(self) -> Array:
        return self.coef if self.family else np.append(self.coef, [self.sigma * self.sigma] * 2)

    @cached_property
    def fixed(self) -> Stage:
        return Stage.single(self.pilot, self.pilot.source.load(()), self.coef, self.errors)

    def batch(self, start: int, reps: int) -> Batch:
        rng = stream(self.seed, start)
        tables = [as_table(self.design(rng)) for _ in range(reps)] if callable(self.design) else []
        with np.errstate(all="ignore"):
            stages = drawn_stages(self.pilot, tables, self.coef, self.errors) if tables else [self.fixed]
            parts = [self._fitted(stage, self._responses(stage, rng, reps // len(stages))) for stage in stages]
        if len(parts) == 1:
            return parts[0]
        return {
            name: [Draws.joined(alike) for alike in zip(*(part[name] for part in parts), strict=True)]
            for name in self.estimators
        }

    def _responses(self, stage: Stage, rng: np.random.Generator, reps: int) -> Array:
        size = len(stage.mean)
        if self.family is None:
            y = stage.coloured(self.errors.draw(rng, size, reps))
            if self.sigma != 1:
                y *= self.sigma
            y += stage.mean
            return y
        name, mean = self.family.name, self.family.link.inverse(stage.mean)
        if not ((mean >= 0) & (mean <= _LARGEST_MEAN[name])).all():
            raise BetahatError(f"These coefficients put the {name} mean outside its range. Change coef or the link.")
        counts = rng.random((size, reps)) < mean if name == "binomial" else rng.poisson(mean, (size, reps))
        return np.asarray(counts, np.float64)

    def _fitted(self, stage: Stage, y: Array) -> Batch:
        target = y - stage.offset if np.ndim(stage.offset) else y
        variance = None if self.family else self.sigma * self.sigma
        found: Batch = {}
        ordinary = None
        for name, estimator in self.estimators.items():
            if estimator == "gls":
                fitted = stage.efficient.least_squares(stage.whitened(target.T[:, None])[:, 0].T)
                found[name] = linear_draws(stage.efficient, fitted, "ols", self.coef, variance)
            elif estimator in LINEAR:
                ordinary = ordinary or stage.ordinary.least_squares(target)
                found[name] = linear_draws(stage.ordinary, ordinary, estimator, self.coef, variance)
            elif estimator == "glm" and self.family is not None:
                found[name] = [glm_draws(stage.ordinary, self.family, y, stage.mean, stage.offset, self.coef)]
            else:
                found[name] = [self._one_by_one(estimator, stage, y)]
        return found

    def _one_by_one(self, estimator: Any, stage: Stage, y: Array) -> Draws:
        plan = self.pilot.plan
        response, truth = plan.response_label.strip("`"), dict(zip(self.names, self.truth.tolist(), strict=True))
        data: Any
        if callable(estimator):
            frames = [as_frame(table) for table in stage.tables]
            data = (frames[rep % len(frames)].assign(**{response: values}) for rep, values in enumerate(y.T))
        else:
            estimator, tables = named_estimator(estimator, plan.formula.text, self.family), stage.tables
            responses = (Table.of({response: values}, len(values)) for values in y.T)
            data = (tables[rep % len(tables)].joined(own, [response]) for rep, own in enumerate(responses))
        return as_draws([answer(estimator, each, truth) for each in data], self.names, len(self.coef))

    def has_theory(self, estimator: Any) -> bool:
        """Whether `theory` describes the estimator, at least for large samples."""
        if callable(self.design):
            return False
        if self.family is not None:
            return bool(estimator == "glm")
        return bool(estimator == "gls" or (estimator in LINEAR and self.errors.independent))

    def theory(self, parameter: str, kind: str) -> Any:
        """The distribution of a statistic under normal errors; for a GLM, in the limit."""
        from scipy import stats

        stage, place = self.fixed, self.names.index(parameter)
        df, root = stage.efficient.df, stage.efficient.root
        if place >= len(self.coef):
            return stats.chi2(df, scale=self.truth[place] / (df if parameter == "sigma2" else len(stage.mean)))
        if self.family is not None:
            information = self.family.rows(np.zeros(len(stage.mean)), stage.mean[:, 0])[2]
            root = Projector.of(stage.columns * np.sqrt(information), stage.to_user).root
        truth, sd = self.coef[place], self.sigma * row_norms(root)[place]
        if kind == "estimate":
            return stats.norm(truth, sd)
        if kind == "t":
            return stats.norm() if self.family else stats.t(df)
        noncentrality = (truth / sd) ** 2
        if self.family:
            return stats.ncx2(1, noncentrality) if truth else stats.chi2(1)
        return stats.ncf(1, df, noncentrality) if truth else stats.f(1, df)
