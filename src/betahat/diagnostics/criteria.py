"""Criteria for choosing between least-squares fits."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from betahat.arrays import label_index, series
from betahat.diagnostics.influence import Deletion
from betahat.inference.linear import LeastSquares

if TYPE_CHECKING:
    import pandas as pd


def criteria(
    solved: LeastSquares, loglik: float, aic: float, bic: float, count: int, deletion: Callable[[], Deletion]
) -> pd.Series[float]:
    """`count` includes the variance."""
    n, rank, df = solved.nobs, solved.rank + solved.absorbed, solved.df
    values = {
        "adj_r2": solved.adj_r2,
        "aic": aic,
        "aicc": aic + 2 * count * (count + 1) / (n - count - 1) if n > count + 1 else math.nan,
        "bic": bic,
        "press": deletion().press(),
        "gcv": n * solved.sigma * solved.sigma / df if df else math.nan,
        "aic_per_obs": (-2 * loglik + 2 * rank) / n,
        "sc_per_obs": (-2 * loglik + rank * math.log(n)) / n,
    }
    return series(np.array(list(values.values())), label_index(tuple(values), "criterion"))
