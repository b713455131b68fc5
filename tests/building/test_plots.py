import io

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import betahat as bh

MASS = "body_mass_g ~ flipper_length_mm + species * sex"
LINE = "body_mass_g ~ flipper_length_mm"
POWER = "body_mass_g ~ a * flipper_length_mm^b"
PLOTS = {
    "coefficients": lambda d, ax: bh.lm(MASS + " + I(2 * flipper_length_mm)", d).plot_coefficients(ax=ax),
    "curve": lambda d, ax: bh.lm(MASS, d).plot_fit(by="species", ax=ax),
    "glm curve": lambda d, ax: bh.glm("sex ~ body_mass_g", d, family="binomial").plot_fit(ax=ax),
    "ridge curve": lambda d, ax: bh.ridge(MASS, d).plot_fit(ax=ax),
    "nls": lambda d, ax: bh.nls(POWER, d, start={"a": 0.02, "b": 2.3}).plot(ax=ax),
    "added variable": lambda d, ax: bh.lm(MASS, d).plot_added_variable("flipper_length_mm", ax=ax),
    "means": lambda d, ax: bh.lm(MASS, d).means("species", by="sex").plot(ax=ax),
    "region": lambda d, ax: bh.lm(LINE, d).confidence_region("Intercept, flipper_length_mm").plot(ax=ax),
    "boxcox": lambda d, ax: bh.boxcox(MASS, d).plot(ax=ax),
    "subsets": lambda d, ax: bh.select(MASS, d).plot(ax=ax),
    "steps": lambda d, ax: bh.select(MASS, d, method="forward", criterion="p_value").plot(ax=ax),
    "ridge": lambda d, ax: bh.ridge(MASS, d).plot(ax=ax),
    "residuals": lambda d, ax: bh.rq(LINE, d).plot(ax=ax),
}


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def rendered(figure):
    figure.savefig(io.BytesIO(), dpi=30)
    return figure


@pytest.mark.parametrize("name", PLOTS)
def test_a_plot_draws_on_the_axes_given(penguins, name):
    figure, ax = plt.subplots()
    assert rendered(PLOTS[name](penguins, ax)) is figure
    assert figure.axes == [ax]
    assert ax.has_data()
    assert ax.get_xlabel()


def test_panels_label_the_outlier_by_its_index(penguins):
    d = penguins.set_axis([f"$bird_{i}^$" for i in penguins.index])
    d.loc["$bird_9^$", "body_mass_g"] = 9000
    figure = rendered(bh.lm(LINE, d).plot())
    assert len(figure.axes) == 4
    for ax in figure.axes:
        assert r"\$bird_9^\$" in [label.get_text() for label in ax.texts]


def test_panels_take_four_axes_or_split_one(penguins):
    fit = bh.lm(LINE, penguins)
    assert len(fit.plot(ax=plt.subplots(2, 2)[1]).axes) == len(fit.plot(ax=plt.subplots()[1]).axes) == 4
    with pytest.raises(bh.BetahatError, match="4 panels"):
        fit.plot(ax=plt.subplots(2)[1])


def test_curve_and_bands_are_the_predictions(penguins):
    fit = bh.lm("body_mass_g ~ poly(flipper_length_mm, 2)", penguins)
    lines = fit.plot_fit(level=0.9).axes[0].lines
    expected = fit.predict({"flipper_length_mm": lines[0].get_xdata()}, "prediction", 0.9)
    assert_allclose([line.get_ydata() for line in lines], expected[["estimate", "lower", "upper"]].T)


def test_added_variable_plot_shows_both_sets_of_residuals(penguins):
    d = penguins.dropna()
    shown = bh.lm(MASS, d).plot_added_variable("flipper_length_mm").axes[0].collections[0].get_offsets()
    expected = [bh.lm(f"{name} ~ species * sex", d).residuals for name in ("flipper_length_mm", "body_mass_g")]
    assert_allclose(shown.T, expected, atol=1e-8)


