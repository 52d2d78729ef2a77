"""Rolling backtests, beside repeating the last value and the last season."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from covary.compute import Array
from covary.core.formatting import format_count, format_number
from covary.inspection.scores import Scores
from covary.inspection.verdict import Verdict, on_coverage

_SIGNIFICANCE = 0.05


@dataclass(frozen=True)
class Backtest:
    """Forecasts from several origins, end to end.

    Attributes
    ----------
    columns : `origin` (counted from 0), `time`, `observed`, the forecast's columns, `naive`, and
        if there is a season `seasonal_naive`. With several series, also `series`.
    """

    columns: dict[str, Array]

    @property
    def scores(self) -> Scores:
        own, scores = self.columns, {}
        for model, column in (("gp", "mean"), ("naive",) * 2, ("seasonal_naive",) * 2):
            if column in own:
                errors = own["observed"] - own[column]
                scores[model] = {
                    "mae": float(np.abs(errors).mean()),
                    "rmse": float(np.sqrt(np.mean(errors**2))),
                }
        inside = (own["lower"] <= own["observed"]) & (own["observed"] <= own["upper"])
        scores["gp"]["coverage_95"] = float(inside.mean())
        return scores

    def _beyond_luck(self, baseline: str) -> bool:
        """A one-sided t test, over the stretches, of the gain as a share of the series' errors."""
        own = self.columns
        series = np.unique(own.get("series", 0 * own["origin"]), return_inverse=True)[1]
        stretch = np.unique(series * len(series) + own["origin"], return_inverse=True)[1]
        ours, theirs = (np.abs(own["observed"] - own[name]) for name in ("mean", baseline))
        usual = np.bincount(series, ours + theirs) / np.bincount(series) + 1e-300
        gains = np.bincount(stretch, (theirs - ours) / usual[series]) / np.bincount(stretch)
        # Stretches that overlap share their errors, and count as fewer.
        times = np.unique(own["time"], return_inverse=True)[1]
        count = len(gains) * len(np.unique(series * len(series) + times)) / len(series)
        if len(gains) < 2 or count <= 1:
            return False
        error = gains.std(ddof=1) / np.sqrt(count)
        return bool(gains.mean() > special.stdtrit(len(gains) - 1, 1 - _SIGNIFICANCE) * error)

    @property
    def verdict(self) -> Verdict:
        own, scores = self.columns, self.scores
        origins = len(set(zip(own.get("series", own["origin"]), own["origin"], strict=True)))
        ours = scores.pop("gp")
        baseline = min(scores, key=lambda name: scores[name]["mae"])
        repeated = "value" if baseline == "naive" else "season"
        # Errors from one origin go together, so each origin counts as only a few rows.
        trust = on_coverage(ours["coverage_95"], min(len(own["origin"]), 4 * origins))
        reasons = (
            f"From {format_count(origins, 'earlier starting point')}, its mean error was "
            f"{format_number(ours['mae'])}, against "
            f"{format_number(scores[baseline]['mae'])} for repeating the "
            f"last {repeated}. {trust}"
        )
        if ours["mae"] >= 0.95 * scores[baseline]["mae"]:
            return Verdict(False, "The forecast does not beat a naive one.", reasons)
        if not all(map(self._beyond_luck, scores)):
            return Verdict(
                False, "The forecast does not beat a naive one by more than luck could.", reasons
            )
        return Verdict(True, "The forecast beats naive ones.", reasons)


def naive_forecasts(x: Array, y: Array, ahead: Array, period: float | None) -> dict[str, Array]:
    """From sorted rows, forecast the steps `ahead`."""
    forecasts = {"naive": np.full(len(ahead), y[-1])}
    if period:
        forecasts["seasonal_naive"] = np.interp(
            ahead - np.ceil((ahead - x[-1]) / period) * period, x, y
        )
    return forecasts
