"""The likelihood interface, with quadrature as the default where there is no closed form."""

from collections.abc import Callable
from functools import cache
from typing import ClassVar, NamedTuple, Self

import numpy as np
from scipy import special

from covary.compute import Array, get_namespace
from covary.compute.dispatch import to_scalar
from covary.compute.threads import map_parallel, split_rows
from covary.core.dataset import Dataset
from covary.core.parameters import Parametrised

_MAX_REFINEMENT = 32  # The largest factor by which the quadrature's node spacing is reduced.


class Pointwise(NamedTuple):
    """E[log p(y | f)] for each row, with the derivatives that `Expectation` defines."""

    value: Array
    grad_mean: Array
    curvature: Array
    grad_parameters: list[Array]


class Expectation(NamedTuple):
    """Σ E[log p(y | f)] under f ~ N(mean, variance), and its derivatives.

    `grad_mean` is ∂/∂mean and `curvature` is −2 ∂/∂variance, both (rows, latent functions).
    `gradient` is with respect to the likelihood's parameters.
    """

    value: float
    grad_mean: Array
    curvature: Array
    gradient: Array


@cache
def build_hermite_rule(node_count: int) -> tuple[Array, Array]:
    nodes, weights = np.polynomial.hermite_e.hermegauss(node_count)
    return nodes, weights / weights.sum()


def _build_quadrature_rule(refinement: int) -> tuple[Array, Array]:
    """Return nodes and weights for an integrand that varies on a scale of 2^−refinement stds."""
    if refinement < 0:
        return build_hermite_rule(11 + 2 * refinement)
    nodes = np.linspace(-6, 6, 16 * 2**refinement + 1)
    return nodes, special.softmax(-0.5 * nodes**2)


