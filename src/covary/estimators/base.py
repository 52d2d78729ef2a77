"""The estimators' base class."""

import copy
import dataclasses
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.utils import estimator_html_repr
from sklearn.utils.validation import validate_data

from covary import persistence
from covary.auto.config import FitConfig
from covary.auto.monotone import constrain_mean
from covary.auto.thresholds import Thresholds
from covary.compute import Array
from covary.compute.devices import use_device
from covary.compute.threads import use_threads
from covary.core.archive import restrict_permissions
from covary.core.dataset import Dataset
from covary.core.formatting import escape_control_characters, format_count, format_names
from covary.core.settings import check_choice, check_count, check_range
from covary.estimators import importance, streaming, summary
from covary.estimators.columns import Column
from covary.estimators.constraints import parse_constraints
from covary.estimators.encoding import Encoding
from covary.estimators.inputs import InputData
from covary.estimators.records import MAX_RECORDS
from covary.io.frames import as_sheet, as_table, collected, has_names, is_dask, is_frame
from covary.io.schema import Reading
from covary.kernels import Kernel, Place
from covary.kernels.warped import InputMap
from covary.likelihoods import Gaussian, Likelihood
from covary.model.fitted import FittedGP
from covary.model.outputs import Outputs
from covary.model.parameter_posterior import ParameterPosterior
from covary.training.checkpoint import Checkpoint
from covary.training.context import EarlyStop, FitContext
from covary.training.progress import report_progress
from covary.training.regions import find_regions
lazy from covary.estimators.file_predictions import iter_prediction_blocks
lazy from covary.io.groups import encode_groups, select_coarsest
lazy from covary.io.sheets import Sheet
lazy from covary.io.sources import Source
lazy from covary.io.writing import check_outputs, write_blocks

_MIN_THREADED_ROWS = 30_000  # Fewer are encoded sooner than threads are set up.
INTERRUPTED_NOTE = "Interrupted: this is the best model found before Ctrl-C."


