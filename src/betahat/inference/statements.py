"""Read functions, hypotheses and restrictions, written as text or as matrices, into rows of numbers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.data.convert import is_instance
from betahat.errors import FormulaError, known_name, listing, suggestion
from betahat.inference.relations import Relation, read_relations


@dataclass(frozen=True)
class Statements:
    """Row i says: `matrix[i] @ coef + constants[i]` stands in `relations[i]` to `targets[i]`."""

    labels: list[Any]
    matrix: Array
    constants: Array
    targets: Array
    relations: list[str]
    linear: bool = True
    """False where `matrix` is the gradient of some non-linear function at the estimates."""
    monotone: Mapping[int, Relation] = field(default_factory=dict)
    """The rows that are monotone functions of one linear function."""

    @property
    def sides(self) -> Array:
        """The right-hand sides, once the constants have been moved there."""
        return self.targets - self.constants

    def only_equalities(self, use: str) -> Statements:
        """These statements, or an error if any is an inequality. `use` names the method that was called."""
        for label, relation in zip(self.labels, self.relations, strict=True):
            if relation != "=":
                raise FormulaError(
                    f"{use} takes equalities, and {label!r} is not one. For a one-sided test, "
                    'use estimate("x = 0", alternative="greater"); to impose a bound, use restrict=.'
                )
        return self

    def untransformed(self, coef: Array) -> Statements:
        """With each monotone function replaced by its linear function, so that "exp(x) = 2" becomes "x = log(2)".

        Where the text gives no value, the linear function is set against 0.
        """
        if not self.monotone:
            return self
        matrix, constants, targets = self.matrix.copy(), self.constants.copy(), self.targets.copy()
        for row, relation in self.monotone.items():
            function = relation.monotone
            assert function is not None
            if np.isnan(constants[row]):
                continue
            matrix[row], constants[row] = 0, function.constant
            matrix[row, list(function.weights)] = list(function.weights.values())
            target = function.solve(relation.target, matrix[row] @ coef + constants[row]) if relation.stated else 0.0
            if target is None:
                raise FormulaError(
                    f"{relation.label!r} cannot hold, whatever the coefficients. Give a value inside the function's "
                    "range, or leave out the '='."
                )
            targets[row] = target
        return replace(self, matrix=matrix, constants=constants, targets=targets)

    def take(self, rows: Sequence[int]) -> Statements:
        """Some of the statements, by position."""
        chosen = list(rows)
        labels, relations = [self.labels[i] for i in chosen], [self.relations[i] for i in chosen]
        return Statements(
            labels, self.matrix[chosen], self.constants[chosen], self.targets[chosen], relations, self.linear
        )

    def named(self, rows: Any = None) -> str:
        """Some rows, or all, for a message."""
        labels = self.labels if rows is None else [self.labels[i] for i in rows]
        return listing(repr(label) if isinstance(label, str) else f"row {label}" for label in labels)


def read_statements(what: Any, names: tuple[str, ...], coef: Array) -> Statements:
    """`what` is text, a list of texts, a dict of labelled texts or rows, a matrix, or `(T, t0)`."""
    if isinstance(what, str):
        return _from_text(what, names, coef)
    if isinstance(what, (list, tuple)) and what and all(isinstance(part, str) for part in what):
        return _joined([_from_text(part, names, coef) for part in what])
    if isinstance(what, Mapping) and what and not all(np.isscalar(v) and not isinstance(v, str) for v in what.values()):
        joined = _joined([read_statements(part, names, coef) for part in what.values()])
        if len(joined.labels) != len(what):
            raise FormulaError("Each entry of the dict must hold exactly one function.")
        joined.labels[:] = list(what)
        return joined
    if isinstance(what, tuple) and len(what) == 2 and _is_equation(*what):
        return _from_matrix(what[0], what[1], names)
    return _from_matrix(what, 0.0, names)


def _is_equation(left: Any, right: Any) -> bool:
    """Whether a pair is `(T, t0)`, rather than two rows of a matrix or the two numbers of one row."""
    left, right = np.asarray(left, object), np.asarray(right, object)
    return bool(left.ndim == 2 or (left.ndim == 1 and left.size != right.size))


def _joined(parts: list[Statements]) -> Statements:
    starts = np.cumsum([0, *(len(part.labels) for part in parts)]).tolist()
    return Statements(
        [label for part in parts for label in part.labels],
        np.vstack([part.matrix for part in parts]),
        np.concatenate([part.constants for part in parts]),
        np.concatenate([part.targets for part in parts]),
        [relation for part in parts for relation in part.relations],
        all(part.linear for part in parts),
        {
            start + row: found
            for part, start in zip(parts, starts, strict=False)
            for row, found in part.monotone.items()
        },
    )


def by_name(values: Any, names: Sequence[str], what: str) -> Array:
    """Numbers for the coefficients: in their order, or by name with 0 for those left out."""
    if isinstance(values, Mapping) or (is_instance(values, "pandas", "Series", "DataFrame") and _has_names(values)):
        places = {name: j for j, name in enumerate(names)}
        columns = {name: finite_numbers(column, what) for name, column in values.items()}
        array = np.zeros((*next(iter(columns.values()), np.zeros(())).shape, len(names)))
        for name, column in columns.items():
            if (found := name if name in places else known_name(str(name), places)) is None:
                raise FormulaError(f"There is no coefficient {name!r}. {suggestion(str(name), names)}")
            array[..., places[found]] = column
    else:
        try:
            array = np.array(values, np.float64)
        except (TypeError, ValueError) as error:
            raise FormulaError(f"{what} must be numbers, one for each of: {listing(names)}.") from error
    if array.ndim not in (1, 2) or array.shape[-1] != len(names) or not np.isfinite(array).all():
        raise FormulaError(
            f"{what} must have a finite number for each of the {len(names)} coefficients ({listing(names)}), "
            f"aliased ones included; its shape is {array.shape}."
        )
    return array


def finite_numbers(values: Any, what: str) -> Array:
    """`values` as a float array, or an error that calls them `what`."""
    try:
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError):
        array = np.array(np.nan)
    if not np.isfinite(array).all():
        raise FormulaError(f"{what} must be finite numbers. Check it for text and missing values.")
    return array


def _has_names(values: Any) -> bool:
    return any(isinstance(name, str) for name in values.keys())  # noqa: SIM118 (a Series iterates over values)


def _from_matrix(rows: Any, targets: Any, names: tuple[str, ...]) -> Statements:
    matrix = np.atleast_2d(by_name(rows, names, "Each row of the matrix"))
    if not len(matrix):
        raise FormulaError("The matrix has no rows. Give it one for each function.")
    sides = np.ravel(finite_numbers(targets, "The right-hand side"))
    if len(sides) not in (1, len(matrix)):
        raise FormulaError(f"The right-hand side has {len(sides)} numbers for {len(matrix)} rows. Give one for each.")
    labels = list(rows.index) if is_instance(rows, "pandas", "DataFrame") else list(range(len(matrix)))
    return Statements(labels, matrix, np.zeros(len(matrix)), np.resize(sides, len(matrix)), ["="] * len(matrix))


def _from_text(text: str, names: tuple[str, ...], coef: Array) -> Statements:
    read = read_relations(text, names, coef)
    labels, functions, relations, targets, *_ = zip(*read, strict=True)
    matrix = np.zeros((len(functions), len(names)))
    for row, function in zip(matrix, functions, strict=True):
        row[list(function.slopes)] = list(function.slopes.values())
    # A function that is undefined at the estimates keeps the coefficients it involves, and gets the value NaN.
    undefined = ~np.isfinite(matrix)
    matrix[undefined] = 1
    constants = np.array([function.value for function in functions], np.float64)
    constants[undefined.any(axis=1) | np.isinf(constants)] = np.nan
    linear = all(function.linear for function in functions)
    monotone = {row: relation for row, relation in enumerate(read) if relation.monotone}
    return Statements(list(labels), matrix, constants, np.array(targets, np.float64), list(relations), linear, monotone)
