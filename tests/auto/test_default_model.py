"""The default model's accuracy on real datasets, and the guarantees specific to it."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import datasets
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import covary
from covary import GPClassifier, GPRegressor, methods
from tests import textbook


def split_in_half(X, y):
    order = np.random.default_rng(0).permutation(len(y))
    return [(X[rows], y[rows]) for rows in np.array_split(order, 2)]


def compute_held_out_error(make_model, X, y):
    errors = []
    for (X_train, y_train), (X_test, y_test) in (split_in_half(X, y), split_in_half(X, y)[::-1]):
        model = make_model().fit(X_train, y_train)
        if hasattr(model, "classes_"):
            errors.append(log_loss(y_test, model.predict_proba(X_test)))
        else:
            errors.append(textbook.compute_rmse(model.predict(X_test), y_test))
    return np.mean(errors)


@pytest.mark.parametrize("name", ["diabetes", "breast_cancer", "wine", "iris", "digits"])
@pytest.mark.slow
def test_default_model_outperforms_boosting_on_real_datasets(name):
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    gp_class, boosting_class = GPClassifier, HistGradientBoostingClassifier
    if name == "diabetes":
        gp_class, boosting_class = GPRegressor, HistGradientBoostingRegressor
    X, y = X[:600], y[:600]
    assert compute_held_out_error(gp_class, X, y) < compute_held_out_error(
        lambda: boosting_class(max_iter=40), X, y
    )


def generate_linear_data(n, d, noise, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(0, 10, (n, d))
    return X, X @ rng.normal(size=d) + noise * rng.normal(size=n)


@pytest.mark.parametrize(
    ("n", "max_exact_rows", "max_mixture_rows"), [(400, 400, 0), (400, 4000, 400), (320, 4000, 0)]
)
@pytest.mark.slow
def test_10_predictions_are_continuous_across_row_count_thresholds(
    n, max_exact_rows, max_mixture_rows, inject_thresholds
):
    """Compare n and n + 1 rows at max_exact_rows, max_mixture_rows and the full-batch limit."""
    # point_counts keeps the ratio of inducing points to rows that applies at 4,000 rows.
    inject_thresholds(
        max_exact_rows=max_exact_rows,
        max_mixture_rows=(max_mixture_rows,) * 2,
        point_counts=(60, 60),
    )
    (X, y), metrics = textbook.make_problem(n + 2001, 3, 0.3), []
    y, extrapolation_point = y + 3 * X[:, 1], np.array([[0.0, 3.5, 0.0]])
    for row_count in (n, n + 1):
        model = GPRegressor().fit(X[:row_count], y[:row_count])
        mean, std = model.predict(X[-2000:], return_std=True)
        coverage = np.mean(np.abs(mean - y[-2000:]) < 1.96 * std)
        metrics.append(
            [
                textbook.compute_rmse(mean, y[-2000:]),
                coverage,
                model.predict(extrapolation_point)[0],
            ]
        )
    assert isinstance(model.method_, methods.Vecchia) == (n == max_exact_rows)
    assert_allclose(*metrics, rtol=0.05)


@pytest.mark.parametrize(
    ("n", "d", "noise"), [(60, 3, 1), (300, 8, 1), (200, 20, 30), (200, 5, 1e4)]
)
@pytest.mark.slow
def test_11_regressor_is_competitive_with_mean_and_ridge_baselines(n, d, noise):
    X, y = generate_linear_data(n + 2000, d, noise)
    gp_rmse = textbook.compute_rmse(GPRegressor().fit(X[:n], y[:n]).predict(X[n:]), y[n:])
    ridge_predictions = RidgeCV(np.logspace(-2, 6, 9)).fit(X[:n], y[:n]).predict(X[n:])
    assert gp_rmse < 1.08 * min(textbook.compute_rmse(ridge_predictions, y[n:]), y[n:].std())


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("coefficient", "intercept", "n"), [(0.0, -2, 400), (1.5, -2, 400), (2.7, -6, 3000)]
)
@pytest.mark.slow
def test_11_classifier_is_competitive_with_logistic_regression(coefficient, intercept, n):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n + 2000, 4))
    y = coefficient * X[:, 0] + intercept + rng.logistic(size=len(X)) > 0
    baseline = make_pipeline(StandardScaler(), LogisticRegressionCV(scoring="neg_log_loss"))
    gp_loss, baseline_loss = (
        log_loss(y[n:], model.fit(X[:n], y[:n]).predict_proba(X[n:]))
        for model in (GPClassifier(), baseline)
    )
    assert gp_loss < 1.05 * baseline_loss


TARGETS = {
    "prices": (lambda f, noise: np.exp(2 * f + 0.3 * noise), 0, np.inf),
    "rainfall": (lambda f, noise: np.maximum(f + 0.5 * noise, 0) ** 2, 0, np.inf),
    "proportions": (lambda f, noise: np.clip(0.5 + 0.5 * f + 0.1 * noise, 0, 1), 0, 1),
}


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("is_declared", [False, True])
@pytest.mark.slow
def test_12_predictions_stay_within_target_bounds(name, is_declared):
    (generate_target, lower_bound, upper_bound), rng = TARGETS[name], np.random.default_rng(0)
    X = rng.uniform(-2, 2, (1300, 2))
    y = generate_target(np.sin(2 * X[:, 0]) + 0.3 * X[:, 1], rng.normal(size=1300))
    model = GPRegressor(bounds=(lower_bound, upper_bound) if is_declared else "auto")
    model.fit(X[:300], y[:300])
    # An inferred bound gives way far outside the rows, and a declared one never does.
    points = np.vstack([X[300:], [[0, 5], [0, -50], [1e6, 1e6]] if is_declared else X[:3]])
    mean, (lower, upper) = model.predict(points), model.predict_interval(points)
    samples = model.sample(points[-20:], 50, latent=False)
    for values in (mean, lower, upper, samples):
        assert lower_bound <= values.min() and values.max() <= upper_bound
    assert (mean <= 2 * upper + 0.01 * y.std()).all()
    assert np.mean((lower[:-3] <= y[300:]) & (y[300:] <= upper[:-3])) > 0.92
    assert mean[:-3].mean() == pytest.approx(y[300:].mean(), rel=0.1)


def test_point_mass_at_zero_does_not_inflate_intervals():
    def compute_interval_score(y, lower, upper):
        return np.mean(
            upper - lower + 40 * np.maximum(lower - y, 0) + 40 * np.maximum(y - upper, 0)
        )

    ratios = []
    for rng in map(np.random.default_rng, range(3)):
        X = rng.normal(size=(1150, 2))
        y = np.maximum(X[:, 0] + 0.3 * rng.normal(size=1150), 0)
        predicted_interval = GPRegressor().fit(X[:80], y[:80]).predict_interval(X[150:])
        true_interval = np.maximum(X[150:, 0] + 0.3 * np.array([[-1.96], [1.96]]), 0)
        ratios.append(
            compute_interval_score(y[150:], *predicted_interval)
            / compute_interval_score(y[150:], *true_interval)
        )
    assert np.mean(ratios) < 1.6


def test_transform_can_be_disabled_or_specified():
    X, f = textbook.make_problem(80)
    y, kernel = np.exp(f), covary.kernels.RBF()
    assert GPRegressor(transform="none").fit(X, y).gps_[0].transform is None
    assert GPRegressor(kernel).fit(X, y).gps_[0].transform is None
    log_model, reference = (
        GPRegressor(kernel, transform="log").fit(X, y),
        GPRegressor(kernel).fit(X, f),
    )
    assert_allclose(log_model.predict_interval(X), np.exp(reference.predict_interval(X)), rtol=1e-3)
    assert log_model.log_marginal_likelihood_ == pytest.approx(
        reference.log_marginal_likelihood_ - f.sum(), abs=0.01
    )
    with pytest.raises(ValueError, match="needs a positive target"):
        GPRegressor(transform="log").fit(X, f)
    with pytest.raises(ValueError, match="transform must be one of"):
        GPRegressor(transform="sqrt").fit(X, y)


def test_partial_fit_below_lower_bound_removes_the_bound():
    X, f = textbook.make_problem(80)
    model = GPRegressor().fit(X, np.exp(f))
    assert model.partial_fit(X[:1].repeat(9, 0) + 5, np.full(9, -3.0)).predict(X[:1] + 5)[0] < 0


def generate_mixed_table(n, category_count=15):
    rng = np.random.default_rng(0)
    x, category_codes = rng.uniform(-1, 1, n), rng.integers(category_count, size=n)
    days = pd.Timestamp("2020") + pd.to_timedelta(rng.integers(900, size=n), "D")
    X = pd.DataFrame({"x": x, "site": [f"s{i}" for i in category_codes], "day": days})
    return X, rng.normal(0, 2, category_count)[category_codes] * x + 0.1 * rng.normal(size=n)


def test_many_categories_interact_and_fitted_kernel_is_reusable():
    X, y = generate_mixed_table(800)
    model = GPRegressor().fit(X[:300], y[:300])
    refitted = GPRegressor(model.kernel_).fit(X[:300], y[:300])
    for estimator in (model, refitted):
        assert textbook.compute_rmse(estimator.predict(X[300:]), y[300:]) < 0.2
    with pytest.raises(ValueError, match="this kernel was learned on the inputs"):
        GPRegressor(model.kernel_).fit(X[["x", "site"]], y)


@pytest.mark.parametrize("max_exact_rows", [4000, 100])
def test_default_model_satisfies_invariants_of_all_methods(
    max_exact_rows, inject_thresholds, tmp_path
):
    inject_thresholds(max_exact_rows=max_exact_rows, point_counts=(40, 40))
    X, y = generate_mixed_table(180, 4)
    (X, X_new), y = (X[:150], X[150:]), np.exp(y[:150])
    model = GPRegressor(n_threads=2).fit(X, y)
    moments = np.array(model.predict(X_new, return_std=True))
    assert_array_equal(GPRegressor(n_threads=2).fit(X, y).predict(X_new, return_std=True), moments)
    scaled_model = GPRegressor(n_threads=2).fit(X.assign(x=1000 * X.x + 7), 1024 * y)
    assert_allclose(
        scaled_model.predict(X_new.assign(x=1000 * X_new.x + 7)), 1024 * moments[0], rtol=0.02
    )
    assert_allclose(model.predict(X_new[3:4], return_std=True), moments[:, 3:4], rtol=1e-6)
    covariance = model.predict(X_new, return_cov=True)[1]
    assert_allclose(covariance.diagonal(), moments[1] ** 2, rtol=1e-6)
    assert np.linalg.eigvalsh(covariance).min() > 0
    model.save(tmp_path / "m")
    assert_allclose(covary.load(tmp_path / "m").predict(X_new, return_std=True), moments, rtol=1e-6)
    mean, std = model.leave_one_out()
    assert (
        np.mean(np.abs(mean - y) < 2 * std) > 0.85
        and textbook.compute_rmse(mean, y) < 0.5 * y.std()
    )


def test_parameter_samples_are_centred_on_fitted_values():
    model = GPRegressor().fit(*textbook.make_problem(200, noise=0.3))
    lower, median, upper = np.quantile(
        model.sample_parameters(2000)["noise_std"], [0.01, 0.5, 0.99]
    )
    assert median == pytest.approx(model.noise_std_, rel=0.03)
    assert median / 2 < lower < 0.98 * median and 1.02 * median < upper < 2 * median


def test_input_outlier_does_not_degrade_accuracy():
    X, y = textbook.make_problem(700, 2)
    X[0, 0] = 999_999
    assert (
        textbook.compute_rmse(GPRegressor().fit(X[:200], y[:200]).predict(X[200:]), y[200:]) < 0.15
    )


def test_summary_size_is_bounded_for_100_columns():
    lines = GPRegressor().fit(*generate_linear_data(60, 100, 1)).summary().splitlines()
    assert len(lines) < 40 and max(map(len, lines)) < 160


@pytest.mark.slow
def test_training_runs_longer_while_noise_estimate_decreases():
    def evaluate_branin(a, b):
        return (b - 0.13 * a**2 + 1.6 * a - 6) ** 2 + 9.6 * np.cos(a)

    rng = np.random.default_rng(0)
    X, X_new = rng.uniform([-5, 0], [10, 15], (400, 2)), rng.uniform([-4, 1], [9, 14], (200, 2))
    y = evaluate_branin(*X.T)
    noiseless_model, noisy_model = (
        GPRegressor().fit(X, y + std * rng.normal(size=400)) for std in (0.0, 10.0)
    )
    assert len(noiseless_model.history_) > len(noisy_model.history_)
    assert (
        np.sqrt(np.mean((noiseless_model.predict(X_new) - evaluate_branin(*X_new.T)) ** 2)) < 1e-3
    )


def test_single_smooth_kernel_is_selected_for_friedman_function():
    def evaluate_friedman(X):
        a, b, c, d, e = X.T[:5]
        return 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e

    rng = np.random.default_rng(0)
    X, X_new = rng.random((100, 10)), rng.random((500, 10))
    model, expected = GPRegressor().fit(X, evaluate_friedman(X)), evaluate_friedman(X_new)
    assert "one smooth kernel" in model.summary() and "Averaged" not in model.summary()
    assert np.sqrt(np.mean((model.predict(X_new) - expected) ** 2)) < 0.1
    lower, upper = model.predict_interval(X_new)
    assert np.mean((lower < expected) & (expected < upper)) > 0.88


@pytest.mark.slow
def test_predicted_total_of_zero_inflated_target_is_unbiased():
    rng = np.random.default_rng(4)
    X = rng.uniform(-2, 2, (300, 2))
    y = np.maximum(np.sin(2 * X[:, 0]) + 0.3 * X[:, 1] + 0.5 * rng.normal(size=300), 0) ** 2
    assert GPRegressor().fit(X, y).predict(X).sum() == pytest.approx(y.sum(), rel=0.1)


@pytest.mark.parametrize("shape", [(10, 3), (20, 10), (60, 40)])
def test_single_smooth_kernel_is_not_selected_for_pure_noise(shape):
    rng = np.random.default_rng(0)
    model = GPRegressor().fit(rng.normal(size=shape), rng.normal(size=shape[0]))
    assert "one smooth kernel" not in model.summary()


def test_short_initial_lengthscale_recovers_a_fast_wave():
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 1, (900, 1))
    f = np.sin(150 * X[:, 0])
    model = GPRegressor().fit(X[:400], f[:400] + 0.1 * rng.normal(size=400))
    assert textbook.compute_rmse(model.predict(X[400:]), f[400:]) < 0.08
