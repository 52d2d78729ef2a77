"""What a model file may hold: each record's tag and keys, and the class and attributes behind them.

Tags and keys are the file format, and never change. To move or rename a class, edit its path here.
To rename an attribute, list it as `key=attribute`.
"""

from functools import cached_property
from importlib import import_module
from typing import Any


def _keys(listed: str) -> dict[str, str]:
    return {word.split("=")[0]: word.split("=")[-1] for word in listed.split()}


class Record:
    """`fields` go to the class's constructor. An estimator's fitted `state` is set afterwards."""

    def __init__(self, path: str, fields: str, state: str = "") -> None:
        self.path, self.fields, self.state = f"covary.{path}", _keys(fields), _keys(state)

    @cached_property
    def kind(self) -> Any:
        """Imported on first use, so that opening a regressor loads no forecasting code."""
        module, _, name = self.path.rpartition(".")
        return getattr(import_module(module), name)


_PARAMETRISED = "fixed bounds priors"
_TERM = f"{_PARAMETRISED} variance columns"
_STATIONARY = f"{_TERM} lengthscale axes"
_INDUCING = "n_inducing inducing_points learn_inducing"
_VECCHIA = (
    "gp data k indexed likelihood_size coefficients log_evidence tree_precision precision "
    "fills_slots"
)
_ESTIMATOR = (
    "kernel method likelihood mean optimize device n_threads random_state verbose checkpoint "
    "time_limit coordinates monotonic_cst"
)
_FITTED = (
    "n_features=n_features_in_ feature_names=feature_names_in_ target_names=target_names_ "
    "encoding=encoding_ gps=_gps outputs=_outputs notes=_notes importances=_importances"
)

