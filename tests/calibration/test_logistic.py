import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression

from covary.calibration.logistic import Logistic
from covary.core.dataset import Dataset


@pytest.mark.parametrize("weighted", [False, True])
def test_logistic_matches_scikit_learn_and_leave_one_out_matches_refits(weighted):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(80, 5)) * [1, 1e6, 1, 1e-3, 1]
    y = X[:, 0] + rng.logistic(size=80) > 0.5
    weights = rng.integers(1, 4, 80) + 0.0 if weighted else np.ones(80)
    rows = Dataset(X, y[:, None] + 0.0, weight=weights)
    model, leave_one_out = Logistic.fit(rows, np.arange(4), np.ones(80))
    scaled = model.scaling.transform_inputs(X[:, :4])

    def predict_reference(weights):
        return LogisticRegression(alpha=0.25).fit(scaled, y, weights).predict_proba(scaled)

    expected = predict_reference(weights)
    assert_allclose(np.exp(model.compute_log_probabilities(X)), expected, atol=0.015)
    refits = np.array(
        [predict_reference(weights - indicator)[i] for i, indicator in enumerate(np.eye(80)[:20])]
    )
    assert_allclose(np.exp(leave_one_out[:20]), refits, atol=0.015)
    assert np.abs(refits - expected[:20]).max() > 0.03
