"""Seeded random problems, fitted with defaults."""

import warnings

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

from benchmarks.harness import heading, rmse, row, timed
from covary import GPClassifier, GPRegressor

SHAPES = {
    "smooth": lambda u: np.sin(3 * u),
    "linear": lambda u: u,
    "steps": lambda u: np.floor(2 * u),
    "spike": lambda u: np.exp(-200 * u**2),
    "pure noise": lambda u: 0 * u,
}


def awkward_problem(seed):
    """Return training inputs, their target, and new inputs: some near, and one very far."""
    rng = np.random.default_rng(seed)
    n = int(np.exp(rng.uniform(0, np.log(4000 if seed % 25 == 24 else 400))))
    n, d = max(n, 1600) if seed % 50 == 49 else n, int(np.exp(rng.uniform(0, np.log(30))))
    X = rng.standard_t(rng.choice([1.5, 50]), (n + 20, d))
    if rng.random() < 0.25:
        X = X[rng.integers(1 + n // rng.choice([2, 30]), size=len(X))]
    if rng.random() < 0.25:
        X[:, -1] = 2 * X[:, 0] + rng.choice([0, 1e-9]) * X[:, -1]
    if rng.random() < 0.2:
        X[:, rng.integers(d)] = rng.integers(rng.choice([1, 3]), size=len(X))
    f = list(SHAPES.values())[rng.integers(len(SHAPES))](X[:, :3].mean(axis=1))
    y = f + rng.choice([0, 1e-6, 0.1, 1]) * rng.standard_t(rng.choice([1, 3, 50]), len(X))
    X, y = (
        (values + rng.choice([0, 1e4], size)) * 10.0 ** rng.uniform(-9, 12, size)
        for values, size in ((X, d), (y, 1))
    )
    return X[:n], y[:n], np.vstack([X[n:], X[:1], 1e6 * X[:1]])


def check_awkward_problem(seed):
    """Raise on a crash, a warning, a NaN or a negative variance. A fifth are also classified."""
    X, y, new = awkward_problem(seed)
    with warnings.catch_warnings(action="error"):
        model = GPRegressor().fit(X, y)
        mean, std = model.predict(new, return_std=True, latent=True)
        variance = model.predict(new, return_cov=True)[1].diagonal()
        found = [mean, std, variance, model.feature_importances_, model.log_marginal_likelihood_]
        assert all(np.isfinite(values).all() for values in found) and variance.min() >= 0
        labels = np.digitize(y, np.quantile(y, [0.3, 0.7][: 1 + seed % 2]))
        if seed % 5 == 0 and len(set(labels)) > 1:
            probabilities = GPClassifier().fit(X, labels).predict_proba(new)
            assert probabilities.min() >= 0 and np.allclose(probabilities.sum(axis=1), 1)


TRAITS = "copies", "skew", "zeros", "wild inputs", "rare levels", "gaps", "weights", "trend"
FRESH_ROWS = 400


def untidy_problem(seed):
    """Return its traits, a table, the target, the weights, and a fresh table and target."""
    rng = np.random.default_rng([1, seed])
    n = int(np.exp(rng.uniform(np.log(20), np.log(20_000 if seed % 50 == 49 else 500))))
    traits, size = [trait for trait in TRAITS if rng.random() < 0.3], n + FRESH_ROWS
    X = rng.normal(size=(size, rng.integers(1, 9)))
    f = list(SHAPES.values())[rng.integers(len(SHAPES))](X[:, :3].mean(axis=1))
    table = pd.DataFrame(X * 10.0 ** rng.uniform(-3, 5, X.shape[1])).add_prefix("x")
    weights = rng.integers(1, 10, size) if "weights" in traits else np.ones(size)
    if "trend" in traits:  # The fresh rows lie up to a fifth beyond the others.
        table["t"] = np.append(rng.uniform(0, 1, n), rng.uniform(1, 1.2, FRESH_ROWS))
        f = f + 3 * table["t"].to_numpy()
    if "rare levels" in traits:
        level = np.minimum(rng.zipf(1.6, size), 99)
        table["level"], f = [f"L{own}" for own in level], f + rng.normal(0, 0.5, 100)[level]
    y = f + rng.choice([0.05, 0.3, 1]) * rng.normal(size=size) / np.sqrt(weights / weights.mean())
    y = np.exp((y - y.mean()) / y.std()) if "skew" in traits else y
    y = np.maximum(y - np.quantile(y[:n], 0.4), 0) if "zeros" in traits else y
    if "wild inputs" in traits:
        table.loc[rng.integers(n, size=1 + n // 100), "x0"] *= 1e4
    if "gaps" in traits:
        y[:n][rng.random(n) < 0.15] = np.nan
    rows = rng.integers(n, size=2 * n) if "copies" in traits else np.arange(n)
    return traits, table.iloc[rows], y[rows], weights[rows], table[n:], y[n:]


def untidy_scores(seed):
    """Return the RMSE over the better of the mean's and a plane's, and the 95% coverage."""
    from sklearn.linear_model import LinearRegression

    _, table, y, weights, new, truth = untidy_problem(seed)
    with warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", "Left out")
        model = GPRegressor().fit(table, y, sample_weight=weights)
        mean, (lower, upper) = model.predict(new), model.predict_interval(new)
    known, numbers = ~np.isnan(y), table.columns.difference(["level"])
    plane = LinearRegression().fit(table[numbers][known], y[known], weights[known])
    simple = np.average(y[known], weights=weights[known]), plane.predict(new[numbers])
    covers = np.mean((lower <= truth) & (truth <= upper))
    return rmse(truth, mean) / min(rmse(truth, own) for own in simple), float(covers)


def untidy_problems(count=1000):
    ratios, covers = np.transpose([untidy_scores(seed) for seed in range(count)])
    columns = "Median", "Over 1.1", "Over 1.5", "Worst", "Mean coverage", "Under 0.8", "Least"
    heading(f"{count:,} untidy problems: RMSE over a simple model's, and coverage", *columns)
    errors = np.median(ratios), np.sum(ratios > 1.1), np.sum(ratios > 1.5), ratios.max()
    row(*errors, covers.mean(), np.sum(covers < 0.8), covers.min())


def covered(seed, n_rows):
    """Draw from a GP by the dense formula, and say which of 100 new values the intervals hold."""
    rng = np.random.default_rng([seed, n_rows])
    X = rng.uniform(0, 1, (n_rows + 100, rng.integers(1, 6)))
    scaled = X / np.exp(rng.uniform(-2, 0.5, X.shape[1]))
    r = cdist(scaled, scaled)
    K = [np.exp(-r), (1 + r) * np.exp(-r), np.exp(-(r**2) / 2)][seed % 3]
    noise = np.exp(rng.uniform(-3.5, -0.5))
    y = np.linalg.cholesky(K + noise**2 * np.eye(len(X))) @ rng.normal(size=len(X))
    lower, upper = GPRegressor().fit(X[100:], y[100:]).predict_interval(X[:100])
    return (lower <= y[:100]) & (y[:100] <= upper)


def random_problems():
    def failures():
        for seed in range(1000):
            try:
                check_awkward_problem(seed)
            except Exception as error:
                yield f"{seed}: {error!r}"

    heading("1,000 awkward problems", "Seconds", "Failures")
    seconds, failed = timed(lambda: list(failures()))
    row(seconds, "<br>".join(failed) or 0)


def known_gps():
    heading("Coverage of 95% intervals on draws from known GPs", "Rows", "Draws", "Coverage")
    pooled = []
    for n, count in ((10, 60), (30, 60), (100, 60), (500, 60), (2500, 15)):
        pooled += [covered(seed, n) for seed in range(count)]
        row(f"{n:,}", count, float(np.mean(pooled[-count:])))
    row("Pooled", len(pooled), float(np.mean(pooled)))
