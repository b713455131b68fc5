"""The bootstrap of least squares with absorbed effects, which every resample estimates anew."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from betahat.arrays import Array, row_norms
from betahat.design.absorbed import AbsorbedDesign, solver_of
from betahat.inference.estimates import Estimates
from betahat.inference.linear import LeastSquares
from betahat.linalg.absorb.within import column_products, factor_within, less_effects, within
from betahat.linalg.cholesky import Cholesky
from betahat.linalg.crosstab import CrossTabs
from betahat.linalg.matrices import DenseMatrix
from betahat.linalg.rows import Block, HeldRows
from betahat.resampling.linear import LinearResampler


class AbsorbedResampler(LinearResampler):
    """The transformed columns give the coefficients for any errors. Other weights need another transformation."""

    def __init__(self, solved: LeastSquares, estimates: Estimates, design: AbsorbedDesign) -> None:
        super().__init__(solved, estimates)
        self._design, self.absorbed, self._few_columns = design, design.absorbed.rank, False
        columns = design.level_columns()
        self._columns = columns if self.copies is None else [term.take(self.copies) for term in columns]
        self._on_effects = design.absorbed.projection(self._columns, self._block.weights)

    def without_effects(self, values: Array) -> Array:
        return np.asarray(values - self._weighted(self._on_effects(values / self._roots)))

    def effects_cross(self, codes: Array | None) -> bool:
        if codes is None:
            return True
        for term in self._columns:
            owners = np.zeros(term.size, codes.dtype)
            owners[term.codes] = codes
            if (owners[term.codes] != codes).any():
                return True
        return False

    def _weighted_problem(self, counts: Array) -> tuple[Block, Cholesky]:
        weights, columns, x = self._block.weighted(counts), self._columns, self._block.x.dense()
        solver = solver_of(CrossTabs.of(columns, weights), self._design.absorbed.terms)

        def again(effects: Array) -> tuple[Array, Array]:
            return column_products(columns, less_effects(columns, x, effects), weights)

        sizes = self._design.transform.sizes[:-1] + row_norms(x * self._roots)
        found = within(solver, column_products(columns, x, weights), again, sizes)
        block = replace(self._block, x=DenseMatrix(less_effects(columns, x, found.effects)), weights=weights)
        return block, factor_within(HeldRows([block]), found.gram, found.sizes)
