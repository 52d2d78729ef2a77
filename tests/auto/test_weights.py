"""Sampling weights, repeated rows, and `exposure` compared with models of totals."""

import json

import numpy as np
import pandas as pd
import pytest
import sklearn
from click.testing import CliRunner
from numpy.testing import assert_allclose
from sklearn.metrics import log_loss
from sklearn.model_selection import cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from covary import GPClassifier, GPRegressor, load
from covary.cli import main
from covary.core.dataset import Dataset
from covary.gp import GP
from covary.io import survey
from covary.kernels import Matern
from covary.likelihoods import Gaussian, NegativeBinomial, StudentT
from covary.methods import SVGP, Exact, Sparse, StateSpace, Vecchia
from tests import textbook
from tests.likelihoods.test_likelihoods import SINGLE_LATENT_CASES, parametrize_likelihoods

rng = np.random.default_rng(0)
X, y = textbook.make_problem(50, 1, noise=0.3)
X_NEW, COUNTS, EXPOSURE = (
    np.linspace(-3, 3, 7)[:, None],
    rng.integers(4, size=50),
    rng.uniform(0.2, 9, 50),
)
KERNEL, Z = Matern(0.9, variance=1.5, nu=1.5), np.linspace(-2, 2, 9)[:, None]
METHODS = [
    Exact(),
    StateSpace(),
    Vecchia(50),
    Sparse(inducing_points=Z),
    SVGP(inducing_points=Z, max_steps=30),
]
parametrize_methods = pytest.mark.parametrize("method", METHODS, ids=lambda m: type(m).__name__)


def collect_results(model):
    predictions = (
        model.predict_proba(X_NEW)
        if isinstance(model, GPClassifier)
        else model.predict(X_NEW, True)
    )
    return np.append(predictions, model.log_marginal_likelihood_)


def assert_weight_scale_is_irrelevant(model, target, **row_metadata):
    expected, *others = (
        collect_results(model.fit(X, target, sample_weight=scale * COUNTS, **row_metadata))
        for scale in (1, 1.0001, 1e-9)
    )
    assert_allclose(others, [expected] * 2, rtol=1e-6, atol=1e-8)


@parametrize_methods
@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize(
    "row_metadata", [{}, {"y_std": 1 / EXPOSURE, "exposure": EXPOSURE}], ids=len
)
def test_weight_scale_is_irrelevant(method, optimize, row_metadata):
    model = GPRegressor(Matern(nu=1.5), method=method, mean="linear", optimize=optimize)
    assert_weight_scale_is_irrelevant(model, 9 * y, **row_metadata)


@pytest.mark.parametrize(
    "name", ["gaussian", "student_t", "poisson", "negative_binomial", "2", "3"]
)
@pytest.mark.slow
def test_weight_scale_is_irrelevant_in_default_model(name):
    if name.isdigit():
        assert_weight_scale_is_irrelevant(GPClassifier(), np.digitize(y, [0, 0.8][: int(name) - 1]))
    else:
        assert_weight_scale_is_irrelevant(GPRegressor(likelihood=name), np.round(np.exp(1 + y)))


@parametrize_methods
def test_weights_are_likelihood_exponents_that_sum_to_the_effective_sample_size(method):
    method = method.replace(inducing_points=X) if hasattr(method, "inducing_points") else method
    model = GPRegressor(KERNEL, method=method, noise_std=0.3, mean="zero", optimize=False)
    exponents = EXPOSURE * EXPOSURE.sum() / (EXPOSURE @ EXPOSURE)
    mean, covariance = textbook.compute_posterior(
        KERNEL(X), KERNEL(X_NEW, X), KERNEL(X_NEW), y, 0.09 / exponents
    )
    actual = model.fit(X, y, sample_weight=EXPOSURE).predict(X_NEW, return_cov=True, latent=True)
    assert_allclose(np.append(*actual), np.append(mean, covariance), atol=1e-5)


