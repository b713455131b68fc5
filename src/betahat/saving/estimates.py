"""The layouts that many models share: the Cholesky factor, the estimates with their covariance, and least squares."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from betahat.inference.covariance import Covariance
from betahat.inference.df import CoefficientDf, Wishart
from betahat.inference.estimates import Estimates, Space
from betahat.inference.linear import LeastSquares
from betahat.inference.restrictions import Restriction
from betahat.inference.sandwich.quartic import Quartic
from betahat.linalg.cholesky import Cholesky
from betahat.saving.codecs import (
    COUNT,
    FLAG,
    NUMBER,
    TEXT,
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

DF_RULE = OneOf(
    cluster_quartic=Struct(Quartic, {"total": Numbers("pairs"), "form": Numbers("pairs", "pairs"), "is_ordered": FLAG}),
    by_coefficient=Struct(CoefficientDf, {"dfs": Numbers("coefficients")}, unsaved=lambda design: {"root": None}),
    estimated=Struct("EstimatedDf", {"changes": Numbers("changes", "free", "free"), "usual": NUMBER}),
    wishart=Struct(Wishart, {"df": NUMBER}),
)

COVARIANCE = Struct(
    Covariance,
    {
        "scale": NUMBER,
        "df": NUMBER,
        "label": TEXT,
        "meat": Optional(Symmetric("free")),
        "unknown": Optional(Symmetric("free", columns="")),
        "df_rule": Optional(DF_RULE),
        "noise": NUMBER,
        "is_sandwich": FLAG,
        "clusters": COUNT,
        "selection": Optional(SELECTION),
    },
)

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


class _Estimates:
    """`in_design` says whether the coefficients are those of the design's columns, and so share its basis."""

    def write(self, value: Estimates) -> Any:
        return {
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
