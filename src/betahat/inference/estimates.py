"""What a model hands to inference: its coefficients, how they vary, and what the data leave undetermined."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from betahat.arrays import EPS, Array, row_norms, unit_vectors, unrelated_weights
from betahat.design.basis import Basis
from betahat.inference.covariance import Covariance
from betahat.linalg.bordered import Operator, check_dense
from betahat.linalg.cholesky import Cholesky
from betahat.linalg.echelon import echelon
from betahat.linalg.matrices import Matrix
from betahat.linalg.panels import (
    last_entries,
    less_product,
    map_panel,
    panel_of,
    panel_places,
    single_rows,
    take_rows,
    with_singles,
)

ESTIMABILITY_TOLERANCE = 1e-8
"""A function may miss the row space by this share of its own terms, as one typed to eight digits does."""
_BLOCK_VALUES = 2**20


@dataclass(frozen=True)
class Space:
    """The coefficients in one basis, written as coef + root u + null v.

    The estimation error u has uncorrelated coordinates of equal variance under the model, and `Covariance` describes
    it. The data say nothing about v, so a function is estimable only if it is orthogonal to the columns of `null`.
    """

    coef: Array
    root: Operator
    null: Operator
    slack: Operator
    """How far each entry of `null` may be off."""
    fixed_below: Array | None = None
    """Under restrictions: for each coefficient, the loading that is only rounding."""

    @staticmethod
    def determined(coef: Array, root: Operator) -> Space:
        """The space of a design of full rank, which has no null vectors."""
        nothing = np.empty((len(coef), 0))
        return Space(coef, root, nothing, nothing)

    def with_empty(self, columns: Array, ends: Array | None = None) -> Space:
        """With a null vector for each of these eliminated columns, which no row has."""
        if not len(columns):
            return self
        ends = last_entries(self.null) if ends is None else ends
        slack = with_singles(panel_of(self.slack), ends, columns, ESTIMABILITY_TOLERANCE)
        return replace(self, null=with_singles(panel_of(self.null), ends, columns), slack=slack)

    @cached_property
    def spreads(self) -> Array:
        """The length of each coefficient's loadings."""
        return row_norms(self.root)

    @cached_property
    def general_solution(self) -> Array:
        """A solution of the normal equations near `coef` in which no aliased coefficient is exactly 0.

        The estimability of a non-linear function is judged by its gradient here. At `coef` itself, x² would look
        estimable, since its gradient vanishes where the aliased x is set to 0.
        """
        if not self.null.shape[1]:
            return self.coef
        sizes, pulls = np.where(self.coef != 0, np.abs(self.coef), np.inf), np.zeros(self.null.shape[1])
        pulls[panel_places(self.null)] = (np.abs(panel_of(self.null)) / sizes[:, None]).max(axis=0)
        steps = unrelated_weights(len(pulls)) / (4 * len(pulls) * np.where(pulls > 0, pulls, 1))
        return np.asarray(self.coef + self.null @ steps)

    def defects(self, functions: Array) -> tuple[Array, Array]:
        """The products of each function with the null vectors, and a bound on the rounding error of those."""
        return functions @ self.null, np.abs(functions) @ self.slack

    def determines(self, functions: Matrix) -> Array:
        """Which rows of `functions` are estimable."""
        estimable, sizes = np.ones(functions.size, bool), functions.absolute()
        step = max(1, _BLOCK_VALUES // max(functions.size, 1))
        if len(empty := single_rows(self.null)):
            estimable = sizes.times(1.0 * np.bincount(empty, minlength=len(self.coef))) == 0
        for first in range(0, panel_of(self.null).shape[1], step):
            null, slack = (panel_of(matrix)[:, first : first + step] for matrix in (self.null, self.slack))
            estimable &= (np.abs(functions.times(null)) <= sizes.times(slack)).all(axis=0)
        return estimable

    def loadings(self, functions: Array) -> Array:
        """The product of each function with `root`: 0 for one that restrictions fix."""
        loadings: Array = functions @ self.root
        if self.fixed_below is not None:
            loadings[row_norms(loadings) <= np.abs(functions) @ self.fixed_below] = 0
        return loadings


@dataclass(frozen=True)
class Estimates:
    """A fit's coefficients with their covariance, in two bases.

    `working` is in the centred and scaled basis that was fitted, and goes with rows of the design. `user` holds the
    coefficients by `names`. Both share the coordinates u, so a function has the same loadings in either.
    """

    names: tuple[str, ...]
    working: Space
    user: Space
    known_covariance: Covariance | Callable[[], Covariance]
    """A function where it is dear, to be called at first use."""
    basis: Basis | None = None

    @cached_property
    def covariance(self) -> Covariance:
        """The covariance that inference uses."""
        known = self.known_covariance
        return known if isinstance(known, Covariance) else known()

    @staticmethod
    def plain(names: Sequence[str], coef: Array, root: Operator, covariance: Covariance) -> Estimates:
        """Estimates of full rank that were fitted in the user's own basis."""
        space = Space.determined(coef, root)
        return Estimates(tuple(names), space, space, covariance)

    @staticmethod
    def of(
        names: tuple[str, ...],
        basis: Basis,
        factor: Cholesky,
        coef: Array,
        covariance: Covariance | Callable[[], Covariance],
        user_coef: Array | None = None,
    ) -> Estimates:
        """The estimates from working coefficients and the design's Cholesky factor.

        A model that has the user's coefficients more accurately than `basis.to_user(coef)` gives them as `user_coef`.
        """
        root, null = factor.root, panel_of(factor.null)
        user_coef = basis.to_user(coef) if user_coef is None else user_coef
        user_root = map_panel(basis.to_user, root)
        if not factor.null.shape[1]:
            return Estimates(
                names, Space(coef, root, null, null), Space(user_coef, user_root, null, null), covariance, basis
            )
        empty, dependent = single_rows(factor.null), factor.dependent
        slack = ESTIMABILITY_TOLERANCE * np.abs(null) + row_norms(root)[:, None] * factor.null_tolerance
        noise = row_norms(user_root)[:, None] * factor.null_error + 4 * EPS * basis.magnitudes(null)
        noise[dependent, np.arange(null.shape[1])] = 0
        user_null = basis.to_user(null)
        if len(empty):
            filled = np.bincount(empty, minlength=len(coef)) == 0
            user_coef, user_null = user_coef * filled, user_null * filled[:, None]
            user_root = map_panel(lambda panel: panel * filled[:, None], user_root)
        user = aliased_at_zero(user_coef, user_root, user_null, noise)
        working = Space(coef, root, null, slack).with_empty(empty, dependent)
        return Estimates(names, working, user.with_empty(empty), covariance, basis)

    def in_coordinates(self, change: Array) -> Estimates:
        """The same estimates with u = `change` u', so that a function's loadings are multiplied by `change`."""
        working, user = (replace(space, root=space.root @ change) for space in (self.working, self.user))
        return replace(self, working=working, user=user)

    def with_covariance(self, covariance: Covariance) -> Estimates:
        """The same estimates with another covariance. A search for the terms, or a bias, is still allowed for."""
        if isinstance(old := self.known_covariance, Covariance) and (old.selection or old.pivot):
            covariance = replace(covariance, selection=old.selection, pivot=covariance.pivot or old.pivot)
        return replace(self, known_covariance=covariance)

    @cached_property
    def aliased(self) -> Array:
        """The positions of the columns that depend on earlier ones."""
        return last_entries(self.user.null)

    @cached_property
    def estimable(self) -> Array:
        """Which coefficients are estimable on their own."""
        estimable = np.asarray(~panel_of(self.user.null).any(axis=1))
        estimable[single_rows(self.user.null)] = False
        return estimable

    def without_aliased(self, values: Array) -> Array:
        """A copy of `values`, which has an entry for each coefficient, with NaN for the aliased ones."""
        shown = values.copy()
        shown[..., self.aliased] = np.nan
        return shown

    def to_working(self, functions: Array) -> Array:
        """Functions of the user's coefficients as functions of the working ones."""
        return functions if self.basis is None else self.basis.functions_to_working(functions)

    def estimable_functions(self) -> tuple[Array, Array]:
        """The reduced row echelon basis of the estimable functions, and the column each row starts in."""
        check_dense(len(self.names))
        kept = np.delete(np.arange(len(self.names)), self.aliased)
        functions = unit_vectors(kept, len(self.names))
        functions[:, self.aliased] = 0.0 - take_rows(self.user.null, kept)
        return functions, kept


def aliased_at_zero(coef: Array, root: Operator, null: Array, noise: Array, fixed_below: Array | None = None) -> Space:
    """The space of the solution whose aliased coefficients are 0, as in R.

    The null vectors are reduced so that each ends with a 1 in its own aliased column. `noise` bounds their rounding
    errors.
    """
    real = np.abs(null) > noise
    aliased = last_entries(real)
    ends = null[aliased, np.arange(len(aliased))]
    in_order = (places := aliased.tolist()) == sorted(places)
    if in_order and ends.tolist().count(1) == np.count_nonzero(real[aliased]) == len(aliased):
        null = null * real + 0.0
    else:
        reduced = echelon(null.T[:, ::-1], noise.T[:, ::-1])
        null, noise = (rows[: len(reduced.pivots)][::-1, ::-1].T for rows in (reduced.rows, reduced.noise))
        aliased = len(coef) - 1 - np.array(reduced.pivots[::-1], np.intp)
    own = take_rows(root, aliased)
    moved = (own.any(axis=1) | (coef[aliased] != 0)).nonzero()[0]
    if len(moved):
        coef = coef - null[:, moved] @ coef[aliased[moved]]
        root = less_product(root, null[:, moved], own[moved])
    slack = np.where(null != 0, np.minimum(noise, np.abs(null) / 2) + ESTIMABILITY_TOLERANCE * np.abs(null), 0)
    return Space(coef, root, null, slack, fixed_below)
