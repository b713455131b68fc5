"""Dates counted in a series' own period, so that consecutive months lie one step apart."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from betahat.arrays import Array

UNITS = {"year": 365.25, "quarter": 365.25 / 4, "month": 365.25 / 12, "week": 7.0, "day": 1.0, "second": 1 / 86_400}
"""The length of each unit in days."""

_SHORTEST_DAY = 0.9  # a day on which the clocks go forward has 23 hours
_CALENDAR_SLACK = 0.2  # month ends, last working days and holidays move a date by less than this share of its period


@dataclass(frozen=True)
class Period:
    """The step from one date of a series to the next: `step` times one of the `UNITS`."""

    unit: str
    step: int = 1

    def __str__(self) -> str:
        return self.unit if self.step == 1 else f"{self.step} {self.unit}s"

    def counts(self, days: Array) -> Array:
        """The number of the unit in which each date lies. Only differences between these have a meaning."""
        days = np.asarray(days)
        start = days.min() if len(days) else 0.0
        if self.unit in ("second", "day", "week"):
            return np.asarray(np.rint((days - start) / UNITS[self.unit]), np.int64)
        # Local midnight falls some hours to either side of midnight in UTC, and moves with summer time.
        whole_days = (np.rint(days - start) + np.rint(start)).astype(np.int64)
        months = whole_days.astype("datetime64[D]").astype("datetime64[M]").astype(np.int64)
        return np.asarray(months // round(UNITS[self.unit] / UNITS["month"]))

    def numbers(self, days: Array) -> Array:
        """The number of the period in which each date lies. A period that the series skips keeps its number."""
        return self.counts(days) // self.step


def series_period(days: Array, groups: Array | None = None) -> Period:
    """The longest period of which every step between successive dates is a whole multiple.

    Parameters
    ----------
    days
        Days since 1970-01-01, as a `Dates` column holds them, in any order and without missing values.
    groups
        Codes of separate series. Only steps within a series count, so firms may end their years in different months.
    """
    order = np.argsort(days) if groups is None else np.lexsort((days, groups))
    earlier, later = order[:-1], order[1:]
    is_step = days[later] != days[earlier]
    if groups is not None:
        is_step &= groups[later] == groups[earlier]
    earlier, later = earlier[is_step], later[is_step]
    if not len(later):
        return Period("day")

    def steps_in(unit: str) -> Array:
        counts = Period(unit).counts(days)
        return np.asarray(counts[later] - counts[earlier])

    def period_in(unit: str) -> Period:
        return Period(unit, max(int(np.gcd.reduce(steps_in(unit))), 1))

    if (days[later] - days[earlier]).min() < _SHORTEST_DAY:
        return period_in("second")
    gaps = steps_in("day")
    shortest = max(int(gaps.min()), 1)
    # Equal steps of under four weeks, or of whole weeks, owe nothing to the months.
    if (gaps % shortest).any() or (shortest > 28 and shortest % 7):
        for unit in ("year", "quarter", "month", "week"):
            multiple = shortest / UNITS[unit]
            slack = _CALENDAR_SLACK if unit != "week" or multiple < 2 else 0
            if abs(multiple - max(round(multiple), 1)) <= slack and steps_in(unit).min() > 0:
                return period_in(unit)
    return period_in("day" if (gaps % 7).any() else "week")
