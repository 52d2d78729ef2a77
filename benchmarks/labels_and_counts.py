"""Classification, outliers and counts."""

import numpy as np
import pandas as pd
from sklearn.cluster import MiniBatchKMeans
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process import kernels as sk

from benchmarks.harness import DATA, heading, load, ratio, rmse, row, standardised, timed
from covary import GPClassifier, GPRegressor
from covary.inspection.scores import label_scores


def labelled(name):
    """A flight is late if its arrival delay is above zero."""
    X, y, X_test, y_test = load(name)
    return (X, y > 0, X_test, y_test > 0) if name == "flights" else (X, y, X_test, y_test)


def fitted(model, X, y, X_test, y_test):
    """Return the seconds to fit, and the test scores."""
    seconds, _ = timed(lambda: model.fit(X, y))
    return seconds, label_scores(model.predict_proba(X_test), model.classes_, y_test)


def classification():
    from benchmarks.peers.gpytorch_models import Trainer

    peers = "Boosting's log loss", "GPyTorch's, in 5x our time"
    heading(
        "Default classifier", "Data", "Fit, s", "Log loss", "Accuracy", "Calibration error", *peers
    )
    for name in ("banana", "magic", "letter", "flights"):
        X, y, X_test, y_test = data = labelled(name)
        seconds, ours = fitted(GPClassifier(), *data)
        boosting = HistGradientBoostingClassifier(
            max_iter=1000, early_stopping=True, random_state=0
        )
        variational = ""
        if name in ("magic", "flights"):
            X, X_test = standardised(X, X_test)
            classes, Z = (
                np.unique(y),
                MiniBatchKMeans(300, random_state=0).fit(X[:20_000]).cluster_centers_,
            )
            trainer = Trainer(
                X,
                y == classes[1],
                Z,
                1024,
                "float32",
                natural=False,
                learning_rate=0.02,
                binary=True,
            )
            trainer.train_for(5 * seconds)
            probability = trainer.predict(X_test)[0].astype(float)
            variational = label_scores(
                np.column_stack([1 - probability, probability]), classes, y_test
            )["log_loss"]
        row(name, seconds, *ours.values(), fitted(boosting, *data)[1]["log_loss"], variational)


def small_classification():
    heading(
        "Classifier on 2,000 rows",
        "Data",
        "covary, s",
        "scikit-learn, s",
        "Lead",
        "covary log loss",
        "scikit-learn log loss",
    )
    for name in ("banana", "magic"):
        X, y, X_test, y_test = labelled(name)
        X, X_test = standardised(X[:2000], X_test)
        data = X, y[:2000], X_test, y_test
        peer = GaussianProcessClassifier(sk.ConstantKernel() * sk.RBF(np.ones(X.shape[1])))
        GPClassifier().fit(*data[:2])  # Loads compiled code, as scikit-learn's import did its own.
        (ours, our_scores), (theirs, their_scores) = (
            fitted(GPClassifier(), *data),
            fitted(peer, *data),
        )
        row(
            name,
            ours,
            theirs,
            ratio(theirs, ours),
            our_scores["log_loss"],
            their_scores["log_loss"],
        )


def outliers_and_counts():
    heading(
        "5% of targets moved by 5 to 15 standard deviations: test RMSE",
        "Data",
        "Clean, Gaussian",
        "Dirty, Gaussian",
        "Dirty, Student-t",
        "Its time, s",
    )
    rng = np.random.default_rng(0)
    for name in ("energy", "concrete", "airfoil"):
        X, y, X_test, y_test = load(name)
        dirty, moved = y.copy(), rng.choice(len(y), len(y) // 20, replace=False)
        dirty[moved] += y.std() * rng.uniform(5, 15, len(moved)) * rng.choice([-1, 1], len(moved))
        seconds, robust = timed(lambda: GPRegressor(likelihood="student_t").fit(X, dirty))  # noqa: B023
        models = GPRegressor().fit(X, y), GPRegressor().fit(X, dirty), robust
        row(name, *(rmse(y_test, model.predict(X_test)) for model in models), seconds)

    years = np.array([1860, 1870, 1880, 1885, 1890, 1895, 1900, 1910, 1920])
    heading("Poisson rate of coal-mining disasters", "Year", *map(str, years))
    year, count = pd.read_csv(DATA / "series" / "coal_yearly.csv").to_numpy().T
    row(
        "Disasters a year",
        *GPRegressor(likelihood="poisson")
        .fit(year[:, None], count)
        .predict(years[:, None])
        .round(1),
    )
