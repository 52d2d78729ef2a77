"""Ordered classes, and class weights."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose
from scipy import special
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from covary import GPClassifier, load
from covary.cli import main
from covary.core.dataset import Dataset
from covary.kernels.check import compute_finite_differences
from covary.likelihoods import Ordinal
from tests.likelihoods.test_likelihoods import WEIGHTS, Z

ORDER, WIDTHS = ["poor", "fair", "good", "best"], np.array([1.5, 0.7])
rng = np.random.default_rng(0)
X = rng.uniform(-2, 2, (3000, 2))
LATENT = 2 * np.sin(2 * X[:, 0]) + X[:, 1] + 1
CLASSES = np.digitize(LATENT + rng.logistic(size=3000), [0, 1.5, 2.2])
LABELS = pd.Series(pd.Categorical.from_codes(CLASSES, ORDER, ordered=True), name="grade")


def compute_true_probabilities(f):
    return np.diff(special.expit(np.array([0, 1.5, 2.2]) - f[..., None]), prepend=0, append=1)


def test_probabilities_match_numerical_integration():
    mean, variance = np.linspace(-9, 12, 8)[:, None], np.linspace(0.01, 4, 8)[:, None]
    expected = WEIGHTS @ compute_true_probabilities(mean + np.sqrt(variance) * Z)
    assert_allclose(Ordinal(WIDTHS).compute_probabilities(mean, variance), expected, rtol=1e-4)


def test_log_density_and_derivatives_match_the_definition():
    y, f = np.arange(8.0)[:, None] % 4, X[:8, :1] * 2
    expected = np.log(compute_true_probabilities(f[:, 0])[range(8), y[:, 0].astype(int)])
    assert_allclose(Ordinal(WIDTHS).log_density(y, f)[0][:, 0], expected)

    def compute_expectation(mean=f, widths=WIDTHS):
        return Ordinal(widths).compute_expectation(Dataset(y, y), mean, 0.5 + 0 * f)

    grad_mean = compute_finite_differences(lambda mean: compute_expectation(mean).value, f)
    grad_widths = compute_finite_differences(lambda w: compute_expectation(f, w).value, WIDTHS)
    assert_allclose(compute_expectation().grad_mean, grad_mean, atol=1e-6)
    assert_allclose(compute_expectation().gradient, grad_widths, atol=1e-6)


@pytest.mark.slow
def test_ordinal_fit_recovers_the_cutpoints_and_beats_unordered_classes():
    models = [
        GPClassifier(likelihood=name).fit(X[:400], LABELS[:400]) for name in ("ordinal", "auto")
    ]
    ordinal, unordered = (log_loss(CLASSES[400:], model.predict_proba(X[400:])) for model in models)
    assert ordinal < min(unordered, 1.05 * log_loss(CLASSES, compute_true_probabilities(LATENT)))
    assert_allclose(models[0].likelihood_.widths, WIDTHS, rtol=0.3)


@pytest.mark.parametrize("likelihood", ["auto", "ordinal"])
@pytest.mark.parametrize("source", ["series", "categorical", "column", "polars"])
def test_ordered_categories_keep_their_order(source, likelihood):
    table, labels = pd.DataFrame({"a": X[:60, 0], "b": X[:60, 1]}), LABELS[:60]
    arguments = {
        "series": (table, labels),
        "categorical": (table, labels.array),
        "column": (table.assign(grade=labels), "grade"),
        "polars": (table, pl.Series(labels.tolist(), dtype=pl.Enum(ORDER))),
    }[source]
    model = GPClassifier(likelihood=likelihood).fit(*arguments)
    expected = GPClassifier(likelihood=likelihood).fit(table, CLASSES[:60])
    assert model.classes_.tolist() == ORDER
    assert_allclose(model.predict_proba(table), expected.predict_proba(table))


def test_command_line_takes_the_order_of_labels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"a": X[:60, 0], "grade": LABELS[:60]}).to_csv("rows.csv", index=False)
    command = "fit rows.csv --target grade -o m"
    assert CliRunner().invoke(main, f"{command} --order Poor,fair,good,best").exit_code == 0
    assert load("m").classes_.tolist() == ORDER and load("m").likelihood == "ordinal"
    assert "needs the order" in CliRunner().invoke(main, f"{command} --likelihood ordinal").stderr
    assert (
        "'best' is not in" in CliRunner().invoke(main, f"{command} --order poor,fair,good").stderr
    )


@pytest.mark.parametrize("class_weight", ["balanced", {"poor": 3.0, "best": 0.5}], ids=str)
def test_class_weights_multiply_the_odds(class_weight):
    unweighted = GPClassifier().fit(X[:80], LABELS[:80]).predict_proba(X[-9:])
    weights = 1 / np.bincount(CLASSES[:80]) if class_weight == "balanced" else [3, 1, 1, 0.5]
    model = GPClassifier(class_weight=class_weight).fit(X[:80], LABELS[:80])
    expected = unweighted * weights / (unweighted @ weights)[:, None]
    assert_allclose(model.predict_proba(X[-9:]), expected)


@pytest.mark.parametrize(
    ("class_weight", "message"),
    [("even", "must be None, 'balanced'"), ({"por": 2}, "has 'por'"), ({"poor": -1}, "positive")],
)
def test_invalid_class_weight_raises_value_error(class_weight, message):
    with pytest.raises(ValueError, match=message):
        GPClassifier(class_weight=class_weight).fit(X[:40], LABELS[:40])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_11_rare_class_under_a_weak_signal_is_calibrated_and_matches_logistic_regression(seed):
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=(26_000, 12))
    labels = rng.random(26_000) < special.expit(-3.6 + inputs @ rng.normal(0, 0.3, 12))
    probability, baseline = (
        model.fit(inputs[:6000], labels[:6000]).predict_proba(inputs[6000:])[:, 1]
        for model in (GPClassifier(), LogisticRegression())
    )
    slope = LogisticRegression().fit(special.logit(probability)[:, None], labels[6000:]).coef_[0, 0]
    assert 0.8 < slope < 1.25
    assert log_loss(labels[6000:], probability) < 1.015 * log_loss(labels[6000:], baseline)


@pytest.mark.parametrize("seed", range(3))
def test_class_scores_never_fall_as_the_regression_rises(seed):
    rng = np.random.default_rng(seed)
    inputs = rng.uniform(size=(200, 2))
    labels = np.digitize(4 * inputs[:, 0] + rng.logistic(size=200), [1, 2, 3])
    assert GPClassifier().fit(inputs, labels).score(inputs, labels) > 0.4
