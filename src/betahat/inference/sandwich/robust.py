"""Choose and build the sandwich covariance that `robust()` asks for.

A kind that is named is the textbook's. Where none is, the choice is one whose tests hold their level in small samples.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from betahat.data.source import per_row_options
from betahat.design.absorbed import AbsorbedDesign
from betahat.design.design import Design
from betahat.errors import BetahatError, check_choice
from betahat.inference.covariance import Covariance, StructuredDfRule, joined_unknowns
from betahat.inference.df import CoefficientDf
from betahat.inference.sandwich import serial, survey
from betahat.inference.sandwich.absorbed import (
    CrossingEffects,
    single_cluster_effects,
    with_absorbed,
    without_transform,
)
from betahat.inference.sandwich.clusters import FEW_CLUSTERS, Clustering, enough_clusters
from betahat.inference.sandwich.cr1 import cluster_sums, cr1, small_sample_factor
from betahat.inference.sandwich.cr2 import MOST_VALUES, Leverages, leverage_adjusted
from betahat.inference.sandwich.hc import heteroskedastic, with_deleted_residuals
from betahat.inference.sandwich.hc3_df import HC3Df
from betahat.inference.sandwich.matched_df import with_matched_df
from betahat.inference.sandwich.nesting import Nesting
from betahat.inference.sandwich.newey_west import in_row_order
from betahat.inference.sandwich.scores import Scores
from betahat.inference.sandwich.single_cluster import single_cluster_directions
from betahat.linalg.bordered import Operator

HC_KINDS = ("HC0", "HC1", "HC2", "HC3", "HC4")
CLUSTER_KINDS = ("CR1", "CR2", "CR3")
KINDS = (*HC_KINDS, *CLUSTER_KINDS, "HAC", "EWC", "survey")
_MOST_DEFAULT_WORK = 3e11
"""The arithmetic, some ten seconds of it, beyond which the default is CR1 even for few clusters."""
_MATCHING_WORK, _MATCHING_WORK_PER_ROW = 5e8, 2e4
"""The arithmetic that CR2 may take where it serves only for CR1's df: a few times that of the fit and CR1."""

_GOES_WITH = {
    "cluster": (*CLUSTER_KINDS, "survey"),
    "lags": ("HAC",),
    "time": ("HAC", "EWC"),
    "group": ("HAC",),
    "strata": ("survey",),
}


@dataclass(frozen=True)
class Request:
    """The arguments of `robust()`."""

    kind: str | None = None
    cluster: Any = None
    lags: Any = None
    time: Any = None
    group: Any = None
    strata: Any = None

    def checked(self, is_survey: bool) -> Request:
        """With the kind filled in wherever the options decide it. It stays None for a default HC or CR kind."""
        kind = self.kind
        if isinstance(kind, str):
            kind = next((known for known in KINDS if known.casefold() == kind.casefold()), kind)
        check_choice("kind", kind, (*KINDS, None))
        if kind is None and self.group is not None and self.lags is None and self.cluster is None:
            # Independent series are clusters, and clustering needs no bound on how far the correlation reaches.
            return replace(self, cluster=self.group, group=None, time=None).checked(is_survey)
        if kind is None and self.cluster is None and (self.lags is not None or self.time is not None):
            kind = "EWC" if self.lags is None else "HAC"
        elif kind is None and (self.strata is not None or is_survey):
            kind = "survey"
        for option, kinds in _GOES_WITH.items():
            if getattr(self, option) is not None and kind not in kinds and (kind or option != "cluster"):
                named = " or ".join(f'"{known}"' for known in kinds)
                raise BetahatError(f"{option}= goes with the kind {named}, not {f'{kind!r}' if kind else 'cluster='}.")
        if kind in CLUSTER_KINDS and self.cluster is None:
            raise BetahatError(f'"{kind}" needs cluster=, a column that names each row\'s cluster.')
        if self.lags is not None and (not isinstance(self.lags, numbers.Integral) or int(self.lags) < 0):
            raise BetahatError(f"lags={self.lags!r} must be a whole number, at least 0.")
        return replace(self, kind=kind, lags=None if self.lags is None else int(self.lags))


