"""A large factor is absorbed: the answers are those of dense algebra, and of the within transformation."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import betahat as bh

pytestmark = pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")


def panel(levels, rows, seed=3):
    """Unbalanced, with a reference level of two rows and a level of one."""
    rng = np.random.default_rng(seed)
    firm = np.concatenate([[0, 0, 1], np.arange(2, levels).repeat(3), rng.integers(2, levels, rows + 3 - 3 * levels)])
    effect, year = rng.normal(size=levels), rng.integers(6, size=rows)
    x, z = 50 + effect[firm] + rng.normal(size=rows), rng.normal(size=rows)
    y = 0.5 * x - z + effect[firm] + year / 5 + rng.normal(size=rows) * (1 + np.abs(z))
    columns = {"y": y, "x": x, "z": z, "w": rng.uniform(1, 3, rows), "size": effect[firm], "state": firm // 9}
    columns |= {"count": rng.poisson(np.exp(z / 3 + effect[firm])), "close": x + 1e-5 * rng.normal(size=rows)}
    frame = pd.DataFrame({**columns, "firm": pd.Categorical(firm), "year": pd.Categorical(year)})
    return frame.sample(frac=1, random_state=1)


def both_ways(absorbing, results):
    absorbing(10**6)
    dense = results()
    absorbing(50)
    for mine, theirs in zip(results(), dense, strict=True):
        theirs = np.asarray(theirs, float)
        scale = np.median(np.abs(theirs[np.isfinite(theirs)])) if np.isfinite(theirs).any() else 0
        assert_allclose(np.asarray(mine, float), theirs, rtol=1e-7, atol=1e-8 * scale)


FORMULAS = [
    "y ~ x + z + firm + year",
    "y ~ 0 + firm + x",
    "y ~ firm + x * year",
    "y ~ x + close + firm",
    "y ~ x + size + firm",
    "y ~ firm + size + z",
    "y ~ C(state) + firm + z",
    "y ~ z + firm + C(state)",
    "y ~ z + C(firm, coding='full')",
    "y ~ z + C(state):year",
]


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("formula", FORMULAS)
def test_least_squares_equals_dense_algebra(absorbing, formula, weights):
    d = panel(170, 900)
    new = d.head(80).assign(size=lambda rows: rows["size"] + np.arange(80) % 2)

    def results():
        fit = bh.lm(formula, d, weights=weights)
        robust = [fit.robust(kind) for kind in ("HC1", "HC3")]
        robust += [fit.robust(cluster=by) for by in ("state", "year", ["firm", "year"])]
        return [
            fit.table()[["estimate", "se", "df", "estimable"]],
            [fit.r2, fit.sigma, fit.aic, fit.f_test.statistic],
            fit.null_space,
            fit.predict(new, "prediction"),
            fit.influence().leverage,
            *(fit.anova(kind)[["df", "sum_sq", "statistic"]] for kind in (1, 2, 3)),
            *(each.se for each in robust),
            *(each.predict(d.head(60), "confidence") for each in robust[:2]),
        ]

    both_ways(absorbing, results)


def test_what_needs_a_dense_matrix_gets_one(absorbing):
    d = panel(170, 900)

    def results():
        fit, small = bh.lm(FORMULAS[0], d), bh.lm("y ~ x + firm", d)
        return [
            fit.vcov,
            fit.vif(),
            fit.condition_indices().condition_index,
            fit.means("year").pairs().se,
            fit.robust("CR2", "state").se[:3],
            fit.robust("HAC").se,
            fit.robust(cluster="state").test("x = 0.5, z = -1").statistic,
            fit.bootstrap(20, "wild", seed=1).se,
            bh.compare(small, fit).statistic,
            bh.lm(FORMULAS[0], d, restrict="x + z = 0").se,
            bh.ridge(FORMULAS[0], d, penalty=2).coef,
            bh.select(FORMULAS[0], d).table().rss,
            bh.gls(FORMULAS[0], d, cov=bh.GroupVariances("year")).se,
            bh.rq(FORMULAS[0], d, tau=0.31).objective,
            bh.rlm(FORMULAS[0], d).table()[["estimate", "se"]],
            pickle.loads(pickle.dumps(fit)).se,
        ]

    both_ways(absorbing, results)


@pytest.mark.parametrize("formula", ["count ~ z + firm + year", "count ~ z + size + firm"])
def test_a_glm_with_separated_levels_equals_dense_algebra(absorbing, formula):
    d = panel(170, 900)

    def results():
        fit = bh.glm(formula, d, family="poisson")
        assert fit.separated
        return [fit.coef, fit.se, [fit.deviance, fit.df_resid], fit.fitted, fit.robust(cluster="state").se]

    both_ways(absorbing, results)


@pytest.mark.parametrize("reference", [[0, 1, 1], [0, 0, 0]])
def test_thousands_of_levels_whose_response_never_varies(rng, tmp_path, reference):
    firm, x = np.arange(60_000) // 3, rng.normal(size=60_000)
    d = pd.DataFrame({"firm": firm, "x": x, "y": [*reference, *(rng.logistic(size=60_000) < x)[3:]]}).astype({"y": int})
    share = d.groupby("firm").y.mean()
    varies = d.firm.map(share) % 1 > 0
    fit, rest = (bh.glm("y ~ x + C(firm)", rows, family="binomial") for rows in (d, d[varies]))
    assert_allclose([fit.coef["x"], fit.se["x"], fit.deviance], [rest.coef["x"], rest.se["x"], rest.deviance])
    assert fit.robust(cluster="firm").table().estimable["x"]
    limits = np.select([share == 1, share == 0], [np.inf, -np.inf], 0)[1:]
    wanted = limits if any(reference) else np.where(limits < 0, np.nan, np.inf)
    assert_allclose(fit.coef.iloc[2:].mask(np.isfinite, 0), wanted)
    assert (fit.predict(d).notna() == varies).all()
    assert f"{(~varies).sum():,} of 60,000 rows are fitted perfectly" in str(fit)
    fit.save(tmp_path / "fit.json")
    assert_allclose(bh.load(tmp_path / "fit.json").predict(d), fit.predict(d))


@pytest.mark.parametrize("formula", ["y ~ x + copy + firm + town", "y ~ 0 + town + x + copy + firm"])
def test_two_large_factors_equal_the_normal_equations(rng, formula):
    rows = 20_000
    firm, town, x = rng.permutation(rows) % 2200, rng.integers(450, size=rows), rng.normal(size=rows)
    y = x + np.sin(firm) + np.cos(town) + rng.normal(size=rows)
    data = pd.DataFrame({"y": y, "x": x, "copy": 2 * x, "firm": pd.Categorical(firm), "town": pd.Categorical(town)})
    fit = bh.lm(formula, data)
    firms, towns = (sparse.csc_array((np.ones(rows), (np.arange(rows), codes))) for codes in (firm, town))
    design = sparse.hstack([firms[:, 1:], towns, x[:, None]])
    inverse = np.linalg.inv((design.T @ design).toarray())
    coef = inverse @ (design.T @ y)
    se = np.sqrt(inverse.diagonal() * np.sum((y - design @ coef) ** 2) / (rows - len(coef)))
    names = [f"firm[T.{level}]" for level in range(1, 2200)]
    assert_allclose(fit.coef[names], coef[:2199], atol=1e-9)
    assert_allclose(fit.se[names], se[:2199], rtol=1e-9)


def test_thousands_of_empty_cells(rng):
    a, b = rng.integers(150, size=(2, 60_000))
    d = pd.DataFrame({"a": a, "b": b, "y": rng.normal(size=60_000)})[(a + b) % 3 > 0]
    fit, cells = bh.lm("y ~ 0 + C(a):C(b)", d), d.groupby(["b", "a"]).y.mean()
    assert len(fit.aliased) == 150**2 - len(cells)
    assert_allclose(fit.coef.dropna(), cells, atol=1e-12)
    assert fit.predict({"a": [1, 1], "b": [1, 2]}).isna().tolist() == [(1, 1) not in cells, True]
    assert "no rows with a=0, b=0" in str(fit)


@pytest.mark.parametrize("source", ["frame", "csv"])
def test_more_levels_than_a_dense_matrix_holds(source, tmp_path, monkeypatch):
    d = panel(20_000, 90_000)
    data = d
    if source == "csv":
        monkeypatch.setattr("betahat.data.files.source.SMALL_BYTES", 0)
        monkeypatch.setattr("betahat.data.files.delimited._BLOCK_BYTES", 2**20)
        d[["y", "x", "z", "firm", "state"]].to_csv(data := tmp_path / "panel.csv", index=False)
    fit = bh.lm("y ~ x + z + C(firm)", data)

    groups = d.groupby("firm")[["y", "x", "z"]]
    within, means = (d[["y", "x", "z"]] - groups.transform("mean")).to_numpy(), groups.mean().to_numpy()
    x, y, df = within[:, 1:], within[:, 0], len(d) - 20_002
    bread = np.linalg.inv(x.T @ x)
    slopes = bread @ x.T @ y
    residuals = y - x @ slopes
    variance, gaps, counts = residuals @ residuals / df, means[1:] - means[0], groups.size().to_numpy()
    assert_allclose(fit.coef.iloc[1:], [*slopes, *(gaps[:, 0] - gaps[:, 1:] @ slopes)], rtol=1e-9, atol=1e-11)
    spreads = 1 / counts[1:] + 1 / counts[0] + np.einsum("ij,jk,ik->i", gaps[:, 1:], bread, gaps[:, 1:])
    assert_allclose(fit.se.iloc[1:] ** 2, variance * np.append(bread.diagonal(), spreads), rtol=1e-10)

    scores = pd.DataFrame(x * residuals[:, None]).groupby(d.state.to_numpy()).sum().to_numpy()
    factor = len(scores) / (len(scores) - 1) * (len(d) - 1) / (len(d) - 3)
    clustered = fit.robust(cluster="state")
    assert_allclose(clustered.se[["x", "z"]] ** 2, factor * (bread @ scores.T @ scores @ bread).diagonal(), rtol=1e-9)
    assert fit.anova().sum_sq["C(firm)"] == pytest.approx(bh.lm("y ~ x + z", d).rss - fit.rss)
    assert clustered.se.dropna().index.tolist() == ["x", "z"]
    assert bh.lm("y ~ C(firm)", data).robust(cluster="state").se.isna().all()
    assert "CR1, 2,223 clusters" in str(clustered)
    for call in (lambda: fit.vcov, fit.vif, fit.dfbetas, fit.estimable_functions, lambda: fit.robust("HAC")):
        with pytest.raises(bh.DataError, match="dense matrix over all 20,002 columns"):
            call()


def test_a_large_factor_among_many_small_ones_from_a_query(rng):
    d = panel(13_000, 70_000).assign(firm=lambda d: d.firm.astype(int))
    flags = [f"f{j}" for j in range(26)]
    d = d.assign(**{name: rng.random(len(d)) < 0.5 for name in flags})
    fit = bh.lm(f"y ~ x + C(firm) + {' + '.join(flags)}", pl.from_pandas(d.drop(columns="year")).lazy())
    columns = d[["y", "x", *flags]].astype(float)
    within = (columns - columns.groupby(d.firm).transform("mean")).to_numpy()
    assert_allclose(fit.coef.iloc[np.r_[1, -26:0]], np.linalg.lstsq(within[:, 1:], within[:, 0])[0], rtol=1e-8)
    assert_allclose(fit.residuals.groupby(d.firm.to_numpy()).sum(), 0, atol=1e-8)


SAVED = {
    "lm": lambda d: bh.lm("y ~ x + size + firm", d),
    "lm-nested-clusters": lambda d: bh.lm("y ~ x + firm", d).robust(cluster="state"),
    "lm-crossed-clusters": lambda d: bh.lm("y ~ x + firm", d).robust("CR1", "year"),
    "lm-hc3": lambda d: bh.lm("y ~ x + firm", d).robust("HC3"),
    "glm": lambda d: bh.glm("w ~ z + firm", d, family="gamma", link="log"),
}


@pytest.mark.parametrize("model", SAVED)
def test_saved_fits_answer_as_a_new_fit_does(absorbing, model, tmp_path):
    absorbing(10)
    d = panel(20, 100)
    fit = SAVED[model](d)
    fit.save(tmp_path / "fit.json")
    loaded = bh.load(tmp_path / "fit.json")
    pd.testing.assert_frame_equal(loaded.table(), fit.table())
    pd.testing.assert_frame_equal(loaded.predict(d, "confidence"), fit.predict(d, "confidence"))
