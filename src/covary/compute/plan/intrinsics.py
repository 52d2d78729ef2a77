"""The driver's inner loops. Each branches once on a formula's index, and then runs that formula."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from covary.compute.emitter import Emitter, define_loop
from covary.compute.formulas import MAPS, METRICS, PROFILES, Formula

_HASH_MULTIPLIER = 0x9E3779B97F4A7C15


def _emit_switch(
    emitter: Emitter, index: Any, table: Sequence[Formula], emit_case: Callable[[Formula], None]
) -> None:
    builder = emitter.builder
    end = builder.append_basic_block()
    switch = builder.switch(index, end)
    for case, formula in enumerate(table):
        switch.add_case(index.type(case), block := builder.append_basic_block())
        builder.position_at_end(block)
        emit_case(formula)
        builder.branch(end)
    builder.position_at_end(end)


@define_loop
def sum_metric(emitter: Emitter, factor: Any, arrays: Any, chunk: Any, out: Any) -> None:
    """Fill `out` with a factor's metric: a tile for each row of each of the chunk's tiles.

    `arrays` is (rows, tiles, weights), and `chunk` is (group, first row, end row, first tile, end
    tile). Rows are processed in pairs to share loads, so `out` needs one padding tile.
    """
    builder, (metric, start, stop), (rows, tiles, weights) = emitter.builder, factor, arrays
    group, first_row, end_row, first_tile, end_tile = chunk
    row_count, last_row = builder.sub(end_row, first_row), emitter.add_constant(end_row, -1)

    def emit_case(formula: Formula) -> None:
        with (
            emitter.emit_loop(first_tile, end_tile) as tile,
            emitter.emit_loop(first_row, end_row, 2) as row,
        ):
            pair = (row, emitter.select_minimum(emitter.add_constant(row, 1), last_row))
            totals = [emitter.allocate_tile(rows) for _ in pair]
            with emitter.emit_loop(start, stop) as feature:
                columns, weight = (
                    tiles.get_address(group, tile, feature).load_vector(),
                    weights.get_address(feature).broadcast_scalar(),
                )
                for index, total in zip(pair, totals, strict=True):
                    total.accumulate_vector(
                        formula(
                            rows.get_address(group, index, feature).broadcast_scalar(),
                            columns,
                            weight,
                        )[0]
                    )
            item = builder.add(
                builder.mul(builder.sub(tile, first_tile), row_count), builder.sub(row, first_row)
            )
            for offset, total in enumerate(totals):
                out.get_address(emitter.add_constant(item, offset)).store_vector(
                    total.load_vector()
                )

    _emit_switch(emitter, metric, METRICS, emit_case)


@define_loop
def backpropagate_metric(
    emitter: Emitter, factor: Any, arrays: Any, chunk: Any, grad_metric: Any, gradients: Any
) -> None:
    """Add the gradients of `sum_metric` to `gradients`, in which each weight has a tile."""
    builder, (metric, start, stop), (rows, tiles, weights) = emitter.builder, factor, arrays
    group, first_row, end_row, first_tile, end_tile = chunk
    row_count, (grad_rows, grad_tiles, grad_weights) = builder.sub(end_row, first_row), gradients

    def emit_case(formula: Formula) -> None:
        with (
            emitter.emit_loop(first_tile, end_tile) as tile,
            emitter.emit_loop(start, stop) as feature,
        ):
            columns, weight = (
                tiles.get_address(group, tile, feature).load_vector(),
                weights.get_address(feature).broadcast_scalar(),
            )
            total, shift = (
                emitter.allocate_tile(rows),
                builder.sub(builder.mul(builder.sub(tile, first_tile), row_count), first_row),
            )
            with emitter.emit_loop(first_row, end_row) as row:
                backward = formula(
                    rows.get_address(group, row, feature).broadcast_scalar(), columns, weight
                )[1]
                grad_row, grad_columns, grad_weight = backward(
                    grad_metric.get_address(builder.add(shift, row)).load_vector()
                )
                if grad_weight is None:
                    grad_rows.get_address(group, row, feature).accumulate_sum(grad_row)
                total.accumulate_vector(grad_columns if grad_weight is None else grad_weight)
            target = (
                grad_tiles.get_address(group, tile, feature)
                if grad_weight is None
                else grad_weights.get_address(feature)
            )
            target.accumulate_vector(total.load_vector())

    _emit_switch(emitter, metric, METRICS, emit_case)


@define_loop
def apply_profile(
    emitter: Emitter, profile: Any, scalars: Any, size: Any, buffers: Any, buffer_rows: Any
) -> None:
    """Set out = addend + product · amplitude · profile(metric), over `size` values.

    `scalars` is (amplitude, shape). `buffer_rows` indexes `buffers`: (metric, product, addend,
    out).
    """
    amplitude, shape = (emitter.broadcast_register(scalar) for scalar in scalars)

    def emit_case(formula: Formula) -> None:
        with emitter.emit_register_loop(buffers, buffer_rows, size) as (
            metric,
            product,
            addend,
            out,
        ):
            out.store_vector(
                addend.load_vector()
                + product.load_vector() * amplitude * formula(metric.load_vector(), shape)[0]
            )

    _emit_switch(emitter, profile, PROFILES, emit_case)


@define_loop
def differentiate_profile(
    emitter: Emitter, profile: Any, shape: Any, size: Any, buffers: Any, buffer_rows: Any
) -> None:
    """`buffer_rows` indexes `buffers`: (metric, value, and its two derivatives)."""
    shape = emitter.broadcast_register(shape)

    def emit_case(formula: Formula) -> None:
        with emitter.emit_register_loop(buffers, buffer_rows, size) as (metric, *results):
            value, backward = formula(metric.load_vector(), shape)
            for result, part in zip(
                results, (value, *backward(shape.fill_constant(1.0))), strict=True
            ):
                result.store_vector(shape.fill_constant(0.0) if part is None else part)

    _emit_switch(emitter, profile, PROFILES, emit_case)


@define_loop
def apply_map(
    emitter: Emitter, map_index: Any, scalars: Any, size: Any, slots: Any, slot_rows: Any
) -> None:
    """Add a map of one row of `slots` to another. `slot_rows` is (source, target)."""
    arguments = [emitter.broadcast_register(scalar) for scalar in scalars]

    def emit_case(formula: Formula) -> None:
        with emitter.emit_register_loop(slots, slot_rows, size) as (source, target):
            target.accumulate_vector(formula(source.load_vector(), *arguments)[0])

    _emit_switch(emitter, map_index, MAPS, emit_case)


@define_loop
def backpropagate_map(
    emitter: Emitter,
    map_index: Any,
    scalars: Any,
    size: Any,
    slots: Any,
    slot_rows: Any,
    grad_coefficients: Any,
    index: Any,
) -> None:
    """`slot_rows` indexes `slots`: (source, gradient in the source, gradient in the target)."""
    arguments = [emitter.broadcast_register(scalar) for scalar in scalars]
    total = emitter.allocate_vector(arguments[0].value.type)

    def emit_case(formula: Formula) -> None:
        with emitter.emit_register_loop(slots, slot_rows, size) as (
            source,
            grad_source,
            grad_target,
        ):
            gradients = formula(source.load_vector(), *arguments)[1](grad_target.load_vector())
            for target, gradient in zip((grad_source, total), gradients, strict=True):
                if gradient is not None:
                    target.accumulate_vector(gradient)

    _emit_switch(emitter, map_index, MAPS, emit_case)
    grad_coefficients.get_address(index).accumulate_sum(total.load_vector())


@define_loop
def hash_labels(emitter: Emitter, labels: Any, stride: Any, count: Any) -> None:
    """Replace each float64 label that float32 cannot hold with a 29-bit hash that it can."""
    builder, bits_type, float32_type = emitter.builder, ir.IntType(64), ir.FloatType()
    with emitter.emit_loop(count.type(0), count) as index:
        pointer = labels.get_address().add_offset(builder.mul(index, stride)).pointer
        label = builder.load(pointer)
        bits = builder.bitcast(label, bits_type)
        bits = builder.mul(
            builder.xor(bits, builder.lshr(bits, bits_type(32))), bits_type(_HASH_MULTIPLIER)
        )
        bits = builder.or_(builder.lshr(bits, bits_type(35)), bits_type(1 << 29))  # A normal float.
        hashed = builder.fpext(
            builder.bitcast(builder.trunc(bits, ir.IntType(32)), float32_type), label.type
        )
        is_exact = builder.fcmp_ordered(
            "==", builder.fpext(builder.fptrunc(label, float32_type), label.type), label
        )
        builder.store(builder.select(is_exact, label, hashed), pointer)


@define_loop
def transpose_columns(emitter: Emitter, columns: Any, tiles: Any) -> None:
    builder, (group_count, tile_count, feature_count, width) = emitter.builder, tiles.shape
    zero, last = width.type(0), emitter.add_constant(columns.shape[1], -1)
    with (
        emitter.emit_loop(zero, group_count) as group,
        emitter.emit_loop(zero, tile_count) as tile,
        emitter.emit_loop(zero, width) as lane,
    ):
        column = emitter.select_minimum(builder.add(builder.mul(tile, width), lane), last)
        with emitter.emit_loop(zero, feature_count) as feature:
            value = builder.load(columns.get_address(group, column, feature).pointer)
            builder.store(value, tiles.get_address(group, tile, feature, lane).pointer)
