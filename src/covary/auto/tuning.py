"""Tuning the default model to the neighbours that predict, in a table too dense for batches."""

from dataclasses import replace
from functools import partial

import numpy as np

from covary.auto.default_model import DefaultModel
from covary.compute import Array
from covary.compute.neighbours import Index
from covary.core.dataset import Dataset
from covary.core.distinct import DistinctInputs
from covary.inference.precision import select_precision
from covary.inference.vecchia.conditionals import ConditioningSets
from covary.inference.vecchia.metrics import build_metrics
from covary.likelihoods import Gaussian
from covary.training.optimize import Objective
from covary.training.problem import Problem
from covary.training.stochastic import NormalPosterior, fit_normal


def tune_to_neighbours(
    problem: Problem, model: DefaultModel, effects: NormalPosterior, data: Dataset, weight: float
) -> NormalPosterior:
    """Lower the squared errors of rows given their neighbours in the whole table.

    `weight` multiplies the change in the mean of `effects`, and falls as those errors get small.
    """
    thresholds, tuned = model.thresholds, effects.mean
    if not weight or type(problem.template.likelihood) is not Gaussian:
        return effects
    inputs = DistinctInputs.from_data(model.build_gp(tuned).standardize_data(data))
    for round_index in range(thresholds.tuning_rounds):
        if weight < thresholds.min_gain or not problem.is_learning:
            break
        tuned, error = _run_round(problem, model, inputs, tuned)
        if round_index == 0:
            weight *= min(1.0, error / (thresholds.full_tuning_error * inputs.y.std() + 1e-300))
    mean = effects.mean + weight * (tuned - effects.mean)
    return replace(effects, mean=mean, is_finished=problem.is_learning)


def _run_round(
    problem: Problem, model: DefaultModel, inputs: DistinctInputs, start: Array
) -> tuple[Array, float]:
    """Take steps with the neighbours that the effects `start` give; also return the RMSE there."""
    gp, rng, thresholds = model.build_gp(start), problem.context.rng, model.thresholds
    step_count, row_count = thresholds.tuning_steps, thresholds.tuning_rows
    index = Index.from_data(build_metrics(gp.kernel, inputs.X), inputs.X, "float32")
    precision = select_precision(gp, inputs.data)

    block_size = -(-row_count // thresholds.max_pair_count)

    def build_groups(members: Array) -> ConditioningSets:
        return ConditioningSets(inputs, members, precision, block_size=block_size)

    def evaluate_groups(members: Array, change: Array) -> tuple[float, Array]:
        effects = start + np.append(change, 0.0)  # The targets keep their transform.
        groups, theta = build_groups(members), model.compute_theta(effects)
        value, grad_values = groups.log_likelihood(model.build_gp(effects), means_only=True)
        gradient = model.compute_batch_weight(row_count) * model.backpropagate(theta, grad_values)
        return value, (gradient + model.differentiate_user_priors(effects))[:-1]

    # One search serves every step, and the rows that give the error.
    indices = rng.integers(len(inputs), size=(2 * step_count + 2) * row_count)
    k, order = thresholds.neighbour_counts[0], np.argsort(index.locate_rows(inputs.X[indices]))
    members = np.column_stack([np.empty((len(indices), min(k, len(inputs))), int), indices])
    members[order, :-1] = index.find_neighbours(
        inputs.X[indices[order]], members.shape[1] - 1, indices[order]
    )
    batches = members.reshape(-1, row_count, members.shape[1])
    error = float(build_groups(members[-2 * row_count :]).compute_residuals(gp).std())
    del index

    def draw_objective(change: Array, draw_index: int) -> Objective:
        return partial(evaluate_groups, batches[draw_index])

    change = fit_normal(draw_objective, model.prior_std[:-1], step_count, problem.context)
    return start + np.append(change.mean, 0.0), error
