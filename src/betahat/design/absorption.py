"""What a design knows of its absorbed effects: their levels, their rank, and the equations that they solve."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from betahat.arrays import Array
from betahat.design.absorbed_terms import AbsorbedTerms
from betahat.errors import DataError
from betahat.linalg.absorb.basis import MOST_IN_BASIS, LevelBasis
from betahat.linalg.absorb.rank import (
    ConnectedSets,
    connected_sets,
    is_rank_numerical,
    null_vectors,
    rank,
)
from betahat.linalg.absorb.solver import LevelSolver
from betahat.linalg.absorb.within import TOLERANCE, level_sums, level_values
from betahat.linalg.crosstab import LevelColumns
from betahat.linalg.rows import Block

_FEW_LEVELS = 1000  # a speed threshold: up to this, a dense inverse serves many vectors at once


@dataclass(frozen=True)
class Absorption:
    """The absorbed part of a model, D, on the rows that are fitted."""

    terms: AbsorbedTerms
    rank: int
    """The number of independent effects: exact for two terms, and never too low for more."""
    absorbers: dict[int, str]
    """The columns of the design that the effects leave nothing of, each with the term that does so alone, or ""."""
    pairs: Sequence[ConnectedSets]
    """The connected sets of each pair of terms."""
    weighted: LevelSolver | None = None
    """Solves D'WD under the fit's weights. A saved fit has no solvers."""
    unweighted: LevelSolver | None = None
    """The same, or that of D'D where weights could blur the rank."""
    saved_null: Array | None = None

    @staticmethod
    def of(
        terms: AbsorbedTerms,
        weighted: LevelSolver,
        unweighted: Callable[[], LevelSolver] | None,
        absorbers: dict[int, str],
    ) -> Absorption:
        """`unweighted` makes the solver of D'D, and is None where the weights are all 1."""
        plain = unweighted() if unweighted and is_rank_numerical(weighted.equations) else weighted
        pairs = connected_sets(plain.equations)
        return Absorption(terms, rank(plain, pairs), absorbers, pairs, weighted, plain)

    @property
    def solver(self) -> LevelSolver:
        """The solver under the fit's weights."""
        if self.weighted is None:
            raise DataError(
                "This needs the tables of the absorbed levels, and a saved fit holds none. "
                "Fit the model again on the data."
            )
        return self.weighted

    @property
    def no_leverage(self) -> str:
        """Why leverages are out of reach, or ""."""
        equations = self.solver.equations
        if equations.size <= MOST_IN_BASIS:
            return ""
        return (
            f"is computed for up to {MOST_IN_BASIS:,} absorbed levels outside the largest term, "
            f"and this fit has {equations.size:,}"
        )

    def basis(self, what: str) -> LevelBasis:
        """An orthonormal basis of the effects' columns, for `what` needs their leverages."""
        if self.no_leverage:
            raise DataError(
                f"{what} needs each row's leverage, which {self.no_leverage}. Absorb fewer levels, or do without."
            )
        return self._basis

    def leverage(self, what: str) -> Callable[[Block], Array]:
        """What gives the rows of a block their leverage on the effects, before it is multiplied by their weights."""
        basis, terms = self.basis(what), self.terms
        return lambda block: basis.quadratic(terms.columns(block))

    def projection(self, columns: Sequence[LevelColumns], weights: Array | None) -> Callable[[Array], Array]:
        """What fits k x n values on the effects. It takes the `columns` of all rows, and the fit's own `weights`."""
        solver = self.solver
        if solver.equations.size <= _FEW_LEVELS:
            return self._basis.projection(columns, weights)

        def fitted(values: Array) -> Array:
            squares = np.vecdot(values, values if weights is None else values * weights)
            return level_values(columns, solver.solve(level_sums(columns, values, weights), TOLERANCE, squares).effects)

        return fitted

    @cached_property
    def _basis(self) -> LevelBasis:
        return LevelBasis.of(self.solver.equations)

    @cached_property
    def null(self) -> Array:
        """Changes of the effects that leave every fitted value as it is, beyond those that `pairs` describe."""
        return null_vectors(self.unweighted or self.solver) if self.saved_null is None else self.saved_null

    def describe(self) -> str:
        """One line for the summary."""
        pairs = zip(self.terms.labels, self.terms.levels, strict=True)
        line = ", ".join(f"{label} ({levels.size:,} level{'s' * (levels.size != 1)})" for label, levels in pairs)
        sets = self.pairs[0].count if len(self.pairs) == 1 else 1
        return f"Absorbed: {line}" + (f", in {sets:,} connected sets" if sets > 1 else "")