@parametrize_methods
def test_copies_of_a_continuous_target_equal_integer_weights(method):
    model = GPRegressor(Matern(nu=1.5), method=method)
    weighted = collect_results(model.fit(X, y, sample_weight=COUNTS))
    model.fit(np.repeat(X, COUNTS, axis=0), np.repeat(y, COUNTS))
    assert_allclose(weighted, collect_results(model), rtol=1e-6, atol=1e-8)


@pytest.mark.slow
def test_few_heavy_rows_leave_error_and_coverage_unchanged():
    inputs, target = textbook.make_problem(2400, 2, noise=0.4)
    weights = np.where(np.arange(400) % 80, 1.0, 1e4)
    models = [GPRegressor().fit(inputs[:400], target[:400], sample_weight=w) for w in (1, weights)]
    signal = textbook.evaluate_signal(inputs[400:])
    errors = [textbook.compute_rmse(model.predict(inputs[400:]), signal) for model in models]
    lower, upper = models[1].predict_interval(inputs[400:])
    assert errors[1] < 1.1 * errors[0] and "Truncated the weights of 5 rows" in models[1].summary()
    assert np.mean((lower < target[400:]) & (target[400:] < upper)) == pytest.approx(
        0.95, abs=0.025
    )


@pytest.mark.slow
def test_sampling_by_outcome_is_undone_by_its_weights():
    rng = np.random.default_rng(0)
    inputs, noise = rng.uniform(-2, 2, (6000, 2)), rng.normal(size=6000)
    probability = np.where(noise > 0.5, 0.3, 0.03)
    rows, target = rng.random(6000) < probability, np.sin(2 * inputs[:, 0]) + noise
    model = GPRegressor().fit(inputs[rows], target[rows], sample_weight=1 / probability[rows])
    lower, upper = model.predict_interval(inputs, 0.8)
    assert noise[rows].mean() > 0.7 and abs(np.mean(model.predict(inputs) - target)) < 0.12
    assert np.mean((lower < target) & (target < upper)) == pytest.approx(0.8, abs=0.05)


def test_weights_that_balance_a_tiny_class_are_not_truncated():
    inputs, labels = np.random.default_rng(0).normal(size=(400, 2)), np.arange(400) < 12
    model = GPClassifier().fit(inputs, labels, sample_weight=np.where(labels, 388, 12))
    assert "Truncated" not in model.summary()
    assert model.predict_proba(-inputs)[:, 1].mean() > 0.25


@parametrize_likelihoods(SINGLE_LATENT_CASES)
def test_weighted_likelihood_expectation_matches_repeated_rows(likelihood, given_f):
    mean, variance = y[:, None], EXPOSURE[:, None] / 9
    data, index = Dataset(X, given_f(mean).rvs(random_state=0)), np.repeat(np.arange(50), COUNTS)
    actual = likelihood.compute_expectation(Dataset(X, data.y, weight=COUNTS), mean, variance)
    expected = likelihood.compute_expectation(data[index], mean[index], variance[index])
    assert_allclose([actual.value, *actual.gradient], [expected.value, *expected.gradient])
    for weighted, repeated in zip(actual[1:3], expected[1:3], strict=True):
        assert_allclose(weighted[:, 0], np.bincount(index, repeated[:, 0], 50))


@parametrize_methods
def test_weighted_objective_and_gradient_match_repeated_rows(method):
    gp, weight = GP(KERNEL, Gaussian(0.4)), COUNTS + 1.0
    data = Dataset(X, y[:, None], EXPOSURE / 90, precision=EXPOSURE)
    weighted = Dataset(X, data.y, data.known_variance, weight=weight, precision=EXPOSURE)
    repeated = data[np.repeat(np.arange(50), COUNTS + 1)]
    reference = method if hasattr(method, "inducing_points") else Exact()
    assert_allclose(
        np.append(*method.objective(gp, weighted)),
        np.append(*reference.objective(gp, repeated)),
        rtol=1e-6,
    )


