"""Exact dependencies beside near ones, where rounding is easily taken for either."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import betahat as bh


def nested(seed, rows, levels, closeness):
    """`size` and `time` are functions of the factors, and `near` all but equals `size`."""
    rng = np.random.default_rng(seed)
    g, t, effect = rng.integers(levels, size=rows), rng.integers(5, size=rows), rng.normal(size=levels)
    columns = {"size": effect[g], "near": effect[g] + closeness * rng.normal(size=rows), "w": rng.lognormal(size=rows)}
    columns |= {"time": 1.7e9 + 86400 * t + 3600.0 * g, "y": effect[g] + rng.normal(size=rows)}
    return pd.DataFrame({**columns, "g": pd.Categorical(g), "s": pd.Categorical(g // 7), "t": pd.Categorical(t)})


@pytest.mark.parametrize("seed", range(4))
def test_a_residual_that_only_later_columns_span_is_real(seed):
    fit = bh.lm("y ~ near + s + size + g", nested(seed, 600, 40, 1e-5), weights="w")
    assert all(name.startswith("g[") for name in fit.aliased)
    assert fit.table().estimable["near"]
    assert_allclose(fit.design_matrix() @ fit.null_space, 0, atol=1e-8)


@pytest.mark.parametrize(("rows", "levels"), [(600, 30), (8000, 100)])
@pytest.mark.parametrize("closeness", [1e-4, 1e-7])
def test_sums_of_squares_are_those_of_refits(rows, levels, closeness):
    d, terms = nested(1, rows, levels, closeness), ["near", "g", "size", "time", "s:t"]
    fit = bh.lm(f"y ~ {' + '.join(terms)}", d, weights="w")
    table = fit.anova()
    for term in terms:
        without = bh.lm(f"y ~ {' + '.join(other for other in terms if other != term)}", d, weights="w")
        assert table.df[term] == fit.rank - without.rank
        assert np.nan_to_num(table.sum_sq[term]) == pytest.approx(without.rss - fit.rss, rel=1e-6, abs=1e-5)


def test_scores_that_are_all_rounding_give_no_errors():
    assert bh.lm("y ~ s", nested(0, 200, 30, 1)).robust("CR1", "s").se.isna().all()


def test_leverages_of_nearly_collinear_columns_beside_many_factors():
    d = nested(0, 20_000, 30, 1e-6)
    fit = bh.lm("y ~ near + size + s * t + w * t + I(w^2) * s + I(w^0.5) * t + I(w^0.3) * s + I(w^0.1) * s", d)
    assert len(fit.coef) > 48
    basis = np.linalg.qr(fit.design_matrix())[0]
    assert_allclose(fit.influence().leverage, np.square(basis).sum(axis=1), rtol=1e-7)
