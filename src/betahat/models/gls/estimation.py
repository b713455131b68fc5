"""From a structure and the rows to the whitening, the parameters as reported, and the df that estimating them costs."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.design.design import Design
from betahat.errors import BetahatError, DataError, listing, warn
from betahat.inference.covariance import Covariance
from betahat.inference.linear import LeastSquares
from betahat.linalg.bordered import to_dense
from betahat.linalg.products import combine
from betahat.models.gls.families import CorrelationCurve, CorrelationFamily, PowerCurve, VarianceFamily, VarianceGroups
from betahat.models.gls.search import Estimate, estimate
from betahat.models.gls.sigma import Spreads, VarianceErrors, df_and_power
from betahat.models.gls.structures import AR1, Combined, Exchangeable, Structure, parts_of
from betahat.models.gls.unstructured import ByPattern, Visits
from betahat.models.gls.whitening import Scaling, Weighted, Whitening
from betahat.models.linear.solver import least_squares
from betahat.models.reml.df import SamplingErrors, estimated_covariance, sampling_errors
from betahat.models.reml.parameters import SemiDefinite, lower_triangle, symmetric


@dataclass
class ErrorModel:
    """The covariance of the errors, known or estimated, apart from the rows' own weights."""

    whitening: Whitening
    params: dict[str, float]
    estimated: int = 0
    """The number of parameters that were estimated."""
    notes: list[str] = field(default_factory=list)
    found: Estimate | None = None
    root: Array | None = None
    """The design times this is the basis that the search began with."""
    log_unit_slopes: Array | None = None
    """The derivatives in θ of the reported log σ², less those of the search's own."""
    is_skewed: bool = False
    """Whether the estimate of σ² may be skewed otherwise than a χ², as it is not where one group or visit gives it."""
    spreads: list[Spreads] = field(default_factory=list)

    def counted(self, solved: LeastSquares) -> LeastSquares:
        """The solution without the df of any dimensions in which the errors were found to be exactly 0."""
        return solved if self.found is None else replace(solved, nobs=self.found.likelihood.nobs)

    def covariance(self, solved: LeastSquares, kind: str) -> tuple[Covariance, VarianceErrors]:
        """That of the coefficients that were `solved` for on the whitened rows, and the errors of the variances."""
        if (found := self.found) is None or self.root is None or not solved.residual_norm:
            return solved.classical(), VarianceErrors()
        likelihood = found.likelihood
        own = solved.factor.triangle @ (self.root @ (found.change @ likelihood.whitener)[:-1, :-1])
        left, _, right = np.linalg.svd(own if solved.restriction is None else solved.restriction.free.T @ own, False)
        errors = _separate_errors(found) if found.maximum is None else sampling_errors(found.maximum, kind, found.free)
        covariance = estimated_covariance(likelihood, errors, kind, solved.sigma, (left @ right).T)
        slopes = self.log_unit_slopes
        assert slopes is not None
        of_rows = dict(pair for part in self.spreads for pair in part.log_variance_errors(errors, slopes).items())
        sigma_df, power = df_and_power(errors, slopes, found.maximum if self.is_skewed else None)
        return replace(covariance, noise=solved.noise), VarianceErrors(sigma_df, power, of_rows)


def _separate_errors(found: Estimate) -> SamplingErrors:
    """Each group's variance as an independent χ² on its share of the df, as in Welch's test."""
    from scipy.sparse import diags_array

    likelihood = found.likelihood
    shares = np.maximum(likelihood.scale_overlap * likelihood.df / 2, 1e-12)
    moves: Any = diags_array(np.sqrt(0.5 / shares), shape=(len(shares) + 1, len(shares)), format="csr")
    return SamplingErrors(np.zeros(len(shares) + 1), moves)


def error_model(
    structure: Structure | Combined, design: Design, positions: Array, values: Array, restrict: Any, reml: bool
) -> ErrorModel:
    """`values` holds the weighted design, the constant and the target."""
    names = structure.columns
    rows = (design.columns(names), positions, design.source.load(names).chunk(names).columns)
    given, spread = parts_of(structure)
    correlation = None if given is None else given.bind(*rows)
    variance = None if spread is None else spread.bind(*rows)
    if not isinstance(correlation, CorrelationFamily) and not isinstance(variance, VarianceFamily):
        return _combined(correlation, variance)
    basis, root = _basis(design, values, restrict)
    if isinstance(variance, Scaling):
        basis /= variance.spreads / variance.spreads.max()
    family: Any = correlation
    if isinstance(correlation, Whitening) and isinstance(given, (AR1, Exchangeable)):
        family = given.curve(*rows)
    found = estimate(family, None if isinstance(variance, Scaling) else variance, basis, reml)
    return replace(_reported(found, correlation, variance), found=found, root=root)


