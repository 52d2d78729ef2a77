"""Gradient observations, passed as `y_gradient`."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import covary
from covary import GPRegressor, kernels
from tests import textbook

X, X_NEW = textbook.make_problem(12, 2)[0], textbook.make_problem(200, 2, seed=1)[0]
y, GRADIENTS = (
    textbook.evaluate_signal(X),
    np.column_stack([2 * np.cos(2 * X[:, 0]), np.full(12, 0.5)]),
)


def test_rbf_posterior_matches_closed_form():
    x, x_new = X[:4, :1], X_NEW[:5, :1]
    model = GPRegressor(kernels.RBF(0.6, variance=2.0), noise_std=0.1, mean="zero", optimize=False)
    model.fit(x, y[:4], y_gradient=GRADIENTS[:4, :1])
    K, scaled_deltas, K_new = (
        textbook.compute_rbf(x, x, 0.6, 2.0),
        (x - x.T) / 0.36,
        textbook.compute_rbf(x_new, x, 0.6, 2.0),
    )
    joint = np.block(
        [[K, K * scaled_deltas], [-K * scaled_deltas, K * (1 / 0.36 - scaled_deltas**2)]]
    )
    cross, noise = np.hstack([K_new, K_new * (x_new - x.T) / 0.36]), np.repeat([0.01, 0], 4)
    expected = textbook.compute_posterior(
        joint,
        cross,
        textbook.compute_rbf(x_new, x_new, 0.6, 2.0),
        np.append(y[:4], GRADIENTS[:4, 0]),
        noise,
    )
    for actual, expected_moment in zip(
        model.predict(x_new, return_cov=True, latent=True), expected, strict=True
    ):
        assert_allclose(actual, expected_moment, atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [{}, {"noise_std": 0}, {"mean": "linear"}, {"kernel": kernels.Matern() + kernels.Linear()}],
    ids=str,
)
def test_incomplete_gradients_reduce_error_at_any_input_scale(settings, tmp_path):
    input_scales, incomplete_gradients = (
        np.array([1e4, 1e-3]),
        np.where(np.arange(24).reshape(12, 2) % 5, GRADIENTS, np.nan),
    )
    baseline = GPRegressor(**settings).fit(X * input_scales, y)
    model = GPRegressor(**settings).fit(
        X * input_scales, np.append(np.nan, y[1:]), y_gradient=incomplete_gradients / input_scales
    )
    errors = [
        np.median(np.abs(estimator.predict(X_NEW * input_scales) - textbook.evaluate_signal(X_NEW)))
        for estimator in (model, baseline)
    ]
    assert errors[0] < errors[1] / 2
    assert_allclose(model.predict_gradient(X * input_scales) * input_scales, GRADIENTS, atol=0.1)
    model.save(tmp_path / "model")
    assert_allclose(
        covary.load(tmp_path / "model").predict(X_NEW * input_scales, True),
        model.predict(X_NEW * input_scales, True),
        atol=1e-6,
    )
    std = model.predict(X_NEW * input_scales, True, latent=True)[1]
    assert np.median(
        model.sample_functions(500)(X_NEW * input_scales).std(axis=1) / std
    ) == pytest.approx(1, abs=0.15)
    assert (
        model.partial_fit(X_NEW[:2] * input_scales, textbook.evaluate_signal(X_NEW[:2])).n_rows_
        == 14
    )


def test_noisy_gradients_do_not_degrade_noiseless_values():
    X_train = X_NEW[:40]
    gradients = np.column_stack([2 * np.cos(2 * X_train[:, 0]), np.full(40, 0.5)])
    gradients += np.random.default_rng(0).normal(size=(40, 2))
    model = GPRegressor().fit(X_train, textbook.evaluate_signal(X_train), y_gradient=gradients)
    assert textbook.compute_rmse(model.predict(X), y) < 0.02


@pytest.mark.parametrize(
    ("settings", "gradients", "message"),
    [
        ({"kernel": kernels.Matern(nu=0.5)}, GRADIENTS, r"Matern\(nu=0.5\) have no slope"),
        ({"kernel": kernels.RBF() + kernels.RandomWalk()}, GRADIENTS, "RandomWalk have no slope"),
        ({"method": "vecchia"}, GRADIENTS, "only with the exact method"),
        ({"likelihood": "student_t"}, GRADIENTS, "only with Gaussian noise"),
        ({}, GRADIENTS[:, :1], r"must have shape \(12, 2\)"),
    ],
)
def test_invalid_gradient_configuration_raises_value_error(settings, gradients, message):
    with pytest.raises(ValueError, match=message):
        GPRegressor(**settings).fit(X, y, y_gradient=gradients)


def test_gradient_of_categorical_column_must_be_missing():
    table = pd.DataFrame({"x": X[:, 0], "kind": list("ab") * 6})
    with pytest.raises(ValueError, match="slopes in 'kind'"):
        GPRegressor().fit(table, y, y_gradient=GRADIENTS)
    model = GPRegressor().fit(table, np.sin(2 * X[:, 0]), y_gradient=GRADIENTS * [1, np.nan])
    assert_allclose(model.predict_gradient(table)[:, 0], GRADIENTS[:, 0], atol=0.01)


def test_gradients_are_aligned_by_column_name_and_fit_at_two_lengthscales():
    table, gradients = (pd.DataFrame(values, columns=["a", "b"]) for values in (X, GRADIENTS))
    model = GPRegressor(kernels.RBF()).fit(table, y, y_gradient=gradients[["b", "a"]])
    assert_allclose(model.predict_gradient(table), GRADIENTS, atol=0.05)
    x, x_new = np.logspace(0, 2, 10)[:, None], np.linspace(1, 100, 50)[:, None]
    model = GPRegressor(noise_std=0).fit(x, np.log(x[:, 0]), y_gradient=1 / x)
    # A single Matérn kernel has an RMSE of 0.9.
    assert textbook.compute_rmse(model.predict(x_new), np.log(x_new[:, 0])) < 0.1
