"""What each subcommand does."""

from __future__ import annotations

import os
import shutil
import sys
from argparse import Namespace
from datetime import datetime
from itertools import starmap
from typing import Any

import numpy as np

import betahat as bh
from betahat.cli.advice import for_the_command
from betahat.cli.arguments import FILE_OPTIONS
from betahat.cli.output import as_json, records, write_rows
from betahat.cli.report import report as report
from betahat.cli.results import Results, asked_for, summaries, words
from betahat.data.columns import Categories, Column, level_label
from betahat.data.files.reading import Files
from betahat.data.writing import atomic_write, check_output, temporary_path
from betahat.errors import BetahatError
from betahat.formula.parts import parse_formula, random_nodes
from betahat.present.summary import Summary

_MODEL_OPTIONS = {
    "lm": ("weights", "sampling_weights", "freq", "restrict"),
    "glm": ("weights", "sampling_weights", "freq", "family", "link", "firth", "theta"),
    "lmer": ("weights", "method", "df"),
    "glmer": ("weights", "family", "link", "nodes", "theta"),
    "rq": ("weights", "sampling_weights", "tau"),
    "rlm": ("weights", "loss", "method"),
    "iv": ("weights", "sampling_weights", "method"),
}
_IMPLIED_MODELS = {"family": "glm", "tau": "rq", "loss": "rlm", "method": "rlm"}


def _chosen(options: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(options, name) for name in names}


def _standard_input(options: Namespace) -> str:
    """A copy in a file, since some results take a second pass, which a pipe cannot give."""
    import tempfile

    if sys.stdin is None or sys.stdin.isatty():
        raise BetahatError("'-' reads the data from standard input, and nothing is piped in. Name a file instead.")
    folder = options.cleanup.enter_context(temporary_path(tempfile.gettempdir()))
    os.mkdir(folder, 0o700)
    with atomic_write(path := os.path.join(folder, "standard input")) as file:
        shutil.copyfileobj(sys.stdin.buffer, file)
    return path


def _data(options: Namespace, *outputs: str | None, also_read: tuple[str, ...] = ()) -> Files:
    """The input files, once it is sure that the `outputs` can be written and are none of them."""
    paths = options.files
    if "-" in paths:
        copy, also_read = _standard_input(options), (*also_read, "/dev/stdin")
        paths = [copy if path == "-" else path for path in paths]
    missing: dict[str | None, list[str]] = {}
    for given in options.missing:
        column, _, word = given.rpartition("=")
        missing.setdefault(column or None, []).append(word)
    files = bh.read(paths, missing=missing, **_chosen(options, *FILE_OPTIONS))
    targets = [os.path.expanduser(path) for path in outputs if path is not None]
    if len(set(map(os.path.realpath, targets))) < len(targets):
        raise BetahatError("Two outputs have the same path. Give each its own.")
    for path in targets:
        check_output(path, [*files.paths, *map(os.path.expanduser, also_read)])
    return files


def _model_and_options(options: Namespace) -> tuple[str, dict[str, Any]]:
    every = _chosen(options, *(name for names in _MODEL_OPTIONS.values() for name in names))
    given = {name: value for name, value in every.items() if value is not None}
    formula = parse_formula(options.formula)
    model = options.model or ("iv" if formula.instruments is not None else None)
    if model is None and random_nodes(formula.right):
        model = "glmer" if "family" in given else "lmer"
    model = model or next((_IMPLIED_MODELS[name] for name in given if name in _IMPLIED_MODELS), "lm")
    if stray := next((name for name in given if name not in _MODEL_OPTIONS[model]), None):
        owners = " or ".join(owner for owner, names in _MODEL_OPTIONS.items() if stray in names)
        raise BetahatError(f"--{stray.replace('_', '-')} goes with --model {owners}, and the model is {model}.")
    if model in ("glm", "glmer") and "family" not in given:
        raise BetahatError(f"--model {model} needs --family, such as binomial or poisson.")
    response = formula.left
    if model == "lm" and response is not None and response.calls("cbind"):
        raise BetahatError(
            "fit takes one response at a time. Run it for each, or use betahat manova or --family binomial."
        )
    return model, given


def _with_covariance(model: Any, options: Namespace) -> Any:
    clusters, others = options.cluster, _chosen(options, "lags", "time", "group", "strata")
    if options.robust is None and clusters is None and all(value is None for value in others.values()):
        return model
    if clusters and len(clusters) == 1 and "," in clusters[0] and not model.design.source.holds(clusters[0]):
        clusters = words(clusters[0])
    return model.robust(options.robust or None, clusters, **others)


def _description(model: Any, level: float = 0.95) -> dict[str, Any]:
    counts = model.design.counts
    return {
        "model": model.model_name,
        "formula": model.formula,
        "coefficients": records(model.coef_columns(level), {"term": model.estimates.names}),
        **{name: getattr(model, name) for name in ("nobs", "df_resid", "rank", "aliased")},
        "rows_left_out": counts.given - counts.used,
        "covariance": model.covariance_kind,
        **model.statistics(),
        "notes": [*model.describe().notes, *model.table_notes(level)],
    }


