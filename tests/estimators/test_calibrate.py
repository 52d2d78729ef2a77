"""`calibrate`, on rows that the model has not seen."""

import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special

from covary import GPClassifier, GPRegressor, kernels, load


def generate_rows(row_count, seed, shift=0.0, noise_std=0.2):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 2))
    return X, np.sin(X[:, 0]) + X[:, 1] / 2 + shift + noise_std * rng.standard_t(4, row_count)


TARGETS = {"real": lambda y: y, "positive": lambda y: np.exp(y / 2)}


@pytest.fixture(scope="module", params=[*TARGETS, "kernel"])
def model_and_map(request):
    (X, y), to_target = generate_rows(200, 0), TARGETS.get(request.param, TARGETS["real"])
    kernel = kernels.RBF() if request.param == "kernel" else None
    return GPRegressor(kernel).fit(X, to_target(y)), to_target


@given(
    row_count=st.integers(19, 300),
    level=st.floats(0.25, 0.99),
    shift=st.floats(-3, 3),
    noise_std=st.floats(0.01, 2),
)
def test_each_tail_has_no_more_rows_than_conformal_ranks_allow(
    model_and_map, row_count, level, shift, noise_std
):
    model, to_target = model_and_map
    X, y = generate_rows(row_count, row_count, shift, noise_std)
    level, y = min(level, 1 - 2 / (row_count + 1)), to_target(y)
    lower, upper = model.calibrate(X, y).predict_interval(X, level)
    max_count = row_count - math.ceil((row_count + 1) * (1 + level) / 2 - 1e-9)
    tolerance = 1e-5 * np.abs(y).max()
    assert np.sum(y < lower - tolerance) <= max_count
    assert np.sum(y > upper + tolerance) <= max_count


def test_shifted_rows_get_their_coverage_and_their_mean(model_and_map, tmp_path):
    model, to_target = model_and_map
    (X, y), (X_new, y_new) = (generate_rows(n, n, 1.0, 0.4) for n in (1000, 5000))
    model.calibrate(X, to_target(y)).save(tmp_path / "m")
    loaded, y_new = load(tmp_path / "m"), to_target(y_new)
    for level in (0.5, 0.95):
        lower, upper = loaded.predict_interval(X_new, level)
        assert np.mean((lower < y_new) & (y_new < upper)) == pytest.approx(level, abs=0.04)
    assert_allclose(loaded.predict(X_new).mean(), y_new.mean(), rtol=0.06)
    assert_allclose(loaded.predict_cdf(X_new, upper), 0.975, atol=1e-3)


def test_second_call_replaces_the_first():
    model, rows = GPRegressor().fit(*generate_rows(150, 0)), generate_rows(50, 1)
    expected = model.calibrate(*rows).predict_interval(rows[0])
    actual = model.calibrate(*generate_rows(50, 2, 5.0)).calibrate(*rows).predict_interval(rows[0])
    assert_allclose(actual, expected)


def test_point_mass_takes_its_new_frequency():
    (X, y), (X_new, y_new) = generate_rows(400, 0), generate_rows(1000, 1, -0.4)
    model = GPRegressor().fit(X, np.maximum(y, 0)).calibrate(X_new, np.maximum(y_new, 0))
    assert model.predict_cdf(X_new, 0).mean() == pytest.approx(np.mean(y_new <= 0), abs=0.04)


def test_classifier_takes_a_new_base_rate_and_sharpness():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4000, 2))
    model = GPClassifier().fit(X[:500], 3 * X[:500, 0] > rng.logistic(size=500))
    p = special.expit(X[500:, 0] - 1.5)
    model.calibrate(X[500:], rng.random(3500) < p)
    assert np.abs(model.predict_proba(X[500:])[:, 1] - p).mean() < 0.04
    with pytest.raises(ValueError, match="label 'maybe'"):
        model.calibrate(X[:2], ["maybe", "maybe"])


@pytest.mark.parametrize(
    ("likelihood", "y", "message"),
    [
        ("gaussian", np.ones(10), "needs 19 rows with a target.*and has 10"),
        ("gaussian", [">3", *["1"] * 29], "some of y is censored"),
        ("gaussian", np.ones((30, 2)), "y has 2 targets"),
        ("poisson", np.ones(30), "needs the Gaussian likelihood, not Poisson"),
    ],
)
def test_unusable_rows_are_rejected(likelihood, y, message):
    X = generate_rows(30, 0)[0]
    model = GPRegressor(likelihood=likelihood).fit(X, np.arange(30) % 5)
    with pytest.raises(ValueError, match=message):
        model.calibrate(X[: len(y)], y)


def test_row_with_a_missing_time_leaves_predictions_finite():
    X, y = generate_rows(200, 0)
    table = pd.DataFrame(X, columns=["year", "x"])
    recent = table[150:].assign(year=table.year.mask(table.index == 150))
    model = GPRegressor().fit(table[:150], y[:150]).calibrate(recent, y[150:])
    assert np.isfinite(model.predict_interval(table)).all()
