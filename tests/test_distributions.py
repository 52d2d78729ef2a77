"""Predictive quantiles, CDFs and densities of regressors, forecasters and campaigns."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import integrate, stats

from covary import Campaign, Forecaster, GPRegressor
from covary.cli import main
from covary.distributions import Predictive
from covary.kernels import Matern, RandomWalk
from covary.likelihoods import Poisson, StudentT
from tests import textbook
from tests.likelihoods.test_likelihoods import REGRESSION_CASES, WEIGHTS, Z, parametrize_likelihoods

X, y = textbook.make_problem(40, 1)
X_NEW = np.array([[-1.0], [0.3], [5.0]])


def assert_distribution_matches(model, inputs, expected):
    values, probabilities = expected.ppf([0.2, 0.6, 0.999]), np.array([0.1, 0.5, 0.9])
    assert_allclose(
        model.predict_quantiles(inputs, probabilities), expected.ppf(probabilities[:, None]).T
    )
    assert_allclose(model.predict_cdf(inputs, values), expected.cdf(values))
    assert_allclose(model.log_density(inputs, values), expected.logpdf(values))


def test_regressor_with_a_given_kernel_has_a_normal_distribution():
    model = GPRegressor(Matern()).fit(X, y)
    assert_distribution_matches(model, X_NEW, stats.norm(*model.predict(X_NEW, return_std=True)))


def test_log_scale_forecast_distribution_is_lognormal():
    times, future = np.arange(40), [40, 45, 60]
    values = np.exp(0.1 * np.random.default_rng(0).normal(size=40).cumsum())
    model = Forecaster(RandomWalk(), log=True).fit(times, values)
    prediction = model.predict(future)
    ratio = 1 + (prediction["std"] / prediction["mean"]) ** 2
    expected = stats.lognorm(np.sqrt(np.log(ratio)), scale=prediction["mean"] / np.sqrt(ratio))
    assert_distribution_matches(model, future, expected)
    assert not model.predict_cdf(future, -1).any() and model.log_density([40], 0) == -np.inf


def test_maximising_campaign_distribution_is_normal():
    campaign = Campaign({"x": (-2, 6)}, goal="max").tell(X, y + 10)
    prediction = campaign.predict(X_NEW)
    assert_allclose(prediction["mean"][:2], textbook.evaluate_signal(X_NEW)[:2] + 10, atol=0.15)
    assert_distribution_matches(campaign, X_NEW, stats.norm(prediction["mean"], prediction["std"]))


@parametrize_likelihoods(REGRESSION_CASES)
@given(mean=st.floats(-3, 4), std=st.floats(0.001, 1.5), value=st.floats(-5, 60))
def test_cdf_matches_numerically_integrated_mixture(likelihood, given_f, mean, std, value):
    actual = Predictive(likelihood, np.array([mean]), np.array([std**2])).cdf(np.array([value]))
    assert actual == pytest.approx(given_f(mean + std * Z).cdf(value) @ WEIGHTS, abs=1e-4)


@pytest.mark.parametrize(
    ("likelihood", "value", "peak", "density"),
    [
        (Poisson(), 1e6, np.log(1e6), lambda f: stats.poisson.pmf(1e6, np.exp(f))),
        (StudentT(1e-3, 4.0), 13.8, 13.8, lambda f: stats.t.pdf(13.8, 4, f, 1e-3)),
    ],
    ids=["poisson", "student_t"],
)
def test_log_density_is_accurate_when_noise_is_far_below_latent_std(
    likelihood, value, peak, density
):
    means = np.linspace(13, 14.5, 9)
    actual = Predictive(likelihood, means, np.ones(9)).log_density(np.full(9, value))
    expected = integrate.quad_vec(
        lambda f: density(f) * stats.norm.pdf(f, means), peak - 1, peak + 1, points=[peak]
    )[0]
    assert_allclose(actual, np.log(expected), atol=0.05)


def test_out_of_support_values_and_multiple_targets_are_handled():
    count_model = GPRegressor(likelihood="poisson").fit(X, np.round(np.exp(y)))
    assert_allclose(count_model.predict_cdf(X_NEW, [-0.5, np.inf, np.nan]), [0, 1, np.nan])
    assert_allclose(count_model.log_density(X_NEW, [-1, 0.5, np.inf]), -np.inf)
    multi_target_model = GPRegressor().fit(X, np.column_stack([y, 9 * y]))
    quantiles = multi_target_model.predict_quantiles(X_NEW, [0.1, 0.5, 0.7, 0.9])
    assert quantiles.shape == (3, 2, 4)
    assert_allclose(multi_target_model.predict_cdf(X_NEW, quantiles[:, :, 2]), 0.7)
    with pytest.raises(ValueError, match=r"y must be a scalar, or have shape \(3, 2\)"):
        multi_target_model.predict_cdf(X_NEW, [1, 2, 3])
    with pytest.raises(ValueError, match="probability must be in"):
        multi_target_model.predict_quantiles(X_NEW, [50])


def test_predict_command_writes_interval_quantiles_and_exceedance_probability(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"x": X_NEW[:, 0]}).to_csv("new.csv", index=False)
    GPRegressor().fit(pd.DataFrame({"x": X[:, 0]}), y).save("m")
    arguments = "predict m new.csv -o out.csv --level 0.8 --quantiles 0.1,0.5 --above 0.5"
    assert CliRunner().invoke(main, arguments).exit_code == 0
    out = pd.read_csv("out.csv")
    assert_allclose(out[["quantile_0.1", "quantile_0.5"]], out[["lower", "mean"]])
    assert_allclose(
        out["probability_above_0.5"], stats.norm.sf(0.5, out["mean"], out["std"]), atol=1e-12
    )
