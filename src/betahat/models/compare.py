"""The test of one fit against a larger one that contains it."""

from __future__ import annotations

from typing import Any

import numpy as np

from betahat.arrays import Array, row_norms, unrelated_weights
from betahat.design.absorbed import AbsorbedDesign
from betahat.design.design import Design
from betahat.errors import BetahatError
from betahat.inference.distributions import Test
from betahat.inference.hypothesis import Hypothesis
from betahat.inference.sandwich.survey import EVERY_ROW
from betahat.linalg.absorb.within import level_values
from betahat.linalg.bordered import Operator, to_dense
from betahat.linalg.least_squares import length
from betahat.linalg.triangular import orthonormal_basis
from betahat.models.absorbed.effects import AbsorbedEffects
from betahat.models.absorbed.glm import AbsorbedGlmFit
from betahat.models.absorbed.linear import AbsorbedLinearFit
from betahat.models.base.fit import Fit
from betahat.models.base.protocols import Comparable
from betahat.models.glm.fit import GlmFit
from betahat.models.glm.likelihood_ratio import deviance_rise
from betahat.models.glmer.fit import GlmerFit
from betahat.models.gls.fit import GlsFit
from betahat.models.linear.fit import LinearFit
from betahat.models.linear.solver import fit_design
from betahat.models.mixed.compare import likelihood_ratio, random_parameters
from betahat.models.mixed.fit import MixedFit
from betahat.models.reml.df import LABELS

Projected = LinearFit | GlmFit
_OUTSIDE = 1e-6  # the share of a vector's length beyond a model's span that rounding cannot explain
_QUADRATURE_ERROR = 1e-4  # what quadrature and the search may leave in a deviance
_SAME_MODEL = "The fits are the same model, so there is nothing to test. Add or remove a term in one."


def compare(fit_a: Fit, fit_b: Fit) -> Test:
    """Test nested fits, given in either order: by F, or for generalised linear models by the likelihood ratio.

    The test uses the larger fit's covariance, where that is robust or was estimated by `gls`.

    Mixed models with the same random terms get the F test of the larger. With the same fixed terms they get the ratio
    of their own likelihoods, where one fit may be an `lm`; one effect added to q others has ½χ²(q) + ½χ²(q + 1).
    Fits of `glmer` always get the likelihood ratio, also against a `glm`. Fits of `nls` get the F test.

    Parameters
    ----------
    fit_a, fit_b
        Two fits to the same rows and response, of which one is a special case of the other.
    """
    if MixedFit in (kinds := {type(fit_a), type(fit_b)}) and kinds <= {MixedFit, LinearFit}:
        return _compare_mixed(fit_a, fit_b)
    if GlmerFit in kinds and kinds <= {GlmerFit, GlmFit}:
        return _compare_glmer(fit_a, fit_b)
    if type(fit_a) is type(fit_b) and isinstance(fit_a, Comparable):
        return fit_a.compare(fit_b)
    is_alike = len(kinds) == 1 or kinds in ({LinearFit, AbsorbedLinearFit}, {GlmFit, AbsorbedGlmFit})
    if not is_alike or not isinstance(fit_a, Projected) or not isinstance(fit_b, Projected):
        raise BetahatError(
            "compare() takes two fits of one kind: lm, gls, glm, lmer, glmer or nls. "
            "For other models, use test() on the larger."
        )
    small, large = (fit_a, fit_b) if fit_a.rank <= fit_b.rank else (fit_b, fit_a)
    inner, outer = small.design.loaded(), large.design.loaded()
    _check_same_rows(inner, outer)
    _check_same_errors(small, large)
    _check_nested(small, large, inner, outer)
    if small.rank == large.rank:
        raise BetahatError(_SAME_MODEL)
    covariance = large.estimates.covariance
    if isinstance(large, GlmFit) and isinstance(small, GlmFit) and not covariance.is_sandwich:
        return large._likelihood_ratio(small)
    if _absorbed_keys(inner) != _absorbed_keys(outer):
        if not covariance.is_classical:
            raise BetahatError(
                "The fits absorb different effects, and a robust covariance has none for the levels. "
                "Compare the fits before robust(), or write the terms to be tested as columns, such as C(year)."
            )
        gap = (_linear(large, outer) - _linear(small, inner)) * np.sqrt(_weights(outer))
        statistic, df = covariance.wald(np.empty(0), row_norms(gap))
        return Test.wald(statistic, large.rank - small.rank, df)

    def coordinates(vectors: Array) -> Array:
        """In the larger fit's orthonormal basis."""
        return np.asarray(large.estimates.working.root.T @ outer.cross(large.precision_times(vectors)))

    step = coordinates(_linear(large, outer) - _linear(small, inner))[:, 0]
    if covariance.is_classical and not isinstance(large, GlsFit):
        statistic, df = covariance.wald(np.empty(0), step)
        return Test.wald(statistic, large.rank - small.rank, df)
    # The smaller fit is not the nearest under this covariance, so the directions it leaves free are taken out.
    directions = orthonormal_basis(coordinates(inner.times(to_dense(small.estimates.working.root))))[1]
    return Hypothesis(directions, directions.T @ step).test(covariance)


