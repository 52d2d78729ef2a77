"""Censored targets, from the likelihood to the command line."""

import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

from covary import Forecaster, GPRegressor, kernels, load, methods
from covary.cli import main
from covary.core.dataset import Dataset
from covary.estimators.scoring import compute_concordance
from covary.gp import GP
from covary.inference import Exact
from covary.io import survey
from covary.kernels.check import compute_finite_differences
from covary.likelihoods import CensoredGaussian
from covary.training.propagation import compute_objective
from tests import textbook

rng = np.random.default_rng(0)
X = rng.uniform(-2, 2, (6000, 2))
SIGNAL = np.sin(2 * X[:, 0]) + 0.5 * X[:, 1]
VALUES = np.round(SIGNAL + 0.3 * rng.normal(size=6000), 3)
y, CENSORED = np.clip(VALUES, -1, 1), np.sign(VALUES) * (np.abs(VALUES) > 1)
CELLS = np.char.add(np.array(["<", "", ">"])[CENSORED.astype(int) + 1], y.astype(str))
SMALL = Dataset(
    X[:5], np.array([[0.2], [-0.5], [1], [0.3], [0]]), censoring=np.array([1, 0, 1, -1, 0])
)


def compute_evidence(parameters, data=SMALL):
    lengthscale, variance, noise_std = parameters
    gp = GP(kernels.RBF(lengthscale, variance=variance), CensoredGaussian(noise_std))
    return compute_objective(Exact(), gp, data)


def test_evidence_matches_importance_sampling():
    f = stats.multivariate_normal(cov=kernels.RBF(2.0, variance=1.5)(SMALL.X)).rvs(400_000, 0)
    given_f, side, values = stats.norm(f, 0.6), SMALL.censoring, SMALL.y[:, 0]
    terms = np.select(
        [side > 0, side < 0], [given_f.sf(values), given_f.cdf(values)], given_f.pdf(values)
    )
    expected = np.log(terms.prod(axis=1).mean())
    assert compute_evidence([2.0, 1.5, 0.6])[0] == pytest.approx(expected, abs=0.02)


def test_evidence_gradient_matches_finite_differences():
    start = np.array([2.0, 1.5, 0.6])
    expected = compute_finite_differences(lambda p: compute_evidence(p)[0], start)
    assert_allclose(compute_evidence(start)[1], expected, atol=5e-3)


def test_weighted_row_equals_its_copies():
    counts = np.array([3, 2, 1, 5, 1])
    weighted = Dataset(SMALL.X, SMALL.y, weight=counts + 0.0, censoring=SMALL.censoring)
    actual, expected = (
        np.append(*compute_evidence([2.0, 1.5, 0.6], data))
        for data in (weighted, SMALL[np.repeat(np.arange(5), counts)])
    )
    assert_allclose(actual, expected, atol=0.01)


def test_expectation_derivatives_match_finite_differences():
    data = Dataset(SMALL.X, SMALL.y, precision=np.arange(1.0, 6), censoring=SMALL.censoring)
    mean, variance = X[:5, :1].copy(), np.full((5, 1), 0.3)

    def compute_value(mean=mean, variance=variance, noise_std=(0.7,)):
        return CensoredGaussian(noise_std[0]).compute_expectation(data, mean, variance).value

    actual = CensoredGaussian(0.7).compute_expectation(data, mean, variance)
    assert_allclose(actual.grad_mean, compute_finite_differences(compute_value, mean), atol=1e-5)
    grad_variance = compute_finite_differences(lambda v: compute_value(variance=v), variance)
    assert_allclose(actual.curvature, -2 * grad_variance, atol=1e-5)
    grad_noise = compute_finite_differences(lambda s: compute_value(noise_std=s), np.array([0.7]))
    assert_allclose(actual.gradient, grad_noise, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "row_count"),
    [
        ({}, 300),
        ({}, 1500),
        ({}, 5000),
        ({"method": "exact"}, 300),
        ({"kernel": kernels.RBF()}, 300),
    ],
)
@pytest.mark.slow
def test_function_is_recovered_beyond_detection_limits(options, row_count):
    model = GPRegressor(**options).fit(X[:row_count], y[:row_count], censored=CENSORED[:row_count])
    beyond = 5000 + np.flatnonzero(np.abs(SIGNAL[5000:]) > 1.3)
    error = textbook.compute_rmse(model.predict(X[beyond]), SIGNAL[beyond])
    assert error < 0.4 * textbook.compute_rmse(np.sign(SIGNAL[beyond]), SIGNAL[beyond])
    lower, upper = model.predict_interval(X[5000:], 0.9)
    assert np.mean((lower < VALUES[5000:]) & (VALUES[5000:] < upper)) == pytest.approx(
        0.9, abs=0.05
    )


