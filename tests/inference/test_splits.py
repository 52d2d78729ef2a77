"""The gradients of held-out errors, against finite differences of dense conditionals."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from covary.inference.splits import ForwardSplits, GroupSplits, Solution

ROW_COUNT = 20


def predict_held_out(C, y, known, held_out):
    gain = np.linalg.solve(C[np.ix_(known, known)], C[np.ix_(known, held_out)]).T
    covariance = C[np.ix_(held_out, held_out)] - gain @ C[np.ix_(known, held_out)]
    return y[held_out] - gain @ y[known], covariance.diagonal()[:, None]


def assert_gradient_matches(splits, compute_total, target_count):
    rng = np.random.default_rng(target_count)
    A, direction = rng.normal(size=(2, ROW_COUNT, ROW_COUNT))
    C, y = A @ A.T + np.eye(ROW_COUNT), rng.normal(size=(ROW_COUNT, target_count))
    W, step = np.linalg.inv(np.linalg.cholesky(C)), 1e-6 * (direction + direction.T)
    H = splits.compute_gradient(Solution(np.tril(W), W.T @ W, W @ y, W.T @ W @ y))
    above, below = (-y.size / 2 * np.log(compute_total(C + d, C, y)) for d in (step, -step))
    assert_allclose(np.vdot(H, step), (above - below) / 2, rtol=1e-5)


@pytest.mark.parametrize("target_count", [1, 3])
def test_group_gradient_is_that_of_holding_out_each_group(target_count):
    codes, weights = np.arange(ROW_COUNT) ** 2 % 7, np.linspace(0.5, 2, ROW_COUNT)

    def compute_total(C, _, y):
        masks = codes == np.unique(codes)[:, None]
        return sum(weights[m] @ (predict_held_out(C, y, ~m, m)[0] ** 2).sum(axis=1) for m in masks)

    assert_gradient_matches(GroupSplits(codes, weights), compute_total, target_count)


@pytest.mark.parametrize("target_count", [1, 3])
def test_forward_gradient_is_that_of_predicting_from_earlier_times(target_count):
    times = np.arange(ROW_COUNT) // 2

    def compute_total(C, fixed, y):
        total = 0.0
        for first, last in ((5, 8), (6, 9), (8, 9)):
            masks = times < first, (times >= first) & (times <= last)
            residuals, variances = (
                predict_held_out(C, y, *masks)[0],
                predict_held_out(fixed, y, *masks)[1],
            )
            total += np.sum(residuals**2 / variances)
        return total

    assert_gradient_matches(ForwardSplits(times, 1.0), compute_total, target_count)
