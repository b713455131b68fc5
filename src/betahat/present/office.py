"""Write a table as a Word document or an Excel workbook."""

from __future__ import annotations

import io
import itertools
import math
from typing import Any

from betahat.errors import import_extra
from betahat.present.document import Document, Number
from betahat.present.text import display_width, printable

_POINTS = 10
_CHARACTER = 0.55 * _POINTS  # about the width of one, in points
_CELL_MARGINS = 11  # Word's, on both sides together
_TEXT_WIDTH = 468  # of a page


def _widths(table: Document) -> list[int]:
    """Of each column, in characters."""
    return [max(map(display_width, column)) for column in zip(table.header, *table.rows, strict=True)]


def _ruled_rows(table: Document) -> set[int]:
    """The rows that have a rule below them, with the header as row 0."""
    return {0, *itertools.accumulate(map(len, table.sections))}


def to_docx(table: Document) -> bytes:
    """A table with horizontal rules only, whose numbers line up on decimal tab stops."""
    docx = import_extra("docx", "report")
    from docx.enum.text import WD_ALIGN_PARAGRAPH, WD_TAB_ALIGNMENT
    from docx.shared import Pt

    document = docx.Document()
    document.core_properties.author = document.core_properties.comments = ""
    style = document.styles["Normal"]
    style.font.name, style.font.size, style.paragraph_format.space_after = "Times New Roman", Pt(_POINTS), Pt(1)
    if table.title:
        document.add_paragraph().add_run(printable(table.title)).bold = True
    widths = [_CHARACTER * min(width, 30) + _CELL_MARGINS for width in _widths(table)]
    widths = [width * min(1, _TEXT_WIDTH / sum(widths)) for width in widths]
    grid = document.add_table(0, len(widths))
    grid.autofit = False
    stops, sides, ruled = [], list(map(table.is_left, range(len(widths)))), _ruled_rows(table)
    for place, (column, width) in enumerate(zip(grid.columns, widths, strict=True)):
        column.width = Pt(width)
        pieces = [parts for row in table.rows if isinstance(cell := row[place], Number) and (parts := cell.parts())]
        before = max((len(parts.start) for parts in pieces), default=0)
        after = max((len("".join(parts[1:])) for parts in pieces), default=0)
        stops.append(Pt(max(width - _CELL_MARGINS + _CHARACTER * (before - after), 0) / 2))
    for number, row in enumerate([table.header, *table.rows]):
        for cell, text, stop, is_left in zip(grid.add_row().cells, row, stops, sides, strict=True):
            paragraph = cell.paragraphs[0]
            paragraph.add_run(printable(text)).bold = number == 0
            if isinstance(text, Number) and text.parts():
                paragraph.paragraph_format.tab_stops.add_tab_stop(stop, WD_TAB_ALIGNMENT.DECIMAL)
            elif not is_left:
                paragraph.alignment = WD_ALIGN_PARAGRAPH.CENTER
            if number in ruled:
                _rule(cell, ("top", "bottom") if number == 0 else ("bottom",))
    if table.note:
        document.add_paragraph().add_run(printable(table.note)).font.size = Pt(_POINTS - 1)
    document.save(buffer := io.BytesIO())
    return buffer.getvalue()


def _rule(cell: Any, sides: tuple[str, ...]) -> None:
    """python-docx has no call for a cell's borders, so they are written as the format's own element."""
    from docx.oxml import parse_xml
    from docx.oxml.ns import nsdecls

    lines = "".join(f'<w:{side} w:val="single" w:sz="6" w:color="000000"/>' for side in sides)
    cell._tc.get_or_add_tcPr().append(parse_xml(f"<w:tcBorders {nsdecls('w')}>{lines}</w:tcBorders>"))


def _number_format(cell: Number, filler: str) -> str | None:
    """The format in which Excel shows the cell's value as its text. An underscore leaves the width of a character."""
    parts = cell.parts()
    if parts is None or cell.value is None or not math.isfinite(cell.value) or cell.startswith("<"):
        return None
    digits = ("#,##0" if "," in parts.start else "0") + ".".ljust(len(parts.decimals), "0") * bool(parts.decimals)
    marks = "".join(f"\\{mark}" for mark in parts.marks) + "".join(f"_{character}" for character in filler)
    return "\\(" * cell.startswith("(") + digits + "E+0" * bool(parts.exponent) + marks


def to_xlsx(table: Document) -> bytes:
    """One sheet, in which numbers keep all their digits and are formatted to look as in the other formats."""
    book = import_extra("xlsxwriter", "report").Workbook(buffer := io.BytesIO(), {"in_memory": True})
    sheet, ruled, first = book.add_worksheet("Results"), _ruled_rows(table), 2 * bool(table.title)
    sides = ["left" if table.is_left(place) else "right" for place in range(len(table.header))]
    if table.title:
        sheet.write_string(0, 0, printable(table.title), book.add_format({"bold": True}))
    fillers = [[""] * len(sides), *table.fillers()]
    for number, row in enumerate([table.header, *table.rows]):
        for place, cell in enumerate(row):
            style = {
                "align": sides[place],
                "bold": number == 0,
                "top": int(number == 0),
                "bottom": int(number in ruled),
            }
            # write_string never makes a formula or a link of its text.
            if isinstance(cell, Number) and (shown := _number_format(cell, fillers[number][place])):
                sheet.write_number(first + number, place, cell.value, book.add_format(style | {"num_format": shown}))
            elif cell:
                sheet.write_string(first + number, place, printable(cell), book.add_format(style))
            else:
                sheet.write_blank(first + number, place, None, book.add_format(style))
    if table.note:
        sheet.write_string(first + len(fillers), 0, printable(table.note))
    for place, width in enumerate(_widths(table)):
        sheet.set_column(place, place, min(width, 60) + 4)
    sheet.fit_to_pages(1, 0)
    book.close()
    return buffer.getvalue()
