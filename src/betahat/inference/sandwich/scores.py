"""What a model supplies so that it gets every robust covariance."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from betahat.arrays import Array
from betahat.design.design import Design
from betahat.inference.covariance import Covariance
from betahat.linalg.bordered import Bordered, Operator, Symmetric, check_dense, to_dense
from betahat.linalg.cholesky import MILD_GROWTH
from betahat.linalg.matrices import DenseMatrix, Matrix
from betahat.linalg.rotation import Rotation
from betahat.linalg.rows import Block, Rows

if TYPE_CHECKING:
    from betahat.design.absorption import Absorption

LEVERAGE_ONE = 1e-10
"""A leverage within this of 1 is 1."""
BATCH_VALUES = 2**20
"""About how many numbers a batch of work holds: 8 MB."""


def slices(count: int, width: int, values: int = BATCH_VALUES) -> list[slice]:
    """Cut `count` items of `width` numbers each into batches of about `values` numbers."""
    step = max(values // max(width, 1), 1)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


@dataclass(frozen=True)
class FactorTerm:
    """A term that holds only factors: its number of cells, and what gives the cell of each row of a block."""

    cells: int
    codes: Callable[[Block], Array]
    column: str | None = None
    """The data's column whose levels are the cells, where every cell has rows."""


@dataclass(frozen=True)
class Scores:
    """Row i has the score u_i z_i and the working weight w_i. The bread is root root' = (Z'WZ)⁻."""

    rows: Rows
    of_block: Callable[[Block], tuple[Array, Array | None]]
    """u and w, frequencies included."""
    root: Operator
    classical: Covariance
    nobs: int
    growth: float = 1.0
    """`Cholesky.growth`: where it is large, rows are rotated before any products are formed."""
    no_leverage: str = ""
    """Why the model has no leverage, if so."""
    inverse_jacobian: Array | None = None
    """Where the bread is not root root': the inverse derivative of the scores, in the coordinates of `root`."""
    borrows_leverage: bool = False
    """Whether a model without leverage has residuals that shrink as least squares' do, so that HC3 is its default."""
    bread_df: float = math.inf
    """The degrees of freedom of `inverse_jacobian`, where it rests on few of the rows."""
    design: Design | None = None
    """The model's design, where it has a formula. `robust()` fills it in."""
    absorbed: int = 0
    """The number of parameters that were projected out of the rows, and so have no column in `root`."""
    absorbed_terms: Sequence[FactorTerm] = ()
    """The factors behind those parameters."""

    @property
    def rank(self) -> int:
        """The number of orthonormal coordinates."""
        return int(self.root.shape[1])

    @property
    def absorption(self) -> Absorption | None:
        """The absorbed effects of the model's design."""
        return None if self.design is None else self.design.absorbed

    @property
    def parameters(self) -> int:
        """The r in n - r."""
        return self.rank + self.absorbed

    @property
    def dense_rank(self) -> int:
        """The number of coordinates outside a large factor."""
        return self.rank - len(Bordered.of(self.root).rows)

    @property
    def is_sparse(self) -> bool:
        """Whether sums of scores are kept sparse, as they can be beside a large factor."""
        return isinstance(self.root, Bordered) and self.inverse_jacobian is None

    @property
    def scale(self) -> float:
        """The unit that the scores are measured in, so that their squares are safe."""
        return self.classical.scale

    @cached_property
    def outer(self) -> Array:
        """What takes the matrices from `parts` to orthonormal coordinates."""
        check_dense(len(self.root))
        return np.eye(self.rank) if self.growth > MILD_GROWTH else to_dense(self.root)

    def parts(self, block: Block) -> tuple[Matrix, Array, Array | None]:
        """A block's design, rotated if it is ill-conditioned, with `scaled`."""
        x = DenseMatrix(block.x.times(self.root)) if self.growth > MILD_GROWTH else block.x
        return x, *self.scaled(block)

    def scaled(self, block: Block) -> tuple[Array, Array | None]:
        """u in units of `scale`, and w."""
        multipliers, weights = self.of_block(block)
        return multipliers * (1 / self.scale if self.scale > 0 else 0.0), weights

    @cached_property
    def rotation(self) -> Rotation | None:
        """For a design with a large factor, where rotating its rows costs less than dense algebra would."""
        root = self.root
        if not isinstance(root, Bordered) or self.inverse_jacobian is not None:
            return None
        width = len(root.rest)
        cheaper = self.growth > MILD_GROWTH or self.rows.count * width * (width + 100) < 6 * len(root) ** 3
        return Rotation.by(root) if cheaper else None

    def meat(self, gram: Symmetric) -> Array:
        """A Gram matrix of the matrices from `parts`, as the meat of a `Covariance`."""
        meat: Array = self.outer.T @ gram @ self.outer
        return meat if self.inverse_jacobian is None else self.inverse_jacobian @ meat @ self.inverse_jacobian.T
