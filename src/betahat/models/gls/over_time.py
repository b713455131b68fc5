"""The covariance matrix of one group's errors over the levels of time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Dates, as_categories, as_numbers, level_label
from betahat.data.iso_dates import date_text
from betahat.data.levels import in_model_order
from betahat.design.design import Design
from betahat.models.gls.structures import AR1, Combined, GroupVariances, Structure, Unstructured, parts_of


@dataclass(frozen=True)
class OverTime:
    """Σ, without the factor σ², over the levels `labels` of the column `name`."""

    name: str
    labels: Sequence[str]
    matrix: Array


def over_time(
    structure: Structure | Combined | None, params: dict[str, float], design: Design, most: int
) -> OverTime | None:
    """None where the structure has no correlation, or has more than `most` times.

    Exchangeable rows have no time. Their levels are those of a `GroupVariances` column that no group repeats, and
    else the places in the largest group.
    """
    correlation, variance = parts_of(structure) if structure else (None, None)
    if correlation is None or structure is None:
        return None
    if isinstance(correlation, Unstructured):
        found = _unstructured(correlation.time, params)
        if isinstance(design.columns([found.name])[found.name], Dates):
            return replace(found, labels=[date_text(float(days)) for days in found.labels])
        return found
    columns, rho = design.columns(structure.columns), params["rho"]
    if isinstance(correlation, AR1):
        given = design.source.load(structure.columns).chunk(structure.columns).columns
        times, rows = np.unique(correlation.times(columns, design.positions(), given), return_index=True)
        name = correlation.time
    else:
        groups, name, rows = as_categories(columns[correlation.group]).codes.astype(np.intp), None, np.empty(0, np.intp)
        times = np.arange(np.bincount(groups).max())
        if isinstance(variance, GroupVariances):
            levels = in_model_order(as_categories(columns[variance.column]))
            if len(np.unique(groups * len(levels.levels) + levels.codes)) == len(groups):
                (times, rows), name = np.unique(levels.codes, return_index=True), variance.column
    if len(times) > most:
        return None
    gaps = np.abs(np.subtract.outer(times, times))
    matrix = rho ** (gaps if isinstance(correlation, AR1) else gaps > 0)
    if name is None:
        return OverTime("row", [str(int(time) + 1) for time in times], matrix)
    factor = as_categories(column := columns[name][rows])
    labels = [level_label(factor.levels[code]) for code in factor.codes]
    if variance is not None and variance.column == name:
        by_level = isinstance(variance, GroupVariances)
        spreads = (
            np.array([params[label] for label in labels])
            if by_level
            else np.abs(as_numbers(column, name)) ** params["power"]
        )
        matrix = matrix * np.outer(spreads, spreads)
    if isinstance(columns[name], Dates):
        stamps = np.round(as_numbers(column, name) * 86400).astype("datetime64[s]")
        labels = np.datetime_as_string(stamps, "auto").tolist()
    return OverTime(name, labels, matrix)


def _unstructured(time: str, params: dict[str, float]) -> OverTime:
    """The parameters are the standard deviations, and then the correlations row by row."""
    names, values = list(params), np.array(list(params.values()))
    count = next((j for j, name in enumerate(names) if not name.startswith("sd(")), len(names))
    upper = np.zeros((count, count))
    upper[np.triu_indices(count, 1)] = values[count : count * (count + 1) // 2]
    matrix = (upper + upper.T + np.eye(count)) * np.outer(values[:count], values[:count])
    return OverTime(time, [name[3:-1] for name in names[:count]], matrix)
