"""A plan evaluated at one row, with every buffer and argument prepared once for many calls."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from covary.compute import Array
from covary.compute.blocks import BUFFER_COUNT, MAX_REGISTER_BYTES, TILES_PER_CHUNK
from covary.compute.memory import allocate_aligned
from covary.compute.plan.factors import Block, Factors
from covary.compute.plan.kernel_plan import NO_GRADIENTS, BoundPlan
lazy from covary.compute.plan import driver

type Step = Callable[[], Any]  # It reads and writes buffers that were fixed when it was prepared.


def prepare_features(bound: BoundPlan, X: Array, origin: Array, out: Array) -> list[Step]:
    """Return the steps that fill `out` with the features of the current contents of X."""
    plan, is_float32 = bound.plan, out.dtype == np.float32
    features = np.empty(out.shape) if is_float32 else out
    slots = allocate_aligned(
        (plan.slot_count, len(X) + -len(X) % (MAX_REGISTER_BYTES // 8)), np.float64
    )
    tables = plan.operations, plan.constants, np.asarray(bound.coefficients), plan.outputs
    is_hashed = plan.is_label if is_float32 else plan.empty_feature_mask
    step = partial(driver.run_maps, *tables, is_hashed, X, origin, features, NO_GRADIENTS, slots)
    return [step, partial(out.__setitem__, Ellipsis, features)] if is_float32 else [step]


def prepare_tiles(columns: Array, tiles: Array) -> Step:
    return partial(driver.fill_tiles, columns, tiles)


def prepare_values(factors: Factors, block: Block, out: Array) -> Step:
    """Return the step that fills (groups, rows, columns) `out` with the values on `block`."""
    buffers = allocate_aligned((BUFFER_COUNT, TILES_PER_CHUNK + 1, block.tiles.shape[3]), out.dtype)
    return partial(driver.run_pairs, *factors.list_forward_arguments(block, out), buffers)
