"""A titled table with lines above and below it, for a terminal or a notebook."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from betahat.arrays import Array
from betahat.present.grid import Grid, Label
from betahat.present.numbers import degrees_of_freedom, digits_for, number, p_value, t_statistic
from betahat.present.text import escaped, wrapped
from betahat.runtime.threads import EntryPoints

MOST_ROWS = 120
"""A summary lists this many groups, models or means. It never cuts a list of coefficients."""
NOT_ESTIMABLE = "†"
"""The mark of a coefficient that is not estimable on its own."""


@dataclass(frozen=True, repr=False)
class Summary:
    """What a result prints: a title, `facts` above the table, then `statistics` and `notes` below it."""

    title: str
    facts: Sequence[str] = ()
    grid: Grid | None = None
    statistics: Sequence[str] = ()
    notes: Sequence[str] = field(default_factory=tuple)
    further: Sequence[Grid] = ()
    """Tables to follow the first."""

    def __repr__(self) -> str:
        parts = [
            wrapped([self.title, *self.facts]),
            self.grid.lines() if self.grid else [],
            *(grid.lines() for grid in self.further),
            wrapped(self.statistics),
            wrapped(self.notes),
        ]
        return "\n\n".join("\n".join(lines) for lines in parts if lines)

    def _repr_html_(self) -> str:
        def paragraph(lines: Sequence[str]) -> str:
            return f'<p style="white-space:pre-wrap">{"<br>".join(map(escaped, lines))}</p>' if lines else ""

        title = f"<p><strong>{escaped(self.title)}</strong></p>" if self.title else ""
        table = "".join(grid.html() for grid in (self.grid, *self.further) if grid)
        # The classes keep a notebook from reading dollar signs in names as mathematics.
        return (
            '<div class="betahat tex2jax_ignore mathjax_ignore">'
            f"{title}{paragraph(self.facts)}{table}{paragraph(self.statistics)}{paragraph(self.notes)}</div>"
        )


class Summarised(EntryPoints):
    """Prints as its summary, in a terminal and in a notebook."""

    def summary(self) -> Summary:
        """What `print` shows."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


def cell_texts(header: str, values: Sequence[object], digits: int | Sequence[int] = 4) -> list[str]:
    """A column as text, in the format that its name calls for. NaN is left blank."""

    def text(value: object, digits: int) -> str:
        if not isinstance(value, float):
            return (
                "" if value is None else ", ".join(map(str, value)) if isinstance(value, (list, tuple)) else str(value)
            )
        if math.isnan(value):
            return ""
        if header == "p_value":
            return p_value(value)
        return degrees_of_freedom(value) if header == "df" or header.endswith("_df") else number(value, digits)

    return list(map(text, values, [digits] * len(values) if isinstance(digits, int) else digits))


def estimate_texts(values: Mapping[str, Sequence[float]], missing: str) -> dict[str, list[str]]:
    """The columns of an estimate table as text. An estimate and its limits show two digits of its standard error.

    `missing` stands in place of an estimate that is NaN.
    """
    estimates = values["estimate"]
    digits = list(map(digits_for, estimates, values["se"]))
    texts = {
        name: cell_texts(name, column, digits if name in ("estimate", "lower", "upper") else 4)
        for name, column in values.items()
    }
    if "statistic" in values:
        texts["statistic"] = list(map(t_statistic, values["statistic"]))
    for row, estimate in enumerate(estimates):
        if math.isnan(estimate):
            texts["estimate"][row] = missing
    return texts


def folded_rows(count: int, folds: Mapping[str, range]) -> list[int]:
    """The positions of the rows that remain when each of `folds` is cut down to its first."""
    rows: list[int] = []
    start = 0
    for fold in sorted(folds.values(), key=lambda fold: fold.start):
        rows += range(start, fold.start + 1)
        start = fold.stop
    return [*rows, *range(start, count)]


def with_spans(grid: Grid, spans: Mapping[int, tuple[str, str]]) -> Grid:
    """The grid with some rows, by position, replaced by a label and a text."""
    labels = [spans[row][0] if row in spans else label for row, label in enumerate(grid.labels)]
    columns = {
        header: ["" if row in spans else text for row, text in enumerate(texts)]
        for header, texts in grid.columns.items()
    }
    return replace(grid, labels=labels, columns=columns, spanned={row: text for row, (_, text) in spans.items()})


def marked(label: Label, estimate: float, estimable: bool) -> Label:
    """The label, with the mark if its row has a value that is not estimable on its own."""
    if estimable or not math.isfinite(estimate):
        return label
    return f"{label} {NOT_ESTIMABLE}" if isinstance(label, str) else (*label[:-1], f"{label[-1]} {NOT_ESTIMABLE}")


def estimate_grid(
    corner: str,
    labels: Sequence[str],
    columns: Mapping[str, Array],
    level: float = 0.95,
    folds: Mapping[str, range] | None = None,
) -> Grid:
    """An estimate table as a fit's summary shows it. Each term in `folds` takes one line instead of its rows."""
    folds = folds or {}
    rows = folded_rows(len(labels), folds)
    values = {name: column[rows].tolist() for name, column in columns.items()}
    texts = estimate_texts(values, "aliased" if corner == "term" else "not estimable")
    dfs = {df for df in values["df"] if not math.isnan(df)}
    shown = {
        "estimate": texts["estimate"],
        "se": texts["se"],
        **({"df": texts["df"]} if len(dfs) > 1 else {}),
        "z" if dfs == {math.inf} else "t": texts["statistic"],
        "p": texts["p_value"],
        f"lower {level * 100:g}%": texts["lower"],
        f"upper {level * 100:g}%": texts["upper"],
    }
    names = list(map(marked, (labels[row] for row in rows), values["estimate"], values["estimable"]))
    spans = {rows.index(own.start): (term, f"{len(own):,} coefficients, in table()") for term, own in folds.items()}
    return with_spans(Grid(corner, names, shown), spans)


def with_rest(grid: Grid, count: int) -> Grid:
    """The grid with a last row that says how many of `count` rows it does not show."""
    if count <= len(grid.labels):
        return grid
    labels = [*grid.labels, f"... {count - len(grid.labels):,} more in table()"]
    return replace(grid, labels=labels, columns={header: [*texts, ""] for header, texts in grid.columns.items()})


def number_grid(corner: str, labels: Sequence[str], columns: Mapping[str, Sequence[object]], digits: int = 4) -> Grid:
    """The first `MOST_ROWS` rows of any table of numbers."""
    texts = {header: cell_texts(header, column[:MOST_ROWS], digits) for header, column in columns.items()}
    return with_rest(Grid(corner, labels[:MOST_ROWS], texts), len(labels))
