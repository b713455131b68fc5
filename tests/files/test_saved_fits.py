"""A loaded fit predicts and tests exactly as before, and its file holds no rows."""

import json
import os

import numpy as np
import pandas as pd
import pytest

import betahat as bh
from betahat.saving.files import digest

pytestmark = pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")

MODELS = {
    "lm": lambda d: bh.lm("y ~ x + g * z + offset(w)", d, weights="w"),
    "bases": lambda d: bh.lm("log(y) ~ x + poly(z, 2) + ns(w, df=3) + C(g, Sum) + scale(t) + flag", d),
    "powers": lambda d: bh.lm("y ~ x + I(x^2) + C(count)", d, freq=np.arange(len(d)) % 3),
    "aliased": lambda d: bh.lm("y ~ x + C(g, coding='full') + z + I(2 * z)", d),
    "dot": lambda d: bh.lm("y ~ .", d[["y", "x", "g"]]),
    "arrays": lambda d: bh.lm(d.y.to_numpy(), d[["x", "z"]]),
    "restricted": lambda d: bh.lm("y ~ x + z + w + g", d, restrict="z + w = 1"),
    "boundary": lambda d: bh.lm("y ~ x + z", d, restrict="z >= 5"),
    "group": lambda d: bh.lm("y ~ x", d, by="g")["b"],
    "selected": lambda d: bh.select("y ~ x + z + g", d, keep="x").best,
    "boxcox": lambda d: bh.boxcox("y ~ x + g", d).fit,
    "gls": lambda d: bh.gls("y ~ x + g", d, cov=bh.AR1(time="t", group="firm")),
    "gls-known": lambda d: bh.gls("y ~ x + g", d, cov=np.diag(d.w)),
    "gls-exchangeable": lambda d: bh.gls("y ~ x", d, cov=bh.Exchangeable("firm")),
    "gls-groups": lambda d: bh.gls("y ~ x + g", d, cov=bh.GroupVariances("g")),
    "gls-power": lambda d: bh.gls("y ~ x + g", d, cov=bh.PowerVariance("w")),
    "gls-combined": lambda d: bh.gls("y ~ x", d, cov=[bh.Exchangeable("firm"), bh.GroupVariances("g")]),
    "lmer": lambda d: bh.lmer("y ~ x + (x | g) + (1 | flag)", d, df="kenward-roger"),
    "iv": lambda d: bh.iv("y ~ g | x ~ z + count", d, method="liml", weights="w"),
    "ridge": lambda d: bh.ridge("y ~ x + g", d),
    "glm": lambda d: bh.glm("flag ~ x + g", d, family="binomial"),
    "glm-firth": lambda d: bh.glm("cbind(count, 9 - count) ~ x", d, family="binomial", firth=True),
    "glm-separated": lambda d: bh.glm("flag ~ x + g", d.assign(flag=d.flag | (d.g == "c")), family="binomial"),
    "glm-negative-binomial": lambda d: bh.glm("I(count^2) ~ x + g", d, family="negative_binomial"),
    "glm-gamma": lambda d: bh.glm("y ~ x + g", d, family="gamma", link="log", weights="w"),
    "rq": lambda d: bh.rq("y ~ x + g", d, tau=0.3),
    "rlm": lambda d: bh.rlm("y ~ x + g", d),
    "rlm-mm": lambda d: bh.rlm("y ~ x", d, method="mm"),
    "nls": lambda d: bh.nls("y ~ a * exp(x * z)", d.drop(columns="x"), start={"a": 5, "x": 0.1}),
}
COVARIANCES = [
    *({"kind": kind} for kind in ("HC0", "HC1", "HC2", "HC3", "HC4", "HAC")),
    *({"kind": kind, "cluster": "firm"} for kind in ("CR1", "CR2", "CR3")),
    {"cluster": ["firm", "count"]},
]


def make_table(size):
    rng = np.random.default_rng(size)
    table = pd.DataFrame({"x": rng.normal(size=size), "z": rng.normal(size=size), "w": rng.uniform(1, 2, size)})
    table = table.assign(g=rng.choice(["<b>", "b", "c"], size), flag=rng.random(size) < 0.5, t=np.arange(size))
    return table.assign(
        y=np.exp(2 + table.x / 5 + rng.normal(0, 0.2, size)), count=rng.integers(0, 5, size), firm=table.t // 10
    )


def answers(fit, new):
    """Each is a table, text, or the refusal that the fit itself gives."""
    calls = [
        fit.table,
        lambda: fit.vcov,
        lambda: repr(fit),
        lambda: fit.estimate("x / 2, x^2"),
        lambda: vars(fit.test("x = 0.1")).__repr__(),
        lambda: fit.predict(new).to_frame(),
        lambda: fit.predict(new, interval="confidence"),
        lambda: fit.predict(new, interval="prediction"),
        lambda: fit.means("g").pairs() if hasattr(fit, "means") else "",
        lambda: bh.report([fit]).to_markdown(),
    ]
    for call in calls:
        try:
            yield call()
        except bh.BetahatError as error:
            yield str(error)


