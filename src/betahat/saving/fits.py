"""The layout of each model's record. A key's name and meaning are fixed; `older_formats` fills in later keys."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from betahat.saving.absorbed import LEVEL_EFFECTS
from betahat.saving.codecs import (
    COUNT,
    FLAG,
    NUMBER,
    TEXT,
    Codec,
    Numbers,
    OneOf,
    Optional,
    Pairs,
    Reading,
    Several,
    Struct,
)
from betahat.saving.design import read_design, write_design
from betahat.saving.estimates import CHOLESKY, ESTIMATES, LEAST_SQUARES
from betahat.saving.iv import IV_KEYS
from betahat.saving.mixed import GLMER_KEYS, LMER_KEYS

_EVERY_FIT: dict[str, Codec] = {
    "estimates": ESTIMATES,
    "nobs": COUNT,
    "df_resid": NUMBER,
    "notes": Several(TEXT),
    "has_sampling_weights": FLAG,
}


def fit_layout(class_name: str, keys: Mapping[str, Codec], attributes: Mapping[str, str], **unsaved: Any) -> Struct:
    """The keys of every fit, followed by the model's own. `unsaved` holds the values of what needs the rows."""
    return Struct(class_name, {**_EVERY_FIT, **keys}, attributes, lambda design: {"design": design, **unsaved})


def private(*keys: str) -> dict[str, str]:
    """The attributes of keys that a class holds under a leading underscore."""
    return {key: f"_{key}" for key in keys}


_LM = fit_layout("LinearFit", {"least_squares": LEAST_SQUARES}, {"least_squares": "solved"})

_ABSORBED_LM = fit_layout(
    "AbsorbedLinearFit",
    {
        "least_squares": replace(
            LEAST_SQUARES, unsaved=lambda design: {"rows": design, "absorbed": design.absorbed.rank}
        ),
        "level_effects": LEVEL_EFFECTS,
    },
    {"least_squares": "solved"},
)

_CORRELATIONS = {
    "ar1": Struct("AR1", {"rho": Optional(NUMBER), "time": Optional(TEXT), "group": Optional(TEXT)}),
    "exchangeable": Struct("Exchangeable", {"group": TEXT, "rho": Optional(NUMBER)}),
    "unstructured": Struct("Unstructured", {"time": TEXT, "group": TEXT}),
}
_VARIANCES = {
    "group_variances": Struct("GroupVariances", {"column": TEXT}),
    "power_variance": Struct("PowerVariance", {"column": TEXT, "power": Optional(NUMBER)}),
}
_ERROR_STRUCTURE = OneOf(
    **_CORRELATIONS,
    **_VARIANCES,
    combined=Struct("Combined", {"correlation": OneOf(**_CORRELATIONS), "variance": OneOf(**_VARIANCES)}),
)
_OVER_TIME = Struct("OverTime", {"name": TEXT, "labels": Several(TEXT, "times"), "matrix": Numbers("times", "times")})

_GLS = fit_layout(
    "GlsFit",
    {
        "least_squares": LEAST_SQUARES,
        "method": TEXT,
        "cov": Optional(_ERROR_STRUCTURE),
        "params": Pairs(TEXT, NUMBER),
        "estimated": COUNT,
        "loglik": NUMBER,
        "unit_variances": FLAG,
        "sigma_df": Optional(NUMBER),
        "sigma_power": NUMBER,
        "log_variance_errors": Optional(Pairs(TEXT, Several(NUMBER))),
        "over_time": Optional(_OVER_TIME),
    },
    {"least_squares": "solved"}
    | private("params", "estimated", "loglik", "unit_variances", "over_time")
    | private("sigma_df", "sigma_power", "log_variance_errors"),
    _whitening=None,
)
_GLS = replace(_GLS, absent={"sigma_power": 1.0, "log_variance_errors": None})

_OUTCOME = Struct(
    "Outcome",
    {
        "family": Struct("Family", {"name": TEXT, "link_name": TEXT, "theta": NUMBER}),
        "level_values": Several(NUMBER),
        "edge": NUMBER,
        "separation": Optional(
            Struct("Separation", {"direction": Numbers("columns"), "margin": NUMBER, "rows": COUNT})
        ),
    },
)

