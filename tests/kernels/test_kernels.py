import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.gaussian_process import kernels as sk

from covary import GPRegressor, kernels
from covary.kernels import (
    NNGP,
    RBF,
    Additive,
    Asinh,
    Categorical,
    Constant,
    DampedTrend,
    Harmonics,
    Laplace,
    Linear,
    Matern,
    Oscillator,
    Periodic,
    RandomWalk,
    RationalQuadratic,
    Warped,
)
from tests import textbook

EVERY_KERNEL = [
    RBF(),
    RBF(0.7, variance=2.0),
    Matern(nu=0.5),
    Matern(nu=1.5),
    Matern(nu=2.5),
    RationalQuadratic(alpha=0.6),
    Periodic(),
    Periodic(0.8, period=1.7),
    Linear(),
    Linear(variance=0.4),
    Constant(),
    NNGP(3),
    NNGP(2, activation="erf", weight_variance=1.3, centre=0.2, scale=2.0),
    Harmonics(),
    Harmonics(period=1.7, count=3, falloff=1.2),
    RandomWalk(),
    RandomWalk(origin=-0.3, variance=2.0),
    DampedTrend(),
    DampedTrend(0.6, origin=-0.3, variance=2.0),
    Oscillator(),
    Oscillator(1.5, period=0.9),
    Laplace(),
    Laplace(0.7, variance=2.0),
    Additive(),
    Additive(variance=0.6, centre=0.3),
    Additive(levels=True) + RBF(),
    Asinh(Matern() + Linear()),
    Asinh(RBF(), reach=0.8, centre=0.1, scale=0.5),
    Warped(
        Laplace() + Additive(),
        columns=[0],
        knots=np.array([[-9.0, -0.5, 0.1, 0.8, 9.0]]),
        heights=np.array([[-2.0, -0.3, 0.4, 0.6, 2.0]]),
    ),
    kernels.Coregion(2, columns=0, levels=[-0.5, 0.1, 0.7]) * RBF(),
    kernels.Coregion(columns=0, levels=[0, 1], loadings=[1.0, -0.6], own=0.3),
    kernels.Nugget() + RBF(),
    Categorical(),
    Categorical(0.7, columns=0) * RBF(),
    RBF(columns=[0]) + Linear(columns=[-1]),
    (Matern(nu=1.5) + Constant()) * Periodic(columns=0) * Linear(),
]
SPATIAL_KERNELS = [
    kernels.Place(Matern(nu=0.5) + RBF(), columns=[0, 1], anisotropy=[0.3, -0.2]),
    kernels.Place(Matern(200.0), columns=[1, 0], sphere=True, anisotropy=[0.3, 0.1]),
    kernels.Place(RBF(150.0), columns=[0, 1], sphere=True, centre=[1.0, 2.0]),
]
EVERY_KERNEL += SPATIAL_KERNELS
every_kernel = pytest.mark.parametrize("kernel", EVERY_KERNEL, ids=repr)


class Cauchy(kernels.Stationary):
    def profile(self, r2):
        value = 1 / (1 + r2)
        return value, lambda: -(value**2)


def test_parametrization_covers_every_public_kernel():
    covered = {type(part).__name__ for k in EVERY_KERNEL for part in (k, *k.get_terms())}
    assert set(kernels.__all__) - covered == {
        "Kernel",
        "StateSpaceForm",
        "Stationary",
        "Term",
        "check_gradients",
    }


@pytest.mark.parametrize(
    ("kernel", "reference", "column_count"),
    [
        (RBF([0.5, 2.0], variance=3.0), 3.0 * sk.RBF([0.5, 2.0]), 2),
        *((Matern([0.5, 2.0], nu=nu), sk.Matern([0.5, 2.0], nu=nu), 2) for nu in (0.5, 1.5, 2.5)),
        (RationalQuadratic(0.8, alpha=0.6), sk.RationalQuadratic(0.8, 0.6), 3),
        (Periodic(0.8, period=1.7), sk.ExpSineSquared(0.8, 1.7), 1),
        (Linear() + Constant(variance=4.0), sk.DotProduct(2.0), 3),
        (RBF(2.0) * Matern(1.0, nu=1.5), sk.RBF(2.0) * sk.Matern(1.0), 3),
    ],
)
def test_values_match_scikit_learn(kernel, reference, column_count):
    X, _ = textbook.make_problem(30, column_count)
    assert_allclose(kernel(X, X[:20]), reference(X, X[:20]), atol=1e-12)


def test_categorical_counts_the_columns_that_differ():
    X = np.random.default_rng(0).integers(3, size=(20, 2)) / 7 + 1e6
    expected = 3 * np.exp(-(X[:, None] != X).astype(float) @ [4, 0.25])
    assert_allclose(Categorical([0.5, 2.0], variance=3.0)(X), expected)


