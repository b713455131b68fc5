"""The test of one fit against a larger one that contains it."""

from __future__ import annotations

import math

import numpy as np

from betahat.arrays import Array
from betahat.design.design import Design
from betahat.errors import BetahatError
from betahat.inference.distributions import Test
from betahat.inference.hypothesis import Hypothesis
from betahat.linalg.least_squares import length
from betahat.linalg.triangular import orthonormal_basis
from betahat.models.fit import Fit
from betahat.models.glm_fit import GlmFit
from betahat.models.gls import GlsFit
from betahat.models.linear_fit import LinearFit


def compare(fit_a: Fit, fit_b: Fit) -> Test:
    """Test nested fits, given in either order: by F, or for generalised linear models by the likelihood ratio.

    Where the larger fit has a robust covariance, the test is Wald's under that covariance.
    """
    small, large = sorted((fit_a, fit_b), key=lambda fit: fit.rank)
    if (
        type(small) is not type(large)
        or not isinstance(small, (LinearFit, GlmFit))
        or not isinstance(large, (LinearFit, GlmFit))
    ):
        raise BetahatError(
            "compare() takes two fits of one kind: lm, gls or glm. For other models, use test() on the larger."
        )
    designs = small._design.loaded(), large._design.loaded()
    _check_same_rows(*designs)
    if isinstance(small, GlsFit) and isinstance(large, GlsFit):
        probe = np.cos(np.arange(small._design.count))[None]
        if not np.allclose(small._precision_times(probe), large._precision_times(probe), rtol=1e-9):
            raise BetahatError(
                "The fits have different error covariances, so their sums of squares cannot be compared. "
                "Use test() on the larger fit, or give both the same parameters."
            )
    if (
        isinstance(small, GlmFit)
        and isinstance(large, GlmFit)
        and (small.family, small.link) != (large.family, large.link)
    ):
        raise BetahatError("The fits differ in family or link, so neither contains the other. Compare their aic.")
    _check_nested(small, large, *designs)
    covariance = large._estimates.covariance
    if isinstance(large, GlmFit) and isinstance(small, GlmFit) and covariance.meat is None:
        return large._likelihood_ratio(small)
    if isinstance(large, LinearFit) and isinstance(small, LinearFit):
        small._refuse_at_boundary("An F test")
        large._refuse_at_boundary("An F test")
    # In the larger fit's coordinates: the step to the smaller fit, and the directions that this one leaves free.
    root = large._estimates.working.root
    difference = _linear(large, designs[1]) - _linear(small, designs[0])
    step = root.T @ designs[1].cross(large._precision_times(difference))[:, 0]
    if covariance.meat is None:
        statistic, df = covariance.wald(np.empty(0), step)
        return Test.wald(statistic, large.rank - small.rank, df)
    inner = root.T @ designs[1].cross(large._precision_times(designs[0].times(small._estimates.working.root)))
    directions = orthonormal_basis(inner)[1]
    return Hypothesis(directions, directions.T @ step).test(covariance)


def _linear(fit: LinearFit | GlmFit, design: Design) -> Array:
    if isinstance(fit, LinearFit):
        # Residuals keep the digits that a large mean takes from fitted values.
        return -design.collect(fit._block_residuals)[None]
    return design.collect(fit._block_linear)[None]


def _check_same_rows(first: Design, second: Design) -> None:
    if first.count != second.count:
        raise BetahatError(
            f"The fits use different rows: {first.count:,} and {second.count:,}. "
            "Drop the rows with a missing value in any column of the larger model, and fit both again."
        )
    a, b = (
        d.collect(lambda block: np.vstack([block.response, block.weighted(np.ones(block.size))]))
        for d in (first, second)
    )
    if a.shape != b.shape or not np.allclose(a, b, rtol=1e-14, atol=0):
        raise BetahatError("The fits differ in their rows, response or weights. Fit both to the same data.")


def _span(fit: LinearFit | GlmFit) -> Array:
    """A root whose image is orthonormal under the prior weights, and spans what the fit is free in."""
    if isinstance(fit, LinearFit) and not isinstance(fit, GlsFit):
        return fit._solved.root
    factor = fit._design.factorise()
    if isinstance(fit, GlsFit) and fit._solved.restriction:
        return np.asarray(factor.root @ orthonormal_basis(factor.triangle @ fit._solved.root)[0])
    return factor.root


def _check_nested(small: LinearFit | GlmFit, large: LinearFit | GlmFit, inner: Design, outer: Design) -> None:
    """A vector in general position in the smaller model, and the gap between the fits, must lie in the larger."""
    own, root = _span(small), _span(large)
    general = inner.times(own @ (1 + np.sqrt(np.arange(2, own.shape[1] + 2) * math.pi) % 1)[:, None])
    if isinstance(small, LinearFit):
        gap, floor = _linear(large, outer) - _linear(small, inner), 1e-3 * small._solved.total_norm
    else:
        gap, floor = (
            outer.collect(lambda b: b.with_offset(np.zeros(b.size)))
            - inner.collect(lambda b: b.with_offset(np.zeros(b.size))),
            1e-3,
        )
    vectors = np.vstack([general, gap])
    weights = outer.collect(lambda block: block.weighted(np.ones(block.size)))
    left = vectors - outer.times(root @ (root.T @ outer.cross(vectors * weights)))
    sizes = [length(vectors[0] * np.sqrt(weights)), length(vectors[1] * np.sqrt(weights)) + floor]
    if any(length(row * np.sqrt(weights)) > 1e-6 * size for row, size in zip(left, sizes, strict=True)):
        raise BetahatError("The fits are not nested: neither is a special case of the other. Compare their aic or bic.")
    if small.rank == large.rank:
        raise BetahatError("The fits are the same model, so there is nothing to test. Add or remove a term in one.")
