"""Predictions and their intervals, for the rows that were fitted or for new ones."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Chunk, as_numbers
from betahat.data.convert import is_instance
from betahat.data.iso_dates import days_of_text
from betahat.data.matrix import matrix_table
from betahat.data.opening import open_source
from betahat.data.source import Source
from betahat.data.table import Table
from betahat.design.schema import Schema
from betahat.errors import DataError, listing, suggestion
from betahat.formula.names import CONSTANTS
from betahat.inference.covariance import Covariance, StructuredDfRule
from betahat.inference.distributions import t_critical
from betahat.inference.estimates import Estimates
from betahat.inference.functions import refined_columns
from betahat.inference.sandwich.quartic import Quartic
from betahat.inference.scales import Scale
from betahat.linalg.matrices import QuadraticForm
from betahat.linalg.rotation import Rotation
from betahat.linalg.rows import Block, as_array

COLUMNS = ("estimate", "se", "lower", "upper")


@dataclass(frozen=True)
class NewError:
    """The standard deviation of a new row's own error, and the columns needed to tell it."""

    of_block: Callable[[Block], Any]
    columns: Sequence[str] = ()
    dfs: Callable[[Block], Any] | None = None
    """The degrees of freedom of its square, where those are not the residuals'."""


def weighted_error(
    sigma: float, own: str | None, source: Source | None, weights: Any
) -> tuple[NewError, Source | None]:
    """The spread σ / √w of a new row's error, and `source` with the new rows' `weights`. `own` names the fit's."""
    if weights is None and own is not None and (source is None or own in source.names):
        weights = own
    elif weights is None and own is not None:
        column = "" if own.startswith("<") else f"add the column {own!r} to them, or "
        raise DataError(
            f"A prediction interval after a weighted fit needs the new rows' weights: {column}give weights=."
        )
    if weights is None or (np.ndim(weights) == 0 and not isinstance(weights, str)):
        with np.errstate(divide="ignore"):
            spread = sigma / np.sqrt(_positive(np.array([1.0 if weights is None else weights]), "weights"))
        return NewError(lambda block: spread), source
    if source is not None:
        source, weights = source.with_option("weights", weights)
    elif not isinstance(weights, str):
        raise DataError("An array of weights belongs to new rows. Give these rows as `new`.")

    def spreads(block: Block) -> Array:
        return np.asarray(sigma / np.sqrt(_positive(as_numbers(block.extra[weights], weights), weights)))

    return NewError(spreads, [weights]), source


def _positive(weights: Array, name: str) -> Array:
    if (weights < 0).any() or np.isinf(weights).any():
        raise DataError(f"{name.strip('<>')!r} holds a negative or infinite weight. Weights are inverse variances.")
    return weights


