"""The likelihood-ratio test of random terms."""

from __future__ import annotations

from itertools import combinations_with_replacement

from scipy import special

from betahat.design.design import Design
from betahat.errors import BetahatError, ConvergenceError
from betahat.inference.distributions import Test

Parameter = tuple[frozenset[str], frozenset[str]]
"""A grouping's key, and the name of the effect for a variance or those of two for a covariance."""
_SEARCH_ERROR = 1e-4  # how far a search may end from the highest deviance, where σ² vanishes


class BoundaryTest(Test):
    """A likelihood ratio on k df, one of which is a variance tested at 0, the end of its range.

    Its distribution is an equal mixture of χ²(k - 1) and χ²(k) (Stram and Lee, 1994, Biometrics 50, 1171-1177).
    """

    @staticmethod
    def tail(statistic: float, k: float) -> float:
        """The probability of a statistic as large as this."""
        smaller = special.chdtrc(k - 1, statistic) if k > 1 else float(statistic <= 0)
        return float(smaller + special.chdtrc(k, statistic)) / 2

    def critical_value(self, alpha: float = 0.05) -> float:
        """Where the test starts to reject at level `alpha`."""
        from scipy.optimize import brentq

        upper = super().critical_value(alpha)
        return float(brentq(lambda value: self.tail(value, self.df[0]) - alpha, 0, upper))

    def __repr__(self) -> str:
        return super().__repr__().replace(f"chi2({self.df[0]})", f"chi2({self.df[0] - 1} or {self.df[0]})")


def random_parameters(design: Design) -> set[Parameter]:
    """The variances and covariances that a design's random terms estimate."""
    found = set()
    for place, term in enumerate(design.parts.random):
        pairs = combinations_with_replacement(design.parts.effect_names(place), 2)
        found |= {(term.grouping.key, frozenset((a, b))) for a, b in pairs if term.correlated or a == b}
    return found


def likelihood_ratio(statistic: float, smaller: set[Parameter], larger: set[Parameter], fixed: int = 0) -> Test:
    """The test of random terms, and of so many `fixed` coefficients with them, from twice the log-likelihood ratio.

    With several variances at 0 the plain χ² is used, which errs on the safe side.
    """
    if not smaller < larger:
        raise BetahatError(
            "The fits are not nested: neither has all the random effects and covariances of the other. "
            "Compare their aic or bic."
        )
    if statistic < -_SEARCH_ERROR:
        raise ConvergenceError(
            "The larger model has the lower likelihood, so its search ended at a local maximum. Use the smaller model."
        )
    added, statistic = larger - smaller, statistic if statistic > _SEARCH_ERROR**2 else 0.0
    k = len(added) + fixed
    if sum(len(names) == 1 for _, names in added) != 1:
        return Test.chi_square(statistic, k)
    return BoundaryTest(statistic, (k,), BoundaryTest.tail(statistic, k))
