"""Instrumental variables, against R (iv_reference.R), dense formulas, and the regressions that define each test."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, stats

import betahat as bh

COVARIANCES = [None, {"kind": "HC1"}, {}, {"cluster": "g"}, {"kind": "CR1", "cluster": "g"}, {"kind": "HAC", "lags": 3}]


def simulated(n=240, strength=0.6, seed=1):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(n, 6)), columns=["z1", "z2", "z3", "c", "u", "v"])
    frame = frame.assign(
        g=np.arange(n) % 20, t=np.arange(n) // 20, a=rng.choice(list("pqr"), n), w=rng.uniform(1, 3, n)
    )
    frame["x"] = strength * (frame.z1 + 0.5 * frame.z2) + 0.3 * frame.c + frame.u + 0.1 * frame.g
    frame["x2"] = strength * (frame.z3 - frame.z2) + 0.5 * frame.u + frame.v
    frame["y"] = 1 + 2 * frame.x - frame.x2 + frame.c + (frame.u + rng.normal(size=n)) * (1 + np.abs(frame.z1) / 2)
    return frame


FRAME = simulated()
WEAK = simulated(strength=0.1, seed=4)


def under(fit, options):
    return fit if options is None else fit.robust(**options)


def same_test(ours, expected):
    assert_allclose(
        [ours.statistic, *ours.df, ours.p_value], [expected.statistic, *expected.df, expected.p_value], 1e-8
    )


def test_results_are_those_of_r(penguins):
    frame = penguins.dropna().assign(w=lambda d: d.year - 2006, g=lambda d: d.island + d.year.astype(str) + d.sex)
    formula = "body_mass_g ~ sex | flipper_length_mm ~ bill_length_mm + bill_depth_mm"
    fit = bh.iv(formula, frame, weights="w")
    assert_allclose(fit.coef, [-6394.1754243309, 298.3723811564, 51.8202971807], 1e-10)
    assert_allclose(fit.se, [348.72066781679, 40.96714856313, 1.75495334551], 1e-10)
    assert_allclose([fit.sigma, fit.r2], [506.704838831267, 0.809280215333], 1e-10)
    assert_allclose(fit.diagnose().statistic, [359.5826970217, 14.3704286534, 15.5590792003], 1e-10)
    assert_allclose(fit.robust("HC2").se, [351.54153222885, 43.78870242449, 1.75807945224], 1e-10)
    assert_allclose(fit.robust("HC3").se, [353.95925836431, 44.03847314517, 1.77020782826], 1e-10)
    clustered = bh.iv(formula, frame).robust(cluster="g").table()
    assert_allclose(clustered.se, [500.1060179906, 75.68424553327, 2.50304767154], 1e-9)
    assert_allclose(clustered.df, [11.33815376034, 11.56935684139, 10.62552405853], 1e-9)
    survey = bh.iv(formula, frame, sampling_weights="w").robust(cluster="g", strata="sex")
    assert_allclose(survey.se, [461.98797595145, 85.60644276526, 2.33589440786], 1e-10)
    absorbed = bh.iv(formula.replace("|", "| island + year |"), frame)
    assert_allclose(
        [*absorbed.coef, *absorbed.se], [368.127703975765, 43.837260968466, 38.716424321772, 2.255287389595]
    )
    assert_allclose(absorbed.diagnose().statistic["sargan"], 3.353871951558, 1e-9)


@pytest.mark.parametrize("method", ["2sls", "liml"])
@pytest.mark.parametrize(
    ("controls", "endogenous", "instruments"),
    [
        ("c + a", "x + x2", "z1 + z2 + z3"),
        ("0 + c", "x", "z1 + z2"),
        ("1", "x", "C(t)"),
        ("c", "x + x:c", "z1 + z1:c + z2"),
        ("c", "x + x:c", "z1:c + z2 + z3"),
        ("c + a", "x:a", "z1:a + z2"),
        ("c", "poly(x, 2)", "poly(z1, z2, degree=2)"),
        ("c", "I(x > 1)", "z1 + a"),
    ],
)
def test_estimates_follow_the_k_class_formula(controls, endogenous, instruments, method):
    frame = FRAME.assign(c=FRAME.c + 5, z1=FRAME.z1 + 20, x=FRAME.x + 10 * (endogenous != "I(x > 1)"))
    fit = bh.iv(f"y ~ {controls} | {endogenous} ~ {instruments}", frame, method=method, weights="w")
    roots, y = np.sqrt(frame.w.to_numpy())[:, None], (np.sqrt(frame.w) * frame.y).to_numpy()
    x = roots * fit.design_matrix().to_numpy()
    w, z = (
        roots * bh.lm(f"y ~ {right}", frame).design_matrix().to_numpy()
        for right in (controls, f"{controls} + {instruments}")
    )
    assert (
        linalg.orth(np.hstack([x, roots * bh.lm(f"y ~ {controls} + {endogenous}", frame).design_matrix()])).shape
        == x.shape
    )

    def left(columns, values):
        return values - columns @ np.linalg.lstsq(columns, values)[0]

    both = np.column_stack([y, x[:, w.shape[1] :]])
    ratios = linalg.eigvalsh(left(w, both).T @ left(w, both), left(z, both).T @ left(z, both))
    kappa = ratios[0] if method == "liml" else 1
    tilde = x - kappa * left(z, x)
    bread = np.linalg.inv(tilde.T @ x)
    residuals = y - x @ (coef := bread @ tilde.T @ y)
    assert_allclose([fit.kappa, *fit.coef], [kappa, *coef], rtol=1e-6)
    assert_allclose(fit.vcov, bread * (residuals @ residuals) / fit.df_resid, rtol=1e-5)
    assert_allclose(fit.robust("HC0").vcov, bread @ (tilde.T * residuals**2) @ tilde @ bread.T, rtol=1e-5)
    assert_allclose(fit.residuals, residuals / roots[:, 0], atol=1e-5)
    for name, stage in fit.first_stage.items():
        assert_allclose(stage.residuals * roots[:, 0], left(z, x[:, fit.coef.index.get_loc(name)]), atol=1e-8)


@pytest.mark.parametrize("options", COVARIANCES, ids=str)
def test_each_diagnostic_is_a_test_in_its_own_regression(options):
    fit = under(bh.iv("y ~ c | x ~ z1 + z2", FRAME, weights="w"), options)
    table, stage = fit.diagnose(), fit.first_stage["x"]
    assert stage.covariance_kind == fit.covariance_kind
    control = under(bh.lm("y ~ c + x + r", FRAME.assign(r=stage.residuals), weights="w"), options)
    for row, test in (("weak[x]", stage.test("z1 = z2 = 0")), ("wu_hausman", control.test("r = 0"))):
        assert_allclose(table.loc[row], [test.statistic, *test.df, test.p_value], rtol=1e-8)
    for value in (0, 1.9, -300):
        reduced = under(bh.lm(f"I(y - {value} * x) ~ c + z1 + z2", FRAME, weights="w"), options)
        same_test(fit.anderson_rubin(value), reduced.test("z1 = z2 = 0"))


@pytest.mark.parametrize("options", [None, {"kind": "HC1"}], ids=str)
def test_several_endogenous_columns_get_conditional_and_joint_tests(options):
    fit = under(bh.iv("y ~ c | x + x2 ~ z1 + z2 + z3", FRAME), options)
    given = bh.iv("x ~ c | x2 ~ z1 + z2 + z3", FRAME).residuals
    conditional = under(bh.lm("r ~ c + z1 + z2 + z3", FRAME.assign(r=given)), options).test("z1 = z2 = z3 = 0")
    assert_allclose(fit.diagnose().loc["weak[x]"].iloc[:3], [conditional.statistic * 3 / 2, 2, 235])
    reduced = under(bh.lm("I(y - 2 * x + x2) ~ c + z1 + z2 + z3", FRAME), options).test("z1 = z2 = z3 = 0")
    same_test(fit.anderson_rubin({"x2": -1, "x": 2}), reduced)
    with pytest.raises(bh.BetahatError, match="one endogenous column"):
        fit.anderson_rubin_set()


@pytest.mark.parametrize("cluster", [None, "g"])
def test_the_robust_sargan_test_is_hansens_j(cluster):
    fit = bh.iv("y ~ c | x ~ z1 + z2 + z3", FRAME)
    x, z, y = fit.design_matrix().to_numpy(), fit.first_stage["x"].design_matrix(), FRAME.y.to_numpy()
    moments = z.mul(fit.residuals, axis=0).groupby(FRAME[cluster] if cluster else FRAME.index).sum().to_numpy()
    weight, zx, zy = np.linalg.inv(moments.T @ moments), z.to_numpy().T @ x, z.to_numpy().T @ y
    left = zy - zx @ np.linalg.solve(zx.T @ weight @ zx, zx.T @ weight @ zy)
    found = fit.robust(cluster=cluster).diagnose().loc["sargan"]
    assert_allclose(found[["statistic", "p_value"]], [left @ weight @ left, stats.chi2.sf(left @ weight @ left, 2)])


@pytest.mark.parametrize("options", [None, {"kind": "HC1"}, {"cluster": "g"}], ids=str)
@pytest.mark.parametrize("instruments", ["z1", "z1 + z2 + z3"])
def test_the_set_holds_the_values_that_are_not_rejected(instruments, options):
    shapes = set()
    for seed, strength in enumerate([0, 0.02, 0.1, 0.1, 0.15, 0.5]):
        fit = under(bh.iv(f"y ~ c | x ~ {instruments}", simulated(strength=strength, seed=seed)), options)
        for level in (0.5, 0.95):
            pieces = fit.anderson_rubin_set(level)
            shapes.add((len(pieces), int(np.isinf(pieces).sum())))
            for value in np.tan(np.linspace(-1.57, 1.57, 41)) * 3:
                assert any(a <= value <= b for a, b in pieces) == (fit.anderson_rubin(value).p_value >= 1 - level)
            ends = [end for end in np.ravel(pieces) if np.isfinite(end)]
            assert_allclose([fit.anderson_rubin(end).p_value for end in ends], 1 - level, rtol=1e-9)
    assert shapes >= {(1, 0), (1, 2), (2, 2)}


def test_a_weak_instrument_gets_anderson_and_rubins_inference():
    fit = bh.iv("y ~ c | x ~ z1", FRAME)
    assert 20 < fit.diagnose().statistic["weak[x]"] < 104.7
    row = fit.table(0.9).loc["x"]
    assert [row.p_value, (row.lower, row.upper)] == [fit.anderson_rubin().p_value, *fit.anderson_rubin_set(0.9)]
    assert "Anderson-Rubin" in str(fit) and "Anderson-Rubin" in str(fit.table())
    strong = bh.iv("y ~ c | x ~ z1 + z2", FRAME)
    assert 20 < strong.diagnose().statistic["weak[x]"] < 104.7
    assert_allclose(strong.table().p_value["x"], strong.test("x = 0").p_value)
    assert "Anderson" not in str(strong)


@pytest.mark.parametrize("options", [None, {"cluster": "g"}])
def test_every_test_of_a_weak_coefficient_alone_is_anderson_and_rubins(options, tmp_path):
    fit = under(bh.iv("y ~ c | x ~ z1", FRAME), options)
    fit.save(tmp_path / "fit.json")
    for each in (fit, bh.load(tmp_path / "fit.json")):
        same_test(each.test("2 * x = 3"), fit.anderson_rubin(1.5))
        row, ((lower, upper),) = each.estimate("1 - 2 * x = -2").iloc[0], fit.anderson_rubin_set()
        assert_allclose(
            [row.p_value, row.lower, row.upper], [each.test("x = 1.5").p_value, 1 - 2 * upper, 1 - 2 * lower]
        )
        assert_allclose(each.anova().p_value["x"], fit.anderson_rubin().p_value)
    assert_allclose(fit.marginal_effects("x").lower, lower)
    family = fit.estimate("x, c", adjust="bonferroni").loc["x"]
    assert_allclose([family.lower, family.upper], fit.anderson_rubin_set(0.975)[0])
    assert_allclose(family.p_value, 2 * fit.anderson_rubin().p_value)


def test_many_instruments_need_a_larger_f_unless_the_method_is_liml():
    formula, frame = "y ~ c | x ~ poly(z1, z2, z3, degree=2)", simulated(strength=1.0)
    fit = bh.iv(formula, frame)
    assert 20 < fit.statistics()["first_stage_f"] < 36
    assert fit.table().p_value["x"] == fit.anderson_rubin().p_value and "liml" in str(fit)
    assert "Anderson" not in str(bh.iv(formula, frame, method="liml"))


def test_rays_give_infinite_limits_and_an_empty_set_none():
    rays = bh.iv("y ~ c | x ~ z3", FRAME)
    assert len(rays.anderson_rubin_set()) == 2
    assert list(rays.table().loc["x", ["lower", "upper"]]) == [-np.inf, np.inf]
    rays.plot_coefficients()
    invalid = bh.iv("I(y + 5 * z2) ~ c | x ~ z1 + z2 + z3", simulated(strength=0.35))
    assert invalid.anderson_rubin_set() == []
    assert invalid.table().loc["x", ["lower", "upper"]].isna().all()
    assert "disagree" in str(invalid)


@pytest.mark.parametrize("method", ["2sls", "liml"])
@pytest.mark.parametrize(
    "options", [None, {"kind": "HC1"}, {"kind": "CR1", "cluster": "g"}, {}, {"cluster": "g"}], ids=str
)
def test_absorbed_effects_equal_their_dummy_columns(options, method):
    fit = under(bh.iv("y ~ c | g + t | x ~ z1 + z2", WEAK, method=method, weights="w"), options)
    dummies = under(bh.iv("y ~ c + C(g) + C(t) | x ~ z1 + z2", WEAK, method=method, weights="w"), options)
    pd.testing.assert_frame_equal(pd.DataFrame(fit.table()), pd.DataFrame(dummies.table()).iloc[[1, -1]], rtol=1e-6)
    assert_allclose(fit.diagnose().iloc[:2], dummies.diagnose().iloc[:2], rtol=1e-6)
    assert_allclose(fit.predict(WEAK), dummies.fitted)
    assert_allclose(fit.fitted, dummies.fitted)
    within = bh.lm("y ~ 1 | g + t", WEAK, weights="w").rss
    assert_allclose([fit.r2, fit.within_r2], [dummies.r2, 1 - dummies.rss / within])
    assert_allclose(fit.first_stage["x"].se["z1"], dummies.first_stage["x"].se["z1"])


@pytest.mark.parametrize("absorbed", ["", "| t "])
def test_any_source_and_a_saved_fit_give_the_same(absorbed, tmp_path):
    frame = WEAK.assign(z2=WEAK.z2.where(WEAK.index != 5))
    frame.to_csv(tmp_path / "rows.csv", index=False)
    formula = f"y ~ c + a {absorbed}| x ~ scale(z1) + z2"
    fit = bh.iv(formula, frame, method="liml").robust("CR1", "g")
    assert fit.nobs == len(fit.residuals) == fit.first_stage["x"].nobs == 239
    fit.save(tmp_path / "fit.json")
    bh.load(tmp_path / "fit.json").save(tmp_path / "again.json")
    sources = (tmp_path / "rows.csv", dd.from_pandas(frame, npartitions=3))
    others = [bh.iv(formula, data, method="liml").robust("CR1", "g") for data in sources]
    for other in (*others, bh.load(tmp_path / "again.json")):
        assert_allclose(other.table().iloc[:, :7], fit.table().iloc[:, :7], rtol=1e-8)
        assert_allclose(other.diagnose(), fit.diagnose(), rtol=1e-8)
        assert_allclose(other.first_stage["x"].se, fit.first_stage["x"].se, rtol=1e-8)
        assert_allclose(other.anderson_rubin_set(0.5), fit.anderson_rubin_set(0.5), rtol=1e-8)
        assert_allclose(other.predict(frame[["c", "a", "x", "t"]].head(3)), fit.fitted[:3])
        assert str(other) == str(fit)


@pytest.mark.parametrize("method", ["2sls", "liml"])
def test_units_and_origins_change_nothing(method):
    fit = bh.iv("y ~ c | x ~ z1 + z2", WEAK, method=method).robust("HC1")
    moved = WEAK.assign(y=1e150 * WEAK.y, x=1e-120 * WEAK.x, z1=WEAK.z1 + 1e6, z2=1e200 * WEAK.z2, c=WEAK.c - 1e6)
    other = bh.iv("y ~ c | x ~ z1 + z2", moved.sample(frac=1, random_state=1), method=method).robust("HC1")
    assert_allclose([other.coef["x"], other.se["x"]], [1e270 * fit.coef["x"], 1e270 * fit.se["x"]], rtol=1e-7)
    assert_allclose(other.diagnose(), fit.diagnose(), rtol=1e-7)
    assert_allclose(other.anderson_rubin_set(0.6), 1e270 * np.array(fit.anderson_rubin_set(0.6)), rtol=1e-7)


def test_redundant_columns_and_exact_fits():
    fit = bh.iv("y ~ c | x ~ z1 + z2", FRAME)
    frame = FRAME.assign(twice=2 * FRAME.c, sum=FRAME.z1 + FRAME.z2 + FRAME.c, again=FRAME.x - 1)
    redundant = bh.iv("y ~ c + twice | x + again ~ z1 + z2 + sum + c", frame)
    assert (redundant.aliased, redundant.instruments) == (["twice", "again"], ("z1", "z2"))
    assert_allclose(redundant.fitted, fit.fitted)
    assert_allclose(redundant.diagnose(), fit.diagnose())
    for method in ("2sls", "liml"):
        exogenous = bh.iv("y ~ c | sum ~ z1 + z2", frame, method=method)
        assert_allclose(exogenous.table().iloc[:, :7], bh.lm("y ~ c + sum", frame).table().iloc[:, :7])
        assert np.isnan(exogenous.robust().diagnose().statistic["wu_hausman"])
        perfect = bh.iv("I(3 * x - c) ~ c | x ~ z1 + z2", WEAK, method=method)
        assert_allclose(perfect.coef, [0, -1, 3], atol=1e-12)
        assert perfect.sigma == 0 and "Anderson" not in str(perfect.robust())


def test_the_pairs_bootstrap_repeats_both_stages():
    fit = bh.iv("y ~ c | x ~ z1 + z2", simulated(600, 1.0), weights="w")
    assert_allclose(fit.bootstrap(300, seed=1).se, fit.robust("HC0").se, rtol=0.15)
    with pytest.warns(bh.BetahatWarning, match="weak"):
        bh.iv("y ~ c | x ~ z1", WEAK).bootstrap(9, seed=1)


def test_terms_are_tested_as_their_coefficients_are():
    fit = bh.iv("y ~ c + a | x + x2 ~ z1 + z2 + z3", FRAME, method="liml")
    for kind in (2, 3):
        assert_allclose(fit.anova(kind).statistic, [fit.test(f"{term} = 0").statistic for term in fit.terms])
    assert_allclose(fit.means("a").pairs().estimate.iloc[0], -fit.coef["a[T.q]"])


@pytest.mark.parametrize(
    ("formula", "error", "words"),
    [
        ("y ~ c | x + x2 ~ z1", bh.NotEstimableError, "'x2' is not identified"),
        ("y ~ c | x ~ c", bh.NotEstimableError, "'x' is not identified"),
        ("y ~ c | x ~ 1", bh.NotEstimableError, "'x' is not identified"),
        ("y ~ c | g | x ~ I(g^2)", bh.NotEstimableError, "I(g^2) adds nothing"),
        ("y ~ c | x + unrelated ~ z1 + z2", bh.NotEstimableError, "'unrelated' is not identified"),
        ("y ~ x + c | z1 + z2 + c", bh.FormulaError, "'y ~ c | x ~ z1 + z2'"),
        ("y ~ x + c", bh.FormulaError, "y ~ w | x ~ z"),
        ("y ~ x + c | x ~ z1", bh.FormulaError, "x stands among the controls"),
        ("y ~ c + c:x | x ~ z1", bh.FormulaError, "x + x:w ~ z + z:w"),
        ("y ~ c | x ~ x + z1", bh.FormulaError, "its own instrument"),
        ("y ~ c | x ~ y", bh.FormulaError, "response"),
        ("y ~ c | x + offset(w) ~ z1", bh.FormulaError, "before the first bar"),
        ("y ~ c | x ~ 0 + z1", bh.FormulaError, "'y ~ 0 + w | x ~ z'"),
        ("y ~ c + (1 | g) | x ~ z1", bh.FormulaError, "random"),
    ],
)
def test_what_cannot_be_fitted_says_why(formula, error, words):
    frame = FRAME.assign(unrelated=bh.lm("x2 ~ c + z1 + z2", FRAME).residuals + FRAME.x)
    with pytest.raises(error) as raised:
        bh.iv(formula, frame)
    assert words in str(raised.value)
