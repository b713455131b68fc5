"""The estimators that fit a whole batch of responses at once, with the tests that the single fits have by default."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from betahat.arrays import Array
from betahat.data.table import Table
from betahat.inference.distributions import f_critical, t_critical
from betahat.inference.linear import chi_square_limits
from betahat.linalg.batched import apply
from betahat.models.glm.batched import fit_batch
from betahat.models.linear.lm import lm
from betahat.simulation.estimators import fixed_formula, response_name
from betahat.simulation.projector import Fitted, Projector, wald_statistics
from betahat.simulation.stage import Stage
from betahat.simulation.tally import Draws
from betahat.simulation.targets import Targets

_NOT_ESTIMABLE = "the design does not determine every coefficient; functions= can name what it does determine"
_NO_TEST = "the joint test is not defined"
_SEPARATION = "no finite estimate: separation"


class Reference(NamedTuple):
    """The degrees of freedom of each t test, and the scale and the denominator df of the joint test."""

    dfs: Array | float
    scale: float
    df: float

    @staticmethod
    def of_default_sandwich(stage: Stage) -> Reference:
        """Those of `robust()`. They depend on the design alone, so a fit of any response tells them."""
        targets, table, name = stage.scenario.targets, stage.tables[0], response_name(stage.fitted)
        response = Table.of({name: np.random.default_rng(0).standard_normal(table.size)}, table.size)
        fit = lm(fixed_formula(stage.fitted), table.joined(response, [name])).robust()
        covariance, root, rows = fit.estimates.covariance, fit.estimates.user.root, np.eye(len(targets.coef))
        dfs = covariance.dfs(
            (rows if targets.functions is None else np.vstack([rows, targets.functions.matrix])) @ root
        )
        if targets.equations is None:
            return Reference(dfs, 1, math.nan)
        directions = np.linalg.qr((targets.equations[:, :-1] @ root).T)[0]
        return Reference(dfs, *covariance.wald_parts(directions, np.ones(directions.shape[1]))[1:])


def _judged(estimates: Array, variances: Array, dfs: Array | float, targets: Targets) -> Draws:
    """Of the coefficients and functions."""
    (constants, nulls), critical = targets.constants[:, :, None], np.reshape(t_critical(0.025, dfs), (-1, 1))
    estimates = estimates if targets.functions is None else estimates + constants
    return Draws.judged(estimates, np.sqrt(variances), targets.truth[: len(nulls)], critical, nulls)


def _joint(statistics: Array, critical: float) -> Draws:
    unknown = np.broadcast_to(np.nan, (1, len(statistics)))
    return Draws(
        statistics[None], unknown, unknown, np.where(np.isnan(statistics), np.nan, statistics > critical)[None]
    )


def _with_reason(draws: Draws, reason: str, rows: slice = slice(None)) -> Draws:
    if not math.isfinite(draws.estimate[rows].sum()):
        draws.reasons = Counter({reason: int(np.count_nonzero(~np.isfinite(draws.estimate[rows]).all(axis=0)))})
    return draws


def _asked_for(targets: Targets) -> slice:
    """The rows whose being undetermined is a failure: with functions or a hypothesis, no coefficient's."""
    return slice(None if targets.functions is None and targets.equations is None else len(targets.coef), None)


def linear_draws(
    projector: Projector, fitted: Fitted, kind: str, reference: Reference, targets: Targets
) -> list[Draws]:
    """Least squares under the covariance `kind`: the targets' rows, in parts."""
    draws = _judged(
        apply(projector.loadings, fitted.effects), projector.variances(kind, fitted), reference.dfs, targets
    )
    parts, rss, df = [_with_reason(draws, _NOT_ESTIMABLE, _asked_for(targets))], fitted.rss, projector.df
    if "sigma2" in targets.variances:
        low, high = np.multiply(chi_square_limits(df, 0.95), targets.variances["sigma2"])
        unknown, covered = np.broadcast_to(np.nan, (1, len(rss))), (rss >= low) & (rss <= high)
        parts.append(Draws(rss[None] / df, unknown, covered[None], unknown))
        parts.append(Draws(rss[None] / len(fitted.residuals), unknown, unknown, unknown))
    parts += _blank_variances(targets, len(rss), 2 if "sigma2" in targets.variances else 0)
    if (equations := targets.equations) is not None:
        wald = np.nan * rss if projector.tested is None else projector.wald(kind, fitted, equations[:, -1])
        joint = _joint(reference.scale * wald / len(equations), f_critical(0.05, len(equations), reference.df))
        parts.append(_with_reason(joint, _NO_TEST))
    return parts


def _blank_variances(targets: Targets, reps: int, given: int) -> list[Draws]:
    count = len(targets.variances) - given
    return [Draws.absent(count, reps)] if count else []


def glm_draws(stage: Stage, y: Array) -> tuple[list[Draws], Array]:
    """Maximum likelihood with Wald's tests, and the replications that are left to the solver of a single fit.

    The search starts from the true linear predictor, or the nearest one in the fitted model.
    """
    projector, targets, family = stage.ordinary, stage.scenario.targets, stage.scenario.family
    assert family is not None
    starts = np.broadcast_to(apply(projector.basis, stage.mean - stage.offset), (projector.basis.shape[-2], y.shape[1]))
    points, roots, separated = fit_batch(family, projector.basis, y.T.copy(), starts.T, np.transpose(stage.offset))
    variances = sum(np.square(apply(projector.loadings, roots[:, j])) for j in range(len(roots)))
    draws = _judged(apply(projector.loadings, points), np.asarray(variances), math.inf, targets)
    solved = np.isfinite(points).all(axis=0)
    undetermined = np.count_nonzero(np.isnan(draws.estimate[_asked_for(targets)]).any(axis=0) & solved)
    draws.reasons = +Counter({_SEPARATION: int(separated.sum()), _NOT_ESTIMABLE: int(undetermined)})
    parts = [draws, *_blank_variances(targets, y.shape[1], 0)]
    if (equations := targets.equations) is not None:
        wald = np.full(y.shape[1], np.nan)
        if projector.tested is not None:
            spreads = np.array([apply(projector.tested, roots[:, j]) for j in range(len(roots))])
            distances = apply(projector.tested, points) - equations[:, -1:]
            wald = wald_statistics(np.einsum("jpb,jqb->pqb", spreads, spreads), distances)
        parts.append(_joint(wald, len(equations) * f_critical(0.05, len(equations), math.inf)))
    return parts, np.flatnonzero(~solved & ~separated)
