"""The error of a new row under a structure whose variances differ: its size, and how well that is known."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import as_categories, as_numbers, level_label
from betahat.errors import DataError, suggestion
from betahat.inference.prediction import NewError
from betahat.linalg.rows import Block
from betahat.models.gls.sigma import LogVarianceErrors
from betahat.models.gls.structures import GroupVariances, PowerVariance, Unstructured

Varying = PowerVariance | GroupVariances | Unstructured


def structured_error(
    plain: NewError, parts: list[Varying], params: dict[str, float], errors: LogVarianceErrors | None, usual: float
) -> NewError:
    """`plain` is the error at the variance σ², whose logarithm is estimated with the variance `usual`.

    `errors` are those of `Spreads`, for the parts that were estimated. With None, a row has the df of its mean.
    """

    def spreads(block: Block) -> Any:
        return math.prod((_spreads(part, block, params) for part in parts), start=plain.of_block(block))

    def dfs(block: Block) -> Any:
        """Of two parts, the less well estimated one counts."""
        found = [_log_variance_error(part, block, errors or {}, usual) for part in parts]
        return 2 / (np.max(found, axis=0) if parts else usual)

    return NewError(spreads, [*plain.columns, *(part.columns[0] for part in parts)], None if errors is None else dfs)


def _sizes(part: PowerVariance, block: Block) -> Array:
    return np.abs(as_numbers(block.extra[part.column], part.column))


def _levels(part: GroupVariances | Unstructured, block: Block) -> tuple[list[str], Array]:
    """The labels of the new rows' levels, and each row's code."""
    groups = as_categories(block.extra[part.columns[0]]).compact()
    return [level_label(level) for level in groups.levels], groups.codes


def _spreads(part: Varying, block: Block, params: dict[str, float]) -> Array:
    """The factor that a part of the structure puts on the standard deviation of each new row."""
    if isinstance(part, PowerVariance):
        return np.asarray(_sizes(part, block) ** params["power"])
    labels, codes = _levels(part, block)
    if isinstance(part, Unstructured):
        params = {name[3:-1]: value for name, value in params.items() if name.startswith("sd(")}
    if unseen := [label for label in labels if label not in params]:
        raise DataError(
            f"The fit has no variance for {part.columns[0]} = {unseen[0]!r}. {suggestion(unseen[0], params)}"
        )
    return np.asarray(np.array([*(params[label] for label in labels), np.nan])[codes])


def _log_variance_error(part: Varying, block: Block, errors: LogVarianceErrors, usual: float) -> Array:
    """The variance of each new row's estimated log variance."""
    if isinstance(part, PowerVariance):
        sizes = _sizes(part, block)
        return np.asarray(np.polyval(errors.get("power", (usual,))[::-1], np.log(np.where(sizes > 0, sizes, 1))))
    labels, codes = _levels(part, block)
    names = [f"sd({label})" for label in labels] if isinstance(part, Unstructured) else labels
    return np.asarray(np.array([*(errors.get(name, (usual,))[0] for name in names), np.nan])[codes])
