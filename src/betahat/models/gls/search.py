"""Estimate the parameters of an error covariance by REML or ML: where each search starts, and what it may not do.

`basis` is always S: a basis of the design followed by the least-squares residuals, as rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from betahat.arrays import Array
from betahat.errors import ConvergenceError, DataError, NotIdentifiedError, listing
from betahat.linalg.grouping import grouped_grams
from betahat.linalg.products import combine, cross_product
from betahat.models.gls.correlations import FAR, Correlation
from betahat.models.gls.covariances import ByGroup, ByPower, Correlated, Scaled
from betahat.models.gls.families import CorrelationCurve, CorrelationFamily, PowerCurve, VarianceFamily, VarianceGroups
from betahat.models.gls.unstructured import OverVisits, Visits
from betahat.models.reml.likelihood import Likelihood, Model
from betahat.models.reml.parameters import Block, Intervals, SemiDefinite, lower_triangle, theta_of
from betahat.models.reml.search import Maximum, SearchError, climb, highest, score

MANY_GROUPS = 500
"""With more variances than this, the matrix of their information is not formed: each is taken on its own."""
_COARSE = np.array([0.3, 0.8, 1.6, 3, FAR])
_FINE = np.array([0.1, 0.2, 0.35, 0.5, 0.7, 0.9, 1.1, 1.35, 1.6, 1.9, 2.3, 2.8, 3.5, 4.5, 6, FAR])
_FEW_ROWS = 2000  # up to which a likelihood may have narrow peaks, and a fine grid costs little
_STEEP = 0.5  # a deviance that still falls this fast at the end of a range has a singularity there, and no maximum
_LEAST_LOG_SPREAD = -15.0  # of a group against the widest: its variance is then rounding beside that group's
_TRUSTED_LOGS = 4.0  # how far log standard deviations may move before the Gram matrices are taken anew
_MOST_STEPS = 10_000


@dataclass(frozen=True)
class Estimate:
    """Where a search ended."""

    theta: Array
    likelihood: Likelihood
    maximum: Maximum | None
    """None for `MANY_GROUPS` variances."""
    free: Array
    """Which parameters are estimated, and not at the end of their range."""
    change: Array
    """The likelihood is in the basis S times this upper triangle."""

    @staticmethod
    def of(maximum: Maximum, change: Array) -> Estimate:
        return Estimate(theta_of(maximum.point), maximum.likelihood, maximum, _free(maximum.point), change)


def _free(point: list[Block]) -> Array:
    """A held matrix has its scale from σ², so its first entry counts as known."""
    return np.concatenate([b.free if isinstance(b, Intervals) else np.arange(len(b.values)) > 0 for b in point])


def estimate(
    correlation: CorrelationFamily | None, variance: VarianceFamily | None, basis: Array, reml: bool
) -> Estimate:
    """The highest maximum of the likelihood. The parameters of the correlation come first."""
    count, change = basis.shape[1], np.eye(len(basis))
    if isinstance(variance, VarianceGroups):
        variances, change, grams = _group_start(variance, basis, reml)
        if correlation is None:
            return _by_group(variance, variances, grams, reml, change)
        basis = combine(change, basis)
    if correlation is None:
        assert isinstance(variance, PowerCurve)
        return Estimate.of(_by_power(variance, basis, reml), change)
    if variance is None:
        return Estimate.of(_correlated(correlation, basis, reml), change)
    if isinstance(variance, PowerCurve):
        variances = Intervals.of(theta_of(_by_power(variance, basis, reml).point).clip(1 - FAR, FAR - 1), -FAR, FAR)
    elif len(variance.labels) > MANY_GROUPS:
        raise DataError(
            f"A correlation can be combined with at most {MANY_GROUPS} variances, not {len(variance.labels):,}. "
            "Pool groups."
        )
    features = variance.features
    (first,) = _correlated(correlation, basis * np.exp(-features.times(variances.values)), reml).point
    size, at = len(first.values), _correlation_at(correlation)
    model = Model(lambda theta: Scaled(at(theta[:size]), basis, features, theta[size:]), count, reml)
    starts = [first]
    if isinstance(correlation, CorrelationCurve) and correlation.given is None:
        low, *places, high = correlation.place(np.array([-FAR, -0.6, 1.5, 0.3, FAR])).tolist()
        starts = [Intervals.of([x], low, high) for x in [first.values[0], *places[: 3 * (count < _FEW_ROWS)]]]
    _check_determined(model, [starts[-1], variances], correlation, variance)
    best = _best(model, [[start, variances] for start in starts])
    return Estimate.of(_without_exact_rows(model, best, size if isinstance(variance, PowerCurve) else None), change)


def _correlation_at(family: CorrelationFamily) -> Callable[[Array], Correlation]:
    return partial(OverVisits, family) if isinstance(family, Visits) else lambda theta: family.at(float(theta[0]))


def _correlated(family: CorrelationFamily, basis: Array, reml: bool) -> Maximum:
    at = _correlation_at(family)
    if isinstance(family, Visits):
        # Starting from each visit's own variance, the first step of scoring is good whatever the visits' units.
        squares = np.bincount(family.visits, basis[-1] ** 2) / np.bincount(family.visits)
        squares = np.maximum(squares / squares.max(), math.exp(2 * _LEAST_LOG_SPREAD))
        start = SemiDefinite.of(np.diag(squares), float(squares.min()) / 100, held=True)
    summary = at(start.values if isinstance(family, Visits) else np.zeros(1)).summarise(basis)
    model = Model(lambda theta: Correlated(at(theta), basis, summary), basis.shape[1], reml)
    if isinstance(family, CorrelationCurve):
        if family.given is None:
            best = _on_curve(model, family.place, "rho", "as when the groups are also a term of the model")
            return _without_exact_rows(model, best)
        return _best(model, [[Intervals.of([family.given], -math.inf, math.inf).pinning(0)]])
    likelihood = _check_determined(model, [start], family, None)
    try:
        return highest(model, score(model, [start], likelihood))
    except SearchError:
        raise ConvergenceError(
            f"The covariance of the {len(family.labels)} visits tends to a singular matrix, where the likelihood has "
            "no maximum: too few groups have all visits, or one visit follows from the others. Use a structure with "
            "fewer parameters, such as [AR1(...), GroupVariances(...)], or leave out such a visit."
        ) from None


def _by_power(family: PowerCurve, basis: Array, reml: bool) -> Maximum:
    (feature,) = family.features.values
    assert feature is not None
    model = Model(partial(ByPower, basis, feature), basis.shape[1], reml)
    return _on_curve(
        model, lambda values: values, "power", "as when the terms fit exactly the rows where the column differs"
    )


def _on_curve(model: Model, place: Callable[[Array], Array], name: str, example: str) -> Maximum:
    """The highest maximum in one parameter, by a search from every peak on a grid that spans its whole range."""
    half = _FINE if model.nobs < _FEW_ROWS else _COARSE
    grid = np.unique(place(np.concatenate([-half, [0], half])))
    found = [model.at(np.array([x])) for x in grid]
    deviances = np.array([math.inf if own is None else own.deviance for own in found])
    inner = [own for own in found[1:-1] if own is not None]
    if all(abs(own.deviance - inner[0].deviance) < 1e-9 + 100 * (own.rounding + inner[0].rounding) for own in inner):
        raise NotIdentifiedError(
            f"The likelihood does not depend on {name}, {example}. Remove that term, or give {name}."
        )
    padded = np.concatenate([[math.inf], deviances, [math.inf]])
    peaks = np.flatnonzero((deviances < padded[:-2]) & (deviances <= padded[2:])).tolist()
    return _best(model, [[Intervals.of([grid[j]], grid[0], grid[-1])] for j in peaks], [found[j] for j in peaks])


def _best(model: Model, starts: list[list[Block]], known: list[Likelihood | None] | None = None) -> Maximum:
    """The highest of the maxima reached from the `starts`. A singularity counts only where there is no maximum."""
    found, failure = [], None
    for start, likelihood in zip(starts, known or [model.at(theta_of(start)) for start in starts], strict=True):
        try:
            found += [climb(model, start, likelihood)] if likelihood is not None else []
        except SearchError as error:
            failure = error
    if not (maxima := [own for own in found if own is not None]):
        raise failure or SearchError(starts[0], math.inf)
    return min(maxima, key=lambda maximum: (_end_slopes(maximum).any(), maximum.likelihood.deviance))


def _end_slopes(maximum: Maximum) -> Array:
    """How fast the deviance still falls in each parameter that has run to a singularity of the likelihood."""
    ends = [b.at_end & (b.values != 0) if isinstance(b, Intervals) else 0 * b.values for b in maximum.point]
    slopes = np.abs(maximum.likelihood.gradient) * np.concatenate(ends)
    return np.where(slopes > _STEEP, slopes, 0)


def _without_exact_rows(model: Model, maximum: Maximum, count: int | None = None) -> Maximum:
    """The maximum without the dimensions in which the errors are exactly 0, as in a group whose response is constant.

    Those would count as residuals of 0, and make the other variances too small. At the end of their range the first
    `count` parameters are log standard deviations, so each such dimension adds 2 to the slope of the deviance.
    """
    lost = min(round(_end_slopes(maximum)[:count].sum() / 2), maximum.likelihood.df - 1)
    if not lost:
        return maximum
    point = [
        replace(b, low=b.low - b.at_end, high=b.high + b.at_end, pinned=~b.free) if isinstance(b, Intervals) else b
        for b in maximum.point
    ]
    return _best(replace(model, nobs=model.nobs - lost), [point])


def _check_determined(
    model: Model, point: list[Block], correlation: CorrelationFamily | None, variance: VarianceFamily | None
) -> Likelihood:
    """The likelihood at `point`, if the design determines every free parameter."""
    if (likelihood := model.at(theta_of(point))) is None:
        raise SearchError(point, math.inf)
    if not len(lost := likelihood.undetermined(free=_free(point))):
        return likelihood
    names = [] if correlation is None else ["rho"]
    if isinstance(correlation, Visits):
        pairs = [
            (correlation.labels[j], correlation.labels[i])
            for i, j in zip(*lower_triangle(len(correlation.labels)), strict=True)
        ]
        names = [f"the variance of visit {a}" if a == b else f"the covariance of visits {a} and {b}" for a, b in pairs]
    names += (
        [f"the variance of group {label!r}" for label in variance.labels]
        if isinstance(variance, VarianceGroups)
        else ["power"]
    )
    named = listing((names[i] for i in np.roll(lost, int(variance is not None))), 4)
    raise NotIdentifiedError(
        f"The data cannot determine {named}: no rows show it, or the terms fit those rows exactly. "
        "Pool levels, or use a structure with fewer parameters."
    )


def _group_grams(groups: VarianceGroups, basis: Array) -> Array:
    return np.ascontiguousarray(np.moveaxis(grouped_grams(groups.codes, len(groups.labels), basis), -1, 0))


def _group_start(groups: VarianceGroups, basis: Array, reml: bool) -> tuple[Intervals, Array, Array]:
    """Log standard deviations near the maximum for independent rows, a change of basis that suits them, and the
    groups' Gram matrices in that basis.

    Each variance is in turn its group's residual sum of squares over its share of the degrees of freedom. Where the
    variances drift far apart, the basis is made orthonormal under them, so that a small one keeps its digits.
    """
    sizes, grams, change = np.bincount(groups.codes), _group_grams(groups, basis), np.eye(len(basis))
    if (exact := sizes - np.trace(grams[:, :-1, :-1], axis1=1, axis2=2) < 1e-9).any():
        raise NotIdentifiedError(
            f"The variance of group {groups.labels[int(exact.argmax())]!r} cannot be estimated: "
            "the model fits its rows exactly. Pool it with another group, or leave it out."
        )
    logs = base = np.zeros(len(sizes))
    for _ in range(_MOST_STEPS if len(sizes) > MANY_GROUPS else 30):
        weights = np.exp(-2 * logs)
        whitener = np.linalg.inv(np.linalg.cholesky(np.tensordot(weights, grams, 1))).T
        shares = sizes - reml * weights * np.tensordot(grams, whitener[:, :-1] @ whitener[:, :-1].T, 2)
        new = np.log(np.maximum(grams @ whitener[:, -1] @ whitener[:, -1], 1e-300) / np.maximum(shares, 1e-12)) / 2
        new = np.maximum(new - new.max(), np.maximum(logs - _TRUSTED_LOGS, _LEAST_LOG_SPREAD))
        moved, logs = np.abs(new - logs).max(), new
        if np.abs(logs - base).max() >= _TRUSTED_LOGS:
            rows = combine(change, basis)
            change = change @ np.linalg.inv(np.linalg.cholesky(cross_product(rows, np.exp(-2 * logs)[groups.codes]))).T
            grams, base = _group_grams(groups, combine(change, basis)), logs
        if moved < (1e-10 if len(sizes) > MANY_GROUPS else 1e-2):
            break
    if len(sizes) > MANY_GROUPS and moved > 1e-6:
        raise ConvergenceError("The group variances did not converge, as when one tends to 0. Pool small groups.")
    # Only the ratios of the variances matter, so the largest is held.
    low = np.maximum(logs - 2 * _TRUSTED_LOGS, _LEAST_LOG_SPREAD)
    return Intervals.of(logs, low, -_LEAST_LOG_SPREAD).pinning(int(logs.argmax())), change, grams


def _by_group(groups: VarianceGroups, start: Intervals, grams: Array, reml: bool, change: Array) -> Estimate:
    model = Model(partial(ByGroup, grams, np.bincount(groups.codes)), len(groups.codes), reml)
    if len(groups.labels) > MANY_GROUPS:
        likelihood = Likelihood(model.covariance(start.values), model.nobs, reml)
        lost = round(np.maximum(likelihood.gradient, 0) @ start.at_end / 2)
        return Estimate(
            start.values, Likelihood(likelihood.covariance, model.nobs - lost, reml), None, start.free, change
        )
    equal = Intervals.of(np.zeros(start.size), -1, 1).pinning(0)
    if np.ptp(start.values) < _TRUSTED_LOGS:
        _check_determined(model, [equal], None, groups)
    return Estimate.of(_without_exact_rows(model, _best(model, [[start]])), change)
