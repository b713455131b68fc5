"""Robust regression: M-estimates, and MM-estimates that also resist bad leverage points."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.arrays import Array
from betahat.data.threads import blas_threads_for
from betahat.design.build import build_design
from betahat.errors import BetahatError, DataError, check_choice
from betahat.inference.covariance import Covariance
from betahat.inference.estimates import Estimates
from betahat.inference.scores import Scores
from betahat.linalg.factor import Factor
from betahat.linalg.matrices import QuadraticForm
from betahat.linalg.rows import Block, Rows, join
from betahat.linalg.subspace import Subspace
from betahat.models.formula_fit import TargetFit, target_estimates
from betahat.solvers.m_estimation import S_TUNING, Loss, Regression, m_scale, median_size, s_start, search_sample

if TYPE_CHECKING:
    import pandas as pd

TUNING = {"huber": 1.345, "bisquare": 4.685}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RobustFit(TargetFit):
    loss: str
    method: str
    scale: float
    """The median absolute residual over 0.6745; for an MM-estimate, the S-estimate's scale."""
    iterations: int
    _seed: int | None

    def _standardised(self, block: Block) -> tuple[Array, Any]:
        roots = 1.0 if block.weights is None else np.sqrt(block.weights)
        residuals = self._block_residuals(block) * roots
        return residuals / (self.scale or 1e-10 * float(np.abs(block.target * roots).mean()) or 1.0), roots

    @property
    def robustness_weights(self) -> pd.Series[float]:
        """How much each row counts in the end: near 0 for an outlier."""
        loss = Loss(self.loss, TUNING[self.loss])
        return self._per_row(self._design.collect(lambda block: loss.weights(self._standardised(block)[0])), "weight")

    def _scores(self) -> Scores:
        loss, root = Loss(self.loss, TUNING[self.loss]), self._factor.root

        def of_block(block: Block) -> tuple[Array, None]:
            u, roots = self._standardised(block)
            return self.scale * roots * u * loss.weights(u), None

        subspace = Subspace.of(self._factor)
        gram = self._design.reduce(
            lambda b: subspace.matrix(b.x).gram(b.weighted(loss.slopes(self._standardised(b)[0])))
        )
        axes = subspace.locate(self._factor, root)
        inverse, classical = (
            np.linalg.pinv(axes.T @ subspace.gram(gram) @ axes, hermitian=True),
            Covariance(self.scale, self.df_resid),
        )
        return Scores(
            self._design,
            of_block,
            root,
            classical,
            self.nobs,
            self._factor.growth,
            "a robust fit does not have",
            inverse,
        )

    def _refit(self, rows: Rows, plain: Factor) -> Estimates:
        coef = _estimate(rows, plain, Loss(self.loss, TUNING[self.loss]), self.method, self._seed)[0]
        return target_estimates(self._design, plain, coef, Covariance(1, 1))

    def _kind(self) -> str:
        return f"Robust regression ({self.method.upper()}, {self.loss})"

    def _statistics(self) -> dict[str, float]:
        return {"scale": self.scale}

    def _remarks(self) -> list[str]:
        exact = ["At least half of the rows lie exactly on the fit, so the scale is 0."] if not self.scale else []
        return [*super()._remarks(), *exact]


def rlm(
    formula: Any,
    data: Any,
    *,
    loss: str | None = None,
    method: str = "m",
    seed: int | None = 0,
    weights: Any = None,
    intercept: bool = True,
) -> RobustFit:
    """Fit a regression that outliers cannot pull far, at 95% efficiency for normal errors.

    `method="m"` resists outlying responses, with Huber's `loss` by default. `method="mm"` resists bad leverage points
    too; it always uses the bisquare loss, and `seed` fixes its random starts. `weights` are inverse variances.
    """
    method = method.lower() if isinstance(method, str) else method
    check_choice("method", method, ("m", "mm"))
    check_choice("loss", loss, (*TUNING, None))
    if method == "mm" and loss == "huber":
        raise BetahatError('An MM-estimate needs a bounded loss. Use loss="bisquare", or method="m".')
    name = loss or ("huber" if method == "m" else "bisquare")
    design = build_design(formula, data, weights=weights, intercept=intercept, load=True)
    factor, count, chosen = design.factorise(), design.count, Loss(name, TUNING[name])
    if count <= factor.rank:
        raise DataError(f"{count} rows cannot show outliers among {factor.rank} parameters. Use fewer terms.")
    coef, residuals, scale, iterations = _estimate(design, factor, chosen, method, seed)
    spread, df = 0.0, count - factor.rank
    if scale:
        # Huber's (1981) covariance, with his correction for small samples.
        u = residuals / scale
        slopes, pulls = chosen.slopes(u), u * chosen.weights(u)
        mean = float(slopes.mean())
        correction = 1 + factor.rank * float(slopes.var(ddof=1)) / (count * mean * mean)
        spread = scale * math.sqrt(pulls @ pulls / df) * correction / mean
    estimates = target_estimates(
        design,
        factor,
        coef,
        Covariance(spread, df, noise=1e-11 * float(np.hypot.reduce(coef * factor.norms, initial=0))),
    )
    return RobustFit(
        _estimates=estimates,
        nobs=count,
        df_resid=df,
        _design=design,
        _factor=factor,
        _coef=coef,
        loss=name,
        method=method,
        scale=scale,
        iterations=iterations,
        _seed=seed,
    )


def _estimate(rows: Rows, factor: Factor, loss: Loss, method: str, seed: int | None) -> tuple[Array, Array, float, int]:
    blocks, subspace = rows.reduce(lambda block: [block]), Subspace.of(factor)
    with blas_threads_for(max(factor.rank, 25 * (rows.count > 2000))), np.errstate(all="ignore"):
        regression = Regression(blocks, subspace)
        if method == "m" or not factor.rank:
            start = subspace.locate(
                factor, factor.solve(sum(block.x.cross(block.weighted(block.target)) for block in blocks))
            )
            point, residuals, scale, iterations = regression.solve(
                loss, start, lambda residuals, _: median_size(residuals)
            )
        else:
            point, residuals, scale, iterations = _s_estimate(
                regression, join(blocks), factor, np.random.default_rng(seed)
            )
            if scale:
                point, residuals, _, further = regression.solve(loss, point, lambda _, __: scale)
                iterations += further
    return subspace.lift(point), residuals, scale, iterations


def _s_estimate(
    regression: Regression, whole: Block, factor: Factor, rng: np.random.Generator
) -> tuple[Array, Array, float, int]:
    subspace, df = regression.subspace, whole.size - factor.rank
    sample = search_sample(
        whole, lambda: whole.weighted(whole.x.quadratic(QuadraticForm(factor.root))), factor.rank, rng
    )
    roots = 1.0 if sample.weights is None else np.sqrt(sample.weights)
    # The columns are only scaled: rotating them would spread a few bad leverage points over all.
    columns = subspace.cross(subspace.matrix(sample.x).dense()) * roots
    sizes = np.abs(columns).mean(axis=1)
    sizes[sizes == 0] = 1
    start = s_start(columns / sizes[:, None], sample.target * roots, 1 - factor.rank / sample.size, rng) / sizes

    def rescale(residuals: Array, scale: float) -> float:
        if np.count_nonzero(np.abs(residuals) > regression.rounding) <= df / 2:
            return 0.0
        return float(
            m_scale(residuals, scale if scale > 0 else median_size(residuals) or np.abs(residuals).mean(), df, 50)
        )

    return regression.solve(Loss("bisquare", S_TUNING), start, rescale)
