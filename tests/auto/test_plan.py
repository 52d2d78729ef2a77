from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from covary import GPRegressor
from covary.auto.config import FitConfig
from covary.auto.plan import DataShape, plan_fit
from covary.compute import memory
from covary.kernels import NNGP, RBF, Constant, Linear, Matern
from covary.likelihoods import Gaussian, Poisson
from covary.methods import SVGP, Exact, Sparse, StateSpace, Vecchia
from tests import textbook

DEFAULT = FitConfig(None, "auto", Gaussian(), "constant", True)


@pytest.mark.parametrize(
    ("shape", "changes", "learner", "method"),
    [
        ((4000, 3), {}, "stochastic", Exact),
        ((4001, 3), {}, "stochastic", Vecchia),
        ((4001, 3), {"likelihood": Poisson()}, "stochastic", Vecchia),
        ((6000, 3), {"kernel": RBF()}, "map", Exact),
        ((6001, 3), {"kernel": RBF()}, "map", Vecchia),
        ((10_000, 3), {"kernel": RBF(), "optimize": False}, "map", Exact),
        ((500, 1), {"kernel": Matern()}, "map", Exact),
        ((501, 1), {"kernel": Matern()}, "map", StateSpace),
        ((5000, 3), {"kernel": Linear() + Constant()}, "map", Sparse),
        ((10_000, 64), {"kernel": NNGP()}, "map", Exact),
        ((5000, 3), {"kernel": RBF(), "likelihood": Poisson()}, "map", Sparse),
        ((5001, 3), {"kernel": RBF(), "likelihood": Poisson()}, "svgp", SVGP),
        ((10**8, 3, True), {"kernel": RBF()}, "svgp", SVGP),
        ((10**6, 3), {"method": "exact"}, "map", Exact),
    ],
)
def test_plan_matches_the_documented_table(shape, changes, learner, method):
    config = replace(DEFAULT, **changes)
    plan = plan_fit(DataShape(*shape), config, config.kernel or Matern())
    assert (plan.learner, type(plan.method)) == (learner, method)


@given(st.integers(1, 10**6))
def test_one_more_row_adds_at_most_one_step_and_little_tuning_weight(row_count):
    before, after = (plan_fit(DataShape(row_count + i, 3), DEFAULT, Matern()) for i in (0, 1))
    assert 0 <= after.step_count - before.step_count <= 1
    assert 0 <= after.tuning_weight - before.tuning_weight < 0.031


def test_free_memory_does_not_change_the_model(monkeypatch):
    X, y = textbook.make_problem(600)
    expected = GPRegressor(RBF()).fit(X, y).predict(X)
    monkeypatch.setattr(memory, "get_available_bytes", lambda: 1000)
    assert_array_equal(GPRegressor(RBF()).fit(X, y).predict(X), expected)
    with pytest.raises(MemoryError, match="an exact GP on 2,000 rows"):
        GPRegressor(RBF()).fit(*textbook.make_problem(4000))
