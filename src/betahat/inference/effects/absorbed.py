"""The share of absorbed effects in the standard errors of marginal effects.

With the predictor Zθ + Da, the estimate of a is a₀ - Γθ, where Γ holds the effects of Z's columns and a₀ is
uncorrelated with θ and has the variance σ² (D'WD)⁻. So gradients g and k in θ and a are the gradient g - Γ'k in θ
alone, with the further variance σ² k'(D'WD)⁻k.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from betahat.design.absorbed import AbsorbedDesign
from betahat.inference.covariance import Covariance
from betahat.inference.effects.average import Effects

_SOLVER_TOLERANCE = 1e-8
_CANCELLED = 1e-6  # what the effects' own iteration leaves of a column that they absorb


def with_levels_eliminated(effects: Effects, design: AbsorbedDesign, covariance: Covariance) -> Effects:
    """The effects with gradients in the coefficients alone, from those that go on in the absorbed levels."""
    of_columns = design.transform.effects[:-1]
    own, of_levels = np.split(effects.gradients, [len(of_columns)], axis=-1)
    gradients = own - of_levels @ of_columns.T
    rounding = _CANCELLED * (np.abs(of_levels) @ np.abs(of_columns).T)
    gradients[design.transform.absorbed[:-1] & (np.abs(gradients) <= rounding)] = 0
    if covariance.is_sandwich:
        note = "A robust covariance has no variance for the absorbed effects, so these errors leave it out."
        return replace(effects, gradients=gradients, notes=[note])
    sums = np.nan_to_num(of_levels.reshape(-1, of_levels.shape[-1]), posinf=0, neginf=0)
    forms = np.einsum("ij,ij->i", sums, design.absorbed.solver.solve(sums, _SOLVER_TOLERANCE).effects)
    return replace(effects, gradients=gradients, variances=covariance.scale**2 * np.maximum(forms, 0))
