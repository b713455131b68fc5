"""Joint hypotheses: sort their rows into testable, untestable, redundant and contradictory, and test them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from betahat.arrays import Array, row_norms
from betahat.errors import BetahatError, NotEstimableError, warn
from betahat.inference.covariance import Covariance
from betahat.inference.distributions import Test
from betahat.inference.estimates import Estimates, Space
from betahat.inference.functions import UNDEFINED_VARIANCE, LinearFunctions
from betahat.inference.statements import Statements
from betahat.linalg.echelon import TYPED_PRECISION, echelon
from betahat.linalg.triangular import qr, solve_upper_transposed

_DEPENDENT = 1e-9
"""A unit row that lies this close to the span of the others is redundant."""
_ROUNDING = 1e-15
"""The relative error of a function after the change to the working basis."""


@dataclass(frozen=True)
class Hypothesis:
    """A linear hypothesis in the orthonormal coordinates u of `Estimates`.

    The estimates lie at `distances` from the hypothesis along the columns of `directions`, so its sum of squares is the
    squared length of `distances`.
    """

    directions: Array
    """Orthonormal columns."""
    distances: Array
    consistent: bool = True
    """False where restrictions on the fit rule the hypothesis out."""

    @property
    def df(self) -> int:
        """The number of independent restrictions."""
        return len(self.distances)

    @property
    def step(self) -> Array:
        """The vector from the nearest point of the hypothesis to the estimates."""
        return np.asarray(self.directions @ self.distances)

    @property
    def length(self) -> float:
        """The root of the hypothesis's sum of squares."""
        return float(row_norms(self.distances[None])[0]) if self.consistent else math.nan

    @staticmethod
    def of(loadings: Array, deviations: Array, sizes: Array | None = None) -> Hypothesis:
        """The hypothesis that functions with these `loadings` lose their `deviations` from the null values.

        The rows have to be linearly independent, unless `sizes` gives the magnitude of the terms summed in each
        deviation. Redundant rows are then dropped, and contradictory ones make the result inconsistent.
        """
        if not loadings.size:
            consistent = sizes is None or bool((np.abs(deviations) <= _DEPENDENT * sizes).all())
            return Hypothesis(np.zeros((loadings.shape[1], 0)), np.zeros(0), consistent)
        norms = row_norms(loadings)
        norms[norms == 0] = 1
        unit, deviations = loadings / norms[:, None], deviations / norms
        if sizes is None:
            directions, triangle = qr(unit.T)
            return Hypothesis(directions, solve_upper_transposed(triangle, deviations))
        directions, triangle, order = qr(unit.T, pivoting=True)
        rank = int((np.abs(triangle.diagonal()) > _DEPENDENT).sum())
        distances = solve_upper_transposed(triangle[:rank, :rank], deviations[order[:rank]])
        left = np.abs(triangle[:rank].T @ distances - deviations[order])
        consistent = bool((left <= _DEPENDENT * ((sizes / norms)[order] + np.abs(distances).sum())).all())
        return Hypothesis(directions[:, :rank], distances, consistent)

    @staticmethod
    def of_functions(space: Space, matrix: Array, sides: Array) -> Hypothesis:
        """`matrix @ coef = sides`, for estimable and linearly independent rows."""
        sizes = None if space.fixed_below is None else np.abs(matrix) @ np.abs(space.coef) + np.abs(sides)
        return Hypothesis.of(space.loadings(matrix), matrix @ space.coef - sides, sizes)

    def beyond(self, weaker: Hypothesis) -> Hypothesis:
        """What this hypothesis adds to one that it implies: the part orthogonal to it."""
        if not weaker.df or not self.consistent:
            return self
        if isinstance(weaker, Remainder):
            return Remainder.of_step(self.step, self.df).beyond(weaker)
        overlap = self.directions.T @ weaker.directions
        rest = qr(overlap, "full")[0][:, weaker.df :]
        return Hypothesis(self.directions @ rest, rest.T @ self.distances)

    def test(self, covariance: Covariance, quiet: bool = False) -> Test:
        """The Wald test under `covariance`. Unless `quiet`, it warns where a sandwich gives no test."""
        statistic, df = covariance.wald(self.directions, self.distances)
        if covariance.is_sandwich and self.df and math.isnan(statistic) and not quiet:
            warn(UNDEFINED_VARIANCE)
        test = Test.wald(statistic if self.consistent else math.nan, self.df, df)
        if covariance.pivot is not None and math.isfinite(test.statistic):
            return covariance.pivot.test(self.directions, self.distances, covariance) or test
        if covariance.selection is None or not math.isfinite(test.statistic):
            return test
        from betahat.inference.truncated import conditional_p_value

        return replace(test, p_value=conditional_p_value(self.step, self.df, statistic, df, covariance))


