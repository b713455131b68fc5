"""The linear functions behind `means` and `slopes`, from the names and values that the user gives."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Categories, Chunk, Column, as_numbers, level_label
from betahat.data.convert import to_column
from betahat.design.reader import factor_column
from betahat.design.schema import Schema
from betahat.errors import BetahatError, DataError, check_choice, suggestion
from betahat.formula.evaluate import CONSTANTS
from betahat.inference.estimates import Estimates
from betahat.inference.functions import LinearFunctions
from betahat.inference.grid import Averaging, Margins, covariate_names

MAX_GRID_VALUES = 2**27


def as_names(given: str | Sequence[str] | None) -> tuple[str, ...]:
    return () if given is None else (given,) if isinstance(given, str) else tuple(given)


class ReferenceGrid:
    """A row for each combination of the `shown` variables, the last varying fastest, averaged over the others."""

    def __init__(
        self, schema: Schema, margins: Margins, shown: Sequence[str], at: Mapping[str, Any] | None, weights: str
    ) -> None:
        check_choice("weights", weights, ("equal", "proportional"))
        self.schema, self.margins = schema, margins
        plan = schema.plan
        self.factors: dict[str, list[int]] = {}
        for place, spec in enumerate(plan.factors):
            for name in {spec.label, spec.values.label}:
                self.factors.setdefault(name, []).append(place)
        self.covariates = [
            name for name in covariate_names(plan) if name in margins.covariates or name not in CONSTANTS
        ]
        given = {name: [values] if np.ndim(values) == 0 else list(values) for name, values in (at or {}).items()}
        for name in (*shown, *given):
            if name not in self.factors and name not in self.covariates:
                known = [*self.factors, *self.covariates]
                raise BetahatError(f"The model has no factor or covariate {name!r}. {suggestion(str(name), known)}")
        if len(set(shown)) < len(shown) or not all(given.values()):
            raise BetahatError("Name each variable once, and give at least one value for each entry of at=.")
        codes = {name: self._codes(name, given.get(name)) for name in (*shown, *given) if name in self.factors}
        self.values = {name: self._values(name, given, codes) for name in dict.fromkeys([*self.covariates, *shown])}
        shape = [len(self.values[name]) for name in shown]
        if math.prod(shape) * schema.layout.width > MAX_GRID_VALUES:
            raise BetahatError(f"{math.prod(shape):,} means are too many for this model. Choose levels with at=.")
        choices = dict(zip(shown, np.indices(shape).reshape(len(shape), math.prod(shape)), strict=True))
        focus = {place: codes[name][choices[name]] for name in shown for place in self.factors.get(name, ())}
        allowed = {
            place: np.isin(np.arange(schema.layout.sizes[place]), codes[name])
            for name in codes
            for place in self.factors[name]
        }
        self.averaging = Averaging(schema.layout, margins, list(focus), weights == "proportional", allowed)
        cells = np.zeros(math.prod(shape), np.intp)
        for place, chosen in focus.items():
            cells = cells * schema.layout.sizes[place] + chosen
        exists = self.averaging.exists()[cells]
        if not exists.any():
            raise BetahatError("No rows have these levels of the nested factors together. Check at=.")
        self._focus_cells = cells[exists]
        self._choices = {name: chosen[exists] for name, chosen in choices.items()}
        self.cells = [
            cell for cell, there in zip(product(*(self.values[n] for n in shown)), exists, strict=True) if there
        ]

    def _codes(self, name: str, levels: list[Any] | None) -> Array:
        labels = self.schema.labels[self.factors[name][0]]
        wanted = labels if levels is None else [level_label(level) for level in levels]
        places = {label: code for code, label in enumerate(labels)}
        for label in wanted:
            if label not in places:
                raise DataError(f"{name!r} has no level {label!r}. {suggestion(label, labels)}")
        return np.array([places[label] for label in wanted])

    def _values(self, name: str, given: dict[str, list[Any]], codes: dict[str, Array]) -> list[Any]:
        if name in codes:
            return [self.schema.levels[self.factors[name][0]][code] for code in codes[name]]
        if name in given:
            return given[name]
        if name not in self.margins.covariates:
            raise BetahatError(f"{name!r} is text inside a calculation, so it has no mean. Give its value in at=.")
        return [self.margins.covariates[name][0]]

    def _numeric_rows(self, moved: str | None = None, step: float = 0.0) -> Array:
        """The monomials, and last the offset, for each row: averaged over covariate values that are not shown."""
        hidden = [name for name in self.covariates if name not in self._choices]
        shape = [len(self._focus_cells), *(len(self.values[name]) for name in hidden)]
        several = [axis for axis, size in enumerate(shape) if size > 1 or not axis]
        size = math.prod(shape)
        indices = dict(
            zip(several, np.indices([shape[axis] for axis in several]).reshape(len(several), size), strict=True)
        )
        columns: dict[str, Column] = {}
        for name in self.covariates:
            if name in self._choices:
                chosen = self._choices[name][indices[0]]
            else:
                chosen = indices.get(1 + hidden.index(name), np.zeros(size, np.intp))
            columns[name] = to_column(self.values[name], name)[chosen]
        if moved is not None:
            columns[moved] = as_numbers(columns[moved], moved) + step
        for spec, levels in zip(self.schema.plan.factors, self.schema.levels, strict=False):
            columns[factor_column(spec)] = Categories(np.zeros(size, np.intp), levels)
        with np.errstate(all="ignore"):
            values, offset = self.schema.for_new_rows.reader.numbers(Chunk(columns, size))
        rows = np.vstack([values, np.zeros(size) if offset is None else offset])
        return np.asarray(rows.reshape(len(rows), shape[0], -1).mean(axis=2))

    def _functions(self, estimates: Estimates, numeric: Array) -> LinearFunctions:
        if not np.isfinite(numeric).all():
            raise DataError("The model's terms are undefined at these covariate values. Choose others with at=.")
        layout = self.schema.layout
        matrix = numeric[layout.column_rows].T.copy()
        for place, piece in enumerate(layout.plan.pieces):
            if piece.factors:
                matrix[:, layout.piece_columns[place]] *= self.averaging.columns(place)[self._focus_cells]
        return LinearFunctions(matrix, estimates.working, estimates.covariance, numeric[-1])

    def means(self, estimates: Estimates) -> LinearFunctions:
        return self._functions(estimates, self._numeric_rows())

    def slopes(self, estimates: Estimates, name: str) -> LinearFunctions:
        """By a fourth-order central difference of the design, which is exact for polynomials to degree 4."""
        if name not in self.margins.covariates:
            raise BetahatError(
                f"{name!r} is not a numeric variable of the model. {suggestion(name, self.margins.covariates)}"
            )
        mean, spread = self.margins.covariates[name]
        step = math.ldexp(1.0, math.frexp(max(spread, abs(mean) * 1e-11) or 1.0)[1] - 11)
        for _ in range(8):
            near, far = (self._numeric_rows(name, k * step) - self._numeric_rows(name, -k * step) for k in (1, 2))
            if (np.abs(far - 2 * near) <= 1e-4 * np.abs(near).max(axis=1, keepdims=True) + 1e-13).all():
                break
            step /= 16
        return self._functions(estimates, (8 * near - far) / (12 * step))
