"""Fitting a user's kernel, or one Matérn: each method's stages for the MAP learner."""

import math
from dataclasses import replace

import numpy as np

from covary.auto.conditioning import select_approximation
from covary.auto.plan import FitPlan
from covary.auto.thresholds import Thresholds
from covary.calibration.inflation import (
    MIN_INFLATION,
    NOISE_FREE_RBF_INFLATION,
    compute_inflation,
)
from covary.compute import Array
from covary.core.distinct import DistinctInputs
from covary.gp import GP
from covary.inference import SVGP, Exact, Sparse, StateSpace, Vecchia
from covary.inference.exact import require_exact_memory
from covary.inference.inducing import CollapsedBound
from covary.inference.state_space.posterior import compute_time_order
from covary.inference.vecchia import DEFAULT_NEIGHBOURS, require_vecchia_memory
from covary.inference.vecchia.posterior import VecchiaPosterior
from covary.kernels import RBF
from covary.training import inducing, stages
from covary.training.batches import sample_cluster
from covary.training.joint import optimize_with_points
from covary.training.map_learner import (
    BRIEF,
    FINE,
    ROUGH,
    SMOOTHNESSES,
    Stage,
    add_second_term,
    fit_map,
    run_stage,
)
from covary.training.optimize import Candidate
from covary.training.problem import Problem
from covary.training.result import FitResult
from covary.training.svgp import fit_svgp


def fit_given_kernel(problem: Problem, plan: FitPlan, thresholds: Thresholds) -> FitResult:
    """Learn the parameters, and condition on the rows by the plan's method."""
    method = plan.method
    if plan.exact_learning_rows:
        sample = replace(problem, data=problem.sample_rows(plan.exact_learning_rows))
        best = _learn_exactly(sample, thresholds)
        problem.context.progress("Conditioning on all rows", 0, None)
        gp, factor = inflate_variances(problem, best.gp) if best.history else (best.gp, 1.0)
        fixed = replace(problem, template=gp, optimize=False)
        result = fit_given_kernel(fixed, replace(plan, exact_learning_rows=None), thresholds)
        learned = FitResult.from_candidate(result.method, result.posterior, best, len(problem.data))
        return replace(learned, variance_inflation=factor)
    match method:
        case Exact():
            return fit_exact(problem, thresholds)
        case StateSpace():
            return _fit_state_space(problem, method, thresholds)
        case Vecchia():
            return _fit_vecchia(problem, method, plan, thresholds)
        case Sparse() if plan.is_adaptive:
            return _fit_adaptive_sparse(problem, thresholds)
        case Sparse():
            return _fit_sparse(problem, method, thresholds)
        case SVGP():
            return fit_svgp(problem, method)
    raise ValueError(f"{type(method).__name__} is not one of the methods in covary.methods")


def fit_exact(
    problem: Problem, thresholds: Thresholds, min_evidence: float = -math.inf
) -> FitResult:
    """Learning ends at the first local optimum if its log evidence is below `min_evidence`."""
    best = _learn_exactly(problem, thresholds, min_evidence)
    gp, factor = inflate_variances(problem, best.gp) if best.history else (best.gp, 1.0)
    posterior = Exact().condition(gp, problem.data)
    problem.context.record_jitter(posterior.jitter)
    result = FitResult.from_candidate(Exact(), posterior, best, len(problem.data))
    return replace(result, variance_inflation=factor)


def inflate_variances(problem: Problem, gp: GP) -> tuple[GP, float]:
    """Return `gp` with a chosen kernel and the noise multiplied by a factor, and the factor."""
    row_count = max(1, round(problem.data.total_weight))
    factor = compute_inflation(row_count, problem.data.X.shape[1])
    if gp.gaussian.noise_std == 0 and isinstance(gp.kernel.get_terms()[0], RBF):
        factor *= NOISE_FREE_RBF_INFLATION
    if factor < MIN_INFLATION or not problem.choose_kernel:
        return gp, 1.0
    problem.context.add_note(
        f"Raised the variances by {factor - 1:.0%}, as {row_count:,} rows leave the kernel "
        "uncertain."
    )
    noise = gp.likelihood
    if "noise_std" not in noise.get_fixed_names():
        noise = noise.scale_target(math.sqrt(factor))
    return gp.replace(kernel=gp.kernel.scale_variance(factor), likelihood=noise), factor


def _has_work(problem: Problem) -> bool:
    return problem.is_learning and problem.space.start.size > 0


def _learn_exactly(
    problem: Problem, thresholds: Thresholds, min_evidence: float = -math.inf
) -> Candidate:
    if not _has_work(problem):
        return problem.build_start()
    data, row_count = problem.data, len(problem.data)
    require_exact_memory(problem.template, row_count, gradient=True)
    pilot_rows = stages.count_pilot_rows(
        row_count, problem.space.start.size, thresholds.min_pilot_rows
    )

    def build_cluster_stage() -> Stage:
        cluster = sample_cluster(data, pilot_rows, problem.context.rng)
        return stages.build_exact_stage(cluster, ROUGH)

    return fit_map(
        problem,
        stages.build_exact_stage(data, FINE),
        pilot=stages.build_exact_stage(problem.sample_rows(pilot_rows), ROUGH),
        build_dense_pilot=build_cluster_stage if pilot_rows < row_count else None,
        min_evidence=min_evidence,
    )


