"""Forecasts beside statsforecast and Prophet, and the state-space likelihood beside celerite2."""

import io
import logging
import tempfile
import warnings
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

import covary
from benchmarks.harness import DATA, heading, race, ratio, row, timed
from benchmarks.peers import python314
from benchmarks.tables import command


class Protocol(NamedTuple):
    """Origins are `spacing` steps apart. Slow peers see only the last `recent` steps."""

    file: str
    frequency: str
    seasons: list[int]
    horizon: int
    origins: int
    spacing: int
    recent: int


SERIES = {
    "co2_monthly": Protocol("co2_monthly.csv", "MS", [12], 24, 10, 13, 10_000),
    "co2_weekly": Protocol("co2_weekly.csv", "7D", [52], 52, 6, 61, 312),
    "airline_passengers": Protocol("airline_passengers.csv", "MS", [12], 12, 10, 5, 10_000),
    "pjm_east_hourly": Protocol("pjm_east_hourly.parquet", "h", [24, 168], 168, 12, 751, 672),
}


def splits(name):
    """Yield the rows as they are, the same on a full grid for peers, and the values to come."""
    plan = SERIES[name]
    path = DATA / "series" / plan.file
    table = (pd.read_csv if path.suffix == ".csv" else pd.read_parquet)(path)
    series = pd.Series(table.iloc[:, -1].to_numpy(float), pd.to_datetime(table.iloc[:, 0])).dropna()
    grid = series.groupby(level=0).mean().asfreq(plan.frequency)
    for origin in len(grid) - plan.horizon - plan.spacing * np.arange(plan.origins):
        past = series[series.index < grid.index[origin]]
        yield past, grid[:origin].interpolate().to_numpy(), grid[origin : origin + plan.horizon]


def peers(plan):
    """Return functions from a series to the seconds of a forecast, and its mean."""

    def forecast(name, options, recent, y):
        return python314.run_peer(
            python314.forecast_series, name, options, y[-recent:], plan.horizon
        )

    first = {"season_length": plan.seasons[0]}
    return {
        "Seasonal naive": partial(
            forecast, "SeasonalNaive", {"season_length": plan.seasons[-1]}, 10_000
        ),
        "AutoETS": partial(forecast, "AutoETS", first, max(plan.recent, 2500)),
        "AutoARIMA": partial(
            forecast, "AutoARIMA", first | {"approximation": plan.seasons[0] > 12}, plan.recent
        ),
        "MSTL": partial(forecast, "MSTL", {"season_length": plan.seasons}, 8760),
    }


def ours(past, future):
    forecast = covary.Forecaster().fit(past.index, past.to_numpy()).predict(future.index)
    return forecast["mean"], (forecast["lower"] <= future) & (future <= forecast["upper"])


def rolling_forecasts():
    names = "covary", *peers(SERIES["co2_monthly"])
    heading("Rolling forecasts: mean absolute error (seconds a fit)", "Series", *names, "Coverage")
    for name, plan in SERIES.items():
        results, inside = {model: [] for model in names}, []
        for past, filled, future in splits(name):
            seconds, (mean, covered) = timed(partial(ours, past, future))
            results["covary"].append(((future - mean).abs().mean(), seconds))
            inside += list(covered[future.notna()])
            for model, forecast in peers(plan).items():
                seconds, mean = forecast(filled)
                results[model].append(((future - mean).abs().mean(), seconds))
        cells = ("{:.4g} ({:.2g})".format(*np.mean(own, axis=0)) for own in results.values())
        row(name, *cells, f"{np.mean(inside):.3f} of {len(inside)}")


def competitions():
    folder = DATA / "competitions"
    heading("Competitions: MASE", "Set", "Median", "Mean", "Reference", "Coverage", "ms a series")
    for entry in pd.read_csv(folder / "index.csv").itertuples():
        found, h, lag = [], entry.horizon, entry.season
        for _, series in pd.read_parquet(folder / f"{entry.name}.parquet").groupby("unique_id"):
            past, future = np.split(series.y.to_numpy(float), [-h])
            seconds, got = timed(partial(_forecast, series.ds[:-h], past, h))
            errors = [np.abs(got[point] - future).mean() for point in ("median", "mean")]
            inside = (got["lower"] <= future) & (future <= got["upper"])
            scale = np.abs(past[lag:] - past[:-lag]).mean()
            found.append([*np.divide(errors, scale), inside.mean(), 1e3 * seconds])
        median, mean, *rest = np.mean(found, axis=0).tolist()
        row(entry.name, median, mean, entry.reference, *rest)


def _forecast(times, y, horizon):
    return covary.Forecaster().fit(times, y).forecast(horizon)


