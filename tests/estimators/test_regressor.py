import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from covary import GPRegressor, load
from covary.estimators.importance import compute_importances
from covary.kernels import RBF, Matern
from covary.methods import Sparse
from tests import textbook

pytestmark = pytest.mark.usefixtures("brief_learning")

X, y = textbook.make_problem(100)


@parametrize_with_checks([GPRegressor()])
@pytest.mark.filterwarnings("default")
def test_passes_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


def test_pipelines_cross_validation_and_grid_search():
    assert cross_val_score(make_pipeline(StandardScaler(), GPRegressor()), X, y, cv=3).min() > 0.9
    grid = {"method__n_inducing": [2, 20], "kernel__nu": [0.5, 2.5]}
    search = GridSearchCV(GPRegressor(Matern(), method=Sparse()), grid, cv=2).fit(X, y)
    assert search.best_params_ == {"method__n_inducing": 20, "kernel__nu": 2.5}
    assert_allclose(pickle.loads(pickle.dumps(search)).predict(X), search.predict(X))


def test_intervals_cover_new_observations():
    X_new, y_new = textbook.make_problem(4000, seed=1)
    lower, upper = GPRegressor().fit(*textbook.make_problem(400)).predict_interval(X_new, level=0.9)
    assert np.mean((lower < y_new) & (y_new < upper)) == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize("mean", ["linear", lambda X: 3 * X[:, 1] + 5])
def test_mean_function_extrapolates(mean):
    model = GPRegressor(RBF(0.5, fixed="lengthscale"), mean=mean).fit(X, 3 * X[:, 1] + 5)
    assert model.predict([[0, 100.0, 0]]) == pytest.approx(305)


def test_importances_match_explained_variance():
    inputs = np.random.default_rng(0).normal(size=(300, 3)) * [1, 1000, 1]
    model = GPRegressor().fit(inputs, 2 * inputs[:, 0] + inputs[:, 1] / 1000)
    assert_allclose(model.feature_importances_, [0.8, 0.2, 0], atol=0.06)


def test_failed_fit_preserves_previous_model():
    model = GPRegressor().fit(X, y)
    before = model.predict(X)
    with pytest.raises(ValueError, match="mean must be"):
        model.set_params(mean="cubic").fit(X[:, :2], y)
    assert_allclose(model.predict(X), before)


def test_partial_fit_updates_importances(tmp_path):
    rng = np.random.default_rng(0)
    early, late = rng.normal(size=(30, 2)) * [1, 0.01], rng.normal(size=(300, 2)) * [0.01, 1]
    model = GPRegressor(RBF(2.0), noise_std=0.1, optimize=False).fit(early, early.sum(axis=1))
    model.save(tmp_path / "m")
    for estimator in (model, load(tmp_path / "m")):
        assert estimator.feature_importances_[0] > 0.9
        assert estimator.partial_fit(late, late.sum(axis=1)).feature_importances_[1] > 0.7


def test_wide_table_importances_use_bounded_prediction_count():
    inputs, row_counts = np.random.default_rng(0).normal(size=(256, 3000)), []

    def predict(X):
        row_counts.append(len(X))
        return 3 * X[:, [1234]] + X[:, [7]]

    actual = compute_importances(predict, inputs, [slice(i, i + 1) for i in range(3000)])
    assert (
        sum(row_counts) < 9000 and actual[1234] > actual[7] > 0 and actual[[7, 1234]].sum() > 0.999
    )


def test_fitted_kernel_keeps_fixed_values_and_is_read_only():
    kernel = RBF(variance=3.0, fixed="variance") * Matern()
    model = GPRegressor(kernel).fit(X, 1000 * y)
    assert model.kernel_.parts[0].variance == 3
    for mutate in (
        lambda: setattr(model.kernel_.parts[1], "lengthscale", 1.0),
        lambda: model.likelihood_.set_params(noise_std=1.0),
        lambda: model.kernel_.parts[0].lengthscale.fill(1.0),
    ):
        with pytest.raises((AttributeError, ValueError), match=r"fitted model|read-only"):
            mutate()
    refitted = clone(GPRegressor(model.kernel_.parts[1])).set_params(kernel__nu=0.5).fit(X, y)
    assert refitted.kernel_.nu == 0.5