def assert_answers_alike(loaded, fit, new):
    for found, expected in zip(answers(loaded, new), answers(fit, new), strict=True):
        if isinstance(expected, str):
            assert found == expected
        else:
            pd.testing.assert_frame_equal(found, expected, check_exact=True)


def through_a_file(fit, path):
    fit.save(path)
    return bh.load(path)


@pytest.mark.parametrize("model", MODELS)
def test_a_loaded_fit_answers_exactly_as_before(model, tmp_path):
    table, path = make_table(120), tmp_path / "fit.json"
    fit = MODELS[model](table)
    assert_answers_alike(through_a_file(through_a_file(fit, path), path), fit, table[:5])
    with pytest.raises(bh.DataError, match="saved fit holds none"):
        _ = bh.load(path).residuals
    for covariance in COVARIANCES:
        try:
            robust = fit.robust(**covariance)
        except bh.BetahatError:
            continue
        assert_answers_alike(through_a_file(robust, path), robust, table[:5])


@pytest.mark.parametrize("model", ["lm", "aliased", "restricted", "gls"])
def test_a_loaded_fit_keeps_its_anova(model, tmp_path):
    fit = MODELS[model](make_table(120))
    pd.testing.assert_frame_equal(through_a_file(fit, tmp_path / "fit.json").anova(), fit.anova(), check_exact=True)


def numbers_in(value):
    if isinstance(value, (dict, list)):
        return [
            number for item in (value.values() if isinstance(value, dict) else value) for number in numbers_in(item)
        ]
    return [value] if isinstance(value, (int, float)) else []


@pytest.mark.parametrize("model", MODELS)
def test_a_file_holds_no_rows(model, tmp_path):
    counts = []
    for table in map(make_table, (120, 360)):
        MODELS[model](table).save(path := tmp_path / "fit.json")
        numbers = numbers_in(json.loads(path.read_text()))
        assert not {*table.y, *table.x} & set(numbers)
        counts.append(len(numbers))
    assert counts[1] < counts[0] + 100


def changed(content, **changes):
    saved = {**json.loads(content), **changes}
    return json.dumps({**saved, "sha256": digest(saved["design"], saved["fit"])})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content[:-50], "damaged"),
        (lambda content: content.replace('"nobs":120', '"nobs":121'), "checksum"),
        (lambda content: changed(content, version=4), "version 4.*Upgrade"),
        (lambda content: changed(content, fit={"kind": "os.system"}), "unknown kind"),
        (lambda content: changed(content, fit=3), "damaged"),
        (lambda content: "x,y\n1,2\n", "not a saved betahat fit"),
        (lambda content: "", "not a saved betahat fit"),
    ],
)
def test_a_damaged_or_newer_file_is_a_clear_error(change, message, tmp_path):
    MODELS["lm"](make_table(120)).save(path := tmp_path / "fit.json")
    path.write_text(change(path.read_text()))
    with pytest.raises(bh.DataError, match=message):
        bh.load(path)


def test_a_gls_file_without_its_optional_keys_has_the_df_of_the_mean_and_a_plain_chi_square(rng, tmp_path):
    path, x = tmp_path / "fit.json", rng.uniform(1, 9, 30)
    bh.gls("y ~ x", {"x": x, "y": x * rng.normal(size=30)}, cov=bh.PowerVariance("x")).save(path)
    saved = json.loads(path.read_text())["fit"]
    del saved["sigma_power"], saved["log_variance_errors"]
    path.write_text(changed(path.read_text(), fit=saved))
    fit = bh.load(path)
    rows = [fit.predict({"x": 3.0}, kind).iloc[0] for kind in ("prediction", "confidence")]
    np.testing.assert_allclose(*((row.upper - row.estimate) / row.se for row in rows))
    np.testing.assert_allclose(fit.test_sigma2(fit.sigma2 / 2).statistic, 2 * saved["sigma_df"])


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "fit.json").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(bh.BetahatError, match="No space"):
        MODELS["lm"](make_table(120)).save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_a_fit_is_not_saved_over_its_data(tmp_path):
    make_table(120).to_csv(path := tmp_path / "data.csv")
    with pytest.raises(bh.BetahatError, match="is an input"):
        bh.lm("y ~ x", path).save(path)


def test_box_cox_saves_its_fit_and_a_collection_says_what_to_save(penguins, tmp_path):
    found = bh.boxcox("body_mass_g ~ flipper_length_mm", penguins)
    found.save(tmp_path / "fit.json")
    assert bh.load(tmp_path / "fit.json").coef.equals(found.fit.coef)
    with pytest.raises(bh.BetahatError, match=r"fits\[key\]"):
        bh.lm("body_mass_g ~ flipper_length_mm", penguins, by="species").save(tmp_path / "fits.json")