_GLM = fit_layout(
    "GlmFit",
    {
        **dict.fromkeys(("deviance", "null_deviance", "dispersion", "loglik", "weight"), NUMBER),
        "iterations": COUNT,
        "firth": FLAG,
        "outcome": _OUTCOME,
        "cholesky": CHOLESKY,
        "theta_estimated": FLAG,
        "limits": Pairs(COUNT, NUMBER),
        "separation_note": TEXT,
    },
    {"cholesky": "_factor", **private("outcome", "weight", "theta_estimated", "limits", "separation_note")},
)

_ABSORBED_GLM = fit_layout(
    "AbsorbedGlmFit",
    {**_GLM.keys, "level_effects": LEVEL_EFFECTS, "diverging": Several(COUNT)},
    {**_GLM.attributes, **private("diverging")},
)

_GLMER = fit_layout(
    "GlmerFit",
    {
        **GLMER_KEYS,
        "outcome": _OUTCOME,
        "theta_estimated": FLAG,
        "limits": Pairs(COUNT, NUMBER),
        "separation_note": TEXT,
    },
    private("variances", "outcome", "theta_estimated", "limits", "separation_note"),
    _posterior=None,
)

_RQ = fit_layout(
    "QuantileFit",
    {"cholesky": CHOLESKY, "coef": Numbers("columns"), "tau": NUMBER, "objective": NUMBER},
    {"cholesky": "_factor", "coef": "_coef"},
)

_RLM = fit_layout(
    "RobustFit",
    {
        "cholesky": CHOLESKY,
        "coef": Numbers("columns"),
        "loss": TEXT,
        "method": TEXT,
        "scale": NUMBER,
        "iterations": COUNT,
        "seed": Optional(COUNT),
    },
    {"cholesky": "_factor", **private("coef", "seed")},
)

_SHRINKAGE = Struct(
    "Shrinkage",
    {
        "singular": Numbers("components"),
        "effects": Numbers("components"),
        "axes": Numbers("columns", "components"),
        "base": Numbers("columns"),
        "sizes": Numbers("columns"),
        "residual_norm": NUMBER,
        "nobs": COUNT,
    },
)

_RIDGE = fit_layout("RidgeFit", {"penalty": NUMBER, "shrinkage": _SHRINKAGE}, private("shrinkage"))

_NLS = fit_layout(
    "NonlinearFit",
    {"formula": TEXT, "iterations": COUNT, "residual_norm": NUMBER},
    private("residual_norm"),
    _curve=None,
)


class _FirstStage:
    """A whole fit within another's record, with a design of its own."""

    _layout = OneOf(lm=_LM, absorbed_lm=_ABSORBED_LM)

    def write(self, value: Any) -> Any:
        return {"design": write_design(value.design, with_margins=True), "fit": self._layout.write(value)}

    def read(self, saved: Any, reading: Reading) -> Any:
        own = Reading(reading.classes)
        own.design = read_design(saved["design"], own)
        return self._layout.read(saved["fit"], own)


class _WithFirstStages(Struct):
    """The first stages are fitted at first use, so writing asks for them."""

    def write(self, value: Any) -> Any:
        return super().write(value.with_first_stages())


def _iv_layout(class_name: str, keys: Mapping[str, Codec], attributes: Mapping[str, str]) -> Struct:
    keys = {**IV_KEYS, "first_stages": Pairs(TEXT, _FirstStage()), **keys}
    attributes = {"first_stages": "_saved_stages", **private("coef", "basis", "total_norm"), **attributes}
    return _WithFirstStages(**vars(fit_layout(class_name, keys, attributes)))


_IV = _iv_layout("IvFit", {}, {})

_ABSORBED_IV = _iv_layout(
    "AbsorbedIvFit", {"within_norm": NUMBER, "level_effects": LEVEL_EFFECTS}, private("within_norm")
)

FIT = OneOf(
    iv=_IV,
    absorbed_iv=_ABSORBED_IV,
    lm=_LM,
    absorbed_lm=_ABSORBED_LM,
    gls=_GLS,
    glmer=_GLMER,
    lmer=fit_layout("MixedFit", LMER_KEYS, {}),
    glm=_GLM,
    absorbed_glm=_ABSORBED_GLM,
    rq=_RQ,
    rlm=_RLM,
    ridge=_RIDGE,
    nls=_NLS,
)
