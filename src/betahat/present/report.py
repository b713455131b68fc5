"""Models side by side, as Markdown, LaTeX or HTML. Users' names are escaped for each."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from betahat.errors import BetahatError
from betahat.present.numbers import digits_for, number
from betahat.present.summary import escaped, printable

_STATISTICS = {"r2": "R²", "adj_r2": "Adjusted R²", "loglik": "Log-likelihood", "aic": "AIC", "bic": "BIC"}
_MARKDOWN = str.maketrans(
    {
        **{character: "\\" + character for character in "\\`*_[]|"},
        # Not every dialect takes a backslash before these.
        "&": "&amp;",
        "<": "&lt;",
        ">": "&gt;",
        "$": "&#36;",
        "~": "&#126;",
    }
)
_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "²": r"\textsuperscript{2}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "†": r"\dag{}",
    "`": r"\textasciigrave{}",
}


@dataclass(frozen=True, repr=False)
class Report:
    header: list[str]
    estimates: list[list[str]]
    statistics: list[list[str]]
    note: str

    def to_markdown(self) -> str:
        def cell(text: str) -> str:
            return printable(text).translate(_MARKDOWN)

        rows = [[cell(text) for text in row] for row in (self.header, *self.estimates, *self.statistics)]
        widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, [":" + "-" * (widths[0] - 1), *("-" * (width - 1) + ":" for width in widths[1:])])
        lines = [
            [row[0].ljust(widths[0]), *(text.rjust(width) for text, width in zip(row[1:], widths[1:], strict=True))]
            for row in rows
        ]
        return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", cell(self.note)]) + "\n"

    def to_latex(self) -> str:
        """A tabular that needs no package."""

        def cell(text: str) -> str:
            text = "".join(_LATEX.get(character, character) for character in printable(text))
            # After a line break, a bracket or star would be read as its argument.
            return re.sub(r"^-(?=\d|inf)", "$-$", "{}" + text if text.startswith(("[", "*")) else text)

        def lines(rows: Sequence[Sequence[str]]) -> list[str]:
            return [*(" & ".join(map(cell, row)) + r" \\" for row in rows), r"\hline"]

        note = rf"\multicolumn{{{len(self.header)}}}{{l}}{{\footnotesize {cell(self.note)}}} \\"
        body = [r"\hline", *lines([self.header]), *lines(self.estimates), *lines(self.statistics), note]
        return "\n".join([rf"\begin{{tabular}}{{l{'r' * (len(self.header) - 1)}}}", *body, r"\end{tabular}"]) + "\n"

    def to_html(self) -> str:
        def rows(texts: Sequence[Sequence[str]], tag: str) -> str:
            return "".join(
                f'<tr><th style="text-align:left">{escaped(row[0])}</th>'
                + "".join(f'<{tag} style="text-align:right">{escaped(text)}</{tag}>' for text in row[1:])
                + "</tr>\n"
                for row in texts
            )

        return (
            '<table class="betahat tex2jax_ignore mathjax_ignore">\n'
            f"<thead>{rows([self.header], 'th')}</thead>\n"
            f"<tbody>{rows(self.estimates, 'td')}</tbody>\n"
            f'<tbody style="border-top:1px solid">{rows(self.statistics, "td")}</tbody>\n'
            f'<tfoot><tr><td colspan="{len(self.header)}">{escaped(self.note)}</td></tr></tfoot>\n</table>\n'
        )

    __repr__, _repr_html_ = to_markdown, to_html


def report(fits: Any) -> Report:
    """A table of several fits: a list, a dict with their headings, or a collection."""
    if not isinstance(fits, Mapping):
        fits = {f"({place + 1})": fit for place, fit in enumerate(fits if isinstance(fits, (list, tuple)) else [fits])}
    models = list(fits.values())
    if not models or not all(hasattr(fit, "covariance_kind") for fit in models):
        raise BetahatError('report() takes fits: a list of them, or a dict such as {"simple": fit_a, "full": fit_b}.')
    estimates = _estimate_rows(models)
    note = "Standard errors in parentheses."
    if any(cell.endswith("†") for row in estimates for cell in row[1:]):
        note += " † Not estimable on its own."
    return Report(["", *map(str, fits)], estimates, _statistic_rows(models), note)


def _estimate_rows(fits: Sequence[Any]) -> list[list[str]]:
    """Two for each term: the estimates, and their standard errors."""
    tables, rows = [fit.table().to_dict("index") for fit in fits], []
    for term in dict.fromkeys(term for table in tables for term in table):
        estimates, errors = zip(*(_cells(table[term]) if term in table else ("", "") for table in tables), strict=True)
        rows += [[term, *estimates], ["", *errors]]
    return rows


def _statistic_rows(fits: Sequence[Any]) -> list[list[str]]:
    rows = [
        ["Model", *(fit.model_name for fit in fits)],
        ["Response", *(getattr(fit, "formula", "").partition("~")[0].strip() for fit in fits)],
        ["n", *(f"{fit.nobs:,}" for fit in fits)],
    ]
    figures = [fit.statistics() for fit in fits]
    for name in dict.fromkeys(name for own in figures for name in own):
        digits = 6 if name in ("loglik", "aic", "bic") else 4  # it is their differences that matter
        values = (own.get(name, math.nan) for own in figures)
        label = _STATISTICS.get(name, name.replace("_", " ").capitalize())
        rows.append([label, *("" if math.isnan(value) else number(value, digits) for value in values)])
    return [*rows, ["Standard errors", *(fit.covariance_kind for fit in fits)]]


def _cells(row: Mapping[str, Any]) -> tuple[str, str]:
    if math.isnan(row["estimate"]):
        return "not estimable", ""
    estimate = number(row["estimate"], digits_for(row["estimate"], row["se"])) + ("" if row["estimable"] else "†")
    return estimate, "" if math.isnan(row["se"]) else f"({number(row['se'])})"