def compute_normal_expectation(
    function: Callable[[Array, Array], Array],
    mean: Array,
    std: Array,
    width: Array | float,
    min_refinement: float = 1.0,
) -> Array:
    """Return E[function(rows, f)] for f ~ N(mean, std²), with shape (rows,).

    `width` is the scale in f on which `function` varies. This is the trapezium rule, refined by
    std / width for each row; unlike Gauss-Hermite, it stays accurate near a step function. If only
    absolute error matters, `min_refinement=1/4` uses 7 or 9 Gauss-Hermite nodes for a small `std`.
    """
    expectation = np.empty(len(mean))
    ratios = np.clip(std / width, min_refinement, _MAX_REFINEMENT)
    refinements = np.ceil(np.log2(ratios)).astype(int)
    for refinement in np.unique(refinements):
        nodes, weights = _build_quadrature_rule(refinement)
        indices = np.flatnonzero(refinements == refinement)

        def integrate_block(
            block: slice, indices: Array = indices, z: Array = nodes, w: Array = weights
        ) -> None:
            rows = indices[block]
            expectation[rows] = function(rows, mean[rows, None] + std[rows, None] * z) @ w

        map_parallel(integrate_block, split_rows(len(indices), 65_536 // len(nodes)))
    return expectation


class Likelihood(Parametrised):
    """A distribution of the target given the latent function. Subclasses define `log_density`."""

    is_log_concave: ClassVar[bool] = False  # In f, which gives expectation propagation one mode.

    def log_density(self, y: Array, f: Array) -> tuple[Array, Array, list[Array]]:
        """Return log p(y | f), its derivative in f, and its derivative in each of `learnable`."""
        raise NotImplementedError

    def check(self, y: Array) -> None:
        """Raise ValueError if `y` has values outside this likelihood's support."""

    def check_rows(self, data: Dataset) -> None:
        self.check(data.y)

    def rough_latent(self, y: Array) -> tuple[Array, Array]:
        """Return an initial estimate of f from `y` alone, and its variance for each row."""
        raise NotImplementedError

    def peak(self, y: Array) -> tuple[Array, Array]:
        """Return the approximate mode and width of p(y | f), as a function of f."""
        centre, variance = self.rough_latent(y[:, None])
        return centre[:, 0], np.sqrt(variance)

    def scale_target(self, factor: float) -> Self:
        """Return the likelihood of `factor` · y. A likelihood with no scale is unchanged."""
        return self

    def per_unit(self, data: Dataset) -> Dataset:
        """Re-express `data`, which has an `exposure`, so that f describes one unit of exposure."""
        raise ValueError(f"{type(self).__name__} does not support exposure")

    def pointwise(self, data: Dataset, mean: Array, variance: Array) -> Pointwise:
        """Return E[log p(y | f)] by Gauss-Hermite quadrature, with that sum's exact derivatives."""
        nodes, weights = build_hermite_rule(20)
        std = get_namespace(mean).sqrt(variance + 1e-12)
        f = mean[..., None] + std[..., None] * nodes
        value, grad_f, grad_parameters = self.log_density(data.y[..., None], f)
        curvature = -(grad_f @ (weights * nodes)) / std
        grad_parameters = [part @ weights for part in grad_parameters]
        return Pointwise(value @ weights, grad_f @ weights, curvature, grad_parameters)

    def compute_expectation(self, data: Dataset, mean: Array, variance: Array) -> Expectation:
        """Sum `pointwise` over the rows, applying their offsets, precisions and weights."""
        mean = mean if data.offset is None else mean + data.offset
        if data.precision is None:
            value, grad_mean, curvature, grad_parameters = self.pointwise(data, mean, variance)
        else:  # Scaling a row by sqrt(precision) gives it the unscaled noise variance.
            sqrt_precision, known_variance = np.sqrt(data.precision)[:, None], data.known_variance
            scaled_data = Dataset(
                data.X,
                sqrt_precision * data.y,
                None if known_variance is None else known_variance * data.precision,
                censoring=data.censoring,
            )
            value, grad_mean, curvature, grad_parameters = self.pointwise(
                scaled_data, sqrt_precision * mean, sqrt_precision**2 * variance
            )
            is_density = 1.0 if data.censoring is None else 1 - abs(data.censoring)[:, None]
            value, grad_mean, curvature = (
                value + is_density * np.log(sqrt_precision),
                sqrt_precision * grad_mean,
                sqrt_precision**2 * curvature,
            )
        total, *gradient = (
            to_scalar(data.apply_weights(part).sum()) for part in (value, *grad_parameters)
        )
        return Expectation(
            total,
            data.apply_weights(grad_mean),
            data.apply_weights(curvature),
            np.hstack([np.empty(0), *gradient]),
        )


class RegressionLikelihood(Likelihood):
    """A likelihood for numeric targets. Arrays are (rows,); `mean` and `variance` are of f."""

    def response(self, f: Array) -> Array:
        """Return E[y | f]."""
        return f

    def exposed(self, mean: Array, exposure: Array) -> tuple[Array, Array | float]:
        """Return the mean of f, and a multiplier of its deviations, for a sum of `exposure` units.

        The same multiplier also applies to an observation's deviations from the mean.
        """
        raise ValueError(f"{type(self).__name__} does not support exposure")

    def response_mean(self, mean: Array, variance: Array) -> Array:
        return mean

    def response_covariance(self, mean: Array, other_mean: Array, covariance: Array) -> Array:
        """Return the covariance of two responses, from their means and the covariance of f."""
        return covariance

    def scatter(self, response_mean: Array, response_variance: Array) -> Array | float:
        """Return E[Var(y | f)]."""
        raise NotImplementedError

    def quantile(self, probability: float, mean: Array, variance: Array) -> Array:
        """Return a quantile of a new observation."""
        raise NotImplementedError

    def predictive_cdf(self, y: Array, mean: Array, variance: Array) -> Array:
        """Return the probability that a new observation is at most y."""
        raise NotImplementedError(f"{type(self).__name__} does not implement predictive_cdf")

    def log_predictive(self, y: Array, mean: Array, variance: Array) -> Array:
        """Return log ∫ p(y | f) N(f | mean, variance) df."""
        (centre, width), std = self.peak(y), np.sqrt(variance)

        def compute_density(rows: Array, f: Array) -> Array:
            return np.asarray(np.exp(self.log_density(y[rows, None], f)[0]))

        total = compute_normal_expectation(compute_density, mean, std, width)
        # A narrow peak can fall between the nodes, so add a second set of nodes centred on it.
        # Each set is weighted in proportion to its density, as in multiple importance sampling.
        if len(narrow := np.flatnonzero(std > _MAX_REFINEMENT * width)):
            proposals = (mean[narrow], std[narrow]), (centre[narrow], 3 * width[narrow])

            def compute_weighted_density(rows: Array, f: Array) -> Array:
                log_prior, log_peak = (
                    -0.5 * ((f - location[rows, None]) / scale[rows, None]) ** 2
                    - np.log(scale[rows, None])
                    for location, scale in proposals
                )
                return np.asarray(
                    compute_density(narrow[rows], f) * special.expit(log_prior - log_peak)
                )

            total[narrow] = sum(
                compute_normal_expectation(compute_weighted_density, *proposal, width[narrow])
                for proposal in proposals
            )
        return np.asarray(np.log(total + 1e-300))

    def draw(self, f: Array, rng: np.random.Generator) -> Array:
        """Return an observation for each f."""
        raise NotImplementedError
