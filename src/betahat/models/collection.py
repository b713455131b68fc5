"""A collection of fits: one for each group, response or quantile."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.arrays import Array, label_index, table
from betahat.errors import BetahatError, DataError, suggestion
from betahat.inference.functions import Columns, tested_columns
from betahat.inference.linear import normal_loglik
from betahat.linalg.least_squares import length
from betahat.models.fit import Fit
from betahat.models.linear_fit import LinearFit
from betahat.present.summary import Summarised, Summary, number_grid
from betahat.solvers.many import Solved

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_SHOWN_FITS, _SHOWN_COLUMNS = 12, 8


@dataclass
class Batch:
    """The results of many least-squares fits with the same columns, without the fits themselves."""

    names: tuple[str, ...]
    solved: Solved
    nobs: Array
    log_weights: Array
    centred: Array
    at_boundary: Array
    reasons: dict[int, str] = field(default_factory=dict)

    @staticmethod
    def blank(names: tuple[str, ...], count: int, centred: bool) -> Batch:
        return Batch(
            names,
            Solved.blank(len(names), count),
            np.zeros(count, np.int64),
            np.zeros(count),
            np.full(count, centred),
            np.zeros(count, bool),
        )

    @staticmethod
    def joined(parts: list[Batch]) -> Batch:
        if any(part.names != parts[0].names for part in parts):
            raise BetahatError(
                "The responses' missing values leave them different factor levels. Fit each response on its own."
            )
        solved = Solved(
            *(
                np.concatenate(arrays, axis=-1)
                for arrays in zip(*(vars(part.solved).values() for part in parts), strict=True)
            )
        )
        rest = (
            np.concatenate([getattr(part, name) for part in parts])
            for name in ("nobs", "log_weights", "centred", "at_boundary")
        )
        reasons = {
            i * len(part.nobs) + place: reason for i, part in enumerate(parts) for place, reason in part.reasons.items()
        }
        return Batch(parts[0].names, solved, *rest, reasons=reasons)  # type: ignore[misc]

    def put(self, place: int, fit: LinearFit) -> None:
        single, estimates = fit._solved, fit._estimates
        explained = length(single.explained())
        if single.restriction is not None:
            # Negative where the restricted fit is worse than the mean alone.
            explained = np.sign(single.r2) * np.sqrt(abs(single.r2)) * single.total_norm if single.total_norm else 0.0
        values = (
            fit._coefficients(),
            estimates.user.spreads,
            estimates.estimable,
            single.rank,
            single.residual_norm,
            explained,
            single.noise,
            True,
        )
        self.solved.put(place, Solved(*values))  # type: ignore[arg-type]
        self.nobs[place], self.log_weights[place] = fit.nobs, fit._design.counts.log_weights
        self.centred[place], self.at_boundary[place] = single.centred, bool(fit.active)

    def agrees(self, place: int, fit: LinearFit) -> bool:
        """A single fit is made from the rows when it is asked for, so it shows whether they have changed."""
        solved = self.solved
        slack = 1e-7 * (solved.residual_norm[place] + abs(solved.explained_norm[place])) + 100 * solved.noise[place]
        coef = solved.coef[:, place]
        near = ~(np.abs(fit._coefficients() - coef) > slack * solved.spreads[:, place] + 1e-9 * np.abs(coef))
        return bool(
            fit.nobs == self.nobs[place]
            and near.all()
            and abs(fit._solved.residual_norm - solved.residual_norm[place]) <= slack
        )

    def fail(self, place: int, reason: str) -> None:
        self.solved.put(slice(place, place + 1), Solved.blank(len(self.names), 1))
        self.nobs[place], self.reasons[place] = 0, reason

    def _sigma(self) -> tuple[Array, Array]:
        df = self.nobs - self.solved.rank
        return df, self.solved.residual_norm / np.sqrt(np.where(df > 0, df, np.nan))

    def columns(self, level: float, alternative: str) -> Columns:
        solved, width, (df, sigma) = self.solved, len(self.names), self._sigma()
        se = (solved.spreads * np.where(self.at_boundary, np.nan, sigma)).T.ravel()
        noise, dfs = (solved.spreads * solved.noise).T.ravel(), np.where(self.nobs > 0, df, np.nan).repeat(width)
        return tested_columns(solved.coef.T.ravel(), se, dfs, noise, solved.estimable.T.ravel(), level, alternative)

    def stats(self) -> Columns:
        solved, n, (df, sigma) = self.solved, self.nobs, self._sigma()
        with np.errstate(all="ignore"):
            scale = np.hypot(solved.explained_norm, solved.residual_norm)
            explained = solved.explained_norm / scale * np.abs(solved.explained_norm / scale)
            r2 = explained / (explained + np.square(solved.residual_norm / scale))
            loglik, count = normal_loglik(solved.residual_norm, n, self.log_weights), solved.rank + 1
            return {
                "nobs": n,
                "rank": solved.rank,
                "df_resid": df,
                "sigma": sigma,
                "rss": solved.residual_norm**2,
                "r2": r2,
                "adj_r2": np.where(df > 0, 1 - (1 - r2) * (n - self.centred) / df, np.nan),
                "loglik": loglik,
                "aic": 2 * count - 2 * loglik,
                "bic": np.log(n) * count - 2 * loglik,
            }


class Fits(Summarised, Mapping[Any, Fit]):
    """`fits[key]` is one fit. One that could not be made has NaN rows in the tables, and its reason in `stats()`."""

    def __init__(self, keys: Any, fit: Callable[[int], Any], title: str, batch: Batch | None = None) -> None:
        self._keys, self._fit, self._title, self._batch = keys, fit, title, batch

    @staticmethod
    def of(fits: Mapping[Any, Fit], name: str, title: str) -> Fits:
        import pandas as pd

        return Fits(pd.Index(list(fits), name=name), list(fits.values()).__getitem__, title)

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._keys)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __getitem__(self, key: Any) -> Any:
        if key not in self._keys or not np.isscalar(place := self._keys.get_loc(key)):
            raise KeyError(
                f"There is no fit for {key!r}. {suggestion(str(key), [str(known) for known in self._keys[:1000]])}"
            )
        fit = self._fit(place := int(place))  # type: ignore[arg-type]
        if self._batch is not None and not self._batch.agrees(place, fit):
            raise DataError(
                "The data were changed in place after the fit, and this needs the rows as they were. Fit the models again."
            )
        return fit

    __eq__, __hash__ = object.__eq__, object.__hash__

    def robust(self, kind: str | None = None, cluster: str | None = None, lags: int | None = None) -> Fits:
        """Each fit with a sandwich covariance."""
        fits = [fit if isinstance(fit, str) else fit.robust(kind, cluster, lags) for fit in self._singles()]
        return Fits(self._keys, _Made(fits), self._title)

    def _singles(self) -> list[Any]:
        """Each fit, or the reason why there is none."""
        found: list[Any] = []
        for place in range(len(self)):
            try:
                found.append(self._fit(place))
            except BetahatError as error:
                found.append(str(error))
        return found

    def _columns(self, level: float = 0.95, alternative: str = "two-sided") -> tuple[tuple[str, ...], Columns]:
        if self._batch is not None:
            return self._batch.names, self._batch.columns(level, alternative)
        fits = self._singles()
        parts = [None if isinstance(fit, str) else fit._columns(level, alternative) for fit in fits]
        names, model = next((fit._estimates.names, part) for fit, part in zip(fits, parts, strict=True) if part)
        blank = {name: np.full(len(names), False if name == "estimable" else np.nan) for name in model}
        return names, {name: np.concatenate([(part or blank)[name] for part in parts]) for name in model}

    def table(self, level: float = 0.95, alternative: str = "two-sided") -> pd.DataFrame:
        """The estimate tables, indexed by key and term."""
        import pandas as pd

        (names, columns), keys = self._columns(level, alternative), self._keys
        levels, codes = (keys.levels, keys.codes) if keys.nlevels > 1 else ([keys], [np.arange(len(keys))])
        codes = [*(part.repeat(len(names)) for part in codes), np.tile(np.arange(len(names)), len(keys))]
        return table(
            columns,
            pd.MultiIndex([*levels, label_index(names)], codes, names=[*keys.names, "term"], verify_integrity=False),
        )

    def _wide(self, names: tuple[str, ...], values: Array) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(
            values.reshape(len(self), len(names)), self._keys.view(), label_index(names, "term"), copy=True
        )

    @property
    def coef(self) -> pd.DataFrame:
        """A row for each fit."""
        if self._batch is not None:
            return self._wide(self._batch.names, self._batch.solved.coef.T)
        fits = self._singles()
        names = next(fit._estimates.names for fit in fits if not isinstance(fit, str))
        return self._wide(
            names,
            np.array([np.full(len(names), np.nan) if isinstance(fit, str) else fit._coefficients() for fit in fits]),
        )

    @property
    def se(self) -> pd.DataFrame:
        names, columns = self._columns()
        return self._wide(names, columns["se"])

    def stats(self) -> pd.DataFrame:
        """A row for each fit. `reason` says why one has no results, or no standard errors."""
        import pandas as pd

        if self._batch is None:
            rows = [
                {"reason": fit}
                if isinstance(fit, str)
                else {"nobs": fit.nobs, "rank": fit.rank, "df_resid": fit.df_resid, **fit._statistics(), "reason": None}
                for fit in self._singles()
            ]
            return pd.DataFrame(rows, self._keys.view())
        stats = table(self._batch.stats(), self._keys.view())
        exact = dict.fromkeys(
            np.flatnonzero(stats["df_resid"] == 0).tolist(),
            "There are no more rows than parameters, so no variance can be estimated.",
        )
        reasons = exact | self._batch.reasons
        return stats.assign(reason=pd.array([reasons.get(place) for place in range(len(self))], dtype="str"))

    def plot(self, level: float = 0.95, ax: Any = None) -> Figure:
        """Each coefficient with its interval against the keys, such as τ."""
        from betahat.present.plots import coefficient_paths

        return coefficient_paths(self.table(level), level, ax)

    def summary(self) -> Summary:
        coef, stats = self.coef, self.stats()
        shown = coef.iloc[:_SHOWN_FITS, :_SHOWN_COLUMNS]
        columns = {
            "rows": stats["nobs"].tolist()[:_SHOWN_FITS],
            **{str(name): column.tolist() for name, column in shown.items()},
        }
        labels = [", ".join(map(str, key)) if isinstance(key, tuple) else str(key) for key in shown.index]
        notes = [f"{key}: {reason}" for key, reason in stats["reason"].dropna().head(5).items()]
        if (troubled := int(stats["reason"].notna().sum())) > len(notes):
            notes.append(f"{troubled:,} fits have such a reason: see stats().")
        if shown.shape != coef.shape:
            notes.append("See table() and stats() for the rest.")
        return Summary(
            self._title, [f"{len(self):,} fits"], number_grid(", ".join(self._keys.names), labels, columns), notes=notes
        )


@dataclass(frozen=True)
class _Made:
    fits: list[Any]

    def __call__(self, place: int) -> Any:
        if isinstance(fit := self.fits[place], str):
            raise BetahatError(fit)
        return fit
