"""The compiled driver, against the same formulas on NumPy arrays and against dense algebra."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from covary import kernels
from covary.compute import elementwise, formulas
from covary.compute.batched_cholesky import factorize_groups, solve_groups
from covary.compute.pairs import Cross, Neighbourhoods, Triangle
from covary.compute.plan import driver
from covary.compute.plan.factors import Block, Factors
from covary.compute.plan.gram import PlanGram
from covary.compute.threads import use_threads
from covary.kernels.base import flatten_parameters
from tests.references import cases

DTYPES = pytest.mark.parametrize("dtype", [np.float64, np.float32])
DEFAULT_KERNEL = cases.build_gp(cases.KERNELS[-1]).kernel


def generate_rows(count, seed=0):
    return np.random.default_rng(seed).normal(size=(count, 3)).round(1)


@DTYPES
@pytest.mark.parametrize("profile", formulas.PROFILES, ids=lambda profile: profile.__name__)
def test_each_compiled_profile_equals_its_formula_on_arrays(profile, dtype):
    metric = np.append(0.0, np.geomspace(1e-4, 1e4, 500)).astype(dtype)
    table = [
        [
            formulas.METRICS.index(formulas.add_features),
            formulas.PROFILES.index(profile),
            0,
            1,
            0,
            1,
        ]
    ]
    factors = Factors(np.array(table), np.array([[1.0], [0.75]], dtype), np.ones(1, dtype))
    block = Block.from_features(np.zeros((1, 1, 1), dtype), metric.reshape(1, -1, 1))
    expected, backward = profile(metric.astype(float), 0.75)
    tolerance = 8 * np.finfo(dtype).eps
    assert_allclose(factors.evaluate(block)[0, 0], expected, rtol=tolerance, atol=tolerance)
    derivatives = factors.backpropagate_block(block, np.ones((1, 1, len(metric)))).columns[0, :, 0]
    expected_derivatives = backward(np.ones(len(metric)))[0]
    assert_allclose(
        derivatives,
        0.0 if expected_derivatives is None else expected_derivatives,
        rtol=tolerance,
        atol=tolerance,
    )


@DTYPES
def test_the_compiled_exponential_is_exact_to_rounding(dtype):
    x = np.linspace(0, 40, 100_001).astype(dtype)
    assert_allclose(
        elementwise.compute_decay(x), np.exp(-x.astype(float)), rtol=3 * np.finfo(dtype).eps
    )


def test_the_compiled_logarithm_is_exact_to_rounding():
    x = np.append(0.0, np.geomspace(0.5, 1e14, 20_000))[:, None]
    actual = kernels.Asinh(kernels.Linear(), reach=1.0).transform_inputs(x)
    assert_allclose(actual, np.arcsinh(x), rtol=3 * np.finfo(float).eps)


def test_the_compiled_arccos_matches_numpy():
    x = np.r_[np.linspace(-1, 1, 10_001), 1 - 1e-15, 0]
    assert_allclose(elementwise.compute_arccos(x), np.arccos(x), atol=1e-13, rtol=0)
    expected = (x * np.arccos(-x) + np.sqrt(1 - x * x)) / np.pi
    assert_allclose(
        elementwise.compute_relu_product(2 * x, np.full(len(x), 2.0)), expected, atol=1e-12
    )


@given(row_count=st.integers(1, 70), column_count=st.integers(1, 600), is_float32=st.booleans())
def test_a_value_does_not_depend_on_the_shape_of_its_block(row_count, column_count, is_float32):
    A, B, dtype = generate_rows(70), generate_rows(600, 1), np.float32 if is_float32 else np.float64
    full_block = DEFAULT_KERNEL.evaluate(Cross(A, B, dtype))[0]
    sub_block = DEFAULT_KERNEL.evaluate(Cross(A[:row_count], B[-column_count:], dtype))[0]
    assert_array_equal(sub_block, full_block[:row_count, -column_count:])


@DTYPES
@pytest.mark.parametrize("size", [1, 2, 17, 32, 33, 300])
def test_triangles_and_groups_equal_the_dense_block(size, dtype):
    X, G = generate_rows(size), np.random.default_rng(0).normal(size=(size, size))
    K, backward = DEFAULT_KERNEL.evaluate(Cross(X, X))
    gradient, tolerance = backward(np.tril(G)), 1e4 * np.finfo(dtype).eps
    gram = PlanGram(DEFAULT_KERNEL.bind_plan(3).plan, X, dtype)
    with use_threads(2):
        triangle, triangle_backward = DEFAULT_KERNEL.evaluate(Triangle(X, dtype))
        groups, groups_backward = DEFAULT_KERNEL.evaluate(Neighbourhoods(np.stack([X, X]), dtype))
        results = [
            (triangle, triangle_backward(G)),
            (groups[1].T, groups_backward(np.stack([np.tril(G).T] * 2)) / 2),
            (
                gram.evaluate(flatten_parameters(DEFAULT_KERNEL.get_terms())),
                gram.compute_parameter_gradient(G.astype(dtype)),
            ),
        ]
    for values, actual_gradient in results:
        assert_allclose(np.tril(values), np.tril(K), atol=tolerance / 100 * K.max())
        assert_allclose(actual_gradient, gradient, atol=tolerance * np.abs(gradient).max())


def test_float32_distinguishes_close_labels():
    labels = (1e9 + np.arange(200.0))[:, None]
    kernel = kernels.Additive(variance=1.0, levels=True)
    assert_array_equal(kernel.evaluate(Cross(labels, labels, np.float32))[0], np.eye(200))


def test_a_new_kernel_structure_compiles_nothing():
    X = generate_rows(5)
    kernels.check_gradients(kernels.RBF())
    signatures_before = driver.run_pairs.signatures, driver.run_maps.signatures
    kernels.check_gradients((kernels.Periodic() + kernels.RandomWalk()) * kernels.Laplace())
    kernels.Harmonics()(np.asfortranarray(X), np.broadcast_to(X[0], (4, 3)))
    assert (driver.run_pairs.signatures, driver.run_maps.signatures) == signatures_before


def test_a_product_of_many_sums_is_not_expanded():
    X, summed_kernel = generate_rows(9), kernels.RBF() + kernels.Constant(variance=0.5)
    kernel = kernels.Product([summed_kernel] * 30)
    assert_allclose(kernel(X), summed_kernel(X) ** 30)


def test_the_blas_path_gives_correct_values_and_gradients():
    X = np.random.default_rng(0).normal(size=(8, 300))
    kernel = kernels.Matern(15.0, variance=1.0) + kernels.Linear(variance=0.01)
    assert not kernel.uses_driver(300)
    distances = np.sqrt(5) * np.linalg.norm(X[:, None] - X, axis=2) / 15
    expected = (1 + distances + distances**2 / 3) * np.exp(-distances) + 0.01 * X @ X.T
    assert_allclose(kernel(X), expected, atol=1e-12)
    assert kernels.check_gradients(kernel, X[:4]) < 1e-6


def test_a_changed_kernel_does_not_use_its_cached_plan():
    X, kernel = generate_rows(4), kernels.Linear(variance=1.0)
    kernel.compute_diagonal(X)
    assert_allclose(
        kernel.set_params(variance=2.0, columns=[0]).compute_diagonal(X), 2 * X[:, 0] ** 2
    )


@DTYPES
@pytest.mark.parametrize("size", [2, 16, 33, 70, 130])
def test_group_solves_equal_dense_ones_and_drop_empty_slots(size, dtype):
    rng = np.random.default_rng(size)
    K = np.stack([kernels.Matern()(generate_rows(size, seed)) for seed in range(3)])
    noise, y = np.full((3, size), 0.1), rng.normal(size=(3, size - 1))
    noise[2, 0] = -1.0
    U, variance = factorize_groups(np.triu(K).astype(dtype), noise, 0.0)
    solution, tolerance = (
        solve_groups(U, solve_groups(U, y, True), False),
        1e4 * np.finfo(dtype).eps,
    )
    for group in range(3):
        used = np.flatnonzero(noise[group, :-1] >= 0)
        C, cross = K[group][np.ix_(used, used)] + 0.1 * np.eye(len(used)), K[group, used, -1]
        expected = np.zeros(size - 1)
        expected[used] = np.linalg.solve(C, y[group, used])
        assert_allclose(solution[group], expected, atol=tolerance)
        assert_allclose(variance[group], 1.1 - cross @ np.linalg.solve(C, cross), atol=tolerance)
