"""The estimators that `simulate` knows by name, and the data that the others are handed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.data.columns import Categories, Column
from betahat.data.table import Table
from betahat.design.design import Design
from betahat.errors import BetahatError, listing
from betahat.inference.sandwich.robust import HC_KINDS
from betahat.models.glm.families import Family

if TYPE_CHECKING:
    import pandas as pd

LINEAR = ("ols", "robust", *HC_KINDS, "HAC", "gls")
_NAMES = (*LINEAR, "glm", "firth", "lmer", "glmer", "huber", "bisquare", "mm", "quantile")
_SYNONYMS = {"lm": "ols", "rq": "quantile", "median": "quantile", "rlm": "huber"}
_SPELLINGS = {name.lower(): name for name in _NAMES} | _SYNONYMS


def read_estimators(given: Any, family: Family | None, is_mixed: bool) -> dict[str, Any]:
    """By label: a function, or one of the known names. `is_mixed` says that the fitted formula has random terms."""
    mixed = "glmer" if family else "lmer"
    given = (mixed if is_mixed else "glm" if family else "ols") if given is None else given
    if not isinstance(given, Mapping):
        listed = [given] if isinstance(given, str) or not np.iterable(given) else list(given)
        given = {getattr(each, "__name__", str(each)): each for each in listed}
        if len(given) < len(listed):
            raise BetahatError('Two estimators have the same name. Label them, as in {"first": f, "second": g}.')
    unfit = {"lmer", "glmer", *(() if family else ("glm", "firth"))} - {mixed if is_mixed else ""}
    allowed = [name for name in _NAMES if name not in unfit]
    found = {label: each if callable(each) else _SPELLINGS.get(str(each).lower()) for label, each in given.items()}
    unknown = [repr(given[label]) for label, each in found.items() if not callable(each) and each not in allowed]
    if unknown or not found:
        fault = f"The estimator {unknown[0]} is not known" if unknown else "There are no estimators"
        raise BetahatError(f"{fault}. Give a function of the data, or one of: {listing(allowed, 20)}.")
    return {str(label): each for label, each in found.items()}


def response_name(design: Design) -> str:
    """The column that the drawn response goes in."""
    assert design.plan.formula.left is not None
    return str(design.plan.formula.left.value)


def fixed_formula(design: Design) -> str:
    """The formula without its random terms."""
    plan = design.plan
    if not plan.random:
        return plan.formula.text
    terms = [term.text for term in plan.terms if term.variables] + [f"offset({node.text})" for node in plan.offsets]
    return f"{plan.response_text} ~ {' + '.join([str(int(plan.intercept)), *terms])}"


def named_estimator(name: str, design: Design, family: Family | None) -> Callable[[Any], Any]:
    """The shipped model behind a name, as a function of the data. Only the mixed models fit the random terms."""
    from betahat.models.glm.glm import glm
    from betahat.models.glmer.glmer import glmer
    from betahat.models.linear.lm import lm
    from betahat.models.mixed.lmer import lmer
    from betahat.models.quantile.rq import rq
    from betahat.models.robust.rlm import rlm

    formula = fixed_formula(design)
    if name == "lmer":
        return partial(lmer, design.plan.formula.text)
    if name == "glmer" and family is not None:
        return partial(glmer, design.plan.formula.text, family=family.name, link=family.link_name)
    if name == "robust":
        return lambda data: lm(formula, data).robust()
    if name in ("glm", "firth") and family is not None:
        return partial(glm, formula, family=family.name, link=family.link_name, firth=name == "firth")
    if name == "quantile":
        return partial(rq, formula)
    return partial(rlm, formula, method="mm") if name == "mm" else partial(rlm, formula, loss=name)


def as_frame(table: Table) -> pd.DataFrame:
    """A design as a user's estimator gets it."""
    import pandas as pd

    def plain(column: Column) -> Any:
        if not isinstance(column, Categories):
            return column
        levels: Any = pd.Index(list(column.levels))
        values = pd.Categorical.from_codes(column.codes, levels)
        return values if column.declared and not column.is_boolean else np.asarray(values)

    return pd.DataFrame({name: plain(table.column(name)) for name in table.names})
