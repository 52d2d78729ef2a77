"""The compiled single-row path must match batch prediction."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from covary import GPClassifier, GPRegressor, kernels, methods
from covary.core.splines import SplineSum
from covary.io.frames import as_sheet
from tests import textbook

pytestmark = pytest.mark.usefixtures("brief_learning")
X_NEW = np.vstack([textbook.make_problem(6, seed=1)[0], [[30.0, -40.0, 1e6]]])
INDUCING_POINTS = textbook.make_problem(20, seed=2)[0]
# Name: (settings, row_count, tolerance). The default model uses float32 from a few hundred rows.
MODELS = {
    "exact": ({"kernel": kernels.Matern(), "mean": "linear"}, 80, 1e-9),
    "zero_mean": ({"kernel": kernels.Matern(), "mean": "zero"}, 80, 1e-9),
    "vecchia": ({"method": methods.Vecchia(10), "mean": "linear"}, 200, 1e-9),
    "full_scale": (
        {"kernel": kernels.RBF(), "method": methods.Vecchia(10, inducing_points=INDUCING_POINTS)},
        200,
        1e-9,
    ),
    "mixture": ({"mean": "linear"}, 120, 1e-9),
    "float32_mixture": ({}, 400, 1e-9),
    "float32_neighbours": ({}, 4100, 1e-4),
}


def predict_each_row(model, X):
    return np.array([np.ravel(model.predict(row[None], return_std=True)) for row in X]).T


@pytest.mark.parametrize("name", MODELS)
def test_single_row_prediction_matches_batch_prediction(name):
    settings, row_count, tolerance = MODELS[name]
    X, y = textbook.make_problem(row_count, noise=0.5)
    model = GPRegressor(**settings).fit(X, y)
    for _ in range(2):
        expected = model.predict(X_NEW, return_std=True)
        assert_allclose(
            [model.predict(row[None])[0] for row in X_NEW],
            expected[0],
            rtol=tolerance,
            atol=tolerance,
        )
        assert_allclose(predict_each_row(model, X_NEW), expected, rtol=tolerance, atol=tolerance)
        assert model.gps_[0].posterior.has_row_predictor
        model = pickle.loads(pickle.dumps(model)).partial_fit(X_NEW[:3], [0.0, 1.0, -1.0])


@pytest.mark.parametrize("row_count", [90, 4100])
def test_single_row_probabilities_match_batch_probabilities(row_count):
    X, y = textbook.make_problem(row_count, noise=0.5)
    model = GPClassifier().fit(X, np.digitize(y, [-0.5, 0.5]))
    actual = np.vstack([model.predict_proba(row[None]) for row in X_NEW])
    assert_allclose(actual, model.predict_proba(X_NEW), atol=1e-4)


def test_threads_do_not_share_buffers():
    model, X = GPRegressor().fit(*textbook.make_problem(200)), textbook.make_problem(300, seed=3)[0]
    expected = predict_each_row(model, X)
    with ThreadPoolExecutor(4) as pool:
        for actual in pool.map(predict_each_row, [model] * 4, [X] * 4):
            assert_allclose(actual, expected, rtol=1e-11)


@pytest.fixture(scope="module")
def frame_model():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "size": np.where(rng.random(60) < 0.1, np.nan, rng.normal(size=60)),
            "count": rng.integers(5, size=60),
            "colour": rng.choice(["red", "Green", "1"], 60),
            "side": rng.choice(["left", "right"], 60),
        }
    )
    return GPRegressor().fit(table, rng.normal(size=60))


@given(
    size=st.sampled_from([0.5, -3, np.float32(0.1), np.nan, None, "1.5", True]),
    colour=st.sampled_from(["red", "Green", "green", " red", "blue", "", None, 1, "1"]),
    side=st.sampled_from(["left", "right", "LEFT", "middle"]),
)
def test_single_record_encoding_matches_table_encoding(frame_model, size, colour, side):
    record = pd.DataFrame({"size": [size], "count": [2], "colour": [colour], "side": [side]})
    assert_array_equal(
        frame_model.encode(record), frame_model.encoding_.encode_table(as_sheet(record))
    )


@given(seed=st.integers(0, 99))
def test_a_spline_sum_equals_interpolation_with_repeated_knots(seed):
    rng = np.random.default_rng(seed)
    knots, values = np.sort(rng.integers(-2, 3, size=(3, 6))) / 2, rng.normal(size=(3, 6))
    X = rng.integers(-6, 7, size=(50, 3)) / 4
    expected = sum(map(np.interp, X.T, knots, values, strict=True))
    assert_allclose(SplineSum(knots, values)(X), expected, atol=1e-12)


def test_float32_vecchia_gradient_is_accurate_and_stable():
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (4100, 2))
    model = GPRegressor().fit(X, 3 * X[:, 0] - X[:, 1] + rng.normal(size=len(X)))
    assert model.gps_[0].posterior.precision == "float32"
    gradient = model.predict_gradient(X[:200])
    assert_allclose(np.median(gradient, axis=0), [3, -1], atol=0.15)
    assert_allclose(model.predict_gradient(X[:200] + 1e-9), gradient, atol=1e-3)
