"""Generalised least squares, with the covariance known or estimated by REML or ML."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Categories, as_categories, as_numbers, level_label
from betahat.data.source import Source
from betahat.design.build import build_design
from betahat.design.design import Design
from betahat.errors import BetahatError, ConvergenceError, DataError, check_choice, listing, suggestion
from betahat.inference.prediction import NewError
from betahat.linalg.grouping import grouped_grams
from betahat.linalg.least_squares import Moments
from betahat.linalg.products import cross_product
from betahat.linalg.rows import Block, HeldRows
from betahat.linalg.search import minimise_scalar
from betahat.linalg.triangular import orthonormal_basis
from betahat.models.covariances import (
    Curve,
    GroupVariances,
    KnownMatrix,
    PowerVariance,
    Scaling,
    Structure,
    Whitening,
    cholesky_of,
    square_matrix,
)
from betahat.models.linear_fit import LinearFit
from betahat.models.lm import least_squares
from betahat.present.numbers import number

if TYPE_CHECKING:
    from betahat.diagnostics.influence import Deletion
    from betahat.resampling.draws import Resampler


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GlsFit(LinearFit):
    """Sums of squares, R² and the tests in `diagnose` are those of the whitened rows."""

    method: str
    cov: Structure | None
    """The structure given, or None for a known matrix."""
    _params: dict[str, float]
    _estimated: int
    _loglik: float
    _whitening: Whitening | None
    _unit_variances: bool

    @property
    def cov_params(self) -> dict[str, float]:
        """The covariance's parameters, such as "rho" or "power"."""
        return dict(self._params)

    @property
    def loglik(self) -> float:
        """Under REML the restricted likelihood, as in nlme: comparable only between fits with the same terms."""
        return self._loglik

    def _parameter_count(self) -> int:
        return self.rank + 1 + self._estimated

    @property
    def bic(self) -> float:
        """As in nlme, REML counts n - r observations."""
        return (
            -2 * self.loglik
            + math.log(max(self.df_resid, 1) if self.method == "reml" else self.nobs) * self._parameter_count()
        )

    def _transform(self) -> Whitening:
        self._design.source  # noqa: B018 (raises for a saved fit)
        assert self._whitening is not None
        return self._whitening

    def _precision_times(self, values: Array) -> Array:
        return self._transform().transposed(self._transform().apply(values))

    def _whitened(self, values: Array) -> Array:
        return self._transform().apply(values)

    def _deletion(self) -> Deletion:
        from betahat.diagnostics.influence import Deletion

        whitening = self._transform()
        if isinstance(whitening, Scaling):
            return super()._deletion()
        return Deletion.of_correlated(self._solved, self._design, self._precision_times, whitening.precisions())

    def _resampler(self) -> Resampler:
        resampler = super()._resampler()
        if not isinstance(self._transform(), Scaling):
            resampler.dependent_rows = True
        return resampler

    def _common_sigma(self) -> float | None:
        return (
            self.sigma if self._unit_variances and not isinstance(self.cov, (PowerVariance, GroupVariances)) else None
        )

    def _new_error(self, source: Source | None, weights: Any) -> tuple[NewError, Source | None]:
        """A new row's error is taken to be independent of the fitted rows'."""
        cov, sigma, params = self.cov, self.sigma, self._params
        if weights is None and isinstance(cov, PowerVariance):
            name = cov.column
            return NewError(
                lambda block: sigma * np.abs(as_numbers(block.extra[name], name)) ** params["power"], [name]
            ), source
        if weights is None and isinstance(cov, GroupVariances):

            def spreads(block: Block) -> Array:
                groups = as_categories(block.extra[cov.column]).compact()
                labels = [level_label(level) for level in groups.levels]
                if unseen := [label for label in labels if label not in params]:
                    raise DataError(
                        f"The fit has no variance for {cov.column} = {unseen[0]!r}. {suggestion(unseen[0], params)}"
                    )
                return np.array([*(sigma * params[label] for label in labels), np.nan])[groups.codes]

            return NewError(spreads, [cov.column]), source
        if weights is None and not self._unit_variances:
            raise DataError(
                "A prediction interval needs the new rows' variances on the scale of cov. Give their inverses as weights=."
            )
        return super()._new_error(source, weights)

    def _kind(self) -> str:
        return "Generalised least squares"

    def _facts(self) -> list[str]:
        if self.cov is None:
            return [*super()._facts(), "Errors: known covariance matrix"]
        values = listing(f"{name} = {number(value)}" for name, value in self._params.items())
        how = f"by {self.method.upper()}" if self._estimated else "given"
        return [
            *super()._facts(),
            f"Errors: {type(self.cov).__name__}({', '.join(self.cov.columns)}), {values} ({how})",
        ]


