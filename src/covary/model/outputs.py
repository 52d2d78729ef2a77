"""A fitted model's outputs, and the correlation of their errors.

Deviations are as in `FittedGP.sample_deviations`, with shape (n_outputs, count, n_rows).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from covary.compute import Array
from covary.compute.factor import transform_white_noise
from covary.compute.threads import split_rows
from covary.core.dataset import Dataset
from covary.inference.views import StackedView, append_output_index
from covary.model.fitted import FittedGP
from covary.model.output_basis import OutputBasis, OutputProjection

type Deviations = Callable[[Array], Array]
_ROWS_PER_BLOCK = 16


def to_correlation(covariance: Array) -> Array:
    std = np.sqrt(np.maximum(np.diagonal(covariance, axis1=-2, axis2=-1), 1e-300))
    return np.asarray(covariance / std[..., None] / std[..., None, :])


@dataclass(frozen=True)
class Outputs:
    """Fitted GPs, which are independent or joint, and the linear map from them to the outputs.

    Without `mixing` or `basis`, that map is the identity.

    Attributes
    ----------
    parts : the GPs that were fitted.
    mixing : M such that the outputs' correlation is M Mᵀ, at any one row and in the noise.
    is_joint : whether `parts` are views of one posterior, whose kernel has any correlated noise.
    basis : the principal components of which `parts` are the first, of `component_count` scored.
    """

    parts: list[FittedGP]
    mixing: Array | None = None
    is_joint: bool = False
    basis: OutputBasis | None = None
    component_count: int = 0

    def __post_init__(self) -> None:
        if self.is_joint:  # Loading gives each part a copy of the joint posterior.
            self.parts[:] = [_copy_joint_posterior(part, self.parts[-1]) for part in self.parts]

    @cached_property
    def _projection(self) -> OutputProjection | None:
        return OutputProjection(self.basis, self.parts) if self.basis else None

    @property
    def gps(self) -> list[FittedGP]:
        """The GP that predicts each output."""
        return self._projection.gps if self._projection else self.parts

    @property
    def is_correlated(self) -> bool:
        return self.mixing is not None or self.is_joint or self.basis is not None

    @property
    def part_variances(self) -> Array:
        """The variance of the standardized outputs that each of `parts` explains."""
        if self.basis is None:
            return np.ones(len(self.parts))
        return np.asarray((self.basis.loadings[:, : len(self.parts)] ** 2).sum(axis=0))

    def _predict_stds(self, X: Array) -> Array:
        return np.sqrt([part.predict_latent(X).variance.T for part in self.parts]) + 1e-300

    def _project_deviations(self, X: Array, deviations: Array) -> Array:
        if self._projection:
            return np.tensordot(self._projection.weights, deviations, 1)
        if self.mixing is None:
            return deviations
        stds = self._predict_stds(X)
        return np.asarray(stds * np.tensordot(self.mixing, deviations / stds, 1))

    def _stack_inputs(self, X: Array) -> Array:
        X = self.parts[0].fill_missing(X)
        return np.vstack([append_output_index(X, i) for i in range(len(self.parts))])

    def _unstack_deviations(self, X: Array, stacked: Array) -> Array:
        """Rescale `stacked`, (n_outputs · n_rows, count), to shape (n_outputs, count, n_rows)."""
        scales = np.stack([part.compute_deviation_scale(X) for part in self.parts])
        return np.asarray(stacked.reshape(*scales.shape, -1).transpose(0, 2, 1) * scales[:, None])

    def _predict_joint_covariance(self, X: Array) -> Array:
        return _get_view(self.parts[0]).joint.predict_covariance(self._stack_inputs(X))

    def sample_deviations(self, X: Array, count: int, rng: np.random.Generator) -> Array:
        if self.is_joint:
            covariance = self._predict_joint_covariance(X)
            white_noise = rng.standard_normal((len(covariance), count))
            return self._unstack_deviations(X, transform_white_noise(covariance, white_noise))
        deviations = np.stack([part.sample_deviations(X, count, rng) for part in self.parts])
        return self._project_deviations(X, deviations)

    def sample_functions(self, count: int, rng: np.random.Generator) -> Deviations:
        if self.is_joint:
            joint = _get_view(self.parts[0]).joint.sample_functions(count, rng)
            return lambda X: self._unstack_deviations(X, joint(self._stack_inputs(X)))
        functions = [part.sample_functions(count, rng) for part in self.parts]
        return lambda X: self._project_deviations(X, np.stack([f(X).T for f in functions]))

    def compute_noise_correlation(self) -> Array:
        factor = self._projection.noise_factor if self._projection else self.mixing
        return np.eye(len(self.parts)) if factor is None else to_correlation(factor @ factor.T)

    def predict_correlation(self, X: Array) -> Array:
        """Return the latent correlation, broadcastable to (n_rows, n_outputs, n_outputs)."""
        if self._projection:
            factor = self._projection.weights * self._predict_stds(X).transpose(2, 1, 0)
            return to_correlation(factor @ factor.mT)
        if not self.is_joint:
            return self.compute_noise_correlation()
        blocks = []
        for rows in split_rows(len(X), _ROWS_PER_BLOCK):
            shape = len(self.parts), len(X[rows])
            covariance = self._predict_joint_covariance(X[rows]).reshape(2 * shape)
            blocks.append(np.einsum("irjr->rij", covariance))
        return to_correlation(np.concatenate(blocks))

    def leave_one_out(self) -> list[tuple[Array, Array]]:
        if self._projection:
            return self._projection.leave_one_out()
        return [part.leave_one_out() for part in self.parts]

    def add_rows(self, targets: Sequence[Dataset], present: Array) -> Outputs:
        """Condition on `targets`. The (n_rows, n_outputs) mask `present` marks each one's rows."""
        basis, parts = self.basis, list[FittedGP]()
        if basis:
            rows = basis.build_component_rows(targets, present, self.component_count)
            basis, targets = basis.drop_violated_bounds(targets), rows[: len(self.parts)]
        for part, data in zip(self.parts, targets, strict=True):
            if self.is_joint and parts:
                part = _copy_joint_posterior(part, parts[-1])
            parts.append(part.add_rows(data) if len(data) else part)
        return replace(self, parts=parts, basis=basis)


def _get_view(fitted: FittedGP) -> StackedView:
    assert isinstance(fitted.posterior, StackedView)
    return fitted.posterior


def _copy_joint_posterior(fitted: FittedGP, other: FittedGP) -> FittedGP:
    view = replace(_get_view(fitted), joint=_get_view(other).joint)
    return replace(fitted, result=replace(fitted.result, posterior=view))
