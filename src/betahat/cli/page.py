"""One self-contained HTML page about a fit."""

from __future__ import annotations

import base64
import io
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from betahat.cli.advice import for_the_command
from betahat.cli.results import Results, anova_summary
from betahat.errors import BetahatError, import_extra
from betahat.present.summary import Summary
from betahat.present.terms import large_terms
from betahat.present.text import escaped

_PAGE = """<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title><style>{style}</style></head><body>
<h1>{title}</h1>
<nav aria-label="Contents"><h2>Contents</h2><ol>{contents}</ol></nav>
{sections}</body></html>
"""
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1b1b1b; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
section { margin: 2rem 0; overflow-x: auto; }
h1 { font-size: 1.4rem; }
h2 { font-size: 1.15rem; margin-bottom: .3rem; }
h1, h2, p, li { overflow-wrap: anywhere; }
a { color: #0a5c94; }
img { max-width: 100%; }
table { border-collapse: collapse; }
th, td { padding: .2rem .7rem; white-space: nowrap; }
thead { border-bottom: 1px solid #888; }
tbody th { font-weight: normal; }
tbody tr:nth-child(even) { background: #f3f6f8; }
"""
_INCHES_WIDE = 9


_Section = tuple[str, Callable[[], str]]
"""A title, and what makes the HTML under it."""


def _picture(title: str, draw: Callable[..., Any], inches_high: float) -> _Section:
    def make() -> str:
        figure = import_extra("matplotlib.figure", "plot").Figure((_INCHES_WIDE, inches_high), layout="constrained")
        draw(ax=figure.add_subplot())
        figure.savefig(buffer := io.BytesIO(), format="png", dpi=110, metadata={"Software": None})
        return (
            f'<img alt="{escaped(title)}" src="data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}">'
        )

    return title, make


def _body(result: Any) -> str:
    """A result without its title, which is the section's."""
    return replace(for_the_command(result), title="")._repr_html_()


def _sections(fit: Any, parts: Sequence[Summary], results: Results, options: Namespace) -> Iterator[_Section]:
    yield from ((part.title, partial(_body, part)) for part in parts)
    for text, means in results.means.items():
        kind = "Interaction plot" if len(means.factors) + len(means.by) > 1 else "Plot of the means"
        yield _picture(f"{kind}: {text}", partial(means.plot, options.level), 5)
    if "anova" not in results.tables and fit.terms and hasattr(fit, "anova"):
        yield "ANOVA, type 2", lambda: _body(anova_summary(fit.anova(), 2))
    if "diagnostics" not in results.tables and hasattr(fit, "diagnose"):
        yield "Checks of the assumptions", lambda: _body(fit.diagnose())
    if hasattr(fit, "vif") and len(fit.terms) > 1:
        yield "Collinearity", lambda: _body(fit.vif())
    yield _picture("Residuals", fit.plot, 7 if hasattr(fit, "influence") else 5)
    terms = fit.term_columns()
    rows = len(fit.coef) - sum(map(len, large_terms(terms).values()))
    height = 4.5 if any(term.periods for term in terms) else min(1.5 + 0.3 * max(rows, 1), 14)
    yield _picture("Coefficients", partial(fit.plot_coefficients, options.level, ratio=options.ratio), height)


def page(fit: Any, parts: Sequence[Summary], results: Results, options: Namespace) -> str:
    """The page of the `parts` that were asked for, and of further sections. One that the fit cannot give says why."""
    contents, sections = [], []
    for number, (title, make) in enumerate(_sections(fit, parts, results, options)):
        try:
            body = make()
        except (BetahatError, ImportError) as error:
            body = f"<p>Not shown. {escaped(str(error))}</p>"
        heading = escaped(title if number else "Summary")
        contents.append(f'<li><a href="#section-{number}">{heading}</a></li>')
        sections.append(f'<section id="section-{number}"><h2>{heading}</h2>{body}</section>\n')
    return _PAGE.format(
        title=escaped(parts[0].title), style=_STYLE, contents="".join(contents), sections="".join(sections)
    )