@pytest.mark.parametrize("method", METHODS[:3], ids=repr)
def test_leave_one_out_removes_all_of_a_weighted_row(method):
    model = GPRegressor(KERNEL, method=method, noise_std=0.3, mean="zero", optimize=False)
    actual = model.fit(X, y, sample_weight=EXPOSURE).leave_one_out()[0]
    noise = 0.09 * (EXPOSURE @ EXPOSURE) / (EXPOSURE * EXPOSURE.sum())
    precision = np.linalg.inv(KERNEL(X) + np.diag(noise))
    assert_allclose(actual, y - precision @ y / precision.diagonal(), atol=1e-6)


@pytest.mark.parametrize("weight", [np.where(np.arange(200) < 12, 2, 1), 2, 1e6, 1e-6], ids=np.max)
@pytest.mark.slow
def test_noise_estimate_is_stable_under_duplicates_and_weight_scaling(weight):
    inputs, target = textbook.make_problem(200, 4, noise=0.5)
    model = GPRegressor().fit(inputs, target, sample_weight=weight)
    assert model.noise_std_ == pytest.approx(GPRegressor().fit(inputs, target).noise_std_, rel=0.05)


def test_repeated_discrete_rows_and_binomial_trials_determine_posterior_precision():
    x = np.linspace(0, 1, 10)[:, None]
    p = 0.2 + 0.6 * x[:, 0] ** 2
    counts = np.round(4000 * np.append(1 - p, p)).astype(int)
    inputs, outcome = np.tile(x, (2, 1)).repeat(counts, 0), np.repeat([0, 1], 10).repeat(counts)
    for model in (
        GPRegressor().fit(inputs, outcome),
        GPRegressor(likelihood="binomial").fit(x, counts[10:], exposure=4000),
    ):
        mean, std = model.predict(x, return_std=True, latent=True)
        assert np.abs(mean - p).max() < 0.01 and std.max() < 0.01
    for method in ("auto", "vecchia"):
        classifier = GPClassifier(method=method).fit(inputs, outcome)
        assert_allclose(classifier.predict_proba(x)[:, 1], p, atol=0.02)


def test_classifier_predicts_consistent_labels_at_duplicate_inputs():
    rng = np.random.default_rng(0)
    unique_inputs, labels = rng.uniform(size=(150, 3)), rng.integers(3, size=150)
    train, test = rng.integers(150, size=(2, 400))
    model = GPClassifier().fit(unique_inputs[train], labels[train])
    assert log_loss(labels[test], model.predict_proba(unique_inputs[test])) < 0.4


@pytest.mark.parametrize("class_weights", [(2, 2, 2), (1, 1, 10), (0.5, 1, 2.5)])
def test_class_weights_on_random_labels_give_weighted_class_frequencies(class_weights):
    rng = np.random.default_rng(0)
    inputs, labels = rng.uniform(size=(300, 3)), rng.integers(3, size=300)
    weights = np.take(class_weights, labels)
    model = GPClassifier().fit(inputs, labels, sample_weight=weights)
    class_frequencies = np.bincount(labels, weights) / weights.sum()
    assert np.abs(model.predict_proba(rng.uniform(size=(300, 3))) - class_frequencies).mean() < 0.05


def test_batches_are_sampled_in_proportion_to_weight():
    weight = np.where(np.arange(5000) == 7, 5000.0, 1.0)
    batch = Dataset(np.arange(5000.0)[:, None], np.zeros((5000, 1)), weight=weight).sample_batch(
        200, rng
    )
    assert 0.4 < np.mean(batch.X == 7) < 0.6 and batch.weight.mean() == pytest.approx(weight.mean())


