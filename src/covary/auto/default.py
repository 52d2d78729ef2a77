"""The default model: learned on batches, and averaged over its parameters."""

import math
import threading
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from covary.auto.conditioning import select_approximation
from covary.auto.config import FitConfig
from covary.auto.default_kernel import has_hierarchical_prior
from covary.auto.default_model import BatchObjective, DefaultModel, HierarchicalModel
from covary.auto.matern_trial import try_matern_kernel
from covary.auto.plan import FitPlan
from covary.auto.thresholds import Thresholds
from covary.auto.tuning import tune_to_neighbours
from covary.compute import Array
from covary.compute.blocks import should_parallelize
from covary.compute.dispatch import activate_namespace
from covary.compute.threads import map_parallel, use_threads
from covary.core.dataset import Dataset
from covary.gp import GP
from covary.inference import Method, Sparse, Vecchia
from covary.inference.exact import ExactPosterior
from covary.inference.gram import Gram
from covary.inference.mixture import Mixture
from covary.inference.posterior import Posterior
from covary.inference.precision import WHITENING_MARGIN, select_precision
from covary.inference.propagation import (
    PropagatedPosterior,
    add_basis_covariance,
    compute_leave_one_out,
    propagate_dense,
    set_unit_noise,
)
from covary.inference.vecchia.regional import RegionalPosterior
from covary.inference.vecchia.regions import Regions
from covary.kernels import Kernel, Place, RationalQuadratic
from covary.likelihoods import Gaussian
from covary.training.batches import Batches, sample_cluster
from covary.training.context import FitContext
from covary.training.inducing import finalize_result
from covary.training.map_learner import SCALE_RATIO
from covary.training.optimize import Objective
from covary.training.problem import Problem
from covary.training.propagation import approximate_sites
from covary.training.result import FitResult
from covary.training.stochastic import NormalPosterior, fit_normal


def fit_default(problem: Problem, plan: FitPlan, data: Dataset, config: FitConfig) -> FitResult:
    """`data` is the problem's rows, in the target's units."""
    context = replace(problem.context, notes=[])  # Its notes are dropped if one Matérn wins.
    result = _fit_default_kernel(replace(problem, context=context), plan, data, config)
    if (
        plan.tries_matern
        and not config.has_labels
        and (matern := try_matern_kernel(problem, data, result, config.thresholds))
    ):
        return matern
    problem.context.notes.extend(context.notes)
    return result


def _fit_default_kernel(
    problem: Problem, plan: FitPlan, data: Dataset, config: FitConfig
) -> FitResult:
    thresholds = config.thresholds
    batches = build_batches(
        data, problem.context, thresholds, has_labels=config.has_labels, pair_count=plan.pair_count
    )
    problem = select_initial_lengthscale(problem, batches, thresholds, len(data))
    model, effects = learn_effects(problem, plan, batches, data, config)
    return condition_default(problem, plan, data, model, effects)


@activate_namespace(None)
def learn_effects(
    problem: Problem, plan: FitPlan, batches: Batches, data: Dataset, config: FitConfig
) -> tuple[DefaultModel, NormalPosterior]:
    """Learn on `batches`, and then on rows of `data` given their neighbours there.

    It runs on the host, as its steps are too small to amortize transfers to a device.
    """
    context, thresholds = problem.context, config.thresholds
    group_input = config.select_group_input(data.X)
    model = DefaultModel(problem, thresholds, group_input=group_input, time_input=config.time_input)
    effects = NormalPosterior(0 * model.prior_std, 0 * model.prior_std)
    if problem.optimize:
        # The density of labels rises without end as the noise falls, which is no progress.
        may_extend = not config.has_labels
        effects = fit_effects(model, batches, context, plan.step_count, may_extend=may_extend)
        if group_input is None:  # A row's neighbours are of its own group.
            effects = tune_to_neighbours(problem, model, effects, data, plan.tuning_weight)
    return model, effects


def condition_default(
    problem: Problem,
    plan: FitPlan,
    data: Dataset,
    model: DefaultModel,
    effects: NormalPosterior,
    regions: Regions | None = None,
) -> FitResult:
    """Condition on `data`, in the target's units; or on `regions`, of which it is a sample."""
    context, gp = problem.context, model.build_gp(effects.mean)
    context.progress("Conditioning on all rows", 0, None)
    rows = gp.standardize_data(data)
    if isinstance(gp.likelihood, Gaussian):
        method, posterior = build_posterior(
            model, effects, gp, rows, plan, context, regions, may_drop_neighbours=True
        )
    else:
        sites = approximate_sites(gp, rows)
        method, inner = build_posterior(
            model, effects, set_unit_noise(gp), sites.rows, plan, context, regions
        )
        posterior = PropagatedPosterior(gp, rows, inner, sites.excess)
    factor = model.prior.loadings.multiply(effects.std[:-1]).tocoo()
    result = FitResult(
        method,
        posterior,
        problem.template,
        np.array(effects.history),
        effects.is_finished if problem.optimize else None,
        theta_factor=(factor.data, *factor.coords),
    )
    is_sparse = isinstance(method, Sparse)
    return finalize_result(replace(problem, data=rows), result) if is_sparse else result


def build_batches(
    data: Dataset, context: FitContext, thresholds: Thresholds, **options: Any
) -> Batches:
    return Batches(data, thresholds.batch_rows, thresholds.pool_rows, context.rng, **options)


