from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import betahat as bh

PENGUINS = "bill_length_mm ~ (species + sex + flipper_length_mm + body_mass_g)^2 + island + bill_depth_mm"
POOLS = [
    ["x", "z", "u", "v", "a", "b"],
    ["a", "b", "x", "z", "a:b", "a:x", "x:z"],
    ["x", "z", "total", "u", "a", "copy"],
    ["a", "nested", "b", "x", "a:b", "constant"],
    ["x", "I(x^2)", "poly(z, 2)", "a", "a:x", "time"],
    ["a", "b", "x", "a:b", "a:x", "b:x", "a:b:x"],
    ["a", "z", "a:x", "b:u", "a:b"],
]


def problem(rng, n):
    d = pd.DataFrame(rng.normal(size=(n, 4)) + 2, columns=list("xzuv"))
    d["a"], d["b"] = rng.choice(list("pqr"), n), rng.choice(list("st"), n)
    d.loc[(d.a == "r") & (rng.random() < 0.4), "b"] = "s"
    d["total"], d["copy"], d["constant"] = d.x + d.z, d.a, 7.0
    d["nested"], d["time"] = d.a + rng.choice(list("12"), n), 1.7e9 + 100 * d.u
    d["w"], d["f"] = rng.uniform(0.2, 3, n), rng.integers(1, 4, n)
    d["y"] = 5 + d[list("xzuv")] @ rng.normal(0, 0.4, 4) + (d.a == "q") * (d.x - 2) + rng.normal(size=n)
    return d.assign(v=d.v * 1e12, z=d.z.mask(d.index == 3))


def respects_margins(subset, pool):
    return all(m in subset for term in subset for m in pool if set(m.split(":")) < set(term.split(":")))


def score(fit, criterion, full):
    if criterion == "cp":
        return fit.rss / full.sigma2 + 2 * fit.rank - fit.nobs
    return fit.sigma2 if criterion == "adj_r2" else fit.criteria()[criterion]


@pytest.mark.parametrize("seed", range(42))
def test_exhaustive_search_equals_brute_force(seed):
    rng = np.random.default_rng(seed)
    pool, d = POOLS[seed % len(POOLS)], problem(rng, int(rng.integers(30, 70)))
    criterion = str(rng.choice(["aic", "aicc", "bic", "adj_r2", "cp"]))
    keep = [pool[rng.integers(len(pool))]] if rng.random() < 0.4 else []
    options = [{}, {"weights": "w"}, {"freq": "f"}][rng.integers(3)]
    start = str(rng.choice(["y ~ 1", "y ~ 0", "y ~ 1 + offset(u)"], p=[0.6, 0.25, 0.15]))
    found = bh.select(" + ".join([start, *pool]), d, criterion=criterion, keep=keep, **options)

    rows = d.dropna() if any("z" in term for term in pool) else d
    subsets = [s for k in range(len(pool) + 1) for s in combinations(pool, k) if respects_margins(s, pool)]
    fits = {s: bh.lm(" + ".join([start, *s]), rows, **options) for s in subsets if set(keep) <= set(s)}
    scores = {s: score(fit, criterion, fits[tuple(pool)]) for s, fit in fits.items()}
    assert found.best.nobs == fits[tuple(pool)].nobs
    assert_allclose(score(found.best, criterion, fits[tuple(pool)]), min(scores.values()), rtol=1e-9)
    table = found.table()
    assert list(table.index) == sorted({len(s) for s in fits})
    for size, row in table.iterrows():
        best = fits[min((s for s in fits if len(s) == size), key=scores.get)]
        assert_allclose(row[["rss", "rank", "aic", "bic"]].astype(float), [best.rss, best.rank, best.aic, best.bic])


@pytest.mark.parametrize("seed", range(4))
def test_best_subsets_of_correlated_columns_with_no_signal(seed):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(25, 12)) @ rng.normal(size=(12, 12)), rng.normal(size=25)
    centred = np.column_stack([x, y]) - np.append(x.mean(axis=0), y.mean())
    least = [
        min(np.linalg.qr(centred[:, [*s, -1]], mode="r")[-1, -1] ** 2 for s in combinations(range(12), k))
        for k in range(13)
    ]
    assert_allclose(bh.select(y, x).table().rss, least, rtol=1e-9)


