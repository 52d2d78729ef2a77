"""Gaussian process regression."""

import copy
import dataclasses
import os
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin
from sklearn.utils.validation import check_array

from covary.auto.config import FitConfig
from covary.auto.default_kernel import build_matern_kernel
from covary.auto.derivatives import fit_with_gradients
from covary.auto.outputs import OUTPUTS, fit_outputs
from covary.auto.plan import require_streaming
from covary.auto.recalibrate import fit_conformal
from covary.compute import Array, factor
from covary.compute.memory import require_memory
from covary.core.dataset import Dataset, combine_censoring, to_float_array, validate_row_values
from covary.core.parameters import ParameterSpace, Scales
from covary.core.settings import check_choice, check_count, check_range
from covary.core.weights import WeightScale
from covary.distributions import (
    Distribution,
    DistributionMixin,
    Independent,
    Predictive,
    broadcast_targets,
)
from covary.estimators import shapley, sobol
from covary.estimators.background import Background
from covary.estimators.base import GPEstimator
from covary.estimators.draws import (
    SampledFunctions,
    parse_regions,
    require_draw_memory,
    sample_joint,
)
from covary.estimators.encoding import Encoding
from covary.estimators.gradients import compute_gradients, to_input_derivatives, validate_y_gradient
from covary.estimators.inputs import build_stream, filter_rows, fit_weight_scale
from covary.estimators.lazy_predictions import map_predictions, select_columns
from covary.estimators.observations import (
    adapt_likelihood,
    build_likelihood,
    clip_to_bounds,
    parse_bounds,
    require_observations,
)
from covary.estimators.scoring import compute_concordance, compute_r2
from covary.estimators.targets import (
    TrainingData,
    compute_known_variances,
    expand_with_nan,
    extract_target,
    find_target_order,
    get_target_names,
    infer_target_schema,
    read_targets,
    validate_numeric_targets,
)
from covary.inference import Method, Vecchia
from covary.inference.posterior import require_covariance_memory
from covary.io.frames import as_sheet, as_table, has_names, is_dask, is_frame
from covary.kernels import Kernel
from covary.likelihoods import Binomial, CensoredGaussian
from covary.likelihoods.base import RegressionLikelihood
from covary.means import fit_mean
from covary.model.fitted import NumericDistribution
from covary.model.outputs import Outputs
from covary.model.successes import Successes
from covary.training.checkpoint import Checkpoint
from covary.training.context import FitContext

TRANSFORMS = "auto", "none", "log"
_GROUP_WARNINGS = {  # By whether the model has groups.
    True: "The model has groups, and partial_fit got none, so each new row is a separate group.",
    False: "The model has no term for groups, so partial_fit ignores them.",
}


def _predict_stacked(model: GPRegressor, X: Any, method: str, **options: Any) -> Array:
    return np.column_stack(getattr(model, method)(X, **options))


