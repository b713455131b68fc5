"""The linear functions behind `means` and `slopes`, from the names and values that the user gives."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import compress, product
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Categories, Chunk, level_label
from betahat.data.convert import to_column
from betahat.design.schema import Schema
from betahat.design.variables import evaluate_factor, factor_column
from betahat.errors import BetahatError, DataError, check_choice, listing, suggestion
from betahat.formula.evaluate import Evaluator
from betahat.formula.names import CONSTANTS, column_nodes
from betahat.inference.effects.changes import Differentiator, Monomials, slope_of
from betahat.inference.estimates import Estimates
from betahat.inference.functions import LinearFunctions
from betahat.inference.means.averaging import Averaging, Margins, covariate_names

MAX_GRID_VALUES = 2**27


def as_names(given: str | Sequence[str] | None) -> tuple[str, ...]:
    """One name, several or none, as a tuple."""
    if given is None:
        return ()
    return tuple(given) if np.ndim(given) else (str(given),)


def _chosen_values(at: Mapping[str, Any] | None) -> dict[str, list[Any]]:
    if at is not None and not hasattr(at, "items"):
        raise BetahatError('at= takes values by name, as in at={"x": [1, 2]}.')
    given = {} if at is None else {name: list(v) if np.ndim(v) else [v] for name, v in at.items()}
    for name, values in given.items():
        if not values:
            raise BetahatError(f"at= has no value for {name!r}. Give at least one.")
    return given


def _facts(averaged: Mapping[str, Any], held: Mapping[str, list[Any]], weights: str) -> list[str]:
    """`averaged` has the chosen levels of each factor, or None for all; `held` has the values of each covariate."""

    def words(values: Sequence[Any]) -> str:
        return listing(f"{value:.6g}" if isinstance(value, float) else value for value in values)

    factors = [name if levels is None else f"{name} ({words(levels)})" for name, levels in averaged.items()]
    factors += [f"{name} ({words(values)})" for name, values in held.items() if len(values) > 1]
    fixed = [f"{name} = {words(values)}" for name, values in held.items() if len(values) == 1]
    return [
        *([f"Averaged over {listing(factors)}, with {weights} weights"] if factors else []),
        *([f"At {listing(fixed)}"] if fixed else []),
    ]


class ReferenceGrid:
    """A cell for each combination of the `shown` variables, the last varying fastest, averaged over the others.

    Each cell has a run of rows: one for each combination of the covariate values in `at` that are not shown.
    This is the reference grid of Searle, Speed and Milliken (1980), with `at` and `weights` as in `fit.means`.
    """

    def __init__(
        self, schema: Schema, margins: Margins, shown: Sequence[str], at: Mapping[str, Any] | None, weights: str
    ) -> None:
        check_choice("weights", weights, ("equal", "proportional"))
        self.schema, self.margins = schema, margins
        self._factors: dict[str, list[int]] = {}
        for place, spec in enumerate(schema.plan.factors):
            for name in {spec.label, spec.values.label}:
                self._factors.setdefault(name, []).append(place)
        covariates = [n for n in covariate_names(schema.plan) if n in margins.covariates or n not in CONSTANTS]
        given = _chosen_values(at)
        self._check_names(shown, given, covariates)
        codes = {name: self._codes(name, given.get(name)) for name in (*shown, *given) if name in self._factors}
        values = {name: self._values(name, given, codes) for name in dict.fromkeys([*shown, *covariates])}
        choices = self._enumerate(values)
        self._size = math.prod(map(len, values.values()))
        self._run = math.prod(len(values[name]) for name in values if name not in shown)
        self._columns = {name: to_column(values[name], name)[chosen] for name, chosen in choices.items()}

        focus = {place: codes[name][choices[name]] for name in shown for place in self._factors.get(name, ())}
        sizes = schema.layout.sizes
        allowed = {
            place: np.isin(np.arange(sizes[place]), codes[name]) for name in codes for place in self._factors[name]
        }
        decisive = {name for name in values if name in shown or name not in self._factors}
        focus |= {place: found for place, found in self._comparisons(decisive).items() if place not in allowed}
        self._averaging = Averaging(schema.layout, margins, list(focus), weights == "proportional", allowed)
        self._focus_cells = np.zeros(self._size, np.intp)
        for place, chosen in focus.items():
            self._focus_cells = self._focus_cells * sizes[place] + chosen

        self._exists = np.asarray(self._averaging.exists()[self._focus_cells].reshape(-1, self._run).all(axis=1))
        if not self._exists.any():
            raise BetahatError("No rows have these levels of the nested factors together. Check at=.")
        self.cells = list(compress(product(*(values[name] for name in shown)), self._exists))
        averaged = {
            spec.values.label: given.get(spec.values.label) or given.get(spec.label)
            for place, spec in enumerate(schema.plan.factors)
            if place not in focus
        }
        held = {name: own for name, own in values.items() if name not in shown and name not in self._factors}
        self.facts = _facts(averaged, held, weights)
        """What is averaged over and what is held fixed, in words."""

    def _check_names(self, shown: Sequence[str], given: Mapping[str, Any], covariates: list[str]) -> None:
        known = [*self._factors, *covariates]
        for name in (*shown, *given):
            if name not in known:
                raise BetahatError(f"The model has no factor or covariate {name!r}. {suggestion(str(name), known)}")
        if len(set(shown)) < len(shown):
            raise BetahatError("A variable is named twice among the factors and by=. Name each once.")

    def _codes(self, name: str, levels: list[Any] | None) -> Array:
        labels = self.schema.labels[self._factors[name][0]]
        wanted = labels if levels is None else dict.fromkeys(map(level_label, levels))
        places = {label: code for code, label in enumerate(labels)}
        for label in wanted:
            if label not in places:
                raise DataError(f"{name!r} has no level {label!r}. {suggestion(label, labels)}")
        return np.array([places[label] for label in wanted])

    def _values(self, name: str, given: dict[str, list[Any]], codes: dict[str, Array]) -> list[Any]:
        if name in codes:
            return [self.schema.levels[self._factors[name][0]][code] for code in codes[name]]
        if name in given:
            return given[name]
        if name not in self.margins.covariates:
            raise BetahatError(f"{name!r} is text inside a calculation, so it has no mean. Give its value in at=.")
        return [self.margins.covariates[name]]

    def _enumerate(self, values: dict[str, list[Any]]) -> dict[str, Array]:
        """For each variable, which of its values each row has."""
        size = stride = math.prod(map(len, values.values()))
        if size * self.schema.layout.width > MAX_GRID_VALUES:
            raise BetahatError(f"{size:,} means are too many for this model. Choose levels with at=.")
        choices = {}
        for name, own in values.items():
            stride //= len(own)
            choices[name] = np.arange(size) // stride % len(own)
        return choices

    def _comparisons(self, decisive: set[str]) -> dict[int, Array]:
        """The codes of factors such as I(x > 3), which are not averaged over where the grid has a value for x."""
        schema, found = self.schema, {}
        for place, spec in enumerate(schema.plan.factors):
            compares = spec.values.kind != "name" and isinstance(schema.levels[place][0], bool)
            if compares and {node.value for node in column_nodes(spec.values)} <= decisive:
                with np.errstate(all="ignore"):
                    truth = evaluate_factor(spec, Evaluator(self._columns, schema.reader.state))
                found[place] = np.array([schema.levels[place].index(level) for level in truth.levels])[truth.codes]
        return found

    def _numeric_rows(self) -> Array:
        """The value of each monomial, and last that of the offset, in each row of the grid."""
        columns, size = dict(self._columns), self._size
        for spec, levels in zip(self.schema.plan.factors, self.schema.levels, strict=False):
            columns[factor_column(spec)] = Categories(np.zeros(size, np.intp), levels)
        with np.errstate(all="ignore"):
            values, offset = self.schema.for_new_rows.reader.numbers(Chunk(columns, size))
        return np.vstack([values, np.zeros(size) if offset is None else offset])

    def _by_cell(self, rows: Array) -> Array:
        means: Array = rows.reshape(len(self._exists), self._run, *rows.shape[1:]).mean(axis=1)
        return means if self._exists.all() else means[self._exists]

    def _functions(self, estimates: Estimates, numeric: Array) -> LinearFunctions:
        if not np.isfinite(numeric).all():
            raise DataError("The model's terms are undefined at these covariate values. Choose others with at=.")
        layout = self.schema.layout
        matrix = numeric[layout.column_rows].T.copy()
        for place, piece in enumerate(layout.plan.pieces):
            if piece.factors:
                matrix[:, layout.piece_columns[place]] *= self._averaging.columns(place)[self._focus_cells]
        return LinearFunctions(
            self._by_cell(matrix), estimates.working, estimates.covariance, self._by_cell(numeric[-1])
        )

    def means(self, estimates: Estimates) -> LinearFunctions:
        """The marginal mean of each cell, as a linear function of the coefficients."""
        return self._functions(estimates, self._numeric_rows())

    def slopes(self, estimates: Estimates, name: str) -> LinearFunctions:
        """The exact derivative of each cell's marginal mean by the covariate `name`."""
        if name not in self.margins.covariates:
            raise BetahatError(
                f"{name!r} is not a numeric variable of the model. {suggestion(name, self.margins.covariates)}"
            )
        schema = self.schema
        # Multiplying by 0 keeps the NaN of a term that is undefined here, although its derivative may not be.
        with np.errstate(all="ignore"):
            rows, found = (
                0 * self._numeric_rows(),
                Monomials(schema, Differentiator(self._columns, schema.reader.state, name)),
            )
            for row, monomial in zip(rows, schema.layout.structure.monomials, strict=False):
                row += found.slope(monomial)
            rows[-1] += slope_of(found.offset())
        return self._functions(estimates, rows)
