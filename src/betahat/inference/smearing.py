"""The mean of a transformed response, by the smearing estimate of Duan (1983).

With the inverse transform h, a prediction η and the residuals e, the estimate is the average of h(η + e).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from betahat.arrays import Array
from betahat.design.design import Design
from betahat.inference.functions import Columns
from betahat.inference.scales import Scale
from betahat.linalg.rows import Block

_MOST_RESIDUALS = 2000  # more are replaced by two points for each narrow bin of them
_BINS_PER_SD = 32
_SAVED_POINTS = 20
_BLOCK_VALUES = 2**18


@dataclass(frozen=True, kw_only=True)
class Smeared(Scale):
    """The scale of the response, on which a prediction is averaged over a distribution of errors."""

    errors: Array
    shares: Array
    """The probability of each of the `errors`."""
    count: int
    """The number of residuals that the distribution was estimated from."""
    of_new_row: bool = False
    """Whether limits are those of a new row's response, which need no averaging."""

    def _moments(self, linear: Array, estimate: Array) -> Array:
        """For each of `linear`: the mean and the standard deviation of h(η + e), and the mean of h'(η + e)."""
        plain, moments = Scale("", self.steps), np.empty((3, len(linear)))
        step = max(1, _BLOCK_VALUES // len(self.errors))
        for start in range(0, len(linear), step):
            own = slice(start, start + step)
            shifted = linear[own, None] + self.errors
            values = plain.limit(shifted, estimate[own, None])
            moments[0, own] = mean = values @ self.shares
            moments[1, own] = np.sqrt(np.square(values - mean[:, None]) @ self.shares)
            moments[2, own] = plain.derivatives(shifted)[0] @ self.shares
        return moments

    def inverse(self, linear: Array) -> Array:
        """The mean of the response at these values of the linear predictor."""
        return np.asarray(self._moments(linear, linear)[0])

    def applied(self, columns: Columns) -> Columns:
        """The delta method adds the variance that comes from estimating the errors' distribution."""
        linear, se = columns["estimate"], columns["se"]
        with np.errstate(all="ignore"):
            mean, spread, slope = self._moments(linear, linear)
            if self.of_new_row:
                return Scale("", self.steps).applied(columns) | {"estimate": mean, "se": np.abs(slope) * se}
            variance = np.square(self.errors - self.errors @ self.shares) @ self.shares
            # At the covariates' means, averaging h(η + e) takes the place of averaging e.
            widening = np.sqrt(1 + np.maximum(np.square(spread / slope) - variance, 0) / self.count / se**2)
            widening = np.where(se == 0, 1, widening)
            first, second = (
                self._moments(linear + widening * (columns[end] - linear), linear)[0] for end in ("lower", "upper")
            )
        limits = {"lower": np.minimum(first, second), "upper": np.maximum(first, second)}
        return {**columns, "estimate": mean, "se": np.abs(slope) * se * widening, **limits}


def smeared(scale: Scale, design: Design, residuals: Callable[[Block], Array], of_new_row: bool) -> Smeared:
    """`scale`, averaged over the fit's residuals. Each counts as much as its row's weight."""
    errors, shares = error_distribution(design, residuals)
    note = scale.note.partition(", which gives")[0] + ", by Duan's smearing"
    return Smeared(
        f"the mean of {scale.quantity}",
        scale.steps,
        note,
        errors=errors,
        shares=shares,
        count=design.counts.nobs,
        of_new_row=of_new_row,
    )


def error_distribution(design: Design, residuals: Callable[[Block], Array]) -> Array:
    """Points that stand for the residuals, and their probabilities, as two rows. The design remembers them."""
    if design.remembered.get("errors") is None:
        design.remembered["errors"] = np.array(residual_points(design, residuals))
    return np.asarray(design.remembered["errors"])


def condensed(distribution: Array) -> Array:
    """The Gaussian quadrature rule of a distribution: a few points with its first moments, for a saved fit.

    The Lanczos process gives the Jacobi matrix, whose eigenvalues are the points (Golub and Welsch, 1969).
    """
    errors, shares = distribution
    basis = np.sqrt(shares)[None]
    while len(basis) < _SAVED_POINTS:
        following = errors * basis[-1]
        size = np.linalg.norm(following)
        for _ in range(2):
            following -= basis @ following @ basis
        if (left := np.linalg.norm(following)) <= 1e-10 * size:  # the errors have no more distinct values
            break
        basis = np.vstack([basis, following / left])
    points, vectors = np.linalg.eigh((basis * errors) @ basis.T)
    return np.array([points, np.square(vectors[0])])


def residual_points(design: Design, residuals: Callable[[Block], Array]) -> tuple[Array, Array]:
    """Points and their probabilities: the residuals, or for many a Gaussian quadrature rule in each bin of them."""
    if design.count <= _MOST_RESIDUALS:
        errors, weights = design.collect(
            lambda block: np.array([residuals(block), block.weighted(np.ones(block.size))])
        )
        return errors, weights / weights.sum()
    sd = math.sqrt(design.reduce(lambda block: float(np.square(residuals(block)).sum())) / design.count) or 1.0
    # The bins are even in asinh(e / sd), so that a few hundred reach any residual.
    reach = math.ceil(_BINS_PER_SD * math.asinh(math.sqrt(design.count))) + 1
    centres = sd * np.sinh(np.arange(-reach, reach + 1) / _BINS_PER_SD)

    def bin_moments(block: Block) -> Array:
        errors = residuals(block)
        bins = np.rint(_BINS_PER_SD * np.arcsinh(errors / sd)).astype(np.intp) + reach
        offsets = (errors - centres[bins]) / sd
        return np.array([np.bincount(bins, block.weighted(offsets**k), len(centres)) for k in range(4)])

    moments = design.reduce(bin_moments)
    used = moments[0] > 0
    weights, (mean, square, cube) = moments[0, used], moments[1:, used] / moments[0, used]
    # Two points that have the first three moments of their bin.
    variance = np.maximum(square - mean**2, 0)
    varies = variance > 1e-8 * square  # below this, the third central moment is rounding error
    skew = np.where(varies, cube - 3 * mean * variance - mean**3, 0) / np.where(varies, 2 * variance, 1)
    half = np.sqrt(skew**2 + variance)
    upper = (1 - skew / np.where(varies, half, 1)) / 2
    errors = centres[used] + sd * (mean + skew + np.array([-half, half]))
    return errors.ravel(), (weights * np.array([1 - upper, upper])).ravel() / weights.sum()