def gls(
    formula: Any, data: Any, *, cov: Any, method: str = "reml", restrict: Any = None, intercept: bool = True
) -> GlsFit:
    """Fit a linear model whose errors are correlated or differ in variance.

    `cov` is a known matrix (up to scale), or AR1, Exchangeable, GroupVariances or PowerVariance. Parameters left as
    None are estimated by `method`, "reml" or "ml".
    """
    method = method.lower() if isinstance(method, str) else method
    check_choice("method", method, ("reml", "ml"))
    structure = cov if isinstance(cov, Structure) else None
    names = structure.columns if structure else []
    if not all(isinstance(name, str) for name in names):
        raise BetahatError(f"{type(cov).__name__} takes the names of columns. Add the values to the data as a column.")
    design = build_design(formula, data, intercept=intercept, required=names, load=True)
    values = design.collect(lambda block: np.vstack([block.x.dense(), np.ones(block.size), block.target]))
    positions, estimated = design.positions(), 0
    whitening: Whitening
    if structure is None:
        matrix = square_matrix(cov, design.counts.given, "cov")[np.ix_(positions, positions)]
        whitening, unit_variances = KnownMatrix(matrix), bool(np.allclose(matrix.diagonal(), 1, rtol=1e-12))
    else:
        bound = structure.bind(design.columns(names), positions, design.source.load(names).chunk(names).columns)
        unit_variances = True
        if isinstance(bound, Whitening):
            whitening = bound
        elif isinstance(bound, Curve):
            whitening, estimated = _along_curve(bound, _orthonormal(design, values, restrict), method), 1
            if isinstance(structure, PowerVariance):
                whitening = PowerVariance(structure.column, whitening.params["power"]).bind(
                    design.columns(names), positions, {}
                )  # type: ignore[assignment]
        else:
            whitening, estimated = (
                _group_variances(bound, _orthonormal(design, values, restrict), method),
                len(bound.levels) - 1,
            )
    whitened = np.ascontiguousarray(whitening.apply(values))
    width = len(whitened) - 2
    rows = HeldRows.of(whitened[:width], whitened[-1], positions, design.in_table(), design.verify)
    ones = np.zeros(design.counts.given)
    ones[positions] = whitened[width]
    with np.errstate(all="ignore"):
        moments = Moments.of(cross_product(whitened), width, width, width + 1)
    solved, estimates = least_squares(design, rows, moments, restrict, ones)
    loglik = solved.loglik(-whitening.log_det)
    if method == "reml" and solved.residual_norm:
        # The restricted likelihood is that of n - r rows, less half the logarithm of det(X'Σ⁻¹X).
        root = np.delete(estimates.user.root, estimates.aliased, axis=0)
        log_volume = np.log(np.abs(np.linalg.qr(root, mode="r").diagonal())).sum()
        loglik = (
            log_volume - (whitening.log_det + solved.df * (math.log(2 * math.pi) + 1 + 2 * math.log(solved.sigma))) / 2
        )
    return GlsFit(
        _estimates=estimates,
        nobs=solved.nobs,
        df_resid=solved.df,
        _design=design,
        _solved=solved,
        method=method,
        cov=structure,
        _params=whitening.params,
        _estimated=estimated,
        _loglik=float(loglik),
        _whitening=whitening,
        _unit_variances=unit_variances,
    )


def _orthonormal(design: Design, values: Array, restrict: Any) -> Array:
    """An orthonormal basis of the design, and last the least-squares residuals: the likelihood needs no more."""
    solved, _ = least_squares(design, design, design.moments, restrict)
    if solved.restriction and solved.restriction.has_bounds:
        raise BetahatError("Inequality restrictions need a known covariance. Give its parameters, or use equalities.")
    if solved.df < 2 or not solved.residual_norm:
        raise DataError(
            "The terms fit the rows (almost) exactly, so the covariance cannot be estimated. Give its parameters."
        )
    x = values[:-2]
    return np.vstack([solved.root.T @ x, (values[-1] - solved.coef @ x) / solved.residual_norm])