def many_series():
    """One command on one file, with its start-up, beside a call on all the cores.

    The monthly set includes the command's backtest, which fits every series again.
    """
    heading("Many series", "Set", "covary (s)", "MASE", "Peer", "Peer (s)", "MASE", "Lead")
    for name, peer, seasons, step, h, lag in (
        ("m3_monthly", "AutoETS", 12, "MS", 18, 12),
        ("m4_hourly", "MSTL", [24, 168], "h", 48, 24),
    ):
        table = pd.read_parquet(DATA / "competitions" / f"{name}.parquet")
        future = table.groupby("unique_id").tail(h)
        past = table.drop(future.index)
        scale = past.groupby("unique_id").y.diff(lag).abs().groupby(past.unique_id).mean()
        with tempfile.TemporaryDirectory() as folder:
            past.to_csv(path := f"{folder}/past.csv", index=False)
            words = "--time", "ds", "--target", "y", "--by", "unique_id", "--horizon", h
            words += ("--no-backtest",) * (step == "h")
            mine, printed = timed(partial(command, "-m", "covary", "forecast", path, *words))
        other, theirs = python314.run_peer(
            python314.forecast_panel, peer, {"season_length": seasons}, step, h, past
        )
        cells = []
        for got, column in (
            (pd.read_csv(io.BytesIO(printed), parse_dates=["ds"]), "median"),
            (theirs, peer),
        ):
            both = future.astype({"unique_id": str}).merge(got.astype({"unique_id": str}))
            errors = (both.y - both[column]).abs().groupby(both.unique_id).mean()
            cells.append(float((errors / scale.rename(str)).mean()))
        row(name, mine, cells[0], peer, other, cells[1], ratio(other, mine))


def covariates():
    """Ten origins, a horizon apart, with the covariates' true values for the future."""
    from prophet import Prophet

    def gp(past, future, names):
        X, ahead = (past[names], future[names]) if names else (None, None)
        return covary.Forecaster().fit(past.ds, past.y, X).forecast(len(future), X=ahead)["median"]

    def arima(past, future, names, season):
        """It also gets the squares of measured covariates, as an analyst would give it."""
        X, ahead = (
            np.hstack([own[names], own[[n for n in names if past[n].nunique() > 2]] ** 2])
            for own in (past, future)
        )
        varied = X.std(axis=0) > 0
        X, ahead = ((own - X.mean(axis=0))[:, varied] / X.std(axis=0)[varied] for own in (X, ahead))
        arguments = past.y.to_numpy(), len(future), X, ahead
        return python314.run_peer(
            python314.forecast_series, "AutoARIMA", {"season_length": season}, *arguments
        )[1]

    def prophet(past, future, names):
        model = Prophet()
        for name in names:
            model.add_regressor(name)
        return model.fit(past).predict(future).yhat.to_numpy()

    logging.disable(logging.WARNING)
    models = "covary", "Without covariates", "Regression with ARIMA errors", "Prophet"
    heading("Covariates: mean absolute error (seconds a fit)", "Series", *models)
    for entry in pd.read_csv(DATA / "covariates" / "index.csv").itertuples():
        names, h, found = entry.covariates.split(), entry.horizon, []
        table = pd.read_parquet(DATA / "covariates" / f"{entry.name}.parquet")
        table = table.astype(dict.fromkeys([*names, "y"], float))
        for end in len(table) - h * np.arange(1, 11):
            split = table[:end], table[end : end + h]
            jobs = (
                (gp, names),
                (gp, []),
                (partial(arima, season=entry.season), names),
                (prophet, names),
            )
            with warnings.catch_warnings(action="ignore"):
                results = [timed(partial(job, *split, own)) for job, own in jobs]
            found.append([(np.abs(split[1].y - got).mean(), seconds) for seconds, got in results])
        row(entry.name, *("{:.4g} ({:.2g})".format(*own) for own in np.mean(found, axis=0)))


def share_price():
    from examples.share_price import closing_prices

    days, prices = closing_prices()
    heading("A share price, ten days from 120", "Origins", "MAE", "Naive", "Coverage")
    found = []
    for end in range(120, len(days) - 10, 20):
        model = covary.Forecaster().fit(days[end - 120 : end], prices[end - 120 : end])
        forecast, y = model.predict(days[end : end + 10]), prices[end : end + 10]
        inside = (forecast["lower"] <= y) & (y <= forecast["upper"])
        found.append([abs(y - forecast["mean"]), abs(y - prices[end - 1]), inside])
    row(len(found), *map(float, np.mean(found, axis=(0, 2))))


def state_space():
    from covary.core.dataset import Dataset
    from covary.gp import GP
    from covary.likelihoods import Gaussian

    rng = np.random.default_rng(0)
    t = np.sort(rng.uniform(0, 1e5, 1_000_000))
    y, kernel = (
        np.sin(t) + 0.3 * rng.normal(size=len(t)),
        covary.kernels.Matern(2.0, variance=1.0, nu=1.5),
    )
    model = covary.GPRegressor(
        kernel, method="statespace", noise_std=0.3, mean="zero", optimize=False
    )
    method, problem = (
        covary.methods.StateSpace(),
        (GP(kernel, Gaussian(0.3)), Dataset(t[:, None], y[:, None])),
    )
    jobs = {
        "Likelihood": lambda: method.condition(*problem).log_evidence,
        "The same by `GPRegressor.fit`": lambda: model.fit(t[:, None], y).log_marginal_likelihood_,
        "Likelihood and gradient": lambda: method.objective(*problem)[0],
    }
    heading(
        "A million rows, Matérn-3/2",
        "Job",
        "covary (ms)",
        "celerite2's likelihood",
        "Ratio",
        "Relative gap",
    )
    for name, job in jobs.items():
        [mine], (other, expected) = (
            race(job),
            python314.run_peer(python314.compute_celerite_likelihood, t, y),
        )
        row(name, 1e3 * mine, 1e3 * other, ratio(other, mine), abs(job() / expected - 1))
    heading("Means and variances at as many new points as rows", "Rows", "Milliseconds")
    for n in (100_000, 1_000_000):
        new = rng.uniform(0, t[n - 1], (n, 1))
        row(n, 1e3 * race(partial(model.fit(t[:n, None], y[:n]).predict, new, True))[0])
