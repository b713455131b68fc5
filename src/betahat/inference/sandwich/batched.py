"""The sandwiches of least squares for many responses at once, as a simulation needs them.

An estimate is Σ wᵢyᵢ with weights that the design alone decides. So each kind of covariance of two estimates is a fixed
weighting of the products of the residuals, and one matrix product gives it for all responses.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.inference.sandwich.hc import leverage_divisor
from betahat.inference.sandwich.newey_west import default_lags
from betahat.inference.sandwich.scores import LEVERAGE_ONE
from betahat.linalg.batched import apply

_DEPENDENCE = 1e-14
"""The squared share of an estimate's weights on rows of leverage 1 that rounding can explain."""


@dataclass(frozen=True)
class BatchedSandwich:
    """For m pairs of estimates. Arrays may have a leading axis of replications, where each has its own design."""

    by_lag: list[Array]
    """The m x (n - j) weights of the products of residuals j rows apart."""

    @staticmethod
    def of(kind: str, basis: Any, left: Any, right: Any) -> BatchedSandwich:
        """`kind` is "HC0" to "HC4" or "HAC", `basis` is r x n and orthonormal, and the pairs' weights are m x n."""
        products, (rank, size) = left * right, basis.shape[-2:]
        if kind in ("HC2", "HC3", "HC4"):
            leverage = np.square(basis).sum(axis=-2, keepdims=True)
            sizes = np.abs(products)
            unknown = (sizes * (leverage >= 1 - LEVERAGE_ONE)).sum(axis=-1) > _DEPENDENCE * sizes.sum(axis=-1)
            products = np.where(unknown[..., None], np.nan, products / leverage_divisor(kind, leverage, size / rank))
        lags = default_lags(size) if kind == "HAC" else 0
        lagged = [
            (1 - j / (lags + 1)) * (left[..., j:] * right[..., :-j] + left[..., :-j] * right[..., j:])
            for j in range(1, lags + 1)
        ]
        return BatchedSandwich([products * (size / (size - rank)) if kind == "HC1" else products, *lagged])

    def covariances(self, residuals: Array) -> Array:
        """m x replications, from n x replications residuals."""
        size = len(residuals)
        return np.asarray(sum(apply(each, residuals[j:] * residuals[: size - j]) for j, each in enumerate(self.by_lag)))
