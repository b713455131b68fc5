"""Write a table as Markdown, HTML or CSV. Users' text stays text in each."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Sequence

from betahat.present.document import Document, Number
from betahat.present.numbers import on_decimal_point
from betahat.present.text import display_width, escaped, inert, padded, printable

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
_TABLE_STYLE = "border-collapse:collapse;font-variant-numeric:tabular-nums"
_STAR_LEGEND = re.compile(r"(\*+ p < [\d.e-]+)")
_WIDTHS = {"0": 1, "e": 1, "†": 1, ".": 0.5, "-": 0.6, ")": 0.6, "*": 0.75}  # in a text font, as shares of a digit's


def _markdown(text: str) -> str:
    return text.replace("<", "&lt;") if isinstance(text, Number) else printable(text).translate(_MARKDOWN)


def to_markdown(table: Document) -> str:
    """A pipe table, whose text also lines up as it stands."""
    columns, rules = [], []
    for place, (header, *cells) in enumerate(zip(table.header, *table.rows, strict=True)):
        texts, is_left = list(map(_markdown, cells)), table.is_left(place)
        numbers = [row for row, cell in enumerate(cells) if isinstance(cell, Number) and cell.parts()]
        for row, text in zip(numbers, on_decimal_point([texts[row] for row in numbers]), strict=True):
            texts[row] = text
        texts.insert(0, _markdown(header))
        width = max(3, *map(display_width, texts))
        columns.append([padded(text, width, right=not is_left) for text in texts])
        rules.append(":" + "-" * (width - 1) if is_left else "-" * (width - 1) + ":")
    header_row, *rows = zip(*columns, strict=True)
    lines = [f"| {' | '.join(row)} |" for row in (header_row, rules, *rows)]
    # Stars that are followed by a space start no emphasis, so the legend needs no escape.
    note = "".join(part if k % 2 else _markdown(part) for k, part in enumerate(_STAR_LEGEND.split(table.note)))
    return "\n\n".join(part for part in (_markdown(table.title), "\n".join(lines), note) if part) + "\n"


def to_html(table: Document) -> str:
    """A table element, with its title as the caption."""
    sides = ["left" if table.is_left(place) else "right" for place in range(len(table.header))]
    fillers = table.fillers()

    def row(cells: Sequence[str], is_header: bool) -> str:
        elements = []
        for place, (cell, filler) in enumerate(
            zip(cells, [""] * len(cells) if is_header else next(fillers), strict=True)
        ):
            tag = "th" if is_header or place < table.label_columns else "td"
            style = (
                f"text-align:{sides[place]};padding:.15em {1 + sum(map(_WIDTHS.__getitem__, filler)):.3g}ch .15em 1ch"
            )
            style += "" if is_header else ";font-weight:normal"
            elements.append(f'<{tag} style="{style}">{escaped(cell)}</{tag}>')
        return f"<tr>{''.join(elements)}</tr>\n"

    parts = [f"<caption>{escaped(table.title)}</caption>"] if table.title else []
    parts.append(f'<thead style="border-top:2px solid">{row(table.header, True)}</thead>')
    parts += [
        f'<tbody style="border-top:1px solid">{"".join(row(cells, False) for cells in section)}</tbody>'
        for section in table.sections
    ]
    note = f'<td colspan="{len(table.header)}" style="text-align:left">{escaped(table.note)}</td>'
    parts.append(f'<tfoot style="border-top:2px solid"><tr>{note}</tr></tfoot>')
    # The classes keep a notebook from reading dollar signs in names as mathematics.
    start = f'<table class="betahat tex2jax_ignore mathjax_ignore" style="{_TABLE_STYLE}">'
    return "\n".join([start, *parts, "</table>\n"])


def to_page(table: Document) -> str:
    """A whole HTML page that holds the table."""
    head = f'<meta charset="utf-8"><title>{escaped(table.title or "Results")}</title>'
    return f'<!DOCTYPE html>\n<html lang="en"><head>{head}</head><body>\n{to_html(table)}</body></html>\n'


def to_csv(table: Document) -> str:
    """The cells as they are shown, with the note in a last row. No cell is one that a spreadsheet would run."""
    rows = [table.header, *table.rows, *([[table.note, *[""] * (len(table.header) - 1)]] if table.note else [])]
    csv.writer(text := io.StringIO()).writerows([inert(printable(cell)) for cell in row] for row in rows)
    return text.getvalue()
