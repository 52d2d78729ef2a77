"""The inner loops: one exact value and gradient, one SVGP step, and one pass over the data."""

import numpy as np
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk

from benchmarks.harness import heading, load, race, ratio, read, row, standardised
from covary import kernels
from covary.compute.threads import use_threads
from covary.core.dataset import Dataset
from covary.core.parameters import ParameterSpace, Scales
from covary.gp import GP
from covary.inference.sums import compute_sufficient_statistics
from covary.inference.variational import InducingPoints, NaturalParameters
from covary.likelihoods import Gaussian
from covary.methods import Exact
from covary.training.svi import Adam, State, Stepper


def flights():
    X, y, _, _ = load("flights")
    return standardised(X)[0], standardised(y)[0]


def as_in_a_fit(function, repeats=1):
    def run():
        with use_threads():
            for _ in range(repeats):
                function()

    return run


def unit_space(kernel, X):
    return ParameterSpace(
        GP(kernel(np.ones(X.shape[1]), variance=1.0), Gaussian(0.8)), Scales.from_data(X, 1.0)
    )


def exact_gradient():
    from benchmarks.peers.gpytorch_models import exact_value_and_gradient

    def contenders(X, y, repeats):
        gp, rows = unit_space(kernels.Matern, X).build_model(), Dataset(X, y[:, None])
        kernel = sk.ConstantKernel() * sk.Matern(np.ones(7), nu=2.5) + sk.WhiteKernel(0.64)
        peer = GaussianProcessRegressor(kernel, optimizer=None).fit(X, y)
        return (
            as_in_a_fit(lambda: Exact().objective(gp, rows), repeats),
            lambda: peer.log_marginal_likelihood(kernel.theta, True, clone_kernel=False),
            exact_value_and_gradient(X, y),
        )

    heading("Exact value and gradient, ms", "Rows", "covary", "scikit-learn", "GPyTorch", "Lead")
    X, y = flights()
    for n in (200, 1000, 4000):
        repeats = 20 if n < 500 else 1  # A fit sets up its threads once, not for each evaluation.
        ours, *peers = race(
            *contenders(X[:n, :7].copy(), y[:n], repeats), rounds=9 if n < 2000 else 1
        )
        ours /= repeats
        row(n, *(1e3 * t for t in (ours, *peers)), ratio(min(peers), ours))


def our_step(X, y, Z, batch_size, dtype, trainable=False):
    space, rows, rng = unit_space(kernels.RBF, X), Dataset(X, y[:, None]), np.random.default_rng(0)
    stepper, gp = Stepper(space, len(X), True, np.ones(X.shape[1])), space.build_model()
    points, q = (
        InducingPoints(gp, Z, dtype, trainable=trainable),
        NaturalParameters.from_prior(len(Z), 1),
    )
    state = [State(space.start, points, gp, q, Adam(0.9), Adam(0.9))]

    def step():
        state[0] = stepper.take_step(state[0], rows.sample_batch(batch_size, rng), 0.1, 0.01)[1]

    return as_in_a_fit(step)


def svgp_step():
    from benchmarks.peers.gpjax_models import svgp_step as gpjax_step
    from benchmarks.peers.gpytorch_models import Trainer

    columns = "covary", "GPyTorch", "GPJax", "Lead", "covary, float32", "GPyTorch, float32", "Lead"
    heading("SVGP step, ms", "m", "Batch", *columns)
    X, y = flights()
    for m in (200, 1000):
        for size in (100, 1024, 5000):
            problem = X, y, X[:m], size
            ours, torch, jax, ours32, torch32 = race(
                our_step(*problem, "float64"),
                Trainer(*problem, "float64", natural=True, trainable=False).step,
                gpjax_step(*problem),
                our_step(*problem, "float32"),
                Trainer(*problem, "float32", natural=True, trainable=False).step,
                rounds=5 if m < 500 else 3,
            )
            double = 1e3 * ours, 1e3 * torch, 1e3 * jax, ratio(min(torch, jax), ours)
            row(m, size, *double, 1e3 * ours32, 1e3 * torch32, ratio(torch32, ours32))


def step_against_rows():
    heading("SVGP step (m = 200, batch 1,024) against the table's size", "Rows", "ms")
    parts = [read("flights", part) for part in ("train", "more", "test")]
    X, y = (standardised(np.concatenate(arrays))[0] for arrays in zip(*parts, strict=True))
    sizes = 10_000, 2_000_000
    times = race(*(our_step(X[:n], y[:n], X[:200], 1024, "float64") for n in sizes))
    for n, seconds in zip(sizes, times, strict=True):
        row(f"{n:,}", 1e3 * seconds)


def data_pass():
    heading(
        "A pass of 2nm² operations, GFLOP/s", "m", "Precision", "Pass", "Matrix product", "Share"
    )
    X, y = flights()
    gp = unit_space(kernels.RBF, X).build_model()

    def contenders(m, dtype, n):
        points, rows = InducingPoints(gp, X[:m], dtype), Dataset(X[:n], y[:n, None])
        A = np.ones((2000, 2000), dtype)
        return as_in_a_fit(
            lambda: compute_sufficient_statistics(points, gp.likelihood, rows)
        ), lambda: A @ A

    for m, n in ((200, 200_000), (1000, 30_000)):
        for dtype in ("float64", "float32"):
            ours, product = race(*contenders(m, dtype, n), rounds=3)
            speed, peak = 2 * n * m**2 / ours / 1e9, 16 / product
            row(m, dtype, speed, peak, f"{speed / peak:.0%}")
