"""The fit of `iv`: its first stages, the tests of its instruments, and inference under weak instruments."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from betahat.arrays import Array, label_index
from betahat.data.source import Source
from betahat.design.absorbed import AbsorbedDesign, absorb
from betahat.design.build import without_redundant_references
from betahat.design.instruments import columns_of, first_stage_design
from betahat.errors import BetahatError, check_probability, listing, warn
from betahat.inference.covariance import Covariance
from betahat.inference.distributions import Test
from betahat.inference.estimates import Estimates
from betahat.inference.level_effects import LevelEffects
from betahat.inference.prediction import Predictor
from betahat.inference.sandwich.robust import Request
from betahat.inference.sandwich.scores import Scores
from betahat.inference.statements import by_name
from betahat.linalg.least_squares import length
from betahat.linalg.panels import take_rows
from betahat.linalg.rows import Block
from betahat.models.absorbed.effects import AbsorbedEffects
from betahat.models.absorbed.linear import fit_absorbed
from betahat.models.base.formula_fit import FormulaFit
from betahat.models.base.protocols import Description
from betahat.models.iv import strength
from betahat.models.iv.estimation import residual_sigma
from betahat.models.iv.instrument_tests import InstrumentTests
from betahat.models.iv.reduced_form import ReducedForm
from betahat.models.iv.weak import WeakInstruments
from betahat.models.linear.fit import LinearFit
from betahat.models.linear.solver import fit_design
from betahat.present.caption import covariance_facts
from betahat.present.numbers import number, proportion
from betahat.present.table import result_table

if TYPE_CHECKING:
    import pandas as pd

    from betahat.resampling.draws import Resampler


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class IvFit(FormulaFit):
    """An instrumental-variables fit. Its fitted values and residuals use the endogenous columns as observed."""

    method: str
    """The estimator: "2sls" or "liml"."""
    kappa: float
    """The κ of the k-class estimator, which is 1 for two-stage least squares."""
    instruments: tuple[str, ...]
    """The columns of the excluded instruments that are not aliased."""
    instrument_tests: InstrumentTests
    """The tests behind `diagnose` and `anderson_rubin`, under the fit's covariance."""
    _coef: Array
    _basis: Array
    _total_norm: float
    _saved_stages: Mapping[str, LinearFit] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "estimates", self._with_weak_pivot())

    def _with_weak_pivot(self) -> Estimates:
        estimates, pivot = self.estimates, None
        place = estimates.names.index(self.endogenous[0]) if len(self.endogenous) == 1 else None
        if place is not None and self.sigma > 0 and estimates.estimable[place]:
            loadings = take_rows(estimates.user.root, np.array([place]))[0]
            pivot = WeakInstruments(self.instrument_tests, self._strong_f, estimates.user.coef[place], loadings)
        return replace(estimates, known_covariance=replace(estimates.covariance, pivot=pivot))

    @property
    def endogenous(self) -> list[str]:
        """The endogenous columns that are not aliased."""
        return list(self.instrument_tests.names)

    @property
    def rss(self) -> float:
        """The residual sum of squares."""
        return length(self.instrument_tests.residual) * length(self.instrument_tests.residual)

    @property
    def sigma(self) -> float:
        """The root of RSS / (n - r)."""
        return residual_sigma(length(self.instrument_tests.residual), self.df_resid)

    @property
    def r2(self) -> float:
        """1 - RSS / TSS. It can be negative, since the estimate does not minimise RSS."""
        return self._share_explained(self._total_norm)

    def _share_explained(self, total_norm: float) -> float:
        return 1 - (length(self.instrument_tests.residual) / total_norm) ** 2 if total_norm else math.nan

    def block_residuals(self, block: Block) -> Array:
        """y - Xβ in a block of rows."""
        return np.asarray(block.target - block.x.times(self._coef)) if self.sigma != 0 else np.zeros(block.size)

    def _reduced_form(self) -> ReducedForm:
        self.design.source  # noqa: B018 (a saved fit raises here)
        assert self.instrument_tests.form is not None
        return self.instrument_tests.form

    def scores(self) -> Scores:
        """Those of the second stage, whose columns also give the leverages of HC2 to HC4, CR2 and CR3."""
        classical = Covariance(self.sigma, self.df_resid, noise=self.estimates.covariance.noise)
        return self._reduced_form().scores(self._basis, self.instrument_tests.residual, classical)

    def robust(
        self,
        kind: str | None = None,
        cluster: Any = None,
        lags: int | None = None,
        *,
        time: Any = None,
        group: Any = None,
        strata: Any = None,
    ) -> Self:
        """The same fit with a sandwich covariance, which the first stages and the instruments' tests then use too.

        Parameters
        ----------
        kind, cluster, lags, time, group, strata
            As in `Fit.robust`.
        """
        fit = super().robust(kind, cluster, lags, time=time, group=group, strata=strata)
        request = Request(kind, cluster, lags, time, group, strata).checked(self.has_sampling_weights)
        return replace(fit, instrument_tests=self.instrument_tests.under(request))

    def predictor(
        self, new: Any, interval: str | None, level: float, weights: Any, scale: str | None
    ) -> tuple[Predictor, Source | None]:
        """Weak instruments are looked for now, since that may take a pass over the rows of its own."""
        predictor, source = super().predictor(new, interval, level, weights, scale)
        if interval == "confidence" and self._weak_columns() and self.instrument_tests.anderson_rubin:
            return predictor, source
        plain = replace(predictor.estimates.covariance, pivot=None)
        return replace(predictor, estimates=replace(predictor.estimates, known_covariance=plain)), source

    def resampler(self) -> Resampler:
        """What repeats both stages on resampled rows."""
        from betahat.models.iv.resampling import pairs_resampler

        if self.design.absorbed is not None:
            self.refuse("bootstrap()", "effects that are not absorbed. Use robust(), or C() terms")
        if self._weak_columns():
            warn("The bootstrap is not valid under weak instruments. Use anderson_rubin() and anderson_rubin_set().")
        return pairs_resampler(self._reduced_form(), self.design, self.estimates, self.method)

    @cached_property
    def _first_stages(self) -> dict[str, LinearFit]:
        joint, request = self._reduced_form().design, self.instrument_tests.request
        fits = {}
        for name in self.endogenous:
            design = first_stage_design(joint, name)
            if design.plan.absorbed:
                fit: LinearFit = fit_absorbed(without_redundant_references(design, absorb))
            else:
                fit = fit_design(without_redundant_references(design, lambda same: same))
            fit = replace(fit, has_sampling_weights=self.has_sampling_weights)
            fits[name] = fit if request is None else fit.robust(**vars(request))
        return fits

    @property
    def first_stage(self) -> dict[str, LinearFit]:
        """Each endogenous column's fit on the instruments and the controls, with the same rows and covariance."""
        return dict(self._first_stages if self._saved_stages is None else self._saved_stages)

    def with_first_stages(self) -> Self:
        """The fit holding its first stages, as a saved one does since it cannot fit them later."""
        return replace(self, _saved_stages=self.first_stage)

    def diagnose(self) -> pd.DataFrame:
        """Tests of the instruments, in their robust forms after `robust`.

        - `weak[x]`: the instruments' F in the first stage of x. With several endogenous columns it is Sanderson and
          Windmeijer's conditional F.
        - `wu_hausman`: a small p-value says that least squares is inconsistent.
        - `sargan`: a small p-value says that the instruments disagree with each other. Its robust form is Hansen's J.
        """
        own = self.instrument_tests
        tests = {f"weak[{name}]": test for name, test in zip(own.names, own.weak, strict=True)}
        tests |= {"wu_hausman": own.wu_hausman, "sargan": own.sargan}
        columns = {
            "statistic": [test.statistic for test in tests.values()],
            "df": [float(test.df[0]) for test in tests.values()],
            "den_df": [test.df[1] if len(test.df) > 1 else math.nan for test in tests.values()],
            "p_value": [test.p_value for test in tests.values()],
        }
        empty = {
            "wu_hausman": "the instruments explain the endogenous columns wholly",
            "sargan": "there are no more instruments than endogenous columns",
        }
        reasons = {
            name: "the data leave too little to estimate its variance" if test.df[0] else empty[name]
            for name, test in tests.items()
            if math.isnan(test.statistic)
        }
        notes = [
            f"weak: the instruments' first-stage F, which should be at least {self._strong_f:g}.",
            "wu_hausman: a small p-value says that least squares is inconsistent.",
            f"sargan: {'a robust form, in which ' * own.is_robust}a small p-value says that the instruments disagree.",
        ]
        if self.design.absorbed is not None and not own.is_robust:
            notes.append("Sargan's p-value allows for the degrees of freedom that the absorbed effects take.")
        facts, index = covariance_facts(self.covariance_kind), label_index(tuple(tests), "test")
        return result_table(columns, index, "Tests of the instruments", facts=facts, notes=notes, reasons=reasons)

    def anderson_rubin(self, value: Any = 0) -> Test:
        """Anderson and Rubin's test of the endogenous coefficients, which holds its level however weak the instruments.

        It is the test of the instruments in the regression of y - X `value`, under the fit's covariance.

        Parameters
        ----------
        value
            One number for all endogenous columns, a number for each, or a dict by name in which the others are 0.
        """
        own = self.instrument_tests
        if not own.names:
            raise BetahatError("Every endogenous column is aliased, so there is no coefficient to test.")
        is_single = not isinstance(value, Mapping) and not np.ndim(value)
        values = by_name([value] * len(own.names) if is_single else value, own.names, "value")
        if values.ndim > 1:
            raise BetahatError("value must hold one number for each endogenous column. Test one set at a time.")
        return own.joint_anderson_rubin(values) if own.anderson_rubin is None else own.anderson_rubin.test(values[0])

    def anderson_rubin_set(self, level: float = 0.95) -> list[tuple[float, float]]:
        """The values of the one endogenous coefficient that are not rejected, as `(lower, upper)` pairs.

        The set is unbounded where the instruments are too weak to tell, and empty where they disagree with each other.

        Parameters
        ----------
        level
            The confidence level.
        """
        check_probability("level", level)
        if (test := self.instrument_tests.anderson_rubin) is None:
            self.refuse("anderson_rubin_set()", "exactly one endogenous column. Use anderson_rubin(values)")
        if (found := test.confidence_set(level)) is None:
            raise BetahatError(
                f"The instruments cannot be tested under this covariance ({self.covariance_kind}): they are too many "
                "for the rows or clusters. Use fewer instruments, or another covariance."
            )
        return found

    @property
    def _strong_f(self) -> float:
        return strength.strong_f(len(self.instruments), self.method)

    def _weak_columns(self) -> list[str]:
        own = self.instrument_tests
        return [name for name, test in zip(own.names, own.weak, strict=True) if test.statistic < self._strong_f]

    def table_notes(self, level: float) -> list[str]:
        """What the instruments' strength means for the p-values and limits at this confidence `level`."""
        own = self._notes_on_strength(level) if self.sigma > 0 and self.endogenous else []
        return [*own, *super().table_notes(level)]

    def _notes_on_strength(self, level: float) -> list[str]:
        own = self.instrument_tests
        weakest = self.statistics()["first_stage_f"]
        covariance, name = self.estimates.covariance, own.names[0]
        if isinstance(covariance.pivot, WeakInstruments) and self._weak_columns():
            affected = covariance.pivot.affected(self.estimates.user.root, covariance) & self.estimates.estimable
            others = [other for other in compress(self.estimates.names, affected) if other != name]
            pieces = self.anderson_rubin_set(level)
            return strength.anderson_rubin_used(name, others, weakest, self._strong_f, pieces, level)
        if weak := self._weak_columns():
            return [strength.several_weak(weak, self._strong_f)]
        if math.isnan(weakest):
            return [strength.untested(min(test.statistic for test in replace(own, is_robust=False, saved=None).weak))]
        return []

    @property
    def model_name(self) -> str:
        """The model and its estimator in words."""
        return f"Instrumental variables ({self.method.upper()})"

    def statistics(self) -> dict[str, float]:
        """`sigma`, `r2`, and `first_stage_f`, which is the smallest where there are several."""
        weakest = np.min([test.statistic for test in self.instrument_tests.weak] or math.nan)
        return {"sigma": self.sigma, "r2": self.r2, "first_stage_f": float(weakest)}

    def describe(self) -> Description:
        """The summary's lines on the instruments and the first stages."""
        described, own = super().describe(), self.instrument_tests
        endogenous = [self.estimates.names[j] for j in columns_of(self.design.schema.layout, "endogenous")]
        described.facts.append(f"Endogenous: {listing(endogenous)}. Instruments: {listing(self.instruments)}")
        words = [f"sigma = {number(self.sigma)} on {self.df_resid:,} df"]
        shares = {"R2": self.r2, "within R2": self.statistics().get("within_r2", math.nan)}
        words += [f"{name} = {proportion(value)}" for name, value in shares.items() if not math.isnan(value)]
        words += [f"kappa = {number(self.kappa, 6)}"] * (self.method == "liml")
        title = "First stage of" if len(own.names) == 1 else "Conditional first stage of"
        stages = [f"{title} {name}: {test}" for name, test in zip(own.names, own.weak, strict=True)]
        return replace(described, statistics=["   ".join(words), *stages])


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AbsorbedIvFit(AbsorbedEffects, IvFit):
    """An instrumental-variables fit with absorbed effects. `r2` is that of the dummy columns."""

    design: AbsorbedDesign
    level_effects: LevelEffects
    _within_norm: float

    @property
    def within_r2(self) -> float:
        """1 - RSS over the sum of squares that the effects alone leave."""
        return self._share_explained(self._within_norm)

    def statistics(self) -> dict[str, float]:
        """Those of any IV fit, and `within_r2`."""
        return super().statistics() | {"within_r2": self.within_r2}
