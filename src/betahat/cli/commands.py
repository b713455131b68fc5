"""What each subcommand does."""

from __future__ import annotations

import os
import shutil
import sys
from argparse import Namespace
from typing import Any

import betahat as bh
from betahat.cli.arguments import FILE_OPTIONS
from betahat.cli.output import as_json, records, table_summary, write_rows
from betahat.data.files.source import Files
from betahat.data.writing import atomic_write, check_output
from betahat.errors import BetahatError

_MODEL_OPTIONS = {
    "lm": ("weights", "freq", "restrict"),
    "glm": ("weights", "freq", "family", "link", "firth"),
    "rq": ("weights", "tau"),
    "rlm": ("weights", "loss", "method"),
}


def _data(options: Namespace, *outputs: str | None, also_read: tuple[str, ...] = ()) -> Files:
    """The input files, once it is sure that the `outputs` can be written and are none of them."""
    paths, inputs = list(options.files), list(also_read)
    if "-" in paths:
        import tempfile

        if sys.stdin.isatty():
            raise BetahatError("'-' reads the data from standard input, and nothing is piped in. Name a file instead.")
        # Some results take a second pass, which a pipe cannot give.
        copy = os.path.join(options.cleanup.enter_context(tempfile.TemporaryDirectory()), "standard input")
        with open(copy, "wb") as file:
            shutil.copyfileobj(sys.stdin.buffer, file)
        paths, inputs = [copy if path == "-" else path for path in paths], [*inputs, "/dev/stdin"]
    files = bh.read(paths, **{name: getattr(options, name) for name in FILE_OPTIONS})
    targets = [path for path in outputs if path is not None]
    if len(set(map(os.path.realpath, targets))) < len(targets):
        raise BetahatError("Two outputs have the same path. Give each its own.")
    for path in targets:
        check_output(path, [*files.paths, *inputs])
    return files


def _fitted(options: Namespace, data: Files) -> Any:
    model = options.model or (
        "glm"
        if options.family
        else "rq"
        if options.tau is not None
        else "rlm"
        if options.loss or options.method
        else "lm"
    )
    given = {
        name: value
        for names in _MODEL_OPTIONS.values()
        for name in names
        if (value := getattr(options, name)) is not None and value is not False
    }
    if stray := [name for name in given if name not in _MODEL_OPTIONS[model]]:
        owners = " or ".join(owner for owner, names in _MODEL_OPTIONS.items() if stray[0] in names)
        raise BetahatError(f"--{stray[0]} goes with --model {owners}, and the model is {model}.")
    if model == "glm" and "family" not in given:
        raise BetahatError("--model glm needs --family, such as binomial or poisson.")
    fit = getattr(bh, model)(options.formula, data, **given)
    if options.robust is None and options.cluster is None and options.lags is None:
        return fit
    clusters = options.cluster
    if clusters and len(clusters) == 1 and "," in clusters[0] and not fit._design.source.holds(clusters[0]):
        clusters = _words(clusters[0])
    return fit.robust(options.robust or None, clusters, options.lags)


def _words(text: str) -> list[str]:
    return [word.strip() for word in text.replace("*", ",").split(",") if word.strip()]


def _description(fit: Any, level: float = 0.95) -> dict[str, Any]:
    counts = fit._design.counts
    return {
        "model": fit._kind(),
        "formula": fit.formula,
        "coefficients": records(fit._columns(level), {"term": fit._estimates.names}),
        **{name: getattr(fit, name) for name in ("nobs", "df_resid", "rank", "aliased")},
        "rows_left_out": counts.given - counts.used,
        "covariance": fit.covariance_kind,
        **fit._statistics(),
        "notes": [*fit._remarks(), *fit._notes],
    }


def fit(options: Namespace) -> None:
    if "cbind(" in options.formula.partition("~")[0] and not options.family:
        raise BetahatError(
            "The command fits one response at a time; cbind() is for --family binomial. Run it once for each."
        )
    model = _fitted(options, _data(options, options.html, options.save))
    tests = {text: model.test(text) for text in options.test}
    tables: dict[str, tuple[str, Any]] = {}
    if options.estimate:
        tables["estimates"] = "Estimates", model.estimate(options.estimate, options.level)
    if options.anova:
        tables["anova"] = f"ANOVA, type {options.anova}", model.anova(options.anova)
    for number, text in enumerate(options.means):
        factors, _, by = text.partition("|")
        means, suffix = model.means(_words(factors), _words(by)), f"_{number + 1}" * bool(number)
        tables[f"means{suffix}"] = f"Marginal means: {text}", means.table(options.level)
        tables[f"pairs{suffix}"] = "Differences, with Tukey's adjustment", means.pairs(level=options.level)
    parts = [
        model.summary(options.level),
        *(table_summary(title, table, options.level) for title, table in tables.values()),
    ]
    parts += [table_summary(f"Test of {text}", None, lines=[repr(test)]) for text, test in tests.items()]
    if options.html:
        from betahat.cli.page import page

        html = page(model, parts, with_anova=not options.anova)
    if options.save:
        model.save(options.save)
    if options.html:
        with atomic_write(options.html) as file:
            file.write(html.encode())
    if not options.json:
        print(*parts, sep="\n\n")
        return
    found = _description(model, options.level) | {
        name: records(table.reset_index()) for name, (_, table) in tables.items()
    }
    if tests:
        found["tests"] = [
            {"hypothesis": text, "statistic": t.statistic, "df": t.df, "p_value": t.p_value}
            for text, t in tests.items()
        ]
    print(as_json(found))


def predict(options: Namespace) -> None:
    model, data = bh.load(options.model), _data(options, options.output, also_read=(options.model,))
    batches = model._predict_in_batches(
        data, options.interval, options.level, options.weights, options.scale, options.keep
    )
    if options.output is None:
        write_rows(batches, sys.stdout.buffer, "")
    else:
        with atomic_write(options.output) as file:
            write_rows(batches, file, options.output)


def select(options: Namespace) -> None:
    settings = {name: getattr(options, name) for name in ("method", "criterion", "keep", "alpha", "weights")}
    selection = bh.select(options.formula, _data(options, options.save), **settings)
    if options.save:
        selection.best.save(options.save)
    if options.json:
        print(
            as_json(
                {
                    **_description(selection.best),
                    "terms": selection.best.terms,
                    "search": records(selection.table().reset_index()),
                }
            )
        )
    else:
        print(selection, selection.best, sep="\n\n")


def simulate(options: Namespace) -> None:
    kind, _, value = options.errors.partition(":")
    try:
        errors = (kind, float(value)) if value else kind
    except ValueError as error:
        raise BetahatError(f"--errors takes a number after the colon, as in t:3, not {value!r}.") from error
    settings = {name: getattr(options, name) for name in ("sigma", "family", "link", "reps", "seed")}
    coef, estimators = (
        [number for part in options.coef for number in part],
        options.estimators and _words(options.estimators),
    )
    study = bh.simulate(options.formula, _data(options), coef=coef, errors=errors, estimators=estimators, **settings)
    print(as_json({"reps": study.reps, "seed": study.seed, "table": records(study.table())}) if options.json else study)