@dataclass(frozen=True)
class Remainder(Hypothesis):
    """A hypothesis on a large factor, kept as its step and its df without the many directions.

    That is all that a test under the classical covariance needs.
    """

    count: int = 0

    @staticmethod
    def of_step(step: Array, count: int) -> Remainder:
        """The hypothesis of `count` restrictions that has this step."""
        size = row_norms(step[None]) * (count > 0)
        return Remainder((step / (size[0] or 1))[:, None], size, count=count)

    @property
    def df(self) -> int:
        """The number of independent restrictions."""
        return self.count

    def beyond(self, weaker: Hypothesis) -> Hypothesis:
        """What this hypothesis adds to one that it implies."""
        return Remainder.of_step(self.step - weaker.step, self.df - weaker.df)


@dataclass(frozen=True)
class Sorted:
    """Equations on the named coefficients in reduced form, each as a row followed by its right-hand side."""

    estimable: Array
    identifying: Array
    """The rest. Row i moves by 1 along null vector `identified[i]`, and by `defects[i]` along each."""
    identified: list[int]
    defects: Array


def sort_equations(space: Space, matrix: Array, sides: Array, statements: Statements | None = None) -> Sorted:
    """Split `matrix @ coef = sides` into estimable equations and side conditions, and drop redundant rows.

    Given the `statements` that the rows came from, contradictory rows are an error that names them.
    """
    defects, rounding = space.defects(matrix)
    nullity, width = defects.shape[1], matrix.shape[1]
    equations = np.column_stack([matrix, sides])
    noise = np.hstack([rounding, TYPED_PRECISION * np.abs(equations)])
    reduced = echelon(np.hstack([defects, equations]), noise, nullity + width)
    count = len(reduced.pivots)
    if statements is not None and reduced.rows[count:, -1].any():
        raise _contradiction(equations, statements)
    identified = [pivot for pivot in reduced.pivots if pivot < nullity]
    first = len(identified)
    return Sorted(
        reduced.rows[first:count, nullity:], reduced.rows[:first, nullity:], identified, reduced.rows[:first, :nullity]
    )


def _contradiction(equations: Array, statements: Statements) -> BetahatError:
    """Names the rows of which some combination reads 0 = 1."""
    width = equations.shape[1] - 1
    traced = echelon(np.hstack([equations, np.eye(len(equations))]), columns=width)
    rest = traced.rows[len(traced.pivots) :]
    culprits = np.flatnonzero(rest[np.abs(rest[:, width]).argmax(), width + 1 :]) if len(rest) else None
    if culprits is not None and len(culprits) == 1:
        return BetahatError(f"{statements.named(culprits)} cannot hold, whatever the coefficients. Correct it.")
    if not statements.linear:
        return BetahatError(
            f"These contradict each other, or say the same in another form: {statements.named(culprits)}. Remove one."
        )
    return BetahatError(f"These contradict each other: {statements.named(culprits)}. Correct or remove one.")


def estimable_hypothesis(estimates: Estimates, equations: Array) -> Hypothesis:
    """The hypothesis of the estimable `equations` from `sort_equations`.

    In the centred basis their rows can be nearly parallel, so they are reduced to echelon form once more there.
    """
    matrix, sides = estimates.to_working(equations[:, :-1]), equations[:, -1]
    if len(matrix) > 1 and not np.array_equal(matrix, equations[:, :-1]):
        working = np.column_stack([matrix, sides])
        reduced = echelon(working, _ROUNDING * np.abs(working), matrix.shape[1])
        matrix, sides = reduced.rows[: len(reduced.pivots), :-1], reduced.rows[: len(reduced.pivots), -1]
    return Hypothesis.of_functions(estimates.working, matrix, sides)


def require_estimable(estimates: Estimates, statements: Statements) -> LinearFunctions:
    """The functions in `statements`, or an error that names those which are not estimable or not defined."""
    functions = LinearFunctions(statements.matrix, estimates.user, estimates.covariance, statements.constants)
    if not functions.estimable.all():
        raise NotEstimableError(
            f"The data cannot determine {statements.named(np.flatnonzero(~functions.estimable))}. "
            "The summary says what is confounded, and estimable_functions() lists what can be estimated."
        )
    if np.isnan(statements.constants).any():
        undefined = statements.named(np.flatnonzero(np.isnan(statements.constants)))
        raise BetahatError(f"{undefined} is undefined at the estimates. Check for a division by zero or a logarithm.")
    return functions


def read_hypothesis(estimates: Estimates, statements: Statements, contradictions: bool = True) -> Hypothesis:
    """A user's hypothesis, every row of which has to be estimable."""
    require_estimable(estimates, statements)
    space = Space.determined(estimates.user.coef, estimates.user.root)
    equations = sort_equations(space, statements.matrix, statements.sides, statements if contradictions else None)
    hypothesis = estimable_hypothesis(estimates, equations.estimable)
    every = statements.named()
    if contradictions and not hypothesis.consistent:
        raise BetahatError(
            f"The hypothesis {every} contradicts the fit's restrictions. Test it on the unrestricted fit."
        )
    if not hypothesis.df:
        raise BetahatError(f"The hypothesis {every} holds by construction, so there is nothing to test.")
    return hypothesis
