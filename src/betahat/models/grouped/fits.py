"""A collection of fits: one for each group, response or quantile."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.arrays import Array, label_index
from betahat.errors import BetahatError, ChangedDataError, DataError, suggestion
from betahat.inference.functions import Columns
from betahat.inference.scales import require_ratio
from betahat.models.base.fit import Fit
from betahat.models.grouped.fit_arrays import FitArrays
from betahat.models.grouped.joint import JointResponses
from betahat.present.summary import Summarised, Summary, number_grid
from betahat.present.table import result_table

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_SHOWN_FITS, _SHOWN_COLUMNS = 12, 8
_NO_VARIANCE = "There are no more rows than parameters, so no variance can be estimated."


def crossed_index(outer: Any, inner: Any) -> Any:
    """Every pair of keys, in their own order. Built from codes, since `from_product` would sort and hash the keys."""
    import pandas as pd

    levels: Any = []
    codes: Any = []
    for index, places in zip((outer, inner), divmod(np.arange(len(outer) * len(inner)), len(inner) or 1), strict=True):
        levels += index.levels if index.nlevels > 1 else [index]
        codes += [own[places] for own in index.codes] if index.nlevels > 1 else [places]
    return pd.MultiIndex(levels, codes, names=[*outer.names, *inner.names], verify_integrity=False)


def _made(fits: list[Fit | str], place: int) -> Fit:
    if isinstance(fit := fits[place], str):
        raise BetahatError(fit)
    return fit


class Fits(Summarised, Mapping[Any, Fit]):
    """A collection of fits, one for each group, response or quantile. It is a mapping, so `fits[key]` is one fit.

    A fit that could not be made has NaN rows in the tables, and its reason in `stats()`.
    """

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(
        self,
        keys: Any,
        fit: Callable[[int], Any],
        title: str,
        arrays: FitArrays | Callable[[], FitArrays] | None = None,
        joint: Callable[[], JointResponses] | None = None,
    ) -> None:
        """`fit` makes the fit at a place among the `keys`. `arrays` hold all results, or give them when needed."""
        self._keys, self._fit, self._title, self._known_arrays, self._joint = keys, fit, title, arrays, joint

    @cached_property
    def _arrays(self) -> FitArrays | None:
        return self._known_arrays() if callable(self._known_arrays) else self._known_arrays

    @cached_property
    def _joint_responses(self) -> JointResponses:
        if self._joint is None:
            raise BetahatError(
                'manova() needs several responses, as in lm("cbind(y1, y2) ~ x", data), with the classical covariance '
                "and without by=, restrict=, sampling_weights= or absorbed effects."
            )
        return self._joint()

    @staticmethod
    def of(fits: Mapping[Any, Fit], name: str, title: str) -> Fits:
        """A collection of fits that are made already, whose keys are called `name`."""
        import pandas as pd

        return Fits(pd.Index(list(fits), name=name), partial(_made, list(fits.values())), title)

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[Any]:
        yield from self._keys

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __getitem__(self, key: Any) -> Any:
        if key not in self._keys or not isinstance(place := self._keys.get_loc(key), (int, np.integer)):
            known = [str(known) for known in self._keys[:1000]]
            raise KeyError(f"There is no fit for {key!r}. {suggestion(str(key), known)}")
        return self._single(int(place))

    def _single(self, place: int) -> Any:
        if self._arrays is not None and place in self._arrays.reasons:
            raise DataError(self._arrays.reasons[place])
        fit = self._fit(place)
        if self._arrays is not None and not self._arrays.agrees(place, fit):
            raise ChangedDataError
        return fit

    def _each(self, task: Callable[[Any], Any]) -> list[Any]:
        """`task` of each fit, or the reason why it has no result. Where none has one, the first reason is raised."""
        found, errors = [], []
        for place in range(len(self)):
            try:
                found.append(task(self._single(place)))
            except ChangedDataError:
                raise
            except BetahatError as error:
                found.append(str(error))
                errors.append(error)
        if len(errors) == len(self):
            raise errors[0]
        return found

    def robust(
        self,
        kind: str | None = None,
        cluster: str | None = None,
        lags: int | None = None,
        *,
        time: str | None = None,
        group: str | None = None,
        strata: str | None = None,
    ) -> Fits:
        """The same collection, with a sandwich covariance for each fit.

        Parameters
        ----------
        kind, cluster, lags, time, group, strata
            As in `Fit.robust`. Columns are given by name.
        """
        return self.changed_by(lambda fit: fit.robust(kind, cluster, lags, time=time, group=group, strata=strata))

    def changed_by(self, change: Callable[[Fit], Fit]) -> Fits:
        """The collection of `change(fit)` for each fit. Where that raises a `BetahatError`, the fit has NaN rows."""
        return Fits(self._keys, partial(_made, self._each(change)), self._title)

    def _stacked(self, columns: Callable[[Any], Columns]) -> tuple[tuple[str, ...], Columns]:
        """The single fits' names, and their columns end to end."""
        parts = self._each(lambda fit: (fit.estimates.names, columns(fit)))
        names, first = next(part for part in parts if not isinstance(part, str))
        blank = {name: np.full(len(names), False if name == "estimable" else np.nan) for name in first}
        filled = [blank if isinstance(part, str) else part[1] for part in parts]
        return names, {name: np.concatenate([part[name] for part in filled]) for name in first}

    def table(self, level: float = 0.95, alternative: str = "two-sided", ratio: bool = False) -> pd.DataFrame:
        """The estimate tables, indexed by key and term. `level`, `alternative` and `ratio` are as for a single fit."""
        if ratio:
            # A fit that has no ratios is an error here, and not a row of NaN.
            for scales in self._each(lambda fit: fit.scales()):
                if not isinstance(scales, str):
                    require_ratio(scales)
            return self._joined(lambda fit: fit.table(level, alternative, ratio=True), level, alternative)
        if self._arrays is not None:
            names, columns = self._arrays.names, self._arrays.columns(level, alternative)
        else:
            names, columns = self._stacked(lambda fit: fit.coef_columns(level, alternative))
        index = crossed_index(self._keys, label_index(names, "term"))
        return result_table(columns, index, self._title, level=level, alternative=alternative)

    def marginal_effects(
        self,
        variables: str | Sequence[str] | None = None,
        by: str | Sequence[str] | None = None,
        level: float = 0.95,
        scale: str | None = None,
    ) -> pd.DataFrame:
        """Each fit's average marginal effects, indexed by key and effect.

        Parameters
        ----------
        variables, by, level, scale
            As for a single fit.
        """
        return self._joined(lambda fit: fit.marginal_effects(variables, by, level, scale), level)

    def _joined(self, table: Callable[[Any], Any], level: float, alternative: str = "two-sided") -> pd.DataFrame:
        """The single fits' estimate tables under their keys, with what their captions have in common."""
        import pandas as pd

        parts = self._each(table)
        made = [part for part in parts if not isinstance(part, str)]
        blank = pd.DataFrame(np.nan, made[0].index, made[0].columns).assign(estimable=False)
        filled = [blank if isinstance(part, str) else part for part in parts]
        captions = [part.caption for part in made]
        return result_table(
            pd.concat(filled, keys=list(self._keys), names=self._keys.names),
            None,
            "; ".join(dict.fromkeys(caption.title for caption in captions)),
            facts=[self._title, *(fact for fact in captions[0].facts if all(fact in c.facts for c in captions))],
            notes=[note for note in captions[0].notes if all(note in c.notes for c in captions)],
            level=level,
            alternative=alternative,
        )

    def manova(self, statistic: str = "pillai", type: int = 2) -> pd.DataFrame:
        """Test each term on all responses together, on the rows that are complete in all of them.

        Parameters
        ----------
        statistic
            "pillai", "wilks", "hotelling" or "roy".
        type
            Which hypothesis a term's test is of, as in `anova`: 1, 2 or 3.

        Returns
        -------
        DataFrame
            By term: the statistic's `value`, and its F approximation as `statistic`, `df`, `den_df` and `p_value`.

        Examples
        --------
        >>> bh.lm("cbind(length, depth) ~ species + sex", data).manova("wilks")
        """
        return self._joint_responses.manova(statistic, type)

    def _wide(self, names: tuple[str, ...], values: Array) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(values.reshape(len(self), len(names)), self._keys.view(), label_index(names, "term"))

    @property
    def coef(self) -> pd.DataFrame:
        """The coefficients, with a row for each fit."""
        if self._arrays is not None:
            return self._wide(self._arrays.names, self._arrays.solved.coef.T)
        names, columns = self._stacked(lambda fit: {"estimate": fit.coef_array()})
        return self._wide(names, columns["estimate"])

    @property
    def se(self) -> pd.DataFrame:
        """The standard errors, with a row for each fit."""
        if (arrays := self._arrays) is not None:
            return self._wide(arrays.names, np.where(np.isnan(arrays.solved.coef), np.nan, arrays.standard_errors()).T)
        names, columns = self._stacked(lambda fit: fit.coef_columns())
        return self._wide(names, columns["se"])

    def stats(self) -> pd.DataFrame:
        """Each fit's size and goodness of fit. `reason` says why one has no results, or no standard errors."""
        import pandas as pd

        if self._arrays is not None:
            stats, reasons = pd.DataFrame(self._arrays.stats(), self._keys.view()), self._arrays.reasons
        else:
            rows = self._each(lambda f: {"nobs": f.nobs, "rank": f.rank, "df_resid": f.df_resid, **f.statistics()})
            reasons = {place: row for place, row in enumerate(rows) if isinstance(row, str)}
            stats = pd.DataFrame([{"nobs": 0} if isinstance(row, str) else row for row in rows], self._keys.view())
        reasons = dict.fromkeys(np.flatnonzero(stats["df_resid"] == 0).tolist(), _NO_VARIANCE) | reasons
        return result_table(
            stats.assign(reason=pd.array([reasons.get(place) for place in range(len(self))], dtype="str")),
            None,
            self._title,
        )

    def plot(self, level: float = 0.95, ax: Any = None) -> Figure:
        """Plot each coefficient against the keys, with its interval at `level`, into `ax` or a new figure."""
        from betahat.present.plots import coefficient_paths

        return coefficient_paths(self.table(level), level, ax)

    def save(self, path: Any) -> None:
        """Raise an error, since a file holds one fit. Use `fits[key].save(path)`."""
        raise BetahatError("A file holds one fit. Use fits[key].save(path), or write fits.table() as a table.")

    def summary(self) -> Summary:
        """What printing shows: the first fits' coefficients."""
        coef, stats = self.coef, self.stats()
        shown, reasons = coef.iloc[:_SHOWN_FITS, :_SHOWN_COLUMNS], stats["reason"].dropna()
        columns = {"(rows)": stats["nobs"].tolist()[:_SHOWN_FITS]} | {str(n): c.tolist() for n, c in shown.items()}
        labels = [", ".join(map(str, key)) if isinstance(key, tuple) else str(key) for key in shown.index]
        notes = [f"{key}: {reason}" for key, reason in reasons.head(5).items()]
        if len(reasons) > len(notes):
            notes.append(f"{len(reasons):,} fits have such a reason: see stats().")
        if shown.shape != coef.shape:
            notes.append("See table() and stats() for the rest.")
        grid = number_grid(", ".join(self._keys.names), labels, columns)
        return Summary(self._title, [f"{len(self):,} fits"], grid, notes=notes)
