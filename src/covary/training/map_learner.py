"""The MAP learner: optimise on a subsample, compare starts and kernels, and refine on more rows.

It knows a method only by the `Stage`s that it is given.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple

import numpy as np

from covary.compute import Array
from covary.core.parameters import ParameterSpace, Parametrised, Scales, Typical
from covary.gp import GP
from covary.kernels import RBF, Kernel, Matern, Sum
from covary.likelihoods import Additive
from covary.training.context import FitContext
from covary.training.optimize import Candidate, Objective, optimize_parameters
from covary.training.problem import Problem
from covary.training.stochastic import NormalPosterior


class StoppingRule(NamedTuple):
    """`tolerance` is the gain that may remain, in nats."""

    tolerance: float
    max_steps: int


ROUGH, FINE = StoppingRule(0.3, 150), StoppingRule(0.03, 150)
BRIEF = StoppingRule(0.5, 25)  # For an objective that is costly, or is itself an estimate.
SMOOTHNESSES = (0.5, 1.5, 2.5, math.inf)
SCALE_RATIO, _SCALE_COUNT = 4.0, 4  # Between successive lengthscales that are tried as starts.
_MIN_NOISE_FRACTION = 0.1  # Of the variance. Under less noise, a restart has little to explain.
_LARGE_GAIN = 0.25  # In nats per row: about the most that optimising recovers from a good start.


class Stage(NamedTuple):
    """An objective on `row_count` rows, and its value alone.

    `build_objective` takes the starting model, by which neighbours or points may be selected.
    """

    row_count: int
    build_objective: Callable[[GP], Objective]
    compute_score: Callable[[GP], float]
    rule: StoppingRule


def get_value(candidate: Candidate) -> float:
    return candidate.value


def run_stage(
    problem: Problem,
    start: Candidate,
    stage: Stage,
    should_abandon: Callable[[Candidate], bool] = lambda _: False,
) -> Candidate:
    """Optimise from `start`, whose curvature is rescaled to the stage's rows."""
    if not problem.is_learning:
        return start
    with problem.context.stop.run_optional():
        objective, context = stage.build_objective(start.gp), problem.context
        start = start.rescale_curvature(stage.row_count)
        return optimize_parameters(
            start, objective, context, *stage.rule, should_abandon=should_abandon
        )
    return start


def fit_map(
    problem: Problem,
    search: Stage,
    *,
    pilot: Stage | None = None,
    build_dense_pilot: Callable[[], Stage] | None = None,
    smoothnesses: Sequence[float] = SMOOTHNESSES,
    min_evidence: float = -math.inf,
) -> Candidate:
    """Return the best optimum of `search`, from which `run_stage` may refine on more rows.

    A `pilot` is cheaper, and takes the early steps. A dense pilot has the whole table's spacing of
    rows, which a restart at short lengthscales needs. `smoothnesses` are those of the Matérn family
    to compare, if the kernel is to be chosen. A first optimum on all the rows is returned at once
    if its log evidence is below `min_evidence`.
    """
    first_stage = pilot or search
    best = run_stage(problem, problem.build_start(), first_stage)
    is_subsample = first_stage.row_count < search.row_count
    if not is_subsample and best.value - best.space.log_prior(best.theta)[0] < min_evidence:
        return best
    candidates = _fit_smoothnesses(problem, best, first_stage, smoothnesses)
    should_rescore = is_subsample and len(candidates) > 1 and problem.is_learning
    best = max(candidates, key=lambda c: search.compute_score(c.gp) if should_rescore else c.value)
    if pilot:
        best = run_stage(problem, best, search)
    initial_value = best.history[0] if pilot and best.history else best.value
    best = _restart_shorter(problem, best, search, build_dense_pilot)
    if best.value > initial_value + _LARGE_GAIN * search.row_count:
        # The smoothness was chosen at a much worse optimum.
        best = max(_fit_smoothnesses(problem, best, search, smoothnesses), key=get_value)
    return best


def replace_smoothness(kernel: Kernel, nu: float) -> Kernel:
    """Change the first term of a Matérn kernel's sum. The RBF is the limit of infinite `nu`."""
    first, *others = kernel.get_terms()
    changed = (RBF() if math.isinf(nu) else Matern(nu=nu)).replace(columns=first.columns)
    return Sum.from_kernels(changed, *others) if others else changed