SCHEMA = {
    "regressor": Record(
        "estimators.regressor.GPRegressor",
        f"{_ESTIMATOR} noise_std transform outputs bounds",
        f"{_FITTED} flat=_flat weight_scale=_weight_scale "
        "present=_present exposure_name=exposure_name_",
    ),
    "classifier": Record(
        "estimators.classifier.GPClassifier",
        f"{_ESTIMATOR} class_weight",
        f"{_FITTED} classes=classes_",
    ),
    "forecaster": Record(
        "forecast.forecaster.Forecaster",
        "kernel periods log holidays likelihood n_threads verbose",
        "series=_series by=_by encoding=_encoding spelling=_spelling notes=_notes failed=failed_",
    ),
    # Series
    "series": Record("forecast.series.Series", "calendar times y model known own_axis notes"),
    "calendar": Record(
        "forecast.calendar.Calendar", "kind step last slots day zone local weekdays"
    ),
    "points": Record("forecast.points.Points", "times x X"),
    "single_gp": Record("forecast.single_gp.SingleGP", "owners log fitted"),
    "average": Record("forecast.average.Average", "observed z scale factor"),
    "observed": Record(
        "forecast.average.Observed",
        "points y design transforms glitches shifts closed closed_period often_zero",
    ),
    "design": Record("forecast.design.Design", "length origin seasons regressors borrowed"),
    "season": Record("forecast.seasons.Season", "name period count wanders"),
    "covariate": Record("forecast.regressors.Covariate", "name column levels centre scale knots"),
    "holidays": Record("forecast.regressors.Holidays", "place days names zone name"),
    "days_of_year": Record("forecast.regressors.DaysOfYear", "spans name"),
    "days_of_month": Record("forecast.regressors.DaysOfMonth", "days name"),
    # Columns
    "encoding": Record(
        "estimators.encoding.Encoding",
        "columns schema remarks=column_notes coordinates ranges grouped=group_count",
    ),
    "coordinates": Record(
        "estimators.coordinates.Coordinates", "names west=min_longitude circles=is_global"
    ),
    "spelling": Record(
        "io.schema.Spelling",
        "kind missing decimal separator unit fractions open_ends dates zone declared mixed_case "
        "order",
    ),
    "measured": Record(
        "estimators.columns.NumericColumn",
        "name kind fill=fill_value flagged=has_missing_indicator cycles west=min_longitude",
    ),
    "levels": Record(
        "estimators.levels.CategoricalColumn", "name levels=categories table=embedding kind hashes"
    ),
    "text": Record(
        "estimators.text.TextColumn",
        "name buckets idf coefficients kind",
    ),
    "unused": Record("estimators.columns.UnusedColumn", "name reason kind"),
    # Fitted models
    "fitted_gp": Record(
        "model.fitted.FittedGP",
        "result n_rows scales notes log_jacobian usual_weight=unit_weight of_row=row_indices "
        "imputed widened=updated_transform noise_shape=noise_model calibration monotone",
    ),
    "outputs": Record(
        "model.outputs.Outputs", "parts mixing is_joint basis n_scored=component_count"
    ),
    "output_basis": Record("model.output_basis.OutputBasis", "transforms centre scale loadings"),
    "result": Record(
        "training.result.FitResult",
        "method posterior template history converged keeps_rows variance_inflation "
        "theta_root=theta_factor",
    ),
    "gp": Record(
        "gp.GP", f"{_PARAMETRISED} kernel likelihood mean unit=target_scale trend basis transform"
    ),
    "target_transform": Record(
        "core.target_transform.TargetTransform",
        "power middle=fixed_point shift low high floor=lower_bound ceiling=upper_bound "
        "is_inferred warp",
    ),
    "prior": Record("core.priors.Prior", "distribution scale"),
    "scales": Record(
        "core.parameters.Scales",
        "std rms variance zoom=lengthscale_multiplier noise_share=noise_fraction isotropic",
    ),
    "plane": Record("means.LinearMean", "level=intercept centre slopes box=input_bounds"),
    "basis": Record("means.Basis", "prior_std centre directions"),
    "coefficients": Record("inference.coefficients.Coefficients", "precision shift"),
    "user_mean": Record("means.UserMean", "function"),
    "calibration": Record(
        "calibration.Calibration",
        "variance mean_shift link shape masses mean_range near_ratio class_weights period "
        "conformal rescaling",
    ),
    "training_period": Record("calibration.drift.TrainingPeriod", "column start end"),
    "conformal": Record("calibration.conformal.Conformal", "offset shape odds"),
    "monotone_mean": Record(
        "model.monotone.MonotoneMean", "link basis weights is_hidden remainder"
    ),
    "monotone_link": Record("model.monotone.Link", "transform"),
    "monotone_basis": Record(
        "model.monotone.MonotoneBasis",
        "columns signs knots coarse_knots gate_columns gate_knots is_categorical",
    ),
    "residual_shape": Record("calibration.shape.ResidualShape", "anchors curves"),
    "point_masses": Record(
        "calibration.point_masses.PointMasses", "log_odds location location_scale has_exposure"
    ),
    "additive_splines": Record(
        "calibration.additive.AdditiveSplines", "columns knots values limits"
    ),
    "weight_scale": Record("core.weights.WeightScale", "unit limit"),
    "noise_shape": Record("calibration.variance.NoiseVarianceModel", "columns knots values limits"),
    "noise_factor": Record(
        "calibration.variance.VarianceCalibrator", "columns knots values limits"
    ),
    "label_link": Record(
        "calibration.label_link.LabelLink",
        "weights log_variance base_rates logistic logistic_weight",
    ),
    "logistic": Record("calibration.logistic.Logistic", "columns scaling coefficients"),
    "dataset": Record(
        "core.dataset.Dataset",
        "X y known_variance offset weight exposure precision copies censoring",
    ),
    # Posteriors
    "exact_posterior": Record(
        "inference.exact.ExactPosterior", "gp data alpha coefficients log_evidence precision"
    ),
    "state_space_posterior": Record(
        "inference.state_space.posterior.StateSpacePosterior", "gp data tolerance"
    ),
    "vecchia_posterior": Record("inference.vecchia.posterior.VecchiaPosterior", _VECCHIA),
    "full_scale_posterior": Record(
        "inference.vecchia.full_scale.FullScalePosterior", f"Z {_VECCHIA}"
    ),
    "regional_posterior": Record(
        "inference.vecchia.regional.RegionalPosterior",
        "gp data k indexed likelihood_size regions coefficients log_evidence precision Z sums",
    ),
    "regions": Record(
        "inference.vecchia.regions.Regions", "space partition parts row_count max_rows"
    ),
    "search_space": Record("inference.vecchia.regions.SearchSpace", "kernel reference reductions"),
    "partition": Record("compute.partition.Partition", "nodes limits scales"),
    "stacked_view": Record("inference.views.StackedView", "gp joint number=output_index"),
    "mixture": Record("inference.mixture.Mixture", "members shares_variance=has_common_variance"),
    "propagated_posterior": Record(
        "inference.propagation.PropagatedPosterior", "gp data inner excess"
    ),
    "inducing_posterior": Record(
        "inference.inducing.InducingPosterior", "gp Z jitter q log_evidence"
    ),
    "natural_parameters": Record("inference.variational.NaturalParameters", "precision shift"),
    # Methods
    "exact": Record("inference.exact.Exact", ""),
    "state_space": Record("inference.state_space.StateSpace", "tolerance"),
    "vecchia": Record(
        "inference.vecchia.Vecchia",
        "n_neighbors likelihood_neighbors likelihood_rows inducing_points",
    ),
    "sparse": Record("inference.sparse.Sparse", _INDUCING),
    "svgp": Record(
        "inference.svgp.SVGP",
        f"{_INDUCING} batch_size natural_step learning_rate momentum max_steps tol closing_pass "
        "precision",
    ),
    # Kernels
    "sum": Record("kernels.base.Sum", f"{_PARAMETRISED} parts"),
    "product": Record("kernels.base.Product", f"{_PARAMETRISED} parts carrier"),
    "rbf": Record("kernels.stationary.RBF", _STATIONARY),
    "matern": Record("kernels.stationary.Matern", f"{_STATIONARY} nu"),
    "rational_quadratic": Record("kernels.stationary.RationalQuadratic", f"{_STATIONARY} alpha"),
    "laplace": Record("kernels.stationary.Laplace", _STATIONARY),
    "additive": Record("kernels.additive.Additive", f"{_TERM} centre levels"),
    "asinh": Record("kernels.warped.Asinh", f"{_TERM} kernel inputs reach centre scale"),
    "warped": Record(
        "kernels.warped.Warped", f"{_TERM} kernel inputs segments knots heights stretch"
    ),
    "place": Record("kernels.place.Place", f"{_TERM} kernel inputs sphere anisotropy centre"),
    "coregion": Record("kernels.coregion.Coregion", f"{_TERM} n_factors levels loadings own"),
    "nugget": Record("kernels.coregion.Nugget", _TERM),
    "with_derivatives": Record(
        "kernels.derivatives.WithDerivatives", f"{_PARAMETRISED} kernel spans"
    ),
    "categorical": Record("kernels.categorical.Categorical", _STATIONARY),
    "periodic": Record("kernels.periodic.Periodic", f"{_STATIONARY} period"),
    "harmonics": Record("kernels.periodic.Harmonics", f"{_TERM} period count falloff"),
    "linear": Record("kernels.dot.Linear", _TERM),
    "constant": Record("kernels.dot.Constant", _TERM),
    "random_walk": Record("kernels.walk.RandomWalk", f"{_TERM} origin"),
    "damped_trend": Record("kernels.walk.DampedTrend", f"{_TERM} origin lengthscale"),
    "oscillator": Record("kernels.periodic.Oscillator", f"{_TERM} period lengthscale"),
    "nngp": Record(
        "kernels.network.NNGP",
        f"{_TERM} depth activation weight_variance bias_variance centre scale",
    ),
    # Likelihoods
    "gaussian": Record("likelihoods.additive.Gaussian", f"{_PARAMETRISED} noise_std"),
    "student_t": Record("likelihoods.additive.StudentT", f"{_PARAMETRISED} noise_std df"),
    "censored_gaussian": Record(
        "likelihoods.censored.CensoredGaussian", f"{_PARAMETRISED} noise_std"
    ),
    "binomial": Record("likelihoods.binomial.Binomial", _PARAMETRISED),
    "ordinal": Record("likelihoods.ordinal.Ordinal", f"{_PARAMETRISED} widths"),
    "poisson": Record("likelihoods.counts.Poisson", _PARAMETRISED),
    "negative_binomial": Record(
        "likelihoods.counts.NegativeBinomial", f"{_PARAMETRISED} dispersion"
    ),
    "bernoulli": Record("likelihoods.labels.Bernoulli", _PARAMETRISED),
    "softmax": Record("likelihoods.labels.Multiclass", _PARAMETRISED),
}
_TAGS = {record.path: tag for tag, record in SCHEMA.items()}


def tag_of(kind: type) -> str | None:
    """A user's subclass of an estimator is saved as that estimator; any other has no tag."""
    for base in kind.__mro__:
        if tag := _TAGS.get(f"{base.__module__}.{base.__qualname__}"):
            return tag if base is kind or SCHEMA[tag].state else None
    return None
