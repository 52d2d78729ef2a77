"""Whole exact fits on four small tables, and prediction from one."""

import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk

from benchmarks.harness import heading, load, race, ratio, rmse, row, standardised, timed
from covary import GPRegressor, kernels, methods


def fit_scikit_learn(X, y):
    kernel = sk.ConstantKernel() * sk.Matern(np.ones(X.shape[1]), nu=2.5) + sk.WhiteKernel(0.1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        return GaussianProcessRegressor(kernel, normalize_y=True).fit(X, y)


def exact_fit():
    def compare(name):
        X, y, X_test, y_test = load(name)
        X, X_test = standardised(X, X_test)
        fits = (
            lambda: fit_scikit_learn(X, y),
            lambda: GPRegressor(kernels.Matern(nu=2.5), method="exact").fit(X, y),
            lambda: GPRegressor().fit(X, y),
        )
        errors = [rmse(y_test, timed(fit)[1].predict(X_test)) for fit in fits]
        theirs, ours, default = race(*fits, rounds=2)
        row(name, theirs, ours, ratio(theirs, ours), default, *errors)
        return errors

    times = "scikit-learn, s", "covary, s", "Lead", "Default kernel, s"
    heading("Whole exact fit", "Data", *times, "RMSE: scikit-learn", "covary", "default kernel")
    errors = np.array([compare(name) for name in ("yacht", "energy", "concrete", "airfoil")])
    row("Mean ratio to scikit-learn", "", "", "", "", *np.mean(errors / errors[:, :1], axis=0))


def prediction():
    from benchmarks.peers.gpytorch_models import Trainer, exact_predictor

    X, y, _, _ = load("flights")
    X, y = standardised(X)[0], standardised(y)[0]
    known = X[:1000], y[:1000]
    exact = GPRegressor(kernels.Matern(1.0), noise_std=0.8, optimize=False).fit(*known)
    sk_kernel = sk.ConstantKernel() * sk.Matern(np.ones(8), nu=2.5) + sk.WhiteKernel(0.64)
    scikit_learn = GaussianProcessRegressor(sk_kernel, optimizer=None).fit(*known)
    sparse = GPRegressor(
        kernels.RBF(1.0),
        method=methods.SVGP(inducing_points=known[0]),
        noise_std=0.8,
        optimize=False,
    ).fit(X[:20_000], y[:20_000])
    trainer = Trainer(X, y, known[0], 1024, "float64", natural=False)
    trainer.step()

    def compare(name, model, peers, X_new):
        calls = (lambda peer=peer: peer(X_new) for peer in peers.values())
        ours, *theirs = race(
            lambda: model.predict(X_new, return_std=True),
            *calls,
            rounds=5 if len(X_new) == 1 else 1,
        )
        best = int(np.argmin(theirs))
        row(
            name,
            f"{len(X_new):,}",
            1e3 * ours,
            list(peers)[best],
            1e3 * theirs[best],
            ratio(theirs[best], ours),
        )

    heading(
        "Prediction with std, ms", "Model", "Rows", "covary", "Fastest peer", "Its time", "Lead"
    )
    exact_peers = {
        "scikit-learn": lambda X_new: scikit_learn.predict(X_new, return_std=True),
        "GPyTorch": exact_predictor(*known),
    }
    for n in (1, 100_000):
        compare("Exact, 1,000 rows", exact, exact_peers, X[-n:])
        compare("SVGP, m = 1,000", sparse, {"GPyTorch": trainer.predict}, X[-n:])
