import io
import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose

from covary import Forecaster, kernels, load
from covary.cli import main
from tests import textbook
from tests.report.test_fit_page import Page

MONTHS = pd.date_range("2010-01", periods=132, freq="MS")
STEPS = np.arange(132)
SEASON = 1 + 0.2 * np.sin(2 * np.pi * STEPS / 12) + 0.1 * np.cos(2 * np.pi * STEPS / 4)
TRUTH = 100 * np.exp(0.015 * STEPS) * SEASON
SALES = TRUTH * np.exp(0.02 * np.random.default_rng(0).normal(size=132))


@pytest.fixture(scope="module")
def model():
    order = np.random.default_rng(0).permutation(120)
    return Forecaster().fit(MONTHS[order], np.where(np.isin(order, [30, 31]), np.nan, SALES[order]))


def test_a_growing_season_is_found_and_continued(model):
    future = model.forecast(12)
    assert model.log_ and model.periods_ == [12] and (future["time"] == MONTHS[120:]).all()
    assert_allclose(future["mean"], TRUTH[120:], rtol=0.03)
    assert np.mean((future["lower"] < SALES[120:]) & (SALES[120:] < future["upper"])) > 0.8


def test_components_make_up_the_forecast_and_gaps_are_filled(model):
    parts, whole = model.components(MONTHS), model.predict(MONTHS)
    assert_allclose(
        np.prod([part["mean"] for part in parts.values()], axis=0),
        whole["median"],
    )
    assert_allclose(parts["yearly"]["mean"], SEASON, rtol=0.05)
    gaps = model.fill_gaps()
    assert (gaps["time"] == MONTHS[30:32]).all()
    assert_allclose(gaps["mean"], TRUTH[30:32], rtol=0.03)


def test_it_reloads(model, tmp_path):
    model.save(tmp_path / "m")
    assert pd.DataFrame(load(tmp_path / "m").forecast(3)).equals(pd.DataFrame(model.forecast(3)))


def test_a_backtest_never_sees_its_future(model):
    tested = model.backtest(6)
    assert (
        tested.verdict.good
        and tested.scores["gp"]["mae"] < tested.scores["seasonal_naive"]["mae"] / 3
    )
    first = pd.DataFrame(tested.columns).query("origin == 0")
    changed = Forecaster().fit(
        model.times_, model.y_ * np.where(model.times_ < first.time.min(), 1, 3)
    )
    assert_allclose(changed.backtest(6).columns["mean"][: len(first)], first["mean"])
    assert_allclose(
        first.seasonal_naive, pd.Series(SALES, MONTHS)[first.time - pd.DateOffset(years=1)]
    )


def test_a_random_walk_gets_a_widening_band_and_no_praise():
    y = np.cumsum(np.random.default_rng(1).normal(size=300))
    walk = Forecaster().fit(pd.bdate_range("2021-01-04", periods=300), y)
    future = walk.forecast(100)
    assert_allclose(future["std"], np.sqrt(np.arange(1, 101)), rtol=0.4)
    assert walk.periods_ == []
    assert "does not beat" in walk.backtest(5).verdict.headline


def test_random_walks_are_given_little_slope():
    walks = np.random.default_rng(0).normal(size=(12, 300)).cumsum(axis=1)
    ends = [Forecaster().fit(np.arange(300), y).forecast(100)["mean"][-1] for y in walks]
    assert textbook.compute_rmse(np.array(ends), walks[:, -1]) < 3


@pytest.mark.parametrize("unit", [1e-6, 1.0, 3600.0])
def test_a_period_is_found_in_irregular_times_in_any_unit(unit):
    rng = np.random.default_rng(0)
    t = rng.uniform(0, 150, 250)
    y = np.sin(2 * np.pi * t / 7.3) + 0.02 * t + 0.4 * rng.normal(size=250)
    assert Forecaster().fit(t * unit, y).periods_ == pytest.approx([7.3 * unit], rel=0.01)


