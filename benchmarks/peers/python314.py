"""Peers that have no build for Python 3.15. They run in one subprocess, on Python 3.14.

`run_peer` calls a function of this module there. This module must not import covary.
"""

import os
import pickle
import subprocess
import sys
import time
import warnings
from functools import cache

import numpy as np

PYTHON = os.environ.get("COVARY_PEER_PYTHON", ".venv/py314/bin/python")


@cache
def _start_worker():
    return subprocess.Popen([PYTHON, "-m", __name__], stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def run_peer(function, *arguments):
    """Return the seconds that `function` took, less imports and transfers, and its result."""
    worker = _start_worker()
    pickle.dump((function.__name__, arguments), worker.stdin)
    worker.stdin.flush()
    return pickle.load(worker.stdout)


def time_call(function, *arguments, **options):
    start = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start, result


def predict_catboost(X, y, train, test, task, text_columns=()):
    """Return default CatBoost's predictions, or its probabilities, at the `test` rows."""
    from catboost import CatBoostClassifier, CatBoostRegressor

    X = X.astype(dict.fromkeys(X.select_dtypes("datetime"), "int64"))
    strings = list(X.select_dtypes(exclude=["number", "bool"]))
    X = X.astype(dict.fromkeys(X, float) | dict.fromkeys(strings, object))
    X[strings] = X[strings].map(str)
    options = {"verbose": 0, "allow_writing_files": False, "text_features": list(text_columns)}
    options["cat_features"] = [name for name in strings if name not in text_columns]
    if task == "multiclass":  # Its target statistics are slow for many classes.
        options["one_hot_max_size"] = 255
    model = (CatBoostRegressor if task == "regression" else CatBoostClassifier)(**options)
    predict = model.predict if task == "regression" else model.predict_proba
    return time_call(lambda: model.fit(X.iloc[train], y[train]) and predict(X.iloc[test]))


def score_survival(X, X_test, time, has_event, train, test, horizons, curves):
    """Return concordances, integrated Brier scores, and the bias of the risks in `curves`.

    The scores are of the survival `curves`, then of Cox's model, a random survival forest, gradient
    boosting and XGBoost's Cox objective. Only the forest is timed.
    """
    from sksurv import ensemble, linear_model, metrics, nonparametric, util
    from sksurv.linear_model.coxph import BreslowEstimator
    from xgboost import XGBRegressor

    def evaluate_curves(functions):
        return np.array([function(horizons) for function in functions])

    def predict_curves(model):
        return evaluate_curves(model.fit(X, y[train]).predict_survival_function(X_test))

    y, middle = util.Surv.from_arrays(has_event, time + 1e-3), 4
    seconds, forest = time_call(
        predict_curves, ensemble.RandomSurvivalForest(n_jobs=-1, random_state=0)
    )
    signed_time = np.where(has_event, time + 1e-3, -time - 1e-3)[train]
    booster = XGBRegressor(objective="survival:cox").fit(X, signed_time)
    baseline = BreslowEstimator().fit(
        booster.predict(X, output_margin=True), has_event[train], time[train]
    )
    models = [
        curves,
        predict_curves(linear_model.CoxPHSurvivalAnalysis(alpha=1e-3)),
        forest,
        predict_curves(ensemble.GradientBoostingSurvivalAnalysis(random_state=0)),
        evaluate_curves(
            baseline.get_survival_function(booster.predict(X_test, output_margin=True))
        ),
    ]
    times, surviving = nonparametric.kaplan_meier_estimator(has_event[test], time[test])
    return seconds, [
        *(
            metrics.concordance_index_censored(has_event[test], time[test], -model[:, middle])[0]
            for model in models
        ),
        *(metrics.integrated_brier_score(y, y[test], model, horizons) for model in models),
        surviving[times <= horizons[middle]][-1] - curves[:, middle].mean(),
    ]


def compute_celerite_likelihood(t, y):
    """The time is a median of five calls."""
    import celerite2

    model = celerite2.GaussianProcess(celerite2.terms.Matern32Term(sigma=1.0, rho=2.0, eps=1e-4))

    def compute_likelihood():
        model.compute(t, yerr=0.3)
        return model.log_likelihood(y)

    seconds, values = zip(*(time_call(compute_likelihood) for _ in range(5)), strict=True)
    return float(np.median(seconds)), values[0]


def predict_pykrige(x, y, target, variogram, points):
    """Only predicting is timed."""
    from pykrige.ok import OrdinaryKriging

    seconds, (mean, _) = time_call(
        OrdinaryKriging(x, y, target, variogram).execute, "points", *points
    )
    return seconds, np.asarray(mean)


def _build_statsforecast_model(name, options):
    from statsforecast import models

    return getattr(models, name)(**options)


def forecast_series(name, options, *arguments):
    """Return the mean forecast of statsforecast's model `name`."""
    seconds, forecast = time_call(_build_statsforecast_model(name, options).forecast, *arguments)
    return seconds, forecast["mean"]


def forecast_panel(name, options, frequency, horizon, table):
    from statsforecast import StatsForecast

    model = StatsForecast([_build_statsforecast_model(name, options)], frequency, n_jobs=-1)
    return time_call(model.forecast, horizon, table, level=[95])


def serve_requests():
    requests, replies, sys.stdout = sys.stdin.buffer, sys.stdout.buffer, sys.stderr
    warnings.simplefilter("ignore")
    while requests.peek(1):
        name, arguments = pickle.load(requests)
        pickle.dump(globals()[name](*arguments), replies)
        replies.flush()


if __name__ == "__main__":
    serve_requests()
