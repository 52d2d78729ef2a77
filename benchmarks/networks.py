"""The wide-network kernel on raw MNIST digits."""

import numpy as np

from benchmarks.harness import heading, in_fresh_process, load, race, ratio, read, row, timed
from covary import GPClassifier, kernels
from covary.inspection.scores import label_scores


def fit_and_print(n_rows):
    X, y, X_test, y_test = load("mnist")
    fitting, model = timed(lambda: GPClassifier(kernels.NNGP(depth=3)).fit(X[:n_rows], y[:n_rows]))
    predicting, probabilities = timed(lambda: model.predict_proba(X_test))
    print(fitting, predicting, *label_scores(probabilities, model.classes_, y_test).values())


def digits():
    columns = "Fit (s)", "Predict (s)", "Log loss", "Accuracy", "Calibration error", "Peak GB"
    heading("NNGP of depth 3 on MNIST", "Rows", *columns)
    for n in (10_000, 60_000):
        row(f"{n:,}", *in_fresh_process(f"from benchmarks.networks import *; fit_and_print({n})"))


def network_matrix():
    X = np.ascontiguousarray(read("mnist", "train")[0][:20_000] / 255)
    A, B, kernel = X[:10_000], X[10_000:], kernels.NNGP(depth=3)
    heading("Its matrix on 10,000 digits", "Call", "Seconds", "The product alone", "Multiple")
    for name, ours, product in (
        ("`kernel(A)`", lambda: kernel(A), lambda: A @ A.T),
        ("`kernel(A, B)`", lambda: kernel(A, B), lambda: A @ B.T),
    ):
        mine, bare = race(ours, product, rounds=2)
        row(name, mine, bare, ratio(mine, bare))
