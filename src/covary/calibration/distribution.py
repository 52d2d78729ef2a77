"""The distribution of a numeric target: a transform, a learned shape, bounds and point masses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import special

from covary.calibration.shape import SCORE_WEIGHTS, SCORES, RowCurves
from covary.compute import Array
from covary.compute.threads import map_parallel, split_rows
from covary.core.target_transform import IDENTITY, TargetTransform
from covary.distributions import Distribution, Predictive
from covary.likelihoods.additive import LOG_2PI
from covary.likelihoods.base import build_hermite_rule

_FINE_RULE = SCORES, SCORE_WEIGHTS
_COARSE_RULE = SCORES[6:-6:3], special.softmax(-0.5 * SCORES[6:-6:3] ** 2)
_ROWS_PER_BLOCK = 1024
# The probability that an inferred bound is false, even among the rows. Moments and draws omit it.
_MIN_UNBOUNDED = 1e-4
_MIN_PROBABILITY, _MAX_PROBABILITY = 1e-300, 1 - 1e-16


def _to_scores(probabilities: Array) -> Array:
    clipped = np.minimum(np.maximum(probabilities, _MIN_PROBABILITY), _MAX_PROBABILITY)
    return np.asarray(special.ndtri(clipped))


@dataclass(frozen=True)
class TargetDistribution(Distribution):
    """A mixture of point masses and a continuous part, joined across rows by a Gaussian copula.

    The continuous part is transform⁻¹(μ + σ · curves(u)), clipped to the bounds. Here u is a
    standard normal score, and μ and σ are those of the normal distribution `inner`. The latent
    function is E[y | f], so it has the same mean as an observation.

    Attributes
    ----------
    curves : None for normal residuals.
    masses : the (rows, 2) probabilities of the lower and the upper bound, besides clipping.
    unbounded : the (rows,) probability that the bounds and their masses do not hold.
    """

    inner: Predictive
    transform: TargetTransform
    curves: RowCurves | None = None
    masses: Array | None = None
    unbounded: Array | None = None

    @cached_property
    def _std(self) -> Array:
        return self.inner.std() + 1e-300

    @property
    def _is_additive(self) -> bool:
        """Whether y is f plus noise, so that the latent function is that of `inner`."""
        return self.transform is IDENTITY

    @cached_property
    def _mixture(self) -> tuple[Array, Array, Array]:
        """The probability of no bounds; of each mass; and the continuous part's between them."""
        unbounded = np.zeros(len(self._std)) if self.unbounded is None else self.unbounded
        unbounded = np.maximum(unbounded, _MIN_UNBOUNDED * self.transform.is_inferred)
        masses = np.zeros((2, len(unbounded))) if self.masses is None else self.masses.T
        masses = masses * (1 - unbounded)
        return unbounded, masses, np.maximum(1 - masses.sum(axis=0), _MIN_PROBABILITY)

    def _to_targets(self, scores: Array, rows: slice = slice(None)) -> Array:
        """Return the unclipped continuous part at `scores`, of shape (..., rows)."""
        residuals = self.curves[rows].to_residuals(scores) if self.curves else scores
        return self.transform.apply_inverse(self.inner.mean[rows] + self._std[rows] * residuals)

    def _standardize(self, y: Array) -> tuple[Array, Array]:
        """Invert `_to_targets`. Also return the log derivative of the scores in `y`."""
        transform = self.transform
        is_outside = (y <= 0) & (transform.power == 0 and transform.low == -math.inf)
        y = np.where(is_outside, transform.fixed_point, y)
        with np.errstate(over="ignore"):
            scores = np.clip((transform(y) - self.inner.mean) / self._std, -1e150, 1e150)
        scores, slopes = self.curves.to_scores(scores) if self.curves else (scores, 1.0)
        log_derivative = np.log(transform.compute_derivative(y) / slopes) - np.log(self._std)
        return np.where(is_outside, -np.inf, scores), log_derivative

    @cached_property
    def clipped_probabilities(self) -> Array:
        """The continuous part's (2, rows) probabilities of passing each bound."""
        probabilities = np.zeros((2, len(self._std)))
        for side, bound in enumerate((self.transform.lower_bound, self.transform.upper_bound)):
            if math.isfinite(bound):
                scores = self._standardize(np.full(len(self._std), bound))[0]
                probabilities[side] = special.ndtr(-scores if side else scores)
        return probabilities

    def _compute_moments(
        self, y: Array, weights: Array, masses: Array | None, unbounded: Array | None
    ) -> tuple[Array, Array]:
        """Return the mixture's mean and variance, given its continuous part's (rows, nodes) y."""
        transform = self.transform
        clipped = transform.clip_to_bounds(y)
        mean = np.vecdot(clipped, weights)
        clipped -= mean[:, None]
        variance = np.vecdot(clipped * clipped, weights)
        if masses is not None:
            bounds = np.nan_to_num(
                [transform.lower_bound, transform.upper_bound], posinf=0, neginf=0
            )
            offsets, continuous = bounds - mean[:, None], 1 - masses.sum(axis=1)
            shift = np.vecdot(masses, offsets)
            variance = continuous * variance + np.vecdot(masses, offsets**2) - shift**2
            mean = mean + shift
        mean = transform.clip_to_bounds(mean)
        if unbounded is not None:
            shift = unbounded * ((deviations := y - mean[:, None]) @ weights)
            variance = (1 - unbounded) * variance + unbounded * (deviations**2 @ weights) - shift**2
            mean += shift
        return mean, variance

    def _compute_block_moments(self, rows: slice) -> tuple[Array, Array]:
        curves, masses, unbounded = self.curves, self.masses, self.unbounded
        residuals = curves.weights[rows] @ curves.table if curves else SCORES
        z = self.inner.mean[rows, None] + self._std[rows, None] * residuals
        return self._compute_moments(
            self.transform.apply_inverse(z),
            SCORE_WEIGHTS,
            None if masses is None else masses[rows],
            None if unbounded is None else unbounded[rows],
        )

    @cached_property
    def _moments(self) -> tuple[Array, Array]:
        if len(self._std) <= _ROWS_PER_BLOCK:
            return self._compute_block_moments(slice(None))
        blocks = split_rows(len(self._std), _ROWS_PER_BLOCK)
        mean, variance = np.concatenate(map_parallel(self._compute_block_moments, blocks), axis=1)
        return mean, variance

    def _compute_response(self, f: Array, rule: tuple[Array, Array] = _FINE_RULE) -> Array:
        """Return E[y | f] for `f` of shape (count, rows), by quadrature over the noise."""
        (nodes, weights), centres = rule, (f - self.inner.mean) / self._std
        noise = np.sqrt(np.maximum(1 - (self.inner.std(True) / self._std) ** 2, 1e-24))

        def integrate_block(rows: slice) -> Array:
            centre, std, masses = centres[:, rows], noise[rows], None
            scores = centre + std * nodes[:, None, None]
            if self.masses is not None:  # The masses take both ends of the scores' range.
                prior = self.masses[rows].T
                lower = special.ndtr((_to_scores(prior[0]) - centre) / std) * (prior[0] > 0)
                upper = special.ndtr((_to_scores(prior[1]) + centre) / std) * (prior[1] > 0)
                between = lower + (1 - lower - upper) * special.ndtr(nodes)[:, None, None]
                probabilities = special.ndtr(centre + std * _to_scores(between)) - prior[0]
                probabilities /= np.maximum(1 - prior.sum(axis=0), _MIN_PROBABILITY)
                scores = np.clip(_to_scores(probabilities), SCORES[0], SCORES[-1])
                masses = np.column_stack([lower.ravel(), upper.ravel()])
            y = self._to_targets(scores, rows).reshape(len(nodes), -1).T
            unbounded = None if self.unbounded is None else np.tile(self.unbounded[rows], len(f))
            return self._compute_moments(y, weights, masses, unbounded)[0].reshape(centre.shape)

        blocks = split_rows(f.shape[1], 1 + _ROWS_PER_BLOCK // len(f))
        return np.concatenate(map_parallel(integrate_block, blocks), axis=1)

    @property
    def mean(self) -> Array:
        return self.inner.mean if self._is_additive else self._moments[0]

    def std(self, latent: bool = False) -> Array:
        if not latent and self._is_additive and (curves := self.curves):
            gram = (curves.table * SCORE_WEIGHTS) @ curves.table.T
            return np.asarray(self._std * np.sqrt(np.vecdot(curves.weights @ gram, curves.weights)))
        if not latent:
            return np.asarray(np.sqrt(np.maximum(self._moments[1], 0)))
        if self._is_additive:
            return np.asarray(np.minimum(self.inner.std(True), self.std()))
        nodes, weights = build_hermite_rule(9)
        responses = self._compute_response(self.inner.mean + nodes[:, None] * self.inner.std(True))
        deviations = responses - np.average(responses, 0, weights)
        return np.asarray(np.sqrt(np.average(deviations**2, 0, weights)))

    def _compute_quantiles(self, probabilities: Array) -> Array:
        """`probabilities` broadcasts to shape (..., rows)."""
        unbounded, masses, continuous = self._mixture
        is_unbounded: Array | bool = False
        inner = (probabilities - masses[0]) / continuous
        if np.count_nonzero(np.minimum(probabilities, 1 - probabilities) < unbounded):
            below, above = unbounded * self.clipped_probabilities
            is_below, is_above = probabilities < below, 1 - probabilities < above
            tails = np.where(is_below, probabilities, probabilities - 1 + unbounded)
            is_unbounded = is_below | is_above
            inner = np.where(is_unbounded, tails / np.maximum(unbounded, _MIN_PROBABILITY), inner)
        y = self._to_targets(_to_scores(inner))
        transform = self.transform
        y = np.where(is_unbounded, y, transform.clip_to_bounds(y))
        if self.masses is None:
            return np.asarray(y)
        bounds = transform.lower_bound, transform.upper_bound
        return np.asarray(np.select([inner < 0, inner > 1], bounds, y))

    def quantiles(self, probabilities: Sequence[float], latent: bool = False) -> Array:
        if latent:
            return super().quantiles(probabilities, latent)
        if len(self._std) > _ROWS_PER_BLOCK:  # One for each thread bounds the memory.
            return np.stack(map_parallel(self.quantile, probabilities))
        return self._compute_quantiles(np.array(probabilities)[:, None])

    def quantile(self, probability: float, latent: bool = False) -> Array:
        if not latent:
            return self._compute_quantiles(np.array([probability]))
        f = self.inner.mean + special.ndtri(probability) * self._compute_latent_std()
        return np.asarray(f if self._is_additive else self._compute_response(f[None])[0])

    def _compute_latent_std(self) -> Array:
        return self.std(True) if self._is_additive else self.inner.std(True)

    def cdf(self, y: Array) -> Array:
        unbounded, masses, continuous = self._mixture
        probability = special.ndtr(self._standardize(y)[0])
        is_outside = y < self.transform.lower_bound, y >= self.transform.upper_bound
        tails = unbounded * probability, 1 - unbounded * (1 - probability)
        return np.asarray(np.select(is_outside, tails, masses[0] + continuous * probability))

    def log_density(self, y: Array) -> Array:
        """At a bound of the target, this is the log probability of lying exactly there."""
        (unbounded, masses, continuous), transform = self._mixture, self.transform
        scores, log_derivative = self._standardize(y)
        is_outside = (y < transform.lower_bound) | (y > transform.upper_bound)
        with np.errstate(divide="ignore"):
            log_masses, log_clipped = (
                np.log(masses),
                np.log(np.maximum(continuous - unbounded, 1e-9)),
            )
            log_weight = np.log(np.where(is_outside, unbounded, continuous))
        is_at_bound = y == transform.lower_bound, y == transform.upper_bound
        at_bounds = np.logaddexp(log_masses, log_clipped + special.log_ndtr([scores, -scores]))
        between = log_weight + log_derivative - 0.5 * (LOG_2PI + scores**2)
        return np.asarray(np.select(is_at_bound, at_bounds, between))

    def compute_covariance(self, f_covariance: Array, latent: bool) -> Array:
        covariance = self.inner.compute_covariance(f_covariance, True)
        return self._rescale_covariance(covariance, self.inner.std(True), latent)

    def transform_draws(
        self,
        deviations: Array,
        latent: bool,
        rng: np.random.Generator,
        white_noise: Array | None = None,
    ) -> Array:
        """Convert (count, rows) samples of f − f_mean to (rows, count) samples of the target."""
        samples = self.inner.transform_draws(deviations, latent, rng, white_noise).T
        if latent and self._is_additive:
            ratio = self.std(True) / np.maximum(self.inner.std(True), 1e-300)
            return np.asarray((self.inner.mean + ratio * (samples - self.inner.mean)).T)
        if latent:
            return self._compute_response(samples, _COARSE_RULE).T
        probabilities = special.ndtr((samples - self.inner.mean) / self._std)
        exact = replace(self, transform=replace(self.transform, is_inferred=False))
        return np.asarray(exact._compute_quantiles(probabilities).T)
