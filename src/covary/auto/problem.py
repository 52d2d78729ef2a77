"""From the settings and a target's rows to the `Problem` that a learner solves."""

import math
from dataclasses import replace

import numpy as np

from covary.auto.config import FitConfig
from covary.auto.default_kernel import build_default_kernel, build_matern_kernel
from covary.auto.transform import select_transform
from covary.compute import Array
from covary.core.dataset import Dataset
from covary.core.parameters import Scales
from covary.gp import GP
from covary.kernels import Categorical, Kernel
from covary.kernels.warped import InputMap
from covary.likelihoods import Additive, CensoredGaussian
from covary.means import Basis, fit_mean, zero_categorical_columns
from covary.training.context import FitContext
from covary.training.problem import Problem

_MIN_LEARNING_ROWS = 3  # One each for a variance, a lengthscale and the noise.
_RELATIVE_ROUNDING = 1e-14


def build_problem(config: FitConfig, data: Dataset, context: FitContext) -> Problem:
    likelihood, thresholds = config.likelihood, config.thresholds
    likelihood.check_rows(data.in_memory_sample)
    rows = (
        data.in_memory_sample
        if data.exposure is None
        else likelihood.per_unit(data.in_memory_sample)
    )
    if transform := select_transform(config, data):
        rows = replace(rows, y=transform(rows.y))
    latent = likelihood.rough_latent(rows.y)[0] - (0.0 if rows.offset is None else rows.offset)
    std_ratio = 1.0
    if isinstance(likelihood, CensoredGaussian) and rows.censoring is not None:
        latent, std_ratio = likelihood.impute_targets(rows)
    weights = _estimate_row_weights(rows)
    X = zero_categorical_columns(data.X, config.categorical) if config.mean == "linear" else data.X
    mean = fit_mean(config.mean, X, latent, weights)
    # A constant target sets its own scale, but a constant log rate or log odds has the scale 1.
    max_target = np.abs(latent).max() if isinstance(likelihood, Additive) else 1.0
    residual_std = _compute_residual_std(latent - mean(data.X), max_target, weights)
    residual_std *= std_ratio
    unit, prior_std = 1.0, thresholds.prior_stds.linked_coefficient
    if isinstance(likelihood, Additive):
        unit = 2.0 ** round(math.log2(residual_std))
        prior_std = thresholds.prior_stds.coefficient * residual_std / unit
    basis = None
    if config.mean in ("constant", "linear") and not config.is_literal:
        is_constant = config.mean == "constant"
        basis = Basis(prior_std) if is_constant else Basis.from_inputs(prior_std, X, weights)
    kernel = _initialize_kernel(config, replace(rows, y=latent), residual_std**2)
    template = GP(kernel, likelihood, mean=mean).to_target_scale(unit)
    template = template.replace(basis=basis, transform=transform)
    has_enough_rows = len(data) >= _MIN_LEARNING_ROWS
    if config.optimize and not has_enough_rows:
        context.add_note("There are too few rows to learn parameters, so they keep their starts.")
    scales = Scales.from_data(data.X, (residual_std / unit) ** 2, data.weight)
    if rows.precision is not None:  # The noise is that of one unit of exposure, not of a mean row.
        mean_precision = np.average(rows.precision, weights=rows.weight)
        scales = replace(scales, noise_fraction=math.sqrt(mean_precision) * scales.noise_fraction)
    categorical = [
        int(column)
        for term in kernel.get_terms()
        if isinstance(term, Categorical) and not config.is_default
        for column in np.arange(data.X.shape[1])[term.selection]
    ]
    return Problem(
        template,
        data.map_rows(template.standardize_data),
        scales,
        context,
        optimize=config.optimize and has_enough_rows,
        choose_kernel=config.kernel is None
        and (config.is_default or not config.geography)
        and not all(isinstance(term, Categorical) for term in kernel.get_terms()),
        categorical=categorical or config.categorical,
    )


def _initialize_kernel(config: FitConfig, rows: Dataset, variance: float) -> Kernel:
    """`rows` hold estimates of the latent function, whose residuals have that `variance`."""
    if kernel := config.kernel:
        is_noise_given = getattr(config.likelihood, "noise_std", 0.0) is not None
        if is_noise_given and not config.optimize:  # The textbook case.
            return kernel.fill_unit_defaults("variance")
    elif config.is_default:
        kernel = build_default_kernel(
            rows,
            config.categorical,
            variance,
            config.thresholds,
            config.geography,
            config.time_input,
            has_trend=config.mean != "linear",
        )
        names, first = (
            {"inputs": list(config.inputs)} if config.inputs else {},
            kernel.get_terms()[0],
        )
        kernel = kernel.replace_parameters(
            names if term is first and isinstance(term, InputMap) else {}
            for term in kernel.get_terms()
        )
    else:
        kernel = build_matern_kernel(rows.X.shape[1], config.categorical, config.geography)
    return kernel.initialize_from_data(rows.X, rows.y)


def _estimate_row_weights(data: Dataset) -> Array | None:
    """Return weights for least squares, before the noise variance is known."""
    known, weights = data.known_variance, 1 / data.relative_noise_variance
    if known is not None and known.min() < known.max():
        median = np.quantile(known, 0.5, weights=data.weight, method="inverted_cdf")
        return np.asarray(weights / (1 + known / (median or known[known > 0].min())))
    return None if data.weight is None and data.precision is None else weights


def _compute_residual_std(residuals: Array, max_target: float, weights: Array | None) -> float:
    """Return the residuals' RMS; or `max_target`, if they are only rounding errors."""
    max_residual = float(np.abs(residuals).max())
    if max_residual <= _RELATIVE_ROUNDING * max_target:
        return float(max_target) or 1.0
    return max_residual * math.sqrt(np.average((residuals / max_residual) ** 2, 0, weights).mean())
