"""A fit to values and their observed derivatives."""

from dataclasses import replace

import numpy as np

from covary.auto.config import FitConfig, resolve_method
from covary.auto.given_kernel import fit_exact, inflate_variances
from covary.auto.stacking import Output, add_index_scale, move_noise_to_rows, stack_rows
from covary.compute import Array
from covary.core.dataset import Dataset
from covary.core.parameters import Scales
from covary.gp import GP
from covary.inference import Exact
from covary.inference.gram import Gram
from covary.kernels import (
    RBF,
    Additive,
    Constant,
    Kernel,
    Laplace,
    Nugget,
    Oscillator,
    RandomWalk,
    Warped,
)
from covary.kernels.derivatives import WithDerivatives
from covary.likelihoods.additive import Gaussian, GroupedGaussian
from covary.model.fitted import FittedGP
from covary.training.context import FitContext
from covary.training.map_learner import replace_smoothness

MAX_OBSERVATIONS = 5000  # Of values and slopes together, as the docs state.
_EXACT_SLOPE_STD = 1e-8
_ROUNDING = 1e-9, 1e-13  # In the variances of slopes, which are differences, and of values.


def _require_smooth(kernel: Kernel, observed: Array) -> None:
    for term in kernel.get_terms():
        rough = isinstance(term, Additive | Laplace | Nugget | Oscillator | RandomWalk | Warped)
        if (rough or term.is_categorical or getattr(term, "nu", 1) < 1) and observed[
            term.selection
        ].any():
            name = "Matern(nu=0.5)" if hasattr(term, "nu") else type(term).__name__
            raise ValueError(
                f"y_gradient needs a smooth kernel, and the functions of {name} have no slope; "
                "use RBF, or Matern with nu of 1.5 or 2.5"
            )


def _require_support(config: FitConfig, data: Dataset, slope_count: int) -> None:
    for allowed, what in (
        (type(config.likelihood) is Gaussian, "Gaussian noise"),
        (isinstance(resolve_method(config.method), Exact | None), "the exact method"),
        (config.transform != "log", "no transform"),
        (data.exposure is None, "no exposure"),
    ):
        if not allowed:
            raise ValueError(f"y_gradient goes only with {what}")
    if (count := len(data) + slope_count) > MAX_OBSERVATIONS:
        raise ValueError(
            f"there are {count:,} values and slopes, and y_gradient takes "
            f"{MAX_OBSERVATIONS:,}; give fewer, or leave the slopes out"
        )


def fit_with_gradients(
    config: FitConfig, data: Dataset, X: Array, gradients: Array, context: FitContext
) -> FittedGP:
    """`gradients` is shaped like the inputs X, with NaN where a slope was not observed."""
    is_observed, context = ~np.isnan(gradients), replace(context, notes=[])
    _require_support(config, data, int(is_observed.sum()))
    output = Output.from_data(replace(config, geography=None, method="exact"), data, context)
    template, spans = output.problem.template, Scales.from_data(X, 1.0).std
    _require_smooth(template.kernel, is_observed.any(axis=0))
    slopes = [
        Dataset(X[known], gradient[known, None] * span)
        for known, gradient, span in zip(is_observed.T, gradients.T, spans, strict=True)
    ]
    rows = stack_rows([output.problem.data, *slopes])
    wrapper = WithDerivatives(RBF(spans), spans)
    points, stencil = wrapper.build_stencil(rows.X)
    is_slope = rows.X[:, -1:] > 0
    rows = replace(
        rows,
        y=np.where(
            is_slope,
            (rows.y - stencil @ template.evaluate_mean(points)) / template.target_scale,
            rows.y,
        ),
    )

    noise = template.gaussian
    if noise.noise_std != 0:  # With nothing learned, slopes are taken to be exact.
        others = None if config.optimize else np.full(len(spans), _EXACT_SLOPE_STD)
        noise = GroupedGaussian(**noise.get_params(), others=others, n_groups=1 + len(spans))
    scales = add_index_scale(replace(output.problem.scales, std=spans))
    intercept = Constant(
        variance=config.thresholds.initial.intercept_variance * scales.variance, fixed=True
    )
    problem = replace(
        output.problem,
        data=rows,
        scales=scales,
        context=context,
        optimize=config.optimize,
        choose_kernel=False,
    )
    kernels = [template.kernel]
    if config.kernel is None and config.optimize:
        smooth = replace_smoothness(template.kernel, np.inf)
        # A slope that changes fast in one region would shorten a lone lengthscale everywhere.
        kernels += [smooth, template.kernel.get_terms()[0] + template.kernel]
    results = [
        fit_exact(
            replace(
                problem,
                template=GP(
                    wrapper.replace(kernel=kernel + intercept if template.basis else kernel), noise
                ),
            ),
            config.thresholds,
        )
        for kernel in kernels
    ]
    best = max(results, key=lambda result: result.posterior.log_evidence)
    gp = inflate_variances(replace(problem, choose_kernel=len(kernels) > 1), best.gp)[0]
    assert isinstance(gp.kernel, WithDerivatives)
    template = template.replace(kernel=gp.kernel.kernel, likelihood=Gaussian(gp.gaussian.noise_std))
    rounding = (
        np.where(is_slope[:, 0], *_ROUNDING)
        * np.asarray(Gram(gp.kernel, rows.X).build_lower()).diagonal()
    )
    rows = replace(
        rows,
        known_variance=rounding + (0.0 if rows.known_variance is None else rows.known_variance),
    )
    joint = replace(best, posterior=Exact().condition(*move_noise_to_rows(gp, rows)))
    context.add_note(
        f"Conditioned exactly on {len(data):,} values and {is_observed.sum():,} slopes."
    )
    return output.build_fitted_gp(template, 0, joint, context.notes)
