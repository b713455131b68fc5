"""Files of format 1 stay readable. They were written from these calls, and are never written again."""

from pathlib import Path

import pandas as pd
import pytest

import betahat as bh

FOLDER = Path(__file__).parent / "format_1"
FORMULA = "body_mass_g ~ flipper_length_mm + species"
MODELS = {
    "lm": lambda d: bh.lm(
        "log(body_mass_g) ~ poly(flipper_length_mm, 2) + ns(bill_depth_mm, df=2) + species * island", d
    ),
    "lm-cr2": lambda d: bh.lm(f"{FORMULA} + scale(year)", d, weights="year").robust("CR2", cluster="bill_depth_mm"),
    "lm-restricted": lambda d: bh.lm(FORMULA, d, restrict="flipper_length_mm = 40").robust("HC3"),
    "gls-ar1": lambda d: bh.gls(FORMULA, d, cov=bh.AR1(group="island")),
    "gls-exchangeable": lambda d: bh.gls(FORMULA, d, cov=bh.Exchangeable("sex")),
    "gls-groups": lambda d: bh.gls(FORMULA, d, cov=bh.GroupVariances("species")),
    "gls-power": lambda d: bh.gls(FORMULA, d, cov=bh.PowerVariance("bill_depth_mm")),
    "ridge": lambda d: bh.ridge(FORMULA, d, penalty=2),
    "glm": lambda d: bh.glm(FORMULA, d, family="negative_binomial"),
    "glm-separated": lambda d: bh.glm("I(island == 'Dream') ~ flipper_length_mm + species", d, family="binomial"),
    "rq": lambda d: bh.rq("body_mass_g ~ bill_length_mm", d, tau=0.3),
    "rlm": lambda d: bh.rlm(FORMULA, d),
    "nls": lambda d: bh.nls("body_mass_g ~ a * (flipper_length_mm / 200)^b", d, start={"a": 4000, "b": 2}),
}


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
@pytest.mark.parametrize("model", MODELS)
def test_a_file_of_format_1_answers_as_a_new_fit_does(model, penguins):
    loaded, fit = bh.load(FOLDER / f"{model}.json"), MODELS[model](penguins)
    assert repr(loaded).splitlines()[0] == repr(fit).splitlines()[0]
    pd.testing.assert_frame_equal(loaded.table(), fit.table())
    pd.testing.assert_series_equal(loaded.predict(penguins), fit.predict(penguins))
