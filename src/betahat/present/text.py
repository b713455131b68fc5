"""Users' text made safe for a terminal or a page, and fitted to a width."""

from __future__ import annotations

import html
import re
import textwrap
import unicodedata
from collections.abc import Iterable

LINE_WIDTH = 100
"""No printed line is longer than this."""
_PLAIN_NUMBER = re.compile(r"[+-](inf|\d*\.?\d+([eE][+-]?\d+)?)[*†]*")


def shortened(text: str, most: int) -> str:
    """The text, with its middle left out if it has more than `most` characters."""
    return text if len(text) <= most else f"{text[: most // 2 - 2]}...{text[-(most // 2) + 1 :]}"


def printable(text: str) -> str:
    """The text with its control characters spelled out, so that none reaches the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def escaped(text: str) -> str:
    """The text as HTML."""
    return html.escape(printable(text))


def display_width(text: str) -> int:
    """The number of terminal columns that the text takes: two for a wide character, none for a combining one."""
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def padded(text: str, width: int, right: bool = False) -> str:
    """The text filled with spaces to `width` terminal columns, and aligned on the left or the `right`."""
    spaces = " " * (width - display_width(text))
    return spaces + text if right else text + spaces


def wrapped(lines: Iterable[str]) -> list[str]:
    """The lines broken to `LINE_WIDTH`. A continuation is indented by two more spaces than its line."""

    def indent(line: str) -> str:
        return " " * min(len(line) - len(line.lstrip()) + 2, LINE_WIDTH // 2)

    return [
        part
        for line in lines
        for part in textwrap.wrap(printable(line), LINE_WIDTH, subsequent_indent=indent(line), break_on_hyphens=False)
    ]


def inert(text: str) -> str:
    """The text for a CSV file. A spreadsheet would run one that starts like a formula, so that gets an apostrophe."""
    return (
        "'" + text if text.startswith(("=", "+", "-", "@", "\t", "\r")) and not _PLAIN_NUMBER.fullmatch(text) else text
    )
