"""The defaults beside CatBoost's, on 44 real tables with text, dates and empty cells."""

from functools import partial

import numpy as np
import pandas as pd
from scipy.stats import gmean
from sklearn.metrics import log_loss
from sklearn.model_selection import KFold, ShuffleSplit

from benchmarks.harness import DATA, heading, rmse, row, timed
from benchmarks.peers import python314
from covary import GPClassifier, GPRegressor


def _splits(n_rows):
    if n_rows <= 2000:
        return KFold(3, shuffle=True, random_state=1).split(range(n_rows))
    train = min(int(0.7 * n_rows), 10_000)
    sizes = {"train_size": train, "test_size": min(n_rows - train, 5000)}
    return ShuffleSplit(1, random_state=1, **sizes).split(range(n_rows))


def _predict(model, X, y, train, test):
    model.fit(X.iloc[train], y[train])
    return (model.predict if y.dtype.kind == "f" else model.predict_proba)(X.iloc[test])


def _compute_error(predictions, y, train, test):
    if y.dtype.kind == "f":
        return rmse(y[test], predictions)
    return log_loss(y[test], predictions, labels=np.unique(y[train]))


def _compared(name, task):
    """Return means over the splits: our seconds and error, CatBoost's, and our coverage."""
    X = pd.read_parquet(DATA / "tables" / f"{name}.parquet")
    y = X.pop(X.columns[-1]).to_numpy(float if task == "regression" else str)
    if name == "job_change":  # Numbers among bands such as "<1" must be declared as categories.
        X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category"))
    found = []
    for train, test in _splits(len(X)):
        ours, covered = GPRegressor() if task == "regression" else GPClassifier(), np.nan
        runs = (
            timed(partial(_predict, ours, X, y, train, test)),
            python314.run_peer(python314.predict_catboost, X, y, train, test, task),
        )
        both = [
            (seconds, _compute_error(predictions, y, train, test)) for seconds, predictions in runs
        ]
        if task == "regression":
            lower, upper = ours.predict_interval(X.iloc[test])
            covered = np.mean((lower <= y[test]) & (y[test] <= upper))
        found.append([*both[0], *both[1], covered])
    return np.mean(found, axis=0)


def ordinary_tables():
    index = pd.read_csv(DATA / "tables" / "index.csv")
    found = np.array(list(map(_compared, index.name, index.task, strict=True)))
    columns = "Tables", "Error ratio", "Won", "Worst", "covary, s", "CatBoost, s", "95% coverage"
    heading("Defaults beside CatBoost's", "Task", *columns)
    numeric = (index.task == "regression").to_numpy()
    for task, chosen in (("Regression", numeric), ("Classes", ~numeric), ("All", slice(None))):
        seconds, error, their_seconds, their_error, covered = found[chosen].T
        ratios = error / their_error
        coverage = f"{covered.min():.3f} to {covered.max():.3f}" if task == "Regression" else ""
        figures = gmean(ratios), int((ratios < 1).sum()), ratios.max()
        row(task, len(ratios), *figures, seconds.sum(), their_seconds.sum(), coverage)
