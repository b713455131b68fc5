"""Least squares with absorbed effects, against the same model with dummy columns."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import betahat as bh
from betahat.cli import main


def panel(seed=0, rows=600):
    rng = np.random.default_rng(seed)
    firm, year = rng.integers(0, 40, rows), rng.integers(2001, 2009, rows)
    d = pd.DataFrame({"firm": firm, "year": year, "region": np.array(list("nesw"))[firm % 4]})
    d["shift"], d["g"] = rng.integers(0, 5, rows), rng.choice(list("abc"), rows)
    d["x"], d["z"] = rng.normal(size=rows) + firm / 10, rng.normal(size=rows) + year
    d["w"], d["f"] = rng.uniform(0.2, 5, rows), rng.integers(1, 4, rows)
    d["y"] = d.x - 0.5 * d.z + np.sin(firm) + np.cos(year) + rng.normal(size=rows) * (1 + firm % 3)
    return d


TERMS = {
    "firm": "C(firm)",
    "firm + year": "C(firm) + C(year)",
    "year + firm + shift": "C(firm) + C(year) + C(shift)",
    "firm + region^year": "C(firm) + region:C(year)",
    "firm[year] + year": "C(firm) * year + C(year)",
    "shift + region[year, w]": "C(shift) + region * (year + w)",
}


@pytest.mark.parametrize("options", [{}, {"weights": "w"}, {"weights": "w", "freq": "f"}])
@pytest.mark.parametrize("terms", TERMS)
def test_results_are_those_of_the_dummy_columns(terms, options):
    d = panel()
    fit, dummies = (
        bh.lm(f"y ~ x * z + g | {terms}", d, **options),
        bh.lm(f"y ~ x * z + g + {TERMS[terms]}", d, **options),
    )
    assert_allclose(fit.table()[["estimate", "se"]], dummies.table().loc[fit.coef.index, ["estimate", "se"]], 1e-9)
    assert (fit.nobs, fit.df_resid) == (dummies.nobs, dummies.df_resid)
    for name in ("r2", "adj_r2", "aic", "bic", "sigma", "tss", "ess", "fitted", "residuals"):
        assert_allclose(getattr(fit, name), getattr(dummies, name), 1e-9, 1e-9)
    assert_allclose(fit.within_r2, 1 - fit.rss / bh.lm(f"y ~ {TERMS[terms]}", d, **options).rss)
    assert_allclose(fit.anova().loc[["g", "x:z"], "p_value"], dummies.anova().loc[["g", "x:z"], "p_value"], 1e-8)
    new = panel(1, 30)
    assert_allclose(fit.predict(new), dummies.predict(new), 1e-9)
    assert_allclose(fit.predict(new, "prediction"), dummies.predict(new, "prediction"), 1e-8)
    assert_allclose(fit.predict(interval="confidence"), dummies.predict(interval="confidence"), 1e-8)


def test_effects_add_up_to_the_fitted_values():
    d = panel().assign(size=lambda d: d.firm**2 + 100.0)
    fit = bh.lm("y ~ size + x + z | firm[w] + region:year", d)
    effects = fit.effects
    assert list(effects) == ["firm", "firm[w]", "region:year"]
    of_levels = effects["firm"][d.firm].to_numpy() + effects["firm[w]"][d.firm].to_numpy() * d.w
    of_cells = effects["region:year"][list(zip(d.region, d.year, strict=True))].to_numpy()
    assert_allclose(d[["x", "z"]] @ fit.coef[["x", "z"]] + of_levels + of_cells, fit.fitted, 1e-10)
    assert effects["region:year"].xs(2001, level="year").tolist() == [0, 0, 0, 0]


def test_absorbed_regressors_are_aliased_and_named():
    d = panel().assign(size=lambda d: 1e6 + np.sqrt(d.firm), age=lambda d: d.year - 0.3 * d.firm)
    d["sum"] = 2 * d.x + np.log(d.year)
    fit = bh.lm("y ~ size + x + age + z + sum | firm + year", d)
    assert fit.aliased == ["size", "age", "sum"]
    assert fit.is_estimable("z, x, x + 2*sum").tolist() == [True, False, True]
    assert_allclose(fit.coef[["x", "z"]], bh.lm("y ~ x + z | firm + year", d).coef)
    text = str(fit)
    assert "size is absorbed: it does not vary within each firm" in text
    assert "age is absorbed: it is a sum of the effects of firm and year" in text
    assert "sum = 2 x, apart from the absorbed effects" in text
    assert_allclose(fit.predict(d), fit.fitted)
    assert fit.predict(d.assign(age=d.age + 0.01)).isna().all()


@pytest.mark.parametrize("unit", [1e-170, 1.0, 1e170])
def test_a_regressor_that_barely_varies_within_levels_keeps_its_digits(unit):
    d = panel()
    d["tiny"] = np.round(d.x * 64) / 64
    exact = bh.lm("y ~ tiny | firm + year", d)
    d["tiny"], d["y"] = d.tiny + 2.0**30 * d.firm - 2.0**15 * d.year, d.y * unit
    fit = bh.lm("y ~ tiny | firm + year", d)
    assert_allclose([fit.coef.iloc[0] / unit, fit.se.iloc[0] / unit], [exact.coef.iloc[0], exact.se.iloc[0]], 1e-8)
    assert_allclose(fit.r2, exact.r2, 1e-8)


@pytest.mark.parametrize("unit", [1e-170, 1e170])
def test_slopes_do_not_depend_on_their_unit(unit):
    d = panel()
    fit, expected = (bh.lm("y ~ x | firm[w] + year", data) for data in (d.assign(w=d.w * unit), d))
    assert_allclose([*fit.se, *fit.effects["firm[w]"] * unit], [*expected.se, *expected.effects["firm[w]"]], 1e-8)


def test_levels_of_new_rows_match_as_words_or_numbers():
    d = panel()
    numbers, words = bh.lm("y ~ x | firm:region", d), bh.lm("y ~ x | firm", d.astype({"firm": str}))
    assert_allclose(numbers.predict(d.assign(firm=d.firm.map("{:03d}".format))), numbers.fitted)
    assert_allclose(words.predict(d.astype({"firm": float})), words.fitted)


def test_rows_alone_in_a_level_are_left_out_repeatedly():
    d = panel()
    tail = pd.DataFrame({"firm": [0, 90, 90, 91, 91], "year": [1, 1, 2, 2, 3], "x": 1.0, "y": 1e12, "g": "a"})
    both = pd.concat([tail, d], ignore_index=True)
    fit, expected = bh.lm("y ~ x | firm + year", both), bh.lm("y ~ x | firm + year", d)
    assert_allclose([*fit.coef, *fit.se, fit.r2, fit.aic], [*expected.coef, *expected.se, expected.r2, expected.aic])
    assert "600 rows; left out: 5 alone in a level" in str(fit)
    assert fit.fitted.index.tolist() == fit.design_matrix().index.tolist() == list(range(5, 605))
    assert fit.predict(both).isna().tolist() == [True] * 5 + [False] * 600
    assert bh.lm("y ~ x | firm + year", both.assign(f=2), freq="f").nobs == 1210
    with pytest.raises(bh.DataError, match="No rows are left"):
        bh.lm("y ~ x | firm", d.assign(firm=range(600)))


@pytest.mark.parametrize("terms", ["firm + year", "shift + firm + year", "firm[w] + year"])
def test_no_prediction_across_connected_sets(terms, tmp_path):
    d = panel()
    d["year"] += 100 * (d.firm % 2)
    fit, new = bh.lm(f"y ~ x | {terms}", d), d.head(4).assign(firm=[0, 1, 0, 77], year=[2001, 2101, 2101, 2001])
    fit.save(tmp_path / "fit.json")
    saved = bh.load(tmp_path / "fit.json")
    assert fit.predict(new).isna().tolist() == [False, False, True, True]
    assert_allclose(saved.predict(new), fit.predict(new))
    assert str(saved) == str(fit)
    pd.testing.assert_series_equal(saved.effects["year"], fit.effects["year"])


def test_perfect_and_empty_fits():
    d = panel().assign(y=lambda d: 3 * d.x + np.sqrt(d.firm) + d.year / 7)
    assert bh.lm("y ~ x | firm + year", d).sigma == 0
    bare, dummies = bh.lm("z ~ 1 | firm + year", d), bh.lm("z ~ C(firm) + C(year)", d)
    assert_allclose([bare.r2, bare.sigma], [dummies.r2, dummies.sigma])
    assert "Absorbed: firm (40 levels), year (8 levels)" in str(bare)


@pytest.mark.parametrize("kind", ["csv", "parquet", "dask"])
def test_streamed_rows_give_the_frames_results(kind, tmp_path):
    d = panel()
    d.loc[:2, "firm"], d.loc[5, "region"] = [71, 72, 73], None
    formula = "y ~ x + g | firm[w] + region:year + shift"
    if kind == "dask":
        source = pytest.importorskip("dask.dataframe").from_pandas(d, npartitions=7)
    else:
        source = [tmp_path / f"{i}.{kind}" for i in range(6)]
        for i, path in enumerate(source):
            getattr(d.iloc[100 * i : 100 * i + 100], f"to_{kind}")(path, index=False)
    fit, expected = bh.lm(formula, source, weights="f"), bh.lm(formula, d, weights="f")
    assert str(fit) == str(expected)
    assert_allclose(fit.residuals, expected.residuals, atol=1e-9)
    for asked in ({}, {"cluster": "firm"}, {"cluster": ["firm", "year"]}):
        assert_allclose(fit.robust(**asked).table().lower, expected.robust(**asked).table().lower, 1e-8)
    assert_allclose(fit.predict(d), expected.predict(source), 1e-9)
    pd.testing.assert_series_equal(fit.effects["region:year"], expected.effects["region:year"], check_index_type=False)


COVARIANCES = [
    {},
    {"kind": "HC1"},
    {"kind": "HC2"},
    {"kind": "HC4"},
    {"cluster": "firm"},
    {"cluster": "year"},
    {"cluster": "firm", "kind": "CR3"},
    {"cluster": "firm", "kind": "CR1"},
    {"cluster": ["firm", "year"]},
    {"time": "year", "lags": 2},
    {"cluster": "firm", "strata": "region"},
]


@pytest.mark.filterwarnings("ignore:Some robust standard errors")  # of the dummy columns' own coefficients
@pytest.mark.parametrize(
    ("terms", "options"), [("firm", {}), ("firm + region^year", {}), ("firm[year] + year", {"weights": "w"})]
)
def test_every_covariance_is_that_of_the_dummy_columns(terms, options):
    d = panel(rows=400)
    fit, dummies = bh.lm(f"y ~ x + z | {terms}", d, **options), bh.lm(f"y ~ x + z + {TERMS[terms]}", d, **options)
    for asked in COVARIANCES:
        found, expected = fit.robust(**asked), dummies.robust(**asked)
        assert found.covariance_kind == expected.covariance_kind
        assert_allclose(
            found.table()[["se", "df"]], expected.table().loc[["x", "z"], ["se", "df"]], 1e-8, equal_nan=False
        )
        assert_allclose(found.test("x = 1, z = -0.5").p_value, expected.test("x = 1, z = -0.5").p_value, 1e-7)


@pytest.mark.parametrize("kind", ["CR1", "CR2", "many levels"])
def test_one_treated_cluster_has_no_clustered_error(kind, monkeypatch):
    if kind == "many levels":
        monkeypatch.setattr("betahat.inference.sandwich.absorbed._CHEAP_SEARCH", 0)
    d = panel().assign(treated=lambda d: 1.0 * (d.firm == 3) * (d.year > 2004))
    fit = bh.lm("y ~ x + treated | firm + year", d).robust(kind if kind == "CR2" else "CR1", cluster="firm")
    assert fit.se.isna().tolist() == [False, True]


def test_the_default_does_without_leverages_that_are_out_of_reach(monkeypatch):
    monkeypatch.setattr("betahat.design.absorption.MOST_IN_BASIS", 5)
    fit = bh.lm("y ~ x | firm + year", panel())
    assert fit.robust().covariance_kind == "HC1"
    assert fit.robust(cluster="firm").covariance_kind.startswith("CR1")
    for kind, cluster in (("HC3", None), ("CR2", "firm")):
        with pytest.raises(bh.DataError, match="absorbed level"):
            fit.robust(kind, cluster)


def test_influence_and_projection_are_those_of_the_dummy_columns():
    d = panel(rows=400)
    fit, dummies = (bh.lm(f"y ~ x * g {terms}", d, weights="w") for terms in ("| firm + year", "+ C(firm) + C(year)"))
    assert_allclose(fit.influence(), dummies.influence(), 1e-8)
    assert_allclose(fit.dfbetas(), dummies.dfbetas()[fit.coef.index], 1e-7)
    assert_allclose(fit.criteria(), dummies.criteria(), 1e-9)
    assert_allclose(fit.project(d.z), dummies.project(d.z), 1e-11)
    assert_allclose(fit.blue_weights("x"), dummies.blue_weights("x"), 1e-8)
    assert_allclose(fit.anova(3).statistic["x":"g"], dummies.anova(3).statistic["x":"g"], 1e-8)
    assert_allclose(fit.anova(1).sum_sq.sum(), fit.rss / (1 - fit.within_r2))


def test_means_average_the_effects_over_the_rows():
    d = panel().assign(size=lambda d: np.sqrt(d.firm))
    fit, dummies = bh.lm("y ~ x + size + g | firm", d), bh.lm("y ~ x + g + C(firm)", d)
    means, expected = fit.means("g"), dummies.means("g", weights="proportional")
    assert_allclose(means.table()[["estimate", "se"]], expected.table()[["estimate", "se"]], 1e-9)
    found, expected = (each.robust(cluster="firm").means("g").pairs() for each in (fit, dummies))
    assert_allclose(found[["estimate", "se", "df"]], expected[["estimate", "se", "df"]], 1e-8)
    with pytest.warns(bh.BetahatWarning):
        assert fit.robust("HC1").means("g").table().se.isna().all()


def test_vif_is_one_in_an_orthogonal_design():
    firm, a, x = np.indices((5, 3, 4)).reshape(3, -1)
    d = {"firm": firm, "a": a, "x": x + 50.0, "y": np.random.default_rng(0).normal(size=60)}
    assert_allclose(bh.lm("y ~ C(a) * x | firm", d).vif().gvif, 1)


def test_resamples_are_those_of_the_dummy_columns():
    d, rng = panel(rows=400), np.random.default_rng(0)
    fit, dummies = (bh.lm(f"y ~ x + z {terms}", d, weights="w") for terms in ("| firm + year", "+ C(firm) + C(year)"))
    counts, errors = rng.poisson(size=(3, 400)), rng.normal(size=(3, 400))
    assert_allclose(fit.resampler().with_counts(counts), dummies.resampler().with_counts(counts)[:, 1:3], 1e-8)
    assert_allclose(fit.resampler().with_errors(errors), dummies.resampler().with_errors(errors)[:, 1:3], 1e-8)
    # With eight clusters, the wild test goes through every pattern of signs.
    found, expected = (each.bootstrap(256, "wild", "year").test("x = 1.1") for each in (fit, dummies))
    assert_allclose([found.statistic, found.p_value], [expected.statistic, expected.p_value], 1e-8)


def test_compare_tests_columns_or_effects():
    d = panel()

    def test(small, large, family=None, **robust):
        fits = [bh.glm(f"f ~ {t}", d, family=family) if family else bh.lm(f"y ~ {t}", d) for t in (small, large)]
        found = bh.compare(fits[0], fits[1].robust(**robust) if robust else fits[1])
        return found.statistic, found.p_value

    both = "x + w + C(firm) + C(year)"
    for family in (None, "poisson"):
        assert_allclose(test("x | firm", "x + w | firm + year", family), test("x + C(firm)", both, family), 1e-8)
        assert_allclose(test("x", "x + w | firm + year", family), test("x", both, family), 1e-8)
    expected = test("x + C(firm) + C(year)", both, cluster="firm")
    assert_allclose(test("x | year + firm", "x + w | firm + year", cluster="firm"), expected, 1e-8)
    with pytest.raises(bh.BetahatError, match="not nested"):
        test("x | year", "x + w | firm")
    with pytest.raises(bh.BetahatError, match="absorb different effects"):
        test("x | firm", "x | firm + year", cluster="firm")


def test_groups_and_several_responses_each_absorb_their_own_levels():
    d = panel()
    d.loc[3, "year"], d.loc[4, "z"] = np.nan, np.nan
    fits = bh.lm("cbind(y, z) ~ x | firm + year", d, by="g")
    assert_allclose(fits.se.loc[("z", "b")], bh.lm("z ~ x | firm + year", d[d.g == "b"]).se)
    assert_allclose(bh.lm("y ~ x | firm + year", d, by="g").coef, fits.coef.loc["y"])
    assert_allclose(
        bh.lm("cbind(y, z) ~ x | firm", d).robust("HC1").se.loc["y"], bh.lm("y ~ x | firm", d).robust("HC1").se
    )


def test_the_command_writes_the_effects(tmp_path, capsys):
    d, formula = panel(), "y ~ x | firm + region:year"
    d.to_csv(tmp_path / "data.csv", index=False)
    assert main(["fit", formula, str(tmp_path / "data.csv"), "--absorbed", str(tmp_path / "effects.csv")]) == 0
    assert "in 4 connected sets" in capsys.readouterr().out
    written = pd.read_csv(tmp_path / "effects.csv").set_index(["term", "level"]).effect
    assert_allclose(written["region:year", "n:2003"], bh.lm(formula, d).effects["region:year"]["n", 2003])


@pytest.mark.parametrize("effects", ["| firm + year", "+ C(firm) + C(year)"])
@pytest.mark.parametrize("treated_alike", [True, False])
def test_groups_and_responses_keep_an_event_study_s_reference(effects, treated_alike):
    d = panel(rows=2400)
    d["treat"] = (d.firm + (0 if treated_alike else d.g == "a")) % 2
    right = f"C(year, ref=2004):treat {effects}"
    own = bh.lm("y ~ i(year, treat, ref=2004) | firm + year", d[d.g == "b"]).coef
    assert_allclose(bh.lm(f"y ~ {right}", d, by="g").coef.loc["b"].filter(like=":treat"), own)
    several = bh.lm(f"cbind(y, x) ~ {right}", d[d.g == "b"])
    assert_allclose(several.coef.loc["y"].filter(like=":treat"), own)
    assert_allclose(several["y"].coef.filter(like=":treat"), own)


def test_groups_keep_a_reference_that_is_not_redundant():
    d = panel()
    assert_allclose(
        bh.lm("y ~ C(shift, ref=2):x | firm", d, by="g").coef.loc["a"],
        bh.lm("y ~ C(shift):x | firm", d[d.g == "a"]).coef,
    )


def test_levels_that_are_dates_are_shown_as_dates(tmp_path):
    d = panel()
    d["day"] = pd.to_datetime(d.year.astype(str) + "-03-01")
    d.to_csv(path := tmp_path / "panel.csv", index=False)
    plain = bh.lm("y ~ x | year + g:year", d).effects
    fit = bh.lm("y ~ x | day + g:day", path)
    fit.save(tmp_path / "fit.json")
    for effects in (fit.effects, bh.load(tmp_path / "fit.json").effects):
        assert effects["day"][pd.Timestamp("2003-03-01")] == pytest.approx(plain["year"][2003])
        assert effects["g:day"]["b", pd.Timestamp("2003-03-01")] == pytest.approx(plain["g:year"]["b", 2003])
    assert list(bh.lmer("y ~ x + (1 | day)", d).random_effects["day"].index) == sorted(set(d.day))
    visits = d[d.year < 2003].drop_duplicates(["firm", "day"])
    covariance = bh.gls("y ~ x", visits, cov=bh.Unstructured("day", "firm")).cov_matrix
    assert list(covariance.index) == ["2001-03-01", "2002-03-01"]
    main(["fit", "y ~ x | day", str(path), "--absorbed", str(tmp_path / "effects.csv")])
    assert pd.read_csv(tmp_path / "effects.csv").level[0] == "2001-03-01"


def test_a_first_stage_keeps_an_event_study_s_reference():
    d = panel().assign(treat=lambda d: d.firm % 2)
    stage = bh.iv("y ~ C(year, ref=2004):treat | firm + year | x ~ z", d).first_stage["x"]
    assert_allclose(stage.coef, bh.lm("x ~ z + i(year, treat, ref=2004) | firm + year", d).coef)


@pytest.mark.parametrize("right", ["C(shift):w + C(firm)", "C(shift):w + ."])
def test_several_responses_take_an_interaction_written_before_another_factor(right):
    d = panel()[["x", "y", "g", "shift", "w", "firm"]]
    pd.testing.assert_series_equal(
        bh.lm(f"cbind(y, x) ~ {right}", d)["y"].coef, bh.lm(f"y ~ {right}", d.drop(columns="x")).coef
    )


@pytest.mark.parametrize("controls", ["x | firm + year", "x + C(firm) + C(year)"])
def test_an_instrumented_event_study_keeps_its_reference(controls, tmp_path):
    d = panel(rows=2400).assign(offered=lambda d: d.firm % 2, treat=lambda d: d.firm % 2 * (d.firm > 6))
    fit = bh.iv(f"y ~ {controls} | C(year, ref=2004):treat ~ C(year):offered", d)
    own = bh.iv(f"y ~ {controls} | i(year, treat, ref=2004) ~ i(year, offered, ref=2004)", d)
    fit.save(tmp_path / "fit.json")
    assert_allclose(bh.load(tmp_path / "fit.json").coef, own.coef)
    assert_allclose(fit.se, own.se)
    # A column that is its own instrument is not redundant.
    assert len(bh.iv(f"y ~ {controls} | C(year, ref=2004):w ~ C(year):I(2 * w)", d).endogenous) == 8
