"""Dated forecasts with honest intervals."""

import copy
import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from covary import persistence
from covary.compute import Array
from covary.compute.memory import require_memory
from covary.core.archive import restrict_permissions
from covary.core.dataset import ignore_progress, to_float_array
from covary.core.formatting import escape_control_characters, format_names
from covary.core.settings import Settings, check_choice, check_count, check_range
from covary.distributions import Distribution, DistributionMixin
from covary.estimators import summary
from covary.estimators.encoding import Encoding
from covary.estimators.targets import read_targets
from covary.forecast import panel, tables
from covary.forecast.average import Average
from covary.forecast.backtest import Backtest
from covary.forecast.calendar import Calendar
from covary.forecast.points import Points
from covary.forecast.regressors import holiday_calendar
from covary.forecast.series import Columns, Plan, Series, joined
from covary.forecast.times import read_times
from covary.kernels import Kernel, Sum
from covary.training.progress import report_progress

MOST_STEPS = 10_000_000
_BYTES_A_STEP = 30_000
_ORIGINS, _ORIGINS_IN_ALL = 8, 64
_SCALES = {1.0: "linear", 0.5: "square root", 0.0: "logarithmic"}


class Forecaster(Settings, DistributionMixin):
    """Forecasts one series or many from their times and values, in time linear in the rows.

    By default it averages over models of a trend, seasons and short-term variation. Results are
    dictionaries of columns: `time`, `mean`, `std`, the `lower` and `upper` ends of an interval,
    and `median`. With several series they start with `series`.

    Parameters
    ----------
    kernel : Kernel, optional
        One GP with this kernel, in place of the average. Each part of a sum is a component.
    periods : numbers, optional
        The seasons, in place of those found; an empty list means none. Here and in `kernel`, dates
        are counted in the series' steps (12 is a year of monthly rows), and numbers as they are.
    log : bool or "auto"
        Whether to model the logarithm. "auto" weighs it against the square root and the values.
    holidays : str, optional
        A country's ISO code, such as "US", or that of a part of one, such as "DE-BY".
    likelihood : "auto" or "gaussian"
        With "auto", a series that has never been negative is never forecast to be.
    n_threads, verbose
        As in `GPRegressor`.
    """

    kernel: Kernel | None = None
    _: dataclasses.KW_ONLY
    periods: float | Sequence[float] | None = None
    log: bool | str = "auto"
    holidays: str | None = None
    likelihood: str = "auto"
    n_threads: int | None = None
    verbose: bool | str = "auto"

    def __post_init__(self) -> None:
        check_choice("log", self.log, (True, False, "auto"))
        check_choice("likelihood", self.likelihood, ("auto", "gaussian"))
        check_count("n_threads", self.n_threads)
        if not isinstance(self.kernel, Kernel | None):
            raise ValueError(
                f"kernel must be None or come from covary.kernels, not {self.kernel!r}"
            )
        if self.kernel and (self.periods is not None or self.holidays):
            raise ValueError("give a kernel, or periods and holidays, not both")
        if self.holidays is not None:
            holiday_calendar(str(self.holidays))
        self._sources: Sequence[Path] = ()

    def _plan(self, encoding: Encoding | None) -> Plan:
        periods = None if self.periods is None else np.ravel(self.periods).tolist()
        return Plan(
            self.kernel, periods, self.log, self.likelihood == "auto", self.holidays, encoding
        )

    def fit(self, times: Any, y: Any, X: Any = None, by: Any = None) -> Self:
        """Learn from dates or numbers, in any order, and their values; empty values are gaps.

        `X` holds each row's covariates. Rows after the last value may give those of the future.
        `by` holds the name of each row's series. One that cannot be fitted is put in `failed_`.
        """
        (when, zone, spelling), (values, censoring) = read_times(times), read_targets(y)
        if censoring is not None:
            raise ValueError(
                "y has censored values such as <1, which a Forecaster cannot fit; replace them "
                "with numbers, or use GPRegressor"
            )
        values = to_float_array(values)
        if values.shape not in ((len(when),), (len(when), 1)):
            raise ValueError(
                f"y must have a value for each of {len(when):,} times, not shape {values.shape}"
            )
        if np.isinf(values := values.ravel()).any():
            raise ValueError("y has infinite values; make them empty (NaN)")
        if X is not None and self.kernel:
            raise ValueError("covariates go with the default model, not with a kernel of your own")
        _check_filled(when[~np.isnan(values)])
        encoding, inputs, notes = tables.learn_covariates(X, values)
        # A row with no value is kept only for its covariates.
        kept = np.isfinite(when) & ~np.isnan(inputs).any(axis=1)
        plan, notes = self._plan(encoding), [*spelling.notes("time"), *notes]
        with self.computing(), report_progress(self.verbose) as progress:
            if by is None:
                fitted = {
                    "": Series.fit(plan, when[kept], zone, values[kept], inputs[kept], progress)
                }
                failed, by_name = {}, None
            else:
                by_name, rows = tables.groups(by, len(when), kept, ~np.isnan(values))
                results = panel.fit_all(plan, when, zone, values, inputs, rows, progress)
                fitted = {name: own for name, own in results.items() if isinstance(own, Series)}
                failed = {name: str(own) for name, own in results.items() if name not in fitted}
        if not fitted:
            raise ValueError(
                f"no series can be fitted; for one, {next(iter(failed.values()), 'it is empty')}"
            )
        self._series: Mapping[str, Series] = fitted
        self._by, self._encoding, self._spelling = by_name, encoding, spelling
        self.failed_, self._notes = failed, notes
        return self

    @property
    def _all(self) -> Mapping[str, Series]:
        if not hasattr(self, "_series"):
            raise ValueError("this Forecaster is not fitted yet; call fit first")
        return self._series

    @property
    def _one(self) -> Series:
        if self._all and self._by is not None:
            raise ValueError("this is for one series; pick one with model.series_[name]")
        return self._all[""]

    @property
    def series_(self) -> dict[str, Self]:
        """After a fit with `by`, a `Forecaster` of each series."""
        models = {name: copy.copy(self) for name in self._all if self._by is not None}
        for name, model in models.items():
            model._series, model._by, model.failed_ = {"": self._series[name]}, None, {}
        return models

    @property
    def notes_(self) -> list[str]:
        """How times were read, what was left out, and which series failed."""
        own = [
            f"{name}: {note}" if name else note for name, s in self._all.items() for note in s.notes
        ]
        failures = [f"{name} has no forecast: {why}." for name, why in self.failed_.items()]
        return [*self._notes, *failures, *own]

    @property
    def calendar_(self) -> Calendar:
        return self._one.calendar

    @property
    def times_(self) -> Array:
        return self._one.times

    @property
    def y_(self) -> Array:
        return self._one.y

    @property
    def kernel_(self) -> Kernel:
        """The kernel of time; by default, that of the likeliest of the models averaged."""
        return Sum(list(self._one.model.kernels()[0].values())).to_read_only()

    @property
    def log_(self) -> bool:
        """Whether the logarithm outweighs the values. Components are then factors."""
        return self._one.model.log

    @property
    def seasons_(self) -> dict[str, float]:
        """The period of each season that was given or is borne out, in steps."""
        model = self._one.model
        if self.periods is not None and isinstance(model, Average):
            return {season.name: season.period for season in model.observed.design.seasons}
        return self._one.seasons

    @property
    def periods_(self) -> list[float]:
        """The seasons' periods, shortest first, in the units of `periods`."""
        return sorted(period * self.calendar_.unit for period in self.seasons_.values())

    def future(self, horizon: int) -> Array:
        """Return the next times in the series' calendar."""
        return self._one.calendar.times(self._steps(horizon))

    def _steps(self, horizon: int) -> Array:
        check_count("horizon", horizon)
        check_range("horizon", horizon, 1, MOST_STEPS // len(self._all), "[]")
        require_memory(_BYTES_A_STEP * horizon, f"{horizon:,} steps", "use a shorter horizon")
        return np.arange(1, horizon + 1)

    def _ahead(self, horizon: int, X: Any) -> dict[str, Points]:
        steps, ahead = self._steps(horizon), {}
        given = tables.future_covariates(self._encoding, X, self._by, list(self._all), horizon)
        for name, series in self._all.items():
            try:
                ahead[name] = series.at(series.calendar.times(steps), given.get(name))
            except ValueError as error:
                raise ValueError(f"for {name!r}, {error}" if name else str(error)) from None
        return ahead

    def _of_each(
        self,
        work: Callable[[Any], Columns],
        items: Sequence[Any],
        stage: str,
        *,
        lenient: bool = False,
    ) -> Columns:
        """Join the tables of each series' item. If `lenient`, failures are passed over."""
        with self.computing(), report_progress(self._by is not None and self.verbose) as progress:
            results = dict(zip(self._all, panel.each(work, items, progress, stage), strict=True))
        errors = [own for own in results.values() if isinstance(own, ValueError)]
        if errors and (not lenient or len(errors) == len(results)):
            raise errors[0]
        found = {name: own for name, own in results.items() if not isinstance(own, ValueError)}
        if self._by is None:
            return found[""]
        names = np.repeat(
            np.array(list(found), dtype=object), [len(own["time"]) for own in found.values()]
        )
        return {"series": names, **joined(list(found.values()))}

    def forecast(self, horizon: int, level: float = 0.95, X: Any = None) -> Columns:
        """Predict the next `horizon` observations. `X` holds their covariates, in order of time.

        For several series, it has the column that was `by`, or runs through them in turn.
        """
        items = [(self._all[name], points) for name, points in self._ahead(horizon, X).items()]
        return self._of_each(lambda item: item[0].predicted(item[1], level), items, "Forecasting")

    def sample(
        self, horizon: int, n_samples: int = 1000, X: Any = None, *, random_state: Any = 0
    ) -> Array:
        """Return joint draws of the next observations: a row for each of `forecast`'s."""
        check_count("n_samples", n_samples)
        ahead, rng = self._ahead(horizon, X), np.random.default_rng(random_state)
        size = n_samples * (horizon * len(ahead) + 1000)
        require_memory(48.0 * size, f"{n_samples:,} draws", "ask for fewer")
        with self.computing():
            return np.vstack(
                [self._all[n].model.draws(own, n_samples, rng) for n, own in ahead.items()]
            )

    def _points(self, times: Any, X: Any) -> Points:
        series = self._one
        when = read_times(times, series.calendar.zone is None, self._spelling).values
        _check_filled(when)
        return series.at(
            when, tables.future_covariates(self._encoding, X, None, [""], len(when)).get("")
        )

    def predict(self, times: Any, level: float = 0.95, X: Any = None) -> Columns:
        """Predict an observation at any times, past or future."""
        with self.computing():
            return self._one.predicted(self._points(times, X), level)

    def predict_distribution(self, X: Any, *, covariates: Any = None) -> Distribution:
        """Return the distribution of an observation at each of the times X."""
        with self.computing():
            return self._one.model.distribution(self._points(X, covariates))

    def fill_gaps(self, level: float = 0.95) -> Columns:
        """Predict the times in the calendar that the series skips."""

        def filled(series: Series) -> Columns:
            steps = np.round(series.calendar.steps(series.times)).astype(np.int64)
            check_range("the number of steps in the series", -steps[0], 0, MOST_STEPS)
            times = series.calendar.times(np.setdiff1d(np.arange(steps[0], 0), steps))
            return series.predicted(series.at(times), level)

        return self._of_each(filled, list(self._all.values()), "Filling gaps")

    def components(
        self, times: Any = None, level: float = 0.95, X: Any = None
    ) -> dict[str, Columns]:
        """Return each component, by default at the series' own times.

        Their means add up to the series' mean. If `log_`, they are factors, and their medians,
        which are given as `mean`, multiply to its median.
        """
        with self.computing():
            return self._one.components(
                self._points(self.times_ if times is None else times, X), level
            )

    def backtest(self, horizon: int, n_origins: int | None = None) -> Backtest:
        """Forecast `horizon` steps from each of some earlier origins, in the last third or so.

        Structure and parameters are learned afresh from the rows before the first origin. By
        default there are 8 origins, or for many series as few as one each.
        """
        self._steps(horizon)
        check_count("n_origins", n_origins)
        count = n_origins or min(_ORIGINS, -(-_ORIGINS_IN_ALL // len(self._all)))
        plan, several = self._plan(self._encoding), self._by is not None
        with report_progress(not several and self.verbose) as shown:
            progress = ignore_progress if several else shown

            def tested(series: Series) -> Columns:
                columns = series.backtest(plan, horizon, count, progress)
                return {"seasonal_naive": columns["naive"]} | columns if several else columns

            return Backtest(
                self._of_each(tested, list(self._all.values()), "Backtesting", lenient=True)
            )

    def summary(self) -> str:
        """Return what was found in the series."""
        if self._all and self._by is not None:
            names = format_names(list(self._all))
            rows = sum(len(series.y) for series in self._all.values())
            lines = [f"Forecaster on {rows:,} rows of {len(self._all):,} series: {names}"]
            shown = len(self._notes) + len(self.failed_) + 10
            hidden = len(self.notes_) - shown
            more = [f"And {hidden:,} more notes."] if hidden > 0 else []
            return escape_control_characters("\n".join([*lines, *self.notes_[:shown], *more]))
        model = self._one.model
        scales = model.scales if isinstance(model, Average) else {0.0 if model.log else 1.0: 1.0}
        weighed = [
            f"{_SCALES[p]} ({w:.0%})" if w < 1 else _SCALES[p] for p, w in scales.items() if w
        ]
        parts, noise = model.kernels()
        lines = [
            f"Forecaster on {len(self.y_):,} rows, with a step of {self.calendar_}",
            f"Scale: {', '.join(weighed)}",
            f"Seasons: {', '.join(f'{period:.5g}' for period in self.periods_) or 'none'}",
        ]
        if isinstance(model, Average):
            if others := [own.name for own in model.observed.design.regressors]:
                lines.append(f"Also: {', '.join(others)}")
            lines.append(f"It is an average of {len(model.z)} models. The likeliest has:")
        lines += [f"Kernel, {name}: {_without_bounds(part)!r}" for name, part in parts.items()]
        outcome = [] if isinstance(model, Average) else summary.describe_fit_result(model.fitted)
        return escape_control_characters(
            "\n".join([*lines, f"Noise: {noise:.4g}", *outcome, *self.notes_])
        )

    def _repr_html_(self) -> str | None:
        return (
            summary.format_html(self.summary(), [], np.empty(0))
            if hasattr(self, "_series")
            else None
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, which holds the series, and which `covary.load` opens."""
        self._all  # noqa: B018
        with restrict_permissions(self._sources):
            persistence.save(self, path)


def _check_filled(times: Array) -> None:
    if missing := np.count_nonzero(~np.isfinite(times)):
        raise ValueError(f"{missing:,} times are empty or infinite; leave those rows out")


def _without_bounds(kernel: Kernel) -> Kernel:
    return kernel.replace_parameters({"bounds": None, "fixed": ()} for _ in kernel.get_terms())
