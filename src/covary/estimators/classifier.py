"""Gaussian process classification."""

import dataclasses
import os
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, Self, cast

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets

from covary.auto.config import FitConfig
from covary.auto.fit import fit_classes
from covary.calibration.conformal import fit_rescaling
from covary.calibration.label_link import expand_classes
from covary.compute import Array
from covary.core.dataset import Dataset
from covary.core.settings import check_choice
from covary.estimators import shapley
from covary.estimators.base import GPEstimator
from covary.estimators.classes import (
    compute_class_weights,
    deduplicate_labels,
    encode_indices,
    encode_one_hot,
    order_classes,
)
from covary.estimators.inputs import build_stream, filter_rows, fit_weight_scale
from covary.estimators.lazy_predictions import map_predictions
from covary.estimators.targets import get_target_names, validate_class_labels
from covary.inference import Method
from covary.io.frames import is_dask
from covary.kernels import Kernel
from covary.likelihoods import Bernoulli, Gaussian, Likelihood, Multiclass, Ordinal
from covary.model.outputs import Outputs

LIKELIHOODS = ("auto", "bernoulli", "multiclass", "ordinal")
MAX_CLASSES = 200


class GPClassifier(ClassifierMixin, GPEstimator):
    """Calibrated class probabilities, for labels of any kind and up to 200 classes.

    The default and "vecchia" regress on 0/1 labels, and calibrate on leave-one-out predictions.
    Otherwise the model is a variational posterior under a logistic or softmax likelihood.

    Parameters
    ----------
    likelihood : "auto", "bernoulli", "multiclass" or "ordinal"
        "bernoulli" and "multiclass" select the variational posterior. "ordinal" is a cumulative
        logit model, for classes in the order of `classes_`.
    class_weight : "balanced", or a mapping from labels to weights, optional
        Each class's probability is multiplied by its weight, and then normalised.
    monotonic_cst : for two classes, constraints on the second one's probability, optional

    The other parameters are those of `GPRegressor`.
    """

    __metadata_request__fit: ClassVar = {"groups": False}

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        method: str | Method = "auto",
        likelihood: str = "auto",
        class_weight: Any = None,
        monotonic_cst: Any = None,
        mean: Any = "constant",
        coordinates: Sequence[str | int] | None = None,
        optimize: bool = True,
        device: str = "cpu",
        n_threads: int | None = None,
        random_state: Any = 0,
        verbose: bool | str = "auto",
        checkpoint: str | os.PathLike[str] | None = None,
        time_limit: float | None = None,
    ) -> None:
        self.kernel = kernel
        self.method = method
        self.likelihood = likelihood
        self.class_weight = class_weight
        self.monotonic_cst = monotonic_cst
        self.mean = mean
        self.coordinates = coordinates
        self.optimize = optimize
        self.device = device
        self.n_threads = n_threads
        self.random_state = random_state
        self.verbose = verbose
        self.checkpoint = checkpoint
        self.time_limit = time_limit

    def _uses_default_kernel(self) -> bool:
        config = FitConfig(None, self.method, Gaussian(), self.mean, self.optimize)
        return self.likelihood in ("auto", "ordinal") and config.is_default

    def fit(self, X: Any, y: Any = None, *, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit to (rows, columns) `X` and (rows,) labels `y`. Ctrl-C keeps the best model so far.

        For `sample_weight` and `groups`, see `GPRegressor.fit`.
        """
        check_choice("likelihood", self.likelihood, LIKELIHOODS)
        with self._run_fit() as context:
            input_data = self._open_data(X, y, sample_weight=sample_weight, groups=groups)
            table, source = (
                self._validate_table(input_data.X, reset=True),
                input_data.streamed_source,
            )
            labels, has_label = validate_class_labels(input_data.y, len(table))
            table, keep_mask, by_row = filter_rows(table, has_label, input_data.by_row, self._notes)
            labels, weight = labels[keep_mask], by_row.get("sample_weight")
            if labels.dtype == object and not isinstance(labels[0], str):
                labels = np.array(labels.tolist())
            self.target_names_ = input_data.target_names or get_target_names(input_data.y, 1)
            # Any two float values are valid labels, even if they are not integers.
            if labels.dtype.kind != "f" or len(np.unique(labels)) > 2:
                check_classification_targets(labels)
            self.classes_ = np.unique(labels)
            if source:
                declared = any(
                    source.schema[name].declared
                    for name in source.target_names
                    if name in source.schema
                )
                self.classes_ = deduplicate_labels(source.survey.labels, declared)
            schema = input_data.source.schema if input_data.source else {}
            self.classes_ = order_classes(
                self.classes_,
                y,
                schema.get(self.target_names_[0]),
                is_ordinal=self.likelihood == "ordinal",
            )
            class_count, max_classes = (
                len(self.classes_),
                2 if self.likelihood == "bernoulli" else MAX_CLASSES,
            )
            if not 2 <= class_count <= max_classes:
                raise ValueError(
                    f"y has {class_count:,} class{'es' if class_count > 1 else ''}, and this "
                    f"classifier needs 2 to {max_classes}; check the target column, or merge rare "
                    "classes"
                )
            is_binary = class_count == 2 and self.likelihood != "multiclass"
            if self.monotonic_cst is not None and not is_binary:
                raise ValueError(
                    f"monotonic_cst needs two classes and one latent function; y has {class_count} "
                    f"classes, and likelihood is {self.likelihood!r}"
                )
            indicators = encode_one_hot(self.classes_, is_binary, labels)
            weight_scale = fit_weight_scale(weight, indicators, self._notes)
            if weight is not None:
                by_row["sample_weight"] = weight_scale.to_exponents(weight)
            frequencies = np.average(expand_classes(indicators), 0, by_row.get("sample_weight"))
            class_weights = compute_class_weights(self.class_weight, self.classes_, frequencies)
            likelihood: Likelihood = Bernoulli() if is_binary else Multiclass()
            encode_labels = partial(encode_one_hot, self.classes_, is_binary)
            if is_ordinal := self.likelihood == "ordinal" and not is_binary:
                likelihood = Ordinal.from_frequencies(frequencies + 0.5 / len(labels))
                encode_labels = partial(encode_indices, self.classes_)
            inputs = self._fit_encoding(table, indicators, by_row, input_data)
            targets = encode_labels(labels) if is_ordinal else indicators
            rows = weight_scale.convert_weights(Dataset(inputs, targets, weight=weight))
            config = self._build_config(likelihood)
            context = dataclasses.replace(
                context, checkpoint=self._create_checkpoint([rows], source)
            )
            rows = build_stream(
                self.encoding_,
                rows,
                source,
                context.checkpoint,
                lambda block: {"y": encode_labels(block.y)},
                weight_scale,
            )
            with context.stop.catch_interrupts():
                may_regress = self.likelihood in ("auto", "ordinal") and not is_ordinal
                fitted = fit_classes(config, rows, context, may_regress=may_regress)
                fitted = fitted.replace_calibration(class_weights=class_weights)
                self._finish_fit(Outputs([fitted]), rows.X, context)
        return self

    def calibrate(self, X: Any, y: Any) -> Self:
        """Fit the probabilities' sharpness and base rates again, to recent or held-out rows.

        The GP is unchanged, and a later call replaces this one.
        """
        inputs = self.encode(X)
        labels, has_label = validate_class_labels(y, len(inputs))
        if not has_label.any():
            raise ValueError("y is missing in every row")
        try:
            indicators = encode_one_hot(self.classes_, False, labels[has_label])
        except KeyError as error:
            raise ValueError(
                f"y has the label {error}, and the classes are {self.classes_[:20].tolist()}"
            ) from None
        with self.computing():
            probabilities = self._gps[0].without_corrections.predict_response(inputs[has_label])
            rescaling = fit_rescaling(probabilities, indicators)
        self._outputs = Outputs([self._gps[0].replace_calibration(rescaling=rescaling)])
        return self

    def predict_proba(self, X: ArrayLike) -> Array:
        """Return (rows, classes) probabilities, in the order of `classes_`."""
        if is_dask(X):
            return cast(
                Array,
                map_predictions(
                    self, X, GPClassifier.predict_proba, np.empty((0, len(self.classes_)))
                ),
            )
        inputs = self.encode(X)
        with self._select_moments_context(inputs):
            return self._gps[0].predict_response(inputs)

    def predict(self, X: ArrayLike) -> Array:
        """Return the most probable label of each row."""
        if is_dask(X):
            return cast(Array, map_predictions(self, X, GPClassifier.predict, self.classes_[:0]))
        class_indices = self.predict_proba(X).argmax(axis=1)
        labels: Array = self.classes_[class_indices]
        return labels

    def predict_latent(self, X: ArrayLike) -> tuple[Array, Array]:
        """Return the latent function's mean and variance: (rows,) for two classes, else by class.

        Where classes overlap the variance is small, and where the model is uncertain it is large.
        The units are log odds, or those of the 0/1 labels if the model regresses on them.
        """
        inputs = self.encode(X)
        with self.computing():
            mean, variance, *_ = self._gps[0].predict_latent(inputs)
        variance = np.broadcast_to(variance, mean.shape).copy()
        return (mean[:, 0], variance[:, 0]) if mean.shape[1] == 1 else (mean, variance)

    def explain(self, X: Any, background: Any = None) -> dict[str, Array]:
        """Return the `baseline` and each column's Shapley contribution, which sum to probabilities.

        Each has shape (rows, classes); for two classes (rows,), for the second class. The baseline
        is the average over `background`, by default the training rows.
        """
        contributions = shapley.compute_column_contributions(self, self.encode(X), background)
        return {
            name: values[:, 1] if len(self.classes_) == 2 else values
            for name, values in contributions.items()
        }

    def predict_columns(self, X: ArrayLike) -> dict[str, Array]:
        """Return what `covary predict` adds to a table: the label, and each class's probability."""
        probabilities = self.predict_proba(X)
        by_class = {
            f"probability_{label}": p
            for label, p in zip(self.classes_, probabilities.T, strict=True)
        }
        return {"label": self.classes_[probabilities.argmax(axis=1)], **by_class}
