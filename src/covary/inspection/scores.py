"""Predictions of rows that a model has not seen, beside those of the simplest models."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special
lazy from sklearn.linear_model import LogisticRegression
lazy from sklearn.preprocessing import StandardScaler

from covary.compute import Array
from covary.core.dataset import Dataset, combine_censoring
from covary.distributions import Distribution, Predictive
from covary.estimators.scoring import compute_discordances
from covary.likelihoods import CensoredGaussian, Gaussian
from covary.means import fit_mean

Scores = dict[str, dict[str, float]]
Predictions = dict[str, Array]
ByRow = Mapping[str, Array]

LEVELS = np.array([0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95])
_BASELINE_ROWS = 20_000


@dataclass(frozen=True)
class Assessment:
    """One target's true values, and each model's predictions of them; ours is "gp".

    Those of numbers are `mean`, `log_density`, and the `lower` and `upper` ends at each of LEVELS.
    With `censoring` they also have `discordance`, and `below`, the probability of at most `y`.
    Those of labels are `probabilities`, for each of `classes`. `index` is each row's place in its
    table, and rows of one of the `units` are not independent.
    """

    y: Array
    index: Array
    models: dict[str, Predictions]
    classes: Array | None = None
    weights: Array | None = None
    units: Array | None = None
    censoring: Array | None = None

    @classmethod
    def joined(cls, parts: list[Assessment]) -> Assessment:
        models = {
            name: {key: np.concatenate([part.models[name][key] for part in parts]) for key in own}
            for name, own in parts[0].models.items()
        }
        weights = [part.weights for part in parts if part.weights is not None]
        y, index = np.concatenate([p.y for p in parts]), np.concatenate([p.index for p in parts])
        flags = [part.censoring for part in parts if part.censoring is not None]
        joined = cls(
            y, index, models, parts[0].classes, np.concatenate(weights) if weights else None
        )
        return replace(joined, censoring=np.concatenate(flags) if flags else None)

    def drop_censored(self) -> Assessment:
        """Return the predictions of the observed values alone, for tables and pictures of rows."""
        if self.censoring is None:
            return self
        rows = self.censoring == 0
        models = {"gp": {key: values[rows] for key, values in self.models["gp"].items()}}
        return Assessment(self.y[rows], self.index[rows], models)

    @property
    def loss_name(self) -> str:
        """The key of the main score."""
        if self.censoring is not None:
            return "concordance"
        return "rmse" if self.classes is None else "log_loss"

    def average(self, values: Array) -> Any:
        return np.average(values, axis=0, weights=self.weights)

    def losses(self, name: str) -> Array:
        """Return each row's squared error; its log loss; or with censoring, its discordance."""
        own = self.models[name]
        if self.censoring is not None:
            return own["discordance"]
        if self.classes is None:
            return np.asarray((self.y - own["mean"]) ** 2)
        return _log_losses(own["probabilities"], self.classes, self.y)

    def explained(self, baseline: str) -> float:
        """Return the share of a baseline's loss that ours is rid of."""
        return float(
            1 - self.average(self.losses("gp")) / (self.average(self.losses(baseline)) + 1e-300)
        )

    @property
    def plain(self) -> str:
        """The baseline that reads no column."""
        return "mean" if self.classes is None else "shares"

    @property
    def n_units(self) -> int:
        return len(self.y if self.units is None else np.unique(self.units))

    def beats(self, baseline: str) -> bool:
        """Whether our loss is lower by a fiftieth, and by two standard errors over the units.

        A few large targets swamp squared errors, so a clear gain in absolute errors also counts.
        """
        theirs, ours = self.losses(baseline), self.losses("gp")
        clear = self._is_positive(theirs - ours) or (
            self.loss_name == "rmse" and self._is_positive(np.sqrt(theirs) - np.sqrt(ours))
        )
        return clear and self.explained(baseline) > 0.02

    def _is_positive(self, gains: Array) -> bool:
        gain, degrees = self.average(gains), max(self.n_units - 1, 1)
        shares = np.ones(len(gains)) if self.weights is None else self.weights
        deviations = (gains - gain) * shares / shares.sum()
        if self.units is not None:
            deviations = np.bincount(self.units, deviations)
        error = np.linalg.norm(deviations) * np.sqrt(1 + 1 / degrees)
        return bool(gain > special.stdtrit(degrees, 0.977) * error)

    def coverage(self, name: str = "gp", rows: Array | slice = slice(None)) -> Array:
        """Return the share of some rows that lie inside the interval at each of LEVELS.

        A censored row counts by the model's probability of that (Haider et al. 2020).
        """
        own, y = self.models[name], self.y[:, None]
        inside = (own["lower"] <= y) & (y <= own["upper"])
        if self.censoring is not None:
            tail = np.where(self.censoring > 0, 1 - own["below"], own["below"])[:, None] + 1e-300
            fractions = np.clip(tail - (1 - LEVELS) / 2, 0, LEVELS) / tail
            inside = np.where(self.censoring[:, None], fractions, inside)
        inside = inside[rows]
        return np.asarray(
            np.average(inside, 0, None if self.weights is None else self.weights[rows])
        )

    @property
    def scores(self) -> Scores:
        if not len(self.y):
            return {"gp": {}}
        if self.classes is not None:
            return {
                name: label_scores(own["probabilities"], self.classes, self.y, self.weights)
                for name, own in self.models.items()
            }
        return {
            name: {
                self.loss_name: math.sqrt(loss) if self.censoring is None else 1 - loss,
                "log_density": float(self.average(own["log_density"])),
                "coverage_95": float(self.coverage(name)[-1]),
            }
            for name, own in self.models.items()
            for loss in [float(self.average(self.losses(name)))]
        }


