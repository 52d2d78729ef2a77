import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from covary import GPRegressor
from covary.kernels import RBF, Linear, Matern, Periodic
from covary.methods import SVGP, Sparse
from tests import textbook
from tests.estimators import test_frames

CASES = {
    "exact": {},
    "sum": {"kernel": Periodic(period=9.0) * RBF() + Linear(), "optimize": False},
    "sparse": {"method": Sparse(15)},
    "svgp": {"method": SVGP(15, max_steps=50)},
    "vecchia": {"method": "vecchia", "kernel": Matern()},
    "statespace": {"method": "statespace", "kernel": Matern()},
    "counts": {"likelihood": "poisson"},
    "mean": {"mean": lambda X: np.cos(X[:, 0] / 500)},
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("latent", [False, True])
def test_gradients_match_finite_differences_of_predict(case, latent):
    X, y = textbook.make_problem(65, 1 if case == "statespace" else 2)
    scale = np.array([1.0 if case == "sum" else 1000.0, 0.01])[: X.shape[1]]
    X, y = X * scale, np.round(np.exp(y)) if case == "counts" else 50 * y
    model = GPRegressor(**CASES[case]).fit(X[:60], y[:60])
    gradient = np.array(model.predict_gradient(X[60:], return_std=True, latent=latent))
    for i, step in enumerate(1e-4 * np.diag(scale)):
        above, below = (
            np.array(model.predict(X[60:] + s, True, latent=latent)) for s in (step, -step)
        )
        assert_allclose(gradient[..., i] * scale[i], (above - below) / 2e-4, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kernel", [RBF(), Matern(nu=0.5)], ids=repr)
def test_gradients_are_finite_at_noise_free_training_points(kernel):
    X = textbook.make_problem(20)[0]
    model = GPRegressor(kernel, noise_std=0).fit(X, textbook.evaluate_signal(X))
    assert np.isfinite(model.predict_gradient(X, return_std=True)).all()


def test_date_gradients_are_per_day_and_category_gradients_are_nan():
    model, new = (
        GPRegressor(method="exact").fit(test_frames.X, test_frames.y),
        test_frames.X_NEW[:5],
    )
    gradient, minute = model.predict_gradient(new), pd.Timedelta(minutes=1)
    difference = model.predict(new.assign(day=new.day + minute)) - model.predict(
        new.assign(day=new.day - minute)
    )
    assert_allclose(gradient[:, 3], difference * 720, rtol=1e-3, atol=1e-5)
    assert np.isnan(gradient[:, 1:3]).all()
