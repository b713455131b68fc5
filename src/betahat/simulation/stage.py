"""A simulation's design, made ready for a batch of replications."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import join_columns
from betahat.data.opening import open_source
from betahat.data.table import Table
from betahat.design.build import make_plan, make_reader, survey_design
from betahat.design.design import Design
from betahat.errors import DataError
from betahat.inference.covariance import Covariance
from betahat.inference.estimates import Estimates
from betahat.linalg.bordered import to_dense
from betahat.models.gls.whitening import Whitening
from betahat.simulation.engine import Projector, by_replication
from betahat.simulation.errors import Errors


@dataclass(frozen=True)
class Stage:
    """One design for all replications, or one for each."""

    tables: list[Table]
    columns: Array
    """Centred; r x n, or replications x r x n."""
    to_user: Array
    mean: Array
    """The linear predictor, as columns."""
    offset: Any
    whitening: Whitening | None = None
    spreads: Array | None = None
    """Heteroskedastic errors' standard deviations, where each replication has its own."""

    @staticmethod
    def single(design: Design, table: Table, coef: Array, errors: Errors) -> Stage:
        columns, mean, offset = _evaluated(design, coef, 1)
        schema, factor = design.schema, design.factorise()
        estimates = Estimates.of(schema.names, schema.basis, factor, coef, Covariance(1, 1))
        to_user = np.where(estimates.estimable[:, None], to_dense(estimates.user.root), np.nan)
        return Stage([table], factor.root.T @ columns, to_user, mean, offset, errors.covariance(design, columns))

    @staticmethod
    def stacked(design: Design, tables: list[Table], coef: Array, errors: Errors) -> Stage:
        """`design` holds the `tables` end to end."""
        columns, mean, offset = _evaluated(design, coef, len(tables))
        columns = columns.reshape(len(columns), len(tables), -1).transpose(1, 0, 2)
        spreads = None if errors.independent else errors.spreads(columns)
        return Stage(tables, columns, design.schema.basis.to_user(np.eye(len(coef))), mean, offset, spreads=spreads)

    @cached_property
    def ordinary(self) -> Projector:
        return Projector.of(self.columns, self.to_user)

    @cached_property
    def efficient(self) -> Projector:
        """That of GLS under the true covariance."""
        return Projector.of(self.whitened(self.columns), self.to_user)

    def whitened(self, values: Array) -> Array:
        """... x k x n values."""
        if self.spreads is not None:
            return np.asarray(values / self.spreads[:, None])
        if self.whitening is None:
            return values
        return self.whitening.apply(values.reshape(-1, values.shape[-1])).reshape(values.shape)

    def coloured(self, errors: Array) -> Array:
        """Independent n x replications errors, given their covariance."""
        if self.spreads is not None:
            return np.asarray(errors * self.spreads.T)
        return errors if self.whitening is None else self.whitening.colour(errors.T).T


def _evaluated(design: Design, coef: Array, tables: int) -> tuple[Array, Array, Any]:
    """The columns, and each table's linear predictor and offset."""
    if design.count < design.counts.given:
        raise DataError(f"The design has incomplete rows: {design.counts.left_out()}. Remove them.")
    block = design.joined()
    mean = block.with_offset(block.x.times(design.schema.basis.to_working(coef)))
    offset = 0.0 if block.offset is None else by_replication(block.offset.reshape(tables, -1))
    return block.x.dense(), by_replication(mean.reshape(tables, -1)), offset


def drawn_stages(pilot: Design, tables: list[Table], coef: Array, errors: Errors) -> list[Stage]:
    """One stage for all tables where they can be evaluated together, and else one for each."""

    def design_of(table: Table) -> Design:
        plan, sample = make_plan(pilot.plan.formula, table, "none")
        try:
            return survey_design(*make_reader(plan, table, sample), pilot.schema.levels)
        except DataError as error:
            raise DataError(
                "A drawn design has a factor level that the first ones lacked, or values that cannot be fitted. "
                f"Make every level likely to occur, and every value finite. In detail: {error}"
            ) from error

    needs_own_rows = pilot.plan.transforms or errors.structure is not None
    if len(tables) > 1 and not needs_own_rows and len({table.size for table in tables}) == 1:
        names = pilot.schema.reader.columns_used(tables[0].names) or list(tables[0].names)
        stage = Stage.stacked(design_of(end_to_end(tables, names)), tables, coef, errors)
        if np.isfinite(stage.ordinary.root).all():
            return [stage]
    return [Stage.single(design_of(table), table, coef, errors) for table in tables]


def as_table(data: Any) -> Table:
    source = open_source(data)
    return source.load(source.names)


def end_to_end(tables: list[Table], names: list[str]) -> Table:
    columns = {name: join_columns([table.column(name) for table in tables]) for name in names}
    return Table.of(columns, sum(table.size for table in tables))
