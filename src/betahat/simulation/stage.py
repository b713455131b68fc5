"""A simulation's design, made ready for a batch of replications."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import join_columns
from betahat.data.opening import open_source
from betahat.data.table import Table
from betahat.design.build import make_reader
from betahat.design.cross_products import make_design
from betahat.design.design import Design
from betahat.design.planning import make_plan
from betahat.errors import DataError
from betahat.formula.learning import with_lags
from betahat.linalg.bordered import check_dense, to_dense
from betahat.linalg.matrices import DenseMatrix
from betahat.models.glm.families import Family
from betahat.models.gls.whitening import KnownMatrix, Whitening
from betahat.simulation.errors import Errors
from betahat.simulation.projector import Projector, by_replication
from betahat.simulation.random_effects import RandomEffects
from betahat.simulation.targets import Targets, geometry, linear_predictor


@dataclass(frozen=True)
class Scenario:
    """The model that the responses are drawn from, and the one that is fitted to them."""

    true: Design
    """On the fixed design, or on some drawn ones end to end."""
    fitted: Design
    """The same object where the true formula is fitted."""
    coef: Array
    sigma: float
    errors: Errors
    family: Family | None
    random_cov: Mapping[str, Array]
    targets: Targets


@dataclass(frozen=True)
class Stage:
    """One design for all replications, or one for each."""

    scenario: Scenario
    tables: list[Table]
    true: Design
    fitted: Design
    ordinary: Projector
    mean: Array
    """The true linear predictor, as columns."""
    offset: Any
    """The fitted model's."""

    @staticmethod
    def of(scenario: Scenario, tables: list[Table], true: Design, fitted: Design) -> Stage | None:
        """The designs hold the `tables` end to end. None where several tables cannot be solved as a batch."""
        for design in (true, fitted):
            if design.count < design.counts.given:
                raise DataError(f"The design has incomplete rows: {design.counts.left_out()}. Remove them.")
        block, count, targets = fitted.joined(), len(tables), scenario.targets
        functions = np.zeros((0, len(targets.coef))) if targets.functions is None else targets.functions.matrix
        tested = None if targets.equations is None else targets.equations[:, :-1]
        if count > 1:
            to_user = fitted.schema.basis.to_user(np.eye(len(targets.coef)))
            loadings = np.vstack([to_user, functions @ to_user])
            projector = Projector.of(_stacked(fitted, count), loadings, None if tested is None else tested @ to_user)
        else:
            estimates = geometry(fitted, targets.coef)
            space, root = estimates.user, to_dense(estimates.user.root)
            estimable = np.append(estimates.estimable, space.determines(DenseMatrix(functions.T)))
            loadings = np.where(estimable[:, None], np.vstack([root, functions @ root]), np.nan)
            if tested is not None:
                tested = tested @ root if space.determines(DenseMatrix(tested.T)).all() else None
            projector = Projector(block.x.times(estimates.working.root), loadings, tested)
        mean = by_replication(linear_predictor(true, scenario.coef).reshape(count, -1))
        offset = 0.0 if block.offset is None else by_replication(block.offset.reshape(count, -1))
        return None if projector is None else Stage(scenario, tables, true, fitted, projector, mean, offset)

    @cached_property
    def _spreads(self) -> Array | None:
        """Heteroskedastic errors' standard deviations, where each replication has its own."""
        errors, count = self.scenario.errors, len(self.tables)
        return None if errors.independent or count == 1 else errors.spreads(_stacked(self.true, count))

    @cached_property
    def _error_whitening(self) -> Whitening | None:
        errors = self.scenario.errors
        if errors.independent or len(self.tables) > 1:
            return None
        return errors.covariance(self.true, self.true.joined().x.dense())

    @cached_property
    def random_effects(self) -> list[RandomEffects]:
        """Of the true model, for each grouping."""
        return RandomEffects.of(self.true, self.scenario.random_cov)

    @cached_property
    def _whitening(self) -> Whitening | None:
        """That of the responses: of the errors and the random effects together."""
        if not self.random_effects:
            return self._error_whitening
        check_dense(self.true.count)
        root, random = self.coloured(np.eye(self.true.count)), sum(own.covariance() for own in self.random_effects)
        return KnownMatrix(root @ root.T + random / self.scenario.sigma**2)

    @cached_property
    def efficient(self) -> Projector | None:
        """That of GLS under the true covariance."""
        ordinary = self.ordinary
        if self._spreads is None and self._whitening is None:
            return ordinary
        return Projector.of(self._whitened_rows(ordinary.basis), ordinary.loadings, ordinary.tested)

    def _whitened_rows(self, values: Array) -> Array:
        """... x k x n values."""
        if self._spreads is not None:
            return np.asarray(values / self._spreads[:, None])
        if self._whitening is None:
            return values
        return self._whitening.apply(values.reshape(-1, values.shape[-1])).reshape(values.shape)

    def whitened(self, y: Array) -> Array:
        """n x replications values, transformed so that the responses are uncorrelated with the variance σ²."""
        return self._whitened_rows(y.T[:, None])[:, 0].T

    def coloured(self, errors: Array) -> Array:
        """Independent n x replications errors, given their covariance."""
        if self._spreads is not None:
            return np.asarray(errors * self._spreads.T)
        return errors if self._error_whitening is None else self._error_whitening.colour(errors.T).T


