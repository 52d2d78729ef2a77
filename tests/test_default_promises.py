"""The promises on the default model, on both sides of each row count at which its plan changes.

Tolerances are those of `test_promises.py`, but for promises 1 and 2 past Exact. There, float32
rounding can swap a neighbour, and differs between the products for one row and for many.
"""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import covary
from covary import GPRegressor
from covary.auto.thresholds import Thresholds
from covary.inference.precision import MIN_SINGLE_PRECISION_ROWS
from tests import textbook

pytestmark = pytest.mark.slow
THRESHOLDS = Thresholds()
LAST_ROW_COUNTS = [
    THRESHOLDS.min_calibration_rows - 1,
    MIN_SINGLE_PRECISION_ROWS - 1,
    *{THRESHOLDS.batch_rows, *THRESHOLDS.max_mixture_rows},
    THRESHOLDS.max_exact_rows,
]
parametrize_sizes = pytest.mark.parametrize(
    "row_count", [count + extra for count in LAST_ROW_COUNTS for extra in (0, 1)]
)
X, y = textbook.make_problem(THRESHOLDS.max_exact_rows + 1, 3, 0.3)
X_TEST, Y_TEST = textbook.make_problem(2000, 3, 0.3, seed=1)
X_NEW = X_TEST[:30]
for array in (X, y, X_TEST):
    array.flags.writeable = False


@cache
def fit_model(row_count):
    return GPRegressor().fit(X[:row_count], y[:row_count])


def is_exact(row_count):
    return row_count <= THRESHOLDS.max_exact_rows


def predict_moments(model, X=X_NEW):
    return np.array(model.predict(X, return_std=True))


@parametrize_sizes
def test_1_prediction_is_equivariant_to_units(row_count):
    scales, shift, target_scale = np.array([1e-6, 1e3, 7.0]), 1.7e4, 1e-5
    model = GPRegressor().fit((X[:row_count] + shift) * scales, (y[:row_count] - 50) * target_scale)
    actual = predict_moments(model, (X_NEW + shift) * scales) / target_scale + [[50], [0]]
    assert_allclose(
        actual, predict_moments(fit_model(row_count)), atol=2e-3 if is_exact(row_count) else 5e-3
    )


@parametrize_sizes
def test_2_prediction_is_independent_of_the_other_rows(row_count):
    model = fit_model(row_count)
    batch = predict_moments(model, np.vstack([X_NEW, np.full((1, 3), 1e9), X_TEST]))
    single = np.hstack([predict_moments(model, row[None]) for row in X_NEW])
    assert_allclose(batch[:, : len(X_NEW)], single, atol=1e-8 if is_exact(row_count) else 1e-4)


@parametrize_sizes
@pytest.mark.parametrize("latent", [False, True])
def test_3_variance_is_the_covariance_diagonal_and_grows_with_distance(row_count, latent):
    model, points = fit_model(row_count), np.vstack([X_NEW, X[:10], X[:2], np.full((1, 3), 1e12)])
    std = model.predict(points, return_std=True, latent=latent)[1]
    covariance = model.predict(points, return_cov=True, latent=latent)[1]
    assert_allclose(std**2, np.diag(covariance), atol=1e-8)
    assert np.linalg.eigvalsh(covariance).min() > -1e-8
    assert std[-1] > 2 * std[:-1].max()


@parametrize_sizes
def test_7_refit_and_reload_reproduce_predictions(row_count, tmp_path):
    model = fit_model(row_count)
    model.save(tmp_path / "model.covary")
    loaded, refitted = covary.load(tmp_path / "model.covary"), fit_model.__wrapped__(row_count)
    assert_array_equal(predict_moments(refitted), predict_moments(model))
    assert_allclose(predict_moments(loaded), predict_moments(model), atol=1e-10)
    assert loaded.summary() == model.summary()


@pytest.mark.parametrize("row_count", LAST_ROW_COUNTS)
def test_10_one_more_row_changes_neither_error_nor_coverage_by_a_step(row_count):
    scores = []
    for model in map(fit_model, (row_count, row_count + 1)):
        mean, std = predict_moments(model, X_TEST)
        scores.append(
            [textbook.compute_rmse(mean, Y_TEST), np.mean(abs(mean - Y_TEST) < 1.96 * std)]
        )
    assert_allclose(*scores, rtol=0.05)
