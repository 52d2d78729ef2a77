"""`monotonic_cst`."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special

from covary import GPClassifier, GPRegressor, kernels, load, methods

SIGNS = {"dose": 1, "age": -1}


def generate_table(row_count, seed=0):
    """The function dips in `dose`, so an unconstrained fit is not monotone."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=["dose", "age", "other"])
    X["site"] = rng.choice(list("abcd"), row_count)
    f = X.dose + 0.4 * np.sin(3 * X.dose) - np.tanh(X.age) * (1 + (X.site == "a")) + np.sin(X.other)
    return X, f.to_numpy(), rng


def predict_response(model, X):
    return model.predict_proba(X)[:, 1] if hasattr(model, "classes_") else model.predict(X)


def compute_steps(model, row, name, grid):
    return np.diff(predict_response(model, row.iloc[[0] * len(grid)].assign(**{name: grid})))


X, F, RNG = generate_table(300)
Y = F + 0.3 * RNG.normal(size=300)
FITS = {
    "default": lambda: GPRegressor(monotonic_cst=SIGNS).fit(X, Y),
    "zeros": lambda: GPRegressor(monotonic_cst=SIGNS).fit(X, np.maximum(Y, 0) ** 2),
    "groups": lambda: GPRegressor(monotonic_cst=SIGNS).fit(X, Y, groups=np.arange(300) % 20),
    "counts": lambda: GPRegressor(likelihood="poisson", monotonic_cst=SIGNS).fit(
        X, np.round(np.exp(Y / 2))
    ),
    "kernel": lambda: GPRegressor(kernels.RBF(), monotonic_cst=[1, -1, 0, 0]).fit(X, Y),
    "classes": lambda: GPClassifier(monotonic_cst=SIGNS, class_weight={True: 2}).fit(X, Y > 0),
    "updated": lambda: (
        GPRegressor(monotonic_cst=SIGNS).fit(X[:200], Y[:200]).partial_fit(X[200:], Y[200:])
    ),
    "calibrated": lambda: (
        GPRegressor(monotonic_cst=SIGNS).fit(X[:200], Y[:200]).calibrate(X[200:], Y[200:])
    ),
}


@pytest.fixture(scope="module", params=FITS)
def model(request):
    return FITS[request.param]()


@given(
    values=st.lists(st.floats(-30, 30), min_size=3, max_size=3),
    site=st.sampled_from(["a", "b", "new"]),
    name=st.sampled_from(list(SIGNS)),
    has_missing_value=st.booleans(),
)
def test_no_step_goes_the_wrong_way_at_any_row(model, values, site, name, has_missing_value):
    row = pd.DataFrame([[*values, site]], columns=X.columns)
    row = row.assign(other=np.nan) if has_missing_value else row
    steps = compute_steps(model, row, name, np.sinh(np.linspace(-5, 5, 60)))
    assert (SIGNS[name] * steps >= 0).all()


def test_saved_model_predicts_the_same(model, tmp_path):
    model.save(tmp_path / "m")
    assert_allclose(predict_response(load(tmp_path / "m"), X), predict_response(model, X), 1e-4)


def test_constrained_model_is_accurate_and_calibrated_where_the_unconstrained_one_dips():
    X_new, f, rng = generate_table(2000, seed=1)
    free, constrained = GPRegressor().fit(X, Y), FITS["default"]()
    assert compute_steps(free, X[:1], "dose", np.linspace(-2, 2, 100)).min() < 0
    errors = [np.std(fitted.predict(X_new) - f) for fitted in (constrained, free)]
    assert errors[0] < 1.15 * errors[1]
    (lower, upper), y = constrained.predict_interval(X_new), f + 0.3 * rng.normal(size=2000)
    assert 0.91 < np.mean((lower < y) & (y < upper)) < 0.99


@pytest.mark.parametrize("name", ["default", "zeros", "counts"])
def test_distribution_and_gradient_agree_with_the_mean(name):
    model = FITS[name]()
    mean = model.predict(X)
    assert_allclose(model.predict_distribution(X).mean, mean, rtol=1e-5, atol=1e-3 * mean.std())
    assert_allclose(model.predict(X, return_std=True)[0], mean)
    assert (model.predict_gradient(X)[:, :2] * [1, -1] >= 0).all()


def test_probabilities_are_near_the_true_ones():
    (X, f, rng), (X_new, f_new, _) = generate_table(1500), generate_table(1000, seed=1)
    model = GPClassifier(monotonic_cst=SIGNS).fit(X, f > rng.logistic(size=1500))
    assert np.abs(model.predict_proba(X_new)[:, 1] - special.expit(f_new)).mean() < 0.06


def test_trend_in_the_only_column_continues_past_the_rows():
    x = np.linspace(0, 1, 60)[:, None]
    y, probe = 2 * x[:, 0] - 1 + 0.05 * np.random.default_rng(0).normal(size=60), [[0.5], [1.5]]
    mean = GPRegressor(monotonic_cst=[1]).fit(x, y).predict(probe)
    assert_allclose(mean, GPRegressor().fit(x, y).predict(probe), atol=0.05)
    assert mean[1] > 1.7


@pytest.mark.parametrize("true_fraction", [0.2, 0.8])
def test_boolean_column_rises_from_false_to_true(true_fraction):
    table = X.assign(flag=np.arange(300) < 300 * true_fraction)
    model = GPRegressor(monotonic_cst={"flag": 1}).fit(table, Y + table.flag)
    assert 0.7 < compute_steps(model, table[:1], "flag", [False, True])[0] < 1.3


def test_model_that_keeps_no_rows_saves_none(tmp_path):
    model = GPRegressor(method=methods.Sparse(15), monotonic_cst=SIGNS).fit(X, Y)
    model.save(tmp_path / "m")
    content = (tmp_path / "m").read_bytes()
    assert not model.keeps_rows_
    assert not [x for x in X[["dose", "age", "other"]].to_numpy().ravel() if x.tobytes() in content]


@pytest.mark.parametrize(
    ("estimator", "y", "message"),
    [
        (GPRegressor(monotonic_cst={"dos": 1}), Y, "no column 'dos'"),
        (GPRegressor(monotonic_cst={"dose": 2}), Y, "'dose' must be 1, -1 or 0, not 2"),
        (GPRegressor(monotonic_cst=[1, 0]), Y, "each of the 4 columns"),
        (GPRegressor(monotonic_cst={"site": 1}), Y, "'site' holds categories"),
        (GPRegressor(monotonic_cst=SIGNS, outputs="correlated"), Y, "outputs='correlated'"),
        (GPClassifier(monotonic_cst=SIGNS), X.site, "needs two classes"),
    ],
)
def test_invalid_constraint_is_named(estimator, y, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(X, y)
