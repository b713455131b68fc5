import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import betahat as bh
from betahat.sklearn import LinearModel

FORMULA = "poly(flipper_length_mm, 2) + species"


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_check_estimator_passes():
    assert {result["status"] for result in check_estimator(LinearModel())} <= {"passed", "skipped"}


@pytest.mark.parametrize("intercept", [True, False])
def test_a_pipeline_agrees_with_linear_regression(intercept, rng):
    X, y, weights = rng.normal(3, 2, (50, 4)), rng.normal(size=50), rng.uniform(1, 3, 50)
    ours, theirs = (
        make_pipeline(StandardScaler(), model).fit(X, y, **{f"{type(model).__name__.lower()}__sample_weight": weights})
        for model in (LinearModel(fit_intercept=intercept), LinearRegression(fit_intercept=intercept))
    )
    np.testing.assert_allclose(ours[-1].coef_, theirs[-1].coef_)
    np.testing.assert_allclose(ours[-1].intercept_, theirs[-1].intercept_)
    np.testing.assert_allclose(ours.predict(X + 1), theirs.predict(X + 1))


@pytest.mark.parametrize("convert", [lambda frame: frame, pl.from_pandas], ids=["pandas", "polars"])
def test_a_formula_reads_a_frames_columns(convert, penguins):
    rows = penguins.dropna()
    X = convert(rows.drop(columns="body_mass_g"))
    model = LinearModel(FORMULA, robust="HC3").fit(X, rows.body_mass_g)
    expected = bh.lm(f"body_mass_g ~ {FORMULA}", rows).robust("HC3")
    np.testing.assert_allclose(model.fit_.se, expected.se)
    np.testing.assert_allclose(model.predict(X), expected.fitted)


def test_a_grid_search_chooses_among_formulas(penguins):
    rows = penguins.dropna().sample(frac=1, random_state=0)
    search = GridSearchCV(LinearModel(), {"formula": ["year", FORMULA]}).fit(rows, rows.body_mass_g)
    assert search.best_params_ == {"formula": FORMULA}


def test_a_left_side_is_the_response_or_is_refused(penguins):
    rows = penguins[["body_mass_g", "flipper_length_mm"]].dropna()
    model = LinearModel("body_mass_g ~ .").fit(rows, rows.body_mass_g)
    np.testing.assert_allclose(model.coef_, np.polyfit(rows.flipper_length_mm, rows.body_mass_g, 1)[:1])
    with pytest.raises(bh.FormulaError, match="TransformedTargetRegressor"):
        LinearModel("log(body_mass_g) ~ flipper_length_mm").fit(rows, rows.body_mass_g)
    with pytest.raises(bh.FormulaError, match="differs from y"):
        LinearModel("flipper_length_mm ~ .").fit(rows, rows.body_mass_g)
