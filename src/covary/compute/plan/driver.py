"""The compiled loops that evaluate and differentiate any plan. A new kernel compiles nothing.

The pair loop evaluates every factor on a chunk of rows and column tiles while the chunk is in
the L1 cache. Its arrays are C-contiguous, with a leading axis for independent groups:

    rows      (groups, rows, features)
    tiles     (groups, tiles, features, lanes), from `pack_tiles`
    factors   (factors, 6): metric, profile, range of features, range of the factors in its term
    scalars   (2, factors): amplitudes and shape parameters
    weights   (features,), which only the categorical metrics read

Only pairs with low ≤ column − row ≤ high are evaluated. That band selects a triangle or a diagonal.
"""

from covary.compute import Array
from covary.compute.blocks import BUFFER_COUNT, TILES_PER_CHUNK
from covary.compute.compiling import build_compiler
from covary.compute.plan.intrinsics import (
    apply_map,
    apply_profile,
    backpropagate_map,
    backpropagate_metric,
    differentiate_profile,
    hash_labels,
    sum_metric,
    transpose_columns,
)
from covary.compute.simd import (
    accumulate_tile,
    broadcast_element,
    clear_array,
    copy_strided,
    fill_tile,
    get_element,
    load_prefix,
    load_tile,
    mask_lanes,
    store_prefix,
    store_tile,
)

_compile = build_compiler("contract", allocates=False, is_simd=True)
# Row indices of `buffers`. To differentiate, each factor's value and two derivatives follow.
_METRIC, _ZEROS, _ONES, _PRODUCT, _TOTAL = range(BUFFER_COUNT)


@_compile
def fill_tiles(columns: Array, tiles: Array) -> None:
    """Transpose (groups, columns, features) into `tiles`. Padding repeats the last column."""
    transpose_columns(columns, tiles)


@_compile
def run_pairs(
    factors: Array,
    scalars: Array,
    arrays: tuple[Array, Array, Array],
    band: tuple[int, int, int],
    values: Array,
    gradients: tuple[Array, Array, Array],
    grad_scalars: Array,
    buffers: Array,
) -> None:
    """Fill (groups, rows, columns) `values`, or backpropagate a gradient that it holds.

    It backpropagates if `buffers` has rows for the factors. `arrays` is (rows, tiles, weights), and
    `band` is (low, high, the number of columns). Gradients are added to `gradients`, which follows
    `arrays`, and to `grad_scalars`. Those in the weights and the scalars have a last axis of lanes,
    which the caller sums.
    """
    (low, high, column_count), (group_count, row_count, _) = band, arrays[0].shape
    width, factor_count, differentiate = (
        buffers.shape[2],
        factors.shape[0],
        buffers.shape[0] > BUFFER_COUNT,
    )
    tile_count, zero, one = (
        (column_count + width - 1) // width,
        fill_tile(buffers, 0.0),
        fill_tile(buffers, 1.0),
    )
    tile_step = 1 if row_count > 1 else TILES_PER_CHUNK
    for item in range(TILES_PER_CHUNK):
        store_tile(buffers, (_ZEROS, item), zero)
        store_tile(buffers, (_ONES, item), one)
    group = block = first_tile = 0
    while group < group_count and row_count > 0:
        end_tile = min(first_tile + tile_step, tile_count)
        first_row = max(block, first_tile * width - high)
        end_row = min(min(block + TILES_PER_CHUNK, row_count), end_tile * width - low)
        chunk = group, first_row, end_row, first_tile, end_tile
        count = (end_row - first_row) * (end_tile - first_tile)
        if count > 0:
            total = _ZEROS
            for i in range(factor_count):
                factor = (
                    get_element(factors, (i, 0)),
                    get_element(factors, (i, 2)),
                    get_element(factors, (i, 3)),
                )
                sum_metric(factor, arrays, chunk, (buffers, _METRIC))
                profile, shape = get_element(factors, (i, 1)), get_element(scalars, (1, i))
                if differentiate:
                    row = BUFFER_COUNT + 3 * i
                    differentiate_profile(
                        profile, shape, count * width, buffers, (_METRIC, row, row + 1, row + 2)
                    )
                    continue
                product = _ONES if get_element(factors, (i, 4)) == i else _PRODUCT
                buffer_rows = _METRIC, product, _ZEROS, _PRODUCT
                if get_element(factors, (i, 5)) == i + 1:
                    buffer_rows, total = (_METRIC, product, total, _TOTAL), _TOTAL
                apply_profile(
                    profile,
                    (get_element(scalars, (0, i)), shape),
                    count * width,
                    buffers,
                    buffer_rows,
                )
            for item in range(count):
                row = first_row + (item if tile_step == 1 else 0)
                column = width * (first_tile + (0 if tile_step == 1 else item))
                if differentiate:
                    grad = load_prefix(values, (group, row, column), column_count - column)
                    store_tile(
                        buffers,
                        (_TOTAL, item),
                        mask_lanes(grad, row + low - column, row + high + 1 - column),
                    )
                else:
                    store_prefix(
                        values,
                        (group, row, column),
                        load_tile(buffers, (_TOTAL, item)),
                        column_count - column,
                    )
            for i in range(factor_count if differentiate else 0):
                row, grad_amplitude, grad_shape = BUFFER_COUNT + 3 * i, zero, zero
                for item in range(count):
                    grad = load_tile(buffers, (_TOTAL, item))
                    for j in range(get_element(factors, (i, 4)), get_element(factors, (i, 5))):
                        if j != i:
                            grad = (
                                grad
                                * broadcast_element(scalars, (0, j))
                                * load_tile(buffers, (BUFFER_COUNT + 3 * j, item))
                            )
                    grad_amplitude = grad_amplitude + grad * load_tile(buffers, (row, item))
                    grad = grad * broadcast_element(scalars, (0, i))
                    grad_shape = grad_shape + grad * load_tile(buffers, (row + 2, item))
                    store_tile(buffers, (_METRIC, item), grad * load_tile(buffers, (row + 1, item)))
                accumulate_tile(grad_scalars, (0, i), grad_amplitude)
                accumulate_tile(grad_scalars, (1, i), grad_shape)
                factor = (
                    get_element(factors, (i, 0)),
                    get_element(factors, (i, 2)),
                    get_element(factors, (i, 3)),
                )
                backpropagate_metric(factor, arrays, chunk, (buffers, _METRIC), gradients)
        # One loop over the tiles, blocks of rows and groups compiles much sooner than three.
        first_tile = end_tile
        if first_tile >= tile_count:
            first_tile, block = 0, block + TILES_PER_CHUNK
        if block >= row_count:
            block, group = 0, group + 1


