"""The default GP as a function of its prior's effects."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from covary.auto.default_kernel import HierarchicalPrior
from covary.auto.thresholds import Thresholds
from covary.auto.transform import PoweredTargets, shift_power
from covary.compute import Array
from covary.compute.dispatch import activate_namespace
from covary.compute.plan.gram import PlanGram
from covary.core.dataset import Dataset
from covary.gp import GP
from covary.inference.blended import BlendedObjective, ParametricGram
from covary.inference.gram import TreeGram
from covary.inference.propagation import ROUGH_TOLERANCE, UNIT_NOISE, propagate_sites
from covary.inference.splits import ForwardSplits, GroupSplits
from covary.kernels import Kernel
from covary.likelihoods import Gaussian, Likelihood
from covary.training.problem import Problem

_MAX_INTERCEPT_VARIANCE = 9.0
# From the effects to a batch's log marginal likelihood, and a gradient in the effects.
type BatchObjective = Callable[[Array], tuple[float, Array]]


class HierarchicalModel:
    """A GP as a function of its prior's effects. The last few are on the powers of targets."""

    def __init__(self, problem: Problem, thresholds: Thresholds, power_count: int) -> None:
        self.space, self.thresholds = problem.space, thresholds
        self.prior = HierarchicalPrior.from_space(
            self.space, problem.scales, problem.categorical, thresholds.prior_stds
        )
        self.row_count, self._power_count = len(problem.data), power_count
        self.prior_std = np.append(self.prior.std, [thresholds.prior_stds.power] * power_count)
        self._loadings = self.prior.loadings.tocoo()
        self._has_priors = any(parameter.prior for parameter, _ in self.space.free_slices)
        self.start = problem.start_gp
        kernel, column_count = self.start.kernel, problem.data.X.shape[1]
        with activate_namespace(None):
            self._plan = (
                kernel.bind_plan(column_count).plan if kernel.uses_driver(column_count) else None
            )
        self._kernel_size = sum(p.start.size for leaf in self.space.parameters[:-1] for p in leaf)

    def compute_batch_weight(self, batch_rows: int) -> float:
        """Return the weight of a batch's log likelihood: a square root, as rows are correlated."""
        return math.sqrt(self.row_count / batch_rows)

    def compute_theta(self, effects: Array) -> Array:
        space, (rows, columns) = self.space, self._loadings.coords
        theta = space.start + np.bincount(
            rows, self._loadings.data * effects[columns], len(space.start)
        )
        return np.asarray(np.minimum(np.maximum(theta, space.low), space.high))

    def _backpropagate_theta(self, grad_theta: Array) -> Array:
        """Return a gradient in the effects, which is zero in those on the powers."""
        rows, columns = self._loadings.coords
        return np.bincount(
            columns, self._loadings.data * grad_theta[rows], len(self.prior_std)
        ).astype(float, copy=False)

    def build_gp(self, effects: Array) -> GP:
        gp: GP = self.space.build_model(self.compute_theta(effects))
        return gp.replace(transform=shift_power(gp.transform, effects[-1]))

    def _build_kernel(self, parameters: Array) -> Kernel:
        kernel = self.start.kernel.replace_parameters(
            iter(self.space.split_values(parameters, slice(-1)))
        )
        kernel.reuse_structure(self.start.kernel)
        return kernel

    def build_gram(self, X: Array, dtype: Any) -> ParametricGram:
        return (
            PlanGram(self._plan, X, dtype) if self._plan else TreeGram(self._build_kernel, X, dtype)
        )

    def compute_parameters(self, theta: Array) -> tuple[Array, Likelihood]:
        """Return the kernel's flat parameters and the likelihood at `theta`."""
        values = self.space.compute_values(theta)
        [settings] = self.space.split_values(values[self._kernel_size :], slice(-1, None))
        return values[: self._kernel_size], self.start.likelihood.replace(**settings)

    def build_objective(self, rows: Dataset) -> BatchObjective:
        """`rows` are in the target's units. One thread at a time may call the result."""
        raise NotImplementedError

    def backpropagate(
        self, theta: Array, grad_values: Array, grad_powers: Array | float = 0.0
    ) -> Array:
        """Return the gradient in all effects, from those in the parameters and the powers."""
        gradient = self._backpropagate_theta(self.space.apply_chain_rule(theta, grad_values))
        gradient[-self._power_count :] = grad_powers
        return gradient

    def differentiate_user_priors(self, effects: Array) -> Array | float:
        """Return the gradient of any priors that the user gave."""
        if not self._has_priors:
            return 0.0
        grad_theta, theta = np.zeros(len(self.space.start)), self.compute_theta(effects)
        for parameter, indices in self.space.free_slices:
            if parameter.prior:
                grad_theta[indices] = parameter.prior.log_density(
                    theta[indices], parameter.transform
                )[1]
        return self._backpropagate_theta(grad_theta)