@parametrize_methods
def test_gaussian_exposure_posterior_matches_closed_form(method):
    method = method.replace(inducing_points=X) if hasattr(method, "inducing_points") else method
    model = GPRegressor(KERNEL, method=method, noise_std=0.3, mean="zero", optimize=False)
    model.fit(X, EXPOSURE * y, exposure=EXPOSURE)
    new_exposure, K = EXPOSURE[:7], KERNEL(X) * np.outer(EXPOSURE, EXPOSURE)
    cross, prior = (
        KERNEL(X_NEW, X) * np.outer(new_exposure, EXPOSURE),
        KERNEL(X_NEW) * np.outer(new_exposure, new_exposure),
    )
    mean, covariance = textbook.compute_posterior(K, cross, prior, EXPOSURE * y, 0.09 * EXPOSURE)
    actual = model.predict(X_NEW, return_cov=True, exposure=new_exposure)
    assert_allclose(
        np.append(*actual), np.append(mean, covariance + np.diag(0.09 * new_exposure)), atol=1e-5
    )
    evidence = textbook.log_density(EXPOSURE * y, K + np.diag(0.09 * EXPOSURE))
    assert model.log_marginal_likelihood_ == pytest.approx(evidence, abs=1e-4)
    assert_allclose(
        model.sample(X_NEW, 20_000, exposure=new_exposure).var(axis=1),
        covariance.diagonal(),
        rtol=0.05,
    )


@pytest.mark.parametrize("likelihood", ["poisson", NegativeBinomial(), StudentT()], ids=str)
@pytest.mark.parametrize("method", ["auto", SVGP(15, max_steps=200)], ids=str)
@pytest.mark.slow
def test_rate_is_recovered_from_varying_exposures(likelihood, method):
    rng, inputs = np.random.default_rng(1), textbook.make_problem(900, 1)[0]
    rate, exposure = np.exp(np.sin(inputs[:, 0])), np.exp(rng.uniform(-1, 4, 900) + inputs[:, 0])
    totals = rng.poisson(rate * exposure)
    if isinstance(likelihood, StudentT):
        totals = rate * exposure + 0.2 * np.sqrt(exposure) * rng.standard_t(4, 900)
    model = GPRegressor(likelihood=likelihood, method=method)
    model.fit(inputs[:400], totals[:400], exposure=exposure[:400])
    assert textbook.compute_rmse(model.predict(inputs) / rate, 1) < 0.08
    lower, upper = model.predict_interval(inputs[400:], exposure=exposure[400:])
    assert np.mean((lower <= totals[400:]) & (totals[400:] <= upper)) > 0.92


@pytest.mark.parametrize("method", ["auto", "vecchia", SVGP(15, max_steps=200)], ids=str)
@pytest.mark.parametrize("exposure_scale", [1e-6, 1e6])
def test_prediction_is_invariant_to_exposure_scale(method, exposure_scale):
    expected, actual = (
        GPRegressor(method=method)
        .fit(X, EXPOSURE * y, exposure=exposure)
        .predict(X, True, exposure=exposure)
        for exposure in (EXPOSURE, exposure_scale * EXPOSURE)
    )
    assert_allclose(expected, actual, atol=0.02)


def test_weight_normalization_persists_through_save_and_partial_fit(tmp_path):
    weight = 500.0 * (COUNTS + 1)
    GPRegressor(Matern()).fit(X[:40], y[:40], sample_weight=weight[:40]).save(tmp_path / "m")
    model = load(tmp_path / "m").partial_fit(X[40:], y[40:], sample_weight=weight[40:])
    exponents = weight * weight[:40].sum() / (weight[:40] @ weight[:40])
    refit = GPRegressor(model.kernel_, noise_std=0.0, optimize=False)
    refit.fit(X, y, y_std=model.noise_std_ / np.sqrt(exponents))
    assert_allclose(*(m.predict(X_NEW, True, latent=True) for m in (model, refit)), rtol=1e-5)


