"""Class labels, as columns of 0 and 1: one column for two classes, or else one for each class."""

from functools import cache

import numpy as np
from scipy import special
lazy from scipy.stats import qmc

from covary.compute import Array, get_namespace
from covary.compute.threads import map_parallel, split_rows
from covary.core.dataset import Dataset
from covary.likelihoods.base import Likelihood, Pointwise, compute_normal_expectation


class ClassificationLikelihood(Likelihood):
    def compute_probabilities(self, mean: Array, variance: Array) -> Array:
        """Return (rows, classes) probabilities, averaged over the uncertainty in f."""
        raise NotImplementedError

    def rough_latent(self, y: Array) -> tuple[Array, Array]:
        frequency = (y.sum(axis=0) + 0.5) / (len(y) + 1)
        intercept = special.logit(frequency) if y.shape[1] == 1 else np.log(frequency)
        return intercept + 4 * (y - y.mean(axis=0)), np.full(len(y), 4.0)


class Bernoulli(ClassificationLikelihood):
    """Two classes; f is the log odds of the second."""

    def log_density(self, y: Array, f: Array) -> tuple[Array, Array, list[Array]]:
        xp, sign = get_namespace(f), 2 * y - 1
        margin = sign * f
        tail = xp.exp(-xp.abs(margin))
        value = xp.minimum(margin, 0.0) - xp.log1p(tail)
        return value, sign * xp.where(margin > 0, tail, 1.0) / (1 + tail), []

    def compute_probabilities(self, mean: Array, variance: Array) -> Array:
        # Integrate the less likely class, so that a small probability keeps its precision.
        smaller = compute_normal_expectation(
            lambda _, f: special.expit(f), -np.abs(mean[:, 0]), np.sqrt(variance[:, 0]), 1.0
        )[:, None]
        return np.where(
            mean > 0, np.hstack([smaller, 1 - smaller]), np.hstack([1 - smaller, smaller])
        )


@cache
def _build_normal_nodes(class_count: int, node_count: int) -> Array:
    """Return (node_count, class_count) antithetic normal Sobol points, with unit variance."""
    half = special.ndtri(qmc.Sobol(class_count, seed=0).random(node_count // 2))
    points: Array = np.vstack([half, -half]) / np.sqrt(np.mean(half**2, axis=0))
    return points


def _evaluate_softmax(mean: Array, std: Array, nodes: Array) -> tuple[Array, Array]:
    """Return the (rows, nodes, classes) probabilities, and the log of their normaliser."""
    xp = get_namespace(mean)
    f = mean[:, None] + std[:, None] * nodes
    max_f = f.max(axis=2, keepdims=True)
    odds = xp.exp(f - max_f)
    total = odds.sum(axis=2, keepdims=True)
    return odds / total, max_f + xp.log(total)


class Multiclass(ClassificationLikelihood):
    """A latent function for each class, combined by the softmax."""

    def pointwise(self, data: Dataset, mean: Array, variance: Array) -> Pointwise:
        nodes, std = (
            _build_normal_nodes(mean.shape[1], 64),
            get_namespace(mean).sqrt(variance + 1e-12),
        )
        softmax, normaliser = _evaluate_softmax(mean, std, nodes)
        value = (data.y * mean).sum(axis=1) - normaliser.mean(axis=(1, 2))
        return Pointwise(
            value, data.y - softmax.mean(axis=1), (softmax * nodes).mean(axis=1) / std, []
        )

    def compute_probabilities(self, mean: Array, variance: Array) -> Array:
        nodes, std = _build_normal_nodes(mean.shape[1], 512), np.sqrt(variance)
        blocks = split_rows(len(mean), 1 + 100_000 // nodes.size)
        return np.concatenate(
            map_parallel(
                lambda rows: _evaluate_softmax(mean[rows], std[rows], nodes)[0].mean(axis=1), blocks
            )
        )
