"""Whole fits on big tables: the default beside LightGBM and GPBoost, and SVGP beside GPyTorch."""

import numpy as np
from sklearn.cluster import MiniBatchKMeans

from benchmarks.harness import (
    coverage,
    heading,
    in_fresh_process,
    load,
    ratio,
    read,
    rmse,
    row,
    standardised,
    timed,
)
from covary import GPRegressor, kernels, methods

OURS = {
    "default": GPRegressor,
    "svgp": lambda m: GPRegressor(kernels.RBF(), method=methods.SVGP(m)),
}


def fit_and_print(name, n_rows, kind, *arguments):
    X, y, X_test, y_test = load(name)
    if n_rows and n_rows > len(X):
        X, y = map(np.concatenate, zip((X, y), read(name, "more"), strict=True))
    fitting, model = timed(lambda: OURS[kind](*arguments).fit(X[:n_rows], y[:n_rows]))
    predicting, (mean, std) = timed(lambda: model.predict(X_test, return_std=True))
    print(
        fitting,
        predicting,
        rmse(y_test, mean),
        np.mean(np.abs(y_test - mean)),
        coverage(y_test, mean, std),
    )


def ours(name, n_rows=None, kind="default", *arguments):
    """Return seconds to fit and to predict, RMSE, MAE, coverage, and peak gigabytes."""
    call = f"fit_and_print(*{(name, n_rows, kind, *arguments)!r})"
    return in_fresh_process(f"from benchmarks.big_fits import fit_and_print; {call}")


def lightgbm(X, y, X_test):
    import lightgbm

    held = len(X) // 10
    order = np.random.default_rng(0).permutation(len(X))
    train, valid = (lightgbm.Dataset(X[rows], y[rows]) for rows in (order[held:], order[:held]))
    stop = lightgbm.early_stopping(50, verbose=False)
    settings = {"num_leaves": 255, "verbose": -1}
    return lightgbm.train(settings, train, 5000, [valid], callbacks=[stop]).predict(X_test)


def default_fit():
    columns = (
        "RMSE",
        "MAE",
        "95% coverage",
        "Fit, s",
        "Predict, s",
        "GB",
        "LightGBM RMSE",
        "Its time, s",
    )
    heading("Default fit", "Data", *columns)
    for name in ("flights", "satellite", "kin40k", "pol", "elevators", "protein"):
        X, y, X_test, y_test = load(name)
        unit = 1.0 if name in ("flights", "satellite") else y.std()
        fitting, predicting, error, absolute, covered, gigabytes = ours(name)
        seconds, theirs = timed(lambda: lightgbm(X, y, X_test))  # noqa: B023
        row(
            name,
            error / unit,
            absolute / unit,
            covered,
            fitting,
            predicting,
            gigabytes,
            rmse(y_test, theirs) / unit,
            seconds,
        )


def growth():
    heading("Default fit on more and more flights", "Rows", "Fit, s", "Predict, s", "GB", "RMSE")
    for n in (200_000, 1_955_733):
        fitting, predicting, error, _, _, gigabytes = ours("flights", n)
        row(f"{n:,}", fitting, predicting, gigabytes, error)


def gpboost(X, y, X_test, spatial):
    """Exponential covariance, 30 neighbours, a linear trend; a range per column unless spatial."""
    import gpboost

    if not spatial:
        X, X_test = standardised(X, X_test)
    trend, trend_test = (np.column_stack([np.ones(len(A)), A]) for A in (X, X_test))
    model = gpboost.GPModel(
        gp_coords=X,
        cov_function="matern" if spatial else "matern_ard",
        cov_fct_shape=0.5,
        gp_approx="vecchia",
        num_neighbors=30,
    )
    model.fit(y=y, X=trend)
    return model.predict(gp_coords_pred=X_test, X_pred=trend_test, predict_var=True)["mu"]


def against_gpboost(problems=(("satellite", None), ("protein", 20_000))):
    heading(
        "Fit and predict beside GPBoost's Vecchia",
        "Data",
        "covary, s",
        "GPBoost, s",
        "Lead",
        "covary RMSE",
        "GPBoost RMSE",
    )
    for name, n in problems:
        X, y, X_test, y_test = load(name)
        fitting, predicting, error, *_ = ours(name, n)
        seconds, theirs = timed(lambda: gpboost(X[:n], y[:n], X_test, name == "satellite"))  # noqa: B023
        total = fitting + predicting
        row(
            f"{name}, {len(X[:n]):,} rows",
            total,
            seconds,
            ratio(seconds, total),
            error,
            rmse(y_test, theirs),
        )


def svgp_flights():
    from benchmarks.peers.gpytorch_models import Trainer

    X, y, X_test, y_test = load("flights")
    X, X_test = standardised(X, X_test)
    heading("SVGP with an RBF kernel on flights", "Library", "m", "Fit, s", "RMSE", "GB")
    for m, learning_rate in ((1000, 0.01), (200, 0.03)):
        fitting, _, error, _, _, gigabytes = ours("flights", None, "svgp", m)
        row("covary", m, fitting, error, gigabytes)
        Z = MiniBatchKMeans(m, random_state=0).fit(X[:20_000]).cluster_centers_
        trainer = Trainer(
            X, standardised(y)[0], Z, 1024, "float32", natural=False, learning_rate=learning_rate
        )
        for spent, more in ((1, 1), (5, 4)):
            trainer.train_for(more * fitting)
            error = rmse(y_test, y.mean() + y.std() * trainer.predict(X_test)[0])
            row(f"GPyTorch, Adam {learning_rate}", m, spent * fitting, error, "")
