"""Run scenarios through `bh.study`, and write their results into the manual."""

import importlib
import math
import re
import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import betahat as bh

PAGE = Path(__file__).parents[1] / "docs" / "calibration.md"
ALPHA, BAND = 0.05, (0.025, 0.075)
NOT_DEFAULT = "*not a default:* "
"""Start a row's label with this to show a method for comparison. Such a row need not lie in the band."""
LIMIT = "*a known limit:* "
"""Start a row's label with this where a default does leave the band, and say why in the family's `NOTE`."""
MOST_FAILURES = 0.05
"""The share of replications without an answer beyond which a row counts as outside the band."""
SECOND_LOOK = 5
"""A design with a row that chance could have put on either side of the band's edge gets so many times the runs."""


@dataclass(frozen=True)
class Scenario:
    """A design, and the tests and intervals that are judged on it.

    `generate(rng)` draws a data set in which every null hypothesis holds. `judge(data)` maps each row's label to a
    p-value, or to a bool that says whether an interval missed; NaN counts as no answer.
    """

    design: str
    generate: Callable
    judge: Callable
    reps: int = 2000
    quick: bool = False
    """Whether the tests also check its level, on a few hundred replications. It should then take about 3 ms each."""
    slow: bool = False
    """Whether each replication takes many refits, so that it gets no second look."""


@dataclass(frozen=True)
class Row:
    design: str
    label: str
    rate: float
    reps: int
    failures: int

    @property
    def holds(self):
        inside = BAND[0] <= round(self.rate, 3) <= BAND[1] and self.failures <= MOST_FAILURES * self.reps
        return inside or self.label.startswith((NOT_DEFAULT, LIMIT))

    @property
    def is_in_doubt(self):
        margin = 2 * math.sqrt(self.rate * (1 - self.rate) / self.reps)
        return not self.label.startswith(NOT_DEFAULT) and any(abs(self.rate - edge) < margin for edge in BAND)


def misses(limits, truth=0.0):
    """Whether the interval in a table's row, or a pair of limits, leaves out `truth`; NaN if there is none."""
    lower, upper = limits if isinstance(limits, tuple) else (limits["lower"], limits["upper"])
    return math.nan if math.isnan(lower) or math.isnan(upper) else not lower <= truth <= upper


def known_limit(judge):
    """The same judge with every row marked as a `LIMIT`."""
    return lambda data: {LIMIT + label: outcome for label, outcome in judge(data).items()}


def families():
    """The scenario files by name. Each has a `TITLE`, an `ORDER` on the page, `SCENARIOS`, and perhaps a `NOTE`."""
    paths = (path for path in (Path(__file__).parent / "scenarios").glob("*.py") if path.stem != "__init__")
    modules = {path.stem: importlib.import_module(f"calibration.scenarios.{path.stem}") for path in paths}
    return dict(sorted(modules.items(), key=lambda item: (item[1].ORDER, item[0])))


def _error(outcome):
    if isinstance(outcome, (bool, np.bool_)):
        return float(outcome)
    return math.nan if math.isnan(outcome) else float(outcome <= ALPHA)


def run(scenario, reps=None, jobs=None):
    """The scenario's rows. The seed comes from its design's text, so no scenario's results depend on another's."""
    reps, seed = reps or scenario.reps, zlib.crc32(scenario.design.encode())

    def errors(data):
        return {label: _error(outcome) for label, outcome in scenario.judge(data).items()}

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", bh.BetahatWarning)
        truth = dict.fromkeys(errors(scenario.generate(np.random.default_rng(0))), ALPHA)
        draws = bh.study(scenario.generate, {"errors": errors}, truth=truth, reps=reps, seed=seed, jobs=jobs).draws
    return [Row(scenario.design, label, draws[label].mean(), reps, int(draws[label].isna().sum())) for label in truth]


def settled(scenario, jobs=None):
    """The scenario's rows for the page. A second look replaces the first, whichever way it comes out."""
    rows = run(scenario, None, jobs)
    if scenario.slow or not any(row.is_in_doubt for row in rows):
        return rows
    return run(scenario, SECOND_LOOK * scenario.reps, jobs)


def lines_of(rows):
    """One scenario's lines of a Markdown table."""
    for place, row in enumerate(rows):
        rate = f"{100 * row.rate:.1f}%" if row.holds else f"**{100 * row.rate:.1f}%**"
        runs = f"{row.reps:,}" + (f" ({row.failures:,} without an answer)" if row.failures else "")
        cells = ["" if place else row.design, row.label, rate, runs]
        yield "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def write_section(name, lines):
    """Replace one family's section of the page, and keep the sections in order."""
    known, (introduction, *parts) = families(), re.split(r"^<!-- (\w+) -->\n", PAGE.read_text("utf-8"), flags=re.M)
    sections, note = dict(zip(parts[::2], parts[1::2], strict=True)), getattr(known[name], "NOTE", "").strip()
    header = ["| design | test or interval | errs | replications |", "|---|---|--:|--:|"]
    sections[name] = "\n".join([f"## {known[name].TITLE}", "", *header, *lines, *(["", note] if note else [])])
    ordered = [f"<!-- {family} -->\n{sections[family].rstrip()}" for family in known if family in sections]
    PAGE.write_text("\n\n".join([introduction.rstrip(), *ordered]) + "\n", "utf-8")
