"""The search for the highest maximum of a likelihood, which may lie on an edge or be one of several peaks."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import suppress
from itertools import tee

import numpy as np

from betahat.arrays import Array
from betahat.errors import ConvergenceError
from betahat.linalg.rows import Block, join
from betahat.models.glm.batched import maximise_batch
from betahat.models.glm.edge import is_near_edge, maximum_with_edge, start_in_range
from betahat.models.glm.families import Family
from betahat.models.glm.likelihood import Likelihood, Maximum, State

_HIGHER = 1e-7
"""Another peak is higher if it lowers the deviance by this share."""
_PEAK_PRECISION = 1e-9
"""The share of the deviance to which each start is climbed: enough to tell the peaks apart."""
_UNSEEN = 1e-10
"""A direction with less than this share of the largest effect on the sample has no rows there."""
_RIDGE = 1e-12
"""Keeps a start finite where the random weights leave a direction without any."""

# The effort spent on the search for other peaks.
_SAMPLE_ROWS = 1000
_MOST_COLUMNS = 60
_MOST_STARTS, _FEWEST_STARTS = 150, 12
_START_VALUES = 6000


def find_maximum(
    likelihood: Likelihood,
    starts: Iterable[Array | State],
    free: Array | None = None,
    patient: bool = False,
    precision: float | None = None,
) -> Maximum:
    """As `Likelihood.maximise`, but it also finds a start in range, a maximum on the edge, and a higher peak."""
    start = _start(likelihood, starts, free)
    found, failure = None, None
    try:
        found = local_maximum(likelihood, [start], free, patient, precision)
    except ConvergenceError as error:
        failure = error
    if not likelihood.outcome.family.concave and not (found and found.crawling):
        with suppress(ConvergenceError):
            if (
                other := _other_peak(likelihood, start.point if found is None else found.state.point, free)
            ) is not None:
                rival = local_maximum(likelihood, [other], free, patient, precision)
                found = rival if found is None or rival.objective < found.objective else found
    if found is None:
        assert failure is not None
        raise failure
    return found


def local_maximum(
    likelihood: Likelihood,
    starts: Iterable[Array | State],
    free: Array | None = None,
    patient: bool = False,
    precision: float | None = None,
) -> Maximum:
    """As `find_maximum`, without the search for a higher peak."""
    start = _start(likelihood, starts, free)
    if not likelihood.outcome.family.has_edge:
        return likelihood.maximise([start], free, patient, precision)
    with suppress(ConvergenceError):
        if not is_near_edge(likelihood, (found := likelihood.maximise([start], free, patient, precision)).state.point):
            return found
    return maximum_with_edge(likelihood, start.point, free, patient)


def _start(likelihood: Likelihood, starts: Iterable[Array | State], free: Array | None) -> State:
    """The first start that is in range, or else one made from the first."""
    starts, again = tee(starts)
    family, state = likelihood.outcome.family, likelihood.first_in_range(starts)
    if state is None and family.limits != (-math.inf, math.inf):
        first = next(again)
        state = start_in_range(likelihood, first.point if isinstance(first, State) else first, free)
    if state is None:
        raise ConvergenceError(
            f"No coefficients keep the {family.name} mean in its range under the {family.link_name} link. "
            'Add an intercept, or use a link such as "log" or "logit".'
        )
    return state


def sample_of(likelihood: Likelihood) -> Block:
    """All the rows if they are few, and else a sample spread evenly over them. Separated rows are left out."""
    share, separation = _SAMPLE_ROWS / likelihood.rows.count, likelihood.outcome.separation
    sample = join(likelihood.rows.reduce(lambda block: [block if share > 0.5 else block.sampled(share)]))
    return sample if separation is None else sample.take(np.flatnonzero(separation.sides(sample) == 0))


def _other_peak(likelihood: Likelihood, point: Array, free: Array | None) -> Array | None:
    """A point near a higher peak than the one that `point` leads to, if climbing from scattered starts finds one."""
    axes = np.eye(len(point)) if free is None else free
    if not 0 < axes.shape[1] <= _MOST_COLUMNS:
        return None
    sample, family = sample_of(likelihood), likelihood.outcome.family
    y, weights = likelihood.outcome.observed(sample)
    weights = np.ones(len(y)) if weights is None else weights
    sample, y, weights = sample.take(np.flatnonzero(weights)), y[weights > 0], weights[weights > 0]
    # The search moves from `point` in coordinates that are orthonormal on the sample.
    turn, sizes, x = np.linalg.svd(sample.x.times(likelihood.subspace.lift(axes)), full_matrices=False)
    if not (seen := sizes > _UNSEEN * sizes.max(initial=0)).any():
        return None
    x, eta = x[seen], likelihood.linear_predictor(sample, point)
    ends, deviances, _ = maximise_batch(
        family, x, y, _scattered_starts(family, x, y, weights, eta), weights, eta, _PEAK_PRECISION
    )
    if not deviances[best := deviances.argmin()] < (1 - _HIGHER) * deviances[0]:
        return None
    return np.asarray(point + axes @ (turn[:, seen] @ (ends[best] / sizes[seen])))


def _scattered_starts(family: Family, x: Array, y: Array, weights: Array, eta: Array) -> Array:
    """Moves from the linear predictor `eta`: none, and then to fits that pass close to a few random rows each.

    A second peak arises where the fit can favour some rows and give up others. Each start is therefore a least-squares
    fit of the linked responses under very unequal random weights, drawn back towards `eta` until it is in range.
    """
    rng, count = np.random.default_rng(0), min(max(_START_VALUES // len(y), _FEWEST_STARTS), _MOST_STARTS)
    target = family.start(y, weights)
    information = np.nan_to_num(family.rows(y, target)[2], nan=0, posinf=0)
    emphasis = weights * rng.exponential(size=(count, len(y))) ** -rng.uniform(1, 4, (count, 1))
    emphasis[::2] *= information
    weighted = x * (emphasis / emphasis.sum(axis=1, keepdims=True))[:, None]
    # A binary response lies far beyond its starting value, so the fits to it are stretched.
    stretch = rng.uniform(1, 8, (count, 1)) if family.kind == "binomial" else 1.0
    wanted = np.nan_to_num(stretch * target - eta, nan=0, posinf=0, neginf=0)
    moves = np.linalg.solve(weighted @ x.T + _RIDGE * np.eye(len(x)) / len(y), weighted @ wanted[..., None])[..., 0]
    if family.limits[0] == 0:
        moves /= np.maximum((moves @ x / -eta).max(axis=1, keepdims=True) / 0.98, 1)
    return np.vstack([np.zeros(len(x)), moves])