def test_many_rows_are_a_density_whose_trend_follows_the_tails(rng):
    x = rng.normal(size=200_000)
    figure = rendered(bh.lm("y ~ x", {"x": x, "y": x + 0.3 * x**2 + rng.normal(size=len(x))}).plot())
    assert max(len(marks.get_offsets()) for ax in figure.axes for marks in ax.collections) < 5000
    fitted, smooth = figure.axes[0].lines[-1].get_data()
    assert_allclose(np.interp([-2.7, 0.3, 3.3], fitted, smooth), [2.4, -0.3, 2.4], atol=0.15)


@pytest.mark.parametrize(("formula", "rows"), [("y ~ 1", 30), ("y ~ x", 2), ("I(2 * x) ~ x", 30), ("y ~ 1", 6000)])
def test_degenerate_fits_still_draw(rng, formula, rows):
    d = pd.DataFrame(rng.normal(size=(rows, 2)), columns=["x", "y"])
    assert len(rendered(bh.lm(formula, d).plot()).axes) == 4


def test_unknown_names_get_a_suggestion(penguins):
    fit = bh.lm(MASS, penguins)
    for call in (fit.plot_fit, fit.plot_added_variable):
        with pytest.raises(bh.BetahatError, match="Did you mean 'flipper_length_mm'"):
            call("flipper_length")


@pytest.mark.parametrize("name", ["curve", "means", "boxcox", "ridge"])
@pytest.mark.parametrize("own_axes", [False, True])
def test_a_legend_is_beside_the_data_and_inside_the_figure(penguins, name, own_axes):
    figure = PLOTS[name](penguins, plt.subplots()[1] if own_axes else None)
    figure.canvas.draw()
    box, ax = figure.axes[0].get_legend().get_window_extent(), figure.axes[0]
    assert ax.get_window_extent().x1 <= box.x0 and box.x1 <= figure.bbox.x1 + 1


def test_an_event_study_runs_along_its_periods(rng):
    unit, period = np.divmod(np.arange(200), 5)
    d = pd.DataFrame({"unit": unit, "t": 2 * period - 4, "treat": unit % 2, "x": rng.normal(size=200)})
    fit = bh.lm("y ~ x + i(t, treat, ref=-2) | unit + t", d.assign(y=d.treat * (d.t >= 0) + rng.normal(size=200)))
    event, others = rendered(fit.plot_coefficients()).axes
    assert_allclose(event.lines[0].get_xydata().T, [[-4, -2, 0, 2, 4], np.insert(fit.coef.filter(like="treat"), 1, 0)])
    assert event.get_xlabel() == "t (reference: -2)" and event.get_ylabel().startswith("effect on y")
    assert [label.get_text() for label in others.get_yticklabels()] == ["x"]
    assert len(fit.plot_coefficients(drop="x").axes) == len(fit.plot_coefficients(keep="t[*").axes) == 1


def test_coefficients_are_chosen_relabelled_and_drawn_as_ratios(penguins):
    fit = bh.glm("sex ~ bill_depth_mm + species + C(row)", penguins.assign(row=np.arange(344) // 12), family="binomial")
    (ax,) = rendered(fit.plot_coefficients(drop="species", labels={"bill_depth_mm": "Depth"}, ratio=True)).axes
    assert [label.get_text() for label in ax.get_yticklabels()] == ["Depth"]
    assert ax.get_xscale() == "log" and ax.get_xlabel().startswith("odds ratio of sex = male")
    assert_allclose(ax.collections[1].get_offsets()[0, 0], np.exp(fit.coef["bill_depth_mm"]))


def test_the_selection_plot_names_its_models(penguins):
    found = bh.select(MASS, penguins)
    assert found.best.formula.partition("~ ")[2] in [
        label.get_text() for label in found.plot().axes[0].get_yticklabels()
    ]


def test_a_balanced_design_has_no_stripe_of_leverages(rng):
    fit = bh.lm("y ~ g", {"g": list("abc") * 8, "y": rng.normal(size=24)})
    assert_allclose(fit.plot().axes[3].collections[0].get_offsets().T, [range(24), fit.influence().cooks_d])
