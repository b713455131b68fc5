"""What a simulation estimates and tests, and the true value of each."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.design.design import Design
from betahat.errors import BetahatError, FormulaError
from betahat.inference.covariance import Covariance
from betahat.inference.estimates import Estimates, Space
from betahat.inference.hypothesis import read_hypothesis, require_estimable, sort_equations
from betahat.inference.statements import Statements, read_statements
from betahat.linalg.least_squares import length

_SAME_MEAN = 1e-9
"""Two models give the same mean where they differ by a smaller share of it."""


def geometry(design: Design, coef: Array) -> Estimates:
    """The design's estimates if they came out as `coef`, which tell what it can estimate and how well."""
    schema = design.schema
    return Estimates.of(
        schema.names, schema.basis, design.factorise(), schema.basis.to_working(coef), Covariance(1, 1), coef
    )


def linear_predictor(design: Design, coef: Array) -> Array:
    """Xβ plus any offset."""
    working = design.schema.basis.to_working(coef)
    return design.collect(lambda block: block.with_offset(block.x.times(working)))


def true_coefficients(true: Design, coef: Array, fitted: Design) -> Array:
    """What the fitted model's coefficients should be.

    Each is the true coefficient of the same name, or 0. But where the fitted model holds the true mean in another
    parametrisation, they are those that give this mean.
    """
    named = dict(zip(true.schema.names, coef.tolist(), strict=True))
    by_name, mean = np.array([named.get(name, 0.0) for name in fitted.schema.names]), linear_predictor(true, coef)
    gap = mean - linear_predictor(fitted, by_name)
    if length(gap) <= _SAME_MEAN * length(mean):
        return by_name
    gap = mean - linear_predictor(fitted, 0 * by_name)
    projected = fitted.schema.basis.to_user(fitted.factorise().solve(fitted.cross(gap)))
    return projected if length(mean - linear_predictor(fitted, projected)) <= _SAME_MEAN * length(mean) else by_name


@dataclass(frozen=True)
class Targets:
    """The rows of a simulation's table: the fitted model's coefficients, any functions, its variances, and `F`."""

    coefficients: tuple[str, ...]
    coef: Array
    """Their true values."""
    functions: Statements | None
    hypothesis: Any
    """As the user gave it."""
    equations: Array | None
    """The hypothesis as independent rows, each followed by its right-hand side."""
    variances: Mapping[str, float]

    @staticmethod
    def of(fitted: Design, coef: Array, functions: Any, hypothesis: Any, variances: Mapping[str, float]) -> Targets:
        """Raises where the `fitted` design cannot estimate a function or test the hypothesis."""
        names, read, equations = fitted.schema.names, None, None
        if functions is not None:
            read = _linear(read_statements(functions, names, coef), "functions")
            require_estimable(geometry(fitted, coef), read)
        if hypothesis is not None:
            tested, estimates = _linear(read_statements(hypothesis, names, coef), "hypothesis"), geometry(fitted, coef)
            read_hypothesis(estimates, tested)
            equations = sort_equations(
                Space.determined(coef, estimates.user.root), tested.matrix, tested.sides
            ).estimable
        targets = Targets(names, coef, read, hypothesis, equations, variances)
        if twice := [
            name for name in [*targets.labels, *["F"] * (equations is not None)] if targets.names.count(name) > 1
        ]:
            raise BetahatError(
                f'Two rows of the table would be named {twice[0]!r}. Label the functions, as in {{"gap": "a - b"}}, '
                "or rename the column."
            )
        return targets

    @cached_property
    def labels(self) -> list[str]:
        """Of the functions. The rows of a matrix are numbered."""
        given = [] if self.functions is None else self.functions.labels
        return [label if isinstance(label, str) else f"function {label}" for label in given]

    @cached_property
    def names(self) -> list[str]:
        """Of all rows, in the table's order."""
        return [*self.coefficients, *self.labels, *self.variances, *["F"] * (self.equations is not None)]

    @cached_property
    def constants(self) -> Array:
        """For the coefficients and functions: what is added to the linear part, and the value tested against."""
        zeros, functions = np.zeros((2, len(self.coef))), self.functions
        return zeros if functions is None else np.hstack([zeros, [functions.constants, functions.targets]])

    @cached_property
    def truth(self) -> Array:
        """NaN for `F`, which estimates nothing."""
        linear = self.coef if self.functions is None else np.append(self.coef, self.functions.matrix @ self.coef)
        rest = [*self.variances.values(), *[math.nan] * (self.equations is not None)]
        return np.append(linear + self.constants[0], rest)


def _linear(statements: Statements, option: str) -> Statements:
    if not statements.linear:
        raise FormulaError(
            f"{option}= takes linear functions of the coefficients. For others, give an estimator that returns them."
        )
    return statements.only_equalities(f"{option}=")