def _stacked(design: Design, count: int) -> Array:
    """The columns of `count` designs that lie end to end, as replications x p x n."""
    columns = design.joined().x.dense()
    return columns.reshape(len(columns), count, -1).transpose(1, 0, 2)


def single_stage(scenario: Scenario, table: Table, true: Design, fitted: Design) -> Stage:
    """The stage of one table, which the solver of a single fit can always make."""
    stage = Stage.of(scenario, [table], true, fitted)
    assert stage is not None
    return stage


def drawn_stages(scenario: Scenario, tables: list[Table], needs_gls: bool) -> list[Stage]:
    """One stage for all tables where they can be evaluated and solved together, and else one for each."""
    pilots = (scenario.true, scenario.fitted)

    def designs_of(table: Table) -> tuple[Design, Design]:
        true = _drawn_design(scenario.true, table)
        return true, true if scenario.fitted is scenario.true else _drawn_design(scenario.fitted, table)

    alone = scenario.errors.structure is not None or any(p.plan.transforms or p.plan.random for p in pilots)
    if len(tables) > 1 and not alone and len({table.size for table in tables}) == 1:
        used = [name for pilot in pilots for name in pilot.schema.reader.columns_used(tables[0].names)]
        stage = Stage.of(scenario, tables, *designs_of(end_to_end(tables, used or tables[0].names)))
        if stage is not None and (not needs_gls or stage.efficient is not None):
            return [stage]
    return [single_stage(scenario, table, *designs_of(table)) for table in tables]


def _drawn_design(pilot: Design, table: Table) -> Design:
    """With the pilot's levels."""
    source = with_lags(pilot.plan.lags, table) if pilot.plan.lags else table
    plan, sample = make_plan(pilot.plan.formula, source, "none", parts=["random"])
    try:
        return make_design(*make_reader(plan, source, sample), pilot.schema.levels)
    except DataError as error:
        raise DataError(
            "A drawn design has a factor level that the first ones lacked, or values that cannot be fitted. "
            f"Make every level likely to occur, and every value finite. In detail: {error}"
        ) from error


def as_table(data: Any) -> Table:
    """A drawn design, in memory."""
    source = open_source(data)
    return source.load(source.names)


def end_to_end(tables: list[Table], names: Sequence[str]) -> Table:
    """These columns of all the tables."""
    columns = {name: join_columns([table.column(name) for table in tables]) for name in dict.fromkeys(names)}
    return Table.of(columns, sum(table.size for table in tables))