def _absorbed_keys(design: Design) -> set[tuple[frozenset[str], frozenset[str]]]:
    return {(term.grouping.key, frozenset(node.key for node in term.slopes)) for term in design.plan.absorbed}


def _compare_mixed(fit_a: Any, fit_b: Any) -> Test:
    """Least squares on the fixed terms shows how those are nested."""
    small, large = sorted((fit_a, fit_b), key=lambda fit: (fit.rank, len(random_parameters(fit.design))))
    inner, outer = small.design.loaded(), large.design.loaded()
    _check_same_rows(inner, outer)
    plain_small, plain_large = (fit if isinstance(fit, LinearFit) else fit_design(fit.design) for fit in (small, large))
    _check_nested(plain_small, plain_large, inner, outer)
    fewer, more, added = random_parameters(inner), random_parameters(outer), large.rank - small.rank
    if fewer == more:
        if not added:
            raise BetahatError(_SAME_MODEL)
        root = to_dense(plain_large.solved.root)

        def coordinates(vectors: Array) -> Array:
            return np.asarray(root.T @ outer.cross(vectors * _weights(outer)))

        directions = orthonormal_basis(coordinates(inner.times(to_dense(plain_small.solved.root))))[1]
        shift = outer.times((large.estimates.working.coef - plain_large.estimates.working.coef)[:, None])
        step = coordinates(_linear(plain_large, outer) + shift - _linear(plain_small, inner))[:, 0]
        return Hypothesis.of(directions.T @ large.whitener, directions.T @ step).test(large.estimates.covariance)
    if len(methods := {fit.method for fit in (small, large) if isinstance(fit, MixedFit)}) > 1:
        raise BetahatError("One fit is by REML and the other by ML. Fit both with the same method=.")
    if not added:
        return likelihood_ratio(getattr(large, "gain", 0.0) - getattr(small, "gain", 0.0), fewer, more)
    if methods != {"ml"}:
        raise BetahatError(
            "The fits differ in both their fixed and their random terms, and restricted likelihoods compare only fits "
            'with the same fixed terms. Change one part at a time, or fit both with method="ml".'
        )
    return likelihood_ratio(2 * (large.loglik - small.loglik), fewer, more, added)


def _compare_glmer(fit_a: Any, fit_b: Any) -> Test:
    """Both likelihoods are taken by one approximation, since two differ by more than a test's margin."""
    small, large = sorted((fit_a, fit_b), key=lambda fit: (fit.rank, len(random_parameters(fit.design))))
    inner, outer = small.design.loaded(), large.design.loaded()
    _check_same_rows(inner, outer)
    fewer, more, added = random_parameters(inner), random_parameters(outer), large.rank - small.rank
    shapes = {None if fit._theta_estimated else fit.theta for fit in (small, large)}
    if (small.family, small.link) != (large.family, large.link) or len(shapes) > 1:
        raise BetahatError("The fits differ in family, link or theta, so they are not nested. Compare their aic.")
    if any(getattr(fit, "firth", False) or fit.covariance_kind != "classical" for fit in (small, large)):
        raise BetahatError("A likelihood ratio needs plain likelihoods. Fit the glm without firth= and robust().")
    _check_nested(small, large, inner, outer)
    if fewer == more and not added:
        raise BetahatError(_SAME_MODEL)
    counts = [fit.nodes for fit in (small, large) if isinstance(fit, GlmerFit)]
    nodes = 1 if 1 in counts else max(counts)
    first, second = (
        -2 * (fit.loglik_with(nodes) if isinstance(fit, GlmerFit) else fit.loglik) for fit in (small, large)
    )
    if fewer == more:
        return Test.chi_square(deviance_rise(first, second, _QUADRATURE_ERROR), added)
    return likelihood_ratio(first - second, fewer, more, added)