class GPEstimator(BaseEstimator):
    """The settings, fit lifecycle and fitted attributes of a regressor or a classifier."""

    device: str
    n_threads: int | None
    encoding_: Encoding
    _notes: list[str]
    _gps: list[FittedGP]
    _importances: Array | None
    _sample: Array
    _sources: Sequence[Path] = ()
    # The (n_rows, n_targets) mask of observed targets, or None if no value is missing.
    _present: Array | None = None
    kernel: Kernel | None
    random_state: Any
    verbose: bool | str
    optimize: bool
    time_limit: float | None
    checkpoint: str | os.PathLike[str] | None
    mean: Any
    method: Any
    coordinates: Any
    monotonic_cst: Any
    _thresholds = Thresholds()  # Not a setting; tests inject others.

    def _create_rng(self, seed: Any = None) -> np.random.Generator:
        seed = self.random_state if seed is None else seed
        if isinstance(seed, np.random.RandomState):
            seed = seed.randint(2**31)
        return np.random.default_rng(seed)

    @contextmanager
    def _run_fit(self) -> Iterator[FitContext]:
        """Yield the context of a fit. On an exception, restore the estimator's previous state."""
        check_choice("optimize", self.optimize, (True, False))
        check_count("n_threads", self.n_threads)
        if self.time_limit is not None:
            check_range("time_limit", self.time_limit, 0, ends="()")
        previous_state, stop = dict(vars(self)), EarlyStop(self.time_limit)
        self._notes = []
        try:
            with self.computing(), report_progress(self.verbose) as progress:
                yield FitContext(self._create_rng(), progress, stop=stop)
        except BaseException:
            self.__dict__ = previous_state
            raise
        if stop.interrupted:
            warnings.warn("The fit was interrupted; keeping the best model so far.", stacklevel=4)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def _validate_table(self, X: Any, *, reset: bool) -> Sheet | Array:
        """Validate `X`. With `reset`, record its column count and names."""
        if (
            isinstance(X, np.ndarray)
            and X.dtype.kind in "mM"
            and not reset
            and self.encoding_.is_numeric
        ):
            raise ValueError(f"X holds {X.dtype} values, but the model expects numeric columns")
        if is_frame(X := as_table(X)) and (reset or has_names(X) or not self.encoding_.is_numeric):
            sheet = as_sheet(X)
            if not len(sheet) or not sheet.names:
                raise ValueError(f"X has {len(sheet)} rows and {len(sheet.names)} columns")
            if reset:
                self.n_features_in_ = len(sheet.names)
                self.__dict__.pop("feature_names_in_", None)
                if has_names(X):
                    self.feature_names_in_ = np.array(sheet.names, dtype=object)
            if reset or hasattr(self, "feature_names_in_") or not self.encoding_.is_numeric:
                return sheet
        for name, dtype in (
            getattr(X, "dtypes", {}).items() if hasattr(X, "iloc") and X.ndim == 2 else ()
        ):
            if dtype.kind in "mM":
                raise ValueError(f"column {name!r} holds {dtype} values, but must be numeric")
        options = {"order": "C", "copy": reset, "ensure_all_finite": "allow-nan"}
        return np.asarray(validate_data(self, X, reset=reset, dtype=np.float64, **options))

    def _uses_default_kernel(self) -> bool:
        """Whether the settings select the default kernel, which accepts category codes."""
        raise NotImplementedError

    def _fit_encoding(
        self, table: Sheet | Array, y: Array, by_row: Mapping[str, Array], input_data: InputData
    ) -> Array:
        """Fit `encoding_`, and return the training matrix.

        Columns are not expanded if a user's kernel, mean or inducing points refer to them.
        """
        inducing_points = getattr(self.method, "inducing_points", None)
        terms = self.kernel.get_terms() if isinstance(self.kernel, Kernel) else []
        kernel_inputs = next(
            (t.inputs for t in terms if isinstance(t, InputMap) and t.inputs), None
        )
        expand = bool(kernel_inputs) or (
            self.kernel is None and inducing_points is None and not callable(self.mean)
        )
        embed = not kernel_inputs and not self._uses_default_kernel()
        uses_coordinates = (
            self.coordinates is not None
            or (expand and (not terms or bool(kernel_inputs)))
            or any(isinstance(t, Place) for t in terms)
        )
        self.encoding_, X = Encoding.fit_transform(
            table,
            y,
            by_row.get("sample_weight"),
            expand=expand,
            embed=embed,
            coordinates=self.coordinates if uses_coordinates else (),
            groups=select_coarsest(by_row["groups"]) if "groups" in by_row else None,
        )
        if "groups" in by_row and expand and not embed:
            self.encoding_, X = self.encoding_.add_groups(X, by_row["groups"])
        elif "groups" in by_row:
            self._notes.append("Only the default model has a term for the groups.")
        if input_data.source:
            schema = {**input_data.source.schema, **self.encoding_.schema}
            self.encoding_ = dataclasses.replace(self.encoding_, schema=schema)
        if constraints := parse_constraints(self.monotonic_cst, self.encoding_):
            signs = zip(self.encoding_.inputs, constraints.signs, strict=True)
            names = format_names([name for name, sign in signs if sign])
            self._notes.append(f"Predictions are monotone in {names}.")
        if kernel_inputs and list(kernel_inputs) != self.encoding_.inputs:
            raise ValueError(
                f"this kernel was learned on the inputs {list(kernel_inputs)}, but this table "
                f"gives {self.encoding_.inputs}; give the same columns, or set kernel=None"
            )
        return X

    def _open_data(self, X: Any, y: Any, *, reset: bool = True, **by_row: Any) -> InputData:
        """Load a lazy `X` into memory; if it is streamed, load only a sample of its rows."""
        by_row = {name: values for name, values in by_row.items() if values is not None}
        X, y = collected(X), collected(y)
        paths = [Path(X).absolute()] if isinstance(X, str | os.PathLike) else []
        self._sources = paths if reset else [*self._sources, *paths]
        if not (streaming.is_lazy(X) or (is_frame(X) and isinstance(y, str))):
            if "groups" in by_row:
                by_row["groups"] = encode_groups(by_row["groups"])
            return InputData(X, y, by_row, None)
        schema = {} if reset else self.encoding_.schema
        is_default = self.kernel is None and self._uses_default_kernel()
        if is_default and reset:
            has_several_targets = isinstance(y, list | tuple) and len(y) > 1
            is_default = not has_several_targets or getattr(self, "outputs", None) == "independent"
        elif is_default:
            is_default = all(find_regions(fitted.posterior) for fitted in self._gps)
        source = streaming.open_source(
            X, y, by_row, self.method, schema, classifies=is_classifier(self), is_default=is_default
        )
        sample = source.survey.sample
        # A numeric target's open ends are read as censored, and not as numbers past their bounds.
        target_notes = [
            note
            for name in source.target_names
            if name in source.schema and (is_classifier(self) or not source.schema[name].open_ends)
            for note in source.schema[name].notes(name)
        ]
        for note in (*source.notes, *sample.notes, *target_notes):
            self._notes = [*self._notes, note]
            warnings.warn(note, stacklevel=4)
        return InputData(sample.X, sample.y, sample.by_row, source)

    def _build_config(self, likelihood: Likelihood) -> FitConfig:
        kernel, categorical = self._bind_kernel(self.encoding_), self.encoding_.categorical
        return FitConfig(
            kernel,
            self.method,
            likelihood,
            self.mean,
            self.optimize,
            categorical,
            inputs=self.encoding_.inputs,
            geography=self.encoding_.geography,
            time_input=self.encoding_.time_input,
            group_count=self.encoding_.group_count,
            thresholds=self._thresholds,
        )

    def _create_checkpoint(self, targets: list[Dataset], source: Source | None) -> Checkpoint:
        if not self.checkpoint:
            return Checkpoint()
        if not isinstance(self.random_state, Integral):
            raise ValueError(
                f"checkpoint requires an integer random_state, not {self.random_state!r}"
            )
        excluded_settings = "checkpoint", "n_threads", "verbose", "time_limit"
        settings = {
            n: v for n, v in self.get_params(deep=False).items() if n not in excluded_settings
        }
        return Checkpoint(
            self.checkpoint,
            *persistence.identity(settings),
            source
            and (source.survey.n_rows, source.survey.digest, len(source.parts), source.distributed),
            *(array for data in targets for array in data.get_arrays()),
        )

    def _bind_kernel(self, encoding: Encoding) -> Kernel | None:
        if not isinstance(self.kernel, Kernel | None):
            raise ValueError(
                f"kernel must be None or come from covary.kernels, such as kernels.RBF(), not "
                f"{self.kernel!r} from {type(self.kernel).__module__}"
            )
        return self.kernel and encoding.bind_kernel(self.kernel)

    def _apply_constraints(self, outputs: Outputs, X: Array, context: FitContext) -> Outputs:
        """Make each mean follow any `monotonic_cst`. `X` holds encoded training rows."""
        if not (constraints := parse_constraints(self.monotonic_cst, self.encoding_)):
            return outputs
        X, config = self.encoding_.assign_new_groups(X), self._build_config(Gaussian())
        parts = [constrain_mean(part, X, constraints, config, context) for part in outputs.parts]
        return dataclasses.replace(outputs, parts=parts)

    def _finish_fit(self, outputs: Outputs, X: Array, context: FitContext) -> None:
        """Store `outputs`, and an in-memory sample of `X` for importances and effects."""
        outputs = self._apply_constraints(outputs, X, context)
        rng = self._create_rng()
        indices = rng.choice(len(X), min(len(X), importance.SAMPLE_ROWS), replace=False)
        self._sample = self.encoding_.assign_new_groups(X[indices])
        imputed = self.encoding_.build_imputed_rows(self._sample, rng)
        parts = [dataclasses.replace(fitted, imputed=imputed) for fitted in outputs.parts]
        self._outputs = dataclasses.replace(outputs, parts=parts)
        self._importances = None
        if context.checkpoint.resumed:
            self._notes.append(f"Resumed from the checkpoint {context.checkpoint.path}.")
        if context.stop.interrupted:
            self._notes.append(INTERRUPTED_NOTE)
            context.checkpoint.write()
            return
        if context.stop.timed_out:
            self._notes.append(f"Learning stopped at the time limit of {self.time_limit:g} s.")
        context.checkpoint.remove_file()

    def _update_sample(self, X: Array, n_new: int) -> None:
        """Update the input sample with rows of `X`, in proportion to the `n_new` added rows."""
        self.encoding_ = self.encoding_.extend_ranges(X)
        rng, old_sample = self._create_rng(self.n_rows_), self.sample_inputs_
        sample_size = min(self.n_rows_, importance.SAMPLE_ROWS)
        new_count = int(sample_size * n_new / self.n_rows_ + rng.random())
        new_sample = X[rng.choice(len(X), min(new_count, len(X)), replace=False)]
        self._sample = rng.permutation(
            np.concatenate(
                [np.resize(old_sample, (sample_size - len(new_sample), X.shape[1])), new_sample]
            )
        )
        self._importances = None

    def encode(self, X: Any, *, training: bool = False) -> Array:
        """Return the kernel's input matrix. Values that cannot be encoded are NaN.

        With `training`, those values are imputed as they were in the training rows.
        """
        is_long = getattr(X, "shape", None) and not is_dask(X) and X.shape[0] > _MIN_THREADED_ROWS
        with use_threads(self.n_threads) if is_long else nullcontext():
            inputs, snapper = self._encode_table(X, training=training), self._gps[0].snapper
            return snapper.snap_inputs(inputs) if snapper else inputs

    def _encode_table(self, X: Any, *, training: bool) -> Array:
        self._require_fitted()
        # Fast paths: full validation takes longer than predicting one row.
        if self._is_finite_float_array(X):
            return self.encoding_.encode_table(X, training=training)
        if (
            self._is_short_frame(X)
            and (inputs := self.encoding_.encode_records(X, training=training)) is not None
        ):
            return inputs
        return self.encoding_.encode_table(self._validate_table(X, reset=False), training=training)

    def outside_range(self, X: Any) -> Array:
        """Return a (rows, columns) mask of out-of-range values and unseen categories."""
        inputs = self.encode(X)
        return self.encoding_.mask_outside_range(inputs)

    def log_marginal_likelihood(self, theta: Any = None, eval_gradient: bool = False) -> Any:
        """Return the log marginal likelihood at `theta`, and with `eval_gradient` its gradient.

        `theta` has the layout of `theta_`, which is its default. Priors are not included.
        """
        if theta is None and not eval_gradient:
            return self.log_marginal_likelihood_
        posteriors = list(map(ParameterPosterior, self.parts_))
        ends = np.cumsum([len(posterior.theta) for posterior in posteriors])
        theta = np.asarray(self.theta_ if theta is None else theta, dtype=float)
        if theta.shape != (ends[-1],) or not np.isfinite(theta).all():
            raise ValueError(
                f"theta must be {ends[-1]} finite numbers, as theta_names_ lists them; "
                f"it has shape {theta.shape}"
            )
        with self.computing():
            parts = map(
                ParameterPosterior.log_marginal_likelihood,
                posteriors,
                np.split(theta, ends[:-1]),
                strict=True,
            )
            values, gradients = zip(*parts, strict=True)
        return (sum(values), np.concatenate(gradients)) if eval_gradient else sum(values)

    def sample_parameters(self, n_samples: int = 1000, *, random_state: Any = None) -> Any:
        """Return posterior samples of the free parameters, by name and in the data's units.

        Each has shape (n_samples,) or (n_samples, columns). The default model samples its fitted
        normal posterior. Other models run one Hamiltonian Monte Carlo chain from the fitted values,
        at several likelihood evaluations per sample.
        """
        check_count("n_samples", n_samples)
        with self.computing(), report_progress(self.verbose) as progress:
            context = FitContext(self._create_rng(random_state), progress)
            return self._map_parts(
                lambda fitted: ParameterPosterior(fitted).sample(n_samples, context)
            )

    def _is_finite_float_array(self, X: Any) -> bool:
        """Whether `X` is a finite float64 array with the columns of an unnamed training array."""
        is_floats = type(X) is np.ndarray and X.dtype == np.float64 and X.size > 0
        return (
            is_floats
            and not hasattr(self, "feature_names_in_")
            and X.shape[1:] == (self.n_features_in_,)
            and bool(np.isfinite(X).all())
        )

    def _is_short_frame(self, X: Any) -> bool:
        """Whether `X` is a pandas frame of 1 to MAX_RECORDS rows, in the training column order."""
        is_short = is_frame(X) and hasattr(X, "iloc") and 0 < len(X) <= MAX_RECORDS
        return (
            is_short
            and hasattr(self, "feature_names_in_")
            and X.columns.tolist() == self.feature_names_in_.tolist()
        )

    def predict_columns(self, X: Any) -> dict[str, Array]:
        raise NotImplementedError

    def predict_file(self, source: str | os.PathLike[str], output: str | os.PathLike[str]) -> None:
        """Copy the file or directory `source` to `output` in blocks, adding `predict_columns`."""
        source, output, notes = Path(source), Path(output), list[str]()
        check_outputs([output], [source])
        with restrict_permissions([source]):
            write_blocks(
                iter_prediction_blocks(self, source, Reading(), output, notes.append), output
            )
        for note in notes:
            warnings.warn(note, stacklevel=2)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_gps")

    def _require_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"this {type(self).__name__} is not fitted yet; call fit first")

    @property
    def gps_(self) -> list[FittedGP]:
        """The fitted GP of each target, which predicts from the rows that `encode` gives."""
        self._require_fitted()
        return self._gps

    @property
    def _outputs(self) -> Outputs:
        return self.__dict__.get("_joint") or Outputs(self.gps_)

    @_outputs.setter
    def _outputs(self, outputs: Outputs) -> None:
        self._joint, self._gps = outputs, outputs.gps

    @property
    def parts_(self) -> list[FittedGP]:
        """The GPs that were fitted: `gps_`, or the components that many outputs share."""
        return self._outputs.parts

    @property
    def _part_names(self) -> list[str]:
        if self.parts_ is self.gps_:
            return list(self.target_names_)
        return [f"component {i + 1}" for i in range(len(self.parts_))]

    def _map_parts(self, get_value: Callable[[FittedGP], Any]) -> Any:
        """Return `get_value` of the fitted GP, or for several targets a list over `parts_`."""
        values = [get_value(fitted) for fitted in self.parts_]
        return values if len(self.gps_) > 1 else values[0]

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Use this model's threads and device, for work on its `gps_`."""
        with use_threads(self.n_threads), use_device(self.device):
            yield

    def _select_moments_context(self, inputs: Array) -> AbstractContextManager[None]:
        """Return `computing()`, or a no-op for one row, where limiting BLAS threads is costly."""
        is_ready = len(inputs) == 1 and all(
            fitted.posterior.has_row_predictor and not fitted.monotone for fitted in self._gps
        )
        return (
            nullcontext()
            if is_ready and self.device == "cpu" and self.n_threads is None
            else self.computing()
        )

    @property
    def column_names_(self) -> list[str]:
        """The columns' names, or x0, x1, … if they had none."""
        return [column.name for column in self.columns_]

    @property
    def columns_(self) -> list[Column]:
        """Each column's encoding: its `name`, its `kind`, and the kernel `inputs` it produces."""
        self._require_fitted()
        return self.encoding_.columns

    @property
    def sample_inputs_(self) -> Array:
        """Up to 256 encoded training rows; after loading, 16 rows of per-column quantiles."""
        return np.asarray(getattr(self, "_sample", self.gps_[0].imputed))

    @property
    def n_rows_(self) -> int:
        """The number of training rows, including those added by `partial_fit`."""
        return (
            max(fitted.n_rows for fitted in self.gps_)
            if self._present is None
            else len(self._present)
        )

    @property
    def kernel_(self) -> Any:
        """The kernel with its learned values, in the user's units."""
        return self._map_parts(lambda fitted: fitted.kernel.to_read_only())

    @property
    def likelihood_(self) -> Any:
        """The likelihood with its learned values, in the user's units."""
        return self._map_parts(lambda fitted: fitted.likelihood.to_read_only())

    @property
    def mean_coefficients_(self) -> Any:
        """The `name`, `mean` and `std` of the mean's intercept and slopes; None if it has none.

        For more than two classes, `mean` and `std` have a column for each.
        """
        return self._map_parts(self._get_mean_coefficients)

    def _get_mean_coefficients(self, fitted: FittedGP) -> dict[str, Any] | None:
        if (coefficients := fitted.compute_mean_coefficients()) is None:
            return None
        stop = 1 + len(self.encoding_.inputs) - self.encoding_.group_count
        mean, std = (part[:stop, 0] if part.shape[1] == 1 else part[:stop] for part in coefficients)
        return {
            "name": ["intercept", *self.encoding_.inputs][: len(mean)],
            "mean": mean,
            "std": std,
        }

    @property
    def method_(self) -> Any:
        """The method that ran, with the settings that it chose."""
        return self._map_parts(lambda fitted: fitted.result.method.to_read_only())

    @property
    def log_marginal_likelihood_(self) -> float:
        """The total, in the user's units. `summary()` says if it is a bound or approximation."""
        return sum(fitted.log_evidence for fitted in self.parts_)

    @property
    def theta_(self) -> Array:
        """The free parameters as one vector: for those that are positive, their logarithms."""
        return np.concatenate([ParameterPosterior(fitted).theta for fitted in self.parts_])

    @property
    def theta_names_(self) -> list[str]:
        """A name for each entry of `theta_`."""
        return [
            f"{target}: {name}" if len(self.gps_) > 1 else name
            for fitted, target in zip(self.parts_, self._part_names, strict=True)
            for name in ParameterPosterior(fitted).names
        ]

    @property
    def history_(self) -> Any:
        """The objective at each step of learning; for SVGP, each batch's estimate of the bound."""
        return self._map_parts(lambda fitted: fitted.history)

    @property
    def converged_(self) -> Any:
        """Whether the last stage of learning met its tolerance; None if nothing was learned."""
        return self._map_parts(lambda fitted: fitted.result.converged)

    @property
    def inducing_points_(self) -> Any:
        """The inducing points of Sparse or SVGP, in the inputs' units."""

        def get_points(fitted: FittedGP) -> Array:
            if fitted.inducing_points is None:
                raise AttributeError(f"{fitted.result.method!r} has no inducing points")
            return fitted.inducing_points.copy()

        return self._map_parts(get_points)

    @property
    def notes_(self) -> list[str]:
        """Notes on the fit's automatic choices and data corrections."""
        return [*self._table_notes, *(note for fitted in self.parts_ for note in fitted.notes)]

    @property
    def _table_notes(self) -> list[str]:
        return [*self._notes, *self.encoding_.notes]

    @property
    def keeps_rows_(self) -> bool:
        """Whether the model, and so its file, holds training rows."""
        return any(fitted.keeps_rows for fitted in self.gps_)

    @property
    def relevances_(self) -> Array:
        """The ARD relevances: each column's standard deviation over its shortest lengthscale."""
        input_relevances = np.array(
            [fitted.kernel.compute_relevance(fitted.scales.std) for fitted in self.parts_]
        )
        return np.array(
            [
                input_relevances[:, input_slice].max(initial=0)
                for input_slice in self.encoding_.slices
            ]
        )

    @property
    def feature_importances_(self) -> Array:
        """Each column's permutation importance, summing to 1 and averaged over targets."""
        gps = self.parts_
        if self._importances is None:
            with self.computing():
                slices = self.encoding_.slices
                part_importances = [
                    importance.compute_importances(fitted.predict, self.sample_inputs_, slices)
                    for fitted in gps
                ]
            self._importances = np.average(
                part_importances, axis=0, weights=self._outputs.part_variances
            )
        return self._importances

    def summary(self) -> str:
        """Return the fitted parameters, the notes, and the columns in order of importance."""
        names, gps = self.column_names_, self.parts_
        columns = format_count(len(names), "column")
        lines = [f"{type(self).__name__} on {self.n_rows_:,} rows and {columns}"]
        lines += [*self._table_notes, *summary.describe_coordinates(self.encoding_.coordinates)]
        if counts := [f"{c.name} ({len(c.inputs)})" for c in self.columns_ if c.inputs[1:]]:
            more = f", and {len(counts) - 8} more" if counts[8:] else ""
            lines.append(f"Columns that became several inputs: {', '.join(counts[:8])}{more}.")
        for i, fitted in enumerate(gps):
            if len(self.gps_) > 1:
                lines += ["", f"Target: {self._part_names[i]}"]
            lines += summary.describe_fit(
                fitted, self.encoding_.inputs, self._get_mean_coefficients(fitted)
            )
        ranking = summary.format_ranking(names, self.feature_importances_, self.relevances_)
        return escape_control_characters("\n".join([*lines, "", *ranking]))

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self._repr_html_()}

    def _repr_html_(self) -> str:
        if not self.__sklearn_is_fitted__():
            return str(estimator_html_repr(self))
        text = self.summary().rsplit("\n\n", 1)[0]
        return summary.format_html(text, self.column_names_, self.feature_importances_)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to `path` for `covary.load`. A failure leaves an existing file intact."""
        self.feature_importances_  # noqa: B018  (cache them now: `_sample` is not saved)
        saved = copy.copy(self)
        saved._joint = self._outputs
        del saved._gps  # Derived from `_outputs` on load.
        if not self.keeps_rows_:
            saved.encoding_ = self.encoding_.to_anonymized()
        with restrict_permissions(self._sources):
            persistence.save(saved, path)
