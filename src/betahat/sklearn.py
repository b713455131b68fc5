"""betahat's least squares as a scikit-learn estimator."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.arrays import Array
from betahat.errors import DataError, import_extra
from betahat.formula.parts import parse_formula
from betahat.formula.syntax import quote
from betahat.inference.estimates import Space
from betahat.models.linear.fit import LinearFit
from betahat.models.linear.lm import lm
from betahat.runtime.threads import EntryPoints

if not TYPE_CHECKING:
    import_extra("sklearn", "sklearn")
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data


class LinearModel(EntryPoints, RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """Least squares for pipelines and cross-validation. `fit_` is the betahat fit, with all its inference.

    Unlike `fit_.predict`, `predict` gives a number for a row that is not estimable, as scikit-learn requires: that of
    the solution with aliased coefficients at 0.

    Parameters
    ----------
    formula
        A right-hand side such as "x + poly(z, 2) + g", over a DataFrame's columns. By default every column is a term.
        A left side may name the response, but not transform it.
    fit_intercept
        Whether the model has an intercept.
    robust
        The kind of sandwich covariance for `fit_`, such as "HC3".
    """

    def __init__(self, formula: str | None = None, *, fit_intercept: bool = True, robust: str | None = None) -> None:
        self.formula = formula
        self.fit_intercept = fit_intercept
        self.robust = robust

    def _table(self, X: Any, reset: bool) -> dict[str, Any]:
        if self.formula is not None and hasattr(X, "columns"):
            validate_data(self, X, reset=reset, skip_check_array=True)
            # A pandas column goes without its labels, since scikit-learn matches rows by position.
            return {str(name): getattr(X[name], "array", X[name]) for name in X.columns}
        array = validate_data(self, X, reset=reset, dtype=np.float64)
        names = getattr(self, "feature_names_in_", [f"x{j + 1}" for j in range(array.shape[1])])
        return dict(zip(names, array.T.copy() if reset else array.T, strict=True))

    def _sides(self, table: dict[str, Any], target: Array) -> tuple[str, str]:
        """The name to give `y`, and the formula's right side."""
        text = "." if self.formula is None else self.formula
        parsed = parse_formula(text if "~" in text else f"~ {text}")
        if parsed.left is None:
            name = "y"
            while name in table:
                name += "_"
            return name, parsed.right_text
        if parsed.left.kind != "name":
            raise parsed.left.error(
                "scikit-learn predicts and scores y as it is given. Leave out this left side, and transform y with "
                "sklearn.compose.TransformedTargetRegressor."
            )
        name = parsed.left.value
        if name in table and not np.array_equal(np.asarray(table[name]), column_or_1d(target)):
            raise parsed.left.error("This column of X differs from y, which is the response. Leave out the left side.")
        return name, parsed.right_text

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> LinearModel:
        """Fit `y` on the columns of `X` by least squares, with `sample_weight` as inverse variances."""
        target = validate_data(self, y=y, y_numeric=True)
        table = self._table(X, reset=True)
        response, terms = self._sides(table, target)
        weights = None if sample_weight is None else np.array(sample_weight, np.float64)
        if weights is not None and weights.ndim != 1:
            raise DataError("sample_weight must hold one weight for each row.")
        data = {**table, response: np.array(column_or_1d(target), np.float64)}
        fit = lm(f"{quote(response)} ~ {terms}", data, weights=weights, intercept=self.fit_intercept)
        self.fit_ = fit.robust(self.robust) if self.robust else fit
        coef, first = np.nan_to_num(fit.coef.to_numpy()), int(fit.design.plan.intercept)
        self.intercept_, self.coef_ = float(coef[0]) if first else 0.0, coef[first:]
        return self

    def predict(self, X: Any) -> Array:
        """The fitted mean for each row of `X`."""
        check_is_fitted(self)
        return np.asarray(_with_aliased_at_zero(self.fit_).predict(self._table(X, reset=False)))


def _with_aliased_at_zero(fit: LinearFit) -> LinearFit:
    """The fit with its arbitrary choice among equally good solutions taken as the truth."""
    estimates = fit.estimates
    if not estimates.aliased.size:
        return fit
    working = Space.determined(fit.design.schema.basis.to_working(estimates.user.coef), estimates.working.root)
    return replace(fit, estimates=replace(estimates, working=working))
