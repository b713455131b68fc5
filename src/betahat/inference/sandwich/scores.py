"""What a model supplies so that it gets every robust covariance."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from betahat.arrays import Array
from betahat.inference.covariance import Covariance
from betahat.linalg.bordered import Bordered, Operator, Symmetric, check_dense, to_dense
from betahat.linalg.cholesky import MILD_GROWTH
from betahat.linalg.matrices import DenseMatrix, Matrix
from betahat.linalg.rotation import Rotation
from betahat.linalg.rows import Block, Rows

LEVERAGE_ONE = 1e-10
"""A leverage within this of 1 is 1."""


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

    @property
    def rank(self) -> int:
        return int(self.root.shape[1])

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
        meat: Array = self.outer.T @ gram @ self.outer
        return meat if self.inverse_jacobian is None else self.inverse_jacobian @ meat @ self.inverse_jacobian.T
