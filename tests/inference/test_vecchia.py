from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from covary import GPRegressor, load
from covary.compute.neighbours import merge_neighbours
from covary.core.dataset import Dataset
from covary.core.distinct import DistinctInputs
from covary.gp import GP
from covary.inference.vecchia.conditionals import ConditioningSets
from covary.inference.vecchia.metrics import build_metrics
from covary.inference.vecchia.ordering import build_ordered_sets
from covary.kernels import RBF, Matern, Periodic
from covary.likelihoods import Gaussian
from covary.methods import Exact, Vecchia
from tests import textbook
from tests.inference.test_gradients import assert_gradient, build_problem
from tests.kernels.test_kernels import every_kernel

FIXED_OPTIONS = {"noise_std": 0.3, "mean": "zero", "optimize": False}


def build_conditioning_sets(rows, model, k, dtype="float64"):
    unique_inputs = DistinctInputs.from_data(rows)
    members = build_ordered_sets(
        unique_inputs.X, build_metrics(model.kernel, unique_inputs.X), k, 10**6
    )[0]
    return ConditioningSets(unique_inputs, members, dtype)


@every_kernel
def test_likelihood_and_gradient_are_exact_with_full_conditioning_sets(kernel):
    space, rows = build_problem(kernel, 41)
    y = np.column_stack([rows.y, rows.X[:, 1]])
    repeats = Dataset(rows.X[:9], y[9:18], rows.known_variance[:9])
    rows = Dataset(rows.X, y, rows.known_variance).concatenate_rows(repeats)
    value, gradient = build_conditioning_sets(rows, space.build_model(), 40).log_likelihood(
        space.build_model()
    )
    exact_value, exact_gradient = Exact().objective(space.build_model(), rows)
    assert value == pytest.approx(exact_value, rel=1e-8)
    assert_allclose(gradient, exact_gradient, rtol=1e-6)


def test_gradient_with_small_conditioning_sets_matches_finite_differences_in_both_precisions():
    space, rows = build_problem(Matern(nu=0.5) + RBF(), 400)
    double, single = (
        build_conditioning_sets(rows, space.build_model(), 7, dtype)
        for dtype in ("float64", "float32")
    )
    assert_gradient(space, double.log_likelihood)
    assert_allclose(
        *(g.log_likelihood(space.build_model())[1] for g in (single, double)), rtol=1e-2, atol=1e-2
    )


def test_each_row_is_scored_once_and_conditioned_only_on_earlier_rows():
    X, _ = textbook.make_problem(1000)
    members, weights = build_ordered_sets(
        X, build_metrics(RBF(1.0) + RBF(np.array([1.0, 9, 9])), X), 10, 1000
    )
    assert sorted(members[:, -1]) == list(range(1000))
    assert (members[:, :-1] < members[:, -1:]).all()
    assert build_ordered_sets(X, build_metrics(RBF(1.0), X), 10, 200)[1].sum() == pytest.approx(
        weights.sum()
    )


@given(st.lists(st.lists(st.integers(-1, 9), min_size=4, max_size=4), min_size=2, max_size=3))
def test_merge_neighbours_interleaves_lists_without_duplicates(lists):
    interleaved = [
        point for entries in zip(*lists, strict=True) for point in entries if point not in (-1, 3)
    ]
    expected = [*dict.fromkeys(interleaved), *[-1] * 6][:6]
    merged = merge_neighbours([np.array([indices]) for indices in lists], 6, 10, np.array([3]))
    assert merged.tolist() == [expected]


