"""How to read a file, where the file itself does not settle it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class FileOptions:
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header_line: int | None = None
    skip_footer: int | None = None
    sheet: str | int | None = None
    date_format: str | None = None
    missing: tuple[str, ...] = ()
    text: tuple[str, ...] = ()


def option(name: str, example: object) -> str:
    """How a user sets a file option, in the library and in the command."""
    value = example[0] if isinstance(example, list) else example
    return f"read(path, {name}={example!r}), or --{name.replace('_', '-')} {value!r}"
