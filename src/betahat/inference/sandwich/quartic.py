"""Satterthwaite's degrees of freedom of a sandwich with few columns, from totals that hold nothing of single rows.

A leverage-adjusted sandwich estimates the covariance of functions s and t by d[s, t] = Σ_g (p_gs'y)(p_gt'y), over
clusters or rows g. Take y to have independent errors of equal variance, and write P_gh[s, t] = p_gs'p_ht. Then

    E d[s, t] = Σ_g P_gg[s, t]        Var d[s, t] = Σ_gh P_gh[s, s] P_gh[t, t] + P_gh[s, t] P_gh[t, s]

One function has the df of the χ² with these two moments (Bell and McCaffrey, 2002). Several are first standardised so
that E d = I, and get those of the Wishart with the same total variance: the HTZ test of Pustejovsky and Tipton (2018).
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from betahat.arrays import Array
from betahat.inference.covariance import fai_cornelius_df
from betahat.inference.df import hotelling
from betahat.linalg.products import cross_product

_BATCH_ROWS = 4096


def satterthwaite_df(mean: Array, half_variance: Array) -> Array:
    """The df of the scaled χ² with these moments. No such sum has fewer than 1, whatever rounding says."""
    with np.errstate(all="ignore"):
        return np.asarray(np.maximum(mean * mean / half_variance, 1))


def standardising(mean: Array) -> Array:
    """The matrix W for which W `mean` W' is the identity."""
    values, vectors = np.linalg.eigh(mean)
    with np.errstate(all="ignore"):
        return np.asarray((vectors / np.sqrt(values)).T)


def htz(count: int, total_variance: float) -> tuple[float, float]:
    """The scale and df of the joint test of `count` standardised functions, from Σ Var d[s, t]."""
    return hotelling(count * (count + 1) / total_variance if total_variance > 0 else 0.0, count)


def quartic_sums(own: Array, projected: Array, copies: Array | None = None) -> tuple[Array, Array, Array]:
    """What `Quartic.of_sums` needs of some clusters. These sums can be added across batches.

    Each cluster gives two symmetric r x r matrices, P_gg = `own[g]` and `projected[g]`, where for another cluster h
    P_gh = -projected[g] projected[h].
    """
    first, once, twice = (part.reshape(len(part), -1).T for part in (own, projected, projected @ projected))
    total = first.sum(axis=1) if copies is None else first @ copies
    return total, cross_product(first, copies) - cross_product(twice, copies), cross_product(once, copies)


@dataclass(frozen=True)
class Quartic:
    """`total` is Σ_g P_gg, flattened, and `form` is Σ_gh vec(P_gh) vec(P_gh)', both for the r unit directions."""

    total: Array
    form: Array
    is_ordered: bool = True
    """False in files of formats 1 and 2, whose `form` serves only single functions."""

    @staticmethod
    def of_sums(total: Array, within: Array, crossed: Array) -> Quartic:
        """From the sum of `quartic_sums` over all clusters."""
        rank = round(len(total) ** 0.5)

        def swapped(matrix: Array) -> Array:
            return matrix.reshape((rank,) * 4).transpose(0, 2, 1, 3).reshape(matrix.shape)

        return Quartic(total, within + swapped(cross_product(swapped(crossed).T)))

    def of(self, directions: Array) -> Array:
        """Satterthwaite's df of each row."""
        dfs = []
        for part in np.array_split(directions, 1 + len(directions) // _BATCH_ROWS):
            outer = (part[:, :, None] * part[:, None]).reshape(len(part), len(self.total))
            dfs.append(satterthwaite_df(outer @ self.total, np.einsum("ij,ij->i", outer @ self.form, outer)))
        return np.concatenate(dfs)

    def joint(self, directions: Array) -> tuple[float, float]:
        """The scale and df of the HTZ test."""
        if not self.is_ordered:
            return 1.0, fai_cornelius_df(self.of(directions))
        rank = directions.shape[1]
        standard = standardising(directions @ self.total.reshape(rank, rank) @ directions.T) @ directions
        gram, form = standard.T @ standard, self.form.reshape((rank,) * 4)
        variance = gram.ravel() @ self.form @ gram.ravel() + np.einsum("abcd,ad,bc", form, gram, gram)
        return htz(len(directions), float(variance))
