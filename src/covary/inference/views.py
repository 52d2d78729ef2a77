"""One output's posterior, where a model has several."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from covary.compute import Array
from covary.core.dataset import Dataset
from covary.gp import GP
from covary.inference.posterior import Moments, Posterior
from covary.kernels.derivatives import WithDerivatives
from covary.kernels.random_features import Functions


def append_output_index(X: Array, output_index: int) -> Array:
    return np.column_stack([X, np.full(len(X), output_index)])


def to_stacked_rows(gp: GP, data: Dataset, output_index: int) -> Dataset:
    """Return an output's standardized rows for a joint model, whose noise_std is 1 if any."""
    variance = gp.gaussian.noise_std**2 or 1.0
    return replace(
        data,
        X=append_output_index(data.X, output_index),
        precision=1 / (variance * data.relative_noise_variance),
    )


@dataclass(eq=False)
class StackedView(Posterior):
    """One output of `joint`, whose last input column is the output index. `gp` is this output's."""

    evidence_kind = "its share of the joint model's"
    gp: GP
    joint: Posterior
    output_index: int
    coefficients = None

    @cached_property
    def row_indices(self) -> Array:
        assert self.joint.data is not None
        return np.flatnonzero(self.joint.data.X[:, -1] == self.output_index)

    @cached_property
    def data(self) -> Dataset:  # type: ignore[override]
        assert self.joint.data is not None
        rows, variance = self.joint.data[self.row_indices], self.gp.gaussian.noise_std**2 or 1.0
        return replace(
            rows, X=rows.X[:, :-1].copy(), precision=variance / rows.relative_noise_variance
        )

    @property
    def log_evidence(self) -> float:  # type: ignore[override]
        return self.joint.log_evidence * self._evidence_fraction

    @property
    def _evidence_fraction(self) -> float:
        assert self.joint.data is not None
        has_derivatives = isinstance(self.joint.kernel, WithDerivatives)
        return 1.0 if has_derivatives else len(self.row_indices) / len(self.joint.data)

    @property
    def values_per_row(self) -> int:
        return self.joint.values_per_row

    def update(self, new_data: Dataset) -> StackedView:
        return replace(
            self, joint=self.joint.update(to_stacked_rows(self.gp, new_data, self.output_index))
        )

    def mean(self, X: Array) -> Array:
        return self.joint.mean(append_output_index(X, self.output_index))

    def predict_moments(self, X: Array) -> Moments:
        return self.joint.predict_moments(append_output_index(X, self.output_index))

    def predict_covariance(self, X: Array) -> Array:
        return self.joint.predict_covariance(append_output_index(X, self.output_index))

    def leave_one_out(self, index: Array | slice) -> tuple[Dataset, Moments]:
        """Hold out only this output's value in each row; the other outputs remain observed."""
        return self.data[index], self.joint.leave_one_out(self.row_indices[index])[1]

    def sample_functions(self, count: int, rng: np.random.Generator) -> Functions:
        samples = self.joint.sample_functions(count, rng)
        return lambda X: samples(append_output_index(X, self.output_index))


@dataclass(eq=False)
class ComponentPosteriors:
    """Independent posteriors. Each method's last result is cached, as every output requests it."""

    posteriors: Sequence[Posterior]
    _cache: dict[str, Any] = field(default_factory=dict, init=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.posteriors,)

    def call_cached(self, method_name: str, *arguments: Array) -> list[Any]:
        cached_arguments, results = self._cache.get(method_name, (None, []))
        if cached_arguments is None or not all(
            map(np.array_equal, cached_arguments, arguments, strict=True)
        ):
            results = [getattr(posterior, method_name)(*arguments) for posterior in self.posteriors]
            self._cache[method_name] = [argument.copy() for argument in arguments], results
        return list(results)


@dataclass(eq=False)
class LinearCombination(Posterior):
    """A weighted sum of `components`."""

    gp: GP
    components: ComponentPosteriors
    weights: Array
    data = coefficients = None
    log_evidence = 0.0

    @property
    def values_per_row(self) -> int:
        return sum(posterior.values_per_row for posterior in self.components.posteriors)

    def update(self, new_data: Dataset) -> Posterior:
        raise TypeError(
            "cannot update one output alone; outputs that share components update together"
        )

    def _compute_weighted_sum(self, values: Sequence[Array], power: int) -> Array:
        return np.asarray(
            sum(w**power * value for w, value in zip(self.weights, values, strict=True))
        )

    def compute_prior_variance(self, X: Array) -> Array:
        return np.ones(len(X))  # Only calibration reads it, and components have none.

    def mean(self, X: Array) -> Array:
        return self._compute_weighted_sum(self.components.call_cached("mean", X), 1)

    def predict_moments(self, X: Array) -> Moments:
        means, variances, _ = zip(*self.components.call_cached("predict_moments", X), strict=True)
        return Moments(
            self._compute_weighted_sum(means, 1), self._compute_weighted_sum(variances, 2), X[:, :0]
        )

    def predict_gradients(self, X: Array, steps: Array) -> tuple[Array, Array]:
        grad_mean, grad_variance = zip(
            *self.components.call_cached("predict_gradients", X, steps), strict=True
        )
        return self._compute_weighted_sum(grad_mean, 1), self._compute_weighted_sum(
            grad_variance, 2
        )

    def predict_covariance(self, X: Array) -> Array:
        return self._compute_weighted_sum(self.components.call_cached("predict_covariance", X), 2)
