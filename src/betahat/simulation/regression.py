"""A Monte Carlo study of a regression: draw the responses, fit them with each estimator, and judge the estimates."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from betahat.arrays import Array, row_norms
from betahat.data.columns import Categories
from betahat.data.opening import open_source
from betahat.data.streamed import join_columns
from betahat.data.table import Table
from betahat.data.threads import in_waves, single_blas_thread
from betahat.design.build import build_design, make_plan, make_reader, survey_design
from betahat.design.design import Design
from betahat.errors import BetahatError, DataError, check_choice, check_count
from betahat.formula.terms import parse_formula
from betahat.inference.covariance import Covariance
from betahat.inference.estimates import Estimates
from betahat.inference.robust import HC_KINDS
from betahat.inference.statements import by_name
from betahat.models.covariances import Whitening
from betahat.simulation.answers import answer, as_draws
from betahat.simulation.engine import Projector, by_replication, glm_draws, linear_draws
from betahat.simulation.errors import Errors
from betahat.simulation.results import Arm, Study
from betahat.simulation.tally import Draws, Tally
from betahat.solvers.families import Family
from betahat.streams import root_seed, stream

_LINEAR = ("ols", *HC_KINDS, "HAC", "gls")
_SINGLY = ("huber", "bisquare", "mm", "quantile", "firth")
_SPELLINGS = {name.lower(): name for name in (*_LINEAR, *_SINGLY, "glm")} | {
    "lm": "ols",
    "rq": "quantile",
    "median": "quantile",
    "rlm": "huber",
}
_BATCH_VALUES = 2**17
_KEPT_VALUES = 2**24


@dataclass(frozen=True)
class Stage:
    """A design made ready for a batch of replications: one for all, or one for each."""

    tables: list[Table]
    columns: Array
    """Of full rank, centred."""
    to_user: Array
    mean: Array
    offset: Any
    whitening: Whitening | None
    spreads: Array | None = None
    """Heteroskedastic errors' standard deviations, where each replication has its own."""

    @cached_property
    def projector(self) -> Projector:
        return Projector.of(self.columns, self.to_user)

    def whitened(self, values: Array) -> Array:
        """... x k x n values."""
        if self.spreads is not None:
            return np.asarray(values / self.spreads[:, None])
        return (
            values
            if self.whitening is None
            else self.whitening.apply(values.reshape(-1, values.shape[-1])).reshape(values.shape)
        )

    @cached_property
    def efficient(self) -> Projector:
        return Projector.of(self.whitened(self.columns), self.to_user)


