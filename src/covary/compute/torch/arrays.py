"""A tensor wrapper that NumPy's functions and operators accept, through its dispatch protocols.

A host operand is uploaded. Results stay on the device, even scalars. A function that is not listed
here raises TypeError, so no operation silently falls back to the host.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial, reduce
from typing import Any

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin

from covary.compute.dispatch import get_active_namespace, is_device_active

_TORCH_TYPES = {
    np.dtype(name): getattr(torch, name)
    for name in ("float64", "float32", "int64", "int32", "bool")
}
_NUMPY_TYPES = {torch_type: numpy_type for numpy_type, torch_type in _TORCH_TYPES.items()}
_MAX_CONSTANT_BYTES = 1 << 14


def _upload_array(array: Any, device: Any) -> torch.Tensor:
    return torch.from_numpy(np.array(array, order="C")).to(device)


@lru_cache(maxsize=256)
def _upload_constant(data: bytes, dtype: Any, shape: tuple[int, ...], device: Any) -> torch.Tensor:
    """Cache small uploads, because bounds, scales and quadrature nodes recur at every step."""
    return _upload_array(np.frombuffer(data, dtype).reshape(shape), device)


def _to_tensor(value: Any, device: Any) -> Any:
    """Convert the arrays in `value` to tensors on `device`. Cached ones must not be written to."""
    if isinstance(value, DeviceArray):
        if value.tensor.device != device:  # A model that was last used on another GPU.
            value.tensor = value.tensor.to(device)
        return value.tensor
    if isinstance(value, np.ndarray) and value.ndim:
        if 0 < value.nbytes <= _MAX_CONSTANT_BYTES:
            return _upload_constant(value.tobytes(), value.dtype, value.shape, device)
        if not value.size:
            return torch.empty(value.shape, dtype=_TORCH_TYPES[value.dtype], device=device)
        return _upload_array(value, device)
    if isinstance(value, np.ndarray | np.generic):
        return value.item()
    if isinstance(value, list | tuple):
        return type(value)(_to_tensor(entry, device) for entry in value)
    return value


def _convert_index(index: Any, device: Any) -> Any:
    """Convert `index` for `device`. A host mask becomes indices, so the result's shape is known."""
    if isinstance(index, tuple):
        return tuple(_convert_index(part, device) for part in index)
    if isinstance(index, list):
        index = np.array(index, dtype=int)
    if isinstance(index, np.ndarray) and index.dtype == bool:
        return _to_tensor(index.nonzero() if index.ndim > 1 else np.flatnonzero(index), device)
    return _to_tensor(index, device)


def _wrap_result(result: Any) -> Any:
    if isinstance(result, torch.Tensor):
        return DeviceArray(result)
    return tuple(map(_wrap_result, result)) if isinstance(result, tuple) else result


def _find_device(values: Any) -> Any:
    if isinstance(values, DeviceArray):
        return get_active_namespace().device if is_device_active() else values.tensor.device
    devices = map(_find_device, values) if isinstance(values, list | tuple) else ()
    return next((device for device in devices if device is not None), None)


