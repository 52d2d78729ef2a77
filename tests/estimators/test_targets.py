"""Known observation errors (`y_std`), and multiple targets."""

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn.model_selection import KFold, cross_val_predict

from covary import GPRegressor, load
from covary.kernels import RBF
from covary.methods import SVGP, Exact, Sparse, Vecchia
from tests import textbook

X, y = textbook.make_problem(60)
y, Y_STD = 300 * y, np.linspace(5, 200, 60)
FIXED = {"kernel": RBF(1.0, variance=9e4), "mean": "zero", "optimize": False}


def compute_dense_posterior(train, new, noise_std):
    K, cross, prior = (
        textbook.compute_rbf(X[a], X[b], 1.0, 9e4)
        for a, b in ((train, train), (new, train), (new, new))
    )
    return textbook.compute_posterior(K, cross, prior, y[train], noise_std**2 + Y_STD[train] ** 2)


@pytest.mark.parametrize("noise_std", [0.0, 20.0])
@pytest.mark.parametrize(
    "method", [Exact(), Sparse(inducing_points=X), SVGP(inducing_points=X), Vecchia(60)], ids=repr
)
def test_known_errors_add_to_the_noise(method, noise_std):
    model = GPRegressor(method=method, noise_std=noise_std, **FIXED).fit(
        X[:30], y[:30], y_std=Y_STD[:30]
    )
    actual = model.partial_fit(X[30:50], y[30:50], Y_STD[30:50]).predict(
        X[50:], return_cov=True, latent=True
    )
    for a, b in zip(
        actual, compute_dense_posterior(slice(50), slice(50, None), noise_std), strict=True
    ):
        assert_allclose(a, b, atol=1e-6 * np.abs(b).max())


@pytest.mark.parametrize(
    "method", ["exact", Sparse(20), SVGP(20, max_steps=400), "vecchia"], ids=str
)
def test_learned_noise_excludes_known_errors(method):
    inputs, clean = textbook.make_problem(500, 1, noise=0.1)
    y_std = np.where(np.arange(500) % 2, 0.02, 2.0)
    model = GPRegressor(method=method).fit(
        inputs, np.random.default_rng(1).normal(clean, y_std), y_std
    )
    assert model.noise_std_ == pytest.approx(0.1, rel=0.2)


@pytest.mark.parametrize("routing", [False, True])
def test_cross_validation_splits_known_errors_with_their_rows(routing):
    with sklearn.config_context(enable_metadata_routing=routing):
        model = GPRegressor(noise_std=0, **FIXED)
        actual = cross_val_predict(model, X, y, cv=KFold(3), params={"y_std": Y_STD})
    assert_allclose(
        actual,
        np.concatenate([compute_dense_posterior(*fold, 0)[0] for fold in KFold(3).split(X)]),
        atol=1e-6,
    )


@pytest.mark.parametrize(
    ("options", "y_std", "message"),
    [
        ({}, Y_STD[:5], "y_std must be a scalar"),
        ({}, -Y_STD, "not negative"),
        ({"likelihood": "student_t"}, 1.0, "not StudentT"),
    ],
)
def test_invalid_y_std_raises(options, y_std, message):
    with pytest.raises(ValueError, match=message):
        GPRegressor(**options).fit(X, y, y_std)


def test_targets_have_independent_scales_and_kernels(tmp_path):
    Y, errors = (
        np.column_stack([y, 1e-6 * X[:, 1] ** 2]),
        np.column_stack([Y_STD / 9, 1e-10 * Y_STD]),
    )
    GPRegressor().fit(X, Y, errors).save(tmp_path / "m")
    model = load(tmp_path / "m")
    mean, std = model.predict(X[:7], return_std=True)
    for i in range(2):
        single_target = GPRegressor().fit(X, Y[:, i], errors[:, i]).predict(X[:7], return_std=True)
        assert_allclose([mean[:, i], std[:, i]], single_target, rtol=1e-6)
    assert model.predict(X[:7], return_cov=True)[1].shape == (7, 7, 2)
    assert model.sample(X[:7], 3).shape == (7, 2, 3)
    assert model.leave_one_out()[1].shape == (60, 2)
    assert "Target: y1" in model.summary()
