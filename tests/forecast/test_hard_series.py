"""Series that misbehave, covariates, holidays, draws, and many series at once."""

import io

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

from covary import Forecaster, GPRegressor, kernels, load
from covary.cli import main
from covary.core.target_transform import TargetTransform
from covary.forecast import panel
from covary.forecast.backtest import Backtest
from covary.forecast.design import Design
from covary.forecast.mixtures import NormalMixture
from covary.forecast.seasons import Season
from covary.inference.state_space.ensemble import Rows

MONTHS = pd.date_range("2015-01-01", periods=84, freq="MS")
DAYS = pd.date_range("2021-01-04", periods=1120)
SHAPE = 1 + 0.3 * np.sin(np.arange(84) * np.pi / 6)


def noise(n, seed=0):
    return np.random.default_rng(seed).normal(size=n)


def run(table, options):
    words = ["forecast", "-", "--time", "t", "--target", "y", *options.split()]
    return CliRunner().invoke(main, words, table.to_csv(index=False), catch_exceptions=False)


def test_a_member_is_the_gp_of_its_kernels():
    design, x = Design(30, 0, [Season("s", 6.0, 2)], []), np.arange(-30.0, 5)
    z, y = np.abs(noise(design.n_parameters)), noise(35, 1).cumsum()
    parts, noise_std = design.kernels(z, 1.0)
    kernel = kernels.Sum([*parts.values(), kernels.Constant(variance=1e7)])
    gp = GPRegressor(kernel, noise_std=noise_std, mean="zero", optimize=False, method="exact")
    mean, std = gp.fit(x[:31, None], y[:31]).predict(x[31:, None], True, latent=True)
    member, hidden = design.ensemble(z[None]), np.where(x > 0, np.inf, 1)
    rows = Rows(np.diff(x, prepend=-30), design.loadings(x, x, x), y[:, None], hidden, 0 * x)
    means, variances, _ = member.filter_rows(rows, member.build_initial_state(np.zeros((1, 8))))
    assert_allclose([means[0, 31:, 0], variances[0, 31:]], [mean, std**2], rtol=1e-4)


@given(st.integers(0, 1000), st.sampled_from([1e-6, 0.025, 0.5, 0.999]))
def test_a_mixtures_quantile_inverts_its_cdf(seed, p):
    rng = np.random.default_rng(seed)
    transforms = [TargetTransform(power, 10, 0, 2, 40, 0) for power in (1, 0.5, 0)]
    centre, spread = rng.normal(10, 6, (9, 4)), rng.lognormal(0, 1.5, (9, 4))
    mixture = NormalMixture(
        transforms, np.arange(9) % 3, centre, spread, np.zeros(9), np.zeros(4, bool)
    )
    q = mixture.quantile(p)
    expected = np.mean(
        [stats.norm.cdf(transforms[i % 3](q), centre[i], spread[i]) for i in range(9)], 0
    )
    assert_allclose(expected[q > 0], p, rtol=1e-6)
    assert (expected[q == 0] >= p).all()


@pytest.mark.parametrize("kind", ["sales", "intermittent", "rain", "own kernel"])
def test_draws_follow_the_forecast(kind):
    y = (100 + 3 * noise(84).cumsum()) * SHAPE
    y = np.random.default_rng(0).poisson(0.8, 84) if kind == "intermittent" else y
    y = np.maximum(noise(84), 0) if kind == "rain" else y
    model = Forecaster(kernels.RandomWalk() if kind == "own kernel" else None).fit(MONTHS, y)
    ahead, draws = model.forecast(6), model.sample(6, 40_000)
    assert_allclose(draws.mean(axis=1), ahead["mean"], rtol=0.03)
    assert_allclose(draws.std(axis=1), ahead["std"], rtol=0.05)
    assert y.min() == 0 or draws.sum(axis=0).var() > 2 * np.sum(ahead["std"] ** 2)


def test_the_mean_stays_near_its_interval_at_any_horizon():
    y = 900 / (1 + np.exp(6 - np.arange(40) / 2)) * np.exp(0.05 * noise(40))
    ahead = Forecaster().fit(MONTHS[:40], y).forecast(600)
    assert ((ahead["lower"] <= ahead["mean"]) & (ahead["mean"] <= ahead["upper"])).all()
    assert ahead["mean"][23] < 3 * y.max()


