"""Judge estimates against the truth, in sums that merge across batches of replications."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from betahat.arrays import Array

_FIELDS = ("estimate", "se", "covered", "rejected")


@dataclass
class Draws:
    """Parameters x replications. An estimate that is not finite is a failure."""

    estimate: Array
    se: Array
    covered: Array
    rejected: Array
    """Like `covered`: 1, 0 or NaN."""
    reasons: Counter[str] = field(default_factory=Counter)
    given: Array | bool = True
    """Whether the estimator gives each parameter at all."""

    @staticmethod
    def judged(estimate: Array, se: Array, truth: Array, critical: Array, nulls: Array) -> Draws:
        """By two-sided 95% intervals, and 5% tests against the `nulls`."""
        margin = critical * se
        covered = np.abs(estimate - truth[:, None]) <= margin
        rejected = np.abs(estimate - nulls if nulls.any() else estimate) > margin
        if not np.isfinite(margin.sum()):
            covered, rejected = (np.where(np.isnan(margin), np.nan, hits) for hits in (covered, rejected))
        return Draws(estimate, se, covered, rejected)

    @staticmethod
    def absent(count: int, reps: int) -> Draws:
        """For parameters that the estimator does not give."""
        unknown = np.broadcast_to(np.nan, (count, reps))
        return Draws(unknown, unknown, unknown, unknown, given=False)

    @property
    def given_rows(self) -> Array:
        """`given` for each parameter."""
        return np.full(len(self.estimate), self.given)

    @staticmethod
    def joined(parts: Sequence[Draws]) -> Draws:
        """Of further replications."""
        estimate, se, covered, rejected = (np.hstack([getattr(part, name) for part in parts]) for name in _FIELDS)
        reasons, given = sum((part.reasons for part in parts), Counter()), [part.given_rows for part in parts]
        return Draws(estimate, se, covered, rejected, reasons, np.any(given, axis=0))

    @staticmethod
    def stacked(parts: Sequence[Draws]) -> Draws:
        """Of further parameters."""
        estimate, se, covered, rejected = (
            np.vstack([getattr(p, name) for p in parts], dtype=float) for name in _FIELDS
        )
        reasons, given = sum((part.reasons for part in parts), Counter()), [part.given_rows for part in parts]
        return Draws(estimate, se, covered, rejected, reasons, np.concatenate(given))

    def put(self, reps: Array, other: Draws) -> None:
        """Fill in these replications."""
        for name in _FIELDS:
            getattr(self, name)[:, reps] = getattr(other, name)
        self.reasons += other.reasons


def _count_and_total(values: Array, usable: Array | None) -> tuple[Array, Array]:
    """Of each row's finite values."""
    if not values.strides[1] and np.isnan(values[:, :1]).all():  # blanks, which take no memory
        return np.zeros(len(values)), np.zeros(len(values))
    if usable is None:
        totals = np.array([np.count_nonzero(row) for row in values]) if values.dtype == bool else values.sum(axis=1)
        if np.isfinite(totals).all():
            return np.full(len(values), values.shape[1]), totals
    present = np.isfinite(values) if usable is None else np.isfinite(values) & usable
    return np.array([np.count_nonzero(row) for row in present]), values.sum(axis=1, where=present)


@dataclass(frozen=True)
class Tally:
    """Where a parameter has no true value, as a test statistic has none, its errors are measured from 0."""

    reps: int
    sums: Array
    """For each parameter: the count of estimates, their mean error, and their sum of squares about the mean; the sum
    of the errors' fourth powers; and the count and total of standard errors, of coverings and of rejections."""
    distance: Array
    """Count, total and total square of ‖θ̂ - θ₀‖."""
    reasons: Counter[str]
    given: Array

    @property
    def count(self) -> Array:
        """The number of finite estimates of each parameter."""
        return np.asarray(self.sums[0])

    @staticmethod
    @np.errstate(all="ignore")
    def of(draws: Draws, truth: Array, vector: int) -> Tally:
        """θ is those of the first `vector` parameters that are given."""
        errors = draws.estimate - np.where(np.isnan(truth), 0, truth)[:, None]
        reps, (count, total) = errors.shape[1], _count_and_total(errors, None)
        usable = np.isfinite(errors) if count.min(initial=reps) < reps else None
        if usable is not None:
            errors[~usable] = 0
        squares, mean = np.square(errors), total / np.maximum(count, 1)
        distance = np.zeros(3)
        if vector and (given := draws.given_rows[:vector]).any():
            norms = squares[:vector].sum(axis=0)
            norms = norms if usable is None else norms[usable[:vector][given].all(axis=0)]
            distance = np.array([len(norms), np.sqrt(norms).sum(), norms.sum()])
        errors -= mean[:, None] if usable is None else mean[:, None] * usable
        sums = [count, mean, np.vecdot(errors, errors), np.vecdot(squares, squares)]
        for values in (draws.se, draws.covered, draws.rejected):
            sums += _count_and_total(values, usable)
        return Tally(reps, np.array(sums, np.float64), distance, draws.reasons, draws.given_rows)

    @staticmethod
    def of_parts(parts: Sequence[Draws], truth: Array, vector: int) -> Tally:
        """From the draws of θ, and then those of any other parameters."""
        tallies, start = list[Tally](), 0
        for part in parts:
            tallies.append(
                Tally.of(part, truth[start : (start := start + len(part.estimate))], 0 if tallies else vector)
            )
        reasons, given = (
            sum((own.reasons for own in tallies), Counter()),
            np.concatenate([own.given for own in tallies]),
        )
        return replace(tallies[0], sums=np.hstack([own.sums for own in tallies]), reasons=reasons, given=given)

    @np.errstate(all="ignore")
    def __add__(self, other: Tally) -> Tally:
        sums, gap = self.sums + other.sums, other.sums[1] - self.sums[1]
        share = other.count / np.maximum(sums[0], 1)
        sums[1] = self.sums[1] + gap * share
        sums[2] += gap * gap * self.count * share
        return Tally(
            self.reps + other.reps,
            sums,
            self.distance + other.distance,
            self.reasons + other.reasons,
            self.given | other.given,
        )

    def take(self, rows: Array) -> Tally:
        """Of some parameters."""
        return replace(self, sums=self.sums[:, rows], given=self.given[rows])

    @np.errstate(all="ignore")
    def columns(self, truth: Array) -> dict[str, Array]:
        """With the Monte Carlo standard errors of the mean, the sd (for normal estimates), the RMSE and the rates."""
        count, mean_error, spread, fourth, *rates = self.sums
        with_se, total_se, intervals, covered, tests, rejected = rates
        n, mean_error = np.where(count > 0, [count, mean_error], np.nan)
        bias = np.where(np.isnan(truth), np.nan, mean_error)
        sd, mse = np.sqrt(spread / (n - 1)), spread / n + bias * bias
        coverage, rejection = covered / intervals, rejected / tests
        return {
            "truth": truth,
            "mean": np.where(np.isnan(truth), 0, truth) + mean_error,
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
    """A mean and its Monte Carlo standard error, from the count, total and total square."""
    if count < 2:
        return (total if count else np.nan), np.nan
    return total / count, (max(square / count - (total / count) ** 2, 0) / (count - 1)) ** 0.5
