"""Correct a generalised linear model for having few rows to each absorbed effect: the incidental parameter problem.

With T binary responses to an effect, the coefficients are too large by about 1 / T, however many effects there are. The
corrected ones solve scores that are adjusted to have a mean of 0:

- A short level of the largest term is conditioned on its number of successes. Under the logit link that removes its
  effect exactly (Chamberlain, 1980). Under another, the effect is set where that number is the expected one, and
  matters little.
- Any other effect adds h μ''/(2μ') to the score of a row that has the leverage h on it, which removes the bias of the
  order 1 / T (Firth, 1993; Fernández-Val and Weidner, 2016).

A negative binomial's coefficients are nearly unbiased, but its θ is too large, and so their variance is too small.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from betahat.arrays import Array
from betahat.inference.bias_correction import Corrected
from betahat.linalg.crosstab import LevelColumns
from betahat.linalg.grouping import equal_sized_groups
from betahat.linalg.least_squares import length
from betahat.models.absorbed.newton import ACCURACY, Newton
from betahat.models.absorbed.problem import Problem

TOLERATED_BIAS = 0.3
"""A bias of so many standard errors lets a 95% interval miss 6% of the time."""
LINKS = ("logit", "probit", "cloglog", "cauchit")
"""Those under which a mean cannot reach the edge of its range."""
_LONGEST_CONDITIONED = 30
"""The rows of a level beyond which the adjustment is as good as conditioning, whose work grows with their square."""
_CERTAIN = 1e-13
"""A chance this near to 0 or 1 is taken as no nearer."""
_SETTLED = 1e-8
"""A step of the coefficients, in standard errors, that ends the search."""
_NEARLY_SETTLED = 1e-3
"""One that is accepted as the last. Effects that the rows hardly determine can keep drifting."""
_NUDGE = 1e-7
"""The change in log-odds whose difference quotient gives a derivative to about as many digits."""
_MOST_STEPS = 200
_LONGEST_STEP = 2.0
"""In a row's linear predictor. The adjusted scores belong to no likelihood, so no line search can check a step."""


def conditional_means(log_odds: Array, successes: Array) -> Array:
    """Each row's chance of success, given its level's number of `successes`. `log_odds` is rows x levels."""
    (size, count), p, q = log_odds.shape, special.expit(log_odds), special.expit(-log_odds)
    # `rest[t, k]` is the chance that the rows from t on bring k successes up to the total.
    rest = np.zeros((size + 1, size + 2, count))
    rest[size, successes, np.arange(count)] = 1
    for t in reversed(range(size)):
        rest[t, : t + 1] = q[t] * rest[t + 1, : t + 1] + p[t] * rest[t + 1, 1 : t + 2]
    before, joint = np.zeros((size + 1, count)), np.empty((size, count))
    before[0] = 1
    for t in range(size):
        succeeded = before[: t + 1] * p[t]
        joint[t] = np.einsum("kl,kl->l", succeeded, rest[t + 1, 1 : t + 2])
        before[: t + 1] *= q[t]
        before[1 : t + 2] += succeeded
    return np.asarray(joint / rest[0, 0])


def _leverage(term: LevelColumns, weights: Array) -> Array:
    """Each row's leverage on one term alone. A level's slopes are centred, so they count as orthogonal."""
    total = np.zeros(len(weights))
    for values in term.values:
        squares = weights if values is None else weights * values * values
        sums = term.sums(squares).take(term.codes)
        total += np.divide(squares, sums, out=np.zeros(len(sums)), where=sums > 0)
    return total


