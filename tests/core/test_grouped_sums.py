"""The routes that only long blocks of rows take, against plain dense formulas."""

import numpy as np
import pandas as pd
import pytest

import betahat as bh
from betahat.linalg.absorb.equations import LevelEquations
from betahat.linalg.absorb.rank import connected_sets
from betahat.linalg.crosstab import CrossTabs, LevelColumns
from betahat.linalg.grouping import grouped_sums


@pytest.mark.parametrize("height", [1, 3])
@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.int64])
def test_sums_within_codes(dtype, height):
    rng = np.random.default_rng(0)
    codes, rows = rng.integers(90, size=40_000).astype(dtype), rng.normal(size=(40_000, height)).T
    for weights in (None, rng.random(40_000)):
        expected = [np.bincount(codes, row if weights is None else row * weights, 100) for row in rows]
        np.testing.assert_allclose(grouped_sums(codes, 100, rows, weights), expected, atol=1e-11)


@pytest.mark.parametrize("terms", ["a + b + x", "a * x + b * z + c", "a * c + b + x:c"])
def test_tables_taken_as_margins_of_the_cross(terms):
    rng, n = np.random.default_rng(1), 30_000
    factors = {name: pd.Categorical(rng.integers(size, size=n)) for name, size in {"a": 14, "b": 25, "c": 3}.items()}
    data = pd.DataFrame({name: rng.normal(size=n) for name in "xyz"} | factors | {"w": rng.random(n) + 0.5})
    fit, w = bh.lm(f"y ~ {terms}", data, weights="w"), data.w.to_numpy()
    x = np.asarray(fit.design_matrix())
    np.testing.assert_allclose(fit.coef, np.linalg.solve(x.T * w @ x, x.T * w @ data.y.to_numpy()), atol=1e-10)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (1, 2, 0)])
def test_equations_of_a_sorted_panel(order):
    rng = np.random.default_rng(2)
    exporter, importer, year = np.indices((20, 20, 5)).reshape(3, -1)
    codes = [exporter * 20 + importer, exporter * 5 + year, importer * 5 + year]
    terms, weights = [LevelColumns(codes[t], int(codes[t].max()) + 1) for t in order], rng.random(2000) + 0.5
    equations = LevelEquations(CrossTabs.of(terms, weights))
    dense = [term.matrix().toarray() * np.sqrt(weights)[:, None] for term in terms]
    largest, others = dense.pop(equations.largest), np.hstack(dense)
    left, vector = others - largest @ np.linalg.lstsq(largest, others)[0], rng.normal(size=200)
    np.testing.assert_allclose(equations.schur_times(vector), left.T @ left @ vector, atol=1e-10)
    assert sorted(pair.count for pair in connected_sets(equations)) == [5, 20, 20]
