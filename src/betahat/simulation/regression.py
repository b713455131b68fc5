"""A Monte Carlo study of a regression: draw the responses, fit them with each estimator, and judge the estimates."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np

from betahat.data.opening import open_source
from betahat.data.table import Table
from betahat.design.build import build_design
from betahat.design.design import Design
from betahat.errors import BetahatError, DataError, check_choice, check_count
from betahat.formula.parts import Formula, parse_formula
from betahat.inference.statements import by_name
from betahat.models.glm.families import Family
from betahat.runtime.random_streams import root_seed, stream
from betahat.simulation.errors import Errors
from betahat.simulation.estimators import read_estimators
from betahat.simulation.random_effects import effect_names, read_covariances, variance_name
from betahat.simulation.results import Study
from betahat.simulation.runner import Runner
from betahat.simulation.sampling import Simulation
from betahat.simulation.stage import Scenario, as_table, end_to_end
from betahat.simulation.targets import Targets, true_coefficients

_PILOT_DRAWS = 20


def simulate(
    formula: str,
    design: Any,
    *,
    coef: Any,
    sigma: float = 1,
    errors: Any = "normal",
    family: str | None = None,
    link: str | None = None,
    random_cov: Any = None,
    estimators: Any = None,
    fit: str | None = None,
    functions: Any = None,
    hypothesis: Any = None,
    reps: int,
    seed: int | None,
) -> Study:
    """Draw `reps` responses from a known model, and fit each with every estimator.

    Parameters
    ----------
    formula
        The true model. It may have random terms such as `(1 | subject)`.
    design
        A table without missing values, or a function of `rng` that draws one for each replication.
    coef
        The true coefficients, in order or as a dict by name.
    sigma
        The errors' standard deviation.
    errors
        "normal", "t", "skewed", "heteroskedastic" or "ar1", alone or with a number as in ("t", 3); a covariance as
        `gls` takes; or a function of `(rng, n)`.
    family, link
        "binomial" or "poisson" responses, in place of `sigma` and `errors`.
    random_cov
        For each grouping of the random terms: the variance of its effect, or a list or matrix for several.
    estimators
        A list, or a dict by label, of "ols", "robust", "HC0" to "HC4", "HAC", "gls", "glm", "firth", "lmer", "glmer",
        "huber", "bisquare", "mm" and "quantile", or of functions of the data as a DataFrame.
    fit
        The formula that is fitted, where it is not the true one.
    functions
        Linear functions of the fitted coefficients, as `estimate` takes them. Each gets a row.
    hypothesis
        A joint hypothesis, as `test` takes it. Its statistic and rejection rate get the row "F".
    reps, seed
        The number of replications, and the seed that decides them all.

    Examples
    --------
    >>> bh.simulate("y ~ x + I(x^2)", {"x": range(10)}, coef=[3, 2, 0.1], fit="y ~ x", reps=10_000, seed=1).table()
    """
    check_count("reps", reps, 1)
    if not isinstance(sigma, numbers.Real) or not 0 < float(sigma) < math.inf:
        raise BetahatError(f"sigma={sigma!r} must be a positive number: the errors' standard deviation.")
    noise, seed = Errors.of(errors), root_seed(seed)
    response = _read_family(family, link, sigma, noise)
    formulas = _read_formulas(formula, fit)
    table, size = _pilot_table(formulas, design, seed)
    true = _pilot(formulas[0], table, size)
    fitted = true if fit is None else _pilot(formulas[1], table, size)
    if noise.kind == "heteroskedastic" and not true.plan.labels:
        raise BetahatError("Heteroskedastic errors need a term that varies. Add one, or give errors a function.")
    coef, covariances = np.ravel(by_name(coef, true.schema.names, "coef")), read_covariances(random_cov, true)
    variances = {} if response else dict.fromkeys(("sigma2", "sigma2_mle"), float(sigma * sigma))
    for label, effects in effect_names(true).items():
        variances |= {variance_name(name, label): covariances[label][j, j] for j, name in enumerate(effects)}
    targets = Targets.of(
        fitted, coef if fit is None else true_coefficients(true, coef, fitted), functions, hypothesis, variances
    )
    scenario = Scenario(true, fitted, coef, float(sigma), noise, response, covariances, targets)
    chosen = read_estimators(estimators, response, bool(fitted.plan.random))
    runner = Runner(Simulation(design if callable(design) else table, scenario, chosen, seed), reps, size)
    drawn = f"{response.name} responses" if response else f"{noise.kind} errors"
    facts = [] if fit is None else [f"Fitted: {fitted.plan.formula.text}"]
    facts += [f"F: the joint test of {hypothesis if isinstance(hypothesis, str) else 'the hypothesis'}"] * (
        hypothesis is not None
    )
    return Study(f"Simulation of {formula}: {size:,} rows, {drawn}", runner.arms(), reps, seed, facts)


def _read_family(family: str | None, link: str | None, sigma: float, errors: Errors) -> Family | None:
    check_choice("family", family, (None, "gaussian", "binomial", "poisson"))
    if family is None or family == "gaussian":
        if link not in (None, "identity"):
            raise BetahatError(f'link={link!r} needs family="binomial" or "poisson".')
        return None
    if sigma != 1 or errors.kind != "normal":
        raise BetahatError(f"A {family} response varies as its mean says. Leave out sigma and errors.")
    return Family.of(family, link)


def _read_formulas(formula: str, fit: str | None) -> tuple[Formula, Formula]:
    """The true formula and the fitted one."""
    true = parse_formula(formula) if isinstance(formula, str) else None
    if true is None or true.left is None or true.left.kind != "name":
        raise BetahatError("The response is drawn, so the formula needs a plain name for it, as in 'y ~ x'.")
    fitted = true if fit is None else parse_formula(fit) if isinstance(fit, str) else None
    if fitted is None or (fitted.left is not None and fitted.left.key != true.left.key):
        raise BetahatError(
            f"fit= takes a formula for the same response, as in '{true.left.text} ~ x'. Give any other model as one of "
            "the estimators: a function of the data."
        )
    return true, fitted if fitted.left is not None else parse_formula(f"{true.left.text} {fit}")


def _pilot_table(formulas: tuple[Formula, Formula], design: Any, seed: int) -> tuple[Table, int]:
    """Rows that show the model's columns, and the number of rows in one replication."""
    if not callable(design):
        table = open_source(design, [node.value for each in formulas for node in each.predictor_nodes]).load(())
        return table, table.size
    # Several draws show the levels, which one alone might miss.
    rng = stream(seed, 0, 0)
    tables = [as_table(design(rng)) for _ in range(_PILOT_DRAWS)]
    return end_to_end(tables, tables[0].names), tables[0].size


def _pilot(formula: Formula, table: Table, size: int) -> Design:
    pilot = build_design(formula.text, table, response="none", parts=["random"])
    if pilot.count < pilot.counts.given:
        raise DataError(f"The design has incomplete rows: {pilot.counts.left_out()}. Remove them.")
    if size <= len(pilot.schema.names) and size <= (rank := pilot.factorise().rank):
        raise DataError(f"{size} rows leave no degrees of freedom for {rank} coefficients. Use more rows.")
    return pilot
