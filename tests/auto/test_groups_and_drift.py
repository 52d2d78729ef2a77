"""The default model on later rows and on new groups."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from covary import GPRegressor
from covary.inspection import maps


def compute_coverage(model, X, y):
    lower, upper = model.predict_interval(X)
    return np.mean((lower < y) & (y < upper))


def generate_visits(group_count, seed):
    """Within a patient the target falls with `x`, and between patients it rises."""
    rng = np.random.default_rng(seed)
    patient = np.arange(group_count).repeat(6)
    level, change = rng.normal(size=group_count)[patient], 0.3 * rng.normal(size=len(patient))
    y = level - change + 0.5 * rng.normal(size=group_count)[patient]
    return pd.DataFrame({"x": level + change}), y + 0.05 * rng.normal(size=len(y)), patient


def test_new_groups_follow_the_relation_between_groups():
    (X, y, patient), (X_new, y_new, _) = generate_visits(150, 0), generate_visits(400, 1)
    model = GPRegressor().fit(X, y, groups=patient)
    line = np.polyval(np.polyfit(X.x, y, 1), X_new.x)
    assert np.std(model.predict(X_new) - y_new) < 1.08 * np.std(line - y_new)
    assert 0.91 < compute_coverage(model, X_new, y_new) < 0.985


def generate_pupils(school_count, seed):
    rng = np.random.default_rng(seed)
    school, classroom = np.arange(school_count).repeat(12), np.arange(school_count * 3).repeat(4)
    table = pd.DataFrame({"x": rng.normal(size=len(school)), "school": school, "room": classroom})
    effects = rng.normal(size=school_count)[school] + rng.normal(size=school_count * 3)[classroom]
    return table.assign(y=table.x + effects + 0.2 * rng.normal(size=len(school)))


def test_nested_groups_give_one_model_by_values_or_by_names():
    table, new = generate_pupils(50, 0), generate_pupils(200, 1)
    by_values = GPRegressor().fit(table[["x"]], table.y, groups=table[["room", "school"]])
    by_names = GPRegressor().fit(table, "y", groups=["room", "school"])
    assert "Rows come in 150 and 50 groups; predictions are for new ones." in by_values.notes_
    assert_allclose(by_names.predict(new[["x"]]), by_values.predict(new[["x"]]))
    assert 0.9 < compute_coverage(by_values, new[["x"]], new.y) < 0.99
    rows = new[:24]
    by_names.partial_fit(rows[["x"]], rows.y, groups=rows[["room", "school"]].to_numpy(float))
    assert_allclose(
        by_names.predict(new[["x"]]),
        by_values.partial_fit(rows, "y", groups=["room", "school"]).predict(new[["x"]]),
    )
    with pytest.raises(ValueError, match="groups has 1 column, but the model was fitted with 2"):
        by_values.partial_fit(rows[["x"]], rows.y, groups=rows.school)


@pytest.mark.parametrize("group_count", [1, 2])
def test_very_few_groups_give_finite_intervals(group_count):
    X, y, _ = generate_visits(30, 0)
    model = GPRegressor().fit(X, y, groups=np.arange(len(y)) % group_count)
    assert compute_coverage(model, X, y) > 0.85


def test_slope_error_with_groups_is_that_of_the_groups_own_slopes():
    rng = np.random.default_rng(0)
    patient, day, slopes = (
        np.arange(20).repeat(10),
        np.tile(np.arange(10.0), 20),
        rng.normal(1, 0.5, 20),
    )
    y = rng.normal(0, 2, 20)[patient] + slopes[patient] * day + rng.normal(size=200)
    coefficients = (
        GPRegressor(mean="linear").fit(day[:, None], y, groups=patient).mean_coefficients_
    )
    assert coefficients["std"][1] == pytest.approx(slopes.std(ddof=1) / 20**0.5, rel=0.5)


def test_tails_widen_past_the_period_until_rows_are_added():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"week": np.arange(400.0), "x": rng.normal(size=400)})
    y = X.x + 0.3 * rng.normal(size=400)
    model, probe = (
        GPRegressor().fit(X[:300], y[:300]),
        pd.DataFrame({"week": [150.5, 390.5], "x": 0.0}),
    )

    def compute_tail_ratio():
        wide, narrow = (np.diff(model.predict_interval(probe, p), axis=0)[0] for p in (0.99, 0.5))
        return (wide / narrow)[1] / (wide / narrow)[0]

    assert compute_tail_ratio() > 1.3
    model.partial_fit(X[300:], y[300:])
    assert compute_tail_ratio() == pytest.approx(1, abs=0.05)


def test_integer_identifier_predicts_as_well_as_its_text():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"firm": np.arange(12).repeat(20), "year": np.tile(np.arange(20), 12)})
    y = (3 * rng.normal(size=12))[X.firm] + (0.1 * rng.normal(size=12))[X.firm] * X.year
    y, is_past = y + 0.1 * rng.normal(size=240), X.year < 15
    errors = [
        np.std(GPRegressor().fit(table[is_past], y[is_past]).predict(table[~is_past]) - y[~is_past])
        for table in (X, X.assign(firm="firm " + X.firm.astype(str)))
    ]
    assert errors[0] < 1.3 * errors[1]


def test_variogram_pairs_rows_of_one_time():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(np.tile(rng.random((20, 2)), (15, 1)), columns=["easting", "northing"])
    X["day"] = np.arange(15).repeat(20)
    y = 10 * rng.normal(size=15)[X.day] + rng.normal(size=300)
    _, empirical, _, counts = maps.variogram(GPRegressor(transform="none").fit(X, y), 0)
    assert np.average(empirical, weights=counts) == pytest.approx(1, abs=0.2)
