"""Judge estimates against the truth, in sums that merge across batches of replications."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from betahat.arrays import Array

_PER_PARAMETER = ("count", "mean_error", "spread", "fourth", "rates")


@dataclass
class Draws:
    """Parameters x replications. An estimate that is not finite is a failure; `covered` and `rejected` are 1, 0 or NaN."""

    estimate: Array
    se: Array
    covered: Array
    rejected: Array
    reasons: Counter[str] = field(default_factory=Counter)

    @staticmethod
    def judged(estimate: Array, se: Array, truth: Array, critical: float) -> Draws:
        """By two-sided 95% intervals and 5% tests."""
        margin = critical * se
        covered, rejected = np.abs(estimate - truth[:, None]) <= margin, np.abs(estimate) > margin
        if np.isfinite(margin.sum()):
            return Draws(estimate, se, covered, rejected)
        return Draws(estimate, se, *(np.where(np.isnan(margin), np.nan, hits) for hits in (covered, rejected)))

    @staticmethod
    def joined(parts: list[Draws]) -> Draws:
        arrays = (
            np.concatenate([getattr(part, name) for part in parts], axis=1)
            for name in ("estimate", "se", "covered", "rejected")
        )
        return Draws(*arrays, reasons=sum((part.reasons for part in parts), Counter()))  # type: ignore[misc]


def _counted(values: Array, usable: Array | None) -> Array:
    """For each row: how many values there are, and their total."""
    totals = np.count_nonzero(values, axis=1) if values.dtype == bool else values.sum(axis=1)
    if usable is None and np.isfinite(totals).all():
        return np.array([np.full(len(values), values.shape[1]), totals], np.float64)
    present = np.isfinite(values) if usable is None else np.isfinite(values) & usable
    return np.array([present.sum(axis=1), np.where(present, values, 0).sum(axis=1)], np.float64)


@dataclass(frozen=True)
class Tally:
    reps: int
    count: Array
    mean_error: Array
    spread: Array
    """The sum of squares about the mean."""
    fourth: Array
    """The sum of the errors' fourth powers."""
    rates: Array
    """Count and total of the standard errors, the coverings and the rejections."""
    distance: Array
    """Count, total and total square of ‖θ̂ - θ₀‖."""
    reasons: Counter[str]

    @staticmethod
    def of(draws: Draws, truth: Array, vector: int) -> Tally:
        """θ is the first `vector` parameters."""
        errors, usable = draws.estimate - truth[:, None], None
        count, total = _counted(errors, None)
        if count.min(initial=errors.shape[1]) < errors.shape[1]:
            usable = np.isfinite(errors)
        squares, mean = (
            np.square(errors if usable is None else np.where(usable, errors, 0)),
            total / np.maximum(count, 1),
        )
        norms = squares[:vector].sum(axis=0)
        norms = norms if usable is None else norms[usable[:vector].all(axis=0)]
        errors -= mean[:, None]
        errors = errors if usable is None else np.where(usable, errors, 0)
        rates = np.array([_counted(values, usable) for values in (draws.se, draws.covered, draws.rejected)])
        spread, fourth = np.einsum("ij,ij->i", errors, errors), np.einsum("ij,ij->i", squares, squares)
        return Tally(
            errors.shape[1],
            count,
            mean,
            spread,
            fourth,
            rates,
            np.array([len(norms), np.sqrt(norms).sum(), norms.sum()]),
            draws.reasons,
        )

    def __add__(self, other: Tally) -> Tally:
        count, gap = self.count + other.count, other.mean_error - self.mean_error
        share = other.count / np.maximum(count, 1)
        spread = self.spread + other.spread + gap * gap * self.count * share
        sums = self.fourth + other.fourth, self.rates + other.rates, self.distance + other.distance
        return Tally(
            self.reps + other.reps, count, self.mean_error + gap * share, spread, *sums, self.reasons + other.reasons
        )

    @staticmethod
    def stacked(parts: list[Tally]) -> Tally:
        """Tallies of different parameters as one. The first has θ and the reasons."""
        return replace(
            parts[0],
            **{name: np.concatenate([getattr(part, name) for part in parts], axis=-1) for name in _PER_PARAMETER},
        )

    def first(self, size: int) -> Tally:
        return replace(self, **{name: getattr(self, name)[..., :size] for name in _PER_PARAMETER})

    def columns(self, truth: Array) -> dict[str, Array]:
        """With the Monte Carlo errors of Morris, White and Crowther (2019)."""
        n = np.where(self.count > 0, self.count, np.nan)
        with np.errstate(all="ignore"):
            bias, sd = self.mean_error + 0 * n, np.sqrt(self.spread / (n - 1))
            mse = self.spread / n + bias * bias
            mean_se, coverage, rejection = self.rates[:, 1] / self.rates[:, 0]
            return {
                "truth": truth,
                "mean": truth + bias,
                "bias": bias,
                "bias_mcse": sd / np.sqrt(n),
                "sd": sd,
                "sd_mcse": sd / np.sqrt(2 * (n - 1)),
                "mean_se": mean_se,
                "rmse": np.sqrt(mse),
                "rmse_mcse": np.sqrt(np.maximum(self.fourth / n - mse * mse, 0) / (n - 1) / (4 * mse)),
                "coverage": coverage,
                "coverage_mcse": np.sqrt(coverage * (1 - coverage) / self.rates[1, 0]),
                "rejection": rejection,
                "rejection_mcse": np.sqrt(rejection * (1 - rejection) / self.rates[2, 0]),
                "failures": self.reps - self.count.astype(np.int64),
            }


def mean_with_error(count: float, total: float, square: float) -> tuple[float, float]:
    if count < 2:
        return (total if count else np.nan), np.nan
    return total / count, (max(square / count - (total / count) ** 2, 0) / (count - 1)) ** 0.5