@pytest.mark.parametrize(("clock", "known"), [("America/New_York", 900), ("UTC", 1100)])
def test_a_daily_season_follows_the_clock_that_it_keeps(clock, known):
    times = pd.date_range("2023-02-01", periods=1200, freq="h", tz="America/New_York")
    y = 10.0 * (times.tz_convert(clock).hour // 8 == 1) + np.random.default_rng(0).normal(
        0, 0.2, 1200
    )
    forecast = Forecaster().fit(times[:known], y[:known]).forecast(100)
    assert (forecast["time"] == times[known : known + 100].tz_convert(None)).all()
    assert np.abs(forecast["mean"] - y[known : known + 100]).max() < 1


def test_a_period_may_be_longer_than_the_series():
    assert Forecaster(periods=[365]).fit(np.arange(60), np.arange(60) % 7).periods_ == [365]


def test_days_and_weeks_together():
    hours = pd.date_range("2021-03-01", periods=24 * 35, freq="h")
    f = np.sin(2 * np.pi * hours.hour / 24) + np.cos(2 * np.pi * np.arange(len(hours)) / 168)
    y = f + 0.1 * np.random.default_rng(0).normal(size=len(f))
    assert (
        textbook.compute_rmse(
            Forecaster().fit(hours[:-168], y[:-168]).forecast(168)["mean"], f[-168:]
        )
        < 0.06
    )


def test_the_users_periods_or_kernel_rule():
    assert Forecaster(periods=[], log=False).fit(MONTHS, SALES).periods_ == []
    assert Forecaster(periods=6).fit(STEPS / 2, SALES).periods_ == [6]
    own = Forecaster(kernels.RBF() + kernels.Periodic(period=6.0, fixed="period")).fit(
        STEPS / 2, SALES
    )
    assert own.periods_ == [6] and own.forecast(2)["time"].tolist() == [66, 66.5]


@pytest.mark.parametrize(
    "y", [[1, 2, 3], [5] * 30, [0] * 30, [0] * 29 + [1e12], range(40)], ids=str
)
def test_degenerate_series_get_finite_forecasts(y):
    future = Forecaster().fit(np.arange(len(y)), list(y)).forecast(3)
    assert np.isfinite(list(future.values())).all() and (future["lower"] <= future["upper"]).all()
    assert len(set(y)) > 1 or np.allclose(future["mean"], y[0])


@pytest.mark.parametrize(
    ("times", "y", "message"),
    [
        ([1, 2, 3], [1, 2], "a value for each of 3 times"),
        ([1, 1, 2], [1, 2, 3], "3 different times"),
        ([1, None, 3], [1, 2, 3], "1 times are empty"),
        (["a", "b", "c"], [1, 2, 3], "not a date"),
    ],
)
def test_bad_input_is_named(times, y, message):
    with pytest.raises(ValueError, match=message):
        Forecaster().fit(times, y)


@pytest.mark.parametrize("spelling", ["%b %Y", "%Y%m"])
def test_the_command(spelling, tmp_path, model):
    table = pd.DataFrame({"Month": MONTHS.strftime(spelling), "<script>": SALES})[:120].drop(
        [30, 31]
    )[::-1]
    words = ["forecast", "-", "--time", "month", "--target", "<script>", "--horizon", "3"]
    result = CliRunner().invoke(main, words, table.to_csv(index=False), catch_exceptions=False)
    out = pd.read_csv(io.StringIO(result.stdout))
    assert (
        list(out) == ["Month", "mean", "std", "lower", "upper", "median"]
        and out.Month[0] == "2020-01-01"
    )
    assert_allclose(out["mean"], model.forecast(3)["mean"])
    words += ["--json", "--fill-gaps", "--components", "--report", str(tmp_path / "r.html")]
    record = json.loads(
        CliRunner().invoke(main, words, table.to_csv(index=False), catch_exceptions=False).stdout
    )
    assert len(record["rows"]) == 5 and "yearly upper" in record["rows"][0]
    page = Page(tmp_path / "r.html")
    assert record["verdict"] in page.text and "script" not in page.tags
    assert len(page.pictures) == 2 + sum(name.endswith(" upper") for name in record["rows"][0])
