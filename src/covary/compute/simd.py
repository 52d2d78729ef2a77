"""SIMD vectors as values in compiled code. Numba does not vectorise short or branching loops.

A tile is as many floats as fill `TILE_BYTES`: four AVX2 registers, whose instructions overlap.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from covary.compute.blocks import TILE_BYTES
from covary.compute.emitter import Address, Emitter, define_intrinsic, define_loop, llvm_utilities
from covary.compute.tracing import Traced, emit_broadcast

WIDTH = 8  # The lane count of `load_vector`, `store_vector` and `fill_vector`, in float64.


class VectorType(types.Type):
    """Supports +, -, * and / with another of the same type."""

    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"covary_vector({dtype}, {width})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.width))  # type: ignore[no-untyped-call]


def _define_operator(operation: Any, instruction: str) -> None:
    declare: Any = type_callable(operation)
    declare(lambda _: lambda a, b: a if isinstance(a, VectorType) and a == b else None)
    implement = lower_builtin(operation, VectorType, VectorType)  # type: ignore[no-untyped-call]
    implement(lambda context, builder, signature, values: getattr(builder, instruction)(*values))


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), _instruction)
_FLOAT64_VECTOR = VectorType(types.float64, WIDTH)


def get_tile_type(dtype: Any) -> VectorType:
    return VectorType(dtype, 8 * TILE_BYTES // dtype.bitwidth)


def _get_address(context: Any, builder: Any, signature: Any, values: Any) -> Address:
    """The first two arguments are an array and a tuple of indices."""
    emitter = Emitter(context, builder)
    array, index = map(emitter.unpack_argument, signature.args[:2], values[:2], strict=True)
    return array.get_address(*index)  # type: ignore[no-any-return]


def _define_reader(emit: Callable[[Address], Traced]) -> Any:
    def read(typing_context: Any, array: Any, index: Any) -> Any:
        signature = get_tile_type(array.dtype)(array, index)
        return signature, lambda *arguments: emit(_get_address(*arguments)).value

    return define_intrinsic(read)


def _define_writer(emit: Callable[[Address, Traced], None]) -> Any:
    def write(typing_context: Any, array: Any, index: Any, tile: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
            emit(_get_address(context, builder, signature, values), Traced(builder, values[2]))

        return types.none(array, index, tile), generate_code

    return define_intrinsic(write)


# Each takes an array and a tuple of its leading indices. Those that write also take a tile.
load_tile = _define_reader(Address.load_vector)
broadcast_element = _define_reader(Address.broadcast_scalar)
store_tile = _define_writer(Address.store_vector)
accumulate_tile = _define_writer(Address.accumulate_vector)
accumulate_sum = _define_writer(Address.accumulate_sum)


@define_intrinsic
def get_element(typing_context: Any, array: Any, index: Any) -> Any:
    """Return `array[index]`, with none of the code that negative indices need."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = _get_address(context, builder, signature, values).pointer
        return context.unpack_value(builder, array.dtype, pointer)

    return array.dtype(array, index), generate_code


@define_loop
def clear_array(emitter: Emitter, array: Any) -> None:
    size = emitter.builder.mul(array.structure.nitems, array.structure.itemsize)
    llvm_utilities.memset(emitter.builder, array.structure.data, size, 0)


@define_loop
def copy_strided(
    emitter: Emitter,
    source: Any,
    source_stride: Any,
    target: Any,
    target_stride: Any,
    count: Any,
    add: Any,
) -> None:
    """Copy `count` elements, or `add` them. Each end is (array, *index); strides count elements."""
    builder = emitter.builder
    with emitter.emit_loop(count.type(0), count) as index:
        value = builder.load(
            source.get_address().add_offset(builder.mul(index, source_stride)).pointer
        )
        pointer = target.get_address().add_offset(builder.mul(index, target_stride)).pointer
        builder.store(
            builder.select(add, builder.fadd(builder.load(pointer), value), value), pointer
        )


@define_intrinsic
def fill_tile(typing_context: Any, array: Any, number: Any) -> Any:
    """Return a tile of copies of `number`, in the precision of `array`."""
    tile = get_tile_type(array.dtype)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        scalar = context.cast(builder, values[1], number, array.dtype)
        return emit_broadcast(builder, scalar, tile.width)

    return tile(array, number), generate_code


