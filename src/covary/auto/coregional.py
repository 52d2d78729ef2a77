"""The linear model of coregionalisation: each part of a kernel, times a matrix between outputs."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.spatial import KDTree

from covary.auto.config import FitConfig, resolve_method
from covary.auto.default import (
    build_batches,
    build_posterior,
    fit_effects,
    is_spatial_only,
    select_initial_lengthscale,
)
from covary.auto.default_model import BatchObjective, HierarchicalModel
from covary.auto.fit import fit_gp
from covary.auto.observation import remove_mean_bias
from covary.auto.plan import DataShape, plan_default
from covary.auto.stacking import Output, add_index_scale, move_noise_to_rows, stack_rows
from covary.auto.thresholds import Thresholds
from covary.auto.transform import PoweredTargets, describe_transform, shift_power
from covary.calibration.held_out import HeldOut
from covary.calibration.inflation import compute_inflation
from covary.compute import Array
from covary.compute.dispatch import activate_namespace
from covary.core.dataset import Dataset
from covary.gp import GP
from covary.inference.blended import BlendedObjective
from covary.kernels import Coregion, Kernel, Nugget, Product, RationalQuadratic, Sum
from covary.likelihoods.additive import Gaussian, GroupedGaussian
from covary.model.outputs import Outputs
from covary.training.context import FitContext
from covary.training.map_learner import find_mode
from covary.training.problem import Problem
from covary.training.result import FitResult
from covary.training.stochastic import NormalPosterior


def _estimate_correlation(groups: list[Dataset], std: Array, row_count: int) -> Array:
    """Pair each row of the rarer output with the nearest row of the other."""
    trees, correlation = [KDTree(rows.X / std) for rows in groups], np.eye(len(groups))
    for pair in zip(*np.triu_indices(len(groups), 1), strict=True):
        rare, common = sorted(pair, key=lambda i: len(groups[i]))
        sample = groups[rare][:: 1 + len(groups[rare]) // row_count]
        a, b = sample.y[:, 0], groups[common].y[trees[common].query(sample.X / std, eps=1.0)[1], 0]
        correlation[pair] = correlation[pair[::-1]] = (
            a @ b / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-300)
        )
    return correlation


def _initialize_lead_kernel(config: FitConfig, lead: Output) -> Kernel:
    """Start from what the best-measured output shows alone, where that is quick to find."""
    problem, context = lead.problem, lead.problem.context
    if config.kernel or config.geography:
        return problem.template.kernel
    if len(lead.data) <= config.thresholds.batch_rows:
        separate = fit_gp(replace(config, should_calibrate=False), lead.data, context)
        return separate.gp.to_target_scale(problem.template.target_scale).kernel
    if config.is_default:
        batches = build_batches(lead.data, context, config.thresholds)
        problem = select_initial_lengthscale(problem, batches, config.thresholds, len(problem.data))
    return problem.template.kernel


def _build_joint_kernel(config: FitConfig, outputs: list[Output]) -> Kernel:
    lead = (best := max(outputs, key=lambda output: len(output.data))).problem
    d, count, initial = len(lead.scales.std), len(outputs), config.thresholds.initial
    values, vectors = np.linalg.eigh(
        _estimate_correlation(
            [output.problem.data for output in outputs],
            lead.scales.std,
            config.thresholds.scored_rows[1],
        )
    )
    factors = min(count - 1, initial.factor_count)
    W = (
        vectors * np.sqrt(initial.common_variance * np.maximum(values, initial.min_output_variance))
    )[:, -factors:]
    sizes = np.sqrt([output.problem.scales.variance / lead.scales.variance for output in outputs])
    output_variances = np.maximum(1 - (W**2).sum(axis=1), initial.min_output_variance) * sizes**2
    between = Coregion(
        factors,
        columns=[d],
        levels=np.arange(count),
        loadings=(W * sizes[:, None]).ravel(),
        own=output_variances,
        variance=1.0,
        fixed="variance",
    )
    kernel = _initialize_lead_kernel(config, best)
    kernel = kernel.replace_parameters(
        {"columns": list(range(d))} if t.columns is None else {} for t in kernel.get_terms()
    )
    parts = list(kernel.parts) if isinstance(kernel, Sum) else [kernel]
    numeric = sorted(set(range(d)) - set(config.categorical))
    if config.kernel is None and numeric and not config.geography:
        # What one output adds to another is often simpler, and has its own scales.
        std = lead.scales.std[numeric]
        parts.append(
            RationalQuadratic(
                initial.lengthscale * np.sqrt(d) * std,
                variance=initial.difference_variance * lead.scales.variance,
                columns=numeric,
            )
        )
    joint: list[Kernel] = [part * between for part in parts]
    if lead.template.gaussian.noise_std is None:
        common = between.replace(own=1e-9, fixed=("own", "variance"))
        joint.append(
            Nugget(
                variance=initial.common_noise_variance * lead.scales.variance,
                columns=list(range(d)),
            )
            * common
        )
    if lead.template.basis:
        joint.append(between.replace(loadings=0.0, own=initial.intercept_variance, fixed=True))
    return Sum(joint)


def _select_marginal(kernel: Kernel, output_index: int) -> Kernel:
    """Return the kernel of one output alone."""
    assert isinstance(kernel, Sum)
    parts = []
    for part in kernel.parts:
        if isinstance(part, Product) and isinstance(between := part.parts[-1], Coregion):
            term = part.parts[0] if len(part.parts) == 2 else Product(part.parts[:-1])
            parts.append(
                term.scale_variance(float(between.covariance_matrix[output_index, output_index]))
            )
    return Sum.from_kernels(*parts) if parts[1:] else parts[0]


class _JointModel(HierarchicalModel):
    """The last effects are on the outputs' powers. Rows hold standardized and original targets."""

    def __init__(self, problem: Problem, thresholds: Thresholds, outputs: list[Output]) -> None:
        super().__init__(problem, thresholds, len(outputs))
        self._templates = [output.problem.template for output in outputs]

    def build_output_gps(self, effects: Array) -> list[GP]:
        pairs = zip(self._templates, effects[-len(self._templates) :], strict=True)
        return [gp.replace(transform=shift_power(gp.transform, effect)) for gp, effect in pairs]

    @staticmethod
    def _select_output(rows: Dataset, output_index: int) -> tuple[Array, Dataset]:
        """Return the mask of one output's rows, and those rows in the target's units."""
        mask = rows.X[:, -1] == output_index
        return mask, Dataset(rows.X[mask, :-1], rows.y[mask, 1:])

    def standardize_rows(self, gps: list[GP], rows: Dataset) -> Dataset:
        y = rows.y[:, :1].copy()
        for output_index, gp in enumerate(gps):
            mask, selected = self._select_output(rows, output_index)
            if gp.transform and len(selected):
                y[mask] = gp.standardize_data(selected).y
        return replace(rows, y=y)

    def build_objective(self, rows: Dataset) -> BatchObjective:
        objective = BlendedObjective(partial(self.build_gram, rows.X), rows, 0.0, 0.0)
        first_power, transformed = -len(self._templates), []
        for output_index, gp in enumerate(self._templates):
            mask, selected = self._select_output(rows, output_index)
            if gp.transform and len(selected):
                transformed.append(
                    (output_index, mask, PoweredTargets(gp, selected, self.thresholds))
                )

        def evaluate(effects: Array) -> tuple[float, Array]:
            y, backward_steps = rows.y[:, :1].copy(), []
            for output_index, mask, targets in transformed:
                y[mask], backward = targets.evaluate(effects[first_power + output_index])
                backward_steps.append(backward)
            parameters, likelihood = self.compute_parameters(theta := self.compute_theta(effects))
            assert isinstance(likelihood, Gaussian)
            value, *gradients, alpha = objective.evaluate(parameters, likelihood, rows, y)
            grad_powers = np.zeros(-first_power)
            for (output_index, mask, _), backward in zip(transformed, backward_steps, strict=True):
                grad_powers[output_index] = backward(alpha[mask])
            return value, self.backpropagate(theta, np.concatenate(gradients), grad_powers)

        return evaluate


