"""What the absorbed effects can determine: their connected sets, their rank and their null space."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
from scipy.linalg import lapack

from betahat.arrays import Array
from betahat.linalg.absorb.equations import LevelEquations
from betahat.linalg.absorb.solver import LevelSolver
from betahat.linalg.grouping import grouped_grams
from betahat.runtime.threads import in_threads

_NULL_PIVOT = 1e-10
"""In S scaled to a diagonal of at most 1, rounding leaves pivots of about 1e-12, and one linking row far more."""
_NULL_EIGENVALUE = 1e-4
"""Random null vectors have a Gram matrix whose eigenvalues are about 1, or else the solver's error squared."""
_SPARE_PROBES = 3
"""With so many more random vectors than dimensions, a real eigenvalue is not that small by chance."""

# Speed thresholds. They depend on the numbers of levels alone, so that the rank does not depend on the source.
_EXACT_SIZE = 1500
_EXACT_WORK = 4e9
_WORTH_THREADS = 1e6
_EDGES_PER_NODE = 8


@dataclass(frozen=True)
class ConnectedSets:
    """The sets of levels of two terms that rows link to each other. Effects compare only within a set."""

    terms: tuple[int, int]
    labels: tuple[Array, Array]
    """For each of the two terms, the set of each level."""
    count: int

    @staticmethod
    def of(equations: LevelEquations, first: int, second: int) -> ConnectedSets:
        """Those of two terms, in which every level has a row."""
        sizes = equations.terms[first].size, equations.terms[second].size
        if sizes[0] < sizes[1]:
            swapped = ConnectedSets.of(equations, second, first)
            return ConnectedSets((first, second), (swapped.labels[1], swapped.labels[0]), swapped.count)
        table = equations.tables[first, second]
        if isinstance(table, np.ndarray):
            table = table[: sizes[0], : sizes[1]] > 0
            # A level of the smaller term that meets one with all the others' company links them all.
            if (table[: 1 + 2**16 // sizes[1]].T @ table[: 1 + 2**16 // sizes[1]]).all(axis=0).any():
                return ConnectedSets((first, second), (np.zeros(sizes[0], np.int32), np.zeros(sizes[1], np.int32)), 1)
            rows, columns = np.nonzero(table)
        else:
            table = table.tocoo()
            rows, columns = table.row, table.col
            if table.shape != sizes:
                of_levels = (rows < sizes[0]) & (columns < sizes[1])
                rows, columns = rows[of_levels], columns[of_levels]
        # Each level of the larger term joins one of its partners, which leaves a graph on the smaller term alone.
        partner = np.zeros(sizes[0], np.int32)
        partner[rows] = columns
        count, labels = _components(rows, partner, columns, sizes[1])
        return ConnectedSets((first, second), (labels[partner], labels), count)


def _components(rows: Array, partner: Array, columns: Array, size: int) -> tuple[int, Array]:
    """Of the graph with the edges (partner[rows], columns). A sample of them joins most nodes, at far less cost."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    def joined(starts: Array, ends: Array, nodes: int) -> Any:
        apart = np.flatnonzero(starts != ends)
        edges = coo_array((np.ones(len(apart)), (starts[apart], ends[apart])), (nodes, nodes))
        return connected_components(edges, directed=False)

    # Evenly spaced rows of a balanced panel could all lie in one period.
    is_sampled = len(rows) >= 2 * _EDGES_PER_NODE * size
    sample = np.random.default_rng(0).integers(len(rows), size=_EDGES_PER_NODE * size) if is_sampled else slice(None)
    count, labels = joined(partner[rows[sample]], columns[sample], size)
    if count > 1 and is_sampled:
        count, merged = joined(labels[partner].take(rows), labels.take(columns), count)
        labels = merged[labels]
    return int(count), labels


def connected_sets(equations: LevelEquations) -> list[ConnectedSets]:
    """Those of each pair of terms."""
    pairs = list(combinations(range(len(equations.terms)), 2))

    def of_pair(pair: tuple[int, int]) -> ConnectedSets:
        return ConnectedSets.of(equations, *pair)

    return in_threads(of_pair, pairs) if equations.product_cost > _WORTH_THREADS else list(map(of_pair, pairs))


def spanning_tree(pairs: Sequence[ConnectedSets], terms: Sequence[int]) -> list[tuple[ConnectedSets, int]]:
    """For each of `terms` but the first: the pair with most sets that ties it to one listed before, and its side there.

    The effects of such a term can be shifted against the other's in each set, and all these shifts are independent.
    """
    reached, tree = {terms[0]}, []
    while len(reached) < len(terms):
        ties = [pair for pair in pairs if set(pair.terms) <= set(terms) and len(reached.intersection(pair.terms)) == 1]
        pair = max(ties, key=lambda tie: tie.count)
        tree.append((pair, int(pair.terms[0] in reached)))
        reached.update(pair.terms)
    return tree


def redundant_levels(pairs: Sequence[ConnectedSets], terms: Sequence[int]) -> int:
    """How many of these terms' levels depend on the others: exactly for two terms, and at least for more."""
    return sum(pair.count for pair, _ in spanning_tree(pairs, terms))


def is_rank_numerical(equations: LevelEquations) -> bool:
    """Whether `rank` uses the tables' values and not just their pattern. Weights then make it less certain."""
    if len(equations.terms) == 1:
        return False
    return equations.has_slopes or (len(equations.terms) > 2 and _is_small(equations))


def _is_small(equations: LevelEquations) -> bool:
    size = equations.size
    return bool(size <= _EXACT_SIZE and equations.terms[equations.largest].width * size**2 <= _EXACT_WORK)


def rank(solver: LevelSolver, pairs: Sequence[ConnectedSets]) -> int:
    """The rank of the absorbed columns: exact for two terms or few levels, and otherwise never too low."""
    equations = solver.equations
    redundant = redundant_levels(pairs, range(len(equations.terms)))
    if is_rank_numerical(equations):
        free = sum(int(equations.terms[t].free.sum()) for t in equations.others)
        found = free - len(pivoted_cholesky(equations)[1]) if _is_small(equations) else _nullity(solver, pairs)
        redundant = max(redundant, found)
    return sum(int(term.free.sum()) for term in equations.terms) - redundant


def pivoted_cholesky(equations: LevelEquations) -> tuple[Array, Array]:
    """The upper Cholesky factor of a largest independent part of the scaled S, and the columns of that part."""
    matrix = equations.scaled_schur(dense=True)
    if not matrix.diagonal().max() > _NULL_PIVOT:  # LAPACK takes its first pivot whatever its size
        return np.zeros((0, 0)), np.zeros(0, np.intp)
    factor, pivots, found, _ = lapack.dpstrf(matrix.T, _NULL_PIVOT, overwrite_a=True)
    return np.triu(factor[:found, :found]), pivots[:found] - 1


def _null_parts(solver: LevelSolver, vectors: Array) -> Array:
    """What is left of each full vector after the solution with the same fitted values: a null vector."""
    equations = solver.equations
    sums = np.array([equations.times(vector) for vector in vectors])
    sizes = np.sqrt([equations.diagonal_square(equations.without_largest(vector)) for vector in vectors])
    return np.asarray(vectors - solver.solve(sums, 0.0, floors=sizes).effects)


def _nullity(solver: LevelSolver, pairs: Sequence[ConnectedSets]) -> int:
    """The dimension that random null vectors span, counted in each connected set since these share none."""
    equations, rng = solver.equations, np.random.default_rng(0)
    count, labels = _sets_of_all_terms(equations, pairs)
    probes = np.empty((0, equations.size))
    for wanted in (6, 16, 64):
        random = np.zeros((wanted - len(probes), equations.width))
        for t in equations.others:
            term = equations.terms[t]
            random[:, equations.spans[t]] = (term.sparse_root @ rng.standard_normal((term.width, len(random)))).T
        null = _null_parts(solver, random)
        weighted = [
            np.concatenate([equations.terms[t].times(v[equations.spans[t]]) for t in equations.others]) for v in null
        ]
        probes = np.vstack([probes, np.array(weighted) @ equations.root])
        grams = np.moveaxis(grouped_grams(labels, count, probes), -1, 0)
        dimensions = (np.linalg.eigvalsh(grams) > _NULL_EIGENVALUE).sum(axis=1)
        if dimensions.max() <= wanted - _SPARE_PROBES or count * (4 * wanted) ** 2 > 2**26:
            break
    return int(dimensions.sum())


def _sets_of_all_terms(equations: LevelEquations, pairs: Sequence[ConnectedSets]) -> tuple[int, Array]:
    """The number of sets that no row links through any term, and the set of each reduced column."""
    largest, size = equations.largest, equations.terms[equations.largest].size
    count, labels, owners = size, np.arange(size), {}
    for pair in pairs:
        if largest in pair.terms:
            side = pair.terms.index(largest)
            member = np.zeros(pair.count, np.intp)
            member[pair.labels[side]] = np.arange(size)
            owners[pair.terms[1 - side]] = member[pair.labels[1 - side]]
            count, merged = _components(pair.labels[side], labels[member], labels, count)
            labels = merged[labels]
    return count, np.concatenate([np.tile(labels[owners[t]], equations.terms[t].height) for t in equations.others])


def null_vectors(solver: LevelSolver) -> Array:
    """Two random changes of the effects, of about unit size, that leave every fitted value as it is.

    A new row's prediction is determined if these leave it as it is too. Two terms without slopes need none, since
    their connected sets tell.
    """
    equations = solver.equations
    if not equations.has_slopes and len(equations.terms) <= 2:
        return np.zeros((0, equations.width))
    spreads = np.concatenate([(np.einsum("jjl->jl", t.blocks) / t.blocks[0, 0]).ravel() for t in equations.terms])
    random = np.random.default_rng(0).standard_normal((2, equations.width))
    return _null_parts(solver, random / np.sqrt(np.where(spreads > 0, spreads, 1)))