def _call_masked(operation: str, address: Address, stop: Any, tile: Any) -> Any:
    """Call LLVM's masked "load" or "store" on the lanes before `stop`."""
    builder, vector, index = address.builder, address.vector, ir.IntType(32)
    width, is_load = vector.count, operation == "load"
    is_full_tile = builder.icmp_signed(">", stop, stop.type(width))
    count = builder.trunc(builder.select(is_full_tile, stop.type(width), stop), index)
    lanes = ir.VectorType(index, width)([*range(width)])
    mask = builder.icmp_signed("<", lanes, emit_broadcast(builder, count, width))
    arguments = [builder.bitcast(address.pointer, vector.as_pointer()), index(1), mask]
    arguments.insert(3 if is_load else 0, tile)
    signature = ir.FunctionType(vector if is_load else ir.VoidType(), [a.type for a in arguments])
    name = f"llvm.masked.{operation}.v{width}f{8 * TILE_BYTES // width}.p0"
    return builder.call(
        llvm_utilities.get_or_insert_function(builder.module, signature, name), arguments
    )


@define_intrinsic
def store_prefix(typing_context: Any, array: Any, index: Any, tile: Any, stop: Any) -> Any:
    """Store the lanes before `stop`, which is positive."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address, count = _get_address(context, builder, signature, values), values[3]
        # Before AVX-512, a masked store is far slower than an unmasked one.
        with builder.if_else(builder.icmp_signed(">=", count, count.type(tile.width))) as branches:
            with branches[0]:
                address.store_vector(Traced(builder, values[2]))
            with branches[1]:
                _call_masked("store", address, count, values[2])

    return types.none(array, index, tile, types.intp), generate_code


@define_intrinsic
def load_prefix(typing_context: Any, array: Any, index: Any, stop: Any) -> Any:
    """Load the lanes before `stop`, which is positive. The others are zero."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _get_address(context, builder, signature, values)
        return _call_masked("load", address, values[2], address.vector(None))

    return get_tile_type(array.dtype)(array, index, types.intp), generate_code


@define_intrinsic
def mask_lanes(typing_context: Any, tile: Any, start: Any, stop: Any) -> Any:
    """Return `tile` with zeros outside the lanes from `start` to `stop`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = values[0].type
        lane = Traced(builder, vector([float(i) for i in range(tile.width)]))
        low, high = (
            lane.wrap_value(
                emit_broadcast(builder, builder.sitofp(end, vector.element), tile.width)
            )
            for end in values[1:]
        )
        return builder.select(((lane >= low) & (lane < high)).value, values[0], vector(None))

    return tile(tile, types.intp, types.intp), generate_code


@define_intrinsic
def find_lanes_below(typing_context: Any, tile: Any, limits: Any) -> Any:
    """Return an integer with a bit set for each lane of `tile` that is below that of `limits`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered("<", *values), ir.IntType(tile.width))
        return builder.zext(bits, ir.IntType(64))

    return types.int64(tile, limits), generate_code


def define_tile_function(formula: Callable[..., Any]) -> Any:
    """Return `formula` as a compiled function of a tuple of tiles."""

    def build_signature(typing_context: Any, tiles: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            arguments = llvm_utilities.unpack_tuple(builder, values[0])
            return formula(*(Traced(builder, value) for value in arguments)).value

        return tiles[0](tiles), generate_code

    return define_intrinsic(build_signature)


def _get_vector_address(context: Any, builder: Any, signature: Any, values: Any) -> Address:
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    index = context.cast(builder, values[1], signature.args[1], types.intp)
    start = Address(builder, data, context.get_value_type(_FLOAT64_VECTOR))
    return start.add_offset(builder.mul(index, index.type(WIDTH)))


@define_intrinsic
def load_vector(typing_context: Any, array: Any, index: Any) -> Any:
    """Return the vector at `index` of a C-contiguous float64 array, counting in vectors."""
    signature = _FLOAT64_VECTOR(array, index)
    return signature, lambda *arguments: _get_vector_address(*arguments).load_vector().value


@define_intrinsic
def store_vector(typing_context: Any, array: Any, index: Any, value: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        _get_vector_address(context, builder, signature, values).store_vector(
            Traced(builder, values[2])
        )

    return types.none(array, index, value), generate_code


@define_intrinsic
def fill_vector(typing_context: Any, number: Any) -> Any:
    """Return a vector of copies of `number`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit_broadcast(builder, values[0], WIDTH)

    return _FLOAT64_VECTOR(types.float64), generate_code
