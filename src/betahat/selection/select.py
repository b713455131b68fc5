"""Choose the terms of a linear model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.design.build import build_design, rebuild_design
from betahat.errors import BetahatError, FormulaError, check_choice, check_probability, listing, suggestion
from betahat.formula.parts import parse_formula
from betahat.formula.plan import Plan, Term
from betahat.formula.terms import expand
from betahat.models.linear.fit import LinearFit
from betahat.models.linear.solver import fit_design
from betahat.present.summary import Summarised, Summary, number_grid
from betahat.present.table import result_table
from betahat.selection.candidates import Candidates, Model
from betahat.selection.columns import submodel_basis
from betahat.selection.criterion import CRITERIA, Criterion
from betahat.selection.event import SelectionEvent
from betahat.selection.search import METHODS, Search
from betahat.selection.stepwise import step_p_value

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_CONDITIONAL = (
    "These terms were chosen on the same data. The p-values and limits are conditional on that search, with the "
    "full model's sigma on {df:,} df; estimates, standard errors and predictions are not adjusted."
)
_NO_VARIANCE = (
    "These terms were chosen on the same data, and the full model leaves no residual df for a variance that the "
    "search has not biased. So there are no p-values or limits. Offer fewer terms, or test these on new data."
)


@dataclass(frozen=True, eq=False, repr=False)
class Selection(Summarised):
    """The result of `select`."""

    best: LinearFit
    """The fit of the chosen terms. Its p-values and limits are conditional on the search."""
    method: str
    criterion: str
    _columns: dict[str, Any]
    _index: pd.Index[int]
    _chosen: int

    def table(self) -> pd.DataFrame:
        """After an exhaustive search, row k is the best model of k terms; otherwise a row is a step of the path."""
        return result_table(self._columns, self._index.view(), self._title(), notes=[f"Chosen: {self.best.formula}"])

    def _title(self) -> str:
        return f"{self.method.capitalize()} search by {self.criterion}, on {self.best.nobs:,} rows"

    def summary(self) -> Summary:
        """What printing shows: the main columns of `table`, with the chosen row marked."""
        columns, exhaustive = self._columns, self.method == "exhaustive"
        labels = [f"{row}{' *' * (row == self._chosen)}" for row in self._index]
        shown = dict.fromkeys(["rank", "rss", "adj_r2", self.criterion])
        grid = number_grid(str(self._index.name), labels, {name: columns[name].tolist() for name in shown}, digits=6)
        grid = replace(grid, remarks=columns["terms" if exhaustive else "action"].tolist())
        return Summary(self._title(), grid=grid, statistics=[f"* Chosen: {self.best.formula}"])

    def plot(self, ax: Axes | None = None) -> Figure:
        """Plot the criterion at each step of the search, or for each number of terms, into `ax` or a new figure."""
        from betahat.present.plots import selection_path

        name, path = "bic" if self.criterion == "p_value" else self.criterion, self.table()
        return selection_path(path[name], path.get("action"), path["terms"], self._chosen, ax)


def select(
    formula: Any,
    data: Any,
    *,
    method: str = "exhaustive",
    criterion: str = "bic",
    keep: str | Sequence[str] = (),
    alpha: float = 0.05,
    weights: Any = None,
    freq: Any = None,
    intercept: bool = True,
) -> Selection:
    """Search the subsets of the formula's terms. Whole terms move, and an interaction keeps its margins.

    Parameters
    ----------
    formula, data, weights, freq, intercept
        The full model, as in `lm`.
    method
        "exhaustive", "stepwise", "forward" or "backward". Stepwise and backward search start from the full model.
    criterion
        "bic", "aic", "aicc", "adj_r2" or "cp"; or "p_value", which judges each step by its F test.
    keep
        Terms that stay, with their margins.
    alpha
        The level of those F tests.

    Returns
    -------
    Selection
        The models compared, and the chosen fit as `.best`, whose tests and limits allow for the search.

    Examples
    --------
    >>> found = bh.select("y ~ x1 + x2 + x3 + g", data, criterion="aic")
    >>> found.best.table()
    """
    check_choice("method", method, METHODS)
    check_choice("criterion", criterion, CRITERIA)
    check_probability("alpha", alpha)
    if method == "exhaustive" and criterion == "p_value":
        raise BetahatError('P-values judge steps, not whole models. Use method="stepwise", "forward" or "backward".')
    design = build_design(formula, data, weights=weights, freq=freq, intercept=intercept, keep_references=True)
    full, plan = fit_design(design.in_column_order()), design.plan
    if full.df_resid < (3 if criterion == "aicc" else 1) and (method in ("stepwise", "backward") or criterion == "cp"):
        raise BetahatError(
            f"The full model leaves {full.df_resid} residual degrees of freedom, too few to start from. "
            'Use method="forward" with aicc or bic, or offer fewer terms.'
        )
    terms, named = plan.terms[plan.intercept :], [keep] if isinstance(keep, str) else [] if keep is None else list(keep)
    candidates = Candidates.of(design.schema, full.solved)
    kept = _kept_terms(terms, named) if named else frozenset()
    search = Search(candidates, method, criterion, kept.union(*(candidates.below[term] for term in kept)), alpha)
    models, chosen = search.run()
    texts = [terms[term].text for term in sorted(models[chosen].terms)]
    best = fit_design(rebuild_design(design, plan.formula_text(terms=texts)))
    columns, index = _results(models, search, full)
    best = _conditional(best, full, search, models[chosen].terms)
    return Selection(best, method, criterion, columns, index, int(index[chosen]))


def _conditional(best: LinearFit, full: LinearFit, search: Search, chosen: frozenset[int]) -> LinearFit:
    """The chosen fit, with the selection event in its covariance."""
    embedding = partial(submodel_basis, full.design.schema, full.solved, best.design.schema, best.estimates)
    covariance = replace(best.estimates.covariance, selection=SelectionEvent(search, chosen, embedding))
    note = _CONDITIONAL.format(df=full.df_resid) if full.df_resid else _NO_VARIANCE
    return replace(best, estimates=best.estimates.with_covariance(covariance), notes=(note,))


def _kept_terms(terms: Sequence[Term], keep: Sequence[str]) -> frozenset[int]:
    """The terms named, in any spelling."""
    by_label = {term.label: place for place, term in enumerate(terms)}
    by_key = {frozenset(v.node.key for v in term.variables): place for place, term in enumerate(terms)}
    kept = set()
    for text in keep:
        if not isinstance(text, str):
            raise FormulaError(f"keep takes the names of terms, not {text!r}. Choose from: {listing(by_label)}.")
        if text in by_label:
            kept.add(by_label[text])
            continue
        expansion = expand(parse_formula(f"~ {text}"), ())
        for term in expansion.terms:
            key = frozenset(expansion.variables[i].key for i in term)
            if key not in by_key and text != "Intercept":
                raise FormulaError(
                    f"keep names {text!r}, which is not a term of the formula. {suggestion(text, by_label)}"
                )
            kept.update([by_key[key]] if key in by_key else [])
    return frozenset(kept)


def _results(models: list[Model], search: Search, full: LinearFit) -> tuple[dict[str, Any], pd.Index[int]]:
    """The table's columns and index."""
    import pandas as pd

    candidates, judge, method, plan = search.candidates, search.criterion, search.method, full.design.plan
    n, labels = full.nobs, plan.labels
    rss, rank = np.array([model.rss for model in models]), np.array([model.rank for model in models])
    constant = n * (math.log(2 * math.pi / n) + 1 + 2 * math.log(candidates.unit)) - full.design.counts.log_weights
    centred = np.array([_spans_constant(plan, model) for model in models])
    total = np.where(centred, (full.solved.total_norm / candidates.unit) ** 2, 1)
    columns: dict[str, Any] = {}
    if method != "exhaustive":
        changes = [(labels[next(iter(a.terms ^ b.terms))], a.terms < b.terms) for a, b in pairwise(models)]
        columns["action"] = pd.array(
            ["start", *(f"{'+' if added else '-'} {label}" for label, added in changes)], "str"
        )
    terms = [" + ".join([labels[t] for t in sorted(model.terms)]) or str(candidates.base_rank) for model in models]
    with np.errstate(all="ignore"):
        columns |= {
            "terms": pd.array(terms, "str"),
            "rank": rank,
            "rss": np.where(rss > candidates.floor, rss * candidates.unit * candidates.unit, 0),
            "adj_r2": np.where(n > rank, 1 - rss / total * (n - centred) / (n - rank), np.nan),
            **{name: Criterion(name, n, judge.variance).score(rss, rank) + constant for name in ("aic", "aicc", "bic")},
            "cp": rss / judge.variance + 2 * rank - n,
        }
    if method == "exhaustive":
        return columns, pd.Index(np.array([len(model.terms) for model in models]), name="size", copy=False)
    columns["p_value"] = np.array(
        [math.nan, *(step_p_value(a.rss, a.rank, b.rss, b.rank, n) for a, b in pairwise(models))]
    )
    return columns, pd.RangeIndex(len(models), name="step")


def _spans_constant(plan: Plan, model: Model) -> bool:
    return plan.intercept or any(len(plan.terms[t].factors) == len(plan.terms[t].variables) for t in model.terms)