def _reported(
    found: Estimate, correlation: CorrelationFamily | Whitening | None, variance: VarianceFamily | Scaling | None
) -> ErrorModel:
    """The estimate on the scale that σ is defined on: that of the first visit, the first group, or the value 1."""
    size = len(found.theta) - (variance.features.width if isinstance(variance, VarianceFamily) else 0)
    own, slopes, notes = found.theta[:size], np.zeros(len(found.theta)), []
    fixed = isinstance(correlation, (Whitening, Visits)) + isinstance(variance, VarianceGroups)
    is_skewed = not isinstance(correlation, Visits) and (size > 0 or not isinstance(variance, VarianceGroups))
    spreads = _spreads(correlation, variance, own)
    if isinstance(correlation, Visits):
        slopes[0], correlation = 1 / own[0], _over_visits(correlation, own / own[0])
        if found.maximum and isinstance(first := found.maximum.point[0], SemiDefinite) and first.rank < first.size:
            notes.append("The covariance over the visits is estimated as singular: some follow from the others.")
    elif isinstance(correlation, CorrelationCurve):
        if not found.free[0]:
            notes.append(_AT_END.format("rho"))
            if not own[0] and correlation.advice:
                warn(correlation.advice)
        correlation = correlation.at(float(own[0])).whitening()
    if isinstance(variance, VarianceFamily):
        slopes[size:] = 2 * variance.log_unit_slopes()
        notes += _variance_notes(variance, found.theta[size:], found.free[size:])
        variance = variance.reported(found.theta[size:])
    model = _combined(correlation, variance)
    model = replace(model, estimated=len(found.theta) - fixed, notes=notes)
    return replace(model, log_unit_slopes=slopes, is_skewed=is_skewed, spreads=spreads)


def _spreads(correlation: object, variance: object, own: Array) -> list[Spreads]:
    """`own` holds the correlation's parameters."""
    found, rest = [], slice(len(own), None)
    if isinstance(correlation, Visits):
        places = np.flatnonzero(np.equal(*lower_triangle(len(correlation.labels))))
        names = [f"sd({label})" for label in correlation.labels]
        found.append(Spreads(slice(len(own)), names, places, 1 / own[places]))
    if isinstance(variance, VarianceGroups):
        count = len(variance.labels)
        found.append(Spreads(rest, variance.labels, len(own) + np.arange(count), np.full(count, 2.0)))
    elif isinstance(variance, PowerCurve):
        slopes = 2 * variance.log_unit_slopes()
        found.append(Spreads(rest, ["power"], np.array([len(own)]), slopes, 2 * variance.unit))
    return found


_AT_END = "The likelihood is highest with {} at the end of its range. The degrees of freedom take that as known."


def _variance_notes(family: VarianceFamily, theta: Array, free: Array) -> list[str]:
    if not isinstance(family, VarianceGroups):
        return [] if free.all() else [_AT_END.format("the power")]
    # The largest variance is held too, at the logarithm 0.
    vanishing = [family.labels[j] for j in np.flatnonzero(~free & (theta != 0))]
    return [_AT_END.format(f"the variance of {listing(map(repr, vanishing))}, as good as 0,")] if vanishing else []


def _combined(correlation: Whitening | None, variance: Scaling | None) -> ErrorModel:
    if correlation is None or variance is None:
        whitening = correlation or variance
        assert whitening is not None
        return ErrorModel(whitening, whitening.params)
    return ErrorModel(Weighted.of(correlation, 1 / variance.spreads), correlation.params | variance.params)


def _over_visits(visits: Visits, theta: Array) -> Whitening:
    """The parameters are each visit's standard deviation over the first one's, and the correlations."""
    matrix, labels = symmetric(theta, len(visits.labels)), visits.labels
    whitening, spreads = ByPattern(visits, matrix), np.sqrt(matrix.diagonal())
    whitening.params = {f"sd({label})": float(spread) for label, spread in zip(labels, spreads, strict=True)}
    for i, j in zip(*np.triu_indices(len(labels), 1), strict=True):
        whitening.params[f"cor({labels[i]}, {labels[j]})"] = float(matrix[i, j] / spreads[i] / spreads[j])
    return whitening


def _basis(design: Design, values: Array, restrict: Any) -> tuple[Array, Array]:
    """An orthonormal basis of the design and last the least-squares residuals; and what makes it of the design."""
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
    return combine(mixture, values), mixture[:-2, :-1]
