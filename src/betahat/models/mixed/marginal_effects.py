"""The share of random slopes in marginal effects."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Chunk, as_numbers
from betahat.design.parts import grouping_column
from betahat.inference.effects.average import Effects, LinearPredictor, average_effects
from betahat.inference.effects.changes import constant_column
from betahat.inference.effects.variables import Variable, names_in
from betahat.inference.scales import Scale
from betahat.linalg.rows import Block

_STEP = 1e-5
"""The relative step of a central difference, which is exact for a slope that is linear or quadratic."""


def mixed_effects(fit: Any, scale: Scale, variables: Sequence[Variable], by: Sequence[str]) -> Effects:
    """Marginal effects of a fit with `random` effects.

    On the linear scale they are those of the fixed terms, since random slopes average to 0 over the population of
    levels. On any other, each row has its own levels' predicted effects, which count as known.
    """
    further = partial(_random_change, fit) if scale.steps else None
    predictor = LinearPredictor(fit.design, fit.estimates.working.coef, fit.block_linear, fit.block_counts, further)
    effects = average_effects(predictor, scale, variables, by)
    return replace(
        effects, notes=["Each row has its levels' predicted effects, taken as known."] if scale.steps else []
    )


def _random_change(fit: Any, block: Block, variable: Variable, level: Any) -> Any:
    """How the random part changes when the variable is set to `level`; for None, its derivative."""
    plan, name = fit.design.plan, variable.name
    if name not in names_in(term.effects for term in plan.random):
        return 0.0
    # The rows keep their groups, even where the variable also defines these.
    groups = {grouping_column(own): fit.design.parts.groups(own, block) for own in plan.groupings}

    def at(column: Any) -> Array:
        return np.asarray(fit.random.linear(Chunk({**block.extra, **groups, name: column}, block.size)))

    if level is not None:
        return at(constant_column(block.extra[name], level)) - at(block.extra[name])
    values = as_numbers(block.extra[name], name)
    step = _STEP * np.where(values != 0, np.abs(values), np.abs(values).max() or 1)
    return (at(values + step) - at(values - step)) / (2 * step)
