"""The layout of a table of text: in lines of a fixed width, or as HTML."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from betahat.present.numbers import on_decimal_point
from betahat.present.text import LINE_WIDTH, display_width, escaped, padded, printable, shortened, wrapped

Label = str | tuple[str, ...]
"""A row's label, or one for each level of its index."""

_GAP = "  "
_LEAST_LABEL_WIDTH = 24  # labels keep this much room before the columns are split into panels
_LONGEST_TEXT = 300
_LEFT, _RIGHT = 'style="text-align:left"', 'style="text-align:right;font-variant-numeric:tabular-nums"'


@dataclass(frozen=True)
class Grid:
    """A table as text: row labels under `corner`, and columns whose numbers line up on their decimal points.

    Nothing is cut to fit a line. A long label gets a line of its own, and columns that do not fit continue in a
    further panel.
    """

    corner: Label
    labels: Sequence[Label]
    columns: Mapping[str, Sequence[str]]
    remarks: Sequence[str] = ()
    """Text to follow each row."""
    words: Collection[str] = ()
    """The columns that hold words, which line up on the left."""
    spanned: Mapping[int, str] = field(default_factory=dict)
    """For some rows, by position, a text that stands in place of all their cells."""

    def _label_cells(self) -> list[list[str]]:
        """The corner, then each row's labels. An outer label is written only where it changes."""
        rows = [[label] if isinstance(label, str) else list(label) for label in (self.corner, *self.labels)]
        depth = max(map(len, rows))
        rows = [[*row, *[""] * (depth - len(row))] for row in rows]
        return [
            [
                ""
                if i > 1 and k < depth - 1 and row[: k + 1] == rows[i - 1][: k + 1]
                else shortened(text, _LONGEST_TEXT)
                for k, text in enumerate(row)
            ]
            for i, row in enumerate(rows)
        ]

    def _aligned(self, header: str) -> list[str]:
        """A column's header and cells, padded to one width."""
        is_number = header not in self.words
        cells = [printable(shortened(text, LINE_WIDTH - _LEAST_LABEL_WIDTH - 10)) for text in self.columns[header]]
        cells = [printable(shortened(header, 60)), *(on_decimal_point(cells) if is_number else cells)]
        width = max(map(display_width, cells))
        return [padded(cell, width, right=is_number) for cell in cells]

    def lines(self) -> list[str]:
        """The table for a terminal, within `LINE_WIDTH` columns."""
        cells = [[printable(text) for text in row] for row in self._label_cells()]
        widths = [max(map(display_width, level)) for level in zip(*cells, strict=True)]
        labels = [_GAP.join(map(padded, row, widths)).rstrip() for row in cells]
        longest = max(map(display_width, labels))
        panels: list[list[list[str]]] = [[]]
        for column in map(self._aligned, self.columns):
            if panels[-1] and min(longest, _LEAST_LABEL_WIDTH) + _width([*panels[-1], column]) > LINE_WIDTH:
                panels.append([])
            panels[-1].append(column)
        lines: list[str] = []
        for panel in panels:
            lines += ["", *self._panel_lines(labels, panel, self.remarks if panel is panels[-1] else ())]
        return lines[1:]

    def _panel_lines(self, labels: list[str], panel: list[list[str]], remarks: Sequence[str]) -> list[str]:
        room = LINE_WIDTH - _width(panel)
        width = max((own for own in map(display_width, labels) if own <= room), default=0)
        lines = []
        for row, label in enumerate(labels):
            if display_width(label) > room:
                lines += wrapped([label])
                label = ""
            texts = [self.spanned[row - 1]] if row - 1 in self.spanned else [column[row] for column in panel]
            line = _GAP.join([padded(label, width), *texts])
            remark = printable(shortened(remarks[row - 1], _LONGEST_TEXT)) if 0 < row <= len(remarks) else ""
            whole = f"{line}{_GAP}{remark}".rstrip()
            lines += [whole] if display_width(whole) <= LINE_WIDTH else wrapped([line, f"    {remark}"])
        return lines

    def html(self) -> str:
        """The table as an HTML element."""
        corner, *labels = ["".join(f"<th {_LEFT}>{escaped(text)}</th>" for text in row) for row in self._label_cells()]
        styles = {header: _LEFT if header in self.words else _RIGHT for header in self.columns}
        head = "".join(f"<th {style}>{escaped(header)}</th>" for header, style in styles.items())

        def cells(row: int) -> str:
            if row in self.spanned:
                return f'<td colspan="{len(self.columns)}" {_LEFT}>{escaped(self.spanned[row])}</td>'
            own = [f"<td {styles[header]}>{escaped(texts[row])}</td>" for header, texts in self.columns.items()]
            return "".join([*own, *(f"<td {_LEFT}>{escaped(remark)}</td>" for remark in self.remarks[row : row + 1])])

        body = "".join(f"<tr>{label}{cells(row)}</tr>" for row, label in enumerate(labels))
        return f"<table><thead><tr>{corner}{head}</tr></thead><tbody>{body}</tbody></table>"


def _width(columns: list[list[str]]) -> int:
    return sum(len(_GAP) + display_width(column[0]) for column in columns)
