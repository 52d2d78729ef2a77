"""The conditional distribution of each row given its neighbours, computed in batches."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from covary.compute import Array
from covary.compute.blocks import get_groups_per_batch
from covary.compute.factor import GROUP_JITTER
from covary.compute.pairs import Backward, Neighbourhoods
from covary.compute.threads import map_parallel, sum_parallel
from covary.core.distinct import DistinctInputs
from covary.gp import GP
from covary.inference.coefficients import Coefficients
from covary.inference.vecchia.metrics import build_metrics
from covary.inference.vecchia.ordering import build_ordered_sets
from covary.kernels import Kernel
from covary.likelihoods.additive import LOG_2PI
lazy from covary.compute.batched_cholesky import (
    build_symmetric_outer,
    factorize_groups,
    solve_groups,
)

# The definition of `Moments.roughness`, which saved models rely on.
_ROUGHNESS_NEIGHBOURS, _MIN_ROUGHNESS = (8, 64), 0.01


class Conditionals:
    """Factorises groups whose last slot is the row to predict; negative noise marks an empty slot.

    `K` is (groups, k + 1, k + 1), in its upper triangles, and `noise` is (groups, k + 1).

    Attributes
    ----------
    variance : (groups,), of the last slot given the others, including its noise
    weights : (groups, k), b = K_NN⁻¹ k_N
    """

    def __init__(self, K: Array, noise: Array) -> None:
        self._factor, self.variance = factorize_groups(K, noise, GROUP_JITTER[K.dtype.char])
        last = K.shape[1] - 1
        self.weights = solve_groups(self._factor, self._factor[:, :last, last], False)

    def whiten_targets(self, y: Array) -> Array:
        """Return L⁻¹y, for (groups, k) y: each neighbour's z-score given the earlier ones."""
        return solve_groups(self._factor, y, True)

    def solve_system(self, y: Array) -> Array:
        """Return K_NN⁻¹ y."""
        return solve_groups(self._factor, self.whiten_targets(y), False)


@cache
def _build_roughness_ranges(k: int) -> Array:
    """Return a (k, 2) indicator matrix of the neighbours in each measure of roughness."""
    slots = np.arange(k)[:, None]
    return ((slots > 0) & (slots < _ROUGHNESS_NEIGHBOURS)).astype(float)


def compute_roughness(innovation: Array, noise: Array) -> Array:
    """Return `Moments.roughness`: the log mean square z-score of neighbours given nearer ones."""
    ranges = _build_roughness_ranges(innovation.shape[1])
    counts = np.maximum((noise >= 0).dot(ranges), 1)
    return np.log((innovation * innovation).dot(ranges) / counts + _MIN_ROUGHNESS)  # type: ignore[no-any-return]


class _Block(NamedTuple):
    """A batch of conditioning sets, with the arrays that are constant between steps."""

    members: Array
    y: Array
    noise_multiplier: Array
    known_variance: Array
    weights: Array


