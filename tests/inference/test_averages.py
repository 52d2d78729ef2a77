"""Full-scale Vecchia, mixtures and leave-one-out objectives, against dense formulas."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

from covary import GPRegressor
from covary.compute.plan.gram import PlanGram
from covary.core.dataset import Dataset
from covary.gp import GP
from covary.inference.blended import BlendedObjective
from covary.inference.mixture import Mixture
from covary.kernels import RBF, Matern
from covary.kernels.check import compute_finite_differences
from covary.likelihoods import Gaussian
from covary.methods import Exact, Sparse, Vecchia
from tests import textbook

X, y = textbook.make_problem(60, 2)
X_NEW, DATA = textbook.make_problem(12, 2, seed=1)[0], Dataset(X, y[:, None])
MODEL = GP(Matern(np.array([0.8, 1.3]), variance=1.5, nu=1.5), Gaussian(0.3))


def test_full_scale_is_exact_with_an_inducing_point_at_every_row():
    full_scale, exact = (m.condition(MODEL, DATA) for m in (Vecchia(5, inducing_points=X), Exact()))
    for actual, expected in (
        (full_scale.predict_moments(X_NEW), exact.predict_moments(X_NEW)),
        (full_scale.leave_one_out(slice(None))[1], exact.leave_one_out(slice(None))[1]),
    ):
        assert_allclose(actual[:2], expected[:2], atol=1e-5)
    assert_allclose(
        full_scale.predict_covariance(X_NEW), exact.predict_covariance(X_NEW), atol=1e-5
    )


@pytest.mark.parametrize("row_count", [1, 12])
def test_full_scale_matches_its_dense_formula(row_count):
    Z, points = X[:8] + 0.1, np.vstack([X, X_NEW[:row_count]])
    A = np.linalg.solve(np.linalg.cholesky(MODEL.kernel(Z)), MODEL.kernel(Z, points)).T
    R = MODEL.kernel(points) - A @ A.T
    weighted = A[:60].T / (R.diagonal()[:60] + 0.09)
    S = np.linalg.inv(np.eye(8) + weighted @ A[:60])
    B = np.linalg.solve(R[:60, :60] + 0.09 * np.eye(60), R[:60, 60:]).T
    residual_features = A[60:] - B @ A[:60]
    covariance = R[60:, 60:] - B @ R[:60, 60:] + residual_features @ S @ residual_features.T
    posterior = Vecchia(60, inducing_points=Z).condition(MODEL, DATA)
    mean, variance, _ = posterior.predict_moments(X_NEW[:row_count])
    assert_allclose(mean[:, 0], B @ y + residual_features @ S @ weighted @ y, atol=1e-5)
    assert_allclose(variance[:, 0], covariance.diagonal(), atol=1e-5)
    assert_allclose(posterior.predict_covariance(X_NEW[:row_count]), covariance, atol=1e-5)


@pytest.mark.parametrize(
    "method", [Vecchia(70, inducing_points=X[:8]), Sparse(inducing_points=X[:8])]
)
def test_leave_one_out_equals_refitting_without_the_row(method):
    data = DATA.concatenate_rows(replace(DATA[:3], y=DATA.y[:3] + 0.2))
    posterior = method.condition(MODEL, data)
    posterior = posterior.copy_with_data(data) if isinstance(method, Sparse) else posterior
    actual = posterior.leave_one_out(slice(None))[1]
    for row in (1, 20):
        refitted = method.condition(MODEL, data[np.delete(np.arange(63), row)])
        mean, variance, _ = refitted.predict_moments(X[row : row + 1])
        assert_allclose([actual.mean[row], actual.variance[row]], [mean[0], variance[0]], atol=1e-5)


def test_poisson_leave_one_out_approximates_refitting_without_the_row():
    counts, kernel = np.random.default_rng(0).poisson(np.exp(1 + y)), RBF(1.0, variance=1.0)
    settings = {"likelihood": "poisson", "optimize": False, "mean": "zero"}
    mean = GPRegressor(kernel, **settings).fit(X, counts).leave_one_out()[0]
    refitted = GPRegressor(kernel, **settings).fit(X[1:], counts[1:])
    assert mean[0] == pytest.approx(refitted.predict(X[:1])[0], rel=0.05)


def test_mixture_moments_and_gradients_match_the_combined_members():
    kernels = RBF(0.5, variance=1.0), RBF(2.0, variance=3.0)
    members = [Exact().condition(MODEL.replace(kernel=kernel), DATA) for kernel in kernels]
    mixture, means = Mixture(members), np.stack([member.mean(X_NEW)[:, 0] for member in members])
    second_moment = np.mean(
        [m.predict_covariance(X_NEW) + np.outer(f, f) for m, f in zip(members, means, strict=True)],
        axis=0,
    )
    covariance = second_moment - np.outer(means.mean(axis=0), means.mean(axis=0))
    assert_allclose(mixture.predict_covariance(X_NEW), covariance, atol=1e-10)
    assert_allclose(
        mixture.predict_moments(X_NEW).variance[:, 0], covariance.diagonal(), atol=1e-10
    )
    for i, gradients in enumerate(mixture.predict_gradients(X_NEW, np.ones(2))):
        expected = compute_finite_differences(
            lambda inputs, i=i: mixture.predict_moments(inputs)[i].sum(), X_NEW
        )
        assert_allclose(gradients, expected, atol=1e-6)


@pytest.mark.parametrize("copies", [np.ones(20), 1.0 + np.arange(20) % 3])
def test_blended_gradient_matches_finite_differences_of_the_dense_objective(copies):
    rows = np.repeat(np.arange(20), copies.astype(int))

    def build_model(values):
        return GP(
            MODEL.kernel.replace(lengthscale=values[:2], variance=values[2]), Gaussian(values[3])
        )

    def solve_dense(values):
        K = build_model(values).kernel(X[rows]) + 1.0 + values[3] ** 2 * np.eye(len(rows))
        P = np.linalg.inv(K)
        evidence = -0.5 * (y[rows] @ P @ y[rows] + np.linalg.slogdet(K)[1])
        return evidence, P @ y[rows] / P.diagonal(), 1 / P.diagonal()

    def compute_blended_objective(values):
        evidence, errors, _ = solve_dense(values)
        return 0.3 * evidence - 0.7 * len(rows) / 2 * np.log(
            np.sum(errors**2 / solve_dense(parameters)[2])
        )

    parameters, data = np.array([0.8, 1.3, 1.5, 0.3]), replace(DATA[:20], weight=copies)
    objective = BlendedObjective(
        partial(PlanGram, MODEL.kernel.bind_plan(2).plan, data.X), data, 0.7, 1.0
    )
    result = objective.evaluate(parameters[:3], Gaussian(parameters[3]), data, data.y)
    assert_allclose(
        result.log_evidence, solve_dense(parameters)[0] - len(rows) / 2 * np.log(2 * np.pi)
    )
    assert_allclose(
        np.append(result.grad_kernel, result.grad_noise),
        compute_finite_differences(compute_blended_objective, parameters),
        rtol=1e-5,
    )