class DefaultModel(HierarchicalModel):
    """With a `group_input` or a `time_input`, it is also scored on new groups or on later rows."""

    def __init__(
        self,
        problem: Problem,
        thresholds: Thresholds,
        *,
        group_input: int | None = None,
        time_input: int | None = None,
    ) -> None:
        super().__init__(problem, thresholds, 1)
        self._group_input = group_input
        self._time_input = time_input if group_input is None else None
        n, self._target_count = problem.data.y.shape
        self._leave_one_out_weight = (
            thresholds.leave_one_out_weight * n / (n + thresholds.leave_one_out_rows)
        )

    def compute_batch_weight(self, batch_rows: int) -> float:
        """Several classes' columns are not independent, so together they count as one."""
        return float(super().compute_batch_weight(batch_rows) / self._target_count)

    def build_objective(self, rows: Dataset) -> BatchObjective:
        if self._time_input is not None:
            rows = rows[np.argsort(rows.X[:, self._time_input], kind="stable")]
        start, build_gram = self.start, partial(self.build_gram, rows.X)
        data = (targets := PoweredTargets(start, rows, self.thresholds)).data
        if not isinstance(start.likelihood, Gaussian):
            # A flatter prior on the intercept would change nothing, and would rule out float32.
            variance = (
                min(start.basis.prior_std**2, _MAX_INTERCEPT_VARIANCE) if start.basis else 1.0
            )
            objective = BlendedObjective(build_gram, data, 0.0, variance)
            return partial(self._evaluate_sites, objective, targets)
        objective = self._build_blend(build_gram, data)

        def evaluate(effects: Array) -> tuple[float, Array]:
            theta, (y, power_backward) = self.compute_theta(effects), targets.evaluate(effects[-1])
            parameters, likelihood = self.compute_parameters(theta)
            assert isinstance(likelihood, Gaussian)
            value, *gradients, alpha = objective.evaluate(parameters, likelihood, data, y)
            return value, self.backpropagate(
                theta, np.concatenate(gradients), power_backward(alpha)
            )

        return evaluate

    def _build_blend(
        self, build_gram: Callable[[Any], ParametricGram], data: Dataset
    ) -> BlendedObjective:
        thresholds, splits = self.thresholds, None
        if self._group_input is not None:  # Leaving out one row rewards recognising its group.
            groups = GroupSplits(data.X[:, self._group_input], data.row_weights)
            # The standard errors of a mean's slopes need the variances that the evidence gives.
            has_slopes = self.start.basis and self.start.basis.size > 1
            evidence_weight = 1.0 if has_slopes else thresholds.group_evidence_weight
            return BlendedObjective(build_gram, data, 0.0, 1.0, groups, evidence_weight)
        if self._time_input is not None:
            weight = thresholds.forward_weight * self._leave_one_out_weight
            splits = ForwardSplits(data.X[:, self._time_input], weight)
        return BlendedObjective(build_gram, data, self._leave_one_out_weight, 1.0, splits)

    def _evaluate_sites(
        self, objective: BlendedObjective, targets: PoweredTargets, effects: Array
    ) -> tuple[float, Array]:
        """Evaluate on the pseudo-observations that expectation propagation gives."""
        parameters, likelihood = self.compute_parameters(theta := self.compute_theta(effects))
        y, power_backward = targets.evaluate(effects[-1])
        data = targets.data.replace_targets(y, targets.data.known_variance)
        variance, compute_cavities = objective.prepare_cavities(parameters)
        sites = propagate_sites(
            likelihood,
            data,
            (0 * variance, variance),
            compute_cavities,
            self.thresholds.batch_sweeps,
            ROUGH_TOLERANCE,
        )
        value, grad_kernel, _, alpha = objective.evaluate(
            parameters, UNIT_NOISE, sites.rows, sites.rows.y
        )
        return value + sites.excess, self.backpropagate(
            theta, np.append(grad_kernel, sites.gradient), power_backward(alpha)
        )
