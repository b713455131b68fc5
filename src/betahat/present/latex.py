"""Write a table as LaTeX that needs no package, whatever its names hold."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence

from betahat.present.document import Document, Number
from betahat.present.text import printable

_MATHS = {
    "≥": "geq",
    "≤": "leq",
    "≠": "neq",
    "≈": "approx",
    "∼": "sim",
    "±": "pm",
    "×": "times",
    "÷": "div",
    "·": "cdot",
    "∞": "infty",
    "√": "surd",
    "∑": "sum",
    "∂": "partial",
    "∆": "Delta",
    "µ": "mu",
    "∈": "in",
    "→": "rightarrow",
    "←": "leftarrow",
    "↑": "uparrow",
    "↓": "downarrow",
    "′": "prime",
    "ς": "varsigma",
}
_TEXT = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: rf"$\{command}$" for character, command in _MATHS.items()},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "`": r"\textasciigrave{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r'\texttt{"}',
    "†": r"\dag{}",
    "−": "$-$",
    "–": "--",
    "—": "---",
    "‘": "`",
    "’": "'",
    "“": "``",
    "”": "''",
    "…": r"\dots{}",
    "°": r"\textdegree{}",
    "€": r"\texteuro{}",
    "£": r"\pounds{}",
    "¥": r"\textyen{}",
    "§": r"\S{}",
    "‰": r"\textperthousand{}",
    "ß": r"\ss{}",
    "æ": r"\ae{}",
    "Æ": r"\AE{}",
    "œ": r"\oe{}",
    "Œ": r"\OE{}",
    "ø": r"\o{}",
    "Ø": r"\O{}",
    "ł": r"\l{}",
    "Ł": r"\L{}",
    "ı": r"\i{}",
    "⁄": "/",
}
# The combining marks from U+0300 on, and the cedilla.
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)
# Greek letters that look like Latin ones have no command.
_LIKE_LATIN = dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", "ABEZHIKMNOPTXo", strict=True))
_GREEK = re.compile(r"GREEK (SMALL|CAPITAL) LETTER ([A-Z]+)")
_NOTE_CHARACTERS = 45  # a note gets at least about this many to a line


def _character(character: str) -> str:
    if character in _TEXT or character.isascii():
        return _TEXT.get(character, character)
    if "\u0391" <= character <= "\u03c9" and (greek := _GREEK.fullmatch(unicodedata.name(character, ""))):
        name = greek[2].lower().replace("lamda", "lambda")
        return _LIKE_LATIN.get(character) or rf"$\{name if greek[1] == 'SMALL' else name.capitalize()}$"
    kind, parts = unicodedata.decomposition(character), unicodedata.normalize("NFKD", character)
    if kind.startswith(("<super>", "<sub>")):
        return rf"\text{'super' if kind.startswith('<super>') else 'sub'}script{{{latex_text(parts)}}}"
    if len(parts) == 2 and parts[0].isascii() and parts[0].isalpha() and parts[1] in _ACCENTS:
        return rf"\{_ACCENTS[parts[1]]}{{{parts[0]}}}"
    if kind.startswith("<"):
        return latex_text(parts)
    # XeTeX and LuaTeX take any script. pdfTeX would stop at one without a font, so it shows the code point.
    return rf"\ifdefined\Umathchar{{}}{character}\else{{}}[U+{ord(character):04X}]\fi{{}}"


def latex_text(text: str) -> str:
    """The text as LaTeX that prints it, and runs no command of its own."""
    return "".join(map(_character, unicodedata.normalize("NFC", printable(text))))


def _number(text: str) -> str:
    text = re.sub(r"e(-?\d+)", r"$\\times10^{\1}$", text.replace("<", "$<$").replace("†", r"\dag{}"))
    text = re.sub(r"(?<!\{)-(?=\d|inf)", "$-$", text).replace("inf", r"$\infty$")
    return re.sub(r"\*+", r"\\textsuperscript{\g<0>}", text).replace("$$", "")


def _cell(text: str, filler: str) -> str:
    cell = _number(text) if isinstance(text, Number) else latex_text(text)
    # After a line break, a bracket or star would be read as its argument.
    return "{}" * cell.startswith(("[", "*")) + cell + (rf"\phantom{{{_number(filler)}}}" if filler else "")


def to_latex(table: Document) -> str:
    """A tabular whose decimal points line up. Its title is left to the caption of the table that holds it."""
    width, fillers = len(table.header), table.fillers()

    def line(cells: Sequence[str], own: Sequence[str]) -> str:
        return " & ".join(map(_cell, cells, own)) + r" \\"

    kinds = "".join("l" if table.is_left(column) else "r" for column in range(width))
    lines = [*([f"% {printable(table.title)}"] if table.title else []), rf"\begin{{tabular}}{{{kinds}}}", r"\hline"]
    lines += [line(table.header, [""] * width), r"\hline"]
    for section in table.sections:
        lines += [*(line(cells, next(fillers)) for cells in section), r"\hline"]
    if table.note:
        # A paragraph about as wide as the table, so that a long note does not stretch it.
        characters = sum(2 + max(map(len, column)) for column in zip(table.header, *table.rows, strict=True))
        box = f"p{{{0.42 * max(characters, _NOTE_CHARACTERS):.0f}em}}"
        lines.append(rf"\multicolumn{{{width}}}{{{box}}}{{\footnotesize {latex_text(table.note)}}} \\")
    return "\n".join([*lines, r"\end{tabular}"]) + "\n"
