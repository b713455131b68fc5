"""HC0 to HC4: sandwich covariances for independent rows of unequal variance."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.inference.covariance import Covariance, joined_unknowns
from betahat.inference.sandwich.scores import LEVERAGE_ONE, Scores
from betahat.linalg.matrices import DenseMatrix, QuadraticForm, resolved
from betahat.linalg.rows import Block


def leverage_divisor(kind: str, leverage: Array, rows_per_column: float) -> Array:
    """What HC2, HC3 or HC4 divides a squared residual by; infinite at leverage 1."""
    rest = 1 - leverage
    if rest.min(initial=1) <= LEVERAGE_ONE:
        rest[rest <= LEVERAGE_ONE] = np.inf
    if kind == "HC4":
        return np.asarray(rest ** np.minimum(4, rows_per_column * leverage))
    return rest if kind == "HC2" else rest * rest


def with_deleted_residuals(scores: Scores) -> Scores:
    """The scores with each residual over 1 - h, as in HC3. Without leverages they stay as they are."""
    if scores.no_leverage or (scores.absorption and scores.absorption.no_leverage):
        return scores
    form, of_effects = QuadraticForm(scores.root), scores.absorption and scores.absorption.leverage("HC3")

    def of_block(block: Block) -> tuple[Array, Array | None]:
        multipliers, weights = scores.of_block(block)
        leverage = block.x.quadratic(form) + (of_effects(block) if of_effects else 0)
        if weights is not None:
            leverage *= weights if block.freq is None else weights / block.freq
        return multipliers / leverage_divisor("HC2", leverage, 0), weights

    return replace(scores, of_block=of_block)


def heteroskedastic(scores: Scores, kind: str, extra: Sequence[str] = ()) -> Covariance:
    """White's (1980) covariance, or one of its corrections. `extra` names any columns that the scores read."""
    rotation, nobs = scores.rotation, scores.nobs
    form = None if rotation else QuadraticForm(scores.outer)
    of_effects = scores.absorption.leverage(kind) if scores.absorption and kind not in ("HC0", "HC1") else None

    def products(block: Block) -> tuple[Any, list[Any]]:
        """The Gram matrix of the scores, and that of any rows of leverage 1 in orthonormal coordinates."""
        x: Any
        x, multipliers, weights = (rotation.of(block.x), *scores.scaled(block)) if rotation else scores.parts(block)
        squares = multipliers * multipliers if block.freq is None else multipliers * multipliers / block.freq
        if kind in ("HC0", "HC1"):
            return x.gram(squares), []
        leverage, unknown = x.squares() if rotation else x.quadratic(form), []
        if of_effects is not None:
            leverage += of_effects(block)
        if weights is not None:
            leverage *= weights if block.freq is None else weights / block.freq
        if leverage.max(initial=0) >= 1 - LEVERAGE_ONE:
            rows = np.flatnonzero(leverage >= 1 - LEVERAGE_ONE)
            alone = rotation.of(block.x.take(rows)) if rotation else DenseMatrix(x.take(rows).times(scores.outer))
            unknown = [alone.gram(np.ones(len(rows)) if weights is None else weights[rows])]
        squares /= leverage_divisor(kind, leverage, nobs / max(scores.parameters, 1))
        return x.gram(squares), unknown

    def merge(a: tuple[Any, list[Any]], b: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
        return a[0] + b[0], [a[1][0] + b[1][0]] if a[1] and b[1] else a[1] or b[1]

    gram, unknown = scores.rows.reduce(products, merge, extra=extra)
    meat = gram if rotation else scores.meat(resolved(gram))
    if kind == "HC1":
        meat = meat * (nobs / max(nobs - scores.parameters, 1))
    return Covariance(scores.scale, scores.classical.df, kind, meat, joined_unknowns(unknown))
