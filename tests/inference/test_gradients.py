"""Every objective's hand-written gradient, against finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from covary.compute.threads import use_threads
from covary.core.dataset import Dataset
from covary.core.parameters import ParameterSpace, Scales
from covary.gp import GP
from covary.inference.elbo import compute_elbo_terms
from covary.inference.inducing import CollapsedBound
from covary.inference.sums import Whitening, compute_sufficient_statistics
from covary.inference.variational import InducingPoints, NaturalParameters
from covary.kernels import RBF, Matern
from covary.kernels.check import compute_finite_differences
from covary.likelihoods import Gaussian
from covary.means import Basis
from covary.methods import Exact
from tests import textbook
from tests.kernels.test_kernels import every_kernel


def build_problem(kernel, n, lengthscale_multiplier=0.3, basis=None):
    X, y = textbook.make_problem(n)
    scales = Scales.from_data(X, 1.0)
    space = ParameterSpace(
        GP(kernel.bind_columns(3), Gaussian(), basis=basis),
        Scales(scales.std, scales.rms, 1.0, lengthscale_multiplier),
    )
    return space, Dataset(X, y[:, None], np.linspace(0, 0.1, n) if n % 2 else None)


def assert_gradient(space, objective):
    analytic = space.apply_chain_rule(space.start, objective(space.build_model())[1])
    numeric = compute_finite_differences(
        lambda theta: objective(space.build_model(theta))[0], space.start
    )
    assert_allclose(analytic, numeric, atol=1e-5 * np.abs(numeric).max())


@every_kernel
def test_exact_gradient_matches_finite_differences(kernel):
    space, rows = build_problem(kernel, 41)
    assert_gradient(space, lambda gp: Exact().objective(gp, rows))


def test_exact_gradient_is_correct_across_tiles_and_threads():
    space, rows = build_problem(Matern(), 600)
    with use_threads(2):
        assert_gradient(space, lambda gp: Exact().objective(gp, rows))


@every_kernel
@pytest.mark.parametrize("n", [2, 15, 200])
def test_collapsed_bound_gradient_matches_finite_differences(kernel, n):
    space, rows = build_problem(kernel, n)
    Z = textbook.make_problem(3, seed=1)[0][: 1 if "Constant" in repr(kernel) else 3]
    assert_gradient(space, lambda gp: CollapsedBound(Z, rows, 0.01)(gp))
    numeric = compute_finite_differences(
        lambda moved: CollapsedBound(moved, rows, 0.01)(space.build_model())[0], Z
    )
    assert_allclose(
        CollapsedBound(Z, rows, 0.01).evaluate(space.build_model(), Z)[2],
        numeric,
        rtol=1e-4,
        atol=1e-4,
    )


@pytest.mark.parametrize("n", [6, 40, 301])
@pytest.mark.parametrize(
    "basis", [None, Basis(30.0, np.zeros(3), np.eye(3))], ids=["zero", "linear"]
)
def test_minibatch_gradient_holds_the_inducing_values_fixed(n, basis):
    space, rows = build_problem(RBF(), n, basis=basis)
    Z, other_rows = textbook.make_problem(12, seed=1)[0], build_problem(RBF(), 90)[1]
    inducing = InducingPoints(space.build_model(), Z, trainable=True)
    fixed_q = compute_sufficient_statistics(inducing, Gaussian(0.5), other_rows).q
    assert Whitening(inducing, n).is_deferred == (n == 301)

    def evaluate_bound(gp, points):
        moved = InducingPoints(gp, points, trainable=True)
        q = fixed_q.replace_mean(inducing.project_mean(fixed_q.mean, moved))
        terms = compute_elbo_terms(
            moved, gp.likelihood, NaturalParameters(q.precision, q.shift), rows, batch_fraction=0.25
        )
        return terms.value - 0.25 * q.kl, terms.grad_parameters, terms.grad_points

    assert_gradient(space, lambda gp: evaluate_bound(gp, Z))
    numeric = compute_finite_differences(
        lambda points: evaluate_bound(space.build_model(), points)[0], Z
    )
    assert_allclose(
        evaluate_bound(space.build_model(), Z)[2], numeric, atol=1e-5 * np.abs(numeric).max()
    )