def _log_losses(probabilities: Array, classes: Array, y: Array) -> Array:
    given = (probabilities * (y[:, None] == classes)).sum(axis=1)
    return np.asarray(-np.log(np.maximum(given, 1e-15)))


def label_scores(
    probabilities: Array, classes: Array, y: Array, weights: Array | None = None
) -> dict[str, float]:
    """Return the log loss, the accuracy, and the calibration error.

    That is the gap between confidence and accuracy, averaged over ten equal groups by confidence.
    """
    confidence, right = probabilities.max(axis=1), y == classes[probabilities.argmax(axis=1)]
    edges = np.quantile(confidence, np.linspace(0.1, 0.9, 9))
    shares = np.full(len(y), 1 / len(y)) if weights is None else weights / weights.sum()
    gaps = np.bincount(np.searchsorted(edges, confidence), shares * (confidence - right))
    return {
        "log_loss": float(shares @ _log_losses(probabilities, classes, y)),
        "accuracy": float(np.average(right, weights=weights)),
        "calibration_error": float(np.abs(gaps).sum()),
    }


def _describe_numbers(
    target: Distribution, y: Array, censoring: Array | None, weights: Array | None
) -> Predictions:
    """Return the predictions at the rows where `y` is not missing."""
    rows, y = ~np.isnan(y), np.where(np.isnan(y), target.mean, y)
    lower, upper = np.transpose([target.interval(level, False) for level in LEVELS], (1, 2, 0))
    columns = {"mean": target.mean, "lower": lower, "upper": upper}
    columns["log_density"] = target.log_likelihood(y, censoring)
    columns = {key: values[rows] for key, values in columns.items()}
    if censoring is not None and rows.any():
        median = target.quantile(0.5)[rows]
        columns["discordance"] = compute_discordances(y[rows], censoring[rows], median, weights)
        columns["below"] = target.cdf(y)[rows]
    return columns


def _fit_tobit_model(mean: str, X: Array, y: Array, by_row: ByRow, X_test: Array) -> Predictive:
    """Return the prediction of a constant or linear `mean`, fitted to censored targets."""
    sample = np.random.default_rng(0).permutation(len(y))[:_BASELINE_ROWS]
    rows = Dataset(X, y[:, None], weight=by_row.get("sample_weight"), censoring=by_row["censored"])
    scaler, width = StandardScaler().fit(X[sample]), None if mean == "linear" else 0
    design, new_design = (
        np.column_stack([np.ones(len(part)), scaler.transform(part)[:, :width]])
        for part in (X[sample], X_test)
    )
    coefficients, variance = CensoredGaussian().fit_linear(rows[sample], design)
    return Predictive(Gaussian(math.sqrt(variance)), new_design @ coefficients, 0 * X_test[:, 0])