@pytest.mark.slow
def test_survival_curves_match_a_population_in_which_some_are_cured():
    rng, rate = np.random.default_rng(0), np.exp(0.5 * X[:1500, 0])
    time = np.where(rng.random(1500) < 0.4, np.inf, rng.exponential(1 / rate))
    follow_up = rng.uniform(1, 15, 1500)
    model = GPRegressor().fit(X[:1500], np.minimum(time, follow_up), censored=time > follow_up)
    for horizon in (0.2, 1.0, 4.0, 10.0):
        risk = model.predict_cdf(X[1500:], horizon)
        expected = 0.6 * -np.expm1(-horizon * np.exp(0.5 * X[1500:, 0]))
        assert risk.mean() == pytest.approx(expected.mean(), abs=0.035)


@pytest.mark.parametrize("convert", [list, np.array, pd.Series, lambda c: c.astype(object)])
def test_cells_with_signs_equal_the_censored_argument(convert):
    expected = GPRegressor().fit(X[:40], y[:40], censored=CENSORED[:40])
    model = GPRegressor().fit(X[:40], convert(CELLS[:40]))
    assert_allclose(model.predict(X[-9:], True), expected.predict(X[-9:], True))
    assert model.score(X[-99:], CELLS[-99:]) == model.score(
        X[-99:], y[-99:], censored=CENSORED[-99:]
    )


def test_log_density_of_a_censored_value_is_its_tail_probability():
    model = GPRegressor().fit(X[:40], CELLS[:40])
    below = model.predict_cdf(X[-3:], 0.5)
    expected = np.log(1 - below[0]), np.log(below[1]), model.log_density(X[-1:], [0.5])[0]
    assert_allclose(model.log_density(X[-3:], [0.5] * 3, censored=[1, -1, 0]), expected)


def test_update_and_saved_file_keep_censoring(tmp_path):
    GPRegressor().fit(X[:150], CELLS[:150]).save(tmp_path / "m")
    points, before = np.tile([[0.8, 1.8]], (20, 1)), load(tmp_path / "m").predict([[0.8, 1.8]])
    censored, observed = (
        load(tmp_path / "m").partial_fit(points, np.ones(20), censored=flag).predict(points[:1])
        for flag in (1, 0)
    )
    assert observed < 1.4 < before <= censored


@pytest.mark.slow
def test_streamed_blocks_may_differ_in_censoring(monkeypatch):
    monkeypatch.setattr(survey, "SAMPLE_ROWS", 300)
    table = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": CELLS}).iloc[np.argsort(VALUES[:2000])]
    model = GPRegressor(method=methods.SVGP(30, max_steps=300))
    model.fit(lambda: (table.iloc[start : start + 250] for start in range(0, 2000, 250)), "y")
    predicted = model.predict(pd.DataFrame(X[5000:], columns=["a", "b"]))
    assert textbook.compute_rmse(predicted, SIGNAL[5000:]) < 0.1


@given(st.lists(st.tuples(*[st.integers(-1, 1)] * 3), min_size=1, max_size=12))
def test_concordance_matches_a_count_of_pairs(rows):
    def is_below(first, second):
        (a, side_a, _), (b, side_b, _) = first, second
        return side_a <= 0 <= side_b and (a < b or (a == b and side_a != side_b))

    scores = [(np.sign(b[2] - a[2]) + 1) / 2 for a in rows for b in rows if is_below(a, b)]
    actual = compute_concordance(*np.array(rows, dtype=float).T, None)
    assert actual == pytest.approx(np.mean(scores) if scores else 0.5)


