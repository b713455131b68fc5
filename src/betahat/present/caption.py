"""The caption of a result table, which can be written without importing pandas."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

MOST_TABLE_ROWS = 400
"""A longer table prints its first and last rows."""
MOST_DATA_ROWS = 60
"""The same for a table with a row for each row of the data."""


@dataclass(frozen=True)
class Caption:
    """What a result table says about itself when it prints.

    Parameters
    ----------
    title
        What the numbers are, and on which scale.
    facts
        Lines under the title that give the method.
    notes
        Lines under the table.
    reasons
        For some rows, by label, why they are NaN or need care. Rows with the same reason share a note.
    level, alternative
        The confidence level of the columns `lower` and `upper`, and the side of the tests.
    folds
        The positions of the rows of each large term. A table that is too long to print gives each a single line.
    most_rows
        A longer table prints its first and last rows.
    """

    title: str
    facts: Sequence[str] = ()
    notes: Sequence[str] = ()
    reasons: Mapping[Any, str] = field(default_factory=dict)
    level: float | None = None
    alternative: str = "two-sided"
    folds: Mapping[str, range] = field(default_factory=dict)
    most_rows: int = MOST_TABLE_ROWS


def covariance_facts(label: str) -> list[str]:
    """The line that names a covariance, unless that is the classical one."""
    return [] if label == "classical" else [f"Standard errors: {label}"]
