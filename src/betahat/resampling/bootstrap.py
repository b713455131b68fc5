"""Check a request for the bootstrap, and draw its resamples."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.errors import BetahatError, check_choice, check_count, warn
from betahat.inference.sandwich.clusters import Clustering
from betahat.resampling.draws import ParametricResampler, Resampler
from betahat.resampling.results import Bootstrap, Original
from betahat.resampling.scheme import Scheme
from betahat.runtime.random_streams import root_seed

KINDS = ("pairs", "residual", "wild")
_TOLERATED_FAILURES = 0.05


def _check_validity(resampler: Resampler, kind: str, clustered: bool) -> None:
    if kind == "parametric" and not isinstance(resampler, ParametricResampler):
        raise BetahatError(f'kind="parametric" is for mixed models. Choose from: {", ".join(KINDS)}.')
    if kind in ("residual", "wild") and resampler.residuals is None:
        raise BetahatError(
            f'This model\'s residuals cannot stand for its errors, so kind="{kind}" is not valid. Use "pairs".'
        )
    if kind == "residual" and clustered:
        raise BetahatError('Residuals cannot be exchanged between clusters. Use kind="pairs" or "wild".')
    if kind == "pairs" and not clustered and resampler.dependent_rows:
        raise BetahatError(
            'The rows are correlated, so they cannot be drawn singly. Give cluster=, or use kind="residual".'
        )


def _units(resampler: Resampler, cluster: Any) -> tuple[Array | None, int]:
    """Each row's cluster, if any, and how many rows or clusters there are to draw from."""
    if cluster is None:
        return None, resampler.size
    clustering = Clustering.of(resampler.rows, cluster)
    if len(clustering.ways) > 1:
        raise BetahatError("The bootstrap takes one cluster column. For two, use robust().")
    codes, count = clustering.codes()
    if count < 2:
        raise BetahatError("All rows are in one cluster, so every resample would be the same. Use smaller clusters.")
    return codes if resampler.copies is None else codes[resampler.copies], count


def bootstrap(
    make: Callable[[], Resampler], original: Original, reps: int, kind: str, cluster: Any, seed: Any
) -> Bootstrap:
    """What `Fit.bootstrap` does. `make` gives the model's resampler."""
    check_count("reps", reps, 2)
    check_choice("kind", kind, (*KINDS, "parametric"))
    resampler = make()
    _check_validity(resampler, kind, cluster is not None)
    (codes, count), errors = _units(resampler, cluster), resampler.residuals
    if (df := resampler.df(original.estimates)) < 1:
        raise BetahatError("There are as many parameters as rows, so there is nothing to resample. Use fewer terms.")
    if kind == "residual" and errors is not None:
        errors = (errors - errors.mean() if resampler.mean_zero_errors else errors) * math.sqrt(count / df)
    scheme = Scheme(resampler, kind, codes, count, errors, root_seed(seed))
    draws, se = np.split(scheme.batches(reps, scheme.draw), [len(original.coef)], axis=1)
    draws = np.where(np.isfinite(original.coef) & np.isfinite(draws), draws, np.nan)
    result = Bootstrap(original, draws, scheme, se if se.size else None)
    if result.failures > _TOLERATED_FAILURES * reps:
        warn(result.failure_note())
    return result
