"""Generalised least squares, with the covariance known or estimated by REML or ML."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import as_categories, as_numbers, level_label
from betahat.data.source import Source
from betahat.design.build import build_design
from betahat.design.design import Design
from betahat.errors import BetahatError, DataError, check_choice, listing, suggestion
from betahat.inference.estimates import Estimates
from betahat.inference.linear import LeastSquares
from betahat.inference.prediction import NewError
from betahat.linalg.bordered import to_dense
from betahat.linalg.least_squares import Moments
from betahat.linalg.products import combine, cross_product
from betahat.linalg.rows import Block, HeldRows
from betahat.linalg.triangular import orthonormal_basis, triangle_of
from betahat.models.base.protocols import Description
from betahat.models.gls.search import best_group_variances, best_on_curve
from betahat.models.gls.structures import Curve, GroupVariances, PowerVariance, Structure
from betahat.models.gls.whitening import KnownMatrix, Scaling, Weighted, Whitening, cholesky_of, square_matrix
from betahat.models.linear.fit import LinearFit
from betahat.models.linear.solver import least_squares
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

    @property
    def _log_weights(self) -> float:
        """Recovered from the likelihood, since a saved fit does not hold the errors' covariance."""
        restricted = self.method == "reml" and self.solved.residual_norm
        return 2 * (
            self._loglik - (_restricted_loglik(self.solved, self.estimates, 0) if restricted else self.solved.loglik(0))
        )

    @property
    def parameter_count(self) -> int:
        return self.rank + 1 + self._estimated

    @property
    def bic(self) -> float:
        """As in nlme, REML counts n - r observations."""
        count = max(self.df_resid, 1) if self.method == "reml" else self.nobs
        return -2 * self.loglik + math.log(count) * self.parameter_count

    def _transform(self) -> Whitening:
        self.design.source  # noqa: B018 (raises for a saved fit)
        assert self._whitening is not None
        return self._whitening

    def precision_times(self, values: Array) -> Array:
        return self._transform().transposed(self._transform().apply(values))

    def _whitened(self, values: Array) -> Array:
        return self._transform().apply(values)

    def deletion(self) -> Deletion:
        from betahat.diagnostics.influence import Deletion

        whitening = self._transform()
        if isinstance(whitening, Scaling):
            return super().deletion()
        return Deletion.of_correlated(self.solved, self.design, self.precision_times, whitening.precisions())

    def resampler(self) -> Resampler:
        resampler = super().resampler()
        if not isinstance(self._transform(), Scaling):
            resampler.dependent_rows = True
        return resampler

    def common_sigma(self) -> float | None:
        is_common = self._unit_variances and not isinstance(self.cov, (PowerVariance, GroupVariances))
        return super().common_sigma() if is_common else None

    def new_error(self, source: Source | None, weights: Any) -> tuple[NewError, Source | None]:
        """A new row's error is taken to be independent of the fitted rows'."""
        cov, params = self.cov, self._params
        if isinstance(cov, (PowerVariance, GroupVariances)):
            spreads = _power_spreads if isinstance(cov, PowerVariance) else _group_spreads
            plain, source = super().new_error(source, weights)
            columns = [*plain.columns, cov.column]
            return NewError(lambda block: plain.of_block(block) * spreads(block, cov.column, params), columns), source
        if weights is None and not self._unit_variances:
            raise DataError(
                "A prediction interval needs the new rows' variances on the scale of cov. "
                "Give their inverses as weights=."
            )
        return super().new_error(source, weights)

    @property
    def model_name(self) -> str:
        return "Generalised least squares"

    def describe(self) -> Description:
        described, errors = super().describe(), "known covariance matrix"
        if self.cov is not None:
            values = listing(f"{name} = {number(value)}" for name, value in self._params.items())
            how = f"by {self.method.upper()}" if self._estimated else "given"
            errors = f"{type(self.cov).__name__}({', '.join(self.cov.columns)}), {values} ({how})"
        described.facts.append(f"Errors: {errors}")
        return described


def _power_spreads(block: Block, column: str, params: dict[str, float]) -> Array:
    return np.asarray(np.abs(as_numbers(block.extra[column], column)) ** params["power"])


def _group_spreads(block: Block, column: str, params: dict[str, float]) -> Array:
    groups = as_categories(block.extra[column]).compact()
    labels = [level_label(level) for level in groups.levels]
    if unseen := [label for label in labels if label not in params]:
        raise DataError(f"The fit has no variance for {column} = {unseen[0]!r}. {suggestion(unseen[0], params)}")
    return np.asarray(np.array([*(params[label] for label in labels), np.nan])[groups.codes])


