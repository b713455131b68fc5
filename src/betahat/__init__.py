"""Linear models: estimation, inference and the simulation studies that check them."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from betahat.data.files.source import read
    from betahat.errors import (
        BetahatError,
        BetahatWarning,
        ConvergenceError,
        DataError,
        FormulaError,
        NotEstimableError,
    )
    from betahat.inference.distributions import Test
    from betahat.inference.means import Means
    from betahat.models.collection import Fits
    from betahat.models.compare import compare
    from betahat.models.covariances import AR1, Exchangeable, GroupVariances, PowerVariance
    from betahat.models.equations import m_estimate, z_estimate
    from betahat.models.fit import Fit
    from betahat.models.glm import glm
    from betahat.models.gls import gls, ols_is_blue
    from betahat.models.linear_fit import LinearFit
    from betahat.models.lm import lm
    from betahat.models.nls import nls
    from betahat.models.power import power
    from betahat.models.quantile import rq
    from betahat.models.ridge import ridge
    from betahat.models.rlm import rlm
    from betahat.models.saving import load
    from betahat.present.report import report
    from betahat.selection.boxcox import boxcox
    from betahat.selection.select import select
    from betahat.simulation.regression import simulate
    from betahat.simulation.study import study

__version__ = "0.2.0"

# glibc unmaps temporary arrays and faults them in anew, which can double a fit's time, until it has seen one block this
# large freed. The block is never touched, so it costs nothing.
bytes(31 << 20)

# Each part is imported at first use, so that a small job starts quickly.
_HOMES = {
    "read": "data.files.source",
    "BetahatError": "errors",
    "BetahatWarning": "errors",
    "ConvergenceError": "errors",
    "DataError": "errors",
    "FormulaError": "errors",
    "NotEstimableError": "errors",
    "Test": "inference.distributions",
    "Means": "inference.means",
    "Fits": "models.collection",
    "compare": "models.compare",
    "AR1": "models.covariances",
    "Exchangeable": "models.covariances",
    "GroupVariances": "models.covariances",
    "PowerVariance": "models.covariances",
    "m_estimate": "models.equations",
    "z_estimate": "models.equations",
    "Fit": "models.fit",
    "glm": "models.glm",
    "gls": "models.gls",
    "ols_is_blue": "models.gls",
    "LinearFit": "models.linear_fit",
    "lm": "models.lm",
    "nls": "models.nls",
    "power": "models.power",
    "rq": "models.quantile",
    "ridge": "models.ridge",
    "rlm": "models.rlm",
    "load": "models.saving",
    "report": "present.report",
    "boxcox": "selection.boxcox",
    "select": "selection.select",
    "simulate": "simulation.regression",
    "study": "simulation.study",
}
__all__ = [
    "AR1",
    "BetahatError",
    "BetahatWarning",
    "ConvergenceError",
    "DataError",
    "Exchangeable",
    "Fit",
    "Fits",
    "FormulaError",
    "GroupVariances",
    "LinearFit",
    "Means",
    "NotEstimableError",
    "PowerVariance",
    "Test",
    "boxcox",
    "compare",
    "glm",
    "gls",
    "lm",
    "load",
    "m_estimate",
    "nls",
    "ols_is_blue",
    "power",
    "read",
    "report",
    "ridge",
    "rlm",
    "rq",
    "select",
    "simulate",
    "study",
    "z_estimate",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"betahat has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"betahat.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
