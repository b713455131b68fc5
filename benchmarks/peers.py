"""The peers' calls. Each gets its data in the form it likes best, converted outside the timing."""

import contextlib
import importlib

import numpy as np

from benchmarks.data import names
from benchmarks.harness import Process, Python, R, Unavailable


def as_polars(frame):
    import polars as pl

    return pl.from_pandas(frame)


def polars_ds(p, errors="se"):
    def call(frame):
        import polars_ds as pds

        report = pds.lin_reg_report(*names(p), target="y", add_bias=True, std_err=errors)
        return frame.select(report.alias("report")).unnest("report")

    return Python(call, lambda report: [np.roll(report[:, j].to_numpy(), 1) for j in (1, 2)], as_polars)


def pyfixest(formula, vcov="iid"):
    def call(frame):
        fit = importlib.import_module("pyfixest").feols(formula, frame, vcov=vcov, copy_data=False, store_data=False)
        return fit.coef(), fit.se()

    return Python(call)


def fixest(function, arguments):
    return R(f"m <- {function}({arguments}); c(coef(m), fixest::se(m))", "fixest", "setFixest_nthreads(0)")


def sklearn_logit(p):
    def call(frame):
        from sklearn.linear_model import LogisticRegression

        fit = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-8).fit(frame[names(p)], frame.y)
        return fit.intercept_, fit.coef_

    return Python(call)


def gpboost_logit(p, group):
    """Laplace's approximation, with the coefficients' standard errors."""

    def call(given):
        codes, x, y = given
        model = importlib.import_module("gpboost").GPModel(group_data=codes, likelihood="bernoulli_logit")
        model.fit(y=y, X=x)
        return model.get_coef(std_err=True).to_numpy()

    return Python(
        call, prepare=lambda d: (d[group].cat.codes.to_numpy(), np.c_[np.ones(len(d)), d[names(p)]], d.y.to_numpy())
    )


def delicatessen(p):
    def call(frame):
        from delicatessen import MEstimator

        x, y = np.column_stack([np.ones(len(frame)), frame[names(p)]]), frame.y.to_numpy()
        fit = MEstimator(lambda theta: (x * (y - 1 / (1 + np.exp(-x @ theta)))[:, None]).T, init=[0.0] * (p + 1))
        fit.estimate()
        return fit.theta, np.sqrt(np.diag(fit.variance))

    return Python(call)


def polars_ds_from_csv(p):
    script = f"""
import sys, polars as pl, polars_ds as pds
frame = pl.read_csv(sys.argv[1]).to_dummies("g", drop_first=True)
report = pds.lin_reg_report(*frame.columns[1:], target="y", add_bias=True)
print(*frame.select(report.alias("report")).unnest("report")["beta"][:{p}])
"""
    return Process(["-c", script], needs="polars_ds")


def printed_coefficient(output, name):
    return next(float(line.split()[1]) for line in output.splitlines() if line.startswith(f"{name} "))


def statsmodels_effects(formula, rows):
    """The average derivatives of a logit. Its dummy columns are differentiated too, which is its quickest way."""

    def call(d):
        import statsmodels.formula.api as smf

        return smf.logit(formula, d).fit(disp=0).get_margeff().summary_frame()

    return Python(call, lambda table: table.loc[rows].iloc[:, :2])


def statsmodels_from_csv(formula):
    script = (
        "import sys, pandas as pd, statsmodels.formula.api as smf;"
        f"print(smf.ols({formula!r}, pd.read_csv(sys.argv[1])).fit().summary())"
    )
    return Process(["-c", script], lambda output: printed_coefficient(output, "x1"), "statsmodels")


@contextlib.contextmanager
def cluster():
    try:
        from distributed import Client
    except ImportError as error:
        raise Unavailable(str(error)) from error
    with Client(n_workers=2, threads_per_worker=1, dashboard_address=None, host="127.0.0.1", silence_logs=50) as client:
        yield client


class OnCluster(Python):
    """Timed on two worker processes that already hold the data."""

    def time(self, data, memory=False):
        with cluster():
            return super().time(data, memory)


def persisted(collection):
    from distributed import wait

    collection = collection.persist()
    wait(collection)
    return collection


def on_cluster(call):
    return OnCluster(
        call,
        prepare=lambda frame: persisted(importlib.import_module("dask.dataframe").from_pandas(frame, npartitions=8)),
    )


def dask_glm(p, family):
    """Newton's method, which is dask-glm's fastest here."""

    def prepare(frame):
        import dask.array as da

        x = np.column_stack([np.ones(len(frame)), frame[names(p)]])
        rows = len(frame) // 8
        return persisted(da.from_array(x, (rows, -1))), persisted(da.from_array(frame.y.to_numpy(), rows))

    def call(arrays):
        from dask_glm import algorithms, families

        return algorithms.newton(*arrays, family=getattr(families, family), tol=1e-8)

    return OnCluster(call, prepare=prepare)