def robust_covariance(
    scores: Callable[[], Scores], request: Request, root: Operator, design: Design | None, is_survey: bool = False
) -> Covariance:
    """The covariance for a fit with these `scores`, whose coefficients have the loadings `root`.

    `design` is the fit's, if it has a formula, and `is_survey` says that its weights are sampling weights.
    """
    request, complete = request.checked(is_survey), partial(_with_design, scores, design)
    if request.kind is None and request.cluster is None:
        complete = partial(_with_design_leverage, complete)
    model, kind = complete(), request.kind
    if model.no_leverage and kind in ("HC2", "HC3", "HC4", "CR2", "CR3"):
        raise BetahatError(
            f'{kind} corrects for leverage, which {model.no_leverage}. Use "HC0", "HC1", "CR1" or bootstrap().'
        )
    if kind == "survey":
        covariance = _design_based(model, request, root)
    elif kind in ("HAC", "EWC"):
        covariance = _over_time(model, request)
    elif request.cluster is not None:
        covariance = _clustered(model, kind, request.cluster, root)
    elif kind is None and not model.no_leverage and not (model.absorption and model.absorption.no_leverage):
        covariance = replace(heteroskedastic(model, "HC3"), label="HC3, Satterthwaite df", df_rule=HC3Df(complete))
    else:
        covariance = heteroskedastic(model, kind or ("HC1" if model.absorbed else "HC0"))
    if kind in (None, "survey") and covariance.df_rule is None and not covariance.clusters:
        covariance = replace(covariance, df=min(covariance.df, model.bread_df))
    # Residuals that are all zero, or all forced to be, leave nothing to estimate a variance from.
    if model.scale == 0 or model.nobs <= model.parameters:
        return replace(model.classical, label=covariance.label, df=covariance.df)
    if isinstance(rule := covariance.df_rule, StructuredDfRule) and rule.needs_rows:
        covariance = replace(covariance, df_rule=CoefficientDf.by(rule, root))
    unknown = joined_unknowns([covariance.unknown, model.classical.unknown])
    return replace(covariance, unknown=unknown, is_sandwich=True)


def _with_design(scores: Callable[[], Scores], design: Design | None) -> Scores:
    model = scores()
    return with_absorbed(replace(model, design=model.design or design))


def _with_design_leverage(scores: Callable[[], Scores]) -> Scores:
    model = scores()
    return replace(model, no_leverage="") if model.borrows_leverage else model


def _nesting(scores: Scores, clustering: Clustering, cluster: Any, count: int) -> Nesting:
    """Rows that a model has transformed no longer carry its factors, so these are then read from its design."""
    if scores.design is not None and not isinstance(scores.rows, Design) and scores.design.plan.factors:
        clustering = Clustering.of(scores.design, cluster)
    return Nesting.of(scores, without_transform(clustering), count, cluster if isinstance(cluster, str) else None)


def _clustered(scores: Scores, kind: str | None, cluster: Any, root: Operator) -> Covariance:
    clustering = Clustering.of(scores.rows, cluster)
    ways = len(clustering.ways)
    if kind in ("CR2", "CR3") and ways > 1:
        raise BetahatError(f'{kind} takes one cluster column. For two, use "CR1", or "a:b" for their combinations.')
    may_adjust, sums = kind != "CR1" and ways == 1 and not scores.no_leverage, None
    if not may_adjust or (kind is None and not 0 < clustering.known_count <= FEW_CLUSTERS):
        sums = cluster_sums(scores, clustering)
        may_adjust = may_adjust and sums[0].shape[0] <= FEW_CLUSTERS
    if may_adjust and (adjusted := _adjusted(scores, kind, clustering, cluster, _MOST_DEFAULT_WORK)):
        return adjusted
    sums = sums or cluster_sums(scores, clustering)
    nesting = _nesting(scores, clustering, cluster, min(part.shape[0] for part in sums))
    covariance = _with_effects_of_single_clusters(scores, cr1(scores, clustering, sums, nesting), clustering)
    if kind is not None or may_adjust:
        return covariance

    def adjust(way: int) -> Covariance | None:
        alone = replace(scores, no_leverage="", inverse_jacobian=None)
        most_work = min(_MATCHING_WORK + _MATCHING_WORK_PER_ROW * scores.rows.count, _MOST_DEFAULT_WORK)
        return _adjusted(alone, None, clustering.one_way(way), per_row_options(cluster)[way], most_work)

    factor = small_sample_factor(scores, covariance.clusters, nesting)
    return with_matched_df(covariance, scores, sums[:ways], factor, adjust, root)


