"""Real tables whose test rows are later in time, or from groups that training never saw."""

import numpy as np
import pandas as pd
from scipy.stats import gmean
from sklearn.metrics import log_loss

from benchmarks.harness import DATA, heading, rmse, row
from covary import GPClassifier, GPRegressor

SEEDS = range(3)


def score_table(name, task, seed):
    """Return the RMSE and the coverage of 95% intervals; or the log loss and NaN."""
    X = pd.read_parquet(DATA / "shift" / f"{name}.parquet")
    y, is_test = X.pop(X.columns[-1]), X.pop("_test")
    groups = X.pop("_group")[~is_test] if "_group" in X else None
    estimator = GPRegressor if task == "regression" else GPClassifier
    model = estimator(random_state=seed).fit(X[~is_test], y[~is_test].to_numpy(), groups=groups)
    X, y = X[is_test], y[is_test].to_numpy()
    if task != "regression":
        return log_loss(y, model.predict_proba(X)), np.nan
    lower, upper = model.predict_interval(X)
    return rmse(y, model.predict(X)), np.mean((lower <= y) & (y <= upper))


def shifted_tables():
    """Each table's figures are means over `SEEDS`. The peers' errors are recorded in the index."""
    index = pd.read_csv(DATA / "shift" / "index.csv")
    index[["error", "coverage"]] = [
        np.mean([score_table(entry.name, entry.task, seed) for seed in SEEDS], axis=0)
        for entry in index.itertuples()
    ]
    columns = "Over CatBoost's", "Worst over the better peer's", "Mean coverage", "Least coverage"
    heading("Later rows and new groups", "Split", "Tables", *columns)
    for split, tables in (*index.groupby("split"), ("all", index)):
        worst = (tables.error / np.minimum(tables.catboost, tables.linear)).max()
        coverages = tables.coverage.mean(), tables.coverage.min()
        row(split, len(tables), gmean(tables.error / tables.catboost), worst, *coverages)