@dataclass
class Predictor:
    """Gives the estimate, or with `level` all of `COLUMNS`, as rows of an array."""

    schema: Schema
    estimates: Estimates
    level: float | None = None
    error: NewError | None = None
    scale: Scale | None = None

    def prepared(self, count: float) -> Predictor:
        """This predictor for `count` rows, whose degrees of freedom may need a pass over the fit's rows first."""
        if self.level is None:
            return self
        return replace(self, estimates=self.estimates.with_covariance(self.estimates.covariance.for_rows(count)))

    @cached_property
    def _form(self) -> QuadraticForm:
        return QuadraticForm(self.estimates.working.root)

    @cached_property
    def _rotation(self) -> Rotation | None:
        rule = self.estimates.covariance.df_rule
        return Rotation.by(self.estimates.working.root) if rule is None or isinstance(rule, StructuredDfRule) else None

    @property
    def _is_refined(self) -> bool:
        """Whether the limits of a mean come from a pivot or allow for a search."""
        covariance = self.estimates.covariance
        return not self.error and (covariance.selection is not None or covariance.pivot is not None)

    @property
    def _needs_loadings(self) -> bool:
        """Whether a standard error takes more than a row's length in orthonormal coordinates."""
        if self.level is None:
            return False
        is_plain = self.estimates.covariance.is_classical and self.estimates.working.fixed_below is None
        return self._is_refined or not is_plain

    @property
    def extra(self) -> Sequence[str]:
        """The columns that a block has to carry besides the design's."""
        return self.error.columns if self.error else ()

    @property
    def needs_dense(self) -> bool:
        """Whether blocks should hold dummy columns, since the standard errors need them anyway."""
        return self._needs_loadings and self._rotation is None

    def of_block(self, block: Block) -> Array:
        """The predictions of a block's rows, as 1 x n, or with intervals as 4 x n."""
        space = self.estimates.working
        estimate = block.with_offset(block.x.times(space.coef))
        if space.null.shape[1]:
            estimate[~space.determines(block.x)] = np.nan
        if self.level is None:
            return (self.scale.inverse(estimate) if self.scale else estimate)[None]
        covariance = self.estimates.covariance
        df: Any = covariance.df
        if self._needs_loadings:
            loadings = self._rotation.of(block.x).loadings() if self._rotation else space.loadings(block.x.dense().T)
            se, df = covariance.se(loadings), covariance.dfs(loadings)
        else:
            se = covariance.scale * np.sqrt(np.maximum(block.x.quadratic(self._form), 0))
        if self.error:
            own, se = se, np.hypot(se, self.error.of_block(block))
            if self.error.dfs:
                # The two variances are estimated from the same rows, so their errors are taken to add up.
                share = np.square(own / se)
                df = (share / np.sqrt(df) + (1 - share) / np.sqrt(self.error.dfs(block))) ** -2
            elif _pools_df(covariance):
                # The new row's own error is estimated from all residuals, however few rows carry its mean.
                share = np.square(own / se)
                df = np.minimum(1 / (share**2 / df + (1 - share) ** 2 / covariance.df), covariance.df)
        se = np.where(np.isfinite(estimate), se, np.nan)
        margin = se * t_critical((1 - self.level) / 2, df)
        columns = dict(zip(COLUMNS, (estimate, se, estimate - margin, estimate + margin), strict=True))
        if self._is_refined:
            with np.errstate(divide="ignore", invalid="ignore"):
                tested = columns | {"statistic": estimate / se, "p_value": se, "df": np.full(len(se), df)}
            tested["estimable"] = np.isfinite(estimate)
            found = refined_columns(tested, lambda: loadings, covariance, 0.0, self.level, "two-sided", None)
            columns = {name: found[name] for name in COLUMNS}
        return np.array(list((self.scale.applied(columns) if self.scale else columns).values()))

    def columns_read(self, source: Source) -> list[str]:
        """The columns that the new rows need. One that `source` lacks is an error."""
        names = [*self.schema.for_new_rows.reader.columns_used(source.names), *self.extra]
        for name in names:
            if not source.holds(name):
                raise DataError(
                    f"The new rows have no column {name!r}, which the fit needs. {suggestion(name, source.names)}"
                )
        pairs = zip(self.schema.plan.factors, self.schema.levels, strict=False)
        # The levels of i(date) are spelt as text, but its column holds dates.
        factors = [(f, own) for f, own in pairs if not (f.is_indicator and days_of_text(own[0]) is not None)]
        text = {f.values.value: own for f, own in factors if f.values.kind == "name" and isinstance(own[0], str)}
        source.expect(self.schema.plan.predictor_names, text)
        return list(dict.fromkeys(names))

    def of_chunk(self, chunk: Chunk) -> Array:
        """A column for each row of the chunk: NaN where the row is incomplete."""
        schema = self.schema.for_new_rows
        with np.errstate(all="ignore"):
            frame = schema.reader.read(chunk, self.extra)
            found = self.of_block(schema.block(frame, not self.needs_dense and schema.prefers_codes(chunk.size), chunk))
        if found.shape[1] == chunk.size:
            return found
        every = np.full((len(found), chunk.size), np.nan)
        every[:, as_array(frame.positions) - chunk.start] = found
        return every

    @property
    def chunk_rows(self) -> int:
        """How many rows to predict at a time."""
        return self.schema.block_rows(not self.needs_dense and self.schema.prefers_codes(1 << 30))

    def of_source(self, source: Source) -> Array:
        """The predictions of all rows of `source`, in their order."""
        return np.hstack(
            source.reduce(self.columns_read(source), lambda chunk: [self.of_chunk(chunk)], rows=self.chunk_rows)
        )


def _pools_df(covariance: Covariance) -> bool:
    """Whether a prediction interval pools the df of its two parts. A CR2 fit from an older file keeps its mean's."""
    rule = covariance.df_rule
    return covariance.is_sandwich and rule is not None and (not isinstance(rule, Quartic) or rule.is_ordered)


def new_rows(new: Any, needed: Sequence[str], plain: bool, fitted: Sequence[str] = ()) -> Source:
    """New rows as a source. Single values are repeated.

    An array holds the `needed` columns of a model whose terms are `plain`, or all of the `fitted` table's but
    the last, the response, where those are a matrix's x1, x2 and so on.
    """
    names = [name for name in needed if name not in CONSTANTS]
    if is_instance(new, "pandas", "Series") and set(names) <= set(new.index):
        new = new.to_dict()
    if isinstance(new, (list, tuple)) and new and all(isinstance(row, Mapping) for row in new):
        new = {name: [row.get(name) for row in new] for name in dict.fromkeys(key for row in new for key in row)}
    if isinstance(new, Mapping):
        size = max((len(values) for values in new.values() if np.ndim(values)), default=1)
        new = {name: values if np.ndim(values) else [values] * size for name, values in new.items()}
    is_array = isinstance(new, np.ndarray) and not new.dtype.names
    is_list = isinstance(new, (list, tuple)) and not any(
        isinstance(item, str) or hasattr(item, "__fspath__") for item in new
    )
    if not (is_array or is_list or is_instance(new, "pandas", "Series")):
        return open_source(new, names)
    table = matrix_table([list(new)] if np.ndim(new) == 1 and len(needed) > 1 else new, "x")
    if {*needed} < {*table.names} and list(table.names) == list(fitted)[:-1]:
        return table
    if not plain or len(table.names) != len(needed):
        raise DataError(
            f"Give the new rows as a table with the columns {listing(needed)}; this array has {len(table.names)}."
        )
    return Table.of(dict(zip(needed, map(table.column, table.names), strict=True)), table.size, table.index)
