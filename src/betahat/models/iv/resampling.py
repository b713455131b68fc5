"""The pairs bootstrap of an IV fit, which repeats both stages on each resample."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from betahat.arrays import Array
from betahat.design.design import Design
from betahat.design.instruments import columns_of
from betahat.inference.estimates import Estimates
from betahat.linalg.bordered import to_dense
from betahat.linalg.least_squares import Moments
from betahat.linalg.matrices import resolved
from betahat.linalg.rows import HeldRows
from betahat.models.base.formula_fit import target_estimates
from betahat.models.iv.estimation import k_class
from betahat.models.iv.reduced_form import ReducedForm
from betahat.resampling.draws import Resampler, usable_coefficients


def pairs_resampler(form: ReducedForm, structural: Design, estimates: Estimates, method: str) -> Resampler:
    """Fits the model by `method` on rows drawn from those of the reduced `form`."""
    joint = form.design.loaded()
    whole, columns = joint.joined(), columns_of(joint.schema.layout, "exogenous", "endogenous")
    structural_rows = structural.loaded().joined()

    def on_rows(positions: Array) -> Array:
        block = whole.take(positions)
        gram, ones = to_dense(resolved(block.x.gram(block.weights))), block.weighted(np.ones(block.size))
        target = block.weighted(block.target)
        moments = Moments(
            gram, block.x.cross(ones), ones.sum(), block.x.cross(target), target.sum(), float(target @ block.target)
        )
        factor = structural.factorise(gram[np.ix_(columns, columns)], rows=HeldRows([structural_rows.take(positions)]))
        found = k_class(ReducedForm.of(joint, HeldRows([block]), moments), factor.kept, method)
        again = target_estimates(structural, replace(factor, root=found.root), found.coef, estimates.covariance)
        return usable_coefficients(again, estimates.user.root.shape[1])

    return Resampler(joint, len(columns), on_rows)