def _fit_smoothnesses(
    problem: Problem, first: Candidate, stage: Stage, smoothnesses: Sequence[float]
) -> list[Candidate]:
    """From the optimum `first`, try rougher kernels while they are better, or else smoother."""
    candidates, template = [first], first.template
    if not (problem.choose_kernel and problem.is_learning and smoothnesses):
        return candidates
    index = smoothnesses.index(getattr(template.kernel.get_terms()[0], "nu", math.inf))
    for direction in (smoothnesses[:index][::-1], smoothnesses[index + 1 :]):
        incumbent = first
        for nu in direction:
            changed = template.replace(kernel=replace_smoothness(template.kernel, nu))
            start = replace(
                problem.build_start(changed, incumbent.gp),
                curvature=incumbent.curvature,
                row_count=incumbent.row_count,
            )
            candidate = run_stage(problem, start, stage)
            if not problem.is_learning:
                return candidates
            candidates.append(candidate)
            if candidate.value <= incumbent.value:
                break
            incumbent = candidate
        if incumbent is not first:
            break
    return candidates


def _restart_shorter(
    problem: Problem, best: Candidate, search: Stage, build_pilot: Callable[[], Stage] | None
) -> Candidate:
    """If much of the variance is noise at `best`, restart from shorter lengthscales."""
    likelihood, scales = best.gp.likelihood, problem.scales
    if not problem.is_learning or (
        isinstance(likelihood, Additive)
        and likelihood.noise_std**2 < _MIN_NOISE_FRACTION * scales.variance
    ):
        return best
    min_relevance = math.sqrt(SCALE_RATIO) * np.linalg.norm(
        best.gp.kernel.compute_relevance(scales.std)
    )

    def is_shorter(gp: GP) -> bool:
        return bool(np.linalg.norm(gp.kernel.compute_relevance(scales.std)) > min_relevance)

    def is_returning(candidate: Candidate) -> bool:
        """Most restarts return to `best`, and the last part of that path takes the most steps."""
        return candidate.value < best.value and not is_shorter(candidate.gp)

    with problem.context.stop.run_optional():
        multipliers = SCALE_RATIO ** -np.arange(1.0, _SCALE_COUNT + 1)
        starts = [problem.scale_start(best.template, value) for value in multipliers.tolist()]
        if not (starts := list(filter(is_shorter, starts))):
            return best
        if pilot := build_pilot and build_pilot():
            starts = [max(starts, key=pilot.compute_score)]
        scores = [search.compute_score(gp) for gp in starts]
        if max(scores) >= best.value - _LARGE_GAIN * search.row_count - 5:
            start = problem.build_start(best.template, like=starts[int(np.argmax(scores))])
            start = run_stage(problem, start, pilot) if pilot else start
            restart = run_stage(problem, start, search, is_returning)
            return restart if restart.value > best.value + 1 else best
    return best


def add_second_term(problem: Problem, best: Candidate, stage: Stage) -> Candidate:
    """Add a much longer or much shorter Matérn term to one, if it gains 3 nats per parameter."""
    gp, template, variance = best.gp, best.template, problem.scales.variance
    [first], candidates = gp.kernel.get_terms(), [best]
    assert isinstance(first, Matern)
    short_variance = gp.gaussian.noise_std**2 / 2 + 1e-4 * variance
    for term in (
        Matern(first.lengthscale * SCALE_RATIO**2, variance=variance / 2),
        Matern(first.lengthscale / SCALE_RATIO**2, variance=short_variance, nu=1.5),
    ):
        extended = template.replace(kernel=template.kernel + term.clear_parameters())
        start = problem.build_start(extended, like=gp.replace(kernel=gp.kernel + term))
        candidates.append(run_stage(problem, start, stage._replace(rule=BRIEF)))
    return max(candidates, key=lambda candidate: candidate.value - 3 * candidate.theta.size)


class _Effects(Parametrised):
    """Unbounded `values`, which an optimiser moves in the given `units`."""

    learnable = ("values",)
    domains: ClassVar = {"values": (-math.inf, math.inf)}

    values: Array
    units: Array

    def typical(self, scales: Scales) -> dict[str, Typical]:
        return {"values": Typical(0.0, unit=self.units)}


def find_mode(
    objective: Objective, prior_std: Array, start: NormalPosterior, context: FitContext
) -> Array:
    """Return the posterior mode of effects with a normal prior, from a stochastic learner's fit."""

    def add_prior(effects: _Effects) -> tuple[float, Array]:
        value, gradient = objective(effects.values)
        shrinkage = effects.values / prior_std**2
        return value - float(effects.values @ shrinkage) / 2, gradient - shrinkage

    units = start.std if start.std.any() else np.full(len(prior_std), 0.1)
    space = ParameterSpace(_Effects(start.mean, units), Scales(np.ones(1), np.ones(1), 1.0))
    best = optimize_parameters(Candidate(space), add_prior, context, *FINE)
    return np.asarray(space.build_model(best.theta).values)
