"""From a design with random terms to the maximum of its marginal likelihood."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from betahat.arrays import Array
from betahat.design.design import Design
from betahat.errors import NotIdentifiedError
from betahat.inference.covariance import Covariance
from betahat.inference.estimates import Estimates
from betahat.linalg.bordered import check_dense, to_dense
from betahat.linalg.cholesky import Cholesky
from betahat.linalg.rows import Block, HeldRows, join
from betahat.linalg.subspace import Subspace
from betahat.linalg.triangular import invert_upper
from betahat.models.glm.estimation import Estimated, estimate_glm
from betahat.models.glm.likelihood import Outcome
from betahat.models.glmer.likelihood import MarginalLikelihood, RandomColumns
from betahat.models.glmer.prediction import Posterior
from betahat.models.glmer.search import Maximum, infinite_variance, maximise
from betahat.models.mixed.blocks import mapped
from betahat.models.mixed.effects import GroupingEffects, RandomEffects
from betahat.models.mixed.terms import RandomGrouping, filled
from betahat.runtime.memory import require_memory

_NO_INFORMATION = 1e-7
"""A variance is not determined where the other parameters leave less than this share of its effect on the rows."""


@dataclass(frozen=True)
class GlmerSolution:
    """A fitted model, before it is made a fit."""

    estimates: Estimates
    outcome: Outcome
    """With the estimated θ, and the rows that are separated."""
    likelihood: MarginalLikelihood
    maximum: Maximum
    random: RandomEffects
    variances: list[Array]
    """For each grouping, the covariance of each level's working effects given the data: q x q x levels."""
    posterior: Posterior
    without_random: Estimated
    """The fit of the fixed part alone."""