def is_spatial_only(kernel: Kernel) -> bool:
    """Such a map has few parameters and very many cells to predict, so it is never a mixture."""
    has_coordinates = any(isinstance(term, Place) for term in kernel.get_terms())
    return has_coordinates and not has_hierarchical_prior(kernel)


def build_posterior(
    model: HierarchicalModel,
    effects: NormalPosterior,
    gp: GP,
    rows: Dataset,
    plan: FitPlan,
    context: FitContext,
    regions: Regions | None = None,
    *,
    may_drop_neighbours: bool = False,
) -> tuple[Method, Posterior]:
    """Condition `gp`, at the mean of `effects`; and for a mixture, also at draws from them."""
    thresholds = model.thresholds
    if isinstance(plan.method, Vecchia):
        neighbours = plan.method.condition(gp, rows, is_default=True)
        if regions:
            neighbours = RegionalPosterior.from_sample(neighbours, regions)
        return select_approximation(
            plan.method,
            neighbours,
            context,
            thresholds,
            may_drop_neighbours=may_drop_neighbours,
        )
    precision = select_precision(gp, rows, WHITENING_MARGIN)
    is_uncertain = effects.history and effects.is_finished and effects.std.any()
    if not (plan.mixture_pairs and is_uncertain) or is_spatial_only(gp.kernel):
        return plan.method, ExactPosterior.from_data(gp, rows, precision)
    draws = effects.std * context.rng.standard_normal((plan.mixture_pairs, len(effects.std)))
    kernels = [model.build_gp(effects.mean + draw).kernel for draw in (*draws, *-draws)]
    with use_threads(None if should_parallelize(len(rows)) else 1):
        members = map_parallel(
            lambda kernel: ExactPosterior.from_data(gp.replace(kernel=kernel), rows, precision),
            [gp.kernel, *kernels],
        )
    context.add_note(f"Averaged over {len(members)} likely settings of the parameters.")
    # The central variance is below the members' mean, which a variance calibrator corrects.
    return plan.method, Mixture(members, len(rows) >= thresholds.min_calibration_rows)


def select_initial_lengthscale(
    problem: Problem, batches: Batches, thresholds: Thresholds, row_count: int
) -> Problem:
    """Shorten the smooth term's start, if that lowers a cluster's leave-one-out error by far."""
    if not (problem.is_learning and problem.choose_kernel):
        return problem

    def shorten_smooth_term(gp: GP, divisor: float) -> GP:
        changes = (
            {"lengthscale": term.lengthscale / divisor}
            if isinstance(term, RationalQuadratic)
            else {}
            for term in gp.kernel.get_terms()
        )
        return gp.replace(kernel=gp.kernel.replace_parameters(changes))

    def compute_error(gp: GP) -> float:
        gp.reuse_structure(start)
        K = Gram(gp.kernel, rows.X).build_lower()
        if isinstance(gp.likelihood, Gaussian):
            observed, noise = rows, gp.likelihood.compute_noise_variance(rows)
        else:
            observed = propagate_dense(
                K, gp.likelihood, gp.basis, rows, thresholds.batch_sweeps
            ).rows
            noise = observed.relative_noise_variance
        K = add_basis_covariance(K, gp.basis, rows.X)
        return float(np.mean(compute_leave_one_out(K, noise, observed.y)[0] ** 2))

    # The shortest start is the spacing of rows on a grid of up to three dimensions.
    rows_per_axis = row_count ** (1 / min(problem.data.X.shape[1], 3))
    cluster = sample_cluster(batches.pool, batches.size, batches.rng)
    start, rows = problem.start_gp, problem.template.standardize_data(cluster)
    divisors = [
        SCALE_RATIO**power for power in range(2 + int(math.log(rows_per_axis, SCALE_RATIO)))
    ]
    with use_threads(None if should_parallelize(len(rows)) else 1), activate_namespace(None):
        errors = map_parallel(compute_error, [shorten_smooth_term(start, d) for d in divisors])
    best = int(np.argmin(errors))
    if errors[best] < thresholds.short_start_gain * errors[0]:
        return replace(problem, template=shorten_smooth_term(problem.template, divisors[best]))
    return problem


def fit_effects(
    model: HierarchicalModel,
    batches: Batches,
    context: FitContext,
    step_count: int,
    *,
    at_mode: bool = False,
    may_extend: bool = False,
) -> NormalPosterior:
    """Run the stochastic learner on `batches`."""
    weight, row_count = model.compute_batch_weight(batches.size), model.row_count
    objectives: dict[int, tuple[Dataset, BatchObjective]] = {}  # Each thread's last, for reuse.

    def evaluate_batch(rows: Dataset, effects: Array) -> tuple[float, Array]:
        if (thread := threading.get_ident()) not in objectives or objectives[thread][0] is not rows:
            objectives[thread] = rows, model.build_objective(rows)
        value, gradient = objectives[thread][1](effects)
        gradient = weight * gradient + model.differentiate_user_priors(effects)
        return value * row_count / len(rows), gradient

    def draw_objective(mean: Array, draw_index: int) -> Objective:
        return partial(evaluate_batch, batches.draw_batch(lambda: model.build_gp(mean).kernel))

    with use_threads(None if should_parallelize(batches.size) else 1), activate_namespace(None):
        return fit_normal(
            draw_objective,
            model.prior_std,
            step_count,
            context,
            at_mode=at_mode,
            max_step_count=model.thresholds.step_counts[-1] if may_extend else 0,
            pair_count=batches.pair_count,
            tolerance=model.thresholds.min_step_gain * row_count,
        )
