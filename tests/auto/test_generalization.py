"""The default model on later rows, on new groups, and between the values that it saw."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from covary import GPRegressor
from tests import textbook


def generate_visits(rng, patient_count, visit_count, first_patient=0):
    patient = np.repeat(np.arange(patient_count), visit_count)
    X = np.column_stack([rng.normal(size=patient_count)[patient], rng.normal(size=len(patient))])
    y = X[:, 1] + rng.normal(0, 2, patient_count)[patient] + rng.normal(0, 0.2, len(patient))
    return X, y, np.char.add("p", (first_patient + patient).astype(str))


@pytest.mark.slow
def test_intervals_follow_random_walks_past_the_last_time():
    rng = np.random.default_rng(0)
    walks = rng.normal(size=(30, 20)).cumsum(axis=1)
    X = pd.DataFrame({"site": np.repeat([f"s{i}" for i in range(30)], 20), "t": [*range(20)] * 30})
    is_past = (X.t < 15).to_numpy()
    model = GPRegressor().fit(X[is_past], walks.ravel()[is_past])
    lower, upper = (bound.reshape(30, 5) for bound in model.predict_interval(X[~is_past]))
    assert np.mean((lower < walks[:, 15:]) & (walks[:, 15:] < upper)) > 0.88
    assert (upper - lower)[:, -1].mean() > 1.5 * (upper - lower)[:, 0].mean()


@pytest.mark.slow
def test_yearly_season_is_learned_from_under_two_years():
    dates = pd.DataFrame({"date": pd.date_range("2022-03-01", periods=700)})
    season = 5 * np.sin(2 * np.pi * np.arange(700) / 365.25)
    y = season + np.random.default_rng(0).normal(size=700)
    model = GPRegressor().fit(dates[:520], y[:520])
    assert textbook.compute_rmse(model.predict(dates[520:]), season[520:]) < 0.25 * season.std()


@pytest.mark.slow
def test_space_time_field_is_interpolated_about_as_well_as_by_its_true_kernel():
    rng = np.random.default_rng(1)
    sites, weeks = rng.uniform(0, 10, (70, 2)), np.arange(12.0)
    K = np.kron(np.exp(-cdist(sites, sites) / 4), np.exp(-np.abs(weeks[:, None] - weeks) / 1.5))
    y = np.linalg.cholesky(K + 0.01 * np.eye(840)) @ rng.normal(size=840)
    X = pd.DataFrame(sites.repeat(12, 0), columns=["easting", "northing"]).assign(
        week=[*weeks] * 70
    )
    ideal = K[480:, :480] @ np.linalg.solve(K[:480, :480] + 0.01 * np.eye(480), y[:480])
    predicted = GPRegressor().fit(X[:480], y[:480]).predict(X[480:])
    assert textbook.compute_rmse(predicted, y[480:]) < 1.04 * textbook.compute_rmse(ideal, y[480:])


def test_smooth_response_is_interpolated_between_few_doses():
    rng = np.random.default_rng(2)
    X = np.column_stack([rng.integers(9, size=400), rng.normal(size=400)])
    model = GPRegressor().fit(X, 2 * np.cos(0.7 * X[:, 0]) + X[:, 1] + rng.normal(0, 0.1, 400))
    doses = np.arange(0.5, 8)
    assert_allclose(
        model.predict(np.column_stack([doses, 0 * doses])), 2 * np.cos(0.7 * doses), atol=0.3
    )


def test_13_rounding_does_not_hide_a_recurring_number():
    rng = np.random.default_rng(0)
    route, offsets = rng.integers(30, size=300), rng.normal(size=30)
    X = rng.uniform(0, 900, 30)[route, None]
    model, noisy = GPRegressor().fit(X, offsets[route] + rng.normal(0, 0.1, 300)), X + 1e-9
    for rounded in (noisy, X.astype(np.float32)):
        assert_array_equal(model.predict(rounded, True), model.predict(X, True))
    assert_array_equal(noisy, X + 1e-9)


def test_columns_that_span_over_360_are_not_degrees():
    X = pd.DataFrame(
        np.random.default_rng(0).uniform(0, [650, 70], (60, 2)), columns=["lon", "lat"]
    )
    assert GPRegressor().fit(X, X.lon).score(X[::-1] * 0.99, X.lon[::-1] * 0.99) > 0.99
    with pytest.raises(ValueError, match="longitudes within 360"):
        GPRegressor(coordinates=("lon", "lat")).fit(X, X.lon)


def test_update_with_groups_treats_each_as_one():
    rng = np.random.default_rng(0)
    (X, y, groups), more = generate_visits(rng, 30, 6), generate_visits(rng, 2, 100, 30)
    model = GPRegressor().fit(X, y, groups=groups)
    before = model.predict(X)
    model.partial_fit(more[0][:150], more[1][:150], groups=more[2][:150])
    after = model.predict(X)
    assert textbook.compute_rmse(after, before) < 0.4
    # More visits of a known patient say almost nothing about new ones.
    model.partial_fit(more[0][150:], more[1][150:], groups=more[2][150:])
    assert textbook.compute_rmse(model.predict(X), after) < 0.05
    with pytest.warns(UserWarning, match="each new row is a separate group"):
        model.partial_fit(X[:1], y[:1])


def test_group_is_not_listed_among_the_coefficients():
    X, y, groups = generate_visits(np.random.default_rng(0), 10, 5)
    coefficients = GPRegressor(mean="linear").fit(X, y, groups=groups).mean_coefficients_
    assert coefficients["name"] == ["intercept", "x0", "x1"] and len(coefficients["std"]) == 3
