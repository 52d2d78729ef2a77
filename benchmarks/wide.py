"""Every feature, on rows that no other benchmark uses, beside a peer or a tenth of the size."""

import os
import subprocess
import sys
import tempfile
import warnings
from copy import copy
from functools import partial
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from scipy.linalg import cho_factor
from sklearn.base import clone
from sklearn.gaussian_process import GaussianProcessClassifier, GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk

import covary
from benchmarks.harness import heading, race, ratio, rmse, row, standardised, timed
from benchmarks.small_fits import fit_scikit_learn
from covary import Campaign, Forecaster, GPClassifier, GPRegressor, kernels, methods

quick_race = partial(race, rounds=3, spell=0.15)
FIXED = {"noise_std": 0.2, "optimize": False}


def made_up(n_rows, n_columns, seed=0):
    """Up to four columns matter, through two waves and a product."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (n_rows, n_columns))
    a, b, c, d = (X[:, i % n_columns] for i in range(4))
    return X, np.sin(2.3 * a) + 0.4 * b * c + 0.5 * np.cos(a + d) + 0.2 * rng.normal(size=n_rows)


def _compared(name, ours, theirs):
    mine, other = quick_race(ours, theirs)
    row(name, 1e3 * mine, 1e3 * other, ratio(other, mine))


def kernel_matrices():
    X, other = made_up(2000, 6)[0], made_up(2000, 6, 1)[0]
    heading("Kernel matrices, 2,000 × 2,000, ms", "Kernel", "covary", "scikit-learn", "Lead")
    for name, ours, theirs, d in (
        ("RBF", kernels.RBF(), sk.RBF(), 6),
        ("Matérn 1/2", kernels.Matern(nu=0.5), sk.Matern(nu=0.5), 6),
        ("Matérn 5/2", kernels.Matern(), sk.Matern(nu=2.5), 6),
        ("Rational quadratic", kernels.RationalQuadratic(), sk.RationalQuadratic(), 6),
        (
            "… with alpha = 1.5",
            kernels.RationalQuadratic(alpha=1.5),
            sk.RationalQuadratic(1, 1.5),
            6,
        ),
        ("Periodic", kernels.Periodic(), sk.ExpSineSquared(), 1),
        ("Linear", kernels.Linear(), sk.DotProduct(0), 6),
        (
            "RBF × Periodic + Linear",
            kernels.RBF() * kernels.Periodic() + kernels.Linear(),
            sk.RBF() * sk.ExpSineSquared() + sk.DotProduct(0),
            1,
        ),
    ):
        A, B = X[:, :d], other[:, :d]
        _compared(name, partial(ours, A, B), partial(theirs, A, B))
    for ours in (kernels.Harmonics(), kernels.RandomWalk(), kernels.Categorical()):
        name, A, B = type(ours).__name__, X[:, :1].round(1), other[:, :1].round(1)
        _compared(f"{name}, beside their RBF", partial(ours, A, B), partial(sk.RBF(), A, B))


def kernel_fits():
    k, c, (X_test, y_test) = kernels, sk.ConstantKernel(), made_up(2000, 2, 1)
    rbf, wave, each = c * sk.RBF([1, 1]), {"period": 2.7, "columns": 0}, np.ones(2)
    columns = "400 rows", "scikit-learn", "Lead", "3,000 rows", "30,000 rows", "Method", "RMSE"
    heading("Fitting and predicting with each kernel, seconds", "Kernel", *columns)
    for name, ours, theirs in (
        ("RBF", k.RBF(), rbf),
        ("Matérn 1/2", k.Matern(nu=0.5), c * sk.Matern(each, nu=0.5)),
        ("Rational quadratic", k.RationalQuadratic(), c * sk.RationalQuadratic()),
        ("Linear + Constant", k.Linear() + k.Constant(), c * sk.DotProduct()),
        ("RBF + Matérn", k.RBF() + k.Matern(), rbf + c * sk.Matern(each, nu=2.5)),
        ("RBF × Linear", k.RBF() * k.Linear(), rbf * sk.DotProduct(0, "fixed")),
        ("RBF × Periodic", k.RBF() * k.Periodic(**wave), None),
        ("RBF + Harmonics", k.RBF() + k.Harmonics(**wave), None),
        ("RandomWalk", k.RandomWalk(), None),
        ("NNGP", k.NNGP(3), None),
    ):

        def job(model, n):
            return model.fit(*made_up(n, 2)).predict(X_test, return_std=True)[0]

        model, peer = GPRegressor(ours), ["", ""]
        small = quick_race(partial(job, model, 400))[0]
        if theirs:
            peer = GaussianProcessRegressor(theirs + sk.WhiteKernel(0.1), normalize_y=True)
            with warnings.catch_warnings(action="ignore"):
                other = quick_race(partial(job, peer, 400))[0]
            peer = [other, ratio(other, small)]
        (middle, _), (large, mean) = (timed(partial(job, model, n)) for n in (3000, 30_000))
        row(name, small, *peer, middle, large, type(model.method_).__name__, rmse(y_test, mean))


def small_defaults():
    """The like of scikit-learn's model is `method="exact"`. Five rows take no arithmetic."""
    times = "scikit-learn", "Exact", "Lead", "Default", "Lead", "Default on 5 rows"
    errors = "RMSE: scikit-learn", "Exact", "Default"
    heading("Fits of small tables, ms", "Rows × columns", *times, *errors)
    for n, d in ((50, 1), (50, 10), (200, 100), (400, 1), (400, 5), (1200, 1)):
        found = []
        for seed in range(1, 6):
            (X, y), (X_test, y_test) = made_up(n, d, seed), made_up(2000, d)
            X, X_test = standardised(X, X_test)
            ours = GPRegressor(method="exact").fit, GPRegressor().fit
            fits = [partial(fit, X, y) for fit in (fit_scikit_learn, *ours)]
            errors = [rmse(y_test, fit().predict(X_test)) for fit in fits]
            seconds = race(*fits, partial(ours[1], X[:5], y[:5]), rounds=1, spell=0.1)
            found.append([*(1e3 * own for own in seconds), *errors])
        theirs, exact, default, floor, *errors = np.mean(found, axis=0)
        leads = exact, ratio(theirs, exact), default, ratio(theirs, default)
        row(f"{n:,} × {d}", theirs, *leads, floor, *errors)


