"""The further results that `betahat fit` can be asked for, with their options."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import replace
from typing import Any, NamedTuple

from betahat.cli.advice import for_the_command
from betahat.errors import BetahatError
from betahat.present.summary import Summary


class Results(NamedTuple):
    """The tables asked for, by their keys in the JSON object; and the marginal means, by their text in --means."""

    tables: dict[str, Any]
    means: dict[str, Any]


def words(text: str) -> list[str]:
    """The names in a list such as "a, b" or "a * b"."""
    return [word.strip() for word in text.replace("*", ",").split(",") if word.strip()]


def _variables_and_groups(text: str) -> tuple[list[str], list[str]]:
    first, _, within = text.partition("|")
    return words(first), words(within)


def asked_for(model: Any, options: Namespace) -> Results:
    """Work out the tables that the options ask for."""
    if not options.means and (options.letters or options.contrast):
        raise BetahatError("--letters and --contrast compare marginal means. Name their factors with --means.")
    if options.scale and not options.means and options.effects is None:
        raise BetahatError("--scale is that of --means or --effects. For the coefficients as ratios, use --ratio.")
    found, level = Results({}, {}), options.level
    if model.design.plan.formula.instruments is not None:
        found.tables["diagnostics"] = model.diagnose()
    if options.ratio:
        found.tables["ratios"] = model.table(level, ratio=True)
    if options.estimate:
        found.tables["estimates"] = model.estimate(options.estimate, level)
    if options.anova:
        found.tables["anova"] = model.anova(options.anova)
    if options.effects is not None:
        variables, by = _variables_and_groups(options.effects)
        found.tables["effects"] = model.marginal_effects(variables or None, by, level, options.scale)
    for number, text in enumerate(options.means, 1):
        means = found.means[text] = model.means(*_variables_and_groups(text), scale=options.scale or "link")
        own = {"means": means.letters(1 - level, level=level) if options.letters else means.table(level)}
        if options.contrast:
            own["contrasts"] = means.contrast(options.contrast, level=level)
        elif means.factors:
            own["pairs"] = means.pairs(level=level)
        if means.by and means.factors:
            own["simple_effects"] = means.test()
        found.tables.update({key + (f"_{number}" if number > 1 else ""): table for key, table in own.items()})
    return found


def anova_summary(table: Any, type: int) -> Summary:
    """Under the option's own name, whether the tests are of variance, of deviance or Wald's."""
    summary = for_the_command(table)
    return replace(
        summary, title=f"ANOVA, type {type}", facts=[summary.title.replace(f", type {type}", ""), *summary.facts]
    )


def summaries(results: Results, options: Namespace) -> list[Summary]:
    """The tables as they are printed."""
    return [
        anova_summary(table, options.anova) if key == "anova" else for_the_command(table)
        for key, table in results.tables.items()
    ]
