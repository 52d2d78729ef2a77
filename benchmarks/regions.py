"""The default model past memory, and on more threads."""

import tempfile
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

from benchmarks.big_fits import lightgbm
from benchmarks.harness import DATA, heading, in_fresh_process, peak_gigabytes, rmse, row, timed
from benchmarks.streams import two_workers
from covary import GPClassifier, GPRegressor, load
from covary.compute import threads

FILE_ROWS, FIELD_NOISE = 250_000, 0.1
TARGETS = {
    "Delay": lambda delay: delay,
    "Late or not": lambda delay: delay > 0,
    "Quarter hours late": lambda delay: np.maximum(delay, 0) // 15,
}


def read_flights(*parts, target="Delay"):
    tables = [pd.read_parquet(DATA / "flights" / f"{part}.parquet") for part in parts]
    table = pd.concat(tables, ignore_index=True)
    return table.assign(y=TARGETS[target](table.pop("arr_delay")))


def warm_up(model):
    """Load compiled code, so that no timing includes that."""
    table = generate_field(0, 5000)[0]
    model.fit(table.assign(y=table.y > 0), "y").predict(table[:50])


def fit_flights_and_print(target, directory, route):
    """Print the seconds to fit and to predict, the error, and the workers' peak gigabytes."""
    model = GPClassifier() if target == "Late or not" else GPRegressor()
    if target == "Quarter hours late":
        model = GPRegressor(likelihood="negative_binomial")
    warm_up(model)
    with two_workers() if route == "Dask" else nullcontext() as client:
        rows = directory
        if route == "Dask":
            import dask.dataframe as dd

            rows = dd.read_parquet(directory)
        elif route != "Files":
            rows = pd.read_parquet(directory)
            rows = rows if route == "Memory" else rows.sample(675_000, random_state=0)
        fit_seconds = timed(partial(model.fit, rows, "y"))[0]
        worker_peak = max(client.run(peak_gigabytes).values()) if client else 0.0
    y = (X := read_flights("test", target=target)).pop("y").to_numpy()
    if target == "Delay":
        seconds, error = timed(lambda: rmse(y, model.predict(X)))
    elif target == "Late or not":
        seconds, error = timed(lambda: -np.log(model.predict_proba(X)[range(len(y)), 1 * y]).mean())
    else:
        seconds, error = timed(lambda: -model.log_density(X, y).mean())
    print(fit_seconds, seconds, error, worker_peak)


def all_flights(targets=TARGETS):
    columns = "Target", "From", "Fit, s", "Predict, s", "Error", "Peak GB", "A worker's"
    heading("The default model on all the flights", *columns)
    for target in targets:
        table = read_flights("train", "more", target=target)
        routes = ("Files", "Dask", "Memory") if target == "Delay" else ("Files", "A sample")
        with tempfile.TemporaryDirectory() as directory:
            for start in range(0, len(table), FILE_ROWS):
                path = f"{directory}/{start:07}.parquet"
                table[start : start + FILE_ROWS].to_parquet(path, index=False)
            for route in routes:
                code = "from benchmarks.regions import fit_flights_and_print\n"
                *figures, worker_peak, peak = in_fresh_process(
                    f"{code}fit_flights_and_print{target, directory, route}"
                )
                row(target, route, *figures, peak, worker_peak or "")
        if target == "Delay":
            values, test = table.to_numpy(float), read_flights("test").to_numpy(float)
            seconds, predicted = timed(
                partial(lightgbm, values[:, :-1], values[:, -1], test[:, :-1])
            )
            row(target, "LightGBM", seconds, "", rmse(test[:, -1], predicted), "", "")


