"""The layout of the search that chose a fit's terms, on which its tests are conditional."""

from __future__ import annotations

from typing import Any

import numpy as np

from betahat.saving.codecs import COUNT, NUMBER, TEXT, Numbers, Reading, Several, Struct, require


class _Terms:
    """A set of terms, by their numbers."""

    def write(self, value: frozenset[int]) -> Any:
        return sorted(value)

    def read(self, saved: Any, reading: Reading) -> frozenset[int]:
        terms = frozenset(Several(COUNT).read(saved, reading))
        require(all(0 <= term < reading.sizes["candidates"] for term in terms), "a term is out of range")
        return terms


_CANDIDATES = Struct(
    "Candidates",
    {
        "matrix": Numbers("search rows", ""),
        "tolerances": Numbers(""),
        "widths": Several(COUNT, "candidates"),
        "margins": Several(_Terms(), "candidates"),
        "base_rank": COUNT,
        "nobs": COUNT,
        "unit": NUMBER,
        "floor": NUMBER,
    },
    {"margins": "below"},
)

_SEARCH = Struct(
    "Search",
    {"candidates": _CANDIDATES, "method": TEXT, "criterion": TEXT, "keep": _Terms(), "alpha": NUMBER},
    {"criterion": "criterion_name"},
)

_EVENT = Struct("SelectionEvent", {"search": _SEARCH, "chosen": _Terms(), "embedding": Numbers("search rows", "free")})


class _Selection:
    def write(self, value: Any) -> Any:
        return _EVENT.write(value)

    def read(self, saved: Any, reading: Reading) -> Any:
        event = _EVENT.read(saved, reading)
        candidates = event.search.candidates
        (rows, columns), widths = candidates.matrix.shape, candidates.widths
        agrees = min(widths, default=0) >= 0 and sum(widths) == len(candidates.tolerances) == columns - 1
        require(agrees and 0 < rows <= columns and candidates.df >= 0, "its search does not match its candidates")
        require(event.search.is_feasible, "its search has too many terms")
        require(np.isfinite(candidates.matrix).all() and np.isfinite(event.embedding).all(), "a number is missing")
        return event


SELECTION = _Selection()
