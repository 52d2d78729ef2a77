"""The model: a Gaussian process prior and a likelihood."""

import math
from collections.abc import Iterator
from dataclasses import KW_ONLY, replace
from typing import Any, Self

import numpy as np

from covary.compute import Array
from covary.core.dataset import Dataset
from covary.core.parameters import Parametrised, Scales
from covary.core.target_transform import TargetTransform
from covary.kernels import Kernel
from covary.likelihoods import Additive, Binomial, CensoredGaussian, Gaussian, Likelihood
from covary.likelihoods.additive import NormalNoise
from covary.means import Basis, LinearMean, Mean


class GP(Parametrised):
    """f(x) = mean(x) + target_scale · (trend(x) + basis(x) · β + g(x)), where g ~ GP(0, kernel).

    Methods model only the term in parentheses: the kernel and the likelihood describe the output of
    `standardize_data`. Gradients list the kernel's parameters first.

    Attributes
    ----------
    mean : a known function, in the target's units.
    target_scale : a power of two, so that scaling has no rounding error. It is 1 unless the noise
        is additive. Inputs are not scaled, because that would only shift the log lengthscales.
    trend : a linear function, which Vecchia subtracts before conditioning on neighbours.
    basis : constant or linear basis functions, whose coefficients β are integrated out.
    transform : a transform of the target; f then models the transformed target.
    """

    kernel: Kernel
    likelihood: Likelihood
    _: KW_ONLY
    mean: Mean | None = None
    target_scale: float = 1.0
    trend: LinearMean | None = None
    basis: Basis | None = None
    transform: TargetTransform | None = None

    @property
    def gaussian(self) -> Gaussian:
        """The likelihood, for methods that require it to be Gaussian."""
        if not isinstance(self.likelihood, Gaussian):
            raise ValueError(f"this method needs Gaussian noise, not {self.likelihood!r}")
        return self.likelihood

    @property
    def normal_noise(self) -> NormalNoise:
        """The likelihood, where it is Gaussian and may be censored."""
        return self.likelihood if isinstance(self.likelihood, NormalNoise) else self.gaussian

    def evaluate_mean(self, X: Array) -> Array:
        return np.zeros((len(X), 1)) if self.mean is None else self.mean(X)

    def standardize_data(self, data: Dataset) -> Dataset:
        """Apply `transform` to the targets, subtract `mean` and divide by `target_scale`."""
        self.likelihood.check_rows(data)
        if data.censoring is not None and not isinstance(self.likelihood, CensoredGaussian):
            raise ValueError(
                "some targets are censored, and none was when this model was fitted; fit it again "
                "with all the rows"
            )
        data = self.likelihood.per_unit(data) if data.exposure is not None else data
        known_variance = data.known_variance
        if known_variance is not None and not isinstance(self.likelihood, NormalNoise):
            raise ValueError(
                f"y_std requires the Gaussian likelihood, not {type(self.likelihood).__name__}"
            )
        if not isinstance(self.likelihood, Additive):
            exposure_offset = 0.0 if data.offset is None else data.offset
            return replace(data, offset=self.evaluate_mean(data.X) + exposure_offset)
        y = self.transform(data.y) if self.transform else data.y
        y = (y - self.evaluate_mean(data.X)) / self.target_scale
        return data.replace_targets(
            y, None if known_variance is None else known_variance / self.target_scale**2
        )

    def log_jacobian(self, data: Dataset) -> float:
        """Return the term to add to the standardised data's log density to get that of `data`."""
        if isinstance(binomial := self.likelihood, Binomial):
            [total] = data.sum_over_blocks(
                lambda rows: [rows.apply_weights(binomial.compute_log_constant(rows)).sum()]
            )
            return float(total)
        if not isinstance(self.likelihood, Additive):
            return 0.0
        is_uniform = data.weight is None and data.exposure is None and data.censoring is None
        if is_uniform and self.transform is None:
            return -len(data) * math.log(self.target_scale)

        def sum_log_jacobian(rows: Dataset) -> list[float]:
            divisors = self.target_scale * (
                np.ones(len(rows)) if rows.exposure is None else rows.exposure
            )
            if self.transform:
                divisors /= self.transform.compute_derivative(rows.y[:, 0])
            return [-float(rows.apply_weights(np.log(divisors)) @ rows.is_observed)]

        return float(data.sum_over_blocks(sum_log_jacobian)[0])

    def append_basis(self, X: Array, y: Array) -> Array:
        """Return `y` with the basis functions at `X` appended: a method's right-hand sides."""
        return y if self.basis is None else np.concatenate([y, self.basis(X)], axis=-1)

    def to_target_scale(self, target_scale: float) -> Self:
        """Return the equivalent model with `target_scale`, rescaling kernel and likelihood."""
        ratio = self.target_scale / target_scale
        kernel, likelihood = (
            self.kernel.scale_variance(ratio**2),
            self.likelihood.scale_target(ratio),
        )
        return self.replace(kernel=kernel, likelihood=likelihood, target_scale=target_scale)

    def iter_leaves(self, scales: Scales) -> Iterator[tuple[Parametrised, Scales]]:
        yield from self.kernel.iter_leaves(scales)
        yield from self.likelihood.iter_leaves(scales)

    def replace_parameters(self, changes: Iterator[dict[str, Any]]) -> Self:
        kernel = self.kernel.replace_parameters(changes)
        return self.replace(kernel=kernel, likelihood=self.likelihood.replace_parameters(changes))

    def reuse_structure(self, other: Self) -> None:
        self.kernel.reuse_structure(other.kernel)
