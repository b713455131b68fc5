"""Choose the terms of a linear model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.arrays import table
from betahat.design.build import build_design, rebuild_design
from betahat.errors import BetahatError, FormulaError, check_choice, check_probability, listing, suggestion
from betahat.formula.terms import expand, parse_formula
from betahat.models.linear.fit import LinearFit
from betahat.models.linear.solver import fit_design
from betahat.present.summary import Summarised, Summary, number_grid
from betahat.runtime.threads import blas_threads_for
from betahat.selection.candidates import Candidates, Model
from betahat.selection.criterion import CRITERIA, TIE, Criterion
from betahat.selection.exhaustive import best_of_each_size
from betahat.selection.stepwise import step_p_value, walk

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

METHODS = ("exhaustive", "stepwise", "forward", "backward")
AFTER_SELECTION = (
    "These terms were chosen on the same data. The p-values and intervals ignore that selection, so they are too "
    "optimistic; confirm them on new data."
)


@dataclass(frozen=True, eq=False, repr=False)
class Selection(Summarised):
    best: LinearFit
    method: str
    criterion: str
    _columns: dict[str, Any]
    _index: pd.Index[int]
    _chosen: int

    def table(self) -> pd.DataFrame:
        """After an exhaustive search, row k is the best model of k terms; otherwise a row is a step of the path."""
        return table(self._columns, self._index.view())

    def summary(self) -> Summary:
        columns, exhaustive = self._columns, self.method == "exhaustive"
        labels = [f"{row}{' *' * (row == self._chosen)}" for row in self._index]
        shown = dict.fromkeys(["rank", "rss", "adj_r2", self.criterion])
        grid = number_grid(str(self._index.name), labels, {name: columns[name].tolist() for name in shown}, digits=6)
        grid = replace(grid, remarks=columns["terms" if exhaustive else "action"].tolist())
        title = f"{self.method.capitalize()} search by {self.criterion}, on {self.best.nobs:,} rows"
        return Summary(title, grid=grid, statistics=[f"* Chosen: {self.best.formula}"])

    def plot(self, ax: Axes | None = None) -> Figure:
        """The criterion along the path, or by number of terms."""
        from betahat.present.plots import selection_path

        name, path = "bic" if self.criterion == "p_value" else self.criterion, self.table()
        return selection_path(path[name], path.get("action"), self._chosen, ax)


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

    `keep` names terms that stay. Stepwise and backward search start from the full model.
    """
    check_choice("method", method, METHODS)
    check_choice("criterion", criterion, CRITERIA)
    check_probability("alpha", alpha)
    if method == "exhaustive" and criterion == "p_value":
        raise BetahatError('P-values judge steps, not whole models. Use method="stepwise", "forward" or "backward".')
    design = build_design(formula, data, weights=weights, freq=freq, intercept=intercept)
    full, plan = fit_design(design.in_column_order()), design.plan
    if full.df_resid < (3 if criterion == "aicc" else 1) and (method in ("stepwise", "backward") or criterion == "cp"):
        raise BetahatError(
            f"The full model leaves {full.df_resid} residual degrees of freedom, too few to start from. "
            'Use method="forward" with aicc or bic, or offer fewer terms.'
        )
    with blas_threads_for(len(design.schema.names)):
        candidates = Candidates(design.schema, full.solved, design.schema.reader.centring.targets[0])
        named = [keep] if isinstance(keep, str) else [] if keep is None else list(keep)
        kept = _kept_terms(candidates, named) if named else frozenset()
        least = max(candidates.matrix[-1, -1] ** 2, candidates.floor)
        judge = Criterion(criterion, full.nobs, least / full.df_resid if full.df_resid else math.nan)
        if method == "exhaustive":
            models = sorted(best_of_each_size(candidates, judge, kept), key=lambda model: len(model.terms))
            scores = judge.of(models)
            chosen = int((scores <= scores.min() + TIE).argmax())
        else:
            models = walk(candidates, judge, method, kept, alpha)
            chosen = len(models) - 1
    terms = [candidates.terms[term].text for term in sorted(models[chosen].terms)]
    best = fit_design(rebuild_design(design, plan.formula_text(terms=terms)))
    columns, index = _results(models, candidates, judge, full, method)
    return Selection(replace(best, notes=(AFTER_SELECTION,)), method, criterion, columns, index, int(index[chosen]))


def _kept_terms(candidates: Candidates, keep: Sequence[str]) -> frozenset[int]:
    """The terms named, in any spelling, and their margins."""
    by_label = {term.label: place for place, term in enumerate(candidates.terms)}
    by_key = {frozenset(v.node.key for v in term.variables): place for place, term in enumerate(candidates.terms)}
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
    return frozenset(kept).union(*(candidates.below[term] for term in kept))


def _results(
    models: list[Model], candidates: Candidates, judge: Criterion, full: LinearFit, method: str
) -> tuple[dict[str, Any], pd.Index[int]]:
    """The table's columns and index."""
    import pandas as pd

    n, labels = full.nobs, [term.label for term in candidates.terms]
    rss, rank = np.array([model.rss for model in models]), np.array([model.rank for model in models])
    constant = n * (math.log(2 * math.pi / n) + 1 + 2 * math.log(candidates.unit)) - full.design.counts.log_weights
    centred = np.array([_spans_constant(candidates, model) for model in models])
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
    columns["p_value"] = np.array([math.nan, *(step_p_value(a, b, n) for a, b in pairwise(models))])
    return columns, pd.RangeIndex(len(models), name="step")


def _spans_constant(candidates: Candidates, model: Model) -> bool:
    terms = (candidates.terms[place] for place in model.terms)
    return bool(candidates.base_rank) or any(len(term.factors) == len(term.variables) for term in terms)
