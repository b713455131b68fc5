"""Linear models: estimation, inference and the simulation studies that check them."""

from __future__ import annotations

import importlib
from types import FunctionType
from typing import TYPE_CHECKING, Any

import betahat.runtime.forks  # noqa: F401 (it has to see a fork that comes before the first fit)

if TYPE_CHECKING:
    from betahat.data.files.reading import read
    from betahat.errors import (
        BetahatError,
        BetahatWarning,
        ConvergenceError,
        DataError,
        FormulaError,
        NotEstimableError,
    )
    from betahat.inference.distributions import Test
    from betahat.inference.means.means import Means
    from betahat.loading import load
    from betahat.models.base.fit import Fit
    from betahat.models.compare import compare
    from betahat.models.equations.estimate import m_estimate, z_estimate
    from betahat.models.glm.glm import glm
    from betahat.models.glmer.glmer import glmer
    from betahat.models.gls.gls import gls, ols_is_blue
    from betahat.models.gls.structures import AR1, Exchangeable, GroupVariances, PowerVariance, Unstructured
    from betahat.models.grouped.fits import Fits
    from betahat.models.iv.iv import iv
    from betahat.models.linear.estimability import estimability
    from betahat.models.linear.fit import LinearFit
    from betahat.models.linear.lm import lm
    from betahat.models.linear.power import power, sample_size
    from betahat.models.mixed.fit import MixedFit
    from betahat.models.mixed.lmer import lmer
    from betahat.models.nonlinear.nls import nls
    from betahat.models.quantile.rq import rq
    from betahat.models.ridge.ridge import ridge
    from betahat.models.robust.rlm import rlm
    from betahat.present.report import report
    from betahat.selection.boxcox import boxcox
    from betahat.selection.select import select
    from betahat.simulation.regression import simulate
    from betahat.simulation.study import study

__version__ = "0.3.0"

# Each part is imported at first use, so that a small job starts quickly.
_HOMES = {
    "read": "data.files.reading",
    "BetahatError": "errors",
    "BetahatWarning": "errors",
    "ConvergenceError": "errors",
    "DataError": "errors",
    "FormulaError": "errors",
    "NotEstimableError": "errors",
    "Test": "inference.distributions",
    "Means": "inference.means.means",
    "Fits": "models.grouped.fits",
    "compare": "models.compare",
    "AR1": "models.gls.structures",
    "Exchangeable": "models.gls.structures",
    "GroupVariances": "models.gls.structures",
    "Unstructured": "models.gls.structures",
    "PowerVariance": "models.gls.structures",
    "m_estimate": "models.equations.estimate",
    "z_estimate": "models.equations.estimate",
    "Fit": "models.base.fit",
    "glm": "models.glm.glm",
    "glmer": "models.glmer.glmer",
    "gls": "models.gls.gls",
    "ols_is_blue": "models.gls.gls",
    "iv": "models.iv.iv",
    "LinearFit": "models.linear.fit",
    "estimability": "models.linear.estimability",
    "lm": "models.linear.lm",
    "lmer": "models.mixed.lmer",
    "MixedFit": "models.mixed.fit",
    "nls": "models.nonlinear.nls",
    "power": "models.linear.power",
    "sample_size": "models.linear.power",
    "rq": "models.quantile.rq",
    "ridge": "models.ridge.ridge",
    "rlm": "models.robust.rlm",
    "load": "loading",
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
    "MixedFit",
    "NotEstimableError",
    "PowerVariance",
    "Test",
    "Unstructured",
    "boxcox",
    "compare",
    "estimability",
    "glm",
    "glmer",
    "gls",
    "iv",
    "lm",
    "lmer",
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
    "sample_size",
    "select",
    "simulate",
    "study",
    "z_estimate",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"betahat has no attribute {name!r}")
    value = getattr(importlib.import_module(f"betahat.{_HOMES[name]}"), name)
    # A study runs the user's own code, which keeps its threads. The fits in it are entry points themselves.
    if isinstance(value, FunctionType) and name not in ("study", "read"):
        from betahat.runtime.threads import entry_point

        value = entry_point(value)
        value.__module__ = __name__  # where pickle will look for it
    return globals().setdefault(name, value)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
