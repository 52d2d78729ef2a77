import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special
from sklearn.utils.estimator_checks import parametrize_with_checks

from covary import GPClassifier, load
from covary.inspection.scores import label_scores
from covary.methods import SVGP, Sparse


def generate_problem(n, n_classes, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (n, 2))
    scores = np.column_stack([2 * np.sin(2 * X[:, 0]), 1.5 * X[:, 1], -X[:, 0] * X[:, 1]])[
        :, :n_classes
    ]
    return (
        X,
        np.array(list("abc"))[(scores + rng.gumbel(size=scores.shape)).argmax(axis=1)],
        special.softmax(scores, axis=1),
    )


@parametrize_with_checks([GPClassifier()])
@pytest.mark.filterwarnings("default")
def test_passes_scikit_learn_estimator_checks(estimator, check, inject_thresholds):
    inject_thresholds(step_counts=(12, 150))
    check(estimator)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    "method", ["auto", "vecchia", Sparse(15), SVGP(20, batch_size=200, max_steps=300)], ids=str
)
@pytest.mark.slow
def test_probabilities_match_ground_truth_and_round_trip_through_save(method, n_classes, tmp_path):
    (X, y, _), (X_new, y_new, true_probabilities) = (
        generate_problem(1000, n_classes),
        generate_problem(3000, n_classes, seed=1),
    )
    model = GPClassifier(method=method).fit(X, y)
    probabilities = model.predict_proba(X_new)
    actual, optimal = (
        label_scores(p, model.classes_, y_new) for p in (probabilities, true_probabilities)
    )
    assert actual["log_loss"] < optimal["log_loss"] + 0.04
    assert actual["calibration_error"] < 0.05
    model.save(tmp_path / "m")
    assert_allclose(load(tmp_path / "m").predict_proba(X_new), probabilities, atol=1e-9)


@pytest.mark.parametrize(("n", "n_classes"), [(20, 2), (200, 2), (45, 3), (300, 3)])
def test_separable_classes_get_confident_probabilities(n, n_classes):
    centres, y = np.array([[0.0, 0], [6, 0], [0, 6]])[:n_classes], np.arange(n) % n_classes
    X = centres[y] + 0.7 * np.random.default_rng(0).normal(size=(n, 2))
    assert np.diag(GPClassifier().fit(X, y).predict_proba(centres)).min() > 0.9


@pytest.mark.parametrize("method", ["auto", "vecchia"])
def test_latent_variance_distinguishes_extrapolation_from_class_overlap(method):
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (600, 1))
    model = GPClassifier(method=method).fit(
        X, rng.random(600) < special.expit(3 * np.sin(3 * X[:, 0]))
    )
    overlap_and_far = [[0.0], [1000.0]]
    assert_allclose(model.predict_proba(overlap_and_far), 0.5, atol=0.15)
    variance = model.predict_latent(overlap_and_far)[1]
    assert variance[1] > 10 * variance[0]


def test_calibration_error_is_confidence_minus_accuracy():
    scores = label_scores(np.tile([0.1, 0.9], (100, 1)), np.array([0, 1]), np.arange(100) < 70)
    expected = {
        "log_loss": -0.7 * np.log(0.9) - 0.3 * np.log(0.1),
        "accuracy": 0.7,
        "calibration_error": 0.2,
    }
    assert scores == pytest.approx(expected)


@pytest.mark.parametrize(
    ("n_classes", "options", "message"),
    [
        (1, {}, "1 class,"),
        (201, {}, "201 classes.*2 to 200"),
        (3, {"likelihood": "bernoulli"}, "3 classes.*2 to 2"),
    ],
)
def test_invalid_class_count_raises(n_classes, options, message):
    with pytest.raises(ValueError, match=message):
        GPClassifier(**options).fit(np.ones((900, 1)), np.arange(900) % n_classes)
