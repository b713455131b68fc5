"""The error for a keyword that a public function does not take, with the place where its job is done here."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from betahat.errors import UnknownOptionError, suggestion

_COVARIANCE = "A covariance is chosen after the fit, as in fit.robust(), fit.robust('HC1') or fit.robust(cluster='g')."
_ELSEWHERE = {
    **dict.fromkeys(("cluster", "clusters"), "Clusters are given after the fit, as in fit.robust(cluster={value})."),
    **dict.fromkeys(("robust", "vcov", "cov_type", "se", "se_type", "vce"), _COVARIANCE),
    "strata": "Strata are given after the fit, as in fit.robust(cluster='unit', strata={value}).",
    **dict.fromkeys(
        ("family", "link"),
        "For a generalised linear model use glm(formula, data, family=, link=), or glmer with random terms.",
    ),
    **dict.fromkeys(
        ("absorb", "fe", "fixef", "fixed_effects"), "Absorbed effects follow a bar: 'y ~ x | firm + year'."
    ),
    **dict.fromkeys(("instruments", "endog"), "Instruments stand in the formula of iv('y ~ w | x ~ z', data)."),
    **dict.fromkeys(
        ("random", "re_formula", "groups"), "Random terms stand in the formula of lmer('y ~ x + (1 | g)', data)."
    ),
    "offset": "An offset is a term of the formula, as in 'y ~ x + offset(log(n))'.",
    "contrasts": "A factor's coding is given in the formula, as in C(g, coding='sum').",
    "subset": "Choose the rows before the fit, as in data[data.x > 0].",
}
"""Options of other software's model functions."""


def unknown_keyword(function: Callable[..., Any], keywords: Mapping[str, Any]) -> UnknownOptionError | None:
    """The error for the first of `keywords` that `function` has no parameter for; None if it has them all."""
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return None
    for name, value in keywords.items():
        if name not in parameters:
            own = [each for each in parameters if each != "self"]
            hint = _ELSEWHERE.get(name) if "formula" in parameters else None
            hint = (
                hint.format(value=repr(value) if isinstance(value, str) else "...") if hint else suggestion(name, own)
            )
            return UnknownOptionError(f"{function.__name__}() has no option {name}=. {hint}")
    return None
