"""Multi-output regression: missing values, correlated outputs, multi-fidelity data and curves."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import covary
from covary import GPRegressor, kernels, methods
from covary.kernels.check import compute_finite_differences
from tests import textbook

rng = np.random.default_rng(0)
X, X_NEW = rng.random((120, 2)), rng.random((300, 2))


def evaluate_wave(X):
    return np.sin(7 * X[:, 0]) * np.cos(5 * X[:, 1])


def evaluate_output_pair(X):
    return np.column_stack([500 - 100 * evaluate_wave(X), evaluate_wave(X)])


def evaluate_curves(X, output_count=60):
    t = np.linspace(0.1, 1, output_count)
    return np.sin(3 * X[:, :1] * t) + np.exp(-3 * t * X[:, 1:]) - 1


Y = evaluate_output_pair(X) + rng.normal(size=(120, 2)) * [15, 0.05]
Y_INCOMPLETE = np.where((np.arange(120) < 15)[:, None] | [False, True], Y, np.nan)
Y_CORRELATED_NOISE = Y + np.outer(rng.normal(size=120), [30, 0.3])
Y_CURVES = evaluate_curves(X) + 0.05 * rng.normal(size=(120, 1)) + 0.02 * rng.normal(size=(120, 60))
MODEL_CASES = {
    "stacked": (GPRegressor(outputs="correlated"), Y_INCOMPLETE),
    "neighbours": (GPRegressor(outputs="correlated", method=methods.Vecchia(25)), Y_INCOMPLETE),
    "linked": (GPRegressor(method="exact"), Y_CORRELATED_NOISE),
    "basis": (GPRegressor(), Y_CURVES),
    "basis with missing values": (
        GPRegressor(),
        np.where(rng.random(Y_CURVES.shape) < 0.2, np.nan, Y_CURVES),
    ),
}


@pytest.fixture(scope="module", params=MODEL_CASES)
def fitted_case(request):
    model, y = MODEL_CASES[request.param]
    return model.fit(X, y), y


@pytest.mark.slow
def test_negatively_correlated_output_improves_rarely_observed_output():
    joint, independent = (
        GPRegressor(outputs=mode).fit(X, Y_INCOMPLETE) for mode in ("auto", "independent")
    )
    errors = [
        np.sqrt(np.mean((model.predict(X_NEW) - evaluate_output_pair(X_NEW)) ** 2, axis=0))
        for model in (joint, independent)
    ]
    assert (joint.outputs_, independent.outputs_) == ("correlated", "independent")
    assert errors[0][0] < errors[1][0] / 2 and errors[0][1] < 1.3 * errors[1][1]
    assert_allclose(independent.predict(X_NEW)[:, 1], GPRegressor().fit(X, Y[:, 1]).predict(X_NEW))


def test_noise_std_is_fitted_per_output():
    assert_allclose(GPRegressor(outputs="correlated").fit(X, Y).noise_std_, [15, 0.05], rtol=0.4)


@pytest.mark.slow
def test_uncorrelated_outputs_are_modelled_independently():
    y = np.column_stack([Y[:, 1], X[:, 0] + 0.1 * np.random.default_rng(1).normal(size=120)])
    model = GPRegressor().fit(X, y)
    assert model.outputs_ == "independent"
    assert not model.predict_output_covariance(X_NEW)[:, 0, 1].any()


def test_coregion_matches_closed_form_cokriging():
    inputs = np.column_stack([X[:40, 0], np.arange(40) % 2])
    output_kernel = kernels.Coregion(columns=1, levels=[0, 1], loadings=[1.0, -0.8], own=[0.1, 0.2])
    kernel = kernels.RBF(0.3, columns=0) * output_kernel
    model = GPRegressor(kernel, noise_std=0.1, mean="zero", optimize=False).fit(
        inputs[:30], Y[:30, 1]
    )
    index = np.arange(40) % 2
    K = (
        textbook.compute_rbf(inputs[:, :1], inputs[:, :1], 0.3, 1.0)
        * np.array([[1.1, -0.8], [-0.8, 0.84]])[index][:, index]
    )
    expected = textbook.compute_posterior(K[:30, :30], K[30:, :30], K[30:, 30:], Y[:30, 1], 0.01)
    for actual, expected_moment in zip(
        model.predict(inputs[30:], return_cov=True, latent=True), expected, strict=True
    ):
        assert_allclose(actual, expected_moment, atol=1e-9)


def test_joint_objective_gradient_matches_finite_differences(monkeypatch):
    from covary.auto import coregional

    calls, fit_effects = [], coregional.fit_effects
    monkeypatch.setattr(
        coregional,
        "fit_effects",
        lambda *args, **kwargs: calls.append(args) or fit_effects(*args, **kwargs),
    )
    GPRegressor(coordinates=(0, 1), outputs="correlated").fit(X[:25], np.exp(Y[:25] * [0.01, 1]))
    model, data = calls[0][0], calls[0][1].pool
    effects = 0.1 * np.random.default_rng(0).normal(size=len(model.prior_std))

    objective = model.build_objective(data)

    def compute_value(parameters):
        value = objective(parameters)[0]
        for output_index, gp in enumerate(model.build_output_gps(parameters)):
            y = data.y[data.X[:, -1] == output_index, 1]
            value += np.log(gp.transform.compute_derivative(y)).sum() if gp.transform else 0.0
        return value

    assert_allclose(
        objective(effects)[1], compute_finite_differences(compute_value, effects), atol=1e-3
    )


@pytest.mark.parametrize("latent", [True, False])
@pytest.mark.slow
def test_sample_covariance_matches_output_covariance(fitted_case, latent):
    model, inputs = fitted_case[0], X_NEW[:4]
    covariance, std = (
        model.predict_output_covariance(inputs, latent=latent),
        model.predict(inputs, True, latent=latent)[1],
    )
    assert model.outputs_ == "correlated"
    assert_allclose(np.diagonal(covariance, axis1=1, axis2=2), std**2)
    for samples in [
        model.sample(inputs, 4000, latent=latent),
        *([model.sample_functions(4000)(inputs)] if latent else []),
    ]:
        relative_errors = (np.stack(list(map(np.cov, samples))) - covariance) / (
            std[:, None] * std[:, :, None]
        )
        assert textbook.compute_rmse(relative_errors, 0) < 0.1


def test_model_supports_serialization_update_summary_and_gradient(fitted_case, tmp_path):
    model, y = fitted_case
    model.save(tmp_path / "model")
    for restored in (covary.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_allclose(restored.predict(X_NEW, True), model.predict(X_NEW, True), rtol=1e-6)
        assert_allclose(
            restored.predict_output_covariance(X[:3]),
            model.predict_output_covariance(X[:3]),
            rtol=1e-5,
        )
        std_before = restored.predict(X_NEW[:5], True, latent=True)[1]
        restored.partial_fit(
            X_NEW[:5], np.where(np.isnan(y[20:25]), np.nan, model.predict(X_NEW[:5]))
        )
        assert (restored.predict(X_NEW[:5], True, latent=True)[1] < std_before)[
            ~np.isnan(y[20:25])
        ].all()
        assert restored.n_rows_ == len(restored.leave_one_out()[0]) == 125
    assert (np.isnan(model.leave_one_out()[0]) == np.isnan(y)).all()
    assert model.score(X, y) > 0.5 and "Target:" in model.summary()
    step = np.array([1e-6, 0])
    finite_difference = (model.predict(X_NEW[:3] + step) - model.predict(X_NEW[:3] - step)) / 2e-6
    assert_allclose(
        model.predict_gradient(X_NEW[:3])[:, 0], finite_difference, rtol=1e-3, atol=1e-4
    )


def test_300_outputs_use_low_rank_basis_with_calibrated_sum():
    model = GPRegressor(noise_std=0).fit(X[:25], evaluate_curves(X[:25], 300))
    lower, upper = np.quantile(model.sample(X_NEW, 200).sum(axis=1), [0.025, 0.975], axis=1)
    total = evaluate_curves(X_NEW, 300).sum(axis=1)
    assert len(model.kernel_) < 12 and np.mean((lower < total) & (total < upper)) > 0.8
    assert textbook.compute_rmse(model.predict(X_NEW), evaluate_curves(X_NEW, 300)) < 0.01
    assert_allclose(model.predict(X[:25]), evaluate_curves(X[:25], 300), atol=1e-4)


def test_low_fidelity_output_at_other_inputs_improves_high_fidelity_output():
    def evaluate_high_fidelity(X):
        return 2 * evaluate_wave(X) + X[:, 0]

    y = np.column_stack([evaluate_high_fidelity(X), evaluate_wave(X)])
    y[12:, 0] = y[:12, 1] = np.nan
    baseline, joint = (
        GPRegressor(noise_std=0).fit(X[:12], y[:12, 0]),
        GPRegressor(noise_std=0).fit(X, y),
    )
    assert (
        textbook.compute_rmse(joint.predict(X_NEW)[:, 0], evaluate_high_fidelity(X_NEW))
        < textbook.compute_rmse(baseline.predict(X_NEW), evaluate_high_fidelity(X_NEW)) / 5
    )


def test_streamed_fit_keeps_rows_with_partially_missing_outputs(monkeypatch):
    monkeypatch.setattr("covary.io.survey.SAMPLE_ROWS", 60)
    model = GPRegressor(
        kernels.RBF(0.3, variance=1.0),
        method=methods.Sparse(inducing_points=X[:20]),
        noise_std=0.1,
        mean="zero",
        optimize=False,
    )
    expected = model.fit(X, Y_INCOMPLETE).predict(X_NEW)
    streamed = model.fit(
        lambda: ((X[i : i + 30], Y_INCOMPLETE[i : i + 30]) for i in range(0, 120, 30))
    )
    assert "Streamed" in streamed.summary()
    assert_allclose(streamed.predict(X_NEW), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "y", "message"),
    [
        ({"outputs": "joint"}, Y, "outputs must be one of"),
        ({"outputs": "correlated", "method": "svgp"}, Y, "needs the method"),
        ({"outputs": "correlated", "likelihood": "student_t"}, Y, "needs Gaussian noise"),
        ({}, pd.DataFrame({"a": Y[:, 0], "b": np.nan}), "'b' has no value"),
    ],
)
def test_invalid_output_configuration_raises_value_error(settings, y, message):
    with pytest.raises(ValueError, match=message):
        GPRegressor(**settings).fit(X, y)


def test_intervals_cover_missing_tails_of_truncated_curves():
    y = np.sin(10 * X[:50, :1] * np.linspace(0.1, 1, 10)) * X[:50, 1:]
    missing = (X[:50, :1] > 0.5) & (np.arange(10) >= 5)
    lower, upper = (
        GPRegressor(method="exact")
        .fit(X[:50], np.where(missing, np.nan, y))
        .predict_interval(X[:50])
    )
    assert ((lower < y) & (y < upper))[missing].mean() > 0.8
