"""Guarantees that every inference method must satisfy, numbered by promise."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import covary
from covary import GPRegressor, methods
from covary.kernels import RBF, Matern
from covary.methods import SVGP, Exact, Sparse, StateSpace, Vecchia
from tests import textbook

METHODS = [Exact(), Sparse(25), SVGP(25, batch_size=64, max_steps=200), Vecchia(20), StateSpace()]
parametrize_methods = pytest.mark.parametrize("method", METHODS, ids=lambda m: type(m).__name__)
X, y = textbook.make_problem(120)
X_NEW = textbook.make_problem(30, seed=1)[0]
for array in (X, y, X_NEW):
    array.flags.writeable = False


def select_inputs(method, X):
    """Return the columns of `X` that `method` supports: only the first for StateSpace."""
    return X[:, :1] if isinstance(method, StateSpace) else X


def fit_model(method, X=X, y=y, **options):
    return GPRegressor(method=method, **options).fit(select_inputs(method, X), y)


def predict_moments(model, X=X_NEW):
    return np.array(model.predict(select_inputs(model.method, X), return_std=True))


def test_method_list_includes_every_public_method():
    assert {type(method).__name__ for method in METHODS} == set(methods.__all__) - {"Method"}


@parametrize_methods
@settings(max_examples=4)
@given(
    exponents=st.lists(st.integers(-9, 9), min_size=4, max_size=4),
    shift=st.sampled_from([-50.0, 1.7e6]),
)
def test_1_predictions_are_equivariant_to_shift_and_scale(method, exponents, shift):
    *input_scales, target_scale = 10.0 ** np.array(exponents)
    baseline, transformed = (
        fit_model(method),
        fit_model(method, (X + shift) * input_scales, (y + shift) * target_scale),
    )
    rescaled = predict_moments(transformed, (X_NEW + shift) * input_scales) / target_scale - [
        [shift],
        [0],
    ]
    assert_allclose(rescaled, predict_moments(baseline), atol=2e-3)
    assert transformed.log_marginal_likelihood_ + len(y) * np.log(target_scale) == pytest.approx(
        baseline.log_marginal_likelihood_, abs=0.1
    )


@parametrize_methods
def test_1_prediction_is_invariant_to_row_order_within_optimizer_tolerance(method):
    difference = predict_moments(fit_model(method, X[::-1], y[::-1])) - predict_moments(
        fit_model(method)
    )
    assert textbook.compute_rmse(difference, 0) < 0.03


@parametrize_methods
def test_2_prediction_is_independent_of_other_rows_in_batch(method):
    model = fit_model(method)
    batched = predict_moments(model, np.vstack([X_NEW, np.full((1, 3), 1e9), np.tile(X, (30, 1))]))
    row_by_row = np.hstack([predict_moments(model, row[None]) for row in X_NEW])
    assert_allclose(batched[:, :30], row_by_row, atol=1e-8)


@parametrize_methods
def test_2_model_does_not_share_memory_with_its_inputs(method):
    inputs, target = X.copy(), y.copy()
    model = fit_model(method, inputs, target)
    expected = predict_moments(model)
    inputs[:], target[:] = 0, 0
    assert_array_equal(predict_moments(model), expected)


@parametrize_methods
@pytest.mark.parametrize("latent", [False, True])
def test_3_variance_matches_covariance_diagonal_and_reverts_to_prior(method, latent):
    model = fit_model(method, kernel=Matern())
    points = select_inputs(method, np.vstack([X_NEW, X[:10], X[:2], np.full((1, 3), 1e12)]))
    _, std = model.predict(points, return_std=True, latent=latent)
    _, covariance = model.predict(points, return_cov=True, latent=latent)
    assert_allclose(std**2, np.diag(covariance), atol=1e-8)
    assert np.linalg.eigvalsh(covariance).min() > -1e-8
    assert std[-1] ** 2 == pytest.approx(
        model.kernel_.variance
        + model.mean_coefficients_["std"][0] ** 2
        + (not latent) * model.noise_std_**2
    )


DEGENERATE_DATASETS = {
    "repeated rows": (np.tile(X[:30], (4, 1)), np.tile(y[:30], 4)),
    "one row": (X[:1], y[:1]),
    "constant target": (X, np.full(len(X), 0.1)),
    "zero target": (X, np.zeros(len(X))),
    "constant column": (np.column_stack([X[:, 0], np.full(len(X), 0.1), X[:, 2]]), y),
    "few distinct rows": (np.tile(X[:4], (30, 1)), np.tile(y[:4], 30)),
}


@pytest.mark.parametrize("method", [*METHODS, "auto"], ids=lambda m: type(m).__name__)
@pytest.mark.parametrize("case", DEGENERATE_DATASETS)
def test_4_degenerate_datasets_fit(method, case):
    inputs, target = DEGENERATE_DATASETS[case]
    if isinstance(method, StateSpace) and target.std() > 0.01:
        target = target - 0.5 * inputs[:, -1]  # Remove the term in a column that StateSpace lacks.
    model = fit_model(method, inputs, target)
    assert np.isfinite(predict_moments(model)).all()
    assert textbook.compute_rmse(predict_moments(model, inputs)[0], target) < 0.15
    if np.ptp(target) == 0:
        assert_allclose(predict_moments(model)[0], target[0], atol=1e-9)
    assert model.feature_importances_.sum() == pytest.approx(1)


@pytest.mark.parametrize(
    "method", [Exact(), Sparse(40), SVGP(40, max_steps=500), Vecchia()], ids=repr
)
@pytest.mark.slow
def test_4_four_relevant_columns_are_identified_among_100(method):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(700, 100))
    signal = (
        np.sin(inputs[:, 0]) + inputs[:, 1] * 0.7 + np.tanh(inputs[:, 2]) + 0.4 * inputs[:, 3] ** 2
    )
    model = fit_model(method, inputs[:500], signal[:500] + 0.1 * rng.normal(size=500))
    assert model.feature_importances_[:4].sum() > 0.95
    assert textbook.compute_rmse(model.predict(inputs[500:]), signal[500:]) < 0.3


def test_4_recovery_from_failed_factorization_is_reported():
    inputs, target = DEGENERATE_DATASETS["repeated rows"]
    model = fit_model("exact", inputs + 1e-13 * X, target, noise_std=0)
    assert "Repaired a failed factorisation" in model.summary()
    assert_allclose(model.predict(X[:30]), y[:30], atol=1e-4)


LIMITING_CASES = [
    Sparse(inducing_points=X),
    Sparse(500),
    Vecchia(120),
    SVGP(inducing_points=X),
    SVGP(inducing_points=X, batch_size=120, natural_step=1.0, max_steps=1, closing_pass=False),
]


@pytest.mark.parametrize("method", LIMITING_CASES, ids=repr)
def test_6_approximation_matches_exact_gp_in_limiting_case(method):
    options = {"kernel": Matern(1.2, variance=2.0), "noise_std": 0.3, "optimize": False}
    approximate, exact = fit_model(method, **options), fit_model("exact", **options)
    assert_allclose(predict_moments(approximate), predict_moments(exact), atol=1e-7)
    assert_allclose(
        *(model.predict(X_NEW, return_cov=True)[1] for model in (approximate, exact)), atol=1e-7
    )
    assert approximate.log_marginal_likelihood_ == pytest.approx(
        exact.log_marginal_likelihood_, abs=1e-5
    )


@parametrize_methods
def test_7_refit_and_reload_reproduce_predictions(method, tmp_path):
    model = fit_model(method)
    model.save(tmp_path / "model.covary")
    loaded = covary.load(tmp_path / "model.covary")
    assert_array_equal(predict_moments(fit_model(method)), predict_moments(model))
    assert_allclose(predict_moments(loaded), predict_moments(model), atol=1e-10)
    assert loaded.summary() == model.summary()
    first, second, reloaded = (
        m.sample(select_inputs(method, X_NEW), 2) for m in (model, model, loaded)
    )
    assert_array_equal(first, second)
    assert_allclose(reloaded, first, atol=1e-6)


@pytest.mark.parametrize(
    "method",
    [Exact(), Sparse(inducing_points=X[:20]), SVGP(inducing_points=X[:20]), Vecchia(120)],
    ids=repr,
)
def test_7_partial_fit_equals_refit(method):
    options = {
        "kernel": RBF(1.2, variance=2.0),
        "noise_std": 0.3,
        "mean": "zero",
        "optimize": False,
    }
    updated = fit_model(method, X[:70], y[:70], **options).partial_fit(X[70:71], y[70:71])
    updated.partial_fit(X[71:], y[71:])
    refitted = fit_model(method, **options)
    assert_allclose(predict_moments(updated), predict_moments(refitted), atol=1e-9)
    assert updated.log_marginal_likelihood_ == pytest.approx(refitted.log_marginal_likelihood_)


@parametrize_methods
@pytest.mark.slow
def test_8_prediction_memory_is_bounded_by_block_size(method):
    model, X_large = fit_model(method, n_threads=2), select_inputs(method, np.tile(X, (2500, 1)))
    model.predict(X_large, return_std=True)
    tracemalloc.start()
    model.predict(X_large, return_std=True)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 5e7


@parametrize_methods
def test_8_oversized_covariance_raises_memory_error_with_size(method):
    with pytest.raises(MemoryError, match=r"1,200,000 rows needs [\d,.]+ GB.*fewer rows"):
        fit_model(method).predict(select_inputs(method, np.tile(X, (10_000, 1))), return_cov=True)


@pytest.mark.parametrize("method", [Exact(), Sparse(10**6), SVGP(10**6), Vecchia(10**5)], ids=repr)
def test_8_oversized_fit_raises_memory_error_with_remedy(method):
    with pytest.raises(MemoryError, match=r"needs [\d,.]+ GB.*; (use|lower)"):
        fit_model(method, np.tile(X, (10_000, 1)), np.arange(10_000.0 * len(y)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "svg"}, "method must be one of.*'svg'"),
        ({"mean": "cubic"}, "mean must be one of.*'cubic'"),
        ({"mean": lambda X: X}, "mean function must return 120"),
        ({"likelihood": "cauchy"}, "likelihood must be.*'cauchy'"),
        ({"device": "tpu"}, "device must be.*'tpu'"),
        ({"noise_std": -1}, "noise_std must be in"),
        ({"n_threads": 0}, "n_threads must be"),
        ({"verbose": "loud"}, "verbose must be"),
        ({"kernel": "rbf"}, "kernel must be"),
        ({"method": "sparse", "noise_std": 0}, "Sparse cannot interpolate"),
        ({"method": Sparse(inducing_points=X[:, :2])}, "inducing_points must be points × 3"),
        ({"method": SVGP(5, inducing_points=X)}, "n_inducing is 5, but 120"),
    ],
)
def test_9_invalid_option_is_named_in_error(options, message):
    with pytest.raises(ValueError, match=message):
        GPRegressor(**options).fit(X, y)


@parametrize_methods
def test_9_invalid_shape_is_reported_in_error(method):
    with pytest.raises(ValueError, match="X has 2 features"):
        fit_model(method).predict(X[:, :2])
    with pytest.raises(ValueError, match="inconsistent numbers of samples"):
        fit_model(method, X, y[:-1])
