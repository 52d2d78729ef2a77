"""Contributions beside SHAP, Sobol indices, verdicts on noise, and what a report costs."""

import logging
import subprocess
import sys
import tempfile
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import pyarrow as pa

from benchmarks.harness import DATA, heading, ratio, row, timed
from covary import GPClassifier, GPRegressor
from covary.inspection.validation import validate
from covary.inspection.verdict import verdict
from covary.io.examples import Examples
from tests.textbook import sample_ishigami

EXPLAINED_ROWS = 8


def _table(name):
    return pd.read_parquet(DATA / "tables" / f"{name}.parquet")


def contributions():
    """SHAP as it comes is exact here. Tuned, it has the cheapest setting that was within 2%."""
    import shap

    logging.getLogger("shap").setLevel(logging.ERROR)
    columns = "Error", "ms a row", "SHAP, ms", "Lead", "Tuned, ms", "Its rows, coalitions", "Lead"
    heading("Shapley values: worst error, over the target's std", "Table", "Columns", *columns)
    for name in ("la_ozone", "abalone", "king_county", "hitters_salary"):
        table = _table(name).select_dtypes("number").dropna()
        table = table.sample(min(len(table), 400), random_state=0).to_numpy(float)
        X, y = table[:, :-1][:, :8].copy(), table[:, -1]
        model, some = GPRegressor().fit(X, y), X[:EXPLAINED_ROWS]

        def theirs(background, count="auto", model=model, some=some):
            explainer = shap.KernelExplainer(model.predict, background)
            return timed(
                partial(explainer.shap_values, some, nsamples=count, l1_reg=False, silent=True)
            )

        (plain, exact), (ours, found) = theirs(X), timed(partial(model.explain, some))
        error = np.abs(np.column_stack(list(found.values())[1:]) - exact).max() / y.std()
        for rows, count in sorted(
            product((25, 50, 100, 200, len(X)), (32, 64, 128, 256)), key=np.prod
        ):
            tuned, values = theirs(X if rows == len(X) else shap.kmeans(X, rows), count)
            if np.abs(values - exact).max() <= 0.02 * y.std():
                break
        ms = 1e3 / len(some)
        cells = ms * plain, ratio(plain, ours), ms * tuned, f"{rows}, {count}", ratio(tuned, ours)
        row(name, X.shape[1], error, ms * ours, *cells)


def sobol_indices():
    heading("Ishigami's function from 300 random runs", "Seed", "Worst error", "Seconds")
    for seed in range(10):
        X, y, truth = sample_ishigami(300, seed)
        seconds, found = timed(GPRegressor().fit(X, y).sensitivity)
        row(seed, np.abs([found["first"], found["total"]] - truth).max(), seconds)


def _noise(kind, seed):
    rng = np.random.default_rng(seed)
    n, d = rng.integers(30, 130), rng.integers(1, 7)
    X, y, by_row = rng.normal(size=(n, d)), rng.normal(size=n), {}
    y = np.exp(y) if seed % 3 == 1 else y
    if kind == "Groups":  # Columns and target are each a patient's own, but for a little noise.
        groups = rng.integers(n // 5, size=n)
        X, y, by_row = X[groups] + 0.05 * X, y[groups] + 0.3 * y, {"groups": groups + 0.0}
    else:
        again = np.append(np.arange(n), rng.integers(n, size=rng.integers(n // 5, n)))
        X, y = X[again], y[again]
    table = pa.table({f"x{i}": column for i, column in enumerate(X.T)})
    return Examples(table, y if seed % 3 else (y > np.median(y)).astype(int), by_row)


def verdicts_on_noise():
    heading(
        "Verdicts on 100 tables of noise, in thirds: normal, skewed and classes",
        "Kind",
        "Claim signal",
    )
    for kind in ("Copies", "Groups"):
        claims = 0
        for seed in range(100):
            rows = _noise(kind, seed)
            model = (GPRegressor if seed % 3 else GPClassifier)().fit(*rows[:2], **rows.by_row)
            claims += verdict(model, 0, validate(model, rows, None, refit=True)).signal
        row(kind, claims)


def report_time():
    heading("Whole commands, seconds", "Table", "Rows", "fit", "Added by --report", "Allowed")
    for name in ("servo", "la_ozone", "vehicle", "sacramento_homes", "abalone", "seoul_bike"):
        table = _table(name)
        with tempfile.TemporaryDirectory() as folder:
            words = ["fit", DATA.absolute() / "tables" / f"{name}.parquet", "-o", "model"]
            words = [sys.executable, "-m", "covary", *words, "--target", table.columns[-1]]
            run = partial(subprocess.run, capture_output=True, check=True, cwd=folder)
            plain, whole = np.median(
                [
                    [timed(partial(run, words + own))[0] for own in ([], ["--report", "r.html"])]
                    for _ in range(2)
                ],
                axis=0,
            )
        row(name, len(table), plain, whole - plain, 2 * plain + 2)
