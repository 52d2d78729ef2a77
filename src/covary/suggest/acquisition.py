"""What a run is worth. Scores are logarithms, higher is better, and results are to be lowered."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy import special

from covary.compute import Array
from covary.compute.threads import split_rows
from covary.inference.exact import ExactPosterior

# From (outcomes, runs) means and variances to (runs,) scores, with their slopes in the two.
type Formula = Callable[[Array, Array], tuple[Array, Array, Array]]
type Term = tuple[Sequence[ExactPosterior], Formula]

_LEAST_VARIANCE, _MOST_BOXES, _BOX_VALUES = 1e-14, 2000, 500_000


class Score:
    """A sum of formulas, each in the moments of its own posteriors."""

    def __init__(self, *terms: Term) -> None:
        self.terms = terms

    def __call__(self, X: Array) -> Array:
        total = np.zeros(len(X))
        for posteriors, formula in self.terms:
            mean, variance = np.stack([own.predict_moments(X)[:2] for own in posteriors], axis=1)[
                ..., 0
            ]
            total += formula(mean, np.maximum(variance, _LEAST_VARIANCE))[0]
        return total

    def with_gradient(self, X: Array) -> tuple[Array, Array]:
        total, gradient = np.zeros(len(X)), np.zeros_like(X)
        for posteriors, formula in self.terms:
            means, variances, backwards = zip(
                *(own.predict_with_backward(X) for own in posteriors), strict=True
            )
            value, *slopes = formula(np.array(means), np.maximum(variances, _LEAST_VARIANCE))
            total += value
            for backward, by_mean, by_variance in zip(backwards, *slopes, strict=True):
                gradient += backward(by_mean, by_variance)
        return total, gradient


def _log_shortfall(level: Array | float, mean: Array, variance: Array) -> Array:
    """Return log E[max(level − f, 0)] and its slopes, with no underflow (Ament et al. 2023)."""
    std = np.sqrt(variance)
    z = np.maximum((level - mean) / std, -1e5)
    # The expectation is std · φ(z) · (1 + z Φ(z) / φ(z)); above z = 20 it is just std · z.
    low, beyond = np.minimum(z, 20.0), np.maximum(z / 20, 1)
    mills = math.sqrt(math.pi / 2) * special.erfcx(-low / math.sqrt(2))
    bracket = 1 + low * mills
    value = np.log(std * bracket * beyond) - (low**2 + math.log(2 * math.pi)) / 2
    return np.array([value, -mills / (bracket * std * beyond), 0.5 / (bracket * variance)])


def _log_combined(first: Array, *others: tuple[float, Array]) -> Array:
    """For logarithms with their slopes: the first, plus multiples of smaller ones."""
    total, slopes = np.ones_like(first[0]), first[1:]
    for factor, other in others:
        ratio = factor * np.exp(np.minimum(other[0] - first[0], 0))
        total, slopes = total + ratio, slopes + ratio * other[1:]
    total = np.maximum(total, 1e-12)
    return np.concatenate([[first[0] + np.log(total)], slopes / total])


def _log_gain(level: Array, mean: Array, variance: Array, target: float | None) -> Array:
    """As `_log_shortfall`, of the loss: f, or its distance from a `target`."""
    if target is None:
        return _log_shortfall(level, mean, variance)
    level, distance = np.maximum(level, 1e-9), np.abs(mean - target)
    above, at, below = (
        _log_shortfall(own, distance, variance) for own in (level, 0 * level, -level)
    )
    found = _log_combined(above, (-2, at), (1, below))
    found[1] *= np.sign(mean - target)
    return found


def undominated_boxes(front: Array, reference: Array) -> tuple[Array, Array]:
    """Return the corners of boxes that fill what lies below `reference`, and that no row beats."""
    low, high = np.full((1, len(reference)), -np.inf), reference[None].astype(float)
    for point in front:
        hit = (high > point).all(axis=1)
        lows, highs, rest = [low[~hit]], [high[~hit]], low[hit]
        for goal in range(len(point)):
            piece = rest[:, goal] < point[goal]
            lows.append(rest[piece])
            highs.append(np.where(np.arange(len(point)) == goal, point, high[hit][piece]))
            rest[:, goal] = np.maximum(rest[:, goal], point[goal])
        low, high = np.vstack(lows), np.vstack(highs)
        if len(low) > _MOST_BOXES:
            break
    return low, high


def log_improvement(front: Array, reference: Array, targets: Sequence[float | None]) -> Formula:
    """The log expected gain in the hypervolume that the losses `front` dominate.

    It is exact: a sum over boxes of a product over goals. For one goal it is expected improvement.
    """
    low, high = undominated_boxes(front, reference)
    edges = [np.unique(own, return_inverse=True) for own in np.vstack([low, high]).T]

    def block(mean: Array, variance: Array) -> Array:
        sides = []
        for i, (levels, places) in enumerate(edges):
            gains = _log_gain(levels[:, None], mean[i], variance[i], targets[i])
            gains[0, 0] = -np.inf  # The lowest level is.
            sides.append(
                _log_combined(gains[:, places[len(low) :]], (-1, gains[:, places[: len(low)]]))
            )
        logs = sum(side[0] for side in sides)
        weights = np.exp(logs - (top := np.max(logs, axis=0)))
        total = weights.sum(axis=0)
        slopes = [(side[1:] * weights).sum(axis=1) / total for side in sides]
        return np.vstack([top + np.log(total), *np.swapaxes(slopes, 0, 1)])

    def formula(mean: Array, variance: Array) -> tuple[Array, Array, Array]:
        if len(low) == len(edges) == 1:
            found = _log_gain(high[0], mean[0], variance[0], targets[0])
        else:
            parts = split_rows(mean.shape[1], 1 + _BOX_VALUES // low.size)
            found = np.hstack([block(mean[:, own], variance[:, own]) for own in parts])
        return found[0], found[1 : 1 + len(edges)], found[1 + len(edges) :]

    return formula


def discounted(formula: Formula, noise: float) -> Formula:
    """Lower a score where the noise would drown what a run could tell (Huang et al. 2006)."""

    def lowered(mean: Array, variance: Array) -> tuple[Array, Array, Array]:
        value, by_mean, by_variance = formula(mean, variance)
        total = variance + noise
        share = np.sqrt(noise / total)
        kept = variance / (total * (1 + share))  # 1 − share, without the cancellation.
        return value + np.log(kept[0]), by_mean, by_variance + share / (2 * total * kept)

    return lowered


def of_results(formula: Formula, noise: float) -> Formula:
    """Apply a formula to a run's result, and not to the function under its noise."""
    return lambda mean, variance: formula(mean, variance + noise)