def test_columnwise_kernels_match_their_formulas():
    X = np.random.default_rng(0).integers(4, size=(20, 5)) / 3 - 0.4
    distances, centre_distances, per_column = (
        np.abs(X[:, None] - X),
        np.abs(X - 0.1),
        np.arange(1.0, 6.0),
    )
    assert_allclose(Laplace(per_column)(X), np.exp(-distances @ (1 / per_column)))
    expected = (centre_distances[:, None] + centre_distances - distances) @ per_column / 2
    assert_allclose(Additive(variance=per_column, centre=0.1)(X), expected, atol=1e-12)
    assert_allclose(
        Additive(variance=per_column, levels=True)(X), (distances == 0) @ per_column, atol=1e-12
    )


def test_input_map_equals_inner_kernel_on_transformed_inputs():
    X = textbook.make_problem(20, 2)[0]
    knots, heights = np.array([[-1.0, 0.0, 1.5]]), np.array([[-1.0, 0.0, 2.0]])
    warped = np.column_stack([X[:, 0], np.interp(X[:, 1], knots[0], [-3, 0, 1])])
    kernel = Warped(Linear(), columns=1, knots=knots, heights=heights, stretch=[3, 0.5])
    assert_allclose(kernel(X), warped @ warped.T, atol=1e-12)
    asinh_kernel = Asinh(RBF(), reach=2.0, centre=0.3, scale=0.5)
    assert_allclose(asinh_kernel(X), RBF()(2 * np.arcsinh(X - 0.3)), atol=1e-12)


def test_axes_measure_distance_along_combinations_of_columns():
    X, axes = textbook.make_problem(20)[0], np.array([[1.0, -1, 0], [0.5, 0.5, 2]])
    kernel = RBF([0.7, 2.0], axes=axes)
    assert_allclose(
        kernel(X), textbook.compute_rbf(X @ axes.T, X @ axes.T, [0.7, 2.0], 1.0), atol=1e-12
    )
    assert kernels.check_gradients(kernel, X) < 1e-7


@every_kernel
def test_gradients_match_finite_differences(kernel):
    assert kernels.check_gradients(kernel) < 1e-7


@every_kernel
@given(d=st.integers(1, 8), scale=st.sampled_from([0.01, 1.0, 30.0]), seed=st.integers(0, 99))
def test_matrix_is_positive_semi_definite_and_matches_diagonal(kernel, d, scale, seed):
    d = max(d, 2) if kernel in SPATIAL_KERNELS else d
    X = scale * np.random.default_rng(seed).normal(size=(25, d))
    K = kernel(X)
    assert np.linalg.eigvalsh(K).min() >= -1e-10 * K.max()
    assert_allclose(
        kernel.bind_columns(d).fill_unit_defaults().compute_diagonal(X), np.diag(K), rtol=1e-12
    )


def test_small_distances_keep_precision_at_large_offsets():
    times = 1.7e9 + np.array([0.0, 0.5, 1.0, 3e6, *np.linspace(1e7, 3e7, 40)])
    expected = np.exp(-np.abs(times[:, None] - times))
    assert_allclose(Matern(1.0, nu=0.5)(times), expected, atol=1e-12)


@pytest.mark.parametrize("method", ["exact", "sparse", "svgp", "vecchia"])
def test_custom_kernel_fits_with_each_method(method):
    X, y = textbook.make_problem(80, 2)
    assert kernels.check_gradients(Cauchy()) < 1e-7
    assert (
        textbook.compute_rmse(
            GPRegressor(Cauchy(), method=method).fit(X, y).predict(X), textbook.evaluate_signal(X)
        )
        < 0.1
    )


def test_check_gradients_rejects_incorrect_derivative():
    class Wrong(kernels.Stationary):
        def profile(self, r2):
            return 1 / (1 + r2), lambda: -1 / (1 + r2)

    with pytest.raises(AssertionError, match="Wrong: the gradient in the parameters"):
        kernels.check_gradients(Wrong())


def test_fit_respects_fixed_values_bounds_and_column_names_in_original_units():
    X, y = textbook.make_problem(60, 2)
    table = pd.DataFrame(X * 1000, columns=["a", "b"])
    rbf = RBF(700.0, columns="a", fixed="lengthscale", bounds={"variance": (10.0, 900.0)})
    fitted_kernel = (
        GPRegressor(rbf + Linear(variance=3e-3, columns="b", fixed=True))
        .fit(table, 100 * y)
        .kernel_
    )
    assert (fitted_kernel.parts[0].lengthscale, fitted_kernel.parts[1].variance) == (700.0, 3e-3)
    assert fitted_kernel.parts[0].variance == pytest.approx(900.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: RBF(-1.0), "lengthscale must be positive"),
        (lambda: RBF(fixed="scale"), "no parameter 'scale'"),
        (lambda: RBF(bounds={"variance": (2, 1)}), "bounds of variance"),
        (lambda: Matern(nu=2), "nu must be one of"),
        (lambda: RBF([1.0, 2.0])(np.ones((4, 3))), "2 values for 3 columns"),
        (lambda: RBF(variance=[1.0, 2.0])(np.ones((4, 2))), "variance must be one number"),
        (lambda: RBF(columns=[5])(np.ones((4, 3))), "no column 5"),
        (lambda: RBF()(np.ones((4, 3)), np.ones((4, 2))), "A has 3 columns"),
    ],
)
def test_invalid_argument_raises_descriptive_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()
