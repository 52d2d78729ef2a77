"""SVGP training: initialization, stages with increasing inducing point counts, and dtype choice."""

from dataclasses import replace
from functools import partial

import numpy as np

from covary.compute import Array
from covary.core.dataset import Dataset
from covary.core.parameters import Scales
from covary.gp import GP
from covary.inference import SVGP, Exact
from covary.inference.inducing import InducingPosterior
from covary.inference.optimum import optimize_q
from covary.inference.variational import InducingPoints
from covary.likelihoods import Gaussian
from covary.means import Basis
from covary.training import inducing
from covary.training.optimize import Candidate, optimize_parameters
from covary.training.problem import Problem
from covary.training.result import FitResult
from covary.training.svi import State, Stepper
from covary.training.svi_loop import SVILoop

# Early stages have fewer inducing points, so are cheap, and make most of the progress.
_MIN_STAGE_POINTS, _STAGE_GROWTH_FACTOR = 100, 3
_MIN_FIRST_STAGE_STEPS, _MIN_LATER_STAGE_STEPS = 2000, 200
_ROWS_PER_TRAINABLE_POINT, _ROWS_PER_FIXED_POINT, _MAX_EPOCHS = 1200, 600, 20
# In nats per row. Above `_POINTS_AT_TOLERANCE` inducing points, it decreases as 1 / count.
_TOLERANCE, _POINTS_AT_TOLERANCE = 1e-3, 50
_START_ROWS, _START_MULTIPLIERS = 4000, (0.3, 0.06, 0.012)


