"""The rows of a report that describe whole fits: their effects, variances and statistics.

Each function takes a fit for every column, with None where the column is a table of estimates.
"""

from __future__ import annotations

import itertools
import math
import numbers
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from betahat.errors import BetahatError, suggestion
from betahat.present.document import Number
from betahat.present.numbers import decimals_for, fixed
from betahat.present.terms import relabelled, without_factor_calls

_LABELS = {
    "r2": "R²",
    "adj_r2": "Adjusted R²",
    "within_r2": "Within R²",
    "first_stage_f": "First-stage F",
    "loglik": "Log-likelihood",
    "r2_marginal": "Marginal R²",
    "r2_conditional": "Conditional R²",
    "sigma": "Residual SD",
    "aic": "AIC",
    "bic": "BIC",
    "icc": "ICC",
    "rss": "RSS",
    "df_resid": "Residual df",
}
_COMPARED = ("loglik", "aic", "bic", "deviance", "null_deviance")  # only their differences matter
_LONGEST_CELL = 20
_ALWAYS = ("n", "nobs", "clusters")
_CLUSTERS = re.compile(r"(\d[\d,]*(?: and \d[\d,]*)?) clusters")


def _cells(fits: Sequence[Any], cell: Callable[[Any], str]) -> list[str]:
    return ["" if fit is None else cell(fit) for fit in fits]


def _count(value: int) -> Number:
    return Number(f"{value:,}", value)


def _figure(value: float, digits: int) -> str:
    return "" if math.isnan(value) else Number(fixed(value, decimals_for(value, digits)), value)


def _absorbed(fit: Any) -> list[str]:
    return [term.label for term in fit.design.plan.absorbed] if hasattr(fit, "design") else []


def effect_rows(fits: Sequence[Any], large: Collection[str]) -> dict[str, list[str]]:
    """For each absorbed term and each of the `large` ones: whether each model has it, in either form."""

    def key(label: str) -> frozenset[str]:
        return frozenset(without_factor_calls(label).replace("^", ":").split(":"))

    def has(fit: Any, effect: frozenset[str]) -> str:
        factors = [term.label for term in fit.term_columns() if term.levels]
        return "Yes" if effect in map(key, [*_absorbed(fit), *factors]) else "No"

    labels: dict[frozenset[str], str] = {}
    for label in [*(label for fit in fits for label in _absorbed(fit)), *large]:
        labels.setdefault(key(label), without_factor_calls(label))
    return {label: ["" if fit is None else has(fit, effect) for fit in fits] for effect, label in labels.items()}


def random_rows(fits: Sequence[Any], digits: int, labels: Mapping[str, str]) -> list[list[str]]:
    """The standard deviations and correlations of mixed models' random effects, and their numbers of levels."""

    def figures(fit: Any) -> dict[str, str]:
        found: dict[str, str] = {}
        for grouping, covariance in getattr(fit, "random_cov", {}).items():
            group, names = relabelled(grouping, labels), [relabelled(name, labels) for name in covariance.index]
            matrix = covariance.to_numpy()
            sds = matrix.diagonal() ** 0.5
            found |= {f"SD of {name} ({group})": _figure(sd, digits) for name, sd in zip(names, sds, strict=True)}
            for i, j in itertools.combinations(range(len(names)), 2):
                if matrix[i, j]:
                    correlation = matrix[i, j] / sds[i] / sds[j]
                    found[f"Correlation of {names[i]} and {names[j]} ({group})"] = Number(
                        fixed(correlation, digits), correlation
                    )
            found[f"Levels of {group}"] = _count(len(fit.random_effects[grouping]))
        return found

    own = list(map(figures, fits))
    return [[name, *(found.get(name, "") for found in own)] for name in dict.fromkeys(itertools.chain(*own))]


def fit_rows(
    fits: Mapping[str, Any], stats: Sequence[str] | None, digits: int, labels: Mapping[str, str]
) -> tuple[list[list[str]], list[str]]:
    """The rows for the model, its size, the statistics in `stats` and its standard errors; and sentences for the note.

    `fits` are by heading. Words that would stretch a column go to the note. Where `stats` chooses, the model and the
    response are named only if they differ between the columns.
    """
    models, sentences = list(fits.values()), []
    rows = {
        "Model": _cells(models, lambda fit: fit.model_name),
        "Response": _cells(
            models, lambda fit: relabelled(getattr(fit, "formula", "").partition("~")[0].strip(), labels)
        ),
    }
    rows = {name: cells for name, cells in rows.items() if stats is None or len(set(cells) - {""}) > 1}
    for name in [name for name, cells in rows.items() if max(map(len, cells)) > _LONGEST_CELL]:
        sentences.append(_sentence(name, list(fits), rows.pop(name)))
    rows["n"] = _cells(models, lambda fit: _count(fit.nobs))
    rows["Clusters"] = _cells(models, _clusters)
    rows |= _statistic_rows(models, stats, digits, labels)
    kinds = _cells(models, lambda fit: _CLUSTERS.sub("clustered", fit.covariance_kind))
    rows["Standard errors"] = [kind.partition(", ")[0] for kind in kinds]
    if any(", " in kind for kind in kinds):
        sentences.append(_sentence("Covariance", list(fits), kinds))
    return [[labels.get(label, label), *cells] for label, cells in rows.items() if any(cells)], sentences


def _sentence(name: str, headings: Sequence[str], cells: Sequence[str]) -> str:
    """Such as "Model: A in (1), (2); B in (3)"."""
    places: dict[str, list[str]] = {}
    for heading, cell in zip(headings, cells, strict=True):
        places.setdefault(cell, []).append(heading)
    places.pop("", None)
    return f"{name}: " + "; ".join(
        f"{cell} in {', '.join(own)}" if len(places) > 1 else cell for cell, own in places.items()
    )


def _statistic_rows(
    fits: Sequence[Any], stats: Sequence[str] | None, digits: int, labels: Mapping[str, str]
) -> dict[str, list[str]]:
    figures: list[dict[str, float]] = [{} if fit is None else fit.statistics() for fit in fits]
    known = sorted(dict.fromkeys(itertools.chain(*figures)), key=lambda name: name in _COMPARED)
    rows = {}
    for name in known if stats is None else [name for name in stats if name not in _ALWAYS]:
        values = [
            own.get(name, getattr(fit, name, None) if stats else None) for fit, own in zip(fits, figures, strict=True)
        ]
        if stats and not any(isinstance(value, numbers.Real) for value in values):
            raise BetahatError(f"No model has the statistic {name!r}. {suggestion(name, known)}")
        label = labels.get(name, _LABELS.get(name, name.replace("_", " ").capitalize()))
        rows[label] = [_statistic(name, value, digits) for value in values]
    return rows


def _statistic(name: str, value: Any, digits: int) -> str:
    if isinstance(value, numbers.Integral):
        return _count(int(value))
    if not isinstance(value, float):
        return ""
    if math.isfinite(value) and "r2" in name:
        return Number(fixed(value, digits), value)
    return _figure(value, min(digits, 1) if name in _COMPARED and abs(value) >= 10 else digits)


def _clusters(fit: Any) -> str:
    counts = _CLUSTERS.findall(fit.covariance_kind)
    text = " and ".join(counts)
    return _count(int(text.replace(",", ""))) if text and " " not in text else text
