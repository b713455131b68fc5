"""The layouts that many models share: the Cholesky factor, the estimates with their covariance, and least squares."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from betahat.inference.bias_correction import BiasCorrection, Corrected
from betahat.inference.covariance import Covariance
from betahat.inference.df import CoefficientDf, Wishart
from betahat.inference.estimates import Estimates, Space
from betahat.inference.linear import LeastSquares
from betahat.inference.restrictions import Restriction
from betahat.inference.sandwich.matched_df import MatchedDf, Way
from betahat.inference.sandwich.quartic import Quartic
from betahat.linalg.cholesky import Cholesky
from betahat.saving.codecs import (
    COUNT,
    FLAG,
    NUMBER,
    TEXT,
    Codec,
    Numbers,
    OneOf,
    Optional,
    Reading,
    Several,
    Struct,
    require,
)
from betahat.saving.matrices import Matrix, Symmetric
from betahat.saving.selection import SELECTION

CHOLESKY = Struct(
    Cholesky,
    {
        "root": Matrix("columns", "rank"),
        "triangle": Matrix("rank", "columns"),
        "kept": Numbers("columns", dtype=bool),
        "null": Matrix("columns", "nullity"),
        "null_error": Numbers("dependencies"),
        "null_tolerance": Numbers("dependencies"),
        "norms": Numbers("columns"),
        "growth": NUMBER,
    },
)

_QUARTIC = Struct(Quartic, {"total": Numbers("pairs"), "form": Numbers("pairs", "pairs"), "is_ordered": FLAG})


def _covariance(df_rule: Codec) -> Struct:
    return Struct(
        Covariance,
        {
            "scale": NUMBER,
            "df": NUMBER,
            "label": TEXT,
            "meat": Optional(Symmetric("free")),
            "unknown": Optional(Symmetric("free", columns="")),
            "df_rule": Optional(df_rule),
            "noise": NUMBER,
            "is_sandwich": FLAG,
            "clusters": COUNT,
            "selection": Optional(SELECTION),
        },
    )


_CLUSTERED = _covariance(_QUARTIC)
_WAY = Struct(
    Way, {"plain": _CLUSTERED, "adjusted": Optional(_CLUSTERED), "inverse_jacobian": Optional(Numbers("free", "free"))}
)

DF_RULE = OneOf(
    cluster_quartic=_QUARTIC,
    matched=Struct(MatchedDf, {"whole": _CLUSTERED, "ways": Several(_WAY), "bread_df": NUMBER}),
    by_coefficient=Struct(CoefficientDf, {"dfs": Numbers("coefficients")}, unsaved=lambda design: {"root": None}),
    estimated=Struct("EstimatedDf", {"changes": Numbers("changes", "free", "free"), "usual": NUMBER}),
    wishart=Struct(Wishart, {"df": NUMBER}),
)

COVARIANCE = _covariance(DF_RULE)

_SPACE = Struct(
    Space,
    {
        "coef": Numbers("coefficients"),
        "root": Matrix("coefficients", "free"),
        "null": Matrix("coefficients", "undetermined"),
        "slack": Matrix("coefficients", "undetermined"),
        "fixed_below": Optional(Numbers("coefficients")),
    },
)


_CORRECTED = Struct(Corrected, {"bias": Numbers("free"), "meat": Numbers("free", "free"), "shrinkage": NUMBER})


class _Estimates:
    """`in_design` says whether the coefficients are those of the design's columns, and so share its basis.

    `corrected` is there only for a fit whose tests are about corrected estimates.
    """

    def write(self, value: Estimates) -> Any:
        pivot = value.covariance.pivot
        return {
            **({"corrected": _CORRECTED.write(pivot.found)} if isinstance(pivot, BiasCorrection) else {}),
            "names": list(value.names),
            "working": _SPACE.write(value.working),
            "user": _SPACE.write(value.user),
            "covariance": COVARIANCE.write(value.covariance),
            "in_design": value.basis is not None,
        }

    def read(self, saved: Any, reading: Reading) -> Estimates:
        names = Several(TEXT, "coefficients").read(saved["names"], reading)
        working, user = (_SPACE.read(saved[key], reading) for key in ("working", "user"))
        covariance = COVARIANCE.read(saved["covariance"], reading)
        if isinstance(rule := covariance.df_rule, CoefficientDf):
            covariance = replace(covariance, df_rule=replace(rule, root=user.root))
        if "corrected" in saved:
            covariance = replace(covariance, pivot=BiasCorrection(_CORRECTED.read(saved["corrected"], reading)))
        estimates = Estimates(names, working, user, covariance)
        if not FLAG.read(saved["in_design"], reading):
            return estimates
        require(names == reading.design.schema.names, "its coefficients are not those of its design")
        return replace(estimates, basis=reading.design.schema.basis)


ESTIMATES = _Estimates()

_RESTRICTION = Struct(
    Restriction,
    {
        "labels": Several(TEXT),
        "active": Several(TEXT),
        "step": Numbers("rank"),
        "free": Numbers("rank", "free"),
        "equations": Numbers("", ""),
        "has_bounds": FLAG,
    },
)

LEAST_SQUARES = Struct(
    LeastSquares,
    {
        "cholesky": CHOLESKY,
        "coef": Numbers("columns"),
        "effects": Numbers("rank"),
        "unrestricted_norm": NUMBER,
        "noise": NUMBER,
        "nobs": COUNT,
        "ones": Optional(Numbers("rank")),
        "restriction": Optional(_RESTRICTION),
    },
    {"cholesky": "factor"},
    lambda design: {"rows": design},
)
