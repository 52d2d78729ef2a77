"""The flight-delay study of Hensman, Fusi and Lawrence (2013), on seven inputs.

    python examples/flight_study.py DATA [-o FOLDER]

DATA is a folder with train.parquet and test.parquet of 2008 flights, or the Department of
Transportation's flights.csv for 2015, from which 800,000 complete rows are drawn. It fits SVGP
with more and more inducing points, under covary's defaults and under the classic settings.
"""

import argparse
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet
from matplotlib.figure import Figure

from covary import GPRegressor, kernels, methods, plots

INPUTS = ["month", "day_of_month", "day_of_week", "air_time", "arr_time", "dep_time", "distance"]
NAMES_IN_2015 = {
    "MONTH": "month",
    "DAY": "day_of_month",
    "DAY_OF_WEEK": "day_of_week",
    "AIR_TIME": "air_time",
    "ARRIVAL_TIME": "arr_time",
    "DEPARTURE_TIME": "dep_time",
    "DISTANCE": "distance",
    "ARRIVAL_DELAY": "arr_delay",
}
SETTINGS = {
    "covary's defaults": {},
    "classic settings": {
        "learn_inducing": False,
        "batch_size": 100,
        "natural_step": 0.1,
        "momentum": 0.9,
        "learning_rate": 0.01,
        "closing_pass": False,
    },
}


def read_flights(path):
    """Return the year, the training rows and the test rows."""
    if path.is_dir():
        return 2008, *(pyarrow.parquet.read_table(path / f"{n}.parquet") for n in ("train", "test"))
    options = pyarrow.csv.ConvertOptions(include_columns=list(NAMES_IN_2015))
    table = pyarrow.csv.read_csv(path, convert_options=options).drop_null()
    columns = {ours: table[theirs].to_numpy() for theirs, ours in NAMES_IN_2015.items()}
    for name in ("arr_time", "dep_time"):  # From hhmm to minutes after midnight.
        columns[name] = columns[name] // 100 * 60 + columns[name] % 100
    chosen = pyarrow.table(columns).take(np.random.default_rng(0).permutation(len(table))[:800_000])
    return 2015, chosen[len(chosen) // 8 :], chosen[: len(chosen) // 8]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("-o", "--output", type=Path, default=Path("out"))
    parser.add_argument("--inducing", type=int, nargs="+", default=[50, 100, 200, 500, 800, 1200])
    options = parser.parse_args(arguments)
    year, train, test = read_flights(options.data)
    title = f"US flights of {year}: {len(train):,} to train, {len(test):,} to test"
    print(title)
    X, X_test = (table.select(INPUTS) for table in (train, test))
    y, y_test = (table["arr_delay"].to_numpy() for table in (train, test))

    def rmse(predicted):
        return np.sqrt(np.mean((predicted - y_test) ** 2))

    design, design_test = (np.column_stack([np.ones(len(A)), A]) for A in (X, X_test))
    linear = rmse(design_test @ np.linalg.lstsq(design, y)[0])
    print(f"linear baseline: RMSE {linear:.2f}")
    curves, relevances = (
        Figure(figsize=size, layout="constrained") for size in ((6.4, 4), (9, 3.4))
    )
    ax = curves.subplots()
    ax.axhline(linear, color="grey", linestyle="--", label="linear baseline")
    for (name, settings), bars in zip(SETTINGS.items(), relevances.subplots(1, 2), strict=True):
        errors = []
        for m in options.inducing:
            model = GPRegressor(kernels.RBF(), method=methods.SVGP(m, **settings)).fit(X, y)
            errors.append(rmse(model.predict(X_test)))
            print(f"{name}, m = {m}: RMSE {errors[-1]:.2f}", flush=True)
        ax.plot(options.inducing, errors, marker="o", label=name)
        plots.relevance(model, bars, ard=True).set_title(f"{name}, m = {m:,}")
    ax.set(xlabel="Inducing points, m", ylabel="Test RMSE, minutes", title=title)
    ax.legend()
    options.output.mkdir(parents=True, exist_ok=True)
    curves.savefig(options.output / "flight_rmse.png", dpi=110)
    relevances.savefig(options.output / "flight_relevance.png", dpi=110)


if __name__ == "__main__":
    main()
