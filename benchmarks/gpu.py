"""The default model and SVGP on a GPU, on generated rows: PYTHONPATH=src python -m benchmarks.gpu

It needs only NumPy, SciPy, Numba, scikit-learn, narwhals, pandas, PyArrow, PyTorch and GPyTorch.
`--device torch-cpu --small` tries it without a GPU.
"""

import argparse
from functools import partial

import numpy as np
import torch

from benchmarks.harness import heading, race, ratio, rmse, row, timed
from benchmarks.peers.gpytorch_models import Trainer
from benchmarks.steps import our_step
from covary import GPRegressor, kernels, methods
from covary.compute.devices import use_device


def made_up(n_rows, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 8))
    f = np.sin(2 * X[:, 0]) * X[:, 1] + np.cos(X[:, 2] + X[:, 3]) + 0.3 * X[:, 4] * X[:, 5]
    return X, (f + 0.3 * rng.normal(size=n_rows)) / 1.1


def finished(step):
    """A GPU works behind its caller's back, so each timing waits for it."""
    return lambda: (step(), torch.cuda.is_available() and torch.cuda.synchronize())


def compare_default_model(device, small):
    row_count, query_count = (5000, 500) if small else (700_000, 100_000)
    (X, y), (X_test, y_test) = made_up(row_count, 0), made_up(query_count, 1)
    title = f"The default model: {row_count:,} rows, and {query_count:,} predictions"
    heading(title, "Device", "Fit, s", "Predict, s", "Test RMSE")
    for name in ("cpu", device):
        model = GPRegressor(device=name, verbose=False)
        model.fit(X[:5000], y[:5000]).predict(X_test[:500])  # It compiles, and starts the device.
        fit_seconds = timed(partial(model.fit, X, y))[0]
        predict_seconds, (mean, _) = timed(partial(model.predict, X_test, return_std=True))
        row(name, fit_seconds, predict_seconds, rmse(y_test, mean))


def main(device, small):
    with use_device(device):  # Says so, if there is none.
        theirs_on = device.removeprefix("torch-")
    compare_default_model(device, small)
    (X, y), (X_test, y_test) = made_up(5000 if small else 1_000_000, 0), made_up(5000, 1)
    name = torch.cuda.get_device_name(theirs_on) if theirs_on != "cpu" else "no GPU"
    heading(f"SVGP step, ms ({name})", "m", "Batch", "Precision", "covary", "GPyTorch", "Lead")
    for m, size in (
        [(50, 256)] if small else [(200, 1024), (1000, 1024), (1000, 8192), (4000, 8192)]
    ):
        for dtype in ("float64", "float32"):
            problem = X, y, X[:m], size, dtype
            with use_device(device):
                peer = Trainer(*problem, natural=True, trainable=False, device=theirs_on)
                ours, theirs = race(finished(our_step(*problem)), finished(peer.step), rounds=3)
            row(m, size, dtype, 1e3 * ours, 1e3 * theirs, ratio(theirs, ours))

    m = 30 if small else 1000
    model = GPRegressor(
        kernels.RBF(),
        method=methods.SVGP(m, max_steps=50 if small else 2000),
        device=device,
        verbose=False,
    )
    seconds = timed(lambda: model.fit(X, y))[0]
    goal, peer = (
        rmse(y_test, model.predict(X_test)),
        Trainer(X, y, X[:m], 1024, "float32", natural=True, device=theirs_on),
    )
    heading(f"Time to equal accuracy, {len(X):,} rows, m = {m}", "Library", "Seconds", "Test RMSE")
    row("covary", seconds, goal)
    for spells in range(1, 3 if small else 11):
        peer.train_for(seconds)
        row("GPyTorch", spells * seconds, reached := rmse(y_test, peer.predict(X_test)[0]))
        if reached <= goal:
            break


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true")
    main(**vars(parser.parse_args()))
