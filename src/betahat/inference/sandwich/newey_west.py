"""Newey and West's (1987) covariance for rows that are in the order of time, in one pass that keeps no rows."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce

import numpy as np

from betahat.arrays import Array
from betahat.errors import BetahatError, DataError
from betahat.inference.covariance import Covariance
from betahat.inference.sandwich.scores import BATCH_VALUES, Scores, slices
from betahat.linalg.products import cross_product
from betahat.linalg.rows import Block
from betahat.runtime.threads import add

_MOST_WORK = 1e13
"""The limit on rows x columns², which is some minutes of arithmetic."""


def default_lags(times: int) -> int:
    """Newey and West's (1994) rule for a series of this length."""
    return math.floor(4 * math.pow(times / 100, 2 / 9))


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


def in_row_order(scores: Scores, lags: int | None) -> Covariance:
    """Bartlett's weights 1 - j / (lags + 1) for rows j apart, with no prewhitening and no small-sample factor."""
    chosen, width = default_lags(scores.nobs) if lags is None else lags, len(scores.outer)
    if chosen >= scores.nobs:
        raise BetahatError(f"lags={chosen!r} must be a whole number from 0 to {scores.nobs - 1}.")
    if scores.rows.count * width**2 > _MOST_WORK:
        raise DataError(
            f"HAC in row order needs every dummy column, and {scores.rows.count:,} rows of {width:,} columns are too "
            "many. Give time=, with group= for a panel, or use cluster=."
        )

    def run(block: Block) -> _Run:
        x, multipliers, _ = scores.parts(block)
        return _Run.of(x.dense() * multipliers, chosen)

    def runs(block: Block) -> _Run:
        if block.freq is not None:
            raise BetahatError("Rows with frequencies have no order in time. Repeat the rows, or use another kind.")
        parts = slices(block.size, width, max(BATCH_VALUES // 8, width * max(width, 4 * chosen)))
        return reduce(add, map(run, map(block.take, parts))) if len(parts) > 1 else run(block)

    meat = scores.meat(scores.rows.reduce(runs, least=4 * chosen).products)
    return Covariance(scores.scale, scores.classical.df, f"Newey-West, {chosen} lags in row order", meat)
