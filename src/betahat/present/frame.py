"""The DataFrame that prints itself through the summary's formatting."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from betahat.errors import BetahatError, listing
from betahat.present.caption import Caption
from betahat.present.document import Number
from betahat.present.grid import Grid, Label
from betahat.present.numbers import degrees_of_freedom
from betahat.present.publishing import Report
from betahat.present.summary import NOT_ESTIMABLE, Summary, cell_texts, estimate_texts, folded_rows, marked, with_spans
from betahat.present.terms import relabelled

_END_ROWS = 10  # shown from each end of a table that is too long
_MOST_COLUMNS = 60
_MOST_CELLS = 100_000
_ESTIMATE_COLUMNS = ("estimate", "se", "df", "statistic", "p_value", "lower", "upper")


class ResultTable(pd.DataFrame):
    """A DataFrame that prints whole within 100 columns, with its title, scale, method and notes.

    It works like any other DataFrame. What pandas derives from it, such as `table.round(2)` or `table[["se"]]`, is a
    plain DataFrame, since the title may no longer be true of it.
    """

    _metadata = ["caption"]  # noqa: RUF012 (pandas' documented way to give a subclass an attribute that pickles)
    caption = Caption("")

    def summary(self, rows: int | None = None) -> Summary:
        """What `print` shows.

        Parameters
        ----------
        rows
            The most rows to print. A longer table prints its first and last ones.
        """
        caption = self.caption
        positions, spans = self._rows_to_print(caption.most_rows if rows is None else rows)
        grid = with_spans(self.grid(positions), spans)
        notes = [*self._reasons(), *caption.notes]
        if self.shape[1] > _MOST_COLUMNS:
            notes.append(f"The first {_MOST_COLUMNS} of {self.shape[1]:,} columns are shown.")
        return Summary(caption.title, [*caption.facts, *self._method()], grid, notes=notes)

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def report(self, labels: Mapping[str, str] | None = None) -> Report:
        """The whole table with its caption, ready to publish. `labels` gives new names to its rows and columns."""
        if self.size > _MOST_CELLS:
            raise BetahatError(
                f"A table for publication holds at most {_MOST_CELLS:,} cells. Use to_csv() for this one."
            )
        grid, labels = self.grid(range(len(self)), self.shape[1]), labels or {}
        corner, values = list(grid.corner), {_text(name): column.tolist() for name, column in self.items()}

        def cell(name: str, row: int) -> str:
            text = grid.columns[name][row]
            return text if name in grid.words or not text or text[-1].isalpha() else Number(text, values[name][row])

        rows = [
            [
                *(relabelled(part, labels) for part in ([label] if isinstance(label, str) else label)),
                *(cell(name, row) for name in grid.columns),
            ]
            for row, label in enumerate(grid.labels)
        ]
        caption = self.caption
        sentences = [*caption.facts, *self._method(), *self._reasons(), *caption.notes]
        note = " ".join(f"{sentence.removesuffix('.')}." for sentence in sentences)
        header = [labels.get(name, name) for name in (*corner, *grid.columns)]
        return Report(header, [rows], note, caption.title, len(corner))

    def save(self, path: Any, labels: Mapping[str, str] | None = None) -> None:
        """Write the table as it prints, with its title and notes.

        Parameters
        ----------
        path
            Its ending chooses the format: .md, .tex, .html, .docx, .xlsx or .csv.
        labels
            New names for rows and columns.
        """
        self.report(labels).save(path)

    def grid(self, positions: Sequence[int], most_columns: int = _MOST_COLUMNS) -> Grid:
        """The rows at these positions, as text."""
        part = self.iloc[list(positions), :most_columns]
        values: dict[str, list[Any]] = {_text(name): column.tolist() for name, column in part.items()}
        labels: list[Label] = [tuple(map(_text, key)) if part.index.nlevels > 1 else _text(key) for key in part.index]
        texts = {name: cell_texts(name, column) for name, column in values.items()}
        words = [_text(name) for name, kind in part.dtypes.items() if kind.kind not in "iuf"]
        if self._holds("estimate", "se"):
            missing = "aliased" if self.index.names == ["term"] else "not estimable" if "estimable" in self else ""
            texts |= estimate_texts({name: values[name] for name in _ESTIMATE_COLUMNS if self._holds(name)}, missing)
            if "estimable" in values:
                labels = list(map(marked, labels, values["estimate"], values["estimable"]))
                del texts["estimable"]
            if self._common_df() is not None:
                del texts["df"]
        corner = tuple("" if name is None else _text(name) for name in self.index.names)
        return Grid(corner, labels, texts, words=words)

    def _holds(self, *names: str) -> bool:
        """Whether these columns are there and hold floats. The user may have changed the table in place."""
        return self.columns.is_unique and all(
            name in self.columns[:_MOST_COLUMNS] and self[name].dtype == float for name in names
        )

    def _common_df(self) -> float | None:
        """The degrees of freedom of an estimate table's tests, if all rows have the same."""
        if not self._holds("estimate", "se", "df", "statistic"):
            return None
        distinct = self["df"].dropna().unique()
        return float(distinct[0]) if len(distinct) == 1 else None

    def _method(self) -> list[str]:
        """The line that gives the tests' distribution and the intervals' level."""
        caption, parts = self.caption, []
        if self._holds("estimate", "se", "df", "statistic"):
            df = self._common_df()
            tests = (
                "t tests" if df is None else "z tests" if df == math.inf else f"t tests on {degrees_of_freedom(df)} df"
            )
            parts.append(tests if caption.alternative == "two-sided" else f"One-sided ({caption.alternative}) {tests}")
        if caption.level is not None:
            parts.append(f"{caption.level * 100:g}% intervals")
        return [", with ".join(parts)] if parts else []

    def _rows_to_print(self, most: int) -> tuple[list[int], dict[int, tuple[str, str]]]:
        """Their positions, and the label and text of the printed rows that stand for several."""
        if len(self) <= most:
            return list(range(len(self))), {}
        folds: Mapping[str, range] = self.caption.folds
        if folds and all(fold.stop <= len(self) for fold in folds.values()):
            # Each large term keeps its first rows, and one more that stands for the rest.
            rests = {term: fold[_END_ROWS:] for term, fold in folds.items()}
        else:
            end = min(_END_ROWS, most // 2)
            rests = {"": range(end, len(self) - end)}
        positions = folded_rows(len(self), rests)
        return positions, {
            positions.index(rest.start): ("...", f"{len(rest):,} more rows; to_string() prints all")
            for rest in rests.values()
        }

    def _reasons(self) -> list[str]:
        """A note for each reason why a row has no value."""
        rows: dict[str, list[str]] = {}
        for key, reason in self.caption.reasons.items():
            rows.setdefault(reason, []).append(_text(key))
        notes = [f"{listing(labels)}: {reason.removesuffix('.')}." for reason, labels in rows.items()]
        if not self._holds("estimate", "se"):
            return notes
        rest = self.loc[~self.index.isin(list(self.caption.reasons))] if self.caption.reasons else self
        estimate, finite = rest["estimate"], rest["estimate"].abs() < math.inf
        if "estimable" in rest and rest["estimable"].dtype == bool:
            if (finite & ~rest["estimable"]).any():
                notes.append(f"{NOT_ESTIMABLE} Not estimable on its own, so it has no test or interval.")
            if (estimate.isna() & rest["estimable"]).any():
                notes.append("A row without an estimate is undefined at the fitted coefficients.")
            if (estimate.isna() & ~rest["estimable"]).any():
                notes.append(_ALIASED if self.index.names == ["term"] else _NOT_ESTIMABLE)
        elif estimate.isna().any():
            notes.append("A blank row has a missing value, or the data do not determine it.")
        if (estimate.abs() == math.inf).any():
            notes.append("An infinite estimate has no standard error.")
        if (finite & rest["se"].isna()).any():
            notes.append("A blank se means that the data give no estimate of that row's variance.")
        return notes


_ALIASED = "An aliased column is a combination of earlier ones. The fit's summary says which."
_NOT_ESTIMABLE = "Not estimable: the data do not determine that row, as with an empty cell or separation."


def _text(value: Any) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(_text, value))
    return f"{value:.10g}" if isinstance(value, float) else str(value)
