"""Open a saved fit."""

from __future__ import annotations

from typing import Any

from betahat.models.absorbed.glm import AbsorbedGlmFit
from betahat.models.absorbed.linear import AbsorbedLinearFit
from betahat.models.glm.families import Family
from betahat.models.glm.fit import GlmFit
from betahat.models.glm.likelihood import Outcome, Separation
from betahat.models.glmer.fit import GlmerFit
from betahat.models.gls.fit import GlsFit
from betahat.models.gls.over_time import OverTime
from betahat.models.gls.structures import AR1, Combined, Exchangeable, GroupVariances, PowerVariance, Unstructured
from betahat.models.iv.anderson_rubin import AndersonRubin
from betahat.models.iv.fit import AbsorbedIvFit, IvFit
from betahat.models.iv.instrument_tests import InstrumentTests, SavedTests
from betahat.models.linear.fit import LinearFit
from betahat.models.mixed.cross_products import CrossProducts, Link
from betahat.models.mixed.effects import GroupingEffects, RandomEffects
from betahat.models.mixed.fit import MixedFit
from betahat.models.mixed.terms import RandomGrouping
from betahat.models.nonlinear.fit import NonlinearFit
from betahat.models.quantile.rq import QuantileFit
from betahat.models.reml.df import EstimatedDf, SamplingErrors
from betahat.models.ridge.ridge import RidgeFit, Shrinkage
from betahat.models.robust.rlm import RobustFit
from betahat.saving.files import read_fit
from betahat.selection.candidates import Candidates
from betahat.selection.event import SelectionEvent
from betahat.selection.search import Search

# The classes that the layouts in `betahat.saving` name. A file can build no others.
_CLASSES = (
    *(AbsorbedLinearFit, AbsorbedGlmFit),
    *(LinearFit, QuantileFit, RobustFit, NonlinearFit),
    *(GlsFit, AR1, Exchangeable, GroupVariances, PowerVariance, Unstructured, Combined, OverTime),
    *(GlmFit, GlmerFit, Outcome, Family, Separation),
    *(IvFit, AbsorbedIvFit, InstrumentTests, SavedTests, AndersonRubin),
    *(MixedFit, RandomEffects, GroupingEffects, RandomGrouping, CrossProducts, Link, EstimatedDf, SamplingErrors),
    *(RidgeFit, Shrinkage),
    *(SelectionEvent, Search, Candidates),
)


def load(path: Any) -> Any:
    """Read a fit that `fit.save` wrote, in this release or an earlier one.

    Parameters
    ----------
    path
        The JSON file.

    Returns
    -------
    Fit
        It predicts and tests as before. What needs the rows of the data raises a `DataError`.

    Examples
    --------
    >>> bh.lm("y ~ x", data).save("fit.json")
    >>> bh.load("fit.json").predict({"x": [1, 2]})
    """
    return read_fit(path, {kind.__name__: kind for kind in _CLASSES})
