"""Few passes over a large generalised linear model: a sample of its rows does most of Newton's work."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from betahat.arrays import Array
from betahat.errors import ConvergenceError
from betahat.linalg.bordered import Symmetric, to_dense
from betahat.linalg.cholesky import Cholesky
from betahat.linalg.matrices import CodedMatrix
from betahat.linalg.rows import Block, HeldRows, join
from betahat.linalg.triangular import solve_definite
from betahat.models.glm.likelihood import Likelihood, Maximum, State

_PRECISION = 1e-9
"""Fine enough for a separated sample to be seen crawling: its fit would be no start."""
_LAST_CHANGE = 1e-6
"""If the last step changes the information by less than this share, the sample's estimate of that change serves.

That estimate is off by a few hundredths of it, which leaves the standard errors about 8 digits."""

# Speed thresholds.
_SAMPLE_ROWS = 24_000
_ROWS_PER_PARAMETER = 150
_LEAST_ROWS_PER_PARAMETER = 30
_LARGEST_SHARE = 1 / 6
_POOLED_VALUES = 2_000_000
_MOST_STEPS = 15

Gathered = tuple[list[Block], Array | float, Array | float]
"""Sampled rows, a vector and a matrix. Those of two blocks merge by addition."""


def _on_sample(likelihood: Likelihood, sample: Block) -> Likelihood:
    weights = likelihood.outcome.observed(sample)[1]
    # Sums within levels are too short for a second thread to gain anything, unlike dense products.
    halves = slice(sample.size // 2), slice(sample.size // 2, None)
    rows = HeldRows([sample] if isinstance(sample.x, CodedMatrix) else [sample.take(half) for half in halves])
    return replace(
        likelihood, rows=rows, weight=sample.size if weights is None else weights.sum(), most_steps=_MOST_STEPS
    )


def _rough_fit(sampled: Likelihood) -> Maximum | None:
    try:
        found = sampled.maximise([sampled.first_step()], precision=_PRECISION)
    except ConvergenceError:
        return None
    return None if found.crawling else found


@dataclass(frozen=True)
class WarmStart:
    """`gather` runs on every block in some pass, and `start` takes the sum of its results. This one gives no start."""

    likelihood: Likelihood

    @staticmethod
    def of(likelihood: Likelihood, plain: Cholesky, remote: bool) -> WarmStart:
        """The kind of start that suits the size of the problem, and where its rows are."""
        share = max(_SAMPLE_ROWS, _ROWS_PER_PARAMETER * plain.rank) / likelihood.rows.count
        if share > _LARGEST_SHARE or likelihood.firth:
            return WarmStart(likelihood)
        return _PooledFits(likelihood) if remote else _SampleFit(likelihood, plain, share)

    @property
    def block_rows(self) -> int:
        """How many rows `gather` wants in a block, at least."""
        return 0

    def gather(self, block: Block) -> Gathered:
        """What `start` needs of one block."""
        return [], 0.0, 0.0

    def start(self, sample: list[Block], vector: Array | float, matrix: Array | float) -> tuple[State, int] | None:
        """A state near the maximum on all rows, and the number of Newton steps on them that led to it."""
        return None


@dataclass(frozen=True)
class _SampleFit(WarmStart):
    """The sample's fit is the start. The sample also tells how the information changes along each later step."""

    plain: Cholesky
    share: float

    def gather(self, block: Block) -> Gathered:
        family = self.likelihood.outcome.family
        # Here the score is y - μ, under the weights that `plain` was made with.
        residual_scores = family.canonical and family.can_separate and block.response.ndim == 1
        cross = block.x.cross(block.weighted(self.likelihood.outcome.observed(block)[0])) if residual_scores else 0.0
        return [block.sampled(self.share)], cross, 0.0

    def start(self, sample: list[Block], vector: Array | float, matrix: Array | float) -> tuple[State, int] | None:
        rows = join(sample)
        if (found := _rough_fit(sampled := _on_sample(self.likelihood, rows))) is None:
            return None
        point = found.point if isinstance(vector, float) else self._less_sampling_error(found, rows, vector)
        # A sample's fit can be far off at an outlier that the sample missed.
        if not (first := self.likelihood.evaluate(point)).is_near_maximum:
            return None
        step = solve_definite(first.hessian, first.gradient)[0]
        before, after = sampled.evaluate(point), sampled.evaluate(point + step)
        # Chebyshev's method: the gradient that Newton's step will leave is estimated, and removed as well.
        step += solve_definite(after.hessian, after.gradient - before.gradient + before.hessian @ step)[0]
        if not (second := self.likelihood.evaluate(point + step)).objective <= first.objective:
            return first, 0
        step = solve_definite(second.hessian, second.gradient)[0]
        if step @ second.gradient > _LAST_CHANGE**2 * sampled.weight / self.share:
            return second, 1
        before, after = sampled.evaluate(second.point), sampled.evaluate(second.point + step)
        change: Symmetric = after.hessian + before.hessian * -1.0  # type: ignore[operator]
        if not (np.abs(change.diagonal()) <= _LAST_CHANGE * before.hessian.diagonal()).all():
            return second, 1
        deviance, hessian = second.deviance - step @ second.gradient, second.hessian + change * (1 / self.share)  # type: ignore[operator]
        return State(second.point + step, deviance, deviance, 0 * step, hessian), 1

    def _less_sampling_error(self, found: Maximum, sample: Block, cross: Array) -> Array:
        """Least-squares residuals sum to 0 on all rows, so their sum on the sample shows most of the sample's error."""
        outcome, subspace = self.likelihood.outcome, self.likelihood.subspace
        y, linear = outcome.observed(sample)[0], sample.x.times(self.plain.solve(cross))
        mean = outcome.family.link.inverse(self.likelihood.linear_predictor(sample, found.point))
        if sample.weighted(np.square(mean - linear) - np.square(y - mean)).sum() > 0:
            return found.point
        error = subspace.cross(subspace.matrix(sample.x).cross(sample.weighted(y - linear)))
        return np.asarray(found.point - solve_definite(found.state.hessian, error)[0])


class _PooledFits(WarmStart):
    """Rows on a cluster stay there: each block is fitted where it lies, and the fits are weighted by information."""

    @property
    def block_rows(self) -> int:
        return _POOLED_VALUES // (self.likelihood.subspace.width + 1)

    def gather(self, block: Block) -> Gathered:
        size = self.likelihood.subspace.size
        if block.size < _LEAST_ROWS_PER_PARAMETER * max(size, 1):
            return super().gather(block)
        share = min(max(_ROWS_PER_PARAMETER * size / block.size, 0.05), 1)
        if (found := _rough_fit(_on_sample(self.likelihood, block.sampled(share)))) is None:
            return super().gather(block)
        return [], found.state.hessian @ found.point, to_dense(found.state.hessian)

    def start(self, sample: list[Block], vector: Array | float, matrix: Array | float) -> tuple[State, int] | None:
        if isinstance(vector, float) or isinstance(matrix, float):
            return None
        point, definite = solve_definite(matrix, vector)
        return (state, 0) if definite and (state := self.likelihood.evaluate(point)).is_near_maximum else None
