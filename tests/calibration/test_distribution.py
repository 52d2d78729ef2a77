"""The learned predictive distribution: its parts agree with each other, and with new rows."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

from covary import GPClassifier, GPRegressor, kernels
from covary.calibration.distribution import TargetDistribution
from covary.calibration.shape import ResidualShape
from covary.core.target_transform import TargetTransform
from covary.distributions import Predictive
from covary.likelihoods import Gaussian

INNER = Predictive(Gaussian(0.5), np.array([0.7, 2.0, 3.1]), np.array([0.3, 0.1, 0.6]))
BOUNDED = TargetTransform(lower_bound=1.0, upper_bound=3.0)
POWER = TargetTransform(0.3, 2.0, 0.2, 0.0, 3.0, lower_bound=0.0)
rng = np.random.default_rng(0)
X = rng.uniform(-2, 2, (5000, 2))
SIGNAL = np.sin(2 * X[:, 0]) + 0.5 * X[:, 1]
SKEWED = ResidualShape.fit(rng.exponential(size=500), rng.uniform(0, 3, 500), np.ones(500))
CURVES = SKEWED.select_curves(INNER.mean, np.array([1.0, 0.5, 1.0]))
MASSES = np.array([[0.6, 0.0], [0.2, 0.3], [0.01, 0.5]])
DISTRIBUTIONS = {
    "log": TargetDistribution(INNER, TargetTransform(0.0, 2.0)),
    "power": TargetDistribution(INNER, POWER),
    "bounded": TargetDistribution(INNER, BOUNDED),
    "warp": TargetDistribution(INNER, TargetTransform(warp=np.array([[0, 1.5, 3], [0, 2, 2.5]]))),
    "shape": TargetDistribution(INNER, POWER, CURVES),
    "masses": TargetDistribution(INNER, BOUNDED, CURVES, MASSES),
}
UNBOUNDED = TargetDistribution(INNER, BOUNDED, CURVES, MASSES, np.array([0.0, 0.4, 1.0]))


@pytest.mark.parametrize("name", [*DISTRIBUTIONS, "unbounded"])
def test_moments_quantiles_and_density_match_draws(name):
    distribution, rng = DISTRIBUTIONS.get(name, UNBOUNDED), np.random.default_rng(0)
    deviations = np.sqrt(INNER.f_variance) * rng.normal(size=(100_000, 3))
    for latent in (False, True)[: 1 + (name in DISTRIBUTIONS)]:
        draws = distribution.transform_draws(deviations, latent, rng)
        assert_allclose(distribution.mean, draws.mean(axis=1), rtol=0.01)
        assert_allclose(distribution.std(latent), draws.std(axis=1), rtol=0.03)
        assert_allclose(
            distribution.quantile(0.8, latent), np.quantile(draws, 0.8, axis=1), rtol=0.01
        )
    y = np.array([1.2, 2.01, 2.9])
    assert_allclose(distribution.transform.apply_inverse(distribution.transform(y)), y)
    cdf_derivative = (distribution.cdf(y + 1e-6) - distribution.cdf(y - 1e-6)) / 2e-6
    assert_allclose(np.exp(distribution.log_density(y)), cdf_derivative, rtol=1e-6)


@given(st.floats(1e-6, 1 - 1e-6), st.sampled_from([*DISTRIBUTIONS.values(), UNBOUNDED]))
def test_quantile_is_the_generalised_inverse_of_the_cdf(probability, distribution):
    quantile = distribution.quantile(probability)
    assert (distribution.cdf(quantile - 1e-7) <= probability + 1e-9).all()
    assert (distribution.cdf(quantile) >= probability - 1e-9).all()


@pytest.mark.parametrize("bound", [1.0, 3.0])
def test_density_at_a_bound_is_the_step_in_the_cdf(bound):
    y = np.full(3, bound)
    step = UNBOUNDED.cdf(y) - UNBOUNDED.cdf(y - 1e-10)
    assert_allclose(np.exp(UNBOUNDED.log_density(y)), step, atol=1e-8)


@pytest.mark.parametrize(
    "noise", [stats.t(2), stats.uniform(), stats.expon(), stats.norm(), stats.dgamma(9, scale=0.1)]
)
@pytest.mark.slow
def test_every_level_is_calibrated(noise):
    y = SIGNAL + 0.5 * noise.rvs(len(X), random_state=0)
    distribution = GPRegressor().fit(X[:1000], y[:1000]).predict_distribution(X[1000:])
    for level, tolerance in ((0.5, 0.045), (0.8, 0.035), (0.95, 0.02), (0.99, 0.01)):
        lower, upper = distribution.interval(level)
        coverage = np.mean((lower <= y[1000:]) & (y[1000:] <= upper))
        assert coverage == pytest.approx(level, abs=tolerance)


@cache
def generate_claims():
    """Frequency depends on one input, and severity on the other."""
    rng, probability = np.random.default_rng(1), 0.25 + 0.1 * X[:, 0]
    severity = np.exp(7 + 0.5 * X[:, 1])
    return probability, severity, (rng.random(5000) < probability) * rng.gamma(2, severity / 2)


@pytest.mark.slow
def test_point_mass_and_positive_part_follow_their_own_inputs():
    probability, severity, y = generate_claims()
    distribution = GPRegressor().fit(X[:2000], y[:2000]).predict_distribution(X[2000:])
    zero_probability = distribution.cdf(np.zeros(3000))
    assert np.abs(zero_probability - 1 + probability[2000:]).mean() < 0.03
    assert (
        np.abs(np.log(distribution.mean / (1 - zero_probability) / severity[2000:])).mean() < 0.15
    )
    assert not distribution.quantile(0.5)[probability[2000:] < 0.3].any()
    assert np.mean(y[2000:] > distribution.quantile(0.95)) == pytest.approx(0.05, abs=0.015)


@pytest.mark.slow
def test_probability_of_zero_falls_with_exposure_while_the_mean_is_proportional():
    rng, rate = np.random.default_rng(0), 0.3 + 0.1 * X[:, 0]
    exposure = rng.uniform(0.05, 2, 5000)
    y = rng.gamma(2 * rng.poisson(rate * exposure), 500)
    model = GPRegressor().fit(X[:2500], y[:2500], exposure=exposure[:2500])
    for units in (0.1, 2.0):
        zero_probability = model.predict_cdf(X[2500:], 0, exposure=units)
        assert np.abs(zero_probability - np.exp(-units * rate[2500:])).mean() < 0.03
        assert_allclose(model.predict(X[:9], exposure=units), units * model.predict(X[:9]))
    assert model.predict(X[2500:]).mean() == pytest.approx(300, rel=0.12)
    assert model.predict_interval(X[2500:], exposure=exposure[2500:])[0].min() == 0


@pytest.mark.parametrize("sign", [1, -1])
def test_14_inferred_bound_gives_way_to_a_trend(sign):
    steps = np.arange(160)[:, None] % 8.0
    model = GPRegressor().fit(steps, sign * (100 + 3 * steps[:, 0]))
    assert_allclose(model.predict([[7.0], [9.0], [12.0]]), sign * np.array([121, 127, 136]), atol=1)


def test_14_positive_target_can_become_negative():
    x = np.linspace(0, 10, 120)[:, None]
    y = 11 - x[:, 0] + 0.3 * np.random.default_rng(0).normal(size=120)
    inferred, declared = (GPRegressor(bounds=bounds).fit(x, y) for bounds in ("auto", (0, None)))
    assert inferred.predict([[15.0]]) < -2 and inferred.predict_cdf([[15.0]], -0.1) > 0.9
    assert declared.predict([[15.0]]) >= 0 and declared.predict_cdf([[15.0]], -0.1) == 0


def test_exponential_decay_stays_positive_under_extrapolation():
    x = np.linspace(0, 5, 150)[:, None]
    y = np.exp(-0.6 * x[:, 0] + 0.1 * np.random.default_rng(0).normal(size=150))
    assert GPRegressor().fit(x, y).predict_interval([[7.0], [20.0]])[0].min() >= 0


@pytest.mark.parametrize("row_count", [25, 300])
@pytest.mark.parametrize(
    "y",
    [np.exp(SIGNAL), np.maximum(SIGNAL, 0), np.clip(SIGNAL, -0.5, 0.5), np.round(SIGNAL)],
    ids=["positive", "zeros", "two_masses", "integers"],
)
def test_14_only_a_declared_bound_gives_probability_zero(y, row_count):
    outside = np.array([y.min() - 1, y.max() + 1, y.min() - 1e-3, y.max() + 1e3])
    model = GPRegressor().fit(X[:row_count], y[:row_count])
    assert np.isfinite(model.log_density(X[-4:], outside)).all()
    model.set_params(bounds=(y.min(), y.max())).fit(X[:row_count], y[:row_count])
    assert (model.log_density(X[-4:], outside) == -np.inf).all()


@pytest.mark.parametrize("is_discrete", [False, True])
@pytest.mark.parametrize("likelihood", ["gaussian", "labels"])
@pytest.mark.slow
def test_13_rounding_errors_in_weights_and_targets_change_little(likelihood, is_discrete):
    rng, inputs = np.random.default_rng(0), np.round(X[:400]) if is_discrete else X[:400]
    y = np.maximum(np.round(SIGNAL[:400] + rng.normal(size=400), 1), 0)
    weights, errors = rng.integers(1, 50, 400), 1e-13 * rng.normal(size=400)

    def predict(y, weights):
        if likelihood == "labels":
            return (
                GPClassifier().fit(inputs, y > 0.05, sample_weight=weights).predict_proba(X[-50:])
            )
        return GPRegressor().fit(inputs, y, sample_weight=weights).predict(X[-50:], True)

    expected = predict(y, weights)
    assert_allclose(predict(y, weights * (1 + errors)), expected, atol=1e-4)
    assert_allclose(predict(y + errors, weights), expected, atol=1e-4)
    assert_allclose(predict(y, 1 + errors), predict(y, None), atol=1e-4)


def test_declared_bounds_hold_with_a_given_kernel_and_none_infers_no_bound():
    y = np.clip(SIGNAL[:60], 0, 1)
    model = GPRegressor(kernels.RBF(), bounds=(0, 1)).fit(X[:60], y)
    draws = model.sample(5 * X[-20:], 50, latent=False)
    assert draws.min() == 0 and draws.max() == 1
    assert GPRegressor(bounds=None).fit(X[:60], y).predict_interval(X[-99:])[0].min() < 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": (1, 0)}, "bounds must be 'auto', None, or a lower"),
        ({"bounds": "positive"}, "bounds must be"),
        ({"bounds": (0, np.nan)}, "bounds must be"),
        ({"bounds": (None, 2)}, r"targets, such as \d, are outside bounds=\(-inf, 2\)"),
        ({"bounds": (0, 9), "likelihood": "poisson"}, "Gaussian likelihood, not Poisson"),
    ],
)
def test_invalid_bounds_raise_value_error(options, message):
    with pytest.raises(ValueError, match=message):
        GPRegressor(**options).fit(X[:8], np.arange(8))


def test_point_mass_survives_an_update_past_its_bound():
    y = np.minimum(np.exp(SIGNAL[:200]), 2.0)
    model = GPRegressor().fit(X[:200], y)
    expected = model.predict(X[-20:])
    assert_allclose(model.partial_fit(X[:1], [2.1]).predict(X[-20:]), expected, atol=0.3)
    assert np.isfinite(model.predict_interval(X[-20:])).all()


@pytest.mark.parametrize(("row_count", "positive_count"), [(30, 12), (99, 40), (200, 2)])
def test_point_mass_is_found_among_few_rows(row_count, positive_count):
    y = np.exp(SIGNAL[:row_count]) * (np.arange(row_count) < positive_count)
    probability = GPRegressor().fit(X[:row_count], y).predict_cdf(X[-500:], 0).mean()
    assert probability == pytest.approx(1 - positive_count / row_count, abs=0.05)
