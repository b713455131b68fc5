"""Least squares under equalities, side conditions and inequalities, worked out on the unrestricted estimates."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from betahat.arrays import Array, row_norms
from betahat.errors import BetahatError, FormulaError, NotEstimableError
from betahat.inference.estimates import ESTIMABILITY_TOLERANCE, Estimates, Space, aliased_at_zero
from betahat.inference.functions import LinearFunctions
from betahat.inference.hypothesis import Hypothesis, Sorted, estimable_hypothesis, sort_equations
from betahat.inference.statements import Statements, read_statements
from betahat.linalg.bordered import to_dense
from betahat.linalg.nonnegative import nonnegative_least_squares
from betahat.linalg.triangular import orthonormal_basis

_ROUNDING = 1e-12
"""A coefficient whose standard error has shrunk by this factor is fixed by the restrictions."""
_VIOLATED = 1e-14
"""An inequality that fails by less than this share of its terms holds but for rounding."""
_INFEASIBLE = 1e-9
"""One that still fails by this share after the solve cannot hold; so small a multiplier plays no part in that."""


@dataclass(frozen=True)
class Restriction:
    """What linear restrictions did to a least-squares fit."""

    labels: tuple[str, ...]
    active: tuple[str, ...]
    """The inequalities that bind."""
    step: Array
    """From the unrestricted fitted values to the restricted ones, in orthonormal coordinates."""
    free: Array
    """The orthonormal directions that the equalities leave free."""
    equations: Array
    """The equalities, each as a row followed by its right-hand side."""
    has_bounds: bool


def restrict(estimates: Estimates, restrictions: Any) -> tuple[Estimates, Restriction]:
    """The least-squares estimates under linear equalities and inequalities, and a record of what those did.

    Estimable equalities project the fit. Equalities that are not estimable are side conditions, which only choose among
    its solutions. Inequalities are imposed last.
    """
    statements = read_statements(restrictions, estimates.names, estimates.user.coef)
    if not statements.linear:
        raise FormulaError("Restrictions must be linear in the coefficients. Multiply out ratios, or use nls().")
    equalities = statements.take([i for i, sign in enumerate(statements.relations) if sign == "="])
    bounds = statements.take([i for i, sign in enumerate(statements.relations) if sign != "="])
    equations = sort_equations(estimates.user, equalities.matrix, equalities.sides, equalities)
    hypothesis = estimable_hypothesis(estimates, equations.estimable)
    free, step = orthonormal_basis(hypothesis.directions)[1], -hypothesis.step
    estimates = _moved(estimates, step, free)
    if equations.identified:
        estimates = _identified(estimates, equations)
    active: list[int] = []
    held = [equations.estimable, equations.identifying]
    if bounds.labels:
        active, further = _binding(estimates, bounds, equalities)
        estimates, step = _moved(estimates, further, None), step + free @ further
        held.append(np.column_stack([bounds.matrix[active], bounds.sides[active]]))
    estimates = _snapped(estimates, np.concatenate(held))
    labels = tuple(label if isinstance(label, str) else f"row {label} of the matrix" for label in statements.labels)
    given = np.column_stack([equalities.matrix, equalities.sides])
    active_labels = tuple(bounds.labels[i] for i in active)
    return estimates, Restriction(labels, active_labels, step, free, given, bool(bounds.labels))


def _moved(estimates: Estimates, step: Array, free: Array | None) -> Estimates:
    def moved(space: Space) -> Space:
        coef = space.coef + space.root @ step
        if free is None or free.shape[0] == free.shape[1]:
            return replace(space, coef=coef)
        return _with_root(replace(space, coef=coef), space.root @ free, space.spreads)

    return replace(estimates, working=moved(estimates.working), user=moved(estimates.user))


def _with_root(space: Space, root: Array, sizes: Array) -> Space:
    """The space with a root worked out from terms of the given sizes: a row far smaller than them is 0."""
    fixed_below = _ROUNDING * sizes if space.fixed_below is None else np.maximum(space.fixed_below, _ROUNDING * sizes)
    return replace(space, root=np.where((row_norms(root) <= fixed_below)[:, None], 0, root), fixed_below=fixed_below)


def _identified(estimates: Estimates, equations: Sorted) -> Estimates:
    """Move along the null space until the side conditions hold."""
    assert estimates.basis is not None
    user, working, basis = estimates.user, estimates.working, estimates.basis
    matrix, sides = equations.identifying[:, :-1], equations.identifying[:, -1]
    user_null, user_slack = to_dense(user.null), to_dense(user.slack)
    along = user_null[:, equations.identified]
    misses, loadings = matrix @ user.coef - sides, matrix @ user.root
    left = np.delete(user_null - along @ equations.defects, equations.identified, axis=1)
    noise = np.delete(
        user_slack + user_slack[:, equations.identified] @ np.abs(equations.defects), equations.identified, axis=1
    )
    sizes = row_norms(user.root) + np.abs(along) @ row_norms(loadings)
    new_user = aliased_at_zero(
        user.coef - along @ misses, to_dense(user.root) - along @ loadings, left, noise, user.fixed_below
    )
    along, null = basis.to_working(along), basis.to_working(to_dense(new_user.null))
    slack = ESTIMABILITY_TOLERANCE * np.abs(null) + to_dense(working.slack).min(axis=1, keepdims=True)
    new_working = Space(working.coef - along @ misses, working.root, null, slack, working.fixed_below)
    return replace(
        estimates,
        user=_with_root(new_user, to_dense(new_user.root), sizes),
        working=_with_root(new_working, to_dense(working.root) - along @ loadings, row_norms(working.root)),
    )


def _binding(estimates: Estimates, bounds: Statements, equalities: Statements) -> tuple[list[int], Array]:
    """The shortest step into the feasible set: least-distance programming (Lawson and Hanson, 1974)."""
    signs = np.where(np.array(bounds.relations) == ">=", 1.0, -1.0)
    matrix, sides = bounds.matrix * signs[:, None], bounds.sides * signs
    functions = LinearFunctions(matrix, estimates.user, estimates.covariance, -sides)
    if not functions.estimable.all():
        raise NotEstimableError(
            f"The data cannot determine the left side of {bounds.named(np.flatnonzero(~functions.estimable))}, so "
            "it cannot be bounded. Remove the aliased columns, or add equalities that identify the coefficients."
        )
    sizes = np.abs(matrix) @ np.abs(estimates.user.coef) + np.abs(sides)
    loadings, shortfalls = functions.loadings, -functions.values
    violated = shortfalls > _VIOLATED * sizes
    if not violated.any():
        return [], np.zeros(loadings.shape[1])
    norms = row_norms(loadings)
    if (stuck := violated & (norms == 0)).any():
        raise _contradiction(bounds, np.flatnonzero(stuck), equalities)
    movable = np.flatnonzero(norms > 0)
    unit, distances = loadings[movable] / norms[movable, None], shortfalls[movable] / norms[movable]
    goal = np.append(np.zeros(unit.shape[1]), 1)
    multipliers = nonnegative_least_squares(np.vstack([unit.T, distances / distances.max()]), goal)
    active = movable[multipliers > 0]
    # The active set is then solved as equalities, which is exact and shows whether it was feasible.
    solved = Hypothesis.of(loadings[active], shortfalls[active], sizes[active])
    step = solved.step
    if not solved.consistent or (shortfalls - loadings @ step > _INFEASIBLE * (sizes + norms * solved.length)).any():
        raise _contradiction(bounds, movable[multipliers > _INFEASIBLE * multipliers.max()], equalities)
    return active.tolist(), step


def _contradiction(bounds: Statements, rows: Array, equalities: Statements) -> BetahatError:
    together = f", given {equalities.named()}" if equalities.labels else ""
    return BetahatError(f"These restrictions cannot all hold: {bounds.named(rows)}{together}. Correct or remove one.")


def _snapped(estimates: Estimates, equations: Array) -> Estimates:
    """A coefficient that is held at a value gets exactly that value."""
    single = equations[(equations[:, :-1] != 0).sum(axis=1) == 1]
    if not len(single):
        return estimates
    coef = estimates.user.coef.copy()
    for row in single:
        column = int(np.flatnonzero(row)[0])
        coef[column] = row[-1] / row[column] + 0.0
    return replace(estimates, user=replace(estimates.user, coef=coef))