def _write_files(model: Any, parts: list[Summary], results: Results, options: Namespace) -> None:
    if options.html:
        from betahat.cli.page import page

        # The page takes its place last, so that a fit which cannot be saved leaves neither file.
        file = options.cleanup.enter_context(atomic_write(options.html))
        file.write(page(model, parts, results, options).encode())
    if options.absorbed:
        file = options.cleanup.enter_context(atomic_write(options.absorbed))
        write_rows(starmap(_effect_rows, model.effects.items()), file, options.absorbed)
    if options.save:
        model.save(options.save)
    options.cleanup.close()


def _level_text(level: Any) -> str:
    return level.isoformat().removesuffix("T00:00:00") if isinstance(level, datetime) else level_label(level)


def _effect_rows(term: str, effects: Any) -> dict[str, Column]:
    levels = [":".join(map(_level_text, level if isinstance(level, tuple) else (level,))) for level in effects.index]
    return {
        "term": Categories(np.zeros(len(levels), np.intp), [term]),
        "level": Categories(np.arange(len(levels)), levels),
        "effect": effects.to_numpy(),
    }


def fit(options: Namespace) -> None:
    """Fit a model, and print it with the further results asked for."""
    name, settings = _model_and_options(options)
    if options.absorbed and not parse_formula(options.formula).absorbed:
        raise BetahatError('--absorbed needs effects after a bar, as in "y ~ x | firm".')
    data = _data(options, options.html, options.save, options.absorbed)
    model = _with_covariance(getattr(bh, name)(options.formula, data, **settings), options)
    tests = {text: model.test(text) for text in options.test}
    results = asked_for(model, options)
    parts = [
        for_the_command(model.summary(options.level)),
        *summaries(results, options),
        *(Summary(f"Test of {text}", [repr(test)]) for text, test in tests.items()),
    ]
    found = _description(model, options.level) if options.json else {}
    _write_files(model, parts, results, options)
    if not options.json:
        print(*parts, sep="\n\n")
        return
    found |= {key: records(table.reset_index(allow_duplicates=True)) for key, table in results.tables.items()}
    if tests:
        found["tests"] = [
            {"hypothesis": text, "statistic": test.statistic, "df": test.df, "p_value": test.p_value}
            for text, test in tests.items()
        ]
    print(as_json(found))


def predict(options: Namespace) -> None:
    """Write a saved fit's prediction for each row of the files."""
    model, data = bh.load(options.model), _data(options, options.output, also_read=(options.model,))
    batches = model.predict_in_batches(data, **_chosen(options, "interval", "level", "weights", "scale", "keep"))
    if options.output is None:
        write_rows(batches, sys.stdout.buffer, "")
    else:
        with atomic_write(options.output) as file:
            write_rows(batches, file, options.output)


def select(options: Namespace) -> None:
    """Search the formula's terms, and print the search and the chosen fit."""
    settings = _chosen(options, "method", "criterion", "keep", "alpha", "weights")
    selection = bh.select(options.formula, _data(options, options.save), **settings)
    best = selection.best
    if options.save:
        best.save(options.save)
    if options.json:
        print(as_json({**_description(best), "terms": best.terms, "search": records(selection.table().reset_index())}))
    else:
        print(selection, for_the_command(best), sep="\n\n")


def simulate(options: Namespace) -> None:
    """Run a Monte Carlo study on the design in the files."""
    kind, _, value = options.errors.partition(":")
    try:
        errors = (kind, float(value)) if value else kind
    except ValueError as error:
        raise BetahatError(f"--errors takes a number after the colon, as in t:3, not {value!r}.") from error
    study = bh.simulate(
        options.formula,
        _data(options),
        coef=[number for part in options.coef for number in part],
        errors=errors,
        estimators=options.estimators and words(options.estimators),
        functions=options.function,
        random_cov=options.random_cov and dict(map(_random_cov, options.random_cov)),
        **_chosen(options, "sigma", "family", "link", "fit", "hypothesis", "reps", "seed"),
    )
    print(as_json({"reps": study.reps, "seed": study.seed, "table": records(study.table())}) if options.json else study)


def _random_cov(text: str) -> tuple[str, Any]:
    grouping, _, values = text.rpartition("=")
    try:
        rows = [[float(number) for number in row.split(",")] for row in values.split(";")]
    except ValueError as error:
        raise BetahatError(f"--random-cov takes a grouping and numbers, as in subject=4,0.5, not {text!r}.") from error
    return grouping.strip(), rows if len(rows) > 1 else rows[0]


def manova(options: Namespace) -> None:
    """Test each term on all the responses together."""
    fits: Any = bh.lm(options.formula, _data(options), **_chosen(options, "weights", "freq"))
    if not isinstance(fits, bh.Fits):
        raise BetahatError('manova needs several responses, as in "cbind(y1, y2) ~ g". For one, use fit --anova.')
    table = fits.manova(options.statistic, options.type)
    print(as_json({"manova": records(table.reset_index())}) if options.json else table)


def estimability(options: Namespace) -> None:
    """Show what the design in the files can estimate."""
    design = bh.estimability(options.formula, _data(options))
    checked = {text: bool(design.is_estimable(text).all()) for text in options.function}
    if options.json:
        print(
            as_json({"rank": design.rank, "df_resid": design.df_resid, "aliased": design.aliased, "estimable": checked})
        )
    else:
        print(design, *(f"{text}: {'' if found else 'not '}estimable" for text, found in checked.items()), sep="\n")


def inspect(options: Namespace) -> None:
    """Print how the files are read."""
    print(_data(options).describe())
