"""The scores summed within cells of rows, and the meat that such sums make.

Sums are rows of a matrix: sparse and in the design's columns beside a large factor, and else dense and in the
coordinates of `Scores.parts`.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from betahat.data.columns import Categories
from betahat.inference.sandwich.scores import Scores
from betahat.linalg.bordered import Bordered, Symmetric
from betahat.linalg.cells import Cells
from betahat.linalg.products import cross_product
from betahat.linalg.rotation import rotated_products
from betahat.linalg.rows import Block


def cell_sums(scores: Scores, block: Block, crosses: Sequence[list[Categories]]) -> tuple[Cells, ...]:
    """For each list of factors, the block's scores summed within the combinations of their levels."""
    if scores.is_sparse:
        sparsely = partial(block.x.sparsely_grouped, scores.scaled(block)[0])
        return tuple(Cells.of(cross, sparsely) for cross in crosses)
    x, multipliers, _ = scores.parts(block)
    return tuple(Cells.of(cross, lambda codes, count: x.grouped(multipliers, codes, count).T) for cross in crosses)


def meat_of(scores: Scores, parts: Sequence[tuple[Any, Any]]) -> Symmetric:
    """The sum of w s s' over the rows s of some sums. Each part pairs its sums with their weights w, or with one."""
    weights = [np.broadcast_to(np.asarray(weight, np.float64), sums.shape[0]) for sums, weight in parts]
    if not scores.is_sparse:
        grams = (cross_product(sums.T, weight) for (sums, _), weight in zip(parts, weights, strict=True))
        return scores.meat(np.asarray(sum(grams)))
    from scipy.sparse import csr_array, vstack

    rows = vstack([csr_array(sums) for sums, _ in parts], "csr")
    return rotated_products(Bordered.of(scores.root), rows, np.concatenate(weights))
