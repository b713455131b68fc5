"""When instruments count as weak, and what a fit then says under its coefficients."""

from __future__ import annotations

import math
from collections.abc import Sequence

from betahat.errors import listing
from betahat.present.numbers import number

STRONG_F_OF_ONE = 104.7
"""The first-stage F of one instrument from which the 5% t test holds its level (Lee and others, 2022)."""
STRONG_F_OF_SEVERAL = 20.0
"""The same for several instruments: about Stock and Yogo's (2005) bound for two."""
_TOLERATED_BIAS = 0.4
"""The bias, in standard errors, up to which a 5% test rejects less than 7% of the time."""


def strong_f(instruments: int, method: str) -> float:
    """The first-stage F below which so many instruments are weak.

    With K of them, two-stage least squares is biased by up to (K - 1) / √(K F) standard errors (Nagar, 1959, counting
    the t statistic's own skew), so from six on the bound rises. LIML has no such bias.
    """
    if instruments == 1:
        return STRONG_F_OF_ONE
    needed = (instruments - 1) ** 2 / (instruments * _TOLERATED_BIAS**2) if method == "2sls" else 0
    return max(STRONG_F_OF_SEVERAL, round(needed))


def anderson_rubin_used(
    name: str, others: Sequence[str], f: float, bound: float, pieces: Sequence[tuple[float, float]], level: float
) -> list[str]:
    """The notes on the one endogenous column, whose confidence set at this `level` has these `pieces`.

    The coefficients of the `others` depend on it, and have the subvector test.
    """
    notes = [
        f"{name} is weakly instrumented (first-stage F = {number(f)}, below {bound:g}), so its p-value and limits are "
        "the Anderson-Rubin test's. Its standard error may mislead."
    ]
    if others:
        notes.append(f"That test also gives those of {listing(others)}, whose estimates move with it.")
    if f >= STRONG_F_OF_SEVERAL and bound != STRONG_F_OF_ONE:
        notes.append('So many instruments bias two-stage least squares. method="liml" gives narrower limits.')
    if len(pieces) > 1:
        shown = " and ".join(f"[{number(lower)}, {number(upper)}]" for lower, upper in pieces)
        notes.append(f"Its {100 * level:g}% confidence set is in pieces: {shown}.")
    elif not pieces:
        notes.append("Every value of it is rejected, so the instruments disagree with each other.")
    return notes


def several_weak(names: Sequence[str], bound: float) -> str:
    """The note on weakly instrumented columns that keep their t tests."""
    return (
        f"The instruments are weak for {listing(names)} (first-stage F below {bound:g}), so the p-values and limits "
        "may mislead. anderson_rubin() gives a test that holds its level."
    )


def untested(classical_f: float) -> str:
    """The note for a covariance under which the first-stage F does not exist."""
    note = "The instruments are too many to test under this covariance, so their strength is not known."
    return note if math.isnan(classical_f) else f"{note} The classical first-stage F is {number(classical_f)}."
