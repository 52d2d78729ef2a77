from typing import ClassVar

import numpy as np
import pytest
from numpy.testing import assert_allclose

from covary.core.parameters import ParameterSpace, Parametrised, Scales
from covary.training.context import FitContext
from covary.training.optimize import Candidate, optimize_parameters


class Vector(Parametrised):
    learnable = ("x",)
    domains: ClassVar = {"x": (-np.inf, np.inf)}
    x: np.ndarray


def maximize_quadratic(size, max_steps, bounds=None):
    """The condition number is 1,000, so steepest ascent would need thousands of steps."""
    curvature, centre = np.geomspace(1, 1000, size), np.sin(np.arange(size))

    def compute_objective(vector):
        return -0.5 * curvature @ (vector.x - centre) ** 2, curvature * (centre - vector.x)

    space = ParameterSpace(
        Vector(np.zeros(size), bounds=bounds), Scales.from_data(np.ones((1, 1)), 1.0)
    )
    context = FitContext(np.random.default_rng(0))
    best = optimize_parameters(Candidate(space), compute_objective, context, 1e-6, max_steps)
    return best, centre


@pytest.mark.parametrize("size", [10, 3000])
@pytest.mark.parametrize("bound", [9.0, 0.5])
def test_optimizer_converges_on_an_ill_conditioned_bounded_quadratic(size, bound):
    best, centre = maximize_quadratic(size, 400, {"x": (-bound, bound)})
    assert best.converged
    assert_allclose(best.theta, np.clip(centre, -bound, bound), atol=0.02)


def test_converged_is_false_when_max_steps_is_reached():
    assert maximize_quadratic(3000, 5)[0].converged is False