def test_search_gives_the_same_when_memory_is_short(rng, monkeypatch):
    x, y = rng.normal(size=(60, 20)) + rng.normal(size=(60, 1)), rng.normal(size=60)
    roomy = bh.select(y, x).table()
    monkeypatch.setattr("betahat.selection.column_search._QUEUE_VALUES", 500)
    monkeypatch.setattr("betahat.selection.column_search._BATCH_VALUES", 200)
    pd.testing.assert_frame_equal(bh.select(y, x).table(), roomy)


def test_more_candidates_than_rows(rng):
    x = rng.normal(size=(8, 9))
    y = 3 * x[:, 4] + 0.01 * rng.normal(size=8)
    assert bh.select(y, x).table().terms[1] == "x5"
    assert "x5" in bh.select(y, x, method="forward", criterion="aicc").best.terms
    with pytest.raises(bh.BetahatError, match="forward"):
        bh.select(y, x, method="stepwise")


# R: s <- step(lm(f or y ~ 1, d), f, direction, k = 2 or log(333)); s$anova$Step; deviance(s)
DROPPED = "- species:body_mass_g, - species:flipper_length_mm, - island, "
ADDED = "+ species, + sex, + flipper_length_mm, + body_mass_g"


@pytest.mark.parametrize(
    ("method", "criterion", "steps", "rss"),
    [
        ("stepwise", "aic", DROPPED + "- sex:body_mass_g, - sex:flipper_length_mm", 1535.17475293),
        ("backward", "bic", DROPPED + "- species:sex, - sex:flipper_length_mm, - bill_depth_mm", 1571.73573622),
        ("forward", "aic", ADDED + ", + flipper_length_mm:body_mass_g, + species:sex, + bill_depth_mm", 1535.17475293),
        ("forward", "bic", ADDED, 1622.98204916),
    ],
)
def test_paths_equal_r(penguins, method, criterion, steps, rss):
    found = bh.select(PENGUINS, penguins, method=method, criterion=criterion)
    assert ", ".join(found.table().action[1:]) == steps
    assert_allclose([found.best.rss, found.table().rss.iloc[-1]], rss, rtol=1e-10)


@pytest.mark.parametrize("seed", range(5))
def test_stepwise_ends_where_no_single_move_helps(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(40, 10)) @ rng.normal(size=(10, 10))
    d = pd.DataFrame(x, columns=list("abcdefghij")).assign(y=x[:, 0] / 4 + rng.normal(size=40))
    best = bh.select("y ~ .", d, method="stepwise", criterion="aic").best
    moves = [bh.lm(" + ".join(["y ~ 1", *(set(best.terms) ^ {term})]), d).aic for term in "abcdefghij"]
    assert best.aic < min(moves)


def test_backward_by_p_value_drops_the_least_significant_term(penguins):
    found = bh.select(PENGUINS, penguins, method="backward", criterion="p_value", alpha=0.01)
    tests = bh.lm(PENGUINS, penguins).anova().p_value
    droppable = tests[[term for term in tests.index if ":" in term or term in ("island", "bill_depth_mm")]]
    assert found.table().action[1] == f"- {droppable.idxmax()}"
    assert_allclose(found.table().p_value[1], droppable.max())
    assert (found.table().p_value[1:] > 0.01).all()


@pytest.mark.parametrize("method", ["exhaustive", "stepwise", "forward", "backward"])
def test_a_kept_interaction_stays_with_its_margins(penguins, method):
    best = bh.select(PENGUINS, penguins, method=method, keep="body_mass_g:species").best
    assert {"species", "body_mass_g", "species:body_mass_g"} <= set(best.terms)


def test_chosen_fit_keeps_the_rows_warns_and_predicts_from_its_own_columns(rng):
    d = problem(rng, 80).assign(y=lambda d: d.x + 0.1 * np.cos(np.arange(80)))
    found = bh.select("y ~ x + z + a", d)
    assert (found.best.terms, found.best.nobs, len(found.best.residuals)) == (["x"], 79, 79)
    assert "conditional on that search" in " ".join(str(found.best).split())
    assert "Chosen: y ~ x" in str(found)
    assert_allclose(found.best.predict({"x": [2.0]}), found.best.coef @ [1, 2])


