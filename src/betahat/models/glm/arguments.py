"""Read and check the arguments that every model with a family has."""

from __future__ import annotations

import math
from dataclasses import replace
from numbers import Real

import numpy as np

from betahat.design.design import Design
from betahat.errors import BetahatError, DataError, listing
from betahat.linalg.rows import Block
from betahat.models.glm.families import Family

_WHOLE_TRIALS = 1e-9
"""The relative error that arithmetic may have left in a whole number of trials."""


def check_trials(block: Block) -> None:
    """Raise where binomial weights are not whole numbers."""
    trials = np.asarray(block.weights_per_copy())
    if (fractional := np.abs(trials - trials.round()) > _WHOLE_TRIALS * trials).any():
        row = int(fractional.argmax())
        raise DataError(
            f"Binomial weights are numbers of trials, and {block.row_name(row)} has {trials[row]:.10g}. For a survey's "
            'or propensity weights use sampling_weights=, and for inverse variances family="quasibinomial".'
        )


def read_family(name: str, link: str | None, firth: bool, theta: float | None) -> Family:
    """The family with its link and any fixed θ, once the options are seen to go together."""
    family = Family.of(name, link)
    if firth and (family.name, family.link_name) not in (("binomial", "logit"), ("poisson", "log")):
        raise BetahatError(
            "firth=True needs the binomial family with the logit link, or the Poisson with the log link."
        )
    if theta is None:
        return family
    if family.name != "negative_binomial" or not isinstance(theta, Real) or not 0 < float(theta) < math.inf:
        raise BetahatError('theta is a positive number, and goes with family="negative_binomial".')
    return replace(family, theta=float(theta))


def level_values(design: Design) -> tuple[float, ...]:
    """For a response that is a factor: the 0 or 1 that each level stands for."""
    if design.plan.response_factor is None:
        return ()
    levels = design.schema.levels[-1]
    if all(isinstance(level, bool) for level in levels):
        return tuple(map(float, levels))
    if len(levels) != 2:
        raise DataError(
            f"A binomial response needs two levels, and {design.plan.response_label} has {len(levels)}: "
            f'{listing(map(repr, levels))}. Say which is a success, as in I(y == "yes").'
        )
    return 0.0, 1.0
