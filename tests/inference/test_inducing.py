import numpy as np
import pytest
from numpy.testing import assert_allclose

from covary import GPRegressor
from covary.core.dataset import Dataset
from covary.core.parameters import ParameterSpace, Scales
from covary.gp import GP
from covary.inference.variational import InducingPoints, NaturalParameters
from covary.kernels import RBF
from covary.likelihoods import Gaussian
from covary.methods import SVGP, Sparse
from covary.training import svi
from tests import textbook

KERNEL = RBF(0.9, variance=1.5)


def solve_dense(X, y, Z):
    K_nm, K_mm = textbook.compute_rbf(X, Z, 0.9, 1.5), textbook.compute_rbf(Z, Z, 0.9, 1.5)
    bound, m, S = textbook.compute_collapsed_bound(1.5, K_nm, K_mm, y, 0.09)
    return bound, m, S, np.linalg.solve(K_mm, K_nm.T).T, K_nm


@pytest.mark.parametrize("n", [50, 900])
def test_sparse_matches_the_dense_bound_and_predictions(n):
    (X, y), Z = textbook.make_problem(n), textbook.make_problem(15, seed=1)[0]
    bound, m, S, A, K_nm = solve_dense(X, y, Z)
    method = Sparse(inducing_points=Z)
    model = GPRegressor(KERNEL, method=method, noise_std=0.3, mean="zero", optimize=False).fit(X, y)
    mean, std = model.predict(X, return_std=True, latent=True)
    assert model.log_marginal_likelihood_ == pytest.approx(bound, rel=1e-8)
    assert_allclose(mean, A @ m, atol=1e-8)
    assert_allclose(std**2, 1.5 + np.diag(A @ (S @ A.T - K_nm.T)), atol=1e-8)


def test_full_batch_unit_natural_step_gives_the_optimal_q():
    (X, y), Z = textbook.make_problem(80), textbook.make_problem(15, seed=1)[0]
    space = ParameterSpace(GP(KERNEL, Gaussian(0.3)), Scales.from_data(X, 1.0))
    points, adam, rows = (
        InducingPoints(space.build_model(), Z),
        svi.Adam(0.9),
        Dataset(X, y[:, None]),
    )
    stepper = svi.Stepper(space, len(X), False, np.ones(3))
    state = svi.State(
        space.start, points, space.build_model(), NaturalParameters.from_prior(15, 1), adam, adam
    )
    state = stepper.take_step(state, rows, 1.0, 0.0)[1]
    bound, m, S, _, _ = solve_dense(X, y, Z)
    L = np.linalg.inv(points.whitener)
    assert_allclose(L @ state.q.mean[0], m, atol=1e-8)
    assert_allclose(L @ (state.q.covariance_change[0] + np.eye(15)) @ L.T, S, atol=1e-8)
    assert stepper.evaluate(state, rows, gradient=False)[0] == pytest.approx(bound, rel=1e-8)


@pytest.mark.parametrize("method_class", [Sparse, SVGP])
@pytest.mark.slow
def test_learned_inducing_points_raise_the_bound_and_given_points_are_fixed(method_class):
    X, y = textbook.make_problem(600, 2)
    Z = X[:10] * 0.4
    fixed = GPRegressor(RBF(), method=method_class(inducing_points=Z)).fit(X, y)
    learned = GPRegressor(RBF(), method=method_class(inducing_points=Z, learn_inducing=True)).fit(
        X, y
    )
    assert np.array_equal(fixed.inducing_points_, Z)
    assert learned.log_marginal_likelihood_ > fixed.log_marginal_likelihood_ + 1


def test_svgp_converges_without_a_closing_pass_and_records_history():
    X, y = textbook.make_problem(5000, 2)
    method = SVGP(20, batch_size=100, max_steps=400, tol=0, closing_pass=False)
    model = GPRegressor(RBF(), method=method).fit(X, y)
    assert len(model.history_) == 400
    assert model.history_[-50:].mean() > model.history_[:50].mean()
    assert textbook.compute_rmse(model.predict(X), textbook.evaluate_signal(X)) < 0.025


def test_training_stops_early_when_the_bound_converges():
    model = GPRegressor(method=SVGP(15, batch_size=200, max_steps=50_000)).fit(
        *textbook.make_problem(2000, 1)
    )
    assert len(model.history_) < 2000


@pytest.mark.parametrize(("noise", "jitter"), [(0.5, 1e-6), (0.02, 1e-10), (0.002, 1e-10)])
@pytest.mark.slow
def test_auto_precision_uses_float32_only_where_it_matches_float64(noise, jitter):
    X, y = textbook.make_problem(6000, 2, noise)
    auto, double = (
        GPRegressor(RBF(), method=SVGP(40, batch_size=256, max_steps=500, precision=precision)).fit(
            X, y
        )
        for precision in ("auto", "float64")
    )
    assert auto.gps_[0].posterior.jitter == jitter
    assert textbook.compute_rmse(auto.predict(X), double.predict(X)) < 0.1 * noise
