"""A start near a large generalised linear model's maximum, from a sample: Newton's method then needs few passes."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from betahat.arrays import Array
from betahat.errors import ConvergenceError
from betahat.linalg.bordered import to_dense
from betahat.linalg.cholesky import Cholesky
from betahat.linalg.rows import Block, HeldRows, join
from betahat.linalg.triangular import solve_definite
from betahat.models.glm.likelihood import Likelihood, Maximum

_SAMPLE_ROWS = 24_000
_ROWS_PER_PARAMETER = 150
_LEAST_ROWS_PER_PARAMETER = 30
_LARGEST_SHARE = 1 / 6
_POOLED_VALUES = 2_000_000
_MOST_STEPS = 15
_PRECISION = 1e-13
"""Fine enough for a separated sample to be seen crawling: its fit would be no start."""


def _rough_fit(likelihood: Likelihood, sample: Block) -> Maximum | None:
    weights = likelihood.outcome.observed(sample)[1]
    weight = sample.size if weights is None else weights.sum()
    rough = replace(likelihood, rows=HeldRows([sample]), weight=weight, most_steps=_MOST_STEPS)
    try:
        found = rough.maximise([rough.first_step()], precision=_PRECISION)
    except ConvergenceError:
        return None
    return None if found.crawling else found


@dataclass(frozen=True)
class WarmStart:
    """`gather` runs on every block in some pass, and `start` takes the sum of its results. This one gives none."""

    likelihood: Likelihood

    @staticmethod
    def of(likelihood: Likelihood, plain: Cholesky, remote: bool) -> WarmStart:
        share = max(_SAMPLE_ROWS, _ROWS_PER_PARAMETER * plain.rank) / likelihood.rows.count
        if share > _LARGEST_SHARE or likelihood.firth:
            return WarmStart(likelihood)
        return _PooledFits(likelihood) if remote else _SampleFit(likelihood, plain, share)

    @property
    def block_rows(self) -> int:
        """How many rows `gather` wants in a block, at least."""
        return 0

    def gather(self, block: Block) -> tuple[list[Block], Array | float, Array | float]:
        """Sampled rows, a vector and a matrix."""
        return [], 0.0, 0.0

    def start(self, sample: list[Block], vector: Array | float, matrix: Array | float) -> Array | None:
        return None


@dataclass(frozen=True)
class _SampleFit(WarmStart):
    plain: Cholesky
    share: float

    def gather(self, block: Block) -> tuple[list[Block], Array | float, float]:
        family = self.likelihood.outcome.family
        # Here the score is y - μ, under the weights that `plain` was made with.
        residual_scores = family.canonical and family.can_separate and block.response.ndim == 1
        cross = block.x.cross(block.weighted(self.likelihood.outcome.observed(block)[0])) if residual_scores else 0.0
        return [block.sampled(self.share)], cross, 0.0

    def start(self, sample: list[Block], vector: Array | float, matrix: Array | float) -> Array | None:
        rows = join(sample)
        if (found := _rough_fit(self.likelihood, rows)) is None:
            return None
        if isinstance(vector, float):
            return found.point
        # Least-squares residuals sum to 0 on all rows, so their sum on the sample shows most of the sample's error.
        outcome, subspace = self.likelihood.outcome, self.likelihood.subspace
        y, linear = outcome.observed(rows)[0], rows.x.times(self.plain.solve(vector))
        mean = outcome.family.link.inverse(rows.with_offset(rows.x.times(subspace.lift(found.point))))
        if rows.weighted(np.square(mean - linear) - np.square(y - mean)).sum() > 0:
            return found.point
        error = subspace.cross(subspace.matrix(rows.x).cross(rows.weighted(y - linear)))
        return np.asarray(found.point - solve_definite(found.state.hessian, error)[0])


class _PooledFits(WarmStart):
    """Rows on a cluster stay there: each block is fitted where it lies, and the fits are weighted by information."""

    @property
    def block_rows(self) -> int:
        return _POOLED_VALUES // (self.likelihood.subspace.width + 1)

    def gather(self, block: Block) -> tuple[list[Block], Array | float, Array | float]:
        size = self.likelihood.subspace.size
        if block.size < _LEAST_ROWS_PER_PARAMETER * size:
            return super().gather(block)
        share = min(max(_ROWS_PER_PARAMETER * size / block.size, 0.05), 1)
        if (found := _rough_fit(self.likelihood, block.sampled(share))) is None:
            return super().gather(block)
        return [], found.state.hessian @ found.point, to_dense(found.state.hessian)

    def start(self, sample: list[Block], vector: Array | float, matrix: Array | float) -> Array | None:
        if isinstance(vector, float) or isinstance(matrix, float):
            return None
        point, definite = solve_definite(matrix, vector)
        return point if definite else None