@_compile
def run_maps(
    operations: Array,
    constants: Array,
    coefficients: Array,
    outputs: Array,
    is_hashed: Array,
    X: Array,
    origin: Array,
    features: Array,
    gradients: tuple[Array, Array],
    slots: Array,
) -> None:
    """Fill (points, features) `features` from (points, columns) `X`, all in float64.

    Each of `operations` is (map, source slot, target slot, whether to subtract `origin`), and adds
    to its target. The first slots are the columns of X, and the features are the slots `outputs`.
    Features with `is_hashed` are only compared for equality, and are hashed to distinct float32s.

    If `gradients` is not empty, `features` holds the gradient in the features, and `gradients`
    receives those in the coefficients and in X. `slots` is scratch of (slots, points in a chunk),
    with a second set of rows for the slots' gradients.
    """
    (point_count, column_count), (grad_coefficients, grad_X) = X.shape, gradients
    operation_count, differentiate = operations.shape[0], grad_X.shape[0] > 0
    gradient_offset, start = slots.shape[0] // 2, 0
    while start < point_count:
        count = min(slots.shape[1], point_count - start)
        clear_array(slots)
        for column in range(column_count):
            copy_strided((X, start, column), column_count, (slots, column, 0), 1, count, False)
        for feature in range(outputs.shape[0] if differentiate else 0):
            target = slots, gradient_offset + get_element(outputs, (feature,)), 0
            copy_strided((features, start, feature), outputs.shape[0], target, 1, count, True)
        for step in range(operation_count * (2 if differentiate else 1)):
            i = min(step, 2 * operation_count - 1 - step)  # Forwards, and then backwards.
            map_index, source, target_slot = (
                get_element(operations, (i, 0)),
                get_element(operations, (i, 1)),
                get_element(operations, (i, 2)),
            )
            scalars = (
                get_element(coefficients, (i,)),
                get_element(origin, (source,))
                if get_element(operations, (i, 3))
                else get_element(constants, (i, 0)),
                get_element(constants, (i, 1)),
                get_element(constants, (i, 2)),
            )
            if step == i:
                apply_map(map_index, scalars, count, slots, (source, target_slot))
            else:
                backpropagate_map(
                    map_index,
                    scalars,
                    count,
                    slots,
                    (source, gradient_offset + source, gradient_offset + target_slot),
                    grad_coefficients,
                    i,
                )
        for column in range(column_count if differentiate else 0):
            copy_strided(
                (slots, gradient_offset + column, 0),
                1,
                (grad_X, start, column),
                column_count,
                count,
                False,
            )
        for feature in range(0 if differentiate else outputs.shape[0]):
            source = get_element(outputs, (feature,))
            copy_strided(
                (slots, source, 0), 1, (features, start, feature), outputs.shape[0], count, False
            )
            if get_element(is_hashed, (feature,)):
                hash_labels((features, start, feature), outputs.shape[0], count)
        start += count