def fitted_models():
    (X, y), many = made_up(1001, 5), made_up(200_000, 5, 1)[0]
    ours = GPRegressor(kernels.Matern(1.5, variance=1.0), **FIXED).fit(X[:-1], y[:-1])
    kernel = sk.Matern(1.5, nu=2.5) + sk.WhiteKernel(0.04)
    theirs = GaussianProcessRegressor(kernel, optimizer=None).fit(X[:-1], y[:-1])
    heading("An exact model of 1,000 rows, ms", "Call", "covary", "scikit-learn", "Lead")
    for name, *given in (
        ("Mean of one row", many[:1]),
        ("Mean and std of one row", many[:1], True),
        ("Mean and std of 200,000 rows", many, True),
        ("Covariance of 2,000 rows", many[:2000], False, True),
    ):
        _compared(name, partial(ours.predict, *given), partial(theirs.predict, *given))
    few = many[:1000]
    _compared("10 draws", partial(ours.sample, few, 10), partial(theirs.sample_y, few, 10))

    def updated():
        copy(ours).partial_fit(X[-1:], y[-1:])

    refit = GaussianProcessRegressor(kernel, optimizer=None).fit
    _compared("One more row, beside a refit", updated, partial(refit, X, y))
    with tempfile.TemporaryDirectory() as folder:
        mine, other = f"{folder}/ours", f"{folder}/theirs"
        _compared("Save", partial(ours.save, mine), partial(joblib.dump, theirs, other))
        _compared("Load", partial(covary.load, mine), partial(joblib.load, other))
        for name, std in (("Load and predict a mean", False), ("Load and predict a std", True)):
            _compared(
                name,
                lambda std=std: covary.load(mine).predict(many[:1], std),
                lambda std=std: joblib.load(other).predict(many[:1], std),
            )
    table = pd.DataFrame(X, columns=[*"abcde"])
    calls = (partial(m.fit(table, y).predict, table[:1], True) for m in (ours, theirs))
    _compared("One row of a data frame", *calls)
    tiny, K = clone(ours).fit(X[:5], y[:5]), kernel(X)
    for name, floor in (
        ("Floor: mean of one row, given 5", partial(tiny.predict, many[:1])),
        ("Floor: mean and std of one row, given 5", partial(tiny.predict, many[:1], True)),
        ("Floor: SciPy's Cholesky factorisation", partial(cho_factor, K, check_finite=False)),
    ):
        row(name, 1e3 * quick_race(floor)[0], "", "")


def small_classifiers():
    heading("Classifiers, ms", "Call", "covary", "scikit-learn", "Lead")
    for n, classes in ((60, 2), (60, 3), (400, 2), (400, 3)):
        X, f = made_up(n, 4)
        y = np.digitize(f, np.quantile(f, np.arange(1, classes) / classes))
        models = GPClassifier(), GaussianProcessClassifier(1.0 * sk.RBF(np.ones(4)))
        with warnings.catch_warnings(action="ignore"):
            _compared(f"Fit {n} rows, {classes} classes", *(partial(m.fit, X, y) for m in models))
        for count in (1, 20_000) if n > 100 else ():
            new = made_up(count, 4, 1)[0]
            _compared(f"… predict {count:,}", *(partial(m.predict_proba, new) for m in models))
    X, y = made_up(6, 4)[0], np.arange(6) % 2
    for name, floor in (
        ("Floor: fit 6 rows", partial((tiny := GPClassifier()).fit, X, y)),
        ("Floor: predict 1, given 6", partial(tiny.predict_proba, X[:1])),
    ):
        row(name, 1e3 * quick_race(floor)[0], "", "")


