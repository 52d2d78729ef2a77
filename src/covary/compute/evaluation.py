"""Evaluation of a bound plan on pairs, by the compiled driver or by array operations."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from covary.compute import Array, get_namespace, linalg
from covary.compute.formulas import MAPS, METRICS, PROFILES
from covary.compute.pairs import Backward, Cross, Pairs
from covary.compute.plan.kernel_plan import BoundPlan

# Maps gradients in the features and the pair stage's coefficients to that in the parameters.
type FeatureBackward = Callable[[Array, Array | None], Array]


def evaluate_plan(bound: BoundPlan, pairs: Pairs) -> tuple[Array, Backward]:
    """Return the values on `pairs`, and the backward step to the parameters."""
    if pairs.is_on_device or (isinstance(pairs, Cross) and bound.plan.prefers_blas):
        features, features_backward = map_points(bound, pairs)
        values, pairs_backward = _evaluate_by_arrays(bound, pairs, features)
    else:
        features, features_backward = _map_on_host(bound, pairs, pairs.dtype)
        values, pairs_backward = pairs.evaluate_factors(bound.get_factors(pairs.dtype), features)
    return values, lambda G: features_backward(*pairs_backward(G))


def map_points(bound: BoundPlan, pairs: Pairs) -> tuple[Array, FeatureBackward]:
    """Return the plan's float64 features as (features, points), and the backward step."""
    if pairs.is_on_device:
        return _map_by_arrays(bound, pairs)
    features, backward = _map_on_host(bound, pairs, np.float64)
    return features.T, lambda grad_features, grad_pairs: backward(grad_features.T, grad_pairs)


def _finish_backward(
    bound: BoundPlan, pairs: Pairs, grad_points: Array, grad_maps: Array, grad_pairs: Array | None
) -> Array:
    if pairs.input_gradient is not None:
        pairs.input_gradient += grad_points
    if grad_pairs is None:
        grad_pairs = np.zeros(len(bound.coefficients) - len(grad_maps))
    return bound.backpropagate_coefficients(np.concatenate([grad_maps, grad_pairs]))


def _map_on_host(bound: BoundPlan, pairs: Pairs, dtype: type) -> tuple[Array, FeatureBackward]:
    """Return the features, with shape (points, features), and the backward step."""

    def backward(grad_features: Array, grad_pairs: Array | None) -> Array:
        grad_maps, grad_X = bound.backpropagate_features(pairs.X, pairs.origin, grad_features)
        return _finish_backward(bound, pairs, grad_X.T, grad_maps, grad_pairs)

    return bound.compute_features(pairs.X, pairs.origin, dtype), backward


def _add_to_slots(slots: Array, indices: Array, values: Array) -> None:
    distinct, inverse = np.unique(indices, return_inverse=True)
    if len(distinct) == len(indices):
        slots[indices] += values
    else:
        slots[distinct] += linalg.sum_by_index(values, inverse, len(distinct))


def _map_by_arrays(bound: BoundPlan, pairs: Pairs) -> tuple[Array, FeatureBackward]:
    plan, points = bound.plan, pairs.points
    slots = get_namespace(points).zeros((plan.slot_count, points.shape[1]))
    slots[: len(points)], tape = points, []
    for stage in (slice(*ends) for ends in pairwise(plan.stage_ends) if ends[0] < ends[1]):
        maps, sources, targets, is_centred = plan.operations[stage].T.copy()
        origin, *constants = plan.constants[stage].T[:, :, None]
        if is_centred.any():
            origin = (pairs.origin[sources * is_centred] * is_centred)[:, None]
        coefficients = get_namespace(slots).asarray(bound.coefficients[stage, None])
        values, map_backward = MAPS[maps[0]](slots[sources], coefficients, origin, *constants)
        _add_to_slots(slots, targets, values)
        tape.append((stage, sources, targets, map_backward))

    def backward(grad_features: Array, grad_pairs: Array | None) -> Array:
        grad_slots, grad_maps = (
            np.zeros_like(slots),
            get_namespace(slots).zeros(len(plan.operations)),
        )
        _add_to_slots(grad_slots, plan.outputs, grad_features)
        for stage, sources, targets, map_backward in reversed(tape):
            grad_sources, grad_coefficients = map_backward(grad_slots[targets])
            if grad_sources is not None:
                _add_to_slots(grad_slots, sources, grad_sources)
            if grad_coefficients is not None:
                grad_maps[stage] = grad_coefficients.sum(axis=1)
        return _finish_backward(bound, pairs, grad_slots[: len(points)], grad_maps, grad_pairs)

    return slots[plan.outputs], backward


def _evaluate_by_arrays(
    bound: BoundPlan, pairs: Pairs, features: Array
) -> tuple[Array, Callable[[Array], tuple[Array, Array]]]:
    xp, table = get_namespace(features), bound.plan.factors.tolist()
    coefficients = xp.asarray(bound.coefficients[len(bound.plan.operations) :]).astype(pairs.dtype)
    factor_count, tape, terms = len(table), list[Any](), dict[int, list[int]]()
    weights = coefficients[2 * factor_count :]
    for i, (metric, profile, start, stop, first, _) in enumerate(table):
        sums, metric_backward = pairs.sum_metric(
            METRICS[metric], features[start:stop], weights[start:stop]
        )
        tape.append((*PROFILES[profile](sums, coefficients[factor_count + i]), metric_backward))
        terms.setdefault(first, []).append(i)
    scaled = [coefficients[i] * value for i, (value, _, _) in enumerate(tape)]

    def backward(G: Array) -> tuple[Array, Array]:
        grad_features, grad = np.zeros_like(features), xp.zeros(len(coefficients))
        for i, (value, profile_backward, metric_backward) in enumerate(tape):
            _, _, start, stop, first, _ = table[i]
            grad_factor = math.prod((scaled[j] for j in terms[first] if j != i), start=G)
            grad[i] = linalg.sum_products(grad_factor, value)
            grad_sums, grad_shape = profile_backward(coefficients[i] * grad_factor)
            if grad_shape is not None:
                grad[factor_count + i] = grad_shape.sum()
            if grad_sums is not None and start < stop:
                grad_factor_features, grad_weights = metric_backward(grad_sums)
                grad_features[start:stop] += grad_factor_features
                grad[2 * factor_count + start : 2 * factor_count + stop] += grad_weights
        return grad_features, grad

    products = [
        math.prod((scaled[i] for i in rest), start=scaled[first]) for first, *rest in terms.values()
    ]
    return sum(products[1:], products[0]) if len(scaled) > 1 else products[0], backward
