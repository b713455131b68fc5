import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import betahat as bh

THREE = "cbind(bill_length_mm, bill_depth_mm, log(body_mass_g))"


# R: summary(manova(cbind(...) ~ sex + interaction(species, island), d[seq(1, 344, 7), ]), test = k)$stats[2, 2:6]
@pytest.mark.parametrize(
    ("statistic", "expected"),
    [
        ("pillai", [1.7747892563, 15.934141876, 12, 132, 2.1347729962e-20]),
        ("wilks", [0.013573243296, 37.871267408, 12, 111.41305769, 9.5594544655e-34]),
        ("hotelling", [17.792369128, 60.296362044, 12, 122, 2.1429879315e-45]),
        ("roy", [14.157957176, 155.73752893, 4, 44, 2.2873074114e-25]),
    ],
)
def test_equals_r(penguins, statistic, expected):
    rows = penguins.assign(cell=penguins.species + penguins.island)[::7]
    assert_allclose(bh.lm(f"{THREE} ~ sex + cell", rows).manova(statistic).loc["cell"], expected, rtol=1e-8)


def sample(rng, n=70):
    d = pd.DataFrame(rng.normal(size=(n, 4)), columns=list("xuvt"))
    d = d.assign(a=rng.choice(list("pqr"), n), b=rng.choice(list("st"), n), w=rng.uniform(0.5, 2, n))
    return d.assign(u=d.u + d.x, v=d.v + (d.a == "q"), b=d.b.mask(d.a == "r", "s"))


@pytest.mark.parametrize("type", [1, 2, 3])
@pytest.mark.parametrize("terms", ["a * b + x", "x + a + I(2 * x)", "C(many) + x"])
def test_hotellings_trace_follows_from_the_anova_of_sums(rng, type, terms):
    d = sample(rng, 200).assign(many=np.arange(200) % 40)
    uu, vv, both = (bh.lm(f"{y} ~ {terms}", d, weights="w").anova(type) for y in ("u", "v", "I(u + v)"))
    uv = (both.sum_sq - uu.sum_sq - vv.sum_sq) / 2
    *hypotheses, residual = np.array([[uu.sum_sq, uv], [uv, vv.sum_sq]]).T
    found = bh.lm(f"cbind(u, v) ~ {terms}", d, weights="w").manova("hotelling", type)
    assert_allclose(found.value, [np.trace(np.linalg.inv(residual) @ each) for each in hypotheses])
    assert_allclose(found.df, 2 * uu.df[:-1])


@pytest.mark.parametrize("gap", [1, 1e-8])
def test_any_invertible_change_of_the_responses_changes_nothing(rng, gap):
    d = sample(rng)
    mixed = d.assign(u=1e6 * (d.u + 1e3 * d.x), v=1e-9 * (d.u + gap * d.v + 5))
    first, second = (bh.lm("cbind(u, v, t) ~ x + a + b", rows).manova() for rows in (d, mixed))
    assert_allclose(first[1:], second[1:], rtol=1e-5)


def test_a_matrix_of_responses_and_frequencies(rng):
    d, f = sample(rng), rng.integers(1, 4, 70)
    d.loc[3, "u"] = np.nan
    expected = bh.lm("cbind(u, v) ~ x + t", d.loc[d.index.repeat(f)].dropna()).manova()
    assert_allclose(bh.lm(d[["u", "v"]], d[["x", "t"]], freq=f).manova(), expected)


@pytest.mark.parametrize("gap", [False, True])
def test_several_responses_stream_in_one_pass(rng, monkeypatch, gap):
    import dask.dataframe as dd

    d = sample(rng, 300)
    d.loc[5, "u" if gap else "x"] = np.nan
    held, frame = bh.lm("cbind(u, v) ~ a + x", d), dd.from_pandas(d, 3)
    with monkeypatch.context() as patched:
        patched.setattr(type(bh.lm("u ~ x", frame).design.source), "load", None)
        streamed = bh.lm("cbind(u, v) ~ a + x", frame)
        assert_allclose(streamed.manova(), held.manova())
        if not gap:
            streamed.table()
    assert_allclose(streamed.table().astype(float), held.table().astype(float))
    assert_allclose(streamed["v"].residuals, held["v"].residuals)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("cbind(u, t, v, I(u - 2 * v + x)) ~ x", {}, r"singular: u, v,? (and )?I\(u - 2 \* v \+ x\) depend"),
        ("cbind(u, I(3 * x + 1)) ~ x", {}, r"I\(3 \* x \+ 1\) is fitted perfectly"),
        ("cbind(u, I(0 * v + 7)) ~ x", {}, "is fitted perfectly"),
        ("cbind(u, v) ~ C(round(w, 9))", {}, "only 0 residual"),
        ("cbind(u, v) ~ x", {"by": "a"}, "without by="),
        ("u ~ x", {"by": "a"}, "several responses"),
    ],
)
def test_refusals(rng, formula, options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.lm(formula, sample(rng), **options).manova()
