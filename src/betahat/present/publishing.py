"""A table that is ready to publish, and the files that it can be saved as."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from betahat.data.writing import atomic_write
from betahat.errors import BetahatError
from betahat.present import latex, markup, office
from betahat.present.document import Document

FORMATS = ("md", "tex", "html", "docx", "xlsx", "csv")


@dataclass(frozen=True, repr=False)
class Report(Document):
    """A table for publication, as `betahat.report` makes it. It prints as Markdown, and in a notebook as HTML."""

    def to_markdown(self) -> str:
        """The table as a Markdown pipe table."""
        return markup.to_markdown(self)

    def to_latex(self) -> str:
        """The table as a LaTeX `tabular` that needs no package."""
        return latex.to_latex(self)

    def to_html(self) -> str:
        """The table as an HTML `<table>`."""
        return markup.to_html(self)

    def to_csv(self) -> str:
        """The table's cells as CSV."""
        return markup.to_csv(self)

    def save(self, path: Any) -> None:
        """Write the table to a file, whole or not at all.

        Parameters
        ----------
        path
            Its ending chooses the format: .md, .tex, .html, .docx, .xlsx or .csv. Word and Excel files need the
            extra `betahat[report]`.
        """
        content = self.encoded(format_of(path))
        with atomic_write(path) as file:
            file.write(content)

    def encoded(self, format: str) -> bytes:
        """The content of a file in this `format`, one of the endings that `save` takes."""
        if format in ("docx", "xlsx"):
            return office.to_docx(self) if format == "docx" else office.to_xlsx(self)
        write = {"md": markup.to_markdown, "tex": latex.to_latex, "html": markup.to_page, "csv": markup.to_csv}
        return write[format](self).encode()

    __repr__, _repr_html_ = to_markdown, to_html


def format_of(path: Any) -> str:
    """The format that a file's name asks for."""
    ending = os.path.splitext(os.fspath(path))[1].lower().removeprefix(".")
    ending = {"htm": "html", "markdown": "md"}.get(ending, ending)
    if ending not in FORMATS:
        endings = ", ".join(f".{known}" for known in FORMATS)
        raise BetahatError(f"Cannot tell the format of {os.fspath(path)!r}. End its name with one of: {endings}.")
    return ending