def _adjusted(
    scores: Scores, kind: str | None, clustering: Clustering, cluster: Any, most_work: float
) -> Covariance | None:
    """CR2 or CR3. With no `kind` named it is CR2, or None where that takes more than `most_work`."""

    def is_wanted(leverages: Leverages) -> bool:
        return kind is not None or (leverages.values <= MOST_VALUES / 4 and leverages.work <= most_work)

    if (absorbed := scores.absorption) is not None:
        sizes, crossing = without_transform(clustering).sizes(), CrossingEffects.of(scores, absorbed, clustering)
        if (kind is not None or crossing.is_within_reach) and is_wanted(crossing.leverages(sizes)):
            return crossing.leverage_adjusted(kind or "CR2", sizes)
        return None
    sizes, nested = clustering.sizes(), np.zeros(0, bool)
    if scores.is_sparse:
        nested = _nesting(scores, clustering, cluster, enough_clusters(len(sizes))).eliminated[0]
    leverages = Leverages.of(scores, sizes, nested)
    return leverage_adjusted(scores, kind or "CR2", clustering, leverages) if is_wanted(leverages) else None


def _with_effects_of_single_clusters(scores: Scores, covariance: Covariance, clustering: Clustering) -> Covariance:
    if not isinstance(scores.design, AbsorbedDesign) or not scores.rank:
        return covariance
    found = [single_cluster_effects(scores, scores.design, clustering, way) for way in range(len(clustering.ways))]
    return replace(covariance, unknown=joined_unknowns([covariance.unknown, *found]))


def _without_single_clusters(
    scores: Scores, covariance: Covariance, cluster: Any, sums: Any, are_plain: bool = True
) -> Covariance:
    """The covariance with no variance for what one of these clusters alone determines.

    Their `sums` of scores can spare a search for that if they `are_plain`, and not corrected for leverage.
    """
    if scores.design is None:
        return covariance
    clustering = Clustering.of(scores.rows, cluster)
    nested = _nesting(scores, clustering, cluster, scores.nobs + 1).eliminated[0]
    unknown = single_cluster_directions(scores, clustering, 0, sums if are_plain else None, nested)
    covariance = replace(covariance, unknown=unknown, clusters=sums.shape[0])
    return _with_effects_of_single_clusters(scores, covariance, clustering)


def _over_time(scores: Scores, request: Request) -> Covariance:
    time = serial.time_index(scores.rows) if request.time is None else request.time
    if time is None and request.group is None and request.kind == "HAC":
        return in_row_order(scores, request.lags)
    series = serial.Series.of(with_deleted_residuals(scores) if request.kind == "EWC" else scores, time, request.group)
    pooled = request.group is None and len(series.times) < scores.rows.count
    if request.kind == "EWC":
        covariance = serial.cosine(scores, series)
    else:
        covariance = serial.bartlett(scores, series, request.lags, pooled)
    if not pooled:
        return covariance
    return _without_single_clusters(scores, covariance, time, series.sums, are_plain=request.kind != "EWC")


def _design_based(scores: Scores, request: Request, root: Operator) -> Covariance:
    if request.cluster is None and request.strata is None:
        return survey.independent_rows(scores)
    units = None if request.cluster is None else Clustering.of(scores.rows, request.cluster)
    strata = None
    if request.strata is not None:
        strata = Clustering.of(units.rows if units else scores.rows, request.strata, "strata")
    if units is not None and len(units.ways) > 1 and strata is None:
        return _clustered(scores, "CR1", request.cluster, root)
    if any(way is not None and len(way.ways) > 1 for way in (units, strata)):
        raise BetahatError(
            'A survey has one column of first-stage units and one of strata. For combinations write "a:b".'
        )
    covariance, sums = survey.stratified(scores, units, strata)
    if units is None:
        return covariance
    # Units may be numbered anew in each stratum.
    within = (
        units
        if strata is None
        else replace(units, rows=strata.rows, ways=[(*strata.ways[0], *units.ways[0])], known_count=0)
    )
    return _without_single_clusters(scores, covariance, within, sums)
