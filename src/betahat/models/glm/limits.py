"""What separation does to the named coefficients, in numbers and in words."""

from __future__ import annotations

import numpy as np

from betahat.design.design import Design
from betahat.errors import listing
from betahat.inference.confounding import separated_levels
from betahat.inference.estimates import Estimates
from betahat.linalg.bordered import Bordered
from betahat.models.glm.estimation import Estimated
from betahat.models.glm.likelihood import Outcome


def diverging_coefficients(found: Estimated, estimates: Estimates) -> dict[int, float]:
    """The coefficients that the separated rows alone would determine, by position: ±inf, or NaN for an open sign."""
    if found.divergence is None:
        return {}
    schema = found.design.schema
    before = Estimates.of(schema.names, schema.basis, found.plain, found.coef, estimates.covariance)
    newly_aliased = ~np.isin(estimates.aliased, before.aliased)
    diverging = np.flatnonzero(abs(Bordered.of(estimates.user.null)) @ (1.0 * newly_aliased))
    axes = schema.basis.to_user(found.divergence.axes)
    axes = axes - before.user.null @ axes[before.aliased]  # the aliased coefficients stay at 0
    signs = found.divergence.signs(axes, diverging)
    return dict(zip(diverging.tolist(), (signs * np.inf).tolist(), strict=True))


def describe_separation(design: Design, outcome: Outcome, limits: dict[int, float], offers_firth: bool = True) -> str:
    """The warning for a separated fit, with its cause and remedy; empty for any other fit."""
    separation, family = outcome.separation, outcome.family
    if separation is None:
        return ""
    words = {-1: "only failures" if family.kind == "binomial" else "only zero counts", 1: "only successes"}
    levels = [f"{level} has {words[side]}" for level, side in separated_levels(design, separation.sides)]
    extent = "Complete separation: all" if separation.rows == design.count else f"Separation: {separation.rows:,} of"
    which = f" ({listing(levels, 5)})" if levels else ""
    offers_firth &= family.fixed_dispersion and family.canonical
    remedy = "Use firth=True for finite estimates, pool" if offers_firth else "Pool"
    return (
        f"{extent} {design.count:,} rows are fitted perfectly{which}, so there is no finite estimate of "
        f"{listing(design.schema.names[j] for j in limits)}. {remedy} levels, or drop the term."
    )
