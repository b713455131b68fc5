"""Sandwich covariances, written once over a model's scores, bread and leverage."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.errors import BetahatError, check_choice
from betahat.inference.covariance import Covariance, probes_of
from betahat.inference.sandwich.clusters import CLUSTER_KINDS, cluster_covariance
from betahat.inference.sandwich.scores import LEVERAGE_ONE, Scores
from betahat.linalg.matrices import DenseMatrix, QuadraticForm, resolved
from betahat.linalg.panels import blas_threads_on
from betahat.linalg.products import cross_product
from betahat.linalg.rows import Block

HC_KINDS = ("HC0", "HC1", "HC2", "HC3", "HC4")


def robust_covariance(scores: Callable[[], Scores], kind: str | None, cluster: Any, lags: int | None) -> Covariance:
    chosen = kind is not None
    if kind is None:
        kind = "CR1" if cluster is not None else "HAC" if lags is not None else "HC3"
    kind = kind.upper() if isinstance(kind, str) else kind
    check_choice("kind", kind, (*HC_KINDS, *CLUSTER_KINDS, "HAC"))
    if (cluster is not None) != (kind in CLUSTER_KINDS):
        raise BetahatError(
            f'"{kind}" needs cluster=, a column that names each row\'s cluster.'
            if cluster is None
            else f'cluster= goes with the kinds "CR1", "CR2" and "CR3", not "{kind}".'
        )
    if lags is not None and kind != "HAC":
        raise BetahatError(f'lags= goes with the kind "HAC", not "{kind}".')
    model = scores()
    if model.no_leverage and kind == "HC3" and not chosen:
        kind = "HC0"
    if model.no_leverage and kind in ("HC2", "HC3", "HC4", "CR2", "CR3"):
        raise BetahatError(
            f'{kind} corrects for leverage, which {model.no_leverage}. Use "HC0", "HC1", "CR1" or bootstrap().'
        )
    with blas_threads_on(model.root):
        if kind in CLUSTER_KINDS:
            covariance = cluster_covariance(model, kind, cluster)
        else:
            covariance = _newey_west(model, lags) if kind == "HAC" else _heteroskedastic(model, kind)
    # Residuals that are all zero, or all forced to be, leave nothing to estimate a variance from.
    if model.scale == 0 or model.nobs <= model.rank:
        return replace(model.classical, label=covariance.label, df=covariance.df)
    parts = [probes_of(part) for part in (covariance.unknown, model.classical.unknown) if part is not None]
    return replace(covariance, unknown=probes_of(np.hstack(parts)) if parts else None, is_sandwich=True)


def leverage_divisor(kind: str, leverage: Array, rows_per_column: float) -> Array:
    """What HC2, HC3 or HC4 divides a squared residual by; infinite at leverage 1."""
    rest = 1 - leverage
    if rest.min(initial=1) <= LEVERAGE_ONE:
        rest[rest <= LEVERAGE_ONE] = np.inf
    if kind == "HC4":
        return np.asarray(rest ** np.minimum(4, rows_per_column * leverage))
    return rest if kind == "HC2" else rest * rest


def default_lags(nobs: int) -> int:
    return math.floor(4 * math.pow(nobs / 100, 2 / 9))


def _heteroskedastic(scores: Scores, kind: str) -> Covariance:
    rotation, rank, nobs = scores.rotation, scores.rank, scores.nobs
    form = None if rotation else QuadraticForm(scores.outer)

    def products(block: Block) -> tuple[Any, list[Any]]:
        """The Gram matrix of the scores, and that of any rows of leverage 1 in orthonormal coordinates."""
        x: Any
        x, multipliers, weights = (rotation.of(block.x), *scores.scaled(block)) if rotation else scores.parts(block)
        squares = multipliers * multipliers if block.freq is None else multipliers * multipliers / block.freq
        if kind in ("HC0", "HC1"):
            return x.gram(squares), []
        leverage, unknown = x.squares() if rotation else x.quadratic(form), []
        if weights is not None:
            leverage *= weights if block.freq is None else weights / block.freq
        if leverage.max(initial=0) >= 1 - LEVERAGE_ONE:
            rows = np.flatnonzero(leverage >= 1 - LEVERAGE_ONE)
            alone = rotation.of(block.x.take(rows)) if rotation else DenseMatrix(x.take(rows).times(scores.outer))
            unknown = [alone.gram(np.ones(len(rows)) if weights is None else weights[rows])]
        squares /= leverage_divisor(kind, leverage, nobs / max(rank, 1))
        return x.gram(squares), unknown

    def merge(a: tuple[Any, list[Any]], b: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
        return a[0] + b[0], [a[1][0] + b[1][0]] if a[1] and b[1] else a[1] or b[1]

    gram, unknown = scores.rows.reduce(products, merge)
    meat = gram if rotation else scores.meat(resolved(gram))
    if kind == "HC1":
        meat = meat * (nobs / max(nobs - rank, 1))
    return Covariance(scores.scale, scores.classical.df, kind, meat, unknown[0] if unknown else None)


@dataclass(frozen=True)
class _Run:
    """Consecutive rows' Bartlett-weighted products, with the scores at both ends that later merges need."""

    products: Array
    head: Array
    tail: Array
    lags: int

    @staticmethod
    def products_of(rows: Array, lags: int) -> Array:
        """Bartlett's weights are the overlap of two windows, so all lags together cost one Gram matrix."""
        size = rows.shape[1]
        running = np.zeros((len(rows), size + 2 * lags + 1))
        np.cumsum(rows, axis=1, out=running[:, lags + 1 : lags + 1 + size])
        running[:, lags + 1 + size :] = running[:, lags + size, None]
        return cross_product(running[:, lags + 1 :] - running[:, : -lags - 1]) / (lags + 1)

    @staticmethod
    def of(rows: Array, lags: int) -> _Run:
        return _Run(_Run.products_of(rows, lags), rows[:, :lags].copy(), _last(rows, lags).copy(), lags)

    def __add__(self, other: _Run) -> _Run:
        lags = self.lags
        seam = np.hstack([self.tail, other.head])
        across = self.products_of(seam, lags) - self.products_of(self.tail, lags) - self.products_of(other.head, lags)
        head, tail = np.hstack([self.head, other.head]), np.hstack([self.tail, other.tail])
        return _Run(self.products + other.products + across, head[:, :lags], _last(tail, lags), lags)


def _last(rows: Array, count: int) -> Array:
    return rows[:, max(rows.shape[1] - count, 0) :]


def _newey_west(scores: Scores, lags: int | None) -> Covariance:
    chosen = default_lags(scores.nobs) if lags is None else lags
    if not isinstance(chosen, numbers.Integral) or not 0 <= chosen < scores.nobs:
        raise BetahatError(f"lags={chosen!r} must be a whole number from 0 to {scores.nobs - 1}.")

    def run(block: Block) -> _Run:
        if block.freq is not None:
            raise BetahatError("Rows with frequencies have no order in time. Repeat the rows, or use another kind.")
        x, multipliers, _ = scores.parts(block)
        return _Run.of(x.dense() * multipliers, int(chosen))

    meat = scores.meat(scores.rows.reduce(run, least=4 * int(chosen)).products)
    return Covariance(scores.scale, scores.classical.df, f"Newey-West, {chosen} lags", meat)