@dataclass(frozen=True)
class MixedData:
    """A design's rows in memory, with the columns of its groupings. The grouping with most effects comes first."""

    design: Design
    block: Block
    groupings: Sequence[RandomGrouping]
    columns: Sequence[RandomColumns]

    @staticmethod
    def of(design: Design, groupings: Sequence[RandomGrouping]) -> MixedData:
        """One pass over the rows."""
        groupings = sorted(groupings, key=lambda own: -len(own.names) * own.levels.size)
        effects, width = sum(len(own.names) * own.levels.size for own in groupings), len(design.schema.names)
        check_dense(width)
        require_memory(5 * effects * width, f"A model with {effects:,} random effects and {width:,} fixed columns")
        blocks, parts = design.reduce(lambda block: ([block], tuple([own.columns(block)] for own in groupings)))
        columns = []
        for own, pieces in zip(groupings, parts, strict=True):
            codes, sizes = np.concatenate([piece.codes for piece in pieces]), [part.size for part in own.components]
            values = mapped(_loadings(own).T, np.hstack([filled(piece) for piece in pieces]))
            columns.append(RandomColumns(codes, own.levels.size, values, sizes))
        return MixedData(design, join(blocks), groupings, columns)

    @cached_property
    def plain(self) -> Cholesky:
        """The factor of the fixed part under the prior weights."""
        return self.design.factorise()

    def check_determined(self, outcome: Outcome) -> None:
        """Raise where the design leaves a variance undetermined.

        Each parameter adds some matrix V to the covariance of the rows, of which the fixed terms leave PVP. These have
        to be linearly independent, which their products with a few random vectors show. A binary response's own
        variance follows from its mean, so there they must be independent of the identity too.
        """
        block, root, rng = self.block, self.plain.root, np.random.default_rng(0)
        y, weights = outcome.observed(block)
        scaling = np.sqrt(block.weighted(np.ones(block.size)))
        is_binary = outcome.family.kind == "binomial" and (weights is None or bool(weights.max() <= 1))

        def left(vectors: Array) -> Array:
            return np.asarray(vectors - scaling * block.x.times(root @ (root.T @ block.x.cross(scaling * vectors))))

        probes = left(
            rng.random(
                (max(-(-len(own.columns) // own.count) + (len(own.columns) > 1) for own in self.columns), len(y))
            )
            - 0.5
        )
        basis, owners = [probes / (np.linalg.norm(probes) or 1)] * is_binary, [""] * is_binary
        for terms, own in zip(self.groupings, self.columns, strict=True):
            scaled, labels = own.columns * scaling, [part.label for part in terms.components for _ in range(part.size)]
            sums = np.array([[np.bincount(own.codes, z * probe, own.count) for probe in probes] for z in scaled])
            for j, k in np.argwhere(own.free).tolist():
                image = scaled[j] * sums[k].take(own.codes, axis=1) + scaled[k] * sums[j].take(own.codes, axis=1)
                image = left(image) / np.sqrt(probes.size * block.size / own.count) / np.square(scaling).mean()
                is_fixed, shares = np.linalg.norm(image) < _NO_INFORMATION, []
                for earlier in basis:
                    shares.append(abs(share := np.vdot(earlier, image)))
                    image = image - share * earlier
                if not (size := np.linalg.norm(image)) > _NO_INFORMATION:
                    raise _undetermined(labels[j], terms.label, None if is_fixed else owners[int(np.argmax(shares))])
                basis, owners = [*basis, image / size], [*owners, labels[j]]

    @np.errstate(all="ignore")
    def estimate(self, outcome: Outcome, nodes: int | None, find_theta: bool) -> GlmerSolution:
        """The fixed part alone gives a start, and shows which rows are separated. Those are left out."""
        design, block, columns = self.design, self.block, self.columns
        found = estimate_glm(design, HeldRows([block]), self.plain, outcome, False, find_theta)
        outcome, factor = found.likelihood.outcome, found.estimates(Covariance(1.0, math.inf))[1]
        if (kept := _informative_rows(outcome, block)) is not None:
            block = block.take(kept)
            columns = [replace(own, codes=own.codes[kept], columns=own.columns[:, kept]) for own in columns]
        for terms, own in zip(self.groupings, columns, strict=True):
            if "Intercept" in terms.names and _is_all_or_nothing(outcome, block, own):
                raise infinite_variance()  # although Laplace's approximation would find a finite one
        root, subspace = to_dense(factor.root), Subspace.of(factor)
        axes = root if subspace.rotation is None else np.eye(factor.rank)
        fixed = (subspace.matrix(block.x), axes, block.with_offset(block.x.times(found.coef)))
        likelihood = MarginalLikelihood(
            outcome.family, outcome.observed(block), found.totals, fixed, columns, find_theta
        )
        maximum = maximise(likelihood, nodes, outcome.family.theta)
        # In these coordinates the coefficients' covariance is the identity.
        turn = invert_upper(np.linalg.cholesky(maximum.information).T)
        coef, schema = found.coef + root @ maximum.point[: factor.rank], design.schema
        estimates = Estimates.of(schema.names, schema.basis, factor, coef, Covariance(1.0, math.inf))
        working, user = (
            replace(space, root=to_dense(space.root) @ turn) for space in (estimates.working, estimates.user)
        )
        mode, effects, variances = likelihood.find_mode(maximum.point), [], []
        for place, (root, (modes, covariances)) in enumerate(
            zip(likelihood.roots(maximum.point), likelihood.effects(mode), strict=True)
        ):
            terms = self.groupings[place]
            to_working, roots = _loadings(terms) @ root, [root[part.named, part.named] for part in terms.components]
            effects.append(GroupingEffects(terms, roots, to_working @ modes, self._outer(place)))
            variances.append(np.einsum("ij,jkl,mk->iml", to_working, covariances, to_working, optimize=True))
        return GlmerSolution(
            replace(estimates, working=working, user=user),
            replace(outcome, family=likelihood.family_at(maximum.point)),
            likelihood,
            maximum,
            RandomEffects(effects),
            variances,
            Posterior(mode.precision, mode.precision.solve(likelihood.overlap(mode)) @ turn),
            found,
        )

    def _outer(self, place: int) -> list[str]:
        """The groupings that the one at `place` is nested in."""
        inner, labels = self.columns[place], []
        for terms, other in zip(self.groupings, self.columns, strict=True):
            if other.count < inner.count:
                parents = np.empty(inner.count, np.intp)
                parents[inner.codes] = other.codes
                labels += [terms.label] * np.array_equal(parents[inner.codes], other.codes)
        return labels


def _loadings(grouping: RandomGrouping) -> Array:
    return np.hstack([component.loadings for component in grouping.components])


def _informative_rows(outcome: Outcome, block: Block) -> Array | None:
    """The rows that have trials and are not separated; None for all."""
    weights, kept = outcome.observed(block)[1], np.ones(block.size, bool)
    if weights is not None:
        kept &= weights > 0
    if outcome.separation is not None:
        kept &= outcome.separation.sides(block) == 0
    return None if kept.all() else np.flatnonzero(kept)


def _is_all_or_nothing(outcome: Outcome, block: Block, grouping: RandomColumns) -> bool:
    """Whether every level of a binomial model has only successes or only failures."""
    if outcome.family.kind != "binomial" or not block.size:
        return False
    y = outcome.observed(block)[0]
    successes, failures = (np.bincount(grouping.codes, share, grouping.count) for share in (y, 1 - y))
    return not (successes * failures).any()


def _undetermined(term: str, grouping: str, like: str | None) -> NotIdentifiedError:
    """`like` is the term that it cannot be told from: "" for the rows' own variance, and None for the fixed terms."""
    if like is None:
        why = f"the fixed terms already fit every level of {grouping}. Keep {grouping} as either fixed or random"
    elif not like:
        why = f"the levels of {grouping} have too few binary rows to show any variance beyond chance. Remove the term"
    elif like != term:
        why = f"its effects cannot be told from those of {like}. Remove one of them"
    else:
        why = f"the rows within the levels of {grouping} are too few or too alike. Remove an effect, or write || for |"
    return NotIdentifiedError(f"The data cannot determine the variance of {term}: {why}.")
