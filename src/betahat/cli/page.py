"""One self-contained HTML page about a fit."""

from __future__ import annotations

import base64
import io
from collections.abc import Callable, Iterator
from typing import Any

from betahat.cli.output import table_summary
from betahat.errors import BetahatError, import_extra
from betahat.present.summary import Summary, escaped

_PAGE = """<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title><style>{style}</style></head><body>
{sections}</body></html>
"""
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1b1b1b; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
section { margin: 2rem 0; overflow-x: auto; }
strong, h2 { font-size: 1.15rem; }
p { overflow-wrap: anywhere; }
img { max-width: 100%; }
table { border-collapse: collapse; }
th, td { padding: .2rem .7rem; white-space: nowrap; }
thead { border-bottom: 1px solid #888; }
tbody th { font-weight: normal; }
tbody tr:nth-child(even) { background: #f3f6f8; }
"""
_INCHES_WIDE = 9


def _picture(title: str, draw: Callable[..., Any], inches_high: float) -> str:
    figure = import_extra("matplotlib.figure", "plot").Figure((_INCHES_WIDE, inches_high), layout="constrained")
    draw(ax=figure.add_subplot())
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=110, metadata={"Software": None})
    image = base64.b64encode(buffer.getvalue()).decode()
    return f'<h2>{title}</h2><img alt="{title}" src="data:image/png;base64,{image}">'


def _further_sections(fit: Any, with_anova: bool) -> Iterator[tuple[str, Callable[[], str]]]:
    if with_anova and fit.terms:
        yield "ANOVA", lambda: table_summary("ANOVA, type 2", fit.anova())._repr_html_()
    if hasattr(fit, "diagnose"):
        yield "Diagnostics", lambda: fit.diagnose()._repr_html_()
    if hasattr(fit, "vif") and len(fit.terms) > 1:
        yield "Collinearity", lambda: table_summary("Collinearity", fit.vif())._repr_html_()
    yield "Residuals", lambda: _picture("Residuals", fit.plot, 7 if hasattr(fit, "influence") else 5)
    yield "Coefficients", lambda: _picture("Coefficients", fit.plot_coefficients, min(1.5 + 0.3 * len(fit.coef), 14))


def page(fit: Any, parts: list[Summary], with_anova: bool) -> str:
    """`parts` are the results asked for. A further section that the fit cannot give says why."""
    sections = [part._repr_html_() for part in parts]
    for title, make in _further_sections(fit, with_anova):
        try:
            sections.append(make())
        except (BetahatError, ImportError) as error:
            sections.append(f"<h2>{title}</h2><p>Not shown. {escaped(str(error))}</p>")
    body = "".join(f"<section>{section}</section>\n" for section in sections)
    return _PAGE.format(title=escaped(parts[0].title), style=_STYLE, sections=body)
