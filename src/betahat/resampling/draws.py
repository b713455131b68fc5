"""How a model is fitted again on resampled rows or errors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from betahat.arrays import Array
from betahat.design.design import Design
from betahat.errors import BetahatError, DataError, quietly
from betahat.inference.estimates import Estimates
from betahat.linalg.cholesky import Cholesky
from betahat.linalg.matrices import resolved
from betahat.linalg.rows import Block, HeldRows, Rows

MOST_COPIES = 20_000_000


class Resampler:
    """Takes a row for each resample, and gives a row of coefficients: NaN where a fit fails or cannot tell."""

    batched = False
    dependent_rows = False
    """Whether rows are correlated, so that only whole clusters of them may be drawn."""
    mean_zero_errors = True
    """Whether the model's errors have mean 0. A robust fit's residuals are centred in its own sense already."""
    absorbed = 0
    """The number of parameters beside the coefficients."""
    copies: Array | None = None
    """Where rows have frequencies: the row behind each of the copies that are resampled."""

    def __init__(
        self,
        rows: Rows,
        width: int,
        on_rows: Callable[[Array], Array],
        on_errors: Callable[[Array], Array] | None = None,
        residuals: Array | None = None,
    ) -> None:
        """`on_rows` takes positions; `on_errors` takes what to put in the place of the standardised `residuals`."""
        self.rows, self.width, self.residuals = rows, width, residuals
        self._on_rows, self._on_errors = on_rows, on_errors

    @property
    def size(self) -> int:
        """The number of rows that are resampled, each counted as often as its frequency says."""
        return self.rows.count if self.copies is None else len(self.copies)

    def df(self, estimates: Estimates) -> int:
        """The rows that are resampled, less the parameters."""
        return int(self.size - estimates.user.root.shape[1] - self.absorbed)

    def _each(self, refit: Callable[[Array], Array], resamples: Array) -> Array:
        found = np.full((len(resamples), self.width), np.nan)
        with quietly(), np.errstate(all="ignore"):
            for row, resample in enumerate(resamples):
                try:
                    found[row] = refit(resample)
                except BetahatError:
                    continue
        return found

    def with_counts(self, counts: Array) -> Array:
        """The coefficients for each row of `counts`, which say how often each row of the data is drawn."""
        every = np.arange(self.size)
        return self._each(lambda drawn: self._on_rows(every.repeat(drawn.astype(np.intp))), counts)

    def with_errors(self, errors: Array) -> Array:
        """The coefficients for each row of `errors`, which take the place of the standardised residuals."""
        assert self._on_errors is not None
        return self._each(self._on_errors, errors)

    def by_cluster(self, errors: Array, codes: Array, count: int) -> tuple[Array, Array] | None:
        """Where `with_errors` is linear: its value at 0, and what each cluster's `errors` add, as clusters x width."""
        return None


def one_by_one(block: Block) -> tuple[Block, Array | None]:
    """The block with each row repeated as its frequency says, and the row behind each copy."""
    if block.freq is None:
        return block, None
    if block.freq.sum() > MOST_COPIES:
        raise DataError(
            f"The frequencies add up to more than {MOST_COPIES:,} rows, too many to resample. Use robust()."
        )
    copies = np.arange(block.size).repeat(block.freq.astype(np.intp))
    return replace(block, weights=block.weights_per_copy(), freq=None).take(copies), copies


def usable_coefficients(estimates: Estimates, rank: int) -> Array:
    """A resample that has lost some of the fit's `rank` keeps only what it can still estimate."""
    return np.where(estimates.estimable | (estimates.user.root.shape[1] == rank), estimates.user.coef, np.nan)


class RefitResampler(Resampler):
    """For a model with a design, which `refit` fits on any rows, given their factor."""

    mean_zero_errors = False

    def __init__(
        self,
        design: Design,
        rank: int,
        refit: Callable[[Rows, Cholesky], Estimates],
        residuals_of: Callable[[Block], Array] | None,
    ) -> None:
        design = design.loaded()
        whole, self.copies = one_by_one(design.joined())
        roots = 1.0 if whole.weights is None else np.sqrt(whole.weights)
        residuals = None if residuals_of is None else residuals_of(whole)

        def fitted_on(block: Block) -> Array:
            rows = HeldRows([block])
            factor = design.factorise(resolved(block.x.gram(block.weights)), rows=rows)
            return usable_coefficients(refit(rows, factor), rank)

        def on_errors(errors: Array) -> Array:
            return fitted_on(replace(whole, target=whole.target - residuals + errors / roots))

        scaled = None if residuals is None else residuals * roots
        super().__init__(design, len(design.schema.names), lambda rows: fitted_on(whole.take(rows)), on_errors, scaled)


class ParametricResampler(Resampler):
    """For a model that draws new responses from itself. `refit` gives the coefficients for one such response.

    It may give their standard errors after them, and `width` then counts both.
    """

    def __init__(self, rows: Rows, width: int, refit: Callable[[np.random.Generator], Array]) -> None:
        self.rows, self.width, self.residuals, self._refit = rows, width, None, refit

    def simulated(self, rng: np.random.Generator, reps: int) -> Array:
        """A row of coefficients for each of `reps` new responses."""
        return self._each(lambda _: self._refit(rng), np.arange(reps))