def gls(
    formula: Any,
    data: Any,
    *,
    cov: Any,
    method: str = "reml",
    weights: Any = None,
    restrict: Any = None,
    intercept: bool = True,
) -> GlsFit:
    """Fit a linear model whose errors are correlated or differ in variance.

    `cov` is a known matrix (up to scale), or AR1, Exchangeable, GroupVariances or PowerVariance. Parameters left as
    None are estimated by `method`, "reml" or "ml". `weights` divide each row's variance, leaving the correlations.
    """
    method = method.lower() if isinstance(method, str) else method
    check_choice("method", method, ("reml", "ml"))
    structure = cov if isinstance(cov, Structure) else None
    names = structure.columns if structure else []
    if not all(isinstance(name, str) for name in names):
        raise BetahatError(f"{type(cov).__name__} takes the names of columns. Add the values to the data as a column.")
    design = build_design(formula, data, weights=weights, intercept=intercept, required=names, load=True)
    values = design.collect(lambda block: np.vstack([block.x.dense(), np.ones(block.size), block.target]))
    positions = design.positions()
    roots = None if weights is None else np.sqrt(design.collect(lambda block: block.weighted(1.0)))
    whitening: Whitening
    if structure is None:
        matrix = square_matrix(cov, design.counts.given, "cov")[np.ix_(positions, positions)]
        whitening, estimated = KnownMatrix(matrix), 0
        unit_variances = bool(np.allclose(matrix.diagonal(), 1, rtol=1e-12, atol=0))
    else:
        scaled = values if roots is None else values * roots
        whitening, estimated = _fit_structure(structure, design, positions, scaled, restrict, method == "reml")
        unit_variances = True
    if roots is not None:
        whitening = Weighted.of(whitening, roots)
    solved, estimates = _solve_whitened(design, positions, whitening.apply(values), restrict)
    if method == "reml" and solved.residual_norm:
        loglik = _restricted_loglik(solved, estimates, whitening.log_det)
    else:
        loglik = solved.loglik(-whitening.log_det)
    return GlsFit(
        estimates=estimates,
        nobs=solved.nobs,
        df_resid=solved.df,
        design=design,
        solved=solved,
        method=method,
        cov=structure,
        _params=whitening.params,
        _estimated=estimated,
        _loglik=loglik,
        _whitening=whitening,
        _unit_variances=unit_variances,
    )


def _fit_structure(
    structure: Structure, design: Design, positions: Array, values: Array, restrict: Any, reml: bool
) -> tuple[Whitening, int]:
    """The whitening, and how many of its parameters were estimated."""
    names = structure.columns
    bound = structure.bind(design.columns(names), positions, design.source.load(names).chunk(names).columns)
    if isinstance(bound, Whitening):
        return bound, 0
    basis = _orthonormal(design, values, restrict)
    if isinstance(bound, Curve):
        return best_on_curve(bound, basis, reml), 1
    return best_group_variances(bound, basis, reml), len(bound.levels) - 1


def _orthonormal(design: Design, values: Array, restrict: Any) -> Array:
    """An orthonormal basis of the design, and last the least-squares residuals: the likelihood needs no more."""
    solved, _ = least_squares(design, design, design.moments, restrict)
    if solved.restriction and solved.restriction.has_bounds:
        raise BetahatError("Inequality restrictions need a known covariance. Give its parameters, or use equalities.")
    if solved.df < 2 or not solved.residual_norm:
        raise DataError(
            "The terms fit the rows (almost) exactly, so the covariance cannot be estimated. Give its parameters."
        )
    mixture = np.zeros((len(values), solved.rank + 1))
    mixture[:-2, :-1] = to_dense(solved.root)
    mixture[:, -1] = np.append(-solved.coef, [0, 1]) / solved.residual_norm
    return combine(mixture, values)


def _solve_whitened(design: Design, positions: Array, whitened: Array, restrict: Any) -> tuple[LeastSquares, Estimates]:
    """`whitened` holds the design's columns, the constant and the target."""
    whitened, width = np.ascontiguousarray(whitened), len(whitened) - 2
    rows = HeldRows.of(whitened[:width], whitened[-1], positions, design.in_table(), design.verify)
    ones = np.zeros(design.counts.given)
    ones[positions] = whitened[width]
    with np.errstate(all="ignore"):
        moments = Moments.of(cross_product(whitened), width, width, width + 1)
    return least_squares(design, rows, moments, restrict, ones)


def _restricted_loglik(solved: LeastSquares, estimates: Estimates, log_det: float) -> float:
    """The likelihood of n - r rows, less half the logarithm of det(X'Σ⁻¹X)."""
    root = np.delete(to_dense(estimates.user.root), estimates.aliased, axis=0)
    log_volume = float(np.log(np.abs(triangle_of(root).diagonal())).sum())
    return log_volume - (log_det + solved.df * (math.log(2 * math.pi) + 1 + 2 * math.log(solved.sigma))) / 2


def ols_is_blue(X: Any, Sigma: Any) -> bool:
    """Whether ordinary least squares is the best linear unbiased estimator under errors of covariance `Sigma`.

    That is so exactly when the columns of Sigma X lie in the span of X's.
    """
    try:
        columns = np.asarray(X, np.float64).reshape(len(X), -1)
    except (TypeError, ValueError) as error:
        raise DataError("X must be a matrix of numbers, such as a fit's design_matrix().") from error
    if not np.isfinite(columns).all():
        raise DataError("X holds missing or infinite values. Leave those rows out of X and Sigma.")
    covariance = square_matrix(Sigma, len(columns), "Sigma")
    # The theorem holds for a singular Sigma too, so only a negative eigenvalue or asymmetry is refused.
    cholesky_of(covariance + 1e-12 * np.abs(covariance).max() * np.eye(len(columns)), "Sigma")
    basis = orthonormal_basis(columns, 1e-13 * math.sqrt(len(columns)), complement=False)[0]
    image = covariance / np.abs(covariance).max() @ basis
    return bool(np.linalg.norm(image - basis @ (basis.T @ image)) <= 1e-8 * np.linalg.norm(image))