class ConditioningSets:
    """Conditioning sets, as indices into `unique_inputs`.

    `members` is (sets, k + 1): the neighbours, with −1 for an empty slot, then the scored input.
    """

    def __init__(
        self,
        unique_inputs: DistinctInputs,
        members: Array,
        dtype: str = "float64",
        weights: Array | None = None,
        block_size: int | None = None,
    ) -> None:
        self.unique_inputs, self.members, self.dtype = unique_inputs, members, dtype
        weights = np.ones(len(members)) if weights is None else weights
        self.sample_fraction = weights.sum() / len(unique_inputs)
        batch_size = block_size or get_groups_per_batch(members.shape[1] - 1)
        starts = range(0, len(members), batch_size)
        self.blocks = [
            self._build_block(members[i : i + batch_size], weights[i : i + batch_size])
            for i in starts
        ]

    @classmethod
    def from_weighted_sample(
        cls,
        unique_inputs: DistinctInputs,
        kernel: Kernel,
        k: int,
        set_count: int,
        tree_precision: str | None = "float64",
    ) -> ConditioningSets:
        """Return about `set_count` sets, weighted to estimate the full log likelihood."""
        unique_inputs, k = (
            unique_inputs.shuffle_inputs(np.random.default_rng(0)),
            max(1, min(k, len(unique_inputs) - 1)),
        )
        members, weights = build_ordered_sets(
            unique_inputs.X, build_metrics(kernel, unique_inputs.X), k, set_count, tree_precision
        )
        return cls(unique_inputs, members, weights=weights)

    def _build_block(self, members: Array, weights: Array) -> _Block:
        unique_inputs, is_empty = self.unique_inputs, members < 0
        noise_multiplier = np.where(
            is_empty, 0.0, unique_inputs.data.relative_noise_variance[members]
        )
        known_variance = np.where(is_empty, -1.0, unique_inputs.known_variance[members])
        padded_members = np.where(is_empty, members[:, -1:], members)
        return _Block(
            padded_members,
            unique_inputs.y[members].astype(self.dtype),
            noise_multiplier,
            known_variance,
            weights,
        )

    def compute_log_likelihood_value(self, gp: GP) -> float:
        return self.log_likelihood(gp, gradient=False)[0]

    def _condition_block(self, gp: GP, block: _Block) -> tuple[Conditionals, Array, Backward]:
        """Return the conditionals, the (sets, targets) residuals and the kernel's backward pass."""
        K, backward = gp.kernel.evaluate(
            Neighbourhoods(self.unique_inputs.X.take(block.members, axis=0), self.dtype)
        )
        conditionals = Conditionals(
            K, gp.gaussian.noise_std**2 * block.noise_multiplier + block.known_variance
        )
        return (
            conditionals,
            block.y[:, -1] - np.einsum("gk,gkt->gt", conditionals.weights, block.y[:, :-1]),
            backward,
        )

    def compute_residuals(self, gp: GP) -> Array:
        """Return the residual of each scored input, with shape (sets, targets)."""
        return np.concatenate(
            map_parallel(
                lambda block: np.asarray(self._condition_block(gp, block)[1]),
                self.blocks,
            )
        )

    def estimate_coefficients(self, gp: GP) -> Coefficients | None:
        """Estimate the basis coefficients from unweighted sets, so the covariance is calibrated."""
        if gp.basis is None:
            return None

        def compute_products(block: _Block) -> list[Any]:
            y = gp.append_basis(self.unique_inputs.X.take(block.members, axis=0), block.y)
            conditionals, residual, _ = self._condition_block(gp, block._replace(y=y))
            residual, variance = np.asarray(residual), np.asarray(conditionals.variance)
            return [(residual.T / variance) @ residual[:, block.y.shape[-1] :]]

        return Coefficients.from_products(sum_parallel(compute_products, self.blocks)[0])

    def log_likelihood(
        self, gp: GP, *, gradient: bool = True, means_only: bool = False
    ) -> tuple[float, Array]:
        """Return Σ log p(y | neighbours' y), and its gradient.

        With `means_only`, the gradient treats the conditional variances as constant.
        """
        target_count = self.unique_inputs.y.shape[1]

        def evaluate_block(block: _Block) -> list[Any]:
            conditionals, residual, kernel_backward = self._condition_block(gp, block)
            squared_z_score = (residual**2).sum(axis=1) / conditionals.variance
            value = -0.5 * np.vdot(
                block.weights,
                squared_z_score + target_count * (np.log(conditionals.variance) + LOG_2PI),
            )
            if not gradient:
                return [value, 0.0, 0.0]
            # With u = [−b; 1] and a = [K_NN⁻¹ y_N; 0], the gradient in K is
            # (r²/v² − 1/v) uuᵀ/2 + (r/v)(auᵀ + uaᵀ)/2 = (uwᵀ + wuᵀ)/2. u is the same for every
            # target, so one solve suffices.
            precision = block.weights / conditionals.variance
            u = np.concatenate(
                [-conditionals.weights, np.ones_like(conditionals.weights[:, :1])], axis=1
            )
            grad_variance = (
                0 * squared_z_score
                if means_only
                else 0.5 * (squared_z_score - target_count) * precision
            )
            w = u * grad_variance.astype(self.dtype)[:, None]
            weighted_residual = (residual * precision[:, None]).astype(self.dtype)
            w[:, :-1] += conditionals.solve_system(
                np.einsum("gkt,gt->gk", block.y[:, :-1], weighted_residual)
            )
            grad_noise = (u * w * block.noise_multiplier).sum()
            return [
                value,
                kernel_backward(build_symmetric_outer(u, w)).astype(float),
                grad_noise,
            ]

        # Learning amplifies rounding, so the order of this sum must not depend on the threads.
        terms = zip(*map_parallel(evaluate_block, self.blocks), strict=True)
        value, grad_kernel, grad_noise = map(sum, terms)
        # Replicates are cheap and inform the noise, so all are included, times `sample_fraction`.
        replicate_log_density, grad_replicates = gp.gaussian.compute_replicate_log_density(
            *self.unique_inputs.replicates
        )
        grad_likelihood = gp.gaussian.apply_chain_rule(
            grad_noise + self.sample_fraction * grad_replicates
        )
        grad_parameters = np.append(np.asarray(grad_kernel), np.asarray(grad_likelihood))
        return float(value + self.sample_fraction * replicate_log_density), grad_parameters