@pytest.mark.parametrize("k", [12, 170])
def test_prediction_matches_exact_gp_on_nearest_rows_in_scaled_distance(k):
    (X, y), X_new, scales = (
        textbook.make_problem(500, 2),
        textbook.make_problem(20, 2, seed=1)[0],
        [0.3, 3.0],
    )
    model = GPRegressor(RBF(scales, variance=2.0), method=Vecchia(k), **FIXED_OPTIONS).fit(X, y)
    for x, mean, std in zip(
        X_new[:, None], *model.predict(X_new, return_std=True, latent=True), strict=True
    ):
        distances = np.linalg.norm((X - x) / scales, axis=1)
        # The search may swap its last neighbours for others that are up to 2% farther.
        kth_distance = np.sort(distances)[k - 1]
        required = np.flatnonzero(distances < kth_distance / 1.02)
        borderline = np.flatnonzero(
            (kth_distance / 1.02 <= distances) & (distances <= 1.02 * kth_distance)
        )

        def is_close_to_reference(neighbours, x=x, actual=(mean, std**2)):
            K, cross = (
                textbook.compute_rbf(A, X[neighbours], scales, 2.0) for A in (X[neighbours], x)
            )
            expected = textbook.compute_posterior(K, cross, 2.0, y[neighbours], 0.09)
            return np.allclose(actual, [part.item() for part in expected], atol=1e-8)

        nearest_first = borderline[np.argsort(distances[borderline])]
        assert any(
            is_close_to_reference([*required, *subset])
            for subset in combinations(nearest_first, k - len(required))
        )


def test_leave_one_out_with_replicates_is_exact_when_all_rows_are_neighbours():
    X, y = textbook.make_problem(60)
    X[40:] = np.tile(X[:10], (2, 1))
    vecchia, exact = (
        GPRegressor(Matern(1.0), method=m, **FIXED_OPTIONS).fit(X, y)
        for m in (Vecchia(60), "exact")
    )
    assert_allclose(vecchia.leave_one_out(), exact.leave_one_out(), atol=1e-8)


def test_periodic_kernel_finds_neighbours_in_other_cycles():
    t = np.linspace(0, 50, 1500)[:, None]
    model = GPRegressor(Periodic(1.0, period=1.0), method=Vecchia(10), **FIXED_OPTIONS)
    future = np.linspace(80, 81, 20)[:, None]
    predicted = model.fit(t, np.sin(2 * np.pi * t[:, 0])).predict(future)
    assert_allclose(predicted, np.sin(2 * np.pi * future[:, 0]), atol=0.03)


def test_large_covariance_is_positive_semidefinite_and_matches_predicted_variances():
    model = GPRegressor(Matern(0.5), method="vecchia", **FIXED_OPTIONS).fit(
        *textbook.make_problem(9000, 2)
    )
    X_new = 0.2 * textbook.make_problem(400, 2, seed=1)[0]
    covariance = model.predict(X_new, return_cov=True, latent=True)[1]
    assert_allclose(np.diag(covariance), model.predict(X_new, return_std=True, latent=True)[1] ** 2)
    assert np.linalg.eigvalsh(covariance).min() > -1e-10


def test_small_partial_fit_reuses_search_trees_and_matches_refit(tmp_path):
    X, y = textbook.make_problem(1050, 1)
    model, refitted = (
        GPRegressor(Matern(0.5), method=Vecchia(20), **FIXED_OPTIONS).fit(X[:n], y[:n])
        for n in (1000, 1050)
    )
    model.predict(X[:1])
    trees = model.gps_[0].posterior._index
    model.partial_fit(X[1000:], y[1000:]).save(tmp_path / "m")
    assert model.gps_[0].posterior._index is trees
    assert textbook.compute_rmse(model.predict(X), refitted.predict(X)) < 0.01 * 0.3
    assert_allclose(load(tmp_path / "m").predict(X), model.predict(X), atol=1e-12)


def test_default_model_fills_every_neighbour_slot_where_its_metrics_agree():
    inputs = np.random.default_rng(0).uniform(size=(2000, 2))
    gp = GP(Matern(0.3, variance=1.0) + Matern(0.1, variance=1.0, nu=0.5), Gaussian(0.1))
    posterior = Vecchia(40).condition(gp, Dataset(inputs, inputs[:, :1]), is_default=True)
    assert (posterior._find_neighbours(inputs[:50] + 1e-3, 40) >= 0).all()