def _series(n):
    t = np.arange(n)
    walk = np.random.default_rng(0).normal(size=(2, n))
    return t, 50 + 3 * np.sin(t / 2.7) + 0.1 * walk[0].cumsum() + walk[1]


def _asking(n):
    X, y = made_up(n, 4)
    return lambda: Campaign(dict.fromkeys("abcd", (-2, 2))).tell(X, y).ask(4)


def _predicting(n, call="predict_interval", rows=2000, counts=False, **settings):
    X, y = made_up(rows, 3)
    y = np.random.default_rng(0).poisson(np.exp(1 + y / 2)) if counts else y
    return partial(getattr(GPRegressor(**settings).fit(X, y), call), made_up(n, 3, 1)[0])


def tenfold():
    """Each job is linear in its size, or better, unless its name says otherwise."""

    def fitting(d, **settings):
        return lambda n: partial(GPRegressor(**settings).fit, *made_up(n, d))

    matern = {"kernel": kernels.Matern(1.0, variance=1.0), **FIXED}
    jobs = {
        "Default fit, 1 column": (200_000, fitting(1)),
        "Default fit, 3 columns": (200_000, fitting(3)),
        "Default fit, 100 columns": (5000, fitting(100)),
        "SVGP(200) fit": (200_000, fitting(6, method=methods.SVGP(200))),
        "Exact at fixed parameters (cubic)": (800, fitting(6, method="exact", **matern)),
        "Forecaster fit": (20_000, lambda n: partial(Forecaster().fit, *_series(n))),
        "Four suggestions (cubic)": (200, _asking),
        "Intervals, Exact": (100_000, partial(_predicting, rows=500)),
        "Intervals, Vecchia": (100_000, partial(_predicting, method=methods.Vecchia(30), **matern)),
        "Intervals, Student-t": (100_000, partial(_predicting, rows=300, likelihood="student_t")),
        "Intervals, Poisson": (
            100_000,
            partial(_predicting, rows=300, counts=True, likelihood="poisson"),
        ),
        "Intervals, negative binomial": (
            100_000,
            partial(_predicting, rows=300, counts=True, likelihood="negative_binomial"),
        ),
        "Gradients, Exact": (20_000, partial(_predicting, call="predict_gradient", rows=500)),
    }
    heading("Ten times the size", "Job", "Rows", "Seconds", "At ten times", "Growth")
    for name, (n, job) in jobs.items():
        job(n // 10)()
        small, large = (timed(job(size))[0] for size in (n, 10 * n))
        row(name, f"{n:,}", small, large, ratio(large, small))


def commands():
    """The first call has an empty cache of compiled code."""
    heading("Whole commands, seconds", "Command", "First call", "Later calls")
    script = (
        "import pandas as pd; from sklearn.gaussian_process import GaussianProcessRegressor as G, "
        "kernels as k; t = pd.read_csv('small.csv'); y = t.pop('y'); "
        "G(1.0 * k.Matern([1.0] * 3, nu=2.5) + k.WhiteKernel(), normalize_y=True).fit(t, y)"
    )
    jobs = {
        "A scikit-learn script that fits 200 rows": ["-c", script],
        "Floor: `fit`, 5 rows": "fit tiny.csv --target y -o tiny.covary",
        "`fit`, 200 rows": "fit small.csv --target y -o small.covary",
        "… with `--report`": "fit small.csv --target y -o small.covary --report r.html",
        "`predict`, 200 rows": "predict small.covary small.csv -o out.csv",
        "`predict`, a million rows": "predict small.covary million.csv -o out.csv",
        "`fit`, 20,000 rows": "fit large.csv --target y -o large.covary",
        "`forecast`, 200 rows": "forecast series.csv --time t --target y --horizon 12",
        "`suggest`, 200 results": "suggest small.csv --target y --space space.toml --goal max",
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, n in (("tiny", 5), ("small", 200), ("large", 20_000), ("million", 1_000_000)):
            X, y = made_up(n, 3)
            table = pd.DataFrame(X, columns=[*"abc"]).assign(y=y)
            table.round(5).to_csv(f"{folder}/{name}.csv", index=False)
        pd.DataFrame(dict(zip("ty", _series(200), strict=True))).to_csv(f"{folder}/series.csv")
        Path(folder, "space.toml").write_text("".join(f"{c}={{min=-2,max=2}}\n" for c in "abc"))
        for i, (name, words) in enumerate(jobs.items()):
            words = ["-m", "covary", *words.split()] if isinstance(words, str) else words
            options = {"cwd": folder, "env": os.environ | {"NUMBA_CACHE_DIR": f"{folder}/{i}"}}
            run = partial(subprocess.run, [sys.executable, *words], capture_output=True, **options)
            first, *later = (timed(partial(run, check=True))[0] for _ in range(4))
            row(name, first, float(np.median(later)))
