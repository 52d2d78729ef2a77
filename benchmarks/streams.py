"""Past memory: a hundred million rows from files, and the same pass on Dask workers."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from benchmarks.harness import (
    DATA,
    heading,
    in_fresh_process,
    race,
    ratio,
    rmse,
    row,
    timed,
)
from covary import GPRegressor, kernels, methods
from covary.io.stream import Stream

POINTS, FILE_ROWS = 200, 2_500_000


def synthetic(seed, n_rows):
    """Eight inputs. The first is a time that runs on from file to file."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(0, 1, (8, n_rows))
    X[0] = (seed + np.sort(X[0])) / 10
    f = np.sin(2 * X[0]) + np.sin(6 * X[1]) * X[2] + X[3] * X[4] + np.cos(4 * X[5])
    return pa.table([*X, f + 0.3 * rng.normal(size=n_rows)], [*"abcdefgh", "y"]), f


def write_files(folder, count):
    for i in range(len(list(Path(folder).iterdir())), count):
        path = Path(folder) / f"{i:03}.parquet"
        pyarrow.parquet.write_table(synthetic(i, FILE_ROWS)[0], path, use_dictionary=False)


def fit_and_print(folder):
    """Print the seconds of the whole fit and of its closing pass, and the error from the truth."""
    summed, passes = Stream.sum_over_blocks, []
    Stream.sum_over_blocks = lambda *given: (
        passes.append(timed(lambda: summed(*given))) or passes[-1][1]
    )
    seconds, model = timed(lambda: GPRegressor(method=methods.SVGP(POINTS)).fit(folder, "y"))
    new, f = synthetic(2, 10_000)
    print(seconds, passes[-1][0], rmse(f, model.predict(new)))


def hundred_million():
    columns = "Rows", "Fit (s)", "Peak GB", "Pass (s)", "GFLOP/s", "Matrix product", "Share", "RMSE"
    heading(f"SVGP with {POINTS} points, from Parquet files", *columns)
    A = np.ones((2000, 2000))
    with tempfile.TemporaryDirectory() as folder:
        for count in (4, 40):
            write_files(folder, count)
            code = f"from benchmarks.streams import fit_and_print; fit_and_print({folder!r})"
            (seconds, passing, error, peak), n = in_fresh_process(code), count * FILE_ROWS
            speed, product = 2 * n * POINTS**2 / passing / 1e9, 16 / race(lambda: A @ A)[0]
            row(f"{n:,}", seconds, peak, passing, speed, product, f"{speed / product:.0%}", error)


@contextmanager
def two_workers():
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


def dask_fits():
    import dask.dataframe as dd

    paths = [DATA / "flights" / f"{part}.parquet" for part in ("train", "more")]
    flights, new = (
        pd.concat(map(pd.read_parquet, paths)),
        pd.read_parquet(DATA / "flights/test.parquet"),
    )
    X, target = flights.iloc[:, :-1], flights.columns[-1]
    method = methods.Sparse(inducing_points=X.sample(POINTS, random_state=0).to_numpy(float))
    kernel = kernels.Matern(2 * X.std().to_numpy(), variance=900.0)
    model = GPRegressor(kernel, method=method, noise_std=30.0, optimize=False)
    heading(
        f"{len(X):,} flights at fixed parameters",
        "Route",
        "Seconds",
        "Against memory",
        "Largest gap",
    )
    with tempfile.TemporaryDirectory() as folder, two_workers():
        for i in range(8):
            flights[i::8].to_parquet(f"{folder}/{i}.parquet", index=False)
        files = sorted(Path(folder).iterdir())
        routes = {
            "In memory, two threads": lambda: model.fit(X, flights[target]),
            "Streamed, two threads": lambda: model.fit(
                lambda: map(pyarrow.parquet.read_table, files), target
            ),
            "Dask, two one-thread workers": lambda: model.fit(dd.read_parquet(folder), target),
        }
        answers = [np.array(fit().predict(new, return_std=True)) for fit in routes.values()]
        times = race(*routes.values(), rounds=3)
    for name, seconds, answer in zip(routes, times, answers, strict=True):
        row(name, seconds, ratio(seconds, times[0]), float(np.abs(answer - answers[0]).max()))
