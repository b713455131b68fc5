import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import mixed_frame

import betahat as bh

STATS = ["nobs", "rank", "df_resid", "sigma", "r2", "adj_r2", "aic", "bic"]


def assert_equal_to_single_fits(fits, single, step=1):
    table, stats = fits.table(), fits.stats()
    for key in list(fits)[::step]:
        expected = single(key)
        rows = table.loc[key].reindex(expected.coef.index)
        assert_allclose(rows.astype(float), expected.table().astype(float), rtol=1e-8, atol=1e-11, err_msg=str(key))
        assert_allclose(
            stats.loc[key, STATS].astype(float), [getattr(expected, name) for name in STATS], rtol=1e-8, atol=1e-11
        )
        assert_allclose(fits[key].coef[expected.coef.index], expected.coef, rtol=1e-9, atol=1e-11)


SHAPES = {
    "plain": lambda d, rng: d,
    "distant groups": lambda d, rng: d.assign(x=d.x + 1e3 * d.g, y=d.y + 1e2 * d.g),
    "timestamps": lambda d, rng: d.assign(x=1.7e9 + 86400 * d.g + (100 * d.x).round()),
    "close fits": lambda d, rng: d.assign(y=d.x - d.z + 1e-3 * d.u),
    "constant within": lambda d, rng: d.assign(z=d.z.where(d.g % 2 == 0, 0.1 * d.g)),
    "dependent within": lambda d, rng: d.assign(z=d.z.where(d.g % 2 == 0, 0.3 * d.x + 1)),
    "constant response": lambda d, rng: d.assign(y=d.y.where(d.g % 2 == 0, 0.1 * d.g)),
    "gaps": lambda d, rng: d.assign(x=d.x.where(rng.random(len(d)) < 0.8)),
    "tiny groups": lambda d, rng: d.assign(g=rng.integers(2000, size=len(d))),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("right", "options"),
    [("x + z", {}), ("x + z + offset(u)", {"weights": "w", "freq": "f"}), ("0 + x + z", {}), ("x * z", {})],
)
def test_groups_equal_single_fits(rng, shape, right, options):
    frame = SHAPES[shape](mixed_frame(rng, 4500).assign(g=np.arange(4500) % 300, f=rng.integers(1, 3, 4500)), rng)
    fits = bh.lm(f"y ~ {right}", frame, by="g", **options)
    assert list(fits) == sorted(set(frame.g))
    assert_equal_to_single_fits(
        fits, lambda key: bh.lm(f"y ~ {right}", frame[frame.g == key], **options), len(fits) // 12 | 1
    )


def test_groups_share_their_columns(rng):
    frame = mixed_frame(rng, 12_000).assign(g=np.arange(12_000) % 400)
    frame = frame[frame.a != np.array(["a000", "a001", "none"])[frame.g % 3]]
    fits = bh.lm("y ~ x + a", frame, by="g")
    assert_equal_to_single_fits(fits, fits.__getitem__, 37)
    assert_array_equal(fits.table().loc[0].estimable, [False, True, False, False])
    assert_array_equal(fits.table().loc[1].estimable, [True, True, False, True])


def test_a_bad_group_gets_nan_and_a_reason(rng):
    frame = mixed_frame(rng, 200).assign(g=np.repeat(list("ABCDEFGHIJ"), 20))
    frame.loc[frame.g == "B", "x"], frame.loc[45, "x"], frame.loc[65, "w"], frame.loc[199, "g"] = (
        np.nan,
        np.inf,
        -1,
        None,
    )
    fits = bh.lm("y ~ x", frame, by="g", weights="w")
    reasons = fits.stats().reason
    assert_array_equal(fits.coef.x.isna(), fits.stats().index.isin(list("BCD")))
    assert "no usable rows" in reasons["B"]
    assert "infinite in row 45" in reasons["C"]
    assert "negative in row 65" in reasons["D"]
    assert fits["J"].nobs == 19
    assert "B: There are no usable rows" in str(fits)
    assert_allclose(fits.robust("HC1").se.loc["A"], fits["A"].robust("HC1").se)
    with pytest.raises(KeyError, match="no fit"):
        fits["K"]


def test_several_grouping_columns_dot_and_restrictions(rng):
    frame = mixed_frame(rng, 400)[["y", "x", "z", "a", "c"]]
    fits = bh.lm("y ~ .", frame, by=["a", "c"], restrict="x + z = 0.5")
    assert fits.table().index.names == ["a", "c", "term"]
    assert_equal_to_single_fits(
        fits, lambda key: bh.lm("y ~ x + z", frame[(frame.a == key[0]) & (frame.c == key[1])], restrict="x + z = 0.5")
    )


@pytest.mark.parametrize("count", [2, 30, 400])
@pytest.mark.parametrize("options", [{}, {"weights": np.arange(60) % 4}, {"intercept": False}])
def test_responses_equal_single_fits(rng, count, options):
    x = rng.normal(3, 1, (60, 3))
    x = np.column_stack([x, x[:, 0] + x[:, 1]])
    y = 1e4 + x @ rng.normal(size=(4, count)) + rng.normal(size=(60, count)) * np.geomspace(1, 1e-3, count)
    y[rng.random(y.shape) < 0.02 * (np.arange(count) % 2)], x[7, 0] = np.nan, np.nan
    fits = bh.lm(y, x, **options)
    assert_equal_to_single_fits(fits, lambda key: bh.lm(y[:, int(key[1:]) - 1], x, **options), count // 10 | 1)


def test_responses_in_a_formula_with_and_without_groups(rng):
    frame = mixed_frame(rng, 300)
    frame.loc[5, "y"] = np.nan
    fits = bh.lm("cbind(y, log(w), sqrt(z)) ~ x + a", frame)
    assert_allclose(fits["log(w)"].coef, bh.lm("log(w) ~ x + a", frame).coef)
    assert fits.stats().nobs.tolist() == [299, 300, 0]
    assert "sqrt(z)" in fits.stats().reason.iloc[2]
    both = bh.lm("cbind(y, w) ~ x", frame, by="b")
    assert_equal_to_single_fits(both, lambda key: bh.lm(f"{key[0]} ~ x", frame[frame.b == key[1]]))


def test_a_collection_notices_changed_rows(rng):
    x, y = rng.normal(size=(40, 2)), rng.normal(size=(40, 9))
    fits = bh.lm(y, pd.DataFrame(x))
    y[0] += 1
    with pytest.raises(bh.DataError, match="changed in place"):
        fits["y3"]