def test_a_fit_chosen_from_a_matrix_predicts_from_the_whole_matrix(rng):
    x = rng.normal(size=(200, 5))
    best = bh.select(3 * x[:, 1] - 2 * x[:, 3] + rng.normal(size=200), x, criterion="bic").best
    assert list(best.coef.index) == ["Intercept", "x2", "x4"]
    np.testing.assert_allclose(best.predict(x), best.fitted)
    np.testing.assert_allclose(best.predict(x[:, [1, 3]]), best.fitted)
    with pytest.raises(bh.DataError, match="x2, x4"):
        best.predict(x[:, :4])
    weighted = bh.select(3 * x[:, 1] + rng.normal(size=200), x, weights=1 + x[:, 0] ** 2, criterion="bic").best
    np.testing.assert_allclose(weighted.predict(x), weighted.fitted)
    with pytest.raises(bh.DataError, match="as a table"):
        bh.lm("y ~ x1", dict(zip(["x2", "x1", "y"], x.T, strict=False))).predict(x[:, :2])


def test_a_file_gives_what_its_frame_does(penguins, penguins_path):
    from_file, from_frame = bh.select(PENGUINS, penguins_path).best, bh.select(PENGUINS, penguins).best
    assert_allclose(from_file.residuals, from_frame.residuals, atol=1e-10)


def test_a_perfect_fit_is_chosen_without_extra_terms(rng):
    d = problem(rng, 30).assign(y=lambda d: 1 + 2 * d.x - d.u)
    for method in ("exhaustive", "stepwise", "forward"):
        assert bh.select("y ~ x + u + v + a", d, method=method).best.terms == ["x", "u"]


def test_many_rows_and_levels(rng):
    d = pd.DataFrame({"g": rng.integers(40, size=45_000), "x": rng.normal(size=45_000), "z": rng.normal(size=45_000)})
    d["y"] = d.g % 3 + d.x + rng.normal(size=len(d))
    found = bh.select("y ~ C(g) * x + z", d)
    assert found.best.terms == ["C(g)", "x"]
    assert_allclose(found.table().rss, [bh.lm(f"y ~ {terms}", d).rss for terms in found.table().terms])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": "isand"}, "Did you mean 'island'"),
        ({"keep": [3]}, "names of terms"),
        ({"criterion": "p_value"}, "stepwise"),
        ({"method": "lasso"}, "exhaustive"),
    ],
)
def test_bad_options(penguins, options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.select(PENGUINS, penguins, **options)


def test_hopeless_search_is_refused_with_the_alternative(rng):
    with pytest.raises(bh.BetahatError, match=r"hopeless.*stepwise"):
        bh.select(rng.normal(size=200), rng.normal(size=(200, 80)))


@pytest.mark.parametrize("gap", [1e-6, 1e-10, 1e-12, 1e-17])
@pytest.mark.parametrize("method", ["exhaustive", "backward", "forward"])
def test_every_model_has_the_rank_that_lm_gives_it(rng, method, gap):
    x, u, e, v = rng.normal(size=(4, 60))
    start = np.round(1.7e9 + 1e4 * v, 1)
    d = {"x": x, "z": x + gap * u, "t": 2 * x, "start": start, "end": start + e**2, "lasts": e**2}
    d |= {"y": x + 3 * u + e**2 + 0.1 * e}
    table = bh.select("y ~ x + z + t + start + end + lasts", d, method=method, keep="x").table()
    fits = [bh.lm(f"y ~ {terms}", d) for terms in table.terms]
    assert list(table["rank"]) == [fit.rank for fit in fits]
    assert_allclose(table.rss, [fit.rss for fit in fits], rtol=1e-6 + 1e-14 / gap * (gap > 1e-15))


def test_a_reference_level_that_only_the_full_model_makes_redundant(rng):
    d = pd.DataFrame({"unit": np.arange(60) // 5, "period": np.arange(60) % 5, "y": rng.normal(size=60)})
    d = d.assign(treat=1.0 * (d.unit < 6), y=d.y + 3 * (d.unit < 6))
    table = bh.select("y ~ C(unit) + C(period, ref=2):treat", d).table()
    assert_allclose(table.rss, [bh.lm(f"y ~ {terms}", d).rss for terms in table.terms])
