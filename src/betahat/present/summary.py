"""A titled table with lines above and below it, for a terminal or a notebook."""

from __future__ import annotations

import html
import math
import textwrap
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from betahat.arrays import Array
from betahat.present.numbers import digits_for, number, on_decimal_point, p_value

MOST_ROWS = 120
_LINE_WIDTH = 100


@dataclass(frozen=True)
class Grid:
    """A table as text: row labels under `corner`, and columns of numbers."""

    corner: str
    labels: Sequence[str]
    columns: Mapping[str, Sequence[str]]
    remarks: Sequence[str] = ()
    """Text to follow each row."""

    def lines(self) -> list[str]:
        labels = [printable(label) for label in (self.corner, *self.labels)]
        width = max(map(_display_width, labels))
        rows = [[label + " " * (width - _display_width(label))] for label in labels]
        for header, texts in self.columns.items():
            cells = [printable(header), *on_decimal_point([printable(text) for text in texts])]
            width = max(map(len, cells))
            for row, cell in zip(rows, cells, strict=True):
                row.append(cell.rjust(width))
        for row, remark in zip(rows[1:], self.remarks, strict=False):
            row.append(printable(shortened(remark, 120)))
        return ["  ".join(row).rstrip() for row in rows]

    def html(self) -> str:
        left, right = 'style="text-align:left"', 'style="text-align:right;font-variant-numeric:tabular-nums"'
        head = "".join(f"<th {right}>{escaped(header)}</th>" for header in self.columns)
        rows = (
            f"<tr><th {left}>{escaped(label)}</th>"
            + "".join(f"<td {right}>{escaped(column[i])}</td>" for column in self.columns.values())
            + "".join(f"<td {left}>{escaped(remark)}</td>" for remark in self.remarks[i : i + 1])
            + "</tr>"
            for i, label in enumerate(self.labels)
        )
        corner = f"<th {left}>{escaped(self.corner)}</th>"
        return f"<table><thead><tr>{corner}{head}</tr></thead><tbody>{''.join(rows)}</tbody></table>"


@dataclass(frozen=True, repr=False)
class Summary:
    title: str
    facts: Sequence[str] = ()
    grid: Grid | None = None
    statistics: Sequence[str] = ()
    notes: Sequence[str] = field(default_factory=tuple)

    def __repr__(self) -> str:
        parts = [
            _wrapped([self.title, *self.facts]),
            self.grid.lines() if self.grid else [],
            _wrapped(self.statistics),
            _wrapped(self.notes),
        ]
        return "\n\n".join("\n".join(lines) for lines in parts if lines)

    def _repr_html_(self) -> str:
        def paragraph(lines: Sequence[str]) -> str:
            return f'<p style="white-space:pre-wrap">{"<br>".join(map(escaped, lines))}</p>' if lines else ""

        title = f"<p><strong>{escaped(self.title)}</strong></p>"
        table = self.grid.html() if self.grid else ""
        # The classes keep a notebook from reading dollar signs in names as mathematics.
        return (
            '<div class="betahat tex2jax_ignore mathjax_ignore">'
            f"{title}{paragraph(self.facts)}{table}{paragraph(self.statistics)}{paragraph(self.notes)}</div>"
        )


class Summarised:
    """Prints as its summary, in a terminal and in a notebook."""

    def summary(self) -> Summary:
        raise NotImplementedError

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


def estimate_grid(corner: str, labels: Sequence[str], columns: Mapping[str, Array], level: float = 0.95) -> Grid:
    """An estimate table. A row that is not estimable on its own is marked with *, and one without a value says why."""
    values = {name: column[:MOST_ROWS].tolist() for name, column in columns.items()}
    estimates, errors, estimable = values["estimate"], values["se"], values["estimable"]
    digits = list(map(digits_for, estimates, errors))
    statistic = "z" if all(df == math.inf for df in values["df"]) else "t"
    texts = {
        "estimate": list(map(number, estimates, digits)),
        "se": list(map(number, errors)),
        **({"df": [f"{df:.1f}" for df in values["df"]]} if len({df for df in values["df"] if df == df}) > 1 else {}),
        statistic: [f"{t:.2f}" if abs(t) < 1e5 else number(t, 3) for t in values["statistic"]],
        "p": list(map(p_value, values["p_value"])),
        f"lower {level * 100:g}%": list(map(number, values["lower"], digits)),
        f"upper {level * 100:g}%": list(map(number, values["upper"], digits)),
    }
    shown = []
    for row, label in enumerate(labels[:MOST_ROWS]):
        blank = not math.isfinite(estimates[row])
        shown.append(shortened(label, 60) + ("" if estimable[row] or blank else " *"))
        if blank or math.isnan(errors[row]):
            for column in list(texts.values())[1 if blank else 2 :]:
                column[row] = ""
        if math.isnan(estimates[row]):
            texts["estimate"][row] = "aliased" if corner == "term" else "not estimable"
    return with_rest(Grid(corner, shown, texts), len(labels))


def with_rest(grid: Grid, count: int) -> Grid:
    """The grid with a last row that says how many of `count` it does not show."""
    if count <= len(grid.labels):
        return grid
    labels = [*grid.labels, f"... {count - len(grid.labels):,} more in table()"]
    return Grid(grid.corner, labels, {header: [*texts, ""] for header, texts in grid.columns.items()})


def number_grid(corner: str, labels: Sequence[str], columns: Mapping[str, Sequence[object]], digits: int = 4) -> Grid:
    """Any table of numbers. NaN is left blank."""

    def text(header: str, value: object) -> str:
        if not isinstance(value, float):
            return str(value)
        if math.isnan(value):
            return ""
        return (
            p_value(value)
            if header == "p_value"
            else f"{value:.0f}"
            if header == "df" and value % 1 == 0
            else number(value, digits)
        )

    texts = {header: [text(header, value) for value in column[:MOST_ROWS]] for header, column in columns.items()}
    return with_rest(Grid(corner, labels[:MOST_ROWS], texts), len(labels))


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2 - 2]}...{text[-(most // 2) + 1 :]}"


def printable(text: str) -> str:
    """Control characters in users' text are shown, not sent to the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def escaped(text: str) -> str:
    return html.escape(printable(text))


def _display_width(text: str) -> int:
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def _wrapped(lines: Sequence[str]) -> list[str]:
    def indent(line: str) -> str:
        return " " * (len(line) - len(line.lstrip()) + 2)

    return [
        part
        for line in lines
        for part in textwrap.wrap(
            printable(line), _LINE_WIDTH, subsequent_indent=indent(line), break_long_words=False, break_on_hyphens=False
        )
    ]