class GPRegressor(RegressorMixin, GPEstimator, DistributionMixin):
    """Predictions with uncertainty, from inputs and targets in their own units.

    With a (rows, targets) `y`, which may have missing values, results gain a target axis, and
    `kernel_` and the other fitted values become lists.

    Parameters
    ----------
    kernel : Kernel, optional
        By default a smooth, a rough and an additive part, on learned warps of the columns.
    method : "auto", a name, or an object from `covary.methods`
    likelihood : "gaussian", "student_t", "poisson", "negative_binomial", "binomial", or an object
        Student-t is robust to outliers. For counts, the kernel and the mean model the log rate.
        A binomial target counts the successes in `exposure` trials.
    noise_std : float, optional
        None learns the noise, a number fixes it, and 0 interpolates a noise-free simulator.
    mean : "constant", "zero", "linear", or a function of a (rows, columns) array
    transform : "auto", "none" or "log"
        Of the target. With the default kernel, "auto" learns a power between the identity and the
        logarithm.
    bounds : "auto", None, or (lower, upper), of which either may be None
        Of the target. Those that you give are hard. With the default kernel, "auto" infers them
        from `y`, and they give way where the model extrapolates past them.
    monotonic_cst : mapping from column names, or one value for each column, optional
        1 if the mean must never fall as that column rises, -1 if it must never rise, or 0.
    coordinates : two columns, optional
        The spatial coordinates. By default they are detected by name; () means none.
    outputs : "auto", "independent" or "correlated"
        Whether to model several targets jointly. "auto" decides by held-out predictions.
    optimize : bool
        Whether to learn parameters. With False, a kernel, `noise_std` and `mean="zero"`, the
        result is the standard GP posterior.
    device : "cpu", "cuda" or "cuda:N"
    n_threads : int, optional
        By default, the limit that joblib or threadpoolctl has set for BLAS, up to any CPU quota.
    random_state : int, Generator or None
    verbose : bool or "auto"
        Whether to show progress on standard error; "auto" does on a terminal.
    checkpoint : path, optional
        A file that records the fit's progress. An interrupted fit resumes from it when rerun.
    time_limit : float, optional
        Seconds after which learning stops. The best model so far is then conditioned on the rows.
    """

    _flat: bool  # Whether the training y was one-dimensional.
    target_names_: list[str]
    _weight_scale = WeightScale()
    __metadata_request__fit: ClassVar = {
        "y_std": True,
        "exposure": True,
        "censored": True,
        "groups": False,
    }
    __metadata_request__partial_fit: ClassVar = __metadata_request__fit
    __metadata_request__predict: ClassVar = {"exposure": True}
    __metadata_request__score: ClassVar = {"exposure": True, "censored": True}

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        method: str | Method = "auto",
        likelihood: str | RegressionLikelihood = "gaussian",
        noise_std: float | None = None,
        mean: str | Callable[[Array], Any] = "constant",
        transform: str = "auto",
        bounds: Any = "auto",
        monotonic_cst: Any = None,
        coordinates: Sequence[str | int] | None = None,
        outputs: str = "auto",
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
        self.noise_std = noise_std
        self.mean = mean
        self.coordinates = coordinates
        self.outputs = outputs
        self.bounds = bounds
        self.monotonic_cst = monotonic_cst
        self.transform = transform
        self.optimize = optimize
        self.device = device
        self.n_threads = n_threads
        self.random_state = random_state
        self.verbose = verbose
        self.checkpoint = checkpoint
        self.time_limit = time_limit

    # scikit-learn treats any object with `transform` as a transformer, so only `get_params` has it.
    @property
    def transform(self) -> str:
        raise AttributeError("GPRegressor is not a transformer; see get_params()['transform']")

    @transform.setter
    def transform(self, name: str) -> None:
        self._transform = name

    @classmethod
    def _get_param_names(cls) -> list[str]:
        return [name for name in super()._get_param_names() if name != "transform"]

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the settings by name."""
        params: dict[str, Any] = super().get_params(deep)
        if "transform" in super()._get_param_names():  # A subclass may not take it.
            params["transform"] = self._transform
        return params

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _uses_default_kernel(self) -> bool:
        return FitConfig(
            None,
            self.method,
            build_likelihood(self.likelihood, self.noise_std),
            self.mean,
            self.optimize,
        ).is_default

    def _prepare_training_data(
        self, input_data: Any, y_gradient: Any = None, *, reset: bool
    ) -> TrainingData:
        table = self._validate_table(input_data.X, reset=reset)
        known = () if reset else (self.target_names_, self.encoding_.schema)
        values, from_cells = read_targets(input_data.y, *known)
        values = validate_numeric_targets(values, len(table))
        targets = values.reshape(len(table), -1)
        censoring = combine_censoring(input_data.by_row.get("censored"), from_cells, targets)
        has_target = np.asarray(~np.isnan(targets).all(axis=1))
        if y_gradient is not None:
            derivatives = validate_y_gradient(
                y_gradient,
                (len(table), self.n_features_in_, targets.shape[1]),
                list(getattr(self, "feature_names_in_", ())),
            )
            has_target |= ~np.isnan(derivatives).all(axis=(1, 2))
        table, keep_mask, by_row = filter_rows(table, has_target, input_data.by_row, self._notes)
        y = targets.copy() if keep_mask.all() else targets[keep_mask]
        present, censoring = ~np.isnan(y), censoring[keep_mask]
        y = clip_to_bounds(y, parse_bounds(self.bounds))
        weight, exposure = by_row.get("sample_weight"), by_row.get("exposure")
        if reset:
            self._flat = values.ndim == 1
            self.target_names_ = input_data.target_names or get_target_names(
                input_data.y, y.shape[1]
            )
            [self.exposure_name_] = (
                input_data.source.by_row_names if input_data.source else {}
            ).get("exposure", [None])
            if not (has_values := present.any(axis=0)).all():
                raise ValueError(
                    f"the target {self.target_names_[has_values.argmin()]!r} has no value"
                )
            require_observations(censoring, present, self.target_names_)
            self._weight_scale = fit_weight_scale(weight, y, self._notes)
            if weight is not None:
                by_row["sample_weight"] = self._weight_scale.to_exponents(weight)
            filled = y if present.all() else np.where(present, y, np.nanmean(y, axis=0))
            per_unit = filled if exposure is None else filled / exposure[:, None]
            inputs = self._fit_encoding(table, per_unit, by_row, input_data)
            schema = {
                **infer_target_schema(input_data.y, self.target_names_),
                **self.encoding_.schema,
            }
            self.encoding_ = dataclasses.replace(self.encoding_, schema=schema)
        else:
            if not isinstance(table, np.ndarray):
                self.encoding_.check_categories(table)
            inputs = self.encoding_.encode_table(table, training=True)
            if (has_groups := self.encoding_.group_count > 0) != ("groups" in by_row):
                warnings.warn(_GROUP_WARNINGS[has_groups], stacklevel=3)
            elif has_groups:
                inputs = self.encoding_.replace_groups(inputs, by_row["groups"])
        variances = compute_known_variances(input_data.by_row.get("y_std"), keep_mask, y)
        input_derivatives = (
            None
            if y_gradient is None
            else to_input_derivatives(derivatives[keep_mask], self.encoding_)
        )
        rows = self._weight_scale.convert_weights(
            Dataset(inputs, y, weight=weight, exposure=exposure)
        )
        return TrainingData.from_dataset(rows, variances, censoring, input_derivatives)

    def _build_target_streams(
        self, targets: list[Dataset], source: Any, checkpoint: Checkpoint
    ) -> list[Dataset]:
        missing_counts = np.broadcast_to(source.survey.gaps if source else 0, len(targets)).tolist()
        return [
            build_stream(
                self.encoding_,
                rows,
                source,
                checkpoint,
                partial(extract_target, i),
                self._weight_scale,
                missing_counts[i],
            )
            for i, rows in enumerate(targets)
        ]

    def fit(
        self,
        X: Any,
        y: Any = None,
        y_std: Any = None,
        *,
        sample_weight: Any = None,
        exposure: Any = None,
        censored: Any = None,
        groups: Any = None,
        y_gradient: Any = None,
    ) -> Self:
        """Fit to (rows, columns) `X` and `y`. Ctrl-C keeps the best model so far.

        `y_std` is each row's known error, in the target's units; its variance adds to the noise's.
        `sample_weight` is how much of the population each row stands for, on any scale. `exposure`
        is the number of units, such as years at risk, that each target is the total of. `censored`
        is 1 where the value is above `y`, −1 where it is below, and 0 where it was observed.
        `groups` has a column for each grouping, such as patients; predictions are for new groups.
        With a table or a path as `X`, all of these may be column names. `X` may also be a function
        that returns batches, or a Dask collection.
        `y_gradient` holds observed derivatives, shaped like the result of `predict_gradient`, with
        NaN for missing values.
        """
        check_choice("outputs", self.outputs, OUTPUTS)
        likelihood = build_likelihood(self.likelihood, self.noise_std)
        check_choice("transform", self._transform, TRANSFORMS)
        if self.monotonic_cst is not None and self.outputs == "correlated":
            raise ValueError("monotonic_cst does not go with outputs='correlated'")
        output_model = self.outputs if self.monotonic_cst is None else "independent"
        with self._run_fit() as context:
            by_row = {"y_std": y_std, "sample_weight": sample_weight, "exposure": exposure}
            input_data = self._open_data(X, y, **by_row, censored=censored, groups=groups)
            if y_gradient is not None and (
                input_data.streamed_source or self.outputs == "correlated"
            ):
                raise ValueError("y_gradient goes with neither a stream nor outputs='correlated'")
            training, source = (
                self._prepare_training_data(input_data, y_gradient, reset=True),
                input_data.streamed_source,
            )
            bounds = parse_bounds(self.bounds)
            config = self._build_config(adapt_likelihood(likelihood, bounds, training))
            config = dataclasses.replace(config, transform=self._transform, bounds=bounds)
            derivative_data = (
                [] if training.derivatives is None else [Dataset(training.X, training.derivatives)]
            )
            checkpoint = self._create_checkpoint(training.targets + derivative_data, source)
            context = dataclasses.replace(context, checkpoint=checkpoint)

            def create_context() -> FitContext:
                return dataclasses.replace(context, rng=self._create_rng())

            with context.stop.catch_interrupts():
                targets = self._build_target_streams(training.targets, source, checkpoint)
                if training.derivatives is None:
                    outputs, notes = fit_outputs(
                        output_model, config, targets, training.present, create_context
                    )
                    self._notes += notes
                else:
                    per_target = zip(targets, np.moveaxis(training.derivatives, 2, 0), strict=True)
                    outputs = Outputs(
                        [
                            fit_with_gradients(
                                config, data, training.X, derivatives, create_context()
                            )
                            for data, derivatives in per_target
                        ]
                    )
                self._present = None if source or training.present.all() else training.present
                self._finish_fit(outputs, training.X, context)
        return self

    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        y_std: Any = None,
        *,
        sample_weight: Any = None,
        exposure: Any = None,
        censored: Any = None,
        groups: Any = None,
    ) -> Self:
        """Add rows, keeping the parameters, the mean and the scaling. The first call is `fit`."""
        by_row = {"sample_weight": sample_weight, "exposure": exposure, "groups": groups}
        if not self.__sklearn_is_fitted__():
            return self.fit(X, y, y_std, censored=censored, **by_row)
        self._notes = list(self._notes)  # A shallow copy of this estimator keeps the old list.
        with self.computing():
            by_row["censored"] = self._reorder_targets(y, censored)[1]
            y, by_row["y_std"] = self._reorder_targets(y, y_std)
            source = (input_data := self._open_data(X, y, reset=False, **by_row)).streamed_source
            training = self._prepare_training_data(input_data, reset=False)
            targets = self._build_target_streams(training.targets, source, Checkpoint())
            if len(targets) != len(self._gps):
                raise ValueError(
                    f"y has {len(targets)} targets, but the model has {len(self._gps)}"
                )
            for fitted in self._gps if source else ():
                if not (self.method == "auto" and isinstance(fitted.result.method, Vecchia)):
                    require_streaming(fitted.result.method, len(targets[0]))
            if source and self._outputs.parts is not self._gps:
                raise ValueError("outputs that share components cannot be updated from a stream")
            previous_present, present = self._present, training.present
            if previous_present is None and not (source or present.all()):
                previous_present = np.ones((self.n_rows_, len(targets)), dtype=bool)
            outputs = self._outputs.add_rows(targets, present)
            if any(fitted.monotone for fitted in outputs.parts):
                data = outputs.parts[0].posterior.data if self.keeps_rows_ else None
                rows = data.X if data else np.vstack([self.sample_inputs_, training.X])
                outputs = self._apply_constraints(outputs, rows, FitContext(self._create_rng()))
            self._outputs = outputs
            self._present = (
                None
                if previous_present is None or source
                else np.vstack([previous_present, present])
            )
            self._update_sample(training.X, source.survey.n_rows if source else len(present))
        return self

    def calibrate(self, X: Any, y: Any, *, exposure: Any = None) -> Self:
        """Fit the predictive distribution again, to recent or held-out rows. The GP is unchanged.

        For a new row that is exchangeable with these n rows, a central interval then covers at
        least its level, up to 1 − 2 / (n + 1). A later call replaces this one.
        """
        inputs, exposure = self._encode_rows(X, exposure)
        if self._outputs.basis:
            raise ValueError(
                "calibrate needs a GP for each target; refit with outputs='independent'"
            )
        values, censoring = self._read_censored_targets(X, y, None)
        if censoring is not None:
            raise ValueError("calibrate needs observed targets, and some of y is censored")
        values = validate_numeric_targets(values, len(inputs)).reshape(len(inputs), -1)
        if values.shape[1] != len(self._gps):
            raise ValueError(f"y has {values.shape[1]} targets, but the model has {len(self._gps)}")
        values = clip_to_bounds(values, parse_bounds(self.bounds))
        rows = Dataset(inputs, values, exposure=exposure)
        targets = TrainingData.from_dataset(
            rows, [None] * len(self._gps), np.zeros(values.shape), None
        ).targets
        with self.computing():
            parts = list(map(fit_conformal, self._gps, targets, strict=True))
        self._outputs = dataclasses.replace(self._outputs, parts=parts)
        return self

    def _convert_targets(self, y: Any) -> Any:
        return read_targets(y, self.target_names_, self.encoding_.schema)[0]

    def _reorder_targets(self, y: Any, y_std: Any) -> tuple[Any, Any]:
        """Reorder target names `y`, and the columns of `y_std`, to match `target_names_`."""
        is_name_list = isinstance(y, list | tuple) and all(isinstance(name, str) for name in y)
        column_names = (
            list(y)
            if is_name_list
            else as_sheet(y).names
            if is_frame(y) and not is_dask(y) and has_names(y)
            else []
        )
        if (order := find_target_order(column_names, self.target_names_)) == sorted(order):
            return y, y_std
        if np.shape(y_std)[-1:] == (len(order),) and (is_name_list or np.ndim(y_std) == 2):
            y_std = np.asarray(y_std)[..., order].tolist()
        return [y[i] for i in order] if is_name_list else y, y_std

    @property
    def noise_std_(self) -> Any:
        """The noise's standard deviation (for Student-t, its scale), in the target's units."""
        values = [getattr(fitted.likelihood, "noise_std", None) for fitted in self.gps_]
        return values if len(values) > 1 else values[0]

    @property
    def outputs_(self) -> str:
        """Whether several targets are "correlated" or "independent"."""
        return "correlated" if self._outputs.is_correlated else "independent"

    def sample(
        self,
        X: ArrayLike,
        n_samples: int = 1,
        *,
        latent: bool = True,
        random_state: Any = None,
        exposure: Any = None,
    ) -> Array:
        """Return (rows, n_samples) joint draws: from the posterior, or before `fit` from the prior.

        Draws repeat from call to call unless `random_state` changes.
        """
        check_count("n_samples", n_samples)
        rng, n_rows = self._create_rng(random_state), len(X := as_table(X))
        require_draw_memory(n_rows, n_samples)
        with self.computing():
            if not self.__sklearn_is_fitted__():
                prior, covariance = self._build_prior(X, exposure)
                white_noise = rng.standard_normal((len(covariance), n_samples))
                return prior.transform_draws(
                    factor.transform_white_noise(covariance, white_noise).T, latent, rng
                )
            draws = sample_joint(
                self._outputs, *self._encode_rows(X, exposure), n_samples, latent, rng
            )
        return draws[:, 0] if self._flat else draws

    def _build_prior(self, X: Any, exposure: Any) -> tuple[NumericDistribution, Array]:
        table = as_sheet(X) if is_frame(X) else check_array(X, dtype=np.float64)
        require_covariance_memory(len(table))
        encoding, inputs = Encoding.fit_transform(table, np.empty((len(table), 0)), expand=False)
        kernel = self._bind_kernel(encoding) or build_matern_kernel(
            inputs.shape[1], encoding.categorical
        )
        covariance = kernel(inputs)
        mean = fit_mean(self.mean, inputs, np.zeros((len(inputs), 1)))(inputs)[:, 0]
        likelihood = ParameterSpace(
            build_likelihood(self.likelihood, self.noise_std), Scales.from_data(inputs, 1.0)
        ).build_model()
        units = validate_row_values("exposure", 1.0 if exposure is None else exposure, len(mean))
        if isinstance(likelihood, Binomial):
            return Successes(mean, np.sqrt(covariance.diagonal()), units), covariance
        prior = Predictive(likelihood, mean, covariance.diagonal())
        return prior if exposure is None else prior.apply_exposure(units), covariance

    def leave_one_out(self) -> tuple[Array, Array]:
        """Return the mean and standard deviation of each training target, given all the others."""
        with self.computing():
            moments = self._outputs.leave_one_out()
        if self._present is not None:
            moments = list(map(expand_with_nan, moments, self._present.T, strict=True))
        means, stds = zip(*moments, strict=True)
        return self._stack_targets(list(means)), self._stack_targets(list(stds))

    def _read_censored_targets(self, X: Any, y: Any, censored: Any) -> tuple[Array, Array | None]:
        """Return `y` as floats, and its censoring in the same shape, if any value is censored."""
        values, from_cells = read_targets(y, self.target_names_, self.encoding_.schema)
        values = to_float_array(values)
        if censored is None and from_cells is None:
            return values, None
        if not values.ndim:
            values = np.full((len(as_table(X)), len(self.target_names_)), values)
            values = values[:, 0] if self._flat else values
        censoring = combine_censoring(censored, from_cells, values.reshape(len(values), -1))
        return values, censoring.reshape(values.shape) if censoring.any() else None

    def log_density(self, X: Any, y: ArrayLike, *, censored: Any = None, **options: Any) -> Array:
        """Return the log predictive density of `y` at each row; for counts, its log probability.

        For a `censored` value it is the log probability of lying beyond `y`.
        """
        self._require_fitted()
        values, censoring = self._read_censored_targets(X, y, censored)
        if censoring is None:
            return super().log_density(X, y, **options)
        with self.computing():
            distribution = self.predict_distribution(X, **options)
            values = broadcast_targets(values, distribution)
            return distribution.log_likelihood(values, censoring.reshape(values.shape))

    def score(
        self, X: Any, y: Any, sample_weight: Any = None, exposure: Any = None, censored: Any = None
    ) -> float:
        """Return R², as scikit-learn's regressors do; or with censored targets, the concordance."""
        self._require_fitted()
        observed, censoring = self._read_censored_targets(X, y, censored)
        if censoring is not None or censored is not None:
            median = self.predict_quantiles(X, [0.5], exposure=exposure)[..., 0]
            return compute_concordance(observed, censoring, median, sample_weight)
        if any(isinstance(fitted.likelihood, CensoredGaussian) for fitted in self._gps):
            warnings.warn(
                "This model was fitted to censored targets, and score got no `censored`, so it "
                "takes every y as observed and returns R². In cross-validation, enable "
                "scikit-learn's metadata routing.",
                stacklevel=2,
            )
        predicted = self.predict(X, exposure=exposure)
        return compute_r2(observed, predicted, sample_weight)

    def _stack_targets(self, by_target: list[Array], axis: int = -1) -> Array:
        return by_target[0] if self._flat else np.stack(by_target, axis=axis)

    def _encode_rows(self, X: Any, exposure: Any) -> tuple[Array, Array | None]:
        """Return the encoded `X` and the validated `exposure`, which may name a column of `X`."""
        inputs = self.encode(X)
        if isinstance(exposure, str):
            if not is_frame(X):
                raise ValueError("exposure can be a column name only if X is a data frame")
            exposure = as_sheet(X).like(self.encoding_.schema).floats(exposure)
        if exposure is None:
            return inputs, None
        return inputs, validate_row_values("exposure", exposure, len(inputs))

    def _build_predictives(
        self, inputs: Array, exposure: Array | None
    ) -> list[NumericDistribution]:
        return [fitted.predict_distribution(inputs, exposure) for fitted in self._gps]

    def predict_distribution(self, X: ArrayLike, *, exposure: Any = None) -> Distribution:
        """Return the predictive distribution of a new observation at each row of `X`."""
        inputs, exposure = self._encode_rows(X, exposure)
        with self._select_moments_context(inputs):
            return self._build_distribution(inputs, exposure)

    def _build_distribution(self, inputs: Array, exposure: Array | None) -> Distribution:
        targets = self._build_predictives(inputs, exposure)
        return targets[0] if self._flat else Independent(targets)

    def predict(
        self,
        X: ArrayLike,
        return_std: bool = False,
        return_cov: bool = False,
        *,
        latent: bool = False,
        exposure: Any = None,
    ) -> Any:
        """Return the (rows,) mean, and optionally its std or its (rows, rows) covariance.

        These describe a new observation, or with `latent` the noise-free function. They are per
        unit of exposure, or for the total of `exposure` units.
        """
        if return_std and return_cov:
            raise ValueError("set return_std or return_cov, not both")
        if is_dask(X):
            if return_cov:
                raise ValueError("return_cov needs X in memory; compute the Dask collection first")
            if return_std:
                return self._predict_pair_lazily(
                    X, "predict", return_std=True, latent=latent, exposure=exposure
                )
            shape = (0,) if self._flat else (0, len(self.gps_))
            return self._predict_lazily(X, GPRegressor.predict, shape, exposure=exposure)
        inputs, exposure = self._encode_rows(X, exposure)
        with self.computing() if return_cov else self._select_moments_context(inputs):
            is_mean_only = exposure is None and not (return_std or return_cov)
            if is_mean_only or self._gps[0].monotone:
                units = 1.0 if exposure is None else exposure
                mean = self._stack_targets(
                    [units * gp.predict_response(inputs)[:, 0] for gp in self._gps]
                )
                if not (return_std or return_cov):
                    return mean
            joint = [fitted.predict_covariance(inputs) for fitted in self._gps if return_cov]
            targets = self._build_predictives(inputs, exposure)
            if not self._gps[0].monotone:
                mean = self._stack_targets([target.mean for target in targets])
            if return_cov:
                return mean, self._stack_targets(
                    [t.compute_covariance(C, latent) for t, C in zip(targets, joint, strict=True)]
                )
            return (
                (mean, self._stack_targets([t.std(latent) for t in targets]))
                if return_std
                else mean
            )

    def _predict_lazily(self, X: Any, predict: Any, shape: tuple[int, ...], **options: Any) -> Any:
        if np.ndim(options["exposure"]):
            raise ValueError("for a Dask collection, exposure must be a column name or a scalar")
        return map_predictions(self, X, partial(predict, **options), np.empty(shape))

    def _predict_pair_lazily(self, X: Any, method: str, **options: Any) -> tuple[Any, Any]:
        n_targets = len(self.gps_)
        stacked = self._predict_lazily(
            X, _predict_stacked, (0, 2 * n_targets), method=method, **options
        )
        if self._flat:
            return select_columns(stacked, 0), select_columns(stacked, 1)
        return select_columns(stacked, list(range(n_targets))), select_columns(
            stacked, list(range(n_targets, 2 * n_targets))
        )

    def predict_interval(
        self, X: ArrayLike, level: float = 0.95, *, latent: bool = False, exposure: Any = None
    ) -> tuple[Array, Array]:
        """Return the lower and upper bounds of the central prediction interval at `level`."""
        if is_dask(X):
            check_range("level", level, 0, 1, "()")
            return self._predict_pair_lazily(
                X, "predict_interval", level=level, latent=latent, exposure=exposure
            )
        inputs, exposure = self._encode_rows(X, exposure)
        with self._select_moments_context(inputs):
            return self._build_distribution(inputs, exposure).interval(level, latent)

    def predict_quantiles(
        self, X: Any, probabilities: ArrayLike, *, latent: bool = False, **row_options: Any
    ) -> Any:
        """Return quantiles of a new observation, with a last axis for the `probabilities`."""
        if not is_dask(X):
            return super().predict_quantiles(X, probabilities, latent=latent, **row_options)
        if not self._flat:
            raise ValueError("for a Dask collection, predict_quantiles needs a one-dimensional y")
        options = {"probabilities": probabilities, "latent": latent, "exposure": None} | row_options
        return self._predict_lazily(
            X, GPRegressor.predict_quantiles, (0, np.size(probabilities)), **options
        )

    def predict_gradient(
        self, X: ArrayLike, return_std: bool = False, *, latent: bool = False
    ) -> Any:
        """Return the mean's (rows, columns) gradient in X; with `return_std`, the std's too.

        Units are target units per column unit: per day for dates, and per second for durations.
        Categorical columns, and rows with a value that cannot be encoded, get NaN.
        """
        inputs = self.encode(X)
        with self.computing():
            per_target = [
                compute_gradients(fitted, self.encoding_, inputs, latent) for fitted in self._gps
            ]
        grad_mean, grad_std = (
            self._stack_targets(list(values)) for values in zip(*per_target, strict=True)
        )
        return (grad_mean, grad_std) if return_std else grad_mean

    def describe(
        self, X: ArrayLike, y: ArrayLike | None = None, *, exposure: Any = None
    ) -> list[dict[str, Array]]:
        """For each target: mean, std, a 95% interval's lower and upper, and `y`'s log_density."""
        with self.computing():
            targets = self._build_predictives(*self._encode_rows(X, exposure))
            descriptions = [target.columns() for target in targets]
            if y is not None:
                observed = to_float_array(self._convert_targets(y)).reshape(
                    len(targets[0].mean), len(targets)
                )
                for columns, target, values in zip(descriptions, targets, observed.T, strict=True):
                    columns["log_density"] = target.log_density(values)
        return descriptions

    def predict_columns(
        self,
        X: ArrayLike,
        level: float = 0.95,
        quantiles: Sequence[float] = (),
        above: float | None = None,
        exposure: Any = None,
    ) -> dict[str, Array]:
        """Return what `covary predict` adds to a table; with several targets, under their names.

        `above` adds the probability that a new observation exceeds it.
        """
        for probability in quantiles:
            check_range("a quantile's probability", probability, 0, 1, "()")
        if above is not None:
            check_range("above", above, -np.inf, ends="()")
        result: dict[str, Array] = {}
        with self.computing():
            targets = self._build_predictives(*self._encode_rows(X, exposure))
            for name, target in zip(self.target_names_, targets, strict=True):
                columns = target.columns(level)
                columns |= {f"quantile_{p:.15g}": target.quantile(p) for p in quantiles}
                if above is not None:
                    cumulative = target.cdf(np.full(len(target.mean), above))
                    columns[f"probability_above_{above:.15g}"] = 1 - cumulative
                prefix = f"{name}_" if len(targets) > 1 else ""
                result |= {prefix + key: values for key, values in columns.items()}
        return result

    def sample_functions(
        self, n_samples: int = 100, *, random_state: Any = None
    ) -> SampledFunctions:
        """Return `n_samples` posterior draws as one callable, which is consistent across calls."""
        check_count("n_samples", n_samples)
        return SampledFunctions(
            copy.copy(self), self._outputs, self._flat, n_samples, self._create_rng(random_state)
        )

    def sensitivity(self, X: Any = None, *, random_state: Any = None) -> dict[str, Any]:
        """Return each `column`'s Sobol indices: `first` and `total`, `first_std` and `total_std`.

        They are the mean and standard deviation over posterior draws. Columns vary independently,
        each as it does in X, which by default is the training rows.
        """
        background, rng = Background.from_table(self, X), self._create_rng(random_state)
        functions = self.sample_functions(sobol.DRAW_COUNT, random_state=rng).evaluate_encoded
        indices = sobol.compute_indices(
            functions, background, self.columns_, self.encoding_.slices, rng
        )
        first, total = indices[:, :, 0] if self._flat else indices
        return {
            "column": self.column_names_,
            "first": first.mean(axis=-1),
            "total": total.mean(axis=-1),
            "first_std": first.std(axis=-1),
            "total_std": total.std(axis=-1),
        }

    def explain(self, X: Any, background: Any = None, *, exposure: Any = None) -> dict[str, Array]:
        """Return the `baseline` and each column's Shapley contribution, which sum to `predict(X)`.

        The baseline is the average prediction over `background`, by default the training rows.
        """
        inputs, exposure = self._encode_rows(X, exposure)
        exposure_scale = 1.0 if exposure is None else exposure[:, None]
        contributions = {
            name: values * exposure_scale
            for name, values in shapley.compute_column_contributions(
                self, inputs, background
            ).items()
        }
        return {
            name: values[:, 0] if self._flat else values for name, values in contributions.items()
        }

    def predict_average(
        self,
        X: Any,
        by: Any = None,
        *,
        weights: Any = None,
        level: float = 0.95,
        n_samples: int = 1000,
    ) -> dict[str, Array]:
        """Return the `mean`, `std`, `lower` and `upper` of the function's average over the rows.

        The rows are cells that fill a block or a region, and `weights` are their areas. With `by`,
        which names each row's region, there is an average for each `region`.
        """
        check_range("level", level, 0, 1, "()")
        inputs = self.encode(X)
        names, region, row_weights = parse_regions(by, weights, len(inputs))
        with self.computing():
            means = [
                np.bincount(region, row_weights * target.mean)
                for target in self._build_predictives(inputs, None)
            ]
            draws = self.sample_functions(n_samples).compute_averages(inputs, region, row_weights)
        mean = np.column_stack(means)
        draws += (mean - draws.mean(axis=2))[:, :, None]
        lower, upper = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=2)
        statistics = {"mean": mean, "std": draws.std(axis=2), "lower": lower, "upper": upper}
        statistics = {
            key: values[:, 0] if self._flat else values for key, values in statistics.items()
        }
        return (
            {key: values[0] for key, values in statistics.items()}
            if by is None
            else {"region": names, **statistics}
        )

    def predict_output_covariance(
        self, X: Any, *, latent: bool = False, exposure: Any = None
    ) -> Array:
        """Return the (rows, targets, targets) covariance between the targets at each row."""
        inputs, exposure = self._encode_rows(X, exposure)
        require_memory(
            32.0 * len(inputs) * len(self.gps_) ** 2, "these covariances", "use fewer rows"
        )
        with self.computing():
            targets = self._build_predictives(inputs, exposure)
            std, total = (
                np.column_stack([t.std(is_latent) for t in targets]) for is_latent in (True, latent)
            )
            noise = np.sqrt(np.maximum(total**2 - std**2, 0))
            covariance = std[:, :, None] * self._outputs.predict_correlation(inputs) * std[:, None]
        return np.asarray(
            covariance
            + noise[:, :, None] * self._outputs.compute_noise_correlation() * noise[:, None]
        )
