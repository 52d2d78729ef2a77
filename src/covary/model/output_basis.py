"""A low-rank multi-output model: outputs are linear combinations of independent GPs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from covary.compute import Array
from covary.compute.threads import split_rows
from covary.core.dataset import Dataset
from covary.core.target_transform import TargetTransform
from covary.inference.views import ComponentPosteriors, LinearCombination
from covary.likelihoods import Gaussian
from covary.means import LinearMean
from covary.model.fitted import FittedGP, Latent


@dataclass(frozen=True)
class OutputBasis:
    """transformed outputs = centre + scale · (loadings · scores), where scores have variance 1.

    `loadings` has shape (n_outputs, n_components), with orthogonal columns of decreasing norm.
    """

    transforms: list[TargetTransform | None]
    centre: Array
    scale: Array
    loadings: Array

    def standardize_targets(self, y: Array) -> Array:
        pairs = zip(self.transforms, y.T, strict=True)
        columns = [transform(column) if transform else column for transform, column in pairs]
        return np.asarray((np.column_stack(columns) - self.centre) / self.scale)

    def compute_scores(self, z: Array, n_components: int) -> tuple[Array, Array]:
        """Return the leading scores of `z`, and their error variances due to missing values."""
        W, observed = self.loadings[:, :n_components], ~np.isnan(z)
        scores = np.where(observed, z, 0) @ W / (W**2).sum(axis=0)
        error_variances = np.zeros((len(z), W.shape[1]))
        noise = (self.loadings[:, n_components:] ** 2).sum() / len(W) + 1e-10
        incomplete_rows = np.flatnonzero(~observed.all(axis=1))
        for block in split_rows(len(incomplete_rows), 256) if len(incomplete_rows) else ():
            rows = incomplete_rows[block]
            weighted = W.T * observed[rows, None] / noise
            covariance = np.linalg.inv(weighted @ W + np.eye(W.shape[1]))
            mean = np.matvec(covariance, np.matvec(weighted, np.nan_to_num(z[rows])))
            # Divide out the standard normal prior, which each component's GP replaces.
            variance_reduction = np.maximum(1 - np.diagonal(covariance, axis1=1, axis2=2), 1e-6)
            scores[rows] = mean / variance_reduction
            error_variances[rows] = (1 - variance_reduction) / variance_reduction
        return scores, error_variances

    def drop_violated_bounds(self, targets: Sequence[Dataset]) -> OutputBasis:
        transforms = [
            transform.drop_violated_bounds(data.y) if transform and len(data) else transform
            for transform, data in zip(self.transforms, targets, strict=True)
        ]
        return replace(self, transforms=transforms)

    def build_component_rows(
        self, targets: Sequence[Dataset], present: Array, n_components: int
    ) -> list[Dataset]:
        """Return a training dataset for each of the first `n_components` components."""
        X, weight = merge_inputs(targets, present), np.ones(len(present))
        for data, mask in zip(targets, present.T, strict=True):
            weight[mask] = data.row_weights
        z = self.standardize_targets(stack_targets(targets, present))
        scores, error_variances = self.compute_scores(z, n_components)
        return [
            Dataset(
                X,
                column[:, None].copy(),
                known_variance if error_variances.any() else None,
                weight=None if targets[0].weight is None else weight,
                copies=None if targets[0].weight is None else np.ones(len(X)),
            )
            for column, known_variance in zip(scores.T, error_variances.T, strict=True)
        ]


def merge_inputs(targets: Sequence[Dataset], present: Array) -> Array:
    """Return the inputs of every row that has at least one observed target."""
    X = np.empty((len(present), targets[0].X.shape[1]))
    for data, mask in zip(targets, present.T, strict=True):
        X[mask] = data.X
    return X


def stack_targets(targets: Sequence[Dataset], present: Array) -> Array:
    """Return the targets with shape (n_rows, n_outputs), with NaN for missing values."""
    y = np.full(present.shape, np.nan)
    y.T[present.T] = np.concatenate([data.y[:, 0] for data in targets])
    return y


@dataclass(frozen=True)
class OutputProjection:
    """The map from the GPs of the leading components of `basis` to the outputs.

    The other components are treated as noise.
    """

    basis: OutputBasis
    parts: list[FittedGP]

    @cached_property
    def weights(self) -> Array:
        """The (n_outputs, n_parts) mixing weights, in the transformed outputs' units."""
        return np.asarray(self.basis.scale[:, None] * self.basis.loadings[:, : len(self.parts)])

    @cached_property
    def noise_factor(self) -> Array:
        factor = self.basis.scale[:, None] * self.basis.loadings
        factor[:, : len(self.parts)] *= [
            part.target_scale * part.gp.gaussian.noise_std for part in self.parts
        ]
        return np.asarray(factor)

    @cached_property
    def gps(self) -> list[FittedGP]:
        first = self.parts[0]
        components = ComponentPosteriors([part.posterior for part in self.parts])
        intercepts = self.basis.centre + self.weights @ [
            part.gp.evaluate_mean(first.scales.std[None])[0, 0] for part in self.parts
        ]
        target_scales, gps = np.array([part.target_scale for part in self.parts]), []
        for i, noise_std in enumerate(np.linalg.norm(self.noise_factor, axis=1).tolist()):
            gp = first.gp.replace(
                likelihood=Gaussian(noise_std),
                mean=LinearMean(intercepts[[i]]),
                target_scale=1.0,
                transform=self.basis.transforms[i],
            )
            posterior = LinearCombination(gp, components, target_scales * self.weights[i])
            result = replace(first.result, posterior=posterior)
            gps.append(FittedGP(result, first.n_rows, first.scales, [], imputed=first.imputed))
        return gps

    def leave_one_out(self) -> list[tuple[Array, Array]]:
        means, stds = np.transpose([part.leave_one_out() for part in self.parts], (1, 0, 2))
        noise_stds = [part.target_scale * part.gp.gaussian.noise_std for part in self.parts]
        variances = self.weights**2 @ np.maximum(stds**2 - np.array(noise_stds)[:, None] ** 2, 0)
        ones = np.ones(means.shape[1])
        means = self.basis.centre[:, None] + self.weights @ means
        distributions = (
            fitted.build_distribution(
                Latent(mean[:, None], variance[:, None], ones, ones, 0 * ones, 0 * ones)
            )
            for fitted, mean, variance in zip(self.gps, means, variances, strict=True)
        )
        return [(distribution.mean, distribution.std()) for distribution in distributions]