def wrap_tensor_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function of tensors to take arrays, at least one of which is a `DeviceArray`."""
    return lambda *arguments, **options: _wrap_result(
        function(*_to_tensor(arguments, _find_device(arguments)), **options)
    )


def cast_to_common_dtype(*operands: Any) -> list[Any]:
    """Convert `operands` to tensors of one dtype. 0-d tensors promote like Python scalars."""
    tensors = [operand for operand in operands if isinstance(operand, torch.Tensor)]
    dtype = reduce(torch.promote_types, [t.dtype for t in tensors if t.ndim] or [tensors[0].dtype])
    if not dtype.is_floating_point and any(
        operand.is_floating_point()
        if isinstance(operand, torch.Tensor)
        else isinstance(operand, float)
        for operand in operands
    ):
        dtype = torch.float64
    return [
        operand.to(dtype)
        if isinstance(operand, torch.Tensor)
        else tensors[0].new_full((), operand, dtype=dtype)
        for operand in operands
    ]


def _concatenate_parts(parts: Any, axis: int = 0) -> Any:
    """A part may also be a number, or a list of them."""
    entries = [e for part in parts for e in (part if isinstance(part, list) else [part])]
    template = next(entry for entry in entries if isinstance(entry, torch.Tensor))
    return torch.cat(
        [
            (entry if entry.ndim else entry[None])
            if isinstance(entry, torch.Tensor)
            else template.new_full((1,), entry, dtype=torch.float64)
            for entry in entries
        ],
        axis,
    )


def _define_reduction(function: Any) -> Callable[..., Any]:
    def reduce_array(
        self: DeviceArray, axis: Any = None, keepdims: bool = False, dtype: Any = None
    ) -> Any:
        tensor = self.tensor if dtype is None else self.astype(dtype).tensor
        return _wrap_result(
            function(tensor, tuple(range(self.ndim)) if axis is None else axis, keepdims)
        )

    return reduce_array


_UFUNCS: dict[str, Callable[..., Any]] = {
    "betaln": lambda a, b: a.lgamma() + b.lgamma() - (a + b).lgamma(),
    "divmod": lambda a, b: (a // b, a % b),
    "equal": torch.eq,
    "gammaln": torch.lgamma,
    "invert": torch.bitwise_not,
    "power": torch.pow,
    "psi": torch.digamma,
    "vecdot": lambda a, b: (a * b).sum(-1),
    "vecmat": lambda a, b: (a[..., None] * b).sum(-2),
}
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.append: lambda *parts: _concatenate_parts(
        [part.ravel() if isinstance(part, torch.Tensor) else part for part in parts]
    ),
    np.broadcast_to: lambda a, shape: a.expand(shape),
    np.clip: lambda *operands: torch.clamp(*cast_to_common_dtype(*operands)),
    np.concatenate: _concatenate_parts,
    np.hstack: lambda parts: _concatenate_parts(parts, -1),
    np.ndim: lambda a: a.ndim,
    np.ravel: torch.ravel,
    np.repeat: lambda a, count, axis: a.repeat_interleave(count, axis),
    np.size: torch.numel,
    np.einsum: lambda formula, *operands: torch.einsum(formula, *cast_to_common_dtype(*operands)),
    np.ones_like: torch.ones_like,
    np.sort: lambda a, axis: a.sort(axis).values,
    np.stack: lambda parts, axis=0: torch.stack(parts, axis),
    np.trace: torch.trace,
    np.vdot: lambda a, b: torch.dot(*cast_to_common_dtype(a.ravel(), b.ravel())),
    np.where: lambda condition, a, b: torch.where(condition, *cast_to_common_dtype(a, b)),
    np.zeros_like: torch.zeros_like,
}


class DeviceArray(NDArrayOperatorsMixin):
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, out: Any = None) -> Any:
        function = _UFUNCS.get(ufunc.__name__) or getattr(torch, ufunc.__name__, None)
        if method != "__call__" or function is None:
            return NotImplemented
        result = _wrap_result(
            function(*cast_to_common_dtype(*_to_tensor(inputs, _find_device(self))))
        )
        if out is None or not out[0].ndim:  # Like a float, a 0-d array is immutable.
            return result
        out[0][...] = result
        return out[0]

    def __array_function__(self, function: Any, _: Any, arguments: Any, options: Any) -> Any:
        if function not in _FUNCTIONS:
            return NotImplemented
        return wrap_tensor_function(_FUNCTIONS[function])(*arguments, **options)

    def __array_namespace__(self) -> Namespace:
        return Namespace(self.tensor.device)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self.tensor.cpu().numpy(), dtype=dtype, order="C")

    def __float__(self) -> float:
        return float(self.tensor)

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __reduce__(self) -> Any:
        """Pickle as a host array, so that it loads on a machine without the device."""
        return (np.asarray, (np.asarray(self),)) if self.ndim else (float, (float(self),))

    def __getitem__(self, index: Any) -> Any:
        return _wrap_result(self.tensor[_convert_index(index, self.tensor.device)])

    def __setitem__(self, index: Any, value: Any) -> None:
        index, value = (
            _convert_index(index, self.tensor.device),
            _to_tensor(value, self.tensor.device),
        )
        self.tensor[index] = (
            value.to(self.tensor.dtype) if isinstance(value, torch.Tensor) else value
        )

    def __len__(self) -> int:
        return len(self.tensor)

    def __iter__(self) -> Iterator[Any]:
        return map(_wrap_result, self.tensor)

    shape = property(lambda self: tuple(self.tensor.shape))
    ndim = property(lambda self: self.tensor.ndim)
    size = property(lambda self: self.tensor.numel())
    dtype = property(lambda self: _NUMPY_TYPES[self.tensor.dtype])
    T = property(lambda self: self.transpose(*reversed(range(self.ndim))))
    sum, mean, max, min, all, any = map(
        _define_reduction, (torch.sum, torch.mean, torch.amax, torch.amin, torch.all, torch.any)
    )

    def astype(self, dtype: Any, copy: bool = True, order: str = "K") -> DeviceArray:
        layout = torch.contiguous_format if order == "C" else torch.preserve_format
        tensor = self.tensor.to(_TORCH_TYPES[np.dtype(dtype)], copy=copy, memory_format=layout)
        return self if tensor is self.tensor else DeviceArray(tensor)

    def copy(self) -> DeviceArray:
        return DeviceArray(self.tensor.clone(memory_format=torch.contiguous_format))

    def reshape(self, *shape: Any) -> DeviceArray:
        return DeviceArray(self.tensor.reshape(*shape))

    def transpose(self, *axes: int) -> DeviceArray:
        return DeviceArray(self.tensor.permute(*axes))

    def take(self, indices: Any, axis: int = 0) -> Any:
        return self[(slice(None),) * axis + (indices,)]

    def dot(self, other: Any) -> Any:
        return self @ other

    def trace(self) -> Any:
        return DeviceArray(self.tensor.trace())


class Namespace:
    """A proxy for NumPy whose array constructors allocate on `device`."""

    OutOfMemoryError = torch.OutOfMemoryError

    def __init__(self, device: torch.device) -> None:
        self.device, self.name = device, "torch-cpu" if device.type == "cpu" else str(device)
        self.zeros = self.empty = partial(self.full, value=0.0)

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    def get_free_bytes(self) -> int:
        """Return the GPU's free bytes, including those that PyTorch has reserved but not used."""
        unused_bytes = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(
            self.device
        )
        return int(torch.cuda.mem_get_info(self.device)[0] + unused_bytes)

    def full(self, shape: Any, value: Any, dtype: Any = "float64") -> DeviceArray:
        size = np.atleast_1d(shape).tolist()
        empty = torch.empty(size, dtype=_TORCH_TYPES[np.dtype(dtype)], device=self.device)
        return DeviceArray(empty.fill_(_to_tensor(value, self.device)))

    def asarray(self, array: Any, dtype: Any = None, order: Any = None) -> DeviceArray:
        if isinstance(array, DeviceArray):
            _to_tensor(array, self.device)
            return array.astype(dtype or array.dtype, copy=False)
        is_cached = array.nbytes <= _MAX_CONSTANT_BYTES
        return DeviceArray(_to_tensor(array, self.device)).astype(
            dtype or array.dtype, copy=is_cached
        )
