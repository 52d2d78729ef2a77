"""Loading the data, timing side by side, and printing Markdown tables."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

DATA = Path(os.environ.get("COVARY_DATA", "../shared/data"))


def read(name, part):
    """Return the inputs and the target, which is the last column."""
    table = pd.read_parquet(DATA / name / f"{part}.parquet")
    return np.ascontiguousarray(table.iloc[:, :-1], dtype=float), table.iloc[:, -1].to_numpy()


def load(name):
    return *read(name, "train"), *read(name, "test")


def standardised(X, *others):
    """Scale by the training rows, for peers that need it."""
    mean, std = X.mean(axis=0), X.std(axis=0)
    return [(array - mean) / np.where(std > 0, std, 1) for array in (X, *others)]


def timed(function):
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def race(*functions, rounds=5, spell=0.4):
    """Return each function's median seconds a call. They take turns, so drift hits all alike."""
    times = [[] for _ in functions]
    for function in functions:
        function()
    for _ in range(rounds):
        for function, record in zip(functions, times, strict=True):
            time.sleep(0.1)  # Lets the last library's threads stop spinning.
            calls = []
            while sum(calls) < spell:
                calls.append(timed(function)[0])
            record.append(np.median(calls))
    return [float(np.median(record)) for record in times]


def peak_gigabytes():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9


def in_fresh_process(code):
    """Run code that prints numbers; return them, and the peak gigabytes of its process."""
    peak = "from benchmarks.harness import peak_gigabytes; print(peak_gigabytes())"
    done = subprocess.run(
        [sys.executable, "-c", f"{code}\n{peak}"], stdout=subprocess.PIPE, check=True
    )
    return [float(word) for word in done.stdout.split()]


def rmse(y, predicted):
    return float(np.sqrt(np.mean((y - predicted) ** 2)))


def coverage(y, mean, std):
    return float(np.mean(np.abs(y - mean) <= 1.959964 * std))


def heading(title, *columns):
    print(f"\n### {title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)


def row(*cells):
    shown = (f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(shown)} |", flush=True)


def ratio(theirs, ours):
    return f"{theirs / ours:.1f}x"