@dataclass(frozen=True)
class _AdjustedScores:
    problem: Problem
    effects: int
    """The rank of the absorbed terms."""
    units: Array | float
    """What one row's score is multiplied by: the dispersion, or a sampling weight."""
    largest: LevelColumns
    short_levels: list[tuple[Array, Array]]
    """The levels that are conditioned on, in batches: their rows' places as rows x levels, and their successes."""

    @staticmethod
    def of(problem: Problem, effects: int, units: Array | float) -> _AdjustedScores:
        largest, y, short = max(problem.terms, key=lambda term: term.width), problem.y, []
        is_single = problem.weights is None or np.array_equal(problem.weights, units)
        is_binary = problem.family.fixed_dispersion and is_single and np.isin(y, (0, 1)).all()
        if is_binary and len(largest.values) == 1 and largest.values[0] is None:
            for _, places in equal_sized_groups(largest.codes, largest.size, _LONGEST_CONDITIONED):
                if places.shape[1] <= _LONGEST_CONDITIONED:
                    short.append((places.T, y[places].sum(axis=1).astype(np.intp)))
        return _AdjustedScores(problem, effects, units, largest, short)

    def _within_range(self, linear: Array) -> Array:
        """A link's slopes grow without bound in its tails, where a row is as good as certain anyway."""
        return np.clip(linear, *self.problem.family.link.forward(np.array([_CERTAIN, 1 - _CERTAIN])))

    def _log_odds(self, linear: Array) -> tuple[Array, Array]:
        """The rows' log-odds, and their slopes in the linear predictor."""
        if (link := self.problem.family.link).logs is None:
            return linear, np.ones(linear.shape)
        log_mean, log_rest, log_slope = link.logs(self._within_range(linear))
        return log_mean - log_rest, np.exp(log_slope - log_mean - log_rest)

    def _prior(self, places: Array) -> Array | float:
        return 1.0 if self.problem.weights is None else self.problem.weights[places]

    def _conditioned(self, linear: Array, places: Array, successes: Array) -> tuple[Array, Array, Array]:
        """For short levels: the scores given the successes, their weights, and the step that each effect needs."""
        (log_odds, slopes), prior = self._log_odds(linear[places]), self._prior(places)
        given, plain = conditional_means(log_odds, successes), special.expit(log_odds)
        variances = np.maximum(given * (1 - given), _CERTAIN)
        # Hájek's (1964) approximation of the rows' covariance given their total, which is exact for two.
        weights = slopes * slopes * variances / (1 - np.minimum(variances / variances.sum(axis=0), 0.5))
        steps = (successes - plain.sum(axis=0)) / ((slopes * plain * (1 - plain)).sum(axis=0) + ACCURACY)
        return prior * slopes * (self.problem.y[places] - given), prior * weights, np.clip(steps, -1, 1)

    def put_into(self, newton: Newton) -> Array:
        """Leaves the scores and their slopes in `newton`. Gives the weights of the estimates' covariance."""
        problem, largest, newton.deviance = self.problem, self.largest, newton.evaluate(newton.linear, observed=False)
        scores, weights, steps = newton.scores, newton.information, np.full(len(newton.linear), math.nan)
        for places, successes in self.short_levels:
            scores[places], weights[places], steps[places] = self._conditioned(newton.linear, places, successes)
        own, is_short = _leverage(largest, weights), ~np.isnan(steps)
        others = sum((_leverage(term, weights) for term in problem.terms if term is not largest), 0 * own)
        # Terms overlap, at least in the constant, and the leverages have to add up to the rank.
        others *= max(self.effects - own.sum(), 0) / (others.sum() or 1)
        leverage, covariance_weights = self.units * (np.where(is_short, 0, own) + others), weights.copy()
        scores += leverage * problem.family.link.bend(self._within_range(newton.linear)) / 2
        weights *= 1 + (leverage if problem.weights is None else leverage / problem.weights)
        if self.short_levels:
            unwanted = (largest.sums(scores) / largest.sums(weights)).take(largest.codes)
            scores += np.where(is_short, weights * (steps - unwanted), 0)
        return covariance_weights

    def information(self, newton: Newton, weights: Array) -> Array:
        """That of the coefficients, from the `weights`, except that short levels have their exact one."""
        newton.transform(weights, self.problem.solver(weights))
        moved = newton.columns * weights
        for places, successes in self.short_levels:
            log_odds, slopes = self._log_odds(newton.linear[places])
            given = conditional_means(log_odds, successes)
            for column, own in zip(newton.columns, moved, strict=True):
                nudge = _NUDGE / (np.abs(along := slopes * column[places]).max() or 1)
                change = conditional_means(log_odds + nudge * along, successes) - given
                own[places] = self._prior(places) * slopes * change / nudge
        information = newton.columns @ moved.T
        return np.asarray((information + information.T) / 2)


def corrected_binomial(problem: Problem, coef: Array, effects: Array, rank: int, units: Array | float) -> Corrected:
    """From the maximum at `coef` and `effects`. The `problem` has orthonormal columns, and effects of this `rank`."""
    adjusted, newton = _AdjustedScores.of(problem, rank, units), Newton(problem)
    trials = len(problem.y) if problem.weights is None else float((problem.weights / units).sum())
    conditioned = sum(places.shape[1] for places, _ in adjusted.short_levels)
    shrinkage = (1 - conditioned / trials) / (1 + (rank - conditioned) / trials)
    newton.start_at(shrinkage * coef, shrinkage * effects)
    noise, share, before = float(np.mean(units)), 1.0, np.zeros(len(problem.y))
    for left in reversed(range(_MOST_STEPS)):
        weights, step = adjusted.put_into(newton), newton.step()
        if length(step.coef) <= (_SETTLED if left else _NEARLY_SETTLED) * math.sqrt(noise) and step.size < 1e-3:
            if not (np.linalg.eigvalsh(information := adjusted.information(newton, weights)) > 0).all():
                break
            # Strong effects shrink more. Near 0 the ratio of the two estimates says nothing, so it starts from 1 - 1/T.
            shrinkage = (newton.coef @ coef + noise * shrinkage) / (coef @ coef + noise)
            return Corrected(coef - newton.coef, np.linalg.inv(information), float(shrinkage))
        # The slopes are only approximate. A step that turns most of the last one back shows that they are too small.
        turns_back = (weights * before) @ (2 * step.linear + before) < 0
        share, before = share / 2 if turns_back else min(1.2 * share, 1), step.linear
        newton.move(step, min(share, _LONGEST_STEP / max(np.abs(step.linear).max(), ACCURACY)))
    return Corrected(np.full(len(coef), math.nan), np.eye(len(coef)), shrinkage)


def corrected_dispersion(newton: Newton, rank: int, df: int) -> Corrected:
    """Pearson's dispersion, as a quasi-likelihood has it, makes up for a θ that is too large."""
    return Corrected(np.zeros(rank), np.eye(rank) * max(newton.pearson() / df, 1), 1.0)