def generate_field(seed, row_count):
    """Return a table and its true values: plane waves on the unit square, over 13 octaves."""
    rng, waves = np.random.default_rng(seed), np.random.default_rng(2**31)
    X, f = rng.uniform(size=(2, row_count)), np.zeros(row_count)
    for octave in np.repeat(range(13), 2):
        angle, phase = waves.uniform(0, 2 * np.pi, 2)
        frequency = 2 * np.pi * 2**octave * waves.uniform(0.7, 1.4)
        f += 0.8**octave * np.sin(frequency * (X[0] * np.cos(angle) + X[1] * np.sin(angle)) + phase)
    return pd.DataFrame({"a": X[0], "b": X[1], "y": rng.normal(f, FIELD_NOISE)}), f


def write_field(directory, row_count):
    for index in range(len(list(Path(directory).iterdir())), row_count // FILE_ROWS):
        table = generate_field(index + 1, FILE_ROWS)[0]
        table.to_parquet(f"{directory}/{index:04}.parquet", use_dictionary=False)


def fit_field_and_print(directory):
    model, (table, f) = GPRegressor(), generate_field(0, 20_000)
    warm_up(model)
    fit_seconds = timed(partial(model.fit, directory, "y"))[0]
    with tempfile.TemporaryDirectory() as model_directory:
        model.save(path := Path(model_directory) / "model.covary")
        load_seconds, model = timed(partial(load, path))
        seconds, mean = timed(partial(model.predict, table))
        low, high = model.predict_interval(table)
        coverage = np.mean((low <= table.y) & (table.y <= high))
        print(
            fit_seconds, path.stat().st_size / 1e9, load_seconds, seconds, rmse(f, mean), coverage
        )


def detailed_field():
    columns = "Fit, s", "File, GB", "Load, s", "Predict, s", "RMSE", "95% coverage", "Peak GB"
    heading("The default model on a field with fine detail", "Rows", *columns)
    with tempfile.TemporaryDirectory() as directory:
        for row_count in (10**6, 10**7, 10**8):
            write_field(directory, row_count)
            code = "from benchmarks.regions import fit_field_and_print\n"
            row(f"{row_count:,}", *in_fresh_process(f"{code}fit_field_and_print({directory!r})"))


class SectionTimer:
    """A pool that starts no task, so the caller runs every item. It times the parallel sections."""

    def __init__(self):
        self.pending, self.seconds = 0, 0.0

    def submit(self, *_):
        self.seconds -= 0 if self.pending else time.perf_counter()
        self.pending += 1
        return self

    def cancel(self):
        self.pending -= 1
        self.seconds += 0 if self.pending else time.perf_counter()
        return True


def measure_serial_fraction(job):
    """Return the fraction of one thread's time that is outside the sections for 16 threads."""
    with mock.patch.object(threads, "_get_pool", return_value=(timer := SectionTimer())):
        seconds = timed(partial(job, 16))[0]
    return 1 - timer.seconds / seconds


def thread_scaling(rounds=5):
    heading("One thread and two", "Job", "One, s", "Two, s", "Speed-up", "Range", "Serial share")
    flights = read_flights("train", "more").sample(1_000_000, random_state=0)
    model, queries = GPRegressor().fit(flights, "y"), read_flights("test")

    def fit_rows(rows, thread_count):
        GPRegressor(n_threads=thread_count, verbose=False).fit(rows, "y")

    with tempfile.TemporaryDirectory() as directory:
        write_field(directory, 50_000_000)
        jobs = {
            "Fit 1,000,000 flights": partial(fit_rows, flights),
            "Predict 100,000 from them": lambda n: model.set_params(n_threads=n).predict(
                queries, True
            ),
            "Fit 50,000,000 rows of the field": partial(fit_rows, directory),
        }
        for name, job in jobs.items():
            count = 2 if "field" in name else rounds
            times = np.array([[timed(partial(job, n))[0] for n in (1, 2)] for _ in range(count)])
            ratios = times[:, 0] / times[:, 1]
            extremes = f"{ratios.min():.2f} to {ratios.max():.2f}"
            serial = f"{measure_serial_fraction(job):.1%}"
            row(name, *np.median(times, axis=0), f"{np.median(ratios):.2f}", extremes, serial)
