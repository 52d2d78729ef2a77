import numpy as np
import pytest
from numpy.testing import assert_allclose

from covary import GPRegressor, kernels, load, methods
from covary.kernels import RBF, Matern
from tests import textbook


@pytest.mark.parametrize("kernel", [Matern(0.5, nu=0.5), RBF(0.5)], ids=repr)
def test_kernel_smoothness_is_selected_from_data(kernel):
    X = np.random.default_rng(0).uniform(-2, 2, (400, 1))
    y = GPRegressor(kernel, noise_std=0.02).sample(X, latent=False)[:, 0]
    selected_kernel = GPRegressor(method="exact").fit(X, y).kernel_
    assert (type(selected_kernel), getattr(selected_kernel, "nu", None)) == (
        type(kernel),
        getattr(kernel, "nu", None),
    )


@pytest.mark.slow
def test_explicit_kernel_keeps_its_accuracy_above_max_exact_rows(inject_thresholds):
    inject_thresholds(max_given_exact_rows=1500)
    (X, y), X_new = textbook.make_problem(1600, 2, 0.3), textbook.make_problem(500, 2, seed=1)[0]
    exact_model, vecchia_model = (GPRegressor(RBF()).fit(X[:n], y[:n]) for n in (1500, 1600))
    assert isinstance(exact_model.method_, methods.Exact)
    assert "Chose Vecchia" in vecchia_model.summary()
    errors = [
        textbook.compute_rmse(model.predict(X_new), textbook.evaluate_signal(X_new))
        for model in (exact_model, vecchia_model)
    ]
    assert errors[1] < 1.15 * errors[0]


def test_explicit_kernel_fitted_on_subsample_is_conditioned_on_all_rows(inject_thresholds):
    inject_thresholds(exact_learning_rows=200)
    X, y = textbook.make_problem(300, 2, 0.3)
    model = GPRegressor(RBF()).fit(X, y)
    reference = GPRegressor(model.kernel_, noise_std=model.noise_std_, optimize=False).fit(X, y)
    optimal_log_likelihood = GPRegressor(RBF(), method="exact").fit(X, y).log_marginal_likelihood_
    assert "a sample of 200 rows" in model.summary()
    assert np.allclose(model.predict(X), reference.predict(X))
    assert model.log_marginal_likelihood_ == pytest.approx(optimal_log_likelihood, abs=5)


@pytest.mark.parametrize("n", [1680, 4200])
@pytest.mark.slow
def test_integer_identifier_column_is_detected(n):
    rng = np.random.default_rng(0)
    group_id = rng.integers(n // 14, size=n + 300)
    X = np.column_stack([group_id, rng.uniform(-2, 2, (len(group_id), 2))])
    y = np.sin(2 * X[:, 1]) * X[:, 2] + 0.5 * rng.normal(size=n // 14)[group_id]
    y += 0.1 * rng.normal(size=len(group_id))
    model = GPRegressor().fit(X[:n], y[:n])
    assert textbook.compute_rmse(model.predict(X[n:]), y[n:]) < 0.2


def test_difference_of_correlated_columns_is_detected():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2500, 1)) + 0.01 * rng.normal(size=(2500, 2))
    y = np.sin(150 * (X[:, 0] - X[:, 1])) + X[:, 0] + 0.1 * rng.normal(size=2500)
    model = GPRegressor().fit(X[:2000], y[:2000])
    assert textbook.compute_rmse(model.predict(X[2000:]), y[2000:]) < 0.13


@pytest.mark.slow
def test_linear_trend_extrapolates_into_unobserved_region():
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 1, (3000, 2))
    y = 6 * X[:, 0] + np.sin(40 * X[:, 0]) * np.sin(40 * X[:, 1]) + 0.1 * rng.normal(size=3000)
    test_mask = (X[:, 0] > 0.6) & (X[:, 1] > 0.5)
    model = GPRegressor().fit(X[~test_mask], y[~test_mask])
    assert textbook.compute_rmse(model.predict(X[test_mask]), y[test_mask]) < 0.6


def test_linear_kernel_matches_least_squares_on_large_dataset():
    X, y = textbook.make_problem(4000)
    design_matrix = np.column_stack([X, np.ones(len(X))])
    model = GPRegressor(kernels.Linear() + kernels.Constant()).fit(X, y)
    assert (
        textbook.compute_rmse(
            model.predict(X), design_matrix @ np.linalg.lstsq(design_matrix, y)[0]
        )
        < 0.02
    )


@pytest.mark.parametrize(("n", "method"), [(1000, "auto"), (5000, "auto"), (5000, "vecchia")])
@pytest.mark.slow
def test_heteroscedastic_intervals_are_calibrated_and_consistent(n, method, tmp_path):
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (n + 6000, 2))
    y = textbook.evaluate_signal(X) + np.where(X[:, 1] > 0, 0.1 + 0.4 * X[:, 1], 0.1) * rng.normal(
        size=len(X)
    )
    model = GPRegressor(method=method).fit(X[:n], y[:n])
    lower, upper = model.predict_interval(X[n:])
    covered = (lower < y[n:]) & (y[n:] < upper)
    for region_mask in (X[n:, 1] < -0.5, X[n:, 1] > 1):
        assert covered[region_mask].mean() == pytest.approx(0.95, abs=0.035)

    points = np.vstack([X[n : n + 20], [[1e9, 1e9]]])
    std = model.predict(points, return_std=True)[1]
    assert_allclose(std**2, np.diag(model.predict(points, return_cov=True)[1]), rtol=1e-6)
    if method == "vecchia":  # Far from the data, the variance reverts to the uncalibrated prior.
        prior_variance = model.kernel_(points[-1:]).item() + model.mean_coefficients_["std"][0] ** 2
        assert std[-1] ** 2 == pytest.approx(prior_variance + model.noise_std_**2)
    assert std[-1] > y.std()
    model.save(tmp_path / "m")
    assert_allclose(load(tmp_path / "m").predict(points, return_std=True)[1], std, rtol=1e-6)


def test_homoscedastic_data_gets_no_heteroscedastic_noise_model():
    assert "heteroscedastic" not in GPRegressor().fit(*textbook.make_problem(1000)).summary()


def test_intervals_are_calibrated_on_smooth_noiseless_function():
    coverages = []
    for rng in map(np.random.default_rng, range(5)):
        X = rng.uniform(-np.pi, np.pi, (340, 3))
        y = np.sin(X[:, 0]) * (1 + 0.1 * X[:, 2] ** 4) + 7 * np.sin(X[:, 1]) ** 2
        lower, upper = GPRegressor(noise_std=0).fit(X[:40], y[:40]).predict_interval(X[40:])
        coverages.append(np.mean((lower < y[40:]) & (y[40:] < upper)))
    assert np.mean(coverages) > 0.92


def test_vecchia_does_not_add_neighbours_for_negligible_gains():
    X = np.random.default_rng(0).uniform(0, 1, (400, 2))
    model = GPRegressor(method="vecchia", noise_std=0).fit(X, np.sin(5 * X[:, 0]) + X[:, 1])
    assert model.method_.n_neighbors == 30
