"""The solver of the absorbed effects, against least squares on the dummy columns."""

import numpy as np
import pytest

from betahat.linalg import crosstab
from betahat.linalg.absorb import rank as ranks
from betahat.linalg.absorb.equations import LevelEquations
from betahat.linalg.absorb.singletons import partner_sums, without_singletons
from betahat.linalg.absorb.solver import LevelSolver, rounding_of_sums
from betahat.linalg.crosstab import CrossTabs, LevelColumns


def term(codes, *slopes):
    levels, codes = np.unique(codes, return_inverse=True)
    return LevelColumns(codes, len(levels), (None, *slopes))


def dummies(terms):
    return np.hstack([t.matrix().toarray() for t in terms])


def solver_of(terms, weights=None):
    return LevelSolver(LevelEquations(CrossTabs.of(terms, weights)), rounding_of_sums(100))


def test_tables_of_blocks_add_up_to_the_gram_matrix(monkeypatch):
    monkeypatch.setattr(crosstab, "_BACKLOG", 50)
    rng = np.random.default_rng(0)
    terms = [term(rng.integers(0, 90, 600), rng.normal(size=600)), *(term(rng.integers(0, k, 600)) for k in (70, 2))]
    weights = rng.uniform(1, 2, 600)
    runs = [slice(0, 250), *(slice(i, i + 35) for i in range(250, 600, 35))]
    first, *rest = (CrossTabs.of([t.take(run) for t in terms], weights[run]) for run in runs)
    equations, d = LevelEquations(sum(rest, first)), dummies(terms)
    found = np.array([equations.times(unit) for unit in np.eye(equations.width)])
    np.testing.assert_allclose(found, d.T * weights @ d, atol=1e-12)


@pytest.mark.parametrize("probed", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_rank_and_fit_of_sparse_designs_with_slopes(seed, probed, monkeypatch):
    monkeypatch.setattr(ranks, "_EXACT_SIZE", 0 if probed else 1500)
    rng, n = np.random.default_rng(seed), 300
    half, time = rng.integers(0, 3, n), rng.integers(0, 6, n)
    terms = [term(rng.integers(0, 20, n) * 3 + half, time - 2.0), term(time * 3 + half)]
    if seed % 2:
        terms[1] = term(rng.integers(0, 12, n) * 3 + half, time - 2.0)
    d, y, solver = dummies(terms), rng.normal(size=(2, n)), solver_of(terms)
    pairs = ranks.connected_sets(solver.equations)
    assert ranks.rank(solver, pairs) == np.linalg.matrix_rank(d)
    found = solver.solve(y @ d, 1e-10, np.square(y).sum(axis=1))
    np.testing.assert_allclose(found.effects @ d.T, (d @ np.linalg.lstsq(d, y.T)[0]).T, atol=1e-8)
    null = ranks.null_vectors(solver)
    assert np.abs(d @ null.T).max() < 1e-9 < 0.01 < np.abs(null).max()


@pytest.mark.parametrize("shape", ["mixed", "chain"])
def test_each_shape_gets_its_method_and_the_planted_effects(shape):
    rng, workers = np.random.default_rng(1), np.repeat(np.arange(5000), 4)
    firms = (
        rng.integers(0, 2000, 20_000) if shape == "mixed" else rng.permutation(5001)[workers + np.arange(20_000) % 2]
    )
    terms = [term(workers), term(firms), term(rng.integers(0, 5, 20_000))]
    y, solver = sum(t.times(rng.normal(size=t.width)) for t in terms), solver_of(terms)
    effects = solver.solve(np.hstack([t.cross([y]) for t in terms]), 1e-11).effects[0]
    fitted = sum(t.times(effects[span]) for t, span in zip(terms, solver.equations.spans, strict=True))
    np.testing.assert_allclose(fitted, y, atol=1e-8)
    assert solver.is_direct == (shape == "chain")


def test_a_tree_of_levels_with_very_uneven_weights():
    rng, later = np.random.default_rng(2), np.arange(1, 20_000)
    ends = np.column_stack([later, (rng.random(len(later)) * later).astype(int)]).ravel()
    terms = [term(np.tile(later.repeat(2), 2)), term(np.tile(ends, 2))]
    weights = np.tile(10 ** rng.uniform(-3, 3, len(ends)), 2)
    # Each row has a twin, and the effects can fit every pair's mean.
    y, solver = rng.normal(size=(2, len(ends))), solver_of(terms, weights)
    effects = solver.solve(np.hstack([t.cross([y.ravel()], weights) for t in terms]), 1e-10).effects[0]
    fitted = sum(t.times(effects[span]) for t, span in zip(terms, solver.equations.spans, strict=True))
    np.testing.assert_allclose(fitted, np.tile(y.mean(axis=0), 2), atol=1e-6)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_singletons_are_those_of_repeated_counting(count):
    rng = np.random.default_rng(count)
    terms = [term(rng.integers(0, 110, 300)) for _ in range(count)]
    kept = np.ones(300, bool)
    for _ in range(300):
        for t in terms:
            kept &= np.bincount(t.codes, kept)[t.codes] > 1
    counts = without_singletons([t.sums(None) for t in terms], partner_sums(terms, None))
    assert 0 < kept.sum() < 300
    for t, found in zip(terms, counts, strict=True):
        np.testing.assert_array_equal(found, np.bincount(t.codes, kept))