def _linear(fit: Projected, design: Design) -> Array:
    """The linear predictor, up to a vector that both fits share."""
    if isinstance(fit, LinearFit):
        # Residuals keep the digits that a large mean takes from fitted values.
        return -design.collect(fit.block_residuals)[None]
    return design.collect(fit.block_linear)[None]


def _weights(design: Design) -> Array:
    return design.collect(lambda block: block.weighted(np.ones(block.size)))


def _offsets(design: Design) -> Array:
    return design.collect(lambda block: block.with_offset(np.zeros(block.size)))


def _check_same_rows(first: Design, second: Design) -> None:
    if first.count != second.count:
        raise BetahatError(
            f"The fits use different rows: {first.count:,} and {second.count:,}. "
            "Drop the rows with a missing value in any column of the larger model, and fit both again."
        )
    a, b = (np.vstack([design.collect(lambda block: block.response), _weights(design)]) for design in (first, second))
    if first.counts.nobs != second.counts.nobs or a.shape != b.shape or not np.allclose(a, b, rtol=1e-14, atol=0):
        raise BetahatError("The fits differ in their rows, response or weights. Fit both to the same data.")


def _check_same_errors(small: Projected, large: Projected) -> None:
    if isinstance(small, GlmFit) and isinstance(large, GlmFit):
        if (small.family, small.link) != (large.family, large.link):
            raise BetahatError("The fits differ in family or link, so neither contains the other. Compare their aic.")
    elif isinstance(small, LinearFit) and isinstance(large, LinearFit):
        small.require_inference("An F test")
        large.require_inference("An F test")
    if isinstance(small, GlsFit) and isinstance(large, GlsFit) and (small.cov is None or small.cov != large.cov):
        probe = unrelated_weights(small.design.count)[None]
        first, second = small.precision_times(probe)[0], large.precision_times(probe)[0]
        if length(first / length(first) - second / length(second)) > 1e-8:
            raise BetahatError(
                "The fits have different error covariances, so their sums of squares cannot be compared. "
                "Give both the same cov=, or compare their aic."
            )
    if small.has_sampling_weights != large.has_sampling_weights:
        raise BetahatError("Only one of the fits has sampling weights. Give both the same kind of weights.")
    if small.covariance_kind not in ("classical", EVERY_ROW, *LABELS.values(), large.covariance_kind):
        raise BetahatError(
            f"The test uses the larger fit's covariance ({large.covariance_kind}), and the smaller fit has another "
            f"({small.covariance_kind}). Call robust() on the larger."
        )


def _span(fit: Projected) -> Operator:
    """A root whose image is orthonormal under the prior weights, and spans what the fit is free in."""
    if isinstance(fit, LinearFit) and not isinstance(fit, GlsFit):
        return fit.solved.root
    factor = fit.design.factorise()
    if isinstance(fit, GlsFit) and fit.solved.restriction:
        return np.asarray(factor.root @ orthonormal_basis(factor.triangle @ to_dense(fit.solved.root))[0])
    return factor.root


def _check_nested(small: Projected, large: Projected, inner: Design, outer: Design) -> None:
    """A vector in general position in the smaller model, and the gap between the fits, must lie in the larger."""
    own, root = _span(small), _span(large)
    general = inner.times(own @ unrelated_weights(own.shape[1])[:, None])
    if isinstance(inner, AbsorbedDesign):
        columns = inner.level_columns()
        effects = level_values(columns, unrelated_weights(sum(term.width for term in columns)) - 1.5)
        general += effects / length(effects * np.sqrt(_weights(inner)))
    if isinstance(small, LinearFit):
        gap, unit = _linear(large, outer) - _linear(small, inner), small.solved.total_norm
    else:
        gap, unit = _offsets(outer) - _offsets(inner), 1.0
    vectors, weights = np.vstack([general, gap]), _weights(outer)
    outside = vectors
    if isinstance(large, AbsorbedEffects):  # its columns are orthonormal under its working weights
        weights, outside = large.precision_times(np.ones(outer.count)), vectors - large.fit_on_effects(vectors)
    outside = outside - outer.times(root @ (root.T @ outer.cross(outside * weights)))
    # A gap can be mere rounding, so it is also measured against the response's own size.
    sizes = row_norms(vectors * np.sqrt(weights)) + np.array([0, 1e-3 * unit])
    if (row_norms(outside * np.sqrt(weights)) > _OUTSIDE * sizes).any():
        raise BetahatError("The fits are not nested: neither is a special case of the other. Compare their aic or bic.")
