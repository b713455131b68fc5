"""Judge estimates against the truth, in sums that merge across batches of replications."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from betahat.arrays import Array


@dataclass
class Draws:
    """Parameters x replications. An estimate that is not finite is a failure."""

    estimate: Array
    se: Array
    covered: Array
    rejected: Array
    """Like `covered`: 1, 0 or NaN."""
    reasons: Counter[str] = field(default_factory=Counter)

    @staticmethod
    def judged(estimate: Array, se: Array, truth: Array, critical: float) -> Draws:
        """By two-sided 95% intervals and 5% tests."""
        margin = critical * se
        covered, rejected = np.abs(estimate - truth[:, None]) <= margin, np.abs(estimate) > margin
        if not np.isfinite(margin.sum()):
            covered, rejected = (np.where(np.isnan(margin), np.nan, hits) for hits in (covered, rejected))
        return Draws(estimate, se, covered, rejected)

    @staticmethod
    def joined(parts: Sequence[Draws]) -> Draws:
        names = ("estimate", "se", "covered", "rejected")
        estimate, se, covered, rejected = (np.hstack([getattr(part, name) for part in parts]) for name in names)
        return Draws(estimate, se, covered, rejected, sum((part.reasons for part in parts), Counter()))


def _count_and_total(values: Array, usable: Array | None) -> tuple[Array, Array]:
    """Of each row's finite values."""
    if usable is None:
        totals = np.array([np.count_nonzero(row) for row in values]) if values.dtype == bool else values.sum(axis=1)
        if np.isfinite(totals).all():
            return np.full(len(values), values.shape[1]), totals
    present = np.isfinite(values) if usable is None else np.isfinite(values) & usable
    return np.array([np.count_nonzero(row) for row in present]), values.sum(axis=1, where=present)


@dataclass(frozen=True)
class Tally:
    reps: int
    sums: Array
    """For each parameter: the count of estimates, their mean error, and their sum of squares about the mean; the sum
    of the errors' fourth powers; and the count and total of standard errors, of coverings and of rejections."""
    distance: Array
    """Count, total and total square of ‖θ̂ - θ₀‖."""
    reasons: Counter[str]

    @property
    def count(self) -> Array:
        return np.asarray(self.sums[0])

    @staticmethod
    @np.errstate(all="ignore")
    def of(draws: Draws, truth: Array, vector: int) -> Tally:
        """θ is the first `vector` parameters."""
        errors = draws.estimate - truth[:, None]
        reps, (count, total) = errors.shape[1], _count_and_total(errors, None)
        usable = np.isfinite(errors) if count.min(initial=reps) < reps else None
        if usable is not None:
            errors[~usable] = 0
        squares, mean = np.square(errors), total / np.maximum(count, 1)
        distance = np.zeros(3)
        if vector:
            norms = squares[:vector].sum(axis=0)
            norms = norms if usable is None else norms[usable[:vector].all(axis=0)]
            distance = np.array([len(norms), np.sqrt(norms).sum(), norms.sum()])
        errors -= mean[:, None] if usable is None else mean[:, None] * usable
        sums = [count, mean, np.vecdot(errors, errors), np.vecdot(squares, squares)]
        for values in (draws.se, draws.covered, draws.rejected):
            sums += _count_and_total(values, usable)
        return Tally(reps, np.array(sums, np.float64), distance, draws.reasons)

    @staticmethod
    def of_parts(parts: Sequence[Draws], truth: Array, vector: int) -> Tally:
        """From the draws of θ, and then those of any other parameters."""
        first = len(parts[0].estimate)
        tally = Tally.of(parts[0], truth[:first], vector)
        others = [Tally.of(part, truth[first:], 0).sums for part in parts[1:]]
        return replace(tally, sums=np.hstack([tally.sums, *others]))

    @np.errstate(all="ignore")
    def __add__(self, other: Tally) -> Tally:
        sums, gap = self.sums + other.sums, other.sums[1] - self.sums[1]
        share = other.count / np.maximum(sums[0], 1)
        sums[1] = self.sums[1] + gap * share
        sums[2] += gap * gap * self.count * share
        return Tally(self.reps + other.reps, sums, self.distance + other.distance, self.reasons + other.reasons)

    def first(self, size: int) -> Tally:
        return replace(self, sums=self.sums[:, :size])

    @np.errstate(all="ignore")
    def columns(self, truth: Array) -> dict[str, Array]:
        """With the Monte Carlo standard errors of the mean, the sd (for normal estimates), the RMSE and the rates."""
        count, mean_error, spread, fourth, *rates = self.sums
        with_se, total_se, intervals, covered, tests, rejected = rates
        n, bias = np.where(count > 0, [count, mean_error], np.nan)
        sd, mse = np.sqrt(spread / (n - 1)), spread / n + bias * bias
        coverage, rejection = covered / intervals, rejected / tests
        return {
            "truth": truth,
            "mean": truth + bias,
            "bias": bias,
            "bias_mcse": sd / np.sqrt(n),
            "sd": sd,
            "sd_mcse": sd / np.sqrt(2 * (n - 1)),
            "mean_se": total_se / with_se,
            "rmse": np.sqrt(mse),
            "rmse_mcse": np.sqrt(np.maximum(fourth / n - mse * mse, 0) / (n - 1) / (4 * mse)),
            "coverage": coverage,
            "coverage_mcse": np.sqrt(coverage * (1 - coverage) / intervals),
            "rejection": rejection,
            "rejection_mcse": np.sqrt(rejection * (1 - rejection) / tests),
            "failures": self.reps - count.astype(np.int64),
        }


def mean_with_error(count: float, total: float, square: float) -> tuple[float, float]:
    if count < 2:
        return (total if count else np.nan), np.nan
    return total / count, (max(square / count - (total / count) ** 2, 0) / (count - 1)) ** 0.5
