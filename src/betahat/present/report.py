"""Models side by side, in a table for a journal."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from betahat.errors import BetahatError, check_choice, check_count, check_probability
from betahat.present.document import Number
from betahat.present.fit_rows import effect_rows, fit_rows, random_rows
from betahat.present.numbers import decimals_for, fixed
from betahat.present.publishing import Report
from betahat.present.summary import NOT_ESTIMABLE
from betahat.present.terms import chosen, large_terms, relabelled

MOST_LEVELS = 12
"""A factor with more levels is a Yes/No row."""
_STARS = (0.05, 0.01, 0.001)
_MOST_DIGITS = 15


@dataclass(frozen=True)
class _Column:
    """The estimates under one heading, which come from a fit or from an estimate table."""

    rows: dict[str, dict[str, Any]]
    terms: dict[str, str]
    """The term of each row."""
    fit: Any
    large: Sequence[str]
    level: float
    title: str = ""
    """What the estimates are, where they are not coefficients."""


def report(
    fits: Any,
    *,
    keep: str | Sequence[str] | None = None,
    drop: str | Sequence[str] | None = None,
    labels: Mapping[str, str] | None = None,
    stars: bool | Sequence[float] = False,
    digits: int = 3,
    stats: str | Sequence[str] | None = None,
    show: str = "se",
    ratio: bool = False,
    level: float = 0.95,
    title: str = "",
) -> Report:
    """Set models side by side, in a table that saves as Word, Excel, LaTeX, Markdown, HTML or CSV.

    Absorbed effects and factors with more than 12 levels are Yes/No rows, whatever is kept.

    Parameters
    ----------
    fits
        A fit, a list of fits, a dict whose keys are the headings, or a collection. An estimate table, such as that of
        `marginal_effects()`, can stand in place of a fit.
    keep, drop
        Terms, coefficients, or globs such as "age*". Rows come in the order of `keep`.
    labels
        New names for coefficients, variables, responses and statistics.
    stars
        True marks p-values below 0.05, 0.01 and 0.001. A list gives other thresholds.
    digits
        The number of decimals. A small estimate, or one whose standard error these would hide, gets more.
    stats
        The figures of the whole fit to show, such as ["r2", "aic"]. By default, all that the models have.
    show
        What stands under each estimate: "se" or "interval".
    ratio
        Whether to show odds, rate or geometric-mean ratios, as `table(ratio=True)` does.
    level
        The confidence level of the intervals.
    title
        A line above the table.

    Examples
    --------
    >>> bh.report([simple, full], keep=["union", "age*"], labels={"union": "Union member"}, stars=True).save("t.docx")
    """
    check_choice("show", show, ("se", "interval"))
    check_probability("level", level)
    check_count("digits", digits, 0)
    if digits > _MOST_DIGITS:
        raise BetahatError(f"digits={digits} is more than a number holds. Give at most {_MOST_DIGITS}.")
    if labels is not None and not isinstance(labels, Mapping):
        raise BetahatError('labels= takes new names by their old ones, as in labels={"pcap": "Capital"}.')
    if not isinstance(fits, Mapping):
        fits = {f"({place + 1})": fit for place, fit in enumerate(fits if isinstance(fits, (list, tuple)) else [fits])}
    columns = [_column(fit, level, ratio) for fit in fits.values()]
    if not columns:
        raise _not_fits()
    labels, thresholds, models = labels or {}, _thresholds(stars), [column.fit for column in columns]
    terms = {name: term for column in columns for name, term in column.terms.items()}
    large = {term: None for column in columns for term in column.large}
    effects = effect_rows(models, large)
    # An effect may be named in keep= or drop=, although it has no coefficient.
    names = [name for name in chosen({name: name for name in effects} | terms, keep, drop, large) if name in terms]
    estimates = []
    for name in names:
        above, below = zip(
            *(_cells(column.rows.get(name), digits, show, thresholds) for column in columns), strict=True
        )
        estimates += [[relabelled(name, labels), *above], ["", *below]]
    headings = [", ".join(map(str, key)) if isinstance(key, tuple) else str(key) for key in fits]
    if len(set(headings)) < len(headings):
        raise BetahatError("Two fits would have the same heading. Give each its own key.")
    described, sentences = fit_rows(
        dict(zip(headings, models, strict=True)), [stats] if isinstance(stats, str) else stats, digits, labels
    )
    sections = [
        estimates,
        [[f"{relabelled(name, labels)} effects", *cells] for name, cells in effects.items()],
        random_rows(models, digits, labels),
        described,
    ]
    note = _note(dict(zip(headings, columns, strict=True)), estimates, show, thresholds)
    note += "".join(f" {sentence}." for sentence in sentences)
    return Report(["", *headings], [section for section in sections if section], note, title)


def _not_fits() -> BetahatError:
    return BetahatError(
        'report() takes fits or estimate tables: a list of them, or a dict such as {"simple": fit_a, "full": fit_b}. '
        "Any other result table has its own save()."
    )


def _column(given: Any, level: float, ratio: bool) -> _Column:
    if hasattr(type(given), "term_columns"):
        table, spans = given.table(level, ratio=ratio), given.term_columns()
        names = list(table.index)
        terms = {names[j]: term.label for term in spans for j in term.columns}
        large = list(large_terms(spans, MOST_LEVELS))
        return _Column(table.to_dict("index"), terms, given, large, level, table.caption.title if ratio else "")
    if not {"estimate", "se", "lower", "upper"} <= set(getattr(given, "columns", ())):
        raise _not_fits()
    names = [", ".join(map(str, key)) if isinstance(key, tuple) else str(key) for key in given.index]
    if len(set(names)) < len(names):
        raise BetahatError("An estimate table has two rows with one label. Give each row its own.")
    rows, caption = dict(zip(names, given.to_dict("records"), strict=True)), getattr(given, "caption", None)
    terms = {name: name.partition("[")[0] for name in names}
    return _Column(rows, terms, None, (), getattr(caption, "level", None) or level, getattr(caption, "title", ""))


def _thresholds(stars: Any) -> list[float]:
    if not isinstance(stars, (list, tuple)):
        check_choice("stars", stars, (True, False))
        return list(_STARS) if stars else []
    for threshold in stars:
        check_probability("stars", threshold)
    return sorted(stars, reverse=True)


def _cells(row: Mapping[str, Any] | None, digits: int, show: str, thresholds: Sequence[float]) -> tuple[str, str]:
    """The estimate, and what stands under it."""
    if row is None:
        return "", ""
    estimate, se = row["estimate"], row["se"]
    if math.isnan(estimate):
        return "not estimable", ""
    marks = "*" * sum(row.get("p_value", math.nan) < threshold for threshold in thresholds)
    decimals = decimals_for(se if 0 < se < math.inf else estimate, digits)
    if digits and 0 < max(abs(estimate), se) < 10.0 ** (1 - digits):
        decimals = max(decimals, digits + 1)  # or neither would show a second digit
    above = Number(fixed(estimate, decimals) + (marks if row.get("estimable", True) else NOT_ESTIMABLE), estimate)
    if show == "se":
        return above, "" if math.isnan(se) else Number(f"({fixed(se, decimals)})", se)
    lower, upper = row["lower"], row["upper"]
    return above, "" if math.isnan(lower) else Number(f"[{fixed(lower, decimals)}, {fixed(upper, decimals)}]")


def _note(columns: Mapping[str, _Column], estimates: list[list[str]], show: str, thresholds: Sequence[float]) -> str:
    titles = {heading: column.title for heading, column in columns.items() if column.title}
    is_shared = len(titles) == len(columns) and len(set(titles.values())) == 1
    sentences = list(titles.values())[:1] if is_shared else [f"{heading}: {own}" for heading, own in titles.items()]
    levels = " or ".join(dict.fromkeys(f"{column.level * 100:g}%" for column in columns.values()))
    sentences.append("Standard errors in parentheses" if show == "se" else f"{levels} intervals in brackets")
    if thresholds:
        sentences.append(", ".join(f"{'*' * count} p < {own:g}" for count, own in enumerate(thresholds, 1)))
    if any(cell.endswith(NOT_ESTIMABLE) for row in estimates for cell in row[1:]):
        sentences.append(f"{NOT_ESTIMABLE} Not estimable on its own")
    return " ".join(f"{sentence}." for sentence in sentences)