def test_sales_are_never_negative_and_closed_days_are_zero():
    rare = np.random.default_rng(0).poisson(0.2, 300)
    ahead = Forecaster().fit(DAYS[:300], rare).forecast(7)
    assert_allclose(ahead["mean"], 0.2, atol=0.1)
    assert set(ahead["lower"]) == {0} and set(ahead["upper"]) <= {1, 2}
    shop = np.where(DAYS.day_of_week == 6, 0, 50 + 5 * noise(1120))[:140]
    ahead = Forecaster().fit(DAYS[:140], shop).forecast(7)
    assert ahead["upper"][6] == 0 and (ahead["lower"][:6] > 30).all()
    falling = np.linspace(100, 2, 40) + noise(40) / 2
    assert Forecaster().fit(MONTHS[:40], falling).forecast(12)["lower"].min() == 0
    assert (
        Forecaster(likelihood="gaussian", log=False)
        .fit(MONTHS[:40], falling)
        .forecast(12)["mean"][-1]
        < -10
    )


@pytest.mark.parametrize(
    ("rows", "factor", "level", "note"),
    [
        (40, 50, 1, "1 outlying value, at 2018-05-01"),
        (71, 0.3, 1, "unfinished period"),
        (slice(68, None), 1.6, 1.6, "shifts at 2020-09-01"),
    ],
)
def test_glitches_are_left_out_and_shifts_last(rows, factor, level, note):
    y = (200 * SHAPE + 3 * noise(84))[:72]
    y[rows] *= factor
    model = Forecaster().fit(MONTHS[:72], y)
    assert note in " ".join(model.notes_)
    assert_allclose(model.forecast(12)["mean"], level * 200 * SHAPE[72:], rtol=0.08)


def test_sharp_seasons():
    peak = (DAYS.month == 12) & (DAYS.day > 10) & (DAYS.day < 25)
    truth = 100 + 80 * peak + 40 * DAYS.is_month_end
    ahead = Forecaster().fit(DAYS[:1040], (truth + 3 * noise(1120))[:1040]).forecast(80)
    assert np.abs(ahead["mean"] - truth[1040:]).mean() < 6
    assert (ahead["mean"] - 100)[peak[1040:]].mean() > 60


def test_a_season_seen_less_than_twice():
    ahead = Forecaster().fit(MONTHS[:20], (100 * SHAPE + noise(84))[:20]).forecast(12)
    assert_allclose(ahead["mean"], 100 * SHAPE[20:32], rtol=0.1)


def test_a_cycle_of_varying_length():
    y = np.sin(np.cumsum(2 * np.pi / 50 + 0.08 * noise(1500))) + 0.1 * noise(1500, 1)
    errors = [
        Forecaster().fit(np.arange(n), y[:n]).forecast(25)["mean"] - y[n : n + 25]
        for n in (1200, 1330, 1470)
    ]
    assert np.std(errors) < 0.6 * y.std()


def test_a_period_shorter_than_the_step_is_found_within_its_bounds():
    t = np.arange(90) * 3 + np.random.default_rng(0).uniform(-0.4, 0.4, 90)
    y = np.sin(2 * np.pi * t / 0.831) + 0.05 * noise(90)
    gp = GPRegressor(kernels.Periodic(bounds={"period": (0.5, 1.5)})).fit(t[:, None], y)
    assert gp.kernel_.period == pytest.approx(0.831, rel=1e-3)


@pytest.fixture(scope="module")
def weather():
    heat, kind = 20 + 6 * noise(400), np.random.default_rng(1).choice(["none", "tv", "mail"], 400)
    truth = 300 + 4 * np.abs(heat - 20) + 30 * (kind == "tv")
    return pd.DataFrame({"t": DAYS[:400], "heat": heat, "advert": kind, "y": truth + noise(400, 2)})


