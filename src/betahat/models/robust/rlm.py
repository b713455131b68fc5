"""Robust regression: M-estimates, and MM-estimates that also resist bad leverage points."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from betahat.arrays import EPS, Array
from betahat.design.build import build_design
from betahat.errors import BetahatError, DataError, check_choice
from betahat.inference.covariance import Covariance
from betahat.inference.estimates import Estimates
from betahat.inference.sandwich.scores import Scores
from betahat.linalg.cholesky import Cholesky
from betahat.linalg.least_squares import length
from betahat.linalg.rows import Block, Rows, join
from betahat.linalg.subspace import Subspace
from betahat.models.base.formula_fit import FormulaFit, target_estimates
from betahat.models.base.protocols import Description
from betahat.models.robust.m_estimation import Loss, Regression, Reweighted, median_size
from betahat.models.robust.s_estimation import s_estimate

if TYPE_CHECKING:
    import pandas as pd

    from betahat.resampling.draws import Resampler

TUNING = {"huber": 1.345, "bisquare": 4.685}
"""The constants that give 95% efficiency for normal errors."""
_SOLVER_NOISE = 1e-9
"""Where the scale sinks to 0, the iteration leaves errors of this share of the responses."""
_ON_FIT = 1e-10
"""At a scale of 0, a row within this share of the mean response lies on the fit."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RobustFit(FormulaFit):
    """An M- or MM-estimate of a regression, with Huber's covariance."""

    loss: str
    """The name of the loss: huber or bisquare."""
    method: str
    """The kind of estimate: m or mm."""
    scale: float
    """The median absolute residual over 0.6745; for an MM-estimate, the S-estimate's scale."""
    iterations: int
    _seed: int | None
    _factor: Cholesky
    _coef: Array

    saved_as: ClassVar[str] = "rlm"

    def block_residuals(self, block: Block) -> Array:
        return np.asarray(block.target - block.x.times(self._coef))

    def _loss(self) -> Loss:
        return Loss(self.loss, TUNING[self.loss])

    def _standardised(self, block: Block) -> tuple[Array, Any]:
        roots = 1.0 if block.weights is None else np.sqrt(block.weights)
        residuals = self.block_residuals(block) * roots
        return residuals / (self.scale or _ON_FIT * float(np.abs(block.target * roots).mean()) or 1.0), roots

    @property
    def robustness_weights(self) -> pd.Series[float]:
        """How much each row counts in the end: near 0 for an outlier."""
        loss = self._loss()
        return self.per_row(self.design.collect(lambda block: loss.weights(self._standardised(block)[0])), "weight")

    def scores(self) -> Scores:
        loss, factor, subspace = self._loss(), self._factor, Subspace.of(self._factor)

        def of_block(block: Block) -> tuple[Array, Array | None]:
            u, roots = self._standardised(block)
            return self.scale * roots * u * loss.weights(u), block.weights

        def jacobian(block: Block) -> Any:
            return subspace.matrix(block.x).gram(block.weighted(loss.slopes(self._standardised(block)[0])))

        axes = subspace.locate(factor, factor.root)
        inverse = np.linalg.pinv(axes.T @ subspace.gram(self.design.reduce(jacobian)) @ axes, hermitian=True)
        classical, no_leverage = (
            Covariance(self.scale or self.estimates.covariance.scale, self.df_resid),
            "a robust fit does not have",
        )
        return Scores(
            self.design,
            of_block,
            factor.root,
            classical,
            self.nobs,
            factor.growth,
            no_leverage,
            inverse,
            borrows_leverage=True,
        )

    def resampler(self) -> Resampler:
        from betahat.resampling.draws import RefitResampler

        return RefitResampler(self.design, self.estimates.user.root.shape[1], self._refit, self.block_residuals)

    def _refit(self, rows: Rows, plain: Cholesky) -> Estimates:
        found = _estimate(rows, plain, self._loss(), self.method, self._seed)
        return target_estimates(self.design, plain, _coefficients(found, plain), Covariance(1, 1))

    @property
    def model_name(self) -> str:
        return f"Robust regression ({self.method.upper()}, {self.loss})"

    def statistics(self) -> dict[str, float]:
        return {"scale": self.scale}

    def describe(self) -> Description:
        described = super().describe()
        if not self.scale:
            described.notes.append(
                "At least half of the rows lie exactly on the fit, so the scale is 0 and gives no standard errors. "
                "For a response with many ties, use lm(...).robust() or glm()."
            )
        return described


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

    Parameters
    ----------
    formula, data, intercept
        As in `lm`.
    loss
        "huber", the default of an M-estimate, or "bisquare", which gives gross outliers no weight at all.
    method
        "m" resists outlying responses (Huber, 1964). "mm" resists bad leverage points too (Yohai, 1987), and always
        uses the bisquare loss.
    seed
        Fixes the random starts of an MM-estimate.
    weights
        Inverse variances: a column's name or an array.

    Examples
    --------
    >>> data = {"x": [1, 2, 3, 4, 5, 6, 7], "y": [1.1, 1.9, 3.1, 40, 4.9, 6.1, 7.0]}
    >>> rlm("y ~ x", data).coef.round(1).tolist()
    [0.1, 1.0]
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
    found, df = _estimate(design, factor, chosen, method, seed), count - factor.rank
    coef = _coefficients(found, factor)
    noise = _SOLVER_NOISE * length(coef * factor.norms)
    # A scale of 0 beside residuals that are not 0 comes from ties, and says nothing about the estimates' error.
    spread = _spread(found, chosen, df) if found.scale else 0.0 if length(found.residuals) <= noise else math.nan
    covariance = Covariance(spread, df, noise=noise)
    return RobustFit(
        estimates=target_estimates(design, factor, coef, covariance),
        nobs=count,
        df_resid=df,
        design=design,
        _factor=factor,
        _coef=coef,
        loss=chosen.name,
        method=method,
        scale=found.scale,
        iterations=found.iterations,
        _seed=seed,
    )


