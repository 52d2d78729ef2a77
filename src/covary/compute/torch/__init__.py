"""The backend's primitives on PyTorch, for CUDA."""

from covary.compute.dispatch import PRIMITIVES
from covary.compute.torch import batches, matrices, neighbours
from covary.compute.torch.arrays import Namespace, wrap_tensor_function

__all__ = ["Namespace"]

PRIMITIVES.update(
    (name, wrap_tensor_function(function))
    for module in (batches, matrices, neighbours)
    for name, function in vars(module).items()
    if getattr(function, "__module__", None) == module.__name__ and not name.startswith("_")
)
