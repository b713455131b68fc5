"""One self-contained HTML page about a fit."""

from __future__ import annotations

import base64
import io
from collections.abc import Callable
from typing import Any

from betahat.cli.output import table_summary
from betahat.errors import BetahatError, import_extra
from betahat.present.summary import Summary, escaped

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1b1b1b; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
section { margin: 2rem 0; overflow-x: auto; } strong, h2 { font-size: 1.15rem; } p { overflow-wrap: anywhere; }
table { border-collapse: collapse; } th, td { padding: .2rem .7rem; white-space: nowrap; } tbody th { font-weight: normal; }
thead { border-bottom: 1px solid #888; } tbody tr:nth-child(even) { background: #f3f6f8; } img { max-width: 100%; }
"""


def _picture(title: str, draw: Callable[..., Any], size: tuple[float, float]) -> str:
    figure, buffer = import_extra("matplotlib.figure", "plot").Figure(figsize=size, layout="constrained"), io.BytesIO()
    draw(ax=figure.add_subplot())
    figure.savefig(buffer, format="png", dpi=110, metadata={"Software": None})
    return f'<h2>{title}</h2><img alt="{title}" src="data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}">'


def page(fit: Any, parts: list[Summary], with_anova: bool) -> str:
    """`parts` are the results asked for. A section that the fit cannot give says why."""
    makers: dict[str, Callable[[], str]] = {}
    if with_anova and fit.terms:
        makers["ANOVA"] = lambda: table_summary("ANOVA, type 2", fit.anova())._repr_html_()
    if hasattr(fit, "diagnose"):
        makers["Diagnostics"] = lambda: fit.diagnose()._repr_html_()
    if hasattr(fit, "vif") and len(fit.terms) > 1:
        makers["Collinearity"] = lambda: table_summary("Collinearity", fit.vif())._repr_html_()
    makers["Residuals"] = lambda: _picture("Residuals", fit.plot, (9, 7 if hasattr(fit, "influence") else 5))
    makers["Coefficients"] = lambda: _picture(
        "Coefficients", fit.plot_coefficients, (9, min(1.5 + 0.3 * len(fit.coef), 14))
    )
    sections = [part._repr_html_() for part in parts]
    for title, make in makers.items():
        try:
            sections.append(make())
        except (BetahatError, ImportError) as error:
            sections.append(f"<h2>{title}</h2><p>Not shown. {escaped(str(error))}</p>")
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\">"
        f"<title>{escaped(parts[0].title)}</title><style>{_STYLE}</style></head><body>\n"
        + "".join(f"<section>{section}</section>\n" for section in sections)
        + "</body></html>\n"
    )