def _fit_state_space(problem: Problem, method: StateSpace, thresholds: Thresholds) -> FitResult:
    best, data, basis = problem.build_start(), problem.data, problem.template.basis
    method.check_support(best.gp, data)
    if _has_work(problem):
        problem, series = problem.fix_mean(), data[compute_time_order(data)]
        rows = series[stages.thin_series(len(series), thresholds.pilot_rows, problem.context.rng)]
        search = stages.build_state_space_stage(method, rows, FINE)
        best = fit_map(problem, search, smoothnesses=SMOOTHNESSES[:-1])
        if problem.choose_kernel and problem.is_learning:
            best = add_second_term(problem, best, search)
        if len(rows) < len(series):
            best = run_stage(problem, best, stages.build_state_space_stage(method, series, BRIEF))
    posterior = method.condition(best.gp.replace(basis=basis), data)
    return FitResult.from_candidate(method, posterior, best, len(data))


def _fit_vecchia(
    problem: Problem, method: Vecchia, plan: FitPlan, thresholds: Thresholds
) -> FitResult:
    data, context, basis = problem.data, problem.context, problem.template.basis
    k = min(method.n_neighbors or DEFAULT_NEIGHBOURS, max(len(data), DEFAULT_NEIGHBOURS))
    require_vecchia_memory(problem.template, data, k)
    best, learning_k = problem.build_start(), method.likelihood_neighbors or k
    if _has_work(problem):
        problem = problem.fix_mean()
        inputs = DistinctInputs.from_data(data).shuffle_inputs(context.rng)
        best = fit_map(
            problem,
            stages.build_vecchia_stage(inputs, learning_k, thresholds.sample_rows),
            pilot=stages.build_exact_stage(problem.sample_rows(thresholds.batch_rows), BRIEF),
        )
        final = stages.build_vecchia_stage(inputs, learning_k, thresholds.vecchia_learning_rows)
        best = run_stage(problem, best, final)
    neighbours = method.condition(best.gp.replace(basis=basis), data)
    if not plan.is_adaptive:
        method = method.replace(n_neighbors=neighbours.k)
        return FitResult.from_candidate(method, neighbours, best, len(data))
    # With few parameters, more neighbours gain slowly but for long.
    selected, posterior = select_approximation(
        method.replace(likelihood_neighbors=learning_k),
        neighbours,
        context,
        thresholds,
        accepts_small_gains=True,
        may_drop_neighbours=bool(plan.reason),
    )
    if isinstance(selected, Sparse):
        result = FitResult.from_candidate(selected, posterior, best, len(data))
        return inducing.finalize_result(problem, result)
    assert isinstance(posterior, VecchiaPosterior)
    if best.history and posterior.k > thresholds.max_neighbours_with_points and problem.is_learning:
        # Where so many neighbours help predictions, more of them also improve the parameters.
        wide = stages.build_vecchia_stage(
            inputs, thresholds.max_neighbours_with_points, thresholds.exact_learning_rows
        )
        best = run_stage(problem, best, wide)
        posterior = selected.condition(best.gp.replace(basis=basis), data)
    return FitResult.from_candidate(selected, posterior, best, len(data))


def _learn_pilot(problem: Problem, Z: Array, thresholds: Thresholds) -> Candidate:
    """Approach the optimum of the collapsed bound with few points and rows."""
    problem = replace(problem, data=problem.sample_rows(thresholds.pilot_rows))
    if len(Z) > (pilot_count := thresholds.sparse_point_counts[0]):
        Z = inducing.select_points(problem, pilot_count)
    return fit_map(problem, stages.build_sparse_stage(Z, problem.data, BRIEF), smoothnesses=())


def _condition_sparse(problem: Problem, method: Sparse, Z: Array, best: Candidate) -> FitResult:
    data, progress = problem.data, problem.context.progress
    posterior = method.replace(inducing_points=Z).condition(best.gp, data, progress)
    result = FitResult.from_candidate(method, posterior, best, len(data))
    return inducing.finalize_result(problem, result)


def _fit_sparse(problem: Problem, method: Sparse, thresholds: Thresholds) -> FitResult:
    count, best = inducing.count_points(problem, method), problem.build_start()
    Z, should_move = inducing.initialize_points(problem, method, count)
    rows = problem.sample_rows(
        max(thresholds.pilot_rows, inducing.LEARNING_ROWS_PER_POINT * len(Z))
    )
    if problem.is_learning:
        best = _learn_pilot(replace(problem, data=rows), Z, thresholds)
    if should_move and problem.is_learning:
        bound = CollapsedBound(Z, rows, FINE.tolerance / 2)
        best, Z = optimize_with_points(best, bound, problem.scales, problem.context)
    else:
        best = run_stage(problem, best, stages.build_sparse_stage(Z, rows, FINE))
    return _condition_sparse(problem, method, Z, best)


def _fit_adaptive_sparse(problem: Problem, thresholds: Thresholds) -> FitResult:
    """Add points while the variance that they leave is not negligible against the noise."""
    data, (pilot_count, middle_count, max_count) = problem.data, thresholds.sparse_point_counts
    Z = inducing.select_points(problem, pilot_count if problem.optimize else max_count)
    if not problem.is_learning:
        return _condition_sparse(problem, Sparse(), Z, problem.build_start())
    best = _learn_pilot(problem, Z, thresholds)

    def needs_more_points() -> bool:
        noise = np.median(best.gp.likelihood.rough_latent(data.y)[1])
        residual = inducing.compute_residual_variance(best.gp, Z, data.X)
        return problem.is_learning and bool(residual > thresholds.min_gain * noise)

    if needs_more_points():  # Parameters from too few points are too smooth, so learning resumes.
        Z = inducing.select_points(problem, middle_count, best.gp)
        best = run_stage(problem, best, stages.build_sparse_stage(Z, data, BRIEF))
        if needs_more_points():
            Z = inducing.select_points(problem, max_count, best.gp)
    return _condition_sparse(problem, Sparse(), Z, best)
