"""One fit, from an estimator's settings and a target's rows to a `FittedGP`."""

from dataclasses import replace
from functools import partial

from covary.auto.calibrate import calibrate_labels, calibrate_regression
from covary.auto.clusters import fit_default_on_clusters
from covary.auto.config import FitConfig, resolve_method
from covary.auto.default import fit_default
from covary.auto.given_kernel import fit_given_kernel
from covary.auto.plan import DataShape, plan_fit
from covary.auto.problem import build_problem
from covary.auto.rare_classes import sample_rare_classes
from covary.auto.transform import describe_transform
from covary.auto.weights import MergedRows, merge_copies
from covary.core.dataset import Dataset
from covary.core.formatting import format_count
from covary.inference import Sparse, StateSpace, Vecchia
from covary.likelihoods import Gaussian
from covary.likelihoods.additive import NormalNoise
from covary.model.fitted import FittedGP
from covary.training.context import FitContext
from covary.training.regions import find_regions


def fit_gp(config: FitConfig, data: Dataset, context: FitContext) -> FittedGP:
    context = replace(context, notes=[])
    if not config.is_default or data.in_memory_sample is data:
        return _fit_merged(config, merge_copies(config, data, context), len(data), context)
    sample = data.in_memory_sample
    if not isinstance(config.likelihood, Gaussian):  # Each of its rows would need a site too.
        sample = sample.sample(config.thresholds.pool_rows, context.rng)
    fitted = _fit_merged(config, merge_copies(config, sample, context), len(data), context, data)
    return _finish_stream(fitted, data, context)


def _fit_merged(
    config: FitConfig,
    merged: MergedRows,
    row_count: int,
    context: FitContext,
    stream: Dataset | None = None,
) -> FittedGP:
    """`stream` is for the default model, and `merged` is then a sample of it."""
    data, row_indices, unit_weight = merged
    is_streamed = data.in_memory_sample is not data
    problem = build_problem(config, data, context)
    shape = DataShape(len(stream or data), data.X.shape[1], is_streamed or stream is not None)
    plan = plan_fit(shape, config, problem.template.kernel)
    context.notes.extend(plan.describe())
    if data.censoring is not None:
        above, below = (int(data.copy_counts @ (data.censoring == side)) for side in (1, -1))
        context.add_note(
            f"Censored targets{' in the sample' if stream else ''}: {above:,} are above their "
            f"values, and {below:,} below."
        )
    if is_streamed:
        context.add_note(
            f"Streamed the rows: learned from a sample of {len(data.X):,}, and conditioned on all."
        )
    if plan.uses_clusters:
        stream = stream and stream.map_rows(
            partial(Dataset.divide_weights, unit_weight=unit_weight)
        )
        result = fit_default_on_clusters(
            problem, plan, data, stream, config, counts_copies=unit_weight is None
        )
    elif plan.learner == "stochastic":
        result = fit_default(problem, plan, data, config)
    else:
        result = fit_given_kernel(problem, plan, config.thresholds)
    if result.gp.transform:
        context.add_note(describe_transform(result.gp.transform))
    log_jacobian = result.gp.log_jacobian(data)
    fitted = FittedGP(
        result, row_count, problem.scales, context.notes, log_jacobian, unit_weight, row_indices
    )
    if problem.is_learning and _should_calibrate(config, fitted, data):
        with context.stop.run_optional():
            context.progress("Calibrating intervals", 0, None)
            fitted = calibrate_regression(config, fitted, context)
    return fitted


def fit_classes(
    config: FitConfig, data: Dataset, context: FitContext, *, may_regress: bool
) -> FittedGP:
    """Fit by a calibrated regression on the labels, or else with the config's likelihood.

    `data.y` has a column of 0 and 1 for each class; for two classes, just one. For an ordinal
    likelihood it has one column of class indices.
    """
    regression = replace(config, likelihood=Gaussian(), has_labels=True)
    if not may_regress:
        return fit_gp(config, data, context)
    method, regression_context = resolve_method(config.method), replace(context, notes=[])
    sample, class_multipliers = data.in_memory_sample, None
    if regression.is_default and sample is not data:
        sample, class_multipliers = sample_rare_classes(data, config.thresholds, context)
    merged = merge_copies(regression, sample, regression_context)
    is_costly = (
        data.y.shape[1] > 1
        or len(merged.data) > config.thresholds.sample_rows
        or config.categorical
    )
    prefers_regression = isinstance(method, Vecchia | StateSpace) or (method is None and is_costly)
    if not (regression.is_default or (prefers_regression and data.in_memory_sample is data)):
        return fit_gp(config, data, context)
    stream = None if data.in_memory_sample is data else data
    fitted = _fit_merged(regression, merged, len(data), regression_context, stream)
    fitted = calibrate_labels(regression, fitted, merged.data, context, class_multipliers)
    return _finish_stream(fitted, data, context) if stream else fitted


def _finish_stream(fitted: FittedGP, data: Dataset, context: FitContext) -> FittedGP:
    """Note what the default model kept of a stream. Inducing points alone first sum every row."""
    method, note = fitted.result.method, "Streamed the rows, and kept only a sample of them."
    if regions := find_regions(fitted.posterior):
        count = format_count(len(regions.partition.regions), "region")
        note = f"Streamed the rows: learned from a sample, and keeps them all on disk, in {count}."
    if isinstance(method, Sparse) and not context.stop.interrupted:
        with context.stop.run_optional():
            rows = data.map_rows(partial(Dataset.divide_weights, unit_weight=fitted.unit_weight))
            gp = fitted.gp
            posterior = method.condition(gp, rows.map_rows(gp.standardize_data), context.progress)
            result = replace(fitted.result, posterior=posterior)
            fitted = replace(
                fitted, result=result, log_jacobian=gp.log_jacobian(rows), row_indices=None
            )
            note = "Streamed the rows: learned from a sample, and conditioned on all."
    return replace(fitted, notes=[*fitted.notes, note])


def _should_calibrate(config: FitConfig, fitted: FittedGP, data: Dataset) -> bool:
    """Whether the user gave neither a kernel nor the noise."""
    return (
        config.should_calibrate
        and not config.has_labels
        and config.kernel is None
        and (config.method == "auto" or isinstance(fitted.result.method, Vecchia))
        and isinstance(config.likelihood, NormalNoise)
        and config.likelihood.noise_std is None
        and data.known_variance is None
        and data.in_memory_sample is data
    )
