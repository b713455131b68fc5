"""Instrumental-variables regression."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from betahat.design.absorbed import AbsorbedDesign, absorb
from betahat.design.build import build_design, without_redundant_references, without_reference
from betahat.design.design import Design
from betahat.design.instruments import columns_of, structural_design
from betahat.design.planning import check_argument_order
from betahat.errors import FormulaError, check_choice
from betahat.formula.parts import IV_FORM, parse_formula, without_instruments
from betahat.inference.covariance import Covariance
from betahat.inference.level_effects import LevelEffects
from betahat.linalg.bordered import to_dense
from betahat.linalg.least_squares import length
from betahat.models.base.formula_fit import target_estimates
from betahat.models.base.survey import one_kind_of_weights, with_sampling_weights
from betahat.models.iv.estimation import k_class, residual_sigma
from betahat.models.iv.fit import AbsorbedIvFit, IvFit
from betahat.models.iv.instrument_tests import InstrumentTests
from betahat.models.iv.reduced_form import ReducedForm


def iv(formula: str, data: Any, *, method: str = "2sls", weights: Any = None, sampling_weights: Any = None) -> IvFit:
    """Fit a linear model in which some regressors are correlated with the error, using instruments that are not.

    Where one endogenous column is weakly instrumented, its p-value and limits are Anderson and Rubin's.

    Parameters
    ----------
    formula
        "y ~ w | x ~ z1 + z2", for controls w, endogenous x and instruments z. Write 1 for w if there are no controls.
        Absorbed effects stand in between: "y ~ w | firm + year | x ~ z".
    data
        A table, a file or several, a LazyFrame or a Dask DataFrame.
    method
        "2sls" for two-stage least squares, or "liml" for limited-information maximum likelihood, which has less bias
        where the instruments are many or weak.
    weights
        Inverse variances: a column's name or an array.
    sampling_weights
        A survey's weights, which give the same coefficients as `weights` with a design-based covariance.

    Examples
    --------
    >>> fit = bh.iv("body_mass_g ~ sex | flipper_length_mm ~ species", "examples/penguins.csv")
    >>> fit.endogenous, list(fit.diagnose().index)
    (['flipper_length_mm'], ['weak[flipper_length_mm]', 'wu_hausman', 'sargan'])
    """
    method = method.lower() if isinstance(method, str) else method
    check_choice("method", method, ("2sls", "liml"))
    if not isinstance(formula, str):
        check_argument_order(data)
        raise FormulaError(f"iv() takes a formula and its data: {IV_FORM}.")
    if (parsed := parse_formula(formula)).instruments is None:
        raise without_instruments(parsed)
    weights = one_kind_of_weights(weights, sampling_weights)
    joint = build_design(formula, data, weights=weights, parts=("instruments", "absorbed"))
    joint = without_redundant_references(joint, absorb) if joint.plan.absorbed else joint
    fit = _fit(_without_endogenous_references(joint), method)
    return fit if sampling_weights is None else with_sampling_weights(fit)


def _without_endogenous_references(joint: Design) -> Design:
    """As `without_redundant_references`, but the instruments have no say in whether a column is redundant."""
    for reference in joint.plan.references_with_columns("endogenous"):
        trial = without_reference(joint, reference)
        trial = absorb(trial) if trial.plan.absorbed else trial
        if structural_design(trial).factorise().rank == structural_design(joint).factorise().rank:
            joint = trial
    return joint


def _fit(joint: Design, method: str) -> IvFit:
    form, design = ReducedForm.of(joint), structural_design(joint)
    factor, schema = design.factorise(), design.schema
    found = k_class(form, factor.kept, method)
    df = form.nobs - form.absorbed - found.root.shape[1]
    sigma = residual_sigma(length(found.residual), df)
    covariance = Covariance(sigma, df, meat=found.meat, noise=form.solution.noise)
    estimates = target_estimates(design, replace(factor, root=found.root), found.coef, covariance)

    # The tests are about the user's own columns, not the centred ones.
    coordinates = form.coordinates(columns_of(joint.schema.layout, "exogenous", "endogenous"))
    named = np.setdiff1d(columns_of(schema.layout, "endogenous"), estimates.aliased)
    beyond = coordinates[form.controls :]
    tests = InstrumentTests(
        names=tuple(schema.names[j] for j in named),
        coordinates=np.column_stack([schema.basis.raw_columns(beyond[:, :-1])[:, named], beyond[:, -1]]),
        residual=found.residual,
        instruments=form.instruments,
        df=form.nobs - form.absorbed - form.controls - form.instruments,
        form=form,
    )
    instruments = [j for j in columns_of(joint.schema.layout, "instrument") if form.factor.kept[j]]
    fields: dict[str, Any] = {
        "estimates": estimates,
        "nobs": form.nobs,
        "df_resid": df,
        "method": method,
        "kappa": found.kappa,
        "instruments": tuple(joint.schema.names[j] for j in instruments),
        "instrument_tests": tests,
        "_coef": found.coef,
        "_basis": found.basis,
    }
    response = coordinates[:, -1]
    if isinstance(design, AbsorbedDesign):
        fields |= {"_total_norm": design.total_norm, "_within_norm": length(response)}
        return AbsorbedIvFit(design=design, level_effects=LevelEffects.of(design, estimates.working), **fields)
    if (constant := joint.schema.layout.constant) is not None:
        ones = np.append(to_dense(form.factor.triangle) @ constant, 0)
        response = response - ones * (ones @ response / (ones @ ones))
    return IvFit(design=design, _total_norm=length(response), **fields)