def test_covariates_are_components_and_survive_saving(weather, tmp_path):
    past, future, names = weather[:380], weather[380:], ["heat", "advert"]
    model = Forecaster(log=False).fit(past.t, past.y, past[names])
    model.save(tmp_path / "m")
    assert_allclose(load(tmp_path / "m").forecast(20, X=future)["mean"], future.y, atol=5)
    parts = model.components()
    assert_allclose(sum(own["mean"] for own in parts.values()), model.predict(past.t)["mean"])
    by_kind = pd.Series(parts["advert"]["mean"]).groupby(past.advert).mean()
    assert by_kind["tv"] - by_kind["none"] == pytest.approx(30, abs=1)
    with pytest.raises(ValueError, match="known from 2021-01-04 to 2022-01-18 only"):
        model.forecast(20)
    with pytest.raises(ValueError, match="X must have 5 rows, not 20"):
        model.forecast(5, X=future)


def test_the_futures_covariates_are_the_last_rows(weather):
    table = weather.assign(y=weather.y.where(weather.index < 380))
    printed = run(table, "--covariates heat,advert --horizon 20 --components").stdout
    out = pd.read_csv(io.StringIO(printed))
    assert_allclose(out["mean"], weather.y[380:], atol=5)
    assert "heat upper" in out
    assert "further rows" in run(table, "--covariates heat --horizon 21").stderr


def test_a_holiday_that_moves():
    thanksgiving = (DAYS.month == 11) & (DAYS.day_of_week == 3) & (DAYS.day > 21) & (DAYS.day < 29)
    truth = 100 - 60 * thanksgiving
    model = Forecaster(holidays="US").fit(DAYS[:1040], (truth + 2 * noise(1120))[:1040])
    assert_allclose(model.forecast(60)["mean"], truth[1040:1100], atol=8)
    with pytest.raises(ValueError, match="ISO code"):
        Forecaster(holidays="Atlantis")


@pytest.fixture(scope="module")
def shops():
    def shop(name, size, rows, seed):
        y = size * SHAPE * np.exp(0.02 * noise(84, seed))
        return pd.DataFrame({"t": MONTHS, "shop": name, "y": y})[rows]

    whole = [shop(f"0{i}", 10**i, slice(72), i) for i in range(1, 5)]
    return pd.concat([*whole, shop("new", 50, slice(67, 72), 5), shop("tiny", 5, slice(2), 6)])


@pytest.mark.slow
def test_many_series_with_a_short_one_and_a_failure(shops, tmp_path, monkeypatch):
    model = Forecaster().fit(shops.t, shops.y, by=shops.shop)
    assert list(model.failed_) == ["tiny"] and "3 different times" in model.failed_["tiny"]
    model.save(tmp_path / "m")
    ahead = pd.DataFrame(load(tmp_path / "m").forecast(12)).set_index("series")
    assert_allclose(ahead.loc["new", "mean"], 50 * SHAPE[72:], rtol=0.1)
    alone = Forecaster().fit(MONTHS[:72], shops.y[shops.shop == "03"]).forecast(12)
    assert_allclose(ahead.loc["03", "upper"], alone["upper"])
    assert model.sample(12, 3).shape == (60, 3) and model.backtest(6).verdict.good
    assert model.series_["01"].periods_ == [12]
    monkeypatch.setattr(panel, "_SERIES_WORTH_PROCESSES", 2)
    apart = Forecaster(n_threads=2).fit(shops.t, shops.y, by=shops.shop).forecast(12)
    assert_allclose(apart["mean"], ahead["mean"])


def test_the_command_on_many_series(shops, tmp_path):
    assert "--by 'shop'" in run(shops, "--horizon 2").stderr
    result = run(shops, f"--horizon 2 --by shop --components --report {tmp_path / 'r.html'}")
    out = pd.read_csv(io.StringIO(result.stdout))
    assert out.shop.tolist() == np.repeat(["01", "02", "03", "04", "new"], 2).tolist()
    assert "tiny has no forecast" in result.stderr and "beats naive" in result.stderr


def test_a_win_by_luck_is_not_claimed():
    def claims(seed, ours):
        errors = np.random.default_rng(seed).normal(size=(2, 8, 1)).repeat(3, axis=2).reshape(2, 24)
        columns = {"origin": np.arange(24) // 3, "time": np.arange(24), "observed": np.zeros(24)}
        columns |= {"mean": ours * errors[0], "naive": errors[1], "lower": -9, "upper": 9}
        return Backtest(columns).verdict.good

    assert np.mean([claims(seed, 1) for seed in range(300)]) < 0.08
    assert np.mean([claims(seed, 0.1) for seed in range(50)]) > 0.9