def _plain_model(mean: str, X: Array, y: Array, by_row: ByRow, X_test: Array) -> Predictive:
    """Return a least-squares fit's prediction for one unit of exposure."""
    exposure = by_row.get("exposure", np.ones(len(y)))
    weights = by_row.get("sample_weight", np.ones(len(y)))
    fitted = fit_mean(mean, X, (y / exposure)[:, None], weights * exposure)
    noise = np.average((y - exposure * fitted(X)[:, 0]) ** 2 / exposure, weights=weights)
    least = 1e-12 * (float(np.abs(y).max()) or 1.0)
    return Predictive(
        Gaussian(math.sqrt(noise) + least), fitted(X_test)[:, 0], np.zeros(len(X_test))
    )


def _plain_probabilities(
    X: Array, y: Array, weights: Array | None, X_test: Array, classes: Array
) -> dict[str, Predictions]:
    shares = np.average(y[:, None] == classes, 0, weights)
    firsts = np.unique(y, return_index=True)[1]
    sample = np.union1d(firsts, np.random.default_rng(0).permutation(len(y))[:_BASELINE_ROWS])
    scaler, weights = StandardScaler().fit(X[sample]), None if weights is None else weights[sample]
    with warnings.catch_warnings(action="ignore"):
        linear = LogisticRegression().fit(
            scaler.transform(X[sample]), y[sample].astype(str), weights
        )
    predicted = linear.predict_proba(scaler.transform(X_test))
    return {
        "shares": {"probabilities": np.tile(shares, (len(X_test), 1))},
        "linear": {"probabilities": predicted @ (linear.classes_[:, None] == classes.astype(str))},
    }


def assess(
    model: Any,
    X: Any,
    y: Any,
    by_row: ByRow | None = None,
    training: tuple[Any, Array, ByRow] | None = None,
    classes: Any = None,
) -> list[Assessment]:
    """Assess each target on rows X. The `training` X, y and by_row, if given, fit the baselines."""
    y, (weights, exposure) = np.asarray(y), map((by_row or {}).get, ("sample_weight", "exposure"))
    if training:
        known, new = (model.encode(table, training=True) for table in (training[0], X))
    if hasattr(model, "classes_"):
        classes = model.classes_ if classes is None else classes
        found = {
            "gp": {"probabilities": model.predict_proba(X) @ (model.classes_[:, None] == classes)}
        }
        if training:
            found |= _plain_probabilities(
                known, training[1], training[2].get("sample_weight"), new, classes
            )
        return [Assessment(y, np.arange(len(y)), found, classes, weights)]
    inputs, assessments = model.encode(X), []
    targets = y.astype(float).reshape(len(inputs), -1)
    is_censored = "censored" in (by_row or {}) or bool(training and "censored" in training[2])
    flags = combine_censoring((by_row or {}).get("censored"), None, targets)
    for i, values in enumerate(targets.T):
        rows, censoring = ~np.isnan(values), flags[:, i] if is_censored else None
        with model.computing():
            models = {"gp": model.gps_[i].predict_distribution(inputs, exposure)}
        if training:
            models |= _fit_baselines(known, *training[1:], i, new, exposure)
        row_weights = None if weights is None else weights[rows]
        found = {n: _describe_numbers(m, values, censoring, row_weights) for n, m in models.items()}
        assessment = Assessment(values[rows], np.flatnonzero(rows), found, None, row_weights)
        if censoring is not None and rows.any():
            assessment = replace(assessment, censoring=censoring[rows])
        assessments.append(assessment)
    return assessments


def _fit_baselines(
    X: Array, y: Array, by_row: ByRow, target: int, X_test: Array, exposure: Array | None
) -> dict[str, Predictive]:
    """Return the mean's and a linear model's predictions of the column `target` of `y`."""
    targets, fit_model = np.reshape(y, (len(X), -1)), _plain_model
    if "censored" in by_row:
        flags = combine_censoring(by_row["censored"], None, targets)[:, target]
        by_row = {**by_row, "censored": flags}
        fit_model = _plain_model if "exposure" in by_row else _fit_tobit_model
    rows = ~np.isnan(targets[:, target])
    by_row = {name: values[rows] for name, values in by_row.items()}
    models = {
        name: fit_model(mean, X[rows], targets[rows, target], by_row, X_test)
        for name, mean in (("mean", "constant"), ("linear", "linear"))
    }
    return {n: m if exposure is None else m.apply_exposure(exposure) for n, m in models.items()}
