"""SciPy's BLAS and LAPACK, called through the function pointers that it exports for Cython.

Unlike `scipy.linalg.blas`, these calls release the GIL and work in place on a part of a matrix.
Fortran sees a row-major matrix as its transpose, so a lower triangle here is its upper one.
"""

import ctypes
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np
from scipy.linalg import cython_blas, cython_lapack

_get_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_PRECISIONS: dict[str, tuple[str, Any]] = {"d": ("d", ctypes.c_double), "f": ("s", ctypes.c_float)}


@cache
def _get_routine(name: str) -> Any:
    capsule = (cython_blas.__pyx_capi__ | cython_lapack.__pyx_capi__)[name]
    return ctypes.CFUNCTYPE(None)(_get_capsule_pointer(capsule, _get_capsule_name(capsule)))


@lru_cache(maxsize=4096)
def _get_reference(kind: Any, value: float) -> Any:
    """Fortran takes scalars by reference and only reads these, so all calls share one copy."""
    return ctypes.byref(kind(value))


def _find_dtype(arguments: tuple[Any, ...]) -> Any:
    for argument in reversed(arguments):
        if isinstance(argument, np.ndarray):
            return argument.dtype
    raise TypeError("the arguments of a BLAS routine must include an array")


def _get_pointer(array: Any) -> Any:
    """The buffer protocol is several times faster, but takes only a writable, contiguous array."""
    if array.flags.carray and array.size:
        return ctypes.byref(ctypes.c_char.from_buffer(array))
    return ctypes.c_void_p(array.ctypes.data)


def _convert_arguments(name: str, arguments: tuple[Any, ...]) -> tuple[Any, list[Any]]:
    """Return the routine in the precision of the arrays, and the pointers that it takes."""
    pointers: list[Any] = []
    prefix, float_type = _PRECISIONS[(dtype := _find_dtype(arguments)).char]
    for argument in arguments:
        kind = type(argument)
        if kind is bytes:
            pointers.append(argument)
        elif kind is int or kind is float:
            pointers.append(_get_reference(ctypes.c_int if kind is int else float_type, argument))
        else:
            column_count, size, strides = argument.shape[-1], argument.itemsize, argument.strides
            stride = strides[0] // size if len(strides) == 2 and len(argument) > 1 else column_count
            if (
                argument.dtype != dtype
                or stride < column_count
                or (column_count > 1 and strides[-1] != size)
            ):
                raise TypeError(
                    f"{name} needs row-major arrays of dtype {dtype}, not {argument.dtype} "
                    f"with strides {strides}"
                )
            pointers.append(_get_pointer(argument))
            if len(strides) == 2:
                pointers.append(_get_reference(ctypes.c_int, stride or 1))
    return _get_routine(prefix + name), pointers


def call_routine(name: str, *arguments: Any, info: bool = False) -> int:
    """Call routine `name` in the precision of its arrays. A matrix expands to (pointer, stride).

    With `info`, LAPACK's status argument is appended, and its value returned.
    """
    (routine, pointers), status = _convert_arguments(name, arguments), ctypes.c_int(0)
    if info:
        pointers.append(ctypes.byref(status))
    routine(*pointers)
    return status.value


def prepare_call(name: str, *arguments: Any) -> Callable[[], None]:
    """Return a `call_routine` closure with `arguments` converted once. It keeps them alive."""
    routine, pointers = _convert_arguments(name, arguments)
    return lambda _=arguments: routine(*pointers)  # type: ignore[misc]