def _along_curve(curve: Curve, basis: Array, method: str) -> Whitening:
    count = basis.shape[1] - (len(basis) - 1 if method == "reml" else 0)

    def deviance(x: float) -> float:
        whitening = curve.at(x)
        try:
            logs = 2 * np.log(np.linalg.cholesky(cross_product(whitening.apply(basis))).diagonal())
        except np.linalg.LinAlgError:
            return math.inf
        return float(count * logs[-1] + whitening.log_det + (logs[:-1].sum() if method == "reml" else 0))

    low, high = curve.ends
    if abs(deviance(0.5) - deviance(0)) + abs(deviance(1.5) - deviance(0)) < 1e-10 * count**0.5:
        raise ConvergenceError(
            f"The likelihood does not depend on {curve.name}, as when the groups are also a term of the model. "
            f"Remove that term, or give {curve.name}."
        )
    best = minimise_scalar(deviance, [x for x in (-1.5, -0.5, 0, 0.5, 1.5) if x >= low], low, high)
    if (
        min(high - best, best - low if low else 1) < 1e-3
        or deviance(high if best > 0 else low or high) <= deviance(best) + 1e-9
    ):
        raise ConvergenceError(
            f"The likelihood keeps rising as {curve.name} nears {curve.at(best).params[curve.name]:.6g}, the end of its "
            f"range. Give {curve.name}, or change the terms: add a trend, or take differences."
        )
    whitening: Whitening = curve.at(best)
    return whitening


def _group_variances(groups: Categories, basis: Array, method: str) -> Scaling:
    """Each variance is its group's residual sum of squares over its share of the degrees of freedom."""
    count, rank = len(groups.levels), len(basis) - 1
    grams, sizes = np.moveaxis(grouped_grams(groups.codes, count, basis), -1, 0), np.bincount(groups.codes)
    variances = np.ones(count)
    for _ in range(10_000):
        total = np.tensordot(1 / variances, grams, 1)
        inverse = np.linalg.inv(total[:rank, :rank])
        residual = np.append(-inverse @ total[:rank, rank], 1)
        shares = sizes - (np.tensordot(grams[:, :rank, :rank], inverse, 2) / variances if method == "reml" else 0)
        new = (grams @ residual @ residual) / np.maximum(shares, 1e-12)
        if (vanishing := (shares < 1e-9) | (new <= 1e-13 * new.max())).any():
            raise ConvergenceError(
                f"The variance of group {level_label(groups.levels[int(vanishing.argmax())])!r} cannot be estimated: "
                "the model fits its rows exactly. Pool it with another group, or leave it out."
            )
        new /= new[0]
        if np.abs(new / variances - 1).max() < 1e-11:
            spreads = np.sqrt(new)
            return Scaling(
                spreads[groups.codes], dict(zip(map(level_label, groups.levels), spreads.tolist(), strict=True))
            )
        variances = new
    raise ConvergenceError("The group variances did not converge, as when one tends to 0. Pool small groups.")


def ols_is_blue(X: Any, Sigma: Any) -> bool:
    """Whether ordinary least squares is the best linear unbiased estimator under errors of covariance `Sigma`.

    That is so exactly when the columns of Sigma X lie in the span of X's.
    """
    columns = np.asarray(X, np.float64).reshape(len(X), -1)
    if not np.isfinite(columns).all():
        raise DataError("X holds missing or infinite values. Leave those rows out of X and Sigma.")
    covariance = square_matrix(Sigma, len(columns), "Sigma")
    cholesky_of(covariance + 1e-12 * np.abs(covariance).max() * np.eye(len(columns)), "Sigma")
    basis = orthonormal_basis(columns, 1e-13 * math.sqrt(len(columns)), complement=False)[0]
    image = covariance @ basis
    return bool(np.linalg.norm(image - basis @ (basis.T @ image)) <= 1e-8 * np.linalg.norm(image))
