"""Writing a Numba intrinsic as Python that emits LLVM loops over arrays and `Traced` formulas."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from covary.compute.blocks import MAX_REGISTER_BYTES, TILE_BYTES
from covary.compute.tracing import Traced, emit_broadcast

define_intrinsic: Callable[[Any], Any] = intrinsic
llvm_utilities: Any = cgutils


class Address:
    """An LLVM pointer into a C-contiguous array, with the width of the vectors to access."""

    def __init__(self, builder: Any, pointer: Any, vector: Any) -> None:
        self.builder, self.pointer, self.vector = builder, pointer, vector

    def add_offset(self, element_count: Any) -> Address:
        return Address(self.builder, self.builder.gep(self.pointer, [element_count]), self.vector)

    def _get_vector_pointer(self) -> Any:
        return self.builder.bitcast(self.pointer, self.vector.as_pointer())

    def load_vector(self) -> Traced:
        return Traced(self.builder, self.builder.load(self._get_vector_pointer(), align=4))

    def broadcast_scalar(self) -> Traced:
        scalar = self.builder.load(self.pointer)
        return Traced(self.builder, emit_broadcast(self.builder, scalar, self.vector.count))

    def store_vector(self, value: Traced) -> None:
        self.builder.store(value.value, self._get_vector_pointer(), align=4)

    def accumulate_vector(self, increment: Traced) -> None:
        self.store_vector(self.load_vector() + increment)

    def accumulate_sum(self, increment: Traced) -> None:
        """Add the sum of the lanes to one element."""
        builder = self.builder
        builder.store(builder.fadd(builder.load(self.pointer), increment.sum_lanes()), self.pointer)


class ArrayView:
    """A C-contiguous array in compiled code, with some `leading` indices fixed."""

    def __init__(
        self, emitter: Emitter, array_type: Any, value: Any, leading: Sequence[Any] = ()
    ) -> None:
        context, self._emitter, self._type, self._leading = (
            emitter.context,
            emitter,
            array_type,
            leading,
        )
        self.structure = context.make_array(array_type)(context, emitter.builder, value)
        self.shape = llvm_utilities.unpack_tuple(emitter.builder, self.structure.shape)
        self.element = context.get_data_type(array_type.dtype)
        self.item_bytes = context.get_abi_sizeof(self.element)

    def get_address(self, *index: Any, vector_bytes: int = TILE_BYTES) -> Address:
        """`index` is not negative. Any further indices are zero."""
        builder, full_index = self._emitter.builder, [*self._leading, *index]
        full_index += [llvm_utilities.intp_t(0)] * (self._type.ndim - len(full_index))
        offset = full_index[0]
        for length, entry in zip(self.shape[1:], full_index[1:], strict=True):
            offset = builder.add(builder.mul(offset, length), entry)
        vector = ir.VectorType(self.element, vector_bytes // self.item_bytes)
        return Address(builder, self.structure.data, vector).add_offset(offset)


class Emitter:
    """Emits instructions into the function that Numba is compiling."""

    def __init__(self, context: Any, builder: Any) -> None:
        self.context, self.builder = context, builder
        features = context.codegen().magic_tuple()[2]  # Numba's cache is keyed by these too.
        self.register_bytes = MAX_REGISTER_BYTES // (1 if "+avx512f" in features else 2)

    def unpack_argument(self, numba_type: Any, value: Any) -> Any:
        """Return an array, or (array, *index), as a view; a tuple as a list; a number as it is."""
        if isinstance(numba_type, types.Array):
            return ArrayView(self, numba_type, value)
        if isinstance(numba_type, types.Integer):
            return self.context.cast(self.builder, value, numba_type, types.intp)
        if not isinstance(numba_type, types.BaseTuple):
            return value
        entry_types: Any = numba_type
        entries = llvm_utilities.unpack_tuple(self.builder, value)
        if isinstance(entry_types[0], types.Array) and isinstance(entry_types[-1], types.Integer):
            leading = list(map(self.unpack_argument, entry_types[1:], entries[1:], strict=True))
            return ArrayView(self, entry_types[0], entries[0], leading)
        return list(map(self.unpack_argument, entry_types, entries, strict=True))

    def add_constant(self, integer: Any, constant: int) -> Any:
        return self.builder.add(integer, integer.type(constant))

    def select_minimum(self, a: Any, b: Any) -> Any:
        return self.builder.select(self.builder.icmp_signed("<", a, b), a, b)

    @contextmanager
    def emit_loop(self, start: Any, stop: Any, step: int = 1) -> Iterator[Any]:
        """Yield the index of a loop that LLVM does not transform, to reduce compile time."""
        builder = self.builder
        entry, (header, body, end) = builder.block, (builder.append_basic_block() for _ in range(3))
        builder.branch(header)
        builder.position_at_end(header)
        index = builder.phi(start.type)
        index.add_incoming(start, entry)
        builder.cbranch(builder.icmp_signed("<", index, stop), body, end)
        builder.position_at_end(body)
        yield index
        index.add_incoming(self.add_constant(index, step), builder.block)
        builder.branch(header).set_metadata("llvm.loop", _build_loop_metadata(builder.module))
        builder.position_at_end(end)

    @contextmanager
    def emit_register_loop(
        self, array: ArrayView, rows: Sequence[Any], size: Any
    ) -> Iterator[list[Address]]:
        """For each register of the first `size` values, yield an address in each of `rows`."""
        starts = [array.get_address(row, vector_bytes=self.register_bytes) for row in rows]
        with self.emit_loop(size.type(0), size, starts[0].vector.count) as index:
            yield [start.add_offset(index) for start in starts]

    def allocate_vector(self, vector: Any) -> Address:
        """Return a local variable of an LLVM `vector` type, which starts at zero."""
        pointer = llvm_utilities.alloca_once(self.builder, vector)
        self.builder.store(vector(None), pointer)
        return Address(self.builder, pointer, vector)

    def allocate_tile(self, template: ArrayView) -> Address:
        return self.allocate_vector(
            ir.VectorType(template.element, TILE_BYTES // template.item_bytes)
        )

    def broadcast_register(self, scalar: Any) -> Traced:
        width = self.register_bytes // self.context.get_abi_sizeof(scalar.type)
        return Traced(self.builder, emit_broadcast(self.builder, scalar, width))


def _build_loop_metadata(module: Any) -> Any:
    """A loop's identifier is a node whose first operand is itself."""
    hints = [
        module.add_metadata([name])
        for name in ("llvm.loop.unroll.disable", "llvm.loop.disable_nonforced")
    ]
    node = ir.values.MDValue(module, [], name=str(len(module.metadata)))
    node.operands = (node, *hints)
    return node


def define_loop(emit: Callable[..., None]) -> Any:
    """Make a function of an `Emitter` and unpacked arguments callable from compiled code."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        emitter = Emitter(context, builder)
        emit(emitter, *map(emitter.unpack_argument, signature.args, values, strict=True))

    @wraps(emit)
    def build_signature(typing_context: Any, *arguments: Any) -> Any:
        return types.none(*arguments), generate_code

    return define_intrinsic(build_signature)