def test_streamed_fit_supports_weights_and_exposure(monkeypatch):
    import dask.array as da

    monkeypatch.setattr(survey, "SAMPLE_ROWS", 20)
    model = GPRegressor(KERNEL, method=METHODS[3], noise_std=0.3, mean="zero", optimize=False)
    # A stream's sample sets the weights' unit, and has the whole table's if they are 0 or 3.
    row_metadata = {"sample_weight": 3 * (COUNTS > 0), "exposure": EXPOSURE}
    expected, chunk_indices = (
        collect_results(model.fit(X, 9 * y, **row_metadata)),
        np.split(np.arange(50), 5),
    )
    model.fit(
        lambda: (
            (X[i], 9 * y[i], {key: column[i] for key, column in row_metadata.items()})
            for i in chunk_indices
        )
    )
    assert_allclose(collect_results(model), expected)
    dask_metadata = {name: da.from_array(values, 10) for name, values in row_metadata.items()}
    assert_allclose(
        collect_results(model.fit(da.from_array(X, 10), da.from_array(9 * y), **dask_metadata)),
        expected,
    )
    assert "Streamed" in model.summary()


def test_metadata_is_routed_through_pipeline_and_cross_validation():
    totals, row_metadata = (
        np.round(np.exp(y) * EXPOSURE),
        {"exposure": EXPOSURE, "sample_weight": COUNTS + 1},
    )
    with sklearn.config_context(enable_metadata_routing=True):
        model = GPRegressor(likelihood="poisson").set_fit_request(sample_weight=True)
        model.set_score_request(sample_weight=True)
        scaler = StandardScaler().set_fit_request(sample_weight=False)
        scores = cross_validate(make_pipeline(scaler, model), X, totals, params=row_metadata, cv=2)
    test_metadata, train_metadata = (
        {name: values[half] for name, values in row_metadata.items()}
        for half in (slice(25), slice(25, None))
    )
    expected = model.fit(X[25:], totals[25:], **train_metadata).score(
        X[:25], totals[:25], **test_metadata
    )
    assert scores["test_score"][0] == pytest.approx(expected, abs=1e-3)


def test_cli_accepts_weight_and_exposure_and_saves_exposure_column(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame({"x": X[:, 0], "Years": EXPOSURE, "w": COUNTS})
    table.assign(claims=np.round(np.exp(y) * EXPOSURE)).to_csv("rows.csv", index=False)

    def run_cli(command):
        return CliRunner().invoke(main, command, catch_exceptions=False)

    options = "--target claims --likelihood poisson --exposure years --weight w -o m --json"
    record = json.loads(run_cli(f"fit rows.csv {options} --test rows.csv").stdout)
    (
        run_cli("predict m rows.csv -o totals.csv"),
        run_cli("predict m rows.csv --exposure 1 -o rates.csv"),
    )
    totals, rates = pd.read_csv("totals.csv"), pd.read_csv("rates.csv")
    assert [column["name"] for column in record["columns"]] == ["x"]
    assert_allclose(totals["mean"], rates["mean"] * EXPOSURE)
    expected_rmse = np.average((totals["mean"] - totals.claims) ** 2, weights=COUNTS) ** 0.5
    assert record["test"]["gp"]["rmse"] == pytest.approx(expected_rmse)
    assert json.loads(run_cli(f"fit rows.csv {options} --report r.html").stdout)["verdict"]


@pytest.mark.parametrize(
    ("row_metadata", "message"),
    [
        ({"sample_weight": -COUNTS}, "sample_weight must be finite and not negative"),
        ({"sample_weight": 0}, "sample_weight is zero in every row"),
        ({"sample_weight": COUNTS[1:]}, r"have shape \(50,\), not \(49,\)"),
        ({"exposure": COUNTS}, "exposure must be finite and positive"),
        ({"exposure": "years"}, "only where y is one too"),
    ],
)
def test_invalid_weight_or_exposure_raises_value_error(row_metadata, message):
    with pytest.raises(ValueError, match=message):
        GPRegressor().fit(X, y, **row_metadata)