def fit_svgp(problem: Problem, method: SVGP) -> FitResult:
    point_count = inducing.count_points(problem, method)
    Z, trainable = inducing.initialize_points(problem, method, point_count)
    data, context, counts = problem.data, problem.context, [len(Z)]
    is_staged = trainable and method.inducing_points is None
    while is_staged and counts[0] // _STAGE_GROWTH_FACTOR >= _MIN_STAGE_POINTS:
        counts.insert(0, counts[0] // _STAGE_GROWTH_FACTOR)
    if len(counts) > 1:
        Z = inducing.select_points(problem, counts[0])
    full_problem, basis = problem, problem.template.basis
    if method.closing_pass:  # If q includes β, its lag slows the hyperparameters' convergence.
        problem = problem.fix_mean()
    start = _select_start(problem, Z)
    stepper = Stepper(start.space, len(data), problem.is_learning, problem.scales.std)
    tolerance = _TOLERANCE * min(1.0, _POINTS_AT_TOLERANCE / counts[-1])
    loop = SVILoop(method, stepper, data, context, tolerance if method.tol is None else method.tol)
    uses_float32 = method.precision == "float32" or (
        method.precision == "auto"
        and problem.is_learning
        and len(data) > 4 * method.get_batch_size(len(Z))
        and not _is_nearly_noise_free(problem, loop.monitor[:250])
    )
    dtype = "float32" if uses_float32 else "float64"
    points = InducingPoints(start.gp, Z, dtype, trainable=trainable)
    state, q_and_bound = loop.initialize_state(start.theta, start.gp, points), None
    with context.stop.run_optional():
        stage_steps = _allocate_steps(method, counts, len(data), trainable)
        for count, steps in zip(counts, stage_steps, strict=True):
            if (stepper.learning or not method.closing_pass) and not context.stop.requested:
                state = loop.run_steps(_add_points(problem, loop, state, count), steps)
        if not method.closing_pass:
            q_and_bound = state.q, loop.evaluate_and_track_best(state)
        elif not context.stop.interrupted:
            final_state = _add_basis(state, basis, len(data))
            q_and_bound = optimize_q(
                final_state.points,
                final_state.gp.likelihood,
                data,
                final_state.q,
                tolerance=1e-4 * len(data),
                progress=context.progress,
            )
            state = final_state
    if q_and_bound is None:
        bound, state = loop.best[0], loop.to_host(loop.best[1])
        q_and_bound = state.q, bound
    posterior = InducingPosterior.from_inducing_points(state.gp, state.points, *q_and_bound)
    result = FitResult(method, posterior, start.template, np.array(loop.history), loop.converged)
    return inducing.finalize_result(full_problem, result, state.points.dtype)


def _allocate_steps(method: SVGP, counts: list[int], n_rows: int, trainable: bool) -> list[int]:
    """Return each stage's maximum step count. The first starts furthest from the optimum."""
    batch_sizes = np.array([method.get_batch_size(count) for count in counts])
    rows_per_point = _ROWS_PER_TRAINABLE_POINT if trainable else _ROWS_PER_FIXED_POINT
    rows = np.minimum(rows_per_point * np.array(counts), _MAX_EPOCHS * n_rows)
    # Gradient noise scales as 1 / sqrt(batch_size), so smaller batches need more steps.
    default_batch_size = min(SVGP().get_batch_size(counts[0]), n_rows)
    first_steps = _MIN_FIRST_STAGE_STEPS * np.sqrt(max(1, default_batch_size / batch_sizes[0]))
    min_steps = [first_steps, *[_MIN_LATER_STAGE_STEPS] * (len(counts) - 1)]
    steps = np.maximum(rows / batch_sizes, min_steps)
    ends = np.cumsum(steps) * (method.max_steps / steps.sum() if method.max_steps else 1)
    return list(map(int, np.diff(np.round(ends), prepend=0)))


def _add_points(problem: Problem, loop: SVILoop, state: State, count: int) -> State:
    """Extend the inducing points to `count` by k-means, with the current kernel's column scales."""
    old_points = state.points
    if count == len(old_points.Z):
        return state
    new_Z = inducing.select_points(problem, count - len(old_points.Z), state.gp)
    Z = np.concatenate([old_points.Z, new_Z])
    points = InducingPoints(state.gp, Z, old_points.dtype, trainable=old_points.trainable)
    return loop.initialize_state(state.theta, state.gp, points)


def _add_basis(state: State, basis: Basis | None, n_rows: int) -> State:
    """Append the `basis` coefficients to q, with zero mean and the precision of `n_rows` rows."""
    if basis is None:
        return state
    gp, old_points = state.gp.replace(basis=basis), state.points
    points = InducingPoints(gp, old_points.Z, old_points.dtype, min_jitter=old_points.jitter)
    q = state.q.append_coefficients(basis.size, n_rows * basis.prior_std**2)
    return replace(state, gp=gp, points=points, q=q)


def _is_nearly_noise_free(problem: Problem, sample: Dataset) -> bool:
    """Whether the noise is so small that float32 jitter would irreversibly bias early steps."""
    if not isinstance(problem.template.likelihood, Gaussian):
        return False
    objective = partial(Exact().objective, data=sample)
    pilot = optimize_parameters(problem.build_start(), objective, problem.context, 1.0, 15).gp
    noise_variance = float(pilot.gaussian.compute_noise_variance(sample).mean())
    return noise_variance < 1e-4 * problem.scales.variance


def _select_start(problem: Problem, Z: Array) -> Candidate:
    """Start at short lengthscales, which stochastic steps increase more easily than decrease."""
    if not problem.is_learning:
        return problem.build_start()
    sample = problem.sample_rows(_START_ROWS)

    def compute_score(gp: GP) -> float:
        points = InducingPoints(gp, Z[: _STAGE_GROWTH_FACTOR * _MIN_STAGE_POINTS])
        return optimize_q(points, gp.likelihood, sample, tolerance=10.0)[1]

    start_values = {
        "variance": problem.scales.variance / 2,
        "noise_fraction": problem.scales.noise_fraction / Scales.noise_fraction,
    }
    starts = (
        problem.scale_start(problem.template, multiplier, **start_values)
        for multiplier in _START_MULTIPLIERS
    )
    return problem.build_start(like=max(starts, key=compute_score))
