"""The device-specific primitives. Higher layers use only these and array operators."""

from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def get_namespace(value: Any) -> ModuleType:
    """Return the array namespace of the device of `value`; for a Python scalar, NumPy."""
    return value.__array_namespace__() if hasattr(value, "__array_namespace__") else np
