"""Dates as a formula writes them, in ISO 8601, and as the days since 1970-01-01 that a column holds."""

from __future__ import annotations

import re
from typing import Any

import numpy as np


def date_text(days: float) -> str:
    """A date as ISO 8601 writes it, with its time unless that is midnight."""
    moment = np.datetime64(round(days * 86_400), "s")
    return str(moment).removesuffix("T00:00:00")


def date_index(days: Any) -> Any:
    """Days since 1970-01-01 as a pandas DatetimeIndex, to the microsecond that they can resolve."""
    import pandas as pd

    return pd.DatetimeIndex(np.round(np.asarray(days, float) * 86_400e6).astype("datetime64[us]"))


def days_of_text(text: object) -> float | None:
    """The days since 1970-01-01 of text such as "2020-03-31" or "2020-03-31 12:00"; None for anything else."""
    if not isinstance(text, str) or not re.fullmatch(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d)?)?", text):
        return None
    try:
        return float((np.datetime64(text, "s") - np.datetime64(0, "s")) / np.timedelta64(1, "D"))
    except ValueError:
        return None