def _refine_to_mode(
    model: _JointModel, effects: NormalPosterior, rows: Dataset, context: FitContext
) -> NormalPosterior:
    """Without noise the optimum is too sharp for stochastic steps to reach."""
    with activate_namespace(None):
        mode = find_mode(model.build_objective(rows), model.prior_std, effects, context)
    return replace(effects, mean=mode, std=0 * effects.std)


def fit_coregional(config: FitConfig, targets: list[Dataset], context: FitContext) -> Outputs:
    context, thresholds = replace(context, notes=[]), config.thresholds
    outputs = [Output.from_data(config, data, context) for data in targets]
    transforms = [output.problem.template.transform for output in outputs]
    if len({bool(transform and transform.power < 1) for transform in transforms}) > 1:
        # A power of only some outputs would make their relation nonlinear.
        config = replace(config, transform="bounds")
        outputs = [Output.from_data(config, data, context) for data in targets]
    lead = max(outputs, key=lambda output: len(output.data)).problem
    given = [output.problem.template.gaussian.noise_std for output in outputs]
    noise = Gaussian(0.0)
    if given[0] != 0:
        others = None if given[0] is None else np.array(given[1:])
        is_fixed = "noise_std" in lead.template.gaussian.get_fixed_names()
        noise = GroupedGaussian(given[0], others=others, n_groups=len(outputs), fixed=is_fixed)
    rows = stack_rows(
        [
            replace(output.problem.data, y=np.hstack([output.problem.data.y, output.data.y]))
            for output in outputs
        ]
    )
    problem = replace(
        lead,
        template=GP(_build_joint_kernel(config, outputs), noise),
        data=rows,
        scales=add_index_scale(lead.scales),
        context=context,
    )
    model, is_map = (
        _JointModel(problem, thresholds, outputs),
        is_spatial_only(problem.template.kernel),
    )
    batches = build_batches(rows, context, thresholds, by_location=is_map)
    # Steps on few rows are cheap, and a rare output needs its correlation to be precise.
    plan = plan_default(DataShape(*rows.X.shape), thresholds)
    step_count = max(
        plan.step_count, min(thresholds.joint_row_steps // len(rows), thresholds.step_counts[-1])
    )
    effects = fit_effects(model, batches, context, step_count, at_mode=is_map)
    factor = 1.0
    if given[0] == 0 and len(rows) <= thresholds.batch_rows and effects.is_finished:
        effects = _refine_to_mode(model, effects, rows, context)
        factor = compute_inflation(min(map(len, targets)), len(lead.scales.std))
    gps, gp = model.build_output_gps(effects.mean), model.build_gp(effects.mean)
    gp = gp.replace(kernel=gp.kernel.scale_variance(factor))
    stds = gp.likelihood.stds if isinstance(gp.likelihood, GroupedGaussian) else np.zeros(len(gps))
    joint_gp, rows = move_noise_to_rows(gp, model.standardize_rows(gps, rows))
    context.progress("Conditioning on all rows", 0, None)
    if method := resolve_method(config.method):
        posterior = method.condition(joint_gp, rows)
    else:
        context.notes.extend(plan.describe())
        method, posterior = build_posterior(model, effects, joint_gp, rows, plan, context)
    joint, parts = (
        FitResult(method, posterior, joint_gp, np.array(effects.history), effects.is_finished),
        [],
    )
    for i, (output, marginal) in enumerate(zip(outputs, gps, strict=True)):
        marginal = marginal.replace(
            kernel=_select_marginal(gp.kernel, i), likelihood=Gaussian(float(stds[i]))
        )
        notes = [describe_transform(marginal.transform)] if marginal.transform else []
        fitted = output.build_fitted_gp(
            marginal, i, joint, notes + (context.notes if i == 0 else [])
        )
        if marginal.transform and problem.is_learning:
            index = context.rng.permutation(len(output.data))[: thresholds.scored_rows[1]]
            fitted = remove_mean_bias(fitted, HeldOut.from_posterior(fitted.posterior, index))
        parts.append(fitted)
    return Outputs(parts, is_joint=True)
