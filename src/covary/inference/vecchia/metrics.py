"""The coordinate spaces in which a kernel measures distance, for the neighbour search."""

import math
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from covary.compute import Array, formulas
from covary.compute.neighbours import Features, Metric, PlanFeatures, subsample_rows
from covary.compute.plan.builder import PlanBuilder
from covary.compute.plan.kernel_plan import BoundPlan
from covary.compute.threads import map_parallel
from covary.core.parameters import Scales
from covary.kernels import RBF, Categorical, Coregion, Kernel, Laplace, Product, Stationary, Sum
from covary.kernels.base import flatten_parameters
from covary.kernels.warped import InputMap

_MAX_ROUGH_NEIGHBOURS = 45
_OUTPUT_SEPARATION = 10.0  # The distance between outputs, in standard deviations of the inputs.
_ORIGIN_ROWS = 100
_EMBEDDING_FREQUENCIES = 7919.0, 104729.0, 1299709.0


class _Space(NamedTuple):
    """The slots of one term's coordinates, and whether it has a Laplace factor."""

    slots: Array
    is_rough: bool


def _add_space(kernel: Kernel, builder: PlanBuilder, inputs: Array, sample: Array) -> list[_Space]:
    """Concatenate the coordinates of a kernel's stationary terms into at most one space."""
    terms, parts = kernel.get_terms(), []
    is_rough = any(isinstance(term, Laplace) for term in terms)
    for term in terms:
        parameters = term.declare_parameters(builder)
        if not isinstance(term, Stationary):
            continue
        # The origin only limits rounding for numeric columns, but sets a category's embedding.
        step = 1 if isinstance(term, Categorical) else 1 + len(sample) // _ORIGIN_ROWS
        origin = np.median(sample[::step, term.selection], axis=0)
        offsets = builder.add_map(formulas.map_affine, inputs[term.selection], constants=[origin])
        if not isinstance(term, Categorical):
            parts.append(term.add_coordinates(builder, offsets, parameters))
            continue
        # Categories are embedded on a torus, approximately equidistant. In a distance that is not
        # squared, a mismatch adds 1 / lengthscale².
        radius = parameters["lengthscale"].raise_to(*((-2, 3**-0.5) if is_rough else (-1, 1.0)))
        parts += [
            builder.add_map(formulas.map_label_embedding, offsets, radius, [frequency])
            for frequency in _EMBEDDING_FREQUENCIES
        ]
    return [_Space(np.concatenate(parts), is_rough)] if parts else []


def _add_spaces(kernel: Kernel, builder: PlanBuilder, inputs: Array, sample: Array) -> list[_Space]:
    if isinstance(kernel, Sum):
        return [
            space for part in kernel.parts for space in _add_spaces(part, builder, inputs, sample)
        ]
    if isinstance(kernel, InputMap):
        return _add_spaces(
            kernel.kernel,
            builder,
            kernel.add_inputs(builder, inputs),
            kernel.transform_inputs(sample),
        )
    if isinstance(kernel, Product) and any(
        isinstance(term, InputMap) for term in kernel.get_terms()
    ):
        factors = [
            spaces
            for part in kernel.parts
            if (spaces := _add_spaces(part, builder, inputs, sample))
        ]
        return [
            _Space(
                np.concatenate([space.slots for space in spaces]),
                all(space.is_rough for space in spaces),
            )
            for spaces in product(*factors)
            if spaces
        ]
    return _add_space(kernel, builder, inputs, sample)


def _build_spaces(kernel: Kernel, sample: Array) -> list[tuple[Features, bool]]:
    """Return each space's function from rows to coordinates, and whether it is rough."""
    parameters, origin = (
        np.asarray(flatten_parameters(kernel.get_terms())),
        np.zeros(sample.shape[1]),
    )
    builder = PlanBuilder(sample.shape[1], len(parameters))
    spaces = _add_spaces(kernel, builder, builder.inputs, sample)
    plan = builder.build_plan([])
    return [
        (PlanFeatures(BoundPlan(plan.select_outputs(slots), parameters), origin), is_rough)
        for slots, is_rough in spaces
    ]


def _append_output(features: Features, term: Coregion, separation: float, X: Array) -> Array:
    return np.hstack([features(X), separation * term.find_category_indices(X[:, term.selection])])


def build_metrics(kernel: Kernel, X: Array) -> list[Metric]:
    """Return a metric for each term of a sum; by default, standardised Euclidean distance."""
    sample = subsample_rows(X)
    if not (spaces := _build_spaces(kernel, sample)):
        scales = [
            getattr(term, "scale", None) for term in kernel.get_terms() if term.columns is None
        ]
        lengthscales = next(
            (scale for scale in scales if scale is not None), Scales.from_data(sample, 1.0).std
        )
        spaces = _build_spaces(RBF(lengthscales), sample)
    if outputs := [term for term in kernel.get_terms() if isinstance(term, Coregion)]:
        # This space gives each row some neighbours with the same output, even a rare one.
        separation = _OUTPUT_SEPARATION * spaces[0][0](sample).std(axis=0).max()
        spaces.append((partial(_append_output, spaces[0][0], outputs[0], separation), False))
    # A rough function's nearest neighbours screen off the rest, and a smooth one's do not.
    max_neighbours = math.inf if all(is_rough for _, is_rough in spaces) else _MAX_ROUGH_NEIGHBOURS
    return map_parallel(
        lambda space: Metric(space[0], sample, max_neighbours if space[1] else math.inf), spaces
    )