@dataclass(frozen=True)
class Simulation:
    formula: str
    design: Any
    pilot: Design
    coef: Array
    sigma: float
    errors: Errors
    family: Family | None
    estimators: dict[str, Any]
    seed: int

    @property
    def truth(self) -> Array:
        if self.family is not None:
            return self.coef
        return np.append(self.coef, [self.sigma**2] * 2)

    @property
    def names(self) -> list[str]:
        return [*self.pilot.schema.names, *(() if self.family else ("sigma2", "sigma2_mle"))]

    @cached_property
    def fixed(self) -> Stage:
        return self._stage(self.pilot, [self.pilot.source.load(())])

    def _stage(self, design: Design, tables: list[Table]) -> Stage:
        """`design` holds the `tables` end to end."""
        if design.count < design.counts.given:
            raise DataError(f"The design has incomplete rows: {design.counts.left_out()}. Remove them.")
        schema, block = design.schema, design.joined()
        columns, mean = block.x.dense(), block.with_offset(block.x.times(schema.basis.to_working(self.coef)))
        offset = 0.0 if block.offset is None else by_replication(block.offset.reshape(len(tables), -1))
        if len(tables) == 1:
            factor = design.factorise()
            user = Estimates.of(schema.names, schema.basis, factor, self.coef, Covariance(1, 1))
            to_user = np.where(user.estimable[:, None], user.user.root, np.nan)
            return Stage(
                tables, factor.root.T @ columns, to_user, mean[:, None], offset, self.errors.covariance(design, columns)
            )
        columns = columns.reshape(len(columns), len(tables), -1).transpose(1, 0, 2)
        spreads = None if self.errors.independent else self.errors.spreads(columns)
        return Stage(
            tables,
            columns,
            schema.basis.to_user(np.eye(len(self.coef))),
            mean.reshape(len(tables), -1).T,
            offset,
            None,
            spreads,
        )

    def _drawn_stages(self, rng: np.random.Generator, reps: int) -> list[Stage]:
        """Designs of one size whose columns need nothing of their own rows are evaluated together."""
        tables, plan = [_as_table(self.design(rng)) for _ in range(reps)], self.pilot.plan
        alike = not plan.transforms and self.errors.structure is None and len({table.size for table in tables}) == 1
        stages = []
        for part in [tables] if alike else [[table] for table in tables]:
            table = part[0] if len(part) == 1 else _stacked(part, self.pilot.schema.reader.columns_used(part[0].names))
            own_plan, sample = make_plan(plan.formula, table, "none")
            stages.append(
                self._stage(survey_design(*make_reader(own_plan, table, sample), self.pilot.schema.levels), part)
            )
        return stages

    def _responses(self, stage: Stage, rng: np.random.Generator, reps: int) -> Array:
        shape = (len(stage.mean), reps)
        if self.family is not None:
            mean = self.family.link.inverse(stage.mean)
            if not ((mean >= 0) & (mean <= (1 if self.family.name == "binomial" else 1e15))).all():
                raise BetahatError(
                    f"These coefficients put the {self.family.name} mean outside its range. Change coef or the link."
                )
            return 1.0 * (rng.random(shape) < mean if self.family.name == "binomial" else rng.poisson(mean, shape))
        y = self.errors.draw(rng, *shape)
        if stage.whitening is not None or stage.spreads is not None:
            y = y * stage.spreads.T if stage.spreads is not None else stage.whitening.colour(y.T).T  # type: ignore[union-attr]
        y *= self.sigma
        y += stage.mean
        return y

    def batch(self, start: int, reps: int) -> dict[str, list[Draws]]:
        """For each estimator: the draws of the coefficients and, apart from them, those of the variances."""
        rng = stream(self.seed, start)
        stages = self._drawn_stages(rng, reps) if callable(self.design) else [self.fixed]
        with np.errstate(all="ignore"):
            parts = [self._fitted(stage, self._responses(stage, rng, reps // len(stages))) for stage in stages]
        if len(parts) == 1:
            return parts[0]
        return {
            name: [Draws.joined(list(alike)) for alike in zip(*(part[name] for part in parts), strict=True)]
            for name in parts[0]
        }

    def _fitted(self, stage: Stage, y: Array) -> dict[str, list[Draws]]:
        found, ordinary, target = {}, None, y - stage.offset if np.ndim(stage.offset) else y
        truth = np.append(self.coef, self.sigma**2)
        for name, estimator in self.estimators.items():
            if estimator == "gls":
                whitened = stage.whitened(target.T[:, None])[:, 0].T
                found[name] = linear_draws(stage.efficient, stage.efficient.least_squares(whitened), "ols", truth)
            elif estimator in _LINEAR:
                ordinary = ordinary or stage.projector.least_squares(target)
                found[name] = linear_draws(stage.projector, ordinary, estimator, truth)
            elif estimator == "glm" and self.family is not None:
                found[name] = [glm_draws(stage.projector, self.family, y, stage.offset, self.coef)]
            else:
                found[name] = [self._singly(estimator, stage, y)]
            found[name] = found[name][: 1 if self.family else 2]
        return found

    def _singly(self, estimator: Any, stage: Stage, y: Array) -> Draws:
        response, truth = self.pilot.plan.response_label, dict(zip(self.names, self.truth.tolist(), strict=True))
        fit, answers = estimator if callable(estimator) else _named_estimator(estimator, self.formula, self.family), []
        frames = [_as_frame(table) for table in stage.tables] if callable(estimator) else []
        for rep, values in enumerate(y.T):
            own = rep % len(stage.tables)
            if frames:
                data = frames[own].assign(**{response: values})
            else:
                data = stage.tables[own].joined(Table.of({response: values}, len(values)), [response])
            answers.append(answer(fit, data, truth))
        return as_draws(answers, self.names, len(self.coef))


def _as_table(data: Any) -> Table:
    source = open_source(data)
    return source.load(source.names)


def _stacked(tables: list[Table], names: list[str]) -> Table:
    return Table.of(
        {name: join_columns([table.column(name) for table in tables]) for name in names},
        sum(table.size for table in tables),
    )


def _as_frame(table: Table) -> Any:
    import pandas as pd

    def plain(column: Any) -> Any:
        if not isinstance(column, Categories):
            return column
        values = pd.Categorical.from_codes(column.codes, column.levels)  # type: ignore[arg-type]
        return values if column.declared and not column.is_boolean else np.asarray(values)

    return pd.DataFrame({name: plain(table.column(name)) for name in table.names})


def _named_estimator(name: str, formula: str, family: Family | None) -> Callable[[Any], Any]:
    from betahat.models.glm import glm
    from betahat.models.quantile import rq
    from betahat.models.rlm import rlm

    if name == "firth" and family is not None:
        return partial(glm, formula, family=family.name, link=family.link_name, firth=True)
    return (
        partial(rq, formula)
        if name == "quantile"
        else partial(rlm, formula, method="mm")
        if name == "mm"
        else partial(rlm, formula, loss=name)
    )


def _read_estimators(given: Any, family: Family | None) -> dict[str, Any]:
    given = ("glm" if family else "ols") if given is None else given
    if not isinstance(given, Mapping):
        given = {
            getattr(each, "__name__", each): each
            for each in ([given] if isinstance(given, str) or callable(given) else given)
        }
    allowed = [name for name in dict.fromkeys(_SPELLINGS.values()) if family or name not in ("glm", "firth")]
    found = {
        str(name): each if callable(each) else _SPELLINGS.get(str(each).lower(), each) for name, each in given.items()
    }
    for each in found.values() or [None]:
        if not callable(each):
            check_choice("An estimator is a function of the data, or a name; estimator", each, allowed)
    return found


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
    `family` is "binomial" or "poisson". `estimators` lists or names "ols", "HC0" to "HC4", "HAC", "gls", "glm", "firth",
    "huber", "bisquare", "mm", "quantile", or functions of the data as a DataFrame.
    """
    check_count("reps", reps, 1)
    check_choice("family", family, (None, "gaussian", "binomial", "poisson"))
    chosen, parsed = None if family in (None, "gaussian") else Family.of(family, link), parse_formula(formula)
    if (
        not 0 < sigma < math.inf
        or (chosen and (sigma != 1 or not isinstance(errors, str) or errors != "normal"))
        or (link and not chosen)
    ):
        raise BetahatError(
            "sigma must be positive. A binomial or Poisson family takes a link, and neither sigma nor errors."
        )
    if parsed.left is None or parsed.left.kind != "name":
        raise BetahatError("The response is drawn, so give it a plain name, as in 'y ~ x'.")
    seed, wanted = root_seed(seed), [node.value for node in parsed.predictor_nodes]
    if callable(design):
        # Several draws show the levels, which one alone might miss.
        rng = stream(seed, 0, 0)
        tables = [_as_table(design(rng)) for _ in range(20)]
        size, table = tables[0].size, _stacked(tables, list(tables[0].names))
    else:
        table = open_source(design, wanted).load(())
        size = table.size
    pilot = build_design(formula, table, response="none")
    if size <= len(pilot.schema.names) and (callable(design) or size <= pilot.factorise().rank):
        raise DataError(
            f"{size} rows leave no degrees of freedom for {len(pilot.schema.names)} coefficients. Use more rows."
        )
    truth = np.ravel(by_name(coef, pilot.schema.names, "coef"))
    simulation = Simulation(
        formula,
        design,
        pilot,
        truth,
        float(sigma),
        Errors.of(errors),
        chosen,
        _read_estimators(estimators, chosen),
        seed,
    )
    runner = _Runner(simulation, reps, max(1, _BATCH_VALUES // (size * (len(truth) if callable(design) else 1))))
    kind = f"{chosen.name} responses" if chosen else f"{simulation.errors.kind} errors"
    return Study(f"Simulation of {formula}: {size:,} rows, {kind}", runner.arms(), reps, seed)


class _Runner:
    """Keeps the sums of all replications, and the draws of as many as fit a fixed budget; the rest can be drawn again."""

    def __init__(self, simulation: Simulation, reps: int, step: int) -> None:
        self.simulation, self.reps, self.step = simulation, reps, step
        self.kept: list[dict[str, list[Draws]]] = []

    def _batches(self, task: Callable[[dict[str, list[Draws]]], Any]) -> Any:
        simulation, step = self.simulation, self.step
        # Python code, the user's or a model's, gains nothing from threads and may not be safe in them.
        batched = all(each in (*_LINEAR, "glm") for each in simulation.estimators.values())
        threaded = batched and not callable(simulation.design) and simulation.errors.function is None
        with single_blas_thread():
            yield from in_waves(
                "Simulating",
                lambda i: task(simulation.batch(i, min(step, self.reps - i))),
                range(0, self.reps, step),
                threaded,
            )

    def arms(self) -> list[Arm]:
        simulation, count = self.simulation, len(self.simulation.coef)
        truth = simulation.truth

        def tallied(batch: dict[str, list[Draws]]) -> tuple[dict[str, list[Tally]], dict[str, list[Draws]]]:
            return {name: _tallies(parts, truth, count) for name, parts in batch.items()}, batch

        totals: dict[str, list[Tally]] = {}
        for tallies, batch in self._batches(tallied):
            totals = (
                {name: [a + b for a, b in zip(totals[name], parts, strict=True)] for name, parts in tallies.items()}
                if totals
                else tallies
            )
            if not self.kept or (len(self.kept) + 1) * self.step * len(truth) * len(batch) * 2 <= _KEPT_VALUES:
                self.kept.append(batch)
        return [self._arm(name, Tally.stacked(parts), truth) for name, parts in totals.items()]

    def _arm(self, name: str, tally: Tally, truth: Array) -> Arm:
        simulation = self.simulation
        names, count = simulation.names, len(simulation.coef)
        # An estimator that never gives a variance has no rows for it.
        size = len(names) if tally.count[count:].any() else count
        arm = Arm({}, name, names[:size], truth[:size], tally.first(size), partial(self._values, name, size))
        estimator = simulation.estimators[name]
        if not callable(simulation.design) and (estimator == "glm" or (estimator in _LINEAR and not simulation.family)):
            arm.theory = {
                parameter: partial(_theory, simulation, estimator, place)
                for place, parameter in enumerate(arm.parameters)
            }
        return arm

    def _values(self, name: str, size: int, least: int | None) -> tuple[Array, Array]:
        def arrays(batch: dict[str, list[Draws]]) -> Array:
            return np.array(
                [np.vstack([getattr(part, field) for part in batch[name]])[:size] for field in ("estimate", "se")]
            )

        enough = len(self.kept) * self.step >= self.reps or least is not None
        estimates, errors = np.concatenate(list(map(arrays, self.kept) if enough else self._batches(arrays)), axis=2)
        return estimates, errors


def _tallies(parts: list[Draws], truth: Array, count: int) -> list[Tally]:
    first = len(parts[0].estimate)
    return [Tally.of(parts[0], truth[:first], count), *(Tally.of(part, truth[first:], 0) for part in parts[1:])]


def _theory(simulation: Simulation, estimator: str, place: int, kind: str) -> Any:
    """The distribution under normal, independent errors of equal variance (for GLS, under the true covariance)."""
    from scipy import stats

    stage, count, variance = simulation.fixed, len(simulation.coef), simulation.sigma**2
    projector = stage.efficient if estimator == "gls" else stage.projector
    df, root = projector.df, projector.root
    if place >= count:
        return stats.chi2(df, scale=variance / (df if place == count else len(stage.mean)))
    if simulation.family is not None:
        information = simulation.family.rows(np.zeros(len(stage.mean)), stage.mean[:, 0])[2]
        root, df = Projector.of(stage.columns * np.sqrt(information), stage.to_user).root, 1e7
    truth, sd = simulation.coef[place], simulation.sigma * row_norms(root)[place]
    if kind == "F":
        return stats.ncf(1, df, (truth / sd) ** 2) if truth else stats.f(1, df)
    return stats.norm(truth, sd) if kind == "estimate" else stats.norm() if simulation.family else stats.t(df)
