"""The Frisch-Newton interior-point method for quantile regression (Portnoy and Koenker, 1997)."""

from __future__ import annotations

import math

import numpy as np

from betahat.arrays import Array
from betahat.linalg.triangular import solve_definite
from betahat.models.quantile.program import Program

_GAP = 1e-12
"""The duality gap at which it ends, as a share of a typical loss. It is well below the jitter that breaks ties."""
_TO_BOUNDARY = 0.9995
"""The share of the way to the nearest bound that a step may go."""
_MOST_STEPS = 100


def interior_point(program: Program, tau: float, start: Array, persist: bool = False) -> tuple[Array, Array]:
    """Mehrotra's predictor-corrector method on the dual: maximise y'a with Z'a = (1 - τ) Z'w and 0 ≤ a ≤ w.

    Gives the coefficients and a. It stops where the normal equations turn singular, as they do when the minimiser is
    not unique, unless told to `persist`. `above` and `below` are a and w - a; `over` and `under` are the positive and
    the negative part of the residuals, each kept above 0.
    """
    weights, point = program.weights, start
    above, below = (1 - tau) * weights, tau * weights
    residuals = program.y - program.times(point)
    cushion = float(np.median(np.abs(residuals))) or float(np.abs(residuals).mean())
    over = np.maximum(residuals, 0) + cushion
    under = over - residuals
    enough = _GAP * cushion * float(weights[: program.x.size].sum()) * tau * (1 - tau)
    for _ in range(_MOST_STEPS):
        gap = above @ under + below @ over
        if not gap > enough:
            break
        to_above, to_below = under / above, over / below
        softness = 1 / (to_above + to_below)
        gram, pull = program.gram(softness), over - under
        lift_under, lift_over = -under, -over
        for corrected in (False, True):
            step, definite = solve_definite(gram, program.cross(softness * pull))
            shift = softness * (pull - program.times(step))
            change_under, change_over = lift_under - to_above * shift, lift_over + to_below * shift
            primal = _TO_BOUNDARY / max(-(shift / above).min(), (shift / below).max(), _TO_BOUNDARY)
            dual = _TO_BOUNDARY / max(-(change_under / under).min(), -(change_over / over).min(), _TO_BOUNDARY)
            if not corrected:
                reached = (above + primal * shift) @ (under + dual * change_under) + (below - primal * shift) @ (
                    over + dual * change_over
                )
                centre = reached * (reached / gap) ** 2 / (2 * len(weights))
                lift_under = (centre - shift * change_under) / above - under
                lift_over = (centre + shift * change_over) / below - over
                pull = lift_under - lift_over
        if not (definite or persist) or not math.isfinite(primal + dual + step.sum()):
            break
        shift *= primal
        above, below, point = above + shift, below - shift, point + dual * step
        under, over = under + dual * change_under, over + dual * change_over
    return point, above
