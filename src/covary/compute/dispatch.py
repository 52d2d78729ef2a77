"""Dispatch of each primitive to the device that holds its arrays.

A result computed from a device array stays on the device, even a scalar, until `float` or
`np.asarray` copies it to the host. Higher layers therefore run the same code on every device.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, cast

import numpy as np

from covary.compute import Array

_active_namespace: ContextVar[Any] = ContextVar("device", default=None)
_checks_deferred: ContextVar[bool] = ContextVar("checks_deferred", default=False)
# PyTorch's implementations by name, registered when that backend is imported.
PRIMITIVES: dict[str, Callable[..., Any]] = {}


@contextmanager
def activate_namespace(namespace: Any) -> Iterator[None]:
    """Allocate arrays with the device `namespace` inside the context; None selects the host."""
    token = _active_namespace.set(namespace)
    try:
        yield
    finally:
        _active_namespace.reset(token)


def is_device_active() -> bool:
    return _active_namespace.get() is not None


def get_active_namespace() -> Any:
    """Return the namespace whose `empty` and `asarray` allocate on the active device."""
    return _active_namespace.get() or np


def get_device_name() -> str:
    return str(_active_namespace.get().name) if is_device_active() else "cpu"


def are_checks_deferred() -> bool:
    """Whether a failed factorisation only propagates NaN, to avoid a device synchronisation."""
    return _checks_deferred.get() and is_device_active()


def run_with_deferred_checks[Rest](compute: Callable[[], tuple[Any, Rest]]) -> tuple[Array, Rest]:
    """Return the pair that `compute` returns, with its first element copied to the host.

    On a device, `compute` first runs with checks deferred. If the first element is not finite, it
    runs again with the checks and jitter retries that the host always uses.
    """
    if is_device_active():
        token = _checks_deferred.set(True)
        try:
            values, rest = compute()
        finally:
            _checks_deferred.reset(token)
        if np.isfinite(values := np.asarray(values)).all():
            return values, rest
    values, rest = compute()
    return np.asarray(values), rest


def to_device(array: Array) -> Array:
    device = _active_namespace.get()
    return array if device is None else cast(Array, device.asarray(array))


class cached_by_device[Value]:
    """A `cached_property` with one value for each device. A pickle holds only the host's."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute, self._name = compute, compute.__name__

    def _get_values(self, owner: Any) -> dict[str, Value]:
        return cast(dict[str, Value], vars(owner).setdefault(self._name, _DeviceValues()))

    def __get__(self, owner: Any, _: Any = None) -> Value:
        if (name := get_device_name()) not in (values := self._get_values(owner)):
            values[name] = self._compute(owner)
        return values[name]

    def __set__(self, owner: Any, value: Value) -> None:
        self._get_values(owner)[get_device_name()] = value


class _DeviceValues(dict[str, Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ({name: self[name] for name in self.keys() & {"cpu"}},)


def is_device_array(value: Any) -> bool:
    return hasattr(value, "tensor")


def dispatch_by_device[Function: Callable[..., Any]](host_function: Function) -> Function:
    """Dispatch to the `PRIMITIVES` entry of the same name if any argument is a device array.

    An in-place primitive, whose name ends in an underscore, runs on the device of its first
    argument.
    """
    name, is_mutating = host_function.__name__, host_function.__name__.endswith("_")

    @wraps(host_function)
    def dispatch_call(*arguments: Any, **options: Any) -> Any:
        if not PRIMITIVES or not any(map(is_device_array, arguments)):
            return host_function(*arguments, **options)
        if name in PRIMITIVES and (is_device_array(arguments[0]) or not is_mutating):
            return PRIMITIVES[name](*arguments, **options)
        return host_function(
            *(np.asarray(a) if is_device_array(a) else a for a in arguments), **options
        )

    return cast(Function, dispatch_call)


@dispatch_by_device
def to_scalar(value: Any) -> float:
    """Return a float, which does not promote float32 arrays. A device scalar is not copied."""
    return float(value.item() if isinstance(value, np.ndarray) else value)
