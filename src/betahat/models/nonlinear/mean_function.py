"""The mean function of a non-linear model: a formula's right side, with its derivatives by the parameters."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from betahat.arrays import EPS, Array
from betahat.data.columns import Column
from betahat.formula.evaluate import Evaluator
from betahat.formula.functions import Dual
from betahat.formula.parts import Formula
from betahat.linalg.least_squares import length
from betahat.models.equations.differences import first_steps
from betahat.models.nonlinear.solver import Residuals

_DIFFERENCE_STEP = 1e-6
"""The relative step of a central difference, which then has about 10 correct digits."""
_RUN_ROWS = 32_000  # whose intermediate values stay in cache


@dataclass(frozen=True)
class MeanFunction:
    """A formula's right side on some rows, as a function of the parameters in `names`."""

    formula: Formula
    names: tuple[str, ...]
    columns: Mapping[str, Column]
    size: int

    def values(self, point: Array) -> Array:
        """The mean of each row."""
        with np.errstate(all="ignore"):
            value = Evaluator({**self.columns, **dict(zip(self.names, point, strict=True))}).number(self.formula.right)
        return np.broadcast_to(value, self.size)

    def with_slopes(self, point: Array) -> Array:
        """A row for the derivative by each parameter, and last the values."""
        parameters = {name: Dual(point[j], {j: 1.0}) for j, name in enumerate(self.names)}
        rows = np.empty((len(point) + 1, self.size))
        with np.errstate(all="ignore"):
            value = Evaluator({**self.columns, **parameters}).number(self.formula.right)
            for j, row in (*value.slopes.items(), (-1, value.value)):
                rows[j] = row
            if not math.isfinite(np.vdot(rows, rows)):
                self._mend(point, rows)
        return rows

    def _mend(self, point: Array, rows: Array) -> None:
        """Take differences where the chain rule meets an infinite intermediate value, as (m / x)^h has at x = 0."""
        broken = np.flatnonzero(~np.isfinite(rows).all(axis=0))
        some, mended = self.take(broken), rows[:, broken]
        mended[-1] = some.values(point)
        for j, step in enumerate(np.diag(first_steps(point, _DIFFERENCE_STEP))):
            slopes = (some.values(point + step) - some.values(point - step)) / (2 * step[j])
            mended[j] = np.where(np.isfinite(mended[j]), mended[j], slopes)
        rows[:, broken] = mended

    def residuals(self, y: Array, weights: Array | None) -> Residuals:
        """The least-squares problem of fitting these responses."""
        roots = 1.0 if weights is None else np.sqrt(weights)

        @np.errstate(all="ignore")
        def with_slopes(run: slice, point: Array) -> Array:
            rows = self.take(run).with_slopes(point)
            rows[-1] -= y[run]
            return rows if weights is None else rows * np.sqrt(weights[run])

        runs = [slice(start, start + _RUN_ROWS) for start in range(0, self.size, _RUN_ROWS)]
        blocks = [partial(with_slopes, run) for run in runs] if len(runs) > 1 else []
        rounding = max(4 * EPS * length(y * roots), np.finfo(float).tiny)  # responses of 0 are met up to underflow
        return Residuals(partial(with_slopes, slice(None)), self.size, rounding, self.names, blocks)

    def take(self, rows: Array | slice) -> MeanFunction:
        """The function on some of its rows."""
        columns = {name: column[rows] for name, column in self.columns.items()}
        return MeanFunction(
            self.formula, self.names, columns, len(range(self.size)[rows] if isinstance(rows, slice) else rows)
        )
