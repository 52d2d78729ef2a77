"""Raw files: accuracy with no options, and the cost of reading and of starting."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
import pyarrow.csv

from benchmarks.harness import DATA, heading, race, ratio, rmse, row, timed
from covary.io.reading import read_sheet


def command(*words):
    return subprocess.run(
        [sys.executable, *map(str, words)], capture_output=True, check=True
    ).stdout


def _boosted(name):
    from lightgbm import LGBMRegressor, early_stopping
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.metrics import log_loss

    parts = [pd.read_parquet(DATA / name / f"{part}.parquet") for part in ("train", "test")]
    both, n = pd.concat(parts), len(parts[0])
    y = both.pop(both.columns[-1])
    X = both.astype(dict.fromkeys(both.select_dtypes(exclude="number"), "category"))
    if name == "adult":
        model = HistGradientBoostingClassifier(random_state=0).fit(X[:n], y[:n])
        return log_loss(y[n:], model.predict_proba(X[n:]))
    held, stop = n // 10, early_stopping(50, verbose=False)
    model = LGBMRegressor(n_estimators=5000, learning_rate=0.03, num_leaves=63, verbose=-1)
    model.fit(X[held:n], y[held:n], eval_X=X[:held], eval_y=y[:held], callbacks=[stop])
    return rmse(y[n:], model.predict(X[n:]))


def raw_tables():
    heading("Raw tables", "Data", "Score", "covary", "Seconds", "Boosting", "Seconds")
    for name, target, score in (
        ("housing", "median_house_value", "rmse"),
        ("adult", "y", "log_loss"),
    ):
        with tempfile.TemporaryDirectory() as folder:
            files = DATA / name / "train.parquet", "--test", DATA / name / "test.parquet"
            words = "-m", "covary", "fit", *files, "--target", target, "-o", f"{folder}/m", "--json"
            seconds, printed = timed(lambda words=words: command(*words))
        ours = json.loads(printed)["test"]["gp"][score]
        row(name, score, ours, seconds, *timed(lambda name=name: _boosted(name))[::-1])


def reading():
    heading("Reading and starting", "Job", "covary (s)", "Bare (s)", "Our time over theirs")
    flights = pd.concat(pd.read_parquet(file) for file in (DATA / "flights").glob("*.parquet"))
    mixed = flights.iloc[:, -3:].assign(
        speed=flights.distance / 7,
        carrier="line " + (flights.distance % 20).astype(str),
        day=pd.Timestamp("2008-01-01") + pd.to_timedelta(flights.distance % 120, "D"),
    )
    for name, table in (("whole numbers", flights.astype(int)), ("mixed columns", mixed)):
        with tempfile.TemporaryDirectory() as folder:
            table.to_csv(path := Path(folder) / "big.csv", index=False)

            def ours(path=path):
                sheet = read_sheet(path, keep_text=False)
                return sheet.typed_table(sheet.names)

            mine, bare = race(ours, lambda path=path: pyarrow.csv.read_csv(path))
        row(f"{len(table):,} rows of {name}; PyArrow", mine, bare, ratio(mine, bare))
    mine, bare = race(
        lambda: command("-m", "covary", "--help"),
        lambda: command("-c", "import sklearn.gaussian_process"),
    )
    row("`covary --help`; importing scikit-learn's GP", mine, bare, f"{mine / bare:.2f}x")