@pytest.mark.parametrize(
    ("options", "censored", "message"),
    [
        ({}, 2 * CENSORED[:30], r"0 \(observed\), 1 .* but \d+ values are not"),
        ({}, np.full(30, np.nan), "30 values are not, such as nan"),
        ({}, CENSORED[:29], r"shape \(30,\)"),
        ({}, np.ones(30), "every value of 'y0' is censored on the same side"),
        ({}, "status", "only where y is one too"),
        ({"likelihood": "student_t"}, CENSORED[:30], "Gaussian likelihood, not StudentT"),
        ({"noise_std": 0}, CENSORED[:30], "censored targets need noise"),
    ],
)
def test_invalid_censoring_raises_value_error(options, censored, message):
    with pytest.raises(ValueError, match=message):
        GPRegressor(**options).fit(X[:30], y[:30], censored=censored)


def test_censored_values_are_rejected_where_they_cannot_be_fitted():
    with pytest.raises(ValueError, match="contradicts the < or >"):
        GPRegressor().fit(X[:30], CELLS[:30], censored=-CENSORED[:30])
    with pytest.raises(ValueError, match="none was when this model was fitted"):
        GPRegressor().fit(X[:30], y[:30]).partial_fit(X[:1], [">1"])
    with pytest.raises(ValueError, match="Forecaster cannot fit"):
        Forecaster().fit(np.arange(30), pd.Series(CELLS[:30]))


@pytest.mark.slow
def test_command_line_reads_cells_and_flags_alike_and_scores_by_concordance(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame({"a": X[:300, 0], "y": np.minimum(VALUES[:300], 1)})
    is_above = VALUES[:300] > 1
    table.assign(Lost=np.where(is_above, "Yes", "no")).to_csv("flags.csv", index=False)
    table.assign(y=np.where(is_above, "> 1", table.y.astype(str))).to_csv("cells.csv", index=False)
    records = [
        json.loads(CliRunner().invoke(main, command, catch_exceptions=False).stdout)
        for command in (
            "fit flags.csv --target y --censored lost -o m --json --report r.html",
            "fit cells.csv --target y -o m --json --report r.html",
        )
    ]
    scores = records[0]["test"]
    assert scores == records[1]["test"] and scores["mean"]["concordance"] == 0.5
    assert scores["gp"]["concordance"] > 0.7 > scores["linear"]["concordance"]
    assert scores["gp"]["coverage_95"] == pytest.approx(0.95, abs=0.04)
    assert "Concordance" in (tmp_path / "r.html").read_text()


def test_categorical_cells_keep_their_censoring():
    expected = GPRegressor().fit(X[:40], CELLS[:40]).predict(X[-9:])
    model = GPRegressor().fit(X[:40], pd.Series(CELLS[:40], dtype="category"))
    assert_allclose(model.predict(X[-9:]), expected)


def test_concentrations_under_a_detection_limit_stay_positive():
    values = np.exp(VALUES[:300])
    model = GPRegressor().fit(X[:300], np.maximum(values, 1), censored=-1 * (values < 1))
    assert model.predict_cdf(X[-500:], 0).mean() < 0.05 and model.predict(X[-500:]).min() > 0


def test_current_status_data_is_fitted():
    inspections = np.exp(np.random.default_rng(0).uniform(-2, 2, 400))
    censored = np.where(np.exp(VALUES[:400]) > inspections, 1, -1)
    model = GPRegressor().fit(X[:400], inspections, censored=censored)
    assert stats.spearmanr(model.predict(X[-500:]), SIGNAL[-500:])[0] > 0.9


def test_score_without_censoring_warns_on_a_censored_model():
    with pytest.warns(UserWarning, match="metadata routing"):
        GPRegressor().fit(X[:30], CELLS[:30]).score(X[-9:], y[-9:])
