"""Advice that names the command's options, where the library's own names Python's."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from betahat.present.summary import Summary

_VARIANCE = "Use --robust, or --weights if you know the variances."
_ORDER = (
    "Use --time COLUMN, or --cluster COLUMN for groups of rows. If the rows are merely sorted, look for a missing term."
)
_SHAPE = "Intervals for single rows suffer most. Try a response such as log(y), --model rlm, or --tau 0.5."
_REMEDIES = {
    **dict.fromkeys(("breusch_pagan", "white"), _VARIANCE),
    **dict.fromkeys(("durbin_watson", "breusch_godfrey"), _ORDER),
    "reset": "Add poly(x, 2), ns(x, 3) or an interaction to the formula, or try a response such as log(y).",
    **dict.fromkeys(("shapiro_wilk", "jarque_bera"), _SHAPE),
}
_OPTION = re.compile(r'\b(firth|ratio|scale|method|link|family|df|loss)=(?:True\b|"(\w[\w-]*)")')
_PHRASES = {"variables=": "--effects", ", in table()": ", in --json", "to_string() prints all": "--json prints all"}


def _translated(line: str) -> str:
    for python, command in _PHRASES.items():
        line = line.replace(python, command)
    return _OPTION.sub(lambda found: f"--{found[1]} {found[2] or ''}".rstrip(), line)


def for_the_command(result: Any) -> Summary:
    """The summary of a result, or a summary itself, with its advice in the command's options."""
    summary: Summary = result if isinstance(result, Summary) else result.summary()

    def with_remedy(line: str) -> str:
        """A failed check reads "test: what is wrong. What to do." """
        test = line.partition(": ")[0]
        return f"{line.partition('. ')[0]}. {_REMEDIES[test]}" if test in _REMEDIES else line

    grid = summary.grid
    return replace(
        summary,
        grid=grid and replace(grid, spanned={row: _translated(text) for row, text in grid.spanned.items()}),
        statistics=list(map(with_remedy, summary.statistics)),
        notes=list(map(_translated, summary.notes)),
    )