def log_variance(mean: Array, variance: Array) -> tuple[Array, Array, Array]:
    return np.log(variance[0]), 0 * mean, 1 / variance


def log_probability(limit: float, sign: int) -> Formula:
    """That sign · f is no more than sign · limit."""

    def formula(mean: Array, variance: Array) -> tuple[Array, Array, Array]:
        std = np.sqrt(variance)
        z = sign * (limit - mean) / std
        slope = math.sqrt(2 / math.pi) / special.erfcx(-np.minimum(z, 25) / math.sqrt(2))
        return special.log_ndtr(z[0]), -sign * slope / std, -slope * z / (2 * variance)

    return formula


def steep_above(limit: float, variance_added: float) -> Formula:
    """A penalty where f is below `limit` with a probability under 0.75.

    Weighting by that would not do: the improvement elsewhere can be smaller by any factor.
    """

    def formula(mean: Array, variance: Array) -> tuple[Array, Array, Array]:
        std = np.sqrt(variance + variance_added)
        z = (limit - mean) / std
        short = np.minimum(z - 0.7, 0.0)
        slope = -2e4 * short / std
        return -1e4 * short[0] ** 2, -slope, -0.5 * slope * z / std

    return formula


def ascend(score: Score, X: Array, units: Array, steps: int = 15) -> Array:
    """Maximise from each row at once, within the unit cube, by Barzilai-Borwein steps.

    `units` are each feature's lengthscale, or 0 for one that cannot move.
    """
    (value, gradient), divisors = score.with_gradient(X), np.where(units > 0, units, 1)
    rate = 0.05 / (np.linalg.norm(gradient * units, axis=1) + 1e-9)
    for _ in range(steps):
        trial = np.clip(X + rate[:, None] * gradient * units**2, 0, 1)
        move = trial - X
        if (value + 3 * np.einsum("ij,ij->i", move, gradient)).max() < value.max() + 0.02:
            break
        new_value, new_gradient = score.with_gradient(trial)
        bend, better = np.einsum("ij,ij->i", move, gradient - new_gradient), new_value > value
        length = np.square(move / divisors).sum(axis=1)
        secant = np.where(bend > 0, length / np.maximum(bend, 1e-300), np.inf)
        rate = np.minimum(secant, np.where(better, 8, 0.4) * rate)
        X, gradient = np.where(better[:, None], [trial, new_gradient], [X, gradient])
        value = np.where(better, new_value, value)
    return X
