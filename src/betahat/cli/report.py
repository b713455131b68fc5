"""`betahat report`: saved fits side by side."""

from __future__ import annotations

import os
from argparse import Namespace
from pathlib import Path

import betahat as bh
from betahat.cli.results import words
from betahat.data.writing import check_output
from betahat.errors import BetahatError


def report(options: Namespace) -> None:
    """Print the table, or write it to each of the outputs."""
    from betahat.present.publishing import format_of

    paths = [os.path.expanduser(path) for path in options.models]
    outputs = [os.path.expanduser(path) for path in options.output]
    for path in outputs:
        format_of(path)
        check_output(path, paths)
    headings = options.heading or [Path(path).stem for path in paths]
    if len(headings) != len(paths) or (options.heading and len(set(headings)) < len(headings)):
        raise BetahatError(f"Give --heading once for each of the {len(paths)} fits, each with a different name.")
    if stray := [given for given in options.label if "=" not in given]:
        raise BetahatError(f'--label takes the old name and the new, as in --label "pcap=Capital", not {stray[0]!r}.')
    fits = list(map(bh.load, paths))
    names = {name for fit in fits for name in (*fit.coef.index, *fit.terms)}
    table = bh.report(
        dict(zip(headings, fits, strict=True)) if len(set(headings)) == len(fits) else fits,
        labels=dict(_label(given, names) for given in options.label),
        stats=None if options.stats is None else words(options.stats),
        **{
            name: getattr(options, name)
            for name in ("keep", "drop", "stars", "digits", "show", "ratio", "level", "title")
        },
    )
    for path in outputs:
        table.save(path)
    if not outputs:
        print(table, end="")


def _label(given: str, names: set[str]) -> tuple[str, str]:
    """The old name and the new. The old one may itself hold "=", as C(g, ref="a") does."""
    old = max((name for name in names if given.startswith(f"{name}=")), key=len, default=given.partition("=")[0])
    return old, given[len(old) + 1 :]