def _coefficients(found: Reweighted, factor: Cholesky) -> Array:
    """The design's coefficients. At a scale of 0, those that are only the iteration's noise are 0."""
    coef = Subspace.of(factor).lift(found.point)
    if found.scale:
        return coef
    sizes, misses = np.abs(coef * factor.norms), np.abs(found.residuals)
    noise = 1e3 * float(np.median(misses)) * math.sqrt(len(misses)) + EPS * length(sizes)
    return np.where(sizes > noise, coef, 0.0)


def _spread(found: Reweighted, loss: Loss, df: int) -> float:
    """What takes the place of σ in Huber's (1981) covariance, with his correction for small samples."""
    u = found.residuals / found.scale
    slopes, pulls, rank = loss.slopes(u), u * loss.weights(u), len(u) - df
    if (mean := float(slopes.mean())) <= 0:
        return math.nan
    correction = 1 + rank * float(slopes.var(ddof=1)) / (len(u) * mean * mean)
    return found.scale * math.sqrt(np.square(pulls).sum() / df) * correction / mean


def _estimate(rows: Rows, factor: Cholesky, loss: Loss, method: str, seed: int | None) -> Reweighted:
    blocks, subspace = rows.reduce(lambda block: [block]), Subspace.of(factor)
    with np.errstate(all="ignore"):
        regression = Regression(blocks, subspace)
        if method == "m" or not factor.rank:
            cross = np.sum([block.x.cross(block.weighted(block.target)) for block in blocks], axis=0)
            start = subspace.locate(factor, factor.solve(cross))
            return regression.solve(loss, start, lambda residuals, _: median_size(residuals))
        initial = s_estimate(regression, join(blocks), factor, np.random.default_rng(seed))
        if not initial.scale:
            return initial
        found = regression.solve(loss, initial.point, lambda *_: initial.scale)
        return replace(found, iterations=initial.iterations + found.iterations)
